//! Weights that may be quantised. Those come as an object that has a checkpoint's tensors.

use groupmm::{GroupWeights, Operand, Options, QuantizedWeights, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::call::launch;
use crate::errors::{bad_type, bad_value, raise};
use crate::field::{Field, field};
use crate::tensors::{Held, Name, Object, Torch, map_each};

#[derive(Clone, Copy)]
enum Format {
    Mxfp4,
    Nvfp4,
    Int4,
    Fp8,
}

const FORMATS: &[(&str, Format)] = &[
    ("mxfp4", Format::Mxfp4),
    ("nvfp4", Format::Nvfp4),
    ("int4", Format::Int4),
    ("fp8", Format::Fp8),
];

pub struct Quantized<'py> {
    format: Format,
    /// The codes, the scales, and any global scales or zero points.
    tensors: Vec<Held<'py>>,
    is_transposed: bool,
}

impl<'py> Quantized<'py> {
    fn read(given: &Object<'py>) -> PyResult<Self> {
        let (torch, format) = (Torch::get(given.py())?, field!(given, "format").pick(FORMATS)?);
        let (global, zeros) = (field!(given, "global_scales"), field!(given, "zero_points"));
        let (packed, scales) = (field!(given, "packed"), field!(given, "scales"));
        let (packed, last, unused) = match format {
            Format::Mxfp4 => (packed, None, global.given().or(zeros.given())),
            Format::Nvfp4 => (packed, Some(&global), zeros.given()),
            Format::Int4 => (packed, zeros.given(), global.given()),
            Format::Fp8 => {
                (Field { name: "weights", ..packed }, None, global.given().or(zeros.given()))
            }
        };
        if let Some(Field { name, .. }) = unused {
            return Err(bad_value(format!("`{name}` is given, but this format has none")));
        }
        let fields = [&packed, &scales].into_iter().chain(last);
        let tensors = fields.map(|field| torch.stored(Name(field.name, None), &field.value));
        let is_transposed = field!(given, "is_transposed").value.is_truthy()?;
        Ok(Self { format, tensors: tensors.collect::<PyResult<_>>()?, is_transposed })
    }

    fn checked(&self) -> PyResult<QuantizedWeights<'_>> {
        let (packed, scales) = (self.tensors[0].input()?, self.tensors[1].input()?);
        let last = self.tensors.get(2).map(Held::input).transpose()?;
        let weights = match self.format {
            Format::Mxfp4 => QuantizedWeights::mxfp4(packed, scales),
            Format::Nvfp4 => {
                QuantizedWeights::nvfp4(packed, scales, last.expect("it has been read"))
            }
            Format::Int4 => QuantizedWeights::int4(packed, scales, last),
            Format::Fp8 => QuantizedWeights::fp8(packed, scales),
        };
        weights.map(|it| if self.is_transposed { it.transposed() } else { it }).map_err(raise)
    }
}

pub enum Weights<'py> {
    Plain(Operand<Held<'py>>),
    Quantized(Quantized<'py>),
}

impl<'py> Weights<'py> {
    pub fn read(field: &Field<'py>) -> PyResult<Self> {
        let is_plain = field.is_tensor()? || field.value.is_instance_of::<PyList>();
        match !is_plain && field.value.hasattr(intern!(field.value.py(), "packed"))? {
            true => Quantized::read(&field.value).map(Self::Quantized),
            false => field.operand().map(Self::Plain),
        }
    }

    pub fn tensors(&self) -> &[Held<'py>] {
        match self {
            Self::Plain(operand) => operand.as_slice(),
            Self::Quantized(quantized) => &quantized.tensors,
        }
    }

    /// The first tensor that has the call's type, if there is one.
    pub fn first(&self) -> Option<&Held<'py>> {
        self.tensors().first().filter(|_| matches!(self, Self::Plain(_)))
    }

    pub fn input(&self) -> PyResult<GroupWeights<'_>> {
        match self {
            Self::Plain(operand) => map_each(operand, Held::input).map(GroupWeights::Plain),
            Self::Quantized(quantized) => quantized.checked().map(Into::into),
        }
    }

    /// For a call that takes no quantised weights.
    pub fn plain(&self, name: &str) -> PyResult<Operand<Tensor<'_>>> {
        match self {
            Self::Plain(operand) => map_each(operand, Held::input),
            Self::Quantized(_) => Err(bad_type(format!(
                "`{name}` is quantised, but only grouped_mm without scales and moe take such weights"
            ))),
        }
    }
}

/// Returns the shape that the weights stand for.
#[pyfunction]
pub fn check_weights(weights: &Object<'_>) -> PyResult<(usize, usize, usize)> {
    Ok(Quantized::read(weights)?.checked()?.shape().into())
}

#[pyfunction]
pub fn dequantize<'py>(weights: &Object<'py>, out: Object<'py>) -> PyResult<()> {
    let (weights, out) = (Quantized::read(weights)?, Field { name: "out", value: out }.tensor()?);
    launch(weights.checked()?.dequantize(out.output()?, &Options::default()).map_err(raise)?, &out)
}
