//! An activation and its derivatives, for one element.

use std::f32::consts::{FRAC_1_SQRT_2, TAU};

use crate::ir::{Formula, Function};

/// An activation, and its slopes along its gate and its up.
pub(super) struct Activated {
    pub value: f32,
    pub by_gate: f32,
    pub by_up: f32,
}

/// `cap * tanh(x / cap)`, and its slope.
fn soft_cap(x: f32, cap: f32) -> (f32, f32) {
    let tanh = (x / cap).tanh();
    (cap * tanh, 1.0 - tanh * tanh)
}

/// Its value and its slope. A NaN stays one.
fn evaluate(function: Function, x: f32) -> (f32, f32) {
    let positive = if x < 0.0 { 0.0 } else { x };
    match function {
        Function::SigmoidWeighted { linear, cubic } => {
            let bend = cubic * x * x;
            let sigmoid = 1.0 / (1.0 + (-x * (linear + bend)).exp());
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

pub(super) fn activate(formula: &Formula, gate: f32, up: f32) -> Activated {
    let Formula { function, limit, up_offset, clamps_after, up_softcap, .. } = *formula;
    let (height, slope) = match evaluate(function, gate) {
        (height, _) if clamps_after && height > limit => (limit, 0.0),
        _ if !clamps_after && gate > limit => (evaluate(function, limit).0, 0.0),
        unclamped => unclamped,
    };
    let clamped = up.clamp(-limit, limit);
    let (capped, up_slope) = up_softcap.map_or((clamped, 1.0), |cap| soft_cap(clamped, cap));
    let up_term = capped + up_offset;
    Activated {
        value: height * up_term,
        by_gate: slope * up_term,
        by_up: if up.abs() > limit { 0.0 } else { height * up_slope },
    }
}
