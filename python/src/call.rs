//! What all calls share: their options, their output and their launch.
#![allow(unsafe_code)]

use std::ops::Range;

use groupmm::{DType, Operand, Options, Plan, raw};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::dry_run;
use crate::errors::{bad_type, bad_value, raise};
use crate::field::{Field, field};
use crate::tensors::{Held, Object, Torch, map_each};

/// `first` is an operand of the GEMM, if there is one.
pub fn options(call: &Object<'_>, first: Option<&Held<'_>>) -> PyResult<Options> {
    let (given, mut options) = (field!(call, "options").value, Options::default());
    options.alpha = field!(given, "alpha").number()?;
    options.accumulate = field!(given, "accumulate").value.is_truthy()?;
    options.keep_tail = field!(given, "keep_tail").value.is_truthy()?;
    let reads_out = options.accumulate || options.keep_tail;
    if reads_out && call.getattr_opt(intern!(call.py(), "out"))?.is_some_and(|out| out.is_none()) {
        return Err(bad_value("`accumulate` and `keep_tail` need `out`"));
    }
    options.batch_invariant = field!(given, "batch_invariant").value.is_truthy()?;
    options.max_sms = field!(given, "max_sms").convert("a positive integer or None")?;
    options.rows_hint = field!(given, "rows_hint").convert("a non-negative integer or None")?;
    let could_use_tf32 = first.is_some_and(|x| x.dtype == DType::F32 && !x.is_on_cpu());
    options.allow_tf32 = match field!(given, "allow_tf32").given() {
        Some(allowed) => allowed.value.is_truthy()?,
        None => could_use_tf32 && Torch::get(call.py())?.allows_tf32(call.py())?,
    };
    Ok(options)
}

pub fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::E4m3 | DType::E4m3Fnuz)
}

/// The call's `out_dtype`, if it has one.
pub fn output_dtype(call: &Object<'_>, first: Option<&Held<'_>>) -> PyResult<Option<DType>> {
    let out_dtype = field!(call, "out_dtype").given().map(Field::dtype).transpose()?;
    let Some((asked, input)) = out_dtype.zip(first.map(|first| first.dtype)) else {
        return Ok(out_dtype);
    };
    let rule = match is_fp8(input) {
        true if [DType::Bf16, DType::F16, DType::F32].contains(&asked) => return Ok(out_dtype),
        true => "bf16, f16 or f32".to_owned(),
        false if [input, DType::F32].contains(&asked) => return Ok(out_dtype),
        false => format!("f32 or the inputs' {input}"),
    };
    Err(bad_type(format!("`out_dtype` is {asked}, but must be {rule}")))
}

/// The call's `out`, or else a new one of `shape`.
pub fn output<'py>(
    call: &Object<'py>,
    shape: &Operand<Vec<usize>>,
    first: Option<&Held<'py>>,
) -> PyResult<(Object<'py>, Operand<Held<'py>>)> {
    let (py, out, out_dtype) = (call.py(), field!(call, "out"), output_dtype(call, first)?);
    if out.given().is_some() {
        let outputs = out.operand()?;
        return match out_dtype.zip(outputs.as_slice().first().map(|out| out.dtype)) {
            Some((asked, found)) if asked != found => {
                Err(bad_type(format!("`out_dtype` is {asked}, but `out` is {found}")))
            }
            _ => Ok((out.value, outputs)),
        };
    }
    // With no tensor to go by, as for two empty lists, the result is an empty list.
    let Some(like) = first else { return Ok((PyList::empty(py).into_any(), Vec::new().into())) };
    let dtype = out_dtype.unwrap_or(if is_fp8(like.dtype) { DType::Bf16 } else { like.dtype });
    let outputs = map_each(shape, |shape| Torch::get(py)?.empty(like, shape, dtype))?;
    let result = match &outputs {
        Operand::One(held) => held.object.clone(),
        Operand::List(all) => PyList::new(py, all.iter().map(|held| &held.object))?.into_any(),
    };
    Ok((result, outputs))
}

/// Runs the plan on PyTorch's current stream for the device of `like`.
pub fn launch(plan: Plan<'_>, like: &Held<'_>) -> PyResult<()> {
    launch_in(plan, like, None)
}

/// The same in the caller's workspace, if there is one: its addresses on that device.
pub fn launch_in(mut plan: Plan<'_>, like: &Held<'_>, given: Option<Range<usize>>) -> PyResult<()> {
    if dry_run::is_active() {
        return Ok(());
    }
    let py = like.object.py();
    let torch = Torch::get(py)?;
    let (stream, needed) = (torch.current_stream(like)?, plan.workspace_bytes());
    let storage =
        (given.is_none() && needed > 0).then(|| torch.workspace(like, needed)).transpose()?;
    let (workspace, bytes) = match (given, &storage) {
        (Some(given), _) => (given.start, given.len()),
        (_, Some(storage)) => (storage.call_method0(intern!(py, "data_ptr"))?.extract()?, needed),
        _ => (0, 0),
    };
    // SAFETY: the stream is the device's current one. PyTorch reuses the workspace only
    // later on that stream, or keeps it in the pool of a graph that is being captured.
    py.detach(|| unsafe {
        raw::run(&mut plan, std::ptr::with_exposed_provenance_mut(stream), workspace, bytes)
    })
    .map_err(raise)
}
