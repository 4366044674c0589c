//! The one wrapper of the shim ABI, for every vendor: statuses become results.

mod auxiliary;
mod gemm;
#[cfg(feature = "cli")]
mod graph;
mod types;

use std::ffi::{c_char, c_void};
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

#[cfg(feature = "cli")]
pub(crate) use graph::{Event, Graph};

use self::gemm::Base;
use super::loader::{self, Runtime};
use super::{Backend, Launch, Probe, Queue, Strided, Unavailable, abi, fork};
use crate::error::{Error, Result};
use crate::ir::{BackendKind, DType, DeviceInfo, Kernel, Work};

pub(crate) struct Shim {
    kind: BackendKind,
    table: &'static abi::gmm_shim,
    kernels: Vec<Kernel>,
    /// The depth of forks of the process that started the runtime.
    owner: OnceLock<u32>,
}

// SAFETY: the table and the descriptors behind it are constant, and its calls take any thread.
unsafe impl Send for Shim {}
// SAFETY: as above.
unsafe impl Sync for Shim {}

/// Calls an entry of the table, whose last argument receives the error.
macro_rules! call {
    ($shim:expr, $entry:ident($($argument:expr),*)) => {
        $shim.refuse_after_fork().and_then(|()| match $shim.table.$entry {
            Some(entry) => {
                let mut error = abi::gmm_error::default();
                let status = entry($($argument,)* &mut error);
                $shim.outcome(status, &error)
            }
            None => Err(Error::Runtime(concat!("the shim lacks ", stringify!($entry)).into())),
        })
    };
}
#[cfg(feature = "cli")]
use call;

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

fn text(characters: &[c_char]) -> String {
    let bytes: Vec<_> = characters.iter().map(|&c| c as u8).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl From<Queue> for abi::gmm_queue {
    fn from(queue: Queue) -> Self {
        let keeps_programmatic_edges = queue.keeps_programmatic_edges.into();
        Self { device: queue.device, keeps_programmatic_edges, stream: pointer(queue.stream) }
    }
}

/// Lends the description to `call`, since it points at tables that live only that long.
fn describe<R>(launch: Launch, call: impl FnOnce(&abi::gmm_launch) -> R) -> Result<R> {
    let finish = |max_sms, (kind, work)| {
        let (sms, kernel) = (launch.device.sms_within(max_sms), launch.kernel as u32);
        let (is_sm_limited, workspace) =
            ((sms < launch.device.sms).into(), pointer(launch.workspace));
        call(&abi::gmm_launch { kernel, sms: sms as u32, is_sm_limited, workspace, kind, work })
    };
    match launch.work {
        Work::Aux(aux) => Ok(finish(aux.max_sms, Base(launch.scratch).aux(&aux.kind))),
        Work::Gemm(given) => Base(launch.scratch).with_gemm(given, |&gemm| {
            finish(given.hints.max_sms, (abi::GMM_LAUNCH_GEMM, abi::gmm_work { gemm }))
        }),
    }
}

impl Shim {
    /// From what `build.rs` made: an image and the hash of its sources, or why there is none.
    pub(super) fn embedded(
        kind: BackendKind,
        image: &[u8],
        key: &str,
        absence: &str,
    ) -> Result<Self, String> {
        let runtime = kind.runtime();
        if image.is_empty() {
            return Err(format!("this build has no {runtime} kernels: {absence}"));
        }
        let cache = dirs::cache_dir().map(|folder| folder.join("groupmm/shims"));
        Self::load(kind, cache.as_deref(), &format!("{kind}-shim-{key}.so"), image)
            .map_err(|cause| format!("the {runtime} kernels cannot be loaded: {cause}"))
    }

    pub(super) fn load(
        kind: BackendKind,
        cache: Option<&Path>,
        name: &str,
        image: &[u8],
    ) -> Result<Self, String> {
        let table = loader::load(cache, name, image)?;
        // SAFETY: the table points at that many static descriptors.
        let read = |index| unsafe { types::read_kernel(kind, &*table.kernels.add(index)) };
        let mut kernels =
            (0..table.kernel_count as usize).map(read).collect::<Result<Vec<_>, _>>()?;
        crate::profile::BUILT_IN.complete(&mut kernels);
        Ok(Self { kind, table, kernels, owner: OnceLock::new() })
    }

    pub(super) fn runtime_version(&self) -> u32 {
        self.table.runtime_version
    }

    /// A forked child has the runtime's state but none of its threads, so a call may wait for ever.
    fn refuse_after_fork(&self) -> Result<()> {
        let own = fork::depth();
        if *self.owner.get_or_init(|| own) == own {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "this process was forked after its parent had started {}, which then cannot serve it; \
             spawn it instead, or fork before the first call",
            self.kind.runtime()
        )))
    }

    fn outcome(&self, status: abi::gmm_status, error: &abi::gmm_error) -> Result<()> {
        let message = || format!("{}: {}", self.kind.runtime(), text(&error.message));
        match status {
            abi::GMM_OK => Ok(()),
            abi::GMM_OUT_OF_MEMORY => Err(Error::OutOfMemory(message())),
            _ => Err(Error::Runtime(message())),
        }
    }

    /// Gives a shim that links no runtime the one to use. It comes once, before any other call.
    pub(super) fn attach(&self, runtime: &Runtime) -> Result<()> {
        // SAFETY: the handle is that of a library which is never unloaded.
        unsafe { call!(self, attach(runtime.handle)) }
    }

    /// Its devices. `if_none` is the reason when the driver works but shows none.
    pub(super) fn probe(&'static self, if_none: &str) -> Probe {
        match self.devices().map_err(Unavailable::despite_a_driver)? {
            none if none.is_empty() => {
                Err(Unavailable { reason: if_none.into(), hides_a_gpu: false })
            }
            devices => Ok((self, devices)),
        }
    }

    pub(super) fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, device_count(&mut count)) }?;
        let describe = |ordinal| {
            let mut info = abi::gmm_device::default();
            // SAFETY: it writes one description.
            unsafe { call!(self, device_info(ordinal, &mut info)) }?;
            Ok(DeviceInfo {
                name: text(&info.name),
                architecture: text(&info.architecture),
                architecture_id: info.architecture_id,
                sms: info.sms as usize,
                shared_bytes: info.shared_bytes as usize,
                memory_bytes: Some(info.memory_bytes),
                profile: None,
            })
        };
        (0..count).map(describe).collect()
    }

    /// No other context has it, even once the queue's has been destroyed.
    pub(crate) fn context_id(&self, queue: Queue) -> Result<u64> {
        let mut id = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, context_id(queue.into(), &mut id)) }.map(|()| id)
    }

    /// Runs `work` so that it may allocate and wait even while this thread captures a graph.
    pub(crate) fn outside_capture(&self, queue: Queue, mut work: &mut dyn FnMut()) -> Result<()> {
        unsafe extern "C" fn trampoline(work: *mut c_void) {
            // SAFETY: it is the reference below, which outlives the call.
            let work = unsafe { &mut *work.cast::<&mut dyn FnMut()>() };
            // The panic has been printed, and the caller sees that `work` left no result.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        }
        // SAFETY: the shim calls the trampoline once, with this argument, before it returns.
        unsafe {
            call!(self, outside_capture(queue.into(), Some(trampoline), (&raw mut work).cast()))
        }
    }
}

