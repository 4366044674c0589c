//! `moe` and `quantize_fp8`, from Python's arguments to their launch.

use std::ops::Range;
use std::slice;
use std::sync::LazyLock;

use groupmm::{
    Activation, DType, Experts, Groups, Lora, Moe, MoeGradients, Operand, Options, Plan,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::{is_fp8, launch, launch_in, options, output, output_dtype};
use crate::dry_run;
use crate::errors::{bad_type, bad_value, raise, raise_as};
use crate::field::{Field, field};
use crate::gemm::{Explanation, SCALINGS, Table, describe};
use crate::tensors::{Held, Object, Torch, map_each};
use crate::weights::Weights;

/// The parameters are `gate_alpha`, `gate_limit`, `gate_softcap` and `up_softcap`.
pub fn with_parameters(name: &'static str, parameters: [Option<f32>; 4]) -> Activation {
    use Activation as A;
    let setters = [A::gate_alpha, A::gate_limit, A::gate_softcap, A::up_softcap];
    let given = setters.into_iter().zip(parameters).filter_map(|(set, value)| Some((set, value?)));
    given.fold(Activation::named(name), |activation, (set, value)| set(activation, value))
}

fn activation(call: &Object<'_>) -> PyResult<Activation> {
    static NAMES: LazyLock<Vec<(&str, &str)>> =
        LazyLock::new(|| Activation::names().map(|name| (name, name)).collect());
    let (name, alpha) = (field!(call, "activation").pick(&NAMES)?, field!(call, "gate_alpha"));
    // `moe` refuses such an alpha, so it is an exported program's. Those recorded gpt-oss's defaults
    // for any activation, and their limit must not clamp.
    if alpha.given().is_some() && !name.starts_with("gpt_oss") {
        return Ok(Activation::named(name));
    }
    let number = |field: Field<'_>| field.given().map(Field::number).transpose();
    let parameters = [
        number(alpha)?,
        number(field!(call, "gate_limit"))?,
        number(field!(call, "gate_softcap"))?,
        number(field!(call, "up_softcap"))?,
    ];
    Ok(with_parameters(name, parameters))
}

/// The addresses of the call's own workspace, if it has one. Python has checked that tensor.
fn workspace(call: &Object<'_>) -> PyResult<Option<Range<usize>>> {
    let given = field!(call, "workspace");
    let Some(Field { value, .. }) = given.given() else { return Ok(None) };
    let address: usize = value.call_method0(intern!(call.py(), "data_ptr"))?.extract()?;
    Ok(Some(address..address + field!(call, "workspace_limit").value.extract::<usize>()?))
}

/// The core first sees a workspace at the launch, so this refuses one that an operand reaches into.
fn check_apart(workspace: &Range<usize>, name: &str, operand: &[Held<'_>]) -> PyResult<()> {
    let overlaps =
        |span: Range<usize>| span.start.max(workspace.start) < span.end.min(workspace.end);
    match operand.iter().map(Held::span).any(overlaps) {
        true => Err(bad_value(format!("`workspace` overlaps `{name}`"))),
        false => Ok(()),
    }
}

/// A checked layer, and what its launch needs.
struct Layer<'a, 'py> {
    moe: Moe<'a>,
    options: Options,
    x: &'a Held<'py>,
    workspace: Option<Range<usize>>,
}

fn with_layer<'py, R>(
    call: &Object<'py>,
    finish: impl FnOnce(Layer<'_, 'py>) -> PyResult<R>,
) -> PyResult<R> {
    let workspace = workspace(call)?;
    let apart = |name, operand: &[Held<'_>]| {
        workspace.as_ref().map_or(Ok(()), |workspace| check_apart(workspace, name, operand))
    };
    let optional = |field: Field<'py>| {
        let held = field.optional_tensor()?;
        apart(field.name, held.as_slice()).map(|()| held)
    };
    let operand = |field: Field<'py>| {
        let held = Weights::read(&field)?;
        apart(field.name, held.tensors()).map(|()| held)
    };
    let table = |field: Field<'py>| {
        let table = field.given().map(Table::read).transpose()?;
        if let Some(Table::Tensor(held)) = &table {
            apart(field.name, slice::from_ref(held))?;
        }
        Ok::<_, PyErr>(table)
    };
    let (x, ids) = (field!(call, "x").tensor()?, optional(field!(call, "expert_ids"))?);
    apart("x", slice::from_ref(&x))?;
    let weights = optional(field!(call, "expert_weights"))?;
    let (w_in, w_out) = (operand(field!(call, "w_in"))?, operand(field!(call, "w_out"))?);
    let bias_in = optional(field!(call, "bias_in"))?;
    let bias_out = optional(field!(call, "bias_out"))?;
    let scale_in = optional(field!(call, "scale_in"))?;
    let scale_out = optional(field!(call, "scale_out"))?;
    let x_scale = optional(field!(call, "x_scale"))?;
    let expert_map = optional(field!(call, "expert_map"))?;
    let pair = |a, b| Ok::<_, PyErr>(optional(a)?.zip(optional(b)?));
    let lora_in = pair(
        field!(call, "lora_in_a").named("lora_in"),
        field!(call, "lora_in_b").named("lora_in"),
    )?;
    let lora_out = pair(
        field!(call, "lora_out_a").named("lora_out"),
        field!(call, "lora_out_b").named("lora_out"),
    )?;
    let lora_ids = optional(field!(call, "lora_ids"))?;
    let (offs, sizes) = (table(field!(call, "offs"))?, table(field!(call, "sizes"))?);
    let counts = table(field!(call, "counts"))?;

    let mut experts = Experts::new(w_in.input()?, w_out.input()?, activation(call)?);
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

    let (options, rows) = (options(call, Some(&x))?, x.input()?);
    let mut moe = match (&ids, &offs, &sizes, &counts) {
        (Some(_), None, None, None) if options.keep_tail => {
            return Err(bad_value("`keep_tail` is set, but a layer with `expert_ids` has no tail"));
        }
        (Some(ids), None, None, None) => Moe::unweighted(rows, &experts, ids.input()?),
        (None, Some(offs), None, None) => {
            Moe::sorted(rows, &experts, Groups::offsets(offs.tensor()?))
        }
        (None, None, Some(sizes), None) => {
            Moe::sorted(rows, &experts, Groups::sizes(sizes.tensor()?))
        }
        (None, None, None, Some(counts)) => Moe::batched(rows, &experts, counts.tensor()?),
        _ => {
            return Err(bad_value(
                "pass exactly one of `expert_ids`, `offs`, `sizes` and `counts`",
            ));
        }
    }
    .map_err(raise)?;
    if let Some(weights) = &weights {
        moe = moe.with_expert_weights(weights.input()?).map_err(raise)?;
    }
    if let Some(scales) = &x_scale {
        moe = moe.with_x_scale(scales.input()?).map_err(raise)?;
    }
    if let Some(map) = &expert_map {
        moe = moe.with_expert_map(map.input()?).map_err(raise)?;
    }
    let mut lora = Lora::default();
    if let Some((a, b)) = &lora_in {
        let scale = field!(call, "lora_in_scale").named("lora_scale").number()?;
        lora = lora.factors_in(a.input()?, b.input()?, scale);
    }
    if let Some((a, b)) = &lora_out {
        let scale = field!(call, "lora_out_scale").named("lora_scale").number()?;
        lora = lora.factors_out(a.input()?, b.input()?, scale);
    }
    if let Some(ids) = &lora_ids {
        lora = lora.ids(ids.input()?);
    }
    moe = moe.with_lora(&lora).map_err(raise)?;
    if !field!(call, "combine").value.is_truthy()? {
        if ids.is_none() {
            return Err(bad_value(
                "`combine` is false, but only `expert_ids` give slots to combine",
            ));
        }
        moe = moe.unsummed().map_err(raise)?;
    }
    let limit: Option<usize> = field!(call, "workspace_limit").convert("a number of bytes")?;
    // A dry run plans for the CPU, which may need more than the real call's device.
    if let Some(limit) = limit.filter(|_| !dry_run::is_active()) {
        moe = moe.with_workspace_limit(limit);
    }
    finish(Layer { moe, options, x: &x, workspace })
}

