//! The auxiliary kernels, which are no GEMM. They stand between an expert layer's GEMMs, or before
//! sparse ones.
//!
//! T tokens have `top_k` slots each, and each slot with a local expert becomes a row. Rows are in
//! the order of their experts, and then of their slots. Those past the last expert's are never
//! touched.

use std::fmt;

use super::{ActivationArgs, DType, Format, Indexing, Matrix, Scratch, Typed};

/// The sort gives each CTA a part of the slots. One CTA then sums a count for each part and expert,
/// so there are no more parts than these, nor more counts than those or than slots.
const SLOTS_PER_PART: usize = 512;
const MOST_PARTS: usize = 128;
const CHEAP_COUNTS: usize = 1 << 15;

/// The tables that sort slots into rows, as offsets in the workspace.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Routing {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    /// i32: 0, and then where each expert's rows end.
    pub bounds: usize,
    /// i32, and negative for a slot that has no row.
    pub row_of_slot: usize,
    /// i32.
    pub token_of_row: usize,
    /// f32.
    pub weight_of_row: usize,
}

impl Routing {
    /// No fewer than there are rows.
    pub fn slots(&self) -> usize {
        self.tokens * self.top_k
    }
}

/// A stable counting sort of slots by their ids, which fills `routing`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Route {
    pub routing: Routing,
    pub ids: Typed,
    pub weights: Option<Typed>,
    pub parts: usize,
    /// Scratch: an i32 for each expert and part, and then one for each slot.
    pub counts: usize,
}

impl Route {
    /// Reserves its tables.
    pub fn new(
        scratch: &mut Scratch,
        [tokens, top_k, experts]: [usize; 3],
        ids: Typed,
        weights: Option<Typed>,
    ) -> Self {
        let slots = tokens * top_k;
        let most_parts = (slots.max(CHEAP_COUNTS) / experts.max(1)).clamp(1, MOST_PARTS);
        let parts = slots.div_ceil(SLOTS_PER_PART).clamp(1, most_parts);
        let [bounds, counts, row_of_slot, token_of_row, weight_of_row] =
            [experts + 1, experts * parts + slots, slots, slots, slots].map(|n| scratch.words(n));
        let routing =
            Routing { tokens, top_k, experts, bounds, row_of_slot, token_of_row, weight_of_row };
        Self { routing, ids, weights, parts, counts }
    }
}

/// The type of a GEMM's result that has yet to be multiplied by its routing weight. In f16 it could
/// overflow where the weighted one does not. bf16 has the range of f32.
pub(crate) fn unweighted(tokens: DType) -> DType {
    if tokens == DType::F16 { DType::F32 } else { tokens }
}

/// What is quantised.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source {
    /// A matrix and its row count.
    Rows(Matrix, usize),
    /// Each row's token.
    Tokens(Routing, Matrix),
    Activations(Routing, ActivationArgs),
}

/// Makes `to` and `scales` stand for `from`, in a format whose blocks have one row or all.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Quantize {
    pub from: Source,
    pub cols: usize,
    pub format: Format,
    pub to: Matrix,
    pub scales: Matrix,
    /// Scratch, which only a scale for the whole tensor needs.
    pub maxima: usize,
}

/// Each slot's `gradient` is the sum of its row's partials, plus its token's `dy` times its expert's
/// `bias`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RoutingGradient {
    pub routing: Routing,
    pub partials: Matrix,
    pub partials_per_row: usize,
    pub ids: Typed,
    /// Of `dy` and `bias`.
    pub cols: usize,
    pub dy: Matrix,
    pub bias: Option<Typed>,
    pub gradient: Typed,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum AuxKind {
    Route(Route),
    /// Each row becomes its token. Weighted rows may be f32.
    Gather {
        routing: Routing,
        cols: usize,
        tokens: Matrix,
        rows: Typed,
        is_weighted: bool,
    },
    /// Backward, it reads a `gradient` of the [`unweighted`] type, which may be `activations`.
    Activate {
        routing: Routing,
        activation: ActivationArgs,
        gradient: Option<Typed>,
        activations: Matrix,
    },
    /// Each token becomes the sum of its rows, in the order of its slots. They have the tokens'
    /// type, or the [`unweighted`] one.
    Combine {
        routing: Routing,
        cols: usize,
        rows: Typed,
        tokens: Typed,
        is_weighted: bool,
    },
    RoutingGradient(RoutingGradient),
    Quantize(Quantize),
    Index(Indexing),
}

#[derive(Debug, Clone)]
pub(crate) struct Aux {
    /// The tokens' type, which every untyped matrix has.
    pub dtype: DType,
    pub kind: AuxKind,
    pub max_sms: Option<usize>,
}

impl fmt::Display for Aux {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (work, cols) = match self.kind {
            AuxKind::Route(route) => ("sorting", route.routing.top_k),
            AuxKind::Gather { cols, .. } => ("gathering", cols),
            AuxKind::Activate { activation, .. } => ("activating", activation.width),
            AuxKind::Combine { cols, .. } => ("combining", cols),
            AuxKind::RoutingGradient(given) => ("the routing weights' gradient from", given.cols),
            AuxKind::Quantize(given) => ("quantising", given.cols),
            AuxKind::Index(index) => return write!(f, "indexing {} blocks", index.grid.blocks),
        };
        write!(f, "{work} rows of {cols}, {}", self.dtype)
    }
}
