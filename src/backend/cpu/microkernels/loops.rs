//! The two main loops, for any instruction set. Each follows B's memory, since B is the weights.
//!
//! Everything here is inlined into a function that enables the instructions. A closure would not
//! inherit those, so plain loops surround each use of them.

// The indices of the accumulators must be constants once these loops are unrolled.
#![allow(clippy::needless_range_loop)]

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::super::block::Block;
use super::isa::{COLS, Isa};
use super::prefetch::Prefetcher;
use super::{Buffers, Tile, is_along_k};

/// The words of K in a k-block of inner products. A microkernel's columns of B then stay in L1.
const INNER_DEPTH: usize = 1024;
/// The most words of A that inner products pack at a time, which stay in L2.
const INNER_WORDS: usize = 128 << 10;

/// How many columns of B ahead it prefetches, which is about what memory delivers within its latency.
const PREFETCHED_AHEAD: usize = 2 * COLS;

/// The least and the most words of K in a k-block of outer products. With a few rows, the packed B then
/// stays in L1. With many, the accumulators are seldom reloaded.
const OUTER_DEPTHS: [usize; 2] = [16, 128];

/// One cache line. It keeps lines whose length is a power of two out of each other's sets of the cache.
const PADDING_WORDS: usize = 16;

/// Calls a microkernel with its number of rows as a constant.
macro_rules! with_rows {
    ($rows:expr, $kernel:ident $arguments:tt) => {
        match $rows {
            1 => $kernel::<I, 1> $arguments,
            2 => $kernel::<I, 2> $arguments,
            3 => $kernel::<I, 3> $arguments,
            4 if const { I::ROWS >= 4 } => $kernel::<I, 4> $arguments,
            5 if const { I::ROWS >= 5 } => $kernel::<I, 5> $arguments,
            6 if const { I::ROWS >= 6 } => $kernel::<I, 6> $arguments,
            rows => unreachable!("no microkernel has {rows} rows"),
        }
    };
}

/// So many vectors of a buffer, from the start of a cache line. They hold anything.
#[inline(always)]
fn vectors<I: Isa>(buffer: &mut Vec<f32>, len: usize) -> &mut [I::Vector] {
    let words = len * I::LANES;
    buffer.resize(buffer.len().max(words + PADDING_WORDS), 0.0);
    let skipped = buffer.as_ptr().addr().wrapping_neg() / size_of::<f32>() % PADDING_WORDS;
    cast_slice_mut(&mut buffer[skipped..][..words])
}

#[inline(always)]
pub(super) fn multiply<I: Isa>(isa: I, tile: Tile) -> usize {
    match is_along_k(tile.b) {
        true => inner_products(isa, tile),
        false => outer_products(isa, tile),
    }
}

/// For a B that is contiguous along K, as `nn.Linear`'s weights are. The lanes run along K, so B is read
/// where it lies. They are added up after each k-block.
#[inline(always)]
fn inner_products<I: Isa>(isa: I, Tile { a, b, accumulators, buffers }: Tile) -> usize {
    let (m, k, n, b) = (a.rows, a.cols, b.cols, b.transposed());
    let (stride, step_len) = (n.next_multiple_of(COLS), I::LANES * I::DEPTH);
    accumulators.resize(m * stride, 0.0);
    for first_k in (0..k).step_by(INNER_DEPTH * I::DEPTH) {
        let ks = first_k..k.min(first_k + INNER_DEPTH * I::DEPTH);
        let steps = ks.len().div_ceil(step_len);
        let parts = m.div_ceil(INNER_WORDS / (steps * I::LANES));
        let height = m.div_ceil(parts).next_multiple_of(I::ROWS);
        for first_row in (0..m).step_by(height) {
            let a = a.part(first_row..m.min(first_row + height), ks.clone());
            let passes = a.rows.div_ceil(I::ROWS);
            let packed = vectors::<I>(&mut buffers.a, passes * steps * I::ROWS);
            for row in 0..a.rows {
                let line = a.bits_through(row, &mut buffers.spare);
                let packed = &mut packed[row / I::ROWS * steps * I::ROWS + row % I::ROWS..];
                for step in 0..steps {
                    packed[step * I::ROWS] = isa.along_k(line, step * step_len);
                }
            }
            for col in (0..n).step_by(COLS) {
                // Past the end, the last column fills the accumulators' padding.
                let (mut lines, mut tails) = ([&[][..]; COLS], [I::Vector::zeroed(); COLS]);
                for i in 0..COLS {
                    lines[i] = &b.bits((col + i).min(n - 1))[ks.clone()];
                    if !ks.len().is_multiple_of(step_len) {
                        tails[i] = isa.along_k(lines[i], (steps - 1) * step_len);
                    }
                }
                let ahead = col + PREFETCHED_AHEAD;
                let next = b.part(n.min(ahead)..n.min(ahead + COLS), ks.clone());
                let mut prefetcher = Prefetcher::new(next, passes * steps);
                for (pass, packed) in packed.chunks_exact(steps * I::ROWS).enumerate() {
                    let rows = I::ROWS.min(a.rows - pass * I::ROWS);
                    let to = &mut accumulators[(first_row + pass * I::ROWS) * stride + col..];
                    let to = Target { to, stride, adds: first_k > 0 };
                    with_rows!(
                        rows,
                        inner_kernel(isa, packed, (lines, &tails), to, &mut prefetcher)
                    );
                }
            }
        }
    }
    stride
}

