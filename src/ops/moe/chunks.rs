//! Bounds a forward pass's workspace. Its tokens go through the layer in equal chunks, each of which
//! uses the same scratch.

use super::Moe;
use super::planner::Planner;
use crate::error::refuse;
use crate::plan::Chooser;
use crate::{Options, Plan, Result};

/// The bound where the caller gives none. Chunks of this size take milliseconds, so their launches
/// and their last waves cost little.
const USUAL_LIMIT_BYTES: usize = 700 << 20;
/// That bound gives way before an expert has fewer rows than this in a chunk, on average. Each chunk
/// reads all weights again, and leaves half a tile of each expert empty.
const LEAST_ROWS: usize = 800;
/// So that a tiny limit cannot ask the host for endless steps.
const MOST_CHUNKS: usize = 1024;

impl<'a> Moe<'a> {
    fn most_chunks(&self, options: &Options) -> usize {
        let Some(slots) = self.slots() else { return 1 };
        let even = slots.tokens * slots.top_k / slots.id_count().max(1);
        let most = match self.workspace_limit {
            Some(_) => MOST_CHUNKS,
            None => options.rows_hint.unwrap_or(even) / LEAST_ROWS,
        };
        most.min(slots.tokens).clamp(1, MOST_CHUNKS)
    }

    /// Has `plan_chunk` plan each of as few chunks as fit, or all tokens unless it `may_divide` them.
    pub(super) fn plan(
        &self,
        options: &Options,
        may_divide: bool,
        plan_chunk: impl Fn(&mut Planner) -> Result<()>,
    ) -> Result<Plan<'a>> {
        let mut chooser = Chooser::new(self.validator.device(), options)?;
        // Whether the copies fit a limit depends on the tokens, and they change the kernels.
        chooser.repacks = !options.batch_invariant;
        let limit = self.workspace_limit.unwrap_or(USUAL_LIMIT_BYTES);
        let (mut chunks, most) = (1, if may_divide { self.most_chunks(options) } else { 1 });
        loop {
            let mut planner = Planner::new(self, &chooser, options, chunks);
            for chunk in 0..chunks {
                let [first, end] = [chunk, chunk + 1].map(|edge| edge * self.tokens / chunks);
                planner.begin(first..end);
                plan_chunk(&mut planner)?;
            }
            let (mut bytes, mut copies) = (planner.scratch_bytes(), 0);
            if bytes <= limit || chunks == most {
                let plan = planner.finish()?;
                // Each chunk widens or repacks the weights again, so the usual bound leaves those out.
                let exempt = if self.workspace_limit.is_none() { plan.copies_bytes } else { 0 };
                (bytes, copies) = (plan.workspace_bytes() - exempt, plan.copies_bytes - exempt);
                if bytes <= limit || (chunks == most && self.workspace_limit.is_none()) {
                    return Ok(plan);
                }
            }
            // A slower kernel needs no copies, and is better than ever more chunks.
            if (chunks == most || copies > limit / 2) && std::mem::take(&mut chooser.repacks) {
                chunks = 1;
                continue;
            }
            if chunks == most {
                refuse!("the workspace is limited to {limit} bytes, but the layer needs {bytes}");
            }
            // Part of the workspace does not shrink with the chunks, so this is never too many.
            let room = limit.saturating_sub(copies).max(1);
            chunks = (chunks.saturating_mul(bytes - copies) / room).clamp(chunks + 1, most);
        }
    }
}
