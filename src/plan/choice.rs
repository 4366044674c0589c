//! Gives each step its kernel: the forced one, or the best that passes its self-test.

use std::sync::Arc;

use super::ranking::ranking;
use super::repacking::Repacked;
use super::{Step, Steps};
use crate::backend::Queue;
use crate::device::Device;
use crate::error::{Error, Result, refuse};
use crate::host::TryGrow;
use crate::ir::{Aux, DType, Gemm, Kernel, Operation, Scratch, Work};
use crate::options::Options;
use crate::select::{self, Refusal};
use crate::settings;

/// SMs are handed out in pairs, so every context holds a cluster of this many.
const SMALLEST_CLUSTER_LIMIT: usize = 2;

/// Chooses among the kernels of one device, for one call.
pub(crate) struct Chooser {
    pub device: Device,
    /// The name of a forced kernel, and what gave it.
    named: Option<(String, &'static str)>,
    /// Whether operands may be repacked.
    pub repacks: bool,
    pub(super) forced_repacking: Option<usize>,
}

/// The cycles and the index of the cheapest among those that `fit`. Only a winner is self-tested.
fn trusted_kernel(
    device: Device,
    gemm: &Gemm,
    fits: impl Fn(f64, usize) -> bool,
) -> Result<Option<(f64, usize)>> {
    for (cycles, index) in ranking(device, gemm) {
        // An error ends the search, since a slower kernel would give other bits than a retry.
        if fits(cycles, index) && device.may_use(index)? {
            return Ok(Some((cycles, index)));
        }
    }
    Ok(None)
}

/// Whether or not that kernel passes its self-test.
fn least_cycles(device: Device, gemm: &Gemm) -> Option<f64> {
    ranking(device, gemm).first().map(|&(cycles, _)| cycles)
}

fn best_kernel(device: Device, gemm: &Gemm, fits: impl Fn(usize) -> bool) -> Result<usize> {
    let found = trusted_kernel(device, gemm, |_, index| fits(index))?;
    found.map(|(_, index)| index).ok_or_else(|| {
        Error::Unavailable(format!("each kernel for {gemm}, on {device} failed its self-test"))
    })
}

/// A slot GEMM has no table of the experts that have rows.
fn may_widen(gemm: &Gemm) -> bool {
    gemm.has_quantized_weights() && gemm.slots.is_none()
}

impl Chooser {
    pub fn new(device: Device, options: &Options) -> Result<Self> {
        let needed = device.backend_kind();
        if let Some(named) = settings::backend()?.filter(|&it| !device.is_cpu() && it != needed) {
            return Err(Error::Unavailable(format!(
                "GROUPMM_BACKEND names {named} ({}), but the tensors are on {device}; unset it, or \
                 set it to {needed}",
                named.runtime()
            )));
        }
        device.usable()?;
        device.settle_profile(settings::profile)?;
        let named = options.kernel.clone().map(|name| (name, "the `kernel` option"));
        let named = named.or_else(|| Some((settings::kernel()?, "GROUPMM_KERNEL")));
        Ok(Self { device, named, repacks: true, forced_repacking: options.forced_repacking })
    }

    pub(super) fn named_kernel(&self) -> Result<Option<(usize, &'static Kernel, &'static str)>> {
        let (device, Some((name, by))) = (self.device, &self.named) else { return Ok(None) };
        let Some((index, kernel)) = device.indexed_kernels().find(|(_, it)| it.name == *name)
        else {
            let names: Vec<_> = device.kernels().map(|kernel| kernel.name.as_str()).collect();
            refuse!("{by} names `{name}`, but the kernels of {device} are {}", names.join(", "));
        };
        Ok(Some((index, kernel, by)))
    }

    /// One for another operation does not count, so that a forced GEMM kernel does not break the bias
    /// gradient of the same backward pass.
    fn forced_kernel(&self, gemm: &Gemm) -> Result<Option<usize>> {
        let Some((index, kernel, by)) = self.named_kernel()? else { return Ok(None) };
        let (device, name) = (self.device, &kernel.name);
        let refusal = match select::estimate(kernel, gemm, device.info()) {
            Err(Refusal::Operation) => return Ok(None),
            Err(refusal) => refusal,
            Ok(_) if device.may_use(index)? => return Ok(Some(index)),
            Ok(_) => Refusal::FailedSelfTest,
        };
        Err(Error::Unsupported(format!(
            "{by} forces {name}, which cannot serve {gemm}, on {device}: {refusal}"
        )))
    }

