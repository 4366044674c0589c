//! Turns errors and panics into a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use groupmm::{Error, Result};

use crate::types::*;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// A thread that is exiting may have lost its storage, and then has no message.
pub fn last_message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

fn status_of(error: &Error) -> groupmm_status {
    match error {
        Error::InvalidArgument(_) => GROUPMM_INVALID_ARGUMENT,
        Error::InvalidType(_) => GROUPMM_INVALID_TYPE,
        Error::Unsupported(_) => GROUPMM_UNSUPPORTED,
        Error::Unavailable(_) => GROUPMM_UNAVAILABLE,
        Error::OutOfMemory(_) => GROUPMM_OUT_OF_MEMORY,
        Error::BadOffsets(_) => GROUPMM_BAD_OFFSETS,
        _ => GROUPMM_RUNTIME_ERROR,
    }
}

/// Runs the body of an exported function.
pub fn guard(body: impl FnOnce() -> Result<()>) -> groupmm_status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return GROUPMM_OK,
        Ok(Err(error)) => (status_of(&error), error.to_string()),
        // The panic's own report has gone to stderr.
        Err(_) => (GROUPMM_INTERNAL_ERROR, "groupmm panicked; stderr has the cause".to_owned()),
    };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    _ = MESSAGE.try_with(|last| last.replace(message));
    status
}
