//! One adapter for all tokens. A GEMM shrinks the rows to the rank, which then joins the experts' own
//! GEMM as extra K. The backward pass does the same with everything transposed.

use super::{Adapter, Factor};
use crate::ir::{self, AuxKind, Bank, Convert, ExtraK, Gemm, Layout, Matrix, Offsets, Placement};
use crate::ir::{Stack, Typed, VECTOR_BYTES};
use crate::ops::moe::Projection;
use crate::ops::moe::planner::{Planner, Tokens, matrix_of};
use crate::{DType, Result, select};

/// A GEMM's rows, or the tokens that it has yet to gather them from.
#[derive(Clone, Copy)]
pub(in crate::ops::moe) enum Rows {
    Sorted(Typed),
    Of(Tokens),
}

impl Rows {
    /// What [`Planner::gather_for`] has made of the tokens.
    pub fn gathered(rows: &ir::Operand, tokens: Tokens) -> Self {
        if rows.row_index.is_some() { Self::Of(tokens) } else { Self::sorted(rows) }
    }

    pub fn sorted(rows: &ir::Operand) -> Self {
        Self::Sorted(matrix_of(rows).typed(rows.dtype()))
    }
}

/// What an adapter adds to a projection: the `shrunk` rows times B. The factors suit their GEMMs.
#[derive(Debug, Clone, Copy)]
pub(in crate::ops::moe) struct Update {
    adapter: Adapter,
    shrunk: Typed,
}

impl Update {
    pub fn extra_k(self) -> Box<ExtraK> {
        let Self { adapter, shrunk } = self;
        Box::new(ExtraK { k: adapter.rank(), a: shrunk.into(), b: adapter.b.operand() })
    }
}

impl Factor {
    /// Its matrices in order, if one stride leads through them all.
    pub(super) fn as_stack(&self) -> Option<Stack> {
        let ([adapters, experts, ..], [outer, inner]) = (self.shape, self.bank.outer_strides);
        let group_stride = if experts == 1 { outer } else { inner };
        (adapters <= 1 || outer == experts * group_stride)
            .then_some(Stack { first: self.bank.first, group_stride })
    }

    pub(super) fn operand(&self) -> ir::Operand {
        let stack = self.as_stack().expect("any other bank has been copied");
        let mut operand = ir::Operand::new(self.bank.dtype, Placement::Stack(stack));
        operand.classify(0, |_| (self.shape[2], self.shape[3]));
        operand
    }

    fn is_laid_out(&self, layout: Layout) -> bool {
        let operand = self.operand();
        operand.layout == layout && operand.alignment_bytes >= VECTOR_BYTES
    }

    /// The transpose if the layout is by columns, which is then by rows.
    fn by_rows(self, layout: Layout) -> Self {
        if layout == Layout::ColumnMajor { self.transposed() } else { self }
    }
}

