//! The backward pass. It needs neither the second GEMM's result nor the activations from the forward one:
//! a slot's weight gets `<dy * w_out^T, activations>`, and the activations are made again.

use super::lora::{Adapter, Factor, Rows};
use super::planner::Planner;
use super::{Moe, Projection};
use crate::error::require;
use crate::ir::{self, ActivationArgs, AuxKind, BLOCK, Backward, Matrix};
use crate::ir::{RoutingGradient, Typed};
use crate::ops::validator::Role;
use crate::{DType, Operand, Options, Plan, Result, Tensor, TensorMut};

/// Where [`Moe::backward`] writes the gradients that are wanted. Each has the shape of its input,
/// and the type of `x` or f32. Start from [`MoeGradients::default`] and set fields.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct MoeGradients<'a> {
    /// Of the tokens.
    pub x: Option<TensorMut<'a>>,
    /// It may have any floating-point type, and needs a layer that has routing weights.
    pub expert_weights: Option<TensorMut<'a>>,
    /// A stack or a list, whichever `w_in` is.
    pub w_in: Option<Operand<TensorMut<'a>>>,
    /// Likewise.
    pub w_out: Option<Operand<TensorMut<'a>>>,
    /// `[E, I]`, or `[E, 2I]` with a gate.
    pub bias_in: Option<TensorMut<'a>>,
    /// `[E, H]`.
    pub bias_out: Option<TensorMut<'a>>,
    /// Of A and of B, for a layer that has [`Lora::factors_in`](super::Lora::factors_in).
    pub lora_in: [Option<TensorMut<'a>>; 2],
    /// Likewise.
    pub lora_out: [Option<TensorMut<'a>>; 2],
}

/// A gradient that has a matrix for each expert: their extent, and the output.
type ByExpert = ([usize; 2], ir::Operand);

/// The gradients that are wanted, checked.
struct Outputs {
    x: Option<Typed>,
    expert_weights: Option<Typed>,
    w_in: Option<ByExpert>,
    w_out: Option<ByExpert>,
    bias_in: Option<ByExpert>,
    bias_out: Option<ByExpert>,
    lora_in: [Option<Factor>; 2],
    lora_out: [Option<Factor>; 2],
}

impl Projection {
    fn transposed(&self) -> Self {
        Self::plain(self.weights.clone().transposed(), self.n, self.k)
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

    fn take_gradients(&mut self, gradients: MoeGradients<'a>) -> Result<Outputs> {
        require!(
            gradients.expert_weights.is_none() || self.weights.is_some(),
            "`d_expert_weights` is wanted, but the layer has no `expert_weights`"
        );
        for (name, projection, is_wanted) in [
            ("w_in", &self.first, gradients.w_in.is_some()),
            ("w_out", &self.second, gradients.w_out.is_some()),
        ] {
            require!(
                !is_wanted || projection.weights.format.scales.is_none(),
                "`d{name}` is wanted, but `{name}` is quantised; 4-bit and FP8 gradients are not supported"
            );
        }
        let [first, second] = [&self.first, &self.second].map(|it| [it.k, it.n]);
        let [bias_in, bias_out] =
            [gradients.bias_in, gradients.bias_out].map(|g| g.map(Operand::One));
        Ok(Outputs {
            x: gradients.x.map(|g| self.take_rows(("dx", &g.0), &self.x_shape())).transpose()?,
            expert_weights: (gradients.expert_weights)
                .map(|g| self.take_per_slot(("d_expert_weights", &g.0)))
                .transpose()?,
            w_in: self.take_by_expert("dw_in", gradients.w_in, &first)?,
            w_out: self.take_by_expert("dw_out", gradients.w_out, &second)?,
            bias_in: self.take_by_expert("d_bias_in", bias_in, &first[1..])?,
            bias_out: self.take_by_expert("d_bias_out", bias_out, &second[1..])?,
            lora_in: self.take_factor_gradients(0, gradients.lora_in)?,
            lora_out: self.take_factor_gradients(1, gradients.lora_out)?,
        })
    }

    /// Writes `gradients`, from that of the result in the type of `x`. `saved` is what
    /// [`Moe::forward`] left for the same inputs.
    ///
    /// An expert with no rows gets zeros. With `accumulate`, the gradients of the experts' weights,
    /// biases and factors are added to what is there.
    ///
    /// Quantised weights, FP8 ones too, get no gradient, and the others go through the values that they
    /// stand for. Only the gradients of `w_in` and of its adapter's A read `x`.
    pub fn backward(
        mut self,
        dy: Tensor<'a>,
        saved: Tensor<'a>,
        gradients: MoeGradients<'a>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let saved = self.take_saved(&saved.0)?;
        let dy = self.take_like_x(("dy", &dy.0), self.y_shape())?.typed(self.x.dtype);
        let to = self.take_outputs(options, |layer| layer.take_gradients(gradients))?;
        // A weight gradient sums over all rows, so the tokens stay together.
        self.plan(options, false, |planner| planner.backward(dy, saved, &to, options.accumulate))
    }
}

impl Planner<'_> {
    fn bias_out_gradient(&mut self, dy: Typed, to: &Outputs, adds: bool) {
        let Some(to) = to.bias_out.clone() else { return };
        let rows = self.gather(self.like_y(dy, true), to.1.dtype());
        self.multiply(self.gradient(None, rows.into(), to, adds));
    }

    fn backward(&mut self, dy: Typed, saved: Matrix, to: &Outputs, adds: bool) -> Result<()> {
        let Moe { first, second, formula, x, .. } = self.layer;
        let (dtype, width) = (x.dtype, second.k);
        // The rows that `bias_out`'s gradient sums are no narrower than that gradient.
        let widest = to.bias_out.as_ref().map_or(dtype, |(_, gradient)| gradient.dtype());
        self.route(widest, true);
        if let Outputs {
            x: None,
            expert_weights: None,
            w_in: None,
            w_out: None,
            bias_in: None,
            lora_in: [None, None],
            lora_out: [None, None],
            ..
        } = to
        {
            self.bias_out_gradient(dy, to, adds);
            return Ok(());
        }
        let (unweighted_dy, partials_per_row) = (self.like_y(dy, false), width.div_ceil(BLOCK));
        let weighted = match to.w_out.is_some() || to.lora_out.iter().any(Option::is_some) {
            true => self.scratch(width, dtype),
            false => Self::unwritten(width, dtype),
        };
        let of_hidden = self.scratch(first.n, dtype);
        let partials = self.scratch(partials_per_row, DType::F32).matrix;
        let (weight_of_row, hidden_gradient) = (self.routing.weight_of_row, of_hidden.matrix);
        let backward = Some(Backward { weight_of_row, hidden_gradient, partials });
        let activation = ActivationArgs { formula: *formula, width, hidden: Some(saved), backward };
        let [lora_in, lora_out] = self.layer.lora.adapters.map(|it| it.map(Adapter::transposed));
        let projection = self.adapted(&second.transposed(), lora_out, None);
        let dy_rows = self.gather_for(unweighted_dy, &projection, activation)?;
        let of_result = Rows::gathered(&dy_rows, unweighted_dy);
        self.shrink(of_result, projection.update)?;
        self.project_and_activate(dy_rows.clone(), &projection, activation, &weighted.into())?;
        let rows = [Rows::Sorted(weighted), of_result];
        self.factor_gradients(projection.update, (rows, None), to.lora_out, adds)?;

        if let Some(gradient) = to.expert_weights {
            self.aux(AuxKind::RoutingGradient(RoutingGradient {
                permutation: unweighted_dy.permutation,
                partials,
                partials_per_row,
                cols: second.n,
                dy: dy.matrix,
                factors: second.bias,
                are_bias: true,
                gradient,
            }));
        }
        if let Some(to) = &to.w_out {
            let of =
                |planner: &Self, dy| planner.gradient(Some(weighted.into()), dy, to.clone(), adds);
            if dy_rows.row_index.is_some() {
                self.multiply_tokens(unweighted_dy, of)?;
            } else {
                self.multiply(of(self, dy_rows));
            }
        }
        self.bias_out_gradient(dy, to, adds);
        if let Some(to) = &to.w_in {
            let of =
                |planner: &Self, x| planner.gradient(Some(x), of_hidden.into(), to.clone(), adds);
            self.multiply_tokens(self.like_x(*x), of)?;
        }
        if let Some(to) = to.bias_in.clone() {
            self.multiply(self.gradient(None, of_hidden.into(), to, adds));
        }
        let is_needed = to.x.is_some() || to.lora_in.iter().any(Option::is_some);
        let projection = self.adapted(&first.transposed(), lora_in.filter(|_| is_needed), None);
        let rows = [Rows::Of(self.like_x(*x)), Rows::Sorted(of_hidden)];
        self.shrink(rows[1], projection.update)?;
        let shrunk = self.saved_shrink(Some(saved));
        self.factor_gradients(projection.update, (rows, shrunk), to.lora_in, adds)?;
        if let Some(dx) = to.x {
            self.project_to_tokens(of_hidden.into(), &projection, dtype, self.like_x(dx))?;
        }
        Ok(())
    }
}
