//! Graph capture and replay.

use super::stream::find_stream;
use super::{Handle, Out, Status, enter, produce};
use crate::runtime::capture::{self, Graph};
use crate::runtime::{Error, Handles};

static GRAPHS: Handles<Graph> = Handles::new();
static EXECUTABLES: Handles<Graph> = Handles::new();

/// Makes a stream record its work instead of queueing it.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamBeginCapture(stream: Handle, mode: i32) -> Status {
    enter(|| capture::begin(&*find_stream(stream)?, mode.try_into()?))
}

/// Ends a capture. One that was invalidated gives a null graph and an error.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    enter(|| {
        let graph = graph.ok_or(Error::INVALID_VALUE)?.write(0);
        *graph = GRAPHS.insert(capture::end(&*find_stream(stream)?)?);
        Ok(())
    })
}

/// Gives 0 if the stream is not being captured, and otherwise 1, or 2 once that is invalidated.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamIsCapturing(stream: Handle, status: Out<i32>) -> Status {
    produce(status, || Ok(capture::status(&*find_stream(stream)?)))
}

/// Swaps this thread's capture mode with `mode`.
#[unsafe(no_mangle)]
pub extern "C" fn hipThreadExchangeStreamCaptureMode(mode: Option<&mut i32>) -> Status {
    enter(|| {
        let mode = mode.ok_or(Error::INVALID_VALUE)?;
        *mode = capture::exchange_thread_mode((*mode).try_into()?) as i32;
        Ok(())
    })
}

/// Makes an executable copy of a graph. No flag matters to the work that a graph can hold here.
#[unsafe(no_mangle)]
pub extern "C" fn hipGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    _flags: u64,
) -> Status {
    produce(executable, || Ok(EXECUTABLES.insert(GRAPHS.get(graph)?)))
}

/// Queues a graph's work on a stream.
#[unsafe(no_mangle)]
pub extern "C" fn hipGraphLaunch(executable: Handle, stream: Handle) -> Status {
    enter(|| {
        let stream = find_stream(stream)?;
        EXECUTABLES.get(executable)?.iter().try_for_each(|work| stream.submit(work.clone()))
    })
}

/// Destroys a graph. Its executable copies live on.
#[unsafe(no_mangle)]
pub extern "C" fn hipGraphDestroy(graph: Handle) -> Status {
    enter(|| GRAPHS.remove(graph).map(drop))
}

/// Destroys an executable graph. Work that it has queued still runs.
#[unsafe(no_mangle)]
pub extern "C" fn hipGraphExecDestroy(executable: Handle) -> Status {
    enter(|| EXECUTABLES.remove(executable).map(drop))
}
