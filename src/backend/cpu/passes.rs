//! The sweeps of an expert layer, a row at a time on rayon's threads. They allocate nothing: a row
//! goes through the stack a block at a time.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::activation::{Activated, activate};
use super::elements::Elements;
use crate::fp8::Format;
use crate::problem::{Activating, BLOCK, Gating, Matrix, Pass, Routing, Source, Sweep, Typed};
use crate::{DType, Scaling};

/// Made only by `run`, whose caller keeps the pass's memory alive.
struct Work<'a> {
    pass: &'a Pass,
    workspace: usize,
}

struct Tables {
    bounds: Elements,
    row_of_slot: Elements,
    token_of_row: Elements,
    weight_of_row: Elements,
}

fn each(count: usize, work: impl Fn(usize) + Send + Sync) {
    (0..count).into_par_iter().for_each(work);
}

/// The columns of each block of a row.
fn blocks(cols: usize) -> impl Iterator<Item = Range<usize>> {
    (0..cols).step_by(BLOCK).map(move |first| first..cols.min(first + BLOCK))
}

/// NaN is larger than any other.
fn largest_magnitude(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
}

impl Tables {
    fn live_rows(&self, routing: &Routing) -> usize {
        self.bounds.integer(routing.experts, 0) as usize
    }

    fn row(&self, slot: usize) -> Option<usize> {
        self.row_of_slot.integer(slot, 0).try_into().ok()
    }

    fn token(&self, row: usize) -> usize {
        self.token_of_row.integer(row, 0) as usize
    }

    fn weight_if(&self, is_weighted: bool, row: usize) -> f32 {
        if is_weighted { self.weight_of_row.get(row, 0) } else { 1.0 }
    }
}

impl Activating {
    /// The columns of `hidden` that have an activation's gate and its up.
    pub(crate) fn places(&self, col: usize) -> (usize, Option<usize>) {
        match self.formula.gating {
            Gating::Ungated => (col, None),
            Gating::Halves => (col, Some(self.width + col)),
            Gating::Interleaved => (2 * col, Some(2 * col + 1)),
        }
    }
}

impl Work<'_> {
    fn typed(&self, typed: Typed) -> Elements {
        // SAFETY: the promise of `run`. Each sweep stays within the pass's extents, and gives a
        // row of an output to one thread.
        unsafe { Elements::new(typed, self.workspace) }
    }

    fn of(&self, matrix: Matrix, dtype: DType) -> Elements {
        self.typed(Typed { matrix, dtype })
    }

    fn plain(&self, matrix: Matrix) -> Elements {
        self.of(matrix, self.pass.dtype)
    }

    fn tables(&self, routing: &Routing) -> Tables {
        let table = |offset, dtype| self.of(Matrix::staged_column(offset), dtype);
        Tables {
            bounds: table(routing.bounds, DType::I32),
            row_of_slot: table(routing.row_of_slot, DType::I32),
            token_of_row: table(routing.token_of_row, DType::I32),
            weight_of_row: table(routing.weight_of_row, DType::F32),
        }
    }

    fn route(&self, routing: &Routing, ids: Elements, weights: Elements, counts: Elements) {
        let (tables, top_k) = (self.tables(routing), routing.top_k);
        let expert = |slot: usize| {
            let id = usize::try_from(ids.integer(slot / top_k, slot % top_k));
            id.ok().filter(|&id| id < routing.experts)
        };
        let take_next = |id: usize| {
            let next = counts.integer(id, 0) as i32;
            counts.set_integer(id, 0, next + 1);
            next
        };
        (0..routing.experts).for_each(|id| counts.set_integer(id, 0, 0));
        (0..routing.slots()).filter_map(expert).for_each(|id| _ = take_next(id));
        // Each expert's count becomes its first row.
        let mut end = 0;
        tables.bounds.set_integer(0, 0, end);
        for id in 0..routing.experts {
            let start = end;
            end += counts.integer(id, 0) as i32;
            counts.set_integer(id, 0, start);
            tables.bounds.set_integer(id + 1, 0, end);
        }
        for slot in 0..routing.slots() {
            let row = expert(slot).map_or(-1, take_next);
            tables.row_of_slot.set_integer(slot, 0, row);
            if row >= 0 {
                tables.token_of_row.set_integer(row as usize, 0, (slot / top_k) as i32);
                tables.weight_of_row.set(row as usize, 0, weights.get(slot / top_k, slot % top_k));
            }
        }
    }

    fn activated(&self, activating: &Activating, row: usize, col: usize) -> Activated {
        let hidden = self.plain(activating.hidden.expect("a pass reads it"));
        let (gate, up) = activating.places(col);
        activate(
            &activating.formula,
            hidden.get(row, gate),
            up.map_or(0.0, |up| hidden.get(row, up)),
        )
    }

    fn activate_row(
        &self,
        activating: &Activating,
        gradient: Option<Typed>,
        activations: Elements,
        row: usize,
    ) {
        let (cols, activated) = (self.pass.cols, |col| self.activated(activating, row, col));
        let Some((backward, gradients)) = activating.backward.zip(gradient) else {
            return (0..cols).for_each(|col| activations.set(row, col, activated(col).value));
        };
        let weight = self.of(Matrix::staged_column(backward.weight_of_row), DType::F32).get(row, 0);
        let hidden_gradient = self.plain(backward.hidden_gradient);
        for (block, cols) in blocks(cols).enumerate() {
            let mut dot = 0.0;
            for col in cols {
                let (Activated { value, by_gate, by_up }, (gate, up)) =
                    (activated(col), activating.places(col));
                let gradient = self.typed(gradients).get(row, col);
                dot += gradient * value;
                activations.set(row, col, weight * value);
                hidden_gradient.set(row, gate, weight * gradient * by_gate);
                up.inspect(|&up| hidden_gradient.set(row, up, weight * gradient * by_up));
            }
            self.of(backward.dots, DType::F32).set(row, block, dot);
        }
    }

    /// How many rows there are to quantise.
    fn count(&self, source: &Source) -> usize {
        match source {
            Source::Rows(_, rows) => *rows,
            Source::Tokens(routing, _) | Source::Activations(routing, _) => {
                self.tables(routing).live_rows(routing)
            }
        }
    }

    fn read(&self, source: &Source, row: usize, cols: Range<usize>) -> SmallVec<[f32; BLOCK]> {
        let line = |from: Elements, row| cols.clone().map(|col| from.get(row, col)).collect();
        match *source {
            Source::Rows(from, _) => line(self.plain(from), row),
            Source::Tokens(routing, from) => {
                line(self.plain(from), self.tables(&routing).token(row))
            }
            Source::Activations(_, activating) => {
                let values = cols.map(|col| self.activated(&activating, row, col).value);
                values.map(|value| self.pass.dtype.round(value)).collect()
            }
        }
    }

    fn quantize(&self, from: &Source, to: Typed, scaling: Scaling, scales: Elements) {
        let (rows, largest, to) = (self.count(from), Format::of(to.dtype).largest, self.typed(to));
        let scale_for = |magnitude: f32| match magnitude / largest {
            tiny if tiny < f32::MIN_POSITIVE => f32::MIN_POSITIVE,
            scale => scale,
        };
        let largest_in = |row| {
            let of_block = |cols| largest_magnitude(self.read(from, row, cols));
            largest_magnitude(blocks(self.pass.cols).map(of_block))
        };
        if scaling == Scaling::Tensor {
            let most = (0..rows).into_par_iter().map(largest_in).max_by(f32::total_cmp);
            scales.set(0, 0, scale_for(most.unwrap_or(0.0)));
        }
        each(rows, |row| {
            if scaling == Scaling::Row {
                scales.set(row, 0, scale_for(largest_in(row)));
            }
            for (block, cols) in blocks(self.pass.cols).enumerate() {
                let values = self.read(from, row, cols.clone());
                if scaling == Scaling::Block {
                    scales.set(row, block, scale_for(largest_magnitude(values.iter().copied())));
                }
                let scale = scales.get(row, block);
                cols.zip(values).for_each(|(col, value)| to.set(row, col, value / scale));
            }
        });
    }
}

