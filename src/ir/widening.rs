//! How a kernel for plain operands serves a GEMM of quantised weights. For each range of groups, an
//! auxiliary kernel widens the weights into scratch, and the GEMM then runs on those groups.

use std::fmt;

use super::{
    AuxKind, Extent, Gemm, Layout, Matrix, Operand, Placement, Scratch, Shape, Stack, Work,
};

/// Widened lines begin on multiples of this many elements, so that a k-block is whole cache lines.
const LINE_ALIGNMENT: usize = 64;

/// Writes what a stack of quantised matrices stands for, in the tokens' type.
#[derive(Debug, Clone)]
pub(crate) struct Widen {
    pub groups: usize,
    pub extent: Extent,
    /// Any 4-bit elements are packed along its rows.
    pub from: Operand,
    pub to: Stack,
    /// The offset in the workspace of an i32 for each group and one more. If set, it skips each group
    /// whose entry equals the next.
    pub bounds: Option<usize>,
}

impl Operand {
    /// Whether its elements follow each other down its columns.
    fn is_by_columns(&self) -> bool {
        match self.placement {
            Placement::Stack(stack) if self.dtype().is_packed() => stack.first.row_stride == 1,
            _ => self.layout == Layout::ColumnMajor,
        }
    }
}

impl Widen {
    /// Of so many matrices of that extent. `from` is a classified stack.
    pub fn new(groups: usize, (rows, cols): Extent, from: Operand, to: Stack) -> Self {
        let (extent, from, to) = match from.is_by_columns() {
            true => ((cols, rows), from.transposed(), to.transposed()),
            false => ((rows, cols), from, to),
        };
        Self { groups, extent, from, to, bounds: None }
    }
}

impl fmt::Display for Widen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { groups, extent: (rows, cols), from, .. } = self;
        write!(f, "widening {groups} matrices of {rows} x {cols}, from {}", from.dtype())
    }
}

impl Gemm {
    /// Its widened weights, at that offset in the workspace. They keep their layout.
    fn widened_stack(&self, offset: usize) -> Stack {
        let (Shape { n, k, .. }, is_by_columns) = (self.geometry.shape, self.b.is_by_columns());
        let (lines, length) = if is_by_columns { (n, k) } else { (k, n) };
        let first = Matrix::scratch(offset, length.next_multiple_of(LINE_ALIGNMENT));
        let stack = Stack { first, group_stride: lines * first.row_stride };
        if is_by_columns { stack.transposed() } else { stack }
    }

    /// The scratch that one group's weights take.
    pub fn widened_bytes(&self) -> usize {
        self.a.dtype().bytes_of(self.widened_stack(0).group_stride)
    }

    /// Whether it reads no weight, and so needs none widened.
    pub fn reads_no_weights(&self) -> bool {
        let Shape { m, n, k } = self.geometry.shape;
        [m, n, k, self.geometry.groups].contains(&0)
    }

    /// The same GEMM, on weights that have been widened to that offset in the workspace.
    #[must_use]
    pub fn widened(&self, offset: usize) -> Self {
        let mut b = Operand::new(self.a.dtype(), Placement::Stack(self.widened_stack(offset)));
        b.classify(0, |_| (self.geometry.shape.k, self.geometry.shape.n));
        Self { b, ..self.clone() }
    }

    /// Gives `take` the steps that widen its weights and multiply by them, for so many groups at a time.
    pub fn with_widening<E>(
        &self,
        scratch: &mut Scratch,
        groups_at_once: usize,
        mut take: impl FnMut(Work) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.reads_no_weights() {
            return take(Work::Gemm(self.widened(0)));
        }
        let (Shape { n, k, .. }, groups) = (self.geometry.shape, self.geometry.groups);
        let (dtype, (whole, bounds)) = (self.a.dtype(), self.with_bounds(scratch, &mut take)?);
        let offset = scratch.reserve(groups_at_once * self.widened_bytes());
        for first in (0..groups).step_by(groups_at_once) {
            let part = whole.of_groups(first..groups.min(first + groups_at_once), bounds);
            let (count, to) = (part.geometry.groups, part.widened_stack(offset));
            // Each matrix of a list is a stack of one.
            let step = if let Placement::List(_) = part.b.placement { 1 } else { count };
            for group in (0..count).step_by(step) {
                let mut from = part.b.of_groups(group..group + step);
                if let Placement::List(list) = &from.placement {
                    from.placement = list.get(0).into();
                }
                let bounds = bounds.map(|bounds| bounds + (first + group) * size_of::<i32>());
                let widen = Widen::new(step, (k, n), from, to.skip(group, dtype));
                take(self.aux(AuxKind::Widen(Widen { bounds, ..widen })))?;
            }
            take(Work::Gemm(part.widened(offset)))?;
        }
        Ok(())
    }
}
