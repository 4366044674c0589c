//! Operands as 2-D matrices, and what a kernel needs to know of their strides.

use std::ops::Range;
use std::sync::Arc;

use super::{DType, Format, ScaleFormat, Table};

/// Alignments beyond this help no kernel.
const FULL_ALIGNMENT: usize = 256;

/// TMA takes neither a leading dimension nor a group stride from here on.
const STRIDE_LIMIT_BYTES: usize = 1 << 34;

/// What the tuned kernels load and store at a time, and so need addresses and strides to be multiples of.
pub(crate) const VECTOR_BYTES: usize = 16;
/// A copy's long lines begin on multiples of this, so that a k-block is whole cache lines.
pub(super) const LINE_ALIGNMENT_BYTES: usize = 128;

/// The rows and columns of a matrix.
pub(crate) type Extent = (usize, usize);

/// Strides count elements.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Matrix {
    /// For scratch, its offset in the workspace.
    pub address: usize,
    pub is_scratch: bool,
    pub row_stride: usize,
    pub col_stride: usize,
}

impl Matrix {
    /// One in the caller's memory.
    pub fn at(address: usize, [row_stride, col_stride]: [usize; 2]) -> Self {
        Self { address, is_scratch: false, row_stride, col_stride }
    }

    /// A row-major one at that offset in the workspace. A table is one with a `row_stride` of 1.
    pub fn scratch(offset: usize, row_stride: usize) -> Self {
        Self { address: offset, is_scratch: true, row_stride, col_stride: 1 }
    }

    pub fn is_null(&self) -> bool {
        self.address == 0 && !self.is_scratch
    }

    pub fn locate(&self, workspace: usize) -> usize {
        self.address + if self.is_scratch { workspace } else { 0 }
    }

    #[must_use]
    pub fn transposed(self) -> Self {
        Self { row_stride: self.col_stride, col_stride: self.row_stride, ..self }
    }

    pub fn typed(self, dtype: DType) -> Typed {
        Typed { matrix: self, dtype }
    }

    /// As [`Operand::is_aligned_as`], for one matrix of that extent.
    pub fn is_aligned_as(self, layout: Layout, extent: Extent, dtype: DType) -> bool {
        let mut alone = Operand::new(dtype, self);
        alone.classify(0, |_| extent);
        alone.is_aligned_as(layout)
    }
}

/// One matrix, with the type of its elements.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Typed {
    pub matrix: Matrix,
    pub dtype: DType,
}

/// Matrices that lie `group_stride` elements apart. With 0 there is one, which may be ragged.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Stack {
    pub first: Matrix,
    pub group_stride: usize,
}

impl Stack {
    pub fn get(&self, group: usize, dtype: DType) -> Matrix {
        let address = self.first.address + dtype.bytes_of(group * self.group_stride);
        Matrix { address, ..self.first }
    }

    #[must_use]
    pub fn transposed(self) -> Self {
        Self { first: self.first.transposed(), ..self }
    }

    /// Without so many of its first matrices.
    #[must_use]
    pub fn skip(self, groups: usize, dtype: DType) -> Self {
        Self { first: self.get(groups, dtype), ..self }
    }
}

/// A matrix for each group. Its clones, transposed ones too, share one copy.
#[derive(Debug, Clone)]
pub(crate) struct MatrixList {
    matrices: Arc<Vec<Matrix>>,
    is_transposed: bool,
}

impl MatrixList {
    pub fn get(&self, group: usize) -> Matrix {
        if self.is_transposed { self.matrices[group].transposed() } else { self.matrices[group] }
    }

    pub fn iter(&self) -> impl Iterator<Item = Matrix> {
        (0..self.matrices.len()).map(|group| self.get(group))
    }
}

/// Where each group's matrix is.
#[derive(Debug, Clone)]
pub(crate) enum Placement {
    Stack(Stack),
    List(MatrixList),
    /// Each address is added to that of `first`. Their alignment is left to the kernel.
    Pointers {
        first: Matrix,
        addresses: Table<i64>,
    },
}

