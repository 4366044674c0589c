//! The trial of the auxiliary kernels: some work of every kind.

use super::trial::{SMS, Trial, values};
use crate::ir::{ActivationArgs, Aux, AuxKind, BLOCK, Backward, DType, Formula, Function, Grid};
use crate::ir::{AdapterIds, Bank, Convert, RowRange};
use crate::ir::{Format, Layout, Quantized, ScaleFormat, Stack, WHOLE, Widen, Work, unweighted};
use crate::ir::{Indexing, MOST_MAXIMA, Matrix, Offsets, Permutation, Permute, Quantize, Route};
use crate::ir::{RouteSorted, Routing, RoutingGradient, Slots, SortTables, Source, Typed};

/// Each of the sort's parts has more slots than a warp of 32 lanes.
const TOKENS: usize = 19;
const TOP_K: usize = 5;
const SLOTS: usize = TOKENS * TOP_K;
const PARTS: usize = 2;
const EXPERTS: usize = 4;
/// A second block, which ends within a lane's vector.
const COLS: usize = BLOCK + 11;

/// On small integers it is exact, and some of them pass its limit.
const CLAMPED_RELU: Formula = Function::Relu.clamped(1.5);
const CLAMPED_AFTER: Formula = Formula { limit: 1.5, clamps_after: true, ..Function::SILU.gated() };
const SOFT_CAPPED: Formula =
    Formula { up_softcap: Some(1.5), ..Function::SoftCappedSilu { cap: 2.5 }.gated() };

struct Builder {
    trial: Trial,
    dtype: DType,
}

/// Rows are aligned and padded, as a layer's scratch rows are.
fn padded([rows, cols]: [usize; 2]) -> [usize; 2] {
    [rows, cols.next_multiple_of(16)]
}

pub(super) fn trial(dtype: DType) -> Trial {
    let mut builder = Builder { trial: Trial::default(), dtype };
    let (Route { routing, slots, .. }, public) = builder.routes();
    let tokens = builder.input([TOKENS, COLS], dtype, 1).matrix;
    let permutation = routing.permutation(slots.weights);
    builder.gather_and_combine(permutation, COLS);
    builder.gather_and_combine(Permutation { is_per_slot: true, ..public }, BLOCK + 8);
    let sorted = builder.route_sorted(slots.weights);
    builder.gather_and_combine(sorted, BLOCK + 8);

    builder.repack();

    let hidden = Some(builder.input([SLOTS, 2 * COLS], dtype, 3).matrix);
    let with = |formula| ActivationArgs { formula, width: COLS, hidden, backward: None };
    for smooth in [Function::SILU.gated(), Function::Gelu.ungated(), SOFT_CAPPED, CLAMPED_AFTER] {
        builder.activate(routing, with(smooth));
    }
    let work = RoutingGradient {
        permutation,
        partials: builder.activate(routing, with(CLAMPED_RELU)),
        partials_per_row: COLS.div_ceil(BLOCK),
        cols: COLS,
        dy: tokens,
        factors: Some(builder.input([EXPERTS, COLS], dtype, 4)),
        are_bias: true,
        gradient: builder.output([TOKENS, TOP_K], DType::F32, 0.0),
    };
    builder.push(AuxKind::RoutingGradient(work));

    let [ocp, fnuz] = DType::FP8;
    builder.quantize(Source::Rows(tokens, TOKENS), [WHOLE; 2], ocp);
    builder.quantize(Source::Rows(tokens, TOKENS), [1, WHOLE], fnuz);
    builder.quantize(Source::Tokens(routing, tokens), [1, BLOCK], ocp);
    builder.quantize(Source::Activations(routing, with(CLAMPED_RELU)), [1, BLOCK], fnuz);
    builder.quantize(Source::Tokens(routing, tokens), [1, 32], fnuz);
    builder.quantize(Source::Activations(routing, with(CLAMPED_RELU)), [1, WHOLE], ocp);
    let quantized = Quantized {
        elements: builder.input([TOKENS, COLS], ocp, 2),
        format: ScaleFormat { dtype: DType::Bf16, ..ScaleFormat::new([1, BLOCK]) },
        scales: builder.input([TOKENS, COLS.div_ceil(BLOCK)], DType::Bf16, 3).matrix,
    };
    builder.quantize(Source::QuantizedTokens(routing, quantized), [1, 64], ocp);
    builder.index();
    builder.adapters(routing);

    let scales = |dtype, block| ScaleFormat { dtype, ..ScaleFormat::new(block) };
    let nvfp4 = ScaleFormat { has_global_scales: true, ..scales(ocp, [16, 1]) };
    let int4 = ScaleFormat { has_zero_points: true, ..scales(DType::F16, [32, 1]) };
    builder.widen(DType::E2m1, scales(DType::E8m0, [32, 1]), 64);
    builder.widen(DType::E2m1, nvfp4, 48);
    builder.widen(DType::U4, int4, 64);
    builder.widen(ocp, scales(DType::F32, [32, 8]), 40);
    builder.widen(fnuz, scales(DType::Bf16, [WHOLE, 1]), 40);
    builder.widen(ocp, ScaleFormat { split_col: 5, ..scales(DType::F32, [32, 4]) }, 35);
    builder.trial
}

