//! A call is a named tuple of `groupmm/torch/`. This reads its fields, and names them in errors.

use groupmm::{DType, Error, Operand};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyFloat;

use crate::errors::{bad_type, raise_quoting};
use crate::tensors::{Held, Name, Object, Torch};

pub struct Field<'py> {
    pub name: &'static str,
    pub value: Object<'py>,
}

/// The call's field of that name. Python always makes it.
macro_rules! field {
    ($call:expr, $name:literal) => {
        $crate::field::Field {
            name: $name,
            value: $call.getattr(pyo3::intern!($call.py(), $name))?,
        }
    };
}
pub(crate) use field;

impl<'py> Field<'py> {
    /// Under the name that the user knows it by.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn given(&self) -> Option<&Self> {
        (!self.value.is_none()).then_some(self)
    }

    pub fn is_tensor(&self) -> PyResult<bool> {
        Torch::get(self.value.py())?.is_tensor(&self.value)
    }

    pub fn tensor(&self) -> PyResult<Held<'py>> {
        Torch::get(self.value.py())?.tensor(Name(self.name, None), &self.value)
    }

    pub fn optional_tensor(&self) -> PyResult<Option<Held<'py>>> {
        self.given().map(Self::tensor).transpose()
    }

    pub fn operand(&self) -> PyResult<Operand<Held<'py>>> {
        Torch::get(self.value.py())?.operand(self.name, &self.value)
    }

    pub fn dtype(&self) -> PyResult<DType> {
        Torch::get(self.value.py())?.dtype(Name(self.name, None), &self.value)
    }

    pub fn must_be(&self, kind: &str, cause: &PyErr) -> PyErr {
        let (py, rule) = (self.value.py(), format!("`{}` must be {kind}: {{}}", self.name));
        let is_type = cause.is_instance_of::<PyTypeError>(py);
        let variant = if is_type { Error::InvalidType } else { Error::InvalidArgument };
        raise_quoting(variant(rule), cause.value(py))
    }

    pub fn convert<T: FromPyObjectOwned<'py>>(&self, kind: &str) -> PyResult<T> {
        self.value.extract().map_err(Into::into).map_err(|cause| self.must_be(kind, &cause))
    }

    pub fn number(&self) -> PyResult<f32> {
        if !self.value.is_instance_of::<PyFloat>() && self.is_tensor()? {
            // Reading it would wait for a GPU, and lose its gradient.
            return Err(bad_type(format!("`{}` must be a number, not a tensor", self.name)));
        }
        self.convert("a number")
    }

    /// What a string means, among the `known` ones.
    pub fn pick<T: Copy>(&self, known: &[(&str, T)]) -> PyResult<T> {
        let word: String = self.convert("a string")?;
        let found = known.iter().find(|(known, _)| *known == word);
        found.map(|&(_, meaning)| meaning).ok_or_else(|| {
            let words = Vec::from_iter(known.iter().map(|(known, _)| format!("{known:?}")));
            let rule = format!("`{}` is {{}}, but must be one of {}", self.name, words.join(", "));
            raise_quoting(Error::InvalidArgument(rule), format!("{word:?}"))
        })
    }
}
