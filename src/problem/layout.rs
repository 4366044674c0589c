//! Operands as 2-D matrices, and what a kernel needs to know of their strides.

use std::sync::Arc;

use super::Table;
use crate::DType;

/// Alignments beyond this help no kernel.
const FULL_ALIGNMENT: usize = 256;

/// Copy engines take neither a line stride nor a group stride from here on.
const STRIDE_LIMIT_BYTES: usize = 1 << 34;

/// Strides count elements.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Matrix {
    /// For a staged matrix, its offset in the workspace.
    pub address: usize,
    pub is_staged: bool,
    pub row_stride: usize,
    pub col_stride: usize,
}

impl Matrix {
    /// A table at that offset in the workspace.
    pub fn staged_column(offset: usize) -> Self {
        Self { address: offset, is_staged: true, row_stride: 1, col_stride: 0 }
    }

    pub fn locate(&self, workspace: usize) -> usize {
        self.address + if self.is_staged { workspace } else { 0 }
    }

    fn transpose(&mut self) {
        std::mem::swap(&mut self.row_stride, &mut self.col_stride);
    }
}

/// A matrix for each group. Its clones, transposed ones too, share one copy.
#[derive(Debug, Clone)]
pub(crate) struct MatrixList {
    matrices: Arc<Vec<Matrix>>,
    is_transposed: bool,
}

impl MatrixList {
    pub fn new(matrices: Vec<Matrix>) -> Self {
        Self { matrices: Arc::new(matrices), is_transposed: false }
    }

    pub fn get(&self, group: usize) -> Matrix {
        let mut matrix = self.matrices[group];
        if self.is_transposed {
            matrix.transpose();
        }
        matrix
    }

    pub fn iter(&self) -> impl Iterator<Item = Matrix> {
        (0..self.matrices.len()).map(|group| self.get(group))
    }
}

/// Where each group's matrix is.
#[derive(Debug, Clone)]
pub(crate) enum Placement {
    /// Stacked; or with a stride of 0, packed along the ragged dimension or shared by all.
    Strided {
        first: Matrix,
        group_stride: usize,
    },
    List(MatrixList),
    /// Each address is added to that of `first`. Their alignment is left to the kernel.
    Pointers {
        first: Matrix,
        addresses: Table<i64>,
    },
}

impl Placement {
    pub fn single(first: Matrix) -> Self {
        Self::Strided { first, group_stride: 0 }
    }

    #[must_use]
    pub fn transposed(mut self) -> Self {
        match &mut self {
            Self::Strided { first, .. } | Self::Pointers { first, .. } => first.transpose(),
            Self::List(list) => list.is_transposed ^= true,
        }
        self
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    RowMajor,
    ColumnMajor,
    Strided,
}

/// A classified operand. Empty matrices are never read, so they count for no field.
#[derive(Debug, Clone)]
pub(crate) struct Matrices {
    pub placement: Placement,
    pub layout: Layout,
    /// Divides every address, and every stride but the layout's unit one.
    pub alignment_bytes: usize,
    /// The largest power of two that divides the length of every line along the unit stride, or
    /// `None` if there is no line.
    pub line_granule: Option<usize>,
    pub longest_line_stride_bytes: usize,
}

/// What the lines of the matrices so far have in common.
#[derive(Clone, Copy, Default)]
struct Lines {
    /// The low bits that any address or stride leaves set, and likewise any length.
    place_bits: usize,
    length_bits: usize,
    longest_stride_bytes: usize,
}

impl Matrices {
    /// Takes account of one more dimension, outside the groups.
    pub fn repeat(&mut self, stride_bytes: usize) {
        let alignment = 1 << (stride_bytes | FULL_ALIGNMENT).trailing_zeros();
        self.alignment_bytes = self.alignment_bytes.min(alignment);
        if stride_bytes >= STRIDE_LIMIT_BYTES {
            self.layout = Layout::Strided;
        }
    }

    /// `extent` gives a group's rows and columns.
    pub fn classify(
        placement: Placement,
        dtype: DType,
        extent: impl Fn(usize) -> (usize, usize),
    ) -> Self {
        let (first, list, group_stride) = match &placement {
            Placement::Strided { first, group_stride } => (Some(*first), None, *group_stride),
            Placement::List(list) => (None, Some(list), 0),
            Placement::Pointers { first, .. } => (Some(*first), None, 0),
        };
        let bytes = |stride: usize| stride.saturating_mul(dtype.bytes());
        // For each layout, `None` once a matrix does not have it.
        let start = (bytes(group_stride) < STRIDE_LIMIT_BYTES)
            .then(|| Lines { place_bits: bytes(group_stride), ..Lines::default() });
        let (mut row_major, mut column_major) = (start, start);
        let matrices = first.into_iter().chain(list.into_iter().flat_map(MatrixList::iter));
        for (group, matrix) in matrices.enumerate() {
            let (rows, cols) = extent(group);
            if rows == 0 || cols == 0 {
                continue;
            }
            let extend = |lines: Option<Lines>, unit: usize, stride: usize, line: usize| {
                let fits = unit == 1 && stride >= line && bytes(stride) < STRIDE_LIMIT_BYTES;
                lines.filter(|_| fits).map(|lines| Lines {
                    place_bits: lines.place_bits | matrix.address | bytes(stride),
                    length_bits: lines.length_bits | line,
                    longest_stride_bytes: lines.longest_stride_bytes.max(bytes(stride)),
                })
            };
            row_major = extend(row_major, matrix.col_stride, matrix.row_stride, cols);
            column_major = extend(column_major, matrix.row_stride, matrix.col_stride, rows);
        }
        let (layout, lines) = match (row_major, column_major) {
            (Some(lines), _) => (Layout::RowMajor, lines),
            (_, Some(lines)) => (Layout::ColumnMajor, lines),
            _ => (
                Layout::Strided,
                Lines { place_bits: dtype.bytes(), length_bits: 1, ..Lines::default() },
            ),
        };
        Self {
            placement,
            layout,
            alignment_bytes: 1 << (lines.place_bits | FULL_ALIGNMENT).trailing_zeros(),
            line_granule: 1usize.checked_shl(lines.length_bits.trailing_zeros()),
            longest_line_stride_bytes: lines.longest_stride_bytes,
        }
    }
}
