//! What expert layers, FP8 GEMMs and quantising refuse. Results are the conformance suite's
//! business.
#![allow(unsafe_code)]

use groupmm::DType::{self, Bf16, E4m3, E4m3Fnuz, F16, F32, I32, U8};
use groupmm::{Activation, Device, Experts, Groups, Moe, MoeGradients, Options, Product, Result};
use groupmm::{Routing, Scaling, Tensor, TensorMut, quantize_fp8, raw};
use rstest::rstest;

/// A tensor's name, its type and its shape.
type Entry = (&'static str, DType, &'static [usize]);

/// Dense tensors for calls that are planned and never run.
struct Tensors {
    /// The first of each name counts.
    entries: Vec<Entry>,
    memory: Vec<u64>,
    /// These two begin at one address.
    aliases: [&'static str; 2],
}

impl Tensors {
    const WORDS_EACH: usize = 1 << 15;

    fn new(changes: &[Entry], valid: &[Entry]) -> Self {
        let entries = [changes, valid].concat();
        Self { memory: vec![0; entries.len() * Self::WORDS_EACH], entries, aliases: [""; 2] }
    }

    fn index(&self, name: &str) -> Option<usize> {
        self.entries.iter().position(|entry| entry.0 == name)
    }

    fn parts(&self, name: &str) -> (usize, DType, &[usize], Vec<usize>) {
        let owner = if name == self.aliases[0] { self.aliases[1] } else { name };
        let words = &self.memory[self.index(owner).unwrap() * Self::WORDS_EACH..];
        let (_, dtype, shape) = self.entries[self.index(name).unwrap()];
        let strides = (1..=shape.len()).map(|next| shape[next..].iter().product()).collect();
        (words.as_ptr().expose_provenance(), dtype, shape, strides)
    }

    fn input(&self, name: &str) -> Tensor<'_> {
        let (address, dtype, shape, strides) = self.parts(name);
        // SAFETY: it lies in `memory`, which it borrows.
        unsafe { raw::tensor(Device::cpu(), address, dtype, shape, &strides) }.unwrap()
    }

    fn output(&self, name: &str) -> TensorMut<'_> {
        let (address, dtype, shape, strides) = self.parts(name);
        // SAFETY: likewise, and no plan runs to write it.
        unsafe { raw::tensor_mut(Device::cpu(), address, dtype, shape, &strides) }.unwrap()
    }

    fn plan_gemm(&self, scaling: Scaling) -> Result<()> {
        let [a, b] = [["a", "scale_a"], ["b", "scale_b"]]
            .map(|[operand, scale]| (self.input(operand), self.input(scale)));
        Product::fp8(a, b, Groups::sizes(&[1, 2]), scaling)?
            .plan(self.output("out"), &Options::default())
            .map(drop)
    }

    fn plan_quantising(&self) -> Result<()> {
        let outputs = (self.output("out"), self.output("scales"));
        quantize_fp8(self.input("x"), outputs, Scaling::Block, &Options::default()).map(drop)
    }

    fn moe(&self, activation: Activation) -> Result<Moe<'_>> {
        let mut experts = Experts::new(self.input("w_in"), self.input("w_out"), activation)
            .bias_in(self.input("bias_in"))
            .bias_out(self.input("bias_out"));
        if self.index("scale_in").is_some() {
            experts = experts.block_scales(self.input("scale_in"), self.input("scale_out"));
        }
        Moe::new(self.input("x"), &experts, self.input("expert_ids"), self.input("expert_weights"))
    }

    fn plan_forward(&self, saves: bool, options: &Options) -> Result<()> {
        let saved = saves.then(|| self.output("saved"));
        self.moe(Activation::SwiGlu)?.forward(self.output("y"), saved, options).map(drop)
    }

    fn plan_backward(&self) -> Result<()> {
        let mut gradients = MoeGradients::default();
        gradients.x = Some(self.output("dx"));
        gradients.expert_weights = Some(self.output("d_expert_weights"));
        gradients.w_in = Some(self.output("dw_in").into());
        gradients.w_out = Some(self.output("dw_out").into());
        gradients.bias_in = Some(self.output("d_bias_in"));
        let (dy, saved) = (self.input("dy"), self.input("saved"));
        self.moe(Activation::SwiGlu)?.backward(dy, saved, gradients, &Options::default()).map(drop)
    }

    fn plan_training(&self) -> Result<()> {
        self.plan_forward(true, &Options::default()).and_then(|()| self.plan_backward())
    }
}

const GEMM: &[Entry] = &[
    ("a", E4m3, &[3, 200]),
    ("b", E4m3, &[2, 200, 300]),
    ("scale_a", F32, &[3, 2]),
    ("scale_b", F32, &[2, 2, 3]),
    ("out", Bf16, &[3, 300]),
];

