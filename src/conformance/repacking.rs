//! Cases about operands that a plan copies for its kernel. The copies would not pay in problems this
//! small, nor on the CPU, so these cases force them.

use std::sync::atomic::Ordering;

use super::offsets::follows_clamped_offsets;
use super::shapes::{self, across};
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Call, OffsetsFormat, Order, Padding};
use super::streams::replay_anew;
use super::subject::Subject;
use super::{Context, Shortfall, Spec, Verdict, each_accepted, ensure, fp8, moe, packed};
use super::{segments, sparse};
use crate::{DType, Stream};

const ODD_ROWS: Arrangement = Arrangement(Order::RowMajor, Padding::Odd);
const ODD_COLUMNS: Arrangement = Arrangement(Order::ColumnMajor, Padding::Odd);

/// Bounds on the copies' scratch: one that cuts nothing, and one that cuts all it can.
const WHOLE: usize = usize::MAX;
const IN_PARTS: usize = 0;

type Body = fn(&Context) -> Verdict;

impl Context {
    /// Runs `body` with every GEMM repacked. Scaled down, only the library's own choice of kernels does.
    fn repacking(&self, bytes: usize, body: impl FnOnce(&Self) -> Verdict) -> Verdict {
        if self.kernel.is_some() && !self.is_full {
            return Err(Shortfall::Unsupported);
        }
        let inner = Self { forced_repacking: Some(bytes), checked: 0.into(), ..*self };
        let verdict = body(&inner);
        self.checked.fetch_add(inner.checked.into_inner(), Ordering::Relaxed);
        verdict
    }

    /// Other cases, repacked. A GPU that is scaled down runs only the first.
    fn repacking_cases(&self, cases: &[(usize, Body)]) -> Verdict {
        if self.kernel.is_some() {
            return Err(Shortfall::Unsupported);
        }
        let count = if self.device.is_cpu() { cases.len() } else { self.scaled(cases.len(), 1) };
        cases[..count].iter().try_for_each(|&(bytes, body)| self.repacking(bytes, body))
    }

    /// As [`Context::check`], where the explanation of some step must have those `words`.
    fn check_saying(&self, words: &str, specs: impl IntoIterator<Item = Spec>) -> Verdict {
        let stream = Stream::new(self.device)?;
        each_accepted(specs, |spec| {
            let fixture = self.fixture(&stream, spec)?;
            let reasons = fixture.plan()?.explain_steps().into_iter().map(|step| step.reason);
            let reasons = Vec::from_iter(reasons).join("\n");
            ensure!(reasons.contains(words), "`{reasons}` lacks `{words}`, in {:?}", fixture.spec);
            fixture.launch(&stream)?;
            fixture.verify(&stream)
        })
    }
}

/// No address, stride or dimension is a multiple of 16 bytes.
fn awkward(call: Call, sizes: &[usize]) -> Spec {
    let (a, b, d) = (ODD_ROWS, ODD_ROWS, ODD_ROWS);
    Spec { m: 19, n: 35, k: 45, tail: 5, a, b, d, ..Spec::new(call, sizes) }
}

fn keeping_tail(mut spec: Spec) -> Spec {
    spec.options.keep_tail = true;
    spec
}

pub fn repacked_forms(context: &Context) -> Verdict {
    let scattered = Arrangement(Order::Scattered, Padding::None);
    let specs = Call::ALL.into_iter().flat_map(|call| {
        let spec = awkward(call, &[21, 0, 10]);
        [
            Spec { poisoned: Some(0), bias: Some(false), ..spec.clone() },
            Spec { a: ODD_COLUMNS, b: ODD_COLUMNS, as_lists: true, ..keeping_tail(spec.clone()) },
            Spec { d: ODD_COLUMNS, bias: Some(true), ..spec.clone() }.accumulating(true),
            Spec { a: scattered, d: scattered, input: DType::F32, ..spec },
        ]
    });
    context.repacking(WHOLE, |context| context.check_saying("it repacks", specs))
}

/// Lines of several vectors for each lane and tiles that are transposed, at every offset from a vector.
pub fn repacked_long_lines(context: &Context) -> Verdict {
    let [by_rows, by_columns] = [(ODD_ROWS, 9, 1100), (ODD_COLUMNS, 70, 70)].map(|(both, n, k)| {
        let spec = Spec { a: both, d: both, ..awkward(Call::Rows, &[n + 8]) }.accumulating(true);
        [Spec { n, k, ..spec.clone() }, Spec { n: k, k: n, ..spec }]
    });
    let specs = by_rows.into_iter().chain(by_columns);
    let specs = across(specs, [DType::Bf16, DType::F32], |spec, input| Spec { input, ..spec });
    context.repacking(WHOLE, |context| context.check_saying("it repacks", specs))
}

