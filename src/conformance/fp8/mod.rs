//! Cases about FP8 GEMMs. Each runs in both formats and with all three scalings.

mod scales;

use fastrand::Rng;

pub(super) use self::scales::{Fp8, Scales, scaled_sums};
use super::array::Array;
use super::fixture::Fixture;
use super::offsets::BAD_OFFSETS;
use super::shapes::across;
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Call, OffsetsFormat, Order, Padding, pick};
use super::streams::replay_anew;
use super::subject::Subject;
use super::{Context, Spec, Verdict, each_accepted, ensure};
use crate::{DType, Operand, Scaling, Stream};

pub(super) const SCALINGS: [Scaling; 3] = [Scaling::Tensor, Scaling::Row, Scaling::Block];
const DENSE: Arrangement = Arrangement(Order::RowMajor, Padding::None);

/// An FP8 GEMM in the layout of the tuned kernels.
fn gemm(sizes: &[usize], n: usize, k: usize) -> Spec {
    let fp8 =
        Fp8 { scaling: Scaling::Tensor, default_output: DType::Bf16, scales: DENSE, tiny: None };
    let (input, fp8) = (DType::E4m3, Some(fp8));
    Spec { n, k, input, fp8, b: BY_COLUMNS, ..Spec::new(Call::Rows, sizes) }
}

fn changed(mut spec: Spec, change: impl FnOnce(&mut Fp8)) -> Spec {
    change(spec.fp8.as_mut().expect("it is an FP8 GEMM"));
    spec
}

/// Each spec with each scaling. The library's own choice gets the formats in turn.
fn scaled(specs: impl IntoIterator<Item = Spec>) -> Vec<Spec> {
    let specs = across(specs, SCALINGS, |spec, scaling| changed(spec, |fp8| fp8.scaling = scaling));
    let formats = DType::FP8.into_iter().cycle();
    specs.into_iter().zip(formats).map(|(spec, input)| Spec { input, ..spec }).collect()
}

/// Lends `check` a fixture of each problem that the kernel accepts.
fn each(
    context: &Context,
    specs: Vec<Spec>,
    check: impl Fn(Fixture, &Stream) -> Verdict,
) -> Verdict {
    let stream = Stream::new(context.device)?;
    each_accepted(specs, |spec| check(context.fixture(&stream, spec)?, &stream))
}

fn operands(fixture: &mut Fixture) -> [&mut Array; 2] {
    [&mut fixture.a, &mut fixture.b].map(|operand| match operand {
        Operand::One(array) => array,
        Operand::List(_) => unreachable!("ragged rows with a stack"),
    })
}

pub fn fp8_empty(context: &Context) -> Verdict {
    let shapes = [
        (&[][..], 16, 32),
        (&[0, 0], 16, 32),
        (&[0, 9, 0], 16, 0),
        (&[9], 0, 32),
        (&[0, 9], 8, 16),
    ];
    let specs = shapes.map(|(sizes, n, k)| Spec { tail: 3, ..gemm(sizes, n, k) });
    let specs = across(specs, [None, Some(true)], |spec, bias| Spec { bias, ..spec });
    context.check(scaled(specs.into_iter().chain([gemm(&[0, 0], 16, 32)])))
}

pub fn fp8_sizes_around_tiles(context: &Context) -> Verdict {
    let around = (1..=context.scaled(9, 2)).flat_map(|tiles| [-1, 0, 1].map(|by| 64 * tiles + by));
    let sizes = Vec::from_iter(around.chain([1, 0, context.scaled(600, 17)]).map(|n| n as usize));
    context.check(scaled([gemm(&sizes, context.scaled(136, 8), context.scaled(144, 16))]))
}

/// The largest K has more k-blocks than any pipeline has stages.
pub fn fp8_widths_around_blocks(context: &Context) -> Verdict {
    let full = [(8, 16), (120, 112), (128, 128), (200, 256), (256, 400), (264, 1168), (520, 2304)];
    let shapes = context.scaled(&full[..], &[(264, 144), (8, 1168)]).iter().chain(&[(131, 133)]);
    context.check(scaled(shapes.map(|&(n, k)| gemm(&[context.scaled(133, 9), 5], n, k))))
}

