//! A checked call with its kernels chosen, ready to run.
#![allow(unsafe_code)]

mod choice;
mod explain;
mod ranking;
mod repacking;

use std::marker::PhantomData;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use self::choice::Chooser;
pub use self::explain::Explanation;
use self::repacking::Repacked;
use crate::backend::{Launch, Queue};
use crate::device::Device;
use crate::error::Result;
use crate::host::TryGrow;
use crate::ir::{DenseCopy, Gemm, Kernel, Scratch, WORKSPACE_ALIGNMENT, Work};
use crate::settings;
use crate::stream::Stream;
use crate::tensor::TensorMut;

/// A call whose arguments have been accepted. It borrows its tensors, and may run any number of times.
#[derive(Debug)]
pub struct Plan<'a> {
    device: Device,
    /// At least one.
    steps: Steps,
    scratch: Scratch,
    workspace_bytes: usize,
    /// The part of that which widening and repacking take.
    pub(crate) copies_bytes: usize,
    tensors: PhantomData<TensorMut<'a>>,
}

type Steps = SmallVec<[Step; 1]>;

/// One kernel's work.
#[derive(Debug)]
struct Step {
    work: Work,
    /// Its place in the backend's list.
    kernel: usize,
    is_forced: bool,
    /// If its weights have been widened, the GEMM that it is a part of.
    quantized: Option<Arc<Gemm>>,
    /// Likewise, if its operands have been repacked.
    repacked: Option<Arc<Repacked>>,
}

impl Step {
    fn workspace_bytes(&self, device: Device, kernel: usize) -> Result<usize> {
        device.backend().workspace_bytes(Launch::new(&self.work, kernel, device.info()))
    }
}

