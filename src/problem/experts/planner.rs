//! Lays out a layer's scratch memory, and makes its steps.

use super::{Moe, Projection};
use crate::backend::select;
use crate::error::require;
use crate::problem::{Activating, Form, Geometry, Layout, Matrices, Matrix, Offsets, Operation};
use crate::problem::{Pass, Placement, Problem, Routing, Shape, Sweep, Typed, Work, unweighted};
use crate::problem::{output, overlap};
use crate::{DType, Device, Options, Plan, Result, plan};

/// Scratch rows begin on multiples of this many elements, which suits vector loads of any type.
const ROW_ALIGNMENT: usize = 16;

pub(super) struct Planner<'a> {
    pub layer: Moe<'a>,
    pub device: Device,
    pub dtype: DType,
    pub routing: Routing,
    /// Scratch rows as wide as a token. Each step that has such rows takes its turn with them.
    rows: Matrix,
    options: Options,
    works: Vec<Work>,
}

impl<'a> Planner<'a> {
    /// The layer has taken all outputs, after so many `inputs`. The plan begins with the sort. The
    /// scratch rows will hold no type that is wider than `widest`.
    pub fn new(
        mut layer: Moe<'a>,
        inputs: usize,
        widest: DType,
        options: &Options,
    ) -> Result<Self> {
        output::check_options(options)?;
        require!(options.alpha == 1.0, "`alpha` is {}, but a layer takes only 1", options.alpha);
        let (device, dtype) = layer.intake.device_and_dtype().expect("`x` was taken");
        overlap::check(&layer.intake.regions, inputs, device)?;

        let Moe { tokens, top_k, experts, ids, weights, .. } = layer;
        let (routing, counts) = Routing::reserve(&mut layer.intake, [tokens, top_k, experts]);
        let (rows, works) = (Matrix::default(), Vec::new());
        let options = Options { keep_tail: true, accumulate: false, ..options.clone() };
        let mut planner = Self { layer, device, dtype, routing, rows, options, works };
        planner.rows = planner.scratch(planner.layer.first.k, widest);
        planner.sweep(top_k, Sweep::Route { routing, ids, weights, counts });
        Ok(planner)
    }

