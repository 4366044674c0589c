//! Cases about block-sparse GEMMs and their layouts.

mod fixture;
mod task;

use std::sync::atomic::Ordering;

use fastrand::Rng;

use self::fixture::Fixture;
use self::task::{BLOCKS, Bsr, MODES, Task};
use super::huge::spread;
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Order, Padding};
use super::streams::copy;
use super::subject::Subject;
use super::{Context, Shortfall, Verdict, each_accepted, ensure};
use crate::ir::Operation;
use crate::ops::Mode;
use crate::{DType, Options, Stream};

fn fixture(context: &Context, stream: &mut Stream, mut task: Task) -> Verdict<Fixture> {
    if let Some(kernel) = context.kernel {
        if kernel.operation != Operation::SparseGemm {
            return Err(Shortfall::Unsupported);
        }
        (task.input, task.options.allow_tf32) = (kernel.input, kernel.uses_tf32);
        (task.block, task.free) = (task.block.max(kernel.tile.k), kernel.rules[0].fit(task.free));
        task.options.kernel = Some(kernel.name.clone());
    }
    task.options.forced_repacking = context.forced_repacking;
    let fixture = Fixture::new(stream, task)?;
    context.checked.fetch_add(1, Ordering::Relaxed);
    Ok(fixture)
}

/// Lends `check` a fixture of each task that the kernel accepts.
fn each(
    context: &Context,
    tasks: impl IntoIterator<Item = Task>,
    check: impl Fn(&mut Fixture, &mut Stream) -> Verdict,
) -> Verdict {
    let mut stream = Stream::new(context.device)?;
    each_accepted(tasks, |task| check(&mut fixture(context, &mut stream, task)?, &mut stream))
}

fn verify(fixture: &mut Fixture, stream: &mut Stream) -> Verdict {
    fixture.launch(stream)?;
    fixture.verify(stream)
}

/// In each mode, as it is and transposed, which its gradients are.
fn every_way(bsr: &Bsr, block: usize, free: usize) -> impl Iterator<Item = Task> + use<> {
    let tasks = MODES.map(|mode| Task::new(mode, bsr.clone(), block, free));
    tasks.into_iter().flat_map(|task| [Task { is_transposed: true, ..task.clone() }, task])
}

/// Scaled down, only every so many of the tasks run.
fn some(context: &Context, step: usize, all: impl IntoIterator<Item = Task>) -> Vec<Task> {
    all.into_iter().step_by(context.scaled(1, step)).collect()
}

/// An empty head, and an empty block row and block column in another.
pub fn sparse_empty_rows_and_columns(context: &Context) -> Verdict {
    let bsr = Bsr::of([2, 3, 3], |[head, row, col]| head == 1 && row != 1 && col != 0);
    let blocks = context.scaled(&BLOCKS[..], &[16]);
    each(context, blocks.iter().flat_map(|&block| every_way(&bsr, block, 24)), verify)
}

pub fn sparse_nothing(context: &Context) -> Verdict {
    let shapes = [[1, 2, 1], [0, 2, 2], [1, 0, 2], [1, 2, 0]];
    let no_blocks = shapes.iter().flat_map(|&shape| every_way(&Bsr::of(shape, |_| false), 16, 8));
    let full = Bsr::of([1, 1, 2], |_| true);
    let no_batch = every_way(&full, 16, 8).map(|task| Task { batch: 0, ..task });
    let tasks = no_blocks.chain(every_way(&full, 16, 0)).chain(no_batch);
    // An empty sum is zero, or adds nothing, whatever alpha is.
    let with_options = |(task, i): (Task, usize)| {
        let alpha = if i % 3 == 0 { -2.0 } else { 1.0 };
        Task { options: Options { alpha, accumulate: i % 5 == 0, ..Options::default() }, ..task }
    };
    each(context, tasks.zip(0..).map(with_options), verify)
}

/// Triton needed a multiple of 32.
pub fn sparse_any_k(context: &Context) -> Verdict {
    let ks = context.scaled(&[1, 8, 16, 48, 63, 64, 65, 136, 1000][..], &[16, 48, 73]);
    let task = |&k| Task::new(Mode::Sdd, Bsr::random([1, 2, 5], 0.6, 1), 16, k);
    each(context, ks.iter().map(task), verify)
}

