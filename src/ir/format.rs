//! What the stored elements of an operand stand for.

use std::fmt;

use super::{BLOCK, DType, Extent};

/// The side of a block of scales that covers a whole dimension.
pub(crate) const WHOLE: usize = usize::MAX;

/// An element stands for (its value - its zero point) * its scale. Each operand has its own format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Format {
    pub element: DType,
    pub scales: Option<ScaleFormat>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ScaleFormat {
    pub dtype: DType,
    /// The rows and columns that share a scale. Either may be [`WHOLE`].
    pub block: [usize; 2],
    /// Whether each block also has a zero point, of the elements' type.
    pub has_zero_points: bool,
}

impl From<DType> for Format {
    fn from(element: DType) -> Self {
        Self { element, scales: None }
    }
}

impl ScaleFormat {
    /// The shape of one matrix's scales. It has no dimension for a side that is [`WHOLE`].
    pub fn shape(self, (rows, cols): Extent) -> impl Iterator<Item = usize> {
        let sides = [rows, cols].into_iter().zip(self.block);
        sides.filter(|&(_, side)| side != WHOLE).map(|(len, side)| len.div_ceil(side))
    }

    /// The row and column strides of scales whose [`shape`](Self::shape) has these.
    pub fn strides(self, mut given: impl Iterator<Item = usize>) -> [usize; 2] {
        self.block.map(|side| if side == WHOLE { 0 } else { given.next().unwrap_or(0) })
    }
}

/// The word that users know it by.
impl fmt::Display for ScaleFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.block {
            [WHOLE, WHOLE] => "tensor",
            [1, WHOLE] | [WHOLE, 1] => "row",
            _ => "block",
        })
    }
}

/// Which elements of an FP8 GEMM's operands share a scale. An element stands for its value
/// times its scale, which is f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// All of `a`, and all of each group's `b`: a scalar and `[G]`.
    Tensor,
    /// Each row of `a`, and each column of `b`: `[T]` and `[G, N]`.
    Row,
    /// 1 x 128 of `a`, and 128 x 128 of `b`: `[T, ⌈K/128⌉]` and `[G, ⌈K/128⌉, ⌈N/128⌉]`.
    Block,
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scale_formats()[0].fmt(f)
    }
}

impl Scaling {
    pub(crate) const ALL: [Self; 3] = [Self::Tensor, Self::Row, Self::Block];

    /// Those of `a` and `b`.
    pub(crate) fn scale_formats(self) -> [ScaleFormat; 2] {
        let blocks = match self {
            Self::Tensor => [[WHOLE, WHOLE]; 2],
            Self::Row => [[1, WHOLE], [WHOLE, 1]],
            Self::Block => [[1, BLOCK], [BLOCK, BLOCK]],
        };
        blocks.map(|block| ScaleFormat { dtype: DType::F32, block, has_zero_points: false })
    }

    pub(crate) fn formats(self, element: DType) -> [Format; 2] {
        self.scale_formats().map(|scales| Format { element, scales: Some(scales) })
    }

    /// The shape of the scales of `a`, which has so many `rows` and a K of `k`.
    pub fn shape_for(self, rows: usize, k: usize) -> Vec<usize> {
        self.scale_formats()[0].shape((rows, k)).collect()
    }
}