impl Plan<'_> {
    pub(crate) fn new(
        chooser: &Chooser,
        works: impl IntoIterator<Item = Work>,
        scratch: Scratch,
    ) -> Result<Self> {
        let (device, steps, tensors) = (chooser.device, SmallVec::new(), PhantomData);
        let mut plan =
            Self { device, steps, scratch, workspace_bytes: 0, copies_bytes: 0, tensors };
        for work in works {
            for work in chooser.split(work)? {
                plan.steps.push(chooser.step(work)?);
            }
        }
        let (mut own, bytes) = (plan.kernels_bytes()?, plan.scratch.bytes);
        if plan.steps.iter().any(|step| step.repacked.is_some()) {
            plan.expand(own, |step, scratch, all| match step.repacked.as_deref() {
                Some(repacked) => chooser.add_repacked((&step, repacked), scratch, all),
                None => all.try_push(step),
            })?;
            own = plan.kernels_bytes()?;
        }
        if plan.steps.iter().any(|step| step.quantized.is_some()) {
            plan.expand(own, |step, scratch, all| match step.quantized.as_deref() {
                Some(quantized) => chooser.add_widened((&step, quantized), scratch, all),
                None => all.try_push(step),
            })?;
        }
        plan.copies_bytes = plan.scratch.bytes - bytes;
        if plan.scratch.bytes + own > 0 && !plan.is_noop() {
            plan.workspace_bytes = plan.scratch.bytes + own + WORKSPACE_ALIGNMENT - 1;
        }
        Ok(plan)
    }

    /// The most workspace that a step's kernel needs for itself.
    fn kernels_bytes(&self) -> Result<usize> {
        let mut each = self.steps.iter().map(|step| step.workspace_bytes(self.device, step.kernel));
        each.try_fold(0, |most, bytes| Ok(most.max(bytes?)))
    }

    /// Replaces each step by those that `add` makes of it. They share the scratch that this adds, and `add`
    /// learns how much of that any limit leaves beside the kernels' `own` bytes.
    fn expand(
        &mut self,
        own: usize,
        add: impl Fn(Step, (&mut Scratch, Option<usize>), &mut Steps) -> Result<()>,
    ) -> Result<()> {
        let (start, mut end) = (self.scratch.bytes, self.scratch.bytes);
        let room = self.scratch.limit.map(|limit| {
            let left = limit.saturating_sub(start + own + WORKSPACE_ALIGNMENT - 1);
            left / WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT
        });
        for step in std::mem::take(&mut self.steps) {
            self.scratch.bytes = start;
            add(step, (&mut self.scratch, room), &mut self.steps)?;
            end = end.max(self.scratch.bytes);
        }
        self.scratch.bytes = end;
        Ok(())
    }

    fn is_noop(&self) -> bool {
        self.steps[0].work.as_gemm().is_some_and(|gemm| gemm.is_noop)
    }

    /// One for each step, and those of split-K. It leaves out those that follow from the call alone,
    /// which every GPU has alike: for host tables, for many groups and for a long sort.
    #[cfg(all(test, feature = "cli"))]
    pub(crate) fn launches(&self) -> usize {
        let of = |step: &Step| match step.work.as_gemm().and_then(|gemm| gemm.split_k) {
            None => 1,
            Some(crate::ir::SplitK::All { .. }) => 3,
            Some(crate::ir::SplitK::Hot { .. }) => 4,
        };
        self.steps.iter().map(of).sum()
    }

    /// Its first GEMM, if it has one.
    fn main_step(&self) -> &Step {
        self.steps.iter().find(|step| step.work.as_gemm().is_some()).unwrap_or(&self.steps[0])
    }

    /// Where its tensors are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The kernel that serves it, or the first GEMM of [`lora`](crate::lora) or of a layer.
    pub fn kernel(&self) -> &'static Kernel {
        &self.device.backend().kernels()[self.main_step().kernel]
    }

    /// How much workspace [`raw::run`](crate::raw::run) needs, at any alignment. It does not depend
    /// on the offsets' values.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Why it has that kernel.
    pub fn explain(&self) -> Explanation {
        self.main_step().explain(self.device)
    }

    /// The same for each of its steps in order, of which a layer has several.
    pub fn explain_steps(&self) -> Vec<Explanation> {
        self.steps.iter().map(|step| step.explain(self.device)).collect()
    }

    /// Queues the call on `stream`, with the stream's workspace, and does not wait.
    ///
    /// If finished work on the device had bad offsets, it instead fails with
    /// [`Error::BadOffsets`](crate::Error::BadOffsets), once.
    pub fn run(&mut self, stream: &mut Stream) -> Result<()> {
        if self.is_noop() {
            return stream.device().report_bad_offsets(stream.queue());
        }
        stream.serve("the plan", self.device)?;
        let workspace = stream.workspace(self.workspace_bytes)?;
        // SAFETY: only this stream uses its workspace. That and the tensors are either host memory,
        // which is borrowed until the work is done, or buffers, which wait for it when dropped.
        // Tensors from `raw` have their maker's promise.
        unsafe { self.launch(stream.queue(), workspace) }
    }

    /// # Safety
    /// As for [`raw::run`](crate::raw::run), with a workspace of `workspace_bytes`.
    pub(crate) unsafe fn launch(&mut self, queue: Queue, workspace: usize) -> Result<()> {
        let (device, backend) = (self.device, self.device.backend());
        device.report_bad_offsets(queue)?;
        if self.is_noop() {
            return Ok(());
        }
        let queue =
            Queue { keeps_programmatic_edges: settings::keeps_programmatic_edges()?, ..queue };
        let kernels = self.steps.iter().map(|step| step.kernel_on(device, queue));
        let kernels = kernels.collect::<Result<SmallVec<[_; 16]>>>()?;
        let scratch = workspace.next_multiple_of(WORKSPACE_ALIGNMENT);
        let workspace = scratch + self.scratch.bytes;
        // SAFETY: the caller keeps all memory alive. Validation made the copies' shapes and the
        // workspace's layout, and refused an output that overlaps anything.
        unsafe {
            let copy = |copy: &DenseCopy, is_inward| {
                let axes = copy.dense_axes();
                let (own, dense) = ((copy.address, &*copy.axes), (scratch + copy.offset, &*axes));
                let (to, from) = if is_inward { (dense, own) } else { (own, dense) };
                backend.copy_strided(queue, to, from, copy.dtype)
            };
            // An output goes in too, since parts of it may be kept or added to.
            self.scratch.copies.iter().try_for_each(|it| copy(it, true))?;
            for (Step { work, .. }, kernel) in self.steps.iter().zip(kernels) {
                let launch =
                    Launch { scratch, workspace, ..Launch::new(work, kernel, device.info()) };
                backend.launch(queue, launch)?;
                device.note_launch(kernel);
            }
            self.scratch.copies.iter().filter(|it| it.is_output).try_for_each(|it| copy(it, false))
        }
    }
}
