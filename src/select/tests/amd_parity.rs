//! An MI300X and an MI355X run the benchmarks' cases as Hopper does: with tuned kernels alone, and in
//! nearly as few launches.

use std::cell::Cell;

use rstest::rstest;
use serde_json::{Value, json};

use super::amd::{MI300X, MI355X};
use super::layer::{Card, Layer, described, for_each_workload};
use super::nvidia::H100;
use crate::backend::{Backend, ck, cutlass};
use crate::ir::{BLOCK, BackendKind, Operation, dense_strides};
use crate::select::choose;
use crate::view::View;
use crate::{Activation, DType, Device, Experts, GroupWeights, Lora, Moe, MoeGradients, Operand};
use crate::{Options, Plan, QuantizedWeights, Result, Tensor, TensorMut};

const MOST_EXTRA_LAUNCHES: usize = 2;
const RANK: usize = 16;

/// A layer of bench/moe.json, for one count of tokens.
#[derive(Clone, Copy)]
struct Case<'a> {
    entry: &'a Value,
    tokens: usize,
    fp8: DType,
    adapters: Adapters,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Adapters {
    None,
    /// In f32, and as PEFT stores them.
    Trained,
    Bank,
}

/// Gives out tensors on addresses that are never read.
struct Tensors {
    device: Device,
    count: Cell<usize>,
}

impl Tensors {
    fn view(&self, dtype: DType, shape: &[usize]) -> View {
        self.count.set(self.count.get() + 1);
        View::new(self.device, self.count.get() << 36, dtype, shape, &dense_strides(shape)).unwrap()
    }

    fn input(&self, dtype: DType, shape: &[usize]) -> Tensor<'static> {
        Tensor::from_view(self.view(dtype, shape))
    }

    fn output(&self, dtype: DType, shape: &[usize]) -> TensorMut<'static> {
        TensorMut::from_view(self.view(dtype, shape))
    }
}

