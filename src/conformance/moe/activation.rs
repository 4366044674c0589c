//! The activations, from their textbook formulas in f64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use crate::Activation;
use crate::conformance::bounds::{Bounds, Sum};

/// An activation, and its derivative with respect to each output column of the first GEMM that it
/// depends on.
pub(super) struct Activated {
    pub value: Bounds,
    pub gate: (usize, Bounds),
    pub up: Option<(usize, Bounds)>,
}

/// The activation function's value and its derivative.
fn evaluate(activation: Activation, x: f64) -> [f64; 2] {
    let swish = |alpha: f64| {
        let sigmoid = 1.0 / (1.0 + (-alpha * x).exp());
        [x * sigmoid, sigmoid + alpha * x * sigmoid * (1.0 - sigmoid)]
    };
    let positive = x.clamp(0.0, f64::INFINITY);
    match activation {
        Activation::SwiGlu | Activation::Silu => swish(1.0),
        Activation::GptOss { limit, .. } if x > limit.into() => {
            [evaluate(activation, limit.into())[0], 0.0]
        }
        Activation::GptOss { alpha, .. } => swish(alpha.into()),
        Activation::GeGlu | Activation::Gelu => {
            let below = (1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0;
            [x * below, below + x * (-x * x / 2.0).exp() / TAU.sqrt()]
        }
        Activation::GeGluTanh | Activation::GeluTanh => {
            let (root, bend) = (FRAC_2_PI.sqrt(), 0.044715 * x * x);
            let tanh = (root * x * (1.0 + bend)).tanh();
            let rise = x * (1.0 - tanh * tanh) * root * (1.0 + 3.0 * bend);
            [x * (1.0 + tanh) / 2.0, (1.0 + tanh + rise) / 2.0]
        }
        Activation::Relu => [positive, if x <= 0.0 { 0.0 } else { 1.0 }],
        Activation::Relu2 => [positive * positive, 2.0 * positive],
    }
}

fn evaluate_within(activation: Activation, gate: Bounds) -> [Bounds; 2] {
    let slack = match activation {
        Activation::Relu | Activation::Relu2 => 0.0,
        // A few roundings of terms as large as the gate, and an extremum between the ends.
        _ => {
            16.0 * f64::from(f32::EPSILON) * (1.0 + gate.magnitude())
                + (gate.high - gate.low).powi(2)
        }
    };
    let [low, high] = gate.ends().map(|x| evaluate(activation, x));
    [0, 1].map(|part| Bounds::around([low[part], high[part]]).widened(slack))
}

/// Activation number `col` of `inner`, from a row of the first GEMM's output.
pub(super) fn activate(
    activation: Activation,
    hidden: &[Bounds],
    col: usize,
    inner: usize,
) -> Activated {
    let one = Bounds::exactly(1.0);
    let (gate, up) = match activation {
        Activation::GptOss { .. } => (2 * col, Some(2 * col + 1)),
        _ => (col, (hidden.len() > inner).then_some(inner + col)),
    };
    let (multiplier, up_slope) = match (activation, up.map(|up| hidden[up].ends())) {
        (Activation::GptOss { limit, .. }, Some(ends)) => {
            let limit = f64::from(limit);
            let clamped = Bounds::around(ends.map(|up| up.clamp(-limit, limit)));
            let up_slope = ends.map(|up| if up.abs() > limit { 0.0 } else { 1.0 });
            (Sum::EMPTY.plus(clamped).plus(one).bounds(), Bounds::around(up_slope))
        }
        (_, ends) => (ends.map_or(one, Bounds::around), one),
    };
    let [value, slope] = evaluate_within(activation, hidden[gate]);
    Activated {
        value: value.times(multiplier),
        gate: (gate, slope.times(multiplier)),
        up: up.map(|up| (up, value.times(up_slope))),
    }
}
