//! Rectangles of host memory of any element type, and their product in f32 through the `gemm` crate.

use std::ops::Range;
use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vectorized;
use crate::ir::{DType, Extent, Matrix, Number, Typed, with_element};

/// Elements that are readable for `'a`, and written only through its `unsafe` methods.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    address: usize,
    dtype: DType,
    pub rows: usize,
    pub cols: usize,
    row_stride: usize,
    col_stride: usize,
    /// If set, each row's number in memory.
    row_index: Option<&'a [i32]>,
    /// Likewise. Such a block is read only through its transpose.
    col_index: Option<&'a [i32]>,
}

impl<'a> Block<'a> {
    /// # Safety
    /// The elements are as the type says. If there are none, the address may be anything.
    pub unsafe fn new(Typed { matrix, dtype }: Typed, workspace: usize, extent: Extent) -> Self {
        let (Matrix { row_stride, col_stride, .. }, (rows, cols)) = (matrix, extent);
        let address = matrix.locate(workspace);
        Self {
            address,
            dtype,
            rows,
            cols,
            row_stride,
            col_stride,
            row_index: None,
            col_index: None,
        }
    }

    /// # Safety
    /// The rows that the index names are as the type says, once [`part`](Self::part) has left only
    /// those in use.
    pub unsafe fn indexed(self, row_index: Option<&'a [i32]>) -> Self {
        Self { row_index, ..self }
    }

    pub fn dense(elements: &'a mut [f32], cols: usize) -> Self {
        let matrix = Matrix::at(elements.as_mut_ptr().expose_provenance(), [cols, 1]);
        // SAFETY: they are the borrowed slice's.
        unsafe { Self::new(matrix.typed(DType::F32), 0, (elements.len() / cols, cols)) }
    }

