//! Cases about whole layers of experts, forward and backward.

mod activation;
mod decode;
mod fixture;
mod forms;
mod layer;
mod lora;
mod oracle;
mod packed;
mod routing;
mod scales;
mod tables;

use std::sync::atomic::Ordering;

pub use self::decode::{moe_decode, moe_decode_fp8};
use self::fixture::Fixture;
pub use self::forms::*;
use self::layer::{ACTIVATIONS, Form, GPT_OSS, Gradient, Layer};
pub use self::lora::{moe_lora_banks, moe_lora_forms, moe_lora_ranks};
pub use self::packed::{
    moe_fp8_gradients, moe_packed, moe_packed_decode, moe_packed_forms, moe_packed_halves,
};
pub use self::routing::*;
pub use self::scales::{Blocks, moe_fp8_scales, moe_fp8_tokens, moe_fp8_whole_blocks};
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Order, Padding};
use super::subject::Subject;
use super::{Context, Shortfall, Verdict, each_accepted, ensure};
use crate::ir::{Features, Operation};
use crate::{Activation, DType, Kernel, Plan, Stream};

/// Adapts `layer` to `kernel`, if that kernel has code of its own for layers.
fn adapt(context: &Context, kernel: &Kernel, mut layer: Layer) -> Verdict<Layer> {
    // Most cases have only OCP's format.
    if kernel.input == DType::E4m3Fnuz {
        layer.fp8 = layer.fp8.and(Some(kernel.input));
    }
    let has_its_weights = layer.fp8 == kernel.is_quantized().then_some(kernel.input);
    let serves = match kernel.operation {
        // FP8 tokens leave no choice of type.
        Operation::Aux if layer.x_blocks.is_some() => layer.input == kernel.input,
        // Scaled down, each layer runs in its own type alone.
        Operation::Aux => context.is_full || layer.input == kernel.input,
        Operation::ActivatedGemm | Operation::SlotGemm => has_its_weights,
        Operation::Gemm if kernel.always_gathers() => has_its_weights,
        Operation::Gemm if kernel.has_quantized_weights() => has_its_weights,
        Operation::Gemm => has_its_weights && kernel.is_quantized() && kernel.is_for_decode(),
        Operation::BiasGradient | Operation::SparseGemm => false,
    };
    if !kernel.is_quantized() {
        layer.input = kernel.input;
    }
    // The gain lies outside the range of most scales.
    if let Some(packing) =
        context.packing(layer.seed as usize).filter(|_| serves && layer.gain == 1.0)
    {
        let packings = layer.packings.map(|given| given.or(Some(packing)));
        // It cannot serve a backward pass, but may save for one.
        let saves = kernel.operation == Operation::Gemm || kernel.takes(Features::HIDDEN);
        layer.gradients = layer.gradients.filter(|_| saves).map(|_| Vec::new());
        layer.hidden = kernel.rules[0].fit(kernel.rules[1].fit(layer.hidden));
        layer.inner = kernel.rules[0].fit(kernel.rules[1].fit(layer.inner));
        layer = layer.packed(packings);
    }
    // An epilogue that quantises needs whole blocks and 16-bit tokens, and saves nothing.
    if kernel.outputs.contains(&kernel.input) && kernel.is_quantized() && !kernel.is_for_decode() {
        layer.hidden = kernel.rules[0].fit(layer.hidden);
        (layer.inner, layer.weights) = (kernel.rules[2].fit(layer.inner), [BY_COLUMNS; 2]);
        layer.input = if layer.input == DType::F32 { DType::Bf16 } else { layer.input };
        layer.gradients = None;
    }
    if kernel.is_for_decode() {
        (layer.gradients, layer.weights) = (None, [BY_COLUMNS; 2]);
    }
    layer.options.kernel = Some(kernel.name.clone());
    layer.options.max_sms = kernel.fit_sms(layer.options.max_sms);
    if serves { Ok(layer) } else { Err(Shortfall::Unsupported) }
}

