//! Awkward inputs reach tuned kernels on both vendors' cards, within bounded scratch.
#![allow(non_snake_case)]

use std::cell::Cell;

use rstest::rstest;

use super::amd::MI300X;
use super::layer::{Card, described};
use super::nvidia::H100;
use crate::backend::{ck, cutlass};
use crate::ir::{BackendKind, Operation, dense_strides};
use crate::view::View;
use crate::{Activation, DType, Device, Experts, Groups, Moe, Options, Plan, Product, Result};
use crate::{Scaling, Segments, Sparse, Tensor, TensorMut, dsd, lora, raw};

const GROUPS: usize = 32;
const ROWS: usize = 32768;
const BOUND: usize = 513 << 20;

/// Plans calls for a card, on addresses that are never read.
struct Calls {
    device: Device,
    options: Options,
    count: Cell<usize>,
}

type Planned = Result<Plan<'static>>;

impl Calls {
    fn on(card: Card) -> Self {
        let (kind, shim) = match card {
            H100 => (BackendKind::Cutlass, &cutlass::SHIM),
            _ => (BackendKind::Ck, &ck::SHIM),
        };
        let device = Device::imagined(kind, shim.as_ref().unwrap(), described(card));
        Self { device, options: Options::default(), count: Cell::new(0) }
    }

    /// A dense tensor without the first elements of each line.
    fn view(&self, dtype: DType, shape: &[usize], skipped: usize) -> View {
        self.count.set(self.count.get() + 1);
        let mut whole = shape.to_vec();
        whole[shape.len() - 1] += skipped;
        let address = (self.count.get() << 40) + dtype.bytes_of(skipped);
        View::new(self.device, address, dtype, shape, &dense_strides(&whole)).unwrap()
    }

    fn of(&self, dtype: DType, shape: &[usize]) -> Tensor<'static> {
        Tensor::from_view(self.view(dtype, shape, 0))
    }

    fn input(&self, shape: &[usize]) -> Tensor<'static> {
        self.of(DType::Bf16, shape)
    }

    fn shifted(&self, shape: &[usize], by: usize) -> Tensor<'static> {
        Tensor::from_view(self.view(DType::Bf16, shape, by))
    }

    fn output(&self, shape: &[usize]) -> TensorMut<'static> {
        TensorMut::from_view(self.view(DType::Bf16, shape, 0))
    }

    fn groups(&self, count: usize) -> Groups<'static> {
        Groups::offsets(self.of(DType::I32, &[count]))
    }

    fn finish(&self, product: Result<Product<'static>>) -> Planned {
        let product = product?;
        let out = product.result_shape().clone().map(|shape| self.output(&shape));
        product.plan(out, &self.options)
    }

    /// Weights stored `[G, N, K]`.
    fn linear(&self, [groups, rows, k, n]: [usize; 4]) -> Planned {
        let weights = self.input(&[groups, n, k]).transposed();
        self.finish(Product::ragged_rows(self.input(&[rows, k]), weights, self.groups(groups)))
    }

    fn wgrad(&self, [groups, rows, k, n]: [usize; 4]) -> Planned {
        let [x, dy] = [k, n].map(|width| self.input(&[rows, width]));
        self.finish(Product::wgrad(x, dy, self.groups(groups)))
    }

    fn fp8(&self, k: usize, weights: Tensor<'static>) -> Planned {
        let a = (self.of(DType::E4m3, &[ROWS, k]), self.of(DType::F32, &[ROWS]));
        let b = (weights, self.of(DType::F32, &[GROUPS, 2048]));
        self.finish(Product::fp8(a, b, self.groups(GROUPS), Scaling::Row))
    }

    fn layer(&self, hidden: usize) -> Moe<'static> {
        let [w_in, w_out] =
            [[4096, hidden], [hidden, 2048]].map(|[n, k]| self.input(&[GROUPS, n, k]).transposed());
        let experts = Experts::new(w_in, w_out, Activation::SwiGlu);
        let [ids, weights] = [DType::I32, DType::F32].map(|it| self.of(it, &[ROWS / 2, 2]));
        Moe::new(self.input(&[ROWS / 2, hidden]), &experts, ids, weights).unwrap()
    }

    fn forward(&self, layer: Moe<'static>) -> Planned {
        let y = self.output(&layer.result_shape());
        layer.forward(y, None, &self.options)
    }
}

fn odd_k(new: &Calls) -> Planned {
    new.linear([GROUPS, ROWS, 2052, 2048])
}

