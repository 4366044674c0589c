//! Widens quantised weights, a row at a time.

use std::ops::Range;
use std::{ptr, slice};

use super::super::vectorized;
use super::{Work, each};
use crate::ir::{DType, E2m1, E4m3, E4m3Fnuz, Matrix, Number, Placement, Stack, U4, Widen};

/// So many columns go through the stack at a time. It is even, so they begin with a whole byte.
const RUN: usize = 512;

#[inline(always)]
fn decode<T: Number>(codes: &[u8], values: &mut [f32]) {
    for (value, code) in values.iter_mut().zip(bytemuck::cast_slice::<u8, T>(codes)) {
        *value = code.upcast();
    }
}

/// Blocks are short, and a loop of unknown length would be vectorised only for long ones.
#[inline(always)]
fn apply_scale(values: &mut [f32], zero: f32, scale: f32) {
    let (vectors, rest) = values.as_chunks_mut::<16>();
    for vector in vectors {
        *vector = vector.map(|value| (value - zero) * scale);
    }
    rest.iter_mut().for_each(|value| *value = (*value - zero) * scale);
}

impl Work {
    pub(super) fn widen(&self, work: &Widen) {
        let has_rows = |group: usize| {
            let bounds = work.bounds.map(|offset| self.of(Matrix::scratch(offset, 1), DType::I32));
            bounds.is_none_or(|bounds| bounds.integer(group, 0) != bounds.integer(group + 1, 0))
        };
        for group in (0..work.groups).filter(|&group| has_rows(group)) {
            each(work.extent.0, |row| {
                vectorized(
                    #[inline(always)]
                    || self.widen_row(work, group, row),
                );
            });
        }
    }

    /// Gives each of those elements of a row a byte. A 4-bit one has the low nibble.
    #[inline(always)]
    fn unpack(
        &self,
        (codes, dtype): (Matrix, DType),
        row: usize,
        cols: Range<usize>,
        to: &mut [u8; RUN],
    ) {
        let nibble_bits = usize::from(dtype.is_packed());
        let index = |col: usize| row * codes.row_stride + col * codes.col_stride;
        let byte = |col| {
            ptr::with_exposed_provenance::<u8>(
                codes.locate(self.workspace) + (index(col) >> nibble_bits),
            )
        };
        if codes.col_stride != 1 || index(cols.start) & nibble_bits != 0 {
            for (to, col) in to.iter_mut().zip(cols) {
                // SAFETY: the promise of `run`, and the element is within its matrix.
                *to = unsafe { byte(col).read() } >> ((index(col) & nibble_bits) * 4);
            }
            return;
        }
        // SAFETY: likewise, and these elements are contiguous.
        let bytes = unsafe {
            slice::from_raw_parts(byte(cols.start), cols.len().div_ceil(1 << nibble_bits))
        };
        if dtype.is_packed() {
            for (pair, &byte) in to.as_chunks_mut().0.iter_mut().zip(bytes) {
                *pair = [byte, byte >> 4];
            }
        } else {
            to[..bytes.len()].copy_from_slice(bytes);
        }
    }

    #[inline(always)]
    fn widen_row(&self, work: &Widen, group: usize, row: usize) {
        let Widen { from, to, extent: (_, cols), .. } = work;
        let (Placement::Stack(codes), Some(format)) = (&from.placement, from.format.scales) else {
            unreachable!("it widens a stack that has scales")
        };
        let of_group = |stack: Stack, dtype| self.of(stack.get(group, dtype), dtype);
        let (scales, to) = (of_group(from.scales, format.dtype), of_group(*to, self.dtype));
        let zero_points = of_group(from.zero_points, DType::I32);
        let global_scales = of_group(from.global_scales, DType::F32);
        let global = if format.has_global_scales { global_scales.get(row, 0) } else { 1.0 };
        let (dtype, mut bytes, mut values) = (from.dtype(), [0; RUN], [0.0; RUN]);
        // The block of scales that is in use, and the column at which it ends.
        let [down, mut across] = format.place([row, 0]);
        let end_from = |start: usize| {
            let end = start.saturating_add(format.block[1]);
            if start < format.split_col { end.min(format.split_col) } else { end }
        };
        let mut block_end = end_from(0);
        for first in (0..*cols).step_by(RUN) {
            let end = (first + RUN).min(*cols);
            let values = &mut values[..end - first];
            self.unpack((codes.get(group, dtype), dtype), row, first..end, &mut bytes);
            match dtype {
                DType::E2m1 => decode::<E2m1>(&bytes, values),
                DType::U4 => decode::<U4>(&bytes, values),
                DType::E4m3 => decode::<E4m3>(&bytes, values),
                DType::E4m3Fnuz => decode::<E4m3Fnuz>(&bytes, values),
                other => unreachable!("no quantised weight is {other}"),
            }
            let mut col = first;
            while col < end {
                if col == block_end {
                    (across, block_end) = (across + 1, end_from(col));
                }
                let zero = match dtype {
                    DType::U4 if format.has_zero_points => {
                        let word = zero_points.integer(down / U4::PER_WORD, across);
                        U4((word >> (down % U4::PER_WORD * 4)) as u8).to_f32()
                    }
                    DType::U4 => U4::USUAL_ZERO,
                    _ => 0.0,
                };
                let block = &mut values[col - first..block_end.min(end) - first];
                apply_scale(block, zero, scales.get(down, across) * global);
                col += block.len();
            }
            to.set_run([row, first], values);
        }
    }
}
