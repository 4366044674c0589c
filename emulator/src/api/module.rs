//! Code objects that a program loads itself, on one device.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use super::launch::{Dim3, launch};
use super::{Handle, Out, Status, enter, produce};
use crate::code::bundle;
use crate::runtime::device::Device;
use crate::runtime::module::{Function, Loaded};
use crate::runtime::{Error, Handles, capture};

static MODULES: Handles<Loaded> = Handles::new();
static FUNCTIONS: Handles<Function> = Handles::new();

/// Loads an ELF file on the current device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleLoadData(module: Out<Handle>, image: *const u8) -> Status {
    produce(module, || {
        capture::forbid_unsafe_call()?;
        // SAFETY: the image is a whole code object.
        let elf = unsafe { bundle::whole_elf(image) };
        Ok(MODULES.insert(Loaded::parse(elf, Device::current()?)?))
    })
}

/// Finds a kernel of a module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    produce(function, || Ok(FUNCTIONS.insert(Function::named(MODULES.get(module)?, &name)?)))
}

/// The address and the size of a module's variable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleGetGlobal(
    address: Out<u64>,
    bytes: Out<u64>,
    module: Handle,
    name: *const c_char,
) -> Status {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    enter(|| {
        let found = MODULES.get(module)?.variable(&name)?;
        address.ok_or(Error::INVALID_VALUE)?.write(found.0);
        bytes.ok_or(Error::INVALID_VALUE)?.write(found.1);
        Ok(())
    })
}

/// Queues a module's kernel with a copy of its arguments, which must not come as `extra`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_lds_bytes: u32,
    stream: Handle,
    arguments: *const *const c_void,
    extra: *const c_void,
) -> Status {
    enter(|| {
        if !extra.is_null() {
            return Err(Error::NOT_SUPPORTED.because("a launch must not have `extra`"));
        }
        let function = Arc::unwrap_or_clone(FUNCTIONS.get(function)?);
        let shape = [Dim3(grid_x, grid_y, grid_z), Dim3(block_x, block_y, block_z)];
        // SAFETY: the caller passes a pointer to each of the kernel's arguments.
        unsafe { launch(function, shape, arguments, dynamic_lds_bytes as usize, stream) }
    })
}
