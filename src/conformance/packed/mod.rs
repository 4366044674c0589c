//! Cases about GEMMs of quantised weights. A kernel that takes those also gets the problems of most
//! other cases, in its formats. Any other serves these on widened weights.

mod codes;
mod weights;

use fastrand::Rng;

pub use self::codes::{packed_dequantize, packed_every_code};
pub(super) use self::weights::{Packed, Packing};
use super::offsets::follows_clamped_offsets;
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Call, OffsetsFormat, Order, Padding, pick};
use super::streams::replay_anew;
use super::subject::Subject;
use super::{Context, Spec, Verdict, each_accepted, ensure};
use crate::{DType, Stream};

fn gemm(packing: Packing, sizes: &[usize], n: usize, k: usize) -> Spec {
    Spec { n, k, packing: Some(packing), ..Spec::new(Call::Rows, sizes) }
}

/// Scaled down, a GPU gets one of each kind. A kernel that sees only widened weights gets one.
pub(super) fn formats(context: &Context) -> Vec<Packing> {
    let count = match context.kernel {
        Some(kernel) if !kernel.has_quantized_weights() && !context.device.is_cpu() => 1,
        _ if context.is_full || context.device.is_cpu() => Packing::ALL.len(),
        _ => 4,
    };
    Packing::ALL[..count].into()
}

/// Each spec in each format. The library's own choice gets both 16-bit types in turn.
fn in_each_format(context: &Context, specs: impl IntoIterator<Item = Spec>) -> Vec<Spec> {
    let mut all = Vec::new();
    for (turn, spec) in specs.into_iter().enumerate() {
        let Packing { codes, tables, is_transposed, .. } = spec.packing.expect("it has a layout");
        all.extend(formats(context).into_iter().zip(turn..).map(|(format, turn)| Spec {
            packing: Some(Packing { codes, tables, is_transposed, ..format }),
            input: [DType::Bf16, DType::F16][turn % 2],
            ..spec.clone()
        }));
    }
    all
}

pub fn packed_empty(context: &Context) -> Verdict {
    let shapes = [(&[][..], 16, 32), (&[0, 0], 16, 32), (&[0, 9, 0], 16, 0), (&[9], 0, 32)];
    let specs = shapes.map(|(sizes, n, k)| Spec {
        tail: 3,
        bias: Some(true),
        ..gemm(Packing::MXFP4, sizes, n, k)
    });
    context.check(in_each_format(
        context,
        specs.into_iter().chain([gemm(Packing::MXFP4, &[0, 0], 16, 32)]),
    ))
}

/// K has one block, an odd number of them, and gpt-oss's 2880.
pub fn packed_shapes(context: &Context) -> Verdict {
    let full = [(8, 32), (136, 96), (264, 448), (72, 2880), (1, 64), (131, 160), (520, 1152)];
    let shapes = context.scaled(&full[..], &[(24, 192), (11, 96)]).iter();
    let sizes = context.scaled(&[133, 0, 5, 17][..], &[9, 0, 2]);
    let specs = shapes.map(|&(n, k)| Spec { tail: 2, ..gemm(Packing::MXFP4, sizes, n, k) });
    let real = Spec { is_real: true, f32_output: true, ..gemm(Packing::MXFP4, sizes, 16, 128) };
    context.check(in_each_format(context, specs.chain([real])))
}

/// Long K, for kernels that slice it among their warps. On two SMs, each goes many times round its
/// ring of stages, and through several groups. Rows of codes that lie apart are not for them.
pub fn packed_long_k(context: &Context) -> Verdict {
    let shapes = [(104, 3584), (56, 3616), (40, 7168), (328, 768), (8, 7200)];
    let sizes = context.scaled(&[3, 0, 19][..], &[3, 9]);
    let on_two_sms = |packing, &(n, k)| {
        let mut spec = gemm(packing, sizes, n, k);
        (spec.bias, spec.options.max_sms) = (Some(false), Some(2));
        spec
    };
    let apart = Packing { codes: Arrangement(Order::RowMajor, Padding::Aligned), ..Packing::MXFP4 };
    let shapes = context.scaled(&shapes[..], &[(40, 544)]).iter();
    let specs = shapes.map(|shape| on_two_sms(Packing::MXFP4, shape));
    let padded = context.is_full.then(|| on_two_sms(apart, &(24, 320)));
    context.check(in_each_format(context, specs.chain(padded)))
}

/// The input gradient's GEMM, the other forms, and tensors that no vector load can read.
pub fn packed_forms(context: &Context) -> Verdict {
    let (plain, sizes) = (Packing::MXFP4, [context.scaled(70, 5), 0, 3]);
    let odd = Arrangement(Order::RowMajor, Padding::Odd);
    let scattered = Arrangement(Order::Scattered, Padding::None);
    let spec = |packing| gemm(packing, &sizes, 24, 64);
    let specs = [
        spec(Packing { is_transposed: true, ..plain }),
        spec(Packing { codes: odd, tables: scattered, ..plain }),
        spec(Packing { codes: BY_ROWS, tables: BY_COLUMNS, ..plain }),
        Spec { call: Call::Columns, ..spec(plain) },
        Spec { call: Call::Batched, m: 9, d: BY_COLUMNS, ..spec(plain) },
    ];
    let is_small = !context.is_full && !context.device.is_cpu() && context.kernel.is_some();
    context.check(in_each_format(context, specs.into_iter().take(if is_small { 1 } else { 5 })))
}

