//! Making quantised weights, and what calls refuse of them. Their products are the conformance suite's
//! business.

use groupmm::{Activation, Device, E4m3, Experts, Groups, Int4Layout, Moe, MoeGradients, Options};
use groupmm::{Product, QuantizedWeights, Result, Stream, Tensor, TensorMut, WeightFormat, bf16};
use rstest::rstest;

const E: usize = 2;
const K: usize = 64;
const N: usize = 16;

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let message = outcome.map(drop).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

/// Zeros of any shape, which are never written.
fn zeros<T: groupmm::Element>(zero: &[T; 1], shape: &[usize]) -> Tensor<'static> {
    let storage = vec![zero[0]; shape.iter().product()].leak();
    Tensor::new(storage, shape).unwrap()
}

fn bytes(shape: &[usize]) -> Tensor<'static> {
    zeros(&[0u8], shape)
}

fn floats(shape: &[usize]) -> Tensor<'static> {
    zeros(&[0f32], shape)
}

fn mxfp4([e, k, n]: [usize; 3]) -> QuantizedWeights<'static> {
    QuantizedWeights::mxfp4(bytes(&[e, n, k / 2]), bytes(&[e, n, k / 32])).unwrap()
}

fn values_of(weights: &QuantizedWeights) -> Result<Vec<f32>> {
    let mut values = vec![f32::NAN; E * K * N];
    let out = TensorMut::new(&mut values, &[E, K, N])?;
    weights.dequantize(out, &Options::default())?.run(&mut Stream::new(Device::cpu())?)?;
    Ok(values)
}

#[test]
fn a_wrong_tensor_is_named_with_the_right_one() {
    use QuantizedWeights as W;
    let (packed, words) = (|| bytes(&[2, 5, 48]), |shape: &[usize]| zeros(&[0i32], shape));
    assert_refused(W::mxfp4(packed(), bytes(&[2, 3, 5])), "[2, 3, 5], but must be [2, 5, 3]");
    assert_refused(W::mxfp4(packed(), floats(&[2, 5, 3])), "`scales` is f32, but it must be e8m0");
    assert_refused(W::mxfp4(bytes(&[5, 48]), bytes(&[5, 3])), "must be [E, N, K / 2]");
    assert_refused(
        W::mxfp4(bytes(&[2, 5, 8]), bytes(&[2, 5, 1])),
        "K is 16, but it must be a multiple",
    );
    assert_refused(W::mxfp4(bytes(&[2, 48, 5]).transposed(), bytes(&[2, 5, 3])), "contiguous");
    assert_refused(W::nvfp4(packed(), bytes(&[2, 5, 3]), floats(&[2])), "must be [2, 5, 6]");
    assert_refused(W::nvfp4(packed(), bytes(&[2, 5, 6]), floats(&[2, 2])), "must be [2] or [2, 5]");
    assert_refused(W::int4(words(&[2, 5, 12]), floats(&[2, 5, 2]), None), "must be [2, 5, 96 / g]");
    assert_refused(W::int4(packed(), floats(&[2, 5, 0]), None), "must be [2, 5, 96 / g]");
    assert_refused(
        W::int4(packed(), floats(&[2, 5, 3]), Some(words(&[2, 5, 3]))),
        "must be [2, 1, 3]",
    );
    let endless = Tensor::strided(&[0f32], 0, &[2, 5, usize::MAX], &[0; 3]).unwrap();
    assert_refused(W::int4(packed(), endless, None), "must be [2, 5, 96 / g]");
    let fp8 = zeros(&[E4m3(0)], &[2, 301, 200]);
    assert_refused(W::fp8(fp8, floats(&[2, 2, 3])), "needs [2, 3, 2] for blocks of 128");
    let given = (packed(), bytes(&[2, 5, 3]));
    assert_refused(W::new(WeightFormat::Mxfp4, given, Some(floats(&[2])), None), "only NVFP4");
}

