//! The functions of `include/groupmm.h`, which documents them. They only translate arguments.
#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc)]

mod arguments;
mod fp8;
mod moe;
mod quantized;
mod routing;
mod segments;
mod sizes;
mod sparse;
mod status;
pub mod types;

use std::ffi::{c_char, c_void};

use groupmm::{Device, Result, raw};

use arguments::{device_from, device_to, null};
use status::guard;
use types::*;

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

/// Exports the two functions of a struct, which `$plan` reads. It may get a `$place` to borrow from.
macro_rules! export {
    ($call:ty, $plan:path, $workspace_bytes:ident, $run:ident $(, $place:expr)?) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $workspace_bytes(
            call: *const $call,
            options: *const groupmm_options,
            bytes: *mut usize,
        ) -> groupmm_status {
            // SAFETY: the header asks for a struct that describes live memory, and a place to write to.
            guard(|| unsafe {
                store("bytes", bytes, || Ok($plan(call, options $(, $place)?)?.workspace_bytes()))
            })
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $run(
            call: *const $call,
            options: *const groupmm_options,
            workspace: *mut c_void,
            workspace_bytes: usize,
            stream: *mut c_void,
        ) -> groupmm_status {
            let workspace = workspace.expose_provenance();
            // SAFETY: the header asks of the tensors, the workspace and the stream what `raw` does.
            guard(|| unsafe {
                raw::run(&mut $plan(call, options $(, $place)?)?, stream, workspace, workspace_bytes)
            })
        }
    };
}
export!(groupmm_problem, arguments::plan, groupmm_workspace_bytes, groupmm_run);
export!(groupmm_segments, segments::plan, groupmm_segments_workspace_bytes, groupmm_segments_run);
export!(groupmm_moe, moe::plan, groupmm_moe_workspace_bytes, groupmm_moe_run);
export!(groupmm_routing, routing::plan, groupmm_routing_workspace_bytes, groupmm_routing_run);
export!(
    groupmm_quantization,
    fp8::plan_quantization,
    groupmm_quantization_workspace_bytes,
    groupmm_quantization_run
);
export!(
    groupmm_indexing,
    sparse::plan_indexing,
    groupmm_indexing_workspace_bytes,
    groupmm_indexing_run,
    &mut None
);
export!(
    groupmm_sparse,
    sparse::plan,
    groupmm_sparse_workspace_bytes,
    groupmm_sparse_run,
    &mut None
);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_moe_explain(
    moe: *const groupmm_moe,
    options: *const groupmm_options,
    report: *mut c_char,
    bytes: *mut usize,
) -> groupmm_status {
    // SAFETY: the header asks for a struct that describes live memory, and for `*bytes` at `report`.
    // `store` has found that `bytes` is not null.
    guard(|| unsafe {
        store("bytes", bytes, || {
            let steps = moe::plan(moe, options)?.explain_steps();
            let text = String::from_iter(steps.iter().map(|step| format!("{step}\n")));
            if let Some(room) = bytes.read_unaligned().checked_sub(1) {
                if report.is_null() {
                    return Err(null("report"));
                }
                let len = text.len().min(room);
                report.copy_from_nonoverlapping(text.as_ptr().cast(), len);
                report.add(len).write(0);
            }
            Ok(text.len() + 1)
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_dequantize(
    weights: *const groupmm_quantized,
    out: *const groupmm_tensor,
    device: groupmm_device,
    stream: *mut c_void,
) -> groupmm_status {
    // SAFETY: the header asks of the tensors and the stream what `raw` does.
    guard(|| unsafe { raw::run(&mut quantized::dequantize(weights, out, device)?, stream, 0, 0) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_quantize_weights(
    weights: *const groupmm_tensor,
    to: *const groupmm_quantized,
) -> groupmm_status {
    // SAFETY: the header asks for structs that describe live host memory.
    guard(|| unsafe { quantized::quantize(weights, to) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_fp8_to_fnuz(
    weights: *const groupmm_tensor,
    scales: *const groupmm_tensor,
    to_weights: *const groupmm_tensor,
    to_scales: *const groupmm_tensor,
) -> groupmm_status {
    // SAFETY: the header asks for structs that describe live host memory.
    guard(|| unsafe { quantized::to_fnuz([weights, scales, to_weights, to_scales]) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_repack_int4(
    layout: groupmm_int4_layout,
    qweight: *const groupmm_tensor,
    scales: *const groupmm_tensor,
    qzeros: *const groupmm_tensor,
    g_idx: *const groupmm_tensor,
    to: *const groupmm_quantized,
) -> groupmm_status {
    // SAFETY: the header asks for structs that describe live host memory.
    guard(|| unsafe { quantized::repack(layout, [qweight, scales, qzeros, g_idx], to) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn groupmm_layout_bytes(
    layout: *const groupmm_layout,
    bytes: *mut usize,
) -> groupmm_status {
    // SAFETY: the header asks for a struct, and a place to write to.
    guard(|| unsafe { store("bytes", bytes, || sparse::layout_bytes(layout)) })
}

#[unsafe(no_mangle)]
pub extern "C" fn groupmm_check_device(device: groupmm_device) -> groupmm_status {
    guard(|| device_from(device)?.check())
}
