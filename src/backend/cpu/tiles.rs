//! Cuts a problem into tiles of the output, for rayon's threads. The cuts depend on shapes alone,
//! so the result does not depend on the number of threads.

use std::cell::RefCell;
use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;

use super::block::{Block, Float};
use super::elements::Elements;
use crate::problem::{
    Adapters, BLOCK, Form, Matrix, Offsets, Operation, Placement, Problem, Run, Shape, Typed,
};
use crate::{DType, Scaling};

/// Tall and wide enough that packing the operands costs a few percent. `k` is how deep 16-bit
/// operands are widened at a time, so that the copies stay in the cache.
pub(super) const TILE: Shape = Shape { m: 512, n: 512, k: 256 };

/// A smaller output gets narrower tiles, so that more threads have one.
const ENOUGH_TILES: usize = 8;

/// Up to this many rows, transposing their sums costs less than `gemm`'s transposing of `b`.
const FEW_ROWS: usize = 192;

/// `gemm` picks its method and its blocking by shape. With `batch_invariant` it always sees this
/// many rows, densely packed and padded with zeros.
const INVARIANT_ROWS: usize = 32;

/// One group's operands, or the tail's: that is a group of zero depth with no bias.
struct Group<'a, In, Out> {
    /// Absent for column sums.
    a: Option<Block<'a, In>>,
    b: Block<'a, In>,
    d: Block<'a, Out>,
    index: usize,
    /// Among the ragged rows.
    first_row: usize,
    scale: f32,
}

#[derive(Default)]
struct Buffers {
    a: Vec<f32>,
    b: Vec<f32>,
    sums: Vec<f32>,
    turned_sums: Vec<f32>,
    bias: Vec<f32>,
}

thread_local! {
    static BUFFERS: RefCell<Buffers> = RefCell::default();
}

/// Part `index` of `len` cut into the fewest equal parts of at most `most`.
fn cut(len: usize, most: usize, index: usize) -> Range<usize> {
    let step = len.div_ceil(len.div_ceil(most)).next_multiple_of(16);
    (index * step).min(len)..((index + 1) * step).min(len)
}

/// Made only by `run`, whose caller keeps the problem's memory alive.
struct Work<'a> {
    problem: &'a Problem,
    workspace: usize,
    is_invariant: bool,
    /// The most rows and columns in a tile.
    tile: [usize; 2],
}

fn writes_tail(Problem { geometry, options, .. }: &Problem) -> bool {
    geometry.form == Form::RaggedRows && !options.accumulate && !options.keep_tail
}

impl<'a> Work<'a> {
    fn new(problem: &'a Problem, workspace: usize) -> Self {
        let geometry = &problem.geometry;
        let is_rows = geometry.form == Form::RaggedRows;
        let shapes = (0..if is_rows { 1 } else { geometry.groups }).map(|g| geometry.shape_of(g));
        let elements: usize = shapes.map(|shape| shape.m * shape.n).sum();
        let is_invariant = is_rows && problem.options.batch_invariant;
        let tile = match elements / (TILE.m * TILE.n) {
            _ if is_invariant => [INVARIANT_ROWS, TILE.n],
            ..ENOUGH_TILES => [TILE.m, TILE.n / 2],
            _ => [TILE.m, TILE.n],
        };
        Self { problem, workspace, is_invariant, tile }
    }

