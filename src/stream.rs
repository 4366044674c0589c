//! Streams and device memory that groupmm owns.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use crate::backend::Queue;
#[cfg(feature = "cli")]
use crate::backend::shim::Graph;
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::host;
use crate::ir::Element;

/// Elements in a device's memory. Dropping it waits for any work that may still use it.
#[derive(Debug)]
pub struct Buffer<T: Element> {
    device: Device,
    address: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// Its contents are arbitrary, but may be read.
    pub(crate) fn allocate(device: Device, len: usize) -> Result<Self> {
        let too_large = || Error::OutOfMemory(format!("{len} {} elements fit no memory", T::DTYPE));
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(too_large)?;
        // At least one byte, so that every buffer has an address of its own.
        let address = device.backend().allocate(device.default_queue(), bytes.max(1))?;
        Ok(Self { device, address, len, element: PhantomData })
    }

    /// How many elements it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<T: Element> Drop for Buffer<T> {
    fn drop(&mut self) {
        let (backend, queue) = (self.device.backend(), self.device.default_queue());
        // SAFETY: `allocate` made it with this size, and nothing borrows it any more.
        // A failure means that the context is lost, which the next call reports.
        let _ = unsafe { backend.release(queue, self.address, self.bytes().max(1)) };
    }
}

/// An ordered queue of work on one device, with a workspace of its own.
/// On the CPU, work is done by the time that the call returns.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    queue: Queue,
    workspace: Option<Buffer<u8>>,
}

impl Stream {
    /// A new stream, which runs independently of all others.
    pub fn new(device: Device) -> Result<Self> {
        let queue = device.backend().create_stream(device.default_queue())?;
        Ok(Self { device, queue, workspace: None })
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Allocates `len` zeros on the stream's device.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = Buffer::allocate(self.device, len)?;
        self.fill(&mut buffer, 0)?;
        self.synchronize()?;
        Ok(buffer)
    }

    /// Copies `elements` to the stream's device, and waits.
    pub fn upload<T: Element>(&self, elements: &[T]) -> Result<Buffer<T>> {
        let mut buffer = Buffer::allocate(self.device, elements.len())?;
        self.write(&mut buffer, 0, elements)?;
        Ok(buffer)
    }

    /// Waits for the stream's work, and copies `buffer` to the host.
    pub fn download<T: Element>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.read(buffer, 0, buffer.len)
    }

    /// Waits for the stream's work.
    pub fn synchronize(&self) -> Result<()> {
        self.device.backend().synchronize(self.queue)
    }

    pub(crate) fn queue(&self) -> Queue {
        self.queue
    }

    /// The address of at least `bytes` bytes. They only ever grow, so a warm call allocates none.
    pub(crate) fn workspace(&mut self, bytes: usize) -> Result<usize> {
        let held = self.workspace.take().filter(|workspace| workspace.len >= bytes);
        let workspace = held.map_or_else(|| Buffer::allocate(self.device, bytes), Ok)?;
        Ok(self.workspace.insert(workspace).address)
    }

    /// Records what `queue_work` puts on it, without running that.
    #[cfg(feature = "cli")]
    pub(crate) fn capture(&self, queue_work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        Graph::capture(self.device.shim()?, self.queue, queue_work)
    }

    /// Queues the filling of every byte.
    pub(crate) fn fill<T: Element>(&self, buffer: &mut Buffer<T>, byte: u8) -> Result<()> {
        let to = self.locate(buffer, 0, buffer.len)?;
        // SAFETY: the range is the buffer's, which outlives any work queued on it.
        unsafe { self.device.backend().fill(self.queue, to, byte, buffer.bytes()) }
    }

    pub(crate) fn write<T: Element>(
        &self,
        to: &mut Buffer<T>,
        at: usize,
        from: &[T],
    ) -> Result<()> {
        let to = self.locate(to, at, from.len())?;
        // SAFETY: `locate` checked the target, and the slice outlives the wait.
        unsafe { self.copy_and_wait(to, from.as_ptr().expose_provenance(), size_of_val(from)) }
    }

    /// Queues the filling of `len` bytes from `at` with copies of `pattern`, which is no longer.
    #[cfg(feature = "cli")]
    pub(crate) fn repeat(
        &self,
        to: &mut Buffer<u8>,
        at: usize,
        len: usize,
        pattern: &[u8],
    ) -> Result<()> {
        self.write(to, at, pattern)?;
        let (start, mut filled) = (self.locate(to, at, len)?, pattern.len());
        while (1..len).contains(&filled) {
            let more = filled.min(len - filled);
            // SAFETY: these are two disjoint parts of the buffer, which waits when it is dropped.
            unsafe { self.device.backend().copy(self.queue, start + filled, start, more) }?;
            filled += more;
        }
        Ok(())
    }

    pub(crate) fn read<T: Element>(
        &self,
        from: &Buffer<T>,
        at: usize,
        len: usize,
    ) -> Result<Vec<T>> {
        let from = self.locate(from, at, len)?;
        let mut to: Vec<_> = host::collect(std::iter::repeat_n(T::zeroed(), len))?;
        // SAFETY: `locate` checked the source, the vector outlives the wait, and any bits are a `T`.
        unsafe {
            self.copy_and_wait(to.as_mut_ptr().expose_provenance(), from, size_of_val(&*to))
        }?;
        Ok(to)
    }

    /// As `download`, but it lends a buffer that is on the host already.
    #[cfg(feature = "cli")]
    pub(crate) fn lend_or_download<'b, T: Element>(
        &self,
        buffer: &'b Buffer<T>,
    ) -> Result<std::borrow::Cow<'b, [T]>> {
        if !self.device.is_cpu() {
            return self.download(buffer).map(Into::into);
        }
        let first = std::ptr::with_exposed_provenance(self.locate(buffer, 0, buffer.len)?);
        // SAFETY: the buffer is aligned and readable host memory, which stays borrowed.
        Ok(unsafe { std::slice::from_raw_parts(first, buffer.len) }.into())
    }

    fn locate<T: Element>(&self, buffer: &Buffer<T>, at: usize, len: usize) -> Result<usize> {
        self.serve("the buffer", buffer.device)?;
        assert!(at <= buffer.len && len <= buffer.len - at, "the range lies inside the buffer");
        Ok(buffer.address + at * size_of::<T>())
    }

    pub(crate) fn serve(&self, what: &str, device: Device) -> Result<()> {
        let own = self.device;
        require!(device == own, "{what} is on {device}, but the stream is on {own}");
        Ok(())
    }

    /// # Safety
    /// As for `Backend::copy`.
    unsafe fn copy_and_wait(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.device.backend().copy(self.queue, to, from, bytes) }?;
        self.synchronize()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `new` made it and nothing else has it. Queued work still runs to its end.
        let _ = unsafe { self.device.backend().destroy_stream(self.queue) };
    }
}
