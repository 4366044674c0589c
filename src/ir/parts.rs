//! Cuts a GEMM into parts that run one after another, so that their copies in scratch stay small.

use std::ops::Range;

use super::{AuxKind, Form, Gemm, Offsets, Operand, Placement, RouteSorted, Routing, Scratch};
use super::{Shape, Work};

/// A part begins on a multiple of this along M and N, which keeps all alignments and cuts no tile.
const PART_MULTIPLE: usize = 256;

/// How long a part is along M, along N, and in groups. The last of each may be shorter.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Parts(pub [usize; 3]);

/// Finds where the groups of ragged rows end within a range of those rows.
#[derive(Debug, Clone)]
pub(crate) struct RowRange {
    pub groups: usize,
    pub rows: Range<usize>,
    /// Offsets in the workspace of bounds as in [`Routing`]: those of all rows, and the range's own.
    pub from: usize,
    pub to: usize,
}

impl Parts {
    pub const GROUPS: usize = 2;

    pub fn whole(Gemm { geometry, .. }: &Gemm) -> Self {
        Self([geometry.shape.m, geometry.shape.n, geometry.groups].map(|len| len.max(1)))
    }

    /// With that axis cut into so many, or as near to that as can be.
    #[must_use]
    pub fn divided(mut self, axis: usize, count: usize) -> Self {
        let unit = if axis == Self::GROUPS { 1 } else { PART_MULTIPLE };
        self.0[axis] = self.0[axis].div_ceil(count).next_multiple_of(unit).min(self.0[axis]);
        self
    }

    pub fn count(self, gemm: &Gemm) -> usize {
        (0..3).map(|axis| self.ranges(gemm, axis).count()).product()
    }

    fn ranges(self, gemm: &Gemm, axis: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let Shape { m, n, .. } = gemm.geometry.shape;
        let (total, step) = ([m, n, gemm.geometry.groups][axis], self.0[axis]);
        (0..total.max(1)).step_by(step).map(move |first| first..total.min(first + step))
    }

    /// A part of each kind, without its offsets. The last along M or N may be the only one that is
    /// padded, and lists differ from range to range.
    pub(super) fn samples(self, gemm: &Gemm) -> impl Iterator<Item = Gemm> {
        let ends = move |axis| {
            let mut all = self.ranges(gemm, axis);
            [all.next(), all.last()].into_iter().flatten()
        };
        let count = if gemm.has_lists() { usize::MAX } else { 1 };
        let blocks =
            ends(0).flat_map(move |rows| ends(1).map(move |it| gemm.of_block(rows.clone(), it)));
        blocks.flat_map(move |block| {
            self.ranges(gemm, Self::GROUPS).take(count).map(move |it| block.of_groups(it, None))
        })
    }
}

impl Gemm {
    /// Whether it can be cut along M, along N, and between its groups.
    pub fn divisible(&self) -> [bool; 3] {
        let (form, has_no_segments) = (self.geometry.form, self.adapters.is_none());
        let is_plain = has_no_segments && form != Form::List && !self.is_fused();
        let has_dense_d = self.sparsity.is_none_or(|it| !it.is_output_sparse);
        [
            is_plain && self.sparsity.is_none() && self.d.row_index.is_none(),
            is_plain && has_dense_d && self.b.format.scales.is_none(),
            has_no_segments && self.sparsity.is_none() && form != Form::RaggedK,
        ]
    }

    /// Its work on those rows and columns of D. The offsets of ragged rows are left to the caller.
    fn of_block(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let mut part = self.clone();
        (part.geometry.shape.m, part.geometry.shape.n) = (rows.len(), cols.len());
        part.a.skip(rows.start, 0);
        part.b.skip(0, cols.start);
        part.d.skip(rows.start, cols.start);
        part.epilogue.bias.iter_mut().for_each(|bias| bias.skip(0, cols.start));
        part
    }

