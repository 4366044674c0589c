//! How much time selection loses to the fastest plan.

use serde::Serialize;

use super::problems::Family;
use super::timings::{Sample, Target};
use crate::cli::table;
use crate::ir::{DeviceInfo, Kernel, Profile};

/// Two fits to the same device may differ by this much in their mean loss.
const NOISE: f64 = 0.005;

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
    fn of(samples: &[&Sample], kernels: &[&Kernel], device: &DeviceInfo) -> Self {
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

#[derive(Debug, Serialize)]
pub(super) struct Line {
    family: String,
    problems: usize,
    pub built_in: Loss,
    pub profile: Loss,
}

/// On all samples, and then on each family that has some.
#[derive(Debug, Serialize)]
pub(super) struct Losses(pub Vec<Line>);

impl Losses {
    /// There is at least one sample.
    pub fn of(target: &Target, profile: Option<Profile>, samples: &[&Sample]) -> Self {
        let devices =
            [None, profile].map(|profile| DeviceInfo { profile, ..target.device.clone() });
        let kernels = target.own_kernels();
        let line = |family: Option<Family>| {
            let is_own = |sample: &&Sample| family.is_none_or(|it| it == sample.family);
            let own = Vec::from_iter(samples.iter().copied().filter(is_own));
            own.first()?;
            let [built_in, profile] = devices.each_ref().map(|it| Loss::of(&own, &kernels, it));
            let family = family.map_or("all".into(), |it| format!("{it:?}").to_lowercase());
            Some(Line { family, problems: own.len(), built_in, profile })
        };
        Self([None].into_iter().chain(Family::ALL.map(Some)).filter_map(line).collect())
    }

    pub fn is_profile_worse(&self) -> bool {
        self.0[0].profile.mean > self.0[0].built_in.mean + NOISE
    }

    pub fn table(&self) -> String {
        let row = |Line { family, problems, built_in, profile }: &Line| {
            let shares = [built_in.mean, profile.mean, profile.over_a_tenth];
            let [before, after, large] = shares.map(|it| format!("{:.1}%", 100.0 * it));
            let untimed = profile.untimed.to_string();
            [family.clone(), problems.to_string(), before, after, large, untimed]
        };
        let header = ["family", "problems", "built-in", "profile", "over a tenth", "untimed"];
        table(header, self.0.iter().map(row))
    }
}
