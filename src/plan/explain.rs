//! Why a step has its kernel.

use std::fmt;

use super::Step;
use crate::device::Device;
use crate::ir::{Gemm, Kernel, SplitK, Work};
use crate::select::{self, Refusal};

const ONLY_KERNEL: &str = "the only kernel for such work";

/// Which kernel a [`Plan`](super::Plan) runs, and why. Its `Display` is a short report.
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

/// If the kernel is for such work: itself, why it lost to so many cycles, and any refusal.
fn rival(
    device: Device,
    (index, kernel): (usize, &'static Kernel),
    gemm: &Gemm,
    best_cycles: f64,
) -> Option<(&'static Kernel, String, Option<Refusal>)> {
    let disabled = device.has_disabled(index).then_some(Refusal::FailedSelfTest);
    match select::estimate(kernel, gemm, device.info()).and_then(|c| disabled.map_or(Ok(c), Err)) {
        Err(refusal) if refusal.is_unrelated() => None,
        Err(refusal) => Some((kernel, refusal.to_string(), Some(refusal))),
        Ok(cycles) => {
            let ratio = (cycles + 1.0) / (best_cycles + 1.0);
            Some((kernel, format!("estimated to take {ratio:.2}x the time"), None))
        }
    }
}

impl Step {
    pub(super) fn explain(&self, device: Device) -> Explanation {
        let (kernel, mut passed_over) = (&device.backend().kernels()[self.kernel], Vec::new());
        let gemm = match &self.work {
            Work::Gemm(gemm) => gemm,
            Work::Aux(aux) => {
                let (problem, reason) = (format!("{aux}, on {device}"), ONLY_KERNEL.to_owned());
                return Explanation { problem, kernel, reason, is_fallback: false, passed_over };
            }
        };
        let own_cycles = select::estimate(kernel, gemm, device.info()).unwrap_or_default();
        let mut obstacles = Vec::new();
        let others = device.indexed_kernels().filter(|(index, _)| *index != self.kernel);
        for (other, why, refusal) in others.filter_map(|it| rival(device, it, gemm, own_cycles)) {
            obstacles.extend(refusal.filter(|_| other.is_tuned && !kernel.is_tuned));
            passed_over.push((other, why));
        }
        let obstacle = obstacles.into_iter().min_by_key(|refusal| refusal.distance_to_fix());
        let mut reason = match obstacle {
            _ if self.is_forced => "forced by name".to_owned(),
            Some(refusal) => format!("no tuned kernel can serve it, as {refusal}"),
            None if passed_over.is_empty() => ONLY_KERNEL.to_owned(),
            None => format!("the fastest that can serve it, by {}", select::basis(kernel, gemm)),
        };
        if kernel.upcasts {
            let (narrow, wide) = (gemm.b.dtype(), if device.is_cpu() { "f32" } else { "16 bits" });
            reason += &format!("; it uses no {narrow} units, but upcasts {narrow} to {wide}");
        }
        if let Some(quantized) = &self.quantized {
            let [narrow, wide] = [quantized, gemm].map(|it| it.b.dtype());
            reason += &format!("; the {narrow} weights are first widened to {wide}");
            let plain = select::estimate(kernel, &quantized.widened(0), device.info());
            let cycles = plain.unwrap_or_default() + select::widen_cycles(quantized, device.info());
            let direct =
                device.indexed_kernels().filter_map(|it| rival(device, it, quantized, cycles));
            passed_over.extend(direct.map(|(other, why, _)| (other, why)));
        }
        if let Some(repacked) = &self.repacked {
            reason += &format!("; {repacked}");
        }
        reason += &match gemm.split_k {
            Some(SplitK::All { k }) => format!("; it uses split-K, with splits of at most {k}"),
            Some(SplitK::Hot { count }) => {
                format!("; it splits any group that has more than 1/{count} of K")
            }
            None => String::new(),
        };
        if let Some(profile) = &device.info().profile {
            let path = profile.path.display();
            reason += &match select::profile(&gemm.hints, device.info()) {
                Some(_) => format!("; the estimates follow the profile {path}"),
                None => format!("; with `batch_invariant` the profile {path} does not count"),
            };
        }
        let (problem, is_fallback) =
            (format!("{gemm}, on {device}"), obstacle.is_some() && !self.is_forced);
        Explanation { problem, kernel, reason, is_fallback, passed_over }
    }
}
