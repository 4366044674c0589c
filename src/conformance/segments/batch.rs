//! One call on segments, as plain data.

use fastrand::Rng;

use crate::conformance::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Order, Padding, pick};
use crate::{DType, Options, RankDim};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Call {
    Gemm(RankDim),
    Lora,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ids {
    /// Segment i has adapter i.
    Absent,
    PerSegment,
    /// The rows are then shuffled.
    PerRow,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Storage {
    Stack,
    List,
    /// Each points at a stack of two, of which the call takes the second. Unused ones are null.
    Pointers,
}

#[derive(Debug, Clone, Copy)]
pub enum Values {
    /// Small integers, whose result must be exact.
    Integers,
    Ones,
    Real,
}

#[derive(Debug, Clone)]
pub struct Batch {
    pub call: Call,
    /// Each segment's row count and adapter id.
    pub segments: Vec<(usize, i64)>,
    pub tail: usize,
    pub ids: Ids,
    pub adapters: usize,
    pub ranks: Option<Vec<i64>>,
    pub scales: Option<Vec<f32>>,
    pub k: usize,
    /// Each output's R and N. A single GEMM has one output, and no R.
    pub outputs: Vec<[usize; 2]>,
    pub storage: Storage,
    /// Of `x`, the weights and the outputs.
    pub arrangements: [Arrangement; 3],
    /// Of the first output's weights, if that differs.
    pub first_weights: Option<Arrangement>,
    pub tables_on_device: bool,
    pub is_64_bit: bool,
    pub input: DType,
    pub f32_output: bool,
    pub options: Options,
    pub values: Values,
    pub seed: u64,
}

impl Batch {
    /// Each segment has an adapter of its own.
    pub fn new(call: Call, sizes: &[usize], k: usize, outputs: &[[usize; 2]]) -> Self {
        Self {
            call,
            segments: sizes.iter().copied().zip(0..).collect(),
            tail: 0,
            ids: Ids::Absent,
            adapters: sizes.len(),
            ranks: None,
            scales: None,
            k,
            outputs: outputs.into(),
            storage: Storage::Stack,
            arrangements: [BY_ROWS; 3],
            first_weights: None,
            tables_on_device: true,
            is_64_bit: false,
            input: DType::Bf16,
            f32_output: false,
            options: Options::default(),
            values: Values::Integers,
            seed: 0,
        }
    }

    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // Two in three suit a tuned kernel.
        let unit = if seed.is_multiple_of(3) { 1 } else { 8 };
        let length = |rng: &mut Rng, most: usize, unit| match rng.usize(..10) {
            0 => 0,
            1..5 => rng.usize(1..20).next_multiple_of(unit),
            _ => rng.usize(1..most).next_multiple_of(unit),
        };
        let call = [Call::Gemm(RankDim::N), Call::Gemm(RankDim::K), Call::Lora][rng.usize(..3)];
        let sizes = Vec::from_iter((0..rng.usize(..6)).map(|_| length(rng, 50, 1)));
        let outputs = (0..if call == Call::Lora { rng.usize(1..6) } else { 1 })
            .map(|_| [length(rng, 70, unit), length(rng, 300, unit)]);
        let outputs = Vec::from_iter(outputs);
        let mut batch = Self::new(call, &sizes, length(rng, 600, unit), &outputs);

        batch.ids = [Ids::Absent, Ids::PerSegment, Ids::PerRow][rng.usize(..3)];
        if batch.ids != Ids::Absent {
            batch.adapters = rng.usize(..40);
            batch.segments.iter_mut().for_each(|(_, id)| *id = rng.i64(-2..batch.adapters as i64));
        }
        let most = batch.most_rank() as i64;
        let rank = |rng: &mut Rng| rng.i64(0..=most) & if rng.bool() { !7 } else { !0 };
        batch.ranks = rng.bool().then(|| (0..batch.adapters).map(|_| rank(rng)).collect());
        let scale = |rng: &mut Rng| [0.5, 1.0, -2.0, 0.0][rng.usize(..4)];
        batch.scales = rng.bool().then(|| (0..batch.adapters).map(|_| scale(rng)).collect());
        batch.storage = [Storage::Stack, Storage::List, Storage::Pointers][rng.usize(..3)];
        batch.arrangements[1] = if rng.bool() { BY_ROWS } else { BY_COLUMNS };
        for arrangement in batch.arrangements.iter_mut().filter(|_| unit == 1) {
            let order = [Order::RowMajor, Order::ColumnMajor, Order::Scattered][rng.usize(..3)];
            let padding = [Padding::None, Padding::Aligned, Padding::Odd][rng.usize(..3)];
            *arrangement = Arrangement(order, padding);
        }
        batch.options = Options {
            alpha: if rng.bool() { 1.0 } else { -0.25 },
            accumulate: rng.u8(..3) == 0,
            keep_tail: rng.u8(..3) == 0,
            max_sms: rng.bool().then(|| rng.usize(1..4)),
            ..Options::default()
        };
        let (tail, tables_on_device, is_64_bit) = (rng.usize(..3), rng.bool(), rng.bool());
        Self { tail, tables_on_device, is_64_bit, f32_output: rng.bool(), seed, ..batch }
    }

    /// Gives some rows an id past the stack, or their adapter a bad rank, if a GPU would see that.
    pub fn corrupt(&mut self, rng: &mut Rng) -> bool {
        let has_work = self.k > 0 && !self.outputs.as_flattened().contains(&0);
        let used = self.segments.iter_mut().filter(|(rows, id)| *rows > 0 && *id >= 0);
        let Some((_, id)) = rng.choice(Vec::from_iter(used)) else { return false };
        let huge = if self.is_64_bit { 1 << 32 } else { i32::MAX.into() };
        match &mut self.ranks {
            _ if !has_work || !self.tables_on_device => return false,
            Some(ranks) if rng.bool() => ranks[*id as usize] = pick(rng, &[-1, -huge, huge]),
            _ if self.ids == Ids::Absent => return false,
            _ => *id = pick(rng, &[self.adapters as i64, huge]),
        }
        true
    }

    pub fn output(&self) -> DType {
        if self.f32_output { DType::F32 } else { self.input }
    }

    pub fn accumulates(&self) -> bool {
        self.options.accumulate || self.call == Call::Lora
    }

    fn most_rank(&self) -> usize {
        match self.call {
            Call::Gemm(RankDim::N) => self.outputs[0][1],
            Call::Gemm(RankDim::K) => self.k,
            Call::Lora => self.outputs.iter().map(|[rank, _]| *rank).fold(usize::MAX, usize::min),
        }
    }

    /// The shapes of the weights that the rows are multiplied by, in turn, for one output.
    pub fn weight_shapes(&self, [rank, n]: [usize; 2]) -> Vec<[usize; 2]> {
        if self.call == Call::Lora { vec![[self.k, rank], [rank, n]] } else { vec![[self.k, n]] }
    }

    /// The part of those shapes within an adapter's rank, which is clamped as a GPU does it.
    pub fn used_shapes(&self, output: [usize; 2], adapter: usize) -> Vec<[usize; 2]> {
        let rank = self.ranks.as_ref().map_or(usize::MAX, |ranks| ranks[adapter].max(0) as usize);
        let limit = |(turn, [k, n]): (usize, [usize; 2])| match (self.call, turn) {
            (Call::Gemm(RankDim::K), _) | (Call::Lora, 1) => [k.min(rank), n],
            _ => [k, n.min(rank)],
        };
        self.weight_shapes(output).into_iter().enumerate().map(limit).collect()
    }

    pub fn row_ids(&self) -> Vec<i64> {
        let segments = self.segments.iter().copied().chain([(self.tail, -1)]);
        let mut ids = Vec::from_iter(segments.flat_map(|(rows, id)| vec![id; rows]));
        if self.ids == Ids::PerRow {
            Rng::with_seed(self.seed).shuffle(&mut ids);
        }
        ids
    }

    /// Each row's adapter, if it has one.
    pub fn row_adapters(&self) -> Vec<Option<usize>> {
        let known = |id| usize::try_from(id).ok().filter(|&id| id < self.adapters);
        self.row_ids().into_iter().map(known).collect()
    }
}
