//! The CPU backend. Its streams are the calling thread: work is done when a call returns.

pub(super) mod activation;
mod block;
mod elements;
mod indexing;
mod passes;
mod sparse;
mod tiles;

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use half::{bf16, f16};
use rayon::{ThreadPool, ThreadPoolBuilder};

use self::block::Float;
use super::{Backend, BackendKind, DeviceInfo, Kernel, Probe, Queue, Support, Workspace};
use crate::host::out_of_memory;
use crate::problem::{Operation, Pass, Problem};
use crate::view::{Axis, View};
use crate::{DType, E4m3, E4m3Fnuz, Error, Result};

struct Cpu {
    kernels: Vec<Kernel>,
}

fn kernel(operation: Operation, input: DType) -> Kernel {
    let job = match operation {
        Operation::ColumnSums => "column_sums_",
        Operation::Pass => "passes_",
        Operation::SparseProduct => "sparse_",
        _ => "",
    };
    Kernel {
        name: format!("cpu_{job}{input}"),
        backend: BackendKind::Cpu,
        architecture: std::env::consts::ARCH.into(),
        input,
        outputs: input.outputs().into(),
        support: Support::RunOnHardware,
        is_tuned: false,
        architecture_ids: 0..=0,
        excluded_architecture_id: None,
        operation,
        uses_tf32: false,
        alignment_bytes: 0,
        factors: Default::default(),
        output: Default::default(),
        takes_segments: !input.is_fp8(),
        only_ragged_rows: false,
        adds_bias: true,
        accumulates: true,
        takes_block_scales: true,
        widens: input.is_fp8(),
        tile: tiles::TILE,
        trims_rows: true,
        row_overhead: 0,
        shared_bytes: 0,
        sms_per_tile: 1,
        macs_per_cycle: 16,
        serving: None,
    }
}

pub(crate) fn probe() -> Probe {
    static CPU: LazyLock<Cpu> = LazyLock::new(|| {
        let for_each_type = |operation| DType::FLOATS.map(|input| kernel(operation, input));
        let operations =
            [Operation::Product, Operation::ColumnSums, Operation::Pass, Operation::SparseProduct];
        let fp8 = DType::FP8.map(|input| kernel(Operation::Product, input));
        Cpu { kernels: operations.into_iter().flat_map(for_each_type).chain(fp8).collect() }
    });
    let info = DeviceInfo {
        name: "CPU".into(),
        architecture: std::env::consts::ARCH.into(),
        // Asking rayon would start its threads, which a program that only uses a GPU never needs.
        sms: std::thread::available_parallelism().map_or(1, usize::from),
        ..DeviceInfo::default()
    };
    Ok((&*CPU, vec![info]))
}

fn bytes_at(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes, align_of::<i64>()).map_err(|_| out_of_memory(bytes))
}

/// Runs `work` in the caller's pool if it is one of rayon's threads, and otherwise in our own.
///
/// A forked child has its parent's pools but none of their threads, and would wait for ever. Nobody
/// can tell which process started the global pool, so that is never used from outside.
fn on_threads(work: impl FnOnce() + Send) -> Result<()> {
    static OWN: OnceLock<(u32, Result<ThreadPool>)> = OnceLock::new();
    let start = || {
        let pool = ThreadPoolBuilder::new().build();
        pool.map_err(|error| Error::Runtime(format!("starting threads: {error}")))
    };
    if rayon::current_thread_index().is_some() {
        work();
        return Ok(());
    }
    match OWN.get_or_init(|| (super::fork::depth(), start())) {
        (owner, Ok(pool)) if *owner == super::fork::depth() => pool.install(work),
        _ => start()?.install(work),
    }
    Ok(())
}

