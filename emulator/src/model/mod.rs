//! The interpreter as a GPU for AMD's own runtime.
//!
//! In its software-model mode, ROCr (the layer below HIP) replaces the kernel driver with this
//! library. It reports each allocation and each queue, and the rest happens in shared memory.

#![allow(unsafe_code)]

mod loader;
mod queue;

use std::ffi::c_void;
use std::fmt::Display;
use std::sync::OnceLock;
use std::{process, ptr};

use crate::machine::memory::{Kind, Region};
use queue::{Queue, QueueInfo};

/// The mode allows one GPU, so its handle carries nothing.
type Model = *mut c_void;
type SetEvent = unsafe extern "C" fn(data: usize, event: u32);

const DEVICE: usize = 0;

/// The host's address of the GPU's address 0.
static APERTURE: OnceLock<u64> = OnceLock::new();
static SET_EVENT: OnceLock<(SetEvent, usize)> = OnceLock::new();

/// `hsakmt_model_functions`, of ROCr's hsakmtmodeliface.h.
#[repr(C)]
struct Functions {
    version: [u32; 2],
    create: extern "C" fn() -> Model,
    destroy: extern "C" fn(Model),
    set_aperture: unsafe extern "C" fn(Model, u64, u64),
    allocated: unsafe extern "C" fn(Model, u64, u64, u32),
    freed: extern "C" fn(Model, u64, u64),
    set_notify_event: extern "C" fn(Model, usize, usize),
    set_wait_event: extern "C" fn(Model, usize, usize),
    register_queue: unsafe extern "C" fn(Model, &QueueInfo) -> Box<Queue>,
    set_set_event: extern "C" fn(Model, SetEvent, usize),
    destroy_queue: extern "C" fn(Model, Box<Queue>),
}

#[unsafe(no_mangle)]
extern "C" fn get_hsakmt_model_functions() -> &'static Functions {
    &Functions {
        version: [0, 4],
        create,
        destroy,
        set_aperture,
        allocated,
        freed,
        set_notify_event: ignore_callback,
        set_wait_event: ignore_callback,
        register_queue,
        set_set_event,
        destroy_queue,
    }
}

extern "C" fn create() -> Model {
    ptr::dangling_mut()
}

extern "C" fn destroy(_: Model) {}

unsafe extern "C" fn set_aperture(_: Model, base: u64, size: u64) {
    APERTURE.set(base).unwrap_or_else(|_| abort("ROCr's software model can have only one GPU"));
    // ROCr does not report registered host memory, which lies past the GPU's own addresses.
    // SAFETY: a correct program reaches only what it has registered. No check is possible here.
    let host = unsafe { Region::host(size, (1 << 56) - size) };
    assert!(host.publish(), "nothing has been allocated yet");
}

unsafe extern "C" fn allocated(_: Model, address: u64, size: u64, _flags: u32) {
    let kind = Kind::Allocation { device: DEVICE };
    // SAFETY: ROCr maps the range into the aperture before it is used, and reports its end.
    if !unsafe { Region::aliased(address, size, on_host::<u8>(address) as u64, kind) }.publish() {
        abort(format_args!("the allocation at {address:#x} overlaps another"));
    }
}

extern "C" fn freed(_: Model, address: u64, _size: u64) {
    Region::withdraw(address, |_| true);
}

extern "C" fn ignore_callback(_: Model, _callback: usize, _data: usize) {}

unsafe extern "C" fn register_queue(_: Model, info: &QueueInfo) -> Box<Queue> {
    // SAFETY: ROCr keeps the queue's memory until it has destroyed the queue.
    Box::new(unsafe { Queue::start(*info) })
}

extern "C" fn set_set_event(_: Model, callback: SetEvent, data: usize) {
    SET_EVENT.get_or_init(|| (callback, data));
}

extern "C" fn destroy_queue(_: Model, queue: Box<Queue>) {
    queue.stop();
}

fn on_host<T>(address: u64) -> *mut T {
    (APERTURE.get().expect("ROCr sets the aperture first") + address) as *mut T
}

/// Wakes the threads that wait for an event.
fn set_event(event: u32) {
    let &(callback, data) = SET_EVENT.get().expect("ROCr gives the callback first");
    // SAFETY: that is the callback's own data. It checks the event's number, and ignores 0.
    unsafe { callback(data, event) }
}

/// ROCr ends a process whose GPU has faulted, and a model has no way to tell it of a fault.
fn abort(cause: impl Display) -> ! {
    eprintln!("groupmm interpreter: {cause}");
    process::abort()
}
