//! The private native module of the Python package. It only translates arguments.

mod call;
mod dry_run;
mod experts;
mod segments;
mod sparse;
mod tensors;

use std::ffi::OsString;

use groupmm::{BackendKind, Device, Error};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

fn raise(error: Error) -> PyErr {
    raise_with(error, |message| message)
}

fn raise_with(error: Error, reword: impl FnOnce(String) -> String) -> PyErr {
    let message = reword(error.to_string());
    match error {
        Error::InvalidArgument(_) | Error::Unsupported(_) | Error::BadOffsets(_) => {
            PyValueError::new_err(message)
        }
        Error::InvalidType(_) => PyTypeError::new_err(message),
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// From `cpu`, `cuda:1` or `hip:0`; or the preferred device.
fn device_named(name: Option<&str>) -> groupmm::Result<Device> {
    let Some(name) = name else { return Device::preferred() };
    let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
    match (kind, ordinal.parse()) {
        ("cpu", Ok(_)) => Ok(Device::cpu()),
        ("cuda", Ok(ordinal)) => Device::new(BackendKind::Cutlass, ordinal),
        ("hip", Ok(ordinal)) => Device::new(BackendKind::Ck, ordinal),
        _ => Err(Error::InvalidArgument(format!(
            "`device` is {name:?}, but must be cpu, cuda or hip, with an optional `:index`"
        ))),
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::call::{explain, multiply};
    #[pymodule_export]
    use super::dry_run::dry_run;
    #[pymodule_export]
    use super::experts::{moe, moe_backward, quantize};
    #[pymodule_export]
    use super::segments::segments;
    #[pymodule_export]
    use super::sparse::{index_blocks, layout_len, sparse_multiply};
    use super::*;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_GROUPS: usize = groupmm::MAX_GROUPS;
    #[pymodule_export]
    const MAX_DIMENSION: usize = groupmm::MAX_DIMENSION;

    #[pyfunction]
    fn check_result(shape: Vec<usize>) -> PyResult<()> {
        tensors::check_result(&shape)
    }

    #[pyfunction]
    fn devices_json(py: Python<'_>) -> String {
        py.detach(|| groupmm::cli::devices_json().to_string())
    }

    #[pyfunction]
    fn init(py: Python<'_>, device: Option<&str>) -> PyResult<()> {
        py.detach(|| device_named(device)?.init()).map_err(raise)
    }

    #[pyfunction]
    fn check_device(py: Python<'_>, device: Option<&str>) -> PyResult<()> {
        py.detach(|| device_named(device)?.check()).map_err(raise)
    }

    #[pyfunction]
    fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
        py.detach(|| groupmm::cli::main(words))
    }
}