/// There is room to widen only some groups at a time. Each range must find its own rows, weights and
/// bias, leave the others' alone, and keep a group's NaN to itself.
pub fn packed_ranges(context: &Context) -> Verdict {
    let sizes = [context.scaled(133, 3), 0, 0, 0, 5, 0, context.scaled(70, 2)];
    let spec = Spec { tail: 4, widened_groups: Some(2), ..gemm(Packing::NVFP4, &sizes, 24, 64) };
    let on_host = OffsetsFormat { on_device: false, are_sizes: true, is_64_bit: true };
    let many = Vec::from_iter((0..1300).map(|group| group % 3));
    let specs = [
        spec.clone(),
        Spec {
            bias: Some(false),
            as_lists: true,
            offsets: on_host,
            poisoned: Some(4),
            ..spec.clone()
        },
        Spec { bias: Some(true), widened_groups: Some(1), ..spec.clone() }.accumulating(true),
        Spec { call: Call::Batched, m: 9, as_lists: true, ..spec.clone() },
        Spec { call: Call::Batched, m: 9, bias: Some(true), ..spec.clone() },
        Spec { sizes: many, widened_groups: Some(700), n: 8, ..spec },
    ];
    let count = if context.device.is_cpu() { specs.len() } else { context.scaled(specs.len(), 2) };
    context.check(specs.into_iter().take(count))
}

pub(super) fn random_problem(context: &Context, seed: u64) -> Spec {
    let rng = &mut Rng::with_seed(!seed);
    let (longest, widest) = context.scaled((300, 400), (20, 60));
    let size = |rng: &mut Rng| rng.usize(..longest) / pick(rng, &[1, 10, longest]);
    let sizes = Vec::from_iter((0..=seed % 5).map(|_| size(rng)));
    // Mostly what the tuned kernels accept.
    let is_odd = seed.is_multiple_of(4);
    let [n, k] =
        [8, 64].map(|unit| rng.usize(1..widest).next_multiple_of(if is_odd { 1 } else { unit }));
    let (mut spec, mut packing) = (Spec::random(&sizes, n, k, seed), pick(rng, &Packing::ALL));
    if is_odd {
        (packing.tables, packing.is_transposed) = (spec.b, rng.bool());
        packing.codes = if packing.element.is_packed() {
            Arrangement(Order::RowMajor, spec.a.1)
        } else {
            spec.a
        };
    } else {
        (spec.a, spec.d, spec.input) = (BY_ROWS, BY_ROWS, pick(rng, &[DType::Bf16, DType::F16]));
    }
    Spec {
        call: if is_odd {
            pick(rng, &[Call::Rows, Call::Columns, Call::Batched])
        } else {
            Call::Rows
        },
        is_bias_gradient: false,
        packing: Some(packing),
        widened_groups: pick(rng, &[None, Some(1), Some(2)]),
        ..spec
    }
}

pub fn packed_random(context: &Context) -> Verdict {
    let count = if context.device.is_cpu() { 40 } else { context.scaled(60, 2) };
    context.check((0..count).map(|seed| random_problem(context, seed)))
}

/// The first row's bits depend neither on the other rows, nor on how many groups are widened at once.
pub fn packed_batch_invariance(context: &Context) -> Verdict {
    let stream = Stream::new(context.device)?;
    let mut alone = gemm(Packing::MXFP4, &[1, 0, 0], 24, context.scaled(1152, 192));
    (alone.is_real, alone.f32_output, alone.options.batch_invariant) = (true, true, true);
    each_accepted(in_each_format(context, [alone]), |alone| {
        let first_row = |spec: Spec| -> Verdict<Vec<u32>> {
            let fixture = context.fixture(&stream, spec)?;
            fixture.launch(&stream)?;
            let (out, found) = (&fixture.d.as_slice()[0], fixture.outputs(&stream)?);
            Ok((0..alone.n).map(|col| found[0][out.place(&[0, col])].to_bits()).collect())
        };
        let sizes = vec![context.scaled(600, 40), 3, 1];
        let crowd = Spec { sizes, widened_groups: Some(1), ..alone.clone() };
        ensure!(
            first_row(alone.clone())? == first_row(crowd)?,
            "other rows changed its bits, in {alone:?}"
        );
        Ok(())
    })
}

/// A graph follows new sizes, and so widens groups that were empty when it was captured.
pub fn packed_replay(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let stream = Stream::new(context.device)?;
    let spec = gemm(Packing::MXFP4, &[context.scaled(70, 5), 0, 9], 24, 64);
    each_accepted([Spec { widened_groups: Some(2), ..spec }], |spec| {
        let mut fixture = context.fixture(&stream, spec)?;
        let graph = stream.capture(|| fixture.launch(&stream))?;
        replay_anew(&graph, &mut fixture, &stream)?;
        fixture.verify(&stream)
    })
}

/// Every range of groups sees the same clamped offsets.
pub fn packed_bad_device_offsets(context: &Context) -> Verdict {
    follows_clamped_offsets(context, |sizes| Spec {
        widened_groups: Some(1),
        ..gemm(Packing::MXFP4, sizes, 8, 64)
    })
}
