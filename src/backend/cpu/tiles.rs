//! Cuts a GEMM into tiles of the output, for rayon's threads. The tiles depend on shapes alone, so
//! the result does not depend on the number of threads.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::block::Block;
use super::elements::Elements;
use super::{microkernels, vectorized};
use crate::ir::{Adapters, DType, Extent, Form, Gemm, Matrix, Offsets, Operand, Placement};
use crate::ir::{Geometry, Segment, Shape, Table};

/// Tall and wide enough that packing the operands costs a few percent. `k` is how much of narrower
/// operands is upcast at a time, so that the copies stay in the cache.
pub(super) const TILE: Shape = Shape { m: 512, n: 512, k: 256 };

/// A smaller output gets narrower tiles, so that more threads have one.
const ENOUGH_TILES: usize = 8;

/// Up to this many rows, transposing the accumulators costs less than `gemm`'s transposing of `b`.
const FEW_ROWS: usize = 192;

/// `gemm` picks its method and its blocking by shape. With `batch_invariant` it always sees this
/// many rows, densely packed and padded with zeros.
const INVARIANT_ROWS: usize = 32;

/// One group's operands, or the tail's: that is a group with a K of 0 and no bias.
#[derive(Clone, Copy)]
struct Group<'a> {
    /// Absent for a bias gradient.
    a: Option<Block<'a>>,
    b: Block<'a>,
    d: Block<'a>,
    index: usize,
    /// Where its part of each operand begins along M and K.
    start: [usize; 2],
    alpha: f32,
}

#[derive(Default)]
struct Buffers {
    a: Vec<f32>,
    b: Vec<f32>,
    accumulators: Vec<f32>,
    transposed: Vec<f32>,
    bias: Vec<f32>,
    packed: microkernels::Buffers,
}

thread_local! {
    static BUFFERS: RefCell<Buffers> = RefCell::default();
}

/// Part `index` of `len` cut into the fewest equal parts of at most `most`.
fn cut(len: usize, most: usize, index: usize) -> Range<usize> {
    let step = len.div_ceil(len.div_ceil(most)).next_multiple_of(16);
    (index * step).min(len)..((index + 1) * step).min(len)
}

/// Made only by `run`, whose caller keeps the GEMM's memory alive.
struct Work<'a> {
    gemm: &'a Gemm,
    workspace: usize,
    is_invariant: bool,
    /// Whether `gemm` can read both inputs where they are.
    is_direct: bool,
    /// The most rows and columns in a tile.
    tile: [usize; 2],
}

fn writes_tail(Gemm { geometry, epilogue, .. }: &Gemm) -> bool {
    geometry.form == Form::RaggedRows && !epilogue.accumulate && !epilogue.keep_tail
}

fn is_plain_f32(operand: &Operand) -> bool {
    operand.format == DType::F32.into() && operand.row_index.is_none()
}

impl<'a> Work<'a> {
    fn new(gemm: &'a Gemm, workspace: usize) -> Self {
        let geometry = &gemm.geometry;
        let is_rows = geometry.form == Form::RaggedRows;
        let shapes = (0..if is_rows { 1 } else { geometry.groups }).map(|g| geometry.shape_of(g));
        let elements: usize = shapes.map(|shape| shape.m * shape.n).sum();
        let is_invariant = is_rows && gemm.hints.batch_invariant;
        let is_direct =
            is_plain_f32(&gemm.a) && is_plain_f32(&gemm.b) && !geometry.a_is_ones && !is_invariant;
        let tile = match elements / (TILE.m * TILE.n) {
            _ if is_invariant => [INVARIANT_ROWS, TILE.n],
            ..ENOUGH_TILES => [TILE.m, TILE.n / 2],
            _ => [TILE.m, TILE.n],
        };
        Self { gemm, workspace, is_invariant, is_direct, tile }
    }

