//! The activations that an expert may have: a table with a row for each.

use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};

use crate::Result;
use crate::error::{refuse, require};
use crate::ir::{Formula, Function, Gating};

/// What stands between an expert's two GEMMs. With a gate, the N of the first is twice the K of the
/// second: its gates come first, and then its ups.
///
/// The commonest have variants, and [`Activation::named`] gives any.
///
/// ```
/// use groupmm::Activation;
///
/// let deepseek_v4 = Activation::SwiGlu.gate_limit(10.0);
/// let soft_capped = Activation::named("swiglu_softcap").gate_softcap(4.0).up_softcap(25.0);
/// assert_eq!(deepseek_v4, Activation::named("swiglu").gate_limit(10.0));
/// ```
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
    /// What [`Activation::named`] and the methods that set a parameter give.
    Named(NamedActivation),
}

/// An activation's name and parameters, which are checked when a layer takes them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NamedActivation {
    pub(crate) name: &'static str,
    /// In the order of [`Parameter`].
    pub(crate) values: [Option<f32>; 4],
}

#[derive(Clone, Copy, PartialEq)]
enum Parameter {
    Alpha,
    Limit,
    GateSoftcap,
    UpSoftcap,
}

struct Row {
    name: &'static str,
    /// With the default of each parameter.
    formula: Formula,
    optional: &'static [Parameter],
    required: &'static [Parameter],
}

const fn row(
    name: &'static str,
    formula: Formula,
    optional: &'static [Parameter],
    required: &'static [Parameter],
) -> Row {
    Row { name, formula, optional, required }
}

/// The C API numbers them in this order, so a new one goes last.
const ROWS: &[Row] = {
    use Function::{Gelu, Relu, SquaredRelu};
    use Parameter::{Alpha, GateSoftcap, Limit, UpSoftcap};
    // (1 + tanh z) / 2 is sigmoid(2 z).
    const LINEAR: f32 = SQRT_2 * FRAC_2_SQRT_PI;
    const TANH: Function = Function::SigmoidWeighted { linear: LINEAR, cubic: LINEAR * 0.044715 };
    const SILU: Function = Function::SILU;
    const GPT_OSS: Formula = Function::SigmoidWeighted { linear: 1.702, cubic: 0.0 }.clamped(7.0);
    const CAPPED: Function = Function::SoftCappedSilu { cap: 1.0 };
    &[
        row("swiglu", SILU.gated(), &[Limit], &[]),
        row("geglu", Gelu.gated(), &[], &[]),
        row("geglu_tanh", TANH.gated(), &[], &[]),
        row("gpt_oss", GPT_OSS, &[Alpha, Limit], &[]),
        row("silu", SILU.ungated(), &[], &[]),
        row("gelu", Gelu.ungated(), &[], &[]),
        row("gelu_tanh", TANH.ungated(), &[], &[]),
        row("relu", Relu.ungated(), &[], &[]),
        row("relu2", SquaredRelu.ungated(), &[], &[]),
        row("gpt_oss_halves", Formula { gating: Gating::Halves, ..GPT_OSS }, &[Alpha, Limit], &[]),
        row("swiglu_step", Formula { clamps_after: true, ..SILU.gated() }, &[], &[Limit]),
        row("swiglu_softcap", CAPPED.gated(), &[UpSoftcap], &[GateSoftcap]),
        row("reglu", Relu.gated(), &[], &[]),
        row("reglu2", SquaredRelu.gated(), &[], &[]),
    ]
};

impl Row {
    fn takes(&self, parameter: Parameter) -> bool {
        self.optional.contains(&parameter) || self.required.contains(&parameter)
    }
}

fn quoted<'a>(rows: impl Iterator<Item = &'a Row>) -> String {
    Vec::from_iter(rows.map(|row| format!("{:?}", row.name))).join(", ")
}

impl Parameter {
    const ALL: [Self; 4] = [Self::Alpha, Self::Limit, Self::GateSoftcap, Self::UpSoftcap];

