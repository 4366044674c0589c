//! The forms of a call: each constructor checks its inputs and lowers them to one geometry.

use std::marker::PhantomData;

use super::validator::{Name, PerGroup, Role, Validator};
use super::{GroupWeights, Groups};
use crate::error::require;
use crate::host::{self, TryGrow};
use crate::ir::{self, Adapters, Extent, Form, Geometry, Matrix, Offsets, Shape};
use crate::view::View;
use crate::{Error, Operand, Result, Tensor};

/// The checked inputs of `d = alpha * a * b + bias`, for each group. [`Product::plan`] adds the
/// output.
///
/// Below, T is the ragged dimension and G the number of groups. Transposes are strides, so weights
/// are always `[G, K, N]` in shape. An operand written `[..., K]` may have any outer dimensions,
/// which count as its rows. Any stack may be a list instead, and [`GroupWeights`] may be quantised.
#[derive(Debug, Clone)]
pub struct Product<'a> {
    pub(super) geometry: Geometry,
    pub(super) a: ir::Operand,
    pub(super) b: ir::Operand,
    pub(super) bias: Option<ir::Operand>,
    pub(super) adapters: Option<Adapters>,
    pub(super) result: Operand<Vec<usize>>,
    /// Whether the result is the transpose of `d`, as for ragged columns.
    pub(super) is_transposed: bool,
    /// Whether the result's shape depends on an empty list, which has none.
    pub(super) has_unknown_shape: bool,
    pub(super) validator: Validator,
    inputs: PhantomData<Tensor<'a>>,
}

pub(super) fn views<'a>(operand: impl Into<Operand<Tensor<'a>>>) -> Operand<View> {
    operand.into().map(|tensor| tensor.0)
}

pub(super) fn check_k(
    a: impl Into<Name>,
    a_cols: usize,
    b: impl Into<Name>,
    extent: Extent,
) -> Result<()> {
    let (a, b, (b_rows, b_cols)) = (a.into(), b.into(), extent);
    let hint = || {
        if b_cols == a_cols { format!("; did you mean to transpose {b}?") } else { String::new() }
    };
    require!(a_cols == b_rows, "{a} has {a_cols} columns, but {b} has {b_rows} rows{}", hint());
    Ok(())
}

fn check_groups(first: &str, groups: usize, second: &str, other: usize) -> Result<()> {
    require!(groups == other, "`{first}` has {groups} groups, but `{second}` has {other}");
    Ok(())
}

pub(super) fn check_matrix(name: &str, view: &View) -> Result<()> {
    require!(view.axes.len() == 2, "`{name}` has shape {:?}, but must be 2-D", view.shape());
    Ok(())
}

/// The outer dimensions of `view`, and then `cols`.
pub(super) fn with_cols(view: &View, cols: usize) -> Result<Vec<usize>> {
    let outer = &view.axes[..view.axes.len() - 1];
    host::collect(outer.iter().map(|axis| axis.len).chain([cols]))
}

impl<'a> Product<'a> {
    pub(super) fn new(
        validator: Validator,
        geometry: Geometry,
        [a, b]: [ir::Operand; 2],
        result: impl Into<Operand<Vec<usize>>>,
    ) -> Self {
        let (result, inputs) = (result.into(), PhantomData);
        let (is_transposed, has_unknown_shape) = (false, false);
        let (bias, adapters) = (None, None);
        Self {
            geometry,
            a,
            b,
            bias,
            adapters,
            result,
            is_transposed,
            has_unknown_shape,
            validator,
            inputs,
        }
    }

    /// `[..., K]` x `[G, K, N]` -> `[..., N]`: each group of rows meets its own weights.
    pub fn ragged_rows(
        a: Tensor<'a>,
        b: impl Into<GroupWeights<'a>>,
        groups: Groups<'a>,
    ) -> Result<Self> {
        Self::of_ragged_rows(Validator::default(), &a.0, b.into(), groups)
    }

