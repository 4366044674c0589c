//! The auxiliary kernels of an expert layer, a row at a time on rayon's threads. They allocate
//! nothing: a row goes through the stack a block at a time.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::activation::{Activated, activate};
use super::elements::Elements;
use crate::ir::{ActivationArgs, Aux, AuxKind, BLOCK, DType, Gating, Matrix, Quantize, Routing};
use crate::ir::{Source, Typed, WHOLE};

mod lora;
mod permute;
mod route;
mod widen;

/// Made only by `run`, whose caller keeps the memory alive.
struct Work {
    /// The tokens'.
    dtype: DType,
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

    fn token(&self, row: usize) -> usize {
        self.token_of_row.integer(row, 0) as usize
    }
}

impl ActivationArgs {
    /// The gates and the ups in a matrix that is laid out as `hidden`.
    fn split(&self, hidden: Elements) -> (Elements, Option<Elements>) {
        match self.formula.gating {
            Gating::Ungated => (hidden, None),
            Gating::Halves => (hidden, Some(hidden.columns(self.width, 1))),
            Gating::Interleaved => (hidden.columns(0, 2), Some(hidden.columns(1, 2))),
        }
    }
}

impl Work {
    fn typed(&self, typed: Typed) -> Elements {
        // SAFETY: the promise of `run`. Each kernel stays within its extents, and gives a
        // row of an output to one thread.
        unsafe { Elements::new(typed, self.workspace) }
    }

    fn of(&self, matrix: Matrix, dtype: DType) -> Elements {
        self.typed(Typed { matrix, dtype })
    }

    fn plain(&self, matrix: Matrix) -> Elements {
        self.of(matrix, self.dtype)
    }

    fn tables(&self, routing: &Routing) -> Tables {
        let table = |offset, dtype| self.of(Matrix::scratch(offset, 1), dtype);
        Tables {
            bounds: table(routing.bounds, DType::I32),
            row_of_slot: table(routing.row_of_slot, DType::I32),
            token_of_row: table(routing.token_of_row, DType::I32),
            weight_of_row: table(routing.weight_of_row, DType::F32),
        }
    }

    /// The weight of a token's slot.
    fn weight(&self, weights: Option<Typed>, token: usize, place: usize) -> f32 {
        weights.map_or(1.0, |weights| self.typed(weights).get(token, place))
    }

    /// Of at most a block of columns.
    fn activated(&self, activation: &ActivationArgs, row: usize, cols: Range<usize>) -> Activated {
        let hidden = self.plain(activation.hidden.expect("only a GEMM does without it"));
        let ((of_gates, of_ups), [mut gates, mut ups]) =
            (activation.split(hidden), [[0.0; BLOCK]; 2]);
        of_gates.get_run([row, cols.start], &mut gates[..cols.len()]);
        of_ups.inspect(|of_ups| of_ups.get_run([row, cols.start], &mut ups[..cols.len()]));
        activate(&activation.formula, &gates[..cols.len()], &ups[..cols.len()])
    }

    fn activate_row(
        &self,
        activation: &ActivationArgs,
        gradient: Option<Typed>,
        to: Matrix,
        row: usize,
    ) {
        let activations = self.plain(to);
        for (block, cols) in blocks(activation.width).enumerate() {
            let (first, len) = ([row, cols.start], cols.len());
            let Activated { mut value, mut by_gate, mut by_up } =
                self.activated(activation, row, cols);
            if let Some((backward, of_activations)) = activation.backward.zip(gradient) {
                let weights = self.of(Matrix::scratch(backward.weight_of_row, 1), DType::F32);
                let (weight, mut gradients) = (weights.get(row, 0), [0.0; BLOCK]);
                self.typed(of_activations).get_run(first, &mut gradients[..len]);
                let partial = (0..len).fold(0.0, |sum, i| sum + gradients[i] * value[i]);
                self.of(backward.partials, DType::F32).set(row, block, partial);
                for (i, gradient) in gradients.into_iter().enumerate() {
                    value[i] *= weight;
                    by_gate[i] *= weight * gradient;
                    by_up[i] *= weight * gradient;
                }
                let (of_gates, of_ups) = activation.split(self.plain(backward.hidden_gradient));
                of_gates.set_run(first, &by_gate[..len]);
                of_ups.inspect(|of_ups| of_ups.set_run(first, &by_up[..len]));
            }
            if !to.is_null() {
                activations.set_run(first, &value[..len]);
            }
        }
    }

