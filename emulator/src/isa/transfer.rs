//! Vector loads and stores of every width, for any address space.

use super::syntax::Syntax;
use super::{Decoded, Table, on_memory};
use crate::machine::{Context, Fault, Lanes, Wave, active_lanes};

/// The operands and modifiers with which one family of instructions finds its memory.
pub trait Addressing: Sized + Send + Sync + 'static {
    /// The position of the data among a store's operands. A load has it first.
    const STORED_OPERAND: usize;
    /// The addresses of all lanes, apart from the registers that a load may overwrite.
    type Addresses: Access;

    fn decode(syntax: &mut Syntax) -> Decoded<Self>;
    fn resolve(&self, wave: &Wave) -> Result<Self::Addresses, Fault>;

    /// Decodes a load of `N` bytes that has the `lds` modifier.
    fn load_to_lds<const N: usize>(_: &mut Syntax) -> Decoded {
        Err("a load into LDS".into())
    }
}

pub trait Access {
    fn read<const N: usize>(&self, lane: usize, context: &mut Context) -> Result<[u8; N], Fault>;

    fn write<const N: usize>(
        &self,
        lane: usize,
        bytes: [u8; N],
        context: &mut Context,
    ) -> Result<(), Fault>;
}

/// Where a value narrower than a register sits in it.
#[derive(Clone, Copy)]
pub struct Placement {
    is_signed: bool,
    mask: u32,
    shift: u32,
}

impl Placement {
    pub const PLAIN: Self = Self { is_signed: false, mask: u32::MAX, shift: 0 };
    const SIGNED: Self = Self { is_signed: true, ..Self::PLAIN };
    // With SRAM ECC, which all these devices have on, a d16 load clears the other half.
    const LOW: Self = Self { mask: 0xffff, ..Self::PLAIN };
    const HIGH: Self = Self { shift: 16, ..Self::LOW };
    const SIGNED_LOW: Self = Self { is_signed: true, ..Self::LOW };
    const SIGNED_HIGH: Self = Self { is_signed: true, ..Self::HIGH };

    #[inline(always)]
    fn extend(self, value: u32, bytes: usize) -> u32 {
        let unused = if self.is_signed { 32 - 8 * bytes } else { 0 };
        (((value << unused) as i32 >> unused) as u32 & self.mask) << self.shift
    }
}

/// Defines a family's loads and stores. `suffix` chooses between the two names of a width: that of
/// LDS instructions, and that of the others.
pub fn define<A: Addressing>(
    t: &mut Table,
    [loads, stores]: [&str; 2],
    suffix: fn([&'static str; 2]) -> &'static str,
) {
    let name = |suffixes| format!("{loads}_{}", suffix(suffixes));
    load::<A, 1>(t, name(["u8", "ubyte"]), Placement::PLAIN);
    load::<A, 1>(t, name(["i8", "sbyte"]), Placement::SIGNED);
    load::<A, 1>(t, name(["u8_d16", "ubyte_d16"]), Placement::LOW);
    load::<A, 1>(t, name(["u8_d16_hi", "ubyte_d16_hi"]), Placement::HIGH);
    load::<A, 1>(t, name(["i8_d16", "sbyte_d16"]), Placement::SIGNED_LOW);
    load::<A, 1>(t, name(["i8_d16_hi", "sbyte_d16_hi"]), Placement::SIGNED_HIGH);
    load::<A, 2>(t, name(["u16", "ushort"]), Placement::PLAIN);
    load::<A, 2>(t, name(["i16", "sshort"]), Placement::SIGNED);
    load::<A, 2>(t, name(["u16_d16", "short_d16"]), Placement::LOW);
    load::<A, 2>(t, name(["u16_d16_hi", "short_d16_hi"]), Placement::HIGH);
    load::<A, 4>(t, name(["b32", "dword"]), Placement::PLAIN);
    load::<A, 8>(t, name(["b64", "dwordx2"]), Placement::PLAIN);
    load::<A, 12>(t, name(["b96", "dwordx3"]), Placement::PLAIN);
    load::<A, 16>(t, name(["b128", "dwordx4"]), Placement::PLAIN);

    let name = |suffixes| format!("{stores}_{}", suffix(suffixes));
    store::<A, 1>(t, name(["b8", "byte"]), Placement::PLAIN);
    store::<A, 1>(t, name(["b8_d16_hi", "byte_d16_hi"]), Placement::HIGH);
    store::<A, 2>(t, name(["b16", "short"]), Placement::PLAIN);
    store::<A, 2>(t, name(["b16_d16_hi", "short_d16_hi"]), Placement::HIGH);
    store::<A, 4>(t, name(["b32", "dword"]), Placement::PLAIN);
    store::<A, 8>(t, name(["b64", "dwordx2"]), Placement::PLAIN);
    store::<A, 12>(t, name(["b96", "dwordx3"]), Placement::PLAIN);
    store::<A, 16>(t, name(["b128", "dwordx4"]), Placement::PLAIN);
}

fn load<A: Addressing, const N: usize>(t: &mut Table, name: String, placement: Placement) {
    t.add(&name, move |syntax| {
        if syntax.flag("lds") {
            return A::load_to_lds::<N>(syntax);
        }
        let (first, addressing) = (syntax.vgprs(N.div_ceil(4))?, A::decode(syntax)?);
        on_memory(move |wave, context| {
            gather::<N>(&addressing.resolve(wave)?, wave, first, placement, context)
        })
    });
}

fn store<A: Addressing, const N: usize>(t: &mut Table, name: String, placement: Placement) {
    t.add(&name, move |syntax| {
        syntax.bring_forward(A::STORED_OPERAND);
        let (first, addressing) = (syntax.vgprs(N.div_ceil(4))?, A::decode(syntax)?);
        on_memory(move |wave, context| {
            scatter::<N>(&addressing.resolve(wave)?, wave, first, placement, context)
        })
    });
}

/// Loads `N` bytes for each active lane into the registers from `first` on.
#[inline(always)]
pub fn gather<const N: usize>(
    addresses: &impl Access,
    wave: &mut Wave,
    first: usize,
    placement: Placement,
    context: &mut Context,
) -> Result<(), Fault> {
    let exec = wave.exec();
    let registers: &mut [Lanes<u32>] = &mut wave.vgprs[first..][..N.div_ceil(4)];
    for lane in active_lanes(exec) {
        let bytes = addresses.read::<N>(lane, context)?;
        for (index, register) in registers.iter_mut().enumerate() {
            let mut word = [0; 4];
            word[..N.min(4)].copy_from_slice(&bytes[4 * index..][..N.min(4)]);
            let word = u32::from_le_bytes(word);
            register[lane] = if N < 4 { placement.extend(word, N) } else { word };
        }
    }
    Ok(())
}

/// Stores `N` bytes for each active lane from the registers from `first` on.
#[inline(always)]
pub fn scatter<const N: usize>(
    addresses: &impl Access,
    wave: &Wave,
    first: usize,
    placement: Placement,
    context: &mut Context,
) -> Result<(), Fault> {
    let registers = &wave.vgprs[first..][..N.div_ceil(4)];
    for lane in active_lanes(wave.exec()) {
        let mut bytes = [0; N];
        for (index, register) in registers.iter().enumerate() {
            let word = if N < 4 { register[lane] >> placement.shift } else { register[lane] };
            bytes[4 * index..][..N.min(4)].copy_from_slice(&word.to_le_bytes()[..N.min(4)]);
        }
        addresses.write(lane, bytes, context)?;
    }
    Ok(())
}
