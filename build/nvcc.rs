//! Compiles and links cutlass-shim.

use std::path::Path;
use std::process::Command;

use crate::Result;
use crate::architectures::Architectures;
use crate::cuda_toolchain::{Cuda, PACKAGED_NVCC};
use crate::objects::{Built, EXPORTS, Sources, link};

const COMPILE_FLAGS: [&str; 8] = [
    "-c",
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=-v,--warn-on-spills,--warning-as-error",
    "-Xfatbin=-compress-all",
];

/// `kLaunchRegisters` of cutlass-shim/sm90/gemm.cuh.
const SM90_REGISTERS: &str = "Used 168 registers";

/// ptxas only remarks on these, but the first halves the speed and the second hangs the kernel.
fn review_sm90(log: &str) -> Result<()> {
    let serialised = |line: &&str| line.contains("wgmma") || line.contains("warpgroup.");
    let miscounted = |line: &&str| line.contains(" registers,") && !line.contains(SM90_REGISTERS);
    match log.lines().find(|line| serialised(line) || miscounted(line)) {
        Some(line) => Err(format!(
            "this nvcc miscompiles the Hopper kernel; set NVCC to the {PACKAGED_NVCC} that \
             `ci/fetch-toolchain.sh cuda` fetches\n{line}"
        )
        .into()),
        None => Ok(()),
    }
}

fn gencode(architecture: u32) -> String {
    let suffix = if architecture == 90 { "a" } else { "" };
    format!("-gencode=arch=compute_{architecture}{suffix},code=sm_{architecture}{suffix}")
}

fn is_hopper_only(source: &Path) -> bool {
    source.starts_with("cutlass-shim/sm90")
}

pub fn build_shim(toolchain: &Cuda, architectures: &Architectures) -> Result<Built> {
    let nvcc = || {
        let mut command = Command::new(&toolchain.nvcc);
        command.arg("-ccbin").arg(&toolchain.host_compiler);
        command
    };
    let sources = Sources { folder: "cutlass-shim", identity: &toolchain.identity };
    let compile = |source: &Path| {
        let hopper_only = is_hopper_only(source);
        let targets = architectures.iter().filter(|&&number| !hopper_only || number == 90);
        let flags = COMPILE_FLAGS.map(String::from).into_iter().chain(targets.map(|&n| gencode(n)));
        let mut command = nvcc();
        command.arg("-isystem").arg(&toolchain.cutlass);
        let review = |log: &str| if hopper_only { review_sm90(log) } else { Ok(()) };
        sources.compile(source, command, &Vec::from_iter(flags), review)
    };
    let wanted = |source: &Path| architectures.contains(&90) || !is_hopper_only(source);
    let objects = sources.compile_all(wanted, compile)?;

    let linker = format!("-Xlinker=--no-undefined,--strip-all,--version-script={EXPORTS}");
    let flags = ["-shared", "-cudart=static", "-cudadevrt=none", "--no-device-link", &linker];
    let mut command = nvcc();
    // The packaged nvcc looks in lib64, but its libraries lie in lib.
    command.arg("-L").arg(toolchain.nvcc.with_file_name("../lib"));
    link(command, &flags, &objects)
}
