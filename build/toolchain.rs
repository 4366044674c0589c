//! Finds nvcc, a host compiler and the pinned CUTLASS headers.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use crate::architectures::Architectures;
use crate::{Result, cache_folder, variable};

const OLDEST_CUDA: (u32, u32) = (12, 8);

// Below a folder into which pip installed ci/cuda-toolchain.txt.
pub const PACKAGED_NVCC: &str = "nvidia/cu13/bin/nvcc";
const PACKAGED_CUTLASS: &str = "cutlass_library/source/include";
const CUTLASS_VERSION: [&str; 2] = ["#define CUTLASS_MAJOR 4\n", "#define CUTLASS_MINOR 2\n"];

pub struct Toolchain {
    pub nvcc: PathBuf,
    pub host_compiler: PathBuf,
    pub cutlass: PathBuf,
    /// Changes whenever a compiler or CUTLASS does.
    pub identity: String,
}

pub enum Missing {
    Linux,
    Compiler,
    NewerCompiler(PathBuf),
    Headers(PathBuf),
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = OLDEST_CUDA;
        match self {
            Self::Linux => return write!(f, "GPUs are supported on Linux only"),
            Self::Compiler => write!(f, "no nvcc with a C++ compiler was found")?,
            Self::NewerCompiler(nvcc) => {
                write!(f, "{} is older than CUDA {major}.{minor}", nvcc.display())?;
            }
            Self::Headers(nvcc) => {
                write!(f, "{} was found, but not the pinned CUTLASS headers", nvcc.display())?;
            }
        }
        write!(f, "; run groupmm's `ci/fetch-toolchain.sh cuda` and rebuild")
    }
}

fn output_of(program: &Path, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

/// From nvcc's `Cuda compilation tools, release 13.0, V13.0.88`.
fn release(version: &str) -> Option<(u32, u32)> {
    let (major, minor) = version.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Folders that may hold the toolchain's Python packages: the script's, then a wheel build's.
fn package_folders() -> Vec<PathBuf> {
    let fetched = variable("GROUPMM_TOOLCHAIN_DIR")
        .map_or_else(|| cache_folder().join("toolchain"), PathBuf::from);
    // Cargo reruns this script for ever if it watches a missing folder.
    if fs::create_dir_all(&fetched).is_ok() {
        println!("cargo::rerun-if-changed={}", fetched.display());
    }
    let mut folders = vec![fetched.join("cuda")];
    if let Some(python) = variable("PYO3_PYTHON") {
        let script = "import sys; print(*sys.path, sep='\\n')";
        let listing = Command::new(python).args(["-c", script]).output();
        let listing = listing.map(|output| output.stdout).unwrap_or_default();
        folders.extend(String::from_utf8_lossy(&listing).lines().map(PathBuf::from));
    }
    folders
}

/// An installed CUDA comes first, since it suits the installed driver.
fn compilers(packages: &[PathBuf]) -> Vec<PathBuf> {
    let homes = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
    let homes = homes.map(|home| Path::new(&home).join("bin/nvcc"));
    (variable("NVCC").map(PathBuf::from).into_iter())
        .chain(homes)
        .chain(["nvcc".into(), "/usr/local/cuda/bin/nvcc".into()])
        .chain(packages.iter().map(|folder| folder.join(PACKAGED_NVCC)))
        .filter_map(|candidate| which::which(candidate).ok())
        .collect()
}

fn pinned_cutlass(packages: &[PathBuf]) -> Option<(PathBuf, String)> {
    packages.iter().find_map(|folder| {
        let headers = folder.join(PACKAGED_CUTLASS);
        let version = fs::read_to_string(headers.join("cutlass/version.h")).ok()?;
        CUTLASS_VERSION.iter().all(|line| version.contains(line)).then_some((headers, version))
    })
}

impl Toolchain {
    pub fn find() -> std::result::Result<Self, Missing> {
        if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
            return Err(Missing::Linux);
        }
        let packages = package_folders();
        let compilers = compilers(&packages);
        let recent = compilers.iter().find_map(|nvcc| {
            let version = output_of(nvcc, "--version")?;
            (release(&version)? >= OLDEST_CUDA).then_some((nvcc.clone(), version))
        });
        let Some((nvcc, nvcc_version)) = recent else {
            return Err(compilers
                .into_iter()
                .next()
                .map_or(Missing::Compiler, Missing::NewerCompiler));
        };
        let (cutlass, cutlass_version) =
            pinned_cutlass(&packages).ok_or_else(|| Missing::Headers(nvcc.clone()))?;
        let host = cc::Build::new().cpp(true).try_get_compiler().map_err(|_| Missing::Compiler)?;
        let host_version = output_of(host.path(), "--version").ok_or(Missing::Compiler)?;
        Ok(Self {
            nvcc,
            host_compiler: host.path().to_owned(),
            cutlass,
            identity: [nvcc_version, host_version, cutlass_version].concat(),
        })
    }

    pub fn architectures(&self) -> Result<Architectures> {
        let listing = output_of(&self.nvcc, "--list-gpu-code")
            .ok_or_else(|| format!("{} cannot list its architectures", self.nvcc.display()))?;
        Ok(listing.lines().filter_map(|line| line.strip_prefix("sm_")?.parse().ok()).collect())
    }
}
