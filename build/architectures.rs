//! Which architectures to compile. They are numbered as in their names: 90 for sm90, and 0x90a for
//! gfx90a.

#[path = "../src/backend/kfd.rs"]
mod kfd;
#[path = "../src/ir/supported.rs"]
mod supported;

use std::collections::BTreeSet;
use std::process::Command;

pub type Architectures = BTreeSet<u32>;

pub struct Vendor {
    /// As in `cutlass-shim`.
    pub backend: &'static str,
    pub runtime: &'static str,
    pub compiler: &'static str,
    /// The pinned headers that its kernels are built from.
    pub library: &'static str,
    all: &'static [u32],
    /// For an error message.
    supported: &'static str,
    is_supported: fn(u32) -> bool,
    /// Whether machine code for the first runs on the second.
    runs_on: fn(u32, u32) -> bool,
    parse: fn(&str) -> Option<u32>,
    pub name: fn(u32) -> String,
    /// The architectures of this machine's GPUs.
    present: fn() -> Architectures,
}

pub const NVIDIA: Vendor = Vendor {
    backend: "cutlass",
    runtime: "CUDA",
    compiler: "nvcc with a C++ compiler",
    library: "CUTLASS",
    // Machine code runs on later minor versions, such as sm86, sm89, sm103 and sm121, and PTX on all
    // later GPUs.
    all: &[80, 90, 100, 120],
    supported: "architectures from sm80 on, such as `sm80,sm90`",
    is_supported: |number| number >= supported::OLDEST_NVIDIA,
    runs_on: |built, gpu| built / 10 == gpu / 10 && built <= gpu,
    parse: parse_nvidia,
    name: |number| format!("sm{number}"),
    present: || {
        let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
        let listing = Command::new("nvidia-smi").args(query).output().map(|output| output.stdout);
        let listing = String::from_utf8(listing.unwrap_or_default()).unwrap_or_default();
        listing.lines().filter_map(parse_nvidia).collect()
    },
};

pub const AMD: Vendor = Vendor {
    backend: "ck",
    runtime: "HIP",
    compiler: "ROCm",
    library: "ck_tile",
    all: supported::AMD,
    supported: "some of `gfx90a,gfx942,gfx950`",
    is_supported: |number| AMD.all.contains(&number),
    runs_on: |built, gpu| built == gpu,
    parse: parse_amd,
    name: |number| format!("gfx{number:x}"),
    // A desktop's integrated GPU does not count.
    present: || kfd::architectures().filter(|number| AMD.all.contains(number)).collect(),
};

/// Takes `sm90`, `sm_90a`, `sm_100f`, `90` and `9.0` alike.
fn parse_nvidia(name: &str) -> Option<u32> {
    let digits = name.trim_start_matches("sm").trim_start_matches('_');
    digits.trim_end_matches(['a', 'f']).replace('.', "").parse().ok()
}

/// Takes `gfx942` and `gfx942:sramecc+:xnack-` alike, since the kernels suit any such features.
pub fn parse_amd(name: &str) -> Option<u32> {
    u32::from_str_radix(name.strip_prefix("gfx")?.split(':').next()?, 16).ok()
}

impl Vendor {
    pub fn variable(&self) -> String {
        format!("GROUPMM_{}_ARCHS", self.runtime)
    }
}

pub enum Request {
    Nothing,
    Exactly(Architectures),
    /// The variable is unset, and the machine has these GPUs of the vendor.
    Present(Architectures),
    /// It is unset, and the machine has only the other vendor's GPUs.
    OtherVendor,
    /// It is unset, and the machine has no GPU.
    Buildable,
}

impl Request {
    pub fn parse(vendor: &Vendor, setting: Option<&str>) -> Result<Self, String> {
        let Some(setting) = setting.map(|text| text.trim().to_lowercase()) else {
            let has_gpu = || [NVIDIA, AMD].iter().any(|vendor| !(vendor.present)().is_empty());
            return Ok(match (vendor.present)() {
                present if !present.is_empty() => Self::Present(present),
                _ if has_gpu() => Self::OtherVendor,
                _ => Self::Buildable,
            });
        };
        let parse = |name| {
            (vendor.parse)(name).filter(|&number| (vendor.is_supported)(number)).ok_or_else(|| {
                let (variable, supported) = (vendor.variable(), vendor.supported);
                format!("{variable} names `{name}`; it takes `all`, `none`, or {supported}")
            })
        };
        match setting.as_str() {
            "none" => Ok(Self::Nothing),
            "all" => Ok(Self::Exactly(vendor.all.iter().copied().collect())),
            list => {
                let names = list.split([',', ';', ' ']).filter(|name| !name.is_empty());
                names.map(parse).collect::<Result<_, _>>().map(Self::Exactly)
            }
        }
    }

    pub fn resolve(
        self,
        vendor: &Vendor,
        buildable: &Architectures,
    ) -> Result<Architectures, String> {
        let wanted = match self {
            Self::Nothing | Self::OtherVendor => Architectures::new(),
            Self::Exactly(asked) => match asked.difference(buildable).next() {
                None => asked,
                Some(&number) => {
                    let (variable, name) = (vendor.variable(), (vendor.name)(number));
                    return Err(format!(
                        "{variable} asks for {name}, which the compiler cannot build"
                    ));
                }
            },
            Self::Present(present) => {
                let nearest = |gpu| buildable.iter().rfind(|&&built| (vendor.runs_on)(built, gpu));
                present.into_iter().filter_map(nearest).copied().collect()
            }
            Self::Buildable => vendor.all.iter().copied().collect(),
        };
        Ok(wanted.intersection(buildable).copied().filter(|&n| (vendor.is_supported)(n)).collect())
    }
}