impl Builder {
    fn push(&mut self, kind: AuxKind) {
        self.trial.steps.push(Work::Aux(Aux { dtype: self.dtype, kind, max_sms: Some(SMS) }));
    }

    fn input(&mut self, shape: [usize; 2], dtype: DType, seed: usize) -> Typed {
        self.trial.input(padded(shape), dtype, values(seed))
    }

    /// Its padding is compared too, and so are rows that no kernel should touch.
    fn output(&mut self, shape: [usize; 2], dtype: DType, slack: f32) -> Typed {
        let blank = self.trial.blank(padded(shape), dtype);
        self.trial.compare(blank, shape[0], slack)
    }

    fn in_parts(&mut self, route @ Route { routing, .. }: Route) -> Route {
        let counts =
            self.trial.reserve(|scratch| scratch.words(routing.experts * PARTS + routing.slots()));
        Route { parts: PARTS, counts, ..route }
    }

    /// A triangle, whose block rows all differ in length, so that only one order of them is right.
    fn index(&mut self) {
        const SIDE: usize = 8;
        let start = |row: usize| row * row.saturating_sub(1) / 2;
        let grid = Grid { heads: 1, rows: SIDE, cols: SIDE, block: 64, blocks: start(SIDE) };
        let table = self.output([1, grid.table_len()], DType::I32, 0.0).matrix;
        let columns = (0..SIDE).flat_map(|row| (0..row).rev());
        let indices = [self.trial.table((0..=SIDE).map(start)), self.trial.table(columns)];
        let indexing = self.trial.reserve(|scratch| Indexing::new(scratch, grid, table, indices));
        let sort = self.in_parts(indexing.sort);
        self.push(AuxKind::Index(Indexing { sort, ..indexing }));
    }

    /// The second of three groups has no rows.
    fn widen(&mut self, element: DType, scales: ScaleFormat, k: usize) {
        let (shape @ [groups, _, n], dtype) = ([3, k, 11], self.dtype);
        let formats = [dtype.into(), Format { element, scales: Some(scales) }];
        let mut from = self.trial.weights(formats, (shape, Layout::ColumnMajor), 1.0);
        from.classify(0, |_| (k, n));
        let first = self.output([groups * n, k], dtype, 0.0).matrix;
        let to = Stack { first, group_stride: n * first.row_stride }.transposed();
        let bounds = Some(self.trial.table([0, 2, 2, 3]).matrix.address);
        self.push(AuxKind::Widen(Widen { bounds, ..Widen::new(groups, (k, n), from, to) }));
    }

    /// A copy from within a vector, one that transposes, zeros, and the ends in a range of rows.
    fn repack(&mut self) {
        let bank = |Typed { matrix: first, dtype }| Bank { first, dtype, outer_strides: [0; 2] };
        let mut from = bank(self.input([TOKENS, COLS + 1], self.dtype, 5));
        from.first.address += self.dtype.bytes();
        let by_rows = bank(self.output([TOKENS, COLS], self.dtype, 0.0));
        let by_columns = bank(self.output([COLS, TOKENS], self.dtype, 0.0)).transposed();
        for to in [by_rows, by_columns] {
            self.push(AuxKind::Convert(Convert { shape: [1, 1, TOKENS, COLS], from, to }));
        }
        self.push(AuxKind::Convert(Convert::zeros([1, 1, TOKENS, 3], by_rows)));
        let from = self.trial.table([0, 2, 5, 9]).matrix.address;
        let to = self.output([1, 4], DType::I32, 0.0).matrix.address;
        self.push(AuxKind::RowRange(RowRange { groups: 3, rows: 3..7, from, to }));
    }

