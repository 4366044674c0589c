//! Fits the cost model's parameters to timings, by Levenberg-Marquardt on their logarithms.
//!
//! Selection only compares the plans of one problem, and only the fastest few matter. So an error that
//! all of a problem's plans share counts for little, and so does that of a plan which is far behind.
//! Each parameter is drawn towards its built-in value, which it keeps if the timings say nothing of it.

use std::path::PathBuf;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::timings::{Sample, Target};
use crate::cli::timing::median;
use crate::ir::{DeviceInfo, Kernel, KernelParameters, Named, Parameters, Profile};
use crate::profile::{BUILT_IN, RANGE};

const SHARED: usize = Parameters::NAMES.len();
const OWN: usize = KernelParameters::NAMES.len();
/// Two more unknowns turn cycles into times: a cycle's microseconds, and what a replay adds to those.
const CLOCK: usize = SHARED;
const REPLAY: usize = SHARED + 1;
const FIRST_OWN: usize = SHARED + 2;
const USUAL_REPLAY_US: f64 = 3.0;

/// A kernel with fewer times keeps what it has declared.
const FEWEST_TIMES: usize = 4;
/// The first iterations weigh all times alike, since the model may not yet know which are close.
pub(super) const ITERATIONS: usize = 40;
const EVEN_ITERATIONS: usize = 12;
/// A plan that is so far behind the best, in its time and in its estimate, has half the weight.
const CLOSE: f64 = 0.15;
const LEAST_WEIGHT: f64 = 0.02;
/// The weight of the error that a problem's plans share.
const COMMON: f64 = 0.1;
/// Larger errors count in proportion, not squared, so that a disturbed time does little harm.
const USUAL_ERROR: f64 = 0.05;
/// How strongly a parameter is drawn, in units of one time's weight. A kernel's factors are drawn
/// harder, so that the shared parameters explain what they can.
const PULL: f64 = 0.03;
const PULL_OF_FACTORS: f64 = 0.2;
/// Of a logarithm, for derivatives.
const NUDGE: f64 = 1e-3;

/// The built-in parameters, as if each kernel had been timed and had borne them out.
pub(super) fn blank(Target { device, kernels }: &Target) -> Profile {
    let own = |kernel: &Kernel| kernel.fitted.or(Some(KernelParameters::declared(kernel)));
    let (parameters, kernels) = (BUILT_IN.scaled_to(device), kernels.iter().map(own).collect());
    Profile { path: PathBuf::new(), parameters, kernels }
}

struct Fit<'a> {
    target: &'a Target,
    samples: &'a [&'a Sample],
    /// For each of the backend's kernels, where its unknowns begin, if it has any.
    places: Vec<Option<usize>>,
    /// For each unknown, the logarithm that it is drawn to, and how strongly.
    prior: Vec<(f64, f64)>,
}

/// For each sample, a value for each of its candidates.
type PerTime<T> = Vec<Vec<T>>;
/// The derivatives that are not zero, each with its unknown.
type Gradient = SmallVec<[(usize, f64); 16]>;

fn weighted_mean(values: &[f64], weights: &[f64]) -> f64 {
    values.iter().zip(weights).map(|(x, w)| x * w).sum::<f64>() / weights.iter().sum::<f64>()
}

