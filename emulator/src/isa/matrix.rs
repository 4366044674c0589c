//! Matrix multiply-add (MFMA) with one block: `D = A B + C`, where D is M x M and A is M x K.
//!
//! The layouts are those of section 7.1.4 of AMD's "Instinct MI300 Instruction Set Architecture".
//! A wave is 64 / M groups of M lanes. Each group holds a range of consecutive k, with one row of A
//! or column of B per lane. The rows of D are dealt to the groups four at a time.

use std::array;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::syntax::{Place, Syntax};
use super::value::Value;
use super::{Decoded, Fp8, Table, on_registers};
use crate::machine::{LANES, Lanes};

/// The consecutive rows of D that one lane holds in consecutive registers.
const HEIGHT: usize = 4;

pub fn define(t: &mut Table) {
    // Each has its name on gfx90a, if it exists there, and its later name.
    mfma::<F32, 32, 1>(t, &["32x32x2f32", "32x32x2_f32"]);
    mfma::<F32, 16, 1>(t, &["16x16x4f32", "16x16x4_f32"]);
    mfma::<F16, 32, 4>(t, &["32x32x8f16", "32x32x8_f16"]);
    mfma::<F16, 16, 4>(t, &["16x16x16f16", "16x16x16_f16"]);
    mfma::<F16, 32, 8>(t, &["32x32x16_f16"]);
    mfma::<F16, 16, 8>(t, &["16x16x32_f16"]);
    mfma::<Bf16, 32, 4>(t, &["32x32x8bf16_1k", "32x32x8_bf16"]);
    mfma::<Bf16, 16, 4>(t, &["16x16x16bf16_1k", "16x16x16_bf16"]);
    mfma::<Bf16, 32, 8>(t, &["32x32x16_bf16"]);
    mfma::<Bf16, 16, 8>(t, &["16x16x32_bf16"]);
    mfma_fp8::<32, 8>(t, "32x32x16_fp8_fp8");
    mfma_fp8::<16, 8>(t, "16x16x32_fp8_fp8");
    // `cbsz` and `blgp` would choose other formats, and are refused.
    mfma_fp8::<32, 32>(t, "32x32x64_f8f6f4");
    mfma_fp8::<16, 32>(t, "16x16x128_f8f6f4");
}

/// The format of the elements of A and B.
trait Format: 'static {
    const PER_REGISTER: usize;
    /// Upcasts one of the elements in each lane of a register.
    fn upcast(register: &Lanes<u32>, index: usize) -> Lanes<f32>;
}

struct F32;
struct F16;
struct Bf16;
struct E4m3<const IS_FNUZ: bool>;

impl Format for F32 {
    const PER_REGISTER: usize = 1;

    fn upcast(register: &Lanes<u32>, _: usize) -> Lanes<f32> {
        register.map(f32::from_bits)
    }
}

impl Format for F16 {
    const PER_REGISTER: usize = 2;

    fn upcast(register: &Lanes<u32>, index: usize) -> Lanes<f32> {
        let halves = register.map(|bits| f16::from_bits((bits >> (16 * index)) as u16));
        let mut upcast = Lanes::splat(0.0);
        halves.convert_to_f32_slice(&mut *upcast);
        upcast
    }
}

impl Format for Bf16 {
    const PER_REGISTER: usize = 2;

    fn upcast(register: &Lanes<u32>, index: usize) -> Lanes<f32> {
        register.map(|bits| f32::from_bits(bits >> (16 * index) << 16))
    }
}

impl<const IS_FNUZ: bool> Format for E4m3<IS_FNUZ> {
    const PER_REGISTER: usize = 4;

    fn upcast(register: &Lanes<u32>, index: usize) -> Lanes<f32> {
        let format = if IS_FNUZ { Fp8::Fnuz } else { Fp8::Ocp };
        register.map(|bits| format.value((bits >> (8 * index)) as u8))
    }
}

#[derive(Clone, Copy)]
enum Addend {
    Registers(usize),
    Constant(u32),
}

fn mfma<F: Format, const M: usize, const ITEMS: usize>(t: &mut Table, shapes: &[&str]) {
    for shape in shapes {
        t.add(&format!("v_mfma_f32_{shape}"), decode::<F, M, ITEMS>);
    }
}

/// One opcode reads either format, by the architecture.
fn mfma_fp8<const M: usize, const ITEMS: usize>(t: &mut Table, shape: &str) {
    t.add(&format!("v_mfma_f32_{shape}"), |syntax| match syntax.fp8 {
        Fp8::Fnuz => decode::<E4m3<true>, M, ITEMS>(syntax),
        Fp8::Ocp => decode::<E4m3<false>, M, ITEMS>(syntax),
    });
}

/// Each lane holds `ITEMS` elements of A and of B. As on hardware, EXEC is ignored.
fn decode<F: Format, const M: usize, const ITEMS: usize>(syntax: &mut Syntax) -> Decoded {
    let (inputs, outputs) = (ITEMS / F::PER_REGISTER, M * M / LANES);
    let (d, a, b) = (syntax.vgprs(outputs)?, syntax.vgprs(inputs)?, syntax.vgprs(inputs)?);
    let c = match syntax.place()? {
        Place::Vector { first, count } if count == outputs => Addend::Registers(first),
        Place::Constant(constant) => Addend::Constant(f32::constant(constant)? as u32),
        _ => return Err("an unknown kind of addend".into()),
    };
    on_registers(move |wave| {
        let items = |first: usize| -> [_; ITEMS] {
            array::from_fn(|item| {
                F::upcast(&wave.vgprs[first + item / F::PER_REGISTER], item % F::PER_REGISTER)
            })
        };
        let (a, b) = (items(a), items(b));
        match c {
            Addend::Registers(c) if c == d => {}
            Addend::Registers(c) => wave.vgprs.copy_within(c..c + outputs, d),
            Addend::Constant(bits) => wave.vgprs[d..d + outputs].fill(Lanes::splat(bits)),
        }
        accumulate::<M, ITEMS>(&a, &b, &mut wave.vgprs[d..d + outputs]);
    })
}

/// Adds the products in ascending k, each with one rounding.
#[inline(never)]
fn accumulate<const M: usize, const ITEMS: usize>(
    a: &[Lanes<f32>; ITEMS],
    b: &[Lanes<f32>; ITEMS],
    d: &mut [Lanes<u32>],
) {
    let groups = LANES / M;
    for row_group in 0..M / HEIGHT {
        let registers = &mut d[row_group / groups * HEIGHT..][..HEIGHT];
        let first_lane = row_group % groups * M;
        let mut accumulators = [[0.0; M]; HEIGHT];
        for row in 0..HEIGHT {
            for column in 0..M {
                accumulators[row][column] = f32::from_bits(registers[row][first_lane + column]);
            }
        }
        for group in (0..LANES).step_by(M) {
            for (a, b) in a.iter().zip(b) {
                let (a, b) = (&a[group + row_group * HEIGHT..][..HEIGHT], &b[group..][..M]);
                for row in 0..HEIGHT {
                    for column in 0..M {
                        accumulators[row][column] =
                            a[row].mul_add(b[column], accumulators[row][column]);
                    }
                }
            }
        }
        for row in 0..HEIGHT {
            for column in 0..M {
                registers[row][first_lane + column] = accumulators[row][column].to_bits();
            }
        }
    }
}