    /// A bank of f32 whose experts are interleaved, to rows and back, and each row's factors in one.
    fn adapters(&mut self, routing: Routing) {
        let shape @ [adapters, experts, rows, cols] = [2, 3, 5, 19];
        let (lines, length) = (adapters * rows * cols, padded([1, cols])[1]);
        let interleaved = |Typed { matrix, dtype }| {
            let first = Matrix { row_stride: 16, col_stride: 16 * rows, ..matrix };
            Bank { first, dtype, outer_strides: [16 * rows * cols, 1] }
        };
        let from = interleaved(self.input([lines, experts], DType::F32, 3));
        let Typed { matrix: first, dtype } =
            self.output([adapters * experts * rows, cols], self.dtype, 0.0);
        let to = Bank { first, dtype, outer_strides: [experts * rows * length, rows * length] };
        let back = interleaved(self.output([lines, experts], DType::F32, 0.0));
        self.push(AuxKind::Convert(Convert { shape, from, to }));
        self.push(AuxKind::Convert(Convert { shape, from: to, to: back }));

        // An id past the bank would set the device's flag.
        let (adapters, ids) = (3, self.trial.input([TOKENS, 1], DType::I32, values(1)));
        let [adapter_of_row, matrix_of_row] =
            [(); 2].map(|()| self.output([1, SLOTS], DType::I32, 0.0).matrix.address);
        let work = AdapterIds { routing, ids, adapters, adapter_of_row, matrix_of_row };
        self.push(AuxKind::AdapterIds(work));
    }

    /// Each of its tables is compared.
    fn routing(&mut self, [tokens, top_k, experts]: [usize; 3]) -> Routing {
        let [bounds, row_of_slot, token_of_row] = [experts + 1, tokens * top_k, tokens * top_k]
            .map(|len| self.output([1, len], DType::I32, 0.0).matrix.address);
        let weight_of_row = self.output([1, tokens * top_k], DType::F32, 0.0).matrix.address;
        Routing { tokens, top_k, experts, bounds, row_of_slot, token_of_row, weight_of_row }
    }

    fn route(&mut self, slots: Slots, tables: Option<SortTables>) -> Route {
        let routing = self.routing([TOKENS, TOP_K, EXPERTS + usize::from(tables.is_some())]);
        let route = self.in_parts(Route { routing, slots, parts: 0, counts: 0, tables });
        // A small sort of one part has a kernel of its own.
        let route = if tables.is_some() { Route { parts: 1, ..route } } else { route };
        self.push(AuxKind::Route(route));
        route
    }

    /// A layer's sort, and one under a map into a caller's tables. Some ids lie on either side of
    /// the local ones, and expert 1 has no rows.
    fn routes(&mut self) -> (Route, Permutation) {
        let picks = values(2).map(|pick| [0.0, 3.0, -1.0, 2.0, 4.0][(pick + 2.0) as usize]);
        let ids = self.trial.input(padded([TOKENS, TOP_K]), DType::I32, picks);
        let weights = Some(self.input([TOKENS, TOP_K], DType::F32, 4));
        let slots = Slots { weights, ..Slots::new([TOKENS, TOP_K, EXPERTS], ids) };
        let own = self.route(slots, None);

        let [ends, row_of_slot, expert_of_row] = [[EXPERTS, 1], [TOKENS, TOP_K], [SLOTS, 1]]
            .map(|shape| self.output(shape, DType::I32, 0.0).matrix);
        let tables = SortTables { ends, row_of_slot, expert_of_row: Some(expert_of_row) };
        let expert_map = Some((self.trial.table([2, 1, EXPERTS, 0, 3]), 5));
        self.route(Slots { expert_map, ..slots }, Some(tables));
        let (ends, like) = (ends.typed(DType::I32), own.routing.permutation(weights));
        (own, Permutation { row_of_slot, ends, has_tail: true, ..like })
    }

