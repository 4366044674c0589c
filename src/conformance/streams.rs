//! Cases about streams, threads and graphs.

use std::sync::atomic::Ordering;

use super::fixture::Fixture;
use super::spec::{Call, OffsetsFormat};
use super::subject::Subject;
use super::{Context, Spec, Verdict, ensure};
use crate::backend::shim::Graph;
use crate::device::Device;
use crate::ir::Operation;
use crate::ir::dense_strides;
use crate::selftest::SelfTest;
use crate::view::View;
use crate::{Buffer, DType, Operand, Options, Product, Result, Stream, Support};
use crate::{Kernel, Tensor, TensorMut};

/// Replays with new values and new sizes, which keep their total.
pub(super) fn replay_anew(graph: &Graph, fixture: &mut Fixture, stream: &Stream) -> Result<()> {
    fixture.spec.sizes.rotate_left(1);
    fixture.spec.seed += 1;
    fixture.refill(stream)?;
    // SAFETY: the graph captured this fixture, whose buffers wait for the device when dropped.
    unsafe { graph.replay(stream.queue()) }
}

/// Device sizes and 64 separate f32 gradients, whose host list is gone before the first replay.
pub fn first_call_under_capture(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let stream = Stream::new(context.device)?;
    let sizes: Vec<_> = (0..64).map(|group| group * 7 % 23).collect();
    let offsets = OffsetsFormat { on_device: true, are_sizes: true, is_64_bit: true };
    let spec = Spec { as_lists: true, f32_output: true, offsets, ..Spec::new(Call::Wgrad, &sizes) };
    let mut fixture = context.fixture(&stream, spec.accumulating(true))?;
    let graph = stream.capture(|| fixture.launch(&stream))?;
    for _ in 0..3 {
        replay_anew(&graph, &mut fixture, &stream)?;
        fixture.verify(&stream)?;
    }
    Ok(())
}

/// Two graphs replay on two streams, after a larger eager call and among later allocations.
pub fn graphs_share_nothing(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let mut captured = Vec::new();
    for call in [Call::Rows, Call::Wgrad] {
        let stream = Stream::new(context.device)?;
        let spec = Spec { as_lists: true, n: 304, tail: 5, ..Spec::new(call, &[300, 0, 41, 9]) };
        let fixture = context.fixture(&stream, spec)?;
        let graph = stream.capture(|| fixture.launch(&stream))?;
        captured.push((fixture, graph, stream));
    }
    context.check([Spec {
        n: 8,
        k: 8,
        ..Spec::new(Call::Rows, &vec![3; context.scaled(2000, 100)])
    }])?;
    let host = Stream::new(context.device)?;
    let canaries =
        (8..20).map(|bits| host.upload(&vec![0xa5u8; 1 << bits])).collect::<Result<Vec<_>>>()?;

    for (fixture, graph, stream) in &mut captured {
        replay_anew(graph, fixture, stream)?;
    }
    for (_, graph, stream) in captured.iter().cycle().take(context.scaled(400, 4)) {
        // SAFETY: its fixture is alive beside it.
        unsafe { graph.replay(stream.queue()) }?;
    }
    captured.iter().try_for_each(|(fixture, _, stream)| fixture.verify(stream))?;
    for canary in &canaries {
        ensure!(
            host.download(canary)?.iter().all(|&byte| byte == 0xa5),
            "a canary was overwritten"
        );
    }
    Ok(())
}

/// The call is the thread's first use of the device: on a stream of ours, and on the default one.
pub fn new_thread(context: &Context) -> Verdict {
    let stream = Stream::new(context.device)?;
    for queue in [stream.queue(), context.device.default_queue()] {
        let fixture = context.fixture(&stream, Spec::new(Call::Rows, &[30, 70]))?;
        let first_call = || {
            fixture.launch_on(queue.stream)?;
            context.device.backend().synchronize(queue)
        };
        std::thread::scope(|scope| scope.spawn(first_call).join())
            .expect("a call does not panic")?;
        fixture.verify(&stream)?;
    }
    Ok(())
}

/// Queues a kernel that copies between two allocations of one shape.
pub(super) fn copy(stream: &Stream, to: &View, from: &View) -> Result<()> {
    // SAFETY: the callers' views lie in distinct buffers, which wait for the device when dropped.
    unsafe {
        stream.device().backend().copy_strided(
            stream.queue(),
            (to.address, &to.axes),
            (from.address, &from.axes),
            to.dtype,
        )
    }
}

/// Room for one result of each round.
struct Bank {
    buffer: Buffer<u8>,
    first: View,
}

impl Bank {
    fn new(stream: &Stream, dtype: DType, shape: &[usize], rounds: usize) -> Result<Self> {
        let buffer = stream.zeros(rounds * shape.iter().product::<usize>() * dtype.bytes())?;
        let first =
            View::new(stream.device(), buffer.address(), dtype, shape, &dense_strides(shape))?;
        Ok(Self { buffer, first })
    }

    fn entry(&self, round: usize) -> View {
        View { address: self.first.address + round * self.first.span_bytes(), ..self.first.clone() }
    }

    /// The first round whose bytes differ from those of `period` rounds before.
    fn first_change(&self, stream: &Stream, period: usize) -> Result<Option<usize>> {
        let bytes = stream.download(&self.buffer)?;
        let rounds = || bytes.chunks_exact(self.first.span_bytes());
        Ok(rounds()
            .skip(period)
            .zip(rounds())
            .position(|(now, then)| now != then)
            .map(|at| at + period))
    }
}