/// These results need more bits than 16-bit types have, so a second rounding would show.
pub fn fp8_epilogues(context: &Context) -> Verdict {
    let spec = Spec { tail: 5, ..gemm(&[context.scaled(133, 9), 0, 7], 40, 144) };
    let specs = across([spec], DType::FLOATS, |spec, output| match output {
        DType::F32 => Spec { f32_output: true, ..spec },
        output => changed(spec, |fp8| fp8.default_output = output),
    });
    let epilogues = [(None, false), (Some(false), false), (Some(true), true), (None, true)];
    let epilogues = &epilogues[..context.scaled(4, 3)];
    context.check(scaled(specs.iter().flat_map(|spec| {
        epilogues.iter().map(|&(bias, accumulate)| {
            let mut spec = Spec { bias, ..spec.clone() }.accumulating(accumulate);
            spec.options.alpha = if bias.is_some() { -3.015_625 } else { 1.0 };
            spec.options.keep_tail = bias == Some(false);
            spec
        })
    })))
}

pub fn fp8_layouts(context: &Context) -> Verdict {
    let spec = gemm(&[context.scaled(133, 5), 6], 136, 144);
    let (odd, scattered) =
        (Arrangement(Order::RowMajor, Padding::Odd), Arrangement(Order::Scattered, Padding::Odd));
    let strided = [BY_COLUMNS, scattered].map(|to| changed(spec.clone(), |fp8| fp8.scales = to));
    context.check(scaled(strided.into_iter().chain([
        Spec { as_lists: true, bias: Some(false), ..spec.clone() },
        Spec { d: odd, ..spec.clone() },
        Spec { a: BY_COLUMNS, b: BY_ROWS, d: BY_COLUMNS, ..spec.clone() },
        Spec { a: odd, b: scattered, ..spec },
    ])))
}

/// With so few SMs, each persistent CTA takes many tiles.
pub fn fp8_few_sms(context: &Context) -> Verdict {
    let spec = context.scaled(gemm(&[300, 0, 17], 264, 272), gemm(&[133, 9], 136, 144));
    let specs = context.scaled(&[1, 2, 3][..], &[2]).iter().map(|&sms| {
        let mut spec = Spec { tail: 20, ..spec.clone() };
        spec.options.max_sms = Some(sms);
        spec
    });
    let crowded = context.is_full.then(|| gemm(&[5; 450], 136, 32));
    // As in `few_sms`.
    let short = gemm(&[3, 0, 140, 9, 1, 20].repeat(2), 1288, 32);
    let waves = [gemm(&[2320, 200, 0, 30], 136, 1424), short].map(|mut spec| {
        spec.options.max_sms = Some(8);
        spec
    });
    context.check(scaled(specs.chain(crowded).chain(waves.into_iter().filter(|_| context.is_full))))
}

/// The group's scales are NaN too.
pub fn fp8_nan_stays_in_its_group(context: &Context) -> Verdict {
    let spec = Spec { tail: 9, ..gemm(&[13, 70, 5], 24, 144) };
    context.check(scaled(across([spec], [0, 1], |spec, at| Spec { poisoned: Some(at), ..spec })))
}

/// A kernel that divides one scale by another makes NaN of these.
pub fn fp8_tiny_scales(context: &Context) -> Verdict {
    let spec = changed(gemm(&[9, 20, 5], 136, 272), |fp8| fp8.tiny = Some(1));
    context.check(scaled([spec]))
}

