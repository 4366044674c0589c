//! Choosing a kernel: filter, cost, minimum. It is a pure function of the problem and the device's
//! description, and never reads offsets, so one call always gets one kernel.

mod estimate;
mod pieces;

use std::fmt;

pub(crate) use self::estimate::pass_cycles;
use self::estimate::{typical_group, weights_layout};
use super::{DeviceInfo, Kernel, OperandRule};
use crate::problem::{Adapters, Form, Layout, Matrices, Problem, RankDim, Shape, Table};
use crate::{DType, Scaling};

/// Why a kernel cannot serve a problem.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Refusal {
    Architecture,
    Operation,
    Form,
    Input(DType),
    Output(DType),
    Bias,
    Accumulate,
    BlockScales,
    Tf32,
    Sms(usize),
    SharedMemory(usize),
    Strides(&'static str),
    Alignment { side: &'static str, has: usize, needs: usize },
    Layout { side: &'static str, needs: Layout },
    CutLines(&'static str),
    LineLength { side: &'static str, needs: usize },
    LineStride { side: &'static str, has: usize, most: usize },
    FailedKnownAnswer,
}

impl Refusal {
    /// Whether the kernel is for other work altogether, and so not worth a mention.
    pub fn is_unrelated(self) -> bool {
        matches!(self, Self::Architecture | Self::Operation | Self::Form | Self::Input(_))
    }

    /// Of several, the least tells a caller best what to change.
    pub fn remoteness(self) -> usize {
        match self {
            Self::Layout { .. } | Self::SharedMemory(_) => usize::MAX,
            Self::LineLength { needs, .. } => needs,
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
            Self::Output(dtype) => write!(f, "it does not write {dtype}"),
            Self::Bias => write!(f, "it adds no bias"),
            Self::Accumulate => write!(f, "it does not accumulate"),
            Self::BlockScales => write!(f, "it takes no block scales"),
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
            Self::CutLines(side) => {
                write!(f, "offsets or ranks cut the {side}'s contiguous dimension")
            }
            Self::LineLength { side, needs } => {
                write!(f, "the {side}'s contiguous dimension is not a multiple of {needs}")
            }
            Self::LineStride { side, has, most } => {
                write!(f, "the {side} has a stride of {has} bytes, and the most is {most}")
            }
            Self::FailedKnownAnswer => write!(f, "it failed its known-answer test on this device"),
        }
    }
}

fn usable_sms(problem: &Problem, device: &DeviceInfo) -> usize {
    device.sms_within(problem.options.max_sms)
}

fn needs(holds: bool, refusal: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(refusal) }
}

/// A factor, or the output.
struct Side<'a> {
    name: &'static str,
    matrices: &'a Matrices,
    /// The layout in which offsets or ranks would cut its lines.
    cut_layout: Option<Layout>,
}

impl Side<'_> {
    fn all(problem: &Problem) -> [Side<'_>; 3] {
        let (a_cut, b_cut) = match problem.geometry.form {
            Form::RaggedRows => (Some(Layout::ColumnMajor), None),
            Form::RaggedDepth => (Some(Layout::RowMajor), Some(Layout::ColumnMajor)),
            Form::Batched | Form::List => (None, None),
        };
        let limits_cols = |given: &Adapters| {
            given.rank_dim == RankDim::N && !matches!(given.ranks, Table::Absent)
        };
        let d_cut = problem.adapters.as_ref().is_some_and(limits_cols).then_some(Layout::RowMajor);
        [
            Side { name: "left factor", matrices: &problem.a, cut_layout: a_cut },
            Side { name: "right factor", matrices: &problem.b, cut_layout: b_cut },
            Side { name: "output", matrices: &problem.d, cut_layout: d_cut },
        ]
    }

    fn is_aligned(&self, bytes: usize) -> Result<(), Refusal> {
        let (side, has) = (self.name, self.matrices.alignment_bytes);
        needs(bytes == 0 || self.matrices.layout != Layout::Strided, Refusal::Strides(side))?;
        needs(has >= bytes, Refusal::Alignment { side, has, needs: bytes })
    }

    /// An empty factor is never read, so it has any layout.
    fn has_layout(&self, rule: &OperandRule) -> Result<(), Refusal> {
        match rule.layout.filter(|_| self.matrices.line_granule.is_some()) {
            Some(layout) if layout != self.matrices.layout => {
                Err(Refusal::Layout { side: self.name, needs: layout })
            }
            _ => Ok(()),
        }
    }

    fn has_lines(&self, rule: &OperandRule) -> Result<(), Refusal> {
        let (side, matrices) = (self.name, self.matrices);
        if let Some((granule, found)) = rule.line_granule.zip(matrices.line_granule) {
            needs(self.cut_layout != Some(matrices.layout), Refusal::CutLines(side))?;
            needs(found >= granule, Refusal::LineLength { side, needs: granule })?;
        }
        let has = matrices.longest_line_stride_bytes;
        let most = rule.max_line_stride_bytes.unwrap_or(usize::MAX);
        needs(has <= most, Refusal::LineStride { side, has, most })
    }
}

/// A rough count of cycles, if the kernel can serve the problem.
pub(crate) fn rate(
    kernel: &Kernel,
    problem: &Problem,
    device: &DeviceInfo,
) -> Result<f64, Refusal> {
    problem.slices().try_for_each(|slice| serves(kernel, slice, device))?;
    if kernel.serving.is_some() {
        // Its slices are one launch, of the code for one layout.
        let rule = OperandRule { layout: Some(weights_layout(problem)), ..OperandRule::default() };
        problem.slices().try_for_each(|slice| Side::all(slice)[1].has_layout(&rule))?;
    }
    Ok(estimate::cycles(kernel, problem, device))
}

fn serves(kernel: &Kernel, problem: &Problem, device: &DeviceInfo) -> Result<(), Refusal> {
    let sms = usable_sms(problem, device);
    needs(kernel.runs_on(device.architecture_id), Refusal::Architecture)?;
    needs(kernel.operation == problem.geometry.operation, Refusal::Operation)?;
    needs(kernel.takes_segments || problem.adapters.is_none(), Refusal::Form)?;
    needs(!kernel.only_ragged_rows || problem.geometry.form == Form::RaggedRows, Refusal::Form)?;
    needs(kernel.input == problem.input, Refusal::Input(kernel.input))?;
    needs(!kernel.uses_tf32 || problem.options.allow_tf32, Refusal::Tf32)?;
    needs(sms >= kernel.sms_per_tile, Refusal::Sms(kernel.sms_per_tile))?;
    needs(kernel.shared_bytes <= device.shared_bytes, Refusal::SharedMemory(kernel.shared_bytes))?;
    let has_blocks = problem.scales.is_some_and(|scales| scales.scaling == Scaling::Block);
    needs(kernel.takes_block_scales || !has_blocks, Refusal::BlockScales)?;
    let sides = Side::all(problem);
    let output_rule = kernel.output.layout.is_some().then_some(&kernel.output);
    let ruled = || sides.iter().zip(kernel.factors.iter().chain(output_rule));
    ruled().try_for_each(|(side, _)| side.is_aligned(kernel.alignment_bytes))?;
    ruled().try_for_each(|(side, rule)| side.has_layout(rule))?;
    ruled().try_for_each(|(side, rule)| side.has_lines(rule))?;
    needs(kernel.outputs.contains(&problem.output), Refusal::Output(problem.output))?;
    needs(kernel.adds_bias || problem.bias.is_none(), Refusal::Bias)?;
    needs(kernel.accumulates || !problem.options.accumulate, Refusal::Accumulate)
}

/// How long the pieces are in which a kernel that serves the problem sums its depth, if it does.
pub(crate) fn piece_depth(
    kernel: &Kernel,
    problem: &Problem,
    device: &DeviceInfo,
) -> Option<usize> {
    // Most calls have no way to be cut, and are spared a second estimate.
    pieces::ways(kernel, problem, device).next()?;
    estimate::best_pieces(kernel, problem, device).0.map(|pieces| pieces.depth)
}

/// What a kernel's estimate rests on, in words.
pub(crate) fn basis(kernel: &Kernel, problem: &Problem) -> String {
    let (Shape { m, n, k }, groups) = typical_group(problem);
    let Shape { m: rows, n: cols, .. } = kernel.tile;
    if problem.sparsity.is_some() {
        return format!("an estimate for even block rows, in tiles of {cols} columns");
    }
    let sms = match kernel.sms_per_tile {
        1 => "one SM".to_owned(),
        sms => format!("{sms} SMs"),
    };
    format!(
        "an estimate for {groups} groups of {m} x {n} x {k}, in tiles of {rows} x {cols} on {sms} each"
    )
}

/// The index of the cheapest kernel that serves the problem and is `trusted`, which may be slow
/// and is asked only about a winner. A tie goes to the earlier kernel.
pub(crate) fn choose(
    kernels: &[Kernel],
    problem: &Problem,
    device: &DeviceInfo,
    mut trusted: impl FnMut(usize) -> bool,
) -> Option<usize> {
    let rated = kernels.iter().enumerate();
    let mut able: smallvec::SmallVec<[_; 8]> = rated
        .filter_map(|(index, kernel)| Some((rate(kernel, problem, device).ok()?, index)))
        .collect();
    able.sort_by(|x, y| x.0.total_cmp(&y.0));
    able.into_iter().map(|(_, index)| index).find(|&index| trusted(index))
}

#[cfg(test)]
mod tests;