    /// # Safety
    /// An earlier step has left so many i32 at that offset in the workspace.
    unsafe fn table(&self, offset: usize, len: usize) -> &'a [i32] {
        let first = std::ptr::with_exposed_provenance(self.workspace + offset);
        // SAFETY: the caller's promise, and a GEMM writes no table.
        unsafe { std::slice::from_raw_parts(first, len) }
    }

    fn row_index(&self, operand: &Operand) -> Option<&'a [i32]> {
        let Geometry { form, shape, .. } = self.gemm.geometry;
        let len = if form == Form::RaggedK { shape.k } else { shape.m };
        // SAFETY: it has a place for each index of the ragged dimension.
        operand.row_index.map(|offset| unsafe { self.table(offset, len) })
    }

    /// # Safety
    /// `extent` is that of the operand's matrix for the group.
    unsafe fn block(&self, operand: &Operand, group: usize, extent: Extent) -> Block<'a> {
        let matrix = match &operand.placement {
            _ if extent.0 == 0 || extent.1 == 0 => Default::default(),
            Placement::Stack(stack) => stack.get(group, operand.dtype()),
            Placement::List(matrices) => matrices.get(group),
            Placement::Pointers { first, addresses } => {
                let address = first.address + addresses.on_host()[group] as usize;
                Matrix { address, ..*first }
            }
        };
        let has_ragged_cols =
            self.gemm.geometry.form == Form::RaggedK && std::ptr::eq(operand, &self.gemm.a);
        // SAFETY: the caller's promise, no output overlaps an input, and an index is valid.
        unsafe {
            let block = Block::new(matrix.typed(operand.dtype()), self.workspace, extent);
            match self.row_index(operand) {
                index @ Some(_) if has_ragged_cols => {
                    block.transposed().indexed(index).transposed()
                }
                index => block.indexed(index),
            }
        }
    }

    /// Where the first group begins, and where each ends.
    fn bounds(&self) -> Option<(usize, &'a [i32])> {
        let groups = self.gemm.geometry.groups;
        match self.gemm.geometry.offsets {
            Offsets::Host(ref ends) => Some((0, ends)),
            // SAFETY: an earlier step has left an end there for each group.
            Offsets::Scratch(offset) => Some((0, unsafe { self.table(offset, groups) })),
            Offsets::Range(offset) => {
                // SAFETY: likewise, and for the group before them.
                let bounds = unsafe { self.table(offset - size_of::<i32>(), groups + 1) };
                Some((bounds[0] as usize, &bounds[1..]))
            }
            Offsets::None | Offsets::Device { .. } => None,
        }
    }

    /// Gives a copy of quantised elements their values. It begins at `[row, col]` of the operand.
    ///
    /// # Safety
    /// If the operand has scales, `copy` is this thread's own.
    unsafe fn dequantize(
        &self,
        copy: Block,
        operand: &Operand,
        group: usize,
        [row, col]: [usize; 2],
    ) {
        let Some(format) = operand.format.scales else { return };
        let index = self.row_index(operand);
        // SAFETY: the caller's promise, and there is a scale for each block.
        unsafe {
            let scales = operand.scales.get(group, format.dtype).typed(format.dtype);
            let scales = Elements::new(scales, self.workspace);
            copy.update(|value, i, j| {
                let row = index.map_or(row + i, |index| index[row + i] as usize);
                let [i, j] = format.place([row, col + j]);
                value * scales.get(i, j)
            });
        }
    }

    /// A segment takes a group's place. It writes these columns.
    fn segment_as_group(
        &self,
        adapters: &Adapters,
        segment: &Segment,
        cols: Range<usize>,
    ) -> Group<'a> {
        let (gemm, Shape { m, n, k }) = (self.gemm, self.gemm.geometry.shape);
        let (rows, index) = (&segment.rows, segment.adapter.unwrap_or(0));
        let scale = segment.adapter.and_then(|at| adapters.scales.on_host().get(at));
        // SAFETY: a rank is within the geometry's extents.
        let (a, b, d) = unsafe {
            (
                self.block(&gemm.a, 0, (m, k)),
                self.block(&gemm.b, index, (segment.k, cols.len())),
                self.block(&gemm.d, 0, (m, n)),
            )
        };
        let (a, d) = (Some(a.part(rows.clone(), 0..segment.k)), d.part(rows.clone(), cols));
        let alpha = gemm.epilogue.alpha * scale.unwrap_or(&1.0);
        Group { a, b, d, index, start: [rows.start, 0], alpha }
    }

    fn group(&self, index: usize) -> Group<'a> {
        let (gemm, geometry) = (self.gemm, &self.gemm.geometry);
        let Shape { m, n, k } = geometry.shape_of(index);
        let k = if index < geometry.groups { k } else { 0 };
        let (mut rows, mut ks) = (0..m, 0..k);
        if let Some((start, ends)) = self.bounds() {
            let end = |group: usize| ends.get(group).map_or(m, |&end| end as usize);
            let ragged = if geometry.form == Form::RaggedRows { &mut rows } else { &mut ks };
            *ragged = index.checked_sub(1).map_or(start, end)..end(index);
        }
        // SAFETY: the extents are the geometry's.
        let (a, b, d) = unsafe {
            (
                (!geometry.a_is_ones).then(|| self.block(&gemm.a, index, (m, k))),
                self.block(&gemm.b, index, (k, n)),
                self.block(&gemm.d, index, (m, n)),
            )
        };
        let (a, start) = (a.map(|a| a.part(rows.clone(), ks.clone())), [rows.start, ks.start]);
        Group {
            a,
            b: b.part(ks, 0..n),
            d: d.part(rows, 0..n),
            index,
            start,
            alpha: gemm.epilogue.alpha,
        }
    }

    fn is_better_transposed(&self, b: Block, rows: usize) -> bool {
        b.is_by_columns() && (self.is_invariant || (2..=FEW_ROWS.min(b.rows / 4)).contains(&rows))
    }

    /// Multiplies in f32, through `gemm`. It leaves a tile's result at the start of `buffers.accumulators`. `first_col` is the tile's.
    fn main_loop(&self, tile: &Group, first_col: usize, buffers: &mut Buffers) {
        let (Group { b, start: [first_row, first_k], .. }, rows) = (*tile, tile.d.rows);
        let padded_rows = if self.is_invariant { INVARIANT_ROWS } else { rows };
        buffers.accumulators.resize(padded_rows * b.cols, 0.0);
        if b.rows == 0 {
            return buffers.accumulators.fill(0.0);
        }
        let is_transposed = self.is_better_transposed(b, rows);
        let accumulators = if is_transposed {
            buffers.transposed.resize(buffers.accumulators.len(), 0.0);
            Block::dense(&mut buffers.transposed, padded_rows).transposed()
        } else {
            Block::dense(&mut buffers.accumulators, b.cols)
        };
        let block_k = if self.is_direct { b.rows } else { TILE.k };
        for k in (0..b.rows).step_by(block_k) {
            let ks = k..b.rows.min(k + block_k);
            let a = match tile.a.map(|a| a.part(0..rows, ks.clone())) {
                Some(a) if self.is_direct => a,
                Some(a) if !self.is_invariant => a.upcast(&mut buffers.a),
                padded_or_ones => {
                    buffers.a.clear();
                    let filler = if padded_or_ones.is_some() { 0.0 } else { 1.0 };
                    buffers.a.resize(padded_rows * ks.len(), filler);
                    padded_or_ones.inspect(|a| a.upcast_into(&mut buffers.a));
                    Block::dense(&mut buffers.a, ks.len())
                }
            };
            let b = b.part(ks, 0..b.cols);
            let b = if is_plain_f32(&self.gemm.b) { b } else { b.upcast(&mut buffers.b) };
            // SAFETY: the accumulators are this thread's own, and so is what has been upcast.
            unsafe {
                let live = a.part(0..rows, 0..a.cols);
                self.dequantize(live, &self.gemm.a, tile.index, [first_row, first_k + k]);
                self.dequantize(b, &self.gemm.b, tile.index, [first_k + k, first_col]);
                accumulators.multiply(a, b, k > 0);
            }
        }
        if is_transposed {
            let transposed = Block::dense(&mut buffers.transposed, padded_rows).transposed();
            transposed.upcast_into(&mut buffers.accumulators);
        }
    }

    fn compute_tile(&self, group: Group, [rows, cols]: [Range<usize>; 2], buffers: &mut Buffers) {
        let (epilogue, k) = (&self.gemm.epilogue, group.b.rows);
        let tile @ Group { a, b, d, index, alpha, .. } = Group {
            a: group.a.map(|a| a.part(rows.clone(), 0..k)),
            b: group.b.part(0..k, cols.clone()),
            start: [group.start[0] + rows.start, group.start[1]],
            d: group.d.part(rows, cols.clone()),
            ..group
        };
        let is_bare = alpha == 1.0 && !epilogue.accumulate && epilogue.bias.is_none() && k > 0;
        if let Some(a) = a.filter(|_| self.is_direct && is_bare && d.is_plain_f32())
            && !self.is_better_transposed(b, d.rows)
        {
            // SAFETY: it is the output, which overlaps nothing, and tiles are disjoint.
            return unsafe { d.multiply(a, b, false) };
        }

        let Buffers { accumulators, packed, .. } = buffers;
        let stride = a
            .filter(|_| k > 0)
            .and_then(|a| microkernels::multiply(a, b, accumulators, packed))
            .unwrap_or_else(|| {
                self.main_loop(&tile, cols.start, buffers);
                d.cols
            });
        buffers.bias.clear();
        buffers.bias.resize(d.cols, 0.0);
        if let Some(bias) = epilogue.bias.as_ref().filter(|_| index < self.gemm.geometry.groups) {
            // SAFETY: a bias is one row of n.
            let row = unsafe { self.block(bias, index, (1, group.d.cols)) };
            row.part(0..1, cols).upcast_into(&mut buffers.bias);
        }
        // An empty sum stays +0 whatever alpha is.
        let alpha = if k > 0 { alpha } else { 0.0 };
        for (row, values) in buffers.accumulators.chunks_exact_mut(stride).take(d.rows).enumerate()
        {
            let values = &mut values[..d.cols];
            let terms = values.iter_mut().zip(&buffers.bias);
            vectorized(
                #[inline(always)]
                move || terms.for_each(|(x, bias)| *x = alpha * *x + bias),
            );
            // SAFETY: it is the output, no two of whose elements overlap, and tiles are disjoint.
            unsafe { d.store_row(row, values, epilogue.accumulate) };
        }
    }

    fn compute_group(&self, group: Group) {
        if group.b.rows == 0 && self.gemm.epilogue.accumulate && self.gemm.epilogue.bias.is_none() {
            return;
        }
        let (m, n) = (group.d.rows, group.d.cols);
        let [tile_m, tile_n] = self.tile;
        let (down, across) = (m.div_ceil(tile_m), n.div_ceil(tile_n));
        (0..down * across).into_par_iter().for_each(|tile| {
            let ranges = [cut(m, tile_m, tile % down), cut(n, tile_n, tile / down)];
            if !ranges.iter().any(Range::is_empty) {
                BUFFERS.with_borrow_mut(|buffers| self.compute_tile(group, ranges, buffers));
            }
        });
    }

    /// The columns past its rank are zeros, as those of a segment with a K of 0 are.
    fn compute_segment(&self, adapters: &Adapters, segment: Segment) {
        let zeros = Segment { rows: segment.rows.clone(), adapter: None, k: 0, n: 0 };
        let end = if writes_tail(self.gemm) { self.gemm.geometry.shape.n } else { segment.n };
        for (part, cols) in [(&segment, 0..segment.n), (&zeros, segment.n..end)] {
            if !cols.is_empty() {
                self.compute_group(self.segment_as_group(adapters, part, cols));
            }
        }
    }
}

/// # Safety
/// The GEMM's tensors and the workspace are alive, and nothing else writes them meanwhile.
pub(super) unsafe fn run(gemm: &Gemm, workspace: usize) {
    let (work, geometry) = (Work::new(gemm, workspace), &gemm.geometry);
    if let Some(adapters) = &gemm.adapters {
        let groups = (0..geometry.groups + 1).into_par_iter();
        let segments = groups.filter_map(|group| match adapters.ids {
            Table::Scratch(offset) => {
                // SAFETY: an earlier step has left an id there for each group.
                let ids = unsafe { work.table(offset, geometry.groups) };
                adapters.segment_among(ids, geometry, group)
            }
            _ => adapters.segment_from(geometry, group),
        });
        return segments.for_each(|segment| work.compute_segment(adapters, segment));
    }
    let groups = (0..geometry.groups + usize::from(writes_tail(gemm))).into_par_iter();
    groups.for_each(|group| work.compute_group(work.group(group)));
}
