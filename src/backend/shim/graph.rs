//! What only the conformance suite and the benchmark ask of a GPU: events, graphs and free memory.

use std::ffi::c_void;
use std::ptr;

use super::{Queue, Shim, abi, call};
use crate::error::{Error, Result};

/// One of the runtime's objects. Its queue is the default one, since the stream may go first.
struct Handle {
    shim: &'static Shim,
    queue: abi::gmm_queue,
    object: *mut c_void,
}

impl Handle {
    fn empty(shim: &'static Shim, queue: Queue) -> Self {
        Self { shim, queue: Queue { stream: 0, ..queue }.into(), object: ptr::null_mut() }
    }
}

impl Shim {
    pub(crate) fn free_bytes(&self, queue: Queue) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, free_bytes(queue.into(), &mut bytes)) }.map(|()| bytes)
    }
}

pub(crate) struct Event(Handle);

impl Event {
    pub fn record(shim: &'static Shim, queue: Queue) -> Result<Self> {
        let mut event = Handle::empty(shim, queue);
        // SAFETY: the stream is alive, and the call writes one pointer.
        unsafe { call!(event.shim, record_event(queue.into(), &mut event.object)) }?;
        Ok(Self(event))
    }

    /// Waits for `end`.
    pub fn microseconds_until(&self, end: &Self) -> Result<f64> {
        let (start, mut ms) = (&self.0, 0.0);
        // SAFETY: both events are alive, and the call writes one float.
        unsafe { call!(start.shim, elapsed_ms(start.queue, start.object, end.0.object, &mut ms)) }?;
        Ok(f64::from(ms) * 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has it.
        let _ = unsafe { call!(self.0.shim, destroy_event(self.0.queue, self.0.object)) };
    }
}

/// Dropping it waits for the device, as a buffer's drop does, so no capture may be under way.
pub(crate) struct Graph(Handle);

// SAFETY: the runtimes let any thread use a graph, one at a time, and it is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `queue_work` puts on the stream, without running it.
    pub fn capture(
        shim: &'static Shim,
        queue: Queue,
        queue_work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (mut graph, queue) = (Handle::empty(shim, queue), queue.into());
        // SAFETY: the stream is alive.
        unsafe { call!(graph.shim, begin_capture(queue)) }?;
        let queued = queue_work();
        // SAFETY: the stream is alive, and the call writes one pointer.
        let ended = unsafe { call!(graph.shim, end_capture(queue, &mut graph.object)) };
        let graph = ended.map(|()| Self(graph));
        queued.and(graph)
    }

    /// # Safety
    /// All device memory that the captured work uses is alive until the stream has passed this.
    pub unsafe fn replay(&self, queue: Queue) -> Result<()> {
        // SAFETY: the graph and stream are alive, and the caller answers for the rest.
        unsafe { call!(self.0.shim, launch_graph(queue.into(), self.0.object)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else has it.
        let _ = unsafe { call!(self.0.shim, destroy_graph(self.0.queue, self.0.object)) };
    }
}
