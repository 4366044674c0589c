//! The conversions of weights that the Python package has too, which must agree with these.

use groupmm::{E4m3, E4m3Fnuz, E8m0, Element, Int4Layout, QuantizedWeights, Result, Tensor};
use groupmm::{TensorMut, WeightFormat, bf16, f16, fp8_to_fnuz};
use rstest::rstest;

const E: usize = 2;
const K: usize = 256;
const N: usize = 160;

/// As in python/tests/test_quantized_formats.py.
fn words(count: usize) -> Vec<i32> {
    (0..count as i64).map(|i| (i * i % 65521 * 2654435761 + i * 40503) as i32).collect()
}

fn crc32<T: bytemuck::Pod>(values: &[T]) -> String {
    let add = |sum: u32, &byte: &u8| {
        (0..8).fold(sum ^ u32::from(byte), |sum, _| sum >> 1 ^ ((sum & 1) * 0xedb8_8320))
    };
    format!("{:08x}", !bytemuck::cast_slice(values).iter().fold(!0, add))
}

#[track_caller]
fn assert_recorded(name: &str, sums: &[String]) {
    let line = format!("{name} {}", sums.join(" "));
    assert!(include_str!("conversions.txt").lines().any(|it| it == line), "{line}");
}

/// The sums of the codes, the scales and any global scales. The lengths are those of N and K.
fn quantized<C: Element + bytemuck::Pod, S: Element + bytemuck::Pod>(
    format: WeightFormat,
    words_along_k: usize,
    [across, down]: [usize; 2],
) -> Result<Vec<String>> {
    let exponents = words(E * N * K / 32);
    let weights = Vec::from_iter(words(E * N * K).iter().enumerate().map(|(at, word)| {
        let exponent = exponents[at / 32].rem_euclid(40) - 30;
        let scale = if exponent == 0 { 0.0 } else { 2f32.powi(exponent) };
        bf16::from_f32((word.rem_euclid(255) - 127) as f32 * scale)
    }));
    let mut codes = vec![C::zeroed(); E * N * words_along_k];
    let (mut scales, mut global) = (vec![S::zeroed(); E * across * down], [0f32; E]);
    let to = (
        TensorMut::new(&mut codes, &[E, N, words_along_k])?,
        TensorMut::new(&mut scales, &[E, across, down])?,
    );
    let has_global = format == WeightFormat::Nvfp4;
    let of_all = has_global.then_some(TensorMut::new(&mut global, &[E])?);
    let stack = Tensor::new(&weights, &[E, N, K])?.transposed();
    QuantizedWeights::quantize(stack, format, to, of_all)?;
    Ok([crc32(&codes), crc32(&scales)]
        .into_iter()
        .chain(has_global.then(|| crc32(&global)))
        .collect())
}

#[test]
fn quantising_gives_the_recorded_bytes() -> Result<()> {
    assert_recorded("mxfp4", &quantized::<u8, u8>(WeightFormat::Mxfp4, K / 2, [N, K / 32])?);
    assert_recorded("nvfp4", &quantized::<u8, u8>(WeightFormat::Nvfp4, K / 2, [N, K / 16])?);
    assert_recorded("int4", &quantized::<i32, bf16>(WeightFormat::Int4, K / 8, [N, K / 128])?);
    assert_recorded("fp8", &quantized::<E4m3, f32>(WeightFormat::Fp8, K, [2, 2])?);
    Ok(())
}

#[rstest]
#[case("gptq", Int4Layout::Gptq, [E, K / 8, N])]
#[case("gptq_v2", Int4Layout::GptqV2, [E, K / 8, N])]
#[case("awq", Int4Layout::Awq, [E, K, N / 8])]
fn repacking_gives_the_recorded_bytes(
    #[case] name: &str,
    #[case] layout: Int4Layout,
    #[case] shape: [usize; 3],
) -> Result<()> {
    let (qweight, qzeros) = (words(E * K * N / 8), words(E * 2 * N / 8));
    let given = Vec::from_iter(words(E * 2 * N).into_iter().map(|word| word as f32));
    let (mut packed, mut scales, mut zeros) = (qweight.clone(), given.clone(), qzeros.clone());
    let from = [
        Tensor::new(&qweight, &shape)?,
        Tensor::new(&given, &[E, 2, N])?,
        Tensor::new(&qzeros, &[E, 2, N / 8])?,
    ];
    let to = [
        TensorMut::new(&mut packed, &[E, N, K / 8])?,
        TensorMut::new(&mut scales, &[E, N, 2])?,
        TensorMut::new(&mut zeros, &[E, N / 8, 2])?,
    ];
    QuantizedWeights::repack(layout, from, None, to)?;
    assert_recorded(name, &[crc32(&packed), crc32(&scales), crc32(&zeros)]);
    Ok(())
}

fn is_double(double: f32, value: f32) -> bool {
    f64::from(double) == 2.0 * f64::from(value) || (double.is_nan() && value.is_nan())
}

/// Each scale is doubled exactly, or is refused for being over half of the `largest`.
fn check_scales<S: Element + Copy>(
    all: impl Iterator<Item = S>,
    value: fn(S) -> f32,
    largest: f32,
) -> Result<()> {
    let (large, fitting): (Vec<_>, Vec<_>) =
        all.partition(|&it| value(it).is_finite() && value(it).abs() > largest / 2.0);
    let ocp = Vec::from_iter((0..=255).map(E4m3));
    let convert = |scales: &[S]| {
        let (mut fnuz, mut doubled) = ([E4m3Fnuz(1); 256], scales.to_vec());
        let from = (Tensor::new(&ocp, &[2, 16, 8])?, Tensor::new(scales, &[scales.len()])?);
        let to = (
            TensorMut::new(&mut fnuz, &[2, 8, 16])?.transposed(),
            TensorMut::new(&mut doubled, &[scales.len()])?,
        );
        fp8_to_fnuz(from, to).map(|()| (fnuz, doubled))
    };
    let (fnuz, doubled) = convert(&fitting)?;
    for (at, code) in ocp.iter().enumerate() {
        let halved = fnuz[at / 128 * 128 + at % 8 * 16 + at / 8 % 16];
        assert!(is_double(code.to_f32(), halved.to_f32()), "{code:?} became {halved:?}");
    }
    assert!(doubled.iter().zip(&fitting).all(|(&x, &y)| is_double(value(x), value(y))));
    assert!(!large.is_empty());
    for scale in large {
        let message = convert(&[scale]).map(drop).unwrap_err().to_string();
        assert!(message.contains("too large to be doubled"), "{message}");
    }
    Ok(())
}

#[test]
fn fnuz_has_the_same_values_for_every_code_and_scale() -> Result<()> {
    check_scales((0..=255).map(E8m0), E8m0::to_f32, E8m0(254).to_f32())?;
    check_scales((0..=u16::MAX).map(f16::from_bits), f16::to_f32, f16::MAX.to_f32())?;
    check_scales((0..=u16::MAX).map(bf16::from_bits), bf16::to_f32, bf16::MAX.to_f32())?;
    let floats =
        (0..=u16::MAX).flat_map(|high| [0, 1, 0xffff].map(|low| u32::from(high) << 16 | low));
    check_scales(floats.map(f32::from_bits), |it| it, f32::MAX)
}
