//! `segment_mm` and `lora`, from Python's arguments to their launch.
#![allow(unsafe_code)]

use groupmm::{Operand, Product, RankDim, Segments, Weights, raw};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::{convert, given, launch, options, output, output_dtype};
use crate::raise;
use crate::tensors::{Held, Name, Object, Torch, collect_list, map_each};

/// `SegmentCall` of `groupmm/torch/_segment_call.py`.
#[derive(FromPyObject)]
pub struct SegmentCall<'py>(
    /// "lora", or the dimension that a rank limits.
    Object<'py>,
    /// `x`.
    Object<'py>,
    /// The weights, or each slice's `lora_a` and `lora_b` in turn.
    Vec<Object<'py>>,
    /// offs, ids, ranks and scales.
    [Object<'py>; 4],
    /// `out`, which for "lora" is a list, and `out_dtype`.
    [Object<'py>; 2],
    /// `Settings`.
    [Object<'py>; 7],
);

enum HeldWeights<'py> {
    Tensors(Operand<Held<'py>>),
    /// The addresses, the offset, the shape and the strides.
    Pointers(Held<'py>, usize, [usize; 2], [usize; 2]),
}

impl<'py> HeldWeights<'py> {
    fn read(torch: &Torch, name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        if !object.is_instance_of::<PyTuple>() {
            return torch.operand(name, object).map(Self::Tensors);
        }
        let [addresses, offset, shape, strides]: [Object<'py>; 4] = object.extract()?;
        Ok(Self::Pointers(
            torch.tensor(Name("addresses", None), &addresses)?,
            convert("offset", &offset, "a non-negative integer")?,
            convert("shape", &shape, "two non-negative integers")?,
            convert("strides", &strides, "two non-negative integers")?,
        ))
    }

    fn weights(&self) -> PyResult<Weights<'_>> {
        match self {
            Self::Tensors(tensors) => map_each(tensors, Held::input).map(Weights::from),
            Self::Pointers(addresses, offset, shape, strides) => {
                let addresses = addresses.input()?;
                // SAFETY: `WeightPointers` asks of its maker what this asks of us.
                Ok(unsafe { raw::weight_pointers(addresses, *offset, *shape, *strides) })
            }
        }
    }
}

fn segments_of<'a>(tables: &'a [Option<Held<'_>>]) -> PyResult<Segments<'a>> {
    let table = |index: usize| tables[index].as_ref().map(Held::input).transpose();
    Segments::from_tables(table(0)?, table(1)?, table(2)?, table(3)?).map_err(raise)
}

/// Runs the call on PyTorch's current stream, and returns its output.
#[pyfunction]
pub fn segments(call: SegmentCall<'_>) -> PyResult<Object<'_>> {
    let SegmentCall(kind, x, weights, tables, [out, out_dtype], settings) = &call;
    let (torch, kind) = (Torch::get(kind.py())?, kind.extract::<&str>()?);
    let x = torch.tensor(Name("x", None), x)?;
    let table = |(name, table)| given(table).map(|t| torch.tensor(Name(name, None), t)).transpose();
    let tables = ["offs", "ids", "ranks", "scales"].into_iter().zip(tables).map(table);
    let tables = tables.collect::<PyResult<Vec<_>>>()?;
    let (segments, options) = (segments_of(&tables)?, options(torch, settings, Some(&x), out)?);
    let names: &[_] = if kind == "lora" { &["lora_a", "lora_b"] } else { &["weights"] };
    let read = |(index, object)| HeldWeights::read(torch, names[index % names.len()], object);
    let weights = collect_list(weights.iter().enumerate().map(read))?;

    if kind == "lora" {
        let ys = torch.operand("y", out)?;
        let slices = ys.as_slice().iter().zip(weights.chunks_exact(2));
        let slices =
            slices.map(|(y, pair)| Ok((y.output()?, pair[0].weights()?, pair[1].weights()?)));
        let slices = collect_list(slices)?;
        let plan = groupmm::lora(x.input()?, slices, &segments, &options).map_err(raise)?;
        return launch(plan, &x).map(|()| out.clone());
    }
    let [weights] = &weights[..] else { return Err(PyTypeError::new_err("pass one `weights`")) };
    let rank_dim = if kind == "k" { RankDim::K } else { RankDim::N };
    let dtype = output_dtype(torch, out_dtype, Some(&x))?;
    let product =
        Product::segments(x.input()?, weights.weights()?, &segments, rank_dim).map_err(raise)?;
    let (out, outputs) = output(out, product.result_shape(), Some(&x), dtype)?;
    let plan = product.plan(map_each(&outputs, Held::output)?, &options).map_err(raise)?;
    launch(plan, &x).map(|()| out)
}
