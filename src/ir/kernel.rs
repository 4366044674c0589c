//! Kernels and devices as data: all that selection knows of them.

use std::fmt;
use std::ops::RangeInclusive;

use super::{DType, Format, KernelParameters, Layout, Operation, Profile, Shape};

/// A family of devices, and the kernels for them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// NVIDIA GPUs.
    Cutlass,
    /// AMD GPUs.
    Ck,
    /// The host.
    Cpu,
}

impl BackendKind {
    /// The name of its runtime.
    pub(crate) fn runtime(self) -> &'static str {
        match self {
            Self::Cutlass => "CUDA",
            Self::Ck => "HIP",
            Self::Cpu => "CPU",
        }
    }
}

/// As `GROUPMM_BACKEND` names it.
impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cutlass => "cutlass",
            Self::Ck => "ck",
            Self::Cpu => "cpu",
        })
    }
}

/// What a backend reports of one device.
#[derive(Debug, Clone, Default)]
pub(crate) struct DeviceInfo {
    pub name: String,
    pub architecture: String,
    /// In the vendor's numbering: 90 for sm90, and 0x942 for gfx942.
    pub architecture_id: u32,
    /// SMs or compute units, or the CPU's threads.
    pub sms: usize,
    /// The most shared memory, or LDS, that one CTA can have.
    pub shared_bytes: usize,
    pub memory_bytes: Option<u64>,
    /// A backend reports none. The device adds it before its first call.
    pub profile: Option<Profile>,
}

impl DeviceInfo {
    pub fn sms_within(&self, limit: Option<usize>) -> usize {
        limit.map_or(self.sms, |most| most.min(self.sms))
    }
}

/// How far a kernel has been proved on its architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// It has passed the conformance suite on a real device.
    RunOnHardware,
    /// Its machine code has passed on an interpreter.
    RunOnInterpreter,
    /// It has not run. Like an interpreted one, it must pass a self-test before its use.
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

bitflags::bitflags! {
    /// What a kernel has declared that it can do. It gets no GEMM that needs more.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Features: u32 {
        const RAGGED_ROWS = 1 << 0;
        const RAGGED_K = 1 << 1;
        const BATCHED = 1 << 2;
        const LIST = 1 << 3;
        const SEGMENTS = 1 << 4;
        /// Operands that are lists of matrices.
        const OPERAND_LISTS = 1 << 5;
        /// Other than 1.
        const ALPHA = 1 << 6;
        const BIAS = 1 << 7;
        const ACCUMULATE = 1 << 8;
        /// Its shim may have it sum ragged K in splits, whose results are f32.
        const SPLIT_K = 1 << 9;
        /// A row index for `a`.
        const GATHER = 1 << 10;
        /// A row index for `d`.
        const SCATTER = 1 << 11;
        /// Scales of `b` in bf16, f16 or E8M0, where it lists f32.
        const NARROW_SCALES = 1 << 12;
        /// Scales of `b` for several columns each, where it lists one for each column.
        const WIDE_COLUMN_SCALES = 1 << 13;
        /// Blocks of `b` of any width and with any `split_col`, where it lists others.
        const ANY_BLOCK_COLS = 1 << 14;
        /// An activation's `hidden`, in either pass.
        const HIDDEN = 1 << 15;
        /// It quantises the `a` of a slot GEMM itself.
        const UNQUANTIZED_A = 1 << 16;
        /// A second product, which joins the same accumulators.
        const EXTRA_K = 1 << 17;
        /// Beside an unscaled `a`, blocks of `b` that cover all of K or any multiple of the 32 that it lists.
        const ANY_BLOCK_ROWS = 1 << 18;
    }
}

impl Features {
    /// Those that tell the kinds of call apart.
    pub const FORMS: Self = Self::RAGGED_ROWS
        .union(Self::RAGGED_K)
        .union(Self::BATCHED)
        .union(Self::LIST)
        .union(Self::SEGMENTS);
}

/// What a kernel needs of an operand.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct OperandRule {
    pub layout: Option<Layout>,
    /// A power of two that divides the contiguous dimension. Offsets then must not cut that
    /// dimension, nor ranks that of the output.
    pub contiguous_multiple: Option<usize>,
    pub max_leading_dimension_bytes: Option<usize>,
}

