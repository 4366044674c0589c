//! The backward pass. It needs neither the second product nor the activations from the forward one:
//! a slot's weight gets `<dy * w_out^T, activations>`, and the activations are made again.

use super::planner::Planner;
use super::{Moe, Projection, take_typed};
use crate::error::require;
use crate::problem::intake::Role;
use crate::problem::product::common_dtype;
use crate::problem::{Activating, Derivative, Placement, Sweep, scales::BLOCK};
use crate::{DType, Operand, Options, Plan, Result, Tensor, TensorMut};

/// Where [`Moe::backward`] writes the gradients that are wanted. Each has the shape of its input,
/// and the type of `x` or f32. Start from [`MoeGradients::default`] and set fields.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct MoeGradients<'a> {
    /// Of the tokens.
    pub x: Option<TensorMut<'a>>,
    /// It may have any floating-point type.
    pub expert_weights: Option<TensorMut<'a>>,
    /// A stack or a list, whichever `w_in` is.
    pub w_in: Option<Operand<TensorMut<'a>>>,
    /// Likewise.
    pub w_out: Option<Operand<TensorMut<'a>>>,
    /// `[E, I]`, or `[E, 2I]` with a gate.
    pub bias_in: Option<TensorMut<'a>>,
    /// `[E, H]`.
    pub bias_out: Option<TensorMut<'a>>,
}

/// A gradient that has a matrix for each expert: their extent, their place and their type.
type ByExpert = ([usize; 2], Placement, DType);

impl Projection {
    fn transposed(&self) -> Self {
        let weights = self.weights.clone().transposed();
        Self { weights, k: self.n, n: self.k, bias: None, ..*self }
    }
}

impl<'a> Moe<'a> {
    /// `shape` is that of one expert's part.
    fn take_by_expert(
        &mut self,
        name: &'static str,
        gradient: Option<Operand<TensorMut<'a>>>,
        shape: &[usize],
    ) -> Result<Option<ByExpert>> {
        let Some(gradient) = gradient else { return Ok(None) };
        let (views, experts) = (gradient.map(|tensor| tensor.0), self.experts);
        self.intake.role = Role::Output;
        let taken = self.intake.per_group(name, &views, 1 + shape.len())?;
        let extent = if let [k, n] = *shape { (k, n) } else { (1, shape[0]) };
        require!(
            taken.groups == experts && taken.extent.is_none_or(|found| found == extent),
            "`{name}` must have shape {shape:?} for each of {experts} experts, but has {:?} for {}",
            taken.extent.map_or([0; 2], <[usize; 2]>::from)[2 - shape.len()..].to_vec(),
            taken.groups
        );
        let dtype = common_dtype(name, &views)?.unwrap_or(self.dtype());
        Ok(Some((extent.into(), taken.placement, dtype)))
    }

    /// Writes `gradients`, from that of the result in the type of `x`. `saved` is what
    /// [`Moe::forward`] left for the same inputs.
    ///
    /// An expert with no rows gets zeros. With `accumulate`, the gradients of the experts' weights
    /// and biases are added to what is there.
    pub fn backward(
        mut self,
        dy: Tensor<'a>,
        saved: Tensor<'a>,
        gradients: MoeGradients<'a>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let (first, second, x, ids) = (self.first.clone(), self.second.clone(), self.x, self.ids);
        let hidden = Some(self.take_saved(&saved.0)?);
        let dy = self.take_like_x(("dy", &dy.0), [self.tokens, first.k])?;
        let (inputs, outputs) = (self.intake.regions.len(), self.dtype().outputs());
        let mut per_token = |name, gradient: Option<TensorMut>, dtypes, cols| {
            let take = |g: TensorMut| {
                take_typed(&mut self.intake, (name, &g.0), dtypes, [self.tokens, cols])
            };
            gradient.map(take).transpose()
        };
        let of_x = per_token("dx", gradients.x, outputs, first.k)?;
        let of_weights =
            per_token("d_expert_weights", gradients.expert_weights, &DType::FLOATS, self.top_k)?;
        let of_w_in = self.take_by_expert("dw_in", gradients.w_in, &[first.k, first.n])?;
        let of_w_out = self.take_by_expert("dw_out", gradients.w_out, &[second.k, second.n])?;
        let [bias_in, bias_out] =
            [gradients.bias_in, gradients.bias_out].map(|g| g.map(Operand::One));
        let of_bias_in = self.take_by_expert("d_bias_in", bias_in, &[first.n])?;
        let of_bias_out = self.take_by_expert("d_bias_out", bias_out, &[second.n])?;

        let (formula, adds) = (self.formula, options.accumulate);
        // The rows that `bias_out`'s gradient sums are no narrower than that gradient.
        let widest = of_bias_out.as_ref().map_or(self.dtype(), |(_, _, dtype)| *dtype);
        let mut planner = Planner::new(self, inputs, widest, options)?;
        let (routing, dtype, width) = (planner.routing, planner.dtype, second.k);
        let (weighted, hidden_gradient) =
            (planner.scratch(width, dtype), planner.scratch(first.n, dtype));
        let dots = planner.scratch(width.div_ceil(BLOCK), DType::F32);
        let backward =
            Some(Derivative { weight_of_row: routing.weight_of_row, hidden_gradient, dots });
        let activating = Activating { formula, width, hidden, backward };
        let gathered = planner.gather(dy);
        planner.project_and_activate(
            gathered.matrix,
            &second.transposed(),
            activating,
            weighted,
        )?;

        if let Some(to) = of_weights {
            let bias = second.bias;
            planner.sweep(second.n, Sweep::Score { routing, activating, ids, dy, bias, to });
        }
        if let Some(to) = of_w_out {
            planner.multiply(planner.summed(Some(weighted), gathered, to, adds));
        }
        if let Some(sums) = of_bias_out {
            let rows = planner.gather_as(dy, widest, true);
            planner.multiply(planner.summed(None, rows, sums, adds));
        }
        if let Some(to) = of_w_in {
            let rows = planner.gather(x).matrix;
            planner.multiply(planner.summed(Some(rows), planner.plain(hidden_gradient), to, adds));
        }
        if let Some(sums) = of_bias_in {
            planner.multiply(planner.summed(None, planner.plain(hidden_gradient), sums, adds));
        }
        if let Some(to) = of_x {
            let from = planner.rows(dtype);
            planner.multiply(planner.projected(hidden_gradient, &first.transposed(), from));
            planner.sweep(first.k, Sweep::Combine { routing, from, to, is_weighted: false });
        }
        planner.finish()
    }
}
