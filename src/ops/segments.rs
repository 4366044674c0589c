//! Ragged rows whose groups choose their weights among adapters, each with a rank and a scale.

use std::marker::PhantomData;

use super::product::{check_k, views, with_cols};
use super::validator::{Name, PerGroup, Validator, check_group_count};
use super::{Groups, Product};
use crate::error::{refuse, require};
use crate::ir::{self, Adapters, Form, Geometry, Matrix, Offsets, Placement, Shape, Table};
use crate::view::View;
use crate::{DType, Error, Operand, RankDim, Result, Tensor};

/// Beyond this many rows, or two for each adapter, sorting them by id costs a GPU less than reading
/// the weights again for each.
const MOST_UNGROUPED_ROWS: usize = 16;

/// Which adapter each row uses. Ids and ranks are `i32` or `i64`, and scales `f32`. Each is one
/// dimension, on the host or on the operands' device. A negative id means no adapter.
#[derive(Debug, Clone)]
pub struct Segments<'a> {
    groups: Option<Groups<'a>>,
    ids: Option<Tensor<'a>>,
    ranks: Option<Tensor<'a>>,
    scales: Option<Tensor<'a>>,
}

/// A `[K, N]` matrix for each adapter: a stack, a list, or
/// [`raw::weight_pointers`](crate::raw::weight_pointers).
#[derive(Debug, Clone)]
pub struct Weights<'a>(WeightSource, PhantomData<Tensor<'a>>);

#[derive(Debug, Clone)]
enum WeightSource {
    Tensors(Operand<View>),
    Pointers { addresses: View, offset: usize, shape: [usize; 2], strides: [usize; 2] },
}

impl<'a, T: Into<Operand<Tensor<'a>>>> From<T> for Weights<'a> {
    fn from(tensors: T) -> Self {
        Self(WeightSource::Tensors(views(tensors)), PhantomData)
    }
}

impl<'a> Weights<'a> {
    pub(crate) fn pointers(
        addresses: Tensor<'a>,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> Self {
        Self(WeightSource::Pointers { addresses: addresses.0, offset, shape, strides }, PhantomData)
    }

    /// `validator` has taken `x`, whose type pointers have.
    pub(super) fn check(&self, validator: &mut Validator, name: &'static str) -> Result<PerGroup> {
        let (addresses, offset, shape, strides) = match &self.0 {
            WeightSource::Tensors(tensors) => return validator.per_group(name, tensors, 3),
            WeightSource::Pointers { addresses, offset, shape, strides } => {
                (addresses, offset, shape, strides)
            }
        };
        if addresses.dtype != DType::I64 {
            let message = format!("the addresses of `{name}` are {}, not i64", addresses.dtype);
            return Err(Error::InvalidType(message));
        }
        let table =
            validator.table(name, addresses, "x", |count| check_group_count(name, count))?;
        let (device, dtype) = (validator.device(), validator.dtype());
        let view = View::new(device, offset.saturating_mul(dtype.bytes()), dtype, shape, strides)?;
        Validator::check_lengths(name.into(), &view)?;
        let first = Matrix::at(view.address, if view.is_empty() { [0, 0] } else { *strides });
        Ok(PerGroup {
            operand: ir::Operand::new(dtype, Placement::Pointers { first, addresses: table }),
            groups: addresses.axes[0].len,
            extent: Some((shape[0], shape[1])),
        })
    }
}

impl<'a> Segments<'a> {
    /// Segment i uses adapter i.
    pub fn new(groups: Groups<'a>) -> Self {
        Self { groups: Some(groups), ids: None, ranks: None, scales: None }
    }

    /// Segment i uses adapter `ids[i]`.
    pub fn with_ids(groups: Groups<'a>, ids: impl Into<Tensor<'a>>) -> Self {
        Self { ids: Some(ids.into()), ..Self::new(groups) }
    }

    /// Row i uses adapter `ids[i]`, in any order.
    pub fn per_row(ids: impl Into<Tensor<'a>>) -> Self {
        Self { groups: None, ids: Some(ids.into()), ranks: None, scales: None }
    }

    /// The one of those three that the given tables select, with any ranks and scales.
    pub fn from_tables(
        offs: Option<Tensor<'a>>,
        ids: Option<Tensor<'a>>,
        ranks: Option<Tensor<'a>>,
        scales: Option<Tensor<'a>>,
    ) -> Result<Self> {
        require!(offs.is_some() || ids.is_some(), "pass `offs`, `ids` or both");
        Ok(Self { groups: offs.map(Groups::offsets), ids, ranks, scales })
    }

    /// Gives each adapter a rank. What lies past it is never read.
    #[must_use]
    pub fn ranks(self, ranks: impl Into<Tensor<'a>>) -> Self {
        Self { ranks: Some(ranks.into()), ..self }
    }

    /// Gives each adapter a scale for its result.
    #[must_use]
    pub fn scales(self, scales: impl Into<Tensor<'a>>) -> Self {
        Self { scales: Some(scales.into()), ..self }
    }