#[test]
fn calls_name_what_they_cannot_do_with_them() -> Result<()> {
    let (weights, sizes) = (mxfp4([E, K, N]), || Groups::sizes(&[1, 2]));
    let rows = |cols| floats(&[3, cols]);
    assert_refused(
        Product::ragged_rows(rows(N), &weights, sizes()),
        "did you mean to transpose `b`?",
    );
    assert_refused(Product::grouped_mm(&weights, floats(&[E, N, 4]), None), "`a` is quantised");
    assert_refused(Product::grouped_mm(&weights, &weights, Some(sizes())), "`a` is quantised");

    let experts = Experts::new(&weights, floats(&[E, N, K]), Activation::Relu);
    let scaled = experts.clone().block_scales(floats(&[E]), floats(&[E]));
    assert_refused(Moe::sorted(rows(K), &scaled, sizes()), "takes no `scale_in`");
    let (mut dw, mut gradients) = ([0f32; E * K * N], MoeGradients::default());
    gradients.w_in = Some(TensorMut::new(&mut dw, &[E, K, N])?.into());
    let layer = Moe::sorted(rows(K), &experts, sizes())?;
    assert_refused(
        layer.backward(rows(K), rows(N), gradients, &Options::default()),
        "`w_in` is quantised",
    );
    Ok(())
}

#[test]
fn widening_is_explained_and_stays_within_a_workspace_limit() -> Result<()> {
    let (count, width, one) = (7, 128, 128 * 128 * size_of::<bf16>());
    let weights = mxfp4([count, width, width]);
    let experts = Experts::new(&weights, &weights, Activation::Relu);
    let layer =
        Moe::unweighted(zeros(&[bf16::ZERO], &[1, width]), &experts, zeros(&[0i32], &[1, 2]))?;
    let plan = |limit| {
        let y = TensorMut::new(vec![0f32; width].leak(), &[1, width])?;
        layer.clone().with_workspace_limit(limit).forward(y, None, &Options::default())
    };
    for (matrices, ranges) in [(8, 1), (5, 2), (2, 7)] {
        let plan = plan(matrices * one)?;
        let steps = plan.explain_steps();
        assert_eq!(
            steps.iter().filter(|step| step.problem.starts_with("widening")).count(),
            2 * ranges
        );
        assert!(plan.workspace_bytes() <= matrices * one);
        assert!(plan.explain().reason.contains("the e2m1 weights are first widened to bf16"));
    }
    assert_refused(plan(one), "the workspace is limited to");
    Ok(())
}

/// In f16 the activations' gradient has rows of its own, so the CPU too can drop the weighted ones.
#[test]
fn frozen_weights_need_no_room_for_their_gradients() -> Result<()> {
    let (tokens, half) = (1000, |shape: &[usize]| zeros(&[groupmm::f16::ZERO], shape));
    let experts = Experts::new(half(&[1, K, N]), half(&[1, N, K]), Activation::Relu);
    let bytes = |wants_w_out: bool| -> Result<usize> {
        let out =
            |shape: &[usize]| TensorMut::new(vec![0f32; shape.iter().product()].leak(), shape);
        let mut gradients = MoeGradients::default();
        gradients.x = Some(out(&[tokens, K])?);
        gradients.w_out = wants_w_out.then_some(out(&[1, N, K])?.into());
        let layer = Moe::sorted(half(&[tokens, K]), &experts, Groups::sizes(&[1000]))?;
        let plan =
            layer.backward(half(&[tokens, K]), half(&[tokens, N]), gradients, &Options::default());
        Ok(plan?.workspace_bytes())
    };
    assert_eq!(bytes(true)? - bytes(false)?, tokens * N * size_of::<groupmm::f16>());
    Ok(())
}