/// Triton returned too many blocks for this.
pub fn sparse_many_heads(context: &Context) -> Verdict {
    if context.kernel.is_some() {
        return Err(Shortfall::Unsupported);
    }
    let (batch, shape, k) = context.scaled((4, [8, 64, 64], 512), (2, [3, 2, 2], 8));
    let task = Task::new(Mode::Sdd, Bsr::random(shape, context.scaled(0.02, 0.5), 2), 16, k);
    each(context, [Task { batch, input: DType::F32, ..task }], verify)
}

/// Each size of block with each operand by rows and by columns, with block rows that span more than
/// one tile.
pub fn sparse_tour(context: &Context) -> Verdict {
    let mut tasks = Vec::new();
    for (block, mode) in BLOCKS.into_iter().flat_map(|block| MODES.map(|mode| (block, mode))) {
        let long = context.scaled(640, 144usize).div_ceil(block) + 1;
        let shape = if mode == Mode::Dds { [1, long, 2] } else { [1, 2, long] };
        let bsr = Bsr::of(shape, |[_, row, col]| (row * col) % 3 != 1);
        tasks.extend((0..8).map(|bits: usize| Task {
            arrangements: [1, 2, 4].map(|bit| if bits & bit == 0 { BY_ROWS } else { BY_COLUMNS }),
            options: Options { max_sms: Some(1 + bits % 2), ..Options::default() },
            ..Task::new(mode, bsr.clone(), block, context.scaled(328, 24))
        }));
    }
    each(context, some(context, 9, tasks), verify)
}

pub fn sparse_epilogues(context: &Context) -> Verdict {
    let odd = Arrangement(Order::RowMajor, Padding::Odd);
    let ways =
        [(true, false, BY_ROWS), (false, true, BY_ROWS), (true, true, odd), (false, false, odd)];
    let bsr = Bsr::random([2, 2, 3], 0.6, 3);
    let tasks = every_way(&bsr, 32, context.scaled(203, 19)).flat_map(|task| {
        ways.map(|(writes_f32, accumulate, out)| Task {
            writes_f32,
            arrangements: [BY_ROWS, BY_ROWS, out],
            options: Options { alpha: 0.25, accumulate, ..Options::default() },
            ..task.clone()
        })
    });
    each(context, some(context, 5, tasks), verify)
}

/// More columns than one raster group of tiles has, and one block row far longer than the rest.
pub fn sparse_long_and_wide(context: &Context) -> Verdict {
    let side = context.scaled(70, 18);
    let arrow = Bsr::of([1, side, side], |[_, row, col]| row == 1 || col == 0);
    let wide = every_way(&Bsr::of([1, 2, 1], |_| true), 16, context.scaled(4360, 2056));
    each(context, some(context, 3, every_way(&arrow, 16, 8).chain(wide)), verify)
}

/// A row's columns in any order, some of them twice.
pub fn sparse_unsorted(context: &Context) -> Verdict {
    let bsr = Bsr { shape: [1, 2, 3], starts: vec![0, 4, 6], columns: vec![2, 0, 2, 1, 1, 1] };
    each(context, some(context, 2, every_way(&bsr, 16, 24)), verify)
}

/// The sort takes several launches, and each scan several rounds.
pub fn sparse_large_layouts(context: &Context) -> Verdict {
    if context.kernel.is_some() {
        return Err(Shortfall::Unsupported);
    }
    let shapes = context.scaled(&[[3, 400, 350], [1500, 2, 3]][..], &[[1, 30, 530]]);
    let layouts = shapes.iter().map(|&shape| Bsr::random(shape, context.scaled(0.1, 0.04), 4));
    let tasks = layouts.flat_map(|bsr| every_way(&bsr, 16, 8));
    each(context, some(context, 4, tasks), |fixture, stream| {
        fixture.update(stream)?;
        verify(fixture, stream)
    })
}

fn random_task(context: &Context, seed: u64) -> Task {
    Task::random(context.scaled(400, 60), seed)
}

pub(super) fn random_subject(
    context: &Context,
    stream: &mut Stream,
    seed: u64,
) -> Verdict<Box<dyn Subject>> {
    Ok(Box::new(fixture(context, stream, random_task(context, seed))?))
}

pub fn sparse_random(context: &Context) -> Verdict {
    each(context, (0..context.scaled(150, 8)).map(|seed| random_task(context, seed)), verify)
}