/// On a busy stream, kernels rewrite the rows and the sizes just before each call, and copy its
/// result just after. Nothing waits until the end, and then only for that stream.
pub fn unsynchronised_rounds(context: &Context) -> Verdict {
    const VARIANTS: usize = 5;
    let (stream, rounds) = (Stream::new(context.device)?, context.scaled(10_000, 20));
    let variant = |v: usize| {
        let spec =
            Spec { seed: v as u64, tail: 8 - v, ..Spec::new(Call::Rows, &[v * 4, 20 - 3 * v, 4]) };
        context.fixture(&stream, spec)
    };
    let (working, variants) =
        (variant(0)?, (0..VARIANTS).map(variant).collect::<Verdict<Vec<_>>>()?);
    let parts = |fixture: &Fixture| {
        let [a, b, d] =
            [&fixture.a, &fixture.b, &fixture.d].map(|operand| operand.as_slice()[0].allocation());
        ([a, b, fixture.offsets()], d)
    };
    let (inputs, output) = parts(&working);
    let bank = Bank::new(&stream, output.dtype, &output.shape(), VARIANTS + rounds)?;
    for (entry, fixture) in variants.iter().enumerate() {
        fixture.launch(&stream)?;
        fixture.verify(&stream)?;
        copy(&stream, &bank.entry(entry), &parts(fixture).1)?;
    }
    for round in 0..rounds {
        let (sources, _) = parts(&variants[round % VARIANTS]);
        inputs.iter().zip(&sources).try_for_each(|(to, from)| copy(&stream, to, from))?;
        working.launch(&stream)?;
        copy(&stream, &bank.entry(VARIANTS + round), &output)?;
    }
    let wrong = bank.first_change(&stream, VARIANTS)?.map(|entry| entry - VARIANTS);
    ensure!(wrong.is_none(), "round {wrong:?} is not that of its own inputs");
    Ok(())
}

/// Each repeat of a weight gradient is reduced to f32 column sums, which a changed bit would move.
pub fn identical_bits(context: &Context) -> Verdict {
    let mut stream = Stream::new(context.device)?;
    let (k, n, repeats) = context.scaled((768, 2048, 2000), (72, 264, 5));
    let spec = Spec { k, n, is_real: true, ..Spec::new(Call::Wgrad, &[128; 8]) };
    let fixture = context.fixture(&stream, spec)?;
    let bank = Bank::new(&stream, DType::F32, &[8, n], repeats)?;
    let kernel = context.kernel.map(|kernel| kernel.name.clone());
    for repeat in 0..repeats {
        fixture.launch(&stream)?;
        let sums = Product::column_sums(Tensor::from_view(fixture.d.as_slice()[0].view()), None)?;
        let out = Operand::One(TensorMut::from_view(bank.entry(repeat)));
        sums.plan(out, &Options { kernel: kernel.clone(), ..Options::default() })?
            .run(&mut stream)?;
    }
    let first = DType::F32.decode(&stream.read(&bank.buffer, 0, size_of::<f32>())?);
    ensure!(first.is_normal(), "the first sum is {first}");
    let changed = bank.first_change(&stream, 1)?;
    ensure!(changed.is_none(), "repeat {changed:?} has other bits than the one before");
    Ok(())
}

fn passes(self_test: &mut SelfTest, device: Device, index: usize) -> crate::Result<bool> {
    let (shim, queue) = (device.shim()?, device.default_queue());
    self_test.passes(shim, device.info(), (queue, shim.context_id(queue)?), index)
}

/// A kernel's first use may come while its caller captures. Its self-test must not invalidate the
/// capture.
pub fn self_test_under_capture(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let (device, mut self_test) = (context.device, SelfTest::default());
    let stream = Stream::new(device)?;
    let is_bias_gradient =
        context.kernel.is_some_and(|kernel| kernel.operation == Operation::BiasGradient);
    let mut fixture =
        context.fixture(&stream, Spec { is_bias_gradient, ..Spec::new(Call::Wgrad, &[9, 30]) })?;
    let name = &fixture.plan()?.kernel().name;
    let (index, _) =
        device.indexed_kernels().find(|(_, kernel)| kernel.name == *name).expect("it is listed");
    let mut passed = false;
    let test_and_launch = || {
        passed = passes(&mut self_test, device, index)?;
        fixture.launch(&stream)
    };
    let graph = stream.capture(test_and_launch)?;
    replay_anew(&graph, &mut fixture, &stream)?;
    stream.synchronize()?;
    ensure!(passed, "{name} failed its self-test");
    fixture.verify(&stream)
}

/// A kernel that has run on its hardware skips the self-test, yet a fault in the self-test would
/// disable the kernel on every other GPU.
pub fn self_tests(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let (device, mut self_test) = (context.device, SelfTest::default());
    let is_wanted = |kernel: &Kernel| context.kernel.is_none_or(|only| only.name == kernel.name);
    for (index, kernel) in device.fitting_kernels().filter(|(_, kernel)| is_wanted(kernel)) {
        let passed = match kernel.support {
            Support::RunOnHardware => passes(&mut self_test, device, index)?,
            _ => device.may_use(index)?,
        };
        ensure!(passed, "{} failed its self-test", kernel.name);
        device.note_launch(index);
        context.checked.fetch_add(1, Ordering::Relaxed);
    }
    Ok(())
}
