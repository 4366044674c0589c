//! A whole layer of experts. This checks its inputs, and `forward` and `backward` plan its work.

mod backward;
mod forward;
mod planner;

use std::marker::PhantomData;

pub use backward::MoeGradients;

use super::product::{check_k, check_matrix, views};
use super::validator::{PerGroup, Role, Validator};
use crate::error::require;
use crate::ir::{self, Format, Formula, Matrix, Typed};
use crate::view::View;
use crate::{Activation, DType, Error, MAX_DIMENSION, Operand, Result, Scaling, Tensor};

const NO_FP8_GRADIENTS: &str = "FP8 gradients are not supported; FP8 weights are for inference";

/// The weights of E experts, for tokens of width H and activations of width I.
#[derive(Debug, Clone)]
pub struct Experts<'a> {
    weights: [Operand<View>; 2],
    biases: [Option<View>; 2],
    scales: Option<[View; 2]>,
    activation: Activation,
    tensors: PhantomData<Tensor<'a>>,
}

impl<'a> Experts<'a> {
    /// `w_in` is `[E, H, I]`, or `[E, H, 2I]` with a gate, and `w_out` is `[E, I, H]`. Either may be
    /// a list.
    pub fn new(
        w_in: impl Into<Operand<Tensor<'a>>>,
        w_out: impl Into<Operand<Tensor<'a>>>,
        activation: Activation,
    ) -> Self {
        let weights = [views(w_in), views(w_out)];
        Self { weights, biases: [None, None], scales: None, activation, tensors: PhantomData }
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

    /// The scales of FP8 weights, as [`Scaling::Block`] has them. Each GEMM's rows are then
    /// quantised as by [`quantize_fp8`](crate::quantize_fp8). It is for inference only.
    #[must_use]
    pub fn block_scales(mut self, scale_in: Tensor<'a>, scale_out: Tensor<'a>) -> Self {
        self.scales = Some([scale_in.0, scale_out.0]);
        self
    }
}

/// One of an expert's two GEMMs.
#[derive(Debug, Clone)]
struct Projection {
    weights: ir::Operand,
    /// What the rows are quantised to for those weights, if they are.
    quantized_rows: Option<Format>,
    k: usize,
    n: usize,
    bias: Option<Typed>,
}

/// The checked inputs of a mixture of experts: each token's sum, over its slots, of the slot's
/// weight times `activation(x * w_in + bias_in) * w_out + bias_out` with the slot's expert.
///
/// It accumulates in f32, in a fixed order. The result of the first GEMM and the activations are rounded to the
/// type of `x`. So is that of the second, unless that type is f16: there it is weighted first.
/// A slot whose id is negative, or E or more, belongs to an expert elsewhere: it adds nothing to the
/// result or to any gradient, whatever its weight. A repeated id counts twice.
///
/// ```
/// use groupmm::{Activation, Device, Experts, Moe, Options, Stream, Tensor, TensorMut};
///
/// // Two tokens of width 1, and two experts. The last slot's expert is elsewhere.
/// let (x, w_in, w_out) = ([1.0f32, 2.0], [3.0f32, -1.0], [10.0f32, 10.0]);
/// let (ids, weights, mut y) = ([0, 1, 0, 7], [0.5f32; 4], [0.0f32; 2]);
///
/// let [w_in, w_out] = [&w_in, &w_out].map(|w| Tensor::new(w, &[2, 1, 1]));
/// let experts = Experts::new(w_in?, w_out?, Activation::Relu);
/// let (ids, weights) = (Tensor::new(&ids, &[2, 2])?, Tensor::new(&weights, &[2, 2])?);
/// Moe::new(Tensor::new(&x, &[2, 1])?, &experts, ids, weights)?
///     .forward(TensorMut::new(&mut y, &[2, 1])?, None, &Options::default())?
///     .run(&mut Stream::new(Device::cpu())?)?;
/// assert_eq!(y, [15.0, 30.0]);
/// # Ok::<(), groupmm::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Moe<'a> {
    validator: Validator,
    x: Typed,
    ids: Typed,
    weights: Typed,
    tokens: usize,
    top_k: usize,
    experts: usize,
    first: Projection,
    second: Projection,
    formula: Formula,
    tensors: PhantomData<Tensor<'a>>,
}

