//! A checked call with its kernel chosen, ready to run.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::backend::select::{self, Refusal};
use crate::backend::{Queue, WORKSPACE_ALIGNMENT, Workspace};
use crate::error::refuse;
use crate::problem::{Operation, Pass, Problem, Staging, Work};
use crate::{Device, Error, Kernel, Result, Stream, TensorMut, settings};

const ONLY_KERNEL: &str = "the only kernel for such work";

/// Multiprocessors are handed out in pairs, so every context holds a cluster of this many.
const SMALLEST_CLUSTER_LIMIT: usize = 2;

/// A call whose arguments have been accepted. It borrows its tensors, and may run any number of times.
#[derive(Debug)]
pub struct Plan<'a> {
    /// At least one. They have the same device.
    steps: SmallVec<[Step; 1]>,
    staging: Staging,
    workspace_bytes: usize,
    /// A known-answer test leaves an earlier call's bad offsets for the caller to hear of.
    is_self_test: bool,
    tensors: PhantomData<TensorMut<'a>>,
}

/// One kernel's work.
#[derive(Debug)]
struct Step {
    work: Work,
    /// Its place in the backend's list.
    kernel: usize,
    is_forced: bool,
}

/// Which kernel a [`Plan`] runs, and why. Its `Display` is a short report.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Explanation {
    /// The call, in words.
    pub problem: String,
    /// The kernel that serves it.
    pub kernel: &'static Kernel,
    /// Why that one.
    pub reason: String,
    /// Whether the device has a tuned kernel for such work, which could not serve this call.
    pub is_fallback: bool,
    /// Each other kernel for such work, with why it lost.
    pub passed_over: Vec<(&'static Kernel, String)>,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} ({})", self.problem, self.kernel.name, self.reason)?;
        self.passed_over
            .iter()
            .try_for_each(|(kernel, why)| write!(f, "\n  not {}: {why}", kernel.name))
    }
}

/// The kernel that the caller or the environment names, and which of them does.
fn named_kernel(problem: &Problem) -> Result<Option<(usize, &'static Kernel, &'static str)>> {
    let named = problem.options.kernel.clone().map(|name| (name, "the `kernel` option"));
    let Some((name, by)) = named.or_else(|| Some((settings::kernel()?, "GROUPMM_KERNEL"))) else {
        return Ok(None);
    };
    let device = problem.device;
    let Some((index, kernel)) = device.indexed_kernels().find(|(_, kernel)| kernel.name == name)
    else {
        let names: Vec<_> = device.kernels().map(|kernel| kernel.name.as_str()).collect();
        refuse!("{by} names `{name}`, but the kernels of {device} are {}", names.join(", "));
    };
    Ok(Some((index, kernel, by)))
}

/// One for another operation is ignored, so that a forced product does not break the column sums
/// of the same backward pass.
fn forced_kernel(problem: &Problem) -> Result<Option<usize>> {
    let Some((index, kernel, by)) = named_kernel(problem)? else { return Ok(None) };
    let (device, name) = (problem.device, &kernel.name);
    let refusal = match select::rate(kernel, problem, device.info()) {
        Err(Refusal::Operation) => return Ok(None),
        Err(refusal) => refusal,
        Ok(_) if device.trusts(index)? => return Ok(Some(index)),
        Ok(_) => Refusal::FailedKnownAnswer,
    };
    Err(Error::Unsupported(format!("{by} forces {name}, which cannot serve {problem}: {refusal}")))
}

/// The cycles of the kernel that the problem would get, if any serves it. Where a layer may use an
/// activated product or a plain one, a forced kernel of either kind rules out the other.
pub(crate) fn estimate(problem: &Problem) -> Result<Option<f64>> {
    let rate = |kernel| select::rate(kernel, problem, problem.device.info()).ok();
    Ok(match named_kernel(problem)? {
        Some((_, kernel, _))
            if matches!(kernel.operation, Operation::Product | Operation::ActivatedProduct) =>
        {
            rate(kernel)
        }
        // A layer does without an activated kernel that fails its known-answer test.
        _ if problem.activating.is_some() => trusted_kernel(problem, |_| true)?
            .and_then(|index| rate(&problem.device.backend().kernels()[index])),
        _ => problem.device.kernels().filter_map(rate).min_by(f64::total_cmp),
    })
}

