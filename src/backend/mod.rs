//! What runs checked work: the CPU, or a vendor's shim. Nothing here validates operands.
#![allow(unsafe_code)]

#[rustfmt::skip]
mod abi;
pub(crate) mod ck;
pub(crate) mod cpu;
pub(crate) mod cutlass;
mod fork;
mod kfd;
mod libraries;
mod loader;
pub(crate) mod shim;

use crate::error::Result;
use crate::ir::{Axis, DType, DeviceInfo, Kernel, Work};

/// A backend that loaded, or why it did not.
pub(crate) type Probe = Result<(&'static dyn Backend, Vec<DeviceInfo>), Unavailable>;

#[derive(Debug, Clone)]
pub(crate) struct Unavailable {
    /// With the remedy.
    pub reason: String,
    /// Whether the machine seems to have such a GPU, so that its user should hear of this.
    pub hides_a_gpu: bool,
}

impl Unavailable {
    fn despite_a_driver(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), hides_a_gpu: true }
    }

    /// A vendor's backend needs its shim and its driver. This names each that is missing.
    fn unless_both<S, D>(
        shim: Result<S, &String>,
        driver: Result<D, String>,
    ) -> Result<(S, D), Self> {
        let without_driver = |reason| Self { reason, hides_a_gpu: false };
        match (shim, driver) {
            (Ok(shim), Ok(driver)) => Ok((shim, driver)),
            (Ok(_), Err(missing)) => Err(without_driver(missing)),
            (Err(absent), Err(missing)) => {
                Err(without_driver(format!("{absent}. Also, {missing}")))
            }
            (Err(absent), Ok(_)) => Err(Self::despite_a_driver(absent)),
        }
    }
}

/// From 1000 * major + 10 * minor.
fn version_name(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// A device of the backend, and a stream on it. Stream 0 is the default one.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Queue {
    pub device: i32,
    pub stream: usize,
    /// Whether a graph that captures a launch may let a kernel start before the last has ended.
    pub keeps_programmatic_edges: bool,
}

/// Work for one kernel.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub work: &'a Work,
    /// Its place in the backend's list.
    pub kernel: usize,
    pub device: &'a DeviceInfo,
    /// The address that the offsets of scratch count from. All steps of a plan share it.
    pub scratch: usize,
    /// The address of the kernel's own `workspace_bytes`.
    pub workspace: usize,
}

impl<'a> Launch<'a> {
    /// It has no addresses yet.
    pub fn new(work: &'a Work, kernel: usize, device: &'a DeviceInfo) -> Self {
        Self { work, kernel, device, scratch: 0, workspace: 0 }
    }
}

/// A tensor's address and axes.
pub(crate) type Strided<'a> = (usize, &'a [Axis]);

/// Addresses are in the memory of the queue's device, unless a method says otherwise.
pub(crate) trait Backend: Send + Sync {
    fn kernels(&self) -> &[Kernel];

    /// Loads the device's kernels, so that no later call has to.
    fn init(&self, queue: Queue) -> Result<()>;

    /// Waits for the device, then reads and clears its flag for bad offsets.
    fn take_flag(&self, queue: Queue) -> Result<bool>;

    /// Whether finished work had bad offsets that no earlier poll has reported. It never waits,
    /// and reports nothing while the stream is being captured.
    fn poll_flag(&self, _queue: Queue) -> Result<bool> {
        Ok(false)
    }

    /// The most SMs that can share a tile in the queue's context.
    fn largest_cluster(&self, _queue: Queue) -> Result<usize> {
        Ok(1)
    }

    /// The launch's addresses do not count.
    fn workspace_bytes(&self, launch: Launch) -> Result<usize>;

    /// Queues the work and returns without waiting.
    ///
    /// # Safety
    /// The kernel accepts the work. Its tensors and the workspace stay alive until the stream has
    /// passed this, and earlier steps fill the tables that it has there.
    unsafe fn launch(&self, queue: Queue, launch: Launch) -> Result<()>;

    /// # Safety
    /// Both have that type and one shape, are not empty, do not overlap, and outlive the work.
    unsafe fn copy_strided(
        &self,
        queue: Queue,
        to: Strided,
        from: Strided,
        dtype: DType,
    ) -> Result<()>;

    /// `bytes` is not 0. The memory suits any element type, and may be read at once.
    fn allocate(&self, queue: Queue, bytes: usize) -> Result<usize>;

    /// Waits for any work that may use the memory.
    ///
    /// # Safety
    /// `allocate` gave it with this size, and nothing queues more work on it.
    unsafe fn release(&self, queue: Queue, address: usize, bytes: usize) -> Result<()>;

    /// # Safety
    /// Both ranges, either of which may be on the host, are disjoint and outlive the work.
    unsafe fn copy(&self, queue: Queue, to: usize, from: usize, bytes: usize) -> Result<()>;

    /// # Safety
    /// The range outlives the work.
    unsafe fn fill(&self, queue: Queue, to: usize, byte: u8, bytes: usize) -> Result<()>;

    fn create_stream(&self, queue: Queue) -> Result<Queue>;

    /// # Safety
    /// `create_stream` gave the queue, and it is not used again.
    unsafe fn destroy_stream(&self, queue: Queue) -> Result<()>;

    fn synchronize(&self, queue: Queue) -> Result<()>;

    /// For what only GPUs have: events, graphs and capture.
    fn as_shim(&self) -> Option<&shim::Shim> {
        None
    }
}
