//! The forward pass of a few tokens, in two slot GEMMs with no sort, gather or combine.

use super::planner::Planner;
use super::{Moe, Projection};
use crate::Result;
use crate::ir::{self, ActivationArgs, Epilogue, Gemm, Geometry, Offsets, Operation, Routing};
use crate::ir::{STREAM_K_MOST_SLOTS, SlotRows, Slots, Source, Typed, unweighted};
use crate::select;

impl Planner<'_> {
    /// Plans the chunk in that way, and returns whether that is possible and faster than sorting.
    pub(super) fn decode(&mut self, y: Typed) -> Result<bool> {
        let Moe { first, second, formula, x, x_scale, dtype, .. } = self.layer;
        let Some(slots @ Slots { tokens, top_k, experts, .. }) = self.slots() else {
            return Ok(false);
        };
        let is_possible = (1..=STREAM_K_MOST_SLOTS).contains(&(tokens * top_k))
            && experts.min(first.k).min(second.k) > 0
            && !self.layer.is_unsummed
            && self.has_kernel(|kernel| kernel.operation == Operation::SlotGemm);
        if !is_possible {
            return Ok(false);
        }
        self.routing = Routing { tokens, top_k, experts, ..Routing::default() };
        let activation =
            ActivationArgs { formula: *formula, width: second.k, hidden: None, backward: None };
        let activations = self.scratch(second.k, *dtype);
        let on_slots = |planner: &Self, a, projection, activation, d| {
            let Gemm { geometry, a, b, d, epilogue, hints, .. } =
                planner.projected(a, projection, d);
            let geometry = Geometry { offsets: Offsets::None, ..geometry };
            let gemm = Gemm::new(geometry, [a, b, d], Epilogue { activation, ..epilogue }, hints);
            Gemm { slots: Some(SlotRows { slots, quantizes: false }), ..gemm }
        };
        let up = |planner: &Self, a| on_slots(planner, a, first, Some(activation), activations);
        let down = |planner: &Self, a| on_slots(planner, a, second, None, planner.chunk_of(y));
        let cycles = match (x_scale, self.quantized_tokens()) {
            (None, _) => self.quantize_and_multiply((self.chunk_of(*x), tokens), first, up)?,
            (Some(_), Some(quantized)) => self.multiply_and_count(up(self, quantized))?,
            (Some(_), None) => return Ok(false),
        } + self.quantize_and_multiply((activations, tokens * top_k), second, down)?;
        Ok(cycles.is_finite() && cycles < self.cycles_with_a_sort()?)
    }

    fn launch_cycles(&self) -> f64 {
        select::aux_cycles(0.0, &self.hints, self.device())
    }

    fn multiply_and_count(&mut self, gemm: Gemm) -> Result<f64> {
        let cycles = self.cycles(&gemm)?;
        self.multiply(gemm);
        Ok(cycles)
    }

    /// Adds the slot GEMM of so many rows of `a`, and returns its cycles. If the projection needs
    /// them quantised, it does that too, or else an auxiliary kernel comes first.
    fn quantize_and_multiply(
        &mut self,
        (a, rows): (Typed, usize),
        projection: &Projection,
        describe: impl Fn(&Self, ir::Operand) -> Gemm,
    ) -> Result<f64> {
        let mut gemm = describe(self, a.into());
        let Some(format) = projection.quantized_rows else { return self.multiply_and_count(gemm) };
        gemm.a.format = format;
        gemm.slots = gemm.slots.map(|rows| SlotRows { quantizes: true, ..rows });
        if self.cycles(&gemm)?.is_finite() {
            return self.multiply_and_count(gemm);
        }
        let to = self.scratch(projection.k, format.element);
        let quantized = self.quantized(to, projection.k, format);
        self.quantize(Source::Rows(a.matrix, rows), projection.k, &quantized);
        Ok(self.launch_cycles() + self.multiply_and_count(describe(self, quantized))?)
    }

    /// Two plain GEMMs, and the sort, the gather, the activation and the combine. With so few rows
    /// those four cost only their launches.
    fn cycles_with_a_sort(&self) -> Result<f64> {
        let &Moe { ref first, ref second, dtype, .. } = self.layer;
        let mut cycles = 4.0 * self.launch_cycles();
        for (projection, result) in [(first, dtype), (second, unweighted(dtype))] {
            let mut a = ir::Operand::from(Self::any_rows(projection.k, dtype));
            a.format = projection.quantized_rows.unwrap_or(a.format);
            cycles +=
                self.cycles(&self.projected(a, projection, Self::any_rows(projection.n, result)))?;
        }
        Ok(cycles)
    }
}