    /// Each expert has room for four tokens.
    fn route_sorted(&mut self, weights: Option<Typed>) -> Permutation {
        let (capacity, ends) = (4, self.trial.table([3, 3, 7, 8]).matrix.address);
        let shape = [EXPERTS * capacity, 1, EXPERTS];
        let routing = self.routing(shape);
        let offsets = Offsets::Scratch(ends);
        self.push(AuxKind::RouteSorted(RouteSorted { routing, offsets, capacity: 0, weights }));

        // Host offsets reach the device in whole vectors, so only the rows that they move are compared.
        let routing = self.trial.reserve(|scratch| Routing::new(scratch, shape));
        let offsets = Offsets::Host(vec![3, 3, 7, 8].into());
        self.push(AuxKind::RouteSorted(RouteSorted { routing, offsets, capacity, weights }));
        Permutation { token_of_row: Some(routing.token_of_row), ..routing.permutation(weights) }
    }

    fn gather_and_combine(&mut self, permutation: Permutation, cols: usize) {
        let height = if permutation.is_per_slot { SLOTS } else { TOKENS };
        let tokens = self.input([height, cols], self.dtype, 1);
        let copy = Permute {
            permutation: Permutation { weights: None, ..permutation },
            cols,
            tokens,
            rows: self.output([SLOTS, cols], self.dtype, 0.0),
        };
        self.push(AuxKind::Gather(copy));

        let mut dtypes = vec![self.dtype, unweighted(self.dtype)];
        dtypes.dedup();
        for dtype in dtypes {
            let rows = self.trial.blank(padded([SLOTS, cols]), dtype);
            self.push(AuxKind::Gather(Permute { permutation, cols, tokens, rows }));
            let tokens = self.output([height, cols], self.dtype, 0.0);
            self.push(AuxKind::Combine(Permute { permutation, cols, tokens, rows }));
        }
    }

    /// Forward and backward. Returns the partials of the latter.
    fn activate(&mut self, routing: Routing, forward: ActivationArgs) -> Matrix {
        let (dtype, formula) = (self.dtype, forward.formula);
        let slack = match dtype {
            _ if formula.function == Function::Relu => 0.0,
            DType::Bf16 => 1.0 / 128.0,
            DType::F16 => 1.0 / 1024.0,
            _ => 1e-5,
        };
        let activations = self.output([SLOTS, COLS], dtype, slack).matrix;
        self.push(AuxKind::Activate { routing, activation: forward, gradient: None, activations });

        let gradient = Some(self.input([SLOTS, COLS], unweighted(dtype), 2));
        let activations = self.output([SLOTS, COLS], dtype, slack).matrix;
        let hidden_gradient =
            self.output([SLOTS, COLS * formula.gating.parts()], dtype, slack).matrix;
        // Only exact partials are compared, once they are summed: others depend on their sum's order.
        let partials = self.trial.blank(padded([SLOTS, COLS.div_ceil(BLOCK)]), DType::F32).matrix;
        let backward =
            Some(Backward { weight_of_row: routing.weight_of_row, hidden_gradient, partials });
        let activation = ActivationArgs { backward, ..forward };
        self.push(AuxKind::Activate { routing, activation, gradient, activations });
        partials
    }

    fn quantize(&mut self, from: Source, block: [usize; 2], element: DType) {
        let (to, of_scales) =
            (self.output([SLOTS, COLS], element, 0.0).matrix, ScaleFormat::new(block));
        let format = Format { element, scales: Some(of_scales) };
        let dense = self.output([SLOTS, of_scales.blocks((1, COLS))[1]], DType::F32, 0.0).matrix;
        let [row_stride, col_stride] = of_scales.strides([dense.row_stride, 1].into_iter());
        let scales = Matrix { row_stride, col_stride, ..dense };
        let maxima = self.trial.reserve(|scratch| scratch.words(MOST_MAXIMA));
        self.push(AuxKind::Quantize(Quantize { from, cols: COLS, format, to, scales, maxima }));
    }
}