    pub(super) fn of_ragged_rows(
        mut validator: Validator,
        a: &View,
        b: GroupWeights<'a>,
        groups: Groups<'a>,
    ) -> Result<Self> {
        let (rows, (m, k)) = validator.matrix("a", a)?;
        let weights = validator.weights("b", b)?;
        let (other_k, n) = weights.extent.unwrap_or((k, 0));
        check_k("a", k, "b", (other_k, n))?;
        let offsets = groups.check(&mut validator, "a", m)?;
        check_groups("b", weights.groups, groups.name(), offsets.0)?;
        let geometry = Geometry::new(Form::RaggedRows, offsets, Shape { m, n, k });
        let (has_unknown_shape, operands) =
            (weights.extent.is_none(), [rows.into(), weights.operand]);
        Ok(Self { has_unknown_shape, ..Self::new(validator, geometry, operands, with_cols(a, n)?) })
    }

    /// `[G, M, K]` x `[K, T]` -> `[M, T]`: the transpose of ragged rows, so a bias is `[G, M]`.
    pub fn ragged_columns(
        a: impl Into<GroupWeights<'a>>,
        b: Tensor<'a>,
        groups: Groups<'a>,
    ) -> Result<Self> {
        let (mut validator, a) = (Validator::default(), a.into());
        if let GroupWeights::Quantized(_) = a {
            validator.take("b".into(), &b.0)?;
        }
        let weights = validator.weights("a", a)?;
        check_matrix("b", &b.0)?;
        let (columns, (k, m)) = validator.matrix("b", &b.0)?;
        let (n, other_k) = weights.extent.unwrap_or((0, k));
        check_k("a", other_k, "b", (k, m))?;
        let offsets = groups.check(&mut validator, "b", m)?;
        check_groups("a", weights.groups, groups.name(), offsets.0)?;
        let geometry = Geometry::new(Form::RaggedRows, offsets, Shape { m, n, k });
        let has_unknown_shape = weights.extent.is_none();
        let operands = [columns.into(), weights.operand].map(ir::Operand::transposed);
        Ok(Self {
            is_transposed: true,
            has_unknown_shape,
            ..Self::new(validator, geometry, operands, vec![n, m])
        })
    }

    /// `[M, T]` x `[T, N]` -> `[G, M, N]`: ragged K, in which each group sums over its own part of T.
    pub fn ragged_depth(a: Tensor<'a>, b: Tensor<'a>, groups: Groups<'a>) -> Result<Self> {
        check_matrix("a", &a.0)?;
        check_matrix("b", &b.0)?;
        let mut validator = Validator::default();
        let (left, (m, k)) = validator.matrix("a", &a.0)?;
        let (right, (other_k, n)) = validator.matrix("b", &b.0)?;
        check_k("a", k, "b", (other_k, n))?;
        let offsets = groups.check(&mut validator, "b", k)?;
        let result = vec![offsets.0, m, n];
        let geometry = Geometry::new(Form::RaggedK, offsets, Shape { m, n, k });
        Ok(Self::new(validator, geometry, [left.into(), right.into()], result))
    }

    /// `[..., K]` and `[..., N]` -> `[G, K, N]`: the weight gradient of [`Product::ragged_rows`],
    /// which is each group's rows of `x`, transposed, times those of `dy`.
    pub fn wgrad(x: Tensor<'a>, dy: Tensor<'a>, groups: Groups<'a>) -> Result<Self> {
        let mut validator = Validator::default();
        let (left, (k, m)) = validator.matrix("x", &x.0)?;
        let (right, (rows, n)) = validator.matrix("dy", &dy.0)?;
        require!(k == rows, "`x` has {k} rows, but `dy` has {rows}");
        let offsets = groups.check(&mut validator, "x", k)?;
        let result = vec![offsets.0, m, n];
        let geometry = Geometry::new(Form::RaggedK, offsets, Shape { m, n, k });
        let operands = [ir::Operand::from(left).transposed(), right.into()];
        Ok(Self::new(validator, geometry, operands, result))
    }

