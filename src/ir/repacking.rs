//! How a tuned kernel serves operands that it cannot read or write where they lie. An auxiliary
//! kernel copies them to scratch, aligned and perhaps transposed or padded, and copies D back.

use std::fmt;

use super::operand::{LINE_ALIGNMENT_BYTES, VECTOR_BYTES};
use super::{
    Aux, AuxKind, Bank, Convert, DType, Extent, Form, Gemm, Layout, Matrix, Operand, Parts,
};
use super::{Placement, RankDim, Scratch, Shape, Stack, Table, WHOLE, WORKSPACE_ALIGNMENT, Work};

/// An operand's place in the arrays below.
const A: usize = 0;
const B: usize = 1;
const D: usize = 2;
const BIAS: usize = 3;
const NAMES: [&str; 4] = ["left operand", "right operand", "output", "bias"];

/// What is done to a GEMM's operands.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Repacking {
    /// Of A, B and D. A matrix is copied unless it is aligned in that layout, and needs no padding.
    pub layouts: [Option<Layout>; 3],
    /// Whether M, N and K grow to whole vectors. K gets zeros. What M and N get is never stored.
    pub pads: [bool; 3],
}

/// Matrices of one operand, and their place in scratch.
#[derive(Clone, Copy, PartialEq)]
struct Copied {
    /// From the operand to scratch.
    inward: Convert,
    /// How long K is there.
    padded_k: usize,
}

/// For each operand, its copies and the offset of its next one.
#[derive(Default)]
struct Copies {
    of: [Vec<Copied>; 4],
    ends: [usize; 4],
}

impl Gemm {
    fn operand(&self, side: usize) -> Option<&Operand> {
        [Some(&self.a), Some(&self.b), Some(&self.d), self.epilogue.bias.as_ref()][side]
    }

    fn is_sparse(&self, side: usize) -> bool {
        self.sparsity.is_some_and(|it| side == if it.is_output_sparse { D } else { A })
    }

    /// Of one of that operand's matrices, in a group of that shape.
    fn extent(&self, side: usize, Shape { m, n, k }: Shape) -> Extent {
        match self.sparsity {
            Some(sparsity) if self.is_sparse(side) => (sparsity.grid.block, sparsity.grid.block),
            _ => [(m, k), (k, n), (m, n), (1, n)][side],
        }
    }

    /// The length and the stride of a stack's batch, and then of its groups. Shared matrices count once.
    fn outer_axes(&self, side: usize, group_stride: usize) -> [(usize, usize); 2] {
        let batch = self.sparsity.map_or((1, 0), |it| (it.batches, it.batch_strides[side]));
        let groups = match (self.sparsity, &self.adapters) {
            (Some(sparsity), _) if self.is_sparse(side) => sparsity.grid.blocks,
            (_, Some(adapters)) => adapters.count,
            _ => self.geometry.groups,
        };
        [batch, (groups, group_stride)].map(|(len, by)| (if by == 0 { 1 } else { len }, by))
    }

    /// How many elements of A fill a vector.
    pub fn vector_len(&self) -> usize {
        VECTOR_BYTES / self.a.dtype().bytes()
    }

    /// Whether A, B and D can be copied.
    pub fn repackable(&self) -> [bool; 3] {
        let can = |it: &Operand| {
            it.row_index.is_none() && !matches!(it.placement, Placement::Pointers { .. })
        };
        // Bad indices may leave a sparse result's blocks unwritten.
        let has_plain_d = self.epilogue.activation.is_none() && !self.is_sparse(D);
        [
            can(&self.a),
            self.outputs().all(|it| can(&it.b)) && !self.has_quantized_weights(),
            can(&self.d) && has_plain_d,
        ]
    }

    /// Whether M, N and K end within a vector, and can be padded.
    pub fn paddable(&self) -> [bool; 3] {
        let ([a, b, d], form, unit) = (self.repackable(), self.geometry.form, self.vector_len());
        let ends_within = |length: fn(&Shape) -> usize| {
            let geometries = self.outputs().map(|it| &it.geometry);
            let mut shapes = geometries.flat_map(|it| it.shapes.iter().chain([&it.shape]));
            shapes.any(|shape| !length(shape).is_multiple_of(unit))
        };
        // The device flags a rank that exceeds its dimension.
        let ranked = self.adapters.as_ref().filter(|it| !matches!(it.ranks, Table::Absent));
        let ranked = ranked.map(|it| it.rank_dim);
        // Further columns would need further scales.
        let has_scales_for_n = self.b.format.scales.is_none_or(|it| {
            it.block[1] == WHOLE || it.block[1].is_multiple_of(unit) && it.split_col == 0
        });
        let n_is_free = has_scales_for_n && self.extra.is_none() && ranked != Some(RankDim::N);
        let k_is_free = form != Form::RaggedK && !self.is_sparse(A) && ranked != Some(RankDim::K);
        [
            a && d && form != Form::RaggedRows && ends_within(|shape| shape.m),
            b && d && n_is_free && ends_within(|shape| shape.n),
            a && b && k_is_free && ends_within(|shape| shape.k),
        ]
    }
}

