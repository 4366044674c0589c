//! What the dynamic loader knows of the process's shared libraries.

#[cfg(not(target_os = "linux"))]
pub(super) use elsewhere::*;
#[cfg(target_os = "linux")]
pub(super) use linux::*;

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::{CStr, OsStr, c_int, c_void};
    use std::mem::MaybeUninit;
    use std::os::unix::ffi::OsStrExt;
    use std::path::PathBuf;

    /// In the order in which they were loaded.
    pub fn loaded_libraries() -> Vec<PathBuf> {
        unsafe extern "C" fn add(
            info: *mut libc::dl_phdr_info,
            _: usize,
            to: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a library with its terminated name, and the vector from below.
            let (name, files) =
                unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *to.cast::<Vec<PathBuf>>()) };
            files.push(OsStr::from_bytes(name.to_bytes()).into());
            0
        }
        let mut files = Vec::<PathBuf>::new();
        // SAFETY: `add` is called only until this returns, and takes its argument for such a vector.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut files).cast()) };
        files
    }

    /// The library that defines a symbol for the whole process, if one does.
    pub fn provider_of(symbol: &CStr) -> Option<PathBuf> {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: they take any name and any address. On success, `info` has a terminated name.
        let name = unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr());
            let is_found = libc::dladdr(address, info.as_mut_ptr()) != 0;
            is_found.then(|| CStr::from_ptr(info.assume_init().dli_fname))?
        };
        Some(OsStr::from_bytes(name.to_bytes()).into())
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use std::ffi::CStr;
    use std::path::PathBuf;

    pub fn loaded_libraries() -> Vec<PathBuf> {
        Vec::new()
    }

    pub fn provider_of(_: &CStr) -> Option<PathBuf> {
        None
    }
}