fn plan_forward<'a>(
    (moe, options): (Moe<'a>, &Options),
    y: &'a Held<'_>,
    saved: Option<&'a Held<'_>>,
) -> PyResult<Plan<'a>> {
    let plan = moe.forward(y.output()?, saved.map(Held::output).transpose()?, options);
    plan.map_err(|error| raise_as(error, &[("y", "out")]))
}

/// The call's `out`, or else a new result.
fn result<'py>(call: &Object<'py>, layer: &Layer<'_, 'py>) -> PyResult<Held<'py>> {
    let Operand::One(y) = output(call, &Operand::One(layer.moe.result_shape()), Some(layer.x))?.1
    else {
        return Err(bad_type("`out` must be a tensor, not a list"));
    };
    if let Some(workspace) = &layer.workspace {
        check_apart(workspace, "out", slice::from_ref(&y))?;
    }
    Ok(y)
}

/// Returns the result, and if the call `saves`, what the backward pass needs.
#[pyfunction]
pub fn moe<'py>(call: &Object<'py>) -> PyResult<(Object<'py>, Option<Object<'py>>)> {
    with_layer(call, |layer| {
        let (torch, saves) = (Torch::get(call.py())?, field!(call, "saves").value.is_truthy()?);
        let (y, Layer { moe, options, x, workspace }) = (result(call, &layer)?, layer);
        let saved = saves.then(|| torch.empty(x, &moe.saved_shape(), x.dtype)).transpose()?;
        launch_in(plan_forward((moe, &options), &y, saved.as_ref())?, x, workspace)?;
        Ok((y.object, saved.map(|saved| saved.object)))
    })
}

