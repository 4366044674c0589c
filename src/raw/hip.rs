//! The same door, in the types of `hip-runtime-sys`. `examples/hip.rs` shows it in use.
//!
//! That crate links a HIP runtime, so the process has one from its start, and groupmm uses it.

use hip_runtime_sys::{hipDeviceptr_t, hipError_t, hipGetDevice, hipStream_t};

use crate::error::require;
use crate::{BackendKind, DType, Device, Error, Plan, Result, Tensor, TensorMut};

/// The device that `hipSetDevice` last chose on this thread.
pub fn current_device() -> Result<Device> {
    // This first reports a machine with no GPU, and the remedy.
    Device::new(BackendKind::Ck, 0)?;
    let mut ordinal = 0;
    // SAFETY: it writes one int, and returns only codes that the crate's enum has.
    match unsafe { hipGetDevice(&mut ordinal) } {
        hipError_t::hipSuccess => Device::new(BackendKind::Ck, ordinal as usize),
        error => Err(Error::Runtime(format!("HIP: reading the current device: {error:?}"))),
    }
}

/// An input in memory from `hipMalloc` or its like. Strides count elements.
///
/// # Safety
/// As for [`raw::tensor`](super::tensor).
pub unsafe fn tensor<'a>(
    device: Device,
    memory: hipDeviceptr_t,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> Result<Tensor<'a>> {
    // SAFETY: the caller's promise.
    unsafe { super::tensor(on_hip(device)?, memory.expose_provenance(), dtype, shape, strides) }
}

/// An output in memory from `hipMalloc` or its like. Strides count elements.
///
/// # Safety
/// As for [`raw::tensor_mut`](super::tensor_mut).
pub unsafe fn tensor_mut<'a>(
    device: Device,
    memory: hipDeviceptr_t,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> Result<TensorMut<'a>> {
    // SAFETY: the caller's promise.
    unsafe { super::tensor_mut(on_hip(device)?, memory.expose_provenance(), dtype, shape, strides) }
}

/// Queues `plan` on a HIP stream, with the caller's scratch memory.
///
/// # Safety
/// As for [`raw::run`](super::run).
pub unsafe fn run(
    plan: &mut Plan<'_>,
    stream: hipStream_t,
    workspace: hipDeviceptr_t,
    workspace_bytes: usize,
) -> Result<()> {
    on_hip(plan.device())?;
    // SAFETY: the caller's promise.
    unsafe { super::run(plan, stream.cast(), workspace.expose_provenance(), workspace_bytes) }
}

fn on_hip(device: Device) -> Result<Device> {
    require!(device.backend_kind() == BackendKind::Ck, "{device} is not a HIP device");
    Ok(device)
}
