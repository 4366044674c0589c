//! Takes tensors in one by one: checks each against those before it, and flattens it to 2-D.

use std::fmt;

use super::overlap;
use crate::error::{refuse, require};
use crate::host::TryGrow;
use crate::ir::{self, Axis, DenseCopy, Extent, Matrix, Placement, Scratch, Stack, Typed};
use crate::view::View;
use crate::{DType, Device, Error, MAX_DIMENSION, MAX_GROUPS, Operand, Result};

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

/// An operand that has a matrix for each group.
pub(super) struct PerGroup {
    pub operand: ir::Operand,
    pub groups: usize,
    /// Unknown for an empty list.
    pub extent: Option<Extent>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Validator {
    /// The first tensor taken, which sets the device and the input type.
    first: Option<(Name, Device, DType)>,
    /// The non-empty tensors taken so far, for the overlap check.
    pub regions: Vec<(Name, View)>,
    pub scratch: Scratch,
    pub role: Role<'static>,
}

/// What the next tensors are, which decides the types that they may have.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role<'a> {
    /// A or B, of one of these types. If the first tensor's is among them, it must have that one.
    Input(&'a [DType]),
    Bias,
    Output,
    Among(&'a [DType]),
}

impl Default for Role<'_> {
    fn default() -> Self {
        Self::Input(&DType::FLOATS)
    }
}

pub(super) fn check_group_count(name: &'static str, groups: usize) -> Result<()> {
    require!(
        groups <= MAX_GROUPS,
        "`{name}` has {groups} groups; the limit is {MAX_GROUPS} (2^20)"
    );
    Ok(())
}

/// `None` for an empty list.
pub(super) fn common_dtype(name: &str, views: &[View]) -> Result<Option<DType>> {
    match views.iter().position(|view| view.dtype != views[0].dtype) {
        None => Ok(views.first().map(|view| view.dtype)),
        Some(odd) => Err(Error::InvalidType(format!(
            "`{name}[{odd}]` is {}, but must match `{name}[0]`, which is {}",
            views[odd].dtype, views[0].dtype
        ))),
    }
}

/// The one axis that walks `axes` in order, if there is one.
fn merge(axes: &[Axis], len: usize) -> Option<Axis> {
    let mut long = axes.iter().rev().filter(|axis| axis.len != 1);
    let Some(&inner) = long.next() else { return axes.last().copied() };
    let next = |reach: usize, axis: &Axis| (axis.stride == reach).then(|| reach * axis.len);
    long.try_fold(inner.stride * inner.len, next).map(|_| Axis { len, stride: inner.stride })
}

impl Validator {
    pub fn for_role(role: Role<'static>) -> Self {
        Self { role, ..Self::default() }
    }

    /// The first tensor's. A call of empty lists has none, and is the CPU's.
    pub fn device(&self) -> Device {
        self.first.map_or_else(Device::cpu, |(_, device, _)| device)
    }

    /// Likewise.
    pub fn dtype(&self) -> DType {
        self.first.map_or(DType::F32, |(_, _, dtype)| dtype)
    }