/// A matrix of one of these types and of that shape.
fn take_typed(
    validator: &mut Validator,
    (name, view): (&'static str, &View),
    dtypes: &'static [DType],
    shape: [usize; 2],
) -> Result<Typed> {
    require!(
        view.has_shape(&shape),
        "`{name}` has shape {:?}, but must be {shape:?}",
        view.shape()
    );
    validator.role = Role::Among(dtypes);
    Ok(validator.matrix(name, view)?.0)
}

impl<'a> Moe<'a> {
    /// `x` is `[T, H]`. `expert_ids` and `expert_weights` are `[T, top_k]`, of i32 or i64 and of any
    /// floating-point type. All are on one device.
    pub fn new(
        x: Tensor<'a>,
        experts: &Experts<'a>,
        expert_ids: Tensor<'a>,
        expert_weights: Tensor<'a>,
    ) -> Result<Self> {
        let (formula, mut validator) = (experts.activation.formula()?, Validator::default());
        check_matrix("x", &x.0)?;
        let (rows, (tokens, hidden)) = validator.matrix("x", &x.0)?;

        let dtypes: &[_] = if experts.scales.is_some() { &DType::FP8 } else { &DType::FLOATS };
        validator.role = Role::Input(dtypes);
        let mut take = |name, weights: &Operand<View>| {
            let dtype = weights.as_slice().first().map(|view| view.dtype);
            if let Some(dtype) = dtype.filter(|it| DType::FP8.contains(it) && !dtypes.contains(it))
            {
                let rule = "FP8 weights need their block scales, `scale_in` and `scale_out`";
                return Err(Error::InvalidType(format!("`{name}` is {dtype}, but {rule}")));
            }
            let mut taken = validator.per_group(name, weights, 3)?;
            if dtype.is_none() && experts.scales.is_some() {
                taken.operand.format.element = dtypes[0];
            }
            Ok(taken)
        };
        let (w_in, w_out) =
            (take("w_in", &experts.weights[0])?, take("w_out", &experts.weights[1])?);
        let (count, others) = (w_in.groups, w_out.groups);
        require!(count == others, "`w_in` has {count} experts, but `w_out` has {others}");
        let [dtype, other] = [&w_in, &w_out].map(|weights| weights.operand.dtype());
        if dtype != other {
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

        check_matrix("expert_ids", &expert_ids.0)?;
        let top_k = expert_ids.0.axes[1].len;
        let (shape, integers) = ([tokens, top_k], &[DType::I32, DType::I64]);
        let ids = take_typed(&mut validator, ("expert_ids", &expert_ids.0), integers, shape)?;
        let weights = ("expert_weights", &expert_weights.0);
        let weights = take_typed(&mut validator, weights, &DType::FLOATS, shape)?;
        require!(
            tokens * top_k <= MAX_DIMENSION,
            "`expert_ids` has {tokens} x {top_k} slots; the limit is {MAX_DIMENSION} (2^30)"
        );

        let mut projection = |index: usize, taken: PerGroup, [k, n]: [usize; 2]| -> Result<_> {
            let [bias_name, scale_name] =
                [["bias_in", "scale_in"], ["bias_out", "scale_out"]][index];
            let bias = experts.biases[index].as_ref().map(|bias| {
                take_typed(&mut validator, (bias_name, bias), x.dtype().outputs(), [count, n])
            });
            let (bias, mut weights, mut quantized_rows) = (bias.transpose()?, taken.operand, None);
            if let Some(scales) = &experts.scales {
                let [_, format] = Scaling::Block.scale_formats();
                let scales =
                    validator.scales((scale_name, &scales[index]), format, Some(count), (k, n))?;
                weights = weights.with_scales(format, scales);
                quantized_rows = Some(Scaling::Block.formats(dtype)[0]);
            }
            Ok(Projection { weights, quantized_rows, k, n, bias })
        };
        let first = projection(0, w_in, [hidden, wide])?;
        let second = projection(1, w_out, [inner, hidden])?;
        let (x, experts, tensors) = (rows, count, PhantomData);
        Ok(Self {
            validator,
            x,
            ids,
            weights,
            tokens,
            top_k,
            experts,
            first,
            second,
            formula,
            tensors,
        })
    }

    /// The shape of the `saved` tensor, which [`Moe::forward`] writes and [`Moe::backward`] reads. It
    /// has the type of `x`.
    pub fn saved_shape(&self) -> [usize; 2] {
        [self.tokens * self.top_k, self.first.n]
    }

    /// One of the type of `x`.
    fn take_like_x(&mut self, named: (&'static str, &View), shape: [usize; 2]) -> Result<Matrix> {
        let dtypes = &self.x.dtype.outputs()[..1];
        Ok(take_typed(&mut self.validator, named, dtypes, shape)?.matrix)
    }

    fn take_saved(&mut self, saved: &View) -> Result<Matrix> {
        if self.first.quantized_rows.is_some() {
            return Err(Error::InvalidType(NO_FP8_GRADIENTS.into()));
        }
        self.take_like_x(("saved", saved), self.saved_shape())
    }
}