fn fixture(context: &Context, stream: &Stream, mut layer: Layer) -> Verdict<Fixture> {
    layer.options.forced_repacking = context.forced_repacking;
    let layer = match context.kernel {
        Some(kernel) => adapt(context, kernel, layer)?,
        None => layer,
    };
    let mut fixture = Fixture::new(stream, layer)?;
    // A plan does without a fused kernel where that cannot serve.
    if let Some(kernel) = context.kernel.filter(|k| k.operation != Operation::Aux)
        && fixture
            .plans()?
            .iter()
            .flat_map(Plan::explain_steps)
            .all(|it| it.kernel.name != kernel.name)
    {
        return Err(Shortfall::Unsupported);
    }
    fixture.refill(stream)?;
    context.checked.fetch_add(1, Ordering::Relaxed);
    Ok(fixture)
}

/// Lends `check` a fixture of each layer that the kernel accepts.
fn each(
    context: &Context,
    layers: impl IntoIterator<Item = Layer>,
    check: impl Fn(&mut Fixture, &Stream) -> Verdict,
) -> Verdict {
    let stream = Stream::new(context.device)?;
    each_accepted(layers, |layer| check(&mut fixture(context, &stream, layer)?, &stream))
}

fn verify(fixture: &mut Fixture, stream: &Stream) -> Verdict {
    fixture.launch(stream)?;
    fixture.verify(stream)
}

/// Gives the layers these activations in turn, and the types and the weights' layouts likewise.
fn varied(
    layers: impl IntoIterator<Item = Layer>,
    activations: &[Activation],
) -> impl Iterator<Item = Layer> {
    layers.into_iter().enumerate().map(|(index, layer)| {
        let turn = index / activations.len() + index;
        let layout = |bit: usize| [BY_COLUMNS, BY_ROWS][turn >> bit & 1];
        Layer {
            activation: activations[index % activations.len()],
            input: DType::FLOATS[turn % 3],
            weights: [layout(0), layout(1)],
            weight_gradients: [layout(1), layout(0)],
            seed: index as u64,
            ..layer
        }
    })
}

/// One with each way to pair gates and ups. The second is exact.
const GATINGS: [Activation; 3] = [Activation::SwiGlu, Activation::Relu2, GPT_OSS];

pub fn moe_activations(context: &Context) -> Verdict {
    let small = Layer::new(&[context.scaled(70, 9), 0, 5], 2, [24, context.scaled(72, 16)]);
    let biased = Layer { biases: [Some(false), Some(true)], ..small.clone() };
    let others = [
        Layer { gradients: None, ..small.clone() },
        Layer { gradients: None, biases: [Some(true), Some(false)], ..small.clone() },
        Layer { is_real: true, f32_outputs: true, ..small },
    ];
    let layers = [biased].into_iter().chain(others.into_iter().filter(|_| context.is_full));
    let layers = layers.flat_map(|layer| vec![layer; ACTIVATIONS.len()]);
    each(context, varied(layers, &ACTIVATIONS), verify)
}

/// A rank that gets no tokens still owes zero gradients.
pub fn moe_empty(context: &Context) -> Verdict {
    let layers = [
        Layer { tokens: 0, ..Layer::new(&[0, 0], 2, [16, 8]) },
        Layer::new(&[0, 0], 2, [16, 8]),
        Layer::new(&[0, 0], 0, [16, 8]),
        Layer::new(&[], 2, [16, 8]),
        Layer { as_lists: true, ..Layer::new(&[], 2, [16, 0]) },
        Layer::new(&[3, 0, 2], 2, [0, 8]),
        Layer::new(&[3, 0, 2], 2, [16, 0]),
    ];
    let layers = layers.into_iter().flat_map(|plain| {
        let mut adding = Layer { biases: [Some(false); 2], ..plain.clone() };
        adding.options.accumulate = true;
        [adding, plain]
    });
    each(context, layers, verify)
}

/// Every slot of every token has one expert; there is one slot to a token; there are very many.
pub fn moe_lopsided_routing(context: &Context) -> Verdict {
    let tokens = context.scaled(400, 20);
    let layers = [
        Layer { tokens, ..Layer::new(&[0, 3 * tokens, 0], 3, [16, 8]) },
        Layer { ids: DType::I32, ..Layer::new(&[1, tokens, 0, 1], 1, [16, 8]) },
        Layer::new(&[tokens, 50], 70, [16, 8]),
    ];
    each(context, varied(layers, &GATINGS), verify)
}

