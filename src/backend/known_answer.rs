//! The test that a kernel passes before its first use on hardware where it has never run.

use super::Kernel;
use crate::problem::{Layout, Operation};
use crate::view::{View, dense_strides};
use crate::{
    Buffer, Device, Error, Groups, Operand, Options, Plan, Product, Result, Stream, Tensor,
};

/// More than one tile of any kernel, an empty group and a tail.
const SIZES: [i32; 3] = [261, 0, 7];
const GROUPS: usize = SIZES.len();
const ROWS: usize = 270;
const N: usize = 264;
/// Three steps of any kernel. The last is partial, if the kernel allows it.
const SHORTEST_K: usize = 136;
const LONGEST_K: usize = 192;

/// So few that each takes several tiles.
const SMS: usize = 2;

/// Small integers, so that every type holds them and every sum is exact.
fn values(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * i / 7 + i * seed) % 5) as f32 - 2.0).collect()
}

/// The work on tokens `x` of `[ROWS, k]` that suits a kernel.
#[derive(Clone, Copy)]
enum Question {
    ColumnSums,
    /// The other factor is `[GROUPS, k, N]`.
    Rows,
    /// It is stored as `[GROUPS, N, k]`.
    RowsByTransposed,
    /// It is `[ROWS, N]`.
    WeightGradient,
}

impl Question {
    fn of(kernel: &Kernel) -> Self {
        match kernel.factors.map(|rule| rule.layout) {
            _ if kernel.operation == Operation::ColumnSums => Self::ColumnSums,
            [Some(Layout::ColumnMajor), _] => Self::WeightGradient,
            [_, Some(Layout::ColumnMajor)] => Self::RowsByTransposed,
            _ => Self::Rows,
        }
    }

    /// The other factor's values in the order of its storage.
    fn stored(self, other: &[f32], k: usize) -> Vec<f32> {
        let place = |at: usize| match self {
            Self::RowsByTransposed => (at / (k * N) * k + at % k) * N + at / k % N,
            _ => at,
        };
        (0..other.len()).map(|at| other[place(at)]).collect()
    }

    fn answer(self, x: &[f32], other: &[f32], k: usize, len: usize) -> Vec<f32> {
        let mut sums = vec![0.0; len];
        let mut add_line = |to: usize, factor: f32, from: usize| {
            let terms = sums[to * N..][..N].iter_mut().zip(&other[from * N..]);
            terms.for_each(|(sum, value)| *sum += factor * value);
        };
        let owners = SIZES.iter().enumerate().flat_map(|(group, &size)| vec![group; size as usize]);
        let cells = owners.enumerate().flat_map(|(row, g)| (0..k).map(move |i| (row, g, i)));
        let cells = cells.map(|(row, group, i)| (row, group, i, x[row * k + i]));
        match self {
            Self::ColumnSums => cells.for_each(|(_, g, i, x)| sums[g * k + i] += x),
            Self::Rows | Self::RowsByTransposed => {
                cells.for_each(|(row, g, i, x)| add_line(row, x, g * k + i));
            }
            Self::WeightGradient => cells.for_each(|(row, g, i, x)| add_line(g * k + i, x, row)),
        }
        sums
    }
}

/// A private stream and memory. A device keeps them, because freeing memory waits for all of its
/// streams, which a call must not do.
pub(crate) struct Bench {
    stream: Stream,
    x: Buffer<u8>,
    other: Buffer<u8>,
    out: Buffer<u8>,
}

impl Bench {
    pub fn new(device: Device) -> Result<Self> {
        let mut stream = Stream::new(device)?;
        stream.scratch(1 << 16)?;
        let x = Buffer::allocate(device, ROWS * LONGEST_K * size_of::<f32>())?;
        let other = Buffer::allocate(device, GROUPS * LONGEST_K * N * size_of::<f32>())?;
        let out = Buffer::allocate(device, GROUPS * LONGEST_K * N * size_of::<f32>())?;
        Ok(Self { stream, x, other, out })
    }

    /// Whether kernel `index` of the device's backend gives the right answer.
    pub fn passes(&mut self, index: usize) -> Result<bool> {
        let device = self.stream.device();
        let kernel = &device.backend().kernels()[index];
        let (question, k) = (Question::of(kernel), kernel.factors[0].fit(SHORTEST_K));
        let (x, other) = (values(ROWS * k, 1), values(GROUPS * k * N, 3));
        self.stream.write(&mut self.x, 0, &kernel.input.encode(&x))?;
        self.stream.write(&mut self.other, 0, &kernel.input.encode(&question.stored(&other, k)))?;
        self.stream.fill(&mut self.out, 0xff)?;

        let view = |address, dtype, shape: &[usize]| {
            View::new(device, address, dtype, shape, &dense_strides(shape))
        };
        let input = |buffer: &Buffer<u8>, shape: &[usize]| {
            view(buffer.address(), kernel.input, shape).map(Tensor::from_view)
        };
        let (rows, groups) = (input(&self.x, &[ROWS, k])?, Groups::sizes(&SIZES));
        let (product, shape) = match question {
            Question::ColumnSums => (Product::column_sums(rows, Some(groups)), vec![GROUPS, k]),
            Question::Rows => {
                let weights = input(&self.other, &[GROUPS, k, N])?;
                (Product::ragged_rows(rows, weights, groups), vec![ROWS, N])
            }
            Question::RowsByTransposed => {
                let weights = input(&self.other, &[GROUPS, N, k])?.transposed();
                (Product::ragged_rows(rows, weights, groups), vec![ROWS, N])
            }
            Question::WeightGradient => {
                (Product::wgrad(rows, input(&self.other, &[ROWS, N])?, groups), vec![GROUPS, k, N])
            }
        };

        let widest = *kernel.outputs.last().expect("a kernel writes something");
        let out = Operand::One(view(self.out.address(), widest, &shape)?);
        let options = Options { allow_tf32: true, max_sms: Some(SMS), ..Options::default() };
        Plan::with_kernel(product?.into_problem(out, &options)?, index).run(&mut self.stream)?;
        let expected = widest.encode(&question.answer(&x, &other, k, shape.iter().product()));
        let found = self.stream.read(&self.out, 0, expected.len())?;
        let values =
            |bytes: &[u8]| Vec::from_iter(bytes.chunks(widest.bytes()).map(|x| widest.decode(x)));
        Ok(values(&found) == values(&expected))
    }
}

/// Runs the test, even while the caller's thread captures a graph. `bench` is the device's.
pub(crate) fn run(device: Device, bench: &mut Option<Bench>, index: usize) -> Result<bool> {
    let mut verdict = Err(Error::Runtime("the known-answer test did not finish".into()));
    let mut test = || {
        verdict = match bench {
            Some(bench) => bench.passes(index),
            None => Bench::new(device).and_then(|new| bench.insert(new).passes(index)),
        };
    };
    match device.backend().as_shim() {
        Some(shim) => shim.outside_capture(device.default_queue(), &mut test)?,
        None => test(),
    }
    verdict
}
