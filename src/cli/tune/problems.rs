//! The problems that `tune` times. They are drawn at random, in the formats that the kernels declare.

use std::ops::RangeInclusive;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::ir::{BLOCK, DType, Features, Format, Kernel, Operation, STREAM_K_MOST_SLOTS, WHOLE};

/// About a millisecond of an H100 in 16 bits, and 2 GiB. Larger ones would rank the kernels alike.
const MOST_MACS: usize = 400 << 30;
const MOST_WEIGHTS: usize = 1 << 30;
const MOST_ROWS: usize = 1 << 16;
const MOST_GROUPS: usize = 256;
const LONGEST_SIDE: usize = 16384;

/// Each gets an equal share of the problems, and a line of the report.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Family {
    Plain,
    Decode,
    Adapters,
    Fp8,
    Fused,
    Quantized,
    Slots,
}

impl Family {
    pub const ALL: [Self; 7] = {
        use Family::*;
        [Plain, Decode, Adapters, Fp8, Fused, Quantized, Slots]
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Task {
    Product,
    WeightGradient,
    /// A product, and then SwiGLU or its derivative.
    Activation,
    Derivative,
    /// A product, of which each token gets the weighted sum of its rows.
    Sum,
}

/// Tokens of width `k` go to `top_k` groups each, whose weights are `k` x `n`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Problem {
    pub family: Family,
    pub task: Task,
    /// As [`name_of`] gives it.
    pub formats: String,
    pub groups: usize,
    pub tokens: usize,
    pub top_k: usize,
    pub k: usize,
    pub n: usize,
    /// Whether the weights are stored `[G, N, K]`.
    pub by_columns: bool,
    /// Whether the rows have yet to be gathered from the tokens.
    pub gathers: bool,
}

pub(super) fn name_of(pair: [Format; 2]) -> String {
    let names = pair.map(|Format { element, scales }| {
        let Some(scales) = scales else { return element.to_string() };
        let [rows, cols] =
            scales.block.map(|side| if side == WHOLE { "all".into() } else { side.to_string() });
        let zero = if scales.has_zero_points { " and zero points" } else { "" };
        format!("{element} with {} scales{zero} for {rows} x {cols}", scales.dtype)
    });
    names.join(", ")
}

/// The pairs of formats that the tuned kernels declare. f16 is left out, since it runs as bf16 does.
pub(super) fn formats<'a>(kernels: impl Iterator<Item = &'a Kernel>) -> Vec<[Format; 2]> {
    let mut all = Vec::new();
    let is_ranked = |it: &&Kernel| matches!(it.operation, Operation::Gemm | Operation::SlotGemm);
    for kernel in kernels.filter(is_ranked).filter(|it| it.is_tuned && it.input != DType::F16) {
        for &[a, mut b] in &kernel.formats {
            // It lists the finest blocks that it takes, and checkpoints have coarser ones.
            if let Some(scales) = &mut b.scales
                && kernel.takes(Features::ANY_BLOCK_ROWS)
                && b.element != DType::E2m1
            {
                let is_square = !b.element.is_packed() && kernel.takes(Features::ANY_BLOCK_COLS);
                scales.block = [BLOCK, if is_square { BLOCK } else { 1 }];
            }
            all.extend((!all.contains(&[a, b])).then_some([a, b]));
        }
    }
    all
}

/// Evenly on a logarithmic scale.
fn between(rng: &mut Rng, range: RangeInclusive<f64>) -> f64 {
    range.start() * (range.end() / range.start()).powf(rng.f64())
}

/// One of the pairs that suit. Each type of weights is as likely as the others.
fn pick(
    rng: &mut Rng,
    formats: &[[Format; 2]],
    suits: impl Fn([Format; 2]) -> bool,
) -> Option<[Format; 2]> {
    let suitable = Vec::from_iter(formats.iter().copied().filter(|&it| suits(it)));
    let mut elements = Vec::from_iter(suitable.iter().map(|[_, b]| b.element));
    elements.sort_by_key(DType::to_string);
    elements.dedup();
    let element = rng.choice(elements)?;
    rng.choice(Vec::from_iter(suitable.into_iter().filter(|[_, b]| b.element == element)))
}

/// What is computed, in which formats, and whether it gathers. The device may have no such formats.
fn draw_task(
    rng: &mut Rng,
    family: Family,
    formats: &[[Format; 2]],
) -> Option<(Task, [Format; 2], bool)> {
    use Task::*;
    let is_plain = |[a, b]: [Format; 2]| a.element == DType::Bf16 && b.scales.is_none();
    let is_fp8 = |[a, _]: [Format; 2]| a.scales.is_some();
    let has_blocks = |[a, _]: [Format; 2]| a.scales.is_some_and(|it| it.block == [1, BLOCK]);
    let is_quantized = |[a, b]: [Format; 2]| a.scales.is_none() && b.scales.is_some();
    let is_f32 = |[a, _]: [Format; 2]| a.element == DType::F32;
    let (task, suits, gathers): (_, fn([Format; 2]) -> bool, _) = match (family, rng.usize(..12)) {
        (Family::Plain, 0) => (rng.choice([Product, WeightGradient])?, is_f32, false),
        (Family::Plain, 1..4) => (WeightGradient, is_plain, false),
        (Family::Adapters, 0..2) => (Product, is_plain, true),
        (Family::Plain | Family::Decode | Family::Adapters, _) => (Product, is_plain, false),
        (Family::Fp8, 0..4) => (Activation, has_blocks, false),
        (Family::Fp8, 4..8) => (Product, has_blocks, false),
        (Family::Fp8, _) => (Product, is_fp8, false),
        (Family::Fused, 0..2) => (WeightGradient, is_plain, true),
        (Family::Fused, 2..5) => (Derivative, is_plain, true),
        (Family::Fused, _) => (Activation, is_plain, true),
        (Family::Quantized, 0..5) => (Activation, is_quantized, true),
        (Family::Quantized, _) => (Product, is_quantized, false),
        (Family::Slots, 0..2) => (Sum, has_blocks, false),
        (Family::Slots, 2..4) => (Sum, is_plain, false),
        (Family::Slots, 4..7) => (Sum, is_quantized, false),
        (Family::Slots, 7..9) => (Activation, is_plain, true),
        (Family::Slots, _) => (Activation, is_quantized, true),
    };
    Some((task, pick(rng, formats, suits)?, gathers))
}

