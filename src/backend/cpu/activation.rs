//! An activation and its derivatives, for a block of a row.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, TAU};

use super::vectorized;
use crate::ir::{BLOCK, Formula, Function};

/// Activations, and their slopes along their gates and their ups.
pub(super) struct Activated {
    pub value: [f32; BLOCK],
    pub by_gate: [f32; BLOCK],
    pub by_up: [f32; BLOCK],
}

/// Within 2 units in the last place. Unlike a call of the C library's, it vectorises.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding it rounds to an integer, which is left in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// It has so few bits that its multiples are exact.
    const LN_2_HIGH: f32 = f32::from_bits(LN_2.to_bits() & !0xfff);
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // Beyond these, it is 0 or infinite.
    let x = x.clamp(-104.0, 89.0);
    let rounded = x * LOG2_E + ROUNDER;
    let rest = x - (rounded - ROUNDER) * LN_2_HIGH - (rounded - ROUNDER) * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    // The power of two may be no f32, but both of its halves are.
    let exponent = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let power = |exponent: i32| f32::from_bits((exponent as u32).wrapping_add(127) << 23);
    series * power(exponent >> 1) * power(exponent - (exponent >> 1))
}

/// `cap * tanh(x / cap)`, and its slope.
fn soft_cap(x: f32, cap: f32) -> (f32, f32) {
    let tanh = (x / cap).tanh();
    (cap * tanh, 1.0 - tanh * tanh)
}

/// Its value and its slope. A NaN stays one.
#[inline(always)]
fn evaluate(function: Function, x: f32) -> (f32, f32) {
    let positive = if x < 0.0 { 0.0 } else { x };
    match function {
        Function::SigmoidWeighted { linear, cubic } => {
            let bend = cubic * x * x;
            let sigmoid = 1.0 / (1.0 + exp(-x * (linear + bend)));
            let spread = sigmoid * (1.0 - sigmoid);
            // Far from 0, the cubic term may overflow where the spread has long been 0.
            let rise = if spread == 0.0 { 0.0 } else { x * spread * (linear + 3.0 * bend) };
            (x * sigmoid, sigmoid + rise)
        }
        Function::SoftCappedSilu { cap } => {
            let ((capped, slope), sigmoid) = (soft_cap(x, cap), 1.0 / (1.0 + (-x).exp()));
            (capped * sigmoid, sigmoid * (slope + capped * (1.0 - sigmoid)))
        }
        Function::Gelu => {
            let below = 0.5 * (1.0 + libm::erff(x * FRAC_1_SQRT_2));
            (x * below, below + x * (-0.5 * x * x).exp() / TAU.sqrt())
        }
        Function::Relu => (positive, if x <= 0.0 { 0.0 } else { 1.0 }),
        Function::SquaredRelu => (positive * positive, 2.0 * positive),
    }
}

/// The fields of [`Activated`], for one element.
#[inline(always)]
fn activate_one(formula: &Formula, gate: f32, up: f32) -> [f32; 3] {
    let Formula { function, limit, up_offset, clamps_after, up_softcap, .. } = *formula;
    let is_clamped_before = !clamps_after && gate > limit;
    let (height, slope) = evaluate(function, if is_clamped_before { limit } else { gate });
    let is_clamped_after = clamps_after && height > limit;
    let height = if is_clamped_after { limit } else { height };
    let slope = if is_clamped_before || is_clamped_after { 0.0 } else { slope };
    // The assertion in `clamp` would keep the loop from being vectorised.
    let clamped = if up.abs() > limit { limit.copysign(up) } else { up };
    let (capped, up_slope) = up_softcap.map_or((clamped, 1.0), |cap| soft_cap(clamped, cap));
    let up_term = capped + up_offset;
    [height * up_term, slope * up_term, if up.abs() > limit { 0.0 } else { height * up_slope }]
}

#[inline(always)]
fn activate_each(formula: Formula, gates: &[f32], ups: &[f32]) -> Activated {
    let [mut value, mut by_gate, mut by_up] = [[0.0; BLOCK]; 3];
    for i in 0..gates.len().min(ups.len()).min(BLOCK) {
        [value[i], by_gate[i], by_up[i]] = activate_one(&formula, gates[i], ups[i]);
    }
    Activated { value, by_gate, by_up }
}

pub(super) fn activate(formula: &Formula, gates: &[f32], ups: &[f32]) -> Activated {
    let (Function::SigmoidWeighted { linear, cubic }, None) =
        (formula.function, formula.up_softcap)
    else {
        return activate_each(*formula, gates, ups);
    };
    // With its kind a constant, the usual formula's loop has no call left, and vectorises.
    vectorized(
        #[inline(always)]
        || {
            let function = Function::SigmoidWeighted { linear, cubic };
            activate_each(Formula { function, up_softcap: None, ..*formula }, gates, ups)
        },
    )
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        let ends = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, 88.72, 88.73, -103.9, -104.1];
        for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(ends) {
            let (found, expected) = (exp(x), f64::from(x).exp() as f32);
            let is_close = found.to_bits().abs_diff(expected.to_bits()) <= 2
                && found.is_finite() == expected.is_finite();
            assert!(if x.is_nan() { found.is_nan() } else { is_close }, "exp({x}) is {found}");
        }
    }
}
