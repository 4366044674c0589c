//! The trials of a kernel with an activation, or its derivative, in its epilogue. The CPU does the
//! same with a plain GEMM and an auxiliary kernel.

use super::gemm::{BOUNDS, GROUPS, ROWS, SHORTEST_K, k_for, make_list, other_scales};
use super::trial::{Trial, few_sms, values};
use crate::ir::{ActivationArgs, Aux, AuxKind, BLOCK, Backward, DType, Epilogue, Features, Form};
use crate::ir::{Format, Operand, Quantize, Source, Stack, Work};
use crate::ir::{Formula, Function, Gemm, Geometry, Kernel, Layout, Offsets, Routing, Shape};

/// Of the activations. Their last block is partial, unless they are quantised as `a` is.
fn width_for(a: Format) -> usize {
    if a.scales.is_some() { 3 * BLOCK } else { BLOCK + 8 }
}

/// Each way to place gates. A kernel has code of its own for the first two activations.
pub(super) fn trials(kernel: &Kernel) -> impl Iterator<Item = Trial> {
    let gpt_oss = Function::SigmoidWeighted { linear: 1.702, cubic: 0.0 }.clamped(1.5);
    let cases = [
        (Function::SILU.gated(), Layout::ColumnMajor, Features::empty()),
        (gpt_oss, Layout::RowMajor, kernel.features),
        (Function::SquaredRelu.ungated(), Layout::ColumnMajor, kernel.features & Features::BIAS),
    ];
    // In f16 the activations' gradient stays in f32, so a layer does not fuse the derivative.
    let differentiates = kernel.takes(Features::HIDDEN) && kernel.input != DType::F16;
    let passes = [false, true].into_iter().take(1 + usize::from(differentiates));
    let first = passes.flat_map(move |is_backward| {
        // Quantised weights are transposed in a backward pass, and so are widened.
        let is_possible = !is_backward || kernel.formats[0][1].scales.is_none();
        let cases = cases.into_iter().filter(move |_| is_possible);
        cases.map(move |case| trial(kernel, kernel.formats[0], case, is_backward))
    });
    let formats = kernel.formats.iter().enumerate().flat_map(|(pair, &listed @ [a, b])| {
        let other = other_scales(listed, kernel.features, pair, width_for(a));
        (pair > 0).then_some(listed).into_iter().chain((other != b).then_some([a, other]))
    });
    first.chain(formats.map(move |formats| trial(kernel, formats, cases[0], false)))
}

fn trial(
    kernel: &Kernel,
    formats @ [of_a, of_b]: [Format; 2],
    (formula, layout, features): (Formula, Layout, Features),
    is_backward: bool,
) -> Trial {
    let (mut trial, live) = (Trial::default(), BOUNDS[GROUPS]);
    let quantizes = of_a.scales.is_some();
    let (dtype, width) = (if quantizes { DType::Bf16 } else { kernel.input }, width_for(of_a));
    let (is_exact, hidden_cols) =
        (formula.function == Function::SquaredRelu, width * formula.gating.parts());
    let (n, slack) =
        (if is_backward { width } else { hidden_cols }, if is_exact { 0.0 } else { 1.0 / 128.0 });
    let layout = kernel.rules[1].layout.unwrap_or(layout);
    let k = if of_b.scales.is_some() { k_for(kernel) } else { SHORTEST_K };
    let mut a = trial.operand(of_a, ([1, ROWS, k], Layout::RowMajor), values(1));
    // Results of about 1 are where activations bend.
    let mut b = trial.weights(formats, ([GROUPS, k, n], layout), 0.0625);
    let has_bias = features.contains(Features::BIAS) && !is_backward;
    let mut bias = has_bias
        .then(|| trial.operand(dtype.into(), ([GROUPS, 1, n], Layout::RowMajor), values(4)));
    if features.contains(Features::OPERAND_LISTS) {
        [&mut b].into_iter().chain(&mut bias).for_each(|operand| make_list(operand, None));
    }

    let reversed = || trial.table((0..ROWS).rev()).matrix.address;
    a.row_index = (features.contains(Features::GATHER) || kernel.always_gathers()).then(reversed);

    // One forward trial does not keep `hidden`.
    let keeps_hidden = kernel.takes(Features::HIDDEN) && (is_backward || !is_exact);
    let mut output = |cols, dtype, slack| {
        let blank = trial.blank([ROWS, cols], dtype);
        trial.compare(blank, live, slack)
    };
    // E4M3 has four bits fewer than bf16.
    let activations = output(width, kernel.input, if quantizes { 16.0 * slack } else { slack });
    let scales = quantizes.then(|| output(width / BLOCK, DType::F32, slack).matrix);
    let (hidden, result, backward) = if is_backward {
        let hidden_gradient = output(hidden_cols, dtype, slack).matrix;
        let partials = output(width.div_ceil(BLOCK), DType::F32, slack).matrix;
        let weight_of_row = trial.input([ROWS, 1], DType::F32, values(4)).matrix.address;
        let saved = trial.input([ROWS, hidden_cols], dtype, values(2));
        (saved, activations, Some(Backward { weight_of_row, hidden_gradient, partials }))
    } else {
        let hidden =
            if keeps_hidden { output(n, dtype, 0.0) } else { trial.blank([ROWS, n], dtype) };
        (hidden, hidden, None)
    };
    let activation = ActivationArgs { formula, width, hidden: Some(hidden.matrix), backward };

    let bounds = trial.table(BOUNDS).matrix.address;
    let groups = (GROUPS, Offsets::Scratch(bounds + size_of::<i32>()));
    let geometry = Geometry::new(Form::RaggedRows, groups, Shape { m: ROWS, n, k });
    let gemm = |d: Operand, activation| {
        let epilogue = Epilogue {
            bias: bias.clone(),
            keep_tail: true,
            activation,
            token_dtype: Some(dtype),
            ..Epilogue::default()
        };
        Work::Gemm(Gemm::new(
            geometry.clone(),
            [a.clone(), b.clone(), d],
            epilogue,
            few_sms(kernel),
        ))
    };
    let kept = activation.hidden.filter(|_| keeps_hidden);
    let mut d = Operand::from(activations);
    if let Some(first) = scales {
        (d.format, d.scales) = (of_a, Stack { first, group_stride: 0 });
    }
    trial.steps.push(gemm(d, Some(ActivationArgs { hidden: kept, ..activation })));
    let routing = Routing { tokens: ROWS, top_k: 1, experts: GROUPS, bounds, ..Routing::default() };
    let (gradient, activations) = (is_backward.then_some(result), activations.matrix);
    let kind = match scales {
        Some(scales) => {
            let (from, to) = (Source::Activations(routing, activation), activations);
            AuxKind::Quantize(Quantize { from, cols: width, format: of_a, to, scales, maxima: 0 })
        }
        None => AuxKind::Activate { routing, activation, gradient, activations },
    };
    trial.reference =
        vec![gemm(result.into(), None), Work::Aux(Aux { dtype, kind, max_sms: None })];
    trial
}
