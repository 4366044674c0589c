//! Problems too large to mirror on the host. Their inputs repeat a pattern of prime length, which
//! the device spreads, so any element of the result can be computed without them.

use fastrand::Rng;

use super::oracle::{Expected, relative_slack};
use super::{Verdict, ensure};
use crate::host;
use crate::ir::dense_strides;
use crate::view::View;
use crate::{Buffer, DType, Groups, Options, Plan, Product, Result, Stream, Tensor, TensorMut};

/// Prime, so that an address that wraps at a power of two reads another value.
const PERIOD: usize = 1_000_003;

/// A check ends after this many elements or this many terms, but always covers the corners.
const SAMPLES: usize = 400;
const TERMS: usize = 1 << 22;
const CORNER_SAMPLES: usize = 7;

/// Dense rows of `cols` elements.
struct Periodic {
    pattern: Vec<f32>,
    buffer: Buffer<u8>,
    cols: usize,
}

impl Periodic {
    fn new(
        stream: &Stream,
        dtype: DType,
        [rows, cols]: [usize; 2],
        value: impl FnMut() -> f32,
    ) -> Result<Self> {
        let len = rows.saturating_mul(cols);
        let bytes =
            dtype.encode(&Vec::from_iter(std::iter::repeat_with(value).take(PERIOD.min(len))));
        let pattern =
            bytes.chunks_exact(dtype.bytes()).map(|element| dtype.decode(element)).collect();
        let mut buffer = Buffer::allocate(stream.device(), len.saturating_mul(dtype.bytes()))?;
        stream.repeat(&mut buffer, 0, len * dtype.bytes(), &bytes)?;
        Ok(Self { pattern, buffer, cols })
    }

    fn at(&self, row: usize, col: usize) -> f64 {
        self.pattern[(row * self.cols + col) % PERIOD].into()
    }
}

/// The three GEMMs of a linear layer whose weights are stored `[G, N, K]`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

pub(crate) struct Layer<'a> {
    pub sizes: &'a [usize],
    pub k: usize,
    pub n: usize,
    pub dtype: DType,
    /// Otherwise the values are -1, 0 and 1, and the result must be exact.
    pub is_real: bool,
}

/// One pass of a layer, with its tensors on a device.
pub(crate) struct LargeProblem<'a> {
    layer: Layer<'a>,
    pass: Pass,
    ends: Vec<usize>,
    offsets: Buffer<i64>,
    a: Periodic,
    b: Periodic,
    out: Buffer<u8>,
}

impl<'a> Layer<'a> {
    /// How `a`, `b` and the result are stored, each as a matrix.
    pub fn storage(&self, pass: Pass) -> [[usize; 2]; 3] {
        let rows = self.sizes.iter().sum();
        let (x, w, y) = ([rows, self.k], [self.sizes.len() * self.n, self.k], [rows, self.n]);
        match pass {
            Pass::Forward => [x, w, y],
            Pass::InputGradient => [y, w, x],
            Pass::WeightGradient => [y, x, w],
        }
    }

    pub fn prepare(self, stream: &Stream, pass: Pass) -> Result<LargeProblem<'a>> {
        let ([a, b, out], mut rng) = (self.storage(pass), Rng::with_seed(0));
        let mut value = || match self.is_real {
            true => 2.0 * (rng.f32() + rng.f32() + rng.f32() - 1.5),
            false => rng.i32(-1..=1) as f32,
        };
        let a = Periodic::new(stream, self.dtype, a, &mut value)?;
        let b = Periodic::new(stream, self.dtype, b, &mut value)?;
        let out_bytes = out.into_iter().fold(self.dtype.bytes(), usize::saturating_mul);
        let mut out = Buffer::allocate(stream.device(), out_bytes)?;
        stream.fill(&mut out, 0xff)?;
        let running = |end: &mut usize, size: &usize| {
            *end += size;
            Some(*end)
        };
        let ends: Vec<_> = host::collect(self.sizes.iter().scan(0, running))?;
        let offsets: Vec<_> = host::collect(ends.iter().map(|&end| end as i64))?;
        let offsets = stream.upload(&offsets)?;
        Ok(LargeProblem { layer: self, pass, ends, offsets, a, b, out })
    }
}