    /// The cycles of the kernel that the GEMM would get, if any serves it. Where a layer may fuse its
    /// steps or not, a forced kernel of either kind rules out the other.
    pub fn estimate(&self, gemm: &Gemm) -> Result<Option<f64>> {
        match self.repacking(gemm)? {
            Some((cycles, _)) => Ok(Some(cycles)),
            None => self.estimate_in_place(gemm),
        }
    }

    /// The same, with no operand repacked.
    pub(super) fn estimate_in_place(&self, gemm: &Gemm) -> Result<Option<f64>> {
        let direct = self.estimate_as_it_is(gemm)?;
        if !may_widen(gemm) {
            return Ok(direct);
        }
        let widening = select::widen_cycles(gemm, self.device.info());
        let widened = self.estimate_as_it_is(&gemm.widened(0))?.map(|cycles| cycles + widening);
        Ok(direct.into_iter().chain(widened).min_by(f64::total_cmp))
    }

    fn estimate_as_it_is(&self, gemm: &Gemm) -> Result<Option<f64>> {
        let device = self.device;
        let cycles = |kernel| select::estimate(kernel, gemm, device.info()).ok();
        Ok(match self.named_kernel()?.map(|(_, kernel, _)| (kernel.operation, kernel)) {
            Some((Operation::Gemm | Operation::ActivatedGemm | Operation::SlotGemm, kernel)) => {
                cycles(kernel)
            }
            Some((Operation::Aux, _)) if gemm.slots.is_some() => None,
            // A layer does without a fused kernel that fails its self-test.
            _ if gemm.is_fused() => trusted_kernel(device, gemm, |_, _| true)?.map(|it| it.0),
            _ => least_cycles(device, gemm),
        })
    }

    /// Whether its weights are widened: a forced kernel lacks their type, or none that takes them is as fast.
    fn widens(&self, gemm: &Gemm) -> Result<bool> {
        if !may_widen(gemm) || gemm.reads_no_weights() {
            return Ok(may_widen(gemm));
        }
        let (device, info) = (self.device, self.device.info());
        match self.named_kernel()?.map(|(_, kernel, _)| select::estimate(kernel, gemm, info)) {
            None | Some(Err(Refusal::Operation)) => {}
            Some(forced) => return Ok(matches!(forced, Err(Refusal::Input(_)))),
        }
        let plain = least_cycles(device, &gemm.widened(0)).unwrap_or(f64::INFINITY);
        let rival = plain + select::widen_cycles(gemm, info);
        Ok(trusted_kernel(device, gemm, |cycles, _| cycles <= rival)?.is_none())
    }

    pub(super) fn trusted_aux(&self, dtype: DType) -> Result<Option<usize>> {
        let (device, wanted) = (self.device, (Operation::Aux, dtype));
        match device.indexed_kernels().find(|(_, it)| (it.operation, it.input) == wanted) {
            Some((index, _)) if device.may_use(index)? => Ok(Some(index)),
            _ => Ok(None),
        }
    }

    fn aux_step(&self, aux: Aux) -> Result<Step> {
        let Some(kernel) = self.trusted_aux(aux.dtype)? else {
            let message = format!("the kernel for {aux}, on {} failed its self-test", self.device);
            return Err(Error::Unavailable(message));
        };
        Ok(Step { work: Work::Aux(aux), kernel, is_forced: false, quantized: None, repacked: None })
    }