    /// Its work on those groups alone. Ragged rows have their `bounds` as in [`Routing`].
    pub(super) fn of_groups(&self, groups: Range<usize>, bounds: Option<usize>) -> Self {
        if groups.len() == self.geometry.groups {
            return self.clone();
        }
        if self.geometry.form == Form::List {
            return self.of_list(&Vec::from_iter(groups));
        }
        let mut part = self.clone();
        let operands = [&mut part.a, &mut part.b, &mut part.d].into_iter();
        let extra = part.extra.as_mut().map(|extra| &mut extra.b);
        for operand in operands.chain(&mut part.epilogue.bias).chain(extra) {
            *operand = operand.of_groups(groups.clone());
        }
        part.geometry.groups = groups.len();
        if let Some(bounds) = bounds {
            let ends = bounds + (groups.start + 1) * size_of::<i32>();
            part.geometry.offsets =
                if groups.start == 0 { Offsets::Scratch(ends) } else { Offsets::Range(ends) };
            part.epilogue.keep_tail |= groups.end < self.geometry.groups;
            let even = self.geometry.shape.m.div_ceil(self.geometry.groups);
            part.hints.rows_hint.get_or_insert(even);
        }
        part
    }

    /// A list of those of a list's groups, which it classifies anew.
    pub fn of_list(&self, groups: &[usize]) -> Self {
        let picked = |operand: &Operand| {
            let matrices = Vec::from_iter(groups.iter().map(|&group| operand.matrix(group)));
            Operand { placement: Placement::from(matrices), ..*operand }
        };
        let shapes = Vec::from_iter(groups.iter().map(|&group| self.geometry.shapes[group]));
        let bias = self.epilogue.bias.as_ref().map(picked);
        let operands = [&self.a, &self.b, &self.d].map(picked);
        let epilogue = super::Epilogue { bias, ..self.epilogue };
        Self::new(super::Geometry::list(shapes), operands, epilogue, self.hints)
    }

    /// Itself with the ends of any ragged rows in scratch, and the offset of their bounds there.
    pub(super) fn with_bounds<E>(
        &self,
        scratch: &mut Scratch,
        take: impl FnOnce(Work) -> Result<(), E>,
    ) -> Result<(Self, Option<usize>), E> {
        let mut whole = self.clone();
        let bounds = match self.geometry.offsets.clone() {
            _ if self.geometry.form != Form::RaggedRows => None,
            Offsets::Scratch(ends) => Some(ends - size_of::<i32>()),
            // The caller's are read once, so that all steps agree on which groups have rows.
            offsets => {
                let routing =
                    Routing::new(scratch, [self.geometry.shape.m, 0, self.geometry.groups]);
                let sorted = RouteSorted { routing, offsets, capacity: 0, weights: None };
                take(self.aux(AuxKind::RouteSorted(sorted)))?;
                whole.geometry.offsets = Offsets::Scratch(routing.ends());
                Some(routing.bounds)
            }
        };
        Ok((whole, bounds))
    }

    /// Gives `take` each part, after any step that finds its offsets. Groups change fastest, and then N.
    pub(super) fn in_parts<E>(
        &self,
        parts: Parts,
        scratch: &mut Scratch,
        mut take: impl FnMut(Work) -> Result<(), E>,
    ) -> Result<(), E> {
        let (Shape { m, .. }, groups) = (self.geometry.shape, self.geometry.groups);
        let [cuts_rows, cuts_groups] = [parts.0[0] < m, parts.0[Parts::GROUPS] < groups];
        let (mut whole, all) = match cuts_rows || cuts_groups {
            true => self.with_bounds(scratch, &mut take)?,
            false => (self.clone(), None),
        };
        let own = all.filter(|_| cuts_rows).map(|_| scratch.words(groups + 1));
        for rows in parts.ranges(self, 0) {
            if let Some((from, to)) = all.zip(own) {
                take(self.aux(AuxKind::RowRange(RowRange {
                    groups,
                    rows: rows.clone(),
                    from,
                    to,
                })))?;
                whole.geometry.offsets = Offsets::Scratch(to + size_of::<i32>());
                whole.hints.rows_hint.get_or_insert(m.div_ceil(groups));
            }
            for cols in parts.ranges(self, 1) {
                let block = whole.of_block(rows.clone(), cols);
                for groups in parts.ranges(self, Parts::GROUPS) {
                    take(Work::Gemm(block.of_groups(groups, own.or(all))))?;
                }
            }
        }
        Ok(())
    }
}
