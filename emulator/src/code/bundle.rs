//! Clang's offload bundles, which hold one code object for each target.

#![allow(unsafe_code)]

use std::slice;

use object::LittleEndian;
use object::elf::FileHeader64;

use super::Unusable;

const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const TRIPLE: &str = "amdgcn-amd-amdhsa--";

/// The code object that suits `target`, such as `gfx942:sramecc+:xnack-`.
///
/// # Safety
/// `start` points to a whole bundle, which outlives `'a`. A bundle does not state its length.
pub unsafe fn find<'a>(start: *const u8, target: &str) -> Result<Option<&'a [u8]>, Unusable> {
    // SAFETY: every range read is the header or one that the header describes.
    let range = |at: usize, length: usize| unsafe { slice::from_raw_parts(start.add(at), length) };
    let number = |at| u64::from_le_bytes(range(at, 8).try_into().expect("8 bytes")) as usize;
    if range(0, MAGIC.len()) != MAGIC {
        return Err("the fat binary is not an uncompressed offload bundle".into());
    }
    let mut entry = MAGIC.len() + 8;
    for _ in 0..number(MAGIC.len()) {
        let [offset, size, name_length] = [0, 8, 16].map(|field| number(entry + field));
        let name = String::from_utf8_lossy(range(entry + 24, name_length));
        if name.split_once(TRIPLE).is_some_and(|(_, built_for)| suits(built_for, target)) {
            return Ok(Some(range(offset, size)));
        }
        entry += 24 + name_length;
    }
    Ok(None)
}

/// A code object outside a bundle, which ends with its table of sections.
///
/// # Safety
/// `start` points to a whole ELF file, which outlives `'a`.
pub unsafe fn whole_elf<'a>(start: *const u8) -> &'a [u8] {
    // SAFETY: the file begins with its header.
    let header = unsafe { start.cast::<FileHeader64<LittleEndian>>().read_unaligned() };
    let [count, size] = [header.e_shnum, header.e_shentsize].map(|n| n.get(LittleEndian) as usize);
    // SAFETY: the header describes that table.
    unsafe {
        slice::from_raw_parts(start, header.e_shoff.get(LittleEndian) as usize + count * size)
    }
}

/// Code that does not mention a feature runs with it on or off.
fn suits(built_for: &str, target: &str) -> bool {
    built_for.split(':').all(|needed| target.split(':').any(|present| present == needed))
}
