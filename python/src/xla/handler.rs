//! The function that XLA calls, on a thread of its own and without Python.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::slice;

use groupmm::{BackendKind, DType, Device, Error, Plan, Result, Stream, Tensor, TensorMut, raw};

use super::abi::{self, Allocate, CallFrame, Free, Function, NewError, Query, Status, Versioned};
use super::call::{Call, Tensors};
use crate::tensors::{Lengths, dense_strides};

/// XLA's names for its platforms.
pub const PLATFORMS: [(&str, Function<CallFrame>); 3] =
    [("cpu", handler::<0>), ("CUDA", handler::<1>), ("ROCM", handler::<2>)];
const BACKENDS: [BackendKind; 3] = [BackendKind::Cpu, BackendKind::Cutlass, BackendKind::Ck];

/// # Safety
/// XLA calls it, as a handler of the platform `PLATFORM`.
unsafe extern "C" fn handler<const PLATFORM: usize>(frame: *mut Versioned<CallFrame>) -> Status {
    // SAFETY: XLA's frame is valid during the call, and so are its extension, which has metadata to
    // fill if it is of that kind, and its table of functions.
    unsafe {
        let Versioned { extension, fields, .. } = &*frame;
        if !extension.is_null() && (**extension).kind == abi::METADATA_EXTENSION {
            // No trait lets XLA capture the call, since its workspace is allocated as it runs.
            let metadata = &mut *(**extension).metadata;
            (metadata.version, metadata.traits) = (Versioned::new(abi::VERSION), 0);
            metadata.state_type = 0;
            return null_mut();
        }
        let frame = Frame { raw: fields, api: &(*fields.api).fields };
        catch_unwind(AssertUnwindSafe(|| frame.execute(BACKENDS[PLATFORM])))
            .unwrap_or_else(|_| Err(Error::Runtime("a panic ended the call".into()).into()))
            .map_or_else(|failure| frame.status(failure), |()| null_mut())
    }
}

enum Failure {
    Ours(Error),
    OfXla(Status),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

/// A call from XLA that is in progress, so that all of its pointers are valid.
struct Frame<'a> {
    raw: &'a CallFrame,
    api: &'a abi::Api,
}

/// # Safety
/// `first` points to `len` values that outlive `'a`, or there are none.
unsafe fn array<'a, T>(first: *const T, len: i64) -> &'a [T] {
    // SAFETY: the caller's promise. XLA's empty arrays may be null.
    if len > 0 { unsafe { slice::from_raw_parts(first, len as usize) } } else { &[] }
}

