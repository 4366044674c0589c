//! Flattens, validates and classifies a call. This is the only place that refuses operands, and
//! the only one that builds a [`Problem`], so a backend may trust every number in it.

mod experts;
mod groups;
mod intake;
mod layout;
mod lora;
mod output;
mod overlap;
mod pass;
mod product;
mod quantize;
mod scales;
mod segments;
mod sparse;
mod table;

use std::fmt;

pub use experts::{Activation, Experts, Moe, MoeGradients};
pub(crate) use experts::{Curve, Formula, Gating};
pub use groups::Groups;
pub(crate) use groups::Offsets;
pub(crate) use intake::Staging;
pub(crate) use layout::{Layout, Matrices, Matrix, Placement};
pub use lora::lora;
pub(crate) use pass::unweighted;
pub(crate) use pass::{Activating, Counts, Derivative, Pass, Routing, Source, Sweep, Typed};
pub use product::Product;
pub use quantize::quantize_fp8;
pub use scales::Scaling;
pub(crate) use scales::{BLOCK, Scales};
pub(crate) use segments::{Adapters, Run};
pub use segments::{RankDim, Segments, Weights};
pub use sparse::{BlockLayout, Sparse, dds, dsd, sdd};
pub(crate) use sparse::{Grid, Indexing, Lines, Mode, Sparsity, sparse_problem};
pub(crate) use table::Table;

use crate::{DType, Device, Options};

/// The most groups in one call.
pub const MAX_GROUPS: usize = 1 << 20;
/// The longest dimension, also after flattening.
pub const MAX_DIMENSION: usize = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Product,
    /// A product whose `a` is absent and stands for one row of ones.
    ColumnSums,
    /// Ragged rows, of which `activating` makes what `d` receives.
    ActivatedProduct,
    /// No [`Problem`] has it: it marks the kernel that runs each [`Pass`].
    Pass,
    /// Batched, with one operand in blocks.
    SparseProduct,
}

/// Ragged columns are transposed into ragged rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    RaggedRows,
    RaggedDepth,
    Batched,
    List,
}

/// `a` is m x k, `b` is k x n, and `d` is m x n.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// All that the inputs determine.
#[derive(Debug, Clone)]
pub(crate) struct Geometry {
    pub operation: Operation,
    pub form: Form,
    pub groups: usize,
    /// A ragged dimension holds its total. Unused by a list.
    pub shape: Shape,
    /// A list's, one for each group.
    pub shapes: Vec<Shape>,
    pub offsets: Offsets,
}

impl Geometry {
    /// Of a ragged problem, this is still the total.
    pub fn shape_of(&self, group: usize) -> Shape {
        if self.form == Form::List { self.shapes[group] } else { self.shape }
    }
}

/// For each group: `d = alpha * a * b + bias`, plus the old `d` when accumulating.
#[derive(Debug, Clone)]
pub(crate) struct Problem {
    pub device: Device,
    pub geometry: Geometry,
    pub input: DType,
    pub output: DType,
    pub a: Matrices,
    pub b: Matrices,
    pub d: Matrices,
    /// One row for each group.
    pub bias: Option<(Placement, DType)>,
    /// Set for segments, whose `b` has a matrix for each adapter.
    pub adapters: Option<Adapters>,
    /// Further work for the same launch, which differs only in its operands and their n and k.
    pub later_slices: Vec<Problem>,
    /// Set for FP8 inputs.
    pub scales: Option<Scales>,
    pub activating: Option<Activating>,
    pub sparsity: Option<Sparsity>,
    pub options: Options,
    /// Chosen with the kernel: ragged depth is then summed in pieces of at most this.
    pub piece_depth: Option<usize>,
    /// Whether there is neither an element to write nor a device offset to check.
    pub is_idle: bool,
}

/// What one launch does.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "a box would cost each call an allocation")]
pub(crate) enum Work {
    Product(Problem),
    Pass(Pass),
}

impl Work {
    pub fn device(&self) -> Device {
        match self {
            Self::Product(problem) => problem.device,
            Self::Pass(pass) => pass.device,
        }
    }
}

impl Problem {
    /// Itself, and then its later slices.
    pub fn slices(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.later_slices)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Geometry { operation, form, groups, shape: Shape { m, n, k }, .. } = self.geometry;
        if operation == Operation::ColumnSums {
            write!(f, "column sums, ")?;
        }
        if let Some(sparsity) = self.sparsity {
            write!(f, "{sparsity}, ")?;
        }
        match form {
            _ if self.sparsity.is_some() => write!(f, "m = {m}, n = {n}, k = {k}"),
            _ if self.adapters.is_some() => write!(f, "segments of {m} rows, n = {n}, k = {k}"),
            Form::RaggedRows => write!(f, "{m} ragged rows in {groups} groups, n = {n}, k = {k}"),
            Form::RaggedDepth => write!(f, "ragged depth {k} in {groups} groups, m = {m}, n = {n}"),
            Form::Batched => write!(f, "a batch of {groups}, m = {m}, n = {n}, k = {k}"),
            Form::List => write!(f, "a list of {groups}"),
        }?;
        if let Some(Scales { scaling, .. }) = self.scales {
            write!(f, ", {scaling} scales")?;
        }
        write!(f, ", {} -> {}, on {}", self.input, self.output, self.device)
    }
}
