//! Brings the next weights to the cache while the present ones are multiplied. The CPU's own
//! prefetcher runs only while they are being read, so memory and arithmetic would take turns.

use super::super::block::Block;
use super::isa::Isa;

const LINE_BYTES: usize = 64;

/// Walks a block's cache lines in order.
#[derive(Default)]
pub(super) struct Prefetcher {
    address: usize,
    row_end: usize,
    row_bytes: usize,
    stride_bytes: usize,
    lines_left: usize,
    lines_per_step: usize,
}

impl Prefetcher {
    /// It covers the block in so many steps. It leaves gathered rows alone.
    #[inline(always)]
    pub fn new(block: Block, steps: usize) -> Self {
        let Some([address, row_bytes, stride_bytes]) = block.spacing() else {
            return Self::default();
        };
        let lines_left = block.rows * row_bytes.div_ceil(LINE_BYTES);
        let (row_end, lines_per_step) = (address + row_bytes, lines_left.div_ceil(steps));
        Self { address, row_end, row_bytes, stride_bytes, lines_left, lines_per_step }
    }

    #[inline(always)]
    pub fn step(&mut self, isa: impl Isa) {
        let lines = self.lines_per_step.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            isa.prefetch(self.address);
            self.address += LINE_BYTES;
            if self.address >= self.row_end {
                self.row_end += self.stride_bytes;
                self.address = self.row_end - self.row_bytes;
            }
        }
    }
}