const QUANTISING: &[Entry] =
    &[("x", F16, &[3, 200]), ("out", E4m3, &[3, 200]), ("scales", F32, &[3, 2])];

/// Three tokens of width 8 with two slots each, and four experts with activations of width 5.
const LAYER: &[Entry] = &[
    ("x", Bf16, &[3, 8]),
    ("w_in", Bf16, &[4, 8, 10]),
    ("w_out", Bf16, &[4, 5, 8]),
    ("bias_in", Bf16, &[4, 10]),
    ("bias_out", F32, &[4, 8]),
    ("expert_ids", I32, &[3, 2]),
    ("expert_weights", F32, &[3, 2]),
    ("y", Bf16, &[3, 8]),
    ("saved", Bf16, &[6, 10]),
    ("dy", Bf16, &[3, 8]),
    ("dx", Bf16, &[3, 8]),
    ("d_expert_weights", F32, &[3, 2]),
    ("dw_in", F32, &[4, 8, 10]),
    ("dw_out", Bf16, &[4, 5, 8]),
    ("d_bias_in", F32, &[4, 10]),
];

const FP8_WEIGHTS: &[Entry] = &[
    ("w_in", E4m3, &[4, 8, 10]),
    ("w_out", E4m3, &[4, 5, 8]),
    ("scale_in", F32, &[4, 1, 1]),
    ("scale_out", F32, &[4, 1, 1]),
];

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("it is refused").to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn the_calls_that_other_tests_corrupt_are_valid() -> Result<()> {
    Tensors::new(&[], GEMM).plan_gemm(Scaling::Block)?;
    Tensors::new(&[], QUANTISING).plan_quantising()?;
    Tensors::new(&[], LAYER).plan_training()?;
    Tensors::new(FP8_WEIGHTS, LAYER).plan_forward(false, &Options::default())
}

#[rstest]
#[case(Scaling::Tensor, &[3], &[2], "`scale_a` has shape [3], but tensor scaling needs []")]
#[case(Scaling::Tensor, &[], &[1], "`scale_b` has shape [1], but tensor scaling needs [2]")]
#[case(Scaling::Row, &[3, 1], &[2, 300], "`scale_a` has shape [3, 1], but row scaling needs [3]")]
#[case(Scaling::Row, &[3], &[2, 200], "but row scaling needs [2, 300]")]
#[case(Scaling::Block, &[3, 1], &[2, 2, 3], "but block scaling needs [3, 2]")]
#[case(Scaling::Block, &[3, 2], &[2, 3, 2], "but block scaling needs [2, 2, 3]")]
fn scales_of_the_wrong_shape_get_the_right_one(
    #[case] scaling: Scaling,
    #[case] of_a: &'static [usize],
    #[case] of_b: &'static [usize],
    #[case] cause: &str,
) {
    let tensors = Tensors::new(&[("scale_a", F32, of_a), ("scale_b", F32, of_b)], GEMM);
    assert_refused(tensors.plan_gemm(scaling), cause);
}

#[rstest]
#[case(("b", E4m3Fnuz, &[2, 200, 300][..]), "`b` is e4m3fnuz, but it must match `a`, which is e4m3")]
#[case(("a", Bf16, &[3, 200][..]), "`a` is bf16, but it must be e4m3 or e4m3fnuz")]
#[case(("b", U8, &[2, 200, 300][..]), "`b` is u8, but MXFP4")]
#[case(("scale_a", Bf16, &[3, 2][..]), "`scale_a` is bf16, but it must be f32")]
#[case(("out", E4m3, &[3, 300][..]), "`out` is e4m3, but it must be bf16, f16 or f32")]
fn an_fp8_gemm_names_a_wrong_type(#[case] change: Entry, #[case] cause: &str) {
    assert_refused(Tensors::new(&[change], GEMM).plan_gemm(Scaling::Block), cause);
}

#[test]
fn fp8_without_scales_is_refused() {
    let tensors = Tensors::new(&[], GEMM);
    let (a, b) = (tensors.input("a"), tensors.input("b"));
    assert_refused(Product::ragged_rows(a, b, Groups::sizes(&[1, 2])), "needs its scales");
}

#[rstest]
#[case(("scales", F32, &[3][..]), "`scales` has shape [3], but block scaling needs [3, 2]")]
#[case(("out", E4m3, &[200, 3][..]), "`out` has shape [200, 3], but the result is [3, 200]")]
#[case(("out", F16, &[3, 200][..]), "`out` is f16, but it must be e4m3 or e4m3fnuz")]
#[case(("x", F16, &[600][..]), "`x` has shape [600], but must be 2-D")]
fn quantising_names_a_wrong_tensor(#[case] change: Entry, #[case] cause: &str) {
    assert_refused(Tensors::new(&[change], QUANTISING).plan_quantising(), cause);
}

