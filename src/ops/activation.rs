//! The activations that an expert may have.

use std::f32::consts::FRAC_2_PI;

use crate::Result;
use crate::error::require;
use crate::ir::{Formula, Function};

/// What stands between an expert's two GEMMs. With a gate, the N of the first is twice the K of the
/// second: its gates come first, and then its ups.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(gate) * up`.
    SwiGlu,
    /// `gelu(gate) * up`.
    GeGlu,
    /// The same, with GELU's approximation by tanh.
    GeGluTanh,
    /// gpt-oss's gate, whose even columns are gates and whose odd ones are ups. Gates are clamped to
    /// at most `limit` and ups to within it, and give `gate * sigmoid(alpha * gate) * (up + 1)`.
    GptOss {
        /// The model has 1.702.
        alpha: f32,
        /// The model has 7.
        limit: f32,
    },
    /// `x * sigmoid(x)`, with no gate.
    Silu,
    /// With no gate.
    Gelu,
    /// The same, in its approximation by tanh.
    GeluTanh,
    /// With no gate.
    Relu,
    /// `relu(x)^2`, with no gate.
    Relu2,
}

impl Activation {
    pub(crate) fn formula(self) -> Result<Formula> {
        // (1 + tanh z) / 2 is sigmoid(2 z).
        let linear = 2.0 * FRAC_2_PI.sqrt();
        let tanh = Function::SigmoidWeighted { linear, cubic: linear * 0.044715 };
        Ok(match self {
            Self::SwiGlu => Function::SILU.gated(),
            Self::GeGlu => Function::Gelu.gated(),
            Self::GeGluTanh => tanh.gated(),
            Self::Silu => Function::SILU.ungated(),
            Self::Gelu => Function::Gelu.ungated(),
            Self::GeluTanh => tanh.ungated(),
            Self::Relu => Function::Relu.ungated(),
            Self::Relu2 => Function::SquaredRelu.ungated(),
            Self::GptOss { alpha, limit } => {
                require!(alpha.is_finite(), "the gate's `alpha` is {alpha}, but must be finite");
                let is_positive = limit > 0.0;
                require!(is_positive, "the gate's `limit` is {limit}, but must be positive");
                Function::SigmoidWeighted { linear: alpha, cubic: 0.0 }.clamped(limit)
            }
        })
    }
}