impl Planner<'_> {
    /// Row-major scratch of that shape.
    fn factor_scratch(&mut self, shape: [usize; 4], dtype: DType) -> Factor {
        let [adapters, experts, rows, cols] = shape;
        let row_stride = cols.next_multiple_of(VECTOR_BYTES / dtype.bytes());
        let first =
            self.reserve(|it| it.matrix(adapters * experts * rows, row_stride, dtype)).matrix;
        let outer_strides = [(adapters, experts * rows), (experts, rows)]
            .map(|(len, rows)| if len > 1 { rows * row_stride } else { 0 });
        Factor { bank: Bank { first, dtype, outer_strides }, shape }
    }

    fn convert(&mut self, from: Factor, to: Factor) {
        if !from.shape.contains(&0) {
            self.aux(AuxKind::Convert(Convert { shape: from.shape, from: from.bank, to: to.bank }));
        }
    }

    /// A copy in the tokens' type, and in that layout.
    pub(super) fn converted(&mut self, factor: Factor, layout: Layout) -> Factor {
        let from = factor.by_rows(layout);
        let to = self.factor_scratch(from.shape, self.layer.dtype);
        self.convert(from, to);
        to.by_rows(layout)
    }

    /// The same, unless the factor has both already.
    fn suited(&mut self, factor: Factor, layout: Layout) -> Factor {
        let suits = factor.bank.dtype == self.layer.dtype && factor.is_laid_out(layout);
        if suits { factor } else { self.converted(factor, layout) }
    }

    /// The columns of the saved rows that keep the first GEMM's shrink.
    pub fn saved_shrink(&self, saved: Option<Matrix>) -> Option<Typed> {
        let (saved, dtype) = (saved?, self.layer.dtype);
        let address = saved.address + dtype.bytes_of(self.layer.first.n * saved.col_stride);
        Some(Matrix { address, ..saved }.typed(dtype))
    }

    /// Adds the GEMM that `of` makes from the rows.
    fn multiply_rows(&mut self, rows: Rows, of: impl Fn(&Self, ir::Operand) -> Gemm) -> Result<()> {
        match rows {
            Rows::Sorted(rows) => self.multiply(of(self, rows.into())),
            Rows::Of(tokens) => self.multiply_tokens(tokens, of)?,
        }
        Ok(())
    }

    /// The projection with any adapter as its extra K. [`Planner::shrink`] must then fill `shrunk`,
    /// which is scratch unless it is given.
    pub fn adapted(
        &mut self,
        projection: &Projection,
        adapter: Option<Adapter>,
        shrunk: Option<Typed>,
    ) -> Projection {
        let update = adapter.filter(|it| it.rank() > 0).map(|adapter| {
            let mut weights = projection.weights.clone();
            weights.classify(0, |_| (projection.k, projection.n));
            let [a, b] = [(adapter.a, Layout::ColumnMajor), (adapter.b, weights.layout)]
                .map(|(factor, layout)| self.suited(factor, layout));
            let shrunk = shrunk.unwrap_or_else(|| self.scratch(adapter.rank(), self.layer.dtype));
            Update { adapter: Adapter { a, b, ..adapter }, shrunk }
        });
        Projection { update, ..projection.clone() }
    }

    /// Makes the shrunk rows of an adapted projection.
    pub fn shrink(&mut self, rows: Rows, update: Option<Update>) -> Result<()> {
        let Some(Update { adapter: Adapter { a, scale, .. }, shrunk }) = update else {
            return Ok(());
        };
        let shrinking = Projection::plain(a.operand(), a.shape[2], a.shape[3]);
        self.multiply_rows(rows, |planner, rows| {
            let mut gemm = planner.projected(rows, &shrinking, shrunk);
            gemm.epilogue.alpha = scale;
            gemm
        })
    }

    /// The cycles of a GEMM and its extra K, and two GEMMs for those if that is the faster way.
    pub fn apart_if_faster(&self, gemm: &Gemm) -> Result<(f64, Option<[Gemm; 2]>)> {
        let together = self.cycles(gemm)?;
        let Some(both) = gemm.apart() else { return Ok((together, None)) };
        let apart = self.cycles(&both[0])?
            + self.cycles(&both[1])?
            + select::rereading_cycles(&both[1], self.device());
        Ok(if together < apart { (together, None) } else { (apart, Some(both)) })
    }

    /// Adds a GEMM that may have extra K.
    pub fn multiply_adapted(&mut self, gemm: Gemm) -> Result<()> {
        match if gemm.extra.is_some() { self.apart_if_faster(&gemm)?.1 } else { None } {
            Some(both) => both.into_iter().for_each(|part| self.multiply(part)),
            None => self.multiply(gemm),
        }
        Ok(())
    }

    /// The transpose of the shrunk rows times `rows`, which is the gradient of B if those are the
    /// gradient of the projection's result.
    fn factor_gradient(&mut self, shrunk: Typed, rows: Rows, to: Factor, adds: bool) -> Result<()> {
        // PEFT interleaves its experts, which no tuned kernel can store.
        let is_direct = adds || to.is_laid_out(Layout::RowMajor);
        let place = if is_direct { to } else { self.factor_scratch(to.shape, to.bank.dtype) };
        let [_, experts, m, n] = to.shape;
        self.multiply_rows(rows, |planner, rows| {
            let d = ([m, n], place.operand());
            let mut gemm = planner.gradient(Some(shrunk.into()), rows, d, adds);
            // The rows of all experts are one group to a factor that they share.
            if experts != planner.routing.experts {
                gemm.geometry.groups = 1;
                gemm.geometry.offsets = Offsets::Scratch(planner.routing.last_end());
            }
            gemm
        })?;
        if !is_direct {
            self.convert(place, to);
        }
        Ok(())
    }

    /// The gradients of A and B that are wanted. `update` is that of the transposed projection, and
    /// has shrunk `gradients`. Unless the forward pass has `saved` the shrunk `inputs`, those are
    /// made again.
    pub fn factor_gradients(
        &mut self,
        update: Option<Update>,
        ([inputs, gradients], saved): ([Rows; 2], Option<Typed>),
        [of_a, of_b]: [Option<Factor>; 2],
        adds: bool,
    ) -> Result<()> {
        let Some(Update { adapter, shrunk }) = update else { return Ok(()) };
        if let Some(to) = of_a {
            self.factor_gradient(shrunk, inputs, to.transposed(), adds)?;
        }
        let Some(to) = of_b else { return Ok(()) };
        let shrunk = match saved {
            Some(saved) => saved,
            None => {
                let a = self.suited(adapter.b.transposed(), Layout::ColumnMajor);
                let shrunk = self.scratch(adapter.rank(), self.layer.dtype);
                self.shrink(inputs, Some(Update { adapter: Adapter { a, ..adapter }, shrunk }))?;
                shrunk
            }
        };
        self.factor_gradient(shrunk, gradients, to, adds)
    }
}
