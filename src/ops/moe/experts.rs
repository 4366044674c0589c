//! The experts of a layer: their weights, biases, scales and activation, and the checks of those.

use super::lora::Update;
use super::take_typed;
use crate::error::require;
use crate::ir::{self, Format, Formula, Gating, Typed};
use crate::ops::product::check_k;
use crate::ops::validator::{PerGroup, Role, Validator};
use crate::view::View;
use crate::{Activation, DType, Error, GroupWeights, Operand, Result, Tensor, host};

/// The weights of E experts, for tokens of width H and activations of width I.
#[derive(Debug, Clone)]
pub struct Experts<'a> {
    weights: [GroupWeights<'a>; 2],
    biases: [Option<View>; 2],
    scales: Option<[View; 2]>,
    activation: Activation,
}

impl<'a> Experts<'a> {
    /// `w_in` is `[E, H, I]`, or `[E, H, 2I]` with a gate, and `w_out` is `[E, I, H]`. Either may be
    /// a list, or [`QuantizedWeights`](crate::QuantizedWeights).
    pub fn new(
        w_in: impl Into<GroupWeights<'a>>,
        w_out: impl Into<GroupWeights<'a>>,
        activation: Activation,
    ) -> Self {
        Self {
            weights: [w_in.into(), w_out.into()],
            biases: [None, None],
            scales: None,
            activation,
        }
    }

    /// Adds a row for each expert to the first GEMM. It has the tokens' type, or is f32.
    #[must_use]
    pub fn bias_in(mut self, bias: Tensor<'a>) -> Self {
        self.biases[0] = Some(bias.0);
        self
    }

    /// The same for the second GEMM, before its rows are weighted.
    #[must_use]
    pub fn bias_out(mut self, bias: Tensor<'a>) -> Self {
        self.biases[1] = Some(bias.0);
        self
    }

    /// The scales of FP8 weights of `[E, K, N]`, in f32, bf16, f16 or E8M0. Those have no gradients.
    /// The shape of each says which block of weights shares a scale, with quotients rounded up:
    ///
    /// | Shape | One scale covers |
    /// |---|---|
    /// | `[E, K / b, N / b]` | b x b weights, where b is 128, 64 or 32 |
    /// | `[E, K / b, 2, I / b]` | the same, where gates and ups have blocks apart |
    /// | `[E, K / 32, N]` | 32 weights of one column |
    /// | `[E, N]` or `[E, 1, N]` | a column |
    /// | `[E, 2]` or `[E, 1, 2]` | an expert's gates, or its ups |
    /// | `[E]`, `[E, 1]` or `[E, 1, 1]` | an expert's matrix |
    ///
    /// The second shape may have its last two dimensions merged, if that does not give the first.
    ///
    /// Each GEMM's rows are quantised as by [`quantize_fp8`](crate::quantize_fp8), with a scale for
    /// each part of a row that the weights' scales cover along K.
    #[must_use]
    pub fn block_scales(mut self, scale_in: Tensor<'a>, scale_out: Tensor<'a>) -> Self {
        self.scales = Some([scale_in.0, scale_out.0]);
        self
    }
}

/// One of an expert's two GEMMs.
#[derive(Debug, Clone)]
pub(super) struct Projection {
    pub weights: ir::Operand,
    /// What the rows are quantised to for those weights, if they are.
    pub quantized_rows: Option<Format>,
    pub k: usize,
    pub n: usize,
    pub bias: Option<Typed>,
    /// An adapter's, once a pass has planned that.
    pub update: Option<Update>,
}

impl Projection {
    pub fn plain(weights: ir::Operand, k: usize, n: usize) -> Self {
        Self { weights, quantized_rows: None, k, n, bias: None, update: None }
    }
}

/// Experts that have been checked.
#[derive(Debug, Clone)]
pub(super) struct CheckedExperts {
    pub count: usize,
    pub first: Projection,
    pub second: Projection,
    pub formula: Formula,
}

