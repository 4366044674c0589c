//! Kernel launches, and the registration calls that clang puts in a program's constructors.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::slice;

use super::stream::find_stream;
use super::{Handle, Out, Status, enter, produce};
use crate::runtime::device::Device;
use crate::runtime::module::{Function, Module};
use crate::runtime::work::Work;
use crate::runtime::{Error, Handles, Result};

static MODULES: Handles<Module> = Handles::new();

thread_local! {
    /// A stack, since evaluating one launch's arguments may launch another kernel.
    static CONFIGURATIONS: RefCell<Vec<(Dim3, Dim3, usize, Handle)>> = RefCell::default();
}

/// `dim3`: x, y and z.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dim3(pub u32, pub u32, pub u32);

/// What clang passes to [`__hipRegisterFatBinary`].
#[repr(C)]
pub struct FatBinary {
    /// The magic number and the version.
    pub header: [u32; 2],
    /// The offload bundle.
    pub bundle: *const u8,
}

/// `hipFuncAttributes`.
#[derive(Default)]
#[repr(C)]
pub struct FunctionAttributes {
    binary_version: i32,
    cache_mode: i32,
    constant_bytes: usize,
    scratch_bytes: usize,
    max_dynamic_lds_bytes: i32,
    max_threads: i32,
    registers: i32,
    preferred_carveout: i32,
    ptx_version: i32,
    lds_bytes: usize,
}

/// Notes a fat binary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __hipRegisterFatBinary(binary: &FatBinary) -> Handle {
    // SAFETY: the program unregisters the bundle before it is unloaded.
    MODULES.insert(unsafe { Module::new(binary.bundle) })
}

/// Forgets a fat binary. Launches already made keep their code.
#[unsafe(no_mangle)]
pub extern "C" fn __hipUnregisterFatBinary(module: Handle) {
    enter(|| MODULES.remove(module).map(|module| module.unregister()));
}

/// Ties a host stub to a kernel. The C ABI lets it leave out the later parameters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __hipRegisterFunction(
    module: Handle,
    host_symbol: *const c_void,
    _device_symbol: *const c_char,
    name: *const c_char,
) {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    enter(|| MODULES.get(module).map(|module| module.register(host_symbol as usize, &name)));
}

/// Ties a host symbol to a `__device__` variable. The C ABI lets it leave out the later parameters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __hipRegisterVar(
    module: Handle,
    host_symbol: *const c_void,
    device_symbol: *const c_char,
    name: *const c_char,
) {
    // SAFETY: the two have one contract.
    unsafe { __hipRegisterFunction(module, host_symbol, device_symbol, name) }
}

/// Holds what stands between `<<<` and `>>>` until the host stub takes it.
#[unsafe(no_mangle)]
pub extern "C" fn __hipPushCallConfiguration(
    grid: Dim3,
    block: Dim3,
    dynamic_lds_bytes: usize,
    stream: Handle,
) -> Status {
    enter(|| {
        CONFIGURATIONS
            .with_borrow_mut(|stack| stack.push((grid, block, dynamic_lds_bytes, stream)));
        Ok(())
    })
}

/// Takes what [`__hipPushCallConfiguration`] holds.
#[unsafe(no_mangle)]
pub extern "C" fn __hipPopCallConfiguration(
    grid: Out<Dim3>,
    block: Out<Dim3>,
    dynamic_lds_bytes: Out<usize>,
    stream: Out<Handle>,
) -> Status {
    enter(|| {
        let top = CONFIGURATIONS.with_borrow_mut(Vec::pop).ok_or(Error::MISSING_CONFIGURATION)?;
        grid.ok_or(Error::INVALID_VALUE)?.write(top.0);
        block.ok_or(Error::INVALID_VALUE)?.write(top.1);
        dynamic_lds_bytes.ok_or(Error::INVALID_VALUE)?.write(top.2);
        stream.ok_or(Error::INVALID_VALUE)?.write(top.3);
        Ok(())
    })
}

/// Queues a kernel with a copy of its arguments.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipLaunchKernel(
    host_symbol: *const c_void,
    grid: Dim3,
    block: Dim3,
    arguments: *const *const c_void,
    dynamic_lds_bytes: usize,
    stream: Handle,
) -> Status {
    enter(|| {
        let function = Function::find(host_symbol as usize)?;
        // SAFETY: the caller passes a pointer to each of the kernel's arguments.
        unsafe { launch(function, [grid, block], arguments, dynamic_lds_bytes, stream) }
    })
}

/// # Safety
/// `arguments` has a pointer to each of the kernel's arguments.
pub(super) unsafe fn launch(
    function: Function,
    [grid, block]: [Dim3; 2],
    arguments: *const *const c_void,
    dynamic_lds_bytes: usize,
    stream: Handle,
) -> Result {
    let stream = find_stream(stream)?;
    let (current, owner) = (Device::current()?.index, stream.device);
    if current != owner {
        let cause = format!("launch on a stream of device {owner} while {current} is current");
        return Err(Error::INVALID_HANDLE.because(cause));
    }
    if function.device() != stream.device {
        return Err(Error::INVALID_HANDLE.because("the kernel was loaded on another device"));
    }
    let (Dim3(workgroups, 1, 1), Dim3(threads, 1, 1), 0) = (grid, block, dynamic_lds_bytes) else {
        return Err(Error::NOT_SUPPORTED.because("a launch must be 1-D, with static LDS only"));
    };
    let launch = function.prepare(workgroups, threads, |index, field| {
        // SAFETY: the caller passes a pointer to each of the kernel's arguments.
        let value = unsafe { slice::from_raw_parts((*arguments.add(index)).cast(), field.len()) };
        field.copy_from_slice(value);
    })?;
    stream.submit(Work::Launch(launch))
}

/// What a kernel needs on the current device. This loads its code object, but decodes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn hipFuncGetAttributes(
    attributes: Out<FunctionAttributes>,
    host_symbol: *const c_void,
) -> Status {
    produce(attributes, || {
        let metadata = &Function::find(host_symbol as usize)?.kernel.metadata;
        Ok(FunctionAttributes {
            scratch_bytes: metadata.scratch_bytes,
            max_threads: metadata.max_threads as i32,
            registers: metadata.vgprs as i32,
            lds_bytes: metadata.lds_bytes,
            ..FunctionAttributes::default()
        })
    })
}
