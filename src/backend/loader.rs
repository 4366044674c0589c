//! Opens an embedded shim. Any failure is a reason, never a panic.

use std::ffi::c_void;
use std::fs;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::abi::gmm_shim;

/// A vendor's library. It is never unloaded, since it may have started threads.
pub(super) struct Runtime {
    pub library: ManuallyDrop<Library>,
    /// What `dlopen` gave.
    pub handle: *mut c_void,
}

impl Runtime {
    #[cfg(unix)]
    pub fn keep(library: Library) -> Self {
        let handle = libloading::os::unix::Library::from(library).into_raw();
        // SAFETY: the handle is that of an open library, and nothing closes it.
        let library = unsafe { libloading::os::unix::Library::from_raw(handle) };
        Self { library: ManuallyDrop::new(library.into()), handle }
    }

    /// There is no shim here to take a handle.
    #[cfg(not(unix))]
    pub fn keep(library: Library) -> Self {
        Self { library: ManuallyDrop::new(library), handle: std::ptr::null_mut() }
    }
}

/// A private file with the image in it. Its name holds a hash of its sources.
///
/// A file that has that name is never replaced, even if it is damaged. Another machine that shares
/// the folder may have it mapped, and would then fault on the next page that it reads.
fn cache_file(folder: &Path, name: &str, image: &[u8]) -> io::Result<PathBuf> {
    let path = folder.join(name);
    if !path.exists() {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(image)?;
        file.as_file().sync_all()?;
        // Another process may come first, and its file is then as good.
        _ = file.persist_noclobber(&path);
    }
    if fs::read(&path)? == image { Ok(path) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// For a machine whose cache folder is read-only, full, mounted `noexec` or has a damaged file.
#[cfg(target_os = "linux")]
fn memory_file(name: &str, image: &[u8]) -> io::Result<PathBuf> {
    use std::os::fd::IntoRawFd;

    let mut file = fs::File::from(rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(image)?;
    // It stays open: `dlopen` would take a reused number for this library.
    Ok(format!("/proc/self/fd/{}", file.into_raw_fd()).into())
}

#[cfg(not(target_os = "linux"))]
fn memory_file(_: &str, _: &[u8]) -> io::Result<PathBuf> {
    Err(io::ErrorKind::Unsupported.into())
}

/// libloading keeps the system's own words in the error's source.
pub(super) fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

fn open(path: io::Result<PathBuf>) -> Result<Library, String> {
    // SAFETY: the file holds a shim of ours, whose initialisers only register its kernels.
    unsafe { Library::new(path.map_err(|error| error.to_string())?) }
        .map_err(|error| describe(&error))
}

/// The shim's table. The library is never unloaded.
pub(super) fn load(
    cache: Option<&Path>,
    name: &str,
    image: &[u8],
) -> Result<&'static gmm_shim, String> {
    let cached = cache.and_then(|folder| open(cache_file(folder, name, image)).ok());
    let library = cached.map_or_else(|| open(memory_file(name, image)), Ok)?;
    let library = Box::leak(Box::new(library));

    // SAFETY: that is the symbol's type in groupmm_shim.h.
    let entry =
        unsafe { library.get::<unsafe extern "C" fn() -> *const gmm_shim>("groupmm_shim_entry") };
    // SAFETY: it takes nothing and throws nothing.
    let table = unsafe { entry.map_err(|error| describe(&error))?() };
    // SAFETY: the table is static and never written. The core was built with the same header.
    unsafe { table.as_ref() }.ok_or_else(|| "it failed to start".into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests;
