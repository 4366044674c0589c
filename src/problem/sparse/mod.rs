//! Block-sparse products: grouped products whose groups are the lines of a layout.
//!
//! A layout has two sets of lines, its block rows and its block columns, so a transposed operand
//! only takes the other set.

mod grid;
mod layout;
mod product;

use std::fmt;

pub(crate) use grid::{Grid, Lines};
pub use layout::BlockLayout;
pub(crate) use product::{Mode, sparse_problem};
pub use product::{Sparse, dds, dsd, sdd};

use super::{Counts, Matrix, Routing, Typed};

/// What makes a batched problem sparse. The sparse operand's group stride leads from block to
/// block, and a dense one's from head to head.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sparsity {
    pub grid: Grid,
    /// The address of the layout's tables.
    pub table: usize,
    /// The block rows of the sparse operand.
    pub lines: Lines,
    /// Whether that operand is `d`, or else `a`.
    pub samples: bool,
    pub batches: usize,
    /// Of `a`, `b` and `d`.
    pub batch_strides: [usize; 3],
}

impl fmt::Display for Sparsity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { grid: Grid { heads, block, blocks, .. }, batches, .. } = self;
        let side = if self.samples { "result" } else { "factor" };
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
    /// The rest is scratch memory. A GPU sorts the blocks as tokens, by their `keys`.
    pub sort: (Routing, Counts),
    pub keys: usize,
    pub mended_starts: usize,
    pub row_of_block: usize,
}
