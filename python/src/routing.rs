//! The steps of `Routing`, from Python's arguments to their launch.

use groupmm::{DType, MAX_DIMENSION, Options, Routing};
use pyo3::prelude::*;

use crate::call::launch;
use crate::errors::{raise, raise_as};
use crate::field::{Field, field};
use crate::tensors::{Held, Object, Torch, check_group_count};

/// Returns `offs`, `row_of_slot` and `row_experts`.
#[pyfunction]
pub fn sort_slots<'py>(call: &Object<'py>) -> PyResult<[Object<'py>; 3]> {
    let (torch, ids) = (Torch::get(call.py())?, field!(call, "expert_ids").tensor()?);
    let map = field!(call, "expert_map").optional_tensor()?;
    let experts = field!(call, "experts").convert("a non-negative integer")?;
    check_group_count("experts", experts)?;
    // The core refuses any other rank, and more slots.
    let shape: [usize; 2] = ids.shape().try_into().unwrap_or_default();
    let shape = if shape[0].saturating_mul(shape[1]) > MAX_DIMENSION { [0; 2] } else { shape };
    let table = |shape: &[usize]| torch.empty(&ids, shape, DType::I32);
    let tables = [table(&[experts])?, table(&shape)?, table(&[shape[0] * shape[1]])?];
    let [offs, row_of_slot, row_experts] = tables.each_ref().map(Held::output);
    let (map, outputs) = (map.as_ref().map(Held::input).transpose()?, (offs?, row_of_slot?));
    let plan = Routing::sort(ids.input()?, map, outputs, Some(row_experts?), &Options::default());
    launch(plan.map_err(raise)?, &ids)?;
    Ok(tables.map(|table| table.object))
}

/// Makes the one of `tokens`, `rows` and `expert_weights` that the call names as its `result`.
#[pyfunction]
pub fn permute<'py>(call: &Object<'py>) -> PyResult<Object<'py>> {
    let (torch, options) = (Torch::get(call.py())?, &Options::default());
    let raise = |error| raise_as(error, &[("tokens", "x"), ("rows", "y")]);
    let (offs, table) = (field!(call, "offs").tensor()?, field!(call, "row_of_slot").tensor()?);
    let weights = field!(call, "expert_weights").optional_tensor()?;
    let mut routing = Routing::new(offs.input()?, table.input()?).map_err(raise)?;
    if let Some(weights) = &weights {
        routing = routing.with_expert_weights(weights.input()?).map_err(raise)?;
    }
    let tokens = || Field { name: "x", ..field!(call, "tokens") }.tensor();
    let rows = || Field { name: "y", ..field!(call, "rows") }.tensor();
    let with_rows = |like: &Held<'py>, count: usize| {
        torch.empty(like, &[count, like.shape().last().copied().unwrap_or(0)], like.dtype)
    };
    let result = match field!(call, "result").value.extract()? {
        "rows" => {
            let tokens = tokens()?;
            let rows = with_rows(&tokens, table.shape().iter().product())?;
            launch(
                routing.gather(tokens.input()?, rows.output()?, options).map_err(raise)?,
                &rows,
            )?;
            rows
        }
        "tokens" => {
            let rows = rows()?;
            let tokens = with_rows(&rows, table.shape()[0])?;
            launch(
                routing.combine(rows.input()?, tokens.output()?, options).map_err(raise)?,
                &rows,
            )?;
            tokens
        }
        _ => {
            let (tokens, rows) = (tokens()?, rows()?);
            let dots = torch.empty(&tokens, table.shape(), DType::F32)?;
            let plan =
                routing.weights_gradient(tokens.input()?, rows.input()?, dots.output()?, options);
            launch(plan.map_err(raise)?, &dots)?;
            dots
        }
    };
    Ok(result.object)
}
