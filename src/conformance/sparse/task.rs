//! A block-sparse test problem, as plain data.

use fastrand::Rng;

use crate::conformance::spec::{Arrangement, BY_ROWS, pick};
use crate::ops::Mode;
use crate::{DType, Options};

pub(super) const MODES: [Mode; 3] = [Mode::Sdd, Mode::Dsd, Mode::Dds];
pub(super) const BLOCKS: [usize; 4] = [16, 32, 64, 128];

/// A layout's indices.
#[derive(Debug, Clone)]
pub(super) struct Bsr {
    pub shape: [usize; 3],
    pub starts: Vec<i64>,
    pub columns: Vec<i64>,
}

impl Bsr {
    pub fn of(shape: [usize; 3], mut has: impl FnMut([usize; 3]) -> bool) -> Self {
        let [heads, rows, cols] = shape;
        let (mut starts, mut columns) = (vec![0], Vec::new());
        for block_row in 0..heads * rows {
            let live = (0..cols).filter(|&col| has([block_row / rows, block_row % rows, col]));
            columns.extend(live.map(|col| col as i64));
            starts.push(columns.len() as i64);
        }
        Self { shape, starts, columns }
    }

    pub fn random(shape: [usize; 3], density: f32, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self::of(shape, |_| rng.f32() < density)
    }

    /// Each block's head, row and column.
    pub fn blocks(&self) -> Vec<[usize; 3]> {
        let rows = self.shape[1];
        let of_block_row = |(block_row, ends): (usize, &[i64])| {
            let columns = self.columns[ends[0] as usize..ends[1] as usize].iter();
            columns.map(move |&col| [block_row / rows, block_row % rows, col as usize])
        };
        self.starts.windows(2).enumerate().flat_map(of_block_row).collect()
    }
}

#[derive(Debug, Clone)]
pub(super) struct Task {
    pub mode: Mode,
    pub bsr: Bsr,
    pub block: usize,
    pub is_transposed: bool,
    pub batch: usize,
    /// The dimension that the layout does not give.
    pub free: usize,
    /// Of `a`, `b` and `out`.
    pub arrangements: [Arrangement; 3],
    /// Whether `a` and `b` have one batch entry, which all share.
    pub shares_operands: bool,
    pub input: DType,
    pub writes_f32: bool,
    /// Otherwise its values are small integers, whose sums are exact.
    pub is_real: bool,
    pub options: Options,
    pub seed: u64,
}

impl Task {
    pub fn new(mode: Mode, bsr: Bsr, block: usize, free: usize) -> Self {
        Self {
            mode,
            bsr,
            block,
            is_transposed: false,
            batch: 1,
            free,
            arrangements: [BY_ROWS; 3],
            shares_operands: false,
            input: DType::Bf16,
            writes_f32: false,
            is_real: false,
            options: Options::default(),
            seed: 0,
        }
    }

    /// No dimension of a head is much over `longest`.
    pub fn random(longest: usize, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let block = pick(rng, &BLOCKS);
        let most = longest.div_ceil(block);
        let shape = [rng.usize(1..4), rng.usize(1..=most), rng.usize(1..=most)];
        let density = pick(rng, &[0.0, 0.1, 0.3, 0.5, 0.5, 0.9, 1.0]);
        // Each of these is past the end about half of the time.
        let holes = shape.map(|len| rng.usize(..2 * len + 1));
        let has = |at: [usize; 3]| rng.f32() < density && (0..3).all(|i| at[i] != holes[i]);
        let bsr = Bsr::of(shape, has);
        let free = rng.usize(..longest).next_multiple_of(pick(rng, &[1, 8, 8, 64]));
        let options = Options {
            alpha: pick(rng, &[1.0, 1.0, -0.5]),
            accumulate: rng.usize(..5) == 0,
            max_sms: rng.bool().then(|| rng.usize(1..5)),
            ..Options::default()
        };
        Self {
            is_transposed: rng.bool(),
            batch: rng.usize(1..3),
            arrangements: [(); 3].map(|()| Arrangement::random(rng)),
            shares_operands: rng.usize(..8) == 0,
            input: pick(rng, &DType::FLOATS),
            writes_f32: rng.usize(..5) == 0,
            options,
            seed,
            ..Self::new(pick(rng, &MODES), bsr, block, free)
        }
    }

    /// Of `a`, `b` and `out`, as they are stored.
    pub fn shapes(&self) -> [[usize; 4]; 3] {
        let Self { batch, block, free, .. } = *self;
        let [heads, rows, cols] = self.bsr.shape;
        let [rows, cols] = if self.is_transposed { [cols, rows] } else { [rows, cols] };
        let [m, k, n] = match self.mode {
            Mode::Sdd => [rows * block, free, cols * block],
            Mode::Dsd => [rows * block, cols * block, free],
            Mode::Dds => [free, rows * block, cols * block],
        };
        let mut shapes = [[m, k], [k, n], [m, n]].map(|[rows, cols]| [batch, heads, rows, cols]);
        shapes[self.mode as usize] = [batch, self.bsr.columns.len(), block, block];
        shapes
    }
}
