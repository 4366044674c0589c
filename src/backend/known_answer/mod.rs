//! The test that a kernel passes before its first use on hardware where it has never run.

mod activated;
mod passes;
mod products;
mod questions;
mod scales;
mod sparse;

use crate::problem::{Operation, Problem, Staging, Work};
use crate::view::{View, dense_strides};
use crate::{Buffer, DType, Device, Element, Error, Kernel, Plan, Result, Stream};

/// So few that each takes several tiles.
const SMS: usize = 2;

/// Small integers, so that every type holds them and every sum is exact.
fn values(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * i / 7 + i * seed) % 5) as f32 - 2.0).collect()
}

/// The start of a buffer, as a dense tensor.
fn view<T: Element>(buffer: &Buffer<T>, dtype: DType, shape: &[usize]) -> Result<View> {
    View::new(buffer.device(), buffer.address(), dtype, shape, &dense_strides(shape))
}

/// A private stream and memory. A device keeps them, because freeing memory waits for all of its
/// streams, which a call must not do.
pub(crate) struct Bench {
    stream: Stream,
    x: Buffer<u8>,
    other: Buffer<u8>,
    bias: Buffer<u8>,
    out: Buffer<u8>,
    scales: [Buffer<f32>; 2],
    layout: Buffer<i32>,
}

impl Bench {
    pub fn new(device: Device) -> Result<Self> {
        use products::{GROUPS, LONGEST_K, N, ROWS, SCRATCH_BYTES};

        let mut stream = Stream::new(device)?;
        stream.scratch(SCRATCH_BYTES)?;
        let x = Buffer::allocate(device, ROWS * LONGEST_K * size_of::<f32>())?;
        let other = Buffer::allocate(device, GROUPS * LONGEST_K * N * size_of::<f32>())?;
        let bias = Buffer::allocate(device, GROUPS * LONGEST_K * size_of::<f32>())?;
        let out = Buffer::allocate(device, GROUPS * LONGEST_K * N * size_of::<f32>())?;
        let room_for_scales = || Buffer::allocate(device, scales::MOST);
        let scales = [room_for_scales()?, room_for_scales()?];
        let layout = stream.upload(&sparse::tables()?)?;
        Ok(Self { stream, x, other, bias, out, scales, layout })
    }

    /// Whether kernel `index` of the device's backend gives the right answers.
    pub fn passes(&mut self, index: usize) -> Result<bool> {
        match self.kernel(index).operation {
            Operation::Product | Operation::ColumnSums => self.multiplies_right(index),
            Operation::Pass => self.sweeps_right(index),
            Operation::SparseProduct => self.samples_and_gathers_right(index),
            Operation::ActivatedProduct => self.activates_right(index),
        }
    }

    fn kernel(&self, index: usize) -> &'static Kernel {
        &self.stream.device().backend().kernels()[index]
    }

    fn launch(&mut self, index: usize, problem: Problem, staging: Staging) -> Result<()> {
        Plan::with_kernel([Work::Product(problem)], staging, index)?.run(&mut self.stream)
    }

    /// Whether `out` has these values from byte `at` on, once they are rounded. `slack` is relative.
    fn holds(&self, at: usize, dtype: DType, expected: &[f32], slack: f32) -> Result<bool> {
        let found = self.stream.read(&self.out, at, expected.len() * dtype.bytes())?;
        Ok(found.chunks(dtype.bytes()).zip(expected).all(|(found, &expected)| {
            let (found, expected) = (dtype.decode(found), dtype.round(expected));
            found == expected || (found - expected).abs() <= slack * expected.abs().max(1.0)
        }))
    }
}

/// Runs the test, even while the caller's thread captures a graph. `bench` is the current
/// context's.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_of_the_cpu_passes() {
        let mut bench = Bench::new(Device::cpu()).unwrap();
        for (index, kernel) in Device::cpu().indexed_kernels() {
            assert!(bench.passes(index).unwrap(), "{}", kernel.name);
        }
    }
}
