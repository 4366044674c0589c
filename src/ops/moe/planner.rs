//! Lays out a layer's scratch, and makes its steps.

use std::ops::Range;

use super::lora::Update;
use super::{Moe, Projection};
use crate::ir::{self, ActivationArgs, Aux, AuxKind, Epilogue, Features, Form, Format, Gemm};
use crate::ir::{Geometry, Hints, Layout, Matrix, Offsets, Permutation, Permute, Placement};
use crate::ir::{Quantize, Route, RouteSorted, Routing, Scratch, Shape, Slots, Source, Stack};
use crate::ir::{Typed, Work, unweighted};
use crate::plan::Chooser;
use crate::{DType, Kernel, Options, Plan, Result, select};

/// Scratch rows begin on multiples of this many elements, which suits vector loads of any type.
const ROW_ALIGNMENT: usize = 16;

pub(super) struct Planner<'p> {
    pub layer: &'p Moe<'p>,
    chooser: &'p Chooser,
    pub hints: Hints,
    keep_tail: bool,
    works: Vec<Work>,
    scratch: Scratch,
    /// The most that an earlier chunk needs.
    earlier_bytes: usize,

    // The rest is the current chunk's.
    tokens: Range<usize>,
    pub routing: Routing,
    /// Scratch rows as wide as a token, once a step needs them. Such steps use them in turn.
    rows: Option<Matrix>,
    /// Those hold no type that is wider.
    widest: DType,
}

/// A chunk of one of the caller's matrices of tokens, and how it relates to the rows.
#[derive(Clone, Copy)]
pub(super) struct Tokens {
    pub typed: Typed,
    pub permutation: Permutation,
}

fn from_row(Typed { matrix, dtype }: Typed, row: usize) -> Typed {
    let address = matrix.address + dtype.bytes_of(row * matrix.row_stride);
    Matrix { address, ..matrix }.typed(dtype)
}

pub(super) fn matrix_of(scratch: &ir::Operand) -> Matrix {
    let Placement::Stack(stack) = scratch.placement else { unreachable!("scratch is one matrix") };
    stack.first
}

impl<'p> Planner<'p> {
    /// The layer has taken all outputs, and its tokens will come in so many chunks.
    pub fn new(layer: &'p Moe<'p>, chooser: &'p Chooser, options: &Options, chunks: usize) -> Self {
        // Under a map, the slots are shared with the experts elsewhere.
        let mapped = layer.slots().filter(|slots| slots.id_count() > slots.experts);
        let even = mapped.map(|slots| (slots.tokens * slots.top_k).div_ceil(slots.id_count()));
        let rows_hint = options.rows_hint.or(even).map(|rows| rows.div_ceil(chunks));
        Self {
            layer,
            chooser,
            hints: Hints { rows_hint, ..options.hints() },
            keep_tail: options.keep_tail && layer.slots().is_none(),
            works: Vec::new(),
            scratch: Scratch { limit: layer.workspace_limit, ..layer.validator.scratch.clone() },
            earlier_bytes: 0,
            tokens: 0..0,
            routing: Routing::default(),
            rows: None,
            widest: layer.dtype,
        }
    }

    /// Moves on to a chunk, which reuses the scratch of the last.
    pub fn begin(&mut self, tokens: Range<usize>) {
        self.earlier_bytes = self.scratch_bytes();
        (self.tokens, self.rows) = (tokens, None);
        self.scratch.bytes = self.layer.validator.scratch.bytes;
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.bytes.max(self.earlier_bytes)
    }

    pub fn finish<'a>(mut self) -> Result<Plan<'a>> {
        self.scratch.bytes = self.scratch_bytes();
        Plan::new(self.chooser, self.works, self.scratch)
    }

    /// The chunk's part of a matrix that has a row for each token.
    pub fn chunk_of(&self, tokens: Typed) -> Typed {
        from_row(tokens, self.tokens.start)
    }

