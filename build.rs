//! Builds each vendor's shim, if there is a toolchain for it, so that the library can embed it.
//! It never downloads: `ci/fetch-toolchain.sh` does.

#[path = "build/architectures.rs"]
mod architectures;
#[path = "build/clang.rs"]
mod clang;
#[path = "build/cuda_toolchain.rs"]
mod cuda_toolchain;
#[path = "build/gencode.rs"]
mod gencode;
#[path = "build/hip_toolchain.rs"]
mod hip_toolchain;
#[path = "build/needs.rs"]
mod needs;
#[path = "build/nvcc.rs"]
mod nvcc;
#[path = "build/objects.rs"]
mod objects;
#[path = "build/ptxas.rs"]
mod ptxas;
#[path = "build/sysroot.rs"]
mod sysroot;
#[path = "build/toolchain.rs"]
mod toolchain;

use std::path::PathBuf;
use std::{env, fs};

use architectures::{Request, Vendor};
use cuda_toolchain::Cuda;
use hip_toolchain::Hip;
use objects::Built;
use toolchain::{Missing, Toolchain};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

enum Shim {
    Built(Built),
    /// The reason, which `groupmm devices` shows.
    Absent(String),
}

/// Reads a variable that the build depends on. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn cache_folder() -> PathBuf {
    dirs::cache_dir().map_or_else(out_dir, |cache| cache.join("groupmm"))
}

fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("cargo sets OUT_DIR").into()
}

fn shim<T: Toolchain>(packages: &[PathBuf]) -> Result<Shim> {
    let (Vendor { runtime, .. }, setting) = (T::VENDOR, T::VENDOR.variable());
    let warned = |reason: String| {
        println!("cargo::warning=building without {runtime} kernels: {reason}");
        Ok(Shim::Absent(reason))
    };
    let request = Request::parse(&T::VENDOR, variable(&setting).as_deref())?;
    let is_automatic = matches!(request, Request::Present(_) | Request::Buildable);
    match request {
        Request::Nothing => {
            return Ok(Shim::Absent(format!("{setting} was `none`; unset it and rebuild")));
        }
        Request::OtherVendor => {
            return Ok(Shim::Absent(format!(
                "the machine that built it had only another vendor's GPUs; set {setting} and rebuild"
            )));
        }
        _ => {}
    }
    let found = match env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => T::find(packages),
        _ => Err(Missing::Linux),
    };
    let toolchain = match found {
        Ok(toolchain) => toolchain,
        Err(missing) => {
            let reason = missing.explain(&T::VENDOR);
            return match (missing, &request) {
                _ if !is_automatic => {
                    Err(format!("{setting} asks for {runtime} kernels, but {reason}").into())
                }
                (Missing::Linux | Missing::Compiler, Request::Buildable) => {
                    Ok(Shim::Absent(reason))
                }
                _ => warned(reason),
            };
        }
    };
    let architectures = request.resolve(&T::VENDOR, &toolchain.architectures()?)?;
    if architectures.is_empty() {
        return warned(format!(
            "the GPUs of the machine that built it are unsupported, or newer than its {runtime}; \
             set {setting} and rebuild"
        ));
    }
    toolchain.build(&architectures, sysroot::Sysroot::named()?.as_ref()).map(Shim::Built)
}

/// Hands the shim, or the reason for its absence, to `src/backend`.
fn embed<T: Toolchain>(packages: &[PathBuf]) -> Result<()> {
    let backend = T::VENDOR.backend;
    let embedded = out_dir().join(format!("{backend}-shim.so"));
    let (key, absence) = match shim::<T>(packages)? {
        Shim::Built(Built { path, key }) => {
            fs::copy(path, embedded)?;
            (key, String::new())
        }
        Shim::Absent(reason) => {
            fs::write(embedded, [])?;
            (String::new(), reason)
        }
    };
    let prefix = format!("GROUPMM_{}_SHIM", backend.to_uppercase());
    println!("cargo::rustc-env={prefix}_KEY={key}\ncargo::rustc-env={prefix}_ABSENCE={absence}");
    Ok(())
}

fn build() -> Result<()> {
    let packages = toolchain::package_folders();
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(env::var("NUM_JOBS")?.parse()?).build()?;
    let (cuda, hip) = pool.join(|| embed::<Cuda>(&packages), || embed::<Hip>(&packages));
    cuda.and(hip)
}

fn main() {
    if let Err(error) = build() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}
