//! The auxiliary kernels of a layer's adapters.

use super::{Work, each};
use crate::ir::{AdapterIds, Convert, DType, Matrix};

impl Work {
    pub(super) fn convert(&self, &Convert { shape, from, to }: &Convert) {
        let [adapters, experts, rows, cols] = shape;
        let is_zero = from.first.is_null();
        each(adapters * experts, |index| {
            let [from, to] =
                [from, to].map(|bank| self.typed(bank.get(index / experts, index % experts)));
            for row in 0..rows {
                let value = |col| if is_zero { 0.0 } else { from.get(row, col) };
                (0..cols).for_each(|col| to.set(row, col, value(col)));
            }
        });
    }

    pub(super) fn adapter_ids(&self, given: &AdapterIds) {
        let (routing, tables) = (&given.routing, self.tables(&given.routing));
        let set = |row, ids: [i32; 2]| {
            for (offset, id) in [given.adapter_of_row, given.matrix_of_row].into_iter().zip(ids) {
                self.of(Matrix::scratch(offset, 1), DType::I32).set_integer(row, 0, id);
            }
        };
        (0..routing.slots()).for_each(|row| set(row, [-1; 2]));
        for expert in 0..routing.experts {
            let [first, end] = [expert, expert + 1].map(|at| tables.bounds.integer(at, 0) as usize);
            for row in first..end {
                let id = self.typed(given.ids).integer(tables.token(row), 0);
                if let Some(id) = usize::try_from(id).ok().filter(|&id| id < given.adapters) {
                    set(row, [id, id * routing.experts + expert].map(|it| it as i32));
                }
            }
        }
    }
}
