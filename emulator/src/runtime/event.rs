//! Events. Their times are those at which the host interpreted the work.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::stream::{Sequence, Stream};
use super::work::Work;
use super::{Error, Result, capture};

#[derive(Default)]
pub struct Event(Mutex<State>);

#[derive(Clone, Default)]
enum State {
    #[default]
    Unused,
    Captured,
    Recorded {
        stream: Arc<Stream>,
        sequence: Sequence,
        reached: Arc<OnceLock<Instant>>,
    },
}

impl Event {
    pub fn record(&self, stream: Arc<Stream>) -> Result {
        let is_capturing = stream.capture.lock().is_some();
        *self.0.lock() = if is_capturing {
            State::Captured
        } else {
            let reached = Arc::default();
            let sequence = stream.enqueue(Arc::new(Work::Marker(Arc::clone(&reached))))?;
            State::Recorded { stream, sequence, reached }
        };
        Ok(())
    }

    pub fn synchronize(&self) -> Result {
        capture::forbid_unsafe_call()?;
        let state = self.0.lock().clone();
        match state {
            State::Unused => Ok(()),
            State::Captured => Err(Error::CAPTURED_EVENT),
            State::Recorded { stream, sequence, .. } => stream.wait_before(sequence + 1),
        }
    }

    /// The milliseconds from `start` to this event, which are negative if this came first.
    pub fn milliseconds_since(&self, start: &Self) -> Result<f32> {
        let (start, end) = (start.time()?, self.time()?);
        Ok(1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }

    fn time(&self) -> Result<Instant> {
        match &*self.0.lock() {
            State::Unused => Err(Error::INVALID_HANDLE),
            State::Captured => Err(Error::CAPTURED_EVENT),
            State::Recorded { reached, .. } => reached.get().copied().ok_or(Error::NOT_READY),
        }
    }
}
