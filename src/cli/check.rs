//! `groupmm check`.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::stress::stress;
use super::{Outcome, progress, table};
use crate::conformance::{CASES, Report, Shortfall};
use crate::{Device, settings};

const STATUSES: [&str; 4] = ["passed", "failed", "skipped", "unsupported"];

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Run only the cases whose names begin with one of these, such as `moe_`
    #[arg(value_name = "CASE", value_parser = known_prefix)]
    cases: Vec<String>,
    /// Scale sizes and repeats down, as on the CPU: for a sanitizer, a small GPU or the interpreter
    #[arg(long)]
    quick: bool,
    /// Instead of the cases, run random problems on many threads and streams for this long
    #[arg(long, value_name = "SECONDS", conflicts_with = "cases")]
    stress: Option<u32>,
    /// The seed of those random problems
    #[arg(long, requires = "stress", conflicts_with = "cases", default_value_t = 0)]
    seed: u64,
}

fn known_prefix(prefix: &str) -> Result<String, String> {
    let names = Vec::from_iter(CASES.iter().map(|case| case.name));
    match names.iter().any(|name| name.starts_with(prefix)) {
        true => Ok(prefix.into()),
        false => Err(format!("the cases are {}", names.join(", "))),
    }
}

/// The report's index in `STATUSES`, and the reason if it has one.
fn status(report: &Report) -> (usize, Option<&str>) {
    match &report.verdict {
        Ok(()) => (0, None),
        Err(Shortfall::Failed(what)) => (1, Some(what)),
        Err(Shortfall::Skipped(why)) => (2, Some(why)),
        Err(Shortfall::Unsupported) => (3, None),
    }
}

/// If the run passed without testing anything, says why.
fn vacuity(device: Device, passed: usize) -> Option<String> {
    let has_run = |name: &String| {
        device
            .indexed_kernels()
            .any(|(index, kernel)| kernel.name == *name && device.has_run(index))
    };
    match settings::kernel() {
        Some(name) if !has_run(&name) => {
            Some(format!("GROUPMM_KERNEL forces {name}, which ran nothing on {device}"))
        }
        _ => (passed == 0).then(|| format!("none of these cases ran on {device}")),
    }
}

pub(super) fn check(arguments: &Arguments) -> Result<Outcome> {
    let device = Device::preferred()?;
    if let Some(seconds) = arguments.stress {
        return stress(device, arguments.quick, arguments.seed, seconds);
    }
    let is_wanted = |name: &str| {
        arguments.cases.is_empty() || arguments.cases.iter().any(|prefix| name.starts_with(prefix))
    };
    let cases: Vec<_> = CASES.iter().filter(|case| is_wanted(case.name)).collect();
    let bar = progress(cases.len());
    let (mut totals, mut rows, mut failures, mut results) =
        ([0; 4], Vec::new(), String::new(), Vec::new());
    for case in bar.wrap_iter(cases.into_iter()) {
        bar.set_message(case.name);
        let (start, mut counts, mut problems, mut note) =
            (Instant::now(), [0; 4], 0, String::new());
        for report in case.run(device, arguments.quick) {
            let ((status, reason), kernel) =
                (status(&report), report.kernel.map_or("auto", |k| &k.name));
            counts[status] += 1;
            totals[status] += 1;
            problems += report.problems;
            match &report.verdict {
                Err(Shortfall::Failed(what)) => {
                    failures += &format!("FAILED {} [{kernel}]: {what}\n", case.name)
                }
                Err(Shortfall::Skipped(why)) => note = format!("skipped: {why}"),
                _ => {}
            }
            results.push(json!({
                "case": case.name,
                "kernel": kernel,
                "status": STATUSES[status],
                "reason": reason,
                "problems": report.problems,
            }));
        }
        let [passed, failed, skipped, unsupported] = counts.map(|count| count.to_string());
        let seconds = format!("{:.1}", start.elapsed().as_secs_f64());
        rows.push([
            case.name.into(),
            passed,
            failed,
            skipped,
            unsupported,
            problems.to_string(),
            seconds,
            note,
        ]);
    }

    let [passed, failed, skipped, unsupported] = totals;
    let failure = vacuity(device, passed).filter(|_| failed == 0);
    failures.extend(failure.as_ref().map(|why| format!("FAILED: {why}\n")));
    let header = ["case", "passed", "failed", "skipped", "unsupported", "problems", "seconds", ""];
    let (name, table) = (device.name(), table(header, rows));
    let text = format!(
        "{table}\n{failures}{device} ({name}): {passed} passed, {failed} failed, {skipped} skipped, \
         {unsupported} unsupported by their kernel"
    );
    let json = json!({
        "device": device.to_string(),
        "name": name,
        "passed": passed,
        "failed": failed,
        "skipped": skipped,
        "unsupported": unsupported,
        "results": results,
        "failure": failure,
    });
    Ok(Outcome { text, json, succeeded: failed == 0 && failure.is_none() })
}
