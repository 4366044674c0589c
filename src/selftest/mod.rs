//! The test that a kernel passes before its first use on hardware where it has never run. Each of
//! its trials runs on the kernel and on the CPU, and their results must agree.
#![allow(unsafe_code)]

mod activated;
mod auxiliary;
mod extra_k;
mod gemm;
mod slots;
mod sparse;
mod trial;

use std::collections::hash_map::{Entry, HashMap};

pub(crate) use self::trial::Trial;
use crate::backend::shim::Shim;
use crate::backend::{Backend, Launch, Queue};
use crate::error::{Error, Result};
use crate::ir::{DeviceInfo, Features, Kernel, Operation, WORKSPACE_ALIGNMENT};

/// Enough for any trial, and for any kernel's own workspace after it.
const MEMORY_BYTES: usize = 8 << 20;

/// A device keeps it, because freeing memory waits for all of its streams, which a call must not do.
/// It has buffers for each context in which it has run, since the caller may destroy an earlier one.
#[derive(Default)]
pub(crate) struct SelfTest(HashMap<u64, Buffers>);

/// A private stream and memory.
struct Buffers {
    backend: &'static dyn Backend,
    queue: Queue,
    memory: Option<usize>,
}

/// Small ones that try all that the kernel has declared. Each is made when its turn comes.
fn trials(kernel: &Kernel) -> impl Iterator<Item = Result<Trial>> {
    let again = kernel.takes(Features::EXTRA_K).then(|| of_its_operation(kernel));
    let extra = again.into_iter().flatten().filter_map(|it| it.map(extra_k::trial).transpose());
    of_its_operation(kernel).chain(extra)
}

fn of_its_operation(kernel: &Kernel) -> Box<dyn Iterator<Item = Result<Trial>> + '_> {
    match kernel.operation {
        Operation::Gemm | Operation::BiasGradient => Box::new(gemm::trials(kernel).map(Ok)),
        Operation::ActivatedGemm => Box::new(activated::trials(kernel).map(Ok)),
        Operation::SlotGemm => Box::new(slots::trials(kernel).map(Ok)),
        Operation::SparseGemm => Box::new(sparse::trials(kernel)),
        Operation::Aux => Box::new([Ok(auxiliary::trial(kernel.input))].into_iter()),
    }
}

impl Buffers {
    /// Returns the trial's memory as the kernel leaves it.
    fn run(&mut self, trial: &Trial, kernel: usize, device: &DeviceInfo) -> Result<Vec<u8>> {
        let (backend, queue, mut found) = (self.backend, self.queue, trial.memory.clone());
        let allocate = || backend.allocate(queue, MEMORY_BYTES + WORKSPACE_ALIGNMENT);
        let memory = *self.memory.insert(self.memory.map_or_else(allocate, Ok)?);
        let (scratch, host) =
            (memory.next_multiple_of(WORKSPACE_ALIGNMENT), found.as_mut_ptr().expose_provenance());
        let queue_all = || {
            assert!(found.len() <= MEMORY_BYTES, "there is room for every trial");
            // SAFETY: both have that size, and outlive the wait below.
            unsafe { backend.copy(queue, scratch, host, found.len()) }?;
            for work in &trial.steps {
                let workspace = scratch + found.len();
                let launch = Launch { scratch, workspace, ..Launch::new(work, kernel, device) };
                assert!(found.len() + backend.workspace_bytes(launch)? <= MEMORY_BYTES);
                // SAFETY: the trial suits the kernel, and touches only its own memory.
                unsafe { backend.launch(queue, launch) }?;
            }
            // SAFETY: as for the first copy.
            unsafe { backend.copy(queue, host, scratch, found.len()) }
        };
        queue_all().and(backend.synchronize(queue)).map(|()| found)
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let (backend, bytes) = (self.backend, MEMORY_BYTES + WORKSPACE_ALIGNMENT);
        // SAFETY: nothing else has either. A failure means that the context is lost.
        unsafe {
            _ = self.memory.map(|memory| backend.release(self.queue, memory, bytes));
            _ = backend.destroy_stream(self.queue);
        }
    }
}

impl SelfTest {
    /// Whether kernel `index` of the shim gives the right answers on the queue's device, in the
    /// context that has that id. It may run while the caller's thread captures a graph.
    pub fn passes(
        &mut self,
        shim: &'static Shim,
        device: &DeviceInfo,
        (queue, context): (Queue, u64),
        index: usize,
    ) -> Result<bool> {
        let mut test = || {
            let buffers = match self.0.entry(context) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Buffers {
                    backend: shim,
                    queue: shim.create_stream(queue)?,
                    memory: None,
                }),
            };
            for trial in trials(&shim.kernels()[index]) {
                let trial = trial?;
                if !trial.agrees(&buffers.run(&trial, index, device)?, &trial.expected()?) {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let mut verdict = Err(Error::Runtime("the self-test did not finish".into()));
        shim.outside_capture(queue, &mut || verdict = test())?;
        verdict
    }
}

#[cfg(test)]
mod tests;