impl LargeProblem<'_> {
    pub fn plan(&mut self, options: &Options) -> Result<Plan<'_>> {
        let Layer { sizes, k, n, dtype, .. } = self.layer;
        let ([a, b, out], stack) = (self.layer.storage(self.pass), [sizes.len(), n, k]);
        let view = |buffer: &Buffer<u8>, shape: &[usize]| {
            View::new(buffer.device(), buffer.address(), dtype, shape, &dense_strides(shape))
        };
        let input = |operand: &Periodic, shape: &[usize]| {
            view(&operand.buffer, shape).map(Tensor::from_view)
        };
        let (a, groups) = (input(&self.a, &a)?, Groups::offsets(&self.offsets));
        let (product, out) = match self.pass {
            Pass::Forward => {
                (Product::ragged_rows(a, input(&self.b, &stack)?.transposed(), groups), &out[..])
            }
            Pass::InputGradient => {
                (Product::ragged_rows(a, input(&self.b, &stack)?, groups), &out[..])
            }
            Pass::WeightGradient => (Product::wgrad(a, input(&self.b, &b)?, groups), &stack[..]),
        };
        product?.plan(TensorMut::from_view(view(&self.out, out)?), options)
    }

    /// Of one element of the result's storage: how many terms it has, their sum, and that of their
    /// magnitudes.
    fn sum(&self, row: usize, col: usize) -> (usize, f64, f64) {
        let (Layer { k, n, sizes, .. }, a, b) = (&self.layer, &self.a, &self.b);
        let first_weight = self.ends.partition_point(|&end| end <= row) * n;
        let add = |(count, sum, size), term: f64| (count + 1, sum + term, size + term.abs());
        let total = |terms: &mut dyn Iterator<Item = f64>| terms.fold((0, 0.0, 0.0), add);
        match self.pass {
            Pass::Forward => {
                total(&mut (0..*k).map(|i| a.at(row, i) * b.at(first_weight + col, i)))
            }
            Pass::InputGradient => {
                total(&mut (0..*n).map(|i| a.at(row, i) * b.at(first_weight + i, col)))
            }
            Pass::WeightGradient => {
                let end = self.ends[row / n];
                total(&mut (end - sizes[row / n]..end).map(|i| a.at(i, row % n) * b.at(i, col)))
            }
        }
    }

    /// Checks the corners, and elements at random and along the last row and column.
    pub fn verify(&self, stream: &Stream) -> Verdict {
        let ([_, _, [rows, cols]], dtype) = (self.layer.storage(self.pass), self.layer.dtype);
        let (mut rng, mut terms) = (Rng::with_seed(1), 0);
        for sample in 0..if rows * cols == 0 { 0 } else { SAMPLES } {
            let mut place = |len: usize, kind: usize| match kind % 5 {
                0 => len - 1,
                1 => 0,
                _ => rng.usize(..len),
            };
            let (row, col) = (place(rows, sample), place(cols, sample / 5));
            let found = dtype.decode(&stream.read(
                &self.out,
                (row * cols + col) * dtype.bytes(),
                dtype.bytes(),
            )?);
            let (count, value, size) = self.sum(row, col);
            let slack = if self.layer.is_real { size * relative_slack(count, false) } else { 0.0 };
            ensure!(
                Expected { value, slack }.accepts(found, dtype),
                "{:?}: row {row}, column {col} is {found}, not {value}",
                self.pass
            );
            terms += count;
            if terms > TERMS && sample >= CORNER_SAMPLES {
                break;
            }
        }
        Ok(())
    }
}