fn pass_kernel(pass: &Pass) -> Result<usize> {
    let mut kernels = pass.device.indexed_kernels();
    match kernels.find(|(_, k)| (k.operation, k.input) == (Operation::Pass, pass.dtype)) {
        Some((index, _)) if pass.device.trusts(index)? => Ok(index),
        _ => Err(Error::Unavailable(format!("the kernel for {pass} failed its known-answer test"))),
    }
}

/// Among those that `fit`.
fn trusted_kernel(problem: &Problem, fits: impl Fn(usize) -> bool) -> Result<Option<usize>> {
    let (device, mut failure) = (problem.device, None);
    let chosen = select::choose(device.backend().kernels(), problem, device.info(), |index| {
        // An error ends the search, since a slower kernel would give other bits than a retry.
        fits(index) && device.trusts(index).map_err(|error| failure = Some(error)).unwrap_or(true)
    });
    failure.map_or(Ok(chosen), Err)
}

fn best_kernel(problem: &Problem, fits: impl Fn(usize) -> bool) -> Result<usize> {
    let none =
        || Error::Unavailable(format!("each kernel for {problem} failed its known-answer test"));
    trusted_kernel(problem, fits)?.ok_or_else(none)
}

impl Step {
    fn new(mut work: Work) -> Result<Self> {
        let device = work.device();
        let named = settings::backend()?;
        if let Some(named) =
            named.filter(|&named| !device.is_cpu() && named != device.backend_kind())
        {
            let (runtime, needed) = (named.runtime(), device.backend_kind());
            return Err(Error::Unavailable(format!(
                "GROUPMM_BACKEND names {named} ({runtime}), but the tensors are on {device}; unset \
                 it, or set it to {needed}"
            )));
        }
        device.usable()?;
        let (kernel, is_forced) = match &mut work {
            Work::Pass(pass) => (pass_kernel(pass)?, false),
            Work::Product(problem) => {
                let forced = if problem.is_idle { None } else { forced_kernel(problem)? };
                let index = forced.map_or_else(|| best_kernel(problem, |_| true), Ok)?;
                let kernel = &device.backend().kernels()[index];
                problem.piece_depth = select::piece_depth(kernel, problem, device.info());
                (index, forced.is_some())
            }
        };
        let step = Self { work, kernel, is_forced };
        settings::log(|| {
            if tracing::enabled!(tracing::Level::INFO) {
                match step.explain() {
                    choice if choice.is_fallback => tracing::info!("fallback: {choice}"),
                    choice => tracing::debug!("{choice}"),
                }
            }
        });
        Ok(step)
    }

    /// Its own kernel, unless the queue's context cannot hold that one's clusters, as a small green
    /// context or MIG slice cannot. Then it is the best that needs no more scratch memory.
    fn kernel_on(&self, queue: Queue) -> Result<usize> {
        let backend = self.work.device().backend();
        let (kernels, Work::Product(problem)) = (backend.kernels(), &self.work) else {
            return Ok(self.kernel);
        };
        let Kernel { name, sms_per_tile: needed, .. } = &kernels[self.kernel];
        if *needed <= SMALLEST_CLUSTER_LIMIT {
            return Ok(self.kernel);
        }
        let most = backend.largest_cluster(queue)?;
        if *needed <= most {
            return Ok(self.kernel);
        }
        let obstacle =
            format!("clusters of {needed} blocks, and this stream's context holds {most}");
        if self.is_forced {
            return Err(Error::Unsupported(format!("{name} was forced, but it needs {obstacle}")));
        }
        let room = backend.workspace_bytes(self.kernel, problem)?;
        let fits = |index: usize| {
            kernels[index].sms_per_tile <= most
                && backend.workspace_bytes(index, problem).is_ok_and(|bytes| bytes <= room)
        };
        let other = best_kernel(problem, fits)?;
        let chosen = &kernels[other].name;
        settings::log(|| tracing::info!("fallback: {problem}: {chosen} ({name} needs {obstacle})"));
        Ok(other)
    }

