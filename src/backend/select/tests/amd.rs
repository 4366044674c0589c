//! Kernel choice among the rows of the embedded ck-shim, for cards as their runtime describes them.

use rstest::rstest;

use crate::backend::select::{Refusal, choose, rate};
use crate::backend::{Backend, DeviceInfo, Kernel, ck};
use crate::problem::Problem;
use crate::view::{View, dense_strides};
use crate::{DType, Device, Groups, Operand, Options, Product, Tensor};

const MI210: (u32, usize, usize) = (0x90a, 104, 64);
const MI300X: (u32, usize, usize) = (0x942, 304, 64);
const MI355X: (u32, usize, usize) = (0x950, 256, 160);

fn card((architecture_id, sms, lds_kib): (u32, usize, usize)) -> DeviceInfo {
    DeviceInfo { architecture_id, sms, shared_bytes: lds_kib << 10, ..DeviceInfo::default() }
}

fn kernels() -> &'static [Kernel] {
    ck::SHIM.as_ref().unwrap().kernels()
}

fn chosen(problem: &Problem, device: &DeviceInfo) -> &'static str {
    &kernels()[choose(kernels(), problem, device, |_| true).unwrap()].name
}

/// A linear layer whose weights are stored `[G, N, K]`, on addresses that are never read.
#[derive(Clone, Copy)]
struct Layer<'a> {
    sizes: &'a [i64],
    k: usize,
    n: usize,
    input: DType,
    /// With a bias, lists, and accumulation into f32.
    has_extras: bool,
}

impl Layer<'_> {
    /// The forward pass, the input gradient and the weight gradient.
    fn passes(self) -> [Problem; 3] {
        let Self { sizes, k, n, input, has_extras } = self;
        let (groups, rows) = (sizes.len(), sizes.iter().sum::<i64>() as usize);
        let view = |place: usize, dtype, shape: &[usize]| {
            View::new(Device::cpu(), place << 36, dtype, shape, &dense_strides(shape)).unwrap()
        };
        let stack = |place: usize, dtype, shape: &[usize]| match has_extras {
            true => Operand::List((0..groups).map(|g| view(place + g, dtype, shape)).collect()),
            false => Operand::One(view(place, dtype, &[&[groups], shape].concat())),
        };
        let tokens = |width| Tensor::from_view(view(1, input, &[rows, width]));
        let weights = stack(1000, input, &[n, k]).map(Tensor::from_view);
        let output = if has_extras { DType::F32 } else { input };
        let options = Options { accumulate: has_extras, ..Options::default() };
        let finish = |product: crate::Result<Product<'_>>, width, out| {
            let bias = stack(2000, input, &[width]).map(Tensor::from_view);
            let product = if has_extras { product.unwrap().with_bias(bias) } else { product };
            product.unwrap().into_problem(out, &options).unwrap()
        };
        let ragged = |depth, weights, width| {
            let product = Product::ragged_rows(tokens(depth), weights, Groups::sizes(sizes));
            finish(product, width, Operand::One(view(3000, output, &[rows, width])))
        };
        let wgrad = Product::wgrad(tokens(n), tokens(k), Groups::sizes(sizes));
        [
            ragged(k, weights.clone().map(Tensor::transposed), n),
            ragged(n, weights, k),
            finish(wgrad, k, stack(3000, output, &[n, k])),
        ]
    }
}

#[rstest]
#[ignore = "it needs every AMD kernel, which ci/test.sh builds"]
fn every_training_pass_gets_an_unpadded_tuned_kernel(
    #[values(MI210, MI300X, MI355X)] device: (u32, usize, usize),
    #[values(DType::Bf16, DType::F16)] input: DType,
    #[values(false, true)] has_extras: bool,
) {
    let workloads: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("../../../../bench/workloads.json")).unwrap();
    let train: Vec<_> = workloads.iter().filter(|workload| workload["suite"] == "train").collect();
    assert_eq!(train.len(), 7);
    for workload in train {
        let sizes: Vec<i64> = serde_json::from_value(workload["sizes"].clone()).unwrap();
        let [k, n] = ["k", "n"].map(|key| workload[key].as_u64().unwrap() as usize);
        let passes = Layer { sizes: &sizes, k, n, input, has_extras }.passes();
        for (problem, layouts) in passes.iter().zip(["rc", "rr", "cr"]) {
            let (name, family) =
                (chosen(problem, &card(device)), format!("gfx{:x}_{input}_{layouts}", device.0));
            assert!(name.starts_with(&family) && !name.ends_with("padded"), "{name} for {problem}");
        }
    }
}

#[rstest]
#[case::long_groups(&[4096; 8], 4096, MI300X, ["rc_256x128x64", "rr_128x256x64", "cr_256x128x64"])]
#[case::too_few_large_tiles(&[1024], 2048, MI300X, ["rc_128x128x64", "rr_128x128x64", "cr_128x128x32"])]
// 96 large tiles nearly fill 104 CUs. The weight gradient's 128 would leave a second wave idle.
#[case::enough_for_a_smaller_card(&[1536], 2048, MI210, ["rc_256x128x64", "rr_128x256x64", "cr_128x128x32"])]
#[case::short_groups(&[4; 64], 2048, MI300X, ["rc_32x128x64_padded", "rr_32x128x64_padded", "cr_256x128x64"])]
#[case::partial_step(&[4096; 8], 4104, MI300X, ["rc_128x128x64_padded", "rr_128x128x64_padded", "cr_256x128x64"])]
#[case::odd(&[4096; 8], 4099, MI300X, ["general_bf16_128x128x32"; 3])]
#[ignore = "it needs every AMD kernel, which ci/test.sh builds"]
fn tiles_follow_the_shape_and_the_card(
    #[case] sizes: &[i64],
    #[case] width: usize,
    #[case] device: (u32, usize, usize),
    #[case] expected: [&str; 3],
) {
    let layer = Layer { sizes, k: width, n: width, input: DType::Bf16, has_extras: false };
    let names = layer.passes().map(|problem| chosen(&problem, &card(device)));
    assert!(names.iter().zip(expected).all(|(name, end)| name.ends_with(end)), "{names:?}");
}

#[test]
#[ignore = "it needs every AMD kernel, which ci/test.sh builds"]
fn a_tile_must_fit_the_lds() {
    let layer =
        Layer { sizes: &[4096; 8], k: 4096, n: 4096, input: DType::Bf16, has_extras: false };
    let ([forward, ..], small) = (layer.passes(), card((0x942, 304, 32)));
    let large = kernels().iter().find(|kernel| kernel.name == "gfx942_bf16_rc_256x128x64").unwrap();
    assert_eq!(rate(large, &forward, &small), Err(Refusal::SharedMemory(48 << 10)));
    assert_eq!(chosen(&forward, &small), "gfx942_bf16_rc_128x128x64");
}
