//! A whole layer of experts. This checks its inputs, and `forward` and `backward` plan its work.

mod backward;
mod experts;
mod forward;
mod planner;

use std::marker::PhantomData;

pub use backward::MoeGradients;
pub use experts::Experts;
use experts::{CheckedExperts, Projection};

use super::product::check_matrix;
use super::validator::{Role, Validator};
use crate::error::require;
use crate::ir::{Formula, Matrix, Typed};
use crate::view::View;
use crate::{DType, Error, MAX_DIMENSION, Result, Tensor};

const NO_FP8_GRADIENTS: &str = "FP8 gradients are not supported; FP8 weights are for inference";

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
        let mut validator = Validator::default();
        check_matrix("x", &x.0)?;
        let (rows, (tokens, hidden)) = validator.matrix("x", &x.0)?;

        let CheckedExperts { count, first, second, formula } =
            experts.take(&mut validator, x.dtype(), hidden)?;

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
