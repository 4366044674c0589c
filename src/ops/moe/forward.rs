//! The forward pass: sort, project, activate, project and combine.

use super::Moe;
use super::planner::Planner;
use crate::error::require;
use crate::ir::{self, ActivationArgs, Matrix, Quantized, Source, Typed, unweighted};
use crate::{DType, Options, Plan, Result, TensorMut};

impl<'a> Moe<'a> {
    /// Writes the layer's result to `y` of [`Moe::result_shape`], which has the type of `x` or is f32.
    ///
    /// To train, pass `saved`, of [`Moe::saved_shape`]. It receives the result of the first GEMM, in an order
    /// of its own and with no row for a slot whose expert is elsewhere. Without it, many tokens go
    /// through the layer in chunks, which bounds the workspace.
    pub fn forward(
        mut self,
        y: TensorMut<'a>,
        saved: Option<TensorMut<'a>>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        require!(!options.accumulate, "`accumulate` is set, but only a layer's gradients take it");
        if DType::FP8.contains(&self.x.dtype) {
            require!(self.x_scale.is_some(), "`x` is {}, so it needs `x_scale`", self.x.dtype);
            self.dtype = if y.dtype() == DType::F16 { DType::F16 } else { DType::Bf16 };
        }
        let (y, saved) = self.take_outputs(options, |layer| {
            let y = layer.take_rows(("y", &y.0), &layer.y_shape())?;
            Ok((y, saved.map(|saved| layer.take_saved(&saved.0)).transpose()?))
        })?;
        self.plan(options, saved.is_none(), |planner| planner.forward(y, saved))
    }
}

impl Planner<'_> {
    /// The steps of the current chunk. `y` is the whole layer's.
    fn forward(&mut self, y: Typed, saved: Option<Matrix>) -> Result<()> {
        let (layer, rows) = (self.layer, unweighted(self.layer.dtype));
        self.route(rows);
        let activations = self.activations(saved)?;
        self.project_to_tokens(activations, &layer.second, rows, self.like_y(y, true));
        Ok(())
    }

    /// Rows in, the first GEMM and the activation. It returns the second GEMM's operand.
    fn activations(&mut self, saved: Option<Matrix>) -> Result<ir::Operand> {
        let Moe { first, second, formula, x, .. } = self.layer;
        let (routing, dtype, x) = (self.routing, self.layer.dtype, self.like_x(*x));
        let activation =
            ActivationArgs { formula: *formula, width: second.k, hidden: saved, backward: None };
        if let Some((format, next)) = first.quantized_rows.zip(second.quantized_rows) {
            let hidden = self.scratch(first.n, dtype);
            let tokens = match self.layer.x_scale {
                None => Source::Tokens(routing, x.typed.matrix),
                Some((format, scales)) => {
                    let (elements, scales) = (x.typed, self.chunk_of(scales).matrix);
                    Source::QuantizedTokens(routing, Quantized { elements, format, scales })
                }
            };
            let quantized = self.quantize(tokens, first.k, format, Self::rows);
            self.multiply(self.projected(quantized, first, hidden));
            let activation = ActivationArgs { hidden: Some(hidden.matrix), ..activation };
            let to = |planner: &mut Self, dtype| planner.scratch(second.k, dtype);
            return Ok(self.quantize(Source::Activations(routing, activation), second.k, next, to));
        }
        let activations = self.scratch(second.k, dtype);
        let gathered = self.gather_for(first, x)?;
        self.project_and_activate(gathered, first, activation, activations)?;
        Ok(activations.into())
    }
}
