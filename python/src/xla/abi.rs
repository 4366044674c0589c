//! The part of XLA's C interface for foreign functions that we use, as of version 0.3. Later minor
//! versions only append fields. `xla/ffi/api/c_api.h` in `jax.ffi.include_dir()` defines it.

use std::ffi::{c_char, c_int, c_void};

use groupmm::DType;

pub const VERSION: [c_int; 2] = [0, 3];
pub const METADATA_EXTENSION: c_int = 1;
pub const STRING_ATTRIBUTE: c_int = 4;

pub const INVALID_ARGUMENT: c_int = 3;
pub const RESOURCE_EXHAUSTED: c_int = 8;
pub const INTERNAL: c_int = 13;

/// XLA's number and NumPy's name for each type that a call may have.
pub const DTYPES: [(c_int, &str, DType); 5] = [
    (16, "bfloat16", DType::Bf16),
    (10, "float16", DType::F16),
    (11, "float32", DType::F32),
    (4, "int32", DType::I32),
    (5, "int64", DType::I64),
];

/// Nearly every struct begins with its own size and a list of extensions.
#[repr(C)]
pub struct Versioned<T> {
    size: usize,
    pub extension: *mut Extension,
    pub fields: T,
}

impl<T> Versioned<T> {
    pub fn new(fields: T) -> Self {
        Self { size: size_of::<Self>(), extension: std::ptr::null_mut(), fields }
    }
}

/// With `METADATA_EXTENSION`, XLA asks a handler to describe itself. Other kinds end at `next`.
#[repr(C)]
pub struct Extension {
    size: usize,
    pub kind: c_int,
    next: *mut Extension,
    pub metadata: *mut Metadata,
}

#[repr(C)]
pub struct Metadata {
    size: usize,
    pub version: Versioned<[c_int; 2]>,
    pub traits: u32,
    pub state_type: i64,
}

#[repr(C)]
pub struct Buffer {
    pub dtype: c_int,
    pub data: *mut c_void,
    pub rank: i64,
    pub dims: *const i64,
}

#[repr(C)]
pub struct Buffers {
    pub len: i64,
    kinds: *const c_int,
    pub entries: *const *const Versioned<Buffer>,
}

#[repr(C)]
pub struct Bytes {
    pub data: *const u8,
    pub len: usize,
}

#[repr(C)]
pub struct Attributes {
    pub len: i64,
    pub kinds: *const c_int,
    names: *const *const Bytes,
    pub entries: *const *const Bytes,
}

#[repr(C)]
pub struct CallFrame {
    pub api: *const Versioned<Api>,
    pub context: *mut c_void,
    stage: c_int,
    pub arguments: Versioned<Buffers>,
    pub results: Versioned<Buffers>,
    pub attributes: Versioned<Attributes>,
}

/// Null is success.
pub type Status = *mut c_void;
pub type Function<T> = unsafe extern "C" fn(*mut Versioned<T>) -> Status;

#[repr(C)]
pub struct NewError {
    pub message: *const c_char,
    pub code: c_int,
}

#[repr(C)]
pub struct Query<T> {
    pub context: *mut c_void,
    pub answer: T,
}

#[repr(C)]
pub struct Allocate {
    pub context: *mut c_void,
    pub bytes: usize,
    pub alignment: usize,
    pub data: *mut c_void,
}

#[repr(C)]
pub struct Free {
    pub context: *mut c_void,
    pub bytes: usize,
    pub data: *mut c_void,
}

type Unused<const COUNT: usize> = [*const c_void; COUNT];

#[repr(C)]
pub struct Api {
    version: Versioned<[c_int; 2]>,
    internal: *const c_void,
    pub new_error: Function<NewError>,
    errors_and_registration: Unused<3>,
    pub stream: Function<Query<*mut c_void>>,
    types_and_state: Unused<4>,
    pub allocate: Function<Allocate>,
    pub free: Function<Free>,
    threads_futures_and_run: Unused<6>,
    pub device_ordinal: Function<Query<i32>>,
}
