//! Instructions that access global memory: scalar, global, flat and buffer.

use super::operand::Source;
use super::syntax::Syntax;
use super::transfer::{self, Access, Addressing};
use super::value::Value;
use super::{Decoded, Table, on_memory};
use crate::machine::{Context, Fault, Lanes, M0, Wave, active_lanes};

pub fn define(t: &mut Table) {
    scalar_load::<4>(t, "s_load_dword");
    scalar_load::<8>(t, "s_load_dwordx2");
    scalar_load::<16>(t, "s_load_dwordx4");
    scalar_load::<32>(t, "s_load_dwordx8");
    scalar_load::<64>(t, "s_load_dwordx16");

    transfer::define::<Global>(t, ["global_load", "global_store"], |[_, suffix]| suffix);
    // The apertures of LDS and scratch are unknown operands, so a flat address is a global one.
    transfer::define::<Global>(t, ["flat_load", "flat_store"], |[_, suffix]| suffix);
    transfer::define::<Buffer>(t, ["buffer_load", "buffer_store"], |[_, suffix]| suffix);

    atomic(t, "swap", |_, new: u32| new);
    atomic(t, "add", u32::wrapping_add);
    atomic(t, "sub", u32::wrapping_sub);
    atomic(t, "and", |a: u32, b: u32| a & b);
    atomic(t, "or", |a: u32, b: u32| a | b);
    atomic(t, "xor", |a: u32, b: u32| a ^ b);
    atomic(t, "umin", u32::min);
    atomic(t, "umax", u32::max);
    atomic(t, "smin", i32::min);
    atomic(t, "smax", i32::max);
    atomic(t, "add_f32", |a: f32, b: f32| a + b);
    atomic(t, "swap_x2", |_, new: u64| new);
    atomic(t, "add_x2", u64::wrapping_add);
    atomic(t, "or_x2", |a: u64, b: u64| a | b);
    atomic(
        t,
        "cmpswap",
        |old: u32, pair: u64| {
            if old == (pair >> 32) as u32 { pair as u32 } else { old }
        },
    );
}

fn scalar_load<const N: usize>(t: &mut Table, name: &str) {
    t.add(name, |syntax| {
        let (first, base) = (syntax.sgprs(N / 4)?, syntax.sgprs(2)?);
        // The last operand is a signed immediate or an unsigned register.
        let (immediate, register) = match syntax.constant() {
            Some(immediate) => (immediate, None),
            None => (syntax.number("offset")?, Some(syntax.sgprs(1)?)),
        };
        syntax.ignore_cache_policy();
        on_memory(move |wave, context| {
            let offset = immediate + register.map_or(0, |sgpr| i64::from(wave.sgprs[sgpr]));
            let address = wave.sgpr_pair(base).wrapping_add_signed(offset);
            // Hardware would drop the low bits and read the wrong bytes.
            if !address.is_multiple_of(4) {
                return Err(Fault::Misaligned { address, alignment: 4 });
            }
            let bytes = context.memory.read::<N>(address)?;
            for (sgpr, word) in wave.sgprs[first..].iter_mut().zip(bytes.as_chunks().0) {
                *sgpr = u32::from_le_bytes(*word);
            }
            Ok(())
        })
    });
}

fn atomic<T: Value, Data: Value>(t: &mut Table, operation: &str, combine: fn(T, Data) -> T) {
    for family in ["global", "flat"] {
        t.add(&format!("{family}_atomic_{operation}"), move |syntax| {
            let returns = syntax.flag("glc") || syntax.flag("sc0");
            let destination = returns.then(|| syntax.vgprs(T::REGISTERS)).transpose()?;
            syntax.bring_forward(Global::STORED_OPERAND);
            let (data, global) = (Source::<Data>::decode(syntax)?, Global::decode(syntax)?);
            on_memory(move |wave, context| {
                let (addresses, data) = (global.resolve(wave)?.0, data.read(wave));
                for lane in active_lanes(wave.exec()) {
                    let change = |old| combine(T::from_raw(old), data[lane]).to_raw();
                    let old = context.memory.update(addresses[lane], 4 * T::REGISTERS, change)?;
                    let Some(first) = destination else { continue };
                    for index in 0..T::REGISTERS {
                        wave.vgprs[first + index][lane] = (old >> (32 * index)) as u32;
                    }
                }
                Ok(())
            })
        });
    }
}

struct Global {
    base: GlobalBase,
    offset: i64,
}

enum GlobalBase {
    Vector(Source<u64>),
    Scalar { pair: usize, offsets: usize },
}

struct GlobalAddresses(Lanes<u64>);

impl Addressing for Global {
    const STORED_OPERAND: usize = 1;
    type Addresses = GlobalAddresses;

    fn decode(syntax: &mut Syntax) -> Decoded<Self> {
        syntax.bring_forward(1);
        let base = if syntax.remaining() == 1 || syntax.off() {
            GlobalBase::Vector(Source::decode(syntax)?)
        } else {
            GlobalBase::Scalar { pair: syntax.sgprs(2)?, offsets: syntax.vgprs(1)? }
        };
        syntax.ignore_cache_policy();
        Ok(Self { base, offset: syntax.number("offset")? })
    }

    fn resolve(&self, wave: &Wave) -> Result<GlobalAddresses, Fault> {
        Ok(GlobalAddresses(match self.base {
            GlobalBase::Vector(base) => {
                base.read(wave).map(|at| at.wrapping_add_signed(self.offset))
            }
            GlobalBase::Scalar { pair, offsets } => {
                let base = wave.sgpr_pair(pair).wrapping_add_signed(self.offset);
                wave.vgprs[offsets].map(|offset| base.wrapping_add(offset.into()))
            }
        }))
    }
}