impl Repacking {
    fn padded(&self, Shape { m, n, k }: Shape, unit: usize) -> Shape {
        let pad = |axis: usize, len: usize| match self.pads[axis] {
            true => len.next_multiple_of(unit),
            false => len,
        };
        Shape { m: pad(0, m), n: pad(1, n), k: pad(2, k) }
    }

    /// Gives a group's matrix, or a whole stack, a place in scratch if it needs one. It returns that.
    fn place(
        &self,
        (gemm, side, group): (&Gemm, usize, usize),
        (Stack { first, group_stride }, is_aligned): (Stack, impl Fn(Layout, Extent) -> bool),
        copies: &mut Copies,
    ) -> Option<Bank> {
        let (dtype, shape) = (gemm.operand(side)?.dtype(), gemm.geometry.shape_of(group));
        let padded_shape = self.padded(shape, gemm.vector_len());
        let [(rows, cols), padded] = [shape, padded_shape].map(|it| gemm.extent(side, it));
        let layout = if side == BIAS { Layout::RowMajor } else { self.layouts[side]? };
        let suits = side == BIAS || is_aligned(layout, (rows, cols));
        let [(batches, batch_stride), (groups, _)] = gemm.outer_axes(side, group_stride);
        let lengths = [batches, groups, rows, cols];
        if lengths.contains(&0) || suits && padded == (rows, cols) {
            return None;
        }
        let from = Bank { first, dtype, outer_strides: [batch_stride, group_stride] };
        // The outputs of a shrink share their A.
        let last = copies.of[side].last().map(|it| it.inward);
        if let Some(same) = last.filter(|it| (it.shape, it.from) == (lengths, from)) {
            return Some(same.to);
        }
        let is_by_columns = layout == Layout::ColumnMajor;
        let (lines, length) = if is_by_columns { (padded.1, padded.0) } else { padded };
        // Whole cache lines would be much of a short line.
        let is_long = dtype.bytes_of(length) > 4 * LINE_ALIGNMENT_BYTES;
        let unit = if is_long { LINE_ALIGNMENT_BYTES } else { VECTOR_BYTES } / dtype.bytes();
        let matrix = Matrix::scratch(copies.ends[side], length.next_multiple_of(unit));
        let area = lines * matrix.row_stride;
        let all = [groups, batches, dtype.bytes()].into_iter().fold(area, usize::saturating_mul);
        let stride = |len: usize, by: usize| if len > 1 { area.saturating_mul(by) } else { 0 };
        let to = Bank {
            first: if is_by_columns { matrix.transposed() } else { matrix },
            dtype,
            outer_strides: [stride(batches, groups), stride(groups, 1)],
        };
        // No scratch has the capped size, so such a GEMM is cut into parts.
        let end = copies.ends[side].saturating_add(all).min(1 << 60);
        copies.ends[side] = end.next_multiple_of(WORKSPACE_ALIGNMENT);
        let inward = Convert { shape: lengths, from, to };
        copies.of[side].push(Copied { inward, padded_k: padded_shape.k });
        Some(to)
    }

    /// The same GEMM, on the copies that this adds.
    fn on_copies(&self, gemm: &Gemm, copies: &mut Copies) -> Gemm {
        let mut new = gemm.clone();
        let Gemm { geometry, a, b, d, epilogue, sparsity, .. } = &mut new;
        for shape in geometry.shapes.iter_mut().chain([&mut geometry.shape]) {
            *shape = self.padded(*shape, gemm.vector_len());
        }
        let operands = [a, b, d].into_iter().chain(&mut epilogue.bias);
        for (side, operand) in operands.enumerate() {
            let mut batch_stride = 0;
            operand.placement = match &operand.placement {
                Placement::Stack(stack) => {
                    let is_aligned = |layout, _| operand.is_aligned_as(layout);
                    let Some(to) = self.place((gemm, side, 0), (*stack, is_aligned), copies) else {
                        continue;
                    };
                    batch_stride = to.outer_strides[0];
                    sparsity.iter_mut().for_each(|it| it.batch_strides[side] = batch_stride);
                    Placement::Stack(Stack { first: to.first, group_stride: to.outer_strides[1] })
                }
                Placement::List(list) => {
                    let place = |(group, first): (usize, Matrix)| {
                        let is_aligned =
                            |layout, extent| first.is_aligned_as(layout, extent, operand.dtype());
                        let alone = (Stack { first, group_stride: 0 }, is_aligned);
                        self.place((gemm, side, group), alone, copies).map_or(first, |to| to.first)
                    };
                    Vec::from_iter(list.iter().enumerate().map(place)).into()
                }
                Placement::Pointers { .. } => continue,
            };
            if side != BIAS {
                operand.classify(batch_stride, |it| gemm.extent(side, geometry.shape_of(it)));
            }
        }
        new.other_outputs =
            Vec::from_iter(gemm.other_outputs.iter().map(|it| self.on_copies(it, copies)));
        new
    }

