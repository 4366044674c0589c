//! A whole layer of experts. This checks its inputs, and `forward` and `backward` plan its work.

mod backward;
mod chunks;
mod decode;
mod experts;
mod forward;
mod lora;
mod planner;

use std::marker::PhantomData;

pub use backward::MoeGradients;
pub use experts::Experts;
use experts::{CheckedExperts, Projection};
use lora::CheckedLora;
pub use lora::Lora;

use smallvec::SmallVec;

use super::product::check_matrix;
use super::routing::{take_column, take_expert_map, take_ids, take_typed};
use super::validator::{Role, Validator};
use super::{Groups, output};
use crate::error::{refuse, require};
use crate::ir::{Formula, Matrix, Offsets, ScaleFormat, Slots, Typed};
use crate::view::View;
use crate::{DType, Error, Options, Result, Tensor};

type Shape = SmallVec<[usize; 3]>;

/// The checked inputs of a mixture of experts: each token's sum, over its slots, of the slot's
/// weight times `activation(x * w_in + bias_in) * w_out + bias_out` with the slot's expert.
///
/// It accumulates in f32, in a fixed order. The result of the first GEMM and the activations are rounded to the
/// type of `x`. So is that of the second, unless that type is f16: there it is weighted first.
/// A slot whose id is negative, or E or more, belongs to an expert elsewhere: it adds nothing to the
/// result or to any gradient, whatever its weight. A repeated id counts twice.
///
/// [`Moe::sorted`] and [`Moe::batched`] take tokens that are already in their experts' order.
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
    /// Those of an `x` that is FP8.
    x_scale: Option<(ScaleFormat, Typed)>,
    /// What the first GEMM's result and the activations are rounded to: that of `x`, unless it is FP8.
    dtype: DType,
    form: Form,
    /// Tokens x top_k.
    weights: Option<Typed>,
    tokens: usize,
    top_k: usize,
    experts: usize,
    first: Projection,
    second: Projection,
    formula: Formula,
    lora: CheckedLora,
    /// Whether the result has a row for each slot.
    is_unsummed: bool,
    workspace_limit: Option<usize>,
    tensors: PhantomData<Tensor<'a>>,
}

