//! One kernel: its metadata, its descriptor and its code.
//!
//! The layouts are those of LLVM's "User Guide for AMDGPU Backend".

use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use object::LittleEndian;
use object::read::elf::FileHeader;
use serde::Deserialize;

use super::disassembly::disassemble;
use super::{Elf, Unusable, symbol};
use crate::isa::{self, Fp8};
use crate::machine::{Dispatch, Entry, LANES, Program};

/// The architecture, in the low byte of an ELF file's flags.
const EF_AMDGPU_MACH_AMDGCN_GFX950: u8 = 0x4f;

#[derive(Deserialize)]
pub(crate) struct Metadata {
    #[serde(rename = ".name")]
    name: String,
    #[serde(rename = ".symbol")]
    descriptor: String,
    #[serde(rename = ".args", default)]
    arguments: Vec<Argument>,
    #[serde(rename = ".kernarg_segment_size")]
    pub argument_bytes: usize,
    #[serde(rename = ".group_segment_fixed_size")]
    pub lds_bytes: usize,
    #[serde(rename = ".private_segment_fixed_size")]
    pub scratch_bytes: usize,
    #[serde(rename = ".max_flat_workgroup_size")]
    pub max_threads: u32,
    #[serde(rename = ".vgpr_count")]
    pub vgprs: u32,
    #[serde(rename = ".wavefront_size")]
    lanes: usize,
}

#[derive(Deserialize)]
struct Argument {
    #[serde(rename = ".offset")]
    offset: usize,
    #[serde(rename = ".size")]
    size: usize,
    #[serde(rename = ".value_kind")]
    kind: String,
}

/// A kernel of a code object.
pub struct Kernel {
    pub(crate) metadata: Metadata,
    descriptor: [u32; 16],
    /// Where the descriptor is in the loaded image.
    pub(crate) descriptor_offset: u64,
    code: Range<u64>,
    fp8: Fp8,
    elf: Arc<[u8]>,
    decoded: OnceLock<Result<(Entry, Program), Unusable>>,
}

impl Kernel {
    pub(super) fn new(metadata: Metadata, elf: &Elf, bytes: Arc<[u8]>) -> Result<Self, Unusable> {
        let (start, code) = symbol(elf, &metadata.name)?;
        let (descriptor_offset, words) = symbol(elf, &metadata.descriptor)?;
        let words: &[_; 16] =
            words.as_chunks().0.try_into().map_err(|_| "malformed kernel descriptor")?;
        let (descriptor, code) = (words.map(u32::from_le_bytes), start..start + code.len() as u64);
        let machine = elf.elf_header().e_flags(LittleEndian).0 as u8;
        let fp8 = if machine == EF_AMDGPU_MACH_AMDGCN_GFX950 { Fp8::Ocp } else { Fp8::Fnuz };
        Ok(Self {
            metadata,
            descriptor,
            descriptor_offset,
            code,
            fp8,
            elf: bytes,
            decoded: OnceLock::new(),
        })
    }

    /// The mangled name.
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// The name comes last, since a mangled one can run to thousands of characters.
    pub(crate) fn blame(&self, cause: impl Display) -> String {
        format!("{cause}; in kernel {:.200}", self.name())
    }

    /// Of the kernarg segment. The compiler may widen a load up to the segment's alignment.
    pub(crate) fn segment_bytes(&self) -> usize {
        self.metadata.argument_bytes.next_multiple_of(16)
    }

    /// Decodes the kernel, and counts its instructions.
    ///
    /// # Errors
    /// The kernel needs something that the interpreter lacks. The message lists it all.
    pub fn check(&self) -> Result<usize, Unusable> {
        Ok(self.decoded()?.1.instructions.len())
    }

    pub(crate) fn decoded(&self) -> Result<&(Entry, Program), Unusable> {
        let decode = || {
            let entry = self.entry()?;
            let (addresses, listing) = disassemble(&self.elf, &self.code)?;
            Ok((entry, isa::decode(addresses, listing, self.fp8)?))
        };
        self.decoded.get_or_init(decode).as_ref().map_err(Clone::clone)
    }

    fn entry(&self) -> Result<Entry, Unusable> {
        let [.., resources1, resources2, properties, _] = self.descriptor;
        let bit = |word: u32, index: usize| word >> index & 1 != 0;
        let unsupported = [
            (self.metadata.scratch_bytes != 0 || bit(properties, 11), "scratch memory"),
            (self.metadata.lanes != LANES, "waves of 32 lanes"),
            (resources1 >> 12 & 0xf != 0, "a rounding mode other than nearest even"),
            (bit(resources2, 10), "the workgroup information register"),
        ];
        if let Some((_, feature)) = unsupported.iter().find(|(is_used, _)| *is_used) {
            return Err(format!("it uses {feature}, which the interpreter does not model").into());
        }

        // The enabled user registers come first: the scratch buffer, and pointers to the dispatch
        // packet, the queue and the arguments. Those of no use here are left as junk. So are any
        // preloaded arguments: the code begins by loading them, for firmware that does not.
        let mut next = 0;
        let mut allot = |is_enabled: bool, count| {
            next += if is_enabled { count } else { 0 };
            is_enabled.then(|| next - count)
        };
        let [_, packet_sgpr, _, arguments_sgpr] = [(0, 4), (1, 2), (2, 2), (3, 2)]
            .map(|(flag, count)| allot(bit(properties, flag), count));
        let user_sgprs = (resources2 >> 1 & 0x1f) as usize;
        let workgroup_sgprs = [7, 8, 9].map(|flag| {
            let before = (7..flag).filter(|&earlier| bit(resources2, earlier)).count();
            bit(resources2, flag).then_some(user_sgprs + before)
        });
        let lds_bytes = self.metadata.lds_bytes;
        Ok(Entry { lds_bytes, packet_sgpr, arguments_sgpr, workgroup_sgprs })
    }

    /// Lays out a dispatch packet and the kernarg segment. `copy` fills in the caller's argument
    /// with the given index.
    pub(crate) fn pack_arguments(
        &self,
        workgroups: u32,
        threads: u32,
        mut copy: impl FnMut(usize, &mut [u8]),
    ) -> Vec<u8> {
        let mut bytes = vec![0; Dispatch::PACKET_BYTES + self.segment_bytes()];
        let (packet, segment) = bytes.split_at_mut(Dispatch::PACKET_BYTES);
        let set = |field: &mut [u8], value: u32| {
            field.iter_mut().zip(value.to_le_bytes()).for_each(|(byte, value)| *byte = value);
        };

        let block = [(4..6, threads), (6..8, 1), (8..10, 1)];
        let grid = [(12..16, workgroups * threads), (16..20, 1), (20..24, 1)];
        for (field, value) in block.into_iter().chain(grid) {
            set(&mut packet[field], value);
        }
        for (index, argument) in self.metadata.arguments.iter().enumerate() {
            let field = &mut segment[argument.offset..][..argument.size];
            match argument.kind.strip_prefix("hidden_") {
                None => copy(index, field),
                Some("block_count_x") => set(field, workgroups),
                Some("group_size_x") => set(field, threads),
                Some("block_count_y" | "block_count_z") => set(field, 1),
                Some("group_size_y" | "group_size_z" | "grid_dims") => set(field, 1),
                // Offsets and remainders are zero, and a null service buffer faults when used.
                Some(_) => {}
            }
        }
        bytes
    }
}
