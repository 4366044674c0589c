//! `segment_mm` and `lora`, from Python's arguments to their launch.
#![allow(unsafe_code)]

use groupmm::{Operand, Product, RankDim, Segments, Weights, raw};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::call::{launch, options, output};
use crate::errors::{bad_type, raise};
use crate::field::{Field, field};
use crate::tensors::{Held, Object, collect_list, map_each};

// `Segmented` of `groupmm/torch/_segment_call.py` says how `layouts` divides `weights`.
const LAYOUT_LEN: usize = 6;
const POINTERS: isize = -2;

enum HeldWeights<'py> {
    Tensors(Operand<Held<'py>>),
    Pointers { addresses: Held<'py>, offset: usize, shape: [usize; 2], strides: [usize; 2] },
}

impl<'py> HeldWeights<'py> {
    /// Its tensors begin at `next`, which moves past them.
    fn read(
        name: &'static str,
        layout: &[Object<'py>],
        tensors: &Bound<'py, PyList>,
        next: &mut usize,
    ) -> PyResult<Self> {
        let (count, first): (isize, _) = (layout[0].extract()?, *next);
        *next += usize::try_from(count).unwrap_or(1);
        if count != POINTERS {
            let value = if count < 0 {
                tensors.get_item(first)?
            } else {
                tensors.get_slice(first, *next).into_any()
            };
            return Field { name, value }.operand().map(Self::Tensors);
        }
        let number =
            |name, place: usize, kind| Field { name, value: layout[place].clone() }.convert(kind);
        let (one, two) = ("a non-negative integer", "two non-negative integers");
        Ok(Self::Pointers {
            addresses: Field { name: "addresses", value: tensors.get_item(first)? }.tensor()?,
            offset: number("offset", 1, one)?,
            shape: [number("shape", 2, two)?, number("shape", 3, two)?],
            strides: [number("strides", 4, two)?, number("strides", 5, two)?],
        })
    }

    fn weights(&self) -> PyResult<Weights<'_>> {
        match self {
            Self::Tensors(tensors) => map_each(tensors, Held::input).map(Weights::from),
            Self::Pointers { addresses, offset, shape, strides } => {
                let addresses = addresses.input()?;
                // SAFETY: `WeightPointers` asks of its maker what this asks of us.
                Ok(unsafe { raw::weight_pointers(addresses, *offset, *shape, *strides) })
            }
        }
    }
}

/// Runs the call on PyTorch's current stream, and returns its output.
#[pyfunction]
pub fn segments<'py>(call: &Object<'py>) -> PyResult<Object<'py>> {
    let (kind, x) = (field!(call, "kind").value, field!(call, "x").tensor()?);
    let kind = kind.extract::<&str>()?;
    let tables = [
        field!(call, "offs").optional_tensor()?,
        field!(call, "ids").optional_tensor()?,
        field!(call, "ranks").optional_tensor()?,
        field!(call, "scales").optional_tensor()?,
    ];
    let [offs, ids, ranks, scales] =
        tables.each_ref().map(|x| x.as_ref().map(Held::input).transpose());
    let segments = Segments::from_tables(offs?, ids?, ranks?, scales?).map_err(raise)?;
    let options = options(call, Some(&x))?;
    let names: &[_] = if kind == "lora" { &["lora_a", "lora_b"] } else { &["weights"] };
    let (tensors, mut next) = (field!(call, "weights").value.cast_into::<PyList>()?, 0);
    let layouts = collect_list(field!(call, "layouts").value.cast::<PyList>()?.iter().map(Ok))?;
    let read = |(index, layout)| {
        HeldWeights::read(names[index % names.len()], layout, &tensors, &mut next)
    };
    let weights = collect_list(layouts.chunks_exact(LAYOUT_LEN).enumerate().map(read))?;

    if kind == "lora" {
        let y = Field { name: "y", ..field!(call, "out") };
        let ys = y.operand()?;
        let outputs = ys.as_slice().iter().zip(weights.chunks_exact(2));
        let outputs =
            outputs.map(|(y, pair)| Ok((y.output()?, pair[0].weights()?, pair[1].weights()?)));
        let plan = groupmm::lora(x.input()?, collect_list(outputs)?, &segments, &options);
        return launch(plan.map_err(raise)?, &x).map(|()| y.value);
    }
    let [weights] = &weights[..] else { return Err(bad_type("pass one `weights`")) };
    let rank_dim = if kind == "n" { RankDim::N } else { RankDim::K };
    let product =
        Product::segments(x.input()?, weights.weights()?, &segments, rank_dim).map_err(raise)?;
    let (out, outputs) = output(call, product.result_shape(), Some(&x))?;
    let plan = product.plan(map_each(&outputs, Held::output)?, &options).map_err(raise)?;
    launch(plan, &x).map(|()| out)
}
