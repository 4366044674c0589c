//! Block-sparse GEMMs: grouped GEMMs whose groups are the block rows of a layout.
//!
//! A layout has tables for its block rows and for its block columns, so a transposed operand only
//! takes the other ones.

mod layout;
mod product;

pub use layout::BlockLayout;
pub(crate) use layout::checked_grid;
#[cfg(feature = "cli")]
pub(crate) use product::Mode;
pub use product::{Sparse, dds, dsd, sdd};
