//! The scales of an FP8 question: powers of two, so that every sum stays exact.

use super::products::{GROUPS, LONGEST_K, N, ROWS};
use super::values;
use crate::Scaling;
use crate::problem::BLOCK;

/// No factor has more scales.
pub(super) const MOST: usize = ROWS * LONGEST_K.div_ceil(BLOCK);

fn powers(shape: &[usize], seed: usize) -> Vec<f32> {
    let exponents = values(shape.iter().product(), seed);
    let power = |exponent: f32| (1 << (exponent + 2.0) as u32) as f32 / 4.0;
    exponents.into_iter().map(power).collect()
}

/// Makes scales for tokens of `[ROWS, k]`, and multiplies them in.
pub(super) fn scale_tokens(scaling: Scaling, x: &mut [f32], k: usize) -> Vec<f32> {
    let scales = powers(&scaling.shape_for(ROWS, k), 2);
    for (row, line) in x.chunks_mut(k).enumerate() {
        for (i, value) in line.iter_mut().enumerate() {
            *value *= scales[match scaling {
                Scaling::Tensor => 0,
                Scaling::Row => row,
                Scaling::Block => row * k.div_ceil(BLOCK) + i / BLOCK,
            }];
        }
    }
    scales
}

/// The same for weights of `[GROUPS, k, N]`.
pub(super) fn scale_weights(scaling: Scaling, weights: &mut [f32], k: usize) -> Vec<f32> {
    let (down, across) = (k.div_ceil(BLOCK), N.div_ceil(BLOCK));
    let scales = powers(&scaling.shape_for_weights([GROUPS, k, N]), 4);
    for (at, line) in weights.chunks_mut(N).enumerate() {
        let (group, i) = (at / k, at % k);
        for (col, value) in line.iter_mut().enumerate() {
            *value *= scales[match scaling {
                Scaling::Tensor => group,
                Scaling::Row => group * N + col,
                Scaling::Block => (group * down + i / BLOCK) * across + col / BLOCK,
            }];
        }
    }
    scales
}
