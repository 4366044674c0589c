//! The trials of a GEMM kernel, by what it has declared. Every answer is exact.

use std::iter;
use std::sync::Arc;

use super::trial::{Trial, few_sms, values};
use crate::ir::{Adapters, DType, Epilogue, Features, Form, Gemm, Geometry, Hints, Kernel};
use crate::ir::{Format, ScaleFormat, SplitK, Table, WHOLE, Work};
use crate::ir::{Layout, Matrix, Offsets, Operand, Operation, Placement, RankDim, Shape, Stack};

/// More than one tile of any kernel, an empty group and a tail.
pub(super) const BOUNDS: [usize; 4] = [0, 261, 261, 268];
pub(super) const GROUPS: usize = BOUNDS.len() - 1;
pub(super) const ROWS: usize = 272;
const N: usize = 264;
/// A kernel gets three k-blocks or more. The last is partial, if the kernel allows it.
pub(super) const SHORTEST_K: usize = 136;
pub(super) const LONGEST_K: usize = 576;
/// Each splits the longest group in three.
const SPLITS: [SplitK; 2] = [SplitK::All { k: 128 }, SplitK::Hot { count: 4 }];

/// Work on tokens of `[ROWS, k]`.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Case {
    /// With weights of `[GROUPS, k, N]`, in the kernel's pair of formats that has this index.
    Rows(usize),
    /// The same, with an id for each row, and a rank that ends within a vector for the last group.
    Segments,
    /// With `dy` of `[ROWS, N]`.
    WeightGradient,
    Split(SplitK),
    BiasGradient,
    /// The tokens transposed, which all groups share, with a B of `[GROUPS, ROWS, N]`.
    Batched,
}

/// The epilogue and the addressing of one launch.
#[derive(Debug, Clone, Copy)]
struct Variant {
    output: DType,
    /// Of its type, if the kernel takes one.
    bias: DType,
    alpha: f32,
    keep_tail: bool,
    /// It uses those that the kernel has declared, and that the case can have.
    features: Features,
    /// Whether a kernel that gathers does so with `b`, and not with `a`.
    gathers_b: bool,
}

/// Each case, with the layout of `b`. A tuned kernel has code of its own for each pair of layouts.
fn cases(kernel: &Kernel) -> Vec<(Case, Layout)> {
    use Layout::{ColumnMajor, RowMajor};
    if kernel.operation == Operation::BiasGradient {
        return vec![(Case::BiasGradient, RowMajor)];
    }
    let has_ragged_k = kernel.takes(Features::RAGGED_K);
    let is_for_segments = kernel.takes(Features::SEGMENTS);
    let suits = |&(case, layout): &(Case, Layout)| {
        let (a_layout, needs) = match case {
            Case::Rows(_) | Case::Segments => (RowMajor, Features::RAGGED_ROWS),
            Case::WeightGradient | Case::BiasGradient => (ColumnMajor, Features::RAGGED_K),
            Case::Split(_) => (ColumnMajor, Features::SPLIT_K),
            Case::Batched => (ColumnMajor, Features::BATCHED),
        };
        let mut rules = kernel.rules.iter().zip([a_layout, layout]);
        kernel.takes(needs) && rules.all(|(rule, layout)| rule.layout.is_none_or(|it| it == layout))
    };
    // Offsets would cut the vectors of a column-major B.
    let needs_whole_vectors = kernel.rules[1].contiguous_multiple.is_some();
    let layouts = [
        (Case::Rows(0), RowMajor),
        (if is_for_segments { Case::Segments } else { Case::Rows(0) }, ColumnMajor),
        (Case::WeightGradient, RowMajor),
        (if needs_whole_vectors { Case::Batched } else { Case::WeightGradient }, ColumnMajor),
    ];
    let most = if kernel.is_tuned || is_for_segments || !has_ragged_k { layouts.len() } else { 1 };
    let weights = kernel.rules[1].layout.unwrap_or(ColumnMajor);
    let formats = (1..kernel.formats.len()).map(|pair| (Case::Rows(pair), weights));
    let others = formats.chain(SPLITS.map(|it| (Case::Split(it), RowMajor))).filter(suits);
    layouts.into_iter().filter(suits).take(most).chain(others).collect()
}

