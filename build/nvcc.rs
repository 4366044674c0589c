//! Compiles and links cutlass-shim.

use std::path::Path;
use std::process::Command;

use crate::architectures::Architectures;
use crate::cuda_toolchain::{Cuda, PACKAGED_NVCC};
use crate::objects::{Built, EXPORTS, Sources, link};
use crate::sysroot::{LINK_FLAGS, Sysroot};
use crate::toolchain::Toolchain;
use crate::{Result, ptxas, variable};

const COMPILE_FLAGS: [&str; 8] = [
    "-c",
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=-v,--warn-on-spills",
    "-Xfatbin=-compress-all",
];

/// cutlass-shim/sm90, and the serving kernels that only Hopper runs.
fn is_for_hopper(source: &Path) -> bool {
    source.to_string_lossy().contains("sm90")
}

fn review(source: &Path, log: &str) -> Result<()> {
    let is_strict = variable("GROUPMM_STRICT_BUILD").is_some_and(|value| value != "0");
    let warning = ptxas::review(source, log, is_strict).map_err(|fault| {
        format!(
            "{fault}\nif this is another nvcc, set NVCC to the {PACKAGED_NVCC} that \
             `ci/fetch-toolchain.sh cuda` fetches"
        )
    })?;
    warning.inspect(|warning| println!("cargo::warning={warning}"));
    Ok(())
}

/// Set by a test build, in which Hopper's collective stands in for Blackwell's.
const STAND_IN: &str = "GROUPMM_SM100_STAND_IN";

/// Machine code, and PTX for the GPUs that come later.
fn gencode(target: &str) -> String {
    format!("-gencode=arch=compute_{target},code=[sm_{target},compute_{target}]")
}

/// What each part of the shim is compiled for. A part with no flags is left out.
struct Targets {
    hopper: Vec<String>,
    blackwell: Vec<String>,
    portable: Vec<String>,
    /// What `kernels.cu` needs to list them.
    table: Vec<String>,
}

impl Targets {
    fn new(toolchain: &Cuda, wanted: &Architectures) -> Result<Self> {
        let portable = Vec::from_iter(wanted.iter().map(|number| gencode(&number.to_string())));
        let sm90a =
            wanted.contains(&90).then(|| "-gencode=arch=compute_90a,code=sm_90a".to_owned());
        let hopper = Vec::from_iter(sm90a);
        if variable(STAND_IN).is_some() && !hopper.is_empty() {
            let defining = |flags: &[String]| [flags, &[format!("-D{STAND_IN}")]].concat();
            let (blackwell, table) = (defining(&hopper), defining(&portable));
            return Ok(Self { hopper, blackwell, portable, table });
        }
        // Families came with CUDA 12.9, as sm103 did. Before that, the code runs on sm100 alone.
        let (target, family) = match toolchain.architectures()?.contains(&103) {
            true => ("100f", 100..=109),
            false => ("100a", 100..=100),
        };
        // sm101 is a family of its own.
        let member = wanted.range(family).find(|&&number| number != 101);
        let blackwell = Vec::from_iter(member.map(|_| gencode(target)));
        Ok(Self { hopper, blackwell, table: portable.clone(), portable })
    }

    fn of(&self, source: &Path) -> &[String] {
        match source {
            _ if is_for_hopper(source) => &self.hopper,
            _ if source.starts_with("cutlass-shim/sm100") => &self.blackwell,
            _ if source.ends_with("kernels.cu") => &self.table,
            _ => &self.portable,
        }
    }
}

pub fn build_shim(
    toolchain: &Cuda,
    architectures: &Architectures,
    sysroot: Option<&Sysroot>,
) -> Result<Built> {
    let nvcc = || {
        let mut command = Command::new(&toolchain.nvcc);
        command
            .arg("-ccbin")
            .arg(sysroot.map_or(&toolchain.host_compiler, |given| &given.compiler));
        command
    };
    let identity = toolchain.identity.clone() + sysroot.map_or("", |given| &given.identity);
    let sources = Sources { folder: "cutlass-shim", identity: &identity };
    let targets = Targets::new(toolchain, architectures)?;
    let compile = |source: &Path| {
        let flags = [&COMPILE_FLAGS.map(String::from), targets.of(source)].concat();
        let mut command = nvcc();
        command.arg("-isystem").arg(&toolchain.cutlass);
        sources.compile(source, command, &flags, |log| review(source, log))
    };
    let objects = sources.compile_all(|source| !targets.of(source).is_empty(), compile)?;

    let linker = format!("-Xlinker=--no-undefined,--strip-all,--version-script={EXPORTS}");
    let for_sysroot = format!("-Xcompiler={}", LINK_FLAGS.join(","));
    let mut flags =
        vec!["-shared", "-cudart=static", "-cudadevrt=none", "--no-device-link", &linker];
    flags.extend(sysroot.map(|_| for_sysroot.as_str()));
    let mut command = nvcc();
    // The packaged nvcc looks in lib64, but its libraries lie in lib.
    command.arg("-L").arg(toolchain.nvcc.with_file_name("../lib"));
    link(command, &flags, &objects)
}