impl OperandRule {
    /// The shortest contiguous dimension that it takes of at least this length.
    pub fn fit(&self, length: usize) -> usize {
        length.next_multiple_of(self.contiguous_multiple.unwrap_or(1))
    }
}

/// How a kernel's tiles reach its CTAs, which decides its cost model.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Schedule {
    /// Resident CTAs take tile after tile.
    Persistent {
        /// Whether a tile with fewer rows takes less time.
        trims_rows: bool,
        /// A tile costs as much as so many more rows would.
        row_overhead: usize,
    },
    /// Each tile has a CTA, or `sms_per_tile` of them with a part of K each.
    Decode {
        /// If the SM has the shared memory for them.
        ctas_per_sm: usize,
        /// Whether a CTA goes on through neighbouring N-tiles.
        has_n_loop: bool,
    },
    /// Each SM has an equal share of the tiles, and each of its warps of their k-blocks.
    StreamK,
    /// The SMs take whole tiles in turn.
    RoundRobin,
    /// Each SM has an equal range of the N-tiles of a quantised B. Its warps have one k-block each,
    /// and keep that part of A in registers.
    AStationary,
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
    /// The element type of its operand `a`.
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
    /// Each pair of formats of `a` and `b` that it takes.
    pub(crate) formats: Vec<[Format; 2]>,
    pub(crate) features: Features,
    pub(crate) uses_tf32: bool,
    /// Whether it multiplies its inputs in a wider type, for want of units for theirs.
    pub(crate) upcasts: bool,
    /// Of `a` and `b`, which must then be row- or column-major. 0 takes anything.
    pub(crate) alignment_bytes: usize,
    /// For `a`, `b` and `d`. If the last names a layout, `alignment_bytes` holds for `d` too.
    pub(crate) rules: [OperandRule; 3],
    pub(crate) shared_bytes: usize,
    pub(crate) sms_per_tile: usize,
    pub(crate) tile: Shape,
    /// Of one SM. It only ranks kernels.
    pub(crate) macs_per_cycle: usize,
    pub(crate) schedule: Schedule,
    /// What the built-in profile has in place of what it declares.
    pub(crate) fitted: Option<KernelParameters>,
    /// A GPU kernel's place in its backend's list, and so in a profile.
    pub(crate) index: usize,
}

impl Kernel {
    pub(crate) fn runs_on(&self, architecture_id: u32) -> bool {
        self.architecture_ids.contains(&architecture_id)
            && self.excluded_architecture_id != Some(architecture_id)
    }

    pub(crate) fn takes(&self, features: Features) -> bool {
        self.features.contains(features)
    }

    /// Whether both of its operands have scales.
    pub(crate) fn is_quantized(&self) -> bool {
        self.formats[0][0].scales.is_some()
    }

    /// Whether only its weights have.
    pub(crate) fn has_quantized_weights(&self) -> bool {
        !self.is_quantized() && self.formats[0][1].scales.is_some()
    }

    /// A tuned persistent kernel gathers with code of its own, which serves nothing else.
    pub(crate) fn always_gathers(&self) -> bool {
        self.takes(Features::GATHER) && self.is_tuned && !self.is_for_decode()
    }

    /// Whether it can gather so many rows from a matrix of so many bytes. AMD's kernels multiply
    /// indices in 24 bits, and their offsets must stay clear of 2 GiB.
    pub(crate) fn reaches(&self, rows: usize, bytes: usize) -> bool {
        self.backend != BackendKind::Ck || rows < 1 << 24 && bytes <= (1 << 31) - (1 << 20)
    }

    pub(crate) fn is_for_decode(&self) -> bool {
        !matches!(self.schedule, Schedule::Persistent { .. })
    }

    /// Whether it takes the kinds of call that `other` does, if only in some layouts.
    pub(crate) fn stands_in_for(&self, other: &Self) -> bool {
        self.operation == other.operation
            && other.formats.iter().all(|pair| self.formats.contains(pair))
            && self.takes(other.features & Features::FORMS)
            && self.always_gathers() <= other.always_gathers()
            && self.uses_tf32 <= other.uses_tf32
    }

    /// Raises a limit on SMs to as many as share a tile.
    pub(crate) fn fit_sms(&self, limit: Option<usize>) -> Option<usize> {
        limit.map(|sms| sms.max(self.sms_per_tile))
    }
}
