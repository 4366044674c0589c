//! Whether a kernel can serve a GEMM, and why not.

use std::fmt;

use crate::ir::{Adapters, DType, DeviceInfo, Features, Form, Gemm, Kernel, Layout, Operand};
use crate::ir::{BLOCK, ExtraK, Placement, STREAM_K_MOST_GROUPS, STREAM_K_MOST_SLOTS};
use crate::ir::{
    Format, OperandRule, Operation, RankDim, ScaleFormat, Schedule, Shape, Stack, Table,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Refusal {
    Architecture,
    Operation,
    Form,
    Input(DType),
    Scales(Option<ScaleFormat>),
    StridedScales,
    PaddedWeights,
    Output(DType),
    Lacks(Features),
    Tf32,
    Sms(usize),
    SharedMemory(usize),
    Strides(&'static str),
    Alignment { side: &'static str, has: usize, needs: usize },
    Layout { side: &'static str, needs: Layout },
    RaggedContiguous(&'static str),
    Multiple { side: &'static str, needs: usize },
    LeadingDimension { side: &'static str, has: usize, most: usize },
    SparseBlock(usize),
    BatchInvariance,
    TooMany { what: &'static str, most: usize },
    FailedSelfTest,
}

impl Refusal {
    /// Whether the kernel is for other work altogether, and so not worth a mention.
    pub fn is_unrelated(self) -> bool {
        matches!(self, Self::Architecture | Self::Operation | Self::Form | Self::Input(_))
    }

    /// Of several, the least tells a caller best what to change.
    pub fn distance_to_fix(self) -> usize {
        match self {
            Self::Layout { .. } | Self::SharedMemory(_) => usize::MAX,
            Self::Multiple { needs, .. } => needs,
            _ => 0,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Architecture => write!(f, "it is for another architecture"),
            Self::Operation => write!(f, "it is for another operation"),
            Self::Form => write!(f, "it is for another form"),
            Self::Input(dtype) => write!(f, "it takes {dtype} inputs"),
            Self::Scales(Some(format)) => write!(f, "it takes no {format} scales"),
            Self::Scales(None) => write!(f, "it takes other scales"),
            Self::StridedScales => {
                write!(f, "the weights' scales or zero points are not contiguous along K")
            }
            Self::PaddedWeights => write!(f, "the weights' columns do not lie end to end"),
            Self::Output(dtype) => write!(f, "it does not write {dtype}"),
            Self::Lacks(features) => {
                let names = Vec::from_iter(features.iter_names().map(|(name, _)| name));
                write!(f, "it lacks {}", names.join(" and ").to_lowercase().replace('_', " "))
            }
            Self::Tf32 => write!(f, "it needs `allow_tf32`"),
            Self::Sms(sms) => write!(f, "it needs {sms} SMs"),
            Self::Strides(side) => write!(f, "the {side} is neither row- nor column-major"),
            Self::Alignment { side, has, needs } => write!(
                f,
                "the {side}'s address and strides are multiples of {has} bytes, not of {needs}"
            ),
            Self::SharedMemory(bytes) => write!(f, "it needs {bytes} bytes of shared memory"),
            Self::Layout { side, needs: Layout::RowMajor } => {
                write!(f, "the {side} is not row-major")
            }
            Self::Layout { side, .. } => write!(f, "the {side} is not column-major"),
            Self::RaggedContiguous(side) => {
                write!(f, "offsets or ranks cut the {side}'s contiguous dimension")
            }
            Self::Multiple { side, needs } => {
                write!(f, "the {side}'s contiguous dimension is not a multiple of {needs}")
            }
            Self::LeadingDimension { side, has, most } => {
                write!(f, "the {side} has a stride of {has} bytes, and the most is {most}")
            }
            Self::SparseBlock(least) => write!(f, "it takes blocks of {least} or more"),
            Self::BatchInvariance => write!(f, "the order of its sums depends on the other rows"),
            Self::TooMany { what, most } => write!(f, "it takes at most {most} {what}"),
            Self::FailedSelfTest => write!(f, "it failed its self-test on this device"),
        }
    }
}

/// As many as that kernel has consumer warps.
const A_STATIONARY_MOST_K_BLOCKS: usize = 14;

fn needs(holds: bool, refusal: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(refusal) }
}

/// A, B or D.
struct Side<'a> {
    name: &'static str,
    operand: &'a Operand,
    /// The layout in which offsets or ranks would cut its contiguous dimension.
    cut_layout: Option<Layout>,
}

impl Side<'_> {
    fn all(gemm: &Gemm) -> [Side<'_>; 3] {
        let (a_cut, b_cut) = match gemm.geometry.form {
            Form::RaggedRows => (Some(Layout::ColumnMajor), None),
            Form::RaggedK => (Some(Layout::RowMajor), Some(Layout::ColumnMajor)),
            Form::Batched | Form::List => (None, None),
        };
        let limits_n = |given: &Adapters| {
            given.rank_dim == RankDim::N && !matches!(given.ranks, Table::Absent)
        };
        let d_cut = gemm.adapters.as_ref().is_some_and(limits_n).then_some(Layout::RowMajor);
        [
            Side { name: "left operand", operand: &gemm.a, cut_layout: a_cut },
            Side { name: "right operand", operand: &gemm.b, cut_layout: b_cut },
            Side { name: "output", operand: &gemm.d, cut_layout: d_cut },
        ]
    }

    fn is_aligned(&self, bytes: usize) -> Result<(), Refusal> {
        let (side, has) = (self.name, self.operand.alignment_bytes);
        needs(bytes == 0 || self.operand.layout != Layout::Strided, Refusal::Strides(side))?;
        needs(has >= bytes, Refusal::Alignment { side, has, needs: bytes })
    }

    /// An empty operand is never read, so it has any layout.
    fn has_layout(&self, layout: Option<Layout>) -> Result<(), Refusal> {
        match layout.filter(|_| self.operand.contiguous_multiple.is_some()) {
            Some(layout) if layout != self.operand.layout => {
                Err(Refusal::Layout { side: self.name, needs: layout })
            }
            _ => Ok(()),
        }
    }

    fn has_dimensions(&self, rule: &OperandRule) -> Result<(), Refusal> {
        let (side, operand) = (self.name, self.operand);
        if let Some((multiple, found)) = rule.contiguous_multiple.zip(operand.contiguous_multiple) {
            needs(self.cut_layout != Some(operand.layout), Refusal::RaggedContiguous(side))?;
            needs(found >= multiple, Refusal::Multiple { side, needs: multiple })?;
        }
        let has = operand.leading_dimension_bytes;
        let most = rule.max_leading_dimension_bytes.unwrap_or(usize::MAX);
        needs(has <= most, Refusal::LeadingDimension { side, has, most })
    }
}

/// An empty output's weights count as row-major, so they must not decide.
pub(super) fn weights_layout(gemm: &Gemm) -> Layout {
    let by_columns = gemm.outputs().any(|output| output.b.layout == Layout::ColumnMajor);
    if by_columns { Layout::ColumnMajor } else { Layout::RowMajor }
}

pub(super) fn check(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Result<(), Refusal> {
    needs(kernel.runs_on(device.architecture_id), Refusal::Architecture)?;
    needs(kernel.operation == gemm.operation(), Refusal::Operation)?;
    needs(!kernel.always_gathers() || gemm.gathers(), Refusal::Operation)?;
    gemm.outputs().try_for_each(|output| check_output(kernel, output, device))?;
    // A k-block must lie within one sparse block.
    let is_whole = gemm.sparsity.as_ref().is_none_or(|it| it.grid.block >= kernel.tile.k);
    needs(is_whole, Refusal::SparseBlock(kernel.tile.k))?;
    // These round their accumulators to the tokens' type, and know only 16 bits.
    let rounds = matches!(kernel.operation, Operation::ActivatedGemm | Operation::SlotGemm);
    needs(!rounds || gemm.epilogue.token_dtype != Some(DType::F32), Refusal::Output(DType::F32))?;
    if matches!(kernel.schedule, Schedule::StreamK) {
        needs(!gemm.hints.batch_invariant, Refusal::BatchInvariance)?;
    }
    if matches!(kernel.schedule, Schedule::StreamK | Schedule::RoundRobin | Schedule::AStationary) {
        check_tables(kernel, gemm, device)?;
        needs(!gemm.has_quantized_weights() || has_tables_along_k(gemm), Refusal::StridedScales)?;
    }
    if matches!(kernel.schedule, Schedule::AStationary) {
        let most = A_STATIONARY_MOST_K_BLOCKS * kernel.tile.k;
        needs(gemm.geometry.shape.k <= most, Refusal::TooMany { what: "elements along K", most })?;
        needs(has_dense_weights(gemm), Refusal::PaddedWeights)?;
    }
    // A decode kernel serves all outputs in one launch, of the code for one layout.
    let layout = kernel.is_for_decode().then(|| weights_layout(gemm));
    gemm.outputs().try_for_each(|output| Side::all(output)[1].has_layout(layout))
}

/// Whether each column's scales are contiguous, and likewise any zero points.
fn has_tables_along_k(Gemm { b, geometry, .. }: &Gemm) -> bool {
    b.format.scales.is_none_or(|format| {
        let is_contiguous = |table: Stack| table.first.row_stride == 1;
        format.block[0] >= geometry.shape.k
            || is_contiguous(b.scales) && (!format.has_zero_points || is_contiguous(b.zero_points))
    })
}

/// Whether each column's codes, scales and zero points begin where those of the last column end.
fn has_dense_weights(Gemm { b, geometry, .. }: &Gemm) -> bool {
    let (Placement::Stack(codes), Some(format)) = (&b.placement, b.format.scales) else {
        return false;
    };
    let (k, blocks) = (geometry.shape.k, geometry.shape.k.div_ceil(format.block[0]));
    let is_dense = |stack: &Stack, length| k == 0 || stack.first.col_stride == length;
    is_dense(codes, k)
        && is_dense(&b.scales, blocks)
        && (!format.has_zero_points || is_dense(&b.zero_points, blocks))
}

/// Its tables lie in shared memory, and it counts k-blocks in 32 bits.
fn check_tables(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Result<(), Refusal> {
    let (Shape { m, n, k }, groups) = (gemm.geometry.shape, gemm.geometry.groups);
    let at_most = |count: usize, most, what| needs(count <= most, Refusal::TooMany { what, most });
    let m_tiles = if let Some(rows) = gemm.slots {
        let token_dtype = gemm.epilogue.token_dtype.expect("a slot GEMM is a layer's");
        at_most(m, STREAM_K_MOST_SLOTS, "slots")?;
        if rows.quantizes {
            // Each CTA keeps all of A, beside its stages. Its tiles then have half the rows.
            let count = if gemm.epilogue.activation.is_some() { rows.slots.tokens } else { m };
            let bytes = token_dtype.bytes_of(count * k.next_multiple_of(kernel.tile.k));
            at_most(bytes, device.shared_bytes / 3, "bytes to quantise")?;
            at_most(rows.slots.tokens, kernel.tile.m / 2, "tokens to quantise")?;
            let is_listed = gemm.a.format.scales.is_some_and(|it| it.block == [1, BLOCK]);
            needs(is_listed, Refusal::Scales(gemm.a.format.scales))?;
        }
        m
    } else {
        at_most(groups, STREAM_K_MOST_GROUPS, "groups")?;
        m / kernel.tile.m + groups
    };
    let k_blocks = n.div_ceil(kernel.tile.n) * k.div_ceil(kernel.tile.k).max(1);
    at_most(m_tiles.saturating_mul(k_blocks), 1 << 29, "k-blocks in all")
}

fn check_output(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Result<(), Refusal> {
    let mut elements = kernel.formats.iter().map(|pair| pair.map(|format| format.element));
    needs(elements.any(|it| it == [gemm.a.dtype(), gemm.b.dtype()]), Refusal::Input(kernel.input))?;
    let lacking = gemm.features() - kernel.features;
    needs(!lacking.intersects(Features::FORMS), Refusal::Form)?;
    let (formats, _) = Format::listed([gemm.a.format, gemm.b.format]);
    needs(!kernel.uses_tf32 || gemm.hints.allow_tf32, Refusal::Tf32)?;
    let sms = device.sms_within(gemm.hints.max_sms);
    needs(sms >= kernel.sms_per_tile, Refusal::Sms(kernel.sms_per_tile))?;
    needs(kernel.shared_bytes <= device.shared_bytes, Refusal::SharedMemory(kernel.shared_bytes))?;
    needs(kernel.formats.contains(&formats), Refusal::Scales(gemm.b.format.scales))?;
    let sides = Side::all(gemm);
    let constrained = if kernel.rules[2].layout.is_some() { &sides[..] } else { &sides[..2] };
    let constrained = || constrained.iter().zip(&kernel.rules);
    constrained().try_for_each(|(side, _)| side.is_aligned(kernel.alignment_bytes))?;
    constrained().try_for_each(|(side, rule)| side.has_layout(rule.layout))?;
    constrained().try_for_each(|(side, rule)| side.has_dimensions(rule))?;
    needs(kernel.outputs.contains(&gemm.d.dtype()), Refusal::Output(gemm.d.dtype()))?;
    let of_d = gemm.d.format.scales;
    needs(of_d.is_none_or(|it| it == ScaleFormat::new([1, BLOCK])), Refusal::Scales(of_d))?;
    needs(lacking.is_empty(), Refusal::Lacks(lacking))?;
    gemm.extra.as_deref().map_or(Ok(()), |extra| check_extra(kernel, gemm, extra))
}

/// It goes through the same stages as the GEMM's own K, so it needs the same layouts. It has no row
/// index, so both of its operands follow the rule for `b`.
fn check_extra(kernel: &Kernel, gemm: &Gemm, extra: &ExtraK) -> Result<(), Refusal> {
    let is_possible = gemm.geometry.shape.k > 0 && gemm.a.dtype() == extra.a.dtype();
    needs(is_possible, Refusal::Lacks(Features::EXTRA_K))?;
    [
        ("left operand", &gemm.a, Layout::RowMajor),
        ("shrink", &extra.a, Layout::RowMajor),
        ("adapter", &extra.b, gemm.b.layout),
    ]
    .into_iter()
    .try_for_each(|(name, operand, layout)| {
        let side = Side { name, operand, cut_layout: None };
        side.is_aligned(kernel.alignment_bytes)?;
        side.has_layout(Some(layout))?;
        side.has_dimensions(&kernel.rules[1])
    })
}
