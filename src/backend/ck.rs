//! What is particular to AMD: the embedded shim, and the HIP runtime that it is attached to.

use std::env;
use std::ffi::{OsStr, c_int};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libloading::Library;

use super::loader::Runtime;
use super::shim::Shim;
use super::{Probe, Unavailable, loader, version_name};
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

/// The process's shared libraries, in the order in which they were loaded.
#[cfg(target_os = "linux")]
fn loaded_libraries() -> Vec<PathBuf> {
    use std::ffi::{CStr, c_void};
    use std::os::unix::ffi::OsStrExt;

    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a library with its terminated name, and the vector from below.
        let (name, files) =
            unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *to.cast::<Vec<PathBuf>>()) };
        files.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut files = Vec::<PathBuf>::new();
    // SAFETY: `add` is called only until this returns, and takes its argument for such a vector.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut files).cast()) };
    files
}

#[cfg(not(target_os = "linux"))]
fn loaded_libraries() -> Vec<PathBuf> {
    Vec::new()
}

/// The caller's streams and pointers mean something only to the runtime that made them, and wheels
/// bring their own under any name and folder. If there are several, PyTorch's counts. A symbol is
/// also looked up in a library's dependencies, so PyTorch's own library stands for its runtime.
/// Otherwise the first counts, since that is the one that later libraries are linked to.
fn loaded_runtime() -> Option<PathBuf> {
    let files = loaded_libraries();
    let first_named = |prefix| {
        let has_prefix = |name: &OsStr| name.to_string_lossy().starts_with(prefix);
        files.iter().find(|file| file.file_name().is_some_and(has_prefix)).cloned()
    };
    first_named("libc10_hip.so").or_else(|| first_named("libamdhip64"))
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
    // A runtime leaves out the GPUs that it does not know.
    let or_update = match version {
        Some(FIRST_WITH_GFX950..) => "",
        _ => ", and for an MI350 (gfx950), that this is HIP 7 or later",
    };
    shim.probe(&format!(
        "the HIP runtime shows no GPU; check HIP_VISIBLE_DEVICES and access to /dev/kfd{or_update}"
    ))
}
