//! Ragged rows whose groups choose their weights among adapters, each with a rank and a scale.

use std::marker::PhantomData;
use std::ops::Range;

use super::intake::{Extent, Intake, Name, PerGroup, check_group_count};
use super::product::{check_depth, views, with_cols};
use super::{Form, Geometry, Groups, Matrix, Offsets, Placement, Product, Shape, Table};
use crate::error::{refuse, require};
use crate::view::View;
use crate::{DType, Error, Operand, Result, Tensor};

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

/// Which dimension of its weights an adapter's rank limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RankDim {
    /// The columns, as in a shrink. Those past the rank are treated as the rows of the tail are.
    N,
    /// The depth, as in an expand.
    K,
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

/// [`Segments`], once checked.
#[derive(Debug, Clone)]
pub(crate) struct Adapters {
    pub count: usize,
    pub ids: Table<i64>,
    pub has_ids_per_row: bool,
    pub ranks: Table<i64>,
    pub scales: Table<f32>,
    pub rank_dim: RankDim,
    /// Where in the workspace a GPU sorts the rows by their ids, if it does.
    pub grouping: Option<usize>,
    /// Whether an earlier step of the call has sorted them.
    pub is_grouped: bool,
}

/// Consecutive rows of a problem whose tables are all on the host.
pub(crate) struct Run {
    pub rows: Range<usize>,
    pub adapter: Option<usize>,
    /// The part of the weights within its rank.
    pub depth: usize,
    pub cols: usize,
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