impl Case<'_> {
    fn number(self, key: &str) -> usize {
        self.entry[key].as_u64().unwrap() as usize
    }

    fn suite(&self) -> &str {
        self.entry["suite"].as_str().unwrap()
    }

    /// E, N and K of each GEMM's weights, as checkpoints store them.
    fn shapes(self) -> [[usize; 3]; 2] {
        let [experts, hidden, inner] =
            ["experts", "hidden", "intermediate"].map(|it| self.number(it));
        [[experts, 2 * inner, hidden], [experts, hidden, inner]]
    }

    fn weights(self, new: &Tensors, [e, n, k]: [usize; 3]) -> Result<GroupWeights<'static>> {
        let bytes = |per_byte: usize| new.input(DType::U8, &[e, n, k / per_byte]);
        let quantized = match self.suite() {
            "bf16" | "training" => {
                return Ok(new.input(DType::Bf16, &[e, n, k]).transposed().into());
            }
            "fp8" => return Ok(new.input(self.fp8, &[e, n, k]).transposed().into()),
            "mxfp4" => QuantizedWeights::mxfp4(bytes(2), bytes(32)),
            "nvfp4" => QuantizedWeights::nvfp4(bytes(2), bytes(16), new.input(DType::F32, &[e])),
            "int4" => {
                QuantizedWeights::int4(bytes(2), new.input(DType::Bf16, &[e, n, k / 64]), None)
            }
            "fp8-weights" => {
                QuantizedWeights::fp8(new.input(self.fp8, &[e, n, k]), block_scales(new, [e, n, k]))
            }
            suite => panic!("bench/moe.json has the new suite {suite}"),
        };
        Ok(quantized?.into())
    }

    fn layer(self, new: &Tensors) -> Result<Moe<'static>> {
        let [first, second] = self.shapes();
        let is_gpt_oss = self.entry["activation"] == "gpt_oss";
        let gpt_oss = Activation::GptOss { alpha: 1.702, limit: 7.0 };
        let activation = if is_gpt_oss { gpt_oss } else { Activation::SwiGlu };
        let mut experts =
            Experts::new(self.weights(new, first)?, self.weights(new, second)?, activation);
        if is_gpt_oss {
            let bias = |shape: [usize; 3]| new.input(DType::Bf16, &shape[..2]);
            experts = experts.bias_in(bias(first)).bias_out(bias(second));
        }
        if self.suite() == "fp8" {
            let [of_in, of_out] = [first, second].map(|it| block_scales(new, it).transposed());
            experts = experts.block_scales(of_in, of_out);
        }
        let slots = [self.tokens, self.number("top_k")];
        let x = new.input(DType::Bf16, &[self.tokens, first[2]]);
        Moe::new(x, &experts, new.input(DType::I32, &slots), new.input(DType::F32, &slots))?
            .with_lora(&self.lora(new))
    }

    fn trained_factors(self) -> [[[usize; 2]; 2]; 2] {
        self.shapes().map(|[e, n, k]| [[e * RANK, k], [n, RANK * e]])
    }

    fn lora(self, new: &Tensors) -> Lora<'static> {
        let (lora, [[a_in, b_in], [a_out, b_out]]) = match self.adapters {
            Adapters::None => return Lora::default(),
            Adapters::Trained => {
                let factor = |shape: [usize; 2]| new.input(DType::F32, &shape);
                (Lora::default(), self.trained_factors().map(|pair| pair.map(factor)))
            }
            Adapters::Bank => {
                let factor = |shape: [usize; 4]| new.input(DType::Bf16, &shape).transposed();
                let pair = |[e, n, k]: [usize; 3]| [[4, e, RANK, k], [4, e, n, RANK]].map(factor);
                (
                    Lora::default().ids(new.input(DType::I32, &[self.tokens])),
                    self.shapes().map(pair),
                )
            }
        };
        lora.factors_in(a_in, b_in, 2.0).factors_out(a_out, b_out, 2.0)
    }

    /// Those of inference, and of a training step for that suite or for its adapters.
    fn plans(self, device: Device) -> Result<Vec<(&'static str, Vec<Plan<'static>>)>> {
        let (new, options) = (&Tensors { device, count: Cell::new(0) }, &Options::default());
        let layer = self.layer(new)?;
        let (of_y, of_saved) = (layer.result_shape(), layer.saved_shape());
        let forward = |saved| layer.clone().forward(new.output(DType::Bf16, &of_y), saved, options);
        let mut plans = vec![("inference", vec![forward(None)?])];
        let trains_weights = self.suite() == "training" && self.adapters == Adapters::None;
        if trains_weights || self.adapters == Adapters::Trained {
            let [w_in, w_out] = self.shapes().map(|it| {
                trains_weights.then(|| Operand::One(new.output(DType::Bf16, &it).transposed()))
            });
            let factor =
                |shape: [usize; 2]| (!trains_weights).then(|| new.output(DType::F32, &shape));
            let [lora_in, lora_out] = self.trained_factors().map(|pair| pair.map(factor));
            let gradients = MoeGradients {
                x: Some(new.output(DType::Bf16, &of_y)),
                expert_weights: Some(new.output(DType::F32, &[self.tokens, self.number("top_k")])),
                w_in,
                w_out,
                lora_in,
                lora_out,
                ..MoeGradients::default()
            };
            let [dy, saved] = [&of_y[..], &of_saved].map(|it| new.input(DType::Bf16, it));
            let backward = layer.clone().backward(dy, saved, gradients, options)?;
            plans.push((
                "training",
                vec![forward(Some(new.output(DType::Bf16, &of_saved)))?, backward],
            ));
        }
        Ok(plans)
    }
}

fn block_scales(new: &Tensors, [e, n, k]: [usize; 3]) -> Tensor<'static> {
    new.input(DType::F32, &[e, n.div_ceil(BLOCK), k.div_ceil(BLOCK)])
}

