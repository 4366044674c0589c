//! Widens quantised weights, a row at a time.

use std::{array, ptr};

use super::{Work, each};
use crate::ir::{DType, Matrix, Number, Placement, Stack, U4, WHOLE, Widen, with_element};

impl Work {
    pub(super) fn widen(&self, work: &Widen) {
        let values = array::from_fn(|code| work.from.dtype().decode(&[code as u8]));
        let has_rows = |group: usize| {
            let bounds = work.bounds.map(|offset| self.of(Matrix::scratch(offset, 1), DType::I32));
            bounds.is_none_or(|bounds| bounds.integer(group, 0) != bounds.integer(group + 1, 0))
        };
        for group in (0..work.groups).filter(|&group| has_rows(group)) {
            each(work.extent.0, |row| {
                with_element!(self.dtype, |T| self.widen_row::<T>(work, &values, group, row));
            });
        }
    }

    /// `values` has that of the element which each byte begins with.
    fn widen_row<T: Number>(&self, work: &Widen, values: &[f32; 256], group: usize, row: usize) {
        let Widen { from, to, extent: (_, cols), .. } = work;
        let (Placement::Stack(codes), Some(format)) = (&from.placement, from.format.scales) else {
            unreachable!("it widens a stack that has scales")
        };
        let of_group = |stack: Stack, dtype| self.of(stack.get(group, dtype), dtype);
        let scales = of_group(from.scales, format.dtype);
        let zero_points = of_group(from.zero_points, DType::I32);
        let global_scales = of_group(from.global_scales, DType::F32);
        let (codes, to) = (codes.get(group, from.dtype()), to.get(group, T::DTYPE));
        let first_code = ptr::with_exposed_provenance::<u8>(codes.locate(self.workspace));
        let first_value = ptr::with_exposed_provenance_mut::<T>(to.locate(self.workspace));
        let nibble_bits = usize::from(from.dtype().is_packed());

        // So many columns share all their scales.
        let is_run = |&len: &usize| {
            (format.block[1] == WHOLE || format.block[1] % len == 0) && format.split_col % len == 0
        };
        let run = [32, 16].into_iter().find(is_run).unwrap_or(1);
        for first in (0..*cols).step_by(run) {
            let [down, across] = format.place([row, first]);
            let global = if format.has_global_scales { global_scales.get(row, 0) } else { 1.0 };
            let scale = scales.get(down, across) * global;
            let zero = match from.dtype() {
                DType::U4 if format.has_zero_points => {
                    let word = zero_points.integer(down / U4::PER_WORD, across);
                    U4((word >> (down % U4::PER_WORD * 4)) as u8).to_f32()
                }
                DType::U4 => U4::USUAL_ZERO,
                _ => 0.0,
            };
            for col in first..(first + run).min(*cols) {
                let index = row * codes.row_stride + col * codes.col_stride;
                // SAFETY: the promise of `run`. Both elements are within their matrices, and only this
                // thread has the row.
                unsafe {
                    let code =
                        first_code.add(index >> nibble_bits).read() >> ((index & nibble_bits) * 4);
                    let value = T::downcast((values[usize::from(code)] - zero) * scale);
                    first_value.add(row * to.row_stride + col * to.col_stride).write(value);
                }
            }
        }
    }
}
