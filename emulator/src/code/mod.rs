//! Code objects: ELF files that hold kernels for one architecture.

pub(crate) mod bundle;
mod disassembly;
mod image;
mod kernel;

use std::sync::Arc;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};
use serde::Deserialize;

pub(crate) use image::Image;
pub use kernel::Kernel;

type Elf<'a> = ElfFile64<'a, LittleEndian>;

/// The type of the note that holds the metadata, as MessagePack.
const NT_AMDGPU_METADATA: u32 = 32;

/// Why a code object or a kernel cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unusable(String);

impl From<String> for Unusable {
    fn from(reason: String) -> Self {
        Self(reason)
    }
}

impl From<&str> for Unusable {
    fn from(reason: &str) -> Self {
        Self(reason.into())
    }
}

impl From<object::Error> for Unusable {
    fn from(error: object::Error) -> Self {
        Self(format!("malformed code object: {error}"))
    }
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<kernel::Metadata>,
}

/// A parsed code object. Its kernels are decoded when first used.
pub struct CodeObject {
    bytes: Arc<[u8]>,
    kernels: Vec<Arc<Kernel>>,
}

impl CodeObject {
    /// Parses an ELF file.
    ///
    /// # Errors
    /// It is not a code object of version 4 or later.
    pub fn parse(bytes: &[u8]) -> Result<Self, Unusable> {
        let bytes: Arc<[u8]> = bytes.into();
        let elf = Elf::parse(&*bytes)?;
        let kernels = metadata(&elf)?.kernels.into_iter();
        let kernels = kernels.map(|kernel| Kernel::new(kernel, &elf, bytes.clone()).map(Arc::new));
        let kernels = kernels.collect::<Result<_, _>>()?;
        Ok(Self { bytes, kernels })
    }

    /// Every kernel in the file.
    pub fn kernels(&self) -> &[Arc<Kernel>] {
        &self.kernels
    }

    pub(crate) fn load(&self, device: usize) -> Result<Image, Unusable> {
        Image::load(&Elf::parse(&*self.bytes)?, device)
    }
}

fn metadata(elf: &Elf) -> Result<Metadata, Unusable> {
    for segment in elf.elf_program_headers() {
        let Some(mut notes) = segment.notes(LittleEndian, elf.data())? else { continue };
        while let Some(note) = notes.next()? {
            if note.name() == b"AMDGPU" && note.n_type(LittleEndian).0 == NT_AMDGPU_METADATA {
                let metadata = rmp_serde::from_slice(note.desc());
                return metadata.map_err(|error| format!("malformed metadata: {error}").into());
            }
        }
    }
    Err("the code object has no metadata".into())
}

/// The address and the bytes of a symbol.
fn symbol<'a>(elf: &Elf<'a>, name: &str) -> Result<(u64, &'a [u8]), Unusable> {
    let missing = || Unusable(format!("the code object does not define {name}"));
    let symbol = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok(name));
    let symbol = symbol.ok_or_else(missing)?;
    let section = elf.section_by_index(symbol.section_index().ok_or_else(missing)?)?;
    let bytes = section.data_range(symbol.address(), symbol.size())?.ok_or_else(missing)?;
    Ok((symbol.address(), bytes))
}
