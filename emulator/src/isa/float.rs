//! Vector floating-point arithmetic and conversions.
//!
//! Results round to nearest even and keep subnormals. Where hardware approximates, as it does for
//! reciprocals, the result here is at least as accurate.

use half::{bf16, f16};

use super::Table;
use super::lanewise::Half;
use super::value::Old;

pub fn define(t: &mut Table) {
    single(t);
    division(t);
    half(t);
    double(t);
    conversions(t);
}

fn single(t: &mut Table) {
    t.vector("v_add_f32", |a: f32, b: f32| a + b);
    t.vector("v_sub_f32", |a: f32, b: f32| a - b);
    t.vector("v_subrev_f32", |a: f32, b: f32| b - a);
    t.vector("v_mul_f32", |a: f32, b: f32| a * b);
    for name in ["v_fma_f32", "v_fmamk_f32", "v_fmaak_f32"] {
        t.vector(name, f32::mul_add);
    }
    for name in ["v_mad_f32", "v_madmk_f32", "v_madak_f32"] {
        t.vector(name, |a: f32, b: f32, c: f32| a * b + c);
    }
    t.vector("v_fmac_f32", |a: f32, b: f32, Old(c): Old<f32>| a.mul_add(b, c));
    t.vector("v_mac_f32", |a: f32, b: f32, Old(c): Old<f32>| a * b + c);
    t.vector("v_add_f32 clamp", |a: f32, b: f32| saturate(a + b));
    t.vector("v_mul_f32 clamp", |a: f32, b: f32| saturate(a * b));
    t.vector("v_max_f32 clamp", |a: f32, b: f32| saturate(a.max(b)));
    t.vector("v_fma_f32 clamp", |a: f32, b: f32, c: f32| saturate(a.mul_add(b, c)));
    t.vector("v_min_f32", f32::min);
    t.vector("v_max_f32", f32::max);
    t.vector("v_min3_f32", |a: f32, b: f32, c: f32| a.min(b).min(c));
    t.vector("v_max3_f32", |a: f32, b: f32, c: f32| a.max(b).max(c));
    t.vector("v_med3_f32", |a: f32, b: f32, c: f32| {
        let has_nan = a.is_nan() || b.is_nan() || c.is_nan();
        if has_nan { a.min(b).min(c) } else { a.min(b).max(a.max(b).min(c)) }
    });
    t.vector("v_trunc_f32", f32::trunc);
    t.vector("v_floor_f32", f32::floor);
    t.vector("v_ceil_f32", f32::ceil);
    t.vector("v_rndne_f32", f32::round_ties_even);
    t.vector("v_sqrt_f32", f32::sqrt);
    t.vector("v_rsq_f32", |a: f32| f64::from(a).sqrt().recip() as f32);
    t.vector("v_exp_f32", f32::exp2);
    t.vector("v_log_f32", f32::log2);
    t.vector("v_ldexp_f32", |a: f32, exponent: i32| {
        (f64::from(a) * 2_f64.powi(exponent.clamp(-400, 400))) as f32
    });
}

fn division(t: &mut Table) {
    t.vector("v_rcp_f32", f32::recip);
    t.vector("v_rcp_iflag_f32", f32::recip);
    // These three only occur together, in the sequence that gives a correctly rounded quotient.
    // The last has both operands, so it divides them and the first two need not scale.
    t.vector("v_div_scale_f32", |a: f32, _: f32, _: f32| (a, false));
    t.vector("v_div_fmas_f32", f32::mul_add);
    t.vector("v_div_fixup_f32", |_: f32, divisor: f32, dividend: f32| dividend / divisor);
}