/// An epilogue does not depend on the layouts, so only the first of equal cases has options.
fn variants(kernel: &Kernel, cases: &[(Case, Layout)], index: usize) -> Vec<Variant> {
    let (case, outputs) = (cases[index].0, &kernel.outputs);
    let (output, bias) = (outputs[outputs.len() - 1 - index % outputs.len()], DType::F32);
    let plain = Variant {
        output,
        bias,
        alpha: 1.0,
        keep_tail: false,
        features: Features::empty(),
        gathers_b: false,
    };
    let mut variants = vec![plain];
    // Training adds weight gradients to f32, for which a kernel may have code of its own.
    if case == Case::WeightGradient && output == DType::F32 {
        variants.push(Variant { features: Features::ACCUMULATE, ..plain });
    }
    if case != Case::Batched && cases[..index].iter().all(|&(earlier, _)| earlier != case) {
        let both = Features::ALPHA | Features::BIAS;
        let addressing = match case {
            Case::WeightGradient | Case::Split(_) => Features::ACCUMULATE,
            Case::Rows(_) => Features::GATHER | Features::SCATTER,
            Case::Segments | Case::BiasGradient | Case::Batched => Features::empty(),
        };
        let (bias, features) =
            (kernel.input.outputs()[0], both | addressing | Features::OPERAND_LISTS);
        variants.push(Variant {
            output: outputs[0],
            bias,
            alpha: -0.5,
            keep_tail: true,
            features,
            ..plain
        });
        let scales = Features::NARROW_SCALES
            | Features::WIDE_COLUMN_SCALES
            | Features::ANY_BLOCK_COLS
            | Features::ANY_BLOCK_ROWS;
        let features = both | scales | Features::ACCUMULATE | Features::LIST;
        variants.push(Variant {
            output: outputs[outputs.len() - 1],
            alpha: 2.0,
            features,
            ..plain
        });
    }
    if kernel.always_gathers() && kernel.takes(Features::RAGGED_K) {
        variants.extend(variants.clone().into_iter().map(|it| Variant { gathers_b: true, ..it }));
    }
    variants
}

pub(super) fn trials(kernel: &Kernel) -> impl Iterator<Item = Trial> {
    let cases = cases(kernel);
    (0..cases.len()).flat_map(move |index| {
        let case = cases[index];
        variants(kernel, &cases, index).into_iter().map(move |variant| trial(kernel, case, variant))
    })
}

pub(super) fn k_for(kernel: &Kernel) -> usize {
    let multiple = |[_, b]: &[Format; 2]| {
        // Packed weights have whole blocks, also where `other_scales` doubles them.
        let blocks = if b.element.is_packed() { 2 * ScaleFormat::LISTED_DEPTH } else { 1 };
        (kernel.alignment_bytes * 8 / b.element.bits()).max(blocks)
    };
    let k = (2 * kernel.tile.k + 8).clamp(SHORTEST_K, LONGEST_K);
    kernel.rules[0].fit(k.next_multiple_of(kernel.formats.iter().map(multiple).fold(1, usize::max)))
}

/// Makes a stack a list. With a `ragged_stride` it makes a list of each group's part.
pub(super) fn make_list(operand: &mut Operand, ragged_stride: Option<usize>) {
    let (Placement::Stack(stack), dtype) = (&operand.placement, operand.dtype()) else { return };
    let entry = |group| match ragged_stride {
        None => stack.get(group, dtype),
        Some(_) if BOUNDS[group] == BOUNDS[group + 1] => Matrix::default(),
        Some(group_stride) => Stack { group_stride, ..*stack }.get(BOUNDS[group], dtype),
    };
    if stack.group_stride > 0 || ragged_stride.is_some() {
        operand.placement = Vec::from_iter((0..GROUPS).map(entry)).into();
    }
}

