//! What is particular to NVIDIA: the embedded shim, and the driver that it needs.

use std::ffi::c_int;
use std::sync::LazyLock;

use libloading::Library;

use super::shim::Shim;
use super::{Probe, Unavailable, loader, version_name};
use crate::ir::BackendKind;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cutlass-shim.so"));

/// The versioned name finds the driver that the process already has, and never the toolkit's stub.
const DRIVER: &str = "libcuda.so.1";

/// CUDA 12.1 raised the limit on kernel parameters to the 32,764 bytes that host tables use.
const OLDEST_DRIVER: u32 = 12_010;

/// It loads without a driver, so that its kernels can be listed anywhere.
pub(crate) static SHIM: LazyLock<Result<Shim, String>> = LazyLock::new(|| {
    let (key, absence) = (env!("GROUPMM_CUTLASS_SHIM_KEY"), env!("GROUPMM_CUTLASS_SHIM_ABSENCE"));
    Shim::embedded(BackendKind::Cutlass, IMAGE, key, absence)
});

/// As 1000 * major + 10 * minor.
fn driver_version(library: &str) -> Result<u32, String> {
    let missing = |error| {
        format!("no usable CUDA driver ({}); install NVIDIA's driver", loader::describe(&error))
    };
    // SAFETY: the driver's initialisers ask nothing of us. It is never unloaded.
    let driver = Box::leak(Box::new(unsafe { Library::new(library) }.map_err(missing)?));
    // SAFETY: that is its type in cuda.h.
    let query =
        unsafe { driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion") };
    let mut version = 0;
    // SAFETY: it needs no `cuInit`, and writes one int.
    unsafe { query.map_err(missing)?(&mut version) };
    Ok(version as u32)
}

/// Machine code works with any driver of its runtime's major version. PTX needs one as new.
fn check_driver(driver: u32, runtime: u32) -> Result<(), String> {
    let needed = (runtime / 1000 * 1000).max(OLDEST_DRIVER);
    let [driver_name, runtime_name, needed_name] = [driver, runtime, needed].map(version_name);
    if driver >= needed {
        return Ok(());
    }
    let rebuild =
        if driver >= OLDEST_DRIVER { ", or install CUDA 12.8 and rebuild groupmm" } else { "" };
    Err(format!(
        "the driver is for CUDA {driver_name}, but the kernels were built with CUDA {runtime_name}; \
         update the driver to one for CUDA {needed_name} or later{rebuild}"
    ))
}

pub(super) fn probe_with(shim: Result<&'static Shim, &String>, library: &str) -> Probe {
    let (shim, driver) = Unavailable::unless_both(shim, driver_version(library))?;
    check_driver(driver, shim.runtime_version()).map_err(Unavailable::despite_a_driver)?;
    shim.probe("the CUDA driver shows no GPU; check CUDA_VISIBLE_DEVICES")
}

pub(crate) fn probe() -> Probe {
    probe_with(SHIM.as_ref(), DRIVER)
}
