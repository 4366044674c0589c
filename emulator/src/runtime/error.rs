//! HIP's error codes.

use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::io::{self, Write};

pub type Result<T = ()> = std::result::Result<T, Error>;

/// A `hipError_t`, and what `hipGetErrorString` says of it.
#[derive(Clone, Copy, Debug)]
pub struct Error {
    pub code: i32,
    pub message: &'static CStr,
}

macro_rules! errors {
    ($($name:ident = $code:literal, $message:literal;)*) => {
        impl Error {
            $(pub const $name: Self = Self { code: $code, message: $message };)*
            const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

errors! {
    NONE = 0, c"no error";
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    INVALID_CONFIGURATION = 9, c"invalid configuration argument";
    INVALID_SYMBOL = 13, c"invalid device symbol";
    INVALID_DIRECTION = 21, c"invalid copy direction for memcpy";
    MISSING_CONFIGURATION = 52, c"__global__ function call is not configured";
    INVALID_FUNCTION = 98, c"invalid device function";
    NO_DEVICE = 100, c"no ROCm-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_IMAGE = 200, c"device kernel image is invalid";
    NO_BINARY = 209, c"no kernel image is available for execution on the device";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation cannot be performed in the present state";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    ALREADY_REGISTERED = 712, c"part or all of the requested memory range is already mapped";
    NOT_REGISTERED = 713, c"pointer does not correspond to a registered memory region";
    NOT_SUPPORTED = 801, c"operation not supported";
    CAPTURE_UNSUPPORTED = 900, c"operation not permitted when stream is capturing";
    CAPTURE_INVALIDATED = 901, c"operation failed due to a previous error during capture";
    CAPTURE_IMPLICIT = 906, c"operation would make the legacy stream depend on a capturing stream";
    CAPTURED_EVENT = 907, c"operation not permitted on an event recorded in a capturing stream";
    CAPTURE_WRONG_THREAD = 908, c"attempt to end a thread-local capture from another thread";
    UNKNOWN = 999, c"unknown error";
}

impl Error {
    pub fn from_code(code: i32) -> Self {
        *Self::ALL.iter().find(|error| error.code == code).unwrap_or(&Self::UNKNOWN)
    }

    /// Prints a cause that the code alone would hide, and makes it the message.
    pub fn because(self, cause: impl Display) -> Self {
        let message = format!("groupmm interpreter: {cause}");
        // A closed stderr is no reason to lose the error itself.
        _ = writeln!(io::stderr(), "{message}");
        // HIP's error strings are never freed.
        let message = Box::leak(CString::new(message).unwrap_or_default().into_boxed_c_str());
        Self { message, ..self }
    }
}