    /// `[G, M, K]` x `[G, K, N]` -> `[G, M, N]`.
    pub fn batched(
        a: impl Into<Operand<Tensor<'a>>>,
        b: impl Into<GroupWeights<'a>>,
    ) -> Result<Self> {
        let (mut validator, b) = (Validator::default(), b.into());
        let left = validator.per_group("a", &views(a), 3)?;
        let right = match left.extent {
            Some(_) => validator.weights("b", b)?,
            None => {
                validator.weights("b", b.plain("b", "an empty list has no type for it")?.into())?
            }
        };
        check_groups("a", left.groups, "b", right.groups)?;
        let has_unknown_shape = left.extent.is_none() || right.extent.is_none();
        let ((m, k), (other_k, n)) =
            (left.extent.unwrap_or_default(), right.extent.unwrap_or_default());
        if !has_unknown_shape {
            check_k("a", k, "b", (other_k, n))?;
        }
        let geometry =
            Geometry::new(Form::Batched, (left.groups, Offsets::None), Shape { m, n, k });
        let (result, operands) = (vec![left.groups, m, n], [left.operand, right.operand]);
        Ok(Self { has_unknown_shape, ..Self::new(validator, geometry, operands, result) })
    }

    /// G x `[..., K]` and G x `[..., N]` -> G x `[..., N]`: each group has a shape of its own.
    /// The rows of each `b` are its K, and the output is a list.
    pub fn list(a: Vec<Tensor<'a>>, b: Vec<Tensor<'a>>) -> Result<Self> {
        check_groups("a", a.len(), "b", b.len())?;
        let (a, b, mut validator) = (views(a), views(b), Validator::default());
        let (left, left_extents) = validator.list("a", a.as_slice())?;
        let (right, right_extents) = validator.list("b", b.as_slice())?;
        let (mut shapes, mut result) = (Vec::new(), Vec::new());
        for (i, ((m, k), (other_k, n))) in left_extents.into_iter().zip(right_extents).enumerate() {
            check_k(Name("a", Some(i)), k, Name("b", Some(i)), (other_k, n))?;
            shapes.try_push(Shape { m, n, k })?;
            result.try_push(with_cols(&a.as_slice()[i], n)?)?;
        }
        Ok(Self::new(validator, Geometry::list(shapes), [left, right], result))
    }

    /// The form that PyTorch's `grouped_mm` would take. With offsets the ranks select it, a list
    /// counting as 3-D. With sizes it is ragged rows, and with neither it is batched.
    pub fn grouped_mm(
        a: impl Into<GroupWeights<'a>>,
        b: impl Into<GroupWeights<'a>>,
        groups: Option<Groups<'a>>,
    ) -> Result<Self> {
        use {GroupWeights::Plain, Operand::One};
        let (a, b) = (a.into(), b.into());
        let rank = |operand: &GroupWeights| match operand {
            Plain(One(tensor)) => tensor.0.axes.len(),
            _ => 3,
        };
        let (a_rank, b_rank) = (rank(&a), rank(&b));
        let refuse = |rule: &str| {
            Err(Error::InvalidArgument(format!("`a` is {a_rank}-D and `b` is {b_rank}-D; {rule}")))
        };
        let Some(groups) = groups else {
            return match (a_rank, b_rank) {
                (3, 3) => Self::batched(a.plain("a", "in a batch only `b` may be")?, b),
                _ => refuse("without `offs` or `sizes`, both must be 3-D"),
            };
        };
        match (a, b) {
            (Plain(One(a)), b) if groups.are_sizes || (a_rank, b_rank) == (2, 3) => {
                Self::ragged_rows(a, b, groups)
            }
            (a, _) if groups.are_sizes => {
                a.plain("a", "with `sizes` only `b` may be")?;
                refuse("with `sizes`, `a` must be one tensor, not a list")
            }
            (Plain(One(a)), Plain(One(b))) if (a_rank, b_rank) == (2, 2) => {
                Self::ragged_depth(a, b, groups)
            }
            (a, Plain(One(b))) if (a_rank, b_rank) == (3, 2) => Self::ragged_columns(a, b, groups),
            _ => refuse(
                "with `offs`, one must be 2-D and the other 2-D or 3-D. Pass `sizes` to flatten \
                 `a`, or neither for a batch",
            ),
        }
    }

