//! Block-sparse GEMMs, a tile for each of rayon's threads. A tile gathers its blocks side by
//! side, so that `gemm` sees a long K or N.

use std::ops::Range;

use rayon::prelude::*;

use super::block::Block;
use super::tiles::TILE;
use crate::ir::{BlockRows, Gemm, Placement, Shape, Sparsity};

/// The operands' places among the batch strides.
const A: usize = 0;
const B: usize = 1;
const D: usize = 2;

/// Made only by `run`, whose caller keeps the GEMM's memory alive.
struct Work<'a> {
    gemm: &'a Gemm,
    sparsity: &'a Sparsity,
    table: &'a [i32],
    workspace: usize,
}

/// Some blocks of one block row.
struct Span<'a> {
    batch: usize,
    head: usize,
    rows: Range<usize>,
    /// Each one's block column and index.
    entries: &'a [[i32; BlockRows::ENTRY_LEN]],
}

#[derive(Default)]
struct Buffers {
    a: Vec<f32>,
    b: Vec<f32>,
    accumulators: Vec<f32>,
}

/// Copies parts of one width below each other. It reads each in the order of its memory.
fn stack<'p, 's>(
    parts: impl Iterator<Item = Block<'p>> + Clone,
    cols: usize,
    to: &'s mut Vec<f32>,
) -> Block<'s> {
    let rows = parts.clone().map(|part| part.rows).sum();
    to.resize(rows * cols, 0.0);
    let (by_columns, mut first) = (parts.clone().all(|part| part.is_by_columns()), 0);
    for part in parts {
        if by_columns {
            part.transposed().upcast_rows(&mut to[first..], rows);
        } else {
            part.upcast_rows(&mut to[first * cols..], cols);
        }
        first += part.rows;
    }
    if by_columns { Block::dense(to, rows).transposed() } else { Block::dense(to, cols) }
}

impl<'a> Work<'a> {
    fn range_of(&self, place: i32) -> Range<usize> {
        let block = self.sparsity.grid.block;
        place as usize * block..(place as usize + 1) * block
    }