/// `blocks` is the shape of one expert's scales.
#[rstest]
#[case(WeightFormat::Mxfp4, &[N, K / 32])]
#[case(WeightFormat::Nvfp4, &[N, K / 16])]
#[case(WeightFormat::Int4, &[N, K / 32])]
#[case(WeightFormat::Fp8, &[1, 2])]
#[case(WeightFormat::Fp8, &[])]
fn quantising_gives_the_nearest_values(
    #[case] format: WeightFormat,
    #[case] blocks: &[usize],
) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut given = Vec::from_iter((0..E * K * N).map(|_| (rng.f32() - 0.5) * rng.f32() * 10.0));
    given[K * N..][..32 * N].fill(0.0);
    let (shape, count) = ([&[E], blocks].concat(), E * blocks.iter().product::<usize>());
    let (mut nibbles, mut fp8) = ([0u8; E * N * K / 2], [E4m3(0); E * N * K]);
    let (mut narrow, mut wide, mut global) = (vec![0u8; count], vec![0f32; count], [0f32; E]);
    let packed = match format {
        WeightFormat::Fp8 => TensorMut::new(&mut fp8, &[E, N, K])?,
        _ => TensorMut::new(&mut nibbles, &[E, N, K / 2])?,
    };
    let scales = match format {
        WeightFormat::Fp8 | WeightFormat::Int4 => TensorMut::new(&mut wide, &shape)?,
        _ => TensorMut::new(&mut narrow, &shape)?,
    };
    let global_scales =
        (format == WeightFormat::Nvfp4).then_some(TensorMut::new(&mut global, &[E])?);
    let weights = Tensor::new(&given, &[E, K, N])?;
    let found =
        values_of(&QuantizedWeights::quantize(weights, format, (packed, scales), global_scales)?)?;

    let fp4 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0f32].into_iter().flat_map(|it| [it, -it]);
    let codes: Vec<f32> = match format {
        WeightFormat::Int4 => (-8..8i8).map(f32::from).collect(),
        WeightFormat::Fp8 => (0..=255).map(|code| E4m3(code).to_f32()).collect(),
        _ => fp4.collect(),
    };
    for (index, (given, found)) in given.iter().zip(&found).enumerate() {
        let [e, k, n] = [index / N / K, index / N % K, index % N];
        let scale = match format {
            WeightFormat::Mxfp4 => groupmm::E8m0(narrow[(e * N + n) * 2 + k / 32]).to_f32(),
            WeightFormat::Nvfp4 => E4m3(narrow[(e * N + n) * 4 + k / 16]).to_f32() * global[e],
            WeightFormat::Int4 => wide[(e * N + n) * 2 + k / 32],
            _ => wide[if blocks.is_empty() { e } else { e * 2 + k / 32 }],
        };
        let least = codes.iter().map(|code| (code * scale - given).abs()).fold(f32::MAX, f32::min);
        assert!(
            (found - given).abs() <= least + 1e-6,
            "{given} became {found}, with the scale {scale}"
        );
    }
    // A scale that clipped, or that wasted the codes, would lose far more.
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|it| it * it).sum::<f32>().sqrt();
    let error =
        norm(&mut given.iter().zip(&found).map(|(x, y)| x - y)) / norm(&mut given.iter().copied());
    assert!(error < if format == WeightFormat::Fp8 { 0.04 } else { 0.14 }, "{error}");
    Ok(())
}

#[test]
fn quantising_nothing_writes_nothing() -> Result<()> {
    let (mut codes, mut scales) = ([E4m3(0); 0], [7f32; 4]);
    let empty = TensorMut::strided(&mut scales, 0, &[1, 2, 0], &[2, 1, 1])?;
    let to = (TensorMut::new(&mut codes, &[1, 127, 0])?, empty);
    QuantizedWeights::quantize(floats(&[1, 0, 127]), WeightFormat::Fp8, to, None)?;
    assert_eq!(scales, [7.0; 4]);
    Ok(())
}

