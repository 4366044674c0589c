//! Cases about inference with so few slots that a GPU may not sort them.

use fastrand::Rng;

use super::layer::{Form, Layer};
use super::scales::Blocks;
use super::{GATINGS, each, verify};
use crate::conformance::spec::{BY_COLUMNS, BY_ROWS, pick};
use crate::conformance::{Context, Verdict};
use crate::{Activation, DType};

fn layer(sizes: &[usize], [tokens, top_k]: [usize; 2], widths: [usize; 2]) -> Layer {
    Layer { tokens, gradients: None, ..Layer::new(sizes, top_k, widths) }
}

/// K has one k-block, a partial one, and more than all of a CTA's warps hold. Slots end around a
/// warp and at the most, and an expert has more rows than an MMA, than a tile, and than tokens.
fn layers(context: &Context) -> Vec<Layer> {
    let many = Vec::from_iter((0..300).map(|expert| usize::from(expert % 3 == 1)));
    let mut layers = vec![
        layer(&[1, 0, 1, 1], [1, 4], [272, 48]),
        layer(&[9, 2, 0, 17], [16, 2], [32, 528]).on_sms(2),
        layer(&[5, 1], [2, 3], [656, 16]).on_sms(1),
    ];
    if context.is_full {
        layers.extend([
            layer(&[1; 8], [1, 8], [7184, 16]),
            layer(&[4, 3, 0, 1], [4, 2], [48, 4112]),
            layer(&[8, 8, 7, 8], [8, 4], [1040, 48]),
            layer(&[11, 11, 11], [11, 3], [144, 400]),
            layer(&many, [16, 8], [400, 16]).on_sms(3),
            layer(&[100, 0, 28], [64, 2], [80, 80]),
            layer(&[100, 0, 29], [43, 3], [80, 80]),
            layer(&[0, 0], [3, 2], [16, 16]),
        ]);
    }
    layers
}

/// Gives each layer every gating, or scaled down one, and the other options in turn.
fn varied(context: &Context, layers: Vec<Layer>) -> impl Iterator<Item = Layer> {
    let repeats = context.scaled(GATINGS.len(), 1);
    let repeated = layers.into_iter().flat_map(move |layer| vec![layer; repeats]);
    repeated.enumerate().map(|(index, layer)| Layer {
        activation: GATINGS[index % GATINGS.len()],
        input: [DType::Bf16, DType::F16][index % 2],
        ids: [DType::I32, DType::I64][index / 2 % 2],
        expert_weights: DType::FLOATS[index / 2 % 3],
        f32_outputs: index % 5 == 2,
        biases: [[None; 2], [Some(false), Some(true)], [Some(true), Some(false)]][index / 2 % 3],
        tables: [BY_ROWS, BY_COLUMNS][index / 3 % 2],
        as_lists: index % 7 == 1 && layer.sizes.len() < 10,
        poisoned: (index % 4 == 1 && layer.tokens > 1).then_some(1),
        form: if index % 3 == 1 { Form::Mapped } else { Form::Ids },
        is_weighted: index % 11 != 3,
        seed: index as u64,
        ..layer
    })
}

pub fn moe_decode(context: &Context) -> Verdict {
    // The second GEMM overflows f16 until the routing weights are applied.
    let wide = Layer { input: DType::F16, gain: 65536.0, ..layer(&[4, 0, 3], [4, 2], [64, 64]) };
    each(context, varied(context, layers(context)).chain([wide]), verify)
}

const SCALES: [Blocks; 5] = [
    Blocks::USUAL,
    Blocks::USUAL.in_type(DType::E8m0),
    Blocks::CHANNEL,
    Blocks::USUAL.in_type(DType::Bf16),
    Blocks::TENSOR,
];

pub fn moe_decode_fp8(context: &Context) -> Verdict {
    let layers = varied(context, layers(context)).enumerate().map(|(index, layer)| {
        let [first, second] = [index, index + index / 5].map(|turn| SCALES[turn % SCALES.len()]);
        let is_apart = layer.activation == Activation::SwiGlu && index % 2 == 0;
        let blocks = [if is_apart { first.apart() } else { first }, second];
        Layer { fp8: Some(DType::E4m3), blocks, ..layer }
    });
    each(context, layers, verify)
}

/// A random layer, cut down to a few tokens and given what the decode kernels need.
pub(super) fn random(context: &Context, layer: Layer) -> Layer {
    let rng = &mut Rng::with_seed(layer.seed);
    let is_fp8 = context.kernel.map_or_else(|| rng.bool(), |kernel| kernel.is_quantized());
    let [hidden, inner] = [layer.hidden, layer.inner].map(|width| width.next_multiple_of(16));
    let mut options = layer.options.clone();
    (options.accumulate, options.batch_invariant) = (false, false);
    Layer {
        kept: layer.has_ids().then(|| layer.tokens.min(pick(rng, &[1, 3, 8, 14]))),
        chunks: 1,
        hidden: hidden * context.scaled(pick(rng, &[1, 5]), 1),
        inner,
        input: pick(rng, &[DType::Bf16, DType::F16]),
        fp8: is_fp8.then_some(DType::E4m3),
        blocks: [(); 2].map(|()| pick(rng, &SCALES)),
        rows: BY_ROWS,
        weights: [BY_COLUMNS; 2],
        gradients: None,
        is_real: layer.is_real && !is_fp8,
        options,
        ..layer
    }
}