    fn gemm_step(&self, mut gemm: Gemm) -> Result<Step> {
        let repacked = self.repacking(&gemm)?.map(|(_, repacking)| {
            let copied = repacking.applied_to(&gemm);
            let gemm = std::mem::replace(&mut gemm, copied);
            Arc::new(Repacked { gemm, repacking, parts: 1, bytes: 0 })
        });
        let widened = self.widens(&gemm)?.then(|| gemm.widened(0));
        let served = widened.as_ref().unwrap_or(&gemm);
        let forced = if served.is_noop { None } else { self.forced_kernel(served)? };
        let kernel = forced.map_or_else(|| best_kernel(self.device, served, |_| true), Ok)?;
        Ok(Step { repacked, ..self.step_with(gemm, kernel, forced.is_some(), widened.is_some()) })
    }

    /// A GEMM's step with a kernel that has been chosen for it, or for a GEMM that it is a part of.
    pub(super) fn step_with(
        &self,
        mut gemm: Gemm,
        kernel: usize,
        is_forced: bool,
        widens: bool,
    ) -> Step {
        let quantized = widens.then(|| {
            let widened = gemm.widened(0);
            Arc::new(std::mem::replace(&mut gemm, widened))
        });
        let chosen = &self.device.backend().kernels()[kernel];
        gemm.split_k = select::split_k(chosen, &gemm, self.device.info());
        Step { work: Work::Gemm(gemm), kernel, is_forced, quantized, repacked: None }
    }

    pub(super) fn step(&self, work: Work) -> Result<Step> {
        let step = match work {
            Work::Aux(aux) => self.aux_step(aux)?,
            Work::Gemm(gemm) => self.gemm_step(gemm)?,
        };
        // The others are logged once they have their parts.
        if step.repacked.is_none() {
            self.log(&step);
        }
        Ok(step)
    }

    pub(super) fn log(&self, step: &Step) {
        settings::log(|| {
            if tracing::enabled!(tracing::Level::INFO) {
                match step.explain(self.device) {
                    choice if choice.is_fallback => tracing::info!("fallback: {choice}"),
                    choice => tracing::debug!("{choice}"),
                }
            }
        });
    }

    /// Adds a step with widened weights to `all`, as ranges of groups with the widening before each. The
    /// scratch that this adds stays within any `room` if one matrix does.
    pub(super) fn add_widened(
        &self,
        (step, gemm): (&Step, &Gemm),
        (scratch, room): (&mut Scratch, Option<usize>),
        all: &mut Steps,
    ) -> Result<()> {
        let at_once = select::groups_to_widen(gemm, self.device.info(), room);
        gemm.with_widening(scratch, at_once, |work| {
            // One kernel serves all ranges, so that their length changes no bit.
            all.try_push(match work {
                Work::Gemm(_) => {
                    let (quantized, repacked) = (step.quantized.clone(), step.repacked.clone());
                    Step { work, quantized, repacked, ..*step }
                }
                Work::Aux(_) => self.step(work)?,
            })
        })
    }
}

impl Step {
    /// Its own kernel, unless the queue's context cannot hold that one's clusters, as a small green
    /// context or MIG slice cannot. Then it is the best that needs no more workspace.
    pub(super) fn kernel_on(&self, device: Device, queue: Queue) -> Result<usize> {
        let (backend, kernels) = (device.backend(), device.backend().kernels());
        let Kernel { name, sms_per_tile: needed, .. } = &kernels[self.kernel];
        let Some(gemm) = self.work.as_gemm().filter(|_| *needed > SMALLEST_CLUSTER_LIMIT) else {
            return Ok(self.kernel);
        };
        let most = backend.largest_cluster(queue)?;
        if *needed <= most {
            return Ok(self.kernel);
        }
        let obstacle = format!("clusters of {needed} CTAs, and this stream's context holds {most}");
        if self.is_forced {
            return Err(Error::Unsupported(format!("{name} was forced, but it needs {obstacle}")));
        }
        let room = self.workspace_bytes(device, self.kernel)?;
        let other = best_kernel(device, gemm, |index| {
            kernels[index].sms_per_tile <= most
                && self.workspace_bytes(device, index).is_ok_and(|bytes| bytes <= room)
        })?;
        let chosen = &kernels[other].name;
        settings::log(|| {
            tracing::info!("fallback: {gemm}, on {device}: {chosen} ({name} needs {obstacle})")
        });
        Ok(other)
    }
}