    pub fn finish(self) -> Result<Plan<'a>> {
        Plan::new(self.works, self.layer.intake.staging)
    }

    /// A row for each slot.
    pub fn scratch(&mut self, cols: usize, dtype: DType) -> Matrix {
        let row_stride = cols.next_multiple_of(ROW_ALIGNMENT);
        let address = self.layer.intake.reserve(self.routing.slots() * row_stride * dtype.bytes());
        Matrix { address, is_staged: true, row_stride, col_stride: 1 }
    }

    /// The scratch rows as wide as a token, in this type.
    pub fn rows(&self, dtype: DType) -> Typed {
        Typed { matrix: self.rows, dtype }
    }

    /// A matrix of the tokens' type.
    pub fn plain(&self, matrix: Matrix) -> Typed {
        Typed { matrix, dtype: self.dtype }
    }

    pub fn sweep(&mut self, cols: usize, sweep: Sweep) {
        let (device, dtype, max_sms) = (self.device, self.dtype, self.options.max_sms);
        self.works.push(Work::Pass(Pass { device, dtype, cols, sweep, max_sms }));
    }

    pub fn multiply(&mut self, problem: Problem) {
        let Geometry { groups, shape, .. } = problem.geometry;
        let writes = shape.m > 0 && shape.n > 0 && groups > 0;
        self.works.extend(writes.then_some(Work::Product(problem)));
    }

    fn geometry(&self, form: Form, shape: Shape) -> Geometry {
        let ends = self.routing.bounds + size_of::<i32>();
        Geometry::new(form, (self.routing.experts, Offsets::Staged(ends)), shape)
    }

    /// The rows of `a` times the projection's weights, into `d`.
    pub fn projected(&self, a: Matrix, projection: &Projection, d: Typed) -> Problem {
        let Projection { dtype, k, n, bias, .. } = *projection;
        let geometry = self.geometry(Form::RaggedRows, Shape { m: self.routing.slots(), n, k });
        let operands =
            [Placement::single(a), projection.weights.clone(), Placement::single(d.matrix)];
        let by_expert = |Typed { matrix, dtype }| {
            (Placement::Strided { first: matrix, group_stride: matrix.row_stride }, dtype)
        };
        Problem {
            bias: bias.map(by_expert),
            ..Problem::new(self.device, [dtype, d.dtype], geometry, operands, &self.options)
        }
    }

    /// For each expert, the transpose of its rows of `left` times those of `right`. Without `left`,
    /// the sum of those rows.
    pub fn summed(
        &self,
        left: Option<Matrix>,
        right: Typed,
        ([m, n], d, output): ([usize; 2], Placement, DType),
        accumulate: bool,
    ) -> Problem {
        let mut geometry =
            self.geometry(Form::RaggedDepth, Shape { m, n, k: self.routing.slots() });
        if left.is_none() {
            geometry.operation = Operation::ColumnSums;
        }
        let a = Placement::single(left.unwrap_or_default()).transposed();
        let options = Options { accumulate, ..self.options.clone() };
        let operands = [a, Placement::single(right.matrix), d];
        Problem::new(self.device, [right.dtype, output], geometry, operands, &options)
            .with_row_major_output()
    }

    /// Fills the scratch rows with their tokens. Doing so inside a product costs more than this
    /// pass does, as docs/performance.md shows.
    pub fn gather(&mut self, from: Matrix) -> Typed {
        self.gather_as(from, self.dtype, false)
    }

    pub fn gather_as(&mut self, from: Matrix, dtype: DType, is_weighted: bool) -> Typed {
        let (routing, to) = (self.routing, self.rows(dtype));
        self.sweep(self.layer.first.k, Sweep::Gather { routing, from, to, is_weighted });
        to
    }

    /// A product that does `activating` itself. It reaches `hidden` as it does its output, which is
    /// scratch memory, so there is none unless that is laid out as well. Nor is there
    /// one for a wider product, since it rounds its sums to the tokens' type first.
    fn fused(&self, plain: Problem, activating: Activating, d: Matrix) -> Option<Problem> {
        let slots = self.routing.slots();
        let classify = |matrix, cols| {
            Matrices::classify(Placement::single(matrix), self.dtype, |_| (slots, cols))
        };
        let kept = activating.hidden.map(|hidden| classify(hidden, self.layer.first.n));
        let is_laid_out =
            kept.is_none_or(|kept| kept.layout == Layout::RowMajor && kept.alignment_bytes >= 16);
        (is_laid_out && plain.output == self.dtype).then(|| {
            let geometry = Geometry { operation: Operation::ActivatedProduct, ..plain.geometry };
            Problem {
                geometry,
                d: classify(d, activating.width),
                activating: Some(activating),
                ..plain
            }
        })
    }

    /// Projects the rows and does `activating`, which leaves `activations`: in one launch or in two,
    /// whichever is estimated to be faster.
    pub fn project_and_activate(
        &mut self,
        rows: Matrix,
        projection: &Projection,
        activating: Activating,
        activations: Matrix,
    ) -> Result<()> {
        let unreserved = self.layer.intake.staging.bytes;
        let hidden = activating.hidden.unwrap_or_else(|| self.scratch(projection.n, self.dtype));
        let gradient = activating.backward.map(|_| match unweighted(self.dtype) {
            dtype if dtype == self.dtype => self.plain(activations),
            dtype => Typed { matrix: self.scratch(projection.n, dtype), dtype },
        });
        let plain = self.projected(rows, projection, gradient.unwrap_or(self.plain(hidden)));
        let apart = plan::estimate(&plain)?.unwrap_or(f64::INFINITY)
            + select::pass_cycles(&plain, &activating);
        if let Some(fused) = self.fused(plain.clone(), activating, activations)
            && plan::estimate(&fused)?.is_some_and(|cycles| cycles < apart)
        {
            self.layer.intake.staging.bytes = unreserved;
            self.multiply(fused);
            return Ok(());
        }
        self.multiply(plain);
        let (routing, activating) =
            (self.routing, Activating { hidden: Some(hidden), ..activating });
        self.sweep(
            activating.width,
            Sweep::Activate { routing, activating, gradient, activations },
        );
        Ok(())
    }
}