/// What gives each token its experts. Without ids, each token has one slot.
#[derive(Debug, Clone)]
enum Form {
    Ids { ids: Typed, expert_map: Option<(Typed, usize)> },
    Sorted(Offsets),
    Batched { offsets: Offsets, capacity: usize },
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
        Self::unweighted(x, experts, expert_ids)?.with_expert_weights(expert_weights)
    }

    /// As [`Moe::new`], where every routing weight is 1.
    pub fn unweighted(
        x: Tensor<'a>,
        experts: &Experts<'a>,
        expert_ids: Tensor<'a>,
    ) -> Result<Self> {
        check_matrix("x", &x.0)?;
        let mut layer = Self::take(&x.0, experts)?;
        let (ids, top_k) = take_ids(&mut layer.validator, &expert_ids.0, Some(layer.tokens))?;
        (layer.form, layer.top_k) = (Form::Ids { ids, expert_map: None }, top_k);
        Ok(layer)
    }

    /// Each expert's MLP on its own rows of `x`, which is `[T, H]` and divided by `groups`.
    ///
    /// Rows past the last group may hold anything. Those of the result and of the gradient of `x` are
    /// zeroed, or left alone with `keep_tail`.
    pub fn sorted(x: Tensor<'a>, experts: &Experts<'a>, groups: Groups<'a>) -> Result<Self> {
        check_matrix("x", &x.0)?;
        let mut layer = Self::take(&x.0, experts)?;
        let (count, offsets) = groups.check(&mut layer.validator, "x", layer.tokens)?;
        layer.check_experts(groups.name(), count)?;
        layer.form = Form::Sorted(offsets);
        Ok(layer)
    }

    /// The same for `x` of `[E, capacity, H]`, of which expert e has the first `counts[e]` rows. The
    /// others are treated as rows past the last group are. `counts` are i32 or i64, on the host or
    /// with `x`.
    pub fn batched(x: Tensor<'a>, experts: &Experts<'a>, counts: Tensor<'a>) -> Result<Self> {
        let [batches, capacity, _] = x.0.axes[..] else {
            refuse!("`x` has shape {:?}, but with `counts` it must be 3-D", x.0.shape());
        };
        let (mut layer, capacity) = (Self::take(&x.0, experts)?, capacity.len);
        layer.check_experts("x", batches.len)?;
        let (count, offsets) =
            Groups::check_counts(&mut layer.validator, &counts.0, "x", capacity)?;
        layer.check_experts("counts", count)?;
        layer.form = Form::Batched { offsets, capacity };
        Ok(layer)
    }

    /// It has no routing yet.
    fn take(x: &View, experts: &Experts<'a>) -> Result<Self> {
        let is_fp8 = experts.are_fp8() && DType::FP8.contains(&x.dtype);
        let mut validator =
            Validator::for_role(Role::Input(if is_fp8 { &DType::FP8 } else { &DType::FLOATS }));
        let (rows, (tokens, hidden)) = validator.matrix("x", x)?;
        let CheckedExperts { count, first, second, formula } =
            experts.take(&mut validator, x.dtype, hidden)?;
        Ok(Self {
            validator,
            x: rows,
            x_scale: None,
            dtype: if is_fp8 { DType::Bf16 } else { x.dtype },
            form: Form::Sorted(Offsets::None),
            weights: None,
            tokens,
            top_k: 1,
            experts: count,
            first,
            second,
            formula,
            lora: CheckedLora::default(),
            is_unsummed: false,
            workspace_limit: None,
            tensors: PhantomData,
        })
    }

    fn check_experts(&self, name: &str, count: usize) -> Result<()> {
        let experts = self.experts;
        require!(count == experts, "`{name}` has {count} experts, but `w_in` has {experts}");
        Ok(())
    }

    /// Gives each slot a routing weight, of any floating-point type. They have the shape of
    /// `expert_ids`, or without those that of `x` less its last dimension.
    pub fn with_expert_weights(mut self, expert_weights: Tensor<'a>) -> Result<Self> {
        self.weights = Some(self.take_per_slot(("expert_weights", &expert_weights.0))?);
        Ok(self)
    }

    /// The scales of an `x` that is already in the FP8 type of the weights. They are f32, bf16, f16 or
    /// E8M0, and have the shape `[]` or `[1]` for all of `x`, `[T]` or `[T, 1]` for each token, or
    /// `[T, ⌈H / b⌉]` for blocks of b. That is 128, 64 or 32, and no less than the scales of `w_in`
    /// cover along H. `[E, capacity]` stands for `[T]` where `x` has it.
    ///
    /// The result may then be bf16, f16 or f32. The layer rounds to f16 for an f16 one, and else to bf16.
    pub fn with_x_scale(mut self, x_scale: Tensor<'a>) -> Result<Self> {
        let is_fp8 = DType::FP8.contains(&self.x.dtype);
        let Some(of_rows) = self.first.quantized_rows.and_then(|it| it.scales).filter(|_| is_fp8)
        else {
            let rule = format!("`x` is {}, but only an FP8 one takes `x_scale`", self.x.dtype);
            return Err(Error::InvalidType(rule));
        };
        let (named, shape) = (("x_scale", &x_scale.0), self.x_shape());
        self.x_scale = Some(self.validator.token_scales(named, &shape, of_rows.block[1])?);
        Ok(self)
    }

    /// Makes id i name the expert `expert_map[i]`. The map is 1-D, of i32 or i64, and with `x`. An id
    /// that is negative or past its end names an expert elsewhere, and so does an entry that is
    /// negative, or E or more.
    pub fn with_expert_map(mut self, expert_map: Tensor<'a>) -> Result<Self> {
        let Form::Ids { expert_map: map, .. } = &mut self.form else {
            refuse!("`expert_map` needs `expert_ids`, but the rows are sorted already");
        };
        *map = Some(take_expert_map(&mut self.validator, &expert_map.0)?);
        Ok(self)
    }

    /// Makes the result `[T, top_k, H]`: each slot's row times its weight, with no sum. A slot whose
    /// expert is elsewhere gets zeros.
    pub fn unsummed(self) -> Result<Self> {
        let has_ids = matches!(self.form, Form::Ids { .. });
        require!(has_ids, "an unsummed result needs `expert_ids`, but the rows are sorted already");
        Ok(Self { is_unsummed: true, ..self })
    }

    /// Keeps a plan's workspace within so many bytes, in place of the usual bound. A forward pass
    /// with ids that saves nothing works in as few chunks of tokens as fit. Any other pass is
    /// refused if it needs more.
    #[must_use]
    pub fn with_workspace_limit(self, bytes: usize) -> Self {
        Self { workspace_limit: Some(bytes), ..self }
    }

    /// The shape of the result, and of its gradient.
    pub fn result_shape(&self) -> Vec<usize> {
        self.y_shape().to_vec()
    }

    fn y_shape(&self) -> Shape {
        match self.is_unsummed {
            true => [self.tokens, self.top_k, self.first.k].into(),
            false => self.x_shape(),
        }
    }

    fn x_shape(&self) -> Shape {
        match self.form {
            Form::Batched { capacity, .. } => [self.experts, capacity, self.first.k].into(),
            Form::Ids { .. } | Form::Sorted(_) => Shape::from_slice(&[self.tokens, self.first.k]),
        }
    }

    /// The shape of the `saved` tensor, which [`Moe::forward`] writes and [`Moe::backward`] reads. It
    /// has the type of `x`. An adapter of the first GEMM widens it by its rank, rounded up to 64.
    pub fn saved_shape(&self) -> [usize; 2] {
        [self.tokens * self.top_k, self.first.n + self.lora.saved_cols()]
    }

    /// The caller's routing, if it has ids.
    fn slots(&self) -> Option<Slots> {
        let Self { tokens, top_k, experts, weights, .. } = *self;
        let Form::Ids { ids, expert_map } = self.form else { return None };
        Some(Slots { tokens, top_k, experts, ids, expert_map, weights })
    }

    /// The routing weights or their gradient, as tokens x top_k.
    fn take_per_slot(&mut self, named: (&'static str, &View)) -> Result<Typed> {
        let (shape, floats) = (self.x_shape(), &DType::FLOATS);
        match self.form {
            Form::Ids { .. } => {
                take_typed(&mut self.validator, named, floats, [self.tokens, self.top_k])
            }
            Form::Sorted(_) | Form::Batched { .. } => {
                take_column(&mut self.validator, named, floats, &shape[..shape.len() - 1])
            }
        }
    }

    /// One of the type of `x`.
    fn take_like_x(
        &mut self,
        named: (&'static str, &View),
        shape: impl AsRef<[usize]>,
    ) -> Result<Matrix> {
        let dtypes = &self.x.dtype.outputs()[..1];
        Ok(take_typed(&mut self.validator, named, dtypes, shape)?.matrix)
    }

    /// An output of the type of `x`, or f32.
    fn take_rows(&mut self, named: (&'static str, &View), shape: &[usize]) -> Result<Typed> {
        let dtypes = self.x.dtype.outputs();
        take_typed(&mut self.validator, named, dtypes, shape)
    }

    fn take_saved(&mut self, saved: &View) -> Result<Matrix> {
        if DType::FP8.contains(&self.x.dtype) {
            let rule = "FP8 gradients are not supported; to train, pass it unquantised";
            return Err(Error::InvalidType(format!("`x` is {}, but {rule}", self.x.dtype)));
        }
        self.lora.check_differentiable()?;
        self.take_like_x(("saved", saved), self.saved_shape())
    }

    /// Takes the outputs, after all inputs, and checks what both passes share.
    fn take_outputs<T>(
        &mut self,
        options: &Options,
        take: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (inputs, copies) = (self.validator.regions.len(), self.validator.scratch.copies.len());
        let outputs = take(self)?;
        self.validator.scratch.copies[copies..].iter_mut().for_each(|copy| copy.is_output = true);
        output::check_options(options)?;
        require!(options.alpha == 1.0, "`alpha` is {}, but a layer takes only 1", options.alpha);
        require!(
            !(options.keep_tail && self.is_unsummed),
            "`keep_tail` is set, but unsummed slots have no tail; those of experts elsewhere become zeros"
        );
        self.validator.check_overlap(inputs)?;
        Ok(outputs)
    }
}
