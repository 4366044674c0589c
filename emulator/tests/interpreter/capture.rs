//! Graphs replay their work, and a capture forbids what HIP forbids.

use std::mem::MaybeUninit;
use std::thread;

use groupmm_emulator::api::*;

use crate::support::*;

const GLOBAL: i32 = 0;
const THREAD_LOCAL: i32 = 1;
const RELAXED: i32 = 2;

/// The statuses of a call made during a capture, and of the capture's end.
const ALLOWED: [Status; 2] = [0, 0];
const FORBIDDEN: [Status; 2] = [900, 901];

fn during(mode: i32, flags: u32, call: impl FnOnce(Handle) -> Status) -> [Status; 2] {
    let stream = stream(flags);
    check(hipStreamBeginCapture(stream, mode)).unwrap();
    [call(stream), hipStreamEndCapture(stream, Some(&mut MaybeUninit::uninit()))]
}

fn allocate(_: Handle) -> Status {
    hipMalloc(Some(&mut MaybeUninit::uninit()), 4)
}

fn relaxed(call: impl FnOnce(Handle) -> Status) -> impl FnOnce(Handle) -> Status {
    move |stream| {
        let mut mode = RELAXED;
        check(hipThreadExchangeStreamCaptureMode(Some(&mut mode))).unwrap();
        let status = call(stream);
        check(hipThreadExchangeStreamCaptureMode(Some(&mut mode))).unwrap();
        status
    }
}

fn elsewhere(call: fn(Handle) -> Status) -> impl FnOnce(Handle) -> Status {
    move |stream| thread::spawn(move || call(stream)).join().unwrap()
}

#[test]
fn a_graph_runs_at_each_launch_and_not_at_capture() {
    let one = appender(1);
    let _device = use_device("gfx942");
    let (buffer, stream) = (Buffer::new(&[0, 0]), stream(NON_BLOCKING));
    check(hipStreamBeginCapture(stream, GLOBAL)).unwrap();
    check(one.launch([1, 1], buffer.address, stream)).unwrap();
    check(hipMemsetAsync(buffer.address.wrapping_add(4), 3, 1, stream)).unwrap();
    let graph = get(|out| hipStreamEndCapture(stream, out));
    let executable = get(|out| hipGraphInstantiateWithFlags(out, graph, 0));
    check(hipGraphDestroy(graph)).unwrap();

    for expected in [[0, 0], [1, 3], [11, 3]] {
        check(hipStreamSynchronize(stream)).unwrap();
        assert_eq!(buffer.read(), expected);
        check(hipGraphLaunch(executable, stream)).unwrap();
    }
    check(hipFree(buffer.address)).unwrap();
    check(hipGraphLaunch(executable, stream)).unwrap();
    check(hipGraphExecDestroy(executable)).unwrap();
    assert_fails(check(hipStreamSynchronize(stream)), "outside every allocation");
}

#[test]
fn allocating_and_waiting_need_relaxed_mode() {
    let _device = use_device("gfx942");
    let calls: [fn(Handle) -> Status; 4] = [
        allocate,
        |_| hipFree(std::ptr::null_mut()),
        |_| hipDeviceSynchronize(),
        |_| hipStreamSynchronize(stream(NON_BLOCKING)),
    ];
    for call in calls {
        assert_eq!(during(GLOBAL, NON_BLOCKING, call), FORBIDDEN);
        assert_eq!(during(THREAD_LOCAL, NON_BLOCKING, call), FORBIDDEN);
        assert_eq!(during(RELAXED, NON_BLOCKING, call), ALLOWED);
        assert_eq!(during(GLOBAL, NON_BLOCKING, relaxed(call)), ALLOWED);
    }
}

#[test]
fn only_a_global_capture_restricts_other_threads() {
    let _device = use_device("gfx942");
    assert_eq!(during(GLOBAL, NON_BLOCKING, elsewhere(allocate)), FORBIDDEN);
    assert_eq!(during(THREAD_LOCAL, NON_BLOCKING, elsewhere(allocate)), ALLOWED);
    let end = |stream| hipStreamEndCapture(stream, Some(&mut MaybeUninit::uninit()));
    assert_eq!(during(THREAD_LOCAL, NON_BLOCKING, elsewhere(end)), [908, 0]);
}

#[test]
fn no_mode_allows_waiting_on_the_capturing_stream() {
    let _device = use_device("gfx942");
    for wait in [hipStreamSynchronize, hipStreamQuery] {
        assert_eq!(during(RELAXED, NON_BLOCKING, relaxed(|stream| wait(stream))), FORBIDDEN);
    }
}

#[test]
fn the_null_stream_cannot_be_captured_or_follow_a_capture() {
    let _device = use_device("gfx942");
    let buffer = Buffer::new(&[0]);
    let fill = |_| hipMemsetAsync(buffer.address, 0, 4, NULL_STREAM);
    assert_eq!(hipStreamBeginCapture(NULL_STREAM, GLOBAL), 900);
    assert_eq!(during(RELAXED, 0, fill), [906, 901]);
    assert_eq!(during(GLOBAL, NON_BLOCKING, fill), ALLOWED);
}
