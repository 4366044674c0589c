//! Devices, found once and kept for the life of the process.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use crate::backend::shim::Shim;
use crate::backend::{Backend, Probe, Queue, Unavailable, ck, cpu, cutlass};
use crate::error::{Error, Result};
use crate::ir::{BackendKind, DeviceInfo, Kernel, Operation, Profile, Support, supported};
use crate::profile;
use crate::selftest::SelfTest;
use crate::settings::{self, ProfileSetting};

/// A GPU, or the CPU. Finding and describing one creates no GPU context.
#[derive(Clone, Copy)]
pub struct Device(&'static Entry);

struct Entry {
    kind: BackendKind,
    backend: &'static dyn Backend,
    ordinal: usize,
    info: DeviceInfo,
    /// The same with any profile. It is set once, so that the same call keeps giving the same bits.
    settled: OnceLock<DeviceInfo>,
    /// For each of the backend's kernels, whether it passed its self-test.
    verdicts: Vec<OnceLock<bool>>,
    /// For each of them, whether it has been launched.
    has_run: Vec<AtomicBool>,
    self_test: Mutex<SelfTest>,
}

type Found = Result<Vec<Device>, Unavailable>;

pub(crate) fn register(kind: BackendKind, probe: Probe) -> Found {
    let (backend, infos) = probe?;
    let device = |(ordinal, info)| {
        let verdicts = backend.kernels().iter().map(|_| OnceLock::new()).collect();
        let has_run = backend.kernels().iter().map(|_| AtomicBool::new(false)).collect();
        let (settled, self_test) = Default::default();
        let entry = Entry { kind, backend, ordinal, info, settled, verdicts, has_run, self_test };
        Device(Box::leak(Box::new(entry)))
    };
    Ok(infos.into_iter().enumerate().map(device).collect())
}

/// In order of preference.
const BACKENDS: [BackendKind; 3] = [BackendKind::Cutlass, BackendKind::Ck, BackendKind::Cpu];

fn found(kind: BackendKind) -> &'static Found {
    static CUTLASS: LazyLock<Found> =
        LazyLock::new(|| register(BackendKind::Cutlass, cutlass::probe()));
    static CPU: LazyLock<Found> = LazyLock::new(|| register(BackendKind::Cpu, cpu::probe()));
    static CK: LazyLock<Found> = LazyLock::new(|| register(BackendKind::Ck, ck::probe()));
    match kind {
        BackendKind::Cutlass => &CUTLASS,
        BackendKind::Ck => &CK,
        BackendKind::Cpu => &CPU,
    }
}

/// What [`devices`] reports of one backend.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BackendStatus {
    /// Which one.
    pub backend: BackendKind,
    /// Its devices, or why it has none and what to do about it.
    pub devices: Result<Vec<Device>, String>,
}

/// Every backend, in order of preference.
pub fn devices() -> Vec<BackendStatus> {
    let status = |backend| BackendStatus {
        backend,
        devices: found(backend).clone().map_err(|why| why.reason),
    };
    BACKENDS.map(status).into()
}

/// Every kernel of this build, whether or not the machine can run it.
pub fn kernels() -> Vec<&'static Kernel> {
    let gpu = cutlass::SHIM.iter().chain(&*ck::SHIM).flat_map(Backend::kernels);
    gpu.chain(Device::cpu().backend().kernels()).collect()
}

impl Device {
    /// The host.
    pub fn cpu() -> Self {
        found(BackendKind::Cpu).as_ref().expect("there is always a CPU")[0]
    }

    /// One that can only be planned for. Its kernels count as having passed their self-tests.
    #[cfg(all(test, feature = "cli"))]
    pub(crate) fn imagined(kind: BackendKind, shim: &'static Shim, info: DeviceInfo) -> Self {
        let device = register(kind, Ok((shim, vec![info]))).expect("the probe has a device")[0];
        device.0.verdicts.iter().for_each(|verdict| _ = verdict.set(true));
        device.settle_profile(|| ProfileSetting::None).expect("it reads no file");
        device
    }

    /// The device with this number in the backend's runtime: `Cutlass` and 1 are `cuda:1`.
    pub fn new(backend: BackendKind, ordinal: usize) -> Result<Self> {
        let runtime = backend.runtime();
        let devices = found(backend).as_ref().map_err(|why| {
            Error::Unavailable(format!(
                "the {backend} backend ({runtime}) is unavailable: {}",
                why.reason
            ))
        })?;
        devices.get(ordinal).copied().ok_or_else(|| {
            let count = devices.len();
            Error::InvalidArgument(format!(
                "there is no {runtime} device {ordinal}; there are {count}"
            ))
        })
    }

