//! Streams and events.

use std::sync::Arc;

use super::{Handle, Out, Status, enter, produce};
use crate::runtime::device::Device;
use crate::runtime::event::Event;
use crate::runtime::stream::{Stream, StreamKind};
use crate::runtime::{Error, Handles, Result};

/// `hipStreamLegacy`, another name for the null stream.
const LEGACY: Handle = 1;

static STREAMS: Handles<Stream> = Handles::new();
static EVENTS: Handles<Event> = Handles::new();

pub(super) fn find_stream(handle: Handle) -> Result<Arc<Stream>> {
    match handle {
        0 | LEGACY => Ok(Device::current()?.null_stream.clone()),
        _ => STREAMS.get(handle),
    }
}

/// Creates a stream that orders with the null stream.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreate(stream: Out<Handle>) -> Status {
    hipStreamCreateWithFlags(stream, 0)
}

/// Creates a stream. With `hipStreamNonBlocking` (1), it does not order with the null stream.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithFlags(stream: Out<Handle>, flags: u32) -> Status {
    produce(stream, || {
        let kind = match flags {
            0 => StreamKind::Blocking,
            1 => StreamKind::NonBlocking,
            _ => return Err(Error::INVALID_VALUE),
        };
        let device = Device::current()?;
        let stream = Arc::new(Stream::new(device.index, kind));
        device.streams.write().push(stream.clone());
        Ok(STREAMS.insert(stream))
    })
}

/// Destroys a stream, after running its work.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamDestroy(stream: Handle) -> Status {
    enter(|| {
        let stream = STREAMS.remove(stream)?;
        stream.drain();
        Device::get(stream.device)?.streams.write().retain(|other| !Arc::ptr_eq(other, &stream));
        stream.take_fault()
    })
}

/// Waits for a stream.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamSynchronize(stream: Handle) -> Status {
    enter(|| find_stream(stream)?.synchronize())
}

/// Gives `hipErrorNotReady` if the stream has unfinished work.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamQuery(stream: Handle) -> Status {
    enter(|| find_stream(stream)?.query())
}

/// Creates an event.
#[unsafe(no_mangle)]
pub extern "C" fn hipEventCreate(event: Out<Handle>) -> Status {
    produce(event, || Device::all().map(|_| EVENTS.insert(Event::default())))
}

/// Puts an event at the end of a stream.
#[unsafe(no_mangle)]
pub extern "C" fn hipEventRecord(event: Handle, stream: Handle) -> Status {
    enter(|| EVENTS.get(event)?.record(find_stream(stream)?))
}

/// Waits for the work before an event.
#[unsafe(no_mangle)]
pub extern "C" fn hipEventSynchronize(event: Handle) -> Status {
    enter(|| EVENTS.get(event)?.synchronize())
}

/// The milliseconds between two events that have been reached.
#[unsafe(no_mangle)]
pub extern "C" fn hipEventElapsedTime(elapsed: Out<f32>, start: Handle, end: Handle) -> Status {
    produce(elapsed, || EVENTS.get(end)?.milliseconds_since(&*EVENTS.get(start)?))
}

/// Destroys an event.
#[unsafe(no_mangle)]
pub extern "C" fn hipEventDestroy(event: Handle) -> Status {
    enter(|| EVENTS.remove(event).map(drop))
}