impl Problem {
    /// `is_small` makes it small enough for the interpreter.
    pub fn draw(
        rng: &mut Rng,
        family: Family,
        formats: &[[Format; 2]],
        is_small: bool,
    ) -> Option<Self> {
        let (task, pair @ [a, b], gathers) = draw_task(rng, family, formats)?;
        let has_long_blocks = b.scales.is_some_and(|it| it.block[0] == BLOCK);
        let multiple = match family {
            _ if has_long_blocks => BLOCK,
            Family::Plain | Family::Decode if rng.usize(..6) == 0 => 8,
            _ => rng.choice([64, 256, 256])?,
        };
        let is_transposed =
            task == Task::Derivative || task == Task::Product && !gathers && rng.usize(..3) == 0;
        let by_columns = b.scales.is_some() || !is_transposed;
        let rows_of_group = match (family, task) {
            (_, Task::WeightGradient | Task::Derivative) | (Family::Plain, _) => 24.0..=8192.0,
            (Family::Decode, _) => 0.05..=64.0,
            (Family::Adapters, _) => 0.25..=512.0,
            _ => 0.25..=2048.0,
        };
        loop {
            let groups = match family {
                Family::Plain | Family::Adapters => between(rng, 1.0..=MOST_GROUPS as f64),
                _ => between(rng, 8.0..=MOST_GROUPS as f64),
            };
            let rows = match family {
                Family::Slots => between(rng, 4.0..=STREAM_K_MOST_SLOTS as f64),
                _ => groups * between(rng, rows_of_group.clone()),
            };
            let shortest = if family == Family::Plain { 128.0 } else { 400.0 };
            let [mut k, mut n] =
                [(); 2].map(|()| between(rng, shortest..=LONGEST_SIDE as f64) as usize);
            let (mut groups, mut rows) = (groups.round() as usize, rows.ceil() as usize);
            if is_small {
                (groups, rows, k, n) = (1 + groups % 4, 1 + rows % 48, 1 + k % 128, 1 + n % 128);
            }
            let parts = if task == Task::Activation { 2 } else { 1 };
            (k, n) = (k.next_multiple_of(multiple), n.next_multiple_of(parts * multiple));
            if family == Family::Adapters {
                *if gathers || rng.bool() { &mut n } else { &mut k } = 8 << rng.usize(..6);
            }
            let is_routed = gathers || task == Task::Sum;
            let top_k = if is_routed { (2 << rng.usize(..3)).min(groups.div_ceil(2)) } else { 1 };
            // f32 is many times slower.
            let most_macs = MOST_MACS / if a.element == DType::F32 { 16 } else { 1 };
            if rows <= MOST_ROWS && groups * k * n <= MOST_WEIGHTS && rows * k * n <= most_macs {
                let (formats, tokens) = (name_of(pair), (rows / top_k).max(1));
                return Some(Self {
                    family,
                    task,
                    formats,
                    groups,
                    tokens,
                    top_k,
                    k,
                    n,
                    by_columns,
                    gathers,
                });
            }
        }
    }

    pub fn rows(&self) -> usize {
        self.tokens * self.top_k
    }

    /// Whether [`Problem::draw`] could have given such sizes. A file may hold any.
    pub fn is_in_range(&self) -> bool {
        let sides = [self.k, self.n].map(|side| (side, 2 * LONGEST_SIDE));
        let counts =
            [(self.groups, MOST_GROUPS), (self.tokens, MOST_ROWS), (self.top_k, self.groups)];
        sides.iter().chain(&counts).all(|&(value, most)| (1..=most).contains(&value))
    }

    /// Each token's groups, which differ. Some groups are more popular than others, as experts are.
    pub fn draw_ids(&self, rng: &mut Rng) -> Vec<usize> {
        let (spread, mut total) = (between(rng, 0.3..=1.5), 0.0);
        let ends = Vec::from_iter((0..self.groups).map(|_| {
            total += (spread * (rng.f64() + rng.f64() + rng.f64())).exp();
            total
        }));
        let mut ids = Vec::with_capacity(self.rows());
        while ids.len() < self.rows() {
            let place = rng.f64() * total;
            let id = ends[..self.groups - 1].partition_point(|&end| end <= place);
            let of_token = &ids[ids.len() - ids.len() % self.top_k..];
            ids.extend((!of_token.contains(&id)).then_some(id));
        }
        ids
    }
}