    fn weights(&self) -> Option<Typed> {
        self.layer.weights.map(|weights| self.chunk_of(weights))
    }

    /// The chunk's part of the caller's routing, if that has ids.
    pub fn slots(&self) -> Option<Slots> {
        let (whole, tokens) = (self.layer.slots()?, self.tokens.len());
        Some(Slots { tokens, ids: self.chunk_of(whole.ids), weights: self.weights(), ..whole })
    }

    /// Gives the chunk's slots their rows. The scratch rows will hold no type wider than `widest`.
    /// Only a backward pass reads each row's weight, and it is 1 without `keeps_weights`.
    pub fn route(&mut self, widest: DType, keeps_weights: bool) {
        self.widest = widest;
        let weights = self.weights().filter(|_| keeps_weights);
        let (offsets, capacity) = match &self.layer.form {
            super::Form::Ids { .. } => {
                let slots = Slots { weights, ..self.slots().expect("it has ids") };
                let route = Route::new(&mut self.scratch, slots, None);
                self.routing = route.routing;
                return self.aux(AuxKind::Route(route));
            }
            super::Form::Sorted(offsets) => (offsets.clone(), 0),
            super::Form::Batched { offsets, capacity } => (offsets.clone(), *capacity),
        };
        let routing = Routing::new(&mut self.scratch, [self.layer.tokens, 1, self.layer.experts]);
        self.routing = routing;
        self.aux(AuxKind::RouteSorted(RouteSorted { routing, offsets, capacity, weights }));
    }

    /// The chunk of `x` or of its gradient.
    pub fn like_x(&self, whole: Typed) -> Tokens {
        Tokens { typed: self.chunk_of(whole), permutation: self.routing.permutation(None) }
    }

    /// The chunk of the result or of its gradient, with the routing weights or without.
    pub fn like_y(&self, whole: Typed, is_weighted: bool) -> Tokens {
        let (is_per_slot, weights) =
            (self.layer.is_unsummed, self.weights().filter(|_| is_weighted));
        let first = self.tokens.start * if is_per_slot { self.layer.top_k } else { 1 };
        let permutation = Permutation { is_per_slot, ..self.routing.permutation(weights) };
        Tokens { typed: from_row(whole, first), permutation }
    }

    /// A row for each slot.
    pub fn scratch(&mut self, cols: usize, dtype: DType) -> Typed {
        self.scratch.matrix(self.routing.slots(), cols.next_multiple_of(ROW_ALIGNMENT), dtype)
    }

    pub fn reserve<T>(&mut self, take: impl FnOnce(&mut Scratch) -> T) -> T {
        take(&mut self.scratch)
    }

    /// The scratch rows as wide as a token, in this type.
    pub fn rows(&mut self, dtype: DType) -> Typed {
        let rows =
            self.rows.unwrap_or_else(|| self.scratch(self.layer.first.k, self.widest).matrix);
        self.rows.insert(rows).typed(dtype)
    }