    /// `T` is the block's type.
    fn row<T>(&self, row: usize) -> *mut T {
        assert!(self.col_index.is_none());
        let row = self.row_index.map_or(row, |index| index[row] as usize);
        std::ptr::with_exposed_provenance_mut::<T>(self.address).wrapping_add(row * self.row_stride)
    }

    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let first_row = if self.row_index.is_some() { 0 } else { rows.start };
        let first_col = if self.col_index.is_some() { 0 } else { cols.start };
        let skipped = first_row * self.row_stride + first_col * self.col_stride;
        Self {
            address: self.address.wrapping_add(self.dtype.bytes_of(skipped)),
            rows: rows.len(),
            cols: cols.len(),
            row_index: self.row_index.map(|index| &index[rows]),
            col_index: self.col_index.map(|index| &index[cols]),
            ..self
        }
    }

    /// Its first address, and the bytes in a row and between rows, if its rows are evenly spaced slices.
    pub fn spacing(&self) -> Option<[usize; 3]> {
        let [len, stride] = [self.cols, self.row_stride].map(|count| self.dtype.bytes_of(count));
        (self.has_contiguous_rows() && self.row_index.is_none()).then_some([
            self.address,
            len,
            stride,
        ])
    }

    pub fn is_by_columns(&self) -> bool {
        self.row_index.is_none() && (self.row_stride < self.col_stride || self.col_index.is_some())
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether each row's elements follow each other in memory.
    pub fn has_contiguous_rows(&self) -> bool {
        self.col_stride == 1 && self.col_index.is_none()
    }

    /// A contiguous row of 16-bit elements.
    #[inline(always)]
    pub fn bits(&self, row: usize) -> &'a [u16] {
        assert!(row < self.rows && self.cols > 0 && self.col_stride == 1);
        assert!(matches!(self.dtype, DType::Bf16 | DType::F16));
        // SAFETY: the row is within the block, and with a unit stride it is a slice.
        unsafe { slice::from_raw_parts(self.row(row), self.cols) }
    }

    /// Any row of 16-bit elements. One that is not contiguous is copied to `spare`.
    #[inline(always)]
    pub fn bits_through<'s>(&'s self, row: usize, spare: &'s mut Vec<u16>) -> &'s [u16] {
        if self.has_contiguous_rows() {
            return self.bits(row);
        }
        assert!(row < self.rows && matches!(self.dtype, DType::Bf16 | DType::F16));
        let first = Self { col_index: None, ..*self }.row::<u16>(row);
        spare.clear();
        spare.extend((0..self.cols).map(|col| {
            let col = self.col_index.map_or(col, |index| index[col] as usize);
            // SAFETY: the element is within the row.
            unsafe { first.wrapping_add(col * self.col_stride).read() }
        }));
        spare
    }

    pub fn transposed(self) -> Self {
        let (row_index, col_index) = (self.col_index, self.row_index);
        let Self { rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride, .. } =
            self;
        Self { rows, cols, row_stride, col_stride, row_index, col_index, ..self }
    }

    /// Copies it to the start of `to`, row after row.
    pub fn upcast_into(self, to: &mut [f32]) {
        self.upcast_rows(to, self.cols);
    }

    /// The same, with rows that begin `stride` apart.
    pub fn upcast_rows(self, to: &mut [f32], stride: usize) {
        for row in 0..self.rows {
            let to = &mut to[row * stride..][..self.cols];
            // SAFETY: the row is within the block, and with a unit stride it is a slice.
            unsafe {
                match (self.dtype, self.col_stride) {
                    (DType::F16, 1) => slice::from_raw_parts(self.row::<f16>(row), to.len())
                        .convert_to_f32_slice(to),
                    (dtype, 1) => with_element!(dtype, |T| {
                        let from = slice::from_raw_parts(self.row::<T>(row), to.len());
                        to.iter_mut().zip(from).for_each(|(to, from)| *to = from.upcast());
                    }),
                    (dtype, col_stride) => with_element!(dtype, |T| {
                        let (from, cols) = (self.row::<T>(row), to.iter_mut().enumerate());
                        cols.for_each(|(col, to)| *to = from.add(col * col_stride).read().upcast());
                    }),
                }
            }
        }
    }

    /// Whether [`multiply`](Self::multiply) takes it as it is.
    pub fn is_plain_f32(&self) -> bool {
        self.dtype == DType::F32 && self.row_index.is_none() && self.col_index.is_none()
    }

    /// A copy in `spare`, read in the order of its memory.
    pub fn upcast<'s>(self, spare: &'s mut Vec<f32>) -> Block<'s> {
        if self.is_by_columns() {
            return self.transposed().upcast(spare).transposed();
        }
        spare.resize(self.rows * self.cols, 0.0);
        self.upcast_into(spare);
        Block::dense(spare, self.cols)
    }

    /// Writes `values` to a row, or adds them to it, with one rounding.
    ///
    /// # Safety
    /// The row is writable, and nothing else uses it meanwhile.
    pub unsafe fn store_row(self, row: usize, values: &[f32], accumulate: bool) {
        assert!(row < self.rows && values.len() == self.cols);
        // SAFETY: the caller's promise, and with a unit stride the row is a slice.
        unsafe {
            match (self.dtype, self.col_stride, accumulate) {
                (DType::F16, 1, false) => {
                    slice::from_raw_parts_mut(self.row::<f16>(row), self.cols)
                        .convert_from_f32_slice(values)
                }
                (DType::Bf16, 1, _) => {
                    let to = slice::from_raw_parts_mut(self.row::<bf16>(row), self.cols);
                    vectorized(
                        #[inline(always)]
                        move || {
                            for (to, &value) in to.iter_mut().zip(values) {
                                *to = bf16::downcast(if accumulate {
                                    value + to.upcast()
                                } else {
                                    value
                                });
                            }
                        },
                    )
                }
                _ => self.store_any_row(row, values, accumulate),
            }
        }
    }

    /// # Safety
    /// As for [`store_row`](Self::store_row), which has checked the extents.
    unsafe fn store_any_row(self, row: usize, values: &[f32], accumulate: bool) {
        with_element!(self.dtype, |T| {
            let first = self.row::<T>(row);
            let store = |col_stride: usize| {
                for (col, &value) in values.iter().enumerate() {
                    // SAFETY: the element is within the row.
                    unsafe {
                        let element = first.add(col * col_stride);
                        let sum = if accumulate { value + element.read().upcast() } else { value };
                        element.write(T::downcast(sum));
                    }
                }
            };
            // The constant lets the common case vectorise.
            if self.col_stride == 1 { store(1) } else { store(self.col_stride) }
        })
    }

    /// Replaces each f32 by what `change` makes of it, its row and its column.
    ///
    /// # Safety
    /// It is writable, and nothing else uses it meanwhile.
    pub unsafe fn update(self, change: impl Fn(f32, usize, usize) -> f32) {
        assert!(self.is_plain_f32());
        for (row, col) in (0..self.rows).flat_map(|row| (0..self.cols).map(move |col| (row, col))) {
            // SAFETY: the element is within the block, and the caller answers for the rest.
            let value = unsafe { &mut *self.row::<f32>(row).add(col * self.col_stride) };
            *value = change(*value, row, col);
        }
    }

    /// Writes `a * b` to it, or adds that, on this thread.
    ///
    /// # Safety
    /// It is writable, overlaps neither itself nor an operand, and nothing else uses it meanwhile.
    pub unsafe fn multiply(self, a: Block, b: Block, adds: bool) {
        let (m, n, k) = (a.rows, b.cols, a.cols);
        assert!((self.rows, self.cols, b.rows) == (m, n, k));
        assert!([self, a, b].iter().all(Block::is_plain_f32));
        let [[d_col, d_row], [a_col, a_row], [b_col, b_row]] =
            [self, a, b].map(|block| [block.col_stride as isize, block.row_stride as isize]);
        // SAFETY: the sizes and types were just checked, the operands are readable, and the caller
        // answers for the rest.
        unsafe {
            #[rustfmt::skip]
            gemm::gemm(
                m, n, k,
                self.row::<f32>(0), d_col, d_row, adds,
                a.row(0), a_col, a_row,
                b.row(0), b_col, b_row,
                1.0, 1.0, false, false, false, gemm::Parallelism::None,
            );
        }
    }
}
