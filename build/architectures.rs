//! Which CUDA architectures to compile. They are numbered as in their names: 90 for sm90.

use std::collections::BTreeSet;
use std::process::Command;

pub type Architectures = BTreeSet<u32>;

const OLDEST: u32 = 80;

/// Machine code runs on later minor versions, so these cover sm86, sm89, sm103 and sm121 too.
const ALL: [u32; 4] = [80, 90, 100, 120];

#[derive(Debug, PartialEq)]
pub enum Request {
    Automatic,
    Nothing,
    Exactly(Architectures),
}

/// Takes `sm90`, `sm_90a`, `90` and `9.0` alike.
fn parse_one(name: &str) -> Option<u32> {
    let digits = name.trim_start_matches("sm").trim_start_matches('_');
    digits.trim_end_matches('a').replace('.', "").parse().ok()
}

impl Request {
    pub fn parse(setting: Option<&str>) -> Result<Self, String> {
        let Some(setting) = setting.map(|text| text.trim().to_lowercase()) else {
            return Ok(Self::Automatic);
        };
        match setting.as_str() {
            "none" => Ok(Self::Nothing),
            "all" => Ok(Self::Exactly(ALL.into())),
            list => list
                .split([',', ';', ' '])
                .filter(|name| !name.is_empty())
                .map(|name| {
                    parse_one(name).filter(|&number| number >= OLDEST).ok_or(format!(
                        "GROUPMM_CUDA_ARCHS names `{name}`; it takes `all`, `none`, or \
                         architectures from sm{OLDEST} on, such as `sm80,sm90`"
                    ))
                })
                .collect::<Result<_, _>>()
                .map(Self::Exactly),
        }
    }

    pub fn resolve(
        self,
        buildable: &Architectures,
        present: impl FnOnce() -> Architectures,
    ) -> Result<Architectures, String> {
        match self {
            Self::Nothing => Ok(Architectures::new()),
            Self::Exactly(asked) => match asked.difference(buildable).next() {
                Some(number) => Err(format!(
                    "GROUPMM_CUDA_ARCHS asks for sm{number}, which this nvcc cannot build"
                )),
                None => Ok(asked),
            },
            Self::Automatic => {
                let present = present();
                let wanted = if present.is_empty() { ALL.into() } else { present };
                Ok(wanted.intersection(buildable).copied().filter(|&n| n >= OLDEST).collect())
            }
        }
    }
}

/// The architectures of this machine's GPUs.
pub fn present() -> Architectures {
    let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
    let listing = Command::new("nvidia-smi").args(query).output().map(|output| output.stdout);
    String::from_utf8_lossy(&listing.unwrap_or_default()).lines().filter_map(parse_one).collect()
}
