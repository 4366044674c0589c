//! Work runs only when something must wait for it.

use std::mem::MaybeUninit;
use std::thread;

use groupmm_emulator::api::*;

use crate::support::*;

const NOT_READY: Status = 600;

fn append(kernel: Kernel, buffer: Buffer, stream: Handle) {
    check(kernel.launch([1, 1], buffer.address, stream)).unwrap();
}

#[test]
fn a_missing_wait_gives_stale_data() {
    let one = appender(1);
    let _device = use_device("gfx942");
    let (buffer, stream) = (Buffer::new(&[0]), stream(NON_BLOCKING));
    append(one, buffer, stream);
    check(hipStreamSynchronize(NULL_STREAM)).unwrap();
    assert_eq!(buffer.read(), [0]);
    check(hipStreamSynchronize(stream)).unwrap();
    assert_eq!(buffer.read(), [1]);

    append(one, buffer, stream);
    assert_eq!([hipStreamQuery(stream), hipStreamQuery(stream)], [NOT_READY, 0]);
    append(one, buffer, stream);
    check(hipFree(Buffer::new(&[0]).address)).unwrap();
    assert_eq!(buffer.read(), [111]);
    assert_eq!([hipStreamDestroy(stream), hipStreamSynchronize(stream)], [0, 400]);
}

#[test]
fn blocking_streams_order_with_the_null_stream_but_not_with_each_other() {
    let [one, two, three] = [1, 2, 3].map(appender);
    let _device = use_device("gfx942");
    let (buffer, first, second) =
        (Buffer::new(&[0]), get(|out| hipStreamCreate(out)), get(|out| hipStreamCreate(out)));
    append(one, buffer, first);
    append(two, buffer, NULL_STREAM);
    append(three, buffer, second);
    check(hipStreamSynchronize(second)).unwrap();
    append(one, buffer, first);
    append(two, buffer, second);
    check(hipStreamSynchronize(second)).unwrap();
    assert_eq!(buffer.read(), [12321]);
}

#[test]
fn a_copy_from_pageable_memory_takes_its_bytes_at_the_call() {
    let _device = use_device("gfx942");
    let (buffer, stream, mut host) = (Buffer::new(&[0]), stream(NON_BLOCKING), 5_u32);
    // SAFETY: the source has four bytes.
    let status = unsafe { hipMemcpyAsync(buffer.address, (&raw const host).cast(), 4, 1, stream) };
    check(status).unwrap();
    host = 6;
    assert_eq!(buffer.read(), [0]);
    // SAFETY: the destination has four bytes.
    let status = unsafe { hipMemcpyAsync((&raw mut host).cast(), buffer.address, 4, 2, stream) };
    assert_eq!((status, host), (0, 5));
}

#[test]
fn an_event_waits_for_no_later_work() {
    let one = appender(1);
    let _device = use_device("gfx942");
    let (buffer, stream) = (Buffer::new(&[0]), stream(NON_BLOCKING));
    let events = [get(|out| hipEventCreate(out)), get(|out| hipEventCreate(out))];
    for event in events {
        check(hipEventRecord(event, stream)).unwrap();
        append(one, buffer, stream);
    }
    let elapsed = |out: Out<f32>| hipEventElapsedTime(out, events[0], events[1]);
    assert_eq!(elapsed(Some(&mut MaybeUninit::uninit())), NOT_READY);
    check(hipEventSynchronize(events[1])).unwrap();
    assert!(get(elapsed) > 0.0);
    assert_eq!(buffer.read(), [1]);
}

#[test]
fn a_fault_goes_to_the_next_wait_on_its_stream() {
    let (trap, one) = (Kernel::assemble("gfx942", "s_trap 2"), appender(1));
    let _device = use_device("gfx942");
    let (buffer, faulty, other) = (Buffer::new(&[0]), stream(NON_BLOCKING), stream(NON_BLOCKING));
    append(trap, buffer, faulty);
    append(one, buffer, faulty);
    check(hipStreamSynchronize(other)).unwrap();
    assert_fails(check(hipStreamSynchronize(faulty)), "the kernel trapped");
    assert_eq!([hipGetLastError(), hipGetLastError()], [700, 0]);
    assert_eq!(buffer.read(), [0]);
}

#[test]
fn threads_share_streams() {
    let increment = Kernel::assemble("gfx942", "v_mov_b32 v2, 1; global_atomic_add v1, v2, s[4:5]");
    let _device = use_device("gfx942");
    let (buffer, shared) = (Buffer::new(&[0]), get(|out| hipStreamCreate(out)));
    let address = buffer.address as usize;
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                check(hipSetDevice(1)).unwrap();
                for stream in [NULL_STREAM, shared, stream(NON_BLOCKING)].repeat(200) {
                    check(increment.launch([2, 1], address as *mut _, stream)).unwrap();
                    check(hipStreamSynchronize(stream)).unwrap();
                }
            });
        }
    });
    assert_eq!(buffer.read(), [4 * 3 * 200 * 2]);
}
