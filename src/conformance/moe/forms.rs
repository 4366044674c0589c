//! Cases about the forms that frameworks give a layer: expert maps, no routing weights, unsummed
//! results, sorted rows, batches and chunks.

use super::layer::{Form, Layer};
use super::{GATINGS, each, real, varied, verify};
use crate::DType;
use crate::conformance::offsets::BAD_OFFSETS;
use crate::conformance::spec::{Arrangement, BY_COLUMNS, Order, Padding};
use crate::conformance::subject::Subject;
use crate::conformance::{Context, Verdict, ensure};

const ODD: Arrangement = Arrangement(Order::RowMajor, Padding::Odd);
/// The outer dimensions of a 3-D tensor then have no single stride.
const APART: Arrangement = Arrangement(Order::ColumnMajor, Padding::Aligned);

fn biased(context: &Context, top_k: usize) -> Layer {
    let layer = Layer::new(&[context.scaled(300, 9), 0, 5], top_k, [24, 16]);
    Layer { biases: [Some(false), Some(true)], ..layer }
}

fn in_fp8(layer: Layer) -> Layer {
    Layer { fp8: Some(DType::E4m3), gradients: None, ..layer }
}

/// With one token as with many, since those may take different kernels.
pub fn moe_expert_map(context: &Context) -> Verdict {
    let layer = Layer { form: Form::Mapped, ..biased(context, 3) };
    let decode = Layer { kept: Some(2), gradients: None, ..layer.clone() };
    let layers = [
        layer.clone(),
        Layer { ids: DType::I32, tables: ODD, ..layer.clone().unweighted() },
        decode.clone(),
        in_fp8(decode.clone()),
        decode.unweighted(),
        in_fp8(layer),
        Layer { form: Form::Mapped, ..Layer::new(&[], 2, [16, 8]) },
    ];
    each(context, varied(layers, &GATINGS), verify)
}

pub fn moe_unsummed(context: &Context) -> Verdict {
    let layer = Layer { is_unsummed: true, ..biased(context, 5) };
    let layers = [
        layer.clone(),
        Layer { form: Form::Mapped, f32_outputs: true, ..layer.clone().unweighted() },
        Layer { rows: APART, tables: BY_COLUMNS, ..layer.clone() },
        Layer { kept: Some(2), gradients: None, ..layer.clone() },
        in_fp8(layer),
        Layer { is_unsummed: true, ..Layer::new(&[0, 0], 0, [16, 8]) },
    ];
    each(context, varied(layers, &GATINGS), verify)
}

/// `form` makes each layer sorted or batched, with its table on the host or not.
fn check_presorted(context: &Context, form: impl Fn(Layer, bool) -> Layer) -> Verdict {
    let keeping = |mut layer: Layer| {
        layer.options.keep_tail = true;
        layer
    };
    let (layer, plain) = (biased(context, 1), biased(context, 1).unweighted());
    // More experts than a warp has lanes, and more tokens than one CTA places.
    let sizes = Vec::from_iter((0..70).map(|e| context.scaled(e % 5 * 40, e % 23 / 22 * 31)));
    let layers = [
        plain.clone(),
        layer.clone(),
        keeping(plain.clone()),
        keeping(Layer { ids: DType::I32, tables: ODD, ..layer.clone() }),
        Layer { rows: APART, ..layer.clone() },
        Layer { f32_outputs: true, as_lists: true, ..plain.clone() },
        in_fp8(plain.clone()),
        Layer {
            gradients: None,
            tokens: context.scaled(6000, 2100),
            ..Layer::new(&sizes, 1, [8, 8])
        },
        Layer::new(&[], 1, [16, 8]).unweighted(),
        Layer::new(&[0, 0], 1, [16, 8]).unweighted(),
        Layer::new(&[3, 0, 2], 1, [16, 0]).unweighted(),
    ];
    let layers = layers.into_iter().enumerate().flat_map(|(index, layer)| {
        let places = [index % 3 == 1, index % 3 != 1].into_iter().take(context.scaled(2, 1));
        Vec::from_iter(places.map(|on_host| form(layer.clone(), on_host)))
    });
    each(context, varied(layers, &GATINGS), verify)
}

pub fn moe_sorted_rows(context: &Context) -> Verdict {
    check_presorted(context, |layer, on_host| {
        let are_sizes = layer.is_weighted;
        layer.sorted(on_host, are_sizes)
    })
}

pub fn moe_batched_rows(context: &Context) -> Verdict {
    check_presorted(context, Layer::batched)
}

/// Bad offsets are clamped as a GEMM's are, and bad counts to the capacity. Both set the flag.
pub fn moe_bad_device_offsets(context: &Context) -> Verdict {
    context.needs_gpu()?;
    context.device.check()?;
    let sorted = BAD_OFFSETS.map(|((are_sizes, is_64_bit), given, sizes, tail)| {
        let (tokens, ids) = (sizes.iter().sum::<usize>() + tail, [DType::I32, DType::I64]);
        let layer =
            Layer { tokens, ids: ids[usize::from(is_64_bit)], ..Layer::new(&sizes, 1, [8, 8]) };
        (layer.sorted(false, are_sizes), given)
    });
    let batched = [([7, 0, 3], [8, 0, 3]), ([0, 7, 3], [i64::MIN, 1 << 32, 3])]
        .map(|(sizes, given)| (Layer::new(&sizes, 1, [8, 8]).batched(false), given));
    batched.into_iter().chain(sorted).try_for_each(|(layer, given)| {
        each(context, [layer], |fixture, stream| {
            fixture.tables.on_device.upload_integers(stream, &given)?;
            verify(fixture, stream)?;
            let flagged = context.take_flag();
            ensure!(flagged, "{given:?} did not set the flag");
            Ok(())
        })
    })
}

/// With `batch_invariant`, the chunks do not change a bit.
pub fn moe_chunks(context: &Context) -> Verdict {
    let (size, hidden) = context.scaled((700, 264), (41, 72));
    let mut layer =
        Layer { gradients: None, ..real(Layer::new(&[size, 0, size / 2], 3, [hidden, 24])) };
    layer.options.batch_invariant = true;
    let layers = [
        layer.clone(),
        Layer { is_real: false, ..in_fp8(layer.clone()) },
        Layer { form: Form::Mapped, tables: BY_COLUMNS, rows: ODD, ..layer.clone() },
        Layer { is_unsummed: true, ..layer.unweighted() },
    ];
    each(context, varied(layers, &GATINGS), |whole, stream| {
        whole.launch(stream)?;
        for chunks in [2, 5].into_iter().take(context.scaled(2, 1)) {
            let mut divided =
                super::fixture(context, stream, Layer { chunks, ..whole.layer.clone() })?;
            let (found, most) = (divided.plans()?.remove(0), whole.plans()?.remove(0));
            let [found, most] = [found, most].map(|plan| plan.workspace_bytes());
            ensure!(found < most, "{chunks} chunks need {found} bytes, and the whole {most}");
            verify(&mut divided, stream)?;
            ensure!(
                divided.bits(stream)? == whole.bits(stream)?,
                "{chunks} chunks changed its bits"
            );
        }
        Ok(())
    })
}
