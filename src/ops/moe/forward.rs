//! The forward pass: sort, project, activate, project and combine.

use super::planner::Planner;
use super::{Moe, take_typed};
use crate::error::require;
use crate::ir::{ActivationArgs, Source, unweighted};
use crate::{Options, Plan, Result, TensorMut};

impl<'a> Moe<'a> {
    /// Writes the layer's result to `y` of `[T, H]`, which has the type of `x` or is f32.
    ///
    /// To train, pass `saved`, of [`Moe::saved_shape`]. It receives the result of the first GEMM, in an order
    /// of its own and with no row for a slot whose expert is elsewhere.
    pub fn forward(
        mut self,
        y: TensorMut<'a>,
        saved: Option<TensorMut<'a>>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        require!(!options.accumulate, "`accumulate` is set, but only a layer's gradients take it");
        let (inputs, dtype) = (self.validator.regions.len(), self.x.dtype);
        let (first, second, x) = (self.first.clone(), self.second.clone(), self.x.matrix);
        let tokens =
            take_typed(&mut self.validator, ("y", &y.0), dtype.outputs(), [self.tokens, first.k])?;
        let hidden = saved.map(|saved| self.take_saved(&saved.0)).transpose()?;
        let activation =
            ActivationArgs { formula: self.formula, width: second.k, hidden, backward: None };

        let mut planner = Planner::new(self, inputs, unweighted(dtype), options)?;
        let (routing, rows) = (planner.routing, planner.rows(unweighted(dtype)));
        let activations = if let Some(format) = first.quantized_rows {
            let hidden = planner.scratch(first.n, dtype);
            let quantized = planner.quantize(Source::Tokens(routing, x), first.k, format);
            planner.multiply(planner.projected(quantized, &first, hidden));
            let activation = ActivationArgs { hidden: Some(hidden.matrix), ..activation };
            planner.quantize(Source::Activations(routing, activation), second.k, format)
        } else {
            let activations = planner.scratch(second.k, dtype);
            let gathered = planner.gather_for(&first, x)?;
            planner.project_and_activate(gathered, &first, activation, activations)?;
            activations.into()
        };
        planner.multiply(planner.projected(activations, &second, rows));
        planner.combine(rows, tokens, true);
        planner.finish()
    }
}
