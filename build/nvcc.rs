//! Compiles and links cutlass-shim.

use std::path::Path;
use std::process::Command;

use crate::architectures::{Architectures, NVIDIA};
use crate::cuda_toolchain::{Cuda, PACKAGED_NVCC};
use crate::gencode::{Build, Code};
use crate::needs::{Needs, Target};
use crate::objects::{Built, EXPORTS, Sources, devices_flag, link};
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

fn review(source: &Path, needs: &Needs, log: &str) -> Result<()> {
    let is_strict = variable("GROUPMM_STRICT_BUILD").is_some_and(|value| value != "0");
    let warning = ptxas::review(source, needs.registers, log, is_strict).map_err(|fault| {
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

/// The flags of one source, or none if no device of this build would use it.
fn flags_for(build: &Build, needs: &Needs) -> Option<Vec<String>> {
    let codes = Some(build.code_for(needs)).filter(|codes| !codes.is_empty())?;
    let devices = codes
        .iter()
        .map(|&Code { first, last, excluded, .. }| ((NVIDIA.name)(first), [first, last, excluded]));
    let mut flags = COMPILE_FLAGS.map(String::from).to_vec();
    flags.extend(codes.iter().map(Code::flag));
    // nvcc would split the definition at a bare comma.
    flags.push(devices_flag(devices).replace(',', "\\,"));
    flags.push(format!("-DGROUPMM_REGISTERS={}", needs.registers.unwrap_or(0)));
    if build.has_stand_in && needs.target == Target::Sm100 {
        flags.push(format!("-D{STAND_IN}"));
    }
    Some(flags)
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
    let build = Build {
        architectures,
        // sm103 came in the same release.
        has_families: toolchain.architectures()?.contains(&103),
        has_stand_in: variable(STAND_IN).is_some() && architectures.contains(&90),
    };
    let objects = sources.compile_all(|source, needs| {
        let Some(flags) = flags_for(&build, needs) else { return Ok(None) };
        let mut command = nvcc();
        command.arg("-isystem").arg(&toolchain.cutlass);
        sources.compile(source, command, &flags, |log| review(source, needs, log)).map(Some)
    })?;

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