#[rstest]
#[case(("x", Bf16, &[3, 7][..]), "`x` has 7 columns, but `w_in` has 8 rows")]
#[case(("w_in", Bf16, &[4, 10, 8][..]), "did you mean to transpose `w_in`?")]
#[case(("w_in", Bf16, &[4, 8, 9][..]), "`w_in` has 9 columns, but a gate needs an even number")]
#[case(("w_in", U8, &[4, 8, 5][..]), "`w_in` is u8, but MXFP4")]
#[case(("w_in", E4m3, &[4, 8, 10][..]), "FP8 weights need their block scales")]
#[case(("w_out", Bf16, &[3, 5, 8][..]), "`w_in` has 4 experts, but `w_out` has 3")]
#[case(("w_out", Bf16, &[4, 10, 8][..]), "is 10 x 8, but must be 5 x 8")]
#[case(("w_out", F16, &[4, 5, 8][..]), "`w_out` is f16, but it must match `x`, which is bf16")]
#[case(("bias_in", Bf16, &[4, 5][..]), "`bias_in` has shape [4, 5], but must be [4, 10]")]
#[case(("expert_ids", I32, &[2, 2][..]), "`expert_ids` has shape [2, 2], but must be [3, 2]")]
#[case(("expert_ids", F32, &[3, 2][..]), "`expert_ids` is f32, but it must be i32 or i64")]
#[case(("expert_weights", F32, &[3, 1][..]), "has shape [3, 1], but must be [3, 2]")]
#[case(("y", F16, &[3, 8][..]), "`y` is f16, but it must be bf16 or f32")]
#[case(("saved", Bf16, &[3, 10][..]), "`saved` has shape [3, 10], but must be [6, 10]")]
#[case(("dy", F32, &[3, 8][..]), "`dy` is f32, but it must be bf16")]
#[case(("dw_in", F32, &[4, 10, 8][..]), "`dw_in` must have shape [8, 10] for each of 4 experts")]
#[case(("d_bias_in", F32, &[3, 10][..]), "for each of 4 experts, but has [10] for 3")]
fn a_layer_names_a_wrong_tensor(#[case] change: Entry, #[case] cause: &str) {
    assert_refused(Tensors::new(&[change], LAYER).plan_training(), cause);
}

#[rstest]
#[case(("w_out", E4m3Fnuz, &[4, 5, 8][..]), "`w_out` is e4m3fnuz, but it must match `w_in`")]
#[case(("w_out", Bf16, &[4, 5, 8][..]), "`w_out` is bf16, but it must be e4m3 or e4m3fnuz")]
#[case(("scale_out", F32, &[3][..]), "`scale_out` has shape [3], but block scaling needs [4, 1, 1]")]
#[case(("scale_out", F32, &[4, 2][..]), "each channel needs [4, 8], and one for each expert [4]")]
#[case(("scale_in", F32, &[4, 2, 1][..]), "([4, 1, 2] with gates and ups apart) for blocks of 128")]
#[case(("scale_in", I32, &[4][..]), "`scale_in` is i32, but it must be f32, bf16, f16 or e8m0")]
fn a_layer_names_wrong_fp8_weights(#[case] change: Entry, #[case] cause: &str) {
    let tensors = Tensors::new(&[&[change], FP8_WEIGHTS].concat(), LAYER);
    assert_refused(tensors.plan_forward(false, &Options::default()), cause);
}

#[test]
fn fp8_weights_train_but_get_no_gradient() {
    let tensors = Tensors::new(FP8_WEIGHTS, LAYER);
    tensors.plan_forward(true, &Options::default()).unwrap();
    assert_refused(tensors.plan_backward(), "`dw_in` is wanted, but `w_in` is quantised");
}

#[test]
fn a_form_of_layer_refuses_what_it_lacks() -> Result<()> {
    let (tensors, options) = (Tensors::new(&[("map", I32, &[9])], LAYER), &Options::default());
    let experts = Experts::new(tensors.input("w_in"), tensors.input("w_out"), Activation::SwiGlu);
    let sorted = Moe::sorted(tensors.input("x"), &experts, Groups::sizes(&[1, 0, 2, 0]))?;
    assert_refused(sorted.clone().unsummed(), "an unsummed result needs `expert_ids`");
    assert_refused(sorted.with_expert_map(tensors.input("map")), "`expert_map` needs `expert_ids`");

    let unweighted = Moe::unweighted(tensors.input("x"), &experts, tensors.input("expert_ids"))?;
    let y = unweighted.clone().unsummed()?.forward(tensors.output("y"), None, options);
    assert_refused(y, "`y` has shape [3, 8], but must be [3, 2, 8]");
    let mut gradients = MoeGradients::default();
    gradients.expert_weights = Some(tensors.output("d_expert_weights"));
    let plan = unweighted.backward(tensors.input("dy"), tensors.input("saved"), gradients, options);
    assert_refused(plan, "the layer has no `expert_weights`");
    Ok(())
}

