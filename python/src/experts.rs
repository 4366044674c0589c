//! `moe` and `quantize_fp8`, from Python's arguments to their launch.

use groupmm::{Activation, DType, Experts, Moe, MoeGradients, Operand, Options, Scaling};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::call::{convert, given, launch, number, options, output_dtype};
use crate::raise;
use crate::tensors::{Held, Name, Object, Torch, map_each};

/// `Layer` of `groupmm/torch/_moe_call.py`.
#[derive(FromPyObject)]
pub struct Layer<'py>(
    /// x, expert_weights, w_in, w_out, bias_in and bias_out: all that have gradients.
    [Object<'py>; 6],
    /// expert_ids, scale_in and scale_out.
    [Object<'py>; 3],
    /// The activation's name, its alpha and its limit.
    [Object<'py>; 3],
    /// `out_dtype`.
    Object<'py>,
    /// `Settings`.
    [Object<'py>; 7],
);

fn pick<T: Copy>(name: &str, value: &Object<'_>, known: &[(&str, T)]) -> PyResult<T> {
    let word: String = convert(name, value, "a string")?;
    let found = known.iter().find(|(known, _)| *known == word);
    found.map(|&(_, meaning)| meaning).ok_or_else(|| {
        let words = Vec::from_iter(known.iter().map(|(known, _)| format!("{known:?}"))).join(", ");
        PyValueError::new_err(format!("`{name}` is {word:?}, but must be one of {words}"))
    })
}

pub fn scaling(name: &Object<'_>) -> PyResult<Scaling> {
    let known = [("tensor", Scaling::Tensor), ("row", Scaling::Row), ("block", Scaling::Block)];
    pick("scaling", name, &known)
}

fn activation([name, alpha, limit]: &[Object<'_>; 3]) -> PyResult<Activation> {
    let alpha = given(alpha).map_or(Ok(1.702), |alpha| number("gate_alpha", alpha))?;
    let limit = given(limit).map_or(Ok(7.0), |limit| number("gate_limit", limit))?;
    let known = [
        ("swiglu", Activation::SwiGlu),
        ("geglu", Activation::GeGlu),
        ("geglu_tanh", Activation::GeGluTanh),
        ("gpt_oss", Activation::GptOss { alpha, limit }),
        ("silu", Activation::Silu),
        ("gelu", Activation::Gelu),
        ("gelu_tanh", Activation::GeluTanh),
        ("relu", Activation::Relu),
        ("relu2", Activation::Relu2),
    ];
    pick("activation", name, &known)
}

fn optional<'py>(name: &'static str, object: &Object<'py>) -> PyResult<Option<Held<'py>>> {
    given(object)
        .map(|object| Torch::get(object.py())?.tensor(Name(name, None), object))
        .transpose()
}

/// Lends the checked layer, with `x`, to `finish`.
fn with_layer<'py, R>(
    Layer(inputs, [ids, scale_in, scale_out], gate, _, settings): &Layer<'py>,
    finish: impl FnOnce(Moe<'_>, &Options, &Held<'py>) -> PyResult<R>,
) -> PyResult<R> {
    let [x, weights, w_in, w_out, bias_in, bias_out] = inputs;
    let torch = Torch::get(x.py())?;
    let tensor = |name, object| torch.tensor(Name(name, None), object);
    let (x, ids) = (tensor("x", x)?, tensor("expert_ids", ids)?);
    let weights = tensor("expert_weights", weights)?;
    let (w_in, w_out) = (torch.operand("w_in", w_in)?, torch.operand("w_out", w_out)?);
    let (bias_in, bias_out) = (optional("bias_in", bias_in)?, optional("bias_out", bias_out)?);
    let scales = (optional("scale_in", scale_in)?, optional("scale_out", scale_out)?);

    let (w_in, w_out) = (map_each(&w_in, Held::input)?, map_each(&w_out, Held::input)?);
    let mut experts = Experts::new(w_in, w_out, activation(gate)?);
    if let Some(bias) = &bias_in {
        experts = experts.bias_in(bias.input()?);
    }
    if let Some(bias) = &bias_out {
        experts = experts.bias_out(bias.input()?);
    }
    experts = match &scales {
        (Some(first), Some(second)) => experts.block_scales(first.input()?, second.input()?),
        (None, None) => experts,
        _ => return Err(PyValueError::new_err("pass both `scale_in` and `scale_out`, or neither")),
    };
    let layer = Moe::new(x.input()?, &experts, ids.input()?, weights.input()?).map_err(raise)?;
    finish(layer, &options(torch, settings, Some(&x), &x.object)?, &x)
}

/// Returns the result, and if it `saves`, what the backward pass needs.
#[pyfunction]
pub fn moe<'py>(call: Layer<'py>, saves: bool) -> PyResult<(Object<'py>, Option<Object<'py>>)> {
    with_layer(&call, |layer, options, x| {
        let torch = Torch::get(x.object.py())?;
        let dtype = output_dtype(torch, &call.3, Some(x))?.unwrap_or(x.dtype);
        let y = torch.empty(x, x.shape(), dtype)?;
        let saved = saves.then(|| torch.empty(x, &layer.saved_shape(), x.dtype)).transpose()?;
        let plan =
            layer.forward(y.output()?, saved.as_ref().map(Held::output).transpose()?, options);
        launch(plan.map_err(raise)?, x)?;
        Ok((y.object, saved.map(|saved| saved.object)))
    })
}

/// `gradients` has a place, or None, for each of the layer's first six inputs.
#[pyfunction]
pub fn moe_backward<'py>(
    call: Layer<'py>,
    given_tensors: [Object<'py>; 2],
    gradients: [Object<'py>; 6],
) -> PyResult<()> {
    let [dy, saved] = given_tensors;
    let torch = Torch::get(dy.py())?;
    let (dy, saved) =
        (torch.tensor(Name("dy", None), &dy)?, torch.tensor(Name("saved", None), &saved)?);
    let read = |object| given(object).map(|object| torch.operand("gradient", object)).transpose();
    let held = gradients.iter().map(read).collect::<PyResult<Vec<_>>>()?;
    let stacked =
        |index: usize| held[index].as_ref().map(|g| map_each(g, Held::output)).transpose();
    let one = |index| match &held[index] {
        Some(Operand::One(gradient)) => Held::output(gradient).map(Some),
        _ => Ok(None),
    };
    with_layer(&call, |layer, options, x| {
        let mut wanted = MoeGradients::default();
        (wanted.x, wanted.expert_weights) = (one(0)?, one(1)?);
        (wanted.w_in, wanted.w_out) = (stacked(2)?, stacked(3)?);
        (wanted.bias_in, wanted.bias_out) = (one(4)?, one(5)?);
        launch(layer.backward(dy.input()?, saved.input()?, wanted, options).map_err(raise)?, x)
    })
}

/// Returns the elements and their scales.
#[pyfunction]
pub fn quantize<'py>(
    x: Object<'py>,
    kind: Object<'py>,
    dtype: Object<'py>,
    max_sms: Object<'py>,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let (torch, scaling, mut options) = (Torch::get(x.py())?, scaling(&kind)?, Options::default());
    options.max_sms = convert("max_sms", &max_sms, "a positive integer or None")?;
    let x = torch.tensor(Name("x", None), &x)?;
    let dtype = torch.dtype(Name("dtype", None), &dtype)?;
    if ![DType::E4m3, DType::E4m3Fnuz].contains(&dtype) {
        let message = format!("`dtype` is {dtype}, but must be e4m3 or e4m3fnuz");
        return Err(PyTypeError::new_err(message));
    }
    let out = torch.empty(&x, x.shape(), dtype)?;
    // The core refuses any other rank.
    let [rows, depth] = x.shape().try_into().unwrap_or_default();
    let scales = torch.empty(&x, &scaling.shape_for(rows, depth), DType::F32)?;
    let outputs = (out.output()?, scales.output()?);
    launch(groupmm::quantize_fp8(x.input()?, outputs, scaling, &options).map_err(raise)?, &x)?;
    Ok((out.object, scales.object))
}