impl<'a> Fit<'a> {
    fn new(target: &'a Target, samples: &'a [&'a Sample]) -> Self {
        let (mut start, mut counts) = (blank(target), vec![0; target.kernels.len()]);
        let device = DeviceInfo { profile: Some(start.clone()), ..target.device.clone() };
        let mut clocks = Vec::new();
        for sample in samples {
            for candidate in &sample.candidates {
                counts[candidate.kernel.index] += 1;
                clocks.push(candidate.us / sample.cycles(candidate, &device));
            }
        }
        let shared = start.parameters.values_mut().iter().copied();
        let shared = shared.chain([median(clocks), USUAL_REPLAY_US]);
        let mut prior = Vec::from_iter(shared.map(|value| (value.ln(), PULL)));
        let place = |(own, count): (Option<KernelParameters>, usize)| {
            let mut own = own.filter(|_| count >= FEWEST_TIMES)?;
            let pulls = [PULL, PULL].into_iter().chain([PULL_OF_FACTORS; OWN - 2]);
            prior.extend(own.values_mut().iter().map(|value| value.max(1.0e-3).ln()).zip(pulls));
            Some(prior.len() - OWN)
        };
        let places = start.kernels.into_iter().zip(counts).map(place).collect();
        Self { target, samples, places, prior }
    }

    fn device(&self, logs: &[f64]) -> DeviceInfo {
        fn named<T: Named>(logs: &[f64]) -> T {
            let mut named = T::zeroed();
            let value = |log: &f64| log.exp().clamp(*RANGE.start(), *RANGE.end());
            named.values_mut().iter_mut().zip(logs).for_each(|(it, log)| *it = value(log));
            named
        }
        let kernels = self.places.iter().map(|place| place.map(|it| named(&logs[it..]))).collect();
        let profile = Profile { path: PathBuf::new(), parameters: named(logs), kernels };
        DeviceInfo { profile: Some(profile), ..self.target.device.clone() }
    }

    /// The logarithm of each estimate over its time.
    fn errors(&self, logs: &[f64]) -> PerTime<f64> {
        let (device, clock, replay) = (self.device(logs), logs[CLOCK].exp(), logs[REPLAY].exp());
        let of_sample = |sample: &&Sample| {
            let all = sample.candidates.iter();
            all.map(|it| ((clock * sample.cycles(it, &device) + replay) / it.us).ln()).collect()
        };
        self.samples.par_iter().map(of_sample).collect()
    }

    fn gradients(&self, logs: &[f64], errors: &PerTime<f64>) -> PerTime<Gradient> {
        let mut all = Vec::from_iter(errors.iter().map(|it| vec![Gradient::new(); it.len()]));
        for unknown in 0..FIRST_OWN + OWN {
            // A plan has one GEMM kernel, so all kernels can be nudged at once.
            let place = |kernel: usize| match unknown.checked_sub(FIRST_OWN) {
                Some(own) => self.places[kernel].map(|first| first + own),
                None => Some(unknown),
            };
            let mut nudged = logs.to_vec();
            (0..self.places.len()).filter_map(place).for_each(|it| nudged[it] = logs[it] + NUDGE);
            for (index, after) in self.errors(&nudged).iter().enumerate() {
                for (time, candidate) in self.samples[index].candidates.iter().enumerate() {
                    let slope = (after[time] - errors[index][time]) / NUDGE;
                    let place = place(candidate.kernel.index).filter(|_| slope != 0.0);
                    all[index][time].extend(place.map(|it| (it, slope)));
                }
            }
        }
        all
    }

    fn weights(&self, errors: &PerTime<f64>, is_even: bool) -> PerTime<f64> {
        let of_sample = |(sample, errors): (&&Sample, &Vec<f64>)| {
            let times = sample.candidates.iter().map(|it| it.us.ln());
            let both = Vec::from_iter(times.zip(errors).map(|(time, error)| [time, time + error]));
            let least = [0, 1].map(|i| both.iter().map(|it| it[i]).fold(f64::INFINITY, f64::min));
            let closeness = Vec::from_iter(both.iter().map(|[time, estimate]| {
                let gap = if is_even { 0.0 } else { (time - least[0]).min(estimate - least[1]) };
                (1.0 / (1.0 + (gap / CLOSE).powi(2))).max(LEAST_WEIGHT)
            }));
            let common = weighted_mean(errors, &closeness);
            let robust = |error: &f64| (USUAL_ERROR / (error - common).abs()).min(1.0);
            errors.iter().zip(closeness).map(|(error, weight)| weight * robust(error)).collect()
        };
        self.samples.iter().zip(errors).map(of_sample).collect()
    }

    fn objective(&self, logs: &[f64], errors: &PerTime<f64>, weights: &PerTime<f64>) -> f64 {
        let of_sample = |(errors, weights): (&Vec<f64>, &Vec<f64>)| {
            let spared = (1.0 - COMMON) * weighted_mean(errors, weights).powi(2);
            errors.iter().zip(weights).map(|(error, w)| w * (error * error - spared)).sum::<f64>()
        };
        let pulled =
            logs.iter().zip(&self.prior).map(|(log, (to, pull))| pull * (log - to).powi(2));
        errors.iter().zip(weights).map(of_sample).sum::<f64>() + pulled.sum::<f64>()
    }

    /// The equations of the step that would minimise the objective if the errors were linear.
    fn linearised(&self, logs: &[f64], errors: &PerTime<f64>, weights: &PerTime<f64>) -> Equations {
        let mut equations = Equations::new(logs.len());
        for (unknown, (to, pull)) in self.prior.iter().enumerate() {
            equations.add(&[(unknown, 1.0)], logs[unknown] - to, *pull);
        }
        for ((gradients, errors), weights) in
            self.gradients(logs, errors).iter().zip(errors).zip(weights)
        {
            let (total, mut mean) = (weights.iter().sum::<f64>(), vec![0.0; logs.len()]);
            for ((gradient, &error), &weight) in gradients.iter().zip(errors).zip(weights) {
                equations.add(gradient, error, weight);
                gradient
                    .iter()
                    .for_each(|&(unknown, slope)| mean[unknown] += slope * weight / total);
            }
            let mean = Vec::from_iter(mean.into_iter().enumerate().filter(|it| it.1 != 0.0));
            equations.add(&mean, weighted_mean(errors, weights), (COMMON - 1.0) * total);
        }
        equations
    }
}

/// The normal equations of a weighted least-squares problem. Each row ends in its right-hand side.
#[derive(Clone)]
struct Equations(Vec<Vec<f64>>);

impl Equations {
    fn new(unknowns: usize) -> Self {
        Self(vec![vec![0.0; unknowns + 1]; unknowns])
    }

