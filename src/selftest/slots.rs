//! The trials of a slot GEMM. The CPU does the same with a plain GEMM on sorted rows, between
//! auxiliary kernels.

use super::gemm::{k_for, make_list, other_scales};
use super::trial::{Trial, few_sms, values};
use crate::ir::{ActivationArgs, Aux, AuxKind, BLOCK, DType, Epilogue, Features, Form, Format};
use crate::ir::{Formula, Function, Gemm, Geometry, Kernel, Layout, Matrix, Offsets, Operand};
use crate::ir::{Permutation, Permute, Placement, Quantize, Routing, Shape, SlotRows, Slots};
use crate::ir::{Source, Typed, Work, unweighted};

const TOKENS: usize = 3;
const TOP_K: usize = 4;
const SLOTS: usize = TOKENS * TOP_K;
const EXPERTS: usize = 3;
/// Expert 2 has more rows than there are tokens, and so several M-tiles. The last slot's expert is
/// elsewhere.
const IDS: [usize; SLOTS] = [2, 0, 2, 2, 2, 2, 0, 2, 0, 2, 2, EXPERTS];
/// A CTA has several N-tiles, and the last is partial.
const N: usize = 80;

#[derive(Clone, Copy)]
struct Case {
    formats: [Format; 2],
    quantizes: bool,
    /// Without one, the slots are summed.
    formula: Option<Formula>,
}

pub(super) fn trials(kernel: &Kernel) -> impl Iterator<Item = Trial> {
    let formulas = [Some(Function::SILU.gated()), Some(Function::SquaredRelu.ungated()), None];
    let has_blocks = |[a, _]: &[Format; 2]| a.scales.is_some_and(|it| it.block == [1, BLOCK]);
    let quantized = kernel
        .formats
        .iter()
        .filter(move |it| kernel.takes(Features::UNQUANTIZED_A) && has_blocks(it));
    let others = kernel.formats.iter().enumerate().filter_map(|(pair, &[a, b])| {
        let other = other_scales([a, b], kernel.features, pair, N);
        (other != b).then_some(([a, other], false))
    });
    let listed = kernel.formats.iter().map(|&it| (it, false));
    listed.chain(others).chain(quantized.map(|&it| (it, true))).flat_map(
        move |(formats, quantizes)| {
            formulas.map(|formula| trial(kernel, Case { formats, quantizes, formula }))
        },
    )
}

