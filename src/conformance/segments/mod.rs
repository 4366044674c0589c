//! Cases about segments and LoRA.

mod batch;
mod fixture;

use std::sync::atomic::Ordering;

use self::batch::{Batch, Call, Ids, Storage, Values};
use self::fixture::Fixture;
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Order, Padding};
use super::subject::Subject;
use super::{Context, Shortfall, Verdict, each_accepted, ensure};
use crate::ir::Features;
use crate::ir::Operation;
use crate::{DType, Options, RankDim, Stream};

const SHRINK: Call = Call::Gemm(RankDim::N);
const EXPAND: Call = Call::Gemm(RankDim::K);

fn fixture(context: &Context, stream: &Stream, mut batch: Batch) -> Verdict<Fixture> {
    if let Some(kernel) = context.kernel {
        let multiplies = kernel.operation == Operation::Gemm && !kernel.is_quantized();
        if !kernel.takes(Features::SEGMENTS) || !multiplies {
            return Err(Shortfall::Unsupported);
        }
        (batch.input, batch.options.kernel) = (kernel.input, Some(kernel.name.clone()));
        batch.f32_output &= kernel.outputs.contains(&DType::F32);
        batch.options.max_sms = kernel.fit_sms(batch.options.max_sms);
    }
    batch.options.forced_repacking = context.forced_repacking;
    let fixture = Fixture::new(stream, batch)?;
    context.checked.fetch_add(1, Ordering::Relaxed);
    Ok(fixture)
}

/// Lends `check` a fixture of each batch that the kernel accepts.
fn each(
    context: &Context,
    batches: impl IntoIterator<Item = Batch>,
    check: impl Fn(Fixture, &Stream) -> Verdict,
) -> Verdict {
    let stream = Stream::new(context.device)?;
    each_accepted(batches, |batch| check(fixture(context, &stream, batch)?, &stream))
}

fn verify(fixture: Fixture, stream: &Stream) -> Verdict {
    fixture.launch(stream)?;
    fixture.verify(stream)
}

/// With weights stored in each of the two layouts.
fn both_layouts(batch: Batch) -> [Batch; 2] {
    [BY_ROWS, BY_COLUMNS]
        .map(|weights| Batch { arrangements: [BY_ROWS, weights, BY_ROWS], ..batch.clone() })
}

fn random_batch(seed: u64) -> Batch {
    Batch { input: DType::FLOATS[seed as usize / 3 % 3], ..Batch::random(seed) }
}

pub fn random_segments(context: &Context) -> Verdict {
    each(context, (0..context.scaled(400, 90)).map(random_batch), verify)
}

pub(super) fn random_subject(
    context: &Context,
    stream: &Stream,
    seed: u64,
) -> Verdict<Box<dyn Subject>> {
    Ok(Box::new(fixture(context, stream, random_batch(seed))?))
}

/// Punica sums 4096 ones to 2528 in the first of these, and refuses some of the others.
pub fn lora_ranks(context: &Context) -> Verdict {
    let (values, input, storage) = (Values::Ones, DType::F16, Storage::Pointers);
    let ones = Batch { values, input, storage, ..Batch::new(SHRINK, &[2, 2], 4096, &[[0, 32]]) };
    let one_row = Batch { storage, ..Batch::new(SHRINK, &[1], 1024, &[[0, 64]]) };
    let hidden = context.scaled(6144, 520);
    let alone =
        [1, 2, 4, 12, 128, 512].map(|rank| Batch::new(Call::Lora, &[3], hidden, &[[rank, hidden]]));
    let ranks = Some(vec![1, 512, 12, 64, 0, 8]);
    let mixed =
        Batch { ranks, ..Batch::new(Call::Lora, &[1, 2, 40, 3, 1, 5], 264, &[[512, 72]; 3]) };
    each(context, [ones, one_row, mixed].into_iter().chain(alone).flat_map(both_layouts), verify)
}

/// The first output's weights may be stored the other way, or be empty and so have no layout.
pub fn mixed_outputs(context: &Context) -> Verdict {
    let batches = [[16, 24], [0, 24], [16, 0]].into_iter().flat_map(|first| {
        let batch = Batch::new(Call::Lora, &[3, 18], 40, &[first, [16, 32]]);
        [BY_ROWS, BY_COLUMNS].map(|own| Batch { first_weights: Some(own), ..batch.clone() })
    });
    each(context, batches.flat_map(both_layouts), verify)
}

/// Only the device sees that such an address, or a rank, ends within a vector.
pub fn unaligned_adapters(context: &Context) -> Verdict {
    let mut batches = Vec::new();
    for (call, k, n) in [(SHRINK, 520, 24), (EXPAND, 24, context.scaled(1160, 264))] {
        for order in [Order::RowMajor, Order::ColumnMajor] {
            for padding in [Padding::Aligned, Padding::Shifted] {
                batches.push(Batch {
                    ids: Ids::PerRow,
                    ranks: Some(vec![3, 24, 12]),
                    storage: Storage::Pointers,
                    arrangements: [BY_ROWS, Arrangement(order, padding), BY_ROWS],
                    options: Options { max_sms: Some(2), ..Options::default() },
                    ..Batch::new(call, &[2, 19, 5], k, &[[0, n]])
                });
            }
        }
    }
    each(context, batches, verify)
}

