//! The test that a kernel passes before its first use on hardware where it has never run.

use crate::problem::Operation;
use crate::view::{View, dense_strides};
use crate::{
    Buffer, DType, Device, Error, Groups, Operand, Options, Plan, Product, Result, Stream, Tensor,
};

/// More than one tile of any kernel, an empty group, a tail, and a depth that ends mid-step.
const SIZES: [i32; 3] = [261, 0, 7];
const ROWS: usize = 270;
const K: usize = 72;
const N: usize = 264;

/// Small integers, so that every type holds them and every sum is exact.
fn values(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * i / 7 + i * seed) % 5) as f32 - 2.0).collect()
}

/// A private stream and memory. A device keeps them, because freeing memory waits for all of its
/// streams, which a call must not do.
pub(crate) struct Bench {
    stream: Stream,
    x: Buffer<u8>,
    weights: Buffer<u8>,
    out: Buffer<f32>,
}

impl Bench {
    pub fn new(device: Device) -> Result<Self> {
        let mut stream = Stream::new(device)?;
        stream.scratch(1 << 16)?;
        let x = Buffer::allocate(device, ROWS * K * size_of::<f32>())?;
        let weights = Buffer::allocate(device, SIZES.len() * K * N * size_of::<f32>())?;
        Ok(Self { stream, x, weights, out: Buffer::allocate(device, ROWS * N)? })
    }

    /// Whether kernel `index` of the device's backend gives the right answer.
    pub fn passes(&mut self, index: usize) -> Result<bool> {
        let device = self.stream.device();
        let kernel = &device.backend().kernels()[index];
        let (x, weights) = (values(ROWS * K, 1), values(SIZES.len() * K * N, 3));
        self.stream.write(&mut self.x, 0, &kernel.input.encode(&x))?;
        self.stream.write(&mut self.weights, 0, &kernel.input.encode(&weights))?;
        self.stream.fill(&mut self.out, 0xff)?;

        let view = |address, dtype, shape: &[usize]| {
            View::new(device, address, dtype, shape, &dense_strides(shape))
        };
        let input = |buffer: &Buffer<u8>, shape: &[usize]| {
            view(buffer.address(), kernel.input, shape).map(Tensor::from_view)
        };
        let (rows, groups) = (input(&self.x, &[ROWS, K])?, Groups::sizes(&SIZES));
        let owners = SIZES.iter().enumerate().flat_map(|(group, &size)| vec![group; size as usize]);
        let cells =
            owners.enumerate().flat_map(|(row, group)| (0..K).map(move |k| (row, group, k)));
        let (product, shape, mut expected);
        if kernel.operation == Operation::ColumnSums {
            (product, shape) = (Product::column_sums(rows, Some(groups))?, [SIZES.len(), K]);
            expected = vec![0.0; SIZES.len() * K];
            cells.for_each(|(row, group, k)| expected[group * K + k] += x[row * K + k]);
        } else {
            let stack = input(&self.weights, &[SIZES.len(), K, N])?;
            (product, shape) = (Product::ragged_rows(rows, stack, groups)?, [ROWS, N]);
            expected = vec![0.0; ROWS * N];
            for (row, group, k) in cells {
                let line = expected[row * N..][..N].iter_mut().zip(&weights[(group * K + k) * N..]);
                line.for_each(|(sum, weight)| *sum += x[row * K + k] * weight);
            }
        }

        let out = Operand::One(view(self.out.address(), DType::F32, &shape)?);
        let options = Options { allow_tf32: true, ..Options::default() };
        Plan::with_kernel(product.into_problem(out, &options)?, index).run(&mut self.stream)?;
        Ok(self.stream.read(&self.out, 0, expected.len())? == expected)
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
