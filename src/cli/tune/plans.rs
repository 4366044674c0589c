//! The plans among which selection chooses for a problem: one GEMM that does it all, or a simpler GEMM
//! and auxiliary kernels. All operands lie in scratch, as in a trial of the self-test.

use serde::{Deserialize, Serialize};

use super::problems::{Family, Problem, Task};
use crate::ir::{ActivationArgs, Aux, AuxKind, BLOCK, Backward, DType, DeviceInfo, Epilogue, Form};
use crate::ir::{Format, Function, Gemm, Geometry, Hints, Kernel, Layout, Matrix, Offsets};
use crate::ir::{Operand, Permute, Placement, Quantize, Route, Routing, Shape, SlotRows, Slots};
use crate::ir::{Source, Stack, Typed, Work};
use crate::select;
use crate::selftest::Trial;

/// What an auxiliary kernel does for the GEMM.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    Sort,
    Gather,
    Widen,
    Activate,
    Combine,
}

/// A plan, but for its GEMM's kernel.
#[derive(Clone)]
pub(super) struct Outline {
    pub steps: Vec<Step>,
    /// Planning adds any widening to these, since the forced kernel needs it.
    pub works: Vec<Work>,
    /// As its kernel gets it.
    gemm: Gemm,
}

pub(super) struct Outlines {
    /// The GEMM with all that can be fused into it.
    whole: Gemm,
    pub all: Vec<Outline>,
}

impl Outlines {
    pub fn is_served(&self, outline: usize, kernel: &Kernel, device: &DeviceInfo) -> bool {
        select::estimate(kernel, &self.all[outline].gemm, device).is_ok()
    }

    /// Each outline, with each of those kernels that serves it.
    pub fn candidates<'k>(
        &self,
        kernels: &[&'k Kernel],
        device: &DeviceInfo,
    ) -> Vec<(usize, &'k Kernel)> {
        let all =
            (0..self.all.len()).flat_map(|outline| kernels.iter().map(move |&it| (outline, it)));
        all.filter(|&(outline, kernel)| self.is_served(outline, kernel, device)).collect()
    }

    /// The sum by which a layer weighs such a plan. The kernel serves it.
    pub fn cycles(&self, outline: usize, kernel: &Kernel, device: &DeviceInfo) -> f64 {
        let (Outline { steps, gemm, .. }, whole) = (&self.all[outline], &self.whole);
        let of_step = |step: &Step| match (step, &whole.epilogue) {
            (Step::Gather, _) => select::gather_cycles(whole, device),
            (Step::Widen, _) => select::widen_cycles(whole, device),
            (Step::Activate, Epilogue { activation: Some(activation), .. }) => {
                select::activate_cycles(gemm, activation, [gemm.d.dtype(), whole.d.dtype()], device)
            }
            _ => select::aux_cycles(0.0, &whole.hints, device),
        };
        select::cycles(kernel, gemm, device) + steps.iter().map(of_step).sum::<f64>()
    }
}

fn typed(operand: &Operand) -> Typed {
    let Placement::Stack(stack) = operand.placement else { unreachable!("a trial has stacks") };
    stack.first.typed(operand.dtype())
}

struct Builder<'a> {
    trial: &'a mut Trial,
    problem: &'a Problem,
    formats: [Format; 2],
    /// Of the tokens.
    dtype: DType,
    routing: Routing,
}

/// Lays the problem out in the trial, whose one step then sorts the slots by these ids. The trial's
/// memory will be at `address`.
pub(super) fn outlines(
    (trial, address): (&mut Trial, usize),
    problem: &Problem,
    formats @ [of_a, _]: [Format; 2],
    ids: Vec<usize>,
) -> Outlines {
    let &Problem { groups, tokens, top_k, .. } = problem;
    let dtype = if of_a.scales.is_some() { DType::Bf16 } else { of_a.element };
    let ids = Matrix { row_stride: top_k, ..trial.table(ids).matrix }.typed(DType::I32);
    let weights = Some(trial.input([tokens, top_k], DType::F32, trial.elements(5)));
    let slots = Slots { weights, ..Slots::new([tokens, top_k, groups], ids) };
    let route = trial.reserve(|scratch| Route::new(scratch, slots, None));
    let mut builder = Builder { trial, problem, formats, dtype, routing: route.routing };
    let sort = builder.aux(AuxKind::Route(route));
    builder.trial.steps.push(sort.clone());

    let (whole, mut all) = builder.on_sorted_rows(address);
    if whole.has_quantized_weights() {
        all.extend(all.clone().into_iter().map(|mut outline| {
            outline.steps.push(Step::Widen);
            Outline { gemm: outline.gemm.widened(0), ..outline }
        }));
    }
    if problem.family == Family::Slots {
        let mut gemm = whole.clone();
        (gemm.a.row_index, gemm.geometry.offsets) = (None, Offsets::None);
        gemm.slots = Some(SlotRows { slots, quantizes: false });
        let (step, place, work) = if problem.task == Task::Sum {
            let (permutation, sums) =
                (route.routing.permutation(weights), builder.blank(problem.n));
            let permute =
                Permute { permutation, cols: problem.n, tokens: sums, rows: typed(&whole.d) };
            (Step::Combine, usize::MAX, builder.aux(AuxKind::Combine(permute)))
        } else {
            (Step::Sort, 0, sort)
        };
        for Outline { steps, works, .. } in &mut all {
            steps.push(step);
            works.insert(place.min(works.len()), work.clone());
        }
        all.push(Outline { steps: Vec::new(), works: vec![Work::Gemm(gemm.clone())], gemm });
    }
    Outlines { whole, all }
}

