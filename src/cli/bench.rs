//! `groupmm bench`: this library alone. `bench/compare.py` times it against its peers.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::workloads::{self, Workload};
use super::{Outcome, progress, table};
use crate::backend::shim::Event;
use crate::conformance::Shortfall;
use crate::conformance::periodic::{LargeProblem, Layer, Pass};
use crate::{Buffer, DType, Device, Options, Product, Stream, Tensor, TensorMut};

const GPU_WARM_UPS: usize = 3;
const GPU_ROUNDS: usize = 40;
const CPU_BUDGET: Duration = Duration::from_millis(300);

/// 512 MiB of f32, which is twice the last-level cache of an MI300X.
const FLUSH_SHAPE: [usize; 3] = [512, 1024, 256];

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

/// Evicts a GPU's caches by reading, which leaves no dirty cache lines to write back.
struct Flush {
    rows: Buffer<f32>,
    sums: Buffer<f32>,
    stream: Stream,
}

impl Flush {
    fn new(device: Device) -> Result<Self> {
        let (stream, [groups, rows, cols]) = (Stream::new(device)?, FLUSH_SHAPE);
        Ok(Self {
            rows: stream.zeros(groups * rows * cols)?,
            sums: stream.zeros(groups * cols)?,
            stream,
        })
    }

    fn queue(&mut self) -> crate::Result<()> {
        let sums = TensorMut::new(&mut self.sums, &[FLUSH_SHAPE[0], FLUSH_SHAPE[2]])?;
        let product = Product::column_sums(Tensor::new(&self.rows, &FLUSH_SHAPE)?, None)?;
        product.plan(sums, &Options::default())?.run(&mut self.stream)
    }
}

/// Replays a graph of the call, so that the host's time does not count, each time on a cold cache.
fn time_on_gpu(problem: &mut LargeProblem, flush: &mut Flush) -> Result<Vec<f64>> {
    let mut plan = problem.plan(&Options::default())?;
    let workspace = Buffer::<u8>::allocate(plan.device(), plan.workspace_bytes())?;
    // SAFETY: the workspace and the tensors outlive the graph, and wait for it when dropped.
    let queue_call = || unsafe { plan.launch(flush.stream.queue(), workspace.address()) };
    let (graph, mut spans) = (flush.stream.capture(queue_call)?, Vec::new());
    for _ in 0..GPU_WARM_UPS + GPU_ROUNDS {
        flush.queue()?;
        let start = Event::record(flush.stream.device().shim()?, flush.stream.queue())?;
        // SAFETY: as above.
        unsafe { graph.replay(flush.stream.queue()) }?;
        spans.push((start, Event::record(flush.stream.device().shim()?, flush.stream.queue())?));
    }
    spans[GPU_WARM_UPS..].iter().map(|(start, end)| Ok(start.microseconds_until(end)?)).collect()
}

fn time_on_cpu(problem: &mut LargeProblem, stream: &mut Stream) -> Result<Vec<f64>> {
    let (mut plan, began, mut times) =
        (problem.plan(&Options::default())?, Instant::now(), Vec::new());
    while times.is_empty() || began.elapsed() < CPU_BUDGET {
        let start = Instant::now();
        plan.run(stream)?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(times)
}

/// The kernel's name, and the median time in microseconds.
fn measure(
    layer: Layer,
    pass: Pass,
    stream: &mut Stream,
    flush: Option<&mut Flush>,
) -> Result<(&'static str, f64)> {
    let mut problem = layer.prepare(stream, pass)?;
    let mut plan = problem.plan(&Options::default())?;
    let kernel = &plan.kernel().name;
    plan.run(stream)?;
    if let Err(Shortfall::Failed(what)) = problem.verify(stream) {
        bail!("{kernel} failed its check: {what}");
    }
    let mut times = match flush {
        Some(flush) => time_on_gpu(&mut problem, flush)?,
        None => time_on_cpu(&mut problem, stream)?,
    };
    times.sort_by(f64::total_cmp);
    Ok((kernel, times[times.len() / 2]))
}

pub(super) fn bench(arguments: &Arguments) -> Result<Outcome> {
    let path = arguments.workloads.as_deref();
    let source = path.map_or("the built-in list".into(), |path| path.display().to_string());
    let workloads =
        workloads::read(path, arguments.suite.as_deref(), arguments.dtype).context(source)?;
    let (usual, device) = (arguments.dtype.unwrap_or(DType::Bf16), Device::preferred()?);
    let mut stream = Stream::new(device)?;
    let mut flush = (!device.is_cpu()).then(|| Flush::new(device)).transpose()?;

    let bar = progress(workloads.iter().map(|workload| workload.passes().len()).sum());
    let (mut rows, mut results) = (Vec::new(), Vec::new());
    for workload @ Workload { name, suite, k, n, sizes, dtype, .. } in &workloads {
        let dtype = dtype.unwrap_or(usual);
        for &(pass, op) in workload.passes() {
            let label = name.escape_debug().to_string();
            bar.set_message(format!("{label} {op}"));
            let layer = Layer { sizes, k: *k, n: *n, dtype, is_real: true };
            let (kernel, us) = measure(layer, pass, &mut stream, flush.as_mut())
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