pub fn moe_sizes_around_tiles(context: &Context) -> Verdict {
    let full = [15, 16, 17, 63, 64, 65, 0, 127, 128, 129, 255, 256, 257, 511, 512, 513];
    let layer = Layer::new(context.scaled(&full[..], &[17, 64, 129]), 4, [16, 8]);
    let inference = Layer { gradients: None, ..layer.clone() };
    let layers = [layer, inference].map(|layer| vec![layer; context.scaled(6, 1)]).concat();
    each(context, varied(layers, &GATINGS), verify)
}

/// The largest K has more k-blocks than any pipeline has stages.
pub fn moe_widths_around_tiles(context: &Context) -> Verdict {
    let full = [8, 56, 64, 72, 128, 136, 200, 264, 392].into_iter();
    let full = Vec::from_iter([520, 264, 8, 328, 64, 136, 72, 200, 56].into_iter().zip(full));
    let widths = context.scaled(&full[..], &[(264, 8), (8, 136)]);
    let layers = widths.iter().flat_map(|&widths| {
        let layer = Layer::new(&[context.scaled(133, 9), 5], 2, widths.into());
        let biased = Layer { biases: [Some(false); 2], ..layer.clone() };
        let inference = Layer { gradients: None, ..layer.clone() };
        // Four, so that each kind meets each activation.
        [biased.clone(), layer, inference, biased].into_iter().take(context.scaled(4, 1))
    });
    each(context, varied(layers, &GATINGS), verify)
}

/// With so few SMs, each persistent CTA takes many tiles.
pub fn moe_few_sms(context: &Context) -> Verdict {
    let layer = match context.is_full {
        true => Layer::new(&[300, 0, 17], 2, [72, 264]),
        false => Layer::new(&[20, 0, 3], 2, [24, 16]),
    };
    let crowded = Layer::new(&Vec::from_iter((0..450).map(|e| e % 23)), 8, [72, 40]);
    let layers = [1, 2, 3].map(|sms| layer.clone().on_sms(sms));
    let long = Layer::new(&[2320, 200, 0, 30], 2, [72, 72]).on_sms(8); // as in `few_sms`
    let layers = layers.into_iter().chain([crowded, long].into_iter().filter(|_| context.is_full));
    each(context, varied(layers, &GATINGS), verify)
}

/// Long enough that the weight gradients split hot experts: one, three in different chunks with
/// many slots elsewhere, and none.
pub fn moe_hot_experts(context: &Context) -> Verdict {
    let (experts, unit) = context.scaled((600, 9000), (9, 5));
    let layers = [&[(7, 8)][..], &[(0, 2), (experts / 2, 3), (experts - 1, 2)], &[]].map(|hot| {
        let mut sizes = Vec::from_iter((0..experts).map(|expert| expert % 5));
        hot.iter().for_each(|&(expert, units)| sizes[expert] = units * unit + 1);
        Layer { tokens: 3 * unit, f32_outputs: true, ..Layer::new(&sizes, 4, [16, 8]).on_sms(8) }
    });
    let mut adding = Layer { as_lists: true, ..layers[1].clone() };
    adding.options.accumulate = true;
    each(context, varied(layers.into_iter().chain([adding]), &GATINGS), verify)
}

pub fn moe_layouts(context: &Context) -> Verdict {
    let odd = |order| Arrangement(order, Padding::Odd);
    let arrangements = [
        odd(Order::RowMajor),
        odd(Order::ColumnMajor),
        Arrangement(Order::Scattered, Padding::None),
    ];
    let layer = Layer { biases: [Some(false), Some(true)], ..Layer::new(&[9, 4], 3, [19, 13]) };
    let layers = (0..3).map(|index| {
        let (rows, other) = (arrangements[index], arrangements[(index + 1) % 3]);
        Layer {
            activation: GATINGS[index],
            input: DType::FLOATS[index],
            expert_weights: DType::FLOATS[(index + 1) % 3],
            rows,
            weights: [rows, other],
            weight_gradients: [other, rows],
            tables: other,
            ..layer.clone()
        }
    });
    each(context, layers, verify)
}