impl From<Matrix> for Placement {
    fn from(first: Matrix) -> Self {
        Self::Stack(Stack { first, group_stride: 0 })
    }
}

impl From<Vec<Matrix>> for Placement {
    fn from(matrices: Vec<Matrix>) -> Self {
        Self::List(MatrixList { matrices: Arc::new(matrices), is_transposed: false })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    RowMajor,
    ColumnMajor,
    Strided,
}

/// A, B, D or the bias of a GEMM.
#[derive(Debug, Clone)]
pub(crate) struct Operand {
    pub format: Format,
    pub placement: Placement,
    /// One for each block, if the format has them. A stride is 0 along a side that is whole.
    pub scales: Stack,
    /// i32, each with those of eight neighbouring blocks, along the side on which a block has length 1.
    pub zero_points: Stack,
    /// f32, one for each element: at least one of its strides is 0.
    pub global_scales: Stack,
    /// The offset in the workspace of an i32 for each index of the ragged dimension: its place in the
    /// data and in the scales. So A is gathered, or with ragged K one of A and B, or D is scattered. No
    /// two rows of D have the same.
    pub row_index: Option<usize>,

    // `classify` sets the rest. Empty matrices are never read, so they count for none of it.
    pub layout: Layout,
    /// Divides every address, and every stride but the layout's unit one.
    pub alignment_bytes: usize,
    /// The largest power of two that divides each contiguous dimension, unless all are empty.
    pub contiguous_multiple: Option<usize>,
    /// The longest.
    pub leading_dimension_bytes: usize,
}

impl From<Typed> for Operand {
    fn from(Typed { matrix, dtype }: Typed) -> Self {
        Self::new(dtype, matrix)
    }
}

/// What the matrices so far have in common, in one layout.
#[derive(Clone, Copy, Default)]
struct Common {
    /// The low bits that any address or stride leaves set, and likewise any contiguous dimension.
    address_bits: usize,
    length_bits: usize,
    leading_dimension_bytes: usize,
}

impl Operand {
    pub fn new(dtype: DType, placement: impl Into<Placement>) -> Self {
        Self {
            format: dtype.into(),
            placement: placement.into(),
            scales: Stack::default(),
            zero_points: Stack::default(),
            global_scales: Stack::default(),
            row_index: None,
            layout: Layout::Strided,
            alignment_bytes: 1,
            contiguous_multiple: Some(1),
            leading_dimension_bytes: 0,
        }
    }

    pub fn dtype(&self) -> DType {
        self.format.element
    }

    /// Whether it has that layout, with lines that begin on whole vectors. An empty one has any.
    pub fn is_aligned_as(&self, layout: Layout) -> bool {
        self.contiguous_multiple.is_none()
            || self.layout == layout && self.alignment_bytes >= VECTOR_BYTES
    }

    pub fn matrix(&self, group: usize) -> Matrix {
        match &self.placement {
            Placement::Stack(stack) => stack.get(group, self.dtype()),
            Placement::List(list) => list.get(group),
            Placement::Pointers { .. } => unreachable!("only the device knows those addresses"),
        }
    }

    /// Drops so many of each matrix's first rows and columns. Any scales are for single rows or for
    /// all, and no column of them is dropped.
    pub(super) fn skip(&mut self, rows: usize, cols: usize) {
        if (rows, cols) == (0, 0) {
            return;
        }
        let dtype = self.dtype();
        let rest = |matrix: Matrix, dtype: DType| {
            let skipped = dtype.bytes_of(rows * matrix.row_stride + cols * matrix.col_stride);
            Matrix { address: matrix.address + skipped, ..matrix }
        };
        match &mut self.placement {
            Placement::Stack(Stack { first, .. }) | Placement::Pointers { first, .. } => {
                *first = rest(*first, dtype);
            }
            Placement::List(list) => {
                self.placement = Vec::from_iter(list.iter().map(|it| rest(it, dtype))).into();
            }
        }
        if let Some(format) = self.format.scales {
            self.scales.first = rest(self.scales.first, format.dtype);
        }
    }