/// # Safety
/// The pass's tensors and the workspace are alive, and nothing else uses them meanwhile. Any
/// routing that it reads has been filled.
pub(super) unsafe fn run(pass: &Pass, workspace: usize) {
    let (work, cols) = (Work { pass, workspace }, pass.cols);
    match pass.sweep {
        Sweep::Route { routing, ids, weights, counts } => {
            let counts = work.of(Matrix::staged_column(counts.offset), DType::I32);
            work.route(&routing, work.typed(ids), work.typed(weights), counts);
        }
        // SAFETY: the caller's promise.
        Sweep::Index(indexing) => unsafe { super::indexing::run(&indexing, workspace) },
        Sweep::Gather { routing, from, to, is_weighted } => {
            let (tables, from, to) = (work.tables(&routing), work.plain(from), work.typed(to));
            each(tables.live_rows(&routing), |row| {
                let (token, weight) = (tables.token(row), tables.weight_if(is_weighted, row));
                (0..cols).for_each(|col| to.set(row, col, weight * from.get(token, col)));
            });
        }
        Sweep::Activate { routing, activating, gradient, activations } => {
            let rows = work.tables(&routing).live_rows(&routing);
            each(rows, |row| {
                work.activate_row(&activating, gradient, work.plain(activations), row)
            });
        }
        Sweep::Combine { routing, from, to, is_weighted } => {
            let (tables, from, to) = (work.tables(&routing), work.typed(from), work.typed(to));
            each(routing.tokens, |token| {
                let slots = token * routing.top_k..(token + 1) * routing.top_k;
                for cols in blocks(cols) {
                    let mut sums = [0.0; BLOCK];
                    for row in slots.clone().filter_map(|slot| tables.row(slot)) {
                        let weight = tables.weight_if(is_weighted, row);
                        let terms = cols.clone().zip(&mut sums);
                        terms.for_each(|(col, sum)| *sum += weight * from.get(row, col));
                    }
                    cols.zip(sums).for_each(|(col, sum)| to.set(token, col, sum));
                }
            });
        }
        Sweep::Score { routing, activating, ids, dy, bias, to } => {
            let (tables, dy, to) = (work.tables(&routing), work.plain(dy), work.typed(to));
            let dots = work.of(activating.backward.expect("it follows one").dots, DType::F32);
            each(routing.slots(), |slot| {
                let (token, place) = (slot / routing.top_k, slot % routing.top_k);
                let score = tables.row(slot).map_or(0.0, |row| {
                    let expert = work.typed(ids).integer(token, place) as usize;
                    let biased = bias.into_iter().flat_map(|bias| {
                        let bias = work.typed(bias);
                        (0..cols).map(move |col| dy.get(token, col) * bias.get(expert, col))
                    });
                    let blocks = 0..activating.width.div_ceil(BLOCK);
                    blocks.map(|block| dots.get(row, block)).chain(biased).fold(0.0, |a, b| a + b)
                });
                to.set(token, place, score);
            });
        }
        Sweep::Quantize { from, to, scaling, scales, .. } => {
            work.quantize(&from, to, scaling, work.of(scales, DType::F32));
        }
    }
}
