//! The auxiliary kernels, which are no GEMM. They stand between an expert layer's GEMMs, or before
//! sparse ones.
//!
//! T tokens have `top_k` slots each, and each slot with a local expert becomes a row. Rows are in
//! the order of their experts, and then of their slots. Those past the last expert's are never
//! touched, except as [`Permutation::has_tail`] says.

use std::fmt;

use super::{ActivationArgs, DType, Format, Indexing, Matrix, Offsets, Quantized, Scratch};
use super::{AdapterIds, Convert, RowRange};
use super::{Typed, Widen};

/// The sort gives each CTA a part of the slots. One CTA then sums a count for each part and expert,
/// so there are no more parts than these, nor more counts than those or than slots.
const SLOTS_PER_PART: usize = 512;
const MOST_PARTS: usize = 128;
const CHEAP_COUNTS: usize = 1 << 15;
/// One CTA sorts up to so many slots, of so many experts, sooner than several would in three launches.
const SMALL_SORT: (usize, usize) = (2048, 512);

/// The caller's routing, which may hold anything. Slot `token * top_k + place` is one of a token's
/// choices of expert.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Slots {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    /// Tokens x top_k.
    pub ids: Typed,
    /// A column with each id's expert, and its length.
    pub expert_map: Option<(Typed, usize)>,
    /// Tokens x top_k. Without them, all are 1.
    pub weights: Option<Typed>,
}

impl Slots {
    /// With neither a map nor weights.
    pub fn new([tokens, top_k, experts]: [usize; 3], ids: Typed) -> Self {
        Self { tokens, top_k, experts, ids, expert_map: None, weights: None }
    }

    /// An id that is negative, or this or more, names an expert elsewhere.
    pub fn id_count(&self) -> usize {
        self.expert_map.map_or(self.experts, |(_, len)| len)
    }
}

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
    /// Reserves its tables.
    pub fn new(scratch: &mut Scratch, [tokens, top_k, experts]: [usize; 3]) -> Self {
        let slots = tokens * top_k;
        let [bounds, row_of_slot, token_of_row, weight_of_row] =
            [experts + 1, slots, slots, slots].map(|len| scratch.words(len));
        Self { tokens, top_k, experts, bounds, row_of_slot, token_of_row, weight_of_row }
    }

    /// No fewer than there are rows.
    pub fn slots(&self) -> usize {
        self.tokens * self.top_k
    }

    /// The offset of where each expert's rows end.
    pub fn ends(&self) -> usize {
        self.bounds + size_of::<i32>()
    }

    /// The offset of where the last expert's rows end, which is how many rows there are.
    pub fn last_end(&self) -> usize {
        self.bounds + self.experts * size_of::<i32>()
    }

    pub fn permutation(&self, weights: Option<Typed>) -> Permutation {
        Permutation {
            tokens: self.tokens,
            top_k: self.top_k,
            experts: self.experts,
            row_of_slot: Matrix::scratch(self.row_of_slot, self.top_k),
            ends: Matrix::scratch(self.ends(), 1).typed(DType::I32),
            weights,
            has_tail: false,
            is_per_slot: false,
            token_of_row: None,
        }
    }
}

/// The caller's i32 tables of a sort. `row_of_slot` is tokens x top_k, and the others are columns.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct SortTables {
    pub ends: Matrix,
    pub row_of_slot: Matrix,
    pub expert_of_row: Option<Matrix>,
}

/// A stable counting sort of slots by their experts, which fills `routing`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Route {
    pub routing: Routing,
    pub slots: Slots,
    pub parts: usize,
    /// Scratch: an i32 for each expert and part, and then one for each slot.
    pub counts: usize,
    /// If set, it fills these too. `routing` then has one more expert than `slots`, which takes
    /// the slots whose experts are elsewhere.
    pub tables: Option<SortTables>,
}

impl Route {
    /// Reserves its scratch.
    pub fn new(scratch: &mut Scratch, slots: Slots, tables: Option<SortTables>) -> Self {
        let experts = slots.experts + usize::from(tables.is_some());
        let routing = Routing::new(scratch, [slots.tokens, slots.top_k, experts]);
        let count = routing.slots();
        let most_parts = (count.max(CHEAP_COUNTS) / experts.max(1)).clamp(1, MOST_PARTS);
        let parts = if count <= SMALL_SORT.0 && experts <= SMALL_SORT.1 {
            1
        } else {
            count.div_ceil(SLOTS_PER_PART).clamp(1, most_parts)
        };
        Self { routing, slots, parts, counts: scratch.words(experts * parts + count), tables }
    }
}

