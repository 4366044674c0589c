//! Asks ROCr's loader which kernel lies at an address. The types are of hsa_ven_amd_loader.h.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::{Arc, LazyLock};

use libloading::Library;
use parking_lot::Mutex;

use crate::code::{CodeObject, Kernel, Unusable};

/// `hsa_status_t`, in which 0 is success.
type Status = u32;
type Handle = u64;

const EXTENSION_AMD_LOADER: u16 = 0x201;
// The attributes of a loaded code object.
const STORAGE_MEMORY_BASE: u32 = 5;
const STORAGE_MEMORY_SIZE: u32 = 6;
const LOAD_DELTA: u32 = 8;

/// `hsa_ven_amd_loader_1_01_pfn_t`.
#[repr(C)]
struct Loader {
    unused: [usize; 2],
    query_executable: extern "C" fn(u64, &mut Handle) -> Status,
    iterate_code_objects: extern "C" fn(
        Handle,
        extern "C" fn(Handle, Handle, &mut Handle) -> Status,
        &mut Handle,
    ) -> Status,
    get_info: unsafe extern "C" fn(Handle, u32, &mut u64) -> Status,
}

static LOADER: LazyLock<Loader> = LazyLock::new(|| {
    type GetTable = unsafe extern "C" fn(u16, u16, usize, *mut c_void) -> Status;
    let mut table = MaybeUninit::<Loader>::uninit();
    // SAFETY: ROCr is loaded already and stays so. That is the call's type, and it fills the table.
    unsafe {
        let rocr = Library::new("libhsa-runtime64.so.1").expect("ROCr has loaded this library");
        let get = rocr.get::<GetTable>("hsa_system_get_major_extension_table").expect("HSA has it");
        assert_eq!(get(EXTENSION_AMD_LOADER, 1, size_of::<Loader>(), table.as_mut_ptr().cast()), 0);
        table.assume_init()
    }
});

/// By the address and the size of each one's file, and where it is loaded.
static PARSED: Mutex<BTreeMap<[u64; 3], CodeObject>> = Mutex::new(BTreeMap::new());

/// The kernel whose descriptor is at a GPU address, and the base of its image.
pub fn kernel_at(descriptor: u64) -> Result<(Arc<Kernel>, u64), Unusable> {
    let unknown = || format!("no loaded code object has a kernel at {descriptor:#x}");
    let place @ [file, size, base] = place_of(descriptor).ok_or_else(unknown)?;
    let mut parsed = PARSED.lock();
    let code = match parsed.entry(place) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            // SAFETY: HIP keeps a code object's file in memory while the code is loaded.
            let bytes = unsafe { slice::from_raw_parts(file as *const u8, size as usize) };
            new.insert(CodeObject::parse(bytes)?)
        }
    };
    let kernel = code.kernels().iter().find(|it| base + it.descriptor_offset == descriptor);
    Ok((kernel.ok_or_else(unknown)?.clone(), base))
}

fn place_of(address: u64) -> Option<[u64; 3]> {
    // HIP gives each executable one code object.
    extern "C" fn note(_executable: Handle, code_object: Handle, found: &mut Handle) -> Status {
        *found = code_object;
        0
    }
    let succeeds = |status| (status == 0).then_some(());
    let (mut executable, mut code_object, mut place) = (0, 0, [0; 3]);
    succeeds((LOADER.query_executable)(address, &mut executable))?;
    succeeds((LOADER.iterate_code_objects)(executable, note, &mut code_object))?;
    for (attribute, value) in
        [STORAGE_MEMORY_BASE, STORAGE_MEMORY_SIZE, LOAD_DELTA].into_iter().zip(&mut place)
    {
        // SAFETY: the loader gave that handle, and each of these attributes has 64 bits.
        succeeds(unsafe { (LOADER.get_info)(code_object, attribute, value) })?;
    }
    Some(place)
}
