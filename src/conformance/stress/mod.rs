//! Random problems of every kind, on many threads and streams at once, for as long as asked.
//!
//! A round has three phases, since freeing memory or reading the device's flag waits for all
//! streams and would invalidate a capture. Its problems are built; then run, verified and run many
//! times more; and then dropped.

mod memory;
mod trial;
mod watchdog;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::memory::History;
use self::trial::Trial;
use super::periodic::{Layer, Pass};
use super::workspace::Workspace;
use super::{Context, Shortfall, Verdict, ensure};
use crate::{DType, Device, Error, Options, Stream};

/// What a run has done so far.
#[derive(Debug, Default, Clone)]
pub(crate) struct Tally {
    pub rounds: usize,
    pub by_kind: BTreeMap<&'static str, usize>,
    pub from_graphs: usize,
    pub with_bad_offsets: usize,
    /// In bytes, on the host and on the device. A run that is short or fails does not measure it.
    pub growth: Option<[i64; 2]>,
}

impl Tally {
    pub fn problems(&self) -> usize {
        self.by_kind.values().sum()
    }

    fn count(&mut self, trial: &Trial) {
        *self.by_kind.entry(trial.kind.name()).or_default() += 1;
        self.from_graphs += usize::from(trial.is_captured);
        self.with_bad_offsets += usize::from(trial.has_bad_offsets);
    }
}

/// One thread's part.
struct Worker {
    rng: Rng,
    streams: [Stream; 2],
    /// They take turns on the streams.
    trials: Vec<Trial>,
}

impl Worker {
    fn build(&mut self, context: &Context, is_hostile: bool) -> Verdict {
        for turn in 0..context.scaled(16, 4) {
            let stream = &mut self.streams[turn % 2];
            self.trials.push(Trial::random(context, stream, &mut self.rng, is_hostile)?);
        }
        Ok(())
    }

    fn each(&mut self, work: fn(&mut Trial, &Stream) -> Verdict) -> Verdict {
        let streams = self.streams.iter().cycle();
        self.trials.iter_mut().zip(streams).try_for_each(|(trial, on)| work(trial, on))
    }

    /// Nothing waits until all are queued.
    fn run(&mut self) -> Verdict {
        self.each(Trial::launch)?;
        self.each(Trial::verify)
    }

    /// The oracle leaves a GPU mostly idle. This crowds it, which is where launches can hang.
    fn crowd(&mut self, launches: usize) -> Verdict {
        (0..launches).try_for_each(|_| self.each(Trial::launch))?;
        self.each(Trial::verify_guards)
    }
}

fn on_threads(workers: &mut [Worker], work: impl Fn(&mut Worker) -> Verdict + Sync) -> Verdict {
    thread::scope(|scope| {
        let threads = Vec::from_iter(workers.iter_mut().map(|one| scope.spawn(|| work(one))));
        // A panic here would leave the busy stream's thread running for ever.
        let panicked = |_| Err(Shortfall::Failed("a worker panicked".into()));
        let verdicts = threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked));
        Vec::from_iter(verdicts).into_iter().collect()
    })
}

/// Runs until a round ends after `duration`, or something fails or hangs. The seed gives the same
/// problems on the same device with as many cores. `report` is called after each round.
pub(crate) fn run(
    device: Device,
    quick: bool,
    (seed, duration): (u64, Duration),
    report: impl Fn(&Tally),
) -> (Tally, Verdict) {
    let context = Context::new(device, None, quick);
    // A GPU's round takes about a second, but a sanitizer's or the interpreter's may take minutes.
    let patience = Duration::from_secs(context.scaled(30, 900));
    watchdog::watch(patience, report, move |tally, report| {
        run_rounds(context, seed, duration, tally, report)
    })
}

fn run_rounds(
    context: Context,
    seed: u64,
    duration: Duration,
    tally: &mut Tally,
    report: &dyn Fn(&Tally),
) -> Verdict {
    let device = context.device;
    device.init()?;
    // It would refuse each problem that forces it, and another kernel would run that.
    for (index, kernel) in device.indexed_kernels() {
        ensure!(!device.has_disabled(index), "{} failed its self-test", kernel.name);
    }
    let rng = &mut Rng::with_seed(seed);
    let threads = thread::available_parallelism().map_or(2, usize::from).clamp(2, 16);
    let worker = |_| {
        let streams = [Stream::new(device)?, Stream::new(device)?];
        Verdict::Ok(Worker { rng: rng.fork(), streams, trials: Vec::new() })
    };
    let mut workers = (0..threads).map(worker).collect::<Verdict<Vec<_>>>()?;

    let busy = Stream::new(device)?;
    let (sizes, width) = context.scaled((&[2048; 4][..], 2048), (&[40; 2][..], 64));
    let layer = Layer { sizes, k: width, n: width, dtype: DType::Bf16, is_real: false };
    let mut rival = layer.prepare(&busy, Pass::Forward)?;

    let (start, mut history) = (Instant::now(), History::start());
    let kinds_of_round = if device.is_cpu() { 1 } else { 2 };
    while tally.rounds < kinds_of_round || start.elapsed() < duration {
        // Every other round shows that good offsets leave the flag alone.
        let is_hostile = tally.rounds % kinds_of_round == 1;
        on_threads(&mut workers, |worker| worker.build(&context, is_hostile))?;

        let max_sms = rng.bool().then(|| rng.usize(1..=device.sms()).max(device.sms() / 4));
        let mut plan = rival.plan(&Options { max_sms, ..Options::default() })?;
        let workspace = Workspace::new(&busy, plan.workspace_bytes())?;
        let mut compete = || {
            // SAFETY: the workspace is this stream's alone, and the work is waited for.
            unsafe { workspace.run(&mut plan, busy.queue().stream) }
                .and_then(|()| busy.synchronize())
        };
        compete()?;
        let is_running = AtomicBool::new(context.is_full);
        thread::scope(|scope| {
            let keeping_busy = scope.spawn(|| {
                while is_running.load(Ordering::Relaxed) {
                    compete()?;
                }
                Verdict::Ok(())
            });
            let verdict = on_threads(&mut workers, Worker::run).and_then(|()| {
                on_threads(&mut workers, |worker| worker.crowd(context.scaled(16, 1)))
            });
            is_running.store(false, Ordering::Relaxed);
            verdict.and(keeping_busy.join().expect("a launch does not panic"))
        })?;
        compete()?; // so that a quick run's rival also follows the round's bad offsets

        let earlier = tally.with_bad_offsets;
        workers.iter_mut().flat_map(|one| one.trials.drain(..)).for_each(|t| tally.count(&t));
        let is_flagged = match device.check() {
            Err(Error::BadOffsets(_)) => true,
            other => other.map(|()| false)?,
        };
        let had_bad_offsets = tally.with_bad_offsets > earlier;
        ensure!(is_flagged == had_bad_offsets, "the flag for bad offsets is wrongly {is_flagged}");
        history.record(device)?;
        tally.rounds += 1;
        report(tally);
    }
    rival.verify(&busy)?;
    tally.growth = history.growth();
    tally.growth.map_or(Ok(()), memory::judge)
}
