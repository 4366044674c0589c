//! Calls get only the fastest instruction set, so these try each one that the CPU has.

use std::ops::Range;

use half::{bf16, f16};

use super::{Block, Buffers, Multiply, Tile, available};
use crate::ir::{DType, Extent, Matrix};

/// M, K and N. They end within a vector, a microkernel, a k-block and a part of the packed A.
const SHAPES: [[usize; 3]; 9] = [
    [1, 1, 1],
    [2, 33, 7],
    [3, 64, 64],
    [4, 31, 65],
    [5, 130, 17],
    [7, 2083, 6],
    [12, 67, 131],
    [70, 515, 18],
    [131, 2050, 2],
];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Layout {
    Rows,
    Columns,
    Strided,
    GatheredRows,
    GatheredColumns,
}

/// A matrix with NaN around it and between its lines, at an address that suits no vector.
struct Stored {
    bits: Vec<u16>,
    dtype: DType,
    extent: Extent,
    layout: Layout,
    strides: [usize; 2],
    index: Vec<i32>,
}

impl Stored {
    fn new(dtype: DType, layout: Layout, extent: Extent, value: Values) -> Self {
        let (rows, cols) = extent;
        let (strides, gathered) = match layout {
            Layout::Rows => ([cols + 3, 1], 0),
            Layout::Columns => ([1, rows + 3], 0),
            Layout::Strided => ([2 * cols + 3, 2], 0),
            Layout::GatheredRows => ([cols + 3, 1], rows),
            Layout::GatheredColumns => ([1, rows + 3], cols),
        };
        let mut bits = vec![0x7fff; 2 * (rows + 3) * (cols + 3)];
        for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
            let i = if layout == Layout::GatheredRows { rows - 1 - row } else { row };
            let j = if layout == Layout::GatheredColumns { cols - 1 - col } else { col };
            bits[1 + i * strides[0] + j * strides[1]] = match dtype {
                DType::F16 => f16::from_f32(value(row, col)).to_bits(),
                _ => bf16::from_f32(value(row, col)).to_bits(),
            };
        }
        Self { bits, dtype, extent, layout, strides, index: (0..gathered as i32).rev().collect() }
    }

    fn block(&self) -> Block<'_> {
        let matrix = Matrix::at(self.bits[1..].as_ptr().expose_provenance(), self.strides);
        // SAFETY: `new` made room for each element, and the index is a permutation.
        unsafe {
            let block = Block::new(matrix.typed(self.dtype), 0, self.extent);
            match self.layout {
                Layout::GatheredRows => block.indexed(Some(&self.index)),
                Layout::GatheredColumns => {
                    block.transposed().indexed(Some(&self.index)).transposed()
                }
                _ => block,
            }
        }
    }
}

type Values<'a> = &'a dyn Fn(usize, usize) -> f32;

/// A microkernel, and the layouts that it is given.
#[derive(Debug, Clone, Copy)]
struct Case {
    dtype: DType,
    multiply: Multiply,
    layouts: [Layout; 2],
}

fn cases(layouts_of_a: &[Layout]) -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [DType::Bf16, DType::F16] {
        for multiply in available(dtype) {
            for of_b in [Layout::Rows, Layout::Columns, Layout::GatheredRows] {
                let case = |&of_a| Case { dtype, multiply, layouts: [of_a, of_b] };
                cases.extend(layouts_of_a.iter().map(case));
            }
        }
    }
    assert_eq!(cases.is_empty(), !is_x86_feature_detected!("avx2"));
    cases
}

impl Case {
    fn operands(&self, [m, k, n]: [usize; 3], a: Values, b: Values) -> [Stored; 2] {
        let [of_a, of_b] = self.layouts;
        [Stored::new(self.dtype, of_a, (m, k), a), Stored::new(self.dtype, of_b, (k, n), b)]
    }

    /// Those rows and columns of the product. The buffers begin as NaN.
    fn product(&self, [a, b]: &[Stored; 2], rows: Range<usize>, cols: Range<usize>) -> Vec<f32> {
        let (k, stale) = (a.extent.1, || vec![f32::from_bits(0x7fff_7fff); 1 << 12]);
        let (a, b) = (a.block().part(rows, 0..k), b.block().part(0..k, cols));
        let (mut sums, buffers) = (stale(), &mut Buffers { a: stale(), b: stale(), spare: vec![] });
        // SAFETY: it is one of those available.
        let stride = unsafe { (self.multiply)(Tile { a, b, accumulators: &mut sums, buffers }) };
        sums.chunks(stride).take(a.rows).flat_map(|row| &row[..b.cols]).copied().collect()
    }

    /// The result equals a plain loop's, in which any NaN stands for another.
    fn assert_exact(&self, shape @ [m, k, n]: [usize; 3], a: Values, b: Values) {
        let found = self.product(&self.operands(shape, a, b), 0..m, 0..n);
        assert_eq!(found.len(), m * n);
        for (at, found) in found.into_iter().enumerate() {
            let expected = (0..k).fold(0.0, |sum, i| sum + a(at / n, i) * b(i, at % n));
            let is_right =
                found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
            assert!(is_right, "{self:?}, {shape:?}: element {at} is {found}, not {expected}");
        }
    }
}

/// From -128 to 127, with no pattern that a wrong index would keep.
fn scrambled(row: usize, col: usize) -> f32 {
    let seed = (row as u64 * 4099 + col as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    f32::from(((seed ^ seed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as i8)
}

#[test]
fn small_integers_are_exact_in_every_layout() {
    use Layout::*;
    for case in cases(&[Rows, Columns, Strided, GatheredRows, GatheredColumns]) {
        for shape in SHAPES {
            case.assert_exact(shape, &|i, j| scrambled(i, j) % 8.0, &|i, j| scrambled(j + 999, i));
        }
    }
}

/// A padding zero must never meet one of them.
#[test]
fn infinities_and_nans_reach_only_their_own_sums() {
    for case in cases(&[Layout::Rows, Layout::Columns]) {
        for (k, at) in [(1, 0), (33, 0), (33, 32), (34, 33), (64, 17)] {
            let special = |line: usize, i: usize| match line {
                1 if i == at => f32::INFINITY,
                3 if i == at => f32::NEG_INFINITY,
                4 if i == at => f32::NAN,
                2 => 0.0,
                _ => 1.0,
            };
            case.assert_exact([7, k, 6], &special, &|i, col| special(col, i));
        }
    }
}

#[test]
fn subnormals_of_f16_count() {
    for case in cases(&[Layout::Rows]).into_iter().filter(|case| case.dtype == DType::F16) {
        case.assert_exact([2, 40, 5], &|i, j| scrambled(i, j) * 2f32.powi(-24), &scrambled);
    }
}

#[test]
fn no_bit_depends_on_the_tile() {
    let shape @ [m, k, n] = [70, 2100, 67];
    let value = |i, j| scrambled(i, j) / (scrambled(j, i).abs() + 3.0);
    for case in cases(&[Layout::Rows]) {
        let operands = case.operands(shape, &value, &value);
        let whole = case.product(&operands, 0..m, 0..n);
        for (rows, cols) in [(69..70, 0..n), (1..3, 5..6), (3..14, 1..66)] {
            let expected = rows.clone().flat_map(|row| &whole[row * n..][cols.clone()]);
            let found = case.product(&operands, rows, cols.clone());
            assert!(found.iter().eq(expected), "{case:?}, K = {k}");
        }
    }
}
