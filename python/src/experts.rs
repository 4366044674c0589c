//! `moe` and `quantize_fp8`, from Python's arguments to their launch.

use groupmm::{Activation, DType, Experts, Moe, MoeGradients, Operand, Options};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::{is_fp8, launch, options, output_dtype};
use crate::errors::{bad_type, bad_value, raise};
use crate::field::{Field, field};
use crate::gemm::SCALINGS;
use crate::tensors::{Held, Object, Torch, map_each};

fn activation(call: &Object<'_>) -> PyResult<Activation> {
    let alpha = field!(call, "gate_alpha").given().map_or(Ok(1.702), Field::number)?;
    let limit = field!(call, "gate_limit").given().map_or(Ok(7.0), Field::number)?;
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
    field!(call, "activation").pick(&known)
}

/// Lends the checked layer, with `x`, to `finish`.
fn with_layer<'py, R>(
    call: &Object<'py>,
    finish: impl FnOnce(Moe<'_>, &Options, &Held<'py>) -> PyResult<R>,
) -> PyResult<R> {
    let (x, ids) = (field!(call, "x").tensor()?, field!(call, "expert_ids").tensor()?);
    let weights = field!(call, "expert_weights").tensor()?;
    let (w_in, w_out) = (field!(call, "w_in").operand()?, field!(call, "w_out").operand()?);
    let bias_in = field!(call, "bias_in").optional_tensor()?;
    let bias_out = field!(call, "bias_out").optional_tensor()?;
    let scale_in = field!(call, "scale_in").optional_tensor()?;
    let scale_out = field!(call, "scale_out").optional_tensor()?;

    let (w_in, w_out) = (map_each(&w_in, Held::input)?, map_each(&w_out, Held::input)?);
    let mut experts = Experts::new(w_in, w_out, activation(call)?);
    if let Some(bias) = &bias_in {
        experts = experts.bias_in(bias.input()?);
    }
    if let Some(bias) = &bias_out {
        experts = experts.bias_out(bias.input()?);
    }
    experts = match (&scale_in, &scale_out) {
        (Some(first), Some(second)) => experts.block_scales(first.input()?, second.input()?),
        (None, None) => experts,
        _ => return Err(bad_value("pass both `scale_in` and `scale_out`, or neither")),
    };
    let layer = Moe::new(x.input()?, &experts, ids.input()?, weights.input()?).map_err(raise)?;
    finish(layer, &options(call, Some(&x))?, &x)
}

/// Returns the result, and if the call `saves`, what the backward pass needs.
#[pyfunction]
pub fn moe<'py>(call: &Object<'py>) -> PyResult<(Object<'py>, Option<Object<'py>>)> {
    with_layer(call, |layer, options, x| {
        let (torch, saves) = (Torch::get(call.py())?, field!(call, "saves").value.is_truthy()?);
        let dtype = output_dtype(call, Some(x))?.unwrap_or(x.dtype);
        let y = torch.empty(x, x.shape(), dtype)?;
        let saved = saves.then(|| torch.empty(x, &layer.saved_shape(), x.dtype)).transpose()?;
        let plan =
            layer.forward(y.output()?, saved.as_ref().map(Held::output).transpose()?, options);
        launch(plan.map_err(raise)?, x)?;
        Ok((y.object, saved.map(|saved| saved.object)))
    })
}

/// `gradients` holds the tensors to write to, by the names of the layer's inputs.
#[pyfunction]
pub fn moe_backward<'py>(call: &Object<'py>, gradients: &Bound<'py, PyDict>) -> PyResult<()> {
    let torch = Torch::get(call.py())?;
    let (dy, saved) = (field!(call, "dy").tensor()?, field!(call, "saved").tensor()?);
    let held = gradients.iter().map(|(name, place)| Ok((name, torch.operand("gradient", &place)?)));
    let held = held.collect::<PyResult<Vec<_>>>()?;
    let mut wanted = MoeGradients::default();
    for (name, place) in &held {
        match (name.extract()?, map_each(place, Held::output)?) {
            ("x", Operand::One(place)) => wanted.x = Some(place),
            ("expert_weights", Operand::One(place)) => wanted.expert_weights = Some(place),
            ("w_in", place) => wanted.w_in = Some(place),
            ("w_out", place) => wanted.w_out = Some(place),
            ("bias_in", Operand::One(place)) => wanted.bias_in = Some(place),
            ("bias_out", Operand::One(place)) => wanted.bias_out = Some(place),
            _ => return Err(bad_value(format!("a layer has no such gradient of `{name}`"))),
        }
    }
    with_layer(call, |layer, options, x| {
        launch(layer.backward(dy.input()?, saved.input()?, wanted, options).map_err(raise)?, x)
    })
}

/// Returns the elements and their scales.
#[pyfunction]
pub fn quantize<'py>(call: &Object<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
    let (torch, options) = (Torch::get(call.py())?, options(call, None)?);
    let scaling = field!(call, "scaling").pick(SCALINGS)?;
    let (x, dtype) = (field!(call, "x").tensor()?, field!(call, "dtype").dtype()?);
    if !is_fp8(dtype) {
        return Err(bad_type(format!("`dtype` is {dtype}, but must be e4m3 or e4m3fnuz")));
    }
    let out = torch.empty(&x, x.shape(), dtype)?;
    // The core refuses any other rank.
    let [m, k] = x.shape().try_into().unwrap_or_default();
    let scales = torch.empty(&x, &scaling.shape_for(m, k), DType::F32)?;
    let outputs = (out.output()?, scales.output()?);
    launch(groupmm::quantize_fp8(x.input()?, outputs, scaling, &options).map_err(raise)?, &x)?;
    Ok((out.object, scales.object))
}