/// A microkernel's part of the tile's accumulators.
struct Target<'a> {
    to: &'a mut [f32],
    stride: usize,
    /// Whether they hold the sums of earlier k-blocks.
    adds: bool,
}

/// `a` has a vector of each of `I::ROWS` rows for each step along K. If `b` ends within a step, `tails` has
/// that step's vectors.
#[inline(always)]
fn inner_kernel<I: Isa, const ROWS: usize>(
    isa: I,
    a: &[I::Vector],
    (b, tails): ([&[u16]; COLS], &[I::Vector; COLS]),
    Target { to, stride, adds }: Target,
    prefetcher: &mut Prefetcher,
) {
    let (k, step_len) = (b[0].len(), I::LANES * I::DEPTH);
    assert!(b.iter().all(|line| line.len() == k));
    let (whole, last) = a.split_at(k / step_len * I::ROWS);
    let mut sums = [[I::Vector::zeroed(); COLS]; ROWS];
    for (step, a) in whole.chunks_exact(I::ROWS).enumerate() {
        prefetcher.step(isa);
        for col in 0..COLS {
            // SAFETY: the line has that many whole steps.
            let b = unsafe { isa.load_along_k(b[col].as_ptr().add(step * step_len)) };
            for row in 0..ROWS {
                sums[row][col] = isa.multiply_add(a[row], b, sums[row][col]);
            }
        }
    }
    if let Some(a) = last.first_chunk::<ROWS>() {
        for col in 0..COLS {
            for row in 0..ROWS {
                sums[row][col] = isa.multiply_add(a[row], tails[col], sums[row][col]);
            }
        }
    }
    let mut reduced = [[0.0; COLS]; ROWS];
    for row in 0..ROWS {
        reduced[row] = isa.reduce(sums[row]);
    }
    for row in 0..ROWS {
        let to = &mut to[row * stride..][..COLS];
        for col in 0..COLS {
            to[col] = if adds { to[col] + reduced[row][col] } else { reduced[row][col] };
        }
    }
}

/// For a B that is contiguous along N. The lanes run along N, and each adds its terms in the order of K,
/// so the depth of a k-block changes no bit.
#[inline(always)]
fn outer_products<I: Isa>(isa: I, Tile { a, b, accumulators, buffers }: Tile) -> usize {
    let (m, k, n, width) = (a.rows, a.cols, b.cols, COLS * I::LANES);
    let (panels, passes) = (n.div_ceil(width), m.div_ceil(I::ROWS));
    let stride = panels * width + PADDING_WORDS;
    accumulators.resize(m * stride, 0.0);
    let depth = I::DEPTH * (2 * m).clamp(OUTER_DEPTHS[0], OUTER_DEPTHS[1]);
    for first_k in (0..k).step_by(depth) {
        let ks = first_k..k.min(first_k + depth);
        let steps = ks.len().div_ceil(I::DEPTH);
        let Buffers { a: of_a, b: of_b, spare } = buffers;
        let (a, [row_stride, step_stride]) = pack_rows(isa, a.part(0..m, ks.clone()), of_a, spare);
        let next = b.part(ks.end..k.min(ks.end + depth), 0..n);
        let mut prefetcher = Prefetcher::new(next, (passes + 1) * panels * steps);
        let (b, panel_len) = (b.part(ks, 0..n), (steps + 1) * COLS);
        let packed = vectors::<I>(of_b, panels * panel_len);
        for step in 0..steps {
            let lines = lines_of::<I>(&b, step);
            for panel in 0..panels {
                prefetcher.step(isa);
                let packed = &mut packed[panel * panel_len + step * COLS..][..COLS];
                for (col, packed) in packed.iter_mut().enumerate() {
                    *packed = isa.across_k(lines, panel * width + col * I::LANES);
                }
            }
        }
        for (panel, b) in packed.chunks_exact(panel_len).enumerate() {
            for row in (0..m).step_by(I::ROWS) {
                let a = (&a[row * row_stride..], [row_stride, step_stride]);
                let to = &mut accumulators[row * stride + panel * width..];
                let (b, to) = (&b[..steps * COLS], Target { to, stride, adds: first_k > 0 });
                with_rows!(I::ROWS.min(m - row), outer_kernel(isa, a, b, to, &mut prefetcher));
            }
        }
    }
    stride
}

