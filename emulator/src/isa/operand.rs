//! Typed sources and destinations, with their modifiers resolved.

use std::marker::PhantomData;
use std::ptr;

use super::Decoded;
use super::syntax::{Operand, Place, Syntax};
use super::value::Value;
use crate::machine::{Lanes, Wave};

/// A byte or a half of a register, as SDWA and `op_sel` choose them.
#[derive(Clone, Copy)]
pub struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    pub fn half(is_high: bool) -> Self {
        Self { shift: 16 * u32::from(is_high), bits: 16 }
    }

    fn from_sdwa(syntax: &mut Syntax, name: &str) -> Decoded<Option<Self>> {
        let Some(text) = syntax.modifier(name) else { return Ok(None) };
        match text.split_once('_').map(|(unit, index)| (unit, index.parse::<u32>())) {
            None if text == "DWORD" => Ok(None),
            Some(("BYTE", Ok(index))) => Ok(Some(Self { shift: 8 * index, bits: 8 })),
            Some(("WORD", Ok(index))) => Ok(Some(Self::half(index == 1))),
            _ => Err(format!("unknown modifier {name}:{text}")),
        }
    }

    #[inline(always)]
    fn extract(self, register: u32, sign_extend: bool) -> u32 {
        let (top, down) = (register << (32 - self.bits - self.shift), 32 - self.bits);
        if sign_extend { (top as i32 >> down) as u32 } else { top >> down }
    }

    #[inline(always)]
    fn mask(self) -> u32 {
        u32::MAX >> (32 - self.bits) << self.shift
    }
}

#[derive(Clone, Copy)]
enum Origin {
    Vector(usize),
    Scalar(usize),
    Constant(u64),
}

#[derive(Clone, Copy)]
struct Modifiers {
    field: Option<Field>,
    sign_extend: bool,
    cleared: u64,
    flipped: u64,
}

impl Modifiers {
    #[inline(always)]
    fn apply(self, bits: u64) -> u64 {
        let selected = self.field.map(|field| field.extract(bits as u32, self.sign_extend));
        (selected.map_or(bits, u64::from) & !self.cleared) ^ self.flipped
    }
}

#[derive(Clone, Copy)]
pub struct Source<T> {
    origin: Origin,
    modifiers: Option<Modifiers>,
    value: PhantomData<T>,
}

impl<T: Value> Source<T> {
    /// Takes the next source, with the field that SDWA or `op_sel` chooses of it.
    pub fn decode(syntax: &mut Syntax) -> Decoded<Self> {
        let (position, operand) = syntax.source()?;
        let field = match position {
            _ if T::BITS == 16 && syntax.bit("op_sel", position)? == Some(true) => {
                Some(Field::half(true))
            }
            0 => Field::from_sdwa(syntax, "src0_sel")?,
            1 => Field::from_sdwa(syntax, "src1_sel")?,
            _ => None,
        };
        Self::new(operand, field)
    }

    pub fn new(operand: Operand, field: Option<Field>) -> Decoded<Self> {
        let origin = match operand.place {
            Place::Vector { first, count } if count == T::REGISTERS => Origin::Vector(first),
            Place::Scalar { first, count } if count == T::REGISTERS => Origin::Scalar(first),
            Place::Constant(constant) => Origin::Constant(T::constant(constant)?),
            _ => return Err(format!("a source other than {} bits", T::BITS)),
        };
        let sign = |is_changed: bool| u64::from(is_changed) << (T::BITS - 1);
        let Operand { negate, absolute, sign_extend, .. } = operand;
        let modifiers =
            Modifiers { field, sign_extend, cleared: sign(absolute), flipped: sign(negate) };
        let modifiers = (field.is_some() || negate || absolute).then_some(modifiers);
        Ok(Self { origin, modifiers, value: PhantomData })
    }

    /// Takes the next source, which is the same in all lanes.
    pub fn decode_uniform(syntax: &mut Syntax) -> Decoded<Self> {
        let source = Self::decode(syntax)?;
        match source.origin {
            Origin::Vector(_) => Err("a vector register as a scalar source".into()),
            _ => Ok(source),
        }
    }

