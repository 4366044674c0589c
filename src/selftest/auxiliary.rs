//! The trial of the auxiliary kernels: some work of every kind.

use super::trial::{SMS, Trial, values};
use crate::ir::{ActivationArgs, Aux, AuxKind, BLOCK, Backward, DType, Formula, Function, Grid};
use crate::ir::{
    Indexing, MOST_MAXIMA, Matrix, Quantize, Route, Routing, RoutingGradient, Scaling,
};
use crate::ir::{Source, Typed, Work, unweighted};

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
    let Route { routing, ids, .. } = builder.route();
    let tokens = builder.input([TOKENS, COLS], dtype, 1).matrix;
    builder.gather_and_combine(routing, tokens);

    let hidden = Some(builder.input([SLOTS, 2 * COLS], dtype, 3).matrix);
    let with = |formula| ActivationArgs { formula, width: COLS, hidden, backward: None };
    for smooth in [Function::SILU.gated(), Function::Gelu.ungated()] {
        builder.activate(routing, with(smooth));
    }
    let work = RoutingGradient {
        routing,
        partials: builder.activate(routing, with(CLAMPED_RELU)),
        partials_per_row: COLS.div_ceil(BLOCK),
        ids,
        cols: COLS,
        dy: tokens,
        bias: Some(builder.input([EXPERTS, COLS], dtype, 4)),
        gradient: builder.output([TOKENS, TOP_K], DType::F32, 0.0),
    };
    builder.push(AuxKind::RoutingGradient(work));

    let [ocp, fnuz] = DType::FP8;
    builder.quantize(Source::Rows(tokens, TOKENS), Scaling::Tensor, ocp);
    builder.quantize(Source::Rows(tokens, TOKENS), Scaling::Row, fnuz);
    builder.quantize(Source::Tokens(routing, tokens), Scaling::Block, ocp);
    builder.quantize(Source::Activations(routing, with(CLAMPED_RELU)), Scaling::Block, fnuz);
    builder.index();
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

    /// Some ids lie on either side of the local ones, and expert 1 has no rows.
    fn route(&mut self) -> Route {
        let picks = values(2).map(|pick| [0.0, 3.0, -1.0, 2.0, 4.0][(pick + 2.0) as usize]);
        let ids = self.trial.input(padded([TOKENS, TOP_K]), DType::I32, picks);
        let weights = Some(self.input([TOKENS, TOP_K], DType::F32, 4));
        let mut table = |len, dtype| self.output([1, len], dtype, 0.0).matrix.address;
        let routing = Routing {
            tokens: TOKENS,
            top_k: TOP_K,
            experts: EXPERTS,
            bounds: table(EXPERTS + 1, DType::I32),
            row_of_slot: table(SLOTS, DType::I32),
            token_of_row: table(SLOTS, DType::I32),
            weight_of_row: table(SLOTS, DType::F32),
        };
        let route = self.in_parts(Route { routing, ids, weights, parts: 0, counts: 0 });
        self.push(AuxKind::Route(route));
        route
    }

    fn gather_and_combine(&mut self, routing: Routing, tokens: Matrix) {
        // A gather may write its rows' padding, so only whole vectors are compared as they lie.
        let (rows, cols) = (self.output([SLOTS, COLS], self.dtype, 0.0), COLS / 8 * 8);
        self.push(AuxKind::Gather { routing, cols, tokens, rows, is_weighted: false });

        let (mut dtypes, cols, is_weighted) =
            (vec![self.dtype, unweighted(self.dtype)], COLS, true);
        dtypes.dedup();
        for dtype in dtypes {
            let rows = self.trial.blank(padded([SLOTS, COLS]), dtype);
            self.push(AuxKind::Gather { routing, cols, tokens, rows, is_weighted });
            let tokens = self.output([TOKENS, COLS], self.dtype, 0.0);
            self.push(AuxKind::Combine { routing, cols, rows, tokens, is_weighted });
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

    fn quantize(&mut self, from: Source, scaling: Scaling, element: DType) {
        let (to, [format, _]) =
            (self.output([SLOTS, COLS], element, 0.0).matrix, scaling.formats(element));
        let dense = self.output([SLOTS, COLS.div_ceil(BLOCK)], DType::F32, 0.0).matrix;
        let [row_stride, col_stride] =
            scaling.scale_formats()[0].strides([dense.row_stride, 1].into_iter());
        let scales = Matrix { row_stride, col_stride, ..dense };
        let maxima = self.trial.reserve(|scratch| scratch.words(MOST_MAXIMA));
        self.push(AuxKind::Quantize(Quantize { from, cols: COLS, format, to, scales, maxima }));
    }
}