fn odd_n(new: &Calls) -> Planned {
    let weights = new.input(&[GROUPS, 2048, 2052]);
    new.finish(Product::ragged_rows(new.input(&[ROWS, 2048]), weights, new.groups(GROUPS)))
}

fn shifted_view(new: &Calls) -> Planned {
    let weights = new.input(&[GROUPS, 2048, 2048]);
    new.finish(Product::ragged_rows(new.shifted(&[ROWS, 2048], 4), weights, new.groups(GROUPS)))
}

fn odd_wgrad(new: &Calls) -> Planned {
    new.wgrad([GROUPS, ROWS, 2048, 2052])
}

fn one_shifted_weight(new: &Calls) -> Planned {
    let weight = |group| new.shifted(&[2048, 2048], if group == 7 { 2 } else { 0 });
    let weights = Vec::from_iter((0..GROUPS).map(weight));
    new.finish(Product::ragged_rows(new.input(&[ROWS, 2048]), weights, new.groups(GROUPS)))
}

fn odd_columns(new: &Calls) -> Planned {
    let (weights, x) = (new.input(&[GROUPS, 2048, 2048]), new.input(&[2048, ROWS + 1]));
    new.finish(Product::ragged_columns(weights, x, new.groups(GROUPS)))
}

fn odd_batch(new: &Calls) -> Planned {
    new.finish(Product::batched(new.input(&[GROUPS, 1024, 2052]), new.input(&[GROUPS, 2052, 2048])))
}

fn fp8_by_rows(new: &Calls) -> Planned {
    new.fp8(2048, new.of(DType::E4m3, &[GROUPS, 2048, 2048]))
}

fn fp8_odd_k(new: &Calls) -> Planned {
    new.fp8(2056, new.of(DType::E4m3, &[GROUPS, 2048, 2056]).transposed())
}

fn odd_moe(new: &Calls) -> Planned {
    new.forward(new.layer(1028))
}

fn odd_rank(new: &Calls) -> Planned {
    let [a, b] = [[12, 4096], [4096, 12]].map(|[n, k]| new.input(&[GROUPS, n, k]).transposed());
    let (x, y) = (new.input(&[ROWS / 2, 4096]), new.output(&[ROWS / 2, 4096]));
    lora(x, [(y, a.into(), b.into())], &Segments::new(new.groups(GROUPS)), &new.options)
}

#[allow(unsafe_code)]
fn odd_dsd(new: &Calls) -> Planned {
    // SAFETY: no plan on it runs.
    let layout = unsafe { raw::block_layout(new.device, 1 << 39, [1, 64, 64], 64, 410) }?;
    let a = Sparse::new(new.input(&[410, 64, 64]), Box::leak(Box::new(layout)));
    dsd(a, new.input(&[4096, 4100]), new.output(&[4096, 4100]), &new.options)
}

/// Each GEMM's kernel, and why it has that.
fn gemms(plan: &Plan) -> Vec<crate::Explanation> {
    let steps = plan.explain_steps().into_iter();
    Vec::from_iter(steps.filter(|it| it.kernel.operation != Operation::Aux))
}

fn is_tuned(plan: &Plan) -> bool {
    gemms(plan).iter().all(|it| it.kernel.is_tuned && !it.is_fallback)
}

fn reasons(plan: &Plan) -> String {
    let each = gemms(plan).into_iter().map(|it| format!("{}: {}", it.kernel.name, it.reason));
    Vec::from_iter(each).join("\n")
}

#[rstest]
#[case::odd_k(odd_k, "the left operand (row-major) and the right operand (column-major)")]
#[case::odd_n(odd_n, "repacks the right operand")]
#[case::shifted_view(shifted_view, "repacks the left operand (row-major), in 134217728 bytes")]
#[case::odd_wgrad(odd_wgrad, "repacks the right operand (row-major)")]
#[case::one_shifted_weight(one_shifted_weight, "repacks 1 of the 32 matrices of the right operand")]
#[case::odd_columns(odd_columns, "repacks the left operand")]
#[case::odd_batch(odd_batch, "repacks the left operand")]
#[case::fp8_by_rows(fp8_by_rows, "repacks the right operand (column-major), in 134217728 bytes")]
#[case::fp8_odd_k(fp8_odd_k, "the left operand (row-major) and the right operand (column-major)")]
#[case::odd_moe(odd_moe, "the right operand (column-major)")]
#[case::odd_rank(odd_rank, "the right operand")]
#[case::odd_dsd(odd_dsd, "repacks the right operand")]
#[ignore = "it needs the card's kernels, which ci/test.sh builds"]
fn an_awkward_input_is_repacked_for_a_tuned_kernel(
    #[case] call: fn(&Calls) -> Planned,
    #[case] words: &str,
    #[values(H100, MI300X)] card: Card,
) {
    let plan = call(&Calls::on(card)).unwrap();
    assert!(is_tuned(&plan) && reasons(&plan).contains(words), "{}", reasons(&plan));
    assert!(plan.copies_bytes <= BOUND);
}