    /// The first device of the backend that `GROUPMM_BACKEND` names. By default, the first GPU
    /// that this build can use, or else the CPU.
    pub fn preferred() -> Result<Self> {
        let first_usable = |backend| {
            let usable = found(backend).iter().flatten().find(|device| device.usable().is_ok());
            let device = usable.map_or_else(|| Self::new(backend, 0), |device| Ok(*device))?;
            device.usable().map(|()| device)
        };
        if let Some(named) = settings::backend()? {
            return first_usable(named);
        }
        let usable_or_reported = |backend| {
            let has_gpu = found(backend).as_ref().map_or_else(|why| why.hides_a_gpu, |_| true);
            let report =
                |error: &Error| settings::log(|| tracing::warn!("passing over a GPU: {error}"));
            has_gpu.then(|| first_usable(backend).inspect_err(report).ok())?
        };
        Ok(BACKENDS.into_iter().find_map(usable_or_reported).unwrap_or_else(Self::cpu))
    }

    /// The backend that drives it.
    pub fn backend_kind(self) -> BackendKind {
        self.0.kind
    }

    /// Its number in that backend's runtime.
    pub fn index(self) -> usize {
        self.0.ordinal
    }

    /// Its product name.
    pub fn name(self) -> &'static str {
        &self.0.info.name
    }

    /// Such as `sm90`, `gfx942` or `x86_64`.
    pub fn architecture(self) -> &'static str {
        &self.0.info.architecture
    }

    /// A GPU's SMs or compute units, or the CPU's threads.
    pub fn sms(self) -> usize {
        self.0.info.sms
    }

    /// A GPU's total memory.
    pub fn memory_bytes(self) -> Option<u64> {
        self.0.info.memory_bytes
    }

    /// The kernels of this build that it can run.
    pub fn kernels(self) -> impl Iterator<Item = &'static Kernel> {
        self.indexed_kernels().map(|(_, kernel)| kernel)
    }

    /// Fails, with the remedy, if this build has no kernels for it.
    pub fn usable(self) -> Result<()> {
        if self.kernels().next().is_some() {
            return Ok(());
        }
        let (name, architecture, runtime) =
            (self.name(), self.architecture(), self.0.kind.runtime());
        let remedy = match (self.0.kind, self.info().architecture_id) {
            (BackendKind::Cutlass, id) if id < supported::OLDEST_NVIDIA => {
                format!("groupmm needs sm{} or later", supported::OLDEST_NVIDIA)
            }
            (BackendKind::Ck, id) if !supported::AMD.contains(&id) => {
                let names: Vec<_> = supported::AMD.iter().map(|id| format!("gfx{id:x}")).collect();
                format!("of AMD's GPUs, groupmm supports only {}", names.join(", "))
            }
            _ => format!("rebuild with GROUPMM_{runtime}_ARCHS={architecture}"),
        };
        Err(Error::Unavailable(format!(
            "this build has no {runtime} kernels for {self} ({name}, {architecture}); {remedy}"
        )))
    }

    /// The file of the profile by which its kernels are chosen, or `None` if that is by the built-in
    /// parameters. It fails if `GROUPMM_PROFILE` names one that cannot be used.
    ///
    /// The first call on the device, or [`init`](Self::init), settles this for the life of the process.
    pub fn profile(self) -> Result<Option<PathBuf>> {
        Ok(match self.0.settled.get() {
            Some(info) => info.profile.as_ref().map(|it| it.path.clone()),
            None => self.find_profile(&settings::profile())?.map(|it| it.path),
        })
    }

    fn find_profile(self, setting: &ProfileSetting) -> Result<Option<Profile>> {
        // The CPU has one kernel for each kind of work.
        if self.is_cpu() {
            return Ok(None);
        }
        profile::find(&self.0.info, self.backend().kernels(), setting)
    }

    /// Reads its profile, unless that is settled. A failure settles nothing.
    pub(crate) fn settle_profile(self, setting: impl FnOnce() -> ProfileSetting) -> Result<()> {
        if self.0.settled.get().is_none() {
            let profile = self.find_profile(&setting())?;
            self.0.settled.get_or_init(|| DeviceInfo { profile, ..self.0.info.clone() });
        }
        Ok(())
    }

    /// Does now what a first call would: loads the kernels and any profile, and runs the self-test of
    /// each that has not run on such hardware. It is never required.
    ///
    /// It fails with [`Error::Unavailable`] if that leaves some kind of call, such as GEMMs in
    /// f16, without a kernel. Calls of other kinds still work.
    pub fn init(self) -> Result<()> {
        self.usable()?;
        self.settle_profile(settings::profile)?;
        self.backend().init(self.default_queue())?;
        let (mut passed, mut failed) = (Vec::new(), Vec::new());
        for (index, kernel) in self.fitting_kernels() {
            if self.may_use(index)? { &mut passed } else { &mut failed }.push(kernel);
        }
        // A layer does without a fused activation, and without a slot GEMM. Weights can be widened.
        failed.retain(|kernel| {
            !matches!(kernel.operation, Operation::ActivatedGemm | Operation::SlotGemm)
                && !kernel.has_quantized_weights()
                && !passed.iter().any(|other| other.stands_in_for(kernel))
        });
        if failed.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(failed.iter().map(|kernel| kernel.name.as_str())).join(", ");
        Err(Error::Unavailable(format!(
            "these kernels failed their self-test on {self}, and no other does their work: \
             {names}"
        )))
    }

    /// Waits for the device, and fails with [`Error::BadOffsets`] if any call since the last check
    /// had sizes or offsets on the device that were negative, decreasing or past their tensor, or
    /// a bad id, rank or address of an adapter. The next call then reports nothing.
    pub fn check(self) -> Result<()> {
        if !self.backend().take_flag(self.default_queue())? {
            return Ok(());
        }
        Err(Error::BadOffsets(format!(
            "a call on {self} had sizes, offsets or block indices that were negative, decreasing or \
             past their tensor, or an id, rank or address that did not fit its weights; they were \
             clamped"
        )))
    }

    /// Fails once after work on the device has had bad offsets, unless `queue` is being captured.
    pub(crate) fn report_bad_offsets(self, queue: Queue) -> Result<()> {
        if !self.backend().poll_flag(queue)? {
            return Ok(());
        }
        Err(Error::BadOffsets(format!(
            "an earlier call on {self} had bad offsets, sizes or block indices on the device: they \
             were negative, decreasing or past their tensor. They were clamped, so its result is \
             probably wrong. Were sizes passed as offsets? This call has written nothing, and may be \
             repeated"
        )))
    }

    pub(crate) fn is_cpu(self) -> bool {
        self.0.kind == BackendKind::Cpu
    }

    pub(crate) fn backend(self) -> &'static dyn Backend {
        self.0.backend
    }

    /// For what only GPUs have.
    pub(crate) fn shim(self) -> Result<&'static Shim> {
        self.backend().as_shim().ok_or_else(|| Error::Unavailable(format!("{self} is no GPU")))
    }

    pub(crate) fn info(self) -> &'static DeviceInfo {
        self.0.settled.get().unwrap_or(&self.0.info)
    }

    pub(crate) fn default_queue(self) -> Queue {
        Queue { device: self.0.ordinal as i32, stream: 0, keeps_programmatic_edges: false }
    }

    /// With their places in the backend's list.
    pub(crate) fn indexed_kernels(self) -> impl Iterator<Item = (usize, &'static Kernel)> {
        let all = self.backend().kernels().iter().enumerate();
        all.filter(move |(_, kernel)| kernel.runs_on(self.info().architecture_id))
    }

    /// Those for which it has the SMs and the shared memory. No other is ever chosen.
    pub(crate) fn fitting_kernels(self) -> impl Iterator<Item = (usize, &'static Kernel)> {
        let DeviceInfo { sms, shared_bytes, .. } = *self.info();
        self.indexed_kernels()
            .filter(move |(_, it)| it.sms_per_tile <= sms && it.shared_bytes <= shared_bytes)
    }

    pub(crate) fn note_launch(self, index: usize) {
        // Threads that only read it share its cache line.
        if !self.has_run(index) {
            self.0.has_run[index].store(true, Ordering::Relaxed);
        }
    }

    pub(crate) fn has_run(self, index: usize) -> bool {
        self.0.has_run[index].load(Ordering::Relaxed)
    }

    pub(crate) fn has_disabled(self, index: usize) -> bool {
        self.0.verdicts[index].get() == Some(&false)
    }

    /// Whether the kernel may be used. Lack of memory is no verdict, so the next call asks again.
    pub(crate) fn may_use(self, index: usize) -> Result<bool> {
        let (kernel, verdict) = (&self.backend().kernels()[index], &self.0.verdicts[index]);
        // A later GPU compiles the kernel's PTX for itself, and that has not run.
        let is_its_own = *kernel.architecture_ids.start() == self.info().architecture_id;
        if kernel.support == Support::RunOnHardware && is_its_own {
            return Ok(true);
        }
        if let Some(&passed) = verdict.get() {
            return Ok(passed);
        }
        // That this fails, as after a fork, is no fault of the kernel's. It comes first, since a parent
        // may have held the lock.
        let (shim, queue) = (self.shim()?, self.default_queue());
        let context = shim.context_id(queue)?;
        let mut self_test = self.0.self_test.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&passed) = verdict.get() {
            return Ok(passed); // another thread ran the test meanwhile
        }
        let cause = match self_test.passes(shim, self.info(), (queue, context), index) {
            Ok(true) => return Ok(*verdict.get_or_init(|| true)),
            Ok(false) => "its answer was wrong".to_owned(),
            Err(error @ Error::OutOfMemory(_)) => return Err(error),
            Err(error) => error.to_string(),
        };
        let name = &kernel.name;
        settings::log(|| {
            tracing::warn!("{name} failed its self-test on {self} and is disabled: {cause}")
        });
        Ok(*verdict.get_or_init(|| false))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

/// `cpu`, `cuda:0` or `hip:0`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.kind {
            BackendKind::Cpu => f.pad("cpu"),
            kind => f.pad(&format!("{}:{}", kind.runtime().to_lowercase(), self.0.ordinal)),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
