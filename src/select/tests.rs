//! Kernel choice, with no GPU. The rules are tested on a small table, and each vendor's own in a module.

#[cfg(feature = "cli")]
mod amd;
#[cfg(feature = "cli")]
mod amd_parity;
#[cfg(feature = "cli")]
pub(crate) mod layer;
#[cfg(feature = "cli")]
mod nvidia;
#[cfg(feature = "cli")]
mod repacking;

use rstest::rstest;

use super::*;
use crate::ir::{DType, Features, Form, Offsets, Schedule};
use crate::view::View;
use crate::{Device, Groups, Operand, Options, Product, Tensor};

fn table() -> Vec<Kernel> {
    let cpu = Device::cpu().kernels().next().unwrap();
    let row = |name: &str, input: DType, [m, n]: [usize; 2], macs_per_cycle| {
        let is_tuned = name.starts_with("sm90");
        Kernel {
            name: name.into(),
            input,
            formats: vec![[input.into(); 2]],
            outputs: input.outputs().into(),
            is_tuned,
            architecture_ids: if is_tuned { 90..=90 } else { 80..=90 },
            excluded_architecture_id: None,
            uses_tf32: name == "tf32",
            alignment_bytes: if is_tuned { 16 } else { 0 },
            tile: Shape { m, n, k: 64 },
            schedule: Schedule::Persistent { trims_rows: is_tuned, row_overhead: 88 },
            sms_per_tile: 1 + usize::from(is_tuned),
            macs_per_cycle,
            features: cpu.features - Features::GATHER,
            ..cpu.clone()
        }
    };
    vec![
        row("sm90_256", DType::Bf16, [256, 256], 2048),
        row("sm90_128", DType::Bf16, [128, 256], 2048),
        row("sm90_64", DType::Bf16, [64, 256], 2048),
        row("fallback", DType::Bf16, [128, 128], 256),
        row("tf32", DType::F32, [128, 128], 160),
        row("f32", DType::F32, [128, 128], 80),
    ]
}

/// Ragged rows on addresses that are never read.
fn gemm(dtype: DType, [groups, m, k, n]: [usize; 4], options: &Options) -> Gemm {
    let view = |place: usize, shape: &[usize]| {
        View::new(Device::cpu(), place << 40, dtype, shape, &crate::ir::dense_strides(shape))
            .unwrap()
    };
    let (a, b) = (Tensor::from_view(view(1, &[m, k])), Tensor::from_view(view(2, &[groups, k, n])));
    let sizes = vec![0; groups];
    let product = Product::ragged_rows(a, b, Groups::sizes(&sizes)).unwrap();
    product.into_gemm(Operand::One(view(3, &[m, n])), options)
}

fn chosen(gemm: &Gemm, architecture_id: u32) -> Option<String> {
    let (kernels, device) =
        (table(), DeviceInfo { architecture_id, sms: 132, ..DeviceInfo::default() });
    choose(&kernels, gemm, &device, |_| true).map(|index| kernels[index].name.clone())
}

#[rstest]
#[case::training([64, 32768, 2048, 2048], 90, Some("sm90_256"))]
#[case::too_few_tall_tiles([1, 512, 4096, 2048], 90, Some("sm90_64"))]
#[case::odd_k([64, 32768, 1025, 2048], 90, Some("fallback"))]
#[case::odd_width([64, 32768, 2048, 1025], 90, Some("fallback"))]
#[case::ampere([64, 32768, 2048, 2048], 80, Some("fallback"))]
#[case::unknown_gpu([64, 32768, 2048, 2048], 170, None)]
fn shapes_and_devices(
    #[case] sizes: [usize; 4],
    #[case] architecture: u32,
    #[case] kernel: Option<&str>,
) {
    let gemm = gemm(DType::Bf16, sizes, &Options::default());
    assert_eq!(chosen(&gemm, architecture).as_deref(), kernel);
}

#[rstest]
#[case::f32_stays_f32(DType::F32, Options::default(), "f32")]
#[case::tf32_if_allowed(DType::F32, Options { allow_tf32: true, ..Options::default() }, "tf32")]
#[case::one_sm_is_no_cluster(DType::Bf16, Options { max_sms: Some(1), ..Options::default() }, "fallback")]
#[case::few_sms_want_tall_tiles(DType::Bf16, Options { max_sms: Some(8), ..Options::default() }, "sm90_256")]
fn with_options(#[case] dtype: DType, #[case] options: Options, #[case] kernel: &str) {
    assert_eq!(chosen(&gemm(dtype, [1, 512, 4096, 2048], &options), 90).unwrap(), kernel);
}

#[test]
fn a_hint_of_few_long_groups_spreads_them_over_the_chip() {
    let choice = |rows_hint| {
        let options = Options { rows_hint, ..Options::default() };
        chosen(&gemm(DType::Bf16, [256, 512, 4096, 2048], &options), 90).unwrap()
    };
    assert_eq!([choice(None), choice(Some(512))], ["sm90_256", "sm90_64"]);
}

#[test]
fn batch_invariance_ignores_the_row_count() {
    let options = Options { batch_invariant: true, ..Options::default() };
    let choices =
        [1, 512, 1 << 20].map(|m| chosen(&gemm(DType::Bf16, [4, m, 512, 512], &options), 90));
    assert!(choices.iter().all(|choice| *choice == choices[0]), "{choices:?}");
}

#[rstest]
#[case::alpha(Options { alpha: 2.0, ..Options::default() }, "it lacks alpha")]
#[case::accumulate(Options { accumulate: true, ..Options::default() }, "it lacks accumulate")]
fn a_kernel_gets_only_what_it_has_declared(#[case] options: Options, #[case] reason: &str) {
    let device = DeviceInfo { architecture_id: 90, sms: 132, ..DeviceInfo::default() };
    let refusal = |features, options: &Options| {
        let gemm = gemm(DType::Bf16, [4, 512, 512, 512], options);
        estimate(&Kernel { features, ..table().remove(0) }, &gemm, &device).err()
    };
    assert_eq!(refusal(Features::empty(), &Options::default()), Some(Refusal::Form));
    assert_eq!(refusal(Features::RAGGED_ROWS, &Options::default()), None);
    assert_eq!(refusal(Features::RAGGED_ROWS, &options).unwrap().to_string(), reason);
}

#[rstest]
#[case::narrow([128, 196_608, 512, 1536], true, Some(SplitK::Hot { count: 11 }))]
#[case::not_of_a_layer([128, 196_608, 512, 1536], false, None)]
#[case::each_group_fills_the_chip([128, 196_608, 2048, 4096], true, None)]
#[case::too_short_for_more_launches([128, 8192, 256, 256], true, None)]
fn a_layer_s_weight_gradient_is_ready_for_a_hot_expert(
    #[case] sizes: [usize; 4],
    #[case] is_of_layer: bool,
    #[case] expected: Option<SplitK>,
) {
    let device = DeviceInfo { architecture_id: 90, sms: 132, ..DeviceInfo::default() };
    let kernel = Kernel { features: Features::RAGGED_K | Features::SPLIT_K, ..table().remove(0) };
    let [groups, k, m, n] = sizes;
    let mut gemm = gemm(DType::Bf16, [groups, m, k, n], &Options::default());
    gemm.geometry.form = Form::RaggedK;
    if is_of_layer {
        gemm.geometry.offsets = Offsets::Scratch(0);
    }
    assert_eq!(split_k(&kernel, &gemm, &device), expected);
}
