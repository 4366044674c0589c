//! The private native module of the Python package. It only translates arguments.

mod call;
mod dry_run;
mod errors;
mod experts;
mod field;
mod gemm;
mod routing;
mod segments;
mod sparse;
mod tensors;
mod weights;
mod xla;

use std::ffi::OsString;

use groupmm::{BackendKind, Device, Error};
use pyo3::prelude::*;

use crate::errors::{raise, raise_quoting};

/// From `cpu`, `cuda:1` or `hip:0`; or the preferred device.
fn device_named(name: Option<&str>) -> PyResult<Device> {
    let Some(name) = name else { return Device::preferred().map_err(raise) };
    let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
    match (kind, ordinal.parse()) {
        ("cpu", Ok(_)) => Ok(Device::cpu()),
        ("cuda", Ok(ordinal)) => Device::new(BackendKind::Cutlass, ordinal).map_err(raise),
        ("hip", Ok(ordinal)) => Device::new(BackendKind::Ck, ordinal).map_err(raise),
        _ => {
            let rule = "`device` is {}, but must be cpu, cuda or hip, with an optional `:index`";
            Err(raise_quoting(Error::InvalidArgument(rule.into()), format!("{name:?}")))
        }
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::dry_run::dry_run;
    #[pymodule_export]
    use super::experts::{explain_moe, moe, moe_backward, moe_workspace_bytes, quantize};
    #[pymodule_export]
    use super::gemm::{explain, multiply};
    #[pymodule_export]
    use super::routing::{permute, sort_slots};
    #[pymodule_export]
    use super::segments::segments;
    #[pymodule_export]
    use super::sparse::{index_blocks, layout_len, sparse_multiply};
    #[pymodule_export]
    use super::weights::{check_weights, dequantize};
    #[pymodule_export]
    use super::xla::{xla_check, xla_handlers};
    use super::*;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_GROUPS: usize = groupmm::MAX_GROUPS;
    #[pymodule_export]
    const MAX_DIMENSION: usize = groupmm::MAX_DIMENSION;

    #[pyfunction]
    fn devices_json(py: Python<'_>) -> String {
        py.detach(|| groupmm::cli::devices_json().to_string())
    }

    #[pyfunction]
    fn init(py: Python<'_>, device: Option<&str>) -> PyResult<()> {
        py.detach(|| device_named(device)?.init().map_err(raise))
    }

    #[pyfunction]
    fn check_device(py: Python<'_>, device: Option<&str>) -> PyResult<()> {
        py.detach(|| device_named(device)?.check().map_err(raise))
    }

    #[pyfunction]
    fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
        py.detach(|| groupmm::cli::main(words))
    }
}