    pub fn aux(&mut self, kind: AuxKind) {
        self.works.push(Work::Aux(Aux {
            dtype: self.layer.dtype,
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
        let epilogue = Epilogue {
            bias,
            keep_tail: true,
            token_dtype: Some(self.layer.dtype),
            ..Epilogue::default()
        };
        Gemm::new(geometry, [a, projection.weights.clone(), d.into()], epilogue, self.hints)
            .with_extra(projection.update.map(Update::extra_k))
    }

    /// For each expert, the transpose of its rows of `left` times those of `right`: a weight gradient.
    /// Without `left` it is the sum of those rows: a bias gradient.
    pub fn gradient(
        &self,
        left: Option<ir::Operand>,
        right: ir::Operand,
        ([m, n], d): ([usize; 2], ir::Operand),
        accumulate: bool,
    ) -> Gemm {
        let mut geometry = self.geometry(Form::RaggedK, Shape { m, n, k: self.routing.slots() });
        geometry.a_is_ones = left.is_none();
        let a = left.unwrap_or_else(|| Matrix::default().typed(right.dtype()).into()).transposed();
        let epilogue = Epilogue { accumulate, keep_tail: true, ..Epilogue::default() };
        Gemm::new(geometry, [a, right, d], epilogue, self.hints).with_row_major_output()
    }

    /// Whether a matrix of a row for each slot suits the tuned kernels as well as scratch does.
    fn is_laid_out(&self, rows: Typed, cols: usize) -> bool {
        let mut operand = ir::Operand::from(rows);
        operand.classify(0, |_| (self.routing.slots(), cols));
        operand.layout == Layout::RowMajor && operand.alignment_bytes >= 16
    }

    /// Whether the tokens can stand for their rows of this type, so that nothing need move.
    fn are_rows(&self, Tokens { typed, permutation }: Tokens, dtype: DType) -> bool {
        matches!(self.layer.form, super::Form::Sorted(_))
            && permutation.weights.is_none()
            && typed.dtype == dtype
            && self.is_laid_out(typed, self.layer.first.k)
    }

    /// With `skips`, it visits only the tokens that have a row.
    fn permute(&self, Tokens { typed, permutation }: Tokens, rows: Typed, skips: bool) -> Permute {
        let token_of_row = skips.then_some(self.routing.token_of_row);
        let permutation = Permutation { token_of_row, ..permutation };
        Permute { permutation, cols: self.layer.first.k, tokens: typed, rows }
    }

    /// Each row's token, in this type.
    pub fn gather(&mut self, tokens: Tokens, dtype: DType) -> Typed {
        if self.are_rows(tokens, dtype) {
            return tokens.typed;
        }
        let rows = self.rows(dtype);
        self.aux(AuxKind::Gather(self.permute(tokens, rows, self.layer.slots().is_none())));
        rows
    }

    /// Stands for scratch rows in an estimate.
    pub fn any_rows(cols: usize, dtype: DType) -> Typed {
        Matrix::scratch(0, cols.next_multiple_of(ROW_ALIGNMENT)).typed(dtype)
    }

    /// Stands for the weighted activations of a backward pass that does without them.
    pub fn unwritten(cols: usize, dtype: DType) -> Typed {
        Matrix { is_scratch: false, ..Self::any_rows(cols, dtype).matrix }.typed(dtype)
    }

    pub fn device(&self) -> &'static ir::DeviceInfo {
        self.chooser.device.info()
    }

    /// It is infinite if no kernel serves the GEMM.
    pub fn cycles(&self, gemm: &Gemm) -> Result<f64> {
        Ok(self.chooser.estimate(gemm)?.unwrap_or(f64::INFINITY))
    }

    /// Whether the device has such a kernel. Most lack the rarer kinds, and are spared estimates.
    pub fn has_kernel(&self, is_such: impl Fn(&Kernel) -> bool) -> bool {
        self.chooser.device.kernels().any(is_such)
    }

    /// `tokens` with each row's token as its row index, if a GEMM could gather them.
    pub fn indexed(&self, tokens: ir::Operand) -> Option<ir::Operand> {
        let row_bytes = tokens.dtype().bytes_of(matrix_of(&tokens).row_stride);
        let gathers = |kernel: &Kernel| {
            kernel.takes(Features::GATHER)
                && kernel.input == tokens.dtype()
                && kernel.reaches(self.routing.slots(), self.routing.tokens * row_bytes)
        };
        let row_index = Some(self.routing.token_of_row);
        self.has_kernel(gathers).then_some(ir::Operand { row_index, ..tokens })
    }

    /// The same, for tokens that cannot stand for their rows.
    pub fn indexed_if_moved(&self, tokens: Tokens) -> Option<ir::Operand> {
        let must_move =
            !tokens.permutation.is_per_slot && !self.are_rows(tokens, tokens.typed.dtype);
        self.indexed(tokens.typed.into()).filter(|_| must_move)
    }

    /// Of an auxiliary kernel that does the GEMM's gathering for it.
    pub fn gather_cycles(&self, gathering: &Gemm) -> f64 {
        select::gather_cycles(gathering, self.device())
    }

    /// Each row's token, as an operand of the GEMM that `of` makes. That GEMM gathers them itself if its
    /// `cycles` are then fewer.
    fn operand_of(
        &mut self,
        tokens: Tokens,
        of: impl Fn(&Self, ir::Operand) -> Gemm,
        cycles: impl Fn(&Self, &Gemm) -> Result<f64>,
    ) -> Result<ir::Operand> {
        let dtype = tokens.typed.dtype;
        if let Some(indexed) = self.indexed_if_moved(tokens) {
            let rows = Self::any_rows(self.layer.first.k, dtype);
            let [gathering, plain] = [indexed.clone(), rows.into()].map(|rows| of(self, rows));
            if cycles(self, &gathering)? < cycles(self, &plain)? + self.gather_cycles(&gathering) {
                return Ok(indexed);
            }
        }
        Ok(self.gather(tokens, dtype).into())
    }

    /// The same, for [`Planner::project_and_activate`].
    pub fn gather_for(
        &mut self,
        tokens: Tokens,
        projection: &Projection,
        activation: ActivationArgs,
    ) -> Result<ir::Operand> {
        let dtype = tokens.typed.dtype;
        let activations = Self::any_rows(activation.width, dtype).into();
        let of_result = activation.backward.map_or(dtype, |_| unweighted(dtype));
        let result = Self::any_rows(projection.n, of_result);
        self.operand_of(
            tokens,
            |planner, rows| planner.projected(rows, projection, result),
            |planner, gemm| Ok(planner.fused_if_faster(gemm, activation, &activations)?.0),
        )
    }

    /// Adds the GEMM that `of` makes from each row's token.
    pub fn multiply_tokens(
        &mut self,
        tokens: Tokens,
        of: impl Fn(&Self, ir::Operand) -> Gemm,
    ) -> Result<()> {
        let rows = self.operand_of(tokens, &of, Self::cycles)?;
        self.multiply(of(self, rows));
        Ok(())
    }

    /// Makes each token the sum of its rows.
    pub fn combine(&mut self, rows: Typed, tokens: Tokens) {
        self.aux(AuxKind::Combine(self.permute(tokens, rows, self.keep_tail)));
    }

    /// Projects `a` into rows of this type, and makes each token the sum of its rows.
    pub fn project_to_tokens(
        &mut self,
        a: ir::Operand,
        projection: &Projection,
        dtype: DType,
        tokens: Tokens,
    ) -> Result<()> {
        // An adapter may be added to the stored result, which must then be as wide as the rows.
        let is_wide_enough = projection.update.is_none() || tokens.typed.dtype == dtype;
        // With no experts there is no GEMM, which would zero the tail.
        if self.layer.experts > 0 && is_wide_enough && self.are_rows(tokens, self.layer.dtype) {
            let mut gemm = self.projected(a, projection, tokens.typed);
            gemm.epilogue.keep_tail = self.keep_tail;
            return self.multiply_adapted(gemm);
        }
        let rows = self.rows(dtype);
        self.multiply_adapted(self.projected(a, projection, rows))?;
        self.combine(rows, tokens);
        Ok(())
    }

    /// Rows of so many `cols` in that format: `to`, and scratch for their scales.
    pub fn quantized(&mut self, to: Typed, cols: usize, format: Format) -> ir::Operand {
        let of_scales = format.scales.expect("a quantised format has scales");
        let dense = self.scratch(of_scales.blocks((1, cols))[1], of_scales.dtype).matrix;
        let [row_stride, col_stride] = of_scales.strides([dense.row_stride, 1].into_iter());
        let first = Matrix { row_stride, col_stride, ..dense };
        ir::Operand::from(to).with_scales(of_scales, Stack { first, group_stride: 0 })
    }

    /// Fills what [`Planner::quantized`] has given.
    pub fn quantize(&mut self, from: Source, cols: usize, rows: &ir::Operand) {
        let (to, format, scales) = (matrix_of(rows), rows.format, rows.scales.first);
        self.aux(AuxKind::Quantize(Quantize { from, cols, format, to, scales, maxima: 0 }));
    }

    /// Undoes the steps and the scratch of `attempt` unless it returns true.
    pub fn attempt(&mut self, attempt: impl FnOnce(&mut Self) -> Result<bool>) -> Result<bool> {
        let (steps, bytes) = (self.works.len(), self.scratch.bytes);
        let is_kept = attempt(self)?;
        if !is_kept {
            self.works.truncate(steps);
            self.scratch.bytes = bytes;
        }
        Ok(is_kept)
    }

    /// `plain` with `activation` in its epilogue. Such a kernel reaches `hidden` as it does its
    /// output, which is scratch, so that must be laid out as well. It rounds its accumulators to the
    /// tokens' type first, so it cannot stand for a GEMM with a wider result.
    fn fused(&self, plain: &Gemm, activation: ActivationArgs, d: &ir::Operand) -> Option<Gemm> {
        let dtype = self.layer.dtype;
        let is_laid_out = (activation.hidden)
            .is_none_or(|hidden| self.is_laid_out(hidden.typed(dtype), self.layer.first.n));
        (is_laid_out && plain.d.dtype() == dtype).then(|| {
            let Gemm { geometry, a, b, epilogue, extra, .. } = plain.clone();
            let epilogue = Epilogue { activation: Some(activation), ..epilogue };
            Gemm::new(geometry, [a, b, d.clone()], epilogue, self.hints).with_extra(extra)
        })
    }

    /// The cycles of `plain` and its activation, and one GEMM for both if that is the faster way.
    pub fn fused_if_faster(
        &self,
        plain: &Gemm,
        activation: ActivationArgs,
        d: &ir::Operand,
    ) -> Result<(f64, Option<Gemm>)> {
        let (dtypes, device) = ([self.layer.dtype, d.dtype()], self.device());
        let apart = self.apart_if_faster(plain)?.0
            + select::activate_cycles(plain, &activation, dtypes, device);
        let Some(fused) = self.fused(plain, activation, d) else { return Ok((apart, None)) };
        let cycles = self.cycles(&fused)?;
        Ok(if cycles < apart { (cycles, Some(fused)) } else { (apart, None) })
    }

    /// Projects the rows and does `activation`, which leaves `activations`, quantised if they have
    /// scales: in one launch or in two, whichever is estimated to be faster.
    pub fn project_and_activate(
        &mut self,
        rows: ir::Operand,
        projection: &Projection,
        activation: ActivationArgs,
        activations: &ir::Operand,
    ) -> Result<()> {
        let (unreserved, dtype, to) =
            (self.scratch.bytes, self.layer.dtype, matrix_of(activations));
        let hidden = activation.hidden.unwrap_or_else(|| self.scratch(projection.n, dtype).matrix);
        let gradient = activation.backward.map(|_| match unweighted(dtype) {
            same if same == dtype && !to.is_null() => to.typed(dtype),
            own => self.scratch(projection.n, own),
        });
        let plain = self.projected(rows, projection, gradient.unwrap_or(hidden.typed(dtype)));
        if let (_, Some(fused)) = self.fused_if_faster(&plain, activation, activations)? {
            self.scratch.bytes = unreserved;
            self.multiply(fused);
            return Ok(());
        }
        self.multiply_adapted(plain)?;
        let (routing, cols) = (self.routing, activation.width);
        let activation = ActivationArgs { hidden: Some(hidden), ..activation };
        if activations.format.scales.is_some() {
            self.quantize(Source::Activations(routing, activation), cols, activations);
        } else {
            self.aux(AuxKind::Activate { routing, activation, gradient, activations: to });
        }
        Ok(())
    }
}
