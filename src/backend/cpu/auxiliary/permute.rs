//! Moves tokens to their slots' rows and back.

use super::{Work, blocks, each};
use crate::ir::{BLOCK, DType, Permutation, Permute, RoutingGradient};

impl Work {
    /// The rows before this one count.
    fn live_rows(&self, order: &Permutation) -> usize {
        match order.experts.checked_sub(1) {
            _ if !order.has_tail => order.slots(),
            Some(last) => {
                self.typed(order.ends).integer(last, 0).clamp(0, order.slots() as i64) as usize
            }
            None => 0,
        }
    }

    /// A slot's row and its weight, if that row is before `end`.
    fn row(&self, order: &Permutation, slot: usize, end: usize) -> Option<(usize, f32)> {
        let (token, place) = (slot / order.top_k, slot % order.top_k);
        let row = usize::try_from(self.of(order.row_of_slot, DType::I32).integer(token, place));
        Some((row.ok().filter(|&row| row < end)?, self.weight(order.weights, token, place)))
    }

    /// A caller's table may give two slots one row, so the threads divide the columns.
    pub(super) fn gather(&self, &Permute { permutation: order, cols, tokens, rows }: &Permute) {
        let (from, to, live) = (self.typed(tokens), self.typed(rows), self.live_rows(&order));
        each(cols.div_ceil(BLOCK), |block| {
            let (first, mut values) = (block * BLOCK, [0.0; BLOCK]);
            let values = &mut values[..BLOCK.min(cols - first)];
            for slot in 0..order.slots() {
                let Some((row, weight)) = self.row(&order, slot, order.slots()) else { continue };
                let token = slot / slots_per_token(&order);
                if row < live {
                    from.get_run([token, first], values);
                    values.iter_mut().for_each(|value| *value *= weight);
                } else {
                    values.fill(0.0);
                }
                to.set_run([row, first], values);
            }
        });
    }

    pub(super) fn combine(&self, &Permute { permutation: order, cols, tokens, rows }: &Permute) {
        let (from, to, live) = (self.typed(rows), self.typed(tokens), self.live_rows(&order));
        let each_has = slots_per_token(&order);
        each(if order.is_per_slot { order.slots() } else { order.tokens }, |token| {
            let slots = token * each_has..(token + 1) * each_has;
            let rows = slots.filter_map(|slot| self.row(&order, slot, live));
            if order.token_of_row.is_some() && rows.clone().next().is_none() {
                return;
            }
            for cols in blocks(cols) {
                let [mut sums, mut terms] = [[0.0; BLOCK]; 2];
                for (row, weight) in rows.clone() {
                    from.get_run([row, cols.start], &mut terms[..cols.len()]);
                    sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += weight * term);
                }
                to.set_run([token, cols.start], &sums[..cols.len()]);
            }
        });
    }

    /// The row is before the last end.
    fn expert_of_row(&self, order: &Permutation, row: usize) -> usize {
        let (mut first, mut last) = (0, order.experts - 1);
        while first < last {
            let middle = first.midpoint(last);
            let is_past = self.typed(order.ends).integer(middle, 0) > row as i64;
            (first, last) = if is_past { (first, middle) } else { (middle + 1, last) };
        }
        first
    }

    pub(super) fn routing_gradient(&self, given: &RoutingGradient) {
        let (order, live) = (&given.permutation, self.live_rows(&given.permutation));
        let (dy, partials) = (self.plain(given.dy), self.of(given.partials, DType::F32));
        each(order.slots(), |slot| {
            let gradient = self.row(order, slot, live).map_or(0.0, |(row, _)| {
                let products = given.factors.into_iter().flat_map(|factors| {
                    let (factors, token) = (self.typed(factors), slot / slots_per_token(order));
                    let at = if given.are_bias { self.expert_of_row(order, row) } else { row };
                    (0..given.cols).map(move |col| dy.get(token, col) * factors.get(at, col))
                });
                let partials = (0..given.partials_per_row).map(|block| partials.get(row, block));
                partials.chain(products).fold(0.0, |sum, term| sum + term)
            });
            self.typed(given.gradient).set(slot / order.top_k, slot % order.top_k, gradient);
        });
    }
}

/// How many slots one row of the matrix of tokens stands for.
fn slots_per_token(order: &Permutation) -> usize {
    if order.is_per_slot { 1 } else { order.top_k }
}
