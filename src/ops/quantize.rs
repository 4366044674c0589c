//! From activations to FP8 and its scales.

use super::output;
use super::product::check_matrix;
use super::validator::{Role, Validator};
use crate::ir::{Aux, AuxKind, Format, MOST_MAXIMA, Quantize, Source, Work};
use crate::{DType, Options, Plan, Result, Scaling, Tensor, TensorMut};

/// Makes `out` and `scales` stand for `x` of `[T, K]`, as the left operand of
/// [`Product::fp8`](crate::Product::fp8). The type of `out` decides the format.
///
/// A scale is the largest magnitude among its elements over the format's largest value, but at
/// least f32's smallest normal one. Each element is divided by it, and rounded to nearest even. A
/// NaN or an infinity gives a scale that is not finite. Of the options, only `max_sms` counts.
pub fn quantize_fp8<'a>(
    x: Tensor<'a>,
    (out, scales): (TensorMut<'a>, TensorMut<'a>),
    scaling: Scaling,
    options: &Options,
) -> Result<Plan<'a>> {
    output::check_options(options)?;
    check_matrix("x", &x.0)?;
    let mut validator = Validator::default();
    let (from, (rows, cols)) = validator.matrix("x", &x.0)?;
    let inputs = validator.regions.len();
    output::check_shape("out".into(), &out.0, &[rows, cols])?;
    validator.role = Role::Input(&DType::FP8);
    let to = validator.matrix("out", &out.0)?.0.matrix;
    let [of_x, _] = scaling.scale_formats();
    let format = Format { element: out.dtype(), scales: Some(of_x) };
    let scales = validator.scales(("scales", &scales.0), of_x, None, (rows, cols))?.first;
    validator.check_overlap(inputs)?;

    let maxima = validator.scratch.words(if scaling == Scaling::Tensor { MOST_MAXIMA } else { 0 });
    let from = Source::Rows(from.matrix, rows);
    let kind = AuxKind::Quantize(Quantize { from, cols, format, to, scales, maxima });
    validator.plan([Work::Aux(Aux { dtype: x.dtype(), kind, max_sms: options.max_sms })], options)
}
