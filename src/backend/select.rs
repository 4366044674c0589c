//! Choosing a kernel: filter, cost, minimum. It is a pure function of the problem and the device's
//! description, and never reads offsets, so one call always gets one kernel.

use std::fmt;

use super::{DeviceInfo, Kernel, OperandRule};
use crate::DType;
use crate::problem::{Form, Layout, Matrices, Operation, Problem, Shape};

/// A tile's loads cost as much as this many more rows would, and its epilogue as this much depth.
/// On an H100, tiles of 128 and 64 rows take 0.62 and 0.45 of the time of one of 256.
const ROW_OVERHEAD: f64 = 88.0;
const DEPTH_OVERHEAD: f64 = 128.0;

/// What `batch_invariant` assumes of each group, so that the row count cannot change the kernel.
const INVARIANT_ROWS: usize = 256;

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
                write!(f, "the offsets cut the {side}'s contiguous dimension")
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

pub(crate) fn usable_sms(problem: &Problem, device: &DeviceInfo) -> usize {
    problem.options.max_sms.map_or(device.sms, |most| most.min(device.sms))
}

fn needs(holds: bool, refusal: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(refusal) }
}

/// A factor, or the output.
struct Side<'a> {
    name: &'static str,
    matrices: &'a Matrices,
    /// The layout in which the offsets would cut its lines.
    cut_layout: Option<Layout>,
}

impl Side<'_> {
    fn all(problem: &Problem) -> [Side<'_>; 3] {
        let (a_cut, b_cut) = match problem.geometry.form {
            Form::RaggedRows => (Some(Layout::ColumnMajor), None),
            Form::RaggedDepth => (Some(Layout::RowMajor), Some(Layout::ColumnMajor)),
            Form::Batched | Form::List => (None, None),
        };
        [
            Side { name: "left factor", matrices: &problem.a, cut_layout: a_cut },
            Side { name: "right factor", matrices: &problem.b, cut_layout: b_cut },
            Side { name: "output", matrices: &problem.d, cut_layout: None },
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
    problem.slices().map(|slice| rate_slice(kernel, slice, device)).sum()
}

fn rate_slice(kernel: &Kernel, problem: &Problem, device: &DeviceInfo) -> Result<f64, Refusal> {
    let sms = usable_sms(problem, device);
    needs(kernel.runs_on.contains(&device.architecture_id), Refusal::Architecture)?;
    needs(kernel.operation == problem.geometry.operation, Refusal::Operation)?;
    needs(kernel.takes_segments || problem.adapters.is_none(), Refusal::Form)?;
    needs(!kernel.only_ragged_rows || problem.geometry.form == Form::RaggedRows, Refusal::Form)?;
    needs(kernel.input == problem.input, Refusal::Input(kernel.input))?;
    needs(!kernel.uses_tf32 || problem.options.allow_tf32, Refusal::Tf32)?;
    needs(sms >= kernel.sms_per_tile, Refusal::Sms(kernel.sms_per_tile))?;
    needs(kernel.shared_bytes <= device.shared_bytes, Refusal::SharedMemory(kernel.shared_bytes))?;
    let sides = Side::all(problem);
    let output_rule = kernel.output.layout.is_some().then_some(&kernel.output);
    let ruled = || sides.iter().zip(kernel.factors.iter().chain(output_rule));
    ruled().try_for_each(|(side, _)| side.is_aligned(kernel.alignment_bytes))?;
    ruled().try_for_each(|(side, rule)| side.has_layout(rule))?;
    ruled().try_for_each(|(side, rule)| side.has_lines(rule))?;
    needs(kernel.outputs.contains(&problem.output), Refusal::Output(problem.output))?;
    needs(kernel.adds_bias || problem.bias.is_none(), Refusal::Bias)?;
    needs(kernel.accumulates || !problem.options.accumulate, Refusal::Accumulate)?;
    Ok(estimated_cycles(kernel, problem, sms))
}

/// What a kernel's estimate rests on, in words.
pub(crate) fn basis(kernel: &Kernel, problem: &Problem) -> String {
    let (Shape { m, n, k }, groups) = typical_group(problem);
    let Shape { m: rows, n: cols, .. } = kernel.tile;
    let sms = match kernel.sms_per_tile {
        1 => "one SM".to_owned(),
        sms => format!("{sms} SMs"),
    };
    format!(
        "an estimate for {groups} groups of {m} x {n} x {k}, in tiles of {rows} x {cols} on {sms} each"
    )
}

/// A typical group, and how many of them have work.
fn typical_group(problem: &Problem) -> (Shape, usize) {
    let (geometry, options) = (&problem.geometry, &problem.options);
    let (shape, groups) = (geometry.shape, geometry.groups.max(1));
    match geometry.form {
        Form::RaggedRows if options.batch_invariant => {
            // How many segments there are may follow from the rows too.
            let groups = problem.adapters.as_ref().map_or(groups, |adapters| adapters.count.max(1));
            (Shape { m: INVARIANT_ROWS, ..shape }, groups)
        }
        Form::RaggedRows => {
            let m =
                options.rows_hint.unwrap_or(0).max(shape.m.div_ceil(groups)).min(shape.m).max(1);
            (Shape { m, ..shape }, shape.m.div_ceil(m))
        }
        Form::RaggedDepth => (Shape { k: shape.k.div_ceil(groups), ..shape }, groups),
        Form::Batched => (shape, groups),
        Form::List => {
            let mean = |side: fn(&Shape) -> usize| {
                geometry.shapes.iter().map(side).sum::<usize>().div_ceil(groups)
            };
            (Shape { m: mean(|s| s.m), n: mean(|s| s.n), k: mean(|s| s.k) }, groups)
        }
    }
}

fn estimated_cycles(kernel: &Kernel, problem: &Problem, sms: usize) -> f64 {
    if kernel.operation == Operation::ColumnSums {
        return 0.0;
    }
    let (group, groups) = typical_group(problem);
    let full_tiles = group.m as f64 / kernel.tile.m as f64;
    // The last tile of an uneven group is half empty, on average.
    let is_uneven = problem.geometry.form == Form::RaggedRows && groups > 1;
    let down = if is_uneven { full_tiles + 0.5 } else { full_tiles.ceil() }.max(1.0);
    let tiles = groups as f64 * down * group.n.div_ceil(kernel.tile.n) as f64;
    let waves = (tiles / (sms / kernel.sms_per_tile) as f64).ceil();
    let rows = if kernel.trims_rows { group.m as f64 / down } else { kernel.tile.m as f64 };
    let tile_macs =
        (rows + ROW_OVERHEAD) * kernel.tile.n as f64 * (group.k as f64 + DEPTH_OVERHEAD);
    waves * tile_macs / (kernel.macs_per_cycle * kernel.sms_per_tile) as f64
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
