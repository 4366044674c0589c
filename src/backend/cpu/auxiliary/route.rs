//! Fills a routing's tables: by a sort, or from the offsets of tokens that are sorted already.

use super::{Tables, Work};
use crate::ir::{DType, Matrix, Offsets, Route, RouteSorted, RowRange, Slots};

impl Tables {
    fn place(&self, slot: usize, row: usize, token: usize, weight: f32) {
        self.row_of_slot.set_integer(slot, 0, row as i32);
        self.token_of_row.set_integer(row, 0, token as i32);
        self.weight_of_row.set(row, 0, weight);
    }
}

impl Work {
    /// `None` if the expert is elsewhere.
    fn expert(&self, slots: &Slots, slot: usize) -> Option<usize> {
        let below = |limit: usize, id: i64| usize::try_from(id).ok().filter(|&id| id < limit);
        let id = self.typed(slots.ids).integer(slot / slots.top_k, slot % slots.top_k);
        let id = below(slots.id_count(), id)?;
        let Some((map, _)) = slots.expert_map else { return Some(id) };
        below(slots.experts, self.typed(map).integer(id, 0))
    }

    pub(super) fn route(&self, &Route { routing, slots, counts, tables: callers, .. }: &Route) {
        let integers = |matrix| self.of(matrix, DType::I32);
        let (tables, counts) = (self.tables(&routing), integers(Matrix::scratch(counts, 1)));
        let expert = |slot| self.expert(&slots, slot).or(callers.map(|_| slots.experts));
        let take_next = |id: usize| {
            let next = counts.integer(id, 0);
            counts.set_integer(id, 0, next as i32 + 1);
            next as usize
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
            if let Some(callers) = callers.filter(|_| id < slots.experts) {
                integers(callers.ends).set_integer(id, 0, end);
            }
        }
        for slot in 0..routing.slots() {
            let Some(id) = expert(slot) else {
                tables.row_of_slot.set_integer(slot, 0, -1);
                continue;
            };
            let (row, token, place) = (take_next(id), slot / slots.top_k, slot % slots.top_k);
            tables.place(slot, row, token, self.weight(slots.weights, token, place));
            if let Some(callers) = callers {
                integers(callers.row_of_slot).set_integer(token, place, row as i32);
                callers.expert_of_row.inspect(|&to| integers(to).set_integer(row, 0, id as i32));
            }
        }
    }

    pub(super) fn row_range(&self, RowRange { groups, rows, from, to }: &RowRange) {
        let [from, to] = [from, to].map(|&at| self.of(Matrix::scratch(at, 1), DType::I32));
        for index in 0..=*groups {
            let end = (from.integer(index, 0) as usize).clamp(rows.start, rows.end);
            to.set_integer(index, 0, (end - rows.start) as i32);
        }
    }

    pub(super) fn route_sorted(&self, given: &RouteSorted) {
        let (tables, capacity) = (self.tables(&given.routing), given.capacity);
        let end_of = |expert: usize| match given.offsets {
            Offsets::Host(ref ends) => ends[expert],
            Offsets::Scratch(at) => {
                self.of(Matrix::scratch(at, 1), DType::I32).integer(expert, 0) as i32
            }
            _ => unreachable!("the CPU's offsets have been checked"),
        };
        (0..given.routing.slots()).for_each(|token| tables.row_of_slot.set_integer(token, 0, -1));
        tables.bounds.set_integer(0, 0, 0);
        let mut start = 0;
        for expert in 0..given.routing.experts {
            let end = end_of(expert) as usize;
            tables.bounds.set_integer(expert + 1, 0, end as i32);
            let first = if capacity > 0 { expert * capacity } else { start };
            for (row, token) in (start..end).zip(first..given.routing.slots()) {
                tables.place(token, row, token, self.weight(given.weights, token, 0));
            }
            start = end;
        }
    }
}