    /// Sums each group's rows, in a fixed order: the bias gradient. With `groups`, `x` is
    /// `[..., N]`; without, it is `[G, M, N]`. Both give `[G, N]`. A list gives a list of `[N]`.
    pub fn column_sums(
        x: impl Into<Operand<Tensor<'a>>>,
        groups: Option<Groups<'a>>,
    ) -> Result<Self> {
        let mut validator = Validator::default();
        let shape = |(k, n): Extent| Shape { m: 1, n, k };
        let (mut geometry, rows, result) = match (views(x), groups) {
            (Operand::One(x), Some(groups)) => {
                let (rows, extent) = validator.matrix("x", &x)?;
                let offsets = groups.check(&mut validator, "x", extent.0)?;
                let result = Operand::One(vec![offsets.0, extent.1]);
                (Geometry::new(Form::RaggedK, offsets, shape(extent)), rows.into(), result)
            }
            (Operand::List(x), groups) => {
                require!(groups.is_none(), "`x` is a list, which sizes or offsets cannot cut");
                let (rows, extents) = validator.list("x", &x)?;
                let result = host::try_collect(extents.iter().map(|&(_, n)| host::collect([n])))?;
                let shapes = host::collect(extents.into_iter().map(shape))?;
                (Geometry::list(shapes), rows, Operand::List(result))
            }
            (stack, None) => {
                let PerGroup { operand, groups, extent } = validator.per_group("x", &stack, 3)?;
                let shape = shape(extent.unwrap_or_default());
                let geometry = Geometry::new(Form::Batched, (groups, Offsets::None), shape);
                (geometry, operand, Operand::One(vec![groups, shape.n]))
            }
        };
        geometry.a_is_ones = true;
        let ones = Matrix::default().typed(validator.dtype()).into();
        Ok(Self::new(validator, geometry, [ones, rows], result))
    }

    /// Adds a row to every row of each group's result: `[G, N]`, or a list of `[N]`, in the inputs'
    /// type or f32.
    pub fn with_bias(mut self, bias: impl Into<Operand<Tensor<'a>>>) -> Result<Self> {
        require!(self.adapters.is_none(), "segments take no `bias`");
        let bias = views(bias);
        self.validator.role = Role::Bias;
        let (operand, extents) = match &bias {
            Operand::List(rows) => self.validator.list("bias", rows)?,
            stack => {
                let PerGroup { operand, groups, extent } =
                    self.validator.per_group("bias", stack, 2)?;
                (operand, host::collect(std::iter::repeat_n(extent.unwrap_or_default(), groups))?)
            }
        };
        let groups = self.geometry.groups;
        require!(
            extents.len() == groups,
            "`bias` has {} groups, but the call has {groups}",
            extents.len()
        );
        for (group, (rows, cols)) in extents.into_iter().enumerate() {
            let n = self.geometry.shape_of(group).n;
            require!(
                (rows, cols) == (1, n),
                "`bias[{group}]` is {rows} x {cols}, but must be one row of {n}"
            );
        }
        self.bias = (!bias.as_slice().is_empty()).then_some(operand);
        Ok(self)
    }

    /// The shape that the output must have. Where that is a stack, a list serves too.
    pub fn result_shape(&self) -> &Operand<Vec<usize>> {
        &self.result
    }
}
