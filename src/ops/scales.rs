//! Quantised operands, and the scales that give them their values.

use super::product::{check_matrix, views};
use super::validator::{Role, Validator};
use super::{Groups, Product};
use crate::error::require;
use crate::ir::{Extent, Matrix, ScaleFormat, Shape, Stack};
use crate::view::View;
use crate::{DType, Operand, Result, Scaling, Tensor};

impl Validator {
    /// Takes the scales of a matrix of that extent, or with `groups` of so many.
    pub fn scales(
        &mut self,
        (name, view): (&'static str, &View),
        format: ScaleFormat,
        groups: Option<usize>,
        extent: Extent,
    ) -> Result<Stack> {
        self.take_among(name.into(), view, &[format.dtype])?;
        let shape = Vec::from_iter(groups.into_iter().chain(format.shape(extent)));
        require!(
            view.has_shape(&shape) || (shape.is_empty() && view.has_shape(&[1])),
            "`{name}` has shape {:?}, but {format} scaling needs {shape:?}",
            view.shape()
        );
        let mut strides = view.axes.iter().map(|axis| axis.stride);
        let group_stride = groups.and_then(|_| strides.next()).unwrap_or(0);
        Ok(Stack { first: Matrix::at(view.address, format.strides(strides)), group_stride })
    }
}

impl<'a> Product<'a> {
    /// [`Product::ragged_rows`] of `[T, K]` and `[G, K, N]` in one of the FP8 formats, each with its
    /// scales. The output and a bias may be bf16, f16 or f32.
    pub fn fp8(
        (a, scale_a): (Tensor<'a>, Tensor<'a>),
        (b, scale_b): (impl Into<Operand<Tensor<'a>>>, Tensor<'a>),
        groups: Groups<'a>,
        scaling: Scaling,
    ) -> Result<Self> {
        check_matrix("a", &a.0)?;
        let validator = Validator::for_role(Role::Input(&DType::FP8));
        let mut product = Self::of_ragged_rows(validator, &a.0, &views(b), groups)?;
        let (Shape { m, n, k }, groups) = (product.geometry.shape, Some(product.geometry.groups));
        let ([of_a, of_b], validator) = (scaling.scale_formats(), &mut product.validator);
        let a = validator.scales(("scale_a", &scale_a.0), of_a, None, (m, k))?;
        let b = if product.has_unknown_shape {
            validator.take_among("scale_b".into(), &scale_b.0, &[of_b.dtype])?;
            Stack::default()
        } else {
            validator.scales(("scale_b", &scale_b.0), of_b, groups, (k, n))?
        };
        (product.a, product.b) = (product.a.with_scales(of_a, a), product.b.with_scales(of_b, b));
        Ok(product)
    }
}
