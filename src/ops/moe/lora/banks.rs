//! The forward pass in which adapters add to each GEMM's stored result. That serves banks, whose
//! shrinks and expands are segments with an id for each row, and GEMMs that quantise their rows.

use super::{Adapter, Factor, Rows};
use crate::ir::{ActivationArgs, AdapterIds, Adapters, AuxKind, Epilogue, Form, Gemm, Geometry};
use crate::ir::{Layout, Matrix, Offsets, Shape, Source, Table, Typed, unweighted};
use crate::ops::moe::Projection;
use crate::ops::moe::planner::Planner;
use crate::{RankDim, Result};

/// Up to so many rows, sorting them by their factors takes longer than reading some factors twice.
const MOST_UNGROUPED_ROWS: usize = 2048;

impl Planner<'_> {
    /// Plans the chunk in that way if it has such adapters, and returns whether it has.
    pub fn forward_with_adapters_apart(&mut self, y: Typed, saved: Option<Matrix>) -> Result<bool> {
        let (layer, lora) = (self.layer, &self.layer.lora);
        if !lora.is_given() || (lora.ids.is_none() && layer.first.quantized_rows.is_none()) {
            return Ok(false);
        }
        let (first, second, dtype) = (&layer.first, &layer.second, layer.dtype);
        self.route(unweighted(dtype), false);
        let (routing, ids) = (self.routing, lora.ids.map(|ids| self.find_adapters(ids)));
        let rows = self.gather(self.like_x(layer.x), dtype);
        let hidden = saved.map_or_else(|| self.scratch(first.n, dtype), |it| it.typed(dtype));
        let shrunk = self.saved_shrink(saved);
        self.project_apart(rows, (first, lora.adapters[0], shrunk), ids, hidden)?;

        let (formula, hidden) = (layer.formula, Some(hidden.matrix));
        let activation = ActivationArgs { formula, width: second.k, hidden, backward: None };
        let activated = self.scratch(second.k, dtype);
        let activations = activated.matrix;
        self.aux(AuxKind::Activate { routing, activation, gradient: None, activations });

        let rows = self.rows(unweighted(dtype));
        self.project_apart(activated, (second, lora.adapters[1], None), ids, rows)?;
        self.combine(rows, self.like_y(y, true));
        Ok(true)
    }

    fn find_adapters(&mut self, ids: Typed) -> AdapterIds {
        let mut given = self.layer.lora.adapters.iter().flatten();
        let adapters = given.next().map_or(0, |adapter| adapter.a.shape[0]);
        let (routing, ids) = (self.routing, self.chunk_of(ids));
        let [adapter_of_row, matrix_of_row] =
            [(); 2].map(|()| self.reserve(|it| it.words(routing.slots())));
        let ids = AdapterIds { routing, ids, adapters, adapter_of_row, matrix_of_row };
        self.aux(AuxKind::AdapterIds(ids));
        ids
    }

    fn project_apart(
        &mut self,
        rows: Typed,
        (projection, adapter, shrunk): (&Projection, Option<Adapter>, Option<Typed>),
        ids: Option<AdapterIds>,
        d: Typed,
    ) -> Result<()> {
        let mut a = rows.into();
        if let Some(format) = projection.quantized_rows {
            let to = self.scratch(projection.k, format.element);
            a = self.quantized(to, projection.k, format);
            self.quantize(Source::Rows(rows.matrix, self.routing.slots()), projection.k, &a);
        }
        let Some(ids) = ids else {
            let adapted = self.adapted(projection, adapter, shrunk);
            self.shrink(Rows::Sorted(rows), adapted.update)?;
            return self.multiply_adapted(self.projected(a, &adapted, d));
        };
        self.multiply(self.projected(a, projection, d));
        if let Some(adapter) = adapter.filter(|it| it.rank() > 0 && ids.adapters > 0) {
            self.add_from_bank(rows, adapter, &ids, d);
        }
        Ok(())
    }

    fn add_from_bank(&mut self, rows: Typed, adapter: Adapter, ids: &AdapterIds, d: Typed) {
        let [a, b] = [(adapter.a, Layout::ColumnMajor), (adapter.b, Layout::RowMajor)].map(
            |(factor, layout)| match factor.as_stack() {
                Some(_) if factor.bank.dtype == rows.dtype => factor,
                _ => self.converted(factor, layout),
            },
        );
        let shrunk = self.scratch(adapter.rank(), rows.dtype);
        let shrinking = self.segments(a, ids);
        // An expand that has the shrink's segments need not find them again.
        let expanding = match a.shape[1] == b.shape[1] {
            true => Adapters { is_grouped: true, ..shrinking.clone() },
            false => self.segments(b, ids),
        };
        let scaling = Epilogue { alpha: adapter.scale, keep_tail: true, ..Epilogue::default() };
        let adding = Epilogue { accumulate: true, ..Epilogue::default() };
        self.multiply(self.segmented([rows, shrunk], a, shrinking, scaling));
        self.multiply(self.segmented([shrunk, d], b, expanding, adding));
    }

    fn segments(&mut self, factor: Factor, ids: &AdapterIds) -> Adapters {
        let ([adapters, experts, ..], rows) = (factor.shape, self.routing.slots());
        let count = adapters * experts;
        let sorts =
            !self.layer.validator.device().is_cpu() && rows > MOST_UNGROUPED_ROWS.min(2 * count);
        Adapters {
            count,
            ids: Table::Scratch(if experts == 1 { ids.adapter_of_row } else { ids.matrix_of_row }),
            has_ids_per_row: true,
            ranks: Table::Absent,
            scales: Table::Absent,
            rank_dim: RankDim::N,
            grouping: sorts.then(|| self.reserve(|it| it.words(count + 1 + rows))),
            is_grouped: false,
        }
    }

    fn segmented(&self, [a, d]: [Typed; 2], b: Factor, by: Adapters, epilogue: Epilogue) -> Gemm {
        let ([.., k, n], m) = (b.shape, self.routing.slots());
        let groups = (by.grouping.map_or(m, |_| by.count), Offsets::None);
        let geometry = Geometry::new(Form::RaggedRows, groups, Shape { m, n, k });
        let mut gemm = Gemm::new(geometry, [a.into(), b.operand(), d.into()], epilogue, self.hints);
        // The hint is for an expert's rows, and not for a segment's.
        gemm.hints.rows_hint = None;
        Gemm { adapters: Some(by), ..gemm }
    }
}