#[test]
fn quantising_refuses_a_nan_before_it_writes() -> Result<()> {
    let (mut given, mut packed, mut scales) = ([1f32; 64], [7u8; 32], [7u8; 2]);
    given[40] = f32::NAN;
    let to = (TensorMut::new(&mut packed, &[2, 1, 16])?, TensorMut::new(&mut scales, &[2, 1, 1])?);
    let outcome = QuantizedWeights::quantize(
        Tensor::new(&given, &[2, 32, 1])?,
        WeightFormat::Mxfp4,
        to,
        None,
    );
    assert_refused(outcome, "`weights[1]` has a NaN");
    assert_eq!((packed, scales), ([7; 32], [7; 2]));
    Ok(())
}

#[rstest]
fn other_layouts_keep_their_values(
    #[values(Int4Layout::Gptq, Int4Layout::GptqV2, Int4Layout::Awq)] layout: Int4Layout,
) -> Result<()> {
    const BLOCKS: usize = K / 32;
    let mut rng = fastrand::Rng::with_seed(1);
    let [codes, zero_points] =
        [K, BLOCKS].map(|rows| Vec::from_iter((0..E * rows * N).map(|_| rng.u32(..16))));
    let scales = Vec::from_iter((0..E * BLOCKS * N).map(|_| rng.f32()));
    let order =
        if layout == Int4Layout::Awq { [0, 2, 4, 6, 1, 3, 5, 7] } else { [0, 1, 2, 3, 4, 5, 6, 7] };
    let word = |nibble: &dyn Fn(usize) -> u32| {
        order.iter().rev().fold(0, |word, &i| word << 4 | nibble(i) & 15) as i32
    };
    let less = u32::from(layout == Int4Layout::Gptq);
    let qzeros =
        Vec::from_iter(zero_points.chunks(8).map(|eight| word(&|i| eight[i].wrapping_sub(less))));
    let (qweight, shape): (Vec<_>, _) = match layout {
        Int4Layout::Awq => {
            (codes.chunks(8).map(|eight| word(&|i| eight[i])).collect(), [E, K, N / 8])
        }
        _ => (
            (0..E * K / 8 * N).map(|at| word(&|i| codes[(at / N * 8 + i) * N + at % N])).collect(),
            [E, K / 8, N],
        ),
    };
    let repack = |g_idx: &[i32]| {
        let (mut packed, mut turned, mut words) =
            ([0i32; E * N * K / 8], [0f32; E * N * BLOCKS], [0i32; E * N / 8 * BLOCKS]);
        let from = [
            Tensor::new(&qweight, &shape)?,
            Tensor::new(&scales, &[E, BLOCKS, N])?,
            Tensor::new(&qzeros, &[E, BLOCKS, N / 8])?,
        ];
        let to = [
            TensorMut::new(&mut packed, &[E, N, K / 8])?,
            TensorMut::new(&mut turned, &[E, N, BLOCKS])?,
            TensorMut::new(&mut words, &[E, N / 8, BLOCKS])?,
        ];
        values_of(&QuantizedWeights::repack(layout, from, Some(Tensor::new(g_idx, &[E, K])?), to)?)
    };
    let expected = (0..E * K * N).map(|at| {
        let block = at / N / 32 * N + at % N;
        (codes[at] as f32 - zero_points[block] as f32) * scales[block]
    });
    let mut g_idx = Vec::from_iter((0..E * K).map(|i| (i % K / 32) as i32));
    assert_eq!(repack(&g_idx)?, Vec::from_iter(expected));
    g_idx.swap(K, 2 * K - 1);
    assert_refused(repack(&g_idx), "`g_idx[1]` puts the groups out of order, but act-order");
    Ok(())
}

#[test]
fn quantising_refuses_a_scale_that_its_type_cannot_hold() -> Result<()> {
    let (mut packed, mut scales) = ([0u8; 16], [groupmm::f16::ZERO]);
    let to = (TensorMut::new(&mut packed, &[1, 1, 16])?, TensorMut::new(&mut scales, &[1, 1, 1])?);
    let weights = Tensor::new(&[7e5f32; 32], &[1, 32, 1])?;
    let outcome = QuantizedWeights::quantize(weights, WeightFormat::Int4, to, None);
    assert_refused(outcome, "needs a scale of 1e5, but `scales` is f16");
    Ok(())
}