/// Fills `routing` for tokens that have one slot each, and are already in their experts' order. With a
/// `top_k` of 0, it fills only the bounds.
#[derive(Debug, Clone)]
pub(crate) struct RouteSorted {
    pub routing: Routing,
    pub offsets: Offsets,
    /// If not 0, the tokens of expert e begin at `e * capacity`, and offsets on the device are sizes.
    pub capacity: usize,
    /// A column.
    pub weights: Option<Typed>,
}

/// Which rows belong to which tokens. Its tables may be the caller's, and then hold anything.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Permutation {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    /// i32, tokens x top_k. A slot has no row if this is negative, or the number of slots or more.
    pub row_of_slot: Matrix,
    /// A column of integers: where each expert's rows end.
    pub ends: Typed,
    /// As in [`Slots`].
    pub weights: Option<Typed>,
    /// Whether slots may have rows past the last end. Those are gathered as zeros, and never read.
    pub has_tail: bool,
    /// Whether the matrix of tokens has a row for each slot instead.
    pub is_per_slot: bool,
    /// As in [`Routing`]. If set, `top_k` is 1, and tokens that have no row are left alone.
    pub token_of_row: Option<usize>,
}

impl Permutation {
    pub fn slots(&self) -> usize {
        self.tokens * self.top_k
    }
}

/// What a gather or a combine moves.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Permute {
    pub permutation: Permutation,
    pub cols: usize,
    pub tokens: Typed,
    pub rows: Typed,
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
    /// The same, for tokens that already have the elements' type, in blocks that are no narrower.
    /// They are copied, and each block gets the scale that covers it.
    QuantizedTokens(Routing, Quantized),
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

/// Each slot's `gradient` is the sum of its row's partials, plus the dot product of its token's `dy`
/// and a row of `factors`. It is 0 for a slot with no row.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RoutingGradient {
    pub permutation: Permutation,
    pub partials: Matrix,
    pub partials_per_row: usize,
    /// Of `dy` and `factors`.
    pub cols: usize,
    pub dy: Matrix,
    pub factors: Option<Typed>,
    /// Whether those have a row for each expert, or else one for each row.
    pub are_bias: bool,
    pub gradient: Typed,
}

#[derive(Debug, Clone)]
pub(crate) enum AuxKind {
    Route(Route),
    RouteSorted(RouteSorted),
    RowRange(RowRange),
    /// Each row, which may be f32, becomes its token times its weight.
    Gather(Permute),
    /// Backward, it reads a `gradient` of the [`unweighted`] type, which may be `activations`.
    Activate {
        routing: Routing,
        activation: ActivationArgs,
        gradient: Option<Typed>,
        activations: Matrix,
    },
    /// Each token becomes the weighted sum of its rows, in the order of its slots. They have the
    /// tokens' type, or the [`unweighted`] one.
    Combine(Permute),
    RoutingGradient(RoutingGradient),
    Quantize(Quantize),
    Index(Indexing),
    Convert(Convert),
    AdapterIds(AdapterIds),
    Widen(Widen),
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
        let (work, cols) = match &self.kind {
            AuxKind::Route(route) => ("sorting", route.routing.top_k),
            AuxKind::RouteSorted(given) => {
                return write!(f, "finding the ends of {} experts", given.routing.experts);
            }
            AuxKind::Gather(given) => ("gathering", given.cols),
            AuxKind::Activate { activation, .. } => ("activating", activation.width),
            AuxKind::Combine(given) => ("combining", given.cols),
            AuxKind::RoutingGradient(given) => ("the routing weights' gradient from", given.cols),
            AuxKind::Quantize(given) => ("quantising", given.cols),
            AuxKind::RowRange(RowRange { groups, rows, .. }) => {
                return write!(f, "finding the ends of {groups} groups in rows {rows:?}");
            }
            AuxKind::Convert(Convert { shape: [banks, count, rows, cols], from, to }) => {
                let work = if from.first.is_null() { "zeroing" } else { "copying" };
                let count = banks * count;
                return write!(f, "{work} {count} matrices of {rows} x {cols}, {}", to.dtype);
            }
            AuxKind::AdapterIds(given) => {
                return write!(f, "finding each row's factors among {} adapters", given.adapters);
            }
            AuxKind::Index(index) => return write!(f, "indexing {} blocks", index.grid.blocks),
            AuxKind::Widen(widen) => return write!(f, "{widen} to {}", self.dtype),
        };
        write!(f, "{work} rows of {cols}, {}", self.dtype)
    }
}