    /// The value in the first lane, which for scalars and constants is that of all.
    #[inline]
    pub fn uniform(&self, wave: &Wave) -> T {
        let bits = match self.origin {
            Origin::Constant(bits) => bits,
            Origin::Scalar(first) if T::REGISTERS == 2 => wave.sgpr_pair(first),
            Origin::Scalar(first) => wave.sgprs[first].into(),
            Origin::Vector(first) => Self::raw_lanes(wave, first, |bits| bits)[0],
        };
        T::from_raw(self.modifiers.map_or(bits, |modifiers| modifiers.apply(bits)))
    }

    /// The register itself, if it holds the values as they are.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub fn in_place<'a>(&self, wave: &'a Wave) -> Option<&'a Lanes<T>> {
        let (Origin::Vector(index), None, 32) = (self.origin, self.modifiers, T::BITS) else {
            return None;
        };
        // SAFETY: a value of 32 bits is a u32, i32 or f32, each of which takes any bit pattern.
        Some(unsafe { &*ptr::from_ref(&wave.vgprs[index]).cast() })
    }

    #[inline(never)]
    pub fn read(&self, wave: &Wave) -> Lanes<T> {
        match (self.origin, self.modifiers) {
            (Origin::Vector(first), None) => Self::raw_lanes(wave, first, T::from_raw),
            (Origin::Vector(first), Some(modifiers)) => {
                Self::raw_lanes(wave, first, |bits| T::from_raw(modifiers.apply(bits)))
            }
            _ => Lanes::splat(self.uniform(wave)),
        }
    }

    #[inline(always)]
    fn raw_lanes<U: Copy>(wave: &Wave, first: usize, convert: impl Fn(u64) -> U) -> Lanes<U> {
        let low = &wave.vgprs[first];
        if T::REGISTERS == 1 {
            return low.map(|bits| convert(bits.into()));
        }
        let high = &wave.vgprs[first + 1];
        Lanes::from_fn(|lane| convert(u64::from(low[lane]) | u64::from(high[lane]) << 32))
    }
}

/// The vector registers that take a result. A 16-bit result clears the upper half, unless it goes
/// to a field.
#[derive(Clone, Copy)]
pub struct Destination<T> {
    first: usize,
    field: Option<Field>,
    /// The bits outside the field that keep their value. The others are cleared.
    preserved: u32,
    value: PhantomData<T>,
}

impl<T: Value> Destination<T> {
    pub fn decode(syntax: &mut Syntax) -> Decoded<Self> {
        let first = syntax.vgprs(T::REGISTERS)?;
        let field = Field::from_sdwa(syntax, "dst_sel")?;
        let preserved = match (field, syntax.modifier("dst_unused")) {
            (None, _) | (_, Some("UNUSED_PAD")) => 0,
            (Some(field), Some("UNUSED_PRESERVE")) => !field.mask(),
            _ => return Err("unknown modifier dst_unused".into()),
        };
        Ok(Self { first, field, preserved, value: PhantomData })
    }

    /// Takes one half of a register, and leaves the other as it is.
    pub fn decode_half(syntax: &mut Syntax, is_high: bool) -> Decoded<Self> {
        let (first, field) = (syntax.vgprs(1)?, Field::half(is_high));
        Ok(Self { first, field: Some(field), preserved: !field.mask(), value: PhantomData })
    }

    #[inline(always)]
    pub fn write(&self, wave: &mut Wave, values: &Lanes<T>) {
        if T::BITS == 32 && self.field.is_none() && wave.exec() == u64::MAX {
            wave.vgprs[self.first] = values.map(|value| value.to_raw() as u32);
        } else {
            self.write_any(wave, values);
        }
    }

    #[inline(never)]
    fn write_any(&self, wave: &mut Wave, values: &Lanes<T>) {
        if let Some(field) = self.field {
            let old = &wave.vgprs[self.first];
            let merged = Lanes::from_fn(|lane| {
                let placed = (values[lane].to_raw() as u32) << field.shift;
                placed & field.mask() | old[lane] & self.preserved
            });
            return wave.set_vgpr(self.first, &merged);
        }
        wave.set_vgpr(self.first, &values.map(|value| value.to_raw() as u32));
        if T::REGISTERS == 2 {
            wave.set_vgpr(self.first + 1, &values.map(|value| (value.to_raw() >> 32) as u32));
        }
    }
}
