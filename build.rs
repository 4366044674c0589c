//! Builds the GPU shim, if there is a toolchain for it, so that the library can embed it.
//! It never downloads: `ci/fetch-toolchain.sh` does.

#[path = "build/architectures.rs"]
mod architectures;
#[path = "build/nvcc.rs"]
mod nvcc;
#[path = "build/toolchain.rs"]
mod toolchain;

use std::path::PathBuf;
use std::{env, fs};

use architectures::Request;
use toolchain::{Missing, Toolchain};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

enum Shim {
    Built {
        path: PathBuf,
        key: String,
    },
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

fn cuda_shim() -> Result<Shim> {
    let request = Request::parse(variable("GROUPMM_CUDA_ARCHS").as_deref())?;
    if request == Request::Nothing {
        return Ok(Shim::Absent("GROUPMM_CUDA_ARCHS was `none`; unset it and rebuild".into()));
    }
    let toolchain = match Toolchain::find() {
        Ok(toolchain) => toolchain,
        Err(missing) if request != Request::Automatic => {
            return Err(format!("GROUPMM_CUDA_ARCHS asks for CUDA kernels, but {missing}").into());
        }
        Err(missing) => {
            if matches!(missing, Missing::Headers(_) | Missing::NewerCompiler(_)) {
                println!("cargo::warning=building without CUDA kernels: {missing}");
            }
            return Ok(Shim::Absent(missing.to_string()));
        }
    };
    let architectures = request.resolve(&toolchain.architectures()?, architectures::present)?;
    if architectures.is_empty() {
        let reason = "the GPUs of the machine that built it are older than sm80, or newer than its \
                      CUDA; set GROUPMM_CUDA_ARCHS and rebuild";
        println!("cargo::warning=building without CUDA kernels: {reason}");
        return Ok(Shim::Absent(reason.into()));
    }
    nvcc::build_shim(&toolchain, &architectures)
}

fn build() -> Result<()> {
    if variable("GROUPMM_HIP_ARCHS").is_some_and(|archs| !archs.eq_ignore_ascii_case("none")) {
        return Err("GROUPMM_HIP_ARCHS asks for HIP kernels, but this version has none".into());
    }
    let embedded = out_dir().join("cutlass-shim.so");
    let (key, absence) = match cuda_shim()? {
        Shim::Built { path, key } => {
            fs::copy(path, embedded)?;
            (key, String::new())
        }
        Shim::Absent(reason) => {
            fs::write(embedded, [])?;
            (String::new(), reason)
        }
    };
    println!("cargo::rustc-env=GROUPMM_CUTLASS_SHIM_KEY={key}");
    println!("cargo::rustc-env=GROUPMM_CUTLASS_SHIM_ABSENCE={absence}");
    Ok(())
}

fn main() {
    if let Err(error) = build() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}
