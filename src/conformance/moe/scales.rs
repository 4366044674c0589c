//! The scales of a layer's FP8 weights, as plain data.

use crate::DType;
use crate::ir::{BLOCK, WHOLE};

/// Which weights of one GEMM share a scale.
#[derive(Debug, Clone, Copy)]
pub(super) struct Blocks {
    /// Along K and along N. Either may be [`WHOLE`].
    pub depth: usize,
    pub width: usize,
    /// 2 if gates and ups have blocks apart, and else 1.
    pub parts: usize,
    pub dtype: DType,
}

impl Blocks {
    pub const USUAL: Self = Self::of(BLOCK, BLOCK);
    pub const CHANNEL: Self = Self::of(WHOLE, 1);
    pub const TENSOR: Self = Self::of(WHOLE, WHOLE);

    pub const fn of(depth: usize, width: usize) -> Self {
        Self { depth, width, parts: 1, dtype: DType::F32 }
    }

    pub const fn apart(self) -> Self {
        Self { parts: 2, ..self }
    }

    pub const fn in_type(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    fn across_part(self, n: usize) -> usize {
        if self.width == WHOLE { 1 } else { (n / self.parts).div_ceil(self.width) }
    }

    /// Of one expert's scales.
    pub fn shape(self, [k, n]: [usize; 2]) -> [usize; 2] {
        let down = if self.depth == WHOLE { 1 } else { k.div_ceil(self.depth) };
        [down, self.parts * self.across_part(n)]
    }

    /// The row and the column of the scale of a weight, in a matrix of `n` columns.
    pub fn place(self, [row, col]: [usize; 2], n: usize) -> [usize; 2] {
        let (part, within) = (col / (n / self.parts), col % (n / self.parts));
        [row / self.depth, part * self.across_part(n) + within / self.width]
    }
}
