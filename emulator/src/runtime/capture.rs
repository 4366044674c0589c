//! Graph capture, and the calls that it forbids.

use std::cell::Cell;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::device::Device;
use super::stream::{Stream, StreamKind};
use super::work::Work;
use super::{Error, Result};

/// The work of one stream, in order.
pub type Graph = Vec<Arc<Work>>;

/// `hipStreamCaptureMode`.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Global = 0,
    ThreadLocal = 1,
    Relaxed = 2,
}

impl TryFrom<i32> for Mode {
    type Error = Error;

    fn try_from(value: i32) -> Result<Self> {
        let modes = [Self::Global, Self::ThreadLocal, Self::Relaxed];
        modes.into_iter().find(|&mode| mode as i32 == value).ok_or(Error::INVALID_VALUE)
    }
}

thread_local! {
    static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

pub struct Capture {
    mode: Mode,
    thread: ThreadId,
    /// `None` once a forbidden call has invalidated the capture.
    graph: Option<Graph>,
}

impl Capture {
    pub fn add(&mut self, work: Arc<Work>) -> Result {
        self.graph.as_mut().map(|graph| graph.push(work)).ok_or(Error::CAPTURE_INVALIDATED)
    }

    /// Whether it forbids this thread the calls that a graph could not replay.
    fn restricts_this_thread(&self) -> bool {
        match (self.mode, THREAD_MODE.get()) {
            (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
            (Mode::Global, Mode::Global) => true,
            _ => self.thread == thread::current().id(),
        }
    }
}

pub fn exchange_thread_mode(mode: Mode) -> Mode {
    THREAD_MODE.replace(mode)
}

pub fn begin(stream: &Stream, mode: Mode) -> Result {
    if stream.kind == StreamKind::Null {
        return Err(Error::CAPTURE_UNSUPPORTED);
    }
    let mut capture = stream.capture.lock();
    if capture.is_some() {
        return Err(Error::ILLEGAL_STATE);
    }
    *capture = Some(Capture { mode, thread: thread::current().id(), graph: Some(Vec::new()) });
    Ok(())
}

pub fn end(stream: &Stream) -> Result<Graph> {
    let mut current = stream.capture.lock();
    let capture = current.as_ref().ok_or(Error::ILLEGAL_STATE)?;
    if capture.mode != Mode::Relaxed && capture.thread != thread::current().id() {
        return Err(Error::CAPTURE_WRONG_THREAD);
    }
    current.take().and_then(|capture| capture.graph).ok_or(Error::CAPTURE_INVALIDATED)
}

/// As `hipStreamCaptureStatus` numbers it.
pub fn status(stream: &Stream) -> i32 {
    stream.capture.lock().as_ref().map_or(0, |capture| if capture.graph.is_some() { 1 } else { 2 })
}

/// The check before a call that allocates, frees or waits.
pub fn forbid_unsafe_call() -> Result {
    let mut result = Ok(());
    for device in Device::all()? {
        for stream in device.streams.read().iter() {
            if invalidate(stream, Capture::restricts_this_thread) {
                result = Err(Error::CAPTURE_UNSUPPORTED);
            }
        }
    }
    result
}

/// The check before a wait on a stream. No mode allows one on a capturing stream.
pub fn forbid_waiting(stream: &Stream) -> Result {
    if invalidate(stream, |_| true) {
        return Err(Error::CAPTURE_UNSUPPORTED);
    }
    forbid_unsafe_call()
}

/// The check before the null stream takes work that would follow these streams.
pub fn forbid_joining(streams: &[Arc<Stream>]) -> Result {
    match streams.iter().filter(|stream| invalidate(stream, |_| true)).count() {
        0 => Ok(()),
        _ => Err(Error::CAPTURE_IMPLICIT),
    }
}

/// Invalidates the stream's capture if it has one that `is_affected`.
fn invalidate(stream: &Stream, is_affected: impl Fn(&Capture) -> bool) -> bool {
    let mut capture = stream.capture.lock();
    let affected = capture.as_mut().filter(|capture| is_affected(capture));
    affected.map(|capture| capture.graph = None).is_some()
}
