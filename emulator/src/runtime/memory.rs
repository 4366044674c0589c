//! Allocation, registration of host memory, copies and fills.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::{ptr, slice};

use super::device::Device;
use super::stream::Stream;
use super::work::Work;
use super::{Error, Result, capture};
use crate::machine::Fault;
use crate::machine::memory::{Kind, Region};

/// Allocations up to this size start dirty. Larger ones stay untouched, and so cost nothing.
const DIRTY_LIMIT_BYTES: usize = 1 << 20;
/// Repeated, it is a NaN in every float format.
const DIRT: u8 = 0xff;

pub fn allocate(bytes: usize) -> Result<u64> {
    let device = Device::current()?;
    capture::forbid_unsafe_call()?;
    if bytes == 0 {
        return Ok(0);
    }
    let grow =
        |used: u64| used.checked_add(bytes as u64).filter(|&sum| sum <= Device::MEMORY_BYTES);
    let reserved = device.allocated_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow);
    reserved.map_err(|_| Error::OUT_OF_MEMORY)?;
    let region = Region::map(bytes, Kind::Allocation { device: device.index }, |memory| {
        if bytes <= DIRTY_LIMIT_BYTES {
            memory.fill(DIRT);
        }
    });
    let published = region.map_err(|_| Error::OUT_OF_MEMORY).and_then(|region| {
        let start = region.start();
        let stale = || Error::UNKNOWN.because("host memory was freed while still registered");
        region.publish().then_some(start).ok_or_else(stale)
    });
    published.inspect_err(|_| _ = device.allocated_bytes.fetch_sub(bytes as u64, Ordering::Relaxed))
}

/// Waits for the allocation's device, and frees the memory even if that reports a fault.
pub fn free(address: u64) -> Result {
    capture::forbid_unsafe_call()?;
    if address == 0 {
        return Ok(());
    }
    let region = Region::find(address, 1).ok().filter(|region| region.start() == address);
    let Some(kind @ Kind::Allocation { device }) = region.map(|region| region.kind()) else {
        return Err(Error::INVALID_VALUE);
    };
    let device = Device::get(device)?;
    let waited = device.synchronize();
    let region = Region::withdraw(address, |found| found == kind).ok_or(Error::INVALID_VALUE)?;
    device.allocated_bytes.fetch_sub(region.size(), Ordering::Relaxed);
    waited
}

/// # Safety
/// The range stays valid until it is unregistered.
pub unsafe fn register(address: u64, bytes: usize) -> Result {
    Device::all()?;
    if address == 0 || bytes == 0 || address.checked_add(bytes as u64).is_none() {
        return Err(Error::INVALID_VALUE);
    }
    // SAFETY: `unregister` runs all queued work first, and later work cannot find the region.
    let region = unsafe { Region::host(address, bytes as u64) };
    region.publish().then_some(()).ok_or(Error::ALREADY_REGISTERED)
}

pub fn unregister(address: u64) -> Result {
    Device::all()?.iter().for_each(|device| _ = device.drain());
    Region::withdraw(address, |kind| kind == Kind::Host).map(drop).ok_or(Error::NOT_REGISTERED)
}

/// One end of a transfer.
#[derive(Clone, Copy)]
pub struct Span {
    address: u64,
    bytes: usize,
    /// Whether it is ordinary host memory, of which the runtime knows nothing.
    is_pageable: bool,
}

impl Span {
    /// Memory that kernels can access.
    pub fn device(address: u64, bytes: usize) -> Result<Self> {
        let span = Self { address, bytes, is_pageable: false };
        span.hold().map_err(|fault| Error::INVALID_VALUE.because(fault))?;
        Ok(span)
    }

    /// Memory of any kind.
    ///
    /// # Safety
    /// If it is pageable, the range is valid whenever a transfer uses it.
    pub unsafe fn any(address: u64, bytes: usize) -> Result<Self> {
        match Region::find(address, bytes) {
            Err(Fault::Unallocated { .. }) if address != 0 => {
                Ok(Self { address, bytes, is_pageable: true })
            }
            _ => Self::device(address, bytes),
        }
    }

    /// Checks that the memory still exists, as it may not when a graph replays, and keeps it so.
    fn hold(&self) -> std::result::Result<Option<Region>, Fault> {
        (!self.is_pageable).then(|| Region::find(self.address, self.bytes)).transpose()
    }
}

pub struct Transfer {
    destination: Span,
    source: Contents,
}

enum Contents {
    Of(Span),
    Staged(Vec<u8>),
    Repeated(u8),
}

impl Transfer {
    pub fn run(&self) -> Result {
        let hold = |span: &Span| {
            span.hold().map_err(|fault| Error::ILLEGAL_ADDRESS.because(format!("copy: {fault}")))
        };
        let _destination = hold(&self.destination)?;
        let (destination, bytes) = (self.destination.address as *mut u8, self.destination.bytes);
        let (source, _source) = match &self.source {
            Contents::Of(span) => (span.address as *const u8, hold(span)?),
            Contents::Staged(staged) => (staged.as_ptr(), None),
            Contents::Repeated(value) => {
                // SAFETY: the destination is held.
                unsafe { destination.write_bytes(*value, bytes) };
                return Ok(());
            }
        };
        // SAFETY: both ends have `bytes` bytes, and are held or were vouched for in `Span::any`.
        unsafe { ptr::copy(source, destination, bytes) };
        Ok(())
    }
}

/// Queues a copy. As in HIP, pageable memory is finished with when the call returns, unless a graph
/// captures the copy: that keeps the address, and uses it at each replay.
pub fn copy(destination: Span, source: Span, stream: &Stream) -> Result {
    assert_eq!(destination.bytes, source.bytes);
    let transfer = |source| Work::Transfer(Transfer { destination, source });
    let is_capturing = stream.capture.lock().is_some();
    if !is_capturing && destination.is_pageable {
        let sequence = stream.enqueue(transfer(Contents::Of(source)).into())?;
        stream.wait_before(sequence + 1)
    } else if !is_capturing && source.is_pageable {
        // SAFETY: the range was vouched for in `Span::any`.
        let bytes = unsafe { slice::from_raw_parts(source.address as *const u8, source.bytes) };
        stream.submit(transfer(Contents::Staged(bytes.to_vec())))
    } else {
        stream.submit(transfer(Contents::Of(source)))
    }
}

/// Copies on the null stream, and waits.
pub fn copy_now(destination: Span, source: Span) -> Result {
    assert_eq!(destination.bytes, source.bytes);
    capture::forbid_unsafe_call()?;
    let stream = &Device::current()?.null_stream;
    let transfer = Work::Transfer(Transfer { destination, source: Contents::Of(source) });
    stream.wait_before(stream.enqueue(transfer.into())? + 1)
}

pub fn fill(destination: Span, value: u8, stream: &Stream) -> Result {
    stream.submit(Work::Transfer(Transfer { destination, source: Contents::Repeated(value) }))
}
