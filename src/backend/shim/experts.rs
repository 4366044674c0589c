//! FP8 scales, activations and passes in the shim ABI's terms.

use std::ptr;

use super::launch::{dtype, matrix};
use super::{abi, pointer, sparse};
use crate::problem::{Activating, Curve, Gating, Pass, Routing, Scales, Source, Sweep, Typed};
use crate::problem::{Indexing, Matrix};
use crate::{DType, Scaling};

fn scaling(scaling: Scaling) -> abi::gmm_scaling {
    match scaling {
        Scaling::Tensor => abi::GMM_PER_TENSOR,
        Scaling::Row => abi::GMM_PER_ROW,
        Scaling::Block => abi::GMM_PER_BLOCK,
    }
}

pub(super) fn scales(scales: &Scales, workspace: usize) -> abi::gmm_scales {
    abi::gmm_scales {
        scaling: scaling(scales.scaling),
        a: matrix(&scales.a, workspace),
        b: matrix(&scales.b.first, workspace),
        b_group_stride: scales.b.group_stride as i64,
    }
}

pub(super) fn activating(given: &Activating, workspace: usize) -> abi::gmm_activating {
    let Activating { formula, width, hidden, backward } = given;
    let (curve, linear, cubic) = match formula.curve {
        Curve::SigmoidWeighted { linear, cubic } => (abi::GMM_SIGMOID_WEIGHTED, linear, cubic),
        Curve::Gelu => (abi::GMM_GELU, 0.0, 0.0),
        Curve::Relu => (abi::GMM_RELU, 0.0, 0.0),
        Curve::SquaredRelu => (abi::GMM_SQUARED_RELU, 0.0, 0.0),
    };
    let gating = match formula.gating {
        Gating::Ungated => abi::GMM_UNGATED,
        Gating::Halves => abi::GMM_HALVES,
        Gating::Interleaved => abi::GMM_INTERLEAVED,
    };
    let (limit, up_offset) = (formula.limit, formula.up_offset);
    let forward = abi::gmm_activating {
        activation: abi::gmm_activation { curve, gating, linear, cubic, limit, up_offset },
        width: *width as i32,
        hidden: matrix(&hidden.unwrap_or_default(), workspace),
        ..Default::default()
    };
    backward.map_or(forward, |backward| abi::gmm_activating {
        is_backward: 1,
        weight_of_row: pointer(workspace + backward.weight_of_row).cast(),
        hidden_gradient: matrix(&backward.hidden_gradient, workspace),
        dots: matrix(&backward.dots, workspace),
        ..forward
    })
}

fn routing(routing: &Routing, workspace: usize) -> abi::gmm_routing {
    abi::gmm_routing {
        tokens: routing.tokens as i32,
        top_k: routing.top_k as i32,
        experts: routing.experts as i32,
        bounds: pointer(workspace + routing.bounds).cast(),
        row_of_slot: pointer(workspace + routing.row_of_slot).cast(),
        token_of_row: pointer(workspace + routing.token_of_row).cast(),
        weight_of_row: pointer(workspace + routing.weight_of_row).cast(),
    }
}

/// Lends the description to `call`, since it points at tables that live only that long.
pub(super) fn describe_pass<R>(
    pass: &Pass,
    workspace: usize,
    call: impl FnOnce(&abi::gmm_pass) -> R,
) -> R {
    let typed = |given: Typed| abi::gmm_typed {
        matrix: matrix(&given.matrix, workspace),
        dtype: dtype(given.dtype),
    };
    let plain = |matrix| typed(Typed { matrix, dtype: pass.dtype });
    let mut described = abi::gmm_pass { cols: pass.cols as i32, ..Default::default() };
    let (d, mut indexing) = (&mut described, None);
    let (sorted, activated) = match pass.sweep {
        Sweep::Route { routing, ids, weights, counts } => {
            (d.kind, d.ids, d.from) = (abi::GMM_ROUTE, typed(ids), typed(weights));
            (d.scratch, d.parts) = (pointer(workspace + counts.offset), counts.parts as i32);
            (Some(routing), None)
        }
        Sweep::Gather { routing, from, to, is_weighted } => {
            (d.kind, d.from, d.to) = (abi::GMM_GATHER, plain(from), typed(to));
            d.is_weighted = is_weighted.into();
            (Some(routing), None)
        }
        Sweep::Activate { routing, activating, gradient, activations } => {
            d.from = gradient.map(typed).unwrap_or_default();
            (d.kind, d.to) = (abi::GMM_ACTIVATE, plain(activations));
            (Some(routing), Some(activating))
        }
        Sweep::Combine { routing, from, to, is_weighted } => {
            (d.kind, d.from, d.to) = (abi::GMM_COMBINE, typed(from), typed(to));
            d.is_weighted = is_weighted.into();
            (Some(routing), None)
        }
        Sweep::Score { routing, activating, ids, dy, bias, to } => {
            (d.kind, d.from, d.to, d.ids) = (abi::GMM_SCORE, plain(dy), typed(to), typed(ids));
            d.bias = bias.map(typed).unwrap_or_default();
            (Some(routing), Some(activating))
        }
        Sweep::Quantize { from, to, scaling: given, scales, maxima } => {
            (d.kind, d.to, d.scaling) = (abi::GMM_QUANTIZE, typed(to), scaling(given));
            (d.scales, d.scratch) = (matrix(&scales, workspace), pointer(workspace + maxima));
            match from {
                Source::Rows(from, rows) => {
                    (d.from, d.rows) = (plain(from), rows as i32);
                    (None, None)
                }
                Source::Tokens(routing, from) => {
                    d.from = plain(from);
                    (Some(routing), None)
                }
                Source::Activations(routing, activating) => (Some(routing), Some(activating)),
            }
        }
        Sweep::Index(given @ Indexing { sort: (routing, counts), keys, .. }) => {
            let keys = Typed { matrix: Matrix::staged_column(keys), dtype: DType::I32 };
            (d.kind, d.ids) = (abi::GMM_INDEX, typed(keys));
            (d.scratch, d.parts) = (pointer(workspace + counts.offset), counts.parts as i32);
            indexing = Some(sparse::indexing(&given, workspace));
            (Some(routing), None)
        }
    };
    let sorted = sorted.map(|given| routing(&given, workspace));
    let activated = activated.map(|given| activating(&given, workspace));
    described.routing = sorted.as_ref().map_or(ptr::null(), ptr::from_ref);
    described.activating = activated.as_ref().map_or(ptr::null(), ptr::from_ref);
    described.indexing = indexing.as_ref().map_or(ptr::null(), ptr::from_ref);
    call(&described)
}