/// Real values, whose sums round, give the same bits whichever CTA takes a tile.
pub fn sparse_identical_bits(context: &Context) -> Verdict {
    let (side, free) = context.scaled((12, 520), (2, 24));
    let tasks = every_way(&Bsr::random([1, side, side], 0.7, 5), 32, free);
    let tasks = tasks.map(|task| Task { is_real: true, writes_f32: true, ..task });
    each(context, some(context, 3, tasks), |fixture, stream| {
        verify(fixture, stream)?;
        let first = fixture.arrays[2].download(stream)?;
        for repeat in 1..=context.scaled(20, 1) {
            fixture.task.options.max_sms = Some(repeat);
            fixture.update(stream)?;
            fixture.launch(stream)?;
            let again = fixture.arrays[2].download(stream)?;
            let is_same = first.iter().zip(again).all(|(x, y)| x.to_bits() == y.to_bits());
            ensure!(is_same, "repeat {repeat} of {:?} gave other bits", fixture.task);
        }
        Ok(())
    })
}

/// One graph updates the layout and multiplies, as a training step of MegaBlocks does.
pub fn sparse_replay(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let tasks = every_way(&Bsr::random([2, 3, 4], 0.5, 6), context.scaled(64, 16), 24);
    each(context, some(context, 3, tasks), |fixture, stream| {
        let graph = stream.capture(|| fixture.update(stream).and(fixture.launch(stream)))?;
        for seed in 1..=context.scaled(3, 1) {
            let (shape, rng) = (fixture.task.bsr.shape, &mut Rng::with_seed(seed));
            let mut live = Vec::from_iter((0..24).map(|i| i < fixture.task.bsr.columns.len()));
            rng.shuffle(&mut live);
            fixture.task.bsr = Bsr::of(shape, |[head, row, col]| live[head * 12 + row * 4 + col]);
            fixture.refill(stream)?;
            // SAFETY: the graph captured this fixture, whose buffers wait for the device when dropped.
            unsafe { graph.replay(stream.queue()) }?;
            fixture.verify(stream)?;
        }
        Ok(())
    })
}

/// Each of these bad indices is clamped to the same layout.
pub fn sparse_bad_device_indices(context: &Context) -> Verdict {
    context.needs_gpu()?;
    context.device.check()?;
    let bsr = Bsr { shape: [1, 3, 3], starts: vec![0, 2, 2, 3], columns: vec![0, 2, 2] };
    let bad: [[&[i64]; 2]; 6] = [
        [&[7, 2, 2, 3], &[0, 2, 2]],
        [&[0, 2, 1, 3], &[0, 2, 2]],
        [&[0, 2, i64::MIN, 1], &[0, 2, 2]],
        [&[0, 2, 2, i64::MAX], &[0, 2, 2]],
        [&[0, 2, 2, 3], &[-1, 2, 2]],
        [&[0, 2, 2, 3], &[0, 3, (1 << 32) + 1]],
    ];
    let tasks = every_way(&bsr, 16, 8).map(|task| Task { seed: 1, ..task });
    each(context, some(context, 3, tasks), |fixture, stream| {
        for indices in bad.into_iter().step_by(context.kernel.map_or(1, |_| 5)) {
            fixture.refill(stream)?;
            fixture.write_indices(stream, indices)?;
            fixture.update(stream)?;
            verify(fixture, stream)?;
            let flagged = context.take_flag();
            ensure!(flagged, "{indices:?} did not set the flag");
        }
        fixture.refill(stream)?;
        fixture.update(stream)?;
        Ok(context.device.check()?)
    })
}

/// A huge leading dimension makes each operand span over 4 GiB. Little of that is touched, so it is
/// quick.
pub fn sparse_over_4_gib(context: &Context) -> Verdict {
    let tasks = MODES.map(|mode| Task::new(mode, Bsr::of([1, 2, 2], |at| at[2] == 1), 16, 32));
    each(context, tasks, |fixture, stream| {
        let near = fixture.views();
        let far = |side: usize| spread(stream, &near[side], (9 << 29) / near[side].axes[2].len);
        let [(_a, a), (_b, b), (_out, out)] = [far(0)?, far(1)?, far(2)?];
        fixture.plan_on([a, b, out.clone()])?.run(stream)?;
        copy(stream, &near[2], &out)?;
        fixture.verify(stream)
    })
}
