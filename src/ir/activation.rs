//! An expert's activation, as one formula with parameters.

use super::Matrix;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Function {
    /// `x * sigmoid(linear * x + cubic * x^3)`.
    SigmoidWeighted {
        linear: f32,
        cubic: f32,
    },
    /// `cap * tanh(x / cap) * sigmoid(x)`.
    SoftCappedSilu {
        cap: f32,
    },
    Gelu,
    Relu,
    SquaredRelu,
}

/// Where a row of `hidden` has its gates and its ups.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Gating {
    Ungated,
    Halves,
    Interleaved,
}

impl Gating {
    /// How many of the first GEMM's columns make one activation.
    pub fn parts(self) -> usize {
        if self == Self::Ungated { 1 } else { 2 }
    }
}

/// `function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, where an absent up is 0.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Formula {
    pub function: Function,
    pub gating: Gating,
    pub limit: f32,
    pub up_offset: f32,
    /// Whether `limit` bounds the function's value, and not the gate.
    pub clamps_after: bool,
    /// The clamped up becomes `cap * tanh(up / cap)`.
    pub up_softcap: Option<f32>,
}

impl Function {
    pub const SILU: Self = Self::SigmoidWeighted { linear: 1.0, cubic: 0.0 };

    /// `function(gate) * up`.
    pub const fn gated(self) -> Formula {
        Formula {
            function: self,
            gating: Gating::Halves,
            limit: f32::INFINITY,
            up_offset: 0.0,
            clamps_after: false,
            up_softcap: None,
        }
    }

    pub const fn ungated(self) -> Formula {
        Formula { gating: Gating::Ungated, up_offset: 1.0, ..self.gated() }
    }

    /// `function(gate) * (up + 1)` of interleaved columns, within `limit`, as in gpt-oss.
    pub const fn clamped(self, limit: f32) -> Formula {
        Formula { gating: Gating::Interleaved, limit, up_offset: 1.0, ..self.gated() }
    }
}

/// From the first GEMM's rows to the activations, or back. Matrices have the tokens' type.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ActivationArgs {
    pub formula: Formula,
    /// Of the activations.
    pub width: usize,
    /// The first GEMM's rows. A GEMM that activates them in its epilogue need not keep them.
    pub hidden: Option<Matrix>,
    pub backward: Option<Backward>,
}

/// The backward pass takes the activations' gradient, which lacks the routing weights. It leaves
/// what this names, and the weighted activations unless their matrix is null.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backward {
    /// As in [`Routing`](super::Routing).
    pub weight_of_row: usize,
    pub hidden_gradient: Matrix,
    /// f32 partial sums of the routing weight's gradient: the activations times their gradient,
    /// over each block of columns.
    pub partials: Matrix,
}
