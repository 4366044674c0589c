//! The description of work, and of the kernels and devices that do it. Every other layer speaks in
//! these types, and they import none. Only validation and the self-test build work, so a backend
//! may trust every number in it.

mod activation;
mod auxiliary;
mod dtype;
mod format;
mod fp8;
mod gemm;
mod kernel;
mod lora;
mod operand;
mod packed;
mod parameters;
mod parts;
mod repacking;
mod scratch;
mod segments;
mod sparse;
pub(crate) mod supported;
mod widening;

pub(crate) use activation::{ActivationArgs, Backward, Formula, Function, Gating};
pub(crate) use auxiliary::{Aux, AuxKind, Permutation, Permute, Quantize, Route, RouteSorted};
pub(crate) use auxiliary::{Routing, RoutingGradient, Slots, SortTables, Source, unweighted};
pub use dtype::{DType, Element};
pub(crate) use dtype::{Number, with_element};
pub use format::Scaling;
pub(crate) use format::{Format, Quantized, ScaleFormat, WHOLE};
pub use fp8::{E4m3, E4m3Fnuz, E8m0};
pub(crate) use gemm::SplitK;
pub(crate) use gemm::{Epilogue, Form, Gemm, Geometry, Hints, Offsets, Operation, Shape, SlotRows};
pub use kernel::{BackendKind, Kernel, Support};
pub(crate) use kernel::{DeviceInfo, Features, OperandRule, Schedule};
pub(crate) use lora::{AdapterIds, Bank, Convert, ExtraK};
pub(crate) use operand::{Extent, Layout, Matrix, Operand, Placement, Stack, Typed, VECTOR_BYTES};
pub(crate) use packed::{E2m1, U4};
pub(crate) use parameters::{KernelParameters, Named, Parameters, Profile};
pub(crate) use parts::{Parts, RowRange};
pub(crate) use repacking::Repacking;
pub(crate) use scratch::{Axes, Axis, DenseCopy, Scratch, dense_strides};
pub use segments::RankDim;
pub(crate) use segments::{Adapters, Segment, Table};
pub(crate) use sparse::{BlockRows, Grid, Indexing, Sparsity};
pub(crate) use widening::Widen;

/// The most groups in one call.
pub const MAX_GROUPS: usize = 1 << 20;
/// The longest dimension, also after flattening.
pub const MAX_DIMENSION: usize = 1 << 30;

// The shims have these too, and `backend::shim` asserts that they agree.
pub(crate) const WORKSPACE_ALIGNMENT: usize = 256;
/// The side of a block of FP8 scales, and how many columns one of the activation's partials sums.
pub(crate) const BLOCK: usize = 128;
/// It divides the length of each split of K.
pub(crate) const SPLIT_K_MULTIPLE: usize = 64;
/// How many f32 a backend may keep in scratch while it quantises a whole tensor.
pub(crate) const MOST_MAXIMA: usize = 1024;
/// The most columns that the blocks of one span of a sparse layout have together.
pub(crate) const SPAN_COLS: usize = 256;
/// A CTA of an N-loop kernel takes enough N-tiles to have this many k-blocks, up to the most.
pub(crate) const N_LOOP_K_BLOCKS: usize = 6;
pub(crate) const N_LOOP_MOST_TILES: usize = 4;
/// A stream-K kernel keeps a table of its groups, or of its slots, in shared memory.
pub(crate) const STREAM_K_MOST_GROUPS: usize = 1024;
pub(crate) const STREAM_K_MOST_SLOTS: usize = 128;

/// What one launch does.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "a box would cost each call an allocation")]
pub(crate) enum Work {
    Gemm(Gemm),
    Aux(Aux),
}

impl Work {
    pub fn as_gemm(&self) -> Option<&Gemm> {
        if let Self::Gemm(gemm) = self { Some(gemm) } else { None }
    }
}
