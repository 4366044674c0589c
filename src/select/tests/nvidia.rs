//! Kernel choice among the rows of the embedded cutlass-shim, for cards as their driver describes them.

use rstest::rstest;

use super::layer::{Card, Layer, described, for_each_training_layer, in_fp8, in_mxfp4};
use crate::backend::{Backend, cutlass};
use crate::ir::Gemm;
use crate::ir::{DeviceInfo, Kernel};
use crate::select::{Refusal, basis, choose, estimate, widen_cycles};
use crate::{DType, Options, Scaling, Support};

const A100: Card = (80, 108, 163);
const A10: Card = (86, 72, 99);
const L40S: Card = (89, 142, 99);
pub const H100: Card = (90, 132, 227);
const H20: Card = (90, 78, 227);
const B200: Card = (100, 148, 227);
/// Jetson Thor, as CUDA 12 numbers it.
const THOR: Card = (101, 20, 227);
const B300: Card = (103, 160, 227);
const RTX_5090: Card = (120, 170, 99);
const FUTURE: Card = (150, 200, 99);

fn kernels() -> &'static [Kernel] {
    cutlass::SHIM.as_ref().unwrap().kernels()
}

fn chosen(gemm: &Gemm, card: Card) -> &'static Kernel {
    &kernels()[choose(kernels(), gemm, &described(card), |_| true).unwrap()]
}

fn names(layer: Layer<'_>, card: Card) -> [&'static str; 3] {
    layer.passes().map(|gemm| chosen(&gemm, card).name.as_str())
}

#[rstest]
#[case::a100(A100, "sm80", "sm80")]
#[case::a10(A10, "sm80", "sm80")]
#[case::l40s(L40S, "sm80", "sm80")]
#[case::h100(H100, "sm90", "sm90")]
#[case::h20(H20, "sm90", "sm90")]
#[case::b200(B200, "sm100", "sm100")]
#[case::b300(B300, "sm100", "sm100")]
#[case::thor(THOR, "sm80", "sm100")]
#[case::rtx_5090(RTX_5090, "sm80", "sm120")]
#[case::future(FUTURE, "sm80", "sm120")]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn every_training_pass_gets_the_card_s_own_family(
    #[case] card: Card,
    #[case] family: &str,
    #[case] built_for: &str,
    #[values(DType::Bf16, DType::F16)] input: DType,
    #[values(false, true)] has_lists: bool,
) {
    for_each_training_layer(|layer| {
        for gemm in (Layer { input, has_lists, ..layer }).passes() {
            let kernel = chosen(&gemm, card);
            assert!(kernel.name.starts_with(&format!("{family}_{input}")), "{kernel:?}: {gemm}");
            assert!(!kernel.is_for_decode(), "{kernel:?}: {gemm}");
            assert_eq!(kernel.architecture, built_for);
            assert_eq!(kernel.support == Support::RunOnHardware, family == "sm90");
        }
    });
}

#[rstest]
#[case::a100(A100, &[4096; 8], ["sm80_bf16_128x256x64"; 3])]
#[case::a10(A10, &[4096; 8], ["sm80_bf16_128x256x32"; 3])]
#[case::l40s(L40S, &[4096; 8], ["sm80_bf16_128x256x32"; 3])]
#[case::rtx_5090(RTX_5090, &[4096; 8], ["sm80_bf16_128x256x32"; 3])]
#[case::small_m(A100, &[4; 8], ["sm80_bf16_sliced_k_16x32x256", "sm80_bf16_sliced_k_16x64x128", "sm80_bf16_128x256x64"])]
#[case::pairs_for_long_groups(B200, &[4096; 8], [
    "sm100_bf16_rc_256x256x64_2sm", "sm100_bf16_rr_256x256x64_2sm", "sm100_bf16_cr_256x256x64_2sm",
])]
#[case::one_sm_for_small_m(B300, &[64; 64], [
    "sm100_bf16_rc_128x256x64_1sm", "sm100_bf16_rr_128x256x64_1sm", "sm100_bf16_cr_256x256x64_2sm",
])]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn tiles_follow_the_groups_and_the_card(
    #[case] card: Card,
    #[case] sizes: &[i64],
    #[case] expected: [&str; 3],
) {
    assert_eq!(names(Layer::plain(sizes, 4096, 4096), card), expected);
}

