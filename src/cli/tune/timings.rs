//! Raw timings: how `tune` saves them, and what the fitter makes of them. A file can be fitted again
//! on any machine whose build has kernels for that device.

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::plans::{Outlines, Step, outlines};
use super::problems::{self, Family, Problem, name_of};
use crate::ir::{BackendKind, DeviceInfo, Kernel};
use crate::profile::{DeviceKind, Header, descriptions};
use crate::selftest::Trial;

/// A device, and all kernels of its backend.
#[derive(Clone)]
pub(super) struct Target {
    pub device: DeviceInfo,
    pub kernels: &'static [Kernel],
}

impl Target {
    /// Those that it can run.
    pub fn own_kernels(&self) -> Vec<&'static Kernel> {
        self.kernels.iter().filter(|it| it.runs_on(self.device.architecture_id)).collect()
    }

    fn descriptions(&self) -> Vec<Option<String>> {
        descriptions(self.kernels, |it| it.runs_on(self.device.architecture_id))
    }
}

#[derive(Serialize, Deserialize)]
struct Device {
    #[serde(flatten)]
    kind: DeviceKind,
    architecture_id: u32,
    shared_bytes: usize,
    memory_bytes: Option<u64>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct KnownKernel {
    /// Only for people to read.
    name: String,
    description: String,
}

#[derive(Serialize, Deserialize)]
struct Time {
    /// Its place in the file's list.
    kernel: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    steps: Vec<Step>,
    us: f64,
}

#[derive(Serialize, Deserialize)]
struct Timed {
    problem: Problem,
    held_out: bool,
    times: Vec<Time>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Timings {
    #[serde(flatten)]
    header: Header,
    device: Device,
    kernels: Vec<KnownKernel>,
    problems: Vec<Timed>,
}

/// One of the plans that selection chooses among, with its time.
pub(super) struct Candidate {
    pub outline: usize,
    pub kernel: &'static Kernel,
    pub us: f64,
}

/// A problem that has been timed, as the cost model sees it.
pub(super) struct Sample {
    pub family: Family,
    pub is_held_out: bool,
    pub outlines: Outlines,
    /// At least two.
    pub candidates: Vec<Candidate>,
}

impl Sample {
    pub fn cycles(&self, candidate: &Candidate, device: &DeviceInfo) -> f64 {
        self.outlines.cycles(candidate.outline, candidate.kernel, device)
    }

    pub fn least_us(&self) -> f64 {
        self.candidates.iter().map(|it| it.us).fold(f64::INFINITY, f64::min)
    }
}

fn header() -> Header {
    Header::new("groupmm timings", 1)
}

impl Timings {
    pub fn new(target: &Target) -> Self {
        let DeviceInfo { architecture_id, shared_bytes, memory_bytes, .. } = target.device;
        let kind = DeviceKind::from(&target.device);
        let device = Device { kind, architecture_id, shared_bytes, memory_bytes };
        let known = |(kernel, description): (&Kernel, Option<String>)| {
            Some(KnownKernel { name: kernel.name.clone(), description: description? })
        };
        let kernels = target.kernels.iter().zip(target.descriptions()).filter_map(known).collect();
        Self { header: header(), device, kernels, problems: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.problems.len()
    }

    pub fn add(
        &mut self,
        problem: Problem,
        held_out: bool,
        outlines: &Outlines,
        timed: &[Candidate],
    ) {
        let time = |&Candidate { outline, kernel, us }: &Candidate| {
            let kernel = self.kernels.iter().position(|it| it.name == kernel.name);
            let (steps, us) =
                (outlines.all[outline].steps.clone(), (us * 1e3).round().max(1.0) / 1e3);
            Time { kernel: kernel.expect("only such kernels serve a problem"), steps, us }
        };
        let times = timed.iter().map(time).collect();
        self.problems.push(Timed { problem, held_out, times });
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        crate::cli::ensure_room_to_parse(bytes.len())?;
        let timings: Self = header().parse(bytes).map_err(|cause| anyhow!(cause))?;
        let sms = timings.device.kind.sms;
        ensure!((1..1 << 16).contains(&sms), "it is damaged: its device has {sms} SMs");
        for (index, Timed { problem, times, .. }) in timings.problems.iter().enumerate() {
            let is_sound =
                |it: &Time| it.kernel < timings.kernels.len() && (1e-3..1e12).contains(&it.us);
            ensure!(
                problem.is_in_range() && times.iter().all(is_sound),
                "it is damaged: `problems[{index}]` has a size, a kernel or a time that is out of range"
            );
        }
        Ok(timings)
    }

    /// The device that they are from, with the kernels of its backend among these.
    pub fn target(&self, backends: impl IntoIterator<Item = &'static [Kernel]>) -> Result<Target> {
        let Device { ref kind, architecture_id, shared_bytes, memory_bytes } = self.device;
        // The vendors' numbers overlap, since PTX runs on every later NVIDIA GPU.
        let is_amd = kind.architecture.starts_with("gfx");
        let backend = if is_amd { BackendKind::Ck } else { BackendKind::Cutlass };
        let serves = |all: &&[Kernel]| {
            all.iter().any(|it| it.backend == backend && it.runs_on(architecture_id))
        };
        let kernels = backends.into_iter().find(serves);
        let kernels = kernels
            .ok_or_else(|| anyhow!("it is from {kind}, for which this build has no kernels"))?;
        let (name, architecture, sms) = (kind.name.clone(), kind.architecture.clone(), kind.sms);
        let device = DeviceInfo {
            name,
            architecture,
            architecture_id,
            sms,
            shared_bytes,
            memory_bytes,
            profile: None,
        };
        Ok(Target { device, kernels })
    }

    /// Those that this build can use, and how many times it cannot, since its kernels differ.
    pub fn samples(&self, target: &Target) -> (Vec<Sample>, usize) {
        let (described, device) = (target.descriptions(), &target.device);
        // A description stands for a kernel in bf16 and its twin in f16.
        let alike = Vec::from_iter(self.kernels.iter().map(|known| {
            let all = target.kernels.iter().zip(&described);
            Vec::from_iter(
                all.filter(|(_, own)| own.as_ref() == Some(&known.description)).map(|it| it.0),
            )
        }));
        let formats = problems::formats(target.own_kernels().into_iter());
        let sample = |Timed { problem, held_out, times }: &Timed| {
            let pair = *formats.iter().find(|&&it| name_of(it) == problem.formats)?;
            let outlines = outlines((&mut Trial::repeating(0), 0), problem, pair, Vec::new());
            let candidate = |Time { kernel, steps, us }: &Time| {
                let outline = outlines.all.iter().position(|it| it.steps == *steps)?;
                let kernel =
                    alike[*kernel].iter().find(|it| outlines.is_served(outline, it, device))?;
                Some(Candidate { outline, kernel, us: *us })
            };
            let candidates = Vec::from_iter(times.iter().filter_map(candidate));
            let (family, is_held_out) = (problem.family, *held_out);
            (candidates.len() > 1).then_some(Sample { family, is_held_out, outlines, candidates })
        };
        let samples = Vec::from_iter(self.problems.iter().filter_map(sample));
        let all: usize = self.problems.iter().map(|it| it.times.len()).sum();
        let used: usize = samples.iter().map(|it| it.candidates.len()).sum();
        (samples, all - used)
    }
}
