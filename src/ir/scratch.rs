//! The layout of a call's temporaries in the workspace.

use smallvec::SmallVec;

use super::{DType, Matrix, Typed, WORKSPACE_ALIGNMENT};

pub(crate) type Axes = SmallVec<[Axis; 3]>;

/// The stride counts elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Axis {
    pub len: usize,
    pub stride: usize,
}

/// The strides of a dense, row-major tensor. They saturate, for validation to refuse.
pub(crate) fn dense_strides(shape: &[usize]) -> SmallVec<[usize; 3]> {
    let mut strides = SmallVec::<[usize; 3]>::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

/// An N-D operand whose outer dimensions have no single stride. Kernels see a dense copy of it.
#[derive(Debug, Clone)]
pub(crate) struct DenseCopy {
    pub address: usize,
    pub dtype: DType,
    /// Without its dimensions of length 1.
    pub axes: Axes,
    /// The copy's, in the workspace.
    pub offset: usize,
    pub is_output: bool,
}

impl DenseCopy {
    /// The axes of the copy.
    pub fn dense_axes(&self) -> Axes {
        let shape = Vec::from_iter(self.axes.iter().map(|axis| axis.len));
        shape.iter().zip(dense_strides(&shape)).map(|(&len, stride)| Axis { len, stride }).collect()
    }
}

/// All steps of a plan share it. A kernel's own workspace follows it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Scratch {
    pub copies: Vec<DenseCopy>,
    pub bytes: usize,
    /// The caller's bound on the whole workspace. Widened weights and repacked operands get no
    /// more than what it leaves.
    pub limit: Option<usize>,
}

impl Scratch {
    /// Returns the offset of so many more bytes.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        // No allocation has the capped size, so such a call fails for want of memory.
        let end = offset + bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        self.bytes = end.min(isize::MAX as usize / 2 + 1);
        offset
    }

    /// The same for so many i32 or f32.
    pub fn words(&mut self, len: usize) -> usize {
        self.reserve(len * size_of::<i32>())
    }

    /// The same for a row-major matrix.
    pub fn matrix(&mut self, rows: usize, row_stride: usize, dtype: DType) -> Typed {
        Matrix::scratch(self.reserve(dtype.bytes_of(rows * row_stride)), row_stride).typed(dtype)
    }
}