    /// Refuses an output that overlaps anything. The outputs came after so many `inputs`.
    pub fn check_overlap(&self, inputs: usize) -> Result<()> {
        overlap::check(&self.regions, inputs, self.device())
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
    pub fn take(&mut self, name: Name, view: &View) -> Result<()> {
        self.take_as(self.role, name, view)
    }

    fn take_as(&mut self, role: Role, name: Name, view: &View) -> Result<()> {
        let (first, device, input) = *self.first.get_or_insert((name, view.device, view.dtype));
        let dtype = view.dtype;
        let among = |dtypes: &[DType]| {
            let names = Vec::from_iter(dtypes.iter().map(DType::to_string)).join(" or ");
            format!("it must be {}", names.replacen(" or ", ", ", dtypes.len().saturating_sub(2)))
        };
        let rule = match role {
            Role::Input(_) if dtype == DType::U8 => Some(
                "MXFP4 and other packed weights need their scales, in a QuantizedWeights".into(),
            ),
            Role::Input(dtypes) if DType::FP8.contains(&dtype) && !dtypes.contains(&dtype) => {
                Some(among(dtypes) + "; an FP8 GEMM needs its scales")
            }
            Role::Input(dtypes) | Role::Among(dtypes) if !dtypes.contains(&dtype) => {
                Some(among(dtypes))
            }
            Role::Input(dtypes) if dtypes.contains(&input) && dtype != input => {
                Some(format!("it must match {first}, which is {input}"))
            }
            Role::Bias | Role::Output if !DType::FLOATS.contains(&dtype) => {
                Some(among(&DType::FLOATS))
            }
            Role::Bias | Role::Output if !input.outputs().contains(&dtype) => {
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
    pub fn take_among(&mut self, name: Name, view: &View, dtypes: &[DType]) -> Result<()> {
        self.take_as(Role::Among(dtypes), name, view)
    }

    /// `axes` are the view's, or those of one group in it.
    fn flatten(&mut self, name: Name, view: &View, axes: &[Axis]) -> Result<(Matrix, Extent)> {
        let Some((cols, outer)) = axes.split_last() else {
            refuse!("{name} is a scalar, but needs a dimension");
        };
        let rows = outer.iter().map(|axis| axis.len).fold(1, usize::saturating_mul);
        require!(
            rows <= MAX_DIMENSION,
            "{name} of shape {:?} flattens to {rows} rows; the limit is {MAX_DIMENSION} (2^30)",
            view.shape()
        );
        let direct = |row_stride| Matrix::at(view.address, [row_stride, cols.stride]);
        let matrix = if view.is_empty() {
            Matrix::default()
        } else if outer.is_empty() {
            direct(cols.len.saturating_mul(cols.stride))
        } else if let Some(axis) = merge(outer, rows) {
            direct(axis.stride)
        } else {
            self.copy_densely(view, rows, cols.len)?
        };
        Ok((matrix, (rows, cols.len)))
    }

    fn copy_densely(&mut self, view: &View, rows: usize, cols: usize) -> Result<Matrix> {
        let View { address, dtype, mut axes, .. } = view.try_clone()?;
        axes.retain(|axis| axis.len != 1);
        let Typed { matrix, .. } = self.scratch.matrix(rows, cols, dtype);
        let (offset, is_output) = (matrix.address, self.role == Role::Output);
        self.scratch.copies.try_push(DenseCopy { address, dtype, axes, offset, is_output })?;
        Ok(matrix)
    }

    /// Rows x last dimension.
    pub fn matrix(&mut self, name: impl Into<Name>, view: &View) -> Result<(Typed, Extent)> {
        let name = name.into();
        self.take(name, view)?;
        self.flatten(name, view, &view.axes)
            .map(|(matrix, extent)| (matrix.typed(view.dtype), extent))
    }

    /// Its entries have one type. Those of an empty list have the first tensor's.
    pub fn list(
        &mut self,
        name: &'static str,
        views: &[View],
    ) -> Result<(ir::Operand, Vec<Extent>)> {
        check_group_count(name, views.len())?;
        let earlier = self.regions.len();
        let (mut matrices, mut extents) = (Vec::new(), Vec::new());
        self.regions.make_room(views.len())?;
        matrices.make_room(views.len())?;
        extents.make_room(views.len())?;
        for (i, view) in views.iter().enumerate() {
            let (matrix, extent) = self.matrix(Name(name, Some(i)), view)?;
            matrices.push(matrix.matrix);
            extents.push(extent);
        }
        if let Some(joined) = overlap::join_interleaved(&self.regions[earlier..]) {
            self.regions.truncate(earlier);
            self.regions.push((name.into(), joined));
        }
        let dtype = common_dtype(name, views)?.unwrap_or(self.dtype());
        Ok((ir::Operand::new(dtype, matrices), extents))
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
                self.take(name.into(), view)?;
                let (first, extent) = self.flatten(name.into(), view, &view.axes[1..])?;
                let group_stride = if groups > 1 && !view.is_empty() { stride } else { 0 };
                let operand =
                    ir::Operand::new(view.dtype, Placement::Stack(Stack { first, group_stride }));
                Ok(PerGroup { operand, groups, extent: Some(extent) })
            }
            Operand::List(views) => {
                let (operand, extents) = self.list(name, views)?;
                if let Some(odd) = extents.iter().position(|extent| *extent != extents[0]) {
                    refuse!(
                        "`{name}[{odd}]` has shape {:?}, but `{name}[0]` has {:?}; in this form \
                         they must be equal",
                        views[odd].shape(),
                        views[0].shape()
                    );
                }
                Ok(PerGroup { operand, groups: views.len(), extent: extents.first().copied() })
            }
        }
    }
}
