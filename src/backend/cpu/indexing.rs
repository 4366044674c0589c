//! Fills a layout's tables, in time linear in its block rows, block columns and blocks.

use super::elements::Elements;
use crate::ir::{BlockRows, Grid, Indexing};

/// `length_class` gives no more for any layout.
const CLASSES: usize = 4 * u32::BITS as usize;

/// Leaves where each kind begins once items of these `kinds` are sorted.
fn find_starts(starts: &mut [i32], kinds: impl Iterator<Item = usize>) {
    starts.fill(0);
    kinds.for_each(|kind| starts[kind] += 1);
    let mut end = 0;
    for count in starts {
        (*count, end) = (end, end + *count);
    }
}

/// Where the next item of a kind goes.
fn take_next(next: &mut i32) -> usize {
    *next += 1;
    *next as usize - 1
}

fn put<const N: usize>(table: &mut [i32], start: usize, index: usize, values: [usize; N]) {
    table[start + index * N..][..N].copy_from_slice(&values.map(|value| value as i32));
}

/// `blocks` gives each one's block row and column, in the order in which they are stored.
/// `ends` is scratch, with a place for each block row.
fn fill(
    (table, ends): (&mut [i32], &mut [i32]),
    (grid, set): (Grid, BlockRows),
    blocks: impl Iterator<Item = (usize, usize)> + Clone,
) {
    find_starts(ends, blocks.clone().map(|(row, _)| row));
    for (block, (row, col)) in blocks.enumerate() {
        put(table, set.entries, take_next(&mut ends[row]), [col, block]);
    }

    let starts = [&0].into_iter().chain(&*ends);
    let ranges = starts.zip(&*ends).map(|(&start, &end)| (start as usize, end as usize));
    let longest_first = |(start, end): (usize, usize)| CLASSES - 1 - length_class(end - start);
    let (mut next, mut spans) = ([0; CLASSES], 0);
    find_starts(&mut next, ranges.clone().map(longest_first));
    for (row, (start, end)) in ranges.enumerate() {
        let place = take_next(&mut next[longest_first((start, end))]);
        put(table, set.by_length, place, [row, start, end]);
        for first in (start..end).step_by(grid.blocks_per_span()) {
            put(table, set.spans, spans, [row, first, end.min(first + grid.blocks_per_span())]);
            spans += 1;
        }
    }
    table[set.span_count] = spans as i32;
}

/// Four classes for each doubling. Block rows of one class keep their order, so that those which run
/// together belong to few heads and share their dense operand in the cache.
fn length_class(length: usize) -> usize {
    let halvings = (length / 4).checked_ilog2().unwrap_or(0) as usize;
    4 * halvings + (length >> halvings)
}

/// # Safety
/// As for `Backend::launch`.
pub(super) unsafe fn run(indexing: &Indexing, workspace: usize) {
    let grid = indexing.grid;
    let words = |address, len| {
        // SAFETY: the caller's promise, and validation gave each table its length and its own place.
        unsafe {
            std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), len)
        }
    };
    let table = words(indexing.table.locate(workspace), grid.table_len());
    let row_ends = words(workspace + indexing.clamped_starts, grid.heads * grid.rows);
    let col_ends = words(workspace + indexing.sort.routing.bounds, grid.heads * grid.cols);
    // SAFETY: the caller's promise, and validation gave both their lengths.
    let [starts, columns] = [indexing.row_starts, indexing.columns]
        .map(|index| unsafe { Elements::new(index, workspace) });
    // They were valid when they were planned, and are borrowed until now.
    let start = |row| starts.integer(row, 0) as usize;
    let blocks = (0..grid.heads * grid.rows).flat_map(|row| {
        (start(row)..start(row + 1)).map(move |block| (row, columns.integer(block, 0) as usize))
    });
    let transposed = |(row, col)| (row / grid.rows * grid.cols + col, row % grid.rows);
    let [rows, cols] = grid.block_rows();
    fill((table, row_ends), (grid, rows), blocks.clone());
    fill((table, col_ends), (grid, cols), blocks.map(transposed));
}
