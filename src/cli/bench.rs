//! `groupmm bench`: this library alone. `bench/compare.py` times it against its peers.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::timing::{FLUSH_MIB, Timer, median};
use super::workloads::{self, Workload};
use super::{Outcome, progress, table};
use crate::conformance::Shortfall;
use crate::conformance::periodic::{LargeProblem, Layer, Pass};
use crate::{Buffer, DType, Device, Options, Stream};

const GPU_WARM_UPS: usize = 3;
const GPU_ROUNDS: usize = 40;
const CPU_BUDGET: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A JSON list of {"name", "suite", "k", "n", "sizes"}; by default the built-in one
    #[arg(value_name = "WORKLOADS.json")]
    workloads: Option<PathBuf>,
    /// Run only this suite. `train` times both gradients as well
    #[arg(long)]
    suite: Option<String>,
    /// The type of inputs and outputs: bf16, f16 or f32. By default a workload's "dtype", or bf16
    #[arg(long, value_parser = workloads::dtype_named)]
    dtype: Option<DType>,
}

fn time_on_gpu(problem: &mut LargeProblem, timer: &mut Timer) -> Result<f64> {
    let plan = problem.plan(&Options::default())?;
    let workspace = Buffer::<u8>::allocate(plan.device(), plan.workspace_bytes())?;
    // SAFETY: it is a buffer of the size that the plan asks for.
    Ok(unsafe { timer.medians(&mut [plan], workspace.address(), [GPU_WARM_UPS, GPU_ROUNDS]) }?[0])
}

fn time_on_cpu(problem: &mut LargeProblem, stream: &mut Stream) -> Result<f64> {
    let (mut plan, began, mut times) =
        (problem.plan(&Options::default())?, Instant::now(), Vec::new());
    while times.is_empty() || began.elapsed() < CPU_BUDGET {
        let start = Instant::now();
        plan.run(stream)?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times))
}

/// The kernel's name, and the median time in microseconds.
fn measure(
    layer: Layer,
    pass: Pass,
    stream: &mut Stream,
    timer: Option<&mut Timer>,
) -> Result<(&'static str, f64)> {
    let mut problem = layer.prepare(stream, pass)?;
    let mut plan = problem.plan(&Options::default())?;
    let kernel = &plan.kernel().name;
    plan.run(stream)?;
    if let Err(Shortfall::Failed(what)) = problem.verify(stream) {
        bail!("{kernel} failed its check: {what}");
    }
    let us = match timer {
        Some(timer) => time_on_gpu(&mut problem, timer)?,
        None => time_on_cpu(&mut problem, stream)?,
    };
    Ok((kernel, us))
}

pub(super) fn bench(arguments: &Arguments) -> Result<Outcome> {
    let path = arguments.workloads.as_deref();
    let source = path.map_or("the built-in list".into(), |path| path.display().to_string());
    let workloads =
        workloads::read(path, arguments.suite.as_deref(), arguments.dtype).context(source)?;
    let (usual, device) = (arguments.dtype.unwrap_or(DType::Bf16), Device::preferred()?);
    let mut stream = Stream::new(device)?;
    let mut timer = (!device.is_cpu()).then(|| Timer::new(device, FLUSH_MIB)).transpose()?;

    let bar = progress(workloads.iter().map(|workload| workload.passes().len()).sum());
    let (mut rows, mut results) = (Vec::new(), Vec::new());
    for workload @ Workload { name, suite, k, n, sizes, dtype, .. } in &workloads {
        let dtype = dtype.unwrap_or(usual);
        for &(pass, op) in workload.passes() {
            let label = name.escape_debug().to_string();
            bar.set_message(format!("{label} {op}"));
            let layer = Layer { sizes, k: *k, n: *n, dtype, is_real: true };
            let (kernel, us) = measure(layer, pass, &mut stream, timer.as_mut())
                .with_context(|| format!("{label} {op}"))?;
            // An empty group's weights are not read, but its gradient is written.
            let touched =
                sizes.iter().filter(|&&size| size > 0 || pass == Pass::WeightGradient).count();
            let [m, k, n, touched] = [workload.rows(), *k, *n, touched].map(|count| count as f64);
            let tflops = 2.0 * m * k * n / us / 1e6;
            let gbps = dtype.bytes() as f64 * (m * (k + n) + touched * k * n) / us / 1e3;
            rows.push([
                label,
                op.into(),
                dtype.to_string(),
                format!("{us:.1}"),
                format!("{tflops:.3}"),
                format!("{gbps:.1}"),
                kernel.into(),
            ]);
            results.push(json!({
                "suite": suite, "name": name, "op": op, "dtype": dtype.to_string(),
                "kernel": kernel, "checked": true, "us": us, "tflops": tflops, "gbps": gbps,
            }));
            bar.inc(1);
        }
    }
    let method = if device.is_cpu() { "eager calls" } else { "graph replays on a cold cache" };
    let table = table(["workload", "op", "dtype", "us", "TFLOP/s", "GB/s", "kernel"], rows);
    let text =
        format!("{device} ({}): checked, then the median of {method}\n{table}", device.name());
    let mut dtypes = workloads.iter().map(|workload| workload.dtype.unwrap_or(usual));
    let first = dtypes.next().unwrap_or(usual);
    let common = dtypes.all(|dtype| dtype == first).then(|| first.to_string());
    let json = json!({
        "device": device.to_string(), "name": device.name(), "dtype": common,
        "method": method, "results": results,
    });
    Ok(Outcome::success(text, json))
}