    /// How many rows there are to quantise.
    fn count(&self, source: &Source) -> usize {
        match source {
            Source::Rows(_, rows) => *rows,
            Source::Tokens(routing, _)
            | Source::QuantizedTokens(routing, _)
            | Source::Activations(routing, _) => self.tables(routing).live_rows(routing),
        }
    }

    fn read(&self, source: &Source, row: usize, cols: Range<usize>) -> SmallVec<[f32; BLOCK]> {
        let of_row = |from: Elements, row| cols.clone().map(|col| from.get(row, col)).collect();
        match *source {
            Source::Rows(from, _) => of_row(self.plain(from), row),
            Source::Tokens(routing, from) => {
                of_row(self.plain(from), self.tables(&routing).token(row))
            }
            Source::QuantizedTokens(routing, from) => {
                of_row(self.typed(from.elements), self.tables(&routing).token(row))
            }
            Source::Activations(_, activation) => {
                let values = self.activated(&activation, row, cols.clone()).value;
                values[..cols.len()].iter().map(|&value| self.dtype.round(value)).collect()
            }
        }
    }

    fn quantize(&self, &Quantize { ref from, cols, format, to, scales, .. }: &Quantize) {
        let scale_format = format.scales.expect("a quantised format has scales");
        let (to, scales) = (self.of(to, format.element), self.of(scales, scale_format.dtype));
        let (rows, largest, block) =
            (self.count(from), format.element.largest(), scale_format.block);
        let scale_for = |magnitude: f32| match magnitude / largest {
            tiny if tiny < f32::MIN_POSITIVE => f32::MIN_POSITIVE,
            scale => scale,
        };
        let largest_in = |row| {
            largest_magnitude(
                blocks(cols).map(|cols| largest_magnitude(self.read(from, row, cols))),
            )
        };
        assert!(matches!(block, [WHOLE, WHOLE] | [1, _]), "no kernel makes {format:?}");
        let width = block[1].min(BLOCK);
        let parts = || (0..cols).step_by(width).map(|first| first..cols.min(first + width));
        if let Source::QuantizedTokens(routing, given) = from {
            let given_scales = self.of(given.scales, given.format.dtype);
            return each(rows, |row| {
                let token = self.tables(routing).token(row);
                for cols in parts() {
                    let [i, j] = given.format.place([token, cols.start]);
                    scales.set(row, cols.start / block[1], given_scales.get(i, j));
                    let values = self.read(from, row, cols.clone());
                    cols.zip(values).for_each(|(col, value)| to.set(row, col, value));
                }
            });
        }
        if block == [WHOLE; 2] {
            let most = (0..rows).into_par_iter().map(largest_in).max_by(f32::total_cmp);
            scales.set(0, 0, scale_for(most.unwrap_or(0.0)));
        }
        each(rows, |row| {
            if block == [1, WHOLE] {
                scales.set(row, 0, scale_for(largest_in(row)));
            }
            for cols in parts() {
                let (values, index) = (self.read(from, row, cols.clone()), cols.start / block[1]);
                if block[1] != WHOLE {
                    scales.set(row, index, scale_for(largest_magnitude(values.iter().copied())));
                }
                let scale = scales.get(row, index);
                cols.zip(values).for_each(|(col, value)| to.set(row, col, value / scale));
            }
        });
    }
}

/// # Safety
/// Its tensors and the workspace are alive, and nothing else uses them meanwhile. Any routing that
/// it reads has been filled.
pub(super) unsafe fn run(aux: &Aux, workspace: usize) {
    let work = Work { dtype: aux.dtype, workspace };
    match aux.kind {
        AuxKind::Route(route) => work.route(&route),
        AuxKind::RoutingGradient(given) => work.routing_gradient(&given),
        AuxKind::Quantize(given) => work.quantize(&given),
        // SAFETY: the caller's promise.
        AuxKind::Index(indexing) => unsafe { super::indexing::run(&indexing, workspace) },
        AuxKind::RouteSorted(ref given) => work.route_sorted(given),
        AuxKind::RowRange(ref given) => work.row_range(given),
        AuxKind::Widen(ref given) => work.widen(given),
        AuxKind::Convert(given) => work.convert(&given),
        AuxKind::AdapterIds(given) => work.adapter_ids(&given),
        AuxKind::Gather(given) => work.gather(&given),
        AuxKind::Combine(given) => work.combine(&given),
        AuxKind::Activate { routing, activation, gradient, activations } => {
            let rows = work.tables(&routing).live_rows(&routing);
            each(rows, |row| work.activate_row(&activation, gradient, activations, row));
        }
    }
}
