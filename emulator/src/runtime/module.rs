//! The code that programs register or load, and launches of its kernels.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::device::Device;
use super::{Error, Result};
use crate::code::{CodeObject, Image, Kernel, Unusable, bundle};
use crate::machine::Dispatch;

/// HIP's limit on the kernarg segment, hidden arguments included.
const MAX_ARGUMENT_BYTES: usize = 4096;

/// Every kernel and variable, by the address of its host symbol.
static SYMBOLS: RwLock<BTreeMap<usize, Symbol>> = RwLock::new(BTreeMap::new());

/// A module, and a name in its code objects.
type Symbol = (Arc<Module>, Arc<str>);

/// One offload bundle. Nothing is read from it until a device needs it.
pub struct Module {
    bundle: usize,
    /// By device index.
    loaded: Mutex<BTreeMap<usize, Arc<Loaded>>>,
}

/// A code object on one device.
pub struct Loaded {
    /// Devices of one architecture share it, so each kernel is decoded once.
    code: Arc<CodeObject>,
    image: Image,
    device: &'static Device,
}

impl Loaded {
    pub fn parse(elf: &[u8], device: &'static Device) -> Result<Self> {
        Self::new(Arc::new(CodeObject::parse(elf).map_err(invalid)?), device)
    }

    fn new(code: Arc<CodeObject>, device: &'static Device) -> Result<Self> {
        Ok(Self { image: code.load(device.index).map_err(invalid)?, code, device })
    }

    /// Its address and its size.
    pub fn variable(&self, name: &str) -> Result<(u64, u64)> {
        self.image.variable(name).ok_or(Error::INVALID_SYMBOL)
    }
}

fn invalid(reason: Unusable) -> Error {
    Error::INVALID_IMAGE.because(reason)
}

impl Module {
    /// # Safety
    /// `bundle` points to an offload bundle that lives until [`Self::unregister`].
    pub unsafe fn new(bundle: *const u8) -> Self {
        Self { bundle: bundle as usize, loaded: Mutex::default() }
    }

    pub fn register(self: Arc<Self>, host_symbol: usize, name: &str) {
        SYMBOLS.write().insert(host_symbol, (self, name.into()));
    }

    pub fn unregister(self: &Arc<Self>) {
        SYMBOLS.write().retain(|_, (module, _)| !Arc::ptr_eq(module, self));
    }

    fn load(&self, device: &'static Device) -> Result<Arc<Loaded>> {
        let mut loaded = self.loaded.lock();
        if let Some(loaded) = loaded.get(&device.index) {
            return Ok(loaded.clone());
        }
        let twin = loaded.values().find(|other| other.device.architecture == device.architecture);
        let new = match twin {
            Some(twin) => Loaded::new(twin.code.clone(), device)?,
            None => {
                // SAFETY: the module is registered, so `new`'s caller vouches for the bundle.
                let elf = unsafe { bundle::find(self.bundle as *const u8, &device.target()) };
                Loaded::parse(elf.map_err(invalid)?.ok_or(Error::NO_BINARY)?, device)?
            }
        };
        Ok(loaded.entry(device.index).or_insert(Arc::new(new)).clone())
    }
}

/// The code behind a host symbol on the current device, and the symbol's name in it.
fn resolve(host_symbol: usize, unknown: Error) -> Result<(Arc<Loaded>, Arc<str>)> {
    let device = Device::current()?;
    let (module, name) = SYMBOLS.read().get(&host_symbol).cloned().ok_or(unknown)?;
    Ok((module.load(device)?, name))
}

/// The address and the size of a variable on the current device.
pub fn variable(host_symbol: usize) -> Result<(u64, u64)> {
    let (loaded, name) = resolve(host_symbol, Error::INVALID_SYMBOL)?;
    loaded.variable(&name)
}

/// A kernel on one device.
#[derive(Clone)]
pub struct Function {
    pub kernel: Arc<Kernel>,
    loaded: Arc<Loaded>,
}

impl Function {
    /// The kernel behind a host stub, on the current device.
    pub fn find(host_symbol: usize) -> Result<Self> {
        let (loaded, name) = resolve(host_symbol, Error::INVALID_FUNCTION)?;
        Self::named(loaded, &name)
    }

    pub fn named(loaded: Arc<Loaded>, name: &str) -> Result<Self> {
        let kernel = loaded.code.kernels().iter().find(|kernel| kernel.name() == name);
        Ok(Self { kernel: kernel.ok_or(Error::INVALID_FUNCTION)?.clone(), loaded })
    }

    pub fn device(&self) -> usize {
        self.loaded.device.index
    }

    /// Checks a launch, and has `copy` fill in each of its arguments.
    pub fn prepare(
        self,
        workgroups: u32,
        threads: u32,
        copy: impl FnMut(usize, &mut [u8]),
    ) -> Result<Launch> {
        let metadata = &self.kernel.metadata;
        if matches!(workgroups.checked_mul(threads), None | Some(0)) {
            return Err(Error::INVALID_CONFIGURATION);
        }
        let limits = [
            (threads as usize, metadata.max_threads as usize, "threads in a block"),
            (metadata.argument_bytes, MAX_ARGUMENT_BYTES, "bytes of arguments"),
            (metadata.lds_bytes, self.loaded.device.lds_bytes(), "bytes of LDS"),
        ];
        if let Some((used, limit, what)) = limits.iter().find(|(used, limit, _)| used > limit) {
            let excess = format_args!("{used} {what} exceed the limit of {limit}");
            return Err(self.blame(Error::INVALID_CONFIGURATION, excess));
        }
        self.kernel.decoded().map_err(|reason| self.blame(Error::INVALID_IMAGE, reason))?;
        let arguments = self.kernel.pack_arguments(workgroups, threads, copy);
        Ok(Launch { function: self, workgroups, threads, arguments })
    }

    fn blame(&self, error: Error, cause: impl std::fmt::Display) -> Error {
        error.because(self.kernel.blame(cause))
    }
}

pub struct Launch {
    function: Function,
    workgroups: u32,
    threads: u32,
    arguments: Vec<u8>,
}

impl Launch {
    pub fn run(&self) -> Result {
        let Function { kernel, loaded } = &self.function;
        let (entry, program) = kernel.decoded().expect("`prepare` has decoded the kernel");
        let dispatch = Dispatch {
            program,
            entry,
            device: loaded.device.index,
            image_base: loaded.image.base(),
            workgroups: self.workgroups,
            threads: self.threads as usize,
            arguments: &self.arguments,
        };
        dispatch.run().map_err(|report| self.function.blame(Error::ILLEGAL_ADDRESS, report))
    }
}