    /// `intake` has taken `x`, whose type pointers have.
    pub(super) fn check(&self, intake: &mut Intake, name: &'static str) -> Result<PerGroup> {
        let (addresses, offset, shape, strides) = match &self.0 {
            WeightSource::Tensors(tensors) => return intake.per_group(name, tensors, 3),
            WeightSource::Pointers { addresses, offset, shape, strides } => {
                (addresses, offset, shape, strides)
            }
        };
        if addresses.dtype != DType::I64 {
            let message = format!("the addresses of `{name}` are {}, not i64", addresses.dtype);
            return Err(Error::InvalidType(message));
        }
        let table = intake.table(name, addresses, "x", |count| check_group_count(name, count))?;
        let (device, dtype) = intake.device_and_dtype().expect("`x` was taken first");
        let view = View::new(device, offset.saturating_mul(dtype.bytes()), dtype, shape, strides)?;
        Intake::check_lengths(name.into(), &view)?;
        let [row_stride, col_stride] = if view.is_empty() { [0, 0] } else { *strides };
        let first = Matrix { address: view.address, is_staged: false, row_stride, col_stride };
        let placement = Placement::Pointers { first, addresses: table };
        Ok(PerGroup {
            placement,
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

    /// Gives each adapter a factor for its product.
    #[must_use]
    pub fn scales(self, scales: impl Into<Tensor<'a>>) -> Self {
        Self { scales: Some(scales.into()), ..self }
    }

    /// `intake` has taken `x`, which has `rows`, and `weights`, which has `count` adapters.
    pub(super) fn check(
        &self,
        intake: &mut Intake,
        rows: usize,
        (weights, count): (&str, usize),
        rank_dim: RankDim,
    ) -> Result<(Geometry, Adapters)> {
        let cuts =
            self.groups.as_ref().map(|groups| groups.check(intake, "x", rows)).transpose()?;
        let owners = cuts.as_ref().map_or(rows, |cuts| cuts.0);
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
        let ids = optional_table(intake, "ids", &self.ids, owners, owner)?;
        let adapters = || format!("adapters of `{weights}`");
        let ranks = optional_table(intake, "ranks", &self.ranks, count, adapters)?;
        let scales = optional_table(intake, "scales", &self.scales, count, adapters)?;
        if let Some((at, id)) = first_that(ids.on_host(), |id| id >= count as i64) {
            refuse!("`ids[{at}]` is {id}, but `{weights}` has {count} adapters");
        }

        let has_ids_per_row = cuts.is_none();
        let is_on_gpu = intake.device_and_dtype().is_some_and(|(device, _)| !device.is_cpu());
        let sorts = has_ids_per_row && is_on_gpu && rows > MOST_UNGROUPED_ROWS.min(2 * count);
        let grouping = sorts.then(|| intake.reserve((count + 1 + rows) * size_of::<i32>()));
        let cuts = cuts.unwrap_or((if sorts { count } else { rows }, Offsets::None));
        let geometry = Geometry::new(Form::RaggedRows, cuts, Shape { m: rows, n: 0, k: 0 });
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
    intake: &mut Intake,
    name: &'static str,
    values: &Option<Tensor<'_>>,
    wanted: usize,
    owners: impl FnOnce() -> String,
) -> Result<Table<T>> {
    let Some(values) = values else { return Ok(Table::Absent) };
    intake.table(name, &values.0, "x", |len| {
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
        intake: &Intake,
        geometry: &Geometry,
        (name, weights): (Name, &Placement),
    ) -> Result<()> {
        let (most, dimension) = match self.rank_dim {
            RankDim::N => (geometry.shape.n, "columns"),
            RankDim::K => (geometry.shape.k, "rows"),
        };
        let is_outside = |rank| !(0..=most as i64).contains(&rank);
        if let Some((at, rank)) = first_that(self.ranks.on_host(), is_outside) {
            refuse!("`ranks[{at}]` is {rank}, but must be 0 to the {most} {dimension} of {name}");
        }
        let (device, dtype) = intake.device_and_dtype().expect("`x` was taken first");
        let (Placement::Pointers { addresses, .. }, true) = (weights, device.is_cpu()) else {
            return Ok(());
        };
        let runs = (0..=geometry.groups).filter_map(|segment| self.run_from(geometry, segment));
        for run in runs.filter(|run| run.depth > 0 && run.cols > 0) {
            let adapter = run.adapter.expect("only an adapter has a depth");
            let address = addresses.on_host()[adapter];
            require!(
                address > 0 && address % dtype.bytes() as i64 == 0,
                "adapter {adapter} of {name} has rows, but its address is {address:#x}"
            );
        }
        Ok(())
    }

    /// The run that begins with this segment, if one does. Without offsets each row is a segment,
    /// and the tail counts as one more. Every row is in one run, and no run is empty.
    pub fn run_from(&self, geometry: &Geometry, first: usize) -> Option<Run> {
        let (Shape { m, n, k }, tail) = (geometry.shape, geometry.groups);
        let end = |segment: usize| match &geometry.offsets {
            _ if segment == tail => m,
            Offsets::Host(ends) => ends[segment] as usize,
            _ => segment + 1,
        };
        let start = |segment: usize| segment.checked_sub(1).map_or(0, end);
        let has_rows = |&segment: &usize| end(segment) > start(segment);
        let adapter_of = |segment: usize| match self.ids.on_host().get(segment) {
            Some(&id) => usize::try_from(id).ok(),
            None => (segment < tail).then_some(segment),
        };
        let adapter = adapter_of(first);
        if !has_rows(&first) || (0..first).rfind(has_rows).map(adapter_of) == Some(adapter) {
            return None;
        }
        let next = (first..=tail).filter(has_rows).find(|&later| adapter_of(later) != adapter);
        let rank = adapter.and_then(|at| self.ranks.on_host().get(at)).map(|&rank| rank as usize);
        let (depth, cols): Extent = match (adapter, self.rank_dim) {
            (None, _) => (0, 0),
            (_, RankDim::N) => (k, rank.unwrap_or(n)),
            (_, RankDim::K) => (rank.unwrap_or(k), n),
        };
        Some(Run { rows: start(first)..next.map_or(m, start), adapter, depth, cols })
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
        let mut intake = Intake::default();
        let (rows, (m, k)) = intake.matrix("x", &x.0)?;
        let PerGroup { placement, groups, extent } =
            weights.into().check(&mut intake, "weights")?;
        let (depth, n) = extent.unwrap_or((k, 0));
        check_depth("x", k, "weights", (depth, n))?;
        let (mut geometry, adapters) =
            segments.check(&mut intake, m, ("weights", groups), rank_dim)?;
        geometry.shape = Shape { m, n, k };
        adapters.check_weights(&intake, &geometry, ("weights".into(), &placement))?;
        let factors = [Placement::single(rows), placement];
        let mut product = Self::new(intake, geometry, factors, with_cols(&x.0, n)?);
        (product.adapters, product.is_open) = (Some(adapters), extent.is_none());
        Ok(product)
    }
}
