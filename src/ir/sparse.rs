//! A block-sparse layout's sizes, and where they put its tables. include/groupmm_shim_gemm.h
//! describes the tables' contents.

use std::fmt;

use super::{DType, Matrix, Route, SPAN_COLS, Scratch, Slots, Typed};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Grid {
    pub heads: usize,
    /// Of one head, in blocks.
    pub rows: usize,
    pub cols: usize,
    pub block: usize,
    /// How many are stored.
    pub blocks: usize,
}

/// Where the tables of a layout's block rows are, in i32 from the start of all.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BlockRows {
    pub per_head: usize,
    pub entries: usize,
    pub by_length: usize,
    pub span_count: usize,
    pub spans: usize,
    pub end: usize,
}

impl BlockRows {
    /// An entry has a block's column, and its index.
    pub const ENTRY_LEN: usize = 2;
    /// A span has a block row, its first entry and its end.
    pub const SPAN_LEN: usize = 3;
}

impl Grid {
    pub fn blocks_per_span(&self) -> usize {
        SPAN_COLS / self.block
    }

    /// Those of the layout, and of its transpose.
    pub fn block_rows(&self) -> [BlockRows; 2] {
        let from = |entries: usize, per_head: usize| {
            let count = self.heads * per_head;
            let most_spans = (self.blocks / self.blocks_per_span() + count).min(self.blocks);
            let by_length = entries + self.blocks * BlockRows::ENTRY_LEN;
            let span_count = by_length + count * BlockRows::SPAN_LEN;
            let spans = span_count + 1;
            let end = spans + most_spans * BlockRows::SPAN_LEN;
            BlockRows { per_head, entries, by_length, span_count, spans, end }
        };
        let rows = from(0, self.rows);
        [rows, from(rows.end, self.cols)]
    }

    pub fn table_len(&self) -> usize {
        self.block_rows()[1].end
    }
}

/// What makes a batched GEMM sparse.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sparsity {
    pub grid: Grid,
    /// The layout's tables.
    pub table: Matrix,
    /// Those of the sparse operand.
    pub rows: BlockRows,
    /// Whether that operand is `d`, or else `a`.
    pub is_output_sparse: bool,
    pub batches: usize,
    /// Of `a`, `b` and `d`.
    pub batch_strides: [usize; 3],
}

impl fmt::Display for Sparsity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { grid: Grid { heads, block, blocks, .. }, batches, .. } = self;
        let side = if self.is_output_sparse { "result" } else { "operand" };
        write!(f, "a sparse {side} with {blocks} blocks of {block}, {batches} x {heads} heads")
    }
}

/// Fills a layout's tables from BSR indices, which may hold anything.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Indexing {
    pub grid: Grid,
    pub table: Matrix,
    /// Each is one column.
    pub row_starts: Typed,
    pub columns: Typed,
    /// The rest is scratch. A GPU sorts the blocks by their columns, as if they were tokens.
    pub sort: Route,
    pub clamped_starts: usize,
    pub row_of_block: usize,
}

impl Indexing {
    /// Reserves the scratch.
    pub fn new(scratch: &mut Scratch, grid: Grid, table: Matrix, indices: [Typed; 2]) -> Self {
        let keys = scratch.matrix(grid.blocks, 1, DType::I32);
        let sort =
            Route::new(scratch, Slots::new([grid.blocks, 1, grid.heads * grid.cols], keys), None);
        let [clamped_starts, row_of_block] =
            [grid.heads * grid.rows + 1, grid.blocks].map(|len| scratch.words(len));
        let [row_starts, columns] = indices;
        Self { grid, table, row_starts, columns, sort, clamped_starts, row_of_block }
    }
}
