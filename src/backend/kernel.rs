//! Kernels as rows of data.

use std::fmt;
use std::ops::RangeInclusive;

use crate::problem::{Layout, Operation, Shape};
use crate::{BackendKind, DType};

/// How far a kernel has been proved on its architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// It has passed the conformance suite on a real device.
    RunOnHardware,
    /// Its machine code has passed on an interpreter.
    RunOnInterpreter,
    /// It has not run. Like an interpreted one, it must pass a known-answer test before its use.
    OnlyCompiled,
}

impl fmt::Display for Support {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RunOnHardware => "run on hardware",
            Self::RunOnInterpreter => "run on the interpreter",
            Self::OnlyCompiled => "only compiled",
        })
    }
}

/// What a kernel needs of an operand, whose lines are its rows, or its columns if it is column-major.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct OperandRule {
    pub layout: Option<Layout>,
    /// A power of two that divides the length of every line, so neither offsets nor ranks may cut
    /// an output's lines, nor offsets a factor's.
    pub line_granule: Option<usize>,
    pub max_line_stride_bytes: Option<usize>,
}

impl OperandRule {
    /// The shortest line that it takes of at least this length.
    pub fn fit(&self, length: usize) -> usize {
        length.next_multiple_of(self.line_granule.unwrap_or(1))
    }
}

/// One kernel, as built for one architecture.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Kernel {
    /// What `GROUPMM_KERNEL` and [`Options::kernel`](crate::Options::kernel) take.
    pub name: String,
    /// The backend that has it.
    pub backend: BackendKind,
    /// The architecture that it was built for, such as `sm90` or `gfx942`.
    pub architecture: String,
    /// The type of its inputs.
    pub input: DType,
    /// The types that it can write.
    pub outputs: Vec<DType>,
    /// How far it has been proved.
    pub support: Support,
    /// Whether it is a fast path, not a fallback.
    pub is_tuned: bool,
    pub(crate) architecture_ids: RangeInclusive<u32>,
    pub(crate) excluded_architecture_id: Option<u32>,
    pub(crate) operation: Operation,
    pub(crate) uses_tf32: bool,
    /// Of `a` and `b`, which must then be row- or column-major. 0 takes anything.
    pub(crate) alignment_bytes: usize,
    /// For `a` and `b`.
    pub(crate) factors: [OperandRule; 2],
    /// If this names a layout, `alignment_bytes` holds for the output too.
    pub(crate) output: OperandRule,
    pub(crate) takes_segments: bool,
    pub(crate) only_ragged_rows: bool,
    pub(crate) adds_bias: bool,
    pub(crate) accumulates: bool,
    pub(crate) takes_block_scales: bool,
    /// Whether it multiplies FP8 in a wider type.
    pub(crate) widens: bool,
    pub(crate) tile: Shape,
    /// Whether a tile with fewer rows takes less time.
    pub(crate) trims_rows: bool,
    /// A persistent kernel's tile costs as much as so many more rows would.
    pub(crate) row_overhead: usize,
    pub(crate) shared_bytes: usize,
    pub(crate) sms_per_tile: usize,
    /// Of one multiprocessor. It only ranks kernels.
    pub(crate) macs_per_cycle: usize,
    pub(crate) serving: Option<Serving>,
}

impl Kernel {
    pub(crate) fn runs_on(&self, architecture_id: u32) -> bool {
        self.architecture_ids.contains(&architecture_id)
            && self.excluded_architecture_id != Some(architecture_id)
    }

    /// How many tiles so many multiprocessors work on at once.
    pub(crate) fn workers(&self, sms: usize) -> usize {
        sms / self.sms_per_tile
    }

    /// Whether its shim can have it sum ragged depth in pieces, whose results are f32.
    pub(crate) fn can_sum_pieces(&self) -> bool {
        self.backend != BackendKind::Cpu && self.outputs.contains(&DType::F32)
    }

    /// Whether it takes the kinds of call that `other` does, if only in some layouts.
    pub(crate) fn stands_in_for(&self, other: &Self) -> bool {
        (self.operation, self.input) == (other.operation, other.input)
            && self.takes_segments >= other.takes_segments
            && self.only_ragged_rows <= other.only_ragged_rows
            && self.uses_tf32 <= other.uses_tf32
    }

    /// Raises a limit on multiprocessors to as many as share a tile.
    pub(crate) fn fit_sms(&self, limit: Option<usize>) -> Option<usize> {
        limit.map(|sms| sms.max(self.sms_per_tile))
    }
}

/// A kernel that has a block for each tile, or for each of `sms_per_tile` parts of its depth.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Serving {
    /// If the multiprocessor has the shared memory for them.
    pub blocks_per_sm: usize,
    /// Whether a block goes on through neighbouring tiles.
    pub sweeps: bool,
}