/// Each gradient alone, and those that a trainer accumulates in separate f32 tensors.
pub fn moe_gradients(context: &Context) -> Verdict {
    let layer = Layer::new(&[context.scaled(70, 9), 0, 5], 2, [24, 16]);
    let alone = Gradient::ALL.map(|of| Layer { gradients: Some(vec![of]), ..layer.clone() });
    let mut adding = Layer { f32_outputs: true, ..layer };
    adding.options.accumulate = true;
    let listed = Layer { as_lists: true, ..adding.clone() };
    let alone = alone.into_iter().take(context.scaled(6, 2));
    each(context, varied([adding, listed].into_iter().chain(alone), &GATINGS), verify)
}

/// A token's NaN reaches only its own result and gradients, and the gradients of its experts.
pub fn moe_nan_stays_in_its_token(context: &Context) -> Verdict {
    let layer = Layer { poisoned: Some(3), ..Layer::new(&[13, 20, 5], 2, [16, 8]) };
    each(context, varied(vec![layer; context.scaled(3, 2)], &GATINGS), verify)
}

/// The second GEMM and its gradient overflow f16 until the routing weights are applied.
pub fn moe_f16_range(context: &Context) -> Verdict {
    let layers = GATINGS.map(|activation| Layer {
        activation,
        input: DType::F16,
        gain: 65536.0,
        ..Layer::new(&[context.scaled(300, 9), 0, 5], 2, [64, 64])
    });
    each(context, layers.into_iter().take(context.scaled(3, 1)), verify)
}

/// The sort then has several parts, each of several rounds, and a scan of several rounds. Scaled
/// down, most slots' experts are elsewhere and no expert has gradients to write.
pub fn moe_many_experts(context: &Context) -> Verdict {
    let is_used = |expert: usize| context.is_full || expert % 499 == 3;
    let sizes = Vec::from_iter((0..3000).map(|e| usize::from(is_used(e)) * (e * e % 17)));
    let mut wide = Layer::new(&sizes, 8, [8, 8]);
    if !context.is_full {
        (wide.tokens, wide.gradients) = (700, None);
    }
    let long = Layer::new(&[30_000, 1, 0, 40_000], 8, [8, 8]);
    let long = [long.clone(), long.on_sms(3)].into_iter().filter(|_| context.is_full);
    each(context, varied([wide].into_iter().chain(long), &[Activation::Relu]), verify)
}

pub fn moe_fp8_weights(context: &Context) -> Verdict {
    let full = [[256, 128], [144, 24], [400, 264], [1168, 8], [131, 13], [0, 8], [16, 0]];
    let widths = context.scaled(&full[..], &[[144, 8], [19, 131]]);
    let layers = widths.iter().zip(0..).flat_map(|(&widths, index)| {
        let layer = Layer {
            fp8: Some(DType::FP8[index % 2]),
            gradients: None,
            ..Layer::new(&[context.scaled(133, 9), 0, 5], 2, widths)
        };
        let other = Layer {
            fp8: Some(DType::FP8[(index + 1) % 2]),
            biases: [Some(false), Some(true)],
            tables: BY_COLUMNS,
            as_lists: true,
            poisoned: Some(1),
            ..layer.clone()
        };
        [layer, other]
    });
    let layers = varied(layers, &GATINGS).map(|layer| match layer.hidden % 16 {
        0 => Layer { weights: [BY_COLUMNS; 2], ..layer },
        _ => layer,
    });
    each(context, layers, verify)
}

fn random_layer(context: &Context, seed: u64) -> Layer {
    let (longest, widest) = context.scaled((200, 150), (20, 40));
    let layer = Layer::random(longest, widest, seed);
    let decodes = context.kernel.is_some_and(Kernel::is_for_decode) || seed % 7 == 5;
    let layer = if decodes { decode::random(context, layer) } else { layer };
    let layer = if layer.fp8.is_none() && seed % 5 == 4 { packed::random(layer) } else { layer };
    if !decodes && seed % 8 >= 6 { lora::random(layer) } else { layer }
}