/// Groups that cross the parts' edges, end on one, or lie wholly outside a part, as the tail does.
pub fn repacked_parts(context: &Context) -> Verdict {
    let rows = Spec { n: 9, k: 11, tail: 270, ..awkward(Call::Rows, &[3, 253, 0, 270]) };
    let on_host = OffsetsFormat { on_device: false, are_sizes: true, is_64_bit: true };
    let specs = [
        Spec { poisoned: Some(1), bias: Some(false), ..rows.clone() },
        Spec { offsets: on_host, as_lists: true, ..keeping_tail(rows.clone()) },
        Spec { call: Call::Columns, ..rows }.accumulating(true),
        Spec { n: 259, k: 3, bias: Some(true), ..awkward(Call::Rows, &[2, 3]) },
        Spec { n: 259, k: 257, ..awkward(Call::Wgrad, &[7, 0]) }.accumulating(true),
        Spec { m: 258, n: 3, k: 5, as_lists: true, ..awkward(Call::Batched, &[1; 2]) },
        Spec { bias: Some(false), ..awkward(Call::List, &[4, 0, 9, 2]) },
    ];
    context.repacking(IN_PARTS, |context| context.check_saying("parts use in turn", specs))
}

/// One odd entry is copied alone, and in a list of products it gets a launch of its own.
pub fn repacked_lists(context: &Context) -> Verdict {
    let spec = |call| Spec { as_lists: true, odd_group: Some(1), ..Spec::new(call, &[8, 16, 24]) };
    let specs = [Call::Rows, Call::Wgrad, Call::Batched].map(spec);
    let list = Spec { bias: Some(false), ..spec(Call::List) };
    let lists = [Spec { b: BY_COLUMNS, d: BY_ROWS, ..list.clone() }.accumulating(true), list];
    context.repacking(WHOLE, |context| {
        context.check_saying("1 of the 3 matrices", specs)?;
        context.check_saying("1 of the 1 matrices", lists)
    })
}

pub fn repacked_random(context: &Context) -> Verdict {
    let count = if context.device.is_cpu() { 60 } else { context.scaled(150, 6) };
    (0..count).try_for_each(|seed| {
        let bytes = [WHOLE, IN_PARTS, 40_000][seed as usize % 3];
        context.repacking(bytes, |context| context.check([shapes::random_problem(7000 + seed)]))
    })
}

pub fn repacked_batch_invariance(context: &Context) -> Verdict {
    context.repacking_cases(&[(IN_PARTS, shapes::batch_invariance)])
}

pub fn repacked_fp8(context: &Context) -> Verdict {
    context.repacking_cases(&[
        (WHOLE, fp8::fp8_layouts),
        (WHOLE, fp8::fp8_widths_around_blocks),
        (IN_PARTS, fp8::fp8_random),
        (IN_PARTS, packed::packed_random),
    ])
}

pub fn repacked_segments(context: &Context) -> Verdict {
    context.repacking_cases(&[
        (WHOLE, segments::mixed_outputs),
        (WHOLE, segments::random_segments),
        (WHOLE, segments::lora_ranks),
    ])
}

pub fn repacked_layers(context: &Context) -> Verdict {
    context.repacking_cases(&[
        (WHOLE, moe::moe_layouts),
        (IN_PARTS, moe::moe_widths_around_tiles),
        (IN_PARTS, moe::moe_sorted_rows),
        (WHOLE, moe::moe_fp8_weights),
        (WHOLE, moe::moe_lora_forms),
        (WHOLE, moe::moe_lora_banks),
    ])
}

pub fn repacked_sparse(context: &Context) -> Verdict {
    context.repacking_cases(&[
        (WHOLE, sparse::sparse_epilogues),
        (IN_PARTS, sparse::sparse_random),
        (WHOLE, sparse::sparse_nothing),
    ])
}

/// A graph follows new offsets through every part, and each part sees the same clamped ones.
pub fn repacked_replay(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let stream = Stream::new(context.device)?;
    context.repacking(IN_PARTS, |context| {
        let spec = Spec { n: 9, k: 11, ..awkward(Call::Rows, &[270, 0, 9]) };
        let mut fixture = context.fixture(&stream, spec)?;
        let graph = stream.capture(|| fixture.launch(&stream))?;
        replay_anew(&graph, &mut fixture, &stream)?;
        fixture.verify(&stream)?;
        follows_clamped_offsets(context, |sizes| awkward(Call::Rows, sizes))
    })
}