/// # Safety
/// As for `Backend::copy_strided`, of the given axes at the given addresses.
unsafe fn copy_axes(to: (usize, &[Axis]), from: (usize, &[Axis]), bytes: usize) {
    let (Some((to_axis, to_rest)), Some((from_axis, from_rest))) =
        (to.1.split_first(), from.1.split_first())
    else {
        // SAFETY: these are one element of each.
        return unsafe { ptr::copy_nonoverlapping(bytes_at(from.0), bytes_at(to.0), bytes) };
    };
    for i in 0..to_axis.len {
        let (to, from) = (to.0 + i * to_axis.stride * bytes, from.0 + i * from_axis.stride * bytes);
        // SAFETY: these are slices of both.
        unsafe { copy_axes((to, to_rest), (from, from_rest), bytes) };
    }
}

/// # Safety
/// As for `Backend::launch`, and the types are the problem's.
unsafe fn multiply<In: Float, Out: Float>(problem: &Problem, workspace: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match &problem.sparsity {
            Some(sparsity) => sparse::run::<In, Out>(problem, sparsity),
            None => tiles::run::<In, Out>(problem, workspace),
        }
    }
}

impl Backend for Cpu {
    fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    fn init(&self, _: Queue) -> Result<()> {
        Ok(())
    }

    /// Its offsets are on the host, so bad ones were refused.
    fn take_flag(&self, _: Queue) -> Result<bool> {
        Ok(false)
    }

    fn workspace_bytes(&self, _: usize, _: &Problem) -> Result<usize> {
        Ok(0)
    }

    unsafe fn launch(
        &self,
        _: Queue,
        _: usize,
        problem: &Problem,
        workspace: Workspace,
    ) -> Result<()> {
        let run = match (problem.input, problem.output) {
            (DType::Bf16, DType::Bf16) => multiply::<bf16, bf16>,
            (DType::Bf16, _) => multiply::<bf16, f32>,
            (DType::F16, DType::F16) => multiply::<f16, f16>,
            (DType::F16, _) => multiply::<f16, f32>,
            (DType::E4m3, DType::Bf16) => tiles::run::<E4m3, bf16>,
            (DType::E4m3, DType::F16) => tiles::run::<E4m3, f16>,
            (DType::E4m3, _) => tiles::run::<E4m3, f32>,
            (DType::E4m3Fnuz, DType::Bf16) => tiles::run::<E4m3Fnuz, bf16>,
            (DType::E4m3Fnuz, DType::F16) => tiles::run::<E4m3Fnuz, f16>,
            (DType::E4m3Fnuz, _) => tiles::run::<E4m3Fnuz, f32>,
            _ => multiply::<f32, f32>,
        };
        // SAFETY: the caller's promise, and the types are the problem's.
        on_threads(|| problem.slices().for_each(|slice| unsafe { run(slice, workspace.staged) }))
    }

    unsafe fn sweep(&self, _: Queue, _: usize, pass: &Pass, staged: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        on_threads(|| unsafe { passes::run(pass, staged) })
    }

    unsafe fn copy_strided(&self, _: Queue, to: &View, from: &View) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy_axes((to.address, &to.axes), (from.address, &from.axes), to.dtype.bytes()) };
        Ok(())
    }

    fn allocate(&self, _: Queue, bytes: usize) -> Result<usize> {
        // SAFETY: `bytes` is not 0. Zeroing makes the memory safe to read.
        let memory = unsafe { alloc::alloc_zeroed(layout(bytes)?) };
        if memory.is_null() { Err(out_of_memory(bytes)) } else { Ok(memory.expose_provenance()) }
    }

    unsafe fn release(&self, _: Queue, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { alloc::dealloc(bytes_at(address), layout(bytes)?) };
        Ok(())
    }

    unsafe fn copy(&self, _: Queue, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(bytes_at(from), bytes_at(to), bytes) };
        Ok(())
    }

    unsafe fn fill(&self, _: Queue, to: usize, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { bytes_at(to).write_bytes(byte, bytes) };
        Ok(())
    }

    fn create_stream(&self, queue: Queue) -> Result<Queue> {
        Ok(queue)
    }

    unsafe fn destroy_stream(&self, _: Queue) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self, _: Queue) -> Result<()> {
        Ok(())
    }
}
