//! Block-sparse GEMMs and their layouts, from Python's arguments to their launch.
#![allow(unsafe_code)]

use groupmm::{BlockLayout, DType, Operand, Sparse, dds, dsd, raw, sdd};
use pyo3::prelude::*;

use crate::call::{launch, options, output};
use crate::errors::{bad_type, bad_value, raise};
use crate::field::{Field, field};
use crate::tensors::{Held, Object, Torch};

/// Heads, rows, columns, the block's side and the number of blocks.
type Sizes = [usize; 5];

fn sizes(value: Object<'_>) -> PyResult<Sizes> {
    Field { name: "shape` and `block", value }.convert("non-negative integers")
}

fn table_len([heads, rows, cols, block, blocks]: Sizes) -> PyResult<usize> {
    raw::block_layout_len([heads, rows, cols], block, blocks).map_err(raise)
}

fn layout_in(table: &Held<'_>, sizes: Sizes) -> PyResult<BlockLayout> {
    let [heads, rows, cols, block, blocks] = sizes;
    if table.dtype != DType::I32 || table.shape() != [table_len(sizes)?] {
        return Err(bad_value("the layout's tables are not those of its sizes"));
    }
    // SAFETY: only `index_blocks` makes such tensors, which are dense, and Python keeps them private.
    unsafe { raw::block_layout(table.device, table.address, [heads, rows, cols], block, blocks) }
        .map_err(raise)
}

#[pyfunction]
pub fn layout_len(given: Object<'_>) -> PyResult<usize> {
    table_len(sizes(given)?)
}

/// Returns the layout's tables.
#[pyfunction]
pub fn index_blocks<'py>(call: &Object<'py>) -> PyResult<Object<'py>> {
    let (torch, sizes) = (Torch::get(call.py())?, sizes(field!(call, "sizes").value)?);
    let row_starts = field!(call, "row_starts").tensor()?;
    let columns = field!(call, "columns").tensor()?;
    let table = torch.empty(&columns, &[table_len(sizes)?], DType::I32)?;
    let mut layout = layout_in(&table, sizes)?;
    launch(layout.update(row_starts.input()?, columns.input()?).map_err(raise)?, &table)?;
    Ok(table.object)
}

fn sparse<T>(blocks: T, layout: &BlockLayout, is_transposed: bool) -> Sparse<'_, T> {
    let sparse = Sparse::new(blocks, layout);
    if is_transposed { sparse.transposed() } else { sparse }
}

/// Returns `out`, or else a new tensor of `shape`.
#[pyfunction]
pub fn sparse_multiply<'py>(call: &Object<'py>, shape: Vec<usize>) -> PyResult<Object<'py>> {
    let (mode, is_transposed) = (field!(call, "mode").value, field!(call, "is_transposed").value);
    let (mode, is_transposed) = (mode.extract::<&str>()?, is_transposed.is_truthy()?);
    let (mut a, mut b) = (field!(call, "a").tensor()?, field!(call, "b").tensor()?);
    let table = Field { name: "layout", ..field!(call, "table") }.tensor()?;
    let layout = layout_in(&table, sizes(field!(call, "sizes").value)?)?;
    let options = options(call, Some(&a))?;
    let (out, Operand::One(mut d)) = output(call, &Operand::One(shape), Some(&a))? else {
        return Err(bad_type("`out` must be a tensor, not a list"));
    };
    if is_transposed {
        // Python transposes only the layout, and the core transposes each block too.
        match mode {
            "sdd" => d.transpose(),
            "dsd" => a.transpose(),
            _ => b.transpose(),
        }
    }
    let (left, right, result) = (a.input()?, b.input()?, d.output()?);
    let plan = match mode {
        "sdd" => sdd(left, right, sparse(result, &layout, is_transposed), &options),
        "dsd" => dsd(sparse(left, &layout, is_transposed), right, result, &options),
        _ => dds(left, sparse(right, &layout, is_transposed), result, &options),
    };
    launch(plan.map_err(raise)?, &d).map(|()| out)
}
