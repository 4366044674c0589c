//! The native half of `groupmm.jax`: a handler for XLA, and a check of its calls as they are traced.
#![allow(unsafe_code)]

mod abi;
mod call;
mod handler;

use std::cell::RefCell;
use std::collections::HashMap;

use groupmm::{DType, Device, Error, Result, Tensor, TensorMut, raw};
use pyo3::prelude::*;

use self::call::{Call, Tensors};
use crate::dry_run;
use crate::errors::{raise, raise_as};
use crate::tensors::dense_strides;

/// The core's names of operands, and JAX's.
const NAMES: &[(&str, &str)] = &[("a", "lhs"), ("b", "rhs"), ("sizes", "group_sizes")];

fn in_names_of_jax(error: &Error) -> String {
    let renamed = |part| NAMES.iter().find(|names| names.0 == part).map_or(part, |names| names.1);
    let parts = error.parts().into_iter().enumerate();
    parts.map(|(index, part)| if index % 2 == 0 { part } else { renamed(part) }).collect()
}

/// The address of the handler for each of XLA's platforms.
#[pyfunction]
pub fn xla_handlers() -> Vec<(&'static str, usize)> {
    handler::PLATFORMS.map(|(platform, handler)| (platform, handler as usize)).into()
}

/// Tensors on the CPU that have no memory, for a plan that never runs.
struct Traced {
    inputs: HashMap<String, (String, Vec<usize>)>,
    output_dtypes: HashMap<String, String>,
    output_shapes: RefCell<HashMap<String, Vec<usize>>>,
    addresses: RefCell<std::ops::RangeFrom<usize>>,
}

fn dtype_named(name: &str, dtype: &str) -> Result<DType> {
    let found = abi::DTYPES.iter().find(|known| known.1 == dtype).map(|known| known.2);
    found.ok_or_else(|| {
        let known = abi::DTYPES.map(|known| known.1).join(", ");
        Error::InvalidType(format!("`{name}` is {dtype}, but groupmm takes only {known}"))
    })
}

impl Traced {
    fn new_address(&self) -> usize {
        dry_run::FIRST_ADDRESS * self.addresses.borrow_mut().next().expect("it has no end")
    }
}

impl Tensors<'static> for Traced {
    fn input(&self, name: &str) -> Result<Option<Tensor<'static>>> {
        let Some((dtype, shape)) = self.inputs.get(name) else { return Ok(None) };
        let dtype = dtype_named(name, dtype)?;
        let (address, strides) = match dry_run::table_entry(name, dtype) {
            Some(entry) => (entry, shape.iter().map(|_| 0).collect()),
            None => (self.new_address(), dense_strides(shape)),
        };
        // SAFETY: planning reads only tables, and every place of one is a static value.
        unsafe { raw::tensor(Device::cpu(), address, dtype, shape, &strides) }.map(Some)
    }

    fn output(&self, name: &str, shape: &[usize]) -> Result<Option<TensorMut<'static>>> {
        let Some(dtype) = self.output_dtypes.get(name) else { return Ok(None) };
        let (dtype, strides) = (dtype_named(name, dtype)?, dense_strides(shape));
        self.output_shapes.borrow_mut().insert(name.into(), shape.into());
        // SAFETY: the plan never runs.
        unsafe { raw::tensor_mut(Device::cpu(), self.new_address(), dtype, shape, &strides) }
            .map(Some)
    }

    fn shape_of_input(&self, name: &str) -> &[usize] {
        self.inputs.get(name).map_or(&[], |(_, shape)| shape)
    }
}

/// Refuses what the handler would refuse for these types and shapes. Returns its outputs' shapes.
#[pyfunction]
pub fn xla_check(
    call: &str,
    inputs: HashMap<String, (String, Vec<usize>)>,
    output_dtypes: HashMap<String, String>,
) -> PyResult<HashMap<String, Vec<usize>>> {
    let (output_shapes, addresses) = (RefCell::default(), RefCell::new(1..));
    let traced = Traced { inputs, output_dtypes, output_shapes, addresses };
    let call = Call::parse(call.as_bytes()).map_err(raise)?;
    call.plan(&traced).map_err(|error| raise_as(error, NAMES))?;
    Ok(traced.output_shapes.into_inner())
}