/// What those features let a kernel take in place of the scales that it lists as this pair.
pub(super) fn other_scales(
    [a, b]: [Format; 2],
    features: Features,
    pair: usize,
    n: usize,
) -> Format {
    let Some(mut format) = b.scales.filter(|_| b.element != DType::E2m1) else { return b };
    if a.scales.is_none() {
        if features.contains(Features::ANY_BLOCK_ROWS)
            && format.block[0] == ScaleFormat::LISTED_DEPTH
        {
            format.block[0] = if pair.is_multiple_of(2) { 2 * format.block[0] } else { WHOLE };
        }
        if features.contains(Features::ANY_BLOCK_COLS) && !b.element.is_packed() {
            (format.block[1], format.split_col) = (ScaleFormat::LISTED_DEPTH, n / 2);
        }
        return Format { scales: Some(format), ..b };
    }
    if features.contains(Features::NARROW_SCALES) {
        format.dtype = [DType::F16, DType::Bf16, DType::E8m0][pair % 3];
    }
    match format.block {
        [WHOLE, 1] if features.contains(Features::WIDE_COLUMN_SCALES) => format.block[1] = n / 2,
        [..WHOLE, _] if features.contains(Features::ANY_BLOCK_COLS) => format.split_col = n / 2,
        _ => {}
    }
    Format { scales: Some(format), ..b }
}

