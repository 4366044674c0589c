//! The core's errors as Python's exceptions.

use groupmm::Error;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;

/// Builds one of `groupmm/_errors.py`. `name_of` maps each operand, and `text_of` all between them.
fn exception(
    error: Error,
    name_of: impl Fn(&str) -> &str,
    text_of: impl Fn(&str) -> String,
) -> PyErr {
    let class = match error {
        Error::InvalidArgument(_) | Error::Unsupported(_) | Error::BadOffsets(_) => {
            "ArgumentValueError"
        }
        Error::InvalidType(_) => "ArgumentTypeError",
        Error::OutOfMemory(message) => return PyMemoryError::new_err(message),
        _ => return PyRuntimeError::new_err(error.to_string()),
    };
    let convert =
        |(index, part)| if index % 2 == 0 { text_of(part) } else { name_of(part).to_owned() };
    let parts = Vec::from_iter(error.parts().into_iter().enumerate().map(convert));
    let build = |py: Python<'_>| {
        let exception = py.import("groupmm._errors")?.getattr(class)?.call0()?;
        exception.setattr("parts", parts).map(|()| PyErr::from_value(exception))
    };
    Python::attach(build).unwrap_or_else(|failure| failure)
}

pub fn raise(error: Error) -> PyErr {
    raise_as(error, &[])
}

/// `names` pairs the core's names of operands with Python's.
pub fn raise_as(error: Error, names: &'static [(&str, &str)]) -> PyErr {
    let lookup = |name: &str| names.iter().find(|(core, _)| *core == name).map(|pair| pair.1);
    exception(error, |name| lookup(name).unwrap_or(name), str::to_owned)
}

/// Puts text that comes from the user in place of the message's `{}`. It is no operand, whatever
/// it says.
pub fn raise_quoting(error: Error, quoted: impl ToString) -> PyErr {
    exception(error, |name| name, |text| text.replace("{}", &quoted.to_string()))
}

pub fn bad_value(message: impl Into<String>) -> PyErr {
    raise(Error::InvalidArgument(message.into()))
}

pub fn bad_type(message: impl Into<String>) -> PyErr {
    raise(Error::InvalidType(message.into()))
}
