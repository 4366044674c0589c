//! What the stored elements of an operand stand for.

use std::fmt;

use super::{BLOCK, DType, Extent, Features, Matrix, Typed};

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
    /// Whether each block of U4 also has a zero point, which is otherwise 8.
    pub has_zero_points: bool,
    /// If not 0, the blocks begin anew at this column, which their width does not divide.
    pub split_col: usize,
    /// The same for the rows.
    pub split_row: usize,
    /// Whether each scale is first multiplied by an f32 for the matrix, its row or its column.
    pub has_global_scales: bool,
}

/// One matrix, and the scales that give its elements their values.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Quantized {
    pub elements: Typed,
    pub format: ScaleFormat,
    pub scales: Matrix,
}

impl From<DType> for Format {
    fn from(element: DType) -> Self {
        Self { element, scales: None }
    }
}

impl Format {
    /// Of FP8 rows, for weights whose blocks of scales cover so much of K.
    pub fn of_rows(element: DType, depth: usize) -> Self {
        Self { element, scales: Some(ScaleFormat::new([1, depth])) }
    }

    /// What a kernel lists for operands in these formats, and the features that it needs besides.
    pub fn listed([a, b]: [Self; 2]) -> ([Self; 2], Features) {
        // Each format of E2M1 has one block, for which a kernel may have code of its own.
        let Some(of_b) = b.scales.filter(|_| b.element != DType::E2m1) else {
            return ([a, b], Features::empty());
        };
        let Some(of_a) = a.scales else {
            let (listed, features) = of_b.listed_alone();
            return ([a, Self { scales: Some(listed), ..b }], features);
        };
        let block = match of_b.block {
            [WHOLE, _] if of_a.block[0] == 1 => [WHOLE, 1],
            [depth, _] => [depth; 2],
        };
        let mut features = Features::empty();
        features.set(Features::NARROW_SCALES, of_b.dtype != DType::F32);
        let for_other_widths =
            if block[0] == WHOLE { Features::WIDE_COLUMN_SCALES } else { Features::ANY_BLOCK_COLS };
        features.set(for_other_widths, of_b.block != block || of_b.split_col > 0);
        let listed = ScaleFormat { dtype: DType::F32, block, split_col: 0, ..of_b };
        ([a, Self { scales: Some(listed), ..b }], features)
    }
}

impl ScaleFormat {
    /// The sides of the square blocks that FP8 weights may have.
    pub const SIDES: [usize; 3] = [BLOCK, 64, 32];

    /// It divides the K of a block of weights in every format but NVFP4.
    pub const LISTED_DEPTH: usize = 32;

    /// Of f32 scales alone.
    pub const fn new(block: [usize; 2]) -> Self {
        let (has_zero_points, has_global_scales) = (false, false);
        Self {
            dtype: DType::F32,
            block,
            has_zero_points,
            split_col: 0,
            split_row: 0,
            has_global_scales,
        }
    }

    /// As [`Format::listed`], for weights beside an operand that has no scales.
    fn listed_alone(self) -> (Self, Features) {
        let [depth, width] = self.block;
        let listed = if depth == WHOLE || depth % Self::LISTED_DEPTH == 0 {
            Self::LISTED_DEPTH
        } else {
            depth
        };
        let mut features = Features::empty();
        features.set(Features::ANY_BLOCK_ROWS, depth != listed);
        features.set(Features::ANY_BLOCK_COLS, width != 1);
        (Self { block: [listed, 1], split_col: 0, ..self }, features)
    }

    #[must_use]
    pub fn transposed(self) -> Self {
        let Self { block: [height, width], split_col: split_row, split_row: split_col, .. } = self;
        Self { block: [width, height], split_col, split_row, ..self }
    }

    /// The row and the column of an element's scale.
    pub fn place(self, [row, col]: [usize; 2]) -> [usize; 2] {
        let along = |index: usize, side: usize, split: usize| {
            index.checked_sub(split).map_or(index / side, |by| split.div_ceil(side) + by / side)
        };
        [along(row, self.block[0], self.split_row), along(col, self.block[1], self.split_col)]
    }

    /// How many rows and columns of scales a matrix has.
    pub fn blocks(self, (rows, cols): Extent) -> [usize; 2] {
        let last = self.place([rows, cols].map(|len| len.saturating_sub(1)));
        let count = |side: usize, len| match self.block[side] {
            WHOLE => 1,
            _ => last[side] + usize::from(len > 0),
        };
        [count(0, rows), count(1, cols)]
    }

    /// The shape of one matrix's scales. It has no dimension for a side that is [`WHOLE`].
    pub fn shape(self, extent: Extent) -> impl Iterator<Item = usize> {
        let sides = self.blocks(extent).into_iter().zip(self.block);
        sides.filter(|&(_, side)| side != WHOLE).map(|(count, _)| count)
    }

    /// The row and column strides of scales whose [`shape`](Self::shape) has these.
    pub fn strides(self, mut given: impl Iterator<Item = usize>) -> [usize; 2] {
        self.block.map(|side| if side == WHOLE { 0 } else { given.next().unwrap_or(0) })
    }
}

/// The word that users know it by.
impl fmt::Display for ScaleFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.block {
            [WHOLE, WHOLE] => f.pad("tensor"),
            [WHOLE, _] | [_, WHOLE] => f.pad("row"),
            [1 | BLOCK, BLOCK] => f.pad("block"),
            [rows, cols] => write!(f, "{rows} x {cols} block"),
        }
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
        blocks.map(ScaleFormat::new)
    }

    pub(crate) fn formats(self, element: DType) -> [Format; 2] {
        self.scale_formats().map(|scales| Format { element, scales: Some(scales) })
    }

    /// All that the fallback kernels list.
    pub(crate) fn all_formats(element: DType) -> Vec<[Format; 2]> {
        let finer = ScaleFormat::SIDES[1..].iter().map(|&side| {
            let of_b = Format { element, scales: Some(ScaleFormat::new([side; 2])) };
            [Format::of_rows(element, side), of_b]
        });
        Self::ALL.into_iter().map(|scaling| scaling.formats(element)).chain(finer).collect()
    }

    /// The shape of the scales of `a`, which has so many `rows` and a K of `k`.
    pub fn shape_for(self, rows: usize, k: usize) -> Vec<usize> {
        self.scale_formats()[0].shape((rows, k)).collect()
    }
}
