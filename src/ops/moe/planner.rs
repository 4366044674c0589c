//! Lays out a layer's scratch, and makes its steps.

use super::{Moe, Projection};
use crate::error::require;
use crate::ir::{self, ActivationArgs, Aux, AuxKind, Epilogue, Features, Form, Format, Gemm};
use crate::ir::{Geometry, Hints, Layout, Matrix, Offsets, Placement, Quantize, Route, Routing};
use crate::ir::{Permutation, Permute, Shape, Slots, Source, Stack, Typed, Work, unweighted};
use crate::ops::output;
use crate::plan::Chooser;
use crate::{DType, Options, Plan, Result, select};

/// Scratch rows begin on multiples of this many elements, which suits vector loads of any type.
const ROW_ALIGNMENT: usize = 16;

pub(super) struct Planner<'a> {
    layer: Moe<'a>,
    pub routing: Routing,
    /// Scratch rows as wide as a token. The steps that need such rows use them in turn.
    rows: Matrix,
    chooser: Chooser,
    hints: Hints,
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
        layer.validator.check_overlap(inputs)?;
        let chooser = Chooser::new(layer.validator.device(), options)?;

        let Moe { tokens, top_k, experts, ids, weights, .. } = layer;
        let slots = Slots { weights: Some(weights), ..Slots::new([tokens, top_k, experts], ids) };
        let route = Route::new(&mut layer.validator.scratch, slots, None);
        let (routing, rows, hints) = (route.routing, Matrix::default(), options.hints());
        let mut planner = Self { layer, routing, rows, chooser, hints, works: Vec::new() };
        planner.rows = planner.scratch(planner.layer.first.k, widest).matrix;
        planner.aux(AuxKind::Route(route));
        Ok(planner)
    }

    pub fn finish(self) -> Result<Plan<'a>> {
        Plan::new(&self.chooser, self.works, self.layer.validator.scratch)
    }

    /// A row for each slot.
    pub fn scratch(&mut self, cols: usize, dtype: DType) -> Typed {
        let row_stride = cols.next_multiple_of(ROW_ALIGNMENT);
        self.layer.validator.scratch.matrix(self.routing.slots(), row_stride, dtype)
    }

    /// The scratch rows as wide as a token, in this type.
    pub fn rows(&self, dtype: DType) -> Typed {
        self.rows.typed(dtype)
    }

    pub fn aux(&mut self, kind: AuxKind) {
        self.works.push(Work::Aux(Aux {
            dtype: self.layer.x.dtype,
            kind,
            max_sms: self.hints.max_sms,
        }));
    }

    pub fn multiply(&mut self, gemm: Gemm) {
        let Geometry { groups, shape, .. } = gemm.geometry;
        self.works.extend((shape.m > 0 && shape.n > 0 && groups > 0).then_some(Work::Gemm(gemm)));
    }

    fn geometry(&self, form: Form, shape: Shape) -> Geometry {
        let ends = self.routing.ends();
        Geometry::new(form, (self.routing.experts, Offsets::Scratch(ends)), shape)
    }

    /// The rows of `a` times the projection's weights, into `d`.
    pub fn projected(&self, a: ir::Operand, projection: &Projection, d: Typed) -> Gemm {
        let Projection { k, n, bias, .. } = *projection;
        let geometry = self.geometry(Form::RaggedRows, Shape { m: self.routing.slots(), n, k });
        let bias = bias.map(|Typed { matrix: first, dtype }| {
            ir::Operand::new(
                dtype,
                Placement::Stack(Stack { first, group_stride: first.row_stride }),
            )
        });
        let epilogue = Epilogue { bias, keep_tail: true, ..Epilogue::default() };
        Gemm::new(geometry, [a, projection.weights.clone(), d.into()], epilogue, self.hints)
    }

    /// For each expert, the transpose of its rows of `left` times those of `right`: a weight gradient.
    /// Without `left` it is the sum of those rows: a bias gradient.
    pub fn gradient(
        &mut self,
        left: Option<Typed>,
        right: Typed,
        ([m, n], d): ([usize; 2], ir::Operand),
        accumulate: bool,
    ) {
        let mut geometry = self.geometry(Form::RaggedK, Shape { m, n, k: self.routing.slots() });
        geometry.a_is_ones = left.is_none();
        let a =
            ir::Operand::from(left.unwrap_or(Matrix::default().typed(right.dtype))).transposed();
        let epilogue = Epilogue { accumulate, keep_tail: true, ..Epilogue::default() };
        let gemm = Gemm::new(geometry, [a, right.into(), d], epilogue, self.hints);
        self.multiply(gemm.with_row_major_output());
    }

    pub fn permutation(&self, is_weighted: bool) -> Permutation {
        self.routing.permutation(is_weighted.then_some(self.layer.weights))
    }

    /// Makes each token the sum of its rows.
    pub fn combine(&mut self, rows: Typed, tokens: Typed, is_weighted: bool) {
        let (permutation, cols) = (self.permutation(is_weighted), self.layer.first.k);
        self.aux(AuxKind::Combine(Permute { permutation, cols, tokens, rows }));
    }

    /// Fills the scratch rows with their tokens, in this type.
    pub fn gather(&mut self, tokens: Matrix, dtype: DType, is_weighted: bool) -> Typed {
        let (permutation, cols) = (self.permutation(is_weighted), self.layer.first.k);
        let (tokens, rows) = (tokens.typed(self.layer.x.dtype), self.rows(dtype));
        self.aux(AuxKind::Gather(Permute { permutation, cols, tokens, rows }));
        rows
    }

    /// Each row's token, as the projection's operand. The GEMM gathers them itself if a kernel can.
    pub fn gather_for(&mut self, projection: &Projection, tokens: Matrix) -> Result<ir::Operand> {
        let (dtype, row_index) = (self.layer.x.dtype, Some(self.routing.token_of_row));
        // Most devices have no such kernel, and are spared an estimate.
        if self.chooser.device.kernels().any(|kernel| kernel.takes(Features::GATHER)) {
            let indexed = ir::Operand { row_index, ..tokens.typed(dtype).into() };
            let gemm = self.projected(indexed, projection, self.rows(dtype));
            if self.chooser.estimate(&gemm)?.is_some() {
                return Ok(gemm.a);
            }
        }
        Ok(self.gather(tokens, dtype, false).into())
    }

    /// Quantises rows of so many `cols` into scratch.
    pub fn quantize(&mut self, from: Source, cols: usize, format: Format) -> ir::Operand {
        let of_scales = format.scales.expect("a quantised format has scales");
        let to = self.scratch(cols, format.element);
        let scales = self.scratch(cols.div_ceil(of_scales.block[1]), of_scales.dtype).matrix;
        self.aux(AuxKind::Quantize(Quantize {
            from,
            cols,
            format,
            to: to.matrix,
            scales,
            maxima: 0,
        }));
        ir::Operand::from(to).with_scales(of_scales, Stack { first: scales, group_stride: 0 })
    }

    /// `plain` with `activation` in its epilogue. Such a kernel reaches `hidden` as it does its
    /// output, which is scratch, so that must be laid out as well. It rounds its accumulators to the
    /// tokens' type first, so it cannot stand for a GEMM with a wider result.
    fn fused(&self, plain: &Gemm, activation: ActivationArgs, d: Typed) -> Option<Gemm> {
        let is_laid_out = activation.hidden.is_none_or(|hidden| {
            let mut kept = ir::Operand::new(d.dtype, hidden);
            kept.classify(0, |_| (self.routing.slots(), self.layer.first.n));
            kept.layout == Layout::RowMajor && kept.alignment_bytes >= 16
        });
        (is_laid_out && plain.d.dtype() == d.dtype).then(|| {
            let Gemm { geometry, a, b, epilogue, .. } = plain.clone();
            let epilogue = Epilogue { activation: Some(activation), ..epilogue };
            Gemm::new(geometry, [a, b, d.into()], epilogue, self.hints)
        })
    }

    /// Projects the rows and does `activation`, which leaves `activations`: in one launch or in two,
    /// whichever is estimated to be faster.
    pub fn project_and_activate(
        &mut self,
        rows: ir::Operand,
        projection: &Projection,
        activation: ActivationArgs,
        activations: Typed,
    ) -> Result<()> {
        let (unreserved, dtype) = (self.layer.validator.scratch.bytes, activations.dtype);
        let hidden = activation.hidden.unwrap_or_else(|| self.scratch(projection.n, dtype).matrix);
        let gradient = activation.backward.map(|_| match unweighted(dtype) {
            same if same == dtype => activations,
            wider => self.scratch(projection.n, wider),
        });
        let plain = self.projected(rows, projection, gradient.unwrap_or(hidden.typed(dtype)));
        let apart = self.chooser.estimate(&plain)?.unwrap_or(f64::INFINITY)
            + select::activate_cycles(&plain, &activation, self.chooser.device.info());
        if let Some(fused) = self.fused(&plain, activation, activations)
            && self.chooser.estimate(&fused)?.is_some_and(|cycles| cycles < apart)
        {
            self.layer.validator.scratch.bytes = unreserved;
            self.multiply(fused);
            return Ok(());
        }
        self.multiply(plain);
        let (routing, activations) = (self.routing, activations.matrix);
        let activation = ActivationArgs { hidden: Some(hidden), ..activation };
        self.aux(AuxKind::Activate { routing, activation, gradient, activations });
        Ok(())
    }
}