fn for_each_case(mut visit: impl FnMut(Case<'_>)) {
    let entries: Vec<Value> =
        serde_json::from_str(include_str!("../../../bench/moe.json")).unwrap();
    for entry in &entries {
        for tokens in entry["tokens"].as_array().unwrap() {
            let tokens = tokens.as_u64().unwrap() as usize;
            for adapters in [Adapters::None, Adapters::Trained, Adapters::Bank] {
                visit(Case { entry, tokens, fp8: DType::E4m3, adapters });
            }
        }
    }
}

fn amd(card: Card) -> Device {
    Device::imagined(BackendKind::Ck, ck::SHIM.as_ref().unwrap(), described(card))
}

/// The GEMMs that have a fallback kernel.
fn fallbacks(plans: &[Plan]) -> Vec<String> {
    let steps = plans.iter().flat_map(Plan::explain_steps);
    let slow = steps.filter(|it| it.kernel.operation != Operation::Aux && !it.kernel.is_tuned);
    slow.map(|it| format!("{} for {}", it.kernel.name, it.problem)).collect()
}

fn launches(plans: &[Plan]) -> usize {
    plans.iter().map(Plan::launches).sum()
}

#[rstest]
#[case::ocp_on_MI300X(MI300X, DType::E4m3)]
#[case::fnuz_on_MI300X(MI300X, DType::E4m3Fnuz)]
#[case::ocp_on_MI355X(MI355X, DType::E4m3)]
#[allow(non_snake_case)]
#[ignore = "it needs the card's kernels and Hopper's, which ci/test.sh --full builds"]
fn each_layer_has_tuned_kernels_and_few_more_launches_than_on_hopper(
    #[case] card: Card,
    #[case] fp8: DType,
) {
    let shim = cutlass::SHIM.as_ref().unwrap();
    let (hopper, device) =
        (Device::imagined(BackendKind::Cutlass, shim, described(H100)), amd(card));
    let mut faults = Vec::new();
    for_each_case(|case| {
        let ours = Case { fp8, ..case }.plans(device).unwrap();
        for ((pass, ours), (_, theirs)) in ours.into_iter().zip(case.plans(hopper).unwrap()) {
            let Case { entry, tokens, adapters, .. } = case;
            let name =
                format!("{} {}, {pass} of {tokens}, {adapters:?}", case.suite(), entry["name"]);
            faults.extend(fallbacks(&ours).iter().map(|fault| format!("{name}: {fault}")));
            let [ours, theirs] = [ours, theirs].map(|plans| launches(&plans));
            // Each factor's gradient may be split among a GPU's SMs, as its estimate decides.
            let is_comparable = pass == "inference" || adapters != Adapters::Trained;
            if is_comparable && ours > theirs + MOST_EXTRA_LAUNCHES {
                faults.push(format!("{name}: {ours} launches, and {theirs} on Hopper"));
            }
        }
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[rstest]
#[ignore = "it needs every AMD kernel, which ci/test.sh --full builds"]
fn each_workload_has_tuned_kernels(#[values(MI300X, MI355X)] card: Card) {
    let kernels = ck::SHIM.as_ref().unwrap().kernels();
    for_each_workload(|_, layer: Layer| {
        for gemm in layer.passes() {
            let kernel = &kernels[choose(kernels, &gemm, &described(card), |_| true).unwrap()];
            assert!(kernel.is_tuned, "{} for {gemm}", kernel.name);
        }
    });
}

/// AMD's GEMMs gather with offsets of 32 bits, so beyond those a launch of its own must do it.
#[rstest]
#[case::one_gib_on_MI300X(1 << 17, false)]
#[case::two_gib_on_MI300X(1 << 18, true)]
#[allow(non_snake_case)]
#[ignore = "it needs gfx942's kernels"]
fn too_many_tokens_are_gathered_apart(#[case] tokens: usize, #[case] is_apart: bool) {
    let entry = &json!({
        "suite": "training", "hidden": 4096, "intermediate": 256, "experts": 64, "top_k": 2,
    });
    let case = Case { entry, tokens, fp8: DType::E4m3, adapters: Adapters::None };
    let (_, training) = case.plans(amd(MI300X)).unwrap().pop().unwrap();
    let steps = Vec::from_iter(training.iter().flat_map(Plan::explain_steps));
    let gathers = steps.iter().any(|step| step.kernel.always_gathers());
    assert_eq!(gathers, !is_apart, "{steps:#?}");
}
