//! Kernel choice among the rows of the embedded ck-shim, for cards as their runtime describes them.

use rstest::rstest;

use super::layer::{Card, Layer, described, for_each_training_layer, in_fp8};
use crate::backend::{Backend, ck};
use crate::ir::Gemm;
use crate::ir::{DeviceInfo, Kernel};
use crate::select::{Refusal, choose, estimate};
use crate::{DType, Scaling};

const MI210: Card = (0x90a, 104, 64);
pub const MI300X: Card = (0x942, 304, 64);
pub const MI355X: Card = (0x950, 256, 160);

fn kernels() -> &'static [Kernel] {
    ck::SHIM.as_ref().unwrap().kernels()
}

fn chosen(gemm: &Gemm, device: &DeviceInfo) -> &'static str {
    &kernels()[choose(kernels(), gemm, device, |_| true).unwrap()].name
}

#[rstest]
#[ignore = "it needs every AMD kernel, which ci/test.sh --full builds"]
fn every_training_pass_gets_an_unpadded_tuned_kernel(
    #[values(MI210, MI300X, MI355X)] device: Card,
    #[values(DType::Bf16, DType::F16)] input: DType,
    #[values(false, true)] has_extras: bool,
) {
    for_each_training_layer(|layer| {
        let passes = Layer { input, has_bias: has_extras, has_lists: has_extras, ..layer }.passes();
        for (gemm, layouts) in passes.iter().zip(["rc", "rr", "cr"]) {
            let (name, family) =
                (chosen(gemm, &described(device)), format!("gfx{:x}_{input}_{layouts}", device.0));
            assert!(name.starts_with(&family) && !name.ends_with("padded"), "{name} for {gemm}");
        }
    });
}

#[rstest]
#[case::long_groups(&[4096; 8], 4096, MI300X, ["rc_256x128x64", "rr_128x256x64", "cr_256x128x64"])]
#[case::too_few_large_tiles(&[1024], 2048, MI300X, ["rc_128x128x64", "rr_128x128x64", "cr_128x128x32"])]
// 96 large tiles nearly fill 104 CUs. The weight gradient's 128 would leave a second wave idle.
#[case::enough_for_a_smaller_card(&[1536], 2048, MI210, ["rc_256x128x64", "rr_128x256x64", "cr_128x128x32"])]
#[case::a_few_rows(&[4; 64], 2048, MI300X, ["small_m_32x32", "small_m_32x32", "cr_256x128x64"])]
#[case::small_m(&[28; 64], 2048, MI300X, ["rc_32x128x64_padded", "rr_32x128x64_padded", "cr_256x128x64"])]
#[case::partial_k_block(&[4096; 8], 4104, MI300X, ["rc_128x128x64_padded", "rr_128x128x64_padded", "cr_256x128x64"])]
#[case::odd(&[4096; 8], 4099, MI300X, ["fallback_bf16_128x128x32"; 3])]
#[ignore = "it needs every AMD kernel, which ci/test.sh --full builds"]
fn tiles_follow_the_shape_and_the_card(
    #[case] sizes: &[i64],
    #[case] width: usize,
    #[case] device: Card,
    #[case] expected: [&str; 3],
) {
    let layer = Layer::plain(sizes, width, width);
    let names = layer.passes().map(|gemm| chosen(&gemm, &described(device)));
    assert!(names.iter().zip(expected).all(|(name, end)| name.ends_with(end)), "{names:?}");
}

#[rstest]
#[ignore = "it needs every AMD kernel, which ci/test.sh --full builds"]
fn ck_tile_keeps_the_plain_gemms_that_the_pipelined_kernel_takes_too(
    #[values(MI210, MI300X, MI355X)] card: Card,
    #[values(1, 8, 256)] groups: usize,
) {
    let (device, name) = (described(card), format!("gfx{:x}_bf16_256x256x", card.0));
    let pipelined = kernels().iter().find(|kernel| kernel.name.starts_with(&name)).unwrap();
    let widths = [8, 136, 256, 2880, 4104];
    for rows in [1, 33, 64, 129, 200, 513, 4096] {
        for (k, n) in widths.into_iter().flat_map(|k| widths.map(|n| (k, n))) {
            for gemm in Layer::plain(&vec![rows; groups], k, n).passes() {
                assert!(estimate(pipelined, &gemm, &device).is_ok(), "{gemm}");
                assert_ne!(chosen(&gemm, &device), pipelined.name, "{gemm}");
            }
        }
    }
}

#[test]
#[ignore = "it needs every AMD kernel, which ci/test.sh --full builds"]
fn a_tile_must_fit_the_lds() {
    let layer = Layer::plain(&[4096; 8], 4096, 4096);
    let ([forward, ..], small) = (layer.passes(), described((0x942, 304, 32)));
    let large = kernels().iter().find(|kernel| kernel.name == "gfx942_bf16_rc_256x128x64").unwrap();
    assert_eq!(estimate(large, &forward, &small), Err(Refusal::SharedMemory(48 << 10)));
    assert_eq!(chosen(&forward, &small), "gfx942_bf16_rc_128x128x64");
}

#[rstest]
#[case(MI210, &[])]
#[case(MI300X, &[DType::E4m3Fnuz, DType::E4m3])]
#[case(MI355X, &[DType::E4m3])]
#[ignore = "it needs every AMD kernel, which ci/test.sh --full builds"]
fn fp8_is_upcast_unless_the_matrix_cores_can_take_its_format(
    #[case] device: Card,
    #[case] formats: &[DType],
    #[values(DType::E4m3, DType::E4m3Fnuz)] input: DType,
    #[values(Scaling::Tensor, Scaling::Row, Scaling::Block)] scaling: Scaling,
) {
    // The first is the one that they read.
    let family = match formats.iter().position(|&format| format == input) {
        Some(0) if scaling != Scaling::Block => format!("gfx{:x}_{input}_rc_", device.0),
        Some(_) => format!("gfx{:x}_{input}_128x256x", device.0),
        None => format!("fallback_{input}_as_bf16_128x128x32"),
    };
    for_each_training_layer(|layer| {
        let gemm = in_fp8(Layer { input, ..layer }, scaling);
        let name = chosen(&gemm, &described(device));
        assert!(name.starts_with(&family), "{name} for {gemm}");
    });
}

#[rstest]
#[case::long_groups(&[4096; 8], 4096, "gfx942_e4m3fnuz_rc_256x128x128")]
#[case::small_m(&[28; 64], 4096, "gfx942_e4m3fnuz_short_32x128x128")]
#[case::partial_k_block(&[4096; 8], 4112, "gfx942_e4m3fnuz_rc_128x128x128_padded")]
#[case::partial_vector(&[4096; 8], 4104, "fallback_e4m3fnuz_as_bf16_128x128x32")]
#[ignore = "it needs every AMD kernel, which ci/test.sh --full builds"]
fn fp8_tiles_follow_the_shape(#[case] sizes: &[i64], #[case] k: usize, #[case] expected: &str) {
    let layer = Layer { input: DType::E4m3Fnuz, ..Layer::plain(sizes, k, 4096) };
    assert_eq!(chosen(&in_fp8(layer, Scaling::Row), &described(MI300X)), expected);
}
