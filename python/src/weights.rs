//! Weights that may be quantised. Those come as an object that has a checkpoint's tensors.

use groupmm::{GroupWeights, Operand, Options, QuantizedWeights, Tensor, WeightFormat};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::call::launch;
use crate::errors::{bad_type, raise};
use crate::field::{Field, field};
use crate::tensors::{Held, Name, Object, Torch, map_each};

const FORMATS: &[(&str, WeightFormat)] = &[
    ("mxfp4", WeightFormat::Mxfp4),
    ("nvfp4", WeightFormat::Nvfp4),
    ("int4", WeightFormat::Int4),
    ("fp8", WeightFormat::Fp8),
];

pub struct Quantized<'py> {
    format: WeightFormat,
    /// The codes, the scales, and then any global scales and any zero points.
    tensors: Vec<Held<'py>>,
    has_global_scales: bool,
    is_transposed: bool,
}

impl<'py> Quantized<'py> {
    fn read(given: &Object<'py>) -> PyResult<Self> {
        let (torch, format) = (Torch::get(given.py())?, field!(given, "format").pick(FORMATS)?);
        let name = if format == WeightFormat::Fp8 { "weights" } else { "packed" };
        let required = [Field { name, ..field!(given, "packed") }, field!(given, "scales")];
        let optional = [field!(given, "global_scales"), field!(given, "zero_points")];
        let fields = required.iter().chain(optional.iter().filter_map(Field::given));
        let tensors = fields.map(|field| torch.stored(Name(field.name, None), &field.value));
        Ok(Self {
            format,
            tensors: tensors.collect::<PyResult<_>>()?,
            has_global_scales: optional[0].given().is_some(),
            is_transposed: field!(given, "is_transposed").value.is_truthy()?,
        })
    }

    fn checked(&self) -> PyResult<QuantizedWeights<'_>> {
        let required = (self.tensors[0].input()?, self.tensors[1].input()?);
        let mut rest = self.tensors[2..].iter().map(Held::input);
        let global_scales = self.has_global_scales.then(|| rest.next()).flatten().transpose()?;
        let weights =
            QuantizedWeights::new(self.format, required, global_scales, rest.next().transpose()?);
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