impl Builder<'_> {
    fn aux(&self, kind: AuxKind) -> Work {
        Work::Aux(Aux { dtype: self.dtype, kind, max_sms: None })
    }

    /// A row for each slot.
    fn blank(&mut self, cols: usize) -> Typed {
        self.trial.blank([self.problem.rows(), cols], self.dtype)
    }

    fn input(&mut self, format: Format, [rows, cols]: [usize; 2]) -> Operand {
        self.trial.operand(format, ([1, rows, cols], Layout::RowMajor), self.trial.elements(1))
    }

    /// The activation, its output, and the work that makes that from a plain GEMM's `result`.
    fn activation(&mut self, result: Typed) -> (ActivationArgs, Operand, Work) {
        let routing @ Routing { weight_of_row, .. } = self.routing;
        let (rows, of_a) = (self.problem.rows(), self.formats[0]);
        let (formula, n) = (Function::SILU.gated(), self.problem.n);
        if self.problem.task == Task::Derivative {
            let hidden = Some(typed(&self.input(of_a, [rows, 2 * n])).matrix);
            let partials = self.trial.blank([rows, n.div_ceil(BLOCK)], DType::F32).matrix;
            let hidden_gradient = self.blank(2 * n).matrix;
            let backward = Some(Backward { weight_of_row, hidden_gradient, partials });
            let activation = ActivationArgs { formula, width: n, hidden, backward };
            let (gradient, activations) = (Some(result), result.matrix);
            let kind = AuxKind::Activate { routing, activation, gradient, activations };
            return (activation, result.into(), self.aux(kind));
        }
        let width = n / 2;
        let fused = ActivationArgs { formula, width, hidden: None, backward: None };
        let activation = ActivationArgs { hidden: Some(result.matrix), ..fused };
        let to = self.trial.blank([rows, width], of_a.element);
        let Some(of_scales) = of_a.scales else {
            let kind =
                AuxKind::Activate { routing, activation, gradient: None, activations: to.matrix };
            return (fused, to.into(), self.aux(kind));
        };
        let scales = self.trial.blank([rows, width.div_ceil(BLOCK)], DType::F32).matrix;
        let from = Source::Activations(routing, activation);
        let work = Quantize { from, cols: width, format: of_a, to: to.matrix, scales, maxima: 0 };
        let d = Operand::from(to).with_scales(of_scales, Stack { first: scales, group_stride: 0 });
        (fused, d, self.aux(AuxKind::Quantize(work)))
    }

    /// The GEMM with all that can be fused into it, and an outline for each part of that.
    fn on_sorted_rows(&mut self, address: usize) -> (Gemm, Vec<Outline>) {
        let &Problem { family, task, groups, tokens, k, n, by_columns, gathers, .. } = self.problem;
        let (routing, rows, [of_a, of_b]) = (self.routing, self.problem.rows(), self.formats);
        // Each A and each D comes with any work that it needs beside the GEMM.
        let mut lefts = vec![(self.input(of_a, [if gathers { tokens } else { rows }, k]), None)];
        if gathers {
            let (permutation, copy) = (routing.permutation(None), self.blank(k));
            let permute = Permute { permutation, cols: k, tokens: typed(&lefts[0].0), rows: copy };
            lefts[0].0.row_index = Some(routing.token_of_row);
            lefts.push((copy.into(), Some(self.aux(AuxKind::Gather(permute)))));
        }
        let (form, shape, b, result) = if task == Task::WeightGradient {
            let first = self.trial.blank([groups * k, n], self.dtype).matrix;
            let d =
                Operand::new(self.dtype, Placement::Stack(Stack { first, group_stride: k * n }));
            (Form::RaggedK, Shape { m: k, n, k: rows }, self.input(of_b, [rows, n]), d)
        } else {
            let layout = if by_columns { Layout::ColumnMajor } else { Layout::RowMajor };
            let b = self.trial.weights(self.formats, ([groups, k, n], layout), 1.0 / 16.0);
            (Form::RaggedRows, Shape { m: rows, n, k }, b, self.blank(n).into())
        };
        let outputs = if matches!(task, Task::Activation | Task::Derivative) {
            let (activation, d, work) = self.activation(typed(&result));
            vec![(d, Some(activation), None), (result, None, Some(work))]
        } else {
            vec![(result, None, None)]
        };
        // A weight gradient outside a layer is not ready for a hot group.
        let offsets = if family == Family::Plain {
            let address = address + routing.ends();
            Offsets::Device { address, stride: 1, is_64_bit: false, are_sizes: false }
        } else {
            Offsets::Scratch(routing.ends())
        };
        let geometry = Geometry::new(form, (groups, offsets), shape);
        let hints = Hints { allow_tf32: true, ..Hints::default() };
        let mut all = Vec::new();
        for (a, before) in lefts {
            let a = if form == Form::RaggedK { a.transposed() } else { a };
            for (d, activation, after) in outputs.clone() {
                let token_dtype = Some(self.dtype);
                let epilogue =
                    Epilogue { keep_tail: true, activation, token_dtype, ..Epilogue::default() };
                let gemm = Gemm::new(geometry.clone(), [a.clone(), b.clone(), d], epilogue, hints);
                let steps = before.iter().map(|_| Step::Gather);
                let steps = steps.chain(after.iter().map(|_| Step::Activate)).collect();
                let works = [before.clone(), Some(Work::Gemm(gemm.clone())), after];
                all.push(Outline { steps, works: works.into_iter().flatten().collect(), gemm });
            }
        }
        (all[0].gemm.clone(), all)
    }
}
