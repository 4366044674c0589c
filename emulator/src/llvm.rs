//! Finds the LLVM tools of the HIP toolchain.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// A command that runs one of LLVM's tools.
///
/// # Errors
/// No toolchain has the tool. The message gives the remedy.
pub fn command(tool: &str) -> Result<Command, String> {
    let folder = folders().into_iter().find(|folder| folder.join(tool).is_file());
    let folder = folder.ok_or(format!("{tool} not found; run `ci/fetch-toolchain.sh hip`"))?;
    // The fetched toolchain is unpacked, not installed, so the loader does not know its libraries.
    let libraries = [folder.join("../lib"), folder.join("../../x86_64-linux-gnu")];
    let mut command = Command::new(folder.join(tool));
    command.env("LD_LIBRARY_PATH", env::join_paths(libraries).map_err(|e| e.to_string())?);
    Ok(command)
}

fn folders() -> Vec<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(chosen) = path("GROUPMM_EMULATOR_LLVM") {
        return vec![chosen];
    }
    let cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    let fetched = path("GROUPMM_TOOLCHAIN_DIR").or_else(|| Some(cache?.join("groupmm/toolchain")));
    let installed = path("ROCM_PATH").unwrap_or_else(|| "/opt/rocm".into());
    let fetched = fetched.map(|root| root.join("hip/usr/lib/llvm-22/bin"));
    fetched.into_iter().chain([installed.join("llvm/bin")]).collect()
}
