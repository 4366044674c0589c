//! The activations, from their textbook formulas in f64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use crate::conformance::bounds::{Bounds, Sum};
use crate::{Activation, NamedActivation};

/// An activation, and its derivative with respect to each output column of the first GEMM that it
/// depends on.
pub(super) struct Activated {
    pub value: Bounds,
    pub gate: (usize, Bounds),
    pub up: Option<(usize, Bounds)>,
}

pub(super) fn has_gate(activation: Activation) -> bool {
    !matches!(activation.by_name().name, "silu" | "gelu" | "gelu_tanh" | "relu" | "relu2")
}

/// An activation's name, and its parameters with their documented defaults.
#[derive(Clone, Copy)]
struct Textbook {
    name: &'static str,
    alpha: f64,
    limit: f64,
    gate_softcap: Option<f64>,
    up_softcap: Option<f64>,
}

/// A value and its derivative.
fn soft_capped(x: f64, cap: Option<f64>) -> [f64; 2] {
    cap.map_or([x, 1.0], |cap| [cap * (x / cap).tanh(), (x / cap).cosh().powi(-2)])
}

/// A few roundings of terms as large as `x`, and an extremum between its ends.
fn smooth_slack(x: Bounds) -> f64 {
    16.0 * f64::from(f32::EPSILON) * (1.0 + x.magnitude()) + (x.high - x.low).powi(2)
}

fn within(x: Bounds, slack: f64, function: impl Fn(f64) -> [f64; 2]) -> [Bounds; 2] {
    let [low, high] = x.ends().map(function);
    [0, 1].map(|part| Bounds::around([low[part], high[part]]).widened(slack))
}

impl Textbook {
    fn of(activation: Activation) -> Self {
        let NamedActivation { name, values } = activation.by_name();
        let [alpha, limit, gate_softcap, up_softcap] = values.map(|it| it.map(f64::from));
        let alpha = alpha.unwrap_or(1.702f32.into());
        let limit = limit.unwrap_or(if name.starts_with("gpt_oss") { 7.0 } else { f64::INFINITY });
        Self { name, alpha, limit, gate_softcap, up_softcap }
    }

    /// The function of the gate and its derivative, before any clamp that follows it.
    fn evaluate(self, x: f64) -> [f64; 2] {
        let swish = |alpha: f64| {
            let sigmoid = 1.0 / (1.0 + (-alpha * x).exp());
            let [factor, slope] = soft_capped(x, self.gate_softcap);
            [factor * sigmoid, slope * sigmoid + alpha * factor * sigmoid * (1.0 - sigmoid)]
        };
        let positive = x.clamp(0.0, f64::INFINITY);
        match self.name {
            "swiglu_step" => swish(1.0),
            _ if x > self.limit => [self.evaluate(self.limit)[0], 0.0],
            "swiglu" | "swiglu_softcap" | "silu" => swish(1.0),
            "gpt_oss" | "gpt_oss_halves" => swish(self.alpha),
            "geglu" | "gelu" => {
                let below = (1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0;
                [x * below, below + x * (-x * x / 2.0).exp() / TAU.sqrt()]
            }
            "geglu_tanh" | "gelu_tanh" => {
                let (root, bend) = (FRAC_2_PI.sqrt(), 0.044715 * x * x);
                let tanh = (root * x * (1.0 + bend)).tanh();
                let rise = x * (1.0 - tanh * tanh) * root * (1.0 + 3.0 * bend);
                [x * (1.0 + tanh) / 2.0, (1.0 + tanh + rise) / 2.0]
            }
            "reglu" | "relu" => [positive, if x <= 0.0 { 0.0 } else { 1.0 }],
            "reglu2" | "relu2" => [positive * positive, 2.0 * positive],
            other => unreachable!("{other} has no reference"),
        }
    }

    fn of_gate(self, gate: Bounds) -> [Bounds; 2] {
        let slack = if self.name.starts_with("re") { 0.0 } else { smooth_slack(gate) };
        let [value, slope] = within(gate, slack, |x| self.evaluate(x));
        if self.name != "swiglu_step" {
            return [value, slope];
        }
        let slopes = value.ends().map(|end| if end > self.limit { [0.0; 2] } else { slope.ends() });
        let values = value.ends().map(|end| end.clamp(f64::NEG_INFINITY, self.limit));
        [Bounds::around(values), Bounds::around(slopes.into_iter().flatten())]
    }

    /// What multiplies the function of the gate, and its derivative.
    fn of_up(self, up: Bounds) -> [Bounds; 2] {
        if self.up_softcap.is_some() {
            return within(up, smooth_slack(up), |x| soft_capped(x, self.up_softcap));
        }
        let limit = self.limit;
        let slope = |x: f64| if x.abs() > limit { 0.0 } else { 1.0 };
        let [clamped, slope] = within(up, 0.0, |x| [x.clamp(-limit, limit), slope(x)]);
        match self.name.starts_with("gpt_oss") {
            true => [Sum::EMPTY.plus(clamped).plus(Bounds::exactly(1.0)).bounds(), slope],
            false => [clamped, slope],
        }
    }
}

/// Activation number `col` of `inner`, from a row of the first GEMM's output.
pub(super) fn activate(
    activation: Activation,
    hidden: &[Bounds],
    col: usize,
    inner: usize,
) -> Activated {
    let textbook = Textbook::of(activation);
    let (gate, up) = match textbook.name {
        "gpt_oss" => (2 * col, Some(2 * col + 1)),
        _ => (col, has_gate(activation).then_some(inner + col)),
    };
    let [multiplier, up_slope] =
        up.map_or([Bounds::exactly(1.0); 2], |up| textbook.of_up(hidden[up]));
    let [value, slope] = textbook.of_gate(hidden[gate]);
    Activated {
        value: value.times(multiplier),
        gate: (gate, slope.times(multiplier)),
        up: up.map(|up| (up, value.times(up_slope))),
    }
}

#[test]
fn the_suite_has_every_activation() {
    let tried = super::layer::ACTIVATIONS.map(|activation| activation.by_name().name);
    assert!(Activation::names().all(|name| tried.contains(&name)));
}