impl Experts<'_> {
    pub(super) fn are_fp8(&self) -> bool {
        self.scales.is_some()
    }

    /// Checks them for `x`, which the validator has taken: its type, and its width.
    pub(super) fn take(
        &self,
        validator: &mut Validator,
        tokens: DType,
        hidden: usize,
    ) -> Result<CheckedExperts> {
        let formula = self.activation.formula()?;
        let dtypes: &[_] = if self.are_fp8() { &DType::FP8 } else { &DType::FLOATS };
        validator.role = Role::Input(dtypes);
        let mut take = |name, weights: &GroupWeights| {
            let weights = match weights {
                GroupWeights::Quantized(_) if !self.are_fp8() => {
                    return validator.weights(name, weights.clone());
                }
                GroupWeights::Quantized(_) => {
                    let rule = "it has its own scales, and takes no `scale_in` or `scale_out`";
                    return Err(Error::InvalidType(format!("`{name}` is quantised, so {rule}")));
                }
                GroupWeights::Plain(Operand::One(stack)) => Operand::One(stack.0.clone()),
                GroupWeights::Plain(Operand::List(list)) => {
                    Operand::List(host::try_collect(list.iter().map(|it| it.0.try_clone()))?)
                }
            };
            let dtype = weights.as_slice().first().map(|view| view.dtype);
            if let Some(dtype) = dtype.filter(|it| DType::FP8.contains(it) && !dtypes.contains(it))
            {
                let rule = "FP8 weights need their block scales, `scale_in` and `scale_out`";
                return Err(Error::InvalidType(format!("`{name}` is {dtype}, but {rule}")));
            }
            let mut taken = validator.per_group(name, &weights, 3)?;
            if dtype.is_none() && !dtypes.contains(&tokens) {
                taken.operand.format.element = dtypes[0];
            }
            Ok(taken)
        };
        let (w_in, w_out) = (take("w_in", &self.weights[0])?, take("w_out", &self.weights[1])?);
        let (count, others) = (w_in.groups, w_out.groups);
        require!(count == others, "`w_in` has {count} experts, but `w_out` has {others}");
        let [dtype, other] = [&w_in, &w_out].map(|weights| weights.operand.dtype());
        if self.are_fp8() && dtype != other {
            let rule = format!("it must match `w_in`, which is {dtype}");
            return Err(Error::InvalidType(format!("`w_out` is {other}, but {rule}")));
        }
        let (other_k, wide) = w_in.extent.unwrap_or((hidden, 0));
        check_k("x", hidden, "w_in", (other_k, wide))?;
        let parts = formula.gating.parts();
        require!(wide % parts == 0, "`w_in` has {wide} columns, but a gate needs an even number");
        let (inner, found) = (wide / parts, w_out.extent.unwrap_or((0, hidden)));
        require!(
            found == (inner, hidden),
            "each matrix of `w_out` is {} x {}, but must be {inner} x {hidden}, since `w_in` has \
             {wide} columns {} a gate",
            found.0,
            found.1,
            if parts == 1 { "without" } else { "with" }
        );

        let mut projection = |index: usize, taken: PerGroup, [k, n]: [usize; 2]| -> Result<_> {
            let [bias_name, scale_name] =
                [["bias_in", "scale_in"], ["bias_out", "scale_out"]][index];
            let bias = self.biases[index]
                .as_ref()
                .map(|bias| take_typed(validator, (bias_name, bias), tokens.outputs(), [count, n]));
            let (bias, mut weights, mut quantized_rows) = (bias.transpose()?, taken.operand, None);
            if let Some(scales) = &self.scales {
                let half = (index == 0 && formula.gating == Gating::Halves).then_some(inner);
                let (format, scales) =
                    validator.weight_scales((scale_name, &scales[index]), count, (k, n), half)?;
                weights = weights.with_scales(format, scales);
                quantized_rows = Some(Format::of_rows(dtype, format.block[0]));
            }
            Ok(Projection { weights, quantized_rows, k, n, bias, update: None })
        };
        let first = projection(0, w_in, [hidden, wide])?;
        let second = projection(1, w_out, [inner, hidden])?;
        Ok(CheckedExperts { count, first, second, formula })
    }
}