    fn name(self) -> &'static str {
        ["gate_alpha", "gate_limit", "gate_softcap", "up_softcap"][self as usize]
    }

    fn set(self, formula: &mut Formula, value: f32) -> Result<()> {
        // A kernel multiplies by a cap's reciprocal, and flushes subnormals.
        let is_cap = value > 0.0 && value.is_normal() && value.recip().is_normal();
        match self {
            Self::Alpha => {
                require!(value.is_finite(), "the gate's `alpha` is {value}, but must be finite");
                formula.function = Function::SigmoidWeighted { linear: value, cubic: 0.0 };
            }
            Self::Limit => {
                let is_positive = value > 0.0;
                require!(is_positive, "the gate's `limit` is {value}, but must be positive");
                formula.limit = value;
            }
            _ if !is_cap => {
                refuse!("`{}` is {value:?}, but must be from 2^-126 to 2^126", self.name())
            }
            Self::GateSoftcap => formula.function = Function::SoftCappedSilu { cap: value },
            Self::UpSoftcap => formula.up_softcap = Some(value),
        }
        Ok(())
    }
}

impl Activation {
    /// Any activation, by one of its [`names`](Self::names). Those of the variants are `swiglu`,
    /// `geglu_tanh`, `gpt_oss` and so on. These have no variant, and all have a gate:
    ///
    /// | Name | Value |
    /// |---|---|
    /// | `gpt_oss_halves` | That of [`Activation::GptOss`], with the gates first |
    /// | `swiglu_step` | `min(silu(gate), gate_limit) * clamp(up, -gate_limit, gate_limit)` |
    /// | `swiglu_softcap` | `gate_softcap * tanh(gate / gate_softcap) * sigmoid(gate) * up` |
    /// | `reglu`, `reglu2` | `relu(gate) * up`, and `relu(gate)^2 * up` |
    ///
    /// A layer refuses a parameter that the activation does not take.
    pub const fn named(name: &'static str) -> Self {
        Self::Named(NamedActivation { name, values: [None; 4] })
    }

    /// The name of every activation.
    pub fn names() -> impl Iterator<Item = &'static str> {
        ROWS.iter().map(|row| row.name)
    }

    /// For gpt-oss's gate in either order of columns. It is 1.702 by default.
    #[must_use]
    pub const fn gate_alpha(self, alpha: f32) -> Self {
        self.with(Parameter::Alpha, alpha)
    }

    /// Clamps gates to at most `limit`, and ups to within it. `swiglu` has none by default and
    /// gpt-oss's gate has 7. `swiglu_step` needs one, and clamps its gates after SiLU.
    #[must_use]
    pub const fn gate_limit(self, limit: f32) -> Self {
        self.with(Parameter::Limit, limit)
    }

    /// `swiglu_softcap` needs it.
    #[must_use]
    pub const fn gate_softcap(self, cap: f32) -> Self {
        self.with(Parameter::GateSoftcap, cap)
    }

    /// Has `swiglu_softcap` replace each up by `cap * tanh(up / cap)`.
    #[must_use]
    pub const fn up_softcap(self, cap: f32) -> Self {
        self.with(Parameter::UpSoftcap, cap)
    }

    const fn with(self, parameter: Parameter, value: f32) -> Self {
        let mut named = self.by_name();
        named.values[parameter as usize] = Some(value);
        Self::Named(named)
    }

    pub(crate) const fn by_name(self) -> NamedActivation {
        let name = match self {
            Self::Named(named) => return named,
            Self::GptOss { alpha, limit } => {
                return Self::named("gpt_oss").gate_alpha(alpha).gate_limit(limit).by_name();
            }
            Self::SwiGlu => "swiglu",
            Self::GeGlu => "geglu",
            Self::GeGluTanh => "geglu_tanh",
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Relu => "relu",
            Self::Relu2 => "relu2",
        };
        NamedActivation { name, values: [None; 4] }
    }

    pub(crate) fn formula(self) -> Result<Formula> {
        let NamedActivation { name, values } = self.by_name();
        let Some(row) = ROWS.iter().find(|row| row.name == name) else {
            refuse!("`activation` is {name:?}, but must be one of {}", quoted(ROWS.iter()));
        };
        let mut formula = row.formula;
        for (parameter, value) in Parameter::ALL.into_iter().zip(values) {
            let word = parameter.name();
            let Some(value) = value else {
                require!(!row.required.contains(&parameter), "{name:?} needs `{word}`");
                continue;
            };
            require!(
                row.takes(parameter),
                "`{word}` is {value}, but {name:?} does not take it; it is for {}",
                quoted(ROWS.iter().filter(|row| row.takes(parameter)))
            );
            parameter.set(&mut formula, value)?;
        }
        Ok(formula)
    }
}
