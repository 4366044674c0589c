//! Instructions on pairs of values, and those that mix f16 with f32.

use half::f16;

use super::float::fma_f16;
use super::operand::{Destination, Field, Source};
use super::syntax::{Constant, Operand, Place, Syntax};
use super::value::Value;
use super::{Decoded, Table, on_registers};
use crate::machine::{Lanes, Wave};

pub fn define(t: &mut Table) {
    packed(t, "v_pk_add_f32", |[a, b]: [f32; 2]| a + b);
    packed(t, "v_pk_mul_f32", |[a, b]: [f32; 2]| a * b);
    packed(t, "v_pk_fma_f32", |[a, b, c]: [f32; 3]| a.mul_add(b, c));
    packed(t, "v_pk_add_f16", |[a, b]: [f16; 2]| a + b);
    packed(t, "v_pk_mul_f16", |[a, b]: [f16; 2]| a * b);
    packed(t, "v_pk_min_f16", |[a, b]: [f16; 2]| a.min(b));
    packed(t, "v_pk_max_f16", |[a, b]: [f16; 2]| a.max(b));
    packed(t, "v_pk_fma_f16", |[a, b, c]: [f16; 3]| fma_f16(a, b, c));
    packed(t, "v_pk_add_u16", |[a, b]: [u16; 2]| a.wrapping_add(b));
    packed(t, "v_pk_sub_u16", |[a, b]: [u16; 2]| a.wrapping_sub(b));
    packed(t, "v_pk_sub_i16", |[a, b]: [i16; 2]| a.wrapping_sub(b));
    packed(t, "v_pk_mul_lo_u16", |[a, b]: [u16; 2]| a.wrapping_mul(b));
    packed(t, "v_pk_mad_u16", |[a, b, c]: [u16; 3]| a.wrapping_mul(b).wrapping_add(c));
    packed(t, "v_pk_min_u16", |[a, b]: [u16; 2]| a.min(b));
    packed(t, "v_pk_max_u16", |[a, b]: [u16; 2]| a.max(b));
    packed(t, "v_pk_min_i16", |[a, b]: [i16; 2]| a.min(b));
    packed(t, "v_pk_max_i16", |[a, b]: [i16; 2]| a.max(b));
    packed(t, "v_pk_lshlrev_b16", |[by, a]: [u16; 2]| a << (by & 15));
    packed(t, "v_pk_lshrrev_b16", |[by, a]: [u16; 2]| a >> (by & 15));
    packed(t, "v_pk_ashrrev_i16", |[by, a]: [i16; 2]| a >> (by & 15));

    t.add("v_pk_mov_b32", |syntax| {
        let first = syntax.vgprs(2)?;
        // Each source gives one half of the result, chosen by `op_sel` alone.
        syntax.flag("op_sel_hi");
        let [[low, _], [high, _]] = [pair::<u32>(syntax)?, pair(syntax)?];
        on_registers(move |wave| write_pair(wave, first, &low.read(wave), &high.read(wave)))
    });

    t.add("v_fma_mix_f32", |syntax| mixed(Destination::decode(syntax)?, syntax, |sum| sum));
    for (name, is_high) in [("v_fma_mixlo_f16", false), ("v_fma_mixhi_f16", true)] {
        t.add(name, move |syntax| {
            mixed(Destination::decode_half(syntax, is_high)?, syntax, f16::from_f32)
        });
    }
}

fn packed<T: Value, const N: usize>(
    t: &mut Table,
    name: &str,
    function: impl Fn([T; N]) -> T + Copy + Send + Sync + 'static,
) {
    t.add(name, move |syntax| {
        let first = syntax.vgprs(T::BITS as usize / 16)?;
        let sources = (0..N).map(|_| pair::<T>(syntax)).collect::<Decoded<Vec<_>>>()?;
        on_registers(move |wave| {
            let compute = |half: usize| {
                let inputs: [_; N] = std::array::from_fn(|index| sources[index][half].read(wave));
                Lanes::from_fn(|lane| function(std::array::from_fn(|index| inputs[index][lane])))
            };
            let (low, high) = (compute(0), compute(1));
            write_pair(wave, first, &low, &high);
        })
    });
}

/// Takes the next source, as what it gives to the low and to the high half of the result.
fn pair<T: Value>(syntax: &mut Syntax) -> Decoded<[Source<T>; 2]> {
    let (position, operand) = syntax.source()?;
    let mut half = |selector, default, negation| {
        let is_high = syntax.bit(selector, position)?.unwrap_or(default);
        let negate = syntax.bit(negation, position)?.unwrap_or(false);
        element(Operand { negate, ..operand }, is_high)
    };
    Ok([half("op_sel", false, "neg_lo")?, half("op_sel_hi", true, "neg_hi")?])
}

/// The low or high element of a packed operand.
fn element<T: Value>(operand: Operand, is_high: bool) -> Decoded<Source<T>> {
    if T::BITS == 16 {
        return Source::new(operand, is_high.then(|| Field::half(true)));
    }
    let step = usize::from(is_high);
    let place = match operand.place {
        Place::Vector { first, count: 2 } => Place::Vector { first: first + step, count: 1 },
        Place::Scalar { first, count: 2 } => Place::Scalar { first: first + step, count: 1 },
        Place::Constant(_) if !is_high => operand.place,
        Place::Constant(Constant::Integer(value)) => {
            Place::Constant(Constant::Integer(value >> 32))
        }
        Place::Constant(_) => Place::Constant(Constant::Integer(0)),
        _ => return Err("a source other than 64 bits".into()),
    };
    Source::new(Operand { place, ..operand }, None)
}

fn write_pair<T: Value>(wave: &mut Wave, first: usize, low: &Lanes<T>, high: &Lanes<T>) {
    let raw = |value: T| value.to_raw() as u32;
    if T::BITS == 16 {
        wave.set_vgpr(first, &Lanes::from_fn(|lane| raw(low[lane]) | raw(high[lane]) << 16));
    } else {
        wave.set_vgpr(first, &low.map(raw));
        wave.set_vgpr(first + 1, &high.map(raw));
    }
}

/// A source of `v_fma_mix*`: `op_sel_hi` makes it an f16, and `op_sel` then chooses the half.
enum Mixed {
    Single(Source<f32>),
    Half(Source<f16>),
}

impl Mixed {
    fn decode(syntax: &mut Syntax) -> Decoded<Self> {
        let (position, operand) = syntax.source()?;
        let is_high = syntax.bit("op_sel", position)? == Some(true);
        Ok(match syntax.bit("op_sel_hi", position)? {
            Some(true) => Self::Half(element(operand, is_high)?),
            _ => Self::Single(Source::new(operand, None)?),
        })
    }

    fn read(&self, wave: &Wave) -> Lanes<f32> {
        match self {
            Self::Single(source) => source.read(wave),
            Self::Half(source) => source.read(wave).map(f16::to_f32),
        }
    }
}

fn mixed<T: Value>(
    destination: Destination<T>,
    syntax: &mut Syntax,
    convert: impl Fn(f32) -> T + Send + Sync + 'static,
) -> Decoded {
    let sources = [Mixed::decode(syntax)?, Mixed::decode(syntax)?, Mixed::decode(syntax)?];
    on_registers(move |wave| {
        let [a, b, c] = sources.each_ref().map(|source| source.read(wave));
        destination.write(wave, &Lanes::from_fn(|lane| convert(a[lane].mul_add(b[lane], c[lane]))));
    })
}
