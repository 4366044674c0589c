//! The backward pass. It needs neither the second GEMM's result nor the activations from the forward one:
//! a slot's weight gets `<dy * w_out^T, activations>`, and the activations are made again.

use super::planner::Planner;
use super::{Moe, Projection, take_typed};
use crate::error::require;
use crate::ir::{self, ActivationArgs, AuxKind, BLOCK, Backward, RoutingGradient};
use crate::ops::validator::Role;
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

/// A gradient that has a matrix for each expert: their extent, and the output.
type ByExpert = ([usize; 2], ir::Operand);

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
        self.validator.role = Role::Output;
        let taken = self.validator.per_group(name, &views, 1 + shape.len())?;
        let extent = if let [k, n] = *shape { (k, n) } else { (1, shape[0]) };
        require!(
            taken.groups == experts && taken.extent.is_none_or(|found| found == extent),
            "`{name}` must have shape {shape:?} for each of {experts} experts, but has {:?} for {}",
            taken.extent.map_or([0; 2], <[usize; 2]>::from)[2 - shape.len()..].to_vec(),
            taken.groups
        );
        Ok(Some((extent.into(), taken.operand)))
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
        let (first, second, x) = (self.first.clone(), self.second.clone(), self.x.matrix);
        let hidden = Some(self.take_saved(&saved.0)?);
        let dy = self.take_like_x(("dy", &dy.0), [self.tokens, first.k])?;
        let (inputs, dtype) = (self.validator.regions.len(), self.x.dtype);
        let mut per_token = |name, gradient: Option<TensorMut>, dtypes, cols| {
            let take = |g: TensorMut| {
                take_typed(&mut self.validator, (name, &g.0), dtypes, [self.tokens, cols])
            };
            gradient.map(take).transpose()
        };
        let of_x = per_token("dx", gradients.x, dtype.outputs(), first.k)?;
        let of_weights =
            per_token("d_expert_weights", gradients.expert_weights, &DType::FLOATS, self.top_k)?;
        let of_w_in = self.take_by_expert("dw_in", gradients.w_in, &[first.k, first.n])?;
        let of_w_out = self.take_by_expert("dw_out", gradients.w_out, &[second.k, second.n])?;
        let [bias_in, bias_out] =
            [gradients.bias_in, gradients.bias_out].map(|g| g.map(Operand::One));
        let of_bias_in = self.take_by_expert("d_bias_in", bias_in, &[first.n])?;
        let of_bias_out = self.take_by_expert("d_bias_out", bias_out, &[second.n])?;

        let (formula, adds, width) = (self.formula, options.accumulate, second.k);
        // The rows that `bias_out`'s gradient sums are no narrower than that gradient.
        let widest = of_bias_out.as_ref().map_or(dtype, |(_, gradient)| gradient.dtype());
        let mut planner = Planner::new(self, inputs, widest, options)?;
        let (routing, partials_per_row) = (planner.routing, width.div_ceil(BLOCK));
        let (weighted, of_hidden) =
            (planner.scratch(width, dtype), planner.scratch(first.n, dtype));
        let partials = planner.scratch(partials_per_row, DType::F32).matrix;
        let (weight_of_row, hidden_gradient) = (routing.weight_of_row, of_hidden.matrix);
        let backward = Some(Backward { weight_of_row, hidden_gradient, partials });
        let activation = ActivationArgs { formula, width, hidden, backward };
        let gathered = planner.gather(dy, dtype, false);
        planner.project_and_activate(
            gathered.into(),
            &second.transposed(),
            activation,
            weighted,
        )?;

        if let Some(gradient) = of_weights {
            let work = RoutingGradient {
                permutation: planner.permutation(false),
                partials,
                partials_per_row,
                cols: second.n,
                dy,
                factors: second.bias,
                are_bias: true,
                gradient,
            };
            planner.aux(AuxKind::RoutingGradient(work));
        }
        if let Some(to) = of_w_out {
            planner.gradient(Some(weighted), gathered, to, adds);
        }
        if let Some(to) = of_bias_out {
            let rows = planner.gather(dy, widest, true);
            planner.gradient(None, rows, to, adds);
        }
        if let Some(to) = of_w_in {
            let rows = planner.gather(x, dtype, false);
            planner.gradient(Some(rows), of_hidden, to, adds);
        }
        if let Some(to) = of_bias_in {
            planner.gradient(None, of_hidden, to, adds);
        }
        if let Some(tokens) = of_x {
            let rows = planner.rows(dtype);
            planner.multiply(planner.projected(of_hidden.into(), &first.transposed(), rows));
            planner.combine(rows, tokens, false);
        }
        planner.finish()
    }
}
