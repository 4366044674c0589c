//! Streams, whose work runs as late as HIP's ordering rules allow: on the thread that waits for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::capture::{self, Capture};
use super::device::Device;
use super::work::Work;
use super::{Error, Result};

/// The order in which work was submitted, across all streams.
pub type Sequence = u64;

static NEXT_SEQUENCE: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq)]
pub enum StreamKind {
    /// Its work follows all earlier work of the blocking streams.
    Null,
    /// Its work follows all earlier work of the null stream.
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub device: usize,
    pub kind: StreamKind,
    pub capture: Mutex<Option<Capture>>,
    /// Work stays at the front until it has finished.
    queue: Mutex<VecDeque<(Sequence, Arc<Work>)>>,
    /// Held while work runs, so that waiting threads take turns.
    running: Mutex<()>,
    /// Until a wait has reported it, later work is dropped.
    fault: Mutex<Option<Error>>,
}

impl Stream {
    pub fn new(device: usize, kind: StreamKind) -> Self {
        let (capture, queue, running, fault) = Default::default();
        Self { device, kind, capture, queue, running, fault }
    }

    /// Queues the work, or adds it to the graph being captured.
    pub fn submit(&self, work: impl Into<Arc<Work>>) -> Result {
        if let Some(capture) = self.capture.lock().as_mut() {
            return capture.add(work.into());
        }
        self.enqueue(work.into()).map(drop)
    }

    pub fn enqueue(&self, work: Arc<Work>) -> Result<Sequence> {
        if self.kind == StreamKind::Null {
            capture::forbid_joining(&self.predecessors())?;
        }
        let mut queue = self.queue.lock();
        let sequence = NEXT_SEQUENCE.fetch_add(1, Ordering::Relaxed);
        queue.push_back((sequence, work));
        Ok(sequence)
    }

    pub fn synchronize(&self) -> Result {
        capture::forbid_waiting(self)?;
        if self.kind == StreamKind::Null {
            // The marker brings the blocking streams with it.
            self.enqueue(Arc::new(Work::Marker(Arc::default())))?;
        }
        self.wait_before(NEXT_SEQUENCE.load(Ordering::Relaxed))
    }

    /// Answers for the moment of the call, then runs one item of work so that polling ends.
    pub fn query(&self) -> Result {
        capture::forbid_waiting(self)?;
        let Some((sequence, _)) = self.front() else { return self.take_fault() };
        self.run_before(sequence + 1);
        Err(Error::NOT_READY)
    }

    /// Runs the work submitted before `limit`, and reports a fault in it or in what it follows.
    pub fn wait_before(&self, limit: Sequence) -> Result {
        self.run_before(limit);
        let earlier = self.predecessors().into_iter().map(|stream| stream.take_fault());
        earlier.fold(Ok(()), Result::and).and(self.take_fault())
    }

    pub fn drain(&self) {
        self.run_before(NEXT_SEQUENCE.load(Ordering::Relaxed));
    }

    pub fn take_fault(&self) -> Result {
        self.fault.lock().take().map_or(Ok(()), Err)
    }

    fn run_before(&self, limit: Sequence) {
        while let Some((sequence, work)) = self.front().filter(|(sequence, _)| *sequence < limit) {
            // No lock is held here, since two streams may each have work that follows the other's.
            self.predecessors().iter().for_each(|stream| stream.run_before(sequence));
            let _running = self.running.lock();
            if self.front().is_none_or(|(front, _)| front != sequence) {
                continue;
            }
            let is_faulted = self.fault.lock().is_some();
            if !is_faulted && let Err(fault) = work.run() {
                *self.fault.lock() = Some(fault);
            }
            self.queue.lock().pop_front();
        }
    }

    fn front(&self) -> Option<(Sequence, Arc<Work>)> {
        self.queue.lock().front().cloned()
    }

    /// The streams whose earlier work this one follows.
    fn predecessors(&self) -> Vec<Arc<Self>> {
        let device = Device::get(self.device).expect("a stream's device exists");
        match self.kind {
            StreamKind::Null => {
                let streams = device.streams.read();
                streams.iter().filter(|other| other.kind == StreamKind::Blocking).cloned().collect()
            }
            StreamKind::Blocking => vec![device.null_stream.clone()],
            StreamKind::NonBlocking => Vec::new(),
        }
    }
}
