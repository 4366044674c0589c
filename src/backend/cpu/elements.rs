//! Elements, or runs of them, of a matrix whose type is known only at run time.

use std::ptr;

use super::block::Block;
use crate::ir::{DType, Matrix, Number, Typed, with_element};

#[derive(Clone, Copy)]
pub(crate) struct Elements {
    address: usize,
    strides: [usize; 2],
    dtype: DType,
}

impl Elements {
    /// # Safety
    /// Each element that is later named is alive and aligned. One that is written is writable, and
    /// no other thread uses it meanwhile.
    pub unsafe fn new(Typed { matrix, dtype }: Typed, workspace: usize) -> Self {
        let Matrix { row_stride, col_stride, .. } = matrix;
        Self { address: matrix.locate(workspace), strides: [row_stride, col_stride], dtype }
    }

    fn at<T>(&self, row: usize, col: usize) -> *mut T {
        let index = row * self.strides[0] + col * self.strides[1];
        ptr::with_exposed_provenance_mut(self.address + index * size_of::<T>())
    }

    #[inline]
    pub fn get(&self, row: usize, col: usize) -> f32 {
        // SAFETY: the promise of `new`, and the type is the matrix's.
        with_element!(self.dtype, |T| unsafe { self.at::<T>(row, col).read().upcast() })
    }

    pub fn set(&self, row: usize, col: usize, value: f32) {
        // SAFETY: as in `get`.
        with_element!(self.dtype, |T| unsafe { self.at::<T>(row, col).write(T::downcast(value)) })
    }

    /// The elements from `[row, col]` on, which are about to be named.
    fn run(&self, [row, col]: [usize; 2], len: usize) -> Block<'_> {
        let skipped = self.dtype.bytes_of(row * self.strides[0] + col * self.strides[1]);
        let matrix = Matrix::at(self.address + skipped, self.strides);
        // SAFETY: the promise of `new`.
        unsafe { Block::new(matrix.typed(self.dtype), 0, (1, len)) }
    }

    /// Like `get` for part of a row, but in vectors.
    pub(super) fn get_run(&self, first: [usize; 2], to: &mut [f32]) {
        self.run(first, to.len()).upcast_into(to);
    }

    /// Like `set` for part of a row, but in vectors.
    pub(super) fn set_run(&self, first: [usize; 2], values: &[f32]) {
        // SAFETY: the promise of `new`.
        unsafe { self.run(first, values.len()).store_row(0, values, false) }
    }

    /// Every `step`th column, from `first` on.
    pub(super) fn columns(&self, first: usize, step: usize) -> Self {
        let address = self.address + self.dtype.bytes_of(first * self.strides[1]);
        Self { address, strides: [self.strides[0], self.strides[1] * step], ..*self }
    }

    pub fn integer(&self, row: usize, col: usize) -> i64 {
        // SAFETY: as in `get`.
        unsafe {
            match self.dtype {
                DType::I64 => self.at::<i64>(row, col).read(),
                DType::I32 => self.at::<i32>(row, col).read().into(),
                other => unreachable!("no index is {other}"),
            }
        }
    }

    pub fn set_integer(&self, row: usize, col: usize, value: i32) {
        assert_eq!(self.dtype, DType::I32);
        // SAFETY: as in `get`.
        unsafe { self.at::<i32>(row, col).write(value) }
    }
}