    /// `validator` has taken `x`, which has `rows`, and `weights`, which has `count` adapters.
    pub(super) fn check(
        &self,
        validator: &mut Validator,
        rows: usize,
        (weights, count): (&str, usize),
        rank_dim: RankDim,
    ) -> Result<(Geometry, Adapters)> {
        let offsets =
            self.groups.as_ref().map(|groups| groups.check(validator, "x", rows)).transpose()?;
        let owners = offsets.as_ref().map_or(rows, |offsets| offsets.0);
        let owner = || match &self.groups {
            Some(groups) => format!("segments of `{}`", groups.name()),
            None => "rows of `x`".into(),
        };
        require!(
            self.ids.is_some() || owners == count,
            "`{weights}` has {count} adapters, but without `ids` must have one for each of the \
             {owners} {}",
            owner()
        );
        let ids = optional_table(validator, "ids", &self.ids, owners, owner)?;
        let adapters = || format!("adapters of `{weights}`");
        let ranks = optional_table(validator, "ranks", &self.ranks, count, adapters)?;
        let scales = optional_table(validator, "scales", &self.scales, count, adapters)?;
        if let Some((at, id)) = first_that(ids.on_host(), |id| id >= count as i64) {
            refuse!("`ids[{at}]` is {id}, but `{weights}` has {count} adapters");
        }

        let has_ids_per_row = offsets.is_none();
        let is_on_gpu = !validator.device().is_cpu();
        let sorts = has_ids_per_row && is_on_gpu && rows > MOST_UNGROUPED_ROWS.min(2 * count);
        let grouping = sorts.then(|| validator.scratch.words(count + 1 + rows));
        let offsets = offsets.unwrap_or((if sorts { count } else { rows }, Offsets::None));
        let geometry = Geometry::new(Form::RaggedRows, offsets, Shape { m: rows, n: 0, k: 0 });
        let is_grouped = false;
        Ok((
            geometry,
            Adapters { count, ids, has_ids_per_row, ranks, scales, rank_dim, grouping, is_grouped },
        ))
    }
}

fn first_that(values: &[i64], is_bad: impl Fn(i64) -> bool) -> Option<(usize, i64)> {
    values.iter().copied().enumerate().find(|&(_, value)| is_bad(value))
}

fn optional_table<T: super::table::Entry>(
    validator: &mut Validator,
    name: &'static str,
    values: &Option<Tensor<'_>>,
    wanted: usize,
    owners: impl FnOnce() -> String,
) -> Result<Table<T>> {
    let Some(values) = values else { return Ok(Table::Absent) };
    validator.table(name, &values.0, "x", |len| {
        require!(
            len == wanted,
            "`{name}` has {len} values, but must have one for each of the {wanted} {}",
            owners()
        );
        Ok(())
    })
}

impl Adapters {
    /// Refuses host ranks that do not fit `weights`, and on the CPU a pointer that cannot be read.
    pub(super) fn check_weights(
        &self,
        validator: &Validator,
        geometry: &Geometry,
        (name, weights): (Name, &ir::Operand),
    ) -> Result<()> {
        let (most, dimension) = match self.rank_dim {
            RankDim::N => (geometry.shape.n, "columns"),
            RankDim::K => (geometry.shape.k, "rows"),
        };
        let is_outside = |rank| !(0..=most as i64).contains(&rank);
        if let Some((at, rank)) = first_that(self.ranks.on_host(), is_outside) {
            refuse!("`ranks[{at}]` is {rank}, but must be 0 to the {most} {dimension} of {name}");
        }
        let (device, dtype) = (validator.device(), validator.dtype());
        let (Placement::Pointers { addresses, .. }, true) = (&weights.placement, device.is_cpu())
        else {
            return Ok(());
        };
        let segments = (0..=geometry.groups).filter_map(|group| self.segment_from(geometry, group));
        for segment in segments.filter(|segment| segment.k > 0 && segment.n > 0) {
            let adapter = segment.adapter.expect("only an adapter has a K");
            let address = addresses.on_host()[adapter];
            require!(
                address > 0 && address % dtype.bytes() as i64 == 0,
                "adapter {adapter} of {name} has rows, but its address is {address:#x}"
            );
        }
        Ok(())
    }
}

impl<'a> Product<'a> {
    /// `[..., K]` x `[S, K, N]` -> `[..., N]`: each row meets the weights of its adapter. Rows that
    /// have none are treated as those of the tail are.
    pub fn segments(
        x: Tensor<'a>,
        weights: impl Into<Weights<'a>>,
        segments: &Segments<'a>,
        rank_dim: RankDim,
    ) -> Result<Self> {
        let mut validator = Validator::default();
        let (rows, (m, k)) = validator.matrix("x", &x.0)?;
        let PerGroup { operand, groups, extent } =
            weights.into().check(&mut validator, "weights")?;
        let (other_k, n) = extent.unwrap_or((k, 0));
        check_k("x", k, "weights", (other_k, n))?;
        let (mut geometry, adapters) =
            segments.check(&mut validator, m, ("weights", groups), rank_dim)?;
        geometry.shape = Shape { m, n, k };
        adapters.check_weights(&validator, &geometry, ("weights".into(), &operand))?;
        let operands = [rows.into(), operand];
        let mut product = Self::new(validator, geometry, operands, with_cols(&x.0, n)?);
        (product.adapters, product.has_unknown_shape) = (Some(adapters), extent.is_none());
        Ok(product)
    }
}
