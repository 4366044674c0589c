//! A whole layer of experts. This checks its inputs, and `forward` and `backward` plan its work.

mod activation;
mod backward;
mod forward;
mod planner;

use std::marker::PhantomData;

pub use activation::Activation;
pub(crate) use activation::{Curve, Formula, Gating};
pub use backward::MoeGradients;

use super::intake::{Intake, PerGroup, Role};
use super::product::{check_depth, check_matrix, common_dtype, views};
use super::scales::WeightScales;
use super::{MAX_DIMENSION, Matrix, Placement, Scaling, Typed};
use crate::error::require;
use crate::view::View;
use crate::{DType, Error, Operand, Result, Tensor};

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

    /// Adds a row for each expert to the first product. It has the tokens' type, or is f32.
    #[must_use]
    pub fn bias_in(mut self, bias: Tensor<'a>) -> Self {
        self.biases[0] = Some(bias.0);
        self
    }

    /// The same for the second product, before its rows are weighted.
    #[must_use]
    pub fn bias_out(mut self, bias: Tensor<'a>) -> Self {
        self.biases[1] = Some(bias.0);
        self
    }

    /// The scales of FP8 weights, as [`Scaling::Block`] has them. Each product's rows are then
    /// quantised as by [`quantize_fp8`](crate::quantize_fp8). It is for inference only.
    #[must_use]
    pub fn block_scales(mut self, scale_in: Tensor<'a>, scale_out: Tensor<'a>) -> Self {
        self.scales = Some([scale_in.0, scale_out.0]);
        self
    }

    /// Returns the type of the weights, unless there are none.
    fn check_format(&self, name: &str, weights: &Operand<View>) -> Result<Option<DType>> {
        match common_dtype(name, weights)? {
            Some(dtype) if dtype.is_fp8() && self.scales.is_none() => {
                Err(Error::InvalidType(format!(
                    "`{name}` is {dtype}, but FP8 weights need their block scales, `scale_in` and \
                 `scale_out`"
                )))
            }
            dtype => Ok(dtype),
        }
    }
}

/// One of an expert's two products.
#[derive(Debug, Clone)]
struct Projection {
    weights: Placement,
    /// Of the weights.
    dtype: DType,
    k: usize,
    n: usize,
    bias: Option<Typed>,
    scales: Option<WeightScales>,
}

/// The checked inputs of a mixture of experts: each token's sum, over its slots, of the slot's
/// weight times `activation(x * w_in + bias_in) * w_out + bias_out` with the slot's expert.
///
/// Sums are in f32 and in a fixed order. The first product and the activations are rounded to the
/// type of `x`. So is the second product, unless that type is f16: there it is weighted first.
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
    intake: Intake,
    x: Matrix,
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
    intake: &mut Intake,
    (name, view): (&'static str, &View),
    dtypes: &'static [DType],
    shape: [usize; 2],
) -> Result<Typed> {
    require!(
        view.has_shape(&shape),
        "`{name}` has shape {:?}, but must be {shape:?}",
        view.shape()
    );
    intake.role = Role::Among(dtypes);
    Ok(Typed { matrix: intake.matrix(name, view)?.0, dtype: view.dtype })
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
        let (formula, mut intake) = (experts.activation.formula()?, Intake::default());
        check_matrix("x", &x.0)?;
        let (rows, (tokens, hidden)) = intake.matrix("x", &x.0)?;

        intake.role = if experts.scales.is_some() { Role::Fp8Factor } else { Role::Factor };
        let mut take = |name, weights| -> Result<(PerGroup, DType)> {
            let dtype = experts.check_format(name, weights)?;
            let absent = if experts.scales.is_some() { DType::E4m3 } else { x.dtype() };
            Ok((intake.per_group(name, weights, 3)?, dtype.unwrap_or(absent)))
        };
        let (w_in, w_out) =
            (take("w_in", &experts.weights[0])?, take("w_out", &experts.weights[1])?);
        let (count, others) = (w_in.0.groups, w_out.0.groups);
        require!(count == others, "`w_in` has {count} experts, but `w_out` has {others}");
        if w_in.1 != w_out.1 {
            let rule = format!("it must match `w_in`, which is {}", w_in.1);
            return Err(Error::InvalidType(format!("`w_out` is {}, but {rule}", w_out.1)));
        }
        let (depth, wide) = w_in.0.extent.unwrap_or((hidden, 0));
        check_depth("x", hidden, "w_in", (depth, wide))?;
        let parts = formula.gating.parts();
        require!(wide % parts == 0, "`w_in` has {wide} columns, but a gate needs an even number");
        let (inner, found) = (wide / parts, w_out.0.extent.unwrap_or((0, hidden)));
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
        let ids = take_typed(&mut intake, ("expert_ids", &expert_ids.0), integers, shape)?;
        let weights = ("expert_weights", &expert_weights.0);
        let weights = take_typed(&mut intake, weights, &DType::FLOATS, shape)?;
        require!(
            tokens * top_k <= MAX_DIMENSION,
            "`expert_ids` has {tokens} x {top_k} slots; the limit is {MAX_DIMENSION} (2^30)"
        );

        let mut projection = |index: usize, (weights, dtype): (PerGroup, DType), [k, n]: [_; 2]| {
            let [bias_name, scale_name] =
                [["bias_in", "scale_in"], ["bias_out", "scale_out"]][index];
            let bias = experts.biases[index].as_ref().map(|bias| {
                take_typed(&mut intake, (bias_name, bias), x.dtype().outputs(), [count, n])
            });
            let scales = experts.scales.as_ref().map(|scales| {
                Scaling::Block.of_weights(&mut intake, (scale_name, &scales[index]), [count, k, n])
            });
            let (bias, scales) = (bias.transpose()?, scales.transpose()?);
            Ok(Projection { weights: weights.placement, dtype, k, n, bias, scales })
        };
        let first = projection(0, w_in, [hidden, wide])?;
        let second = projection(1, w_out, [inner, hidden])?;
        let (x, experts, tensors) = (rows, count, PhantomData);
        Ok(Self {
            intake,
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

    /// That of what [`Moe::forward`] keeps for [`Moe::backward`], in the type of `x`.
    pub fn saved_shape(&self) -> [usize; 2] {
        [self.tokens * self.top_k, self.first.n]
    }

    fn dtype(&self) -> DType {
        self.intake.device_and_dtype().expect("`x` was taken").1
    }

    /// One of the type of `x`.
    fn take_like_x(&mut self, named: (&'static str, &View), shape: [usize; 2]) -> Result<Matrix> {
        let dtypes = &self.dtype().outputs()[..1];
        Ok(take_typed(&mut self.intake, named, dtypes, shape)?.matrix)
    }

    fn take_saved(&mut self, saved: &View) -> Result<Matrix> {
        if self.first.scales.is_some() {
            return Err(Error::InvalidType(NO_FP8_GRADIENTS.into()));
        }
        self.take_like_x(("saved", saved), self.saved_shape())
    }
}
