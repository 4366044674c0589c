//! Memory and device variables.

use std::ffi::c_void;
use std::sync::atomic::Ordering;

use super::stream::find_stream;
use super::{Handle, Out, Status, enter, produce};
use crate::runtime::device::Device;
use crate::runtime::memory::{self, Span};
use crate::runtime::{Error, Result, module};

/// The destination and the source of a copy, or nothing if it is empty.
///
/// # Safety
/// Each end that is pageable host memory is valid whenever the copy runs.
unsafe fn ends(to: u64, from: u64, bytes: usize, kind: i32) -> Result<Option<(Span, Span)>> {
    // `hipMemcpyKind`: whether the destination and the source must be on a device.
    let (to_device, from_device) = match kind {
        0 | 4 => (false, false),
        1 => (true, false),
        2 => (false, true),
        3 => (true, true),
        _ => return Err(Error::INVALID_DIRECTION),
    };
    let span = |address, is_on_device| match is_on_device {
        true => Span::device(address, bytes),
        // SAFETY: the caller's.
        false => unsafe { Span::any(address, bytes) },
    };
    (bytes != 0).then(|| Ok((span(to, to_device)?, span(from, from_device)?))).transpose()
}

/// # Safety
/// As for [`ends`].
unsafe fn copy_now(to: u64, from: u64, bytes: usize, kind: i32) -> Result {
    // SAFETY: the caller's.
    let ends = unsafe { ends(to, from, bytes, kind) }?;
    ends.map_or(Ok(()), |(to, from)| memory::copy_now(to, from))
}

/// The address of part of a variable on the current device.
fn within_variable(symbol: *const c_void, offset: usize, bytes: usize) -> Result<u64> {
    let (address, size) = module::variable(symbol as usize)?;
    let fits = offset.saturating_add(bytes) as u64 <= size;
    fits.then(|| address + offset as u64).ok_or(Error::INVALID_VALUE)
}

/// Allocates memory on the current device.
#[unsafe(no_mangle)]
pub extern "C" fn hipMalloc(pointer: Out<*mut c_void>, bytes: usize) -> Status {
    enter(|| {
        let pointer = pointer.ok_or(Error::INVALID_VALUE)?.write(std::ptr::null_mut());
        *pointer = memory::allocate(bytes)? as *mut c_void;
        Ok(())
    })
}

/// Waits for the device that owns the memory, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn hipFree(pointer: *mut c_void) -> Status {
    enter(|| memory::free(pointer as u64))
}

/// Reports the current device's free and total memory.
#[unsafe(no_mangle)]
pub extern "C" fn hipMemGetInfo(free: Out<usize>, total: Out<usize>) -> Status {
    enter(|| {
        let used = Device::current()?.allocated_bytes.load(Ordering::Relaxed);
        free.ok_or(Error::INVALID_VALUE)?.write((Device::MEMORY_BYTES - used) as usize);
        total.ok_or(Error::INVALID_VALUE)?.write(Device::MEMORY_BYTES as usize);
        Ok(())
    })
}

/// Makes exactly this range of host memory accessible to every device, at the same address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipHostRegister(start: *mut c_void, bytes: usize, _flags: u32) -> Status {
    // SAFETY: the caller keeps the range valid while it is registered.
    enter(|| unsafe { memory::register(start as u64, bytes) })
}

/// Where devices find registered host memory, which is at the same address.
#[unsafe(no_mangle)]
pub extern "C" fn hipHostGetDevicePointer(
    address: Out<*mut c_void>,
    on_host: *mut c_void,
    _flags: u32,
) -> Status {
    produce(address, || Span::device(on_host as u64, 1).map(|_| on_host))
}

/// Waits for all devices, and undoes [`hipHostRegister`].
#[unsafe(no_mangle)]
pub extern "C" fn hipHostUnregister(start: *mut c_void) -> Status {
    enter(|| memory::unregister(start as u64))
}

/// Copies on the null stream, and waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpy(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    kind: i32,
) -> Status {
    // SAFETY: the caller's host memory is valid during the call.
    enter(|| unsafe { copy_now(to as u64, from as u64, bytes, kind) })
}

/// Queues a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyAsync(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    kind: i32,
    stream: Handle,
) -> Status {
    enter(|| {
        let stream = find_stream(stream)?;
        // SAFETY: the caller's host memory is valid during the call, and at each replay of it.
        let ends = unsafe { ends(to as u64, from as u64, bytes, kind) }?;
        ends.map_or(Ok(()), |(to, from)| memory::copy(to, from, &stream))
    })
}

/// Queues a fill of device memory with one byte.
#[unsafe(no_mangle)]
pub extern "C" fn hipMemsetAsync(
    start: *mut c_void,
    value: i32,
    bytes: usize,
    stream: Handle,
) -> Status {
    enter(|| {
        let stream = find_stream(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        memory::fill(Span::device(start as u64, bytes)?, value as u8, &stream)
    })
}

/// The address of a `__device__` variable on the current device.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetSymbolAddress(address: Out<*mut c_void>, symbol: *const c_void) -> Status {
    produce(address, || Ok(within_variable(symbol, 0, 0)? as *mut c_void))
}

/// Reads a `__device__` variable of the current device, as [`hipMemcpy`] would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyFromSymbol(
    to: *mut c_void,
    symbol: *const c_void,
    bytes: usize,
    offset: usize,
    kind: i32,
) -> Status {
    // SAFETY: the caller's host memory is valid during the call.
    enter(|| unsafe { copy_now(to as u64, within_variable(symbol, offset, bytes)?, bytes, kind) })
}

/// Writes a `__device__` variable of the current device, as [`hipMemcpy`] would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyToSymbol(
    symbol: *const c_void,
    from: *const c_void,
    bytes: usize,
    offset: usize,
    kind: i32,
) -> Status {
    // SAFETY: the caller's host memory is valid during the call.
    enter(|| unsafe { copy_now(within_variable(symbol, offset, bytes)?, from as u64, bytes, kind) })
}