// Queues come from `create_stream`, are default ones, or were vouched for at `raw::run`.
impl Backend for Shim {
    fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    fn init(&self, queue: Queue) -> Result<()> {
        // SAFETY: it takes no memory.
        unsafe { call!(self, init(queue.into())) }
    }

    fn take_flag(&self, queue: Queue) -> Result<bool> {
        let mut flag = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, take_flag(queue.into(), &mut flag)) }.map(|()| flag != 0)
    }

    fn poll_flag(&self, queue: Queue) -> Result<bool> {
        let mut flag = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, poll_flag(queue.into(), &mut flag)) }.map(|()| flag != 0)
    }

    fn largest_cluster(&self, queue: Queue) -> Result<usize> {
        let mut ctas = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, largest_cluster(queue.into(), &mut ctas)) }.map(|()| ctas as usize)
    }

    fn workspace_bytes(&self, launch: Launch) -> Result<usize> {
        let (Some(entry), Work::Gemm(_)) = (self.table.workspace_bytes, launch.work) else {
            return Ok(0);
        };
        // SAFETY: it only reads the launch, whose host tables live through the call.
        describe(launch, |launch| unsafe { entry(launch) })
    }

    unsafe fn launch(&self, queue: Queue, launch: Launch) -> Result<()> {
        // SAFETY: the caller answers for device memory, and the shim keeps no host pointer.
        describe(launch, |launch| unsafe { call!(self, launch(queue.into(), launch)) })?
    }

    unsafe fn copy_strided(
        &self,
        queue: Queue,
        to: Strided,
        from: Strided,
        dtype: DType,
    ) -> Result<()> {
        let mut copy = abi::gmm_strided_copy {
            to: pointer(to.0),
            from: pointer(from.0),
            element_bytes: dtype.bytes() as u32,
            rank: to.1.len() as u32,
            ..Default::default()
        };
        for (axis, (to, from)) in to.1.iter().zip(from.1).enumerate() {
            copy.shape[axis] = to.len as i64;
            copy.to_strides[axis] = to.stride as i64;
            copy.from_strides[axis] = from.stride as i64;
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self, copy_strided(queue.into(), &copy)) }
    }

    fn allocate(&self, queue: Queue, bytes: usize) -> Result<usize> {
        let mut memory = ptr::null_mut();
        // SAFETY: it writes one pointer.
        unsafe { call!(self, allocate(queue.into(), bytes, &mut memory)) }?;
        Ok(memory.expose_provenance())
    }

    unsafe fn release(&self, queue: Queue, address: usize, _: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, release(queue.into(), pointer(address))) }
    }

    unsafe fn copy(&self, queue: Queue, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, copy(queue.into(), pointer(to), pointer(from), bytes)) }
    }

    unsafe fn fill(&self, queue: Queue, to: usize, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, fill(queue.into(), pointer(to), byte, bytes)) }
    }

    fn create_stream(&self, queue: Queue) -> Result<Queue> {
        let mut stream = ptr::null_mut();
        // SAFETY: it writes one pointer.
        unsafe { call!(self, create_stream(queue.into(), &mut stream)) }?;
        Ok(Queue { stream: stream.expose_provenance(), ..queue })
    }

    unsafe fn destroy_stream(&self, queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, destroy_stream(queue.into())) }
    }

    fn synchronize(&self, queue: Queue) -> Result<()> {
        // SAFETY: it takes no memory.
        unsafe { call!(self, synchronize(queue.into())) }
    }

    fn as_shim(&self) -> Option<&Shim> {
        Some(self)
    }
}
