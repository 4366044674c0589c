//! The CPU backend. Its streams are the calling thread: work is done when a call returns.

mod activation;
mod auxiliary;
mod block;
pub(crate) mod conversions;
pub(crate) mod elements;
mod indexing;
mod microkernels;
mod sparse;
mod tiles;

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Backend, Launch, Probe, Queue, Strided};
use crate::error::{Error, Result};
use crate::host::out_of_memory;
use crate::ir::{BackendKind, DType, DeviceInfo, Features, Format, Kernel, Operation, Schedule};
use crate::ir::{Scaling, Shape, Support, Work};

struct Cpu {
    kernels: Vec<Kernel>,
}

/// Its code takes any formats, since it upcasts each operand to f32 by itself.
fn kernel(operation: Operation, formats: Vec<[Format; 2]>) -> Kernel {
    let (input, is_quantised) = (formats[0][0].element, formats[0][0].scales.is_some());
    let epilogue =
        Features::OPERAND_LISTS | Features::ALPHA | Features::BIAS | Features::ACCUMULATE;
    let rows = epilogue | Features::RAGGED_ROWS | Features::GATHER | Features::SCATTER;
    let scales = Features::NARROW_SCALES | Features::WIDE_COLUMN_SCALES | Features::ANY_BLOCK_COLS;
    let others = epilogue | Features::RAGGED_K | Features::BATCHED | Features::LIST;
    let (job, features) = match operation {
        Operation::Gemm if is_quantised => ("", rows | scales),
        Operation::Gemm => ("", rows | others | Features::SEGMENTS),
        Operation::BiasGradient => ("bias_gradient_", others),
        Operation::SparseGemm => {
            ("sparse_", Features::BATCHED | Features::ALPHA | Features::ACCUMULATE)
        }
        Operation::Aux => ("aux_", Features::empty()),
        Operation::ActivatedGemm | Operation::SlotGemm => {
            unreachable!("it sorts and activates in auxiliary kernels")
        }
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
        formats,
        features,
        uses_tf32: false,
        upcasts: is_quantised,
        alignment_bytes: 0,
        rules: Default::default(),
        shared_bytes: 0,
        sms_per_tile: 1,
        // A sparse kernel's k-block must lie within the smallest block.
        tile: match operation {
            Operation::SparseGemm => Shape { k: 16, ..tiles::TILE },
            _ => tiles::TILE,
        },
        macs_per_cycle: 16,
        schedule: Schedule::Persistent { trims_rows: true, row_overhead: 0 },
        fitted: None,
        index: 0,
    }
}

pub(crate) static CPU: LazyLock<&dyn Backend> = LazyLock::new(|| {
    use Operation::{Aux, BiasGradient, Gemm, SparseGemm};
    let for_each_type = |operation| DType::FLOATS.map(|it| kernel(operation, vec![[it.into(); 2]]));
    let plain = [Gemm, BiasGradient, Aux, SparseGemm].into_iter().flat_map(for_each_type);
    let fp8 = DType::FP8.map(|dtype| kernel(Gemm, Scaling::all_formats(dtype)));
    Box::leak(Box::new(Cpu { kernels: plain.chain(fp8).collect() }))
});

pub(crate) fn probe() -> Probe {
    let info = DeviceInfo {
        name: "CPU".into(),
        architecture: std::env::consts::ARCH.into(),
        // Asking rayon would start its threads, which a program that only uses a GPU never needs.
        sms: std::thread::available_parallelism().map_or(1, usize::from),
        ..DeviceInfo::default()
    };
    Ok((*CPU, vec![info]))
}

fn bytes_at(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes, align_of::<i64>()).map_err(|_| out_of_memory(bytes))
}

/// Runs `work` as compiled for the CPU's widest vectors, which changes no bit. That reaches only what is
/// inlined into it.
#[inline(always)]
fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Runs `work` in the caller's pool if it is one of rayon's threads, and otherwise in our own.
///
/// A forked child has its parent's pools but none of their threads, and would wait for ever. Nobody
/// can tell which process started the global pool, so that is never used from outside.
pub(crate) fn on_threads(work: impl FnOnce() + Send) -> Result<()> {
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
unsafe fn copy_axes(to: Strided, from: Strided, bytes: usize) {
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

    fn workspace_bytes(&self, _: Launch) -> Result<usize> {
        Ok(0)
    }

    unsafe fn launch(&self, _: Queue, Launch { work, scratch, .. }: Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        on_threads(|| unsafe {
            match work {
                Work::Aux(aux) => auxiliary::run(aux, scratch),
                Work::Gemm(gemm) => match &gemm.sparsity {
                    Some(sparsity) => sparse::run(gemm, sparsity, scratch),
                    None => gemm.outputs().for_each(|output| tiles::run(output, scratch)),
                },
            }
        })
    }

    unsafe fn copy_strided(
        &self,
        _: Queue,
        to: Strided,
        from: Strided,
        dtype: DType,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy_axes(to, from, dtype.bytes()) };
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
