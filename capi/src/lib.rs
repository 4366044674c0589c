//! The functions of `include/groupmm.h`, which documents them. They only translate arguments.
#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc)]

mod arguments;
mod segments;
mod status;
mod types;

use std::ffi::{c_char, c_void};

use groupmm::{Device, Result, raw};

use arguments::{device_from, device_to, null, plan};
use status::guard;
use types::{groupmm_device, groupmm_options, groupmm_problem, groupmm_segments, groupmm_status};

/// Stores the result of `find`, which does not run unless there is a place for it.
///
/// # Safety
/// `place` is null, or may be written.
unsafe fn store<T>(name: &str, place: *mut T, find: impl FnOnce() -> Result<T>) -> Result<()> {
    if place.is_null() {
        return Err(null(name));
    }
    // SAFETY: it is not null, so the caller's promise holds.
    find().map(|value| unsafe { place.write_unaligned(value) })
}

#[unsafe(no_mangle)]
pub extern "C" fn groupmm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn groupmm_last_error() -> *const c_char {
    status::last_message()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_preferred_device(device: *mut groupmm_device) -> groupmm_status {
    // SAFETY: the header asks for a place to write to.
    guard(|| unsafe { store("device", device, || Device::preferred().and_then(device_to)) })
}

#[unsafe(no_mangle)]
pub extern "C" fn groupmm_init(device: groupmm_device) -> groupmm_status {
    guard(|| device_from(device)?.init())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_workspace_bytes(
    problem: *const groupmm_problem,
    options: *const groupmm_options,
    bytes: *mut usize,
) -> groupmm_status {
    // SAFETY: the header asks for a problem that describes live memory, and a place to write to.
    guard(|| unsafe { store("bytes", bytes, || Ok(plan(problem, options)?.workspace_bytes())) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_run(
    problem: *const groupmm_problem,
    options: *const groupmm_options,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> groupmm_status {
    let workspace = workspace.expose_provenance();
    // SAFETY: the header asks of the tensors, the workspace and the stream what `raw` does.
    guard(|| unsafe { raw::run(&mut plan(problem, options)?, stream, workspace, workspace_bytes) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_segments_workspace_bytes(
    given: *const groupmm_segments,
    options: *const groupmm_options,
    bytes: *mut usize,
) -> groupmm_status {
    // SAFETY: as for `groupmm_workspace_bytes`.
    guard(|| unsafe {
        store("bytes", bytes, || Ok(segments::plan(given, options)?.workspace_bytes()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_segments_run(
    given: *const groupmm_segments,
    options: *const groupmm_options,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> groupmm_status {
    let workspace = workspace.expose_provenance();
    // SAFETY: as for `groupmm_run`.
    guard(|| unsafe {
        raw::run(&mut segments::plan(given, options)?, stream, workspace, workspace_bytes)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn groupmm_check_device(device: groupmm_device) -> groupmm_status {
    guard(|| device_from(device)?.check())
}