impl Frame<'_> {
    /// Calls one of XLA's functions, and returns its arguments, which have its answer.
    fn ask<T>(&self, function: Function<T>, arguments: T) -> Result<T, Failure> {
        let mut arguments = Versioned::new(arguments);
        // SAFETY: `function` is from this call's table, and `T` is the struct that it takes.
        let status = unsafe { function(&raw mut arguments) };
        if status.is_null() { Ok(arguments.fields) } else { Err(Failure::OfXla(status)) }
    }

    fn query<T>(&self, function: Function<Query<T>>, answer: T) -> Result<T, Failure> {
        Ok(self.ask(function, Query { context: self.raw.context, answer })?.answer)
    }

    fn status(&self, failure: Failure) -> Status {
        let error = match failure {
            Failure::Ours(error) => error,
            Failure::OfXla(status) => return status,
        };
        let code = match error {
            Error::OutOfMemory(_) => abi::RESOURCE_EXHAUSTED,
            Error::Runtime(_) | Error::Unavailable(_) => abi::INTERNAL,
            _ => abi::INVALID_ARGUMENT,
        };
        let text = format!("groupmm: {}", super::in_names_of_jax(&error)).replace('\0', " ");
        let message = CString::new(text).expect("it has no NUL");
        let mut arguments = Versioned::new(NewError { message: message.as_ptr(), code });
        // SAFETY: XLA copies the message, which lives until then.
        unsafe { (self.api.new_error)(&raw mut arguments) }
    }

    fn call(&self) -> Result<Call> {
        let abi::Attributes { len, kinds, entries, .. } = self.raw.attributes.fields;
        // SAFETY: both arrays have `len` entries, and that of a string is a span of bytes.
        unsafe {
            match (array(kinds, len), array(entries, len)) {
                (&[abi::STRING_ATTRIBUTE], &[text]) => {
                    Call::parse(array((*text).data, (*text).len as i64))
                }
                _ => Err(Error::InvalidArgument("the call must have one string attribute".into())),
            }
        }
    }

    fn buffers<'c>(&self, names: &'c [String], given: &abi::Buffers) -> Result<Vec<Buffer<'c>>> {
        if names.len() as i64 != given.len {
            let rule = format!("the call has {} buffers, but names {names:?}", given.len);
            return Err(Error::InvalidArgument(rule));
        }
        let read = |(name, &entry): (&'c String, &*const Versioned<abi::Buffer>)| {
            // SAFETY: each entry is a buffer, with a length for each of its dimensions.
            let (buffer, dims) = unsafe {
                let buffer = &(*entry).fields;
                (buffer, array(buffer.dims, buffer.rank))
            };
            let Some(&(.., dtype)) = abi::DTYPES.iter().find(|known| known.0 == buffer.dtype)
            else {
                return Err(Error::InvalidType(format!(
                    "`{name}` has XLA's type {}",
                    buffer.dtype
                )));
            };
            let shape = dims.iter().map(|&len| len as usize).collect();
            Ok(Buffer { name, address: buffer.data.expose_provenance(), dtype, shape })
        };
        // SAFETY: XLA gives `len` entries.
        names.iter().zip(unsafe { array(given.entries, given.len) }).map(read).collect()
    }

    fn execute(&self, backend: BackendKind) -> Result<(), Failure> {
        let call = self.call()?;
        let device = match backend {
            BackendKind::Cpu => Device::cpu(),
            _ => Device::new(backend, self.query(self.api.device_ordinal, 0)? as usize)?,
        };
        let buffers = Buffers {
            device,
            inputs: self.buffers(&call.inputs, &self.raw.arguments.fields)?,
            outputs: self.buffers(&call.outputs, &self.raw.results.fields)?,
        };
        let mut plan = call.plan(&buffers)?;
        match backend {
            BackendKind::Cpu => Ok(plan.run(&mut Stream::new(device)?)?),
            _ => self.launch(&mut plan),
        }
    }

    /// The workspace is from XLA's allocator, so a compiled program does not depend on its size.
    fn launch(&self, plan: &mut Plan<'_>) -> Result<(), Failure> {
        let (context, bytes) = (self.raw.context, plan.workspace_bytes());
        let stream = self.query(self.api.stream, null_mut())?;
        let mut data: *mut c_void = null_mut();
        if bytes > 0 {
            data =
                self.ask(self.api.allocate, Allocate { context, bytes, alignment: 1, data })?.data;
        }
        // SAFETY: the stream is XLA's for this device, and its allocator reuses the workspace and
        // the buffers only in the order of that stream.
        let launched = unsafe { raw::run(plan, stream, data.expose_provenance(), bytes) };
        if bytes > 0 {
            self.ask(self.api.free, Free { context, bytes, data })?;
        }
        Ok(launched?)
    }
}

/// It is dense and row-major.
struct Buffer<'c> {
    name: &'c str,
    address: usize,
    dtype: DType,
    shape: Lengths,
}

struct Buffers<'c> {
    device: Device,
    inputs: Vec<Buffer<'c>>,
    outputs: Vec<Buffer<'c>>,
}

fn find<'b, 'c>(buffers: &'b [Buffer<'c>], name: &str) -> Option<&'b Buffer<'c>> {
    buffers.iter().find(|buffer| buffer.name == name)
}

impl<'c> Tensors<'c> for Buffers<'c> {
    fn input(&self, name: &str) -> Result<Option<Tensor<'c>>> {
        let Some(Buffer { address, dtype, shape, .. }) = find(&self.inputs, name) else {
            return Ok(None);
        };
        // SAFETY: XLA keeps an argument unchanged until the work that this call queues has run.
        unsafe { raw::tensor(self.device, *address, *dtype, shape, &dense_strides(shape)) }
            .map(Some)
    }

    fn output(&self, name: &str, _: &[usize]) -> Result<Option<TensorMut<'c>>> {
        let Some(Buffer { address, dtype, shape, .. }) = find(&self.outputs, name) else {
            return Ok(None);
        };
        // SAFETY: likewise, and nothing else uses a result until then.
        unsafe { raw::tensor_mut(self.device, *address, *dtype, shape, &dense_strides(shape)) }
            .map(Some)
    }

    fn shape_of_input(&self, name: &str) -> &[usize] {
        find(&self.inputs, name).map_or(&[], |buffer| &buffer.shape)
    }
}