    /// # Safety
    /// `T` is the operand's type, and `extent` is that of its matrix for the group.
    unsafe fn block<T: Float>(
        &self,
        placement: &Placement,
        group: usize,
        extent: [usize; 2],
    ) -> Block<'a, T> {
        let (matrix, skipped) = match placement {
            _ if extent.contains(&0) => (Default::default(), 0),
            Placement::Strided { first, group_stride } => (*first, group * group_stride),
            Placement::List(matrices) => (matrices.get(group), 0),
            Placement::Pointers { first, addresses } => {
                (*first, addresses.on_host()[group] as usize / size_of::<T>())
            }
        };
        let address = matrix.locate(self.workspace) + skipped * size_of::<T>();
        // SAFETY: the caller's promise, and no output overlaps an input.
        unsafe { Block::new(address, extent, [matrix.row_stride, matrix.col_stride]) }
    }

    fn ends(&self) -> Option<&'a [i32]> {
        let geometry = &self.problem.geometry;
        match geometry.offsets {
            Offsets::Host(ref ends) => Some(ends),
            Offsets::Staged(offset) => {
                let ends = std::ptr::with_exposed_provenance(self.workspace + offset);
                // SAFETY: an earlier step wrote them, and this one does not.
                Some(unsafe { std::slice::from_raw_parts(ends, geometry.groups) })
            }
            _ => None,
        }
    }

    /// Gives widened FP8 its values. `corner` is the first row, depth and column of the two parts.
    ///
    /// # Safety
    /// Both are this thread's own copies.
    unsafe fn scale(&self, [a, b]: [Block<f32>; 2], group: usize, corner: [usize; 3]) {
        let (Some(scales), [row, depth, col]) = (self.problem.scales, corner) else { return };
        let address = scales.b.first.address + group * scales.b.group_stride * size_of::<f32>();
        let span = if scales.scaling == Scaling::Block { BLOCK } else { 1 };
        // SAFETY: the caller's promise, and validation gave the scales the factors' extents.
        unsafe {
            let [of_a, of_b] = [scales.a, Matrix { address, ..scales.b.first }]
                .map(|matrix| Elements::new(Typed { matrix, dtype: DType::F32 }, self.workspace));
            a.scale(&|i, k| of_a.get(row + i, (depth + k) / BLOCK));
            b.scale(&|k, j| of_b.get((depth + k) / BLOCK, (col + j) / span));
        }
    }

    /// Of segments, a run takes a group's place. It writes these columns.
    fn run_as_group<In: Float, Out: Float>(
        &self,
        adapters: &Adapters,
        Run { rows, adapter, depth, .. }: &Run,
        cols: Range<usize>,
    ) -> Group<'a, In, Out> {
        let (problem, Shape { m, n, k }) = (self.problem, self.problem.geometry.shape);
        let scale = adapter.and_then(|at| adapters.scales.on_host().get(at)).unwrap_or(&1.0);
        // SAFETY: `run` checked the types, and a rank is within the geometry's extents.
        let (a, b, d) = unsafe {
            (
                self.block(&problem.a.placement, 0, [m, k]),
                self.block(&problem.b.placement, adapter.unwrap_or(0), [*depth, cols.len()]),
                self.block(&problem.d.placement, 0, [m, n]),
            )
        };
        let (a, d) = (Some(a.part(rows.clone(), 0..*depth)), d.part(rows.clone(), cols));
        Group { a, b, d, index: 0, first_row: rows.start, scale: problem.options.alpha * scale }
    }

    fn group<In: Float, Out: Float>(&self, index: usize) -> Group<'a, In, Out> {
        let (problem, geometry) = (self.problem, &self.problem.geometry);
        let Shape { m, n, k } = geometry.shape_of(index);
        let k = if index < geometry.groups { k } else { 0 };
        let (mut rows, mut depths) = (0..m, 0..k);
        if let Some(ends) = self.ends() {
            let end = |group: usize| ends.get(group).map_or(m, |&end| end as usize);
            let ragged = if geometry.form == Form::RaggedRows { &mut rows } else { &mut depths };
            *ragged = index.checked_sub(1).map_or(0, end)..end(index);
        }
        let has_a = geometry.operation == Operation::Product;
        // SAFETY: `run` checked the types, and the extents are the geometry's.
        let (a, b, d) = unsafe {
            (
                has_a.then(|| self.block(&problem.a.placement, index, [m, k])),
                self.block(&problem.b.placement, index, [k, n]),
                self.block(&problem.d.placement, index, [m, n]),
            )
        };
        let a = a.map(|a| a.part(rows.clone(), depths.clone()));
        Group {
            a,
            b: b.part(depths, 0..n),
            first_row: rows.start,
            d: d.part(rows, 0..n),
            index,
            scale: problem.options.alpha,
        }
    }

    fn load_bias(&self, group: usize, n: usize, cols: Range<usize>, to: &mut Vec<f32>) {
        to.clear();
        to.resize(cols.len(), 0.0);
        let bias = self.problem.bias.as_ref().filter(|_| group < self.problem.geometry.groups);
        // SAFETY: a bias is one row of n, in its own type.
        unsafe {
            match bias {
                Some((rows, DType::F32)) => {
                    self.block::<f32>(rows, group, [1, n]).part(0..1, cols).widen_into(to)
                }
                Some((rows, DType::F16)) => {
                    self.block::<f16>(rows, group, [1, n]).part(0..1, cols).widen_into(to)
                }
                Some((rows, _)) => {
                    self.block::<bf16>(rows, group, [1, n]).part(0..1, cols).widen_into(to)
                }
                None => {}
            }
        }
    }

    fn is_better_turned<In: Float>(&self, b: Block<In>, rows: usize) -> bool {
        b.is_by_columns() && (self.is_invariant || (2..=FEW_ROWS.min(b.rows / 4)).contains(&rows))
    }

    /// Leaves the tile's sums at the start of `buffers.sums`. `place` is its group, first row and
    /// first column.
    fn sum<In: Float>(
        &self,
        a: Option<Block<In>>,
        b: Block<In>,
        rows: usize,
        place: [usize; 3],
        buffers: &mut Buffers,
    ) {
        let padded_rows = if self.is_invariant { INVARIANT_ROWS } else { rows };
        buffers.sums.resize(padded_rows * b.cols, 0.0);
        if b.rows == 0 {
            return buffers.sums.fill(0.0);
        }
        let sums = if self.is_better_turned(b, rows) {
            buffers.turned_sums.resize(buffers.sums.len(), 0.0);
            Block::dense(&mut buffers.turned_sums, padded_rows).transposed()
        } else {
            Block::dense(&mut buffers.sums, b.cols)
        };
        let is_direct = In::DTYPE == DType::F32 && a.is_some() && !self.is_invariant;
        let step = if is_direct { b.rows } else { TILE.k };
        for first in (0..b.rows).step_by(step) {
            let depths = first..b.rows.min(first + step);
            let a = match a.map(|a| a.part(0..rows, depths.clone())) {
                Some(a) if !self.is_invariant => a.as_f32(&mut buffers.a),
                padded_or_ones => {
                    buffers.a.clear();
                    let filler = if padded_or_ones.is_some() { 0.0 } else { 1.0 };
                    buffers.a.resize(padded_rows * depths.len(), filler);
                    padded_or_ones.inspect(|a| a.widen_into(&mut buffers.a));
                    Block::dense(&mut buffers.a, depths.len())
                }
            };
            let b = b.part(depths, 0..b.cols).as_f32(&mut buffers.b);
            let [group, row, col] = place;
            // SAFETY: the sums are a buffer of this thread's own, and so is widened FP8.
            unsafe {
                self.scale([a.part(0..rows, 0..a.cols), b], group, [row, first, col]);
                sums.multiply(a, b, first > 0);
            }
        }
        if self.is_better_turned(b, rows) {
            let turned = Block::dense(&mut buffers.turned_sums, padded_rows);
            turned.transposed().widen_into(&mut buffers.sums);
        }
    }

    fn compute_tile<In: Float, Out: Float>(
        &self,
        group: Group<In, Out>,
        [rows, cols]: [Range<usize>; 2],
        buffers: &mut Buffers,
    ) {
        let (options, depth) = (&self.problem.options, group.b.rows);
        let place = [group.index, group.first_row + rows.start, cols.start];
        let a = group.a.map(|a| a.part(rows.clone(), 0..depth));
        let (b, d) = (group.b.part(0..depth, cols.clone()), group.d.part(rows, cols.clone()));
        let is_bare = group.scale == 1.0 && !options.accumulate && self.problem.bias.is_none();
        if let (Some(a), Some(b), Some(d)) = (a.and_then(Block::if_f32), b.if_f32(), d.if_f32())
            && is_bare
            && depth > 0
            && !self.is_invariant
            && !self.is_better_turned(b, d.rows)
        {
            // SAFETY: it is the output, which overlaps nothing, and tiles are disjoint.
            return unsafe { d.multiply(a, b, false) };
        }

        self.sum(a, b, d.rows, place, buffers);
        self.load_bias(group.index, group.d.cols, cols, &mut buffers.bias);
        // An empty sum stays +0 whatever alpha is.
        let scale = if depth > 0 { group.scale } else { 0.0 };
        for (row, sums) in buffers.sums.chunks_exact_mut(d.cols).take(d.rows).enumerate() {
            sums.iter_mut().zip(&buffers.bias).for_each(|(sum, bias)| *sum = scale * *sum + bias);
            // SAFETY: it is the output, no two of whose elements overlap, and tiles are disjoint.
            unsafe { d.store_row(row, sums, options.accumulate) };
        }
    }

    /// A group holds pointers, so each thread makes its own.
    fn compute_group<In: Float, Out: Float>(&self, make: impl Fn() -> Group<'a, In, Out> + Sync) {
        let (problem, group) = (self.problem, make());
        if group.b.rows == 0 && problem.options.accumulate && problem.bias.is_none() {
            return;
        }
        let (m, n) = (group.d.rows, group.d.cols);
        let [tile_rows, tile_cols] = self.tile;
        let (down, across) = (m.div_ceil(tile_rows), n.div_ceil(tile_cols));
        (0..down * across).into_par_iter().for_each(|tile| {
            let ranges = [cut(m, tile_rows, tile % down), cut(n, tile_cols, tile / down)];
            if !ranges.iter().any(Range::is_empty) {
                BUFFERS.with_borrow_mut(|buffers| self.compute_tile(make(), ranges, buffers));
            }
        });
    }

    /// The columns past its rank are zeros, as of a run that has no depth.
    fn compute_run<In: Float, Out: Float>(&self, adapters: &Adapters, run: Run) {
        let zeros = Run { rows: run.rows.clone(), adapter: None, depth: 0, cols: 0 };
        let end = if writes_tail(self.problem) { self.problem.geometry.shape.n } else { run.cols };
        for (part, cols) in [(&run, 0..run.cols), (&zeros, run.cols..end)] {
            if !cols.is_empty() {
                self.compute_group(|| self.run_as_group::<In, Out>(adapters, part, cols.clone()));
            }
        }
    }
}

/// # Safety
/// The problem's tensors and staged operands are alive, and nothing else writes them meanwhile.
pub(super) unsafe fn run<In: Float, Out: Float>(problem: &Problem, workspace: usize) {
    assert!((In::DTYPE, Out::DTYPE) == (problem.input, problem.output));
    let (work, geometry) = (Work::new(problem, workspace), &problem.geometry);
    if let Some(adapters) = &problem.adapters {
        let segments = (0..geometry.groups + 1).into_par_iter();
        let runs = segments.filter_map(|segment| adapters.run_from(geometry, segment));
        return runs.for_each(|run| work.compute_run::<In, Out>(adapters, run));
    }
    let groups = (0..geometry.groups + usize::from(writes_tail(problem))).into_par_iter();
    groups.for_each(|group| work.compute_group(|| work.group::<In, Out>(group)));
}