/// Rows are sorted with counters in shared memory, unless there are too many adapters for that.
pub fn many_adapters(context: &Context) -> Verdict {
    let batch = |adapters: usize| Batch {
        ids: Ids::PerRow,
        adapters,
        segments: vec![(120, adapters as i64 - 1), (9, 0), (20, -1), (150, 700)],
        ..Batch::new(Call::Lora, &[], 8, &[[8, 8]])
    };
    each(context, [1023, 1024].map(batch), verify)
}

pub fn identical_lora_bits(context: &Context) -> Verdict {
    let shrink = Batch::new(SHRINK, &[1, 3], 4096, &[[0, 32]]);
    let sorted = Batch { ids: Ids::PerRow, ..Batch::new(SHRINK, &[40, 9, 33], 512, &[[0, 16]]) };
    let real = |batch| Batch { values: Values::Real, f32_output: true, ..batch };
    each(context, [shrink, sorted].map(real), |fixture, stream| {
        let bits = || -> Verdict<Vec<u32>> {
            fixture.launch(stream)?;
            Ok(fixture.download_outputs(stream)?[0].iter().map(|value| value.to_bits()).collect())
        };
        let first = bits()?;
        for repeat in 0..context.scaled(1000, 2) {
            ensure!(bits()? == first, "repeat {repeat} gave other bits");
        }
        Ok(())
    })
}

/// A graph follows new ids, ranks and scales, whether or not the rows are sorted.
pub fn segments_replay(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let batch = |(ids, rows)| Batch {
        ids,
        ranks: Some(vec![8, 16, 3]),
        scales: Some(vec![1.0, 0.5, -2.0]),
        storage: Storage::Pointers,
        ..Batch::new(Call::Lora, &[rows, 0, 2], 64, &[[16, 72], [24, 8]])
    };
    let batches = [(Ids::PerSegment, 40), (Ids::PerRow, 3), (Ids::PerRow, 40)].map(batch);
    each(context, batches, |mut fixture, stream| {
        let graph = stream.capture(|| fixture.launch(stream))?;
        for ids in [[2, 0, -1], [1, 1, 1]] {
            let batch = &mut fixture.batch;
            batch.segments.rotate_left(1);
            batch.segments.iter_mut().zip(ids).for_each(|((_, id), new)| *id = new);
            batch.ranks.iter_mut().for_each(|ranks| ranks.rotate_left(1));
            batch.scales.iter_mut().for_each(|scales| scales.rotate_right(1));
            fixture.refill(stream)?;
            // SAFETY: the graph captured this fixture, whose buffers wait for the device when dropped.
            unsafe { graph.replay(stream.queue()) }?;
            fixture.verify(stream)?;
        }
        Ok(())
    })
}

/// On a GPU an id past the stack or a null address means no adapter, and a rank is clamped. Each sets
/// the flag, which a negative id does not.
pub fn bad_device_adapters(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let mut batches = Vec::new();
    for (call, rows) in [(SHRINK, 1), (EXPAND, 20), (Call::Lora, 20)] {
        for ids in [Ids::PerSegment, Ids::PerRow] {
            let good =
                Batch { ids, is_64_bit: true, ..Batch::new(call, &[rows, 2], 24, &[[16, 40]]) };
            let with_id = |id| Batch { segments: vec![(rows, id), (2, 1)], ..good.clone() };
            let with_rank = |rank| Batch { ranks: Some(vec![8, rank]), ..good.clone() };
            batches.extend([2, 1 << 32, -1, -1 << 40].map(with_id));
            batches.extend([41, (1 << 32) + 8, -1].map(with_rank));
            batches.push(Batch { storage: Storage::Pointers, ..good });
        }
    }
    context.device.check()?;
    each(context, batches, |mut fixture, stream| {
        let is_bad = fixture.batch.segments[0].1 >= 0;
        if fixture.batch.storage == Storage::Pointers {
            fixture.lose_addresses()?;
            fixture.batch.segments.iter_mut().for_each(|(_, id)| *id = -1);
        }
        let batch = fixture.batch.clone();
        verify(fixture, stream)?;
        let flagged = context.take_flag();
        ensure!(flagged == is_bad, "the flag is {flagged} after {batch:?}");
        Ok(())
    })
}

/// The first row, and its adapter, are the same however many others there are.
pub fn invariant_segments(context: &Context) -> Verdict {
    let mut alone = Batch::new(Call::Lora, &[1, 0], 1032, &[[32, 64]]);
    (alone.values, alone.f32_output, alone.options.batch_invariant) = (Values::Real, true, true);
    each(context, [alone], |fixture, stream| {
        let first_row =
            |fixture: &Fixture| fixture.launch(stream).and_then(|()| fixture.first_row(stream));
        let expected = first_row(&fixture)?;
        for segments in [vec![(40, 0), (0, 1)], vec![(3, 0), (300, 1)]] {
            let crowd = Fixture::new(stream, Batch { segments, ..fixture.batch.clone() })?;
            ensure!(first_row(&crowd)? == expected, "other rows changed the first's bits");
        }
        Ok(())
    })
}