/// Each sum has one term: a code of one operand, times a 1 of the other.
pub fn fp8_every_code(context: &Context) -> Verdict {
    const K: usize = 16;
    let specs = [gemm(&[256], 8, K), gemm(&[3], 256, K)];
    let specs = across(specs, DType::FP8, |spec, input| Spec { input, f32_output: true, ..spec });
    each(context, specs, |mut fixture, stream| {
        let [a, b] = operands(&mut fixture);
        let (rows, columns) = (a.places(None), b.places(Some(0)).transposed());
        let [(coded, vectors), (ones, others)] = match rows.rows.len() {
            256 => [(a, rows), (b, columns)],
            _ => [(b, columns), (a, rows)],
        };
        others.each().for_each(|place| ones.values[place] = 1.0);
        ones.upload(stream)?;
        vectors.each().for_each(|place| coded.values[place] = 0.0);
        let mut bytes = coded.dtype.encode(&coded.values);
        for (code, vector) in (0..=u8::MAX).zip(&vectors.rows) {
            bytes[vector + vectors.cols[usize::from(code) % K]] = code;
        }
        coded.upload_bytes(stream, &bytes)?;
        fixture.launch(stream)?;
        fixture.verify(stream)
    })
}

/// Without cancellation, a sum that is not promoted to f32 often enough loses its later terms.
pub fn fp8_long_sums(context: &Context) -> Verdict {
    // AMD's kernel for block scales takes K in chunks of 8,192.
    let spec = gemm(&[context.scaled(70, 3)], context.scaled(24, 8), context.scaled(16_384, 8448));
    let spec = Spec { is_real: true, f32_output: true, ..spec };
    each(context, scaled([spec]), |mut fixture, stream| {
        for array in operands(&mut fixture) {
            array.values.iter_mut().for_each(|value| *value = value.abs());
            array.upload(stream)?;
        }
        fixture.launch(stream)?;
        fixture.verify(stream)
    })
}

pub(super) fn random_problem(context: &Context, seed: u64) -> Spec {
    let rng = &mut Rng::with_seed(!seed);
    let longest = context.scaled(300, 40);
    let sizes = Vec::from_iter((0..=seed % 4).map(|_| rng.usize(..longest)));
    // Mostly what the tuned kernels accept.
    let is_odd = seed.is_multiple_of(4);
    let [n, k] = [(300, 8), (400, 16)]
        .map(|(most, unit)| rng.usize(1..most).next_multiple_of(if is_odd { 1 } else { unit }));
    let (drawn, plain) = (Spec::random(&sizes, n, k, seed), gemm(&sizes, n, k));
    let Spec { call, is_bias_gradient, fold, fp8, .. } = plain;
    let Spec { a, b, .. } = if is_odd { &drawn } else { &plain };
    let spec = Spec { call, is_bias_gradient, fold, fp8, a: *a, b: *b, ..drawn.clone() };
    let spec = changed(spec, |fp8| {
        fp8.default_output = if rng.bool() { DType::Bf16 } else { DType::F16 };
        fp8.scales = drawn.a;
        fp8.scaling = pick(rng, &SCALINGS);
    });
    Spec { input: pick(rng, &DType::FP8), ..spec }
}

pub fn fp8_random(context: &Context) -> Verdict {
    context.check(scaled((0..context.scaled(24, 5)).map(|seed| random_problem(context, seed))))
}

/// A graph follows new sizes and scales.
pub fn fp8_replay(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let spec = Spec { as_lists: true, ..gemm(&[70, 0, 9], 24, 144) };
    each(context, scaled([spec]), |mut fixture, stream| {
        let graph = stream.capture(|| fixture.launch(stream))?;
        replay_anew(&graph, &mut fixture, stream)?;
        fixture.verify(stream)
    })
}

/// The scales of rows follow the clamped offsets.
pub fn fp8_bad_device_offsets(context: &Context) -> Verdict {
    context.needs_gpu()?;
    context.device.check()?;
    let examples = BAD_OFFSETS.into_iter().take(context.scaled(usize::MAX, 2));
    each_accepted(examples, |((are_sizes, is_64_bit), given, sizes, tail)| {
        let offsets = OffsetsFormat { on_device: true, are_sizes, is_64_bit };
        let specs = scaled([Spec { offsets, tail, ..gemm(&sizes, 8, 16) }]);
        each(context, specs, |mut fixture, stream| {
            fixture.write_offsets(stream, &given)?;
            fixture.launch(stream)?;
            fixture.verify(stream)?;
            let flagged = context.take_flag();
            ensure!(flagged, "{given:?} did not set the flag");
            Ok(())
        })
    })
}