/// The rows of a block that one step along K takes. An odd K ends with an empty one.
#[inline(always)]
fn lines_of<'a, I: Isa>(block: &Block<'a>, step: usize) -> [&'a [u16]; 2] {
    let row = step * I::DEPTH;
    [block.bits(row), if I::DEPTH == 2 && row + 1 < block.rows { block.bits(row + 1) } else { &[] }]
}

/// A's words in the order of its memory, with the strides of a row and of a step along K.
#[inline(always)]
fn pack_rows<'a, I: Isa>(
    isa: I,
    a: Block,
    buffer: &'a mut Vec<f32>,
    spare: &mut Vec<u16>,
) -> (&'a [u32], [usize; 2]) {
    let (steps, transposed) = (a.cols.div_ceil(I::DEPTH), a.transposed());
    let is_by_columns = !a.has_contiguous_rows() && transposed.has_contiguous_rows();
    let (lines, words) = if is_by_columns { (steps, a.rows) } else { (a.rows, steps) };
    let len = words.div_ceil(I::LANES);
    // An odd stride uses all sets of the cache.
    let stride = len | 1;
    let packed = vectors::<I>(buffer, lines * stride);
    for (line, packed) in packed.chunks_exact_mut(stride).enumerate() {
        if is_by_columns {
            let lines = lines_of::<I>(&transposed, line);
            for (i, packed) in packed[..len].iter_mut().enumerate() {
                *packed = isa.across_k(lines, i * I::LANES);
            }
        } else {
            let line = a.bits_through(line, spare);
            for (i, packed) in packed[..len].iter_mut().enumerate() {
                *packed = isa.along_k(line, i * I::LANES * I::DEPTH);
            }
        }
    }
    let stride = stride * I::LANES;
    (cast_slice(packed), if is_by_columns { [1, stride] } else { [stride, 1] })
}

/// `b` has `COLS` vectors for each step along K.
#[inline(always)]
fn outer_kernel<I: Isa, const ROWS: usize>(
    isa: I,
    (a, [row_stride, step_stride]): (&[u32], [usize; 2]),
    b: &[I::Vector],
    Target { to, stride, adds }: Target,
    prefetcher: &mut Prefetcher,
) {
    assert!((ROWS - 1) * row_stride + (b.len() / COLS - 1) * step_stride < a.len());
    let to = to[..(ROWS - 1) * stride + COLS * I::LANES].as_mut_ptr();
    let mut sums = [[I::Vector::zeroed(); COLS]; ROWS];
    if adds {
        for row in 0..ROWS {
            // SAFETY: the row is within the slice.
            sums[row] =
                unsafe { to.add(row * stride).cast::<[I::Vector; COLS]>().read_unaligned() };
        }
    }
    let mut words = a.as_ptr();
    for b in b.chunks_exact(COLS) {
        prefetcher.step(isa);
        let mut a = [I::Vector::zeroed(); ROWS];
        for row in 0..ROWS {
            // SAFETY: the last index was checked.
            a[row] = isa.splat(unsafe { words.add(row * row_stride).read() });
        }
        for col in 0..COLS {
            for row in 0..ROWS {
                sums[row][col] = isa.multiply_add(a[row], b[col], sums[row][col]);
            }
        }
        words = words.wrapping_add(step_stride);
    }
    for row in 0..ROWS {
        // SAFETY: the row is within the slice.
        unsafe { to.add(row * stride).cast::<[I::Vector; COLS]>().write_unaligned(sums[row]) };
    }
}
