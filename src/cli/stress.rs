//! `groupmm check --stress`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Outcome, progress, table};
use crate::conformance::Shortfall;
use crate::conformance::stress::{self, Tally};
use crate::{Device, settings};

pub(super) fn stress(device: Device, quick: bool, seed: u64, seconds: u32) -> Result<Outcome> {
    ensure!(settings::kernel().is_none(), "--stress chooses its own kernels; unset GROUPMM_KERNEL");
    let (bar, start) = (progress(seconds as usize), Instant::now());
    let show = |tally: &Tally| {
        bar.set_position(start.elapsed().as_secs().min(seconds.into()));
        bar.set_message(format!("{} problems", tally.problems()));
    };
    let duration = Duration::from_secs(seconds.into());
    let (tally, verdict) = stress::run(device, quick, (seed, duration), show);
    let failure = verdict.err().map(|shortfall| match shortfall {
        Shortfall::Failed(what) | Shortfall::Skipped(what) => what,
        Shortfall::Unsupported => "no kernel served a problem".into(),
    });

    let (problems, name) = (tally.problems(), device.name());
    let Tally { rounds, by_kind, from_graphs, with_bad_offsets, growth } = tally;
    let memory = growth.map_or("the run ended too soon to judge memory".into(), |[host, gpu]| {
        format!(
            "from the first half to the last quarter, memory grew by {} KiB on the host and {} KiB \
             on the device",
            host >> 10,
            gpu >> 10,
        )
    });
    let rows = by_kind.iter().map(|(kind, count)| [kind.to_string(), count.to_string()]);
    let mut text = format!(
        "{}\n{device} ({name}), seed {seed}: {problems} passed in {rounds} rounds, {from_graphs} \
         from graphs and {with_bad_offsets} with bad offsets\n{memory}",
        table(["kind", "passed"], rows),
    );
    text.extend(failure.as_ref().map(|what| format!("\nFAILED: {what}")));
    let json = json!({
        "device": device.to_string(),
        "name": name,
        "seed": seed,
        "passed": problems,
        "rounds": rounds,
        "kinds": by_kind,
        "from_graphs": from_graphs,
        "with_bad_offsets": with_bad_offsets,
        "growth_bytes": growth.map(|[host, gpu]| json!({"host": host, "device": gpu})),
        "failure": failure,
    });
    Ok(Outcome { text, json, succeeded: failure.is_none() })
}
