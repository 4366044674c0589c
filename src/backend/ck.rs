//! What is particular to AMD: the embedded shim, and the HIP runtime that it is attached to.

use std::env;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libloading::Library;

use super::libraries::{loaded_libraries, provider_of};
use super::loader::Runtime;
use super::shim::Shim;
use super::{Probe, Unavailable, kfd, loader, version_name};
use crate::ir::BackendKind;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ck-shim.so"));

/// In order of preference. HIP 5 is too old, but finding it allows a better message.
const RUNTIMES: [&str; 4] =
    ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", "libamdhip64.so.5"];

/// As `runtime_version` gives it.
const FIRST_WITH_GFX950: u32 = 7000;

/// It loads without a runtime, so that its kernels can be listed anywhere.
pub(crate) static SHIM: LazyLock<Result<Shim, String>> = LazyLock::new(|| {
    let (key, absence) = (env!("GROUPMM_CK_SHIM_KEY"), env!("GROUPMM_CK_SHIM_ABSENCE"));
    Shim::embedded(BackendKind::Ck, IMAGE, key, absence)
});

/// The caller's streams and pointers mean something only to the runtime that made them, and wheels
/// bring their own under any name and folder. Of several, the one that gets PyTorch's calls counts.
/// That is a global one that came before PyTorch, or else the one that PyTorch is linked to. A symbol
/// is also looked up in a library's dependencies, so PyTorch's own library stands for that one.
fn loaded_runtime() -> Option<PathBuf> {
    let is_named = |file: &Path, prefix| {
        file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
    };
    let files = loaded_libraries();
    let is_runtime = |file: &PathBuf| is_named(file, "libamdhip64");
    let global = provider_of(c"hipMalloc").filter(is_runtime);
    let gets_the_calls =
        |file: &&PathBuf| Some(*file) == global.as_ref() || is_named(file, "libc10_hip.so");
    files
        .iter()
        .find(gets_the_calls)
        .or_else(|| files.iter().find(|file| is_runtime(file)))
        .cloned()
}

fn open_runtime() -> Result<Runtime, String> {
    let rocm = Path::new(&env::var_os("ROCM_PATH").unwrap_or("/opt/rocm".into())).join("lib");
    let installed =
        RUNTIMES.map(PathBuf::from).into_iter().chain(RUNTIMES.map(|name| rocm.join(name)));
    let mut causes = Vec::new();
    for file in loaded_runtime().into_iter().chain(installed) {
        // SAFETY: the runtime's initialisers ask nothing of us.
        match unsafe { Library::new(&file) } {
            Ok(library) => return Ok(Runtime::keep(library)),
            Err(error) => causes.push(loader::describe(&error)),
        }
    }
    // One that is there but lacks a dependency says more than one that is not.
    let is_absent =
        |cause: &&String| cause.contains("libamdhip64") && cause.contains("No such file");
    let cause = causes.iter().find(|cause| !is_absent(cause));
    let cause = cause.map_or("libamdhip64.so.7 and .so.6 were not found", String::as_str);
    Err(format!("no usable HIP runtime ({cause}); install ROCm 6.1 or later, or set ROCM_PATH"))
}

/// As 1000 * major + 10 * minor. A runtime that finds no GPU may not tell.
fn runtime_version(runtime: &Library) -> Option<u32> {
    // SAFETY: that is its type in hip_runtime_api.h.
    let query =
        unsafe { runtime.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("hipRuntimeGetVersion") };
    let mut version = 0;
    // SAFETY: it writes one int.
    let status = unsafe { query.ok()?(&mut version) };
    let (major, minor) = (version as u32 / 10_000_000, version as u32 / 100_000 % 100);
    (status == 0).then_some(1000 * major + 10 * minor)
}

/// Attaches the shim, so it is called once.
pub(crate) fn probe() -> Probe {
    // The runtime comes first, since it may bring a newer libstdc++ than the shim would load.
    let runtime = open_runtime();
    let (shim, runtime) = Unavailable::unless_both(SHIM.as_ref(), runtime)?;
    let needed = shim.runtime_version();
    let version = runtime_version(&runtime.library);
    if let Some(found) = version.filter(|&found| found < needed) {
        let [found, needed] = [found, needed].map(version_name);
        return Err(Unavailable::despite_a_driver(format!(
            "the runtime is HIP {found}, but the kernels need HIP {needed} or later; update ROCm"
        )));
    }
    shim.attach(&runtime).map_err(Unavailable::despite_a_driver)?;
    let found = shim
        .probe("the HIP runtime shows no GPU; check HIP_VISIBLE_DEVICES and access to /dev/kfd");
    // A runtime leaves out the GPUs that it does not know, and gives no reason.
    match version {
        Some(old @ ..FIRST_WITH_GFX950)
            if found.is_err() && kfd::architectures().any(|present| present == 0x950) =>
        {
            Err(Unavailable::despite_a_driver(format!(
                "the runtime is HIP {}, but this machine's MI350 (gfx950) needs HIP {} or later; \
                 update ROCm, or PyTorch if it brought this runtime",
                version_name(old),
                version_name(FIRST_WITH_GFX950)
            )))
        }
        _ => found,
    }
}