/// Lends `read` the plan of a forward pass, for which nothing is allocated.
fn inspect<R>(call: &Object<'_>, read: fn(&Plan<'_>) -> R) -> PyResult<R> {
    with_layer(call, |layer| {
        let (x, saves) = (layer.x, field!(call, "saves").value.is_truthy()?);
        let y = match field!(call, "out").given() {
            Some(_) => result(call, &layer)?,
            None => {
                let usual = if is_fp8(x.dtype) { DType::Bf16 } else { x.dtype };
                let dtype = output_dtype(call, Some(x))?.unwrap_or(usual);
                Torch::placeholder(x, 0, &layer.moe.result_shape(), dtype)
            }
        };
        let saved = saves.then(|| Torch::placeholder(x, 1, &layer.moe.saved_shape(), x.dtype));
        Ok(read(&plan_forward((layer.moe, &layer.options), &y, saved.as_ref())?))
    })
}

#[pyfunction]
pub fn explain_moe(call: &Object<'_>) -> PyResult<Explanation> {
    inspect(call, describe)
}

#[pyfunction]
pub fn moe_workspace_bytes(call: &Object<'_>) -> PyResult<usize> {
    inspect(call, |plan| plan.workspace_bytes())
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
            ("lora_in_a", Operand::One(place)) => wanted.lora_in[0] = Some(place),
            ("lora_in_b", Operand::One(place)) => wanted.lora_in[1] = Some(place),
            ("lora_out_a", Operand::One(place)) => wanted.lora_out[0] = Some(place),
            ("lora_out_b", Operand::One(place)) => wanted.lora_out[1] = Some(place),
            _ => return Err(bad_value(format!("a layer has no such gradient of `{name}`"))),
        }
    }
    with_layer(call, |Layer { moe, options, x, .. }| {
        launch(moe.backward(dy.input()?, saved.input()?, wanted, &options).map_err(raise)?, x)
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