    fn add(&mut self, gradient: &[(usize, f64)], error: f64, weight: f64) {
        let last = self.0.len();
        for &(row, slope) in gradient {
            let (row, scale) = (&mut self.0[row], weight * slope);
            gradient.iter().for_each(|&(col, other)| row[col] += scale * other);
            row[last] -= scale * error;
        }
    }

    /// With `damping` added to the diagonal. They are positive definite, so no rows need swapping.
    fn solve(mut self, damping: f64) -> Vec<f64> {
        let last = self.0.len();
        (0..last).for_each(|it| self.0[it][it] += damping);
        for pivot in 0..last {
            let own = self.0[pivot].clone();
            for (_, row) in self.0.iter_mut().enumerate().filter(|it| it.0 != pivot) {
                let factor = row[pivot] / own[pivot];
                row[pivot..].iter_mut().zip(&own[pivot..]).for_each(|(x, y)| *x -= factor * y);
            }
        }
        self.0.iter().enumerate().map(|(index, row)| row[last] / row[index]).collect()
    }
}

/// The same samples give the same profile. There is at least one. It calls `tick` in each iteration.
pub(super) fn fit(target: &Target, samples: &[&Sample], tick: impl Fn()) -> Profile {
    let fit = Fit::new(target, samples);
    let mut logs = Vec::from_iter(fit.prior.iter().map(|it| it.0));
    let (mut errors, mut damping) = (fit.errors(&logs), 1.0f64);
    for iteration in 0..ITERATIONS {
        let weights = fit.weights(&errors, iteration < EVEN_ITERATIONS);
        let before = fit.objective(&logs, &errors, &weights);
        let equations = fit.linearised(&logs, &errors, &weights);
        // The model has steps and corners, so some iterations find nothing better.
        for _ in 0..6 {
            let step = equations.clone().solve(damping);
            let moved =
                Vec::from_iter(logs.iter().zip(step).map(|(log, by)| log + by.clamp(-1.0, 1.0)));
            let after = fit.errors(&moved);
            if fit.objective(&moved, &after, &weights) < before {
                (logs, errors, damping) = (moved, after, damping / 4.0);
                break;
            }
            damping = (damping * 4.0).clamp(0.01, 1e4);
        }
        tick();
    }
    fit.device(&logs).profile.expect("it has one")
}
