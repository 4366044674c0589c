//! FP8 factors, and the scales that give them their values.

use std::fmt;

use super::intake::{Intake, Name, Role};
use super::product::views;
use super::{Groups, Matrix, Product, Shape};
use crate::error::require;
use crate::view::View;
use crate::{DType, Operand, Result, Tensor};

/// The side of a block of scales.
pub(crate) const BLOCK: usize = 128;

/// Which elements of an FP8 product's factors share a scale. An element stands for its value
/// times its scale, which is f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// All of `a`, and all of each group's `b`: a scalar and `[G]`.
    Tensor,
    /// Each row of `a`, and each column of `b`: `[T]` and `[G, N]`.
    Row,
    /// 1 x 128 of `a`, and 128 x 128 of `b`: `[T, ⌈K/128⌉]` and `[G, ⌈K/128⌉, ⌈N/128⌉]`.
    Block,
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tensor => "tensor",
            Self::Row => "row",
            Self::Block => "block",
        })
    }
}

/// Checked scales. A stride is 0 along what a scale does not vary with.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Scales {
    pub scaling: Scaling,
    /// Rows x blocks of depth.
    pub a: Matrix,
    pub b: WeightScales,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct WeightScales {
    /// Blocks of depth x columns, or x blocks of columns.
    pub first: Matrix,
    pub group_stride: usize,
}

impl Scaling {
    /// That of the scales of `rows` x `depth` activations.
    pub fn shape_for(self, rows: usize, depth: usize) -> Vec<usize> {
        match self {
            Self::Tensor => vec![],
            Self::Row => vec![rows],
            Self::Block => vec![rows, depth.div_ceil(BLOCK)],
        }
    }

    pub(crate) fn shape_for_weights(self, [groups, k, n]: [usize; 3]) -> Vec<usize> {
        match self {
            Self::Tensor => vec![groups],
            Self::Row => vec![groups, n],
            Self::Block => vec![groups, k.div_ceil(BLOCK), n.div_ceil(BLOCK)],
        }
    }

    /// Returns the strides, and then zeros.
    fn check(
        self,
        intake: &mut Intake,
        name: &'static str,
        view: &View,
        shape: &[usize],
    ) -> Result<[usize; 3]> {
        intake.admit_among(name.into(), view, &[DType::F32])?;
        require!(
            view.has_shape(shape) || (shape.is_empty() && view.has_shape(&[1])),
            "`{name}` has shape {:?}, but {self} scaling needs {shape:?}",
            view.shape()
        );
        Ok([0, 1, 2].map(|axis| if axis < shape.len() { view.axes[axis].stride } else { 0 }))
    }

    pub(super) fn of_activations(
        self,
        intake: &mut Intake,
        (name, view): (&'static str, &View),
        (rows, depth): (usize, usize),
    ) -> Result<Matrix> {
        let [row_stride, col_stride, _] =
            self.check(intake, name, view, &self.shape_for(rows, depth))?;
        Ok(Matrix { address: view.address, is_staged: false, row_stride, col_stride })
    }

    pub(super) fn of_weights(
        self,
        intake: &mut Intake,
        (name, view): (&'static str, &View),
        [groups, k, n]: [usize; 3],
    ) -> Result<WeightScales> {
        let shape = self.shape_for_weights([groups, k, n]);
        let [group_stride, second, third] = self.check(intake, name, view, &shape)?;
        let (row_stride, col_stride) =
            if self == Self::Row { (0, second) } else { (second, third) };
        let first = Matrix { address: view.address, is_staged: false, row_stride, col_stride };
        Ok(WeightScales { first, group_stride })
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
        super::product::check_matrix("a", &a.0)?;
        let intake = Intake::for_role(Role::Fp8Factor);
        let mut product = Self::of_ragged_rows(intake, &a.0, &views(b), groups)?;
        let (Shape { m, n, k }, intake) = (product.geometry.shape, &mut product.intake);
        let a = scaling.of_activations(intake, ("scale_a", &scale_a.0), (m, k))?;
        let b = if product.is_open {
            intake.admit_among(Name::from("scale_b"), &scale_b.0, &[DType::F32])?;
            WeightScales { first: Matrix::default(), group_stride: 0 }
        } else {
            scaling.of_weights(intake, ("scale_b", &scale_b.0), [product.geometry.groups, k, n])?
        };
        product.scales = Some(Scales { scaling, a, b });
        Ok(product)
    }
}
