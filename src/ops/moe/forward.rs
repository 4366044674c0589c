//! The forward pass: sort, project, activate, project and combine.

use super::Moe;
use super::lora::Rows;
use super::planner::{Planner, Tokens};
use crate::error::require;
use crate::ir::{
    self, ActivationArgs, Format, Matrix, Quantized, Source, Stack, Typed, WHOLE, unweighted,
};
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
        let may_decode = saved.is_none() && !layer.lora.is_given();
        if (may_decode && self.attempt(|planner| planner.decode(y))?)
            || self.forward_with_adapters_apart(y, saved)?
        {
            return Ok(());
        }
        self.route(rows, false);
        let activations = self.activations(saved)?;
        let second = self.adapted(&layer.second, layer.lora.adapters[1], None);
        self.shrink(Rows::sorted(&activations), second.update)?;
        self.project_to_tokens(activations, &second, rows, self.like_y(y, true))
    }

    /// Rows in, the first GEMM and the activation. It returns the second GEMM's operand.
    fn activations(&mut self, saved: Option<Matrix>) -> Result<ir::Operand> {
        let Moe { first, second, formula, x, lora, .. } = self.layer;
        let first = &self.adapted(first, lora.adapters[0], self.saved_shrink(saved));
        let (dtype, x) = (self.layer.dtype, self.like_x(*x));
        let activation =
            ActivationArgs { formula: *formula, width: second.k, hidden: saved, backward: None };
        let (rows, activations) = match first.quantized_rows.zip(second.quantized_rows) {
            Some((format, next)) => {
                let to = self.scratch(second.k, next.element);
                let activations = self.quantized(to, second.k, next);
                (self.quantize_tokens(x, format, (activation, &activations))?, activations)
            }
            None => {
                let activations = self.scratch(second.k, dtype).into();
                let gathered = self.gather_for(x, first, activation)?;
                self.shrink(Rows::gathered(&gathered, x), first.update)?;
                (gathered, activations)
            }
        };
        self.project_and_activate(rows, first, activation, &activations)?;
        Ok(activations)
    }

    /// The chunk's tokens, if they are FP8 and a GEMM can read their scales as they are.
    pub(super) fn quantized_tokens(&self) -> Option<ir::Operand> {
        let ((given, scales), format) =
            (self.layer.x_scale?, self.layer.first.quantized_rows?.scales?);
        let suits =
            given.dtype == format.dtype && [format.block[1], WHOLE].contains(&given.block[1]);
        let scales = Stack { first: self.chunk_of(scales).matrix, group_stride: 0 };
        suits.then(|| ir::Operand::from(self.chunk_of(self.layer.x)).with_scales(format, scales))
    }

    /// The first GEMM's operand. Each token is quantised once, and copied to its rows unless that
    /// GEMM gathers them as fast as it would read those.
    fn quantize_tokens(
        &mut self,
        x: Tokens,
        format: Format,
        (activation, activations): (ActivationArgs, &ir::Operand),
    ) -> Result<ir::Operand> {
        let (first, routing, to) = (&self.layer.first, self.routing, self.rows(format.element));
        let rows = self.quantized(to, first.k, format);
        let (tokens, source) = match self.layer.x_scale {
            // With one slot to a token, quantising gathers at no cost.
            None => {
                ((routing.top_k > 1).then(|| rows.clone()), Source::Tokens(routing, x.typed.matrix))
            }
            Some((format, scales)) => {
                let (elements, scales) = (x.typed, self.chunk_of(scales).matrix);
                let given = Quantized { elements, format, scales };
                (self.quantized_tokens(), Source::QuantizedTokens(routing, given))
            }
        };
        let cycles = |a: &ir::Operand| -> Result<f64> {
            let plain = self.projected(a.clone(), first, Self::any_rows(first.n, self.layer.dtype));
            Ok(self.fused_if_faster(&plain, activation, activations)?.0)
        };
        if let Some(indexed) = tokens.and_then(|tokens| self.indexed(tokens))
            && let gathering = cycles(&indexed)?
            && gathering.is_finite()
            && gathering <= cycles(&rows)?
        {
            if self.layer.x_scale.is_none() {
                self.quantize(Source::Rows(x.typed.matrix, routing.tokens), first.k, &rows);
            }
            return Ok(indexed);
        }
        self.quantize(source, first.k, &rows);
        Ok(rows)
    }
}