impl Access for GlobalAddresses {
    #[inline(always)]
    fn read<const N: usize>(&self, lane: usize, context: &mut Context) -> Result<[u8; N], Fault> {
        context.memory.read(self.0[lane])
    }

    #[inline(always)]
    fn write<const N: usize>(
        &self,
        lane: usize,
        bytes: [u8; N],
        context: &mut Context,
    ) -> Result<(), Fault> {
        context.memory.write(self.0[lane], bytes)
    }
}

/// A raw buffer, as in section 9.1.5 of the CDNA ISA documents.
struct Buffer {
    offsets: Option<usize>,
    descriptor: usize,
    scalar_offset: Source<u32>,
    offset: u32,
}

struct BufferAddresses {
    base: u64,
    scalar_offset: u32,
    records: u32,
    offsets: Lanes<u32>,
}

impl Addressing for Buffer {
    const STORED_OPERAND: usize = 0;
    type Addresses = BufferAddresses;

    fn decode(syntax: &mut Syntax) -> Decoded<Self> {
        let offsets = if syntax.off() { None } else { Some(syntax.vgprs(1)?) };
        if offsets.is_some() && !syntax.flag("offen") {
            return Err("an indexed buffer".into());
        }
        let (descriptor, scalar_offset) = (syntax.sgprs(4)?, Source::decode_uniform(syntax)?);
        syntax.ignore_cache_policy();
        Ok(Self { offsets, descriptor, scalar_offset, offset: syntax.number("offset")? as u32 })
    }

    fn resolve(&self, wave: &Wave) -> Result<BufferAddresses, Fault> {
        const DATA_FORMAT: u32 = 0xf << 15;
        const ADD_THREAD_ID: u32 = 1 << 23;
        let base = wave.sgpr_pair(self.descriptor);
        let (records, flags) = (wave.sgprs[self.descriptor + 2], wave.sgprs[self.descriptor + 3]);
        // The stride and the swizzle flag lie above the 48-bit address.
        if base >> 48 != 0 || flags & ADD_THREAD_ID != 0 || flags & DATA_FORMAT == 0 {
            return Err(Fault::Other("the descriptor is not that of a raw buffer"));
        }
        let offsets = match self.offsets {
            Some(vgpr) => wave.vgprs[vgpr].map(|offset| offset.wrapping_add(self.offset)),
            None => Lanes::splat(self.offset),
        };
        Ok(BufferAddresses {
            base,
            scalar_offset: self.scalar_offset.uniform(wave),
            records,
            offsets,
        })
    }

    /// Section 9.1.9 of the CDNA 4 document: the immediate offset moves both addresses, and a lane
    /// that is out of range writes zeros.
    fn load_to_lds<const N: usize>(syntax: &mut Syntax) -> Decoded {
        const M0_BITS: u32 = (1 << 18) - 1;
        if N != 16 {
            return Err("a load of under 16 bytes into LDS".into());
        }
        let buffer = Self::decode(syntax)?;
        on_memory(move |wave, context| {
            let addresses = buffer.resolve(wave)?;
            let first = (wave.sgprs[M0] & M0_BITS) + buffer.offset;
            active_lanes(wave.exec()).try_for_each(|lane| {
                let bytes = addresses.read::<N>(lane, context)?;
                context.lds.fill(first + (N * lane) as u32, bytes)
            })
        })
    }
}

impl BufferAddresses {
    /// The address of a lane's access, and how many of its bytes are in range.
    ///
    /// Each dword is in or out of range on its own. One that is partly in range is a fault, since
    /// the ISA tests only its first byte and a kernel cannot want the bytes beyond.
    #[inline(always)]
    fn locate(&self, lane: usize, bytes: usize) -> Result<(u64, usize), Fault> {
        let (offset, records) = (self.offsets[lane], self.records);
        let in_range = bytes.min(records.saturating_sub(offset) as usize);
        if !in_range.is_multiple_of(bytes.min(4)) {
            return Err(Fault::StraddlesBuffer { offset, records });
        }
        // AMD's documents leave the scalar offset out of the check, and its emulator counts it.
        let whole = u64::from(offset) + u64::from(self.scalar_offset);
        if in_range > 0 && whole + in_range as u64 > u64::from(records) {
            return Err(Fault::Other("only its scalar offset takes an access out of its buffer"));
        }
        Ok((self.base + whole, in_range))
    }
}

impl Access for BufferAddresses {
    #[inline(always)]
    fn read<const N: usize>(&self, lane: usize, context: &mut Context) -> Result<[u8; N], Fault> {
        let (address, in_range) = self.locate(lane, N)?;
        if in_range == N {
            return context.memory.read(address);
        }
        let mut bytes = [0; N];
        for (address, word) in (address..).step_by(4).zip(bytes[..in_range].as_chunks_mut().0) {
            *word = context.memory.read::<4>(address)?;
        }
        Ok(bytes)
    }

    #[inline(always)]
    fn write<const N: usize>(
        &self,
        lane: usize,
        bytes: [u8; N],
        context: &mut Context,
    ) -> Result<(), Fault> {
        let (address, in_range) = self.locate(lane, N)?;
        if in_range == N {
            return context.memory.write(address, bytes);
        }
        let mut words = (address..).step_by(4).zip(bytes[..in_range].as_chunks::<4>().0);
        words.try_for_each(|(address, word)| context.memory.write(address, *word))
    }
}
