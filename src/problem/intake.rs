//! Takes tensors in one by one: checks each against those before it, and flattens it to 2-D.

use std::fmt;

use super::layout::MatrixList;
use super::{MAX_DIMENSION, MAX_GROUPS, Matrix, Placement, overlap};
use crate::backend::WORKSPACE_ALIGNMENT;
use crate::error::{refuse, require};
use crate::host::TryGrow;
use crate::view::{Axis, View, dense_strides};
use crate::{DType, Device, Error, Operand, Result};

/// How an error refers to an operand, or to one entry of a list.
#[derive(Debug, Clone, Copy)]
pub(super) struct Name(pub &'static str, pub Option<usize>);

impl From<&'static str> for Name {
    fn from(name: &'static str) -> Self {
        Self(name, None)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(name, None) => write!(f, "`{name}`"),
            Self(name, Some(index)) => write!(f, "`{name}[{index}]`"),
        }
    }
}

/// An N-D operand whose leading dimensions have no single stride. It goes through a dense copy in
/// the workspace.
#[derive(Debug, Clone)]
pub(crate) struct Staged {
    /// Without its dimensions of length 1.
    pub view: View,
    pub offset: usize,
    pub is_output: bool,
}

impl Staged {
    pub fn copy_in(&self, workspace: usize) -> View {
        let mut copy = View { address: workspace + self.offset, ..self.view.clone() };
        for (axis, stride) in copy.axes.iter_mut().zip(dense_strides(&self.view.shape())) {
            axis.stride = stride;
        }
        copy
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Staging {
    pub operands: Vec<Staged>,
    pub bytes: usize,
}

/// The rows and columns of a matrix.
pub(super) type Extent = (usize, usize);

/// An operand that has a matrix for each group.
pub(super) struct PerGroup {
    pub placement: Placement,
    pub groups: usize,
    /// Unknown for an empty list.
    pub extent: Option<Extent>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Intake {
    /// The first tensor taken, which sets the device and the input type.
    first: Option<(Name, Device, DType)>,
    /// The non-empty tensors taken so far, for the overlap check.
    pub regions: Vec<(Name, View)>,
    pub staging: Staging,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Role {
    #[default]
    Factor,
    Fp8Factor,
    Bias,
    Output,
    Among(&'static [DType]),
}

pub(super) fn check_group_count(name: &'static str, groups: usize) -> Result<()> {
    require!(
        groups <= MAX_GROUPS,
        "`{name}` has {groups} groups; the limit is {MAX_GROUPS} (2^20)"
    );
    Ok(())
}

/// The one axis that walks `axes` in order, if there is one.
fn merge(axes: &[Axis], len: usize) -> Option<Axis> {
    let mut long = axes.iter().rev().filter(|axis| axis.len != 1);
    let Some(&inner) = long.next() else { return axes.last().copied() };
    let next = |reach: usize, axis: &Axis| (axis.stride == reach).then(|| reach * axis.len);
    long.try_fold(inner.stride * inner.len, next).map(|_| Axis { len, stride: inner.stride })
}

impl Intake {
    pub fn for_role(role: Role) -> Self {
        Self { role, ..Self::default() }
    }

    pub fn device_and_dtype(&self) -> Option<(Device, DType)> {
        self.first.map(|(_, device, dtype)| (device, dtype))
    }

    pub fn check_lengths(name: Name, view: &View) -> Result<()> {
        if let Some(axis) = view.axes.iter().find(|axis| axis.len > MAX_DIMENSION) {
            refuse!("{name} has a dimension of {}; the limit is {MAX_DIMENSION} (2^30)", axis.len);
        }
        Ok(())
    }

    /// The checks that tables share with every other tensor.
    pub fn record(&mut self, name: Name, view: &View) -> Result<()> {
        Self::check_lengths(name, view)?;
        if !view.is_empty() {
            let (address, dtype) = (view.address, view.dtype);
            require!(address != 0, "{name} has shape {:?}, but a null address", view.shape());
            require!(
                address % dtype.bytes() == 0,
                "{name} is at {address:#x}, which is not a multiple of the size of {dtype}"
            );
            self.regions.try_push((name, view.try_clone()?))?;
        }
        Ok(())
    }

    /// Takes a tensor in the current role, and does not flatten it.
    pub fn admit(&mut self, name: Name, view: &View) -> Result<()> {
        let (first, device, input) = *self.first.get_or_insert((name, view.device, view.dtype));
        let dtype = view.dtype;
        let among = |dtypes: &[DType]| {
            let names = || Vec::from_iter(dtypes.iter().map(DType::to_string)).join(" or ");
            (!dtypes.contains(&dtype)).then(|| format!("it must be {}", names()))
        };
        let unlike =
            || (dtype != input).then(|| format!("it must match {first}, which is {input}"));
        let rule = match self.role {
            Role::Among(dtypes) => among(dtypes),
            Role::Factor | Role::Fp8Factor if dtype == DType::U8 => {
                Some("MXFP4 and other packed formats are not supported".into())
            }
            Role::Fp8Factor => among(&DType::FP8).or_else(|| unlike().filter(|_| input.is_fp8())),
            Role::Factor if dtype.is_fp8() => {
                Some("it must be bf16, f16 or f32; an FP8 product needs its scales".into())
            }
            _ if !DType::FLOATS.contains(&dtype) => Some("it must be bf16, f16 or f32".into()),
            Role::Factor => unlike(),
            _ if !input.outputs().contains(&dtype) => {
                Some(format!("it must be f32 or match {first}, which is {input}"))
            }
            _ => None,
        };
        if let Some(rule) = rule {
            return Err(Error::InvalidType(format!("{name} is {dtype}, but {rule}")));
        }
        require!(view.device == device, "{name} is on {}, but {first} is on {device}", view.device);
        self.record(name, view)
    }

    /// Takes a tensor of one of these types, which it does not flatten.
    pub fn admit_among(&mut self, name: Name, view: &View, dtypes: &'static [DType]) -> Result<()> {
        self.role = Role::Among(dtypes);
        self.admit(name, view)
    }

    /// `axes` are the view's, or those of one group in it.
    fn flatten(&mut self, name: Name, view: &View, axes: &[Axis]) -> Result<(Matrix, Extent)> {
        let Some((cols, leading)) = axes.split_last() else {
            refuse!("{name} is a scalar, but needs a dimension");
        };
        let rows = leading.iter().map(|axis| axis.len).fold(1, usize::saturating_mul);
        require!(
            rows <= MAX_DIMENSION,
            "{name} of shape {:?} flattens to {rows} rows; the limit is {MAX_DIMENSION} (2^30)",
            view.shape()
        );
        let direct = |row_stride| Matrix {
            address: view.address,
            is_staged: false,
            row_stride,
            col_stride: cols.stride,
        };
        let matrix = if view.is_empty() {
            Matrix::default()
        } else if leading.is_empty() {
            direct(cols.len.saturating_mul(cols.stride))
        } else if let Some(axis) = merge(leading, rows) {
            direct(axis.stride)
        } else {
            self.stage(view, rows, cols.len)?
        };
        Ok((matrix, (rows, cols.len)))
    }

    /// Returns the offset of so many bytes of the workspace.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.staging.bytes;
        // No allocation has the capped size, so such a call fails for want of memory.
        let end = offset + bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        self.staging.bytes = end.min(isize::MAX as usize / 2 + 1);
        offset
    }

    fn stage(&mut self, view: &View, rows: usize, cols: usize) -> Result<Matrix> {
        let mut view = view.try_clone()?;
        view.axes.retain(|axis| axis.len != 1);
        let offset = self.reserve(rows * cols * view.dtype.bytes());
        let is_output = self.role == Role::Output;
        self.staging.operands.try_push(Staged { view, offset, is_output })?;
        Ok(Matrix { address: offset, is_staged: true, row_stride: cols, col_stride: 1 })
    }

    /// Rows x last dimension.
    pub fn matrix(&mut self, name: impl Into<Name>, view: &View) -> Result<(Matrix, Extent)> {
        let name = name.into();
        self.admit(name, view)?;
        self.flatten(name, view, &view.axes)
    }

    pub fn list(&mut self, name: &'static str, views: &[View]) -> Result<(Placement, Vec<Extent>)> {
        check_group_count(name, views.len())?;
        let earlier = self.regions.len();
        let (mut matrices, mut extents) = (Vec::new(), Vec::new());
        self.regions.make_room(views.len())?;
        matrices.make_room(views.len())?;
        extents.make_room(views.len())?;
        for (i, view) in views.iter().enumerate() {
            let (matrix, extent) = self.matrix(Name(name, Some(i)), view)?;
            matrices.push(matrix);
            extents.push(extent);
        }
        if let Some(joined) = overlap::join_interleaved(&self.regions[earlier..]) {
            self.regions.truncate(earlier);
            self.regions.push((name.into(), joined));
        }
        Ok((Placement::List(MatrixList::new(matrices)), extents))
    }

    /// A stack of `rank` dimensions, or a list of equal matrices.
    pub fn per_group(
        &mut self,
        name: &'static str,
        operand: &Operand<View>,
        rank: usize,
    ) -> Result<PerGroup> {
        match operand {
            Operand::One(view) => {
                require!(
                    view.axes.len() == rank,
                    "`{name}` has shape {:?}, but must have {rank} dimensions, the groups first, \
                     or be a list",
                    view.shape()
                );
                let Axis { len: groups, stride } = view.axes[0];
                check_group_count(name, groups)?;
                self.admit(name.into(), view)?;
                let (first, extent) = self.flatten(name.into(), view, &view.axes[1..])?;
                let group_stride = if groups > 1 && !view.is_empty() { stride } else { 0 };
                let placement = Placement::Strided { first, group_stride };
                Ok(PerGroup { placement, groups, extent: Some(extent) })
            }
            Operand::List(views) => {
                let (placement, extents) = self.list(name, views)?;
                if let Some(odd) = extents.iter().position(|extent| *extent != extents[0]) {
                    refuse!(
                        "`{name}[{odd}]` has shape {:?}, but `{name}[0]` has {:?}; in this form \
                         they must be equal",
                        views[odd].shape(),
                        views[0].shape()
                    );
                }
                Ok(PerGroup { placement, groups: views.len(), extent: extents.first().copied() })
            }
        }
    }
}
