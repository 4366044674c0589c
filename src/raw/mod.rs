//! The one door for memory and streams that groupmm does not own: those of cudarc, PyTorch or
//! any other library. `examples/cudarc.rs` shows it in use.
#![allow(unsafe_code)]

#[cfg(feature = "hip-runtime-sys")]
pub mod hip;

use std::ffi::c_void;

use crate::backend::Queue;
use crate::error::require;
use crate::ops::checked_grid;
use crate::view::View;
use crate::{BlockLayout, DType, Device, Plan, Result, Tensor, TensorMut, Weights};

/// An input at `address` on `device`. Strides count elements.
///
/// # Safety
/// The memory that `shape` and `strides` reach is readable on `device`. It stays so, and is not
/// written, for `'a` and until every launch that reads it has finished. An empty tensor's address
/// may be anything.
pub unsafe fn tensor<'a>(
    device: Device,
    address: usize,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> Result<Tensor<'a>> {
    View::new(device, address, dtype, shape, strides).map(Tensor::from_view)
}

/// An output at `address` on `device`. Strides count elements.
///
/// # Safety
/// As for [`tensor`], and the memory is writable, and nothing else uses it while a launch writes
/// it. It may overlap the call's own inputs: that is refused with an error.
pub unsafe fn tensor_mut<'a>(
    device: Device,
    address: usize,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> Result<TensorMut<'a>> {
    View::new(device, address, dtype, shape, strides).map(TensorMut::from_view)
}

/// Adapters that are separate allocations. `addresses` holds an `i64` for each, on the host or the
/// device. Its matrix begins `offset` elements further on, and has the type of the call's `x`.
///
/// # Safety
/// As for [`tensor`], of the part within its rank of each matrix that some row uses, and no output
/// overlaps one. The other addresses may be anything.
pub unsafe fn weight_pointers<'a>(
    addresses: Tensor<'a>,
    offset: usize,
    shape: [usize; 2],
    strides: [usize; 2],
) -> Weights<'a> {
    Weights::pointers(addresses, offset, shape, strides)
}

/// How many `i32` the tables of a [`block_layout`] have.
pub fn block_layout_len(shape: [usize; 3], block: usize, blocks: usize) -> Result<usize> {
    checked_grid(shape, block, blocks).map(|grid| grid.table_len())
}

/// A layout of so many `blocks`, whose tables are at `address` on `device`.
/// [`BlockLayout::update`] fills them. They hold no addresses, so a copy serves on any device, with
/// this version of groupmm.
///
/// # Safety
/// As for [`tensor_mut`], of [`block_layout_len`] aligned `i32`, for as long as the layout lives. By
/// the time that a GEMM runs, an update with these sizes has filled them.
pub unsafe fn block_layout(
    device: Device,
    address: usize,
    shape: [usize; 3],
    block: usize,
    blocks: usize,
) -> Result<BlockLayout> {
    checked_grid(shape, block, blocks).map(|grid| BlockLayout::at(grid, device, address))
}

/// Queues `plan` on a foreign stream, with the caller's workspace, which may be dirty. It
/// neither waits nor allocates device memory, so a graph can capture it. On the CPU, `stream` is
/// ignored and the work is done when this returns. Outside a capture it reports an earlier call's bad
/// offsets, as [`Plan::run`] does.
///
/// # Safety
/// `stream` is a live `CUstream` or `hipStream_t` of the plan's device, or null for its default
/// stream. `workspace` is the address of `workspace_bytes` bytes on that device, which nothing else uses
/// until the stream has passed this call. Those bytes and the plan's tensors stay alive until
/// then, or for as long as a graph that captured the call may be replayed.
pub unsafe fn run(
    plan: &mut Plan<'_>,
    stream: *mut c_void,
    workspace: usize,
    workspace_bytes: usize,
) -> Result<()> {
    let needed = plan.workspace_bytes();
    require!(
        workspace_bytes >= needed && (workspace != 0 || needed == 0),
        "the workspace has {workspace_bytes} bytes at {workspace:#x}, but the plan needs {needed}"
    );
    let queue = Queue { stream: stream.expose_provenance(), ..plan.device().default_queue() };
    // SAFETY: the caller promises all that `launch` asks, and the size was just checked.
    unsafe { plan.launch(queue, workspace) }
}