fn trial(kernel: &Kernel, Case { formats: [of_a, of_b], quantizes, formula }: Case) -> Trial {
    let (mut trial, k) = (Trial::default(), k_for(kernel));
    let dtype = if of_a.scales.is_some() { DType::Bf16 } else { kernel.input };
    let aux = |kind| Work::Aux(Aux { dtype, kind, max_sms: None });
    let rows_of_a = if formula.is_some() { TOKENS } else { SLOTS };
    let a = trial.operand(of_a, ([1, rows_of_a, k], Layout::RowMajor), values(1));
    let mut b = trial.weights([of_a, of_b], ([EXPERTS, k, N], Layout::ColumnMajor), 1.0 / 16.0);
    let bias = Some(trial.operand(dtype.into(), ([EXPERTS, 1, N], Layout::RowMajor), values(4)));
    if formula.is_none() && kernel.takes(Features::OPERAND_LISTS) {
        make_list(&mut b, None);
    }
    // The largest is 448 times a power of two, so they are quantised exactly.
    let unquantized =
        quantizes.then(|| trial.input([rows_of_a, k], dtype, values(2).map(|it| it * 0.875)));
    if let (Some(from), Placement::Stack(to)) = (unquantized, &a.placement) {
        let (from, to, scales) = (Source::Rows(from.matrix, rows_of_a), to.first, a.scales.first);
        let work = Quantize { from, cols: k, format: of_a, to, scales, maxima: 0 };
        trial.reference.push(aux(AuxKind::Quantize(work)));
    }

    let mut order = Vec::from_iter(0..SLOTS);
    order.sort_by_key(|&slot| IDS[slot]);
    let mut table = |values: &mut dyn Iterator<Item = usize>| trial.table(values).matrix.address;
    let ends = table(&mut (0..EXPERTS).map(|it| IDS.iter().filter(|&&id| id <= it).count()));
    let source = table(&mut order.iter().map(|slot| slot / (SLOTS / rows_of_a)));
    let slot_of_row = table(&mut order.iter().copied());
    let geometry =
        |offsets| Geometry::new(Form::RaggedRows, (EXPERTS, offsets), Shape { m: SLOTS, n: N, k });
    let epilogue = Epilogue { bias, keep_tail: true, ..Epilogue::default() };
    // It leaves each local slot's row in the place of that slot.
    let rows = trial.blank([SLOTS, N], if formula.is_some() { dtype } else { unweighted(dtype) });
    let sorted = [
        Operand { row_index: Some(source), ..a.clone() },
        b.clone(),
        Operand { row_index: Some(slot_of_row), ..rows.into() },
    ];
    let hints = few_sms(kernel);
    let plain = Gemm::new(geometry(Offsets::Scratch(ends)), sorted, epilogue.clone(), hints);
    trial.reference.push(Work::Gemm(plain));

    let weights = Some(trial.input([TOKENS, TOP_K], DType::F32, values(2).map(f32::exp2)));
    let ids = trial.input([TOKENS, TOP_K], DType::I32, IDS.into_iter().map(|id| id as f32));
    let activation = formula.map(|formula| ActivationArgs {
        formula,
        width: N / formula.gating.parts(),
        hidden: None,
        backward: None,
    });
    let (d, finish) = match activation {
        Some(activation) => activate(&mut trial, activation, rows),
        None => sum(&mut trial, weights, rows, dtype),
    };
    trial.reference.push(aux(finish));
    let slack = if formula.is_some() { 1.0 / 128.0 } else { 0.0 };
    trial.compare(d, if formula.is_some() { SLOTS } else { TOKENS }, slack);

    let operands = [unquantized.map_or(a, Operand::from), b, d.into()];
    let mut gemm = Gemm::new(
        geometry(Offsets::None),
        operands,
        Epilogue { activation, token_dtype: Some(dtype), ..epilogue },
        hints,
    );
    let slots = Slots { weights, ..Slots::new([TOKENS, TOP_K, EXPERTS], ids) };
    (gemm.a.format, gemm.slots) = (of_a, Some(SlotRows { slots, quantizes }));
    trial.steps.push(Work::Gemm(gemm));
    trial
}

/// The output, and the step that fills it from all rows but the last.
fn activate(trial: &mut Trial, activation: ActivationArgs, rows: Typed) -> (Typed, AuxKind) {
    let d = trial.blank([SLOTS, activation.width], rows.dtype);
    let bounds = trial.table([0, SLOTS - 1]).matrix.address;
    let routing = Routing { tokens: SLOTS, top_k: 1, experts: 1, bounds, ..Routing::default() };
    let activation = ActivationArgs { hidden: Some(rows.matrix), ..activation };
    (d, AuxKind::Activate { routing, activation, gradient: None, activations: d.matrix })
}

/// Likewise.
fn sum(trial: &mut Trial, weights: Option<Typed>, rows: Typed, dtype: DType) -> (Typed, AuxKind) {
    let tokens = trial.blank([TOKENS, N], dtype);
    let row_of_slot = trial.table((0..SLOTS - 1).chain([SLOTS])).matrix.address;
    let like = Routing { tokens: TOKENS, top_k: TOP_K, experts: 1, ..Routing::default() };
    let (row_of_slot, ends) = (Matrix::scratch(row_of_slot, TOP_K), trial.table([SLOTS - 1]));
    let permutation = Permutation { row_of_slot, ends, ..like.permutation(weights) };
    (tokens, AuxKind::Combine(Permute { permutation, cols: N, tokens, rows }))
}