    /// What a kernel gets to see, at addresses that are never read.
    pub fn applied_to(&self, gemm: &Gemm) -> Gemm {
        self.on_copies(gemm, &mut Copies::default())
    }

    /// The scratch that each operand's copies take in any of those parts.
    pub fn bytes(&self, gemm: &Gemm, parts: Parts) -> [usize; 4] {
        parts.samples(gemm).fold([0; 4], |most, part| {
            let mut copies = Copies::default();
            self.on_copies(&part, &mut copies);
            std::array::from_fn(|side| most[side].max(copies.ends[side]))
        })
    }

    /// Gives `take` the steps that copy the operands and multiply the copies, a part at a time.
    pub fn steps<E>(
        &self,
        (gemm, parts): (&Gemm, Parts),
        scratch: &mut Scratch,
        mut take: impl FnMut(Work) -> Result<(), E>,
    ) -> Result<(), E> {
        let starts = self.bytes(gemm, parts).map(|bytes| scratch.reserve(bytes));
        let keeps_old = gemm.epilogue.accumulate
            || gemm.epilogue.keep_tail && gemm.geometry.form == Form::RaggedRows;
        let copy = |convert| gemm.aux(AuxKind::Convert(convert));
        let outward = |&Copied { inward, .. }: &Copied| {
            copy(Convert { from: inward.to, to: inward.from, ..inward })
        };
        // Neighbouring parts may have the same part of an operand, which then stays in scratch.
        let mut held = Copies::default();
        gemm.in_parts(parts, scratch, |work| {
            let Work::Gemm(part) = work else { return take(work) };
            let mut copies = Copies { ends: starts, ..Copies::default() };
            let part = self.on_copies(&part, &mut copies);
            if copies.of[D] != held.of[D] {
                held.of[D].iter().map(outward).try_for_each(&mut take)?;
            }
            let is_needed = |&side: &usize| side != D || keeps_old;
            for side in (0..4).filter(is_needed).filter(|&it| copies.of[it] != held.of[it]) {
                for copied in &copies.of[side] {
                    let converts = [copied.inward].into_iter().chain(copied.zeros(side));
                    converts.map(copy).try_for_each(&mut take)?;
                }
            }
            held = copies;
            take(Work::Gemm(part))
        })?;
        held.of[D].iter().map(outward).try_for_each(take)
    }

    /// What it does to the GEMM, in words.
    pub fn describe(&self, gemm: &Gemm, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut copies = Copies::default();
        self.on_copies(gemm, &mut copies);
        let sides = copies.of.iter().enumerate().filter(|(_, copied)| !copied.is_empty());
        for (turn, (side, copied)) in sides.enumerate() {
            f.write_str(if turn == 0 { "it repacks " } else { " and " })?;
            if let Some(Placement::List(list)) = gemm.operand(side).map(|it| &it.placement) {
                let count = list.iter().count() * gemm.outputs().count();
                write!(f, "{} of the {count} matrices of ", copied.len())?;
            }
            let is_by_rows = copied[0].inward.to.first.col_stride == 1;
            let order = if is_by_rows { "row" } else { "column" };
            write!(f, "the {} ({order}-major)", NAMES[side])?;
        }
        let padded = ["M", "N", "K"].into_iter().zip(self.pads).filter(|it| it.1);
        match Vec::from_iter(padded.map(|it| it.0)).join(" and ") {
            none if none.is_empty() => Ok(()),
            names => write!(f, ", with {names} padded to a multiple of {}", gemm.vector_len()),
        }
    }
}

impl Copied {
    /// What fills the padding of K, if that side has any.
    fn zeros(&self, side: usize) -> Option<Convert> {
        let Convert { mut shape, mut to, .. } = self.inward;
        let (axis, stride) = match side {
            A => (3, to.first.col_stride),
            B => (2, to.first.row_stride),
            _ => return None,
        };
        // A sparse operand's blocks are whole vectors, so they get none.
        let k = shape[axis];
        shape[axis] = k.next_multiple_of(VECTOR_BYTES / to.dtype.bytes()).min(self.padded_k) - k;
        to.first.address += to.dtype.bytes_of(k * stride);
        (shape[axis] > 0).then(|| Convert::zeros(shape, to))
    }
}

impl Gemm {
    /// Work for the auxiliary kernel that goes with it. That of bf16 copies FP8.
    pub fn aux(&self, kind: AuxKind) -> Work {
        Work::Aux(Aux { dtype: self.aux_dtype(), kind, max_sms: self.hints.max_sms })
    }

    pub fn aux_dtype(&self) -> DType {
        Some(self.a.dtype()).filter(|it| DType::FLOATS.contains(it)).unwrap_or(DType::Bf16)
    }
}
