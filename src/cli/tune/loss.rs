//! How much time selection loses to the fastest plan.

use serde::Serialize;

use super::timings::Sample;
use crate::ir::{DeviceInfo, Kernel};

#[derive(Debug, Serialize)]
pub(super) struct Loss {
    /// Of the chosen plan's time over the least, less 1.
    pub mean: f64,
    /// The share of the problems that lose more than a tenth.
    pub over_a_tenth: f64,
    /// How many would get a plan that was not timed. They count with the next choice that was.
    pub untimed: usize,
}

impl Loss {
    /// On a device that has those kernels. There is at least one sample.
    pub fn of(samples: &[&Sample], kernels: &[&Kernel], device: &DeviceInfo) -> Self {
        let (mut sum, mut large, mut untimed) = (0.0, 0, 0);
        for sample in samples {
            let costed = sample.candidates.iter().map(|it| (sample.cycles(it, device), it));
            // As in selection, a tie goes to the earlier kernel.
            let chosen = costed
                .min_by(|x, y| x.0.total_cmp(&y.0).then(x.1.kernel.index.cmp(&y.1.kernel.index)));
            let (cycles, chosen) = chosen.expect("it has candidates");
            let (loss, outlines) = (chosen.us / sample.least_us() - 1.0, &sample.outlines);
            let mut all = outlines.candidates(kernels, device).into_iter();
            sum += loss;
            large += usize::from(loss > 0.1);
            untimed += usize::from(all.any(|it| outlines.cycles(it.0, it.1, device) < cycles));
        }
        let count = samples.len() as f64;
        Self { mean: sum / count, over_a_tenth: large as f64 / count, untimed }
    }
}
