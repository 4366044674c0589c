//! Compiles and links cutlass-shim. Results are cached outside `OUT_DIR` under a hash of their
//! sources, flags and compilers, so that every profile, clippy and pip share one compile.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::architectures::Architectures;
use crate::toolchain::{PACKAGED_NVCC, Toolchain};
use crate::{Result, Shim, cache_folder, out_dir};

const SOURCES: &str = "cutlass-shim";
const HEADERS: &str = "include";
const EXPORTS: &str = "cutlass-shim/exports.map";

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

fn hash(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part.as_ref().len().to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Adds `file` and every file of ours that it includes.
fn collect_sources(file: &Path, found: &mut BTreeSet<(String, String)>) -> Result<()> {
    let text = fs::read_to_string(file)?;
    let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if !found.insert((name, text.clone())) {
        return Ok(());
    }
    for line in text.lines().filter_map(|line| line.strip_prefix("#include \"")) {
        let included = line.split('"').next().unwrap_or_default();
        let beside = file.with_file_name(included);
        let path = if beside.exists() { beside } else { Path::new(HEADERS).join(included) };
        collect_sources(&path, found)?;
    }
    Ok(())
}

/// Runs `command` to make the cached file `name`, unless it is there. `review` may reject its log.
fn cached(
    name: &str,
    mut command: Command,
    review: impl Fn(&str) -> Result<()>,
) -> Result<PathBuf> {
    let shared = cache_folder().join("objects");
    if shared.join(name).exists() {
        return Ok(shared.join(name));
    }
    // A sandboxed build may write only to OUT_DIR.
    let scratch = fs::create_dir_all(&shared)
        .and_then(|()| tempfile::tempdir_in(&shared))
        .or_else(|_| tempfile::tempdir_in(out_dir()))?;
    let (partial, finished) = (scratch.path().join(name), scratch.path().with_file_name(name));
    let output = command.arg("-o").arg(&partial).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{command:?} failed:\n{log}").into());
    }
    review(&log)?;
    fs::rename(partial, &finished)?;
    Ok(finished)
}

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

impl Toolchain {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.nvcc);
        command.arg("-ccbin").arg(&self.host_compiler);
        command
    }

    fn compile(&self, source: &Path, architectures: &Architectures) -> Result<PathBuf> {
        let hopper_only = is_hopper_only(source);
        let targets = architectures.iter().filter(|&&number| !hopper_only || number == 90);
        let flags: Vec<_> = COMPILE_FLAGS
            .map(String::from)
            .into_iter()
            .chain(targets.map(|&n| gencode(n)))
            .collect();
        let mut sources = BTreeSet::new();
        collect_sources(source, &mut sources)?;
        let texts = sources.iter().flat_map(|(name, text)| [name, text]);
        let key = hash(texts.chain(&flags).chain([&self.identity]));

        let mut command = self.command();
        command.args(&flags).args(["-I", HEADERS, "-isystem"]).arg(&self.cutlass).arg(source);
        cached(
            &format!("{key}.o"),
            command,
            |log| if hopper_only { review_sm90(log) } else { Ok(()) },
        )
    }

    fn link(&self, objects: &[PathBuf]) -> Result<Shim> {
        let flags = [
            "-shared",
            "-cudart=static",
            "-cudadevrt=none",
            "--no-device-link",
            &format!("-Xlinker=--no-undefined,--strip-all,--version-script={EXPORTS}"),
        ];
        let names = objects.iter().filter_map(|object| object.file_name()?.to_str());
        let key = hash(names.chain(flags).chain([fs::read_to_string(EXPORTS)?.as_str()]));
        let mut command = self.command();
        // The packaged nvcc looks in lib64, but its libraries lie in lib.
        command.args(flags).arg("-L").arg(self.nvcc.with_file_name("../lib")).args(objects);
        Ok(Shim::Built { path: cached(&format!("{key}.so"), command, |_| Ok(()))?, key })
    }
}

fn is_hopper_only(source: &Path) -> bool {
    source.starts_with(Path::new(SOURCES).join("sm90"))
}

pub fn build_shim(toolchain: &Toolchain, architectures: &Architectures) -> Result<Shim> {
    println!("cargo::rerun-if-changed={SOURCES}\ncargo::rerun-if-changed={HEADERS}");
    let mut sources = Vec::new();
    for entry in walkdir::WalkDir::new(SOURCES).sort_by_file_name() {
        let path = entry?.into_path();
        let wanted = architectures.contains(&90) || !is_hopper_only(&path);
        if wanted && path.extension().is_some_and(|extension| extension == "cu") {
            sources.push(path);
        }
    }
    sources.reverse(); // the slow Hopper files first

    let jobs = env::var("NUM_JOBS")?.parse()?;
    let mut objects = rayon::ThreadPoolBuilder::new().num_threads(jobs).build()?.install(|| {
        let compile = |source: &PathBuf| toolchain.compile(source, architectures);
        sources.iter().par_bridge().map(compile).collect::<Result<Vec<_>>>()
    })?;
    objects.sort();
    toolchain.link(&objects)
}