fn trial(kernel: &Kernel, (case, layout): (Case, Layout), variant: Variant) -> Trial {
    // A weight gradient has k rows, and a kernel may have a loop of its own for whole tiles.
    let least =
        if matches!(case, Case::WeightGradient | Case::Batched) { kernel.tile.m } else { 0 };
    let (mut trial, k) = (Trial::default(), k_for(kernel).max(least));
    let mut features = variant.features & kernel.features;
    features.set(Features::GATHER, features.contains(Features::GATHER) || kernel.always_gathers());
    match case {
        Case::Segments => features -= Features::BIAS | Features::LIST,
        Case::Split(SplitK::All { .. }) => features -= Features::LIST,
        Case::Split(SplitK::Hot { .. }) => features -= Features::BIAS | Features::LIST,
        Case::Rows(_) | Case::WeightGradient | Case::BiasGradient | Case::Batched => {}
    }
    let pair = if let Case::Rows(pair) = case { pair } else { 0 };
    let of_a = kernel.formats[pair][0];
    let of_b = other_scales(kernel.formats[pair], features, pair, N);
    let x = trial.operand(of_a, ([1, ROWS, k], Layout::RowMajor), values(1));
    let mut other = |shape| trial.weights([of_a, of_b], (shape, layout), 1.0);
    let (form, shape, mut a, mut b) = match case {
        Case::Rows(_) | Case::Segments => {
            (Form::RaggedRows, Shape { m: ROWS, n: N, k }, x, other([GROUPS, k, N]))
        }
        Case::WeightGradient | Case::Split(_) => {
            (Form::RaggedK, Shape { m: k, n: N, k: ROWS }, x.transposed(), other([1, ROWS, N]))
        }
        Case::Batched => {
            (Form::Batched, Shape { m: k, n: N, k: ROWS }, x.transposed(), other([GROUPS, ROWS, N]))
        }
        Case::BiasGradient => (
            Form::RaggedK,
            Shape { m: 1, n: k, k: ROWS },
            Operand::new(of_a.element, Matrix::default()),
            x,
        ),
    };
    let mut plain = |dtype: DType, shape, seed| {
        // Without options, the output starts as NaN.
        let is_blank = variant.features.is_empty();
        let elements = values(seed).map(|value| if is_blank { f32::NAN } else { value });
        trial.operand(dtype.into(), (shape, Layout::RowMajor), elements)
    };
    let count = if form == Form::RaggedRows { 1 } else { GROUPS };
    let mut d = plain(variant.output, [count, shape.m, shape.n], 2);
    let mut bias =
        features.contains(Features::BIAS).then(|| plain(variant.bias, [GROUPS, 1, shape.n], 4));
    trial.compare_stack(&d, count * shape.m);
    let gathered = if variant.gathers_b { &mut b } else { &mut a };
    for (operand, feature) in [(gathered, Features::GATHER), (&mut d, Features::SCATTER)] {
        let reversed = || trial.table((0..ROWS).rev()).matrix.address;
        operand.row_index = features.contains(feature).then(reversed);
    }

    let ends = Offsets::Host(Arc::new(BOUNDS[1..].iter().map(|&end| end as i32).collect()));
    let ends = if form == Form::Batched { Offsets::None } else { ends };
    let mut geometry = Geometry::new(form, (GROUPS, ends), shape);
    let mut ragged_strides = [None; 3];
    if features.contains(Features::LIST) {
        let sizes = BOUNDS.windows(2).map(|ends| ends[1] - ends[0]);
        let of_size = |size| {
            if form == Form::RaggedK {
                Shape { k: size, ..shape }
            } else {
                Shape { m: size, ..shape }
            }
        };
        geometry = Geometry::list(sizes.map(of_size).collect());
        ragged_strides = match case {
            Case::BiasGradient => [None, Some(k), None],
            Case::WeightGradient => {
                [Some(k), Some(if layout == Layout::RowMajor { N } else { 1 }), None]
            }
            _ => [Some(k), None, Some(N)],
        };
    }
    if features.intersects(Features::LIST | Features::OPERAND_LISTS) {
        let operands = [&mut a, &mut b, &mut d].into_iter().zip(ragged_strides);
        operands.chain(bias.iter_mut().zip([None])).for_each(|(it, stride)| make_list(it, stride));
    }
    geometry.a_is_ones = case == Case::BiasGradient;

    let alpha = if features.contains(Features::ALPHA) { variant.alpha } else { 1.0 };
    let (accumulate, keep_tail) = (features.contains(Features::ACCUMULATE), variant.keep_tail);
    let epilogue = Epilogue { alpha, bias, accumulate, keep_tail, ..Epilogue::default() };
    // A GEMV kernel has other code for a grid with a CTA for each tile.
    let is_whole =
        kernel.is_for_decode() && case != Case::Segments && layout == Layout::ColumnMajor;
    let hints = Hints { max_sms: few_sms(kernel).max_sms.filter(|_| !is_whole), ..few_sms(kernel) };
    let mut gemm = Gemm::new(geometry, [a, b, d], epilogue, hints);
    gemm.split_k = if let Case::Split(how) = case { Some(how) } else { None };
    if case == Case::Segments {
        let grouping = trial.reserve(|scratch| scratch.words(GROUPS + 1 + ROWS));
        trial.reference.push(Work::Gemm(as_segments(gemm.clone(), None)));
        gemm = as_segments(gemm, Some(grouping));
    }
    trial.steps.push(Work::Gemm(gemm));
    trial
}

/// With an id for each row. A GPU sorts the rows by those, into `grouping`.
fn as_segments(mut gemm: Gemm, grouping: Option<usize>) -> Gemm {
    let k = gemm.geometry.shape.k as i64;
    let ids = (0..GROUPS).flat_map(|id| iter::repeat_n(id as i64, BOUNDS[id + 1] - BOUNDS[id]));
    gemm.adapters = Some(Adapters {
        count: GROUPS,
        ids: Table::Host(Arc::new(ids.chain(iter::repeat(-1)).take(ROWS).collect())),
        has_ids_per_row: true,
        ranks: Table::Host(Arc::new(vec![k, k, k - 3])),
        scales: Table::Absent,
        rank_dim: RankDim::K,
        grouping,
        is_grouped: false,
    });
    (gemm.geometry.groups, gemm.geometry.offsets) =
        (grouping.map_or(ROWS, |_| GROUPS), Offsets::None);
    gemm
}
