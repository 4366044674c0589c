//! Cases about layers whose weights are quantised, and so frozen.

use fastrand::Rng;

use super::layer::{Form, Gradient, Layer};
use super::{Blocks, GATINGS, each, varied, verify};
use crate::conformance::packed::{Packing, formats};
use crate::conformance::spec::{BY_COLUMNS, BY_ROWS, pick};
use crate::conformance::{Context, Verdict};
use crate::{Activation, DType};

/// A GPU's own choice of kernels gets 16-bit tokens.
fn in_each_format(context: &Context, layer: &Layer) -> impl Iterator<Item = Layer> + use<> {
    let (formats, is_cpu) = (formats(context), context.device.is_cpu());
    varied(vec![layer.clone(); formats.len()], &GATINGS).zip(formats).map(move |(layer, format)| {
        let input = if is_cpu || layer.input != DType::F32 { layer.input } else { DType::Bf16 };
        Layer { input, ..layer }.packed([Some(format); 2])
    })
}

pub fn moe_packed(context: &Context) -> Verdict {
    let widths = context.scaled([192, 128], [32, 32]);
    let training = Layer::new(&[context.scaled(300, 9), 0, 5], 2, widths);
    let biased = Layer { biases: [Some(false), Some(true)], ..training.clone() };
    let inference = Layer { gradients: None, ..training.clone() };
    let real = Layer { is_real: true, f32_outputs: true, ..training };
    let layers = [biased, inference, real].into_iter().take(context.scaled(3, 1));
    each(context, layers.flat_map(|layer| in_each_format(context, &layer)), verify)
}

/// So few slots that a GPU may not sort them.
pub fn moe_packed_decode(context: &Context) -> Verdict {
    let layer = |sizes: &[usize], [tokens, top_k]: [usize; 2], widths| Layer {
        tokens,
        gradients: None,
        ..Layer::new(sizes, top_k, widths)
    };
    let layers = [
        layer(&[1, 0, 1, 1], [1, 4], context.scaled([2880, 64], [64, 64])),
        Layer {
            biases: [Some(false); 2],
            poisoned: Some(1),
            ..layer(&[9, 2, 0, 17], [16, 2], [64, 576])
        },
        Layer { form: Form::Mapped, is_real: true, ..layer(&[5, 1], [2, 3], [672, 96]).on_sms(2) },
        layer(&[100, 0, 28], [64, 2], [128, 128]),
    ];
    let layers = layers.into_iter().take(context.scaled(4, 1));
    each(context, layers.flat_map(|layer| in_each_format(context, &layer)), verify)
}

/// Gates and ups that lie apart, so that the ups begin within a word of zero points and within a
/// vector of scales.
pub fn moe_packed_halves(context: &Context) -> Verdict {
    let widths = context.scaled([288, 108], [96, 12]);
    let layer = Layer { gradients: None, ..Layer::new(&[3, 0, 11], 2, widths) }.on_sms(2);
    let layers = formats(context).into_iter().map(|format| {
        Layer { activation: Activation::SwiGlu, ..layer.clone() }.packed([Some(format), None])
    });
    each(context, layers, verify)
}

/// Every form, with room to widen only some experts at a time. One GEMM's weights may be plain.
pub fn moe_packed_forms(context: &Context) -> Verdict {
    let sizes = [context.scaled(200, 5), 0, 3, 0, context.scaled(70, 2)];
    let layer = Layer { chunks: 3, biases: [Some(false); 2], ..Layer::new(&sizes, 2, [64, 64]) };
    let [mxfp4, nvfp4, int4, fp8, ..] = Packing::ALL.map(Some);
    let layers = [
        Layer { biases: [None; 2], ..layer.clone() }.packed([mxfp4, int4]),
        layer.clone().unweighted().sorted(false, false).packed([nvfp4, fp8]),
        Layer { gradients: None, form: Form::Mapped, ..layer.clone() }.packed([int4, mxfp4]),
        layer.clone().batched(true).packed([fp8, None]),
        Layer { is_unsummed: true, as_lists: true, ..layer.clone() }.packed([None, nvfp4]),
        Layer { sizes: vec![0, 0], tokens: 0, ..layer.clone() }.packed([mxfp4; 2]),
        Layer { sizes: Vec::new(), ..layer.clone() }.packed([int4; 2]),
        Layer { inner: 0, ..layer }.packed([nvfp4; 2]),
    ];
    let count =
        if context.device.is_cpu() { layers.len() } else { context.scaled(layers.len(), 2) };
    each(context, varied(layers.into_iter().take(count), &GATINGS), verify)
}

/// The forward pass quantises its rows, and the backward pass widens the weights.
pub fn moe_fp8_gradients(context: &Context) -> Verdict {
    let frozen = vec![Gradient::X, Gradient::ExpertWeights, Gradient::BiasIn, Gradient::BiasOut];
    let layer = |blocks, widths| Layer {
        fp8: Some(DType::E4m3),
        blocks,
        gradients: Some(frozen.clone()),
        biases: [Some(false), Some(true)],
        ..Layer::new(&[context.scaled(133, 5), 0, 2], 2, widths)
    };
    let usual = [Blocks::USUAL; 2];
    let layers = [
        layer(usual, context.scaled([256, 128], [144, 16])),
        Layer {
            as_lists: true,
            chunks: 2,
            input: DType::F16,
            ..layer([Blocks::CHANNEL, Blocks::TENSOR], [48, 16])
        },
        Layer {
            input: DType::F32,
            ..layer([Blocks::of(64, 64).apart(), Blocks::of(32, 1)], [131, 77])
        },
        Layer { fp8: Some(DType::E4m3Fnuz), weights: [BY_ROWS; 2], ..layer(usual, [144, 136]) },
        Layer { weights: [BY_ROWS, BY_COLUMNS], ..layer([Blocks::CHANNEL; 2], [40, 24]) },
    ];
    let count =
        if context.device.is_cpu() { layers.len() } else { context.scaled(layers.len(), 2) };
    each(context, layers.into_iter().take(count), verify)
}

/// Quantises one or both of a random layer's weights.
pub(super) fn random(layer: Layer) -> Layer {
    let rng = &mut Rng::with_seed(layer.seed);
    let [first, second] = [(); 2].map(|()| Some(pick(rng, &Packing::ALL)));
    layer.packed(pick(
        rng,
        &[[first; 2], [first; 2], [first, second], [first, None], [None, second]],
    ))
}