    fn span(&self, spans: usize, batch: usize, index: usize) -> Span<'a> {
        let BlockRows { per_head, entries, .. } = self.sparsity.rows;
        let [row, first, end] = self.table[spans..].as_chunks().0[index].map(|at: i32| at as usize);
        let entries = &self.table[entries..].as_chunks().0[first..end];
        Span { batch, head: row / per_head, rows: self.range_of((row % per_head) as i32), entries }
    }

    /// Operand `side` of `a`, `b` and `d`: a head's matrix, or one block.
    fn matrix(&self, side: usize, batch: usize, group: usize) -> Block<'a> {
        let (gemm, block) = (self.gemm, self.sparsity.grid.block);
        let Shape { m, n, k } = gemm.geometry.shape;
        let (operand, extent) = match (side, self.sparsity.is_output_sparse) {
            (A, false) => (&gemm.a, (block, block)),
            (A, true) => (&gemm.a, (m, k)),
            (B, _) => (&gemm.b, (k, n)),
            (_, false) => (&gemm.d, (m, n)),
            (_, true) => (&gemm.d, (block, block)),
        };
        let Placement::Stack(mut stack) = operand.placement else {
            unreachable!("sparse GEMMs take no lists")
        };
        let dtype = operand.dtype();
        stack.first.address += dtype.bytes_of(batch * self.sparsity.batch_strides[side]);
        // SAFETY: a layout's tables lead only to heads and blocks that there are, and no output
        // overlaps an input.
        unsafe { Block::new(stack.get(group, dtype).typed(dtype), self.workspace, extent) }
    }

    /// Stores `d`'s share of each row of the accumulators, which begins at `first`.
    fn store(&self, d: Block, accumulators: &mut [f32], first: usize, has_terms: bool) {
        let epilogue = &self.gemm.epilogue;
        if !has_terms && epilogue.accumulate {
            return;
        }
        for (row, accumulators) in
            accumulators.chunks_exact_mut(accumulators.len() / d.rows).enumerate()
        {
            let accumulators = &mut accumulators[first..][..d.cols];
            // An empty sum stays +0 whatever alpha is.
            accumulators
                .iter_mut()
                .for_each(|sum| *sum = if has_terms { epilogue.alpha * *sum } else { 0. });
            // SAFETY: it is the output, no two of whose elements overlap, and tiles are disjoint.
            unsafe { d.store_row(row, accumulators, epilogue.accumulate) };
        }
    }

    fn sdd(&self, span: Span, Buffers { a, b, accumulators }: &mut Buffers) {
        let (block, k) = (span.rows.len(), self.gemm.geometry.shape.k);
        accumulators.resize(block * block * span.entries.len(), 0.0);
        for first in (0..k).step_by(TILE.k) {
            let ks = first..k.min(first + TILE.k);
            let rows = self.matrix(A, span.batch, span.head);
            let cols = self.matrix(B, span.batch, span.head).transposed();
            let cols = span.entries.iter().map(|&[at, _]| cols.part(self.range_of(at), ks.clone()));
            let cols = stack(cols, ks.len(), b).transposed();
            let rows = rows.part(span.rows.clone(), ks).upcast(a);
            // SAFETY: the accumulators are a buffer of this thread's own.
            unsafe { Block::dense(accumulators, cols.cols).multiply(rows, cols, first > 0) };
        }
        for (i, &[_, index]) in span.entries.iter().enumerate() {
            self.store(self.matrix(D, span.batch, index as usize), accumulators, i * block, k > 0);
        }
    }

    fn dsd(&self, span: Span, cols: Range<usize>, to: &mut Buffers) {
        let (block, Buffers { a, b, accumulators }) = (span.rows.len(), to);
        accumulators.resize(block * cols.len(), 0.0);
        for (k_block, entries) in span.entries.chunks(TILE.k / block).enumerate() {
            let stored = |&[_, index]: &[i32; 2]| self.matrix(A, span.batch, index as usize);
            let blocks = stack(entries.iter().map(|at| stored(at).transposed()), block, a);
            let dense = self.matrix(B, span.batch, span.head);
            let rows = entries.iter().map(|&[at, _]| dense.part(self.range_of(at), cols.clone()));
            let rows = stack(rows, cols.len(), b);
            // SAFETY: the accumulators are a buffer of this thread's own.
            unsafe {
                Block::dense(accumulators, cols.len()).multiply(
                    blocks.transposed(),
                    rows,
                    k_block > 0,
                )
            };
        }
        let d = self.matrix(D, span.batch, span.head).part(span.rows, cols);
        self.store(d, accumulators, 0, !span.entries.is_empty());
    }
}

/// # Safety
/// The GEMM's tensors and its layout are alive, and nothing else writes them meanwhile.
pub(super) unsafe fn run(gemm: &Gemm, sparsity: &Sparsity, workspace: usize) {
    let Sparsity { grid, rows, batches, .. } = *sparsity;
    let table = std::ptr::with_exposed_provenance(sparsity.table.locate(workspace));
    // SAFETY: the caller's promise.
    let table = unsafe { std::slice::from_raw_parts(table, grid.table_len()) };
    let work = Work { gemm, sparsity, table, workspace };
    if sparsity.is_output_sparse {
        let spans = table[rows.span_count] as usize;
        (0..batches * spans).into_par_iter().for_each_init(Buffers::default, |buffers, tile| {
            work.sdd(work.span(rows.spans, tile / spans, tile % spans), buffers);
        });
    } else {
        let (n, count) = (gemm.geometry.shape.n, grid.heads * rows.per_head);
        let across = n.div_ceil(TILE.n);
        let tiles = (0..batches * count * across).into_par_iter();
        tiles.for_each_init(Buffers::default, |buffers, tile| {
            let (row, col) = (tile / across, tile % across * TILE.n);
            let span = work.span(rows.by_length, row / count, row % count);
            work.dsd(span, col..n.min(col + TILE.n), buffers);
        });
    }
}
