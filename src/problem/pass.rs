//! The sweeps over memory that stand between an expert layer's products, or before sparse ones.
//!
//! T tokens have `top_k` slots each, and each slot with a local expert becomes a row. Rows are in
//! the order of their experts, and then of their slots. Those past the last expert's are never
//! touched.

use std::fmt;

use super::intake::Intake;
use super::{Formula, Indexing, Matrix, Scaling};
use crate::{DType, Device};

/// The sort cuts the slots into parts for a block each. One block then sums a count for each part
/// and expert, so there are no more parts than these, nor more counts than those or than slots.
const SLOTS_PER_PART: usize = 512;
const MOST_PARTS: usize = 128;
const CHEAP_COUNTS: usize = 1 << 15;

/// The tables that sort slots into rows, as offsets in the workspace.
#[derive(Debug, Clone, Copy)]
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

/// The sort's scratch memory: an i32 for each expert and each of `parts` runs of slots, and then one
/// for each slot.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Counts {
    pub offset: usize,
    pub parts: usize,
}

impl Routing {
    pub(super) fn reserve(
        intake: &mut Intake,
        [tokens, top_k, experts]: [usize; 3],
    ) -> (Self, Counts) {
        let slots = tokens * top_k;
        let most_parts = (slots.max(CHEAP_COUNTS) / experts.max(1)).clamp(1, MOST_PARTS);
        let parts = slots.div_ceil(SLOTS_PER_PART).clamp(1, most_parts);
        let [bounds, offset, row_of_slot, token_of_row, weight_of_row] =
            [experts + 1, experts * parts + slots, slots, slots, slots]
                .map(|words| intake.reserve(words * size_of::<i32>()));
        let routing =
            Self { tokens, top_k, experts, bounds, row_of_slot, token_of_row, weight_of_row };
        (routing, Counts { offset, parts })
    }

    /// No fewer than there are rows.
    pub fn slots(&self) -> usize {
        self.tokens * self.top_k
    }
}

/// A matrix whose type may differ from the tokens'.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Typed {
    pub matrix: Matrix,
    pub dtype: DType,
}

/// The type of a product that has yet to be multiplied by its row's weight. In f16 it could overflow
/// where the weighted one does not. bf16 has the range of f32.
pub(crate) fn unweighted(tokens: DType) -> DType {
    if tokens == DType::F16 { DType::F32 } else { tokens }
}

/// From the first product's rows to the activations, or back.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Activating {
    pub formula: Formula,
    /// Of the activations.
    pub width: usize,
    /// The first product's rows. A product that activates them itself need not keep them.
    pub hidden: Option<Matrix>,
    pub backward: Option<Derivative>,
}

/// It takes the activations' gradient, which lacks the rows' weights, and leaves the weighted
/// activations.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Derivative {
    /// As in [`Routing`].
    pub weight_of_row: usize,
    pub hidden_gradient: Matrix,
    /// f32: the activations times their gradient, summed over each block of columns.
    pub dots: Matrix,
}

/// What is quantised.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source {
    /// So many.
    Rows(Matrix, usize),
    /// Each row's token.
    Tokens(Routing, Matrix),
    Activations(Routing, Activating),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Sweep {
    Route {
        routing: Routing,
        ids: Typed,
        weights: Typed,
        counts: Counts,
    },
    /// Each row becomes its token. Weighted rows may be f32.
    Gather {
        routing: Routing,
        from: Matrix,
        to: Typed,
        is_weighted: bool,
    },
    /// Backward, it reads a `gradient` of the [`unweighted`] type, which may lie in `activations`.
    Activate {
        routing: Routing,
        activating: Activating,
        gradient: Option<Typed>,
        activations: Matrix,
    },
    /// Each token becomes the sum of its rows, in the order of its slots. They have the tokens'
    /// type, or the [`unweighted`] one.
    Combine {
        routing: Routing,
        from: Typed,
        to: Typed,
        is_weighted: bool,
    },
    /// The gradient of each slot's weight: its row's dots, plus its `dy` times its expert's `bias`.
    Score {
        routing: Routing,
        activating: Activating,
        ids: Typed,
        dy: Matrix,
        bias: Option<Typed>,
        to: Typed,
    },
    /// `maxima` is scratch memory, which only [`Scaling::Tensor`] needs.
    Quantize {
        from: Source,
        to: Typed,
        scaling: Scaling,
        scales: Matrix,
        maxima: usize,
    },
    Index(Indexing),
}

#[derive(Debug, Clone)]
pub(crate) struct Pass {
    pub device: Device,
    /// The tokens' type, which every untyped matrix has.
    pub dtype: DType,
    /// Of the tokens, or of the activations.
    pub cols: usize,
    pub sweep: Sweep,
    pub max_sms: Option<usize>,
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let work = match self.sweep {
            Sweep::Route { .. } => "sorting",
            Sweep::Gather { .. } => "gathering",
            Sweep::Activate { .. } => "activating",
            Sweep::Combine { .. } => "combining",
            Sweep::Score { .. } => "scoring",
            Sweep::Quantize { .. } => "quantising",
            Sweep::Index(Indexing { grid, .. }) => {
                return write!(f, "indexing {} blocks, on {}", grid.blocks, self.device);
            }
        };
        write!(f, "{work} rows of {}, {}, on {}", self.cols, self.dtype, self.device)
    }
}