    fn explain(&self) -> Explanation {
        let device = self.work.device();
        let kernel = &device.backend().kernels()[self.kernel];
        let problem = match &self.work {
            Work::Product(problem) => problem,
            Work::Pass(pass) => {
                let (problem, reason) = (pass.to_string(), ONLY_KERNEL.to_owned());
                return Explanation {
                    problem,
                    kernel,
                    reason,
                    is_fallback: false,
                    passed_over: vec![],
                };
            }
        };
        let own_cycles = select::rate(kernel, problem, device.info()).unwrap_or_default();
        let (mut passed_over, mut obstacles) = (Vec::new(), Vec::new());
        for (index, other) in device.indexed_kernels().filter(|(index, _)| *index != self.kernel) {
            let disabled = device.has_disabled(index).then_some(Refusal::FailedKnownAnswer);
            match select::rate(other, problem, device.info())
                .and_then(|c| disabled.map_or(Ok(c), Err))
            {
                Err(refusal) if refusal.is_unrelated() => {}
                Err(refusal) => {
                    obstacles.extend((other.is_tuned && !kernel.is_tuned).then_some(refusal));
                    passed_over.push((other, refusal.to_string()));
                }
                Ok(cycles) => {
                    let ratio = (cycles + 1.0) / (own_cycles + 1.0);
                    passed_over.push((other, format!("estimated to take {ratio:.2}x the time")));
                }
            }
        }
        let obstacle = obstacles.into_iter().min_by_key(|refusal| refusal.remoteness());
        let mut reason = match obstacle {
            _ if self.is_forced => "forced by name".to_owned(),
            Some(refusal) => format!("no tuned kernel can serve it, as {refusal}"),
            None if passed_over.is_empty() => ONLY_KERNEL.to_owned(),
            None => format!("the fastest that can serve it, by {}", select::basis(kernel, problem)),
        };
        if kernel.widens {
            let wider = if device.is_cpu() { "f32" } else { "bf16" };
            reason += &format!("; it uses no FP8 units, but widens {} to {wider}", kernel.input);
        }
        if let Some(depth) = problem.piece_depth {
            reason += &format!("; it sums the depth in pieces of at most {depth}");
        }
        let is_fallback = obstacle.is_some() && !self.is_forced;
        Explanation { problem: problem.to_string(), kernel, reason, is_fallback, passed_over }
    }
}