    #[must_use]
    pub fn with_scales(self, format: ScaleFormat, scales: Stack) -> Self {
        Self { format: Format { scales: Some(format), ..self.format }, scales, ..self }
    }

    /// Its scales are transposed with it.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        match &mut self.placement {
            Placement::Stack(Stack { first, .. }) | Placement::Pointers { first, .. } => {
                *first = first.transposed();
            }
            Placement::List(list) => list.is_transposed ^= true,
        }
        self.format.scales = self.format.scales.map(ScaleFormat::transposed);
        for stack in [&mut self.scales, &mut self.zero_points, &mut self.global_scales] {
            *stack = stack.transposed();
        }
        self.layout = match self.layout {
            Layout::RowMajor => Layout::ColumnMajor,
            Layout::ColumnMajor => Layout::RowMajor,
            Layout::Strided => Layout::Strided,
        };
        self
    }

    /// Those of its groups, numbered from 0. What [`classify`](Self::classify) found holds for them.
    #[must_use]
    pub fn of_groups(&self, groups: Range<usize>) -> Self {
        let first = groups.start;
        let placement = match &self.placement {
            Placement::Stack(stack) => Placement::Stack(stack.skip(first, self.dtype())),
            Placement::List(list) => Vec::from_iter(groups.map(|group| list.get(group))).into(),
            Placement::Pointers { .. } => unreachable!("segments have no range of groups"),
        };
        Self {
            placement,
            scales: self.scales.skip(first, self.format.scales.map_or(DType::F32, |it| it.dtype)),
            zero_points: self.zero_points.skip(first, DType::I32),
            global_scales: self.global_scales.skip(first, DType::F32),
            ..*self
        }
    }

    /// Finds its layout and alignment. `extent` gives a group's rows and columns, and
    /// `batch_stride` leads through one more dimension, outside the groups.
    pub fn classify(&mut self, batch_stride: usize, extent: impl Fn(usize) -> Extent) {
        let (first, list, group_stride) = match &self.placement {
            Placement::Stack(stack) => (Some(stack.first), None, stack.group_stride),
            Placement::List(list) => (None, Some(list), 0),
            Placement::Pointers { first, .. } => (Some(*first), None, 0),
        };
        let bytes = |stride: usize| self.format.element.bytes_of(stride);
        let address_bits = bytes(group_stride) | bytes(batch_stride);
        // For each layout, `None` once a matrix does not have it.
        let start = (address_bits < STRIDE_LIMIT_BYTES)
            .then(|| Common { address_bits, ..Common::default() });
        let (mut row_major, mut column_major) = (start, start);
        let matrices = first.into_iter().chain(list.into_iter().flat_map(MatrixList::iter));
        for (group, matrix) in matrices.enumerate() {
            let (rows, cols) = extent(group);
            if rows == 0 || cols == 0 {
                continue;
            }
            let extend = |common: Option<Common>, unit: usize, leading: usize, length: usize| {
                let fits = unit == 1 && leading >= length && bytes(leading) < STRIDE_LIMIT_BYTES;
                common.filter(|_| fits).map(|common| Common {
                    address_bits: common.address_bits | matrix.address | bytes(leading),
                    length_bits: common.length_bits | length,
                    leading_dimension_bytes: common.leading_dimension_bytes.max(bytes(leading)),
                })
            };
            row_major = extend(row_major, matrix.col_stride, matrix.row_stride, cols);
            column_major = extend(column_major, matrix.row_stride, matrix.col_stride, rows);
        }
        let strided = Common { address_bits: bytes(1), length_bits: 1, ..Common::default() };
        let (layout, common) = match (row_major, column_major) {
            (Some(common), _) => (Layout::RowMajor, common),
            (_, Some(common)) => (Layout::ColumnMajor, common),
            (None, None) => (Layout::Strided, strided),
        };
        self.layout = layout;
        self.alignment_bytes = 1 << (common.address_bits | FULL_ALIGNMENT).trailing_zeros();
        self.contiguous_multiple = 1usize.checked_shl(common.length_bits.trailing_zeros());
        self.leading_dimension_bytes = common.leading_dimension_bytes;
    }
}
