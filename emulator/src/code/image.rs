//! A code object loaded on one device, which gives that device its own copy of the variables.

use std::collections::HashMap;

use object::read::elf::ProgramHeader;
use object::{LittleEndian, Object, ObjectSymbol, ObjectSymbolTable};
use object::{RelocationFlags, RelocationTarget, elf};

use super::{Elf, Unusable};
use crate::machine::memory::{Kind, Region};

const R_AMDGPU_ABS64: elf::RelocationType = elf::RelocationType(3);
const R_AMDGPU_RELATIVE64: elf::RelocationType = elf::RelocationType(13);

pub struct Image {
    whole: Region,
    /// The starts of the segments that kernels can access.
    published: Vec<u64>,
    /// The offset and the size of each symbol.
    symbols: HashMap<String, (u64, u64)>,
}

struct Segment<'a> {
    offset: u64,
    size: u64,
    contents: &'a [u8],
    flags: elf::ProgramFlags,
}

impl Image {
    pub(super) fn load(elf: &Elf, device: usize) -> Result<Self, Unusable> {
        let (segments, relocations) = (segments(elf)?, relocations(elf)?);
        let size = segments.iter().map(|segment| segment.offset + segment.size).max().unwrap_or(0);
        let whole = Region::map(size as usize, Kind::Image { device, writable: false }, |memory| {
            for Segment { offset, contents, .. } in &segments {
                memory[*offset as usize..][..contents.len()].copy_from_slice(contents);
            }
            let base = memory.as_ptr() as u64;
            for (offset, target) in relocations {
                memory[offset as usize..][..8].copy_from_slice(&(base + target).to_le_bytes());
            }
        });
        let whole = whole.map_err(|error| format!("cannot map the code object: {error}"))?;

        let data = segments.iter().filter(|segment| !segment.flags.contains(elf::PF_X));
        let published = data.filter_map(|segment| {
            let kind = Kind::Image { device, writable: segment.flags.contains(elf::PF_W) };
            let part = whole.part(segment.offset, segment.size, kind);
            part.publish().then_some(whole.start() + segment.offset)
        });
        let symbols = elf.dynamic_symbols().filter_map(|symbol| {
            Some((symbol.name().ok()?.to_owned(), (symbol.address(), symbol.size())))
        });
        Ok(Self { published: published.collect(), symbols: symbols.collect(), whole })
    }

    pub fn base(&self) -> u64 {
        self.whole.start()
    }

    /// The address and the size of a variable.
    pub fn variable(&self, name: &str) -> Option<(u64, u64)> {
        self.symbols.get(name).map(|&(offset, size)| (self.base() + offset, size))
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        for &start in &self.published {
            Region::withdraw(start, |_| true);
        }
    }
}

fn segments<'a>(elf: &Elf<'a>) -> Result<Vec<Segment<'a>>, Unusable> {
    let headers = elf.elf_program_headers().iter();
    let loaded = headers.filter(|header| header.p_type(LittleEndian) == elf::PT_LOAD);
    let segments = loaded.map(|header| {
        Ok(Segment {
            offset: header.p_vaddr(LittleEndian),
            size: header.p_memsz(LittleEndian),
            contents: header.data(LittleEndian, elf.data()).map_err(|_| "truncated segment")?,
            flags: header.p_flags(LittleEndian),
        })
    });
    segments.collect()
}

/// The offset of each pointer in the image, and the offset that it points to.
fn relocations(elf: &Elf) -> Result<Vec<(u64, u64)>, Unusable> {
    let relocations =
        elf.dynamic_relocations().into_iter().flatten().map(|(offset, relocation)| {
            let target = match (relocation.flags(), relocation.target(), elf.dynamic_symbol_table())
            {
                (RelocationFlags::Elf { r_type: R_AMDGPU_RELATIVE64 }, ..) => 0,
                (
                    RelocationFlags::Elf { r_type: R_AMDGPU_ABS64 },
                    RelocationTarget::Symbol(index),
                    Some(symbols),
                ) => symbols.symbol_by_index(index)?.address(),
                (flags, ..) => return Err(format!("unknown relocation {flags:?}").into()),
            };
            Ok((offset, target.wrapping_add_signed(relocation.addend())))
        });
    relocations.collect()
}
