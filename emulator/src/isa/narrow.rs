//! Conversions from the formats of 8 bits or fewer, as the pseudocode of the CDNA 4 ISA has them.

use half::{bf16, f16};

use super::operand::{Destination, Source};
use super::value::Value;
use super::{Fp8, Table, on_registers};
use crate::machine::Lanes;

pub fn define(t: &mut Table) {
    t.add("v_cvt_pk_f32_fp8", |syntax| {
        let (to, from) = (Destination::decode(syntax)?, Source::<u32>::decode(syntax)?);
        let fp8 = syntax.fp8;
        on_registers(move |wave| {
            let pair = |codes: u32| in_f32([codes, codes >> 8].map(|code| fp8.value(code as u8)));
            to.write(wave, &from.read(wave).map(pair));
        })
    });
    from_fp4(t, "f32", in_f32);
    from_fp4(t, "f16", |pair| in_16_bits(pair.map(|it| f16::from_f32(it).to_bits())));
    from_fp4(t, "bf16", |pair| in_16_bits(pair.map(|it| bf16::from_f32(it).to_bits())));
}

impl Fp8 {
    #[inline(always)]
    pub(super) fn value(self, code: u8) -> f32 {
        let (is_nan, smallest) = match self {
            Self::Fnuz => (code == 0x80, 1.0 / 1024.0),
            Self::Ocp => (code & 0x7f == 0x7f, 1.0 / 512.0),
        };
        let (exponent, fraction) = (u32::from(code >> 3 & 0xf), u32::from(code & 7));
        let units = if exponent == 0 { fraction } else { (8 + fraction) << exponent >> 1 };
        let unit = if code >> 7 == 0 { smallest } else { -smallest };
        if is_nan { f32::NAN } else { units as f32 * unit }
    }
}

fn in_f32([low, high]: [f32; 2]) -> u64 {
    u64::from(low.to_bits()) | u64::from(high.to_bits()) << 32
}

fn in_16_bits([low, high]: [u16; 2]) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

/// The two E2M1 codes of the byte that `op_sel` names. Of the scale only the exponent counts, as E8M0.
fn from_fp4<T: Value>(t: &mut Table, name: &str, pack: fn([f32; 2]) -> T) {
    t.add(&format!("v_cvt_scalef32_pk_{name}_fp4"), move |syntax| {
        let to = Destination::decode(syntax)?;
        let (codes, scales) = (Source::<u32>::decode(syntax)?, Source::<f32>::decode(syntax)?);
        let mut bit =
            |position| syntax.bit("op_sel", position).map(|it| u32::from(it == Some(true)));
        let shift = 8 * (bit(0)? + 2 * bit(1)?);
        on_registers(move |wave| {
            let (codes, scales) = (codes.read(wave), scales.read(wave));
            let pair = |lane: usize| {
                let scale = match scales[lane].to_bits() >> 23 & 0xff {
                    0 => f32::MIN_POSITIVE / 2.0,
                    255 => f32::NAN,
                    exponent => f32::from_bits(exponent << 23),
                };
                pack([shift, shift + 4].map(|shift| e2m1(codes[lane] >> shift) * scale))
            };
            to.write(wave, &Lanes::from_fn(pair));
        })
    });
}

fn e2m1(code: u32) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code as usize & 7];
    if code & 8 == 0 { magnitude } else { -magnitude }
}