/// The tables and the rows of `LAYER`.
const ROUTING: &[Entry] =
    &[("offs", I32, &[4]), ("row_of_slot", I32, &[3, 2]), ("rows", Bf16, &[6, 8])];

#[rstest]
#[case(("offs", DType::I64, &[4][..]), "`offs` is i64, but it must be i32")]
#[case(("offs", I32, &[2, 2][..]), "`offs` has shape [2, 2], but must be 1-D")]
#[case(("row_of_slot", I32, &[6][..]), "`row_of_slot` has shape [6], but must be [3, 2]")]
#[case(("x", Bf16, &[2, 8][..]), "`tokens` has shape [2, 8], but must be [3, 8]")]
#[case(("rows", F16, &[6, 8][..]), "`rows` is f16, but it must be bf16 or f32")]
#[case(("y", Bf16, &[3, 7][..]), "`tokens` has shape [3, 7], but must be [3, 8]")]
fn a_routing_names_a_wrong_tensor(#[case] change: Entry, #[case] cause: &str) {
    let (it, options) = (Tensors::new(&[&[change], ROUTING].concat(), LAYER), &Options::default());
    let steps = || {
        let tables = (it.output("offs"), it.output("row_of_slot"));
        Routing::sort(it.input("expert_ids"), None, tables, None, options)?;
        let routing = Routing::new(it.input("offs"), it.input("row_of_slot"))?;
        routing.clone().gather(it.input("x"), it.output("rows"), options)?;
        routing.combine(it.input("rows"), it.output("y"), options)
    };
    assert_refused(steps(), cause);
}

#[test]
fn a_layer_names_a_wrong_setting() {
    let tensors = Tensors::new(&[], LAYER);
    let [mut scaled, mut adding] = [(); 2].map(|()| Options::default());
    (scaled.alpha, adding.accumulate) = (2.0, true);
    assert_refused(tensors.plan_forward(false, &scaled), "`alpha` is 2");
    assert_refused(tensors.plan_forward(false, &adding), "`accumulate` is set");
    let gate = |alpha, limit| tensors.moe(Activation::GptOss { alpha, limit });
    assert_refused(gate(f32::INFINITY, 7.0), "`alpha` is inf");
    assert_refused(gate(1.702, f32::NAN), "`limit` is NaN");
}

#[rstest]
#[case(Activation::named("swish"), r#"is "swish", but must be one of "swiglu", "geglu""#)]
#[case(Activation::named("swiglu_step"), r#""swiglu_step" needs `gate_limit`"#)]
#[case(Activation::named("swiglu_softcap").up_softcap(2.0), "needs `gate_softcap`")]
#[case(Activation::named("swiglu_softcap").gate_softcap(0.0), "`gate_softcap` is 0.0")]
#[case(Activation::named("swiglu_softcap").gate_softcap(f32::INFINITY), "`gate_softcap` is inf")]
#[case(Activation::SwiGlu.up_softcap(2.0), r#"does not take it; it is for "swiglu_softcap""#)]
#[case(Activation::GeGlu.gate_limit(2.0), r#"`gate_limit` is 2, but "geglu" does not take it"#)]
fn a_gate_uses_a_parameter_or_refuses_it(#[case] activation: Activation, #[case] cause: &str) {
    assert_refused(Tensors::new(&[], LAYER).moe(activation), cause);
}

#[rstest]
#[case(LAYER, ["y", "x"], Tensors::plan_training)]
#[case(LAYER, ["saved", "y"], Tensors::plan_training)]
#[case(LAYER, ["y", "expert_ids"], Tensors::plan_training)]
#[case(LAYER, ["dx", "dy"], Tensors::plan_training)]
#[case(LAYER, ["dw_out", "saved"], Tensors::plan_training)]
#[case(LAYER, ["d_bias_in", "dw_in"], Tensors::plan_training)]
#[case(QUANTISING, ["out", "x"], Tensors::plan_quantising)]
#[case(QUANTISING, ["scales", "out"], Tensors::plan_quantising)]
#[case(GEMM, ["out", "scale_b"], |tensors: &Tensors| tensors.plan_gemm(Scaling::Block))]
fn an_output_overlaps_nothing(
    #[case] valid: &[Entry],
    #[case] aliases: [&'static str; 2],
    #[case] plan: fn(&Tensors) -> Result<()>,
) {
    let tensors = Tensors { aliases, ..Tensors::new(&[], valid) };
    for word in aliases.into_iter().chain(["overlap"]) {
        assert_refused(plan(&tensors), word);
    }
}
