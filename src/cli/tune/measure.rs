//! Times the plans of one problem after another.
#![allow(unsafe_code)]

use anyhow::Result;
use fastrand::Rng;

use super::fit::blank;
use super::plans::{Outlines, outlines};
use super::problems::{self, Family, Problem, name_of};
use super::timings::{Candidate, Target, Timings};
use crate::cli::timing::{FLUSH_MIB, Timer};
use crate::ir::{DeviceInfo, Format, Kernel, WORKSPACE_ALIGNMENT, Work};
use crate::plan::Chooser;
use crate::selftest::Trial;
use crate::{Buffer, Device, Options, Plan};

/// One round of problems in so many is held out of the fit.
const HELD_OUT: usize = 5;
/// A plan is timed if its estimate is within this factor of the best, or within so many cycles.
const WORTH_TIMING: (f64, f64) = (4.0, 400e3);
/// Beside auxiliary kernels, only so many kernels are timed. Other problems time them all alone.
const MOST_WITH_STEPS: usize = 4;

/// After so many elements an input repeats.
const PERIOD: usize = 129 * 64;
const MOST_MEMORY: usize = 8 << 30;

/// A problem that is ready to be timed.
pub(super) struct Drawn {
    pub problem: Problem,
    pub trial: Trial,
    pub outlines: Outlines,
    /// At least two.
    pub candidates: Vec<(usize, &'static Kernel)>,
}

/// Gives the same problems for the same seed and kernels.
pub(super) struct Source {
    /// With a blank profile, which holds nothing against any kernel.
    device: DeviceInfo,
    kernels: Vec<&'static Kernel>,
    formats: Vec<[Format; 2]>,
    seed: u64,
    is_small: bool,
}

pub(super) fn is_held_out(index: usize) -> bool {
    index / Family::ALL.len() % HELD_OUT == 1
}

impl Source {
    pub fn new(target: &Target, seed: u64, is_small: bool) -> Self {
        let (kernels, profile) = (target.own_kernels(), Some(blank(target)));
        let formats = problems::formats(kernels.iter().copied());
        Self {
            device: DeviceInfo { profile, ..target.device.clone() },
            kernels,
            formats,
            seed,
            is_small,
        }
    }

    /// The problem with that number, for memory at `address`, unless it leaves selection no choice.
    pub fn draw(&self, index: usize, address: usize) -> Option<Drawn> {
        let rng = &mut Rng::with_seed(
            Rng::with_seed(self.seed).u64(..) ^ Rng::with_seed(!(index as u64)).u64(..),
        );
        let family = Family::ALL[index % Family::ALL.len()];
        let problem = Problem::draw(rng, family, &self.formats, self.is_small)?;
        let pair = *self.formats.iter().find(|&&it| name_of(it) == problem.formats)?;
        let mut trial = Trial::repeating(PERIOD);
        let outlines = outlines((&mut trial, address), &problem, pair, problem.draw_ids(rng));

        let all = outlines.candidates(&self.kernels, &self.device).into_iter();
        let mut ranked =
            Vec::from_iter(all.map(|it| (outlines.cycles(it.0, it.1, &self.device), it)));
        ranked.sort_by(|x, y| x.0.total_cmp(&y.0));
        let (most, mut counts) =
            ((WORTH_TIMING.0 * ranked.first()?.0).max(WORTH_TIMING.1), vec![0; outlines.all.len()]);
        ranked.retain(|&(cycles, (outline, _))| {
            counts[outline] += 1;
            cycles <= most
                && (outlines.all[outline].steps.is_empty() || counts[outline] <= MOST_WITH_STEPS)
        });
        let candidates = Vec::from_iter(ranked.into_iter().map(|it| it.1));
        (candidates.len() > 1).then_some(Drawn { problem, trial, outlines, candidates })
    }
}

/// What times problems on a device.
pub(super) struct Runner {
    timer: Timer,
    memory: Buffer<u8>,
    /// How many replays warm up, and how many count.
    rounds: [usize; 2],
}

impl Runner {
    pub fn new(device: Device, is_small: bool) -> Result<Self> {
        let timer = Timer::new(device, if is_small { 0 } else { FLUSH_MIB })?;
        let free = device.shim()?.free_bytes(timer.stream.queue())?;
        let memory = Buffer::allocate(
            device,
            (free / 2).min(if is_small { 64 << 20 } else { MOST_MEMORY }),
        )?;
        Ok(Self { timer, memory, rounds: if is_small { [0, 1] } else { [1, 5] } })
    }

    pub fn address(&self) -> usize {
        self.memory.address().next_multiple_of(WORKSPACE_ALIGNMENT)
    }

    /// Adds the problem's times, unless the device has too little memory for it.
    pub fn time(&mut self, drawn: Drawn, is_held_out: bool, timings: &mut Timings) -> Result<()> {
        let (Drawn { problem, trial, outlines, candidates }, device) =
            (drawn, self.memory.device());
        let plan = |works: &[Work], kernel: Option<&Kernel>| {
            let options =
                Options { kernel: kernel.map(|it| it.name.clone()), ..Options::default() };
            Plan::new(&Chooser::new(device, &options)?, works.to_vec(), trial.scratch.clone())
        };
        let (mut timed, mut plans) = (Vec::new(), Vec::new());
        for (outline, kernel) in candidates {
            if device.may_use(kernel.index)? {
                plans.push(plan(&outlines.all[outline].works, Some(kernel))?);
                timed.push(Candidate { outline, kernel, us: 0.0 });
            }
        }
        let (mut sort, address) = (plan(&trial.steps, None)?, self.address());
        let start = address - self.memory.address();
        let fits = |plan: &Plan| start + plan.workspace_bytes() <= self.memory.len();
        if plans.len() < 2 || !plans.iter().chain([&sort]).all(fits) {
            return Ok(());
        }
        for (bytes, pattern) in &trial.patterns {
            self.timer.stream.repeat(
                &mut self.memory,
                start + bytes.start,
                bytes.len(),
                pattern,
            )?;
        }
        // SAFETY: every operand is in scratch, which the buffer has room for and the trial has filled.
        let times = unsafe {
            sort.launch(self.timer.stream.queue(), address)?;
            self.timer.medians(&mut plans, address, self.rounds)
        };
        timed.iter_mut().zip(times?).for_each(|(candidate, us)| candidate.us = us);
        timings.add(problem, is_held_out, &outlines, &timed);
        Ok(())
    }
}
