//! What runs a checked problem: the CPU, or a vendor's shim. Nothing here validates operands.
#![allow(unsafe_code)]

#[rustfmt::skip]
mod abi;
pub(crate) mod ck;
pub(crate) mod cpu;
pub(crate) mod cutlass;
mod fork;
mod kernel;
pub(crate) mod known_answer;
mod loader;
pub(crate) mod select;
pub(crate) mod shim;

use std::fmt;

pub use kernel::{Kernel, Support};
pub(crate) use kernel::{OperandRule, Serving};

use crate::Result;
use crate::problem::{Pass, Problem};
use crate::view::View;

pub(crate) const WORKSPACE_ALIGNMENT: usize = abi::GMM_WORKSPACE_ALIGNMENT as usize;
/// It divides the depth of the pieces into which a shim cuts groups.
pub(crate) const PIECE_GRANULE: usize = abi::GMM_PIECE_GRANULE as usize;
/// How many f32 a backend may keep in scratch memory while it quantises a whole tensor.
pub(crate) const MOST_MAXIMA: usize = abi::GMM_MOST_MAXIMA as usize;
/// How many columns the blocks of one run of a layout have together, at most.
pub(crate) const RUN_COLS: usize = abi::GMM_RUN_COLS as usize;

/// A family of devices, and the kernels for them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// NVIDIA GPUs.
    Cutlass,
    /// AMD GPUs.
    Ck,
    /// The host.
    Cpu,
}

impl BackendKind {
    /// The name of its runtime.
    pub(crate) fn runtime(self) -> &'static str {
        match self {
            Self::Cutlass => "CUDA",
            Self::Ck => "HIP",
            Self::Cpu => "CPU",
        }
    }
}

/// As `GROUPMM_BACKEND` names it.
impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cutlass => "cutlass",
            Self::Ck => "ck",
            Self::Cpu => "cpu",
        })
    }
}

/// What a backend reports of one device.
#[derive(Debug, Clone, Default)]
pub(crate) struct DeviceInfo {
    pub name: String,
    pub architecture: String,
    /// In the vendor's numbering: 90 for sm90, and 0x942 for gfx942.
    pub architecture_id: u32,
    /// Multiprocessors, or the CPU's threads.
    pub sms: usize,
    /// The most shared memory, or LDS, that one block can have.
    pub shared_bytes: usize,
    pub memory_bytes: Option<u64>,
}

impl DeviceInfo {
    pub fn sms_within(&self, limit: Option<usize>) -> usize {
        limit.map_or(self.sms, |most| most.min(self.sms))
    }
}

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
#[derive(Debug, Clone, Copy)]
pub(crate) struct Queue {
    pub device: i32,
    pub stream: usize,
    /// Whether a graph that captures a launch may let a kernel start before the last has ended.
    pub keeps_programmatic_edges: bool,
}

/// The addresses of a launch's scratch memory.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Workspace {
    /// Where the offsets of staged operands count from. All steps of a plan share it.
    pub staged: usize,
    /// The kernel's own `workspace_bytes`.
    pub own: usize,
}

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

    /// The most multiprocessors that can share a tile in the queue's context.
    fn largest_cluster(&self, _queue: Queue) -> Result<usize> {
        Ok(1)
    }

    fn workspace_bytes(&self, kernel: usize, problem: &Problem) -> Result<usize>;

    /// Queues the work and returns without waiting.
    ///
    /// # Safety
    /// The kernel accepts the problem. Its tensors and the workspace stay alive until the stream
    /// has passed this, and earlier steps fill the tables that it has there.
    unsafe fn launch(
        &self,
        queue: Queue,
        kernel: usize,
        problem: &Problem,
        workspace: Workspace,
    ) -> Result<()>;

    /// The same for a pass, whose kernel has no workspace of its own.
    ///
    /// # Safety
    /// As for `launch`.
    unsafe fn sweep(&self, queue: Queue, kernel: usize, pass: &Pass, staged: usize) -> Result<()>;

    /// # Safety
    /// The views have one shape and type, are not empty, do not overlap, and outlive the work.
    unsafe fn copy_strided(&self, queue: Queue, to: &View, from: &View) -> Result<()>;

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