#[rstest]
#[case::a_narrow_shrink_is_split(H100, &[2; 32], 4096, 16, "sm90_bf16_gemv_16x8x1024_split4")]
#[case::a_longer_k_gets_a_pipeline(H100, &[2; 32], 14336, 16, "sm90_bf16_sliced_k_16x16x256_split8")]
#[case::but_only_on_hopper(A100, &[2; 32], 4096, 16, "sm80_bf16_sliced_k_16x32x256")]
#[case::a_long_shrink(H100, &[256; 16], 6144, 128, "sm90_bf16_sliced_k_64x128x64_split3")]
#[case::a_small_expand(H100, &[2; 32], 16, 4096, "sm80_bf16_gemv_16x256x32")]
#[case::a_long_expand(H100, &[256; 16], 128, 6144, "sm90_bf16_n_loop_64x128x64")]
#[case::a_long_expand_on_ampere(A100, &[256; 16], 128, 6144, "sm80_bf16_n_loop_64x128x64")]
#[case::eight_experts_fill_the_chip(H100, &[1; 8], 2048, 1536, "sm80_bf16_sliced_k_16x32x256")]
#[case::taller_tiles_for_more_rows(H100, &[32; 128], 768, 2048, "sm90_bf16_sliced_k_64x64x128")]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn small_m_get_a_decode_kernel(
    #[case] card: Card,
    #[case] sizes: &[i64],
    #[case] k: usize,
    #[case] n: usize,
    #[case] expected: &str,
) {
    assert_eq!(names(Layer::plain(sizes, k, n), card)[0], expected);
}

#[test]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn an_h200_s_faster_memory_makes_a_cta_s_own_work_count() {
    let h200 = DeviceInfo { memory_bytes: Some(140 << 30), ..described(H100) };
    let [forward, ..] = Layer::plain(&[32; 128], 768, 2048).passes();
    let index = choose(kernels(), &forward, &h200, |_| true).unwrap();
    assert_eq!(kernels()[index].name, "sm90_bf16_n_loop_64x128x64");
}

#[test]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn what_blackwell_s_kernels_cannot_serve_goes_to_the_sm80_ones() {
    let layer = Layer::plain(&[4096; 8], 4096, 4096);
    assert_eq!(names(Layer { has_bias: true, ..layer }, B200), ["sm80_bf16_128x256x64"; 3]);
    assert_eq!(names(Layer { k: 4099, ..layer }, B200), ["fallback_bf16_128x128x32"; 3]);
    assert_eq!(
        names(Layer { has_lists: true, ..layer }, B200)[2],
        "sm100_bf16_cr_256x256x64_2sm_to_f32"
    );
}

#[rstest]
#[case::one(&[64; 64], "64 groups of 64 x 4096 x 4096, in tiles of 128 x 256 on one SM each")]
#[case::two(&[4096; 8], "8 groups of 4096 x 4096 x 4096, in tiles of 256 x 256 on 2 SMs each")]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn the_number_of_sms_is_explained(#[case] sizes: &[i64], #[case] words: &str) {
    let [forward, ..] = Layer::plain(sizes, 4096, 4096).passes();
    let reason = basis(chosen(&forward, B200), &forward);
    assert!(reason.ends_with(words), "{reason}");
}

#[rstest]
#[case::hopper("sm90_", &[H100, H20])]
#[case::blackwell("sm100_", &[B200, B300])]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn a_family_s_own_instructions_run_on_no_other_card(#[case] family: &str, #[case] own: &[Card]) {
    let [forward, ..] = Layer::plain(&[4096; 8], 4096, 4096).passes();
    let members = Vec::from_iter(kernels().iter().filter(|k| k.name.starts_with(family)));
    assert!(!members.is_empty());
    for card in [A100, A10, L40S, H100, H20, B200, THOR, B300, RTX_5090, FUTURE] {
        let is_barred =
            |k: &&Kernel| estimate(k, &forward, &described(card)) == Err(Refusal::Architecture);
        assert!(members.iter().all(|kernel| is_barred(kernel) != own.contains(&card)), "{card:?}");
    }
}