#[rstest]
#[ignore = "it needs the card's kernels, which ci/test.sh builds"]
fn one_odd_product_leaves_the_others_their_tuned_kernel(#[values(H100, MI300X)] card: Card) {
    let new = Calls::on(card);
    let shapes = [[4, 12, 8]].into_iter().chain([[2048, 4096, 2048]; 16]);
    let (a, b) = shapes.map(|[m, k, n]| (new.input(&[m, k]), new.input(&[k, n]))).unzip();
    let plan = new.finish(Product::list(a, b)).unwrap();
    let first = plan.explain();
    assert!(first.kernel.is_tuned && first.problem.contains("a list of 16"), "{first}");
    assert_eq!((plan.launches(), plan.copies_bytes), (2, 0));
}

#[rstest]
#[case::many_rows(|new: &Calls| new.linear([8, 1 << 20, 4100, 4096]))]
#[case::many_weights(|new: &Calls| new.linear([128, 1 << 15, 2052, 8192]))]
#[case::one_wide_matrix(|new: &Calls| new.linear([1, 8192, 7172, 129_280]))]
#[case::long_gradient(|new: &Calls| new.wgrad([64, 1 << 18, 4100, 2052]))]
#[ignore = "it needs the card's kernels, which ci/test.sh builds"]
fn large_operands_are_repacked_in_parts(
    #[case] call: fn(&Calls) -> Planned,
    #[values(H100, MI300X)] card: Card,
) {
    let plan = call(&Calls::on(card)).unwrap();
    assert!(is_tuned(&plan) && reasons(&plan).contains("parts use in turn"), "{}", plan.explain());
    assert!(plan.copies_bytes <= BOUND, "{}", plan.explain());
}

#[rstest]
#[ignore = "it needs the card's kernels, which ci/test.sh builds"]
fn nothing_is_repacked_that_is_aligned_tiny_or_forced(#[values(H100, MI300X)] card: Card) {
    let mut new = Calls::on(card);
    let tiny = new.linear([2, 8, 12, 8]).unwrap();
    assert!(tiny.explain().is_fallback);
    let aligned = new.linear([GROUPS, ROWS, 2048, 2048]).unwrap();
    new.options.kernel = Some(tiny.kernel().name.clone());
    assert_eq!([tiny, aligned, odd_k(&new).unwrap()].map(|plan| plan.launches()), [1; 3]);
}

#[rstest]
#[ignore = "it needs the card's kernels, which ci/test.sh builds"]
fn with_batch_invariance_the_rows_do_not_decide(#[values(H100, MI300X)] card: Card) {
    let mut new = Calls::on(card);
    new.options.batch_invariant = true;
    let plans = [1, 300, 1 << 21].map(|rows| new.linear([GROUPS, rows, 2052, 2048]).unwrap());
    let mut kernels = Vec::from_iter(plans.iter().flat_map(gemms).map(|it| &it.kernel.name));
    kernels.dedup();
    assert!(kernels.len() == 1 && is_tuned(&plans[0]), "{kernels:?}");
}

#[rstest]
#[ignore = "it needs the card's kernels, which ci/test.sh builds"]
fn a_layer_repacks_within_its_limit_or_not_at_all(#[values(H100, MI300X)] card: Card) {
    let new = Calls::on(card);
    let within = |limit| {
        let plan = new.forward(new.layer(1028).with_workspace_limit(limit)).unwrap();
        assert!(plan.workspace_bytes() <= limit);
        plan
    };
    let usual = odd_moe(&new).unwrap();
    assert_eq!(reasons(&within(usual.workspace_bytes())), reasons(&usual));
    assert!(is_tuned(&within(usual.workspace_bytes() - usual.copies_bytes / 2)));
    // One expert's first matrix takes more.
    assert_eq!(within(8 << 20).copies_bytes, 0);
}