pub(super) fn random_subject(
    context: &Context,
    stream: &Stream,
    seed: u64,
) -> Verdict<Box<dyn Subject>> {
    Ok(Box::new(fixture(context, stream, random_layer(context, seed))?))
}

pub fn moe_random(context: &Context) -> Verdict {
    each(context, (0..context.scaled(90, 12)).map(|seed| random_layer(context, seed)), verify)
}

/// The sums of these values depend on their order.
fn real(layer: Layer) -> Layer {
    Layer { is_real: true, f32_outputs: true, biases: [Some(true); 2], ..layer }
}

pub fn moe_identical_bits(context: &Context) -> Verdict {
    let layer = match context.is_full {
        true => Layer::new(&[700, 90, 0, 300], 4, [136, 136]),
        false => Layer::new(&[30, 9], 4, [16, 8]),
    };
    let few = Layer {
        tokens: 4,
        gradients: None,
        ..Layer::new(&[4, 3, 1], 2, [context.scaled(2064, 16), 16])
    };
    each(context, [real(layer), real(few)], |fixture, stream| {
        verify(fixture, stream)?;
        let first = fixture.bits(stream)?;
        for repeat in 0..context.scaled(100, 1) {
            fixture.launch(stream)?;
            ensure!(fixture.bits(stream)? == first, "repeat {repeat} gave other bits");
        }
        Ok(())
    })
}

/// The first token's result is the same however many others there are.
pub fn moe_batch_invariance(context: &Context) -> Verdict {
    let (size, hidden, inner) = context.scaled((600, 1032, 264), (20, 264, 8));
    let layer = real(Layer::new(&[size, size], 3, [hidden, inner]));
    // In f32, no rounding of a GEMM's output hides the order of its sum.
    let mut alone = Layer { kept: Some(1), gradients: None, input: DType::F32, ..layer };
    alone.options.batch_invariant = true;
    let first_row = |fixture: &Fixture, stream: &Stream| -> Verdict<Vec<u32>> {
        fixture.launch(stream)?;
        let (y, found) = (&fixture.y, fixture.y.download(stream)?);
        Ok((0..hidden).map(|col| found[y.place(&[0, col])].to_bits()).collect())
    };
    each(context, [alone], |alone, stream| {
        let expected = first_row(alone, stream)?;
        alone.verify(stream)?;
        for kept in [Some(size / 10), None] {
            let crowd = fixture(context, stream, Layer { kept, ..alone.layer.clone() })?;
            ensure!(first_row(&crowd, stream)? == expected, "{kept:?} tokens changed its bits");
        }
        Ok(())
    })
}

/// A graph of both passes follows new routing.
pub fn moe_replay(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let layer = Layer::new(&[context.scaled(700, 20), 0, 9], 2, [32, 16]);
    let listed = Layer { as_lists: true, ..layer.clone() };
    let quantised = Layer { fp8: Some(DType::E4m3), gradients: None, ..layer.clone() };
    let chunked = Layer { form: Form::Mapped, chunks: 3, gradients: None, ..layer.clone() };
    let [sorted, batched] = [layer.clone().sorted(false, true), layer.clone().batched(false)];
    let few = Layer { gradients: None, ..Layer::new(&[3, 0, 1], 2, [32, 16]) };
    let layers = [layer, quantised, batched, chunked, sorted, listed, few];
    let layers = layers.into_iter().take(context.scaled(7, 3));
    each(context, layers, |fixture, stream| {
        let graph = stream.capture(|| fixture.launch(stream))?;
        for _ in 0..context.scaled(3, 1) {
            fixture.layer.sizes.rotate_left(1);
            fixture.layer.seed += 1;
            fixture.refill(stream)?;
            // SAFETY: the graph captured this fixture, whose buffers wait for the device when dropped.
            unsafe { graph.replay(stream.queue()) }?;
            fixture.verify(stream)?;
        }
        Ok(())
    })
}
