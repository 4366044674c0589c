//! Times plans on a GPU, for `bench` and `tune`.
#![allow(unsafe_code)]

use fastrand::Rng;

use crate::backend::shim::Event;
use crate::{Buffer, Device, Options, Plan, Product, Result, Stream, Tensor, TensorMut};

/// Of f32, so it has 1 MiB.
const FLUSHED_MATRIX: [usize; 2] = [1024, 256];
/// Twice the last-level cache of an MI300X.
pub(super) const FLUSH_MIB: usize = 512;

pub(super) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub(super) struct Timer {
    /// Summing these evicts the caches, and leaves no dirty cache lines to write back.
    rows: Buffer<f32>,
    sums: Buffer<f32>,
    flush_mib: usize,
    pub stream: Stream,
}

impl Timer {
    pub fn new(device: Device, flush_mib: usize) -> Result<Self> {
        let (stream, [rows, cols]) = (Stream::new(device)?, FLUSHED_MATRIX);
        let (rows, sums) =
            (stream.zeros(flush_mib * rows * cols)?, stream.zeros(flush_mib * cols)?);
        Ok(Self { rows, sums, flush_mib, stream })
    }

    fn flush(&mut self) -> Result<()> {
        let (groups, [rows, cols]) = (self.flush_mib, FLUSHED_MATRIX);
        let sums = TensorMut::new(&mut self.sums, &[groups, cols])?;
        let product = Product::column_sums(Tensor::new(&self.rows, &[groups, rows, cols])?, None)?;
        product.plan(sums, &Options::default())?.run(&mut self.stream)
    }

    /// Each plan's median time in microseconds. It replays graphs, so that the host's time does not
    /// count, each time on a cold cache. Their order varies, since what ran before affects the clock.
    ///
    /// # Safety
    /// The workspace suits each plan, and is a buffer's or otherwise outlives the work.
    pub unsafe fn medians(
        &mut self,
        plans: &mut [Plan],
        workspace: usize,
        [warm_ups, rounds]: [usize; 2],
    ) -> Result<Vec<f64>> {
        let (shim, queue) = (self.stream.device().shim()?, self.stream.queue());
        // SAFETY: the caller answers for the workspace, and the plans' tensors outlive the graphs.
        let capture =
            |plan: &mut Plan| self.stream.capture(|| unsafe { plan.launch(queue, workspace) });
        let graphs = plans.iter_mut().map(capture).collect::<Result<Vec<_>>>()?;
        let (mut order, mut rng) = (Vec::from_iter(0..graphs.len()), Rng::with_seed(0));
        let mut spans = Vec::from_iter(graphs.iter().map(|_| Vec::new()));
        for _ in 0..warm_ups + rounds {
            rng.shuffle(&mut order);
            for &index in &order {
                self.flush()?;
                let start = Event::record(shim, queue)?;
                // SAFETY: as above.
                unsafe { graphs[index].replay(queue) }?;
                spans[index].push((start, Event::record(shim, queue)?));
            }
        }
        let times = |spans: &[(Event, Event)]| {
            spans.iter().map(|(start, end)| start.microseconds_until(end)).collect::<Result<_>>()
        };
        spans.iter().map(|spans| times(&spans[warm_ups..]).map(median)).collect()
    }
}