fn half(t: &mut Table) {
    t.vector("v_add_f16", |a: f16, b: f16| a + b);
    t.vector("v_sub_f16", |a: f16, b: f16| a - b);
    t.vector("v_subrev_f16", |a: f16, b: f16| b - a);
    t.vector("v_mul_f16", |a: f16, b: f16| a * b);
    t.vector("v_min_f16", f16::min);
    t.vector("v_max_f16", f16::max);
    t.vector("v_fma_f16", |a: f16, b: f16, c: f16| Half(fma_f16(a, b, c)));
    t.vector("v_pack_b32_f16", |a: f16, b: f16| pack(a.to_bits(), b.to_bits()));
}

fn double(t: &mut Table) {
    t.vector("v_add_f64", |a: f64, b: f64| a + b);
    t.vector("v_mul_f64", |a: f64, b: f64| a * b);
    t.vector("v_fma_f64", f64::mul_add);
    t.vector("v_fmac_f64", |a: f64, b: f64, Old(c): Old<f64>| a.mul_add(b, c));
    t.vector("v_min_f64", f64::min);
    t.vector("v_max_f64", f64::max);
    t.vector("v_ldexp_f64", |a: f64, exponent: i32| {
        // Each factor is finite, though the whole power may not be.
        let exponent = exponent.clamp(-2200, 2200);
        let third = 2_f64.powi(exponent / 3);
        a * third * third * 2_f64.powi(exponent - exponent / 3 * 2)
    });
}

/// Like `as`, conversions to integers truncate and saturate, and turn NaN into zero.
fn conversions(t: &mut Table) {
    t.vector("v_cvt_f32_u32", |a: u32| a as f32);
    t.vector("v_cvt_f32_i32", |a: i32| a as f32);
    t.vector("v_cvt_u32_f32", |a: f32| a as u32);
    t.vector("v_cvt_i32_f32", |a: f32| a as i32);
    for byte in 0..4 {
        t.vector(&format!("v_cvt_f32_ubyte{byte}"), move |a: u32| {
            f32::from((a >> (8 * byte)) as u8)
        });
    }
    t.vector("v_cvt_f64_u32", |a: u32| f64::from(a));
    t.vector("v_cvt_f64_i32", |a: i32| f64::from(a));
    t.vector("v_cvt_f64_f32", |a: f32| f64::from(a));
    t.vector("v_cvt_u32_f64", |a: f64| a as u32);
    t.vector("v_cvt_i32_f64", |a: f64| a as i32);
    t.vector("v_cvt_f32_f64", |a: f64| a as f32);
    t.vector("v_cvt_f16_f32", f16::from_f32);
    t.vector("v_cvt_f32_f16", f16::to_f32);
    t.vector("v_cvt_f16_u16", |a: u16| f16::from_f32(a.into()));
    t.vector("v_cvt_f16_i16", |a: i16| f16::from_f32(a.into()));
    t.vector("v_cvt_u16_f16", |a: f16| a.to_f32() as u16);
    t.vector("v_cvt_i16_f16", |a: f16| a.to_f32() as i16);
    t.vector("v_cvt_f32_bf16", |a: u16| u32::from(a) << 16);
    t.vector("v_cvt_pk_f16_f32", |a: f32, b: f32| {
        pack(f16::from_f32(a).to_bits(), f16::from_f32(b).to_bits())
    });
    t.vector("v_cvt_pk_bf16_f32", |a: f32, b: f32| {
        pack(bf16::from_f32(a).to_bits(), bf16::from_f32(b).to_bits())
    });
}

/// Clamps to [0, 1], and turns NaN into zero.
fn saturate(value: f32) -> f32 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}

fn pack(low: u16, high: u16) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

pub fn fma_f16(a: f16, b: f16, c: f16) -> f16 {
    let sum = a.to_f64().mul_add(b.to_f64(), c.to_f64());
    // Rounding to odd on the way through f32 keeps the second rounding from adding an error.
    let nearest = sum as f32;
    if !sum.is_finite() || f64::from(nearest) == sum {
        return f16::from_f32(nearest);
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > sum.abs());
    f16::from_f32(f32::from_bits(truncated | 1))
}
