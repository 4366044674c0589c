//! HIP's C entry points, as `hip_runtime_api.h` declares them.
//!
//! # Safety
//! Each function has the contract that HIP documents for it. Results are written through
//! `Option<&mut MaybeUninit<T>>`, which has the ABI of a pointer that may be null.

#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

mod device;
mod graph;
mod launch;
mod memory;
mod module;
mod stream;

use std::cell::Cell;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};

pub use device::*;
pub use graph::*;
pub use launch::*;
pub use memory::*;
pub use module::*;
pub use stream::*;

use crate::runtime::{Error, Result};

/// `hipError_t`.
pub type Status = i32;
/// A stream, event, graph or module. It has the ABI of a pointer.
pub type Handle = usize;
/// Where a call puts its result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

thread_local! {
    /// What `hipGetLastError` has yet to report.
    static UNREPORTED: Cell<Status> = const { Cell::new(0) };
    /// The latest error, whose message may name its cause.
    static LATEST: Cell<Error> = const { Cell::new(Error::NONE) };
}

/// Runs the body of an entry point. No panic gets past it.
fn enter(body: impl FnOnce() -> Result) -> Status {
    let result = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Error::UNKNOWN));
    let Err(error) = result else { return Error::NONE.code };
    if error.code != Error::NOT_READY.code {
        UNREPORTED.set(error.code);
        LATEST.set(error);
    }
    error.code
}

/// Runs the body of an entry point that has a result.
fn produce<T>(out: Out<T>, body: impl FnOnce() -> Result<T>) -> Status {
    enter(|| {
        out.ok_or(Error::INVALID_VALUE)?.write(body()?);
        Ok(())
    })
}

/// Returns and clears this thread's last error.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetLastError() -> Status {
    UNREPORTED.take()
}

/// Describes an error. For this thread's latest one, the text names the cause.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorString(status: Status) -> *const c_char {
    let latest = LATEST.get();
    if latest.code == status { latest } else { Error::from_code(status) }.message.as_ptr()
}
