//! Leads a GEMM to a tuned kernel that cannot serve it as it is: by copies of its operands, or by
//! splitting a list.

use std::fmt;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::ranking::ranking;
use super::{Chooser, Step, Steps};
use crate::error::Result;
use crate::host::TryGrow;
use crate::ir::{Form, Gemm, Operation, Repacking, Scratch, Work};
use crate::select;
use crate::select::repacking::{self, Allowance, LEAST_GAIN};

/// A GEMM as the call gave it, and what is done to its operands.
#[derive(Debug, Clone)]
pub(super) struct Repacked {
    pub gemm: Gemm,
    pub repacking: Repacking,
    /// How many parts it runs in, and the scratch that they share.
    pub parts: usize,
    pub bytes: usize,
}

impl fmt::Display for Repacked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.repacking.describe(&self.gemm, f)?;
        write!(f, ", in {} bytes of scratch", self.bytes)?;
        if self.parts > 1 { write!(f, " that {} parts use in turn", self.parts) } else { Ok(()) }
    }
}

impl Chooser {
    /// Whether a copy or a split could give the GEMM a better kernel. A forced one gets it as it is.
    fn may_improve(&self, gemm: &Gemm) -> Result<bool> {
        if !self.repacks || !repacking::may_repack(gemm) {
            return Ok(false);
        }
        if self.forced_repacking.is_some() {
            return Ok(true);
        }
        if self.device.is_cpu() || repacking::is_usual(gemm) {
            return Ok(false);
        }
        let is_forced = self.named_kernel()?.is_some_and(|(_, kernel, _)| match kernel.operation {
            Operation::Aux | Operation::BiasGradient => false,
            operation => (operation == Operation::SparseGemm) == gemm.sparsity.is_some(),
        });
        let mut tuned = self.device.kernels().filter(|kernel| kernel.is_tuned);
        Ok(!is_forced
            && tuned.any(|it| it.input == gemm.a.dtype() && it.uses_tf32 <= gemm.hints.allow_tf32))
    }

    fn allowance(&self, gemm: &Gemm) -> Allowance {
        Allowance::new(gemm, self.device.info(), self.forced_repacking)
    }

    /// The cycles of the GEMM as it is, which are infinite if no kernel serves it, and whether its
    /// kernel is tuned.
    fn in_place(&self, gemm: &Gemm) -> Result<(f64, bool)> {
        let (info, kernels) = (self.device.info(), self.device.backend().kernels());
        let storing = repacking::store_cycles(gemm, info);
        // These may have a kernel other than the first in the ranking.
        if self.forced_repacking.is_some() || gemm.is_fused() || gemm.has_quantized_weights() {
            let cycles = self.estimate_in_place(gemm)?;
            let served = if gemm.has_quantized_weights() { &gemm.widened(0) } else { gemm };
            let is_tuned = ranking(self.device, served).iter().any(|it| kernels[it.1].is_tuned);
            return Ok((cycles.unwrap_or(f64::INFINITY) + storing, is_tuned));
        }
        Ok(ranking(self.device, gemm).first().map_or((f64::INFINITY, false), |&(cycles, index)| {
            let kernel = &kernels[index];
            (repacking::comparable(kernel, cycles, gemm, info) + storing, kernel.is_tuned)
        }))
    }

    /// The best repacking and its cycles in all, if that is faster than none.
    pub(super) fn repacking(&self, gemm: &Gemm) -> Result<Option<(f64, Repacking)>> {
        if !self.may_improve(gemm)? {
            return Ok(None);
        }
        let most = match self.forced_repacking {
            Some(_) => f64::INFINITY,
            None => self.in_place(gemm)?.0 - LEAST_GAIN,
        };
        // A copy and a GEMM are two launches.
        if most <= 2.0 * select::aux_cycles(0.0, &gemm.hints, self.device.info()) {
            return Ok(None);
        }
        let within = (self.device.info(), self.allowance(gemm));
        let best = repacking::best(gemm, within, most, |copied| self.in_place(copied))?;
        Ok(if best.is_some() && self.trusted_aux(gemm.aux_dtype())?.is_some() {
            best
        } else {
            None
        })
    }

    /// The work itself, or a list's classes if a launch for each is faster than one for all.
    pub(super) fn split(&self, work: Work) -> Result<SmallVec<[Work; 1]>> {
        let list = work.as_gemm().filter(|gemm| gemm.geometry.form == Form::List);
        let classes = match list {
            Some(gemm) if self.may_improve(gemm)? => self.classes_if_faster(gemm)?,
            _ => None,
        };
        Ok(classes.map_or_else(|| smallvec![work], |all| all.into_iter().map(Work::Gemm).collect()))
    }

    fn classes_if_faster(&self, gemm: &Gemm) -> Result<Option<Vec<Gemm>>> {
        let (info, classes) = (self.device.info(), repacking::classes(gemm));
        if classes.len() < 2 {
            return Ok(None);
        }
        let Some(&(_, index)) = ranking(self.device, gemm).first() else { return Ok(None) };
        let kernel = &self.device.backend().kernels()[index];
        // An estimate is for a list's mean shape, which says little of unlike classes together.
        let shared_starts = (classes.len() - 1) as f64 * LEAST_GAIN;
        let (mut together, mut apart) = (repacking::store_cycles(gemm, info) - shared_starts, 0.0);
        let mut lists = Vec::new();
        for groups in classes {
            let class = gemm.of_list(&groups);
            let cycles = select::estimate(kernel, &class, info).unwrap_or(f64::INFINITY);
            together += repacking::comparable(kernel, cycles, &class, info);
            let class = class.with_row_major_output();
            apart += match self.repacking(&class)? {
                Some((cycles, _)) => cycles,
                None => self.in_place(&class)?.0,
            };
            lists.push(class);
        }
        Ok((apart + LEAST_GAIN < together || self.forced_repacking.is_some()).then_some(lists))
    }

    /// Adds a step with repacked operands to `all`, as parts with the copies around each. The scratch
    /// that this adds stays within any `room` if one group's copies do.
    pub(super) fn add_repacked(
        &self,
        (step, Repacked { gemm, repacking, .. }): (&Step, &Repacked),
        (scratch, room): (&mut Scratch, Option<usize>),
        all: &mut Steps,
    ) -> Result<()> {
        let parts = repacking::parts((repacking, gemm), self.allowance(gemm), room);
        let repacked = Arc::new(Repacked {
            gemm: gemm.clone(),
            repacking: *repacking,
            parts: parts.count(gemm),
            bytes: repacking.bytes(gemm, parts).into_iter().sum(),
        });
        let (first, widens) = (all.len(), step.quantized.is_some());
        repacking.steps((gemm, parts), scratch, |work| {
            all.try_push(match work {
                Work::Gemm(part) => Step {
                    repacked: Some(repacked.clone()),
                    ..self.step_with(part, step.kernel, step.is_forced, widens)
                },
                Work::Aux(_) => self.step(work)?,
            })
        })?;
        all[first..].iter().find(|it| it.repacked.is_some()).inspect(|it| self.log(it));
        Ok(())
    }
}
