//! The scales of an FP8 GEMM, and the reference that applies them.

use fastrand::Rng;

use crate::conformance::array::Array;
use crate::conformance::bounds::{Bounds, RightOperand, Sum};
use crate::conformance::oracle::{Operands, Term, gather};
use crate::conformance::spec::Arrangement;
use crate::conformance::{Spec, Verdict};
use crate::ir::BLOCK;
use crate::{DType, Result, Scaling, Stream};

/// About 1e-23. The product of two such scales is 0 in f32.
const TINY: f32 = 1.0 / (1u128 << 76) as f32;

/// What makes a [`Spec`] of ragged rows an FP8 GEMM.
#[derive(Debug, Clone, Copy)]
pub(in crate::conformance) struct Fp8 {
    pub scaling: Scaling,
    /// The type of a bias and of the output, where they are not f32.
    pub default_output: DType,
    pub scales: Arrangement,
    /// A group whose weights have tiny scales, as do every other of its rows.
    pub tiny: Option<usize>,
}

/// Multiplies a row by the weights, `depth` of K at a time. `scales` takes such a part's number and a
/// column.
pub(in crate::conformance) fn scaled_sums(
    row: &[Bounds],
    (weights, cols): (&RightOperand, usize),
    depth: usize,
    scales: impl Fn(usize, usize) -> [Bounds; 2],
) -> Vec<Sum> {
    let mut totals = vec![Sum::EMPTY; cols];
    for (block, part) in row.chunks(depth).enumerate() {
        for (col, sum) in weights.sums(part, block * depth).into_iter().enumerate() {
            totals[col] = totals[col].plus(sum.scaled_block(scales(block, col)));
        }
    }
    totals
}

pub(in crate::conformance) struct Scales {
    pub fp8: Fp8,
    pub a: Array,
    pub b: Array,
}

impl Scales {
    pub fn new(stream: &Stream, spec: &Spec, fp8: Fp8) -> Result<Self> {
        let (groups, rows) = (spec.sizes.len(), spec.total());
        let [k_blocks, n_blocks] = [spec.k, spec.n].map(|length| length.div_ceil(BLOCK));
        let (a, b) = match fp8.scaling {
            Scaling::Tensor => (vec![1], vec![groups]),
            Scaling::Row => (vec![rows], vec![groups, spec.n]),
            Scaling::Block => (vec![rows, k_blocks], vec![groups, k_blocks, n_blocks]),
        };
        let make = |shape: &[usize]| Array::new(stream, DType::F32, shape, fp8.scales);
        Ok(Self { fp8, a: make(&a)?, b: make(&b)? })
    }

    fn place_in_a(&self, row: usize, block: usize) -> usize {
        match self.fp8.scaling {
            Scaling::Tensor => self.a.place(&[0]),
            Scaling::Row => self.a.place(&[row]),
            Scaling::Block => self.a.place(&[row, block]),
        }
    }

    fn place_in_b(&self, group: usize, block: usize, col: usize) -> usize {
        match self.fp8.scaling {
            Scaling::Tensor => self.b.place(&[group]),
            Scaling::Row => self.b.place(&[group, col]),
            Scaling::Block => self.b.place(&[group, block, col / BLOCK]),
        }
    }

    /// Scales that no GEMM needs stay NaN, as do those of a poisoned group.
    pub fn refill(&mut self, stream: &Stream, spec: &Spec, rng: &mut Rng) -> Result<()> {
        self.a.values.fill(f32::NAN);
        self.b.values.fill(f32::NAN);
        let mut draw = |is_tiny: bool| {
            let scale = if spec.is_real { 0.25 + rng.f32() } else { 2f32.powi(rng.i32(-2..=1)) };
            if is_tiny { scale * TINY } else { scale }
        };
        let mut end = 0;
        for (group, &size) in spec.sizes.iter().enumerate() {
            end += size;
            if size == 0 || spec.poisoned == Some(group) {
                continue;
            }
            let is_tiny = self.fp8.tiny == Some(group);
            for block in 0..spec.k.div_ceil(BLOCK) {
                for row in end - size..end {
                    let place = self.place_in_a(row, block);
                    let has_its_own = self.fp8.scaling != Scaling::Tensor;
                    self.a.values[place] = draw(is_tiny && has_its_own && row % 2 == 0);
                }
                for col in 0..spec.n {
                    let place = self.place_in_b(group, block, col);
                    self.b.values[place] = draw(is_tiny);
                }
            }
        }
        self.a.upload(stream)?;
        self.b.upload(stream)
    }

    /// Checks the output's whole allocation against what `terms` make of the old one.
    pub fn verify(
        &self,
        stream: &Stream,
        spec: &Spec,
        operands: Operands,
        terms: impl Iterator<Item = Term>,
    ) -> Verdict {
        let (out, alpha) = (&operands.d[0], Bounds::exactly(spec.options.alpha.into()));
        let (mut expected, mut row) = (Vec::new(), 0);
        for (group, Term { a, b, d: (_, d), bias }) in terms.enumerate() {
            let a = a.map_or_else(Vec::new, |(_, a)| operands.a[0].exact_values(&a));
            let k = b.1.rows.len();
            let weights = RightOperand::new(gather(operands.b, &b), spec.n);
            let bias = bias.map(|(index, bias)| operands.bias[index].exact_values(&bias));
            for (i, start) in d.rows.iter().enumerate() {
                let sums = scaled_sums(&a[i * k..][..k], (&weights, spec.n), BLOCK, |block, j| {
                    let left = self.a.exact_value(self.place_in_a(row, block));
                    [left, self.b.exact_value(self.place_in_b(group, block, j))]
                });
                for (j, sum) in sums.into_iter().enumerate() {
                    let kept = spec.options.accumulate.then(|| out.exact_value(start + d.cols[j]));
                    let added = bias.as_ref().map(|bias| bias[j]).into_iter().chain(kept);
                    let product = Sum::EMPTY.plus(sum.bounds().times(alpha));
                    expected.push(added.fold(product, Sum::plus).bounds());
                }
                row += 1;
            }
        }
        out.verify(stream, "the output", &expected)
    }
}
