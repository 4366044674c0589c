//! The worst workspace that the contract allows: dirty, at an odd address, and with no byte to
//! spare.

use super::{Verdict, ensure};
use crate::ir::WORKSPACE_ALIGNMENT;
use crate::{Buffer, Error, Plan, Result, Stream, raw};

const DIRT: u8 = 0xff;

pub(super) struct Workspace {
    buffer: Buffer<u8>,
    /// How many guard bytes follow the workspace. That many and one more precede it.
    guard: usize,
}

impl Workspace {
    /// The workspace ends where its allocation does, so that a sanitizer or the interpreter sees
    /// any access past it.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        Self::with_guard(stream, bytes, 0)
    }

    fn with_guard(stream: &Stream, bytes: usize, guard: usize) -> Result<Self> {
        let mut buffer = Buffer::allocate(stream.device(), 1 + bytes + 2 * guard)?;
        stream.fill(&mut buffer, DIRT)?;
        stream.synchronize()?;
        Ok(Self { buffer, guard })
    }

    fn len(&self) -> usize {
        self.buffer.len() - 1 - 2 * self.guard
    }

    /// Puts the workspace between guard bytes instead, which show a stray write without a
    /// sanitizer.
    pub fn add_guards(&mut self, stream: &Stream) -> Result<()> {
        Self::with_guard(stream, self.len(), 4 * WORKSPACE_ALIGNMENT).map(|new| *self = new)
    }

    pub fn verify_guards(&self, stream: &Stream) -> Verdict {
        for start in [0, self.guard + 1 + self.len()] {
            let bytes = stream.read(&self.buffer, start, self.guard)?;
            ensure!(bytes.iter().all(|&byte| byte == DIRT), "a write missed the workspace");
        }
        Ok(())
    }

    /// Some cases and threads pass bad offsets on purpose, so it tries again after a report of those.
    ///
    /// # Safety
    /// `stream` is a live one of the device, and no other uses this meanwhile. This and the plan's
    /// tensors outlive the work, and any graph that captures it.
    pub unsafe fn run(&self, plan: &mut Plan, stream: usize) -> Result<()> {
        let stream = std::ptr::with_exposed_provenance_mut(stream);
        loop {
            // SAFETY: the caller's promise, and the range lies within the buffer.
            match unsafe {
                raw::run(plan, stream, self.buffer.address() + self.guard + 1, self.len())
            } {
                Err(Error::BadOffsets(_)) => {}
                result => return result,
            }
        }
    }
}