impl Plan<'_> {
    pub(crate) fn new(works: impl IntoIterator<Item = Work>, staging: Staging) -> Result<Self> {
        Self::of_steps(works.into_iter().map(Step::new).collect::<Result<_>>()?, staging)
    }

    /// For the known-answer test of a kernel, which accepts all of the work.
    pub(crate) fn with_kernel(
        works: impl IntoIterator<Item = Work>,
        staging: Staging,
        kernel: usize,
    ) -> Result<Self> {
        let steps = works.into_iter().map(|work| Step { work, kernel, is_forced: true });
        Ok(Self { is_self_test: true, ..Self::of_steps(steps.collect(), staging)? })
    }

    fn of_steps(steps: SmallVec<[Step; 1]>, staging: Staging) -> Result<Self> {
        let own_bytes = |Step { work, kernel, .. }: &Step| match work {
            Work::Product(problem) => problem.device.backend().workspace_bytes(*kernel, problem),
            Work::Pass(_) => Ok(0),
        };
        let own =
            steps.iter().try_fold(0, |most, step| own_bytes(step).map(|own| own.max(most)))?;
        let bytes = staging.bytes + own;
        let mut plan =
            Self { steps, staging, workspace_bytes: 0, is_self_test: false, tensors: PhantomData };
        if bytes > 0 && !plan.is_idle() {
            plan.workspace_bytes = bytes + WORKSPACE_ALIGNMENT - 1;
        }
        Ok(plan)
    }

    fn is_idle(&self) -> bool {
        matches!(&self.steps[0].work, Work::Product(problem) if problem.is_idle)
    }

    /// Its first product, if it has one.
    fn main_step(&self) -> &Step {
        let product = self.steps.iter().find(|step| matches!(step.work, Work::Product(_)));
        product.unwrap_or(&self.steps[0])
    }

    /// Where its tensors are.
    pub fn device(&self) -> Device {
        self.steps[0].work.device()
    }

    /// The kernel that serves it, or the first product of [`lora`](crate::lora) or of a layer.
    pub fn kernel(&self) -> &'static Kernel {
        &self.device().backend().kernels()[self.main_step().kernel]
    }

    /// How much scratch memory [`raw::run`](crate::raw::run) needs, at any alignment. It does not
    /// depend on the offsets' values.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Why it has that kernel.
    pub fn explain(&self) -> Explanation {
        self.main_step().explain()
    }

    /// Queues the call on `stream`, with the stream's scratch memory, and does not wait.
    ///
    /// If finished work on the device had bad offsets, it instead fails with [`Error::BadOffsets`],
    /// once.
    pub fn run(&mut self, stream: &mut Stream) -> Result<()> {
        if self.is_idle() {
            return stream.device().report_bad_offsets(stream.queue());
        }
        stream.serve("the plan", self.device())?;
        let workspace = stream.scratch(self.workspace_bytes)?;
        // SAFETY: only this stream uses its scratch. That and the tensors are either host memory,
        // which is borrowed until the work is done, or buffers, which wait for it when dropped.
        // Tensors from `raw` have their maker's promise.
        unsafe { self.launch(stream.queue(), workspace) }
    }

    /// # Safety
    /// As for [`raw::run`](crate::raw::run), with a workspace of `workspace_bytes`.
    pub(crate) unsafe fn launch(&mut self, queue: Queue, workspace: usize) -> Result<()> {
        if !self.is_self_test {
            self.device().report_bad_offsets(queue)?;
        }
        if self.is_idle() {
            return Ok(());
        }
        let queue =
            Queue { keeps_programmatic_edges: settings::keeps_programmatic_edges()?, ..queue };
        let kernels = self.steps.iter().map(|step| step.kernel_on(queue));
        let kernels = kernels.collect::<Result<SmallVec<[_; 16]>>>()?;
        let workspace = workspace.next_multiple_of(WORKSPACE_ALIGNMENT);
        let (backend, staged) = (self.device().backend(), &self.staging.operands);
        let memory = Workspace { staged: workspace, own: workspace + self.staging.bytes };
        // SAFETY: the caller keeps all memory alive. Validation made the copies' shapes and the
        // workspace's layout, and refused an output that overlaps anything.
        unsafe {
            // An output goes in too, since parts of it may be kept or added to.
            for operand in staged {
                backend.copy_strided(queue, &operand.copy_in(workspace), &operand.view)?;
            }
            for (Step { work, .. }, kernel) in self.steps.iter().zip(kernels) {
                match work {
                    Work::Product(problem) => backend.launch(queue, kernel, problem, memory),
                    Work::Pass(pass) => backend.sweep(queue, kernel, pass, workspace),
                }?;
                work.device().note_launch(kernel);
            }
            for output in staged.iter().filter(|operand| operand.is_output) {
                backend.copy_strided(queue, &output.view, &output.copy_in(workspace))?;
            }
        }
        Ok(())
    }
}