#[rstest]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn fp8_is_upcast_unless_it_is_ocp_s_on_hopper(
    #[values(A100, L40S, H100, H20, B200, RTX_5090)] card: Card,
    #[values(DType::E4m3, DType::E4m3Fnuz)] input: DType,
    #[values(Scaling::Tensor, Scaling::Row, Scaling::Block)] scaling: Scaling,
) {
    let is_native = card.0 == 90 && input == DType::E4m3;
    for_each_training_layer(|layer| {
        let kernel = chosen(&in_fp8(Layer { input, ..layer }, scaling), card);
        assert_eq!(kernel.name.starts_with("sm90_e4m3_"), is_native, "{}", kernel.name);
        assert_eq!((kernel.input, kernel.upcasts), (input, !is_native));
    });
}

/// The kernel that takes the weights as they are, unless widening them is estimated to be faster.
fn unless_widened(gemm: &Gemm, card: Card) -> Option<&'static str> {
    let (device, widened, direct) = (described(card), gemm.widened(0), chosen(gemm, card));
    let rival = estimate(chosen(&widened, card), &widened, &device).unwrap();
    let is_faster = estimate(direct, gemm, &device).unwrap() <= rival + widen_cycles(gemm, &device);
    is_faster.then_some(&direct.name)
}

#[rstest]
#[case::few(H100, &[8; 32], 2880, 5760, Some("sm90_bf16_quantized_16x16x256"))]
#[case::few_with_a_long_k(H100, &[2; 256], 7168, 512, Some("sm90_bf16_quantized_8x16x512"))]
#[case::few_with_a_longer_k(H100, &[2; 8], 14336, 4096, Some("sm90_bf16_quantized_64x256x128"))]
#[case::short(H100, &[16; 32], 2880, 5760, Some("sm90_bf16_quantized_64x256x128"))]
#[case::middling(H100, &[128; 32], 2880, 5760, Some("sm90_bf16_quantized_128x192x128"))]
#[case::long(H100, &[512; 128], 2048, 1536, Some("sm90_bf16_quantized_128x192x128"))]
#[case::longer(H100, &[2048; 32], 2880, 5760, None)]
#[case::short_on_ampere(A100, &[8; 32], 2880, 5760, Some("sm80_bf16_quantized_64x128x128"))]
#[case::short_on_ada(L40S, &[8; 32], 2880, 5760, Some("sm80_bf16_quantized_64x128x128"))]
#[case::long_on_ampere(A100, &[1024; 32], 2880, 5760, None)]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn quantised_weights_are_widened_only_for_long_groups(
    #[case] card: Card,
    #[case] sizes: &[i64],
    #[case] k: usize,
    #[case] n: usize,
    #[case] expected: Option<&str>,
) {
    let gemm = in_mxfp4(Layer::plain(sizes, k, n), true, &Options::default());
    assert_eq!(unless_widened(&gemm, card), expected);
}

#[rstest]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn batch_invariance_keeps_quantised_weights_packed(#[values(1, 4096)] rows: i64) {
    let options = Options { batch_invariant: true, ..Options::default() };
    let gemm = in_mxfp4(Layer::plain(&[rows; 32], 2880, 5760), true, &options);
    assert_eq!(unless_widened(&gemm, H100), Some("sm90_bf16_quantized_128x192x128"));
}

#[test]
#[ignore = "it needs every NVIDIA kernel, which ci/test.sh --full builds"]
fn scales_that_are_strided_along_k_are_refused() {
    let layer = Layer::plain(&[8; 32], 2880, 5760);
    let [along_k, along_n] = [true, false].map(|it| in_mxfp4(layer, it, &Options::default()));
    let refusal = estimate(chosen(&along_k, H100), &along_n, &described(H100));
    assert_eq!(refusal, Err(Refusal::StridedScales));
}
