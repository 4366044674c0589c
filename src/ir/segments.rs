//! Ragged rows whose groups choose their weights among adapters, each with a rank and a scale.

use std::ops::Range;
use std::sync::Arc;

use super::{Geometry, Offsets, Shape};

/// A one-dimensional argument that may be on the host or the device.
#[derive(Debug, Clone)]
pub(crate) enum Table<T> {
    Absent,
    /// The steps of a plan share one copy.
    Host(Arc<Vec<T>>),
    /// Valid values of type i32, which an earlier step leaves at this offset in the workspace.
    Scratch(usize),
    /// Anything at all. The stride counts elements.
    Device {
        address: usize,
        stride: usize,
        is_64_bit: bool,
    },
}

impl<T> Table<T> {
    /// Nothing, unless they are on the host.
    pub fn on_host(&self) -> &[T] {
        if let Self::Host(values) = self { values } else { &[] }
    }
}

/// Which dimension of its weights an adapter's rank limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RankDim {
    /// The columns, as in a shrink. Those past the rank are treated as the rows of the tail are.
    N,
    /// The rows, which are K, as in an expand.
    K,
}

/// Which adapter each segment has, and each adapter's rank and scale.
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

/// Consecutive rows that have one adapter, in a GEMM whose tables are all on the host.
pub(crate) struct Segment {
    pub rows: Range<usize>,
    pub adapter: Option<usize>,
    /// The part of the weights within its rank.
    pub k: usize,
    pub n: usize,
}

impl Adapters {
    /// The longest segment that begins with group `first`, if one does. Without offsets each row is a
    /// group, and the tail counts as one more. Every row is in one segment, and none is empty.
    pub fn segment_from(&self, geometry: &Geometry, first: usize) -> Option<Segment> {
        self.segment_among(self.ids.on_host(), geometry, first)
    }

    /// The same, with these in place of its ids.
    pub fn segment_among(
        &self,
        ids: &[impl Copy + Into<i64>],
        geometry: &Geometry,
        first: usize,
    ) -> Option<Segment> {
        let (Shape { m, n, k }, tail) = (geometry.shape, geometry.groups);
        let end = |group: usize| match &geometry.offsets {
            _ if group == tail => m,
            Offsets::Host(ends) => ends[group] as usize,
            _ => group + 1,
        };
        let start = |group: usize| group.checked_sub(1).map_or(0, end);
        let has_rows = |&group: &usize| end(group) > start(group);
        let adapter_of = |group: usize| match ids.get(group) {
            Some(&id) => usize::try_from(id.into()).ok(),
            None => (group < tail).then_some(group),
        };
        let adapter = adapter_of(first);
        if !has_rows(&first) || (0..first).rfind(has_rows).map(adapter_of) == Some(adapter) {
            return None;
        }
        let next = (first..=tail).filter(has_rows).find(|&later| adapter_of(later) != adapter);
        let rank = adapter.and_then(|at| self.ranks.on_host().get(at)).map(|&rank| rank as usize);
        let (k, n) = match (adapter, self.rank_dim) {
            (None, _) => (0, 0),
            (_, RankDim::N) => (k, rank.unwrap_or(n)),
            (_, RankDim::K) => (rank.unwrap_or(k), n),
        };
        Some(Segment { rows: start(first)..next.map_or(m, start), adapter, k, n })
    }
}
