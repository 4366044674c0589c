//! Cases about offsets that only the device sees.

use super::fixture::Fixture;
use super::spec::{Call, OffsetsFormat};
use super::streams::copy;
use super::subject::Subject;
use super::{Context, Shortfall, Spec, Verdict, each_accepted, ensure};
use crate::{Error, Stream};

/// Bad offsets: whether they are sizes, whether they are 64-bit, their values, and the group sizes
/// and the tail that clamping makes of them.
type BadOffsets = ((bool, bool), [i64; 3], [usize; 3], usize);

pub(super) const BAD_OFFSETS: [BadOffsets; 6] = [
    ((false, false), [40, 10, 70], [40, 0, 30], 30),
    ((false, false), [-5, 20, i32::MAX as i64], [0, 20, 80], 0),
    ((false, true), [i64::MIN, (1 << 32) + 7, 50], [0, 100, 0], 0),
    ((true, false), [30, -10, 40], [30, 0, 30], 40),
    ((true, true), [i64::MAX, i64::MAX, i64::MAX], [100, 0, 0], 0),
    ((true, true), [1, 0, 0], [0, 0, 0], 0),
];

/// Bad device offsets become a running maximum clamped to the tensor, and set the flag once.
pub fn bad_device_offsets(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let stream = Stream::new(context.device)?;
    context.device.check()?;
    for ((are_sizes, is_64_bit), given, sizes, tail) in BAD_OFFSETS {
        let offsets = OffsetsFormat { on_device: true, are_sizes, is_64_bit };
        for spec in
            Spec::every_call(&sizes).filter(|spec| !matches!(spec.call, Call::Batched | Call::List))
        {
            let mut fixture = match context.fixture(&stream, Spec { offsets, tail, ..spec }) {
                Err(Shortfall::Unsupported) => continue,
                fixture => fixture?,
            };
            fixture.write_offsets(&stream, &given)?;
            fixture.launch(&stream)?;
            fixture.verify(&stream)?;
            let flagged = context.take_flag();
            ensure!(flagged, "{given:?} did not set the flag");
            context.device.check()?;
        }
    }
    Ok(())
}

/// Once their work has run, one eager call fails before it writes. A captured call never does.
pub fn bad_offsets_fail_one_call(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let mut stream = Stream::new(context.device)?;
    context.device.check()?;
    let ((_, given, sizes, tail), rows) = (BAD_OFFSETS[0], Spec::new(Call::Rows, &[7, 9]));
    let mut bad = context.fixture(&stream, Spec { tail, ..Spec::new(Call::Rows, &sizes) })?;
    let good = context.fixture(&stream, rows)?;
    bad.write_offsets(&stream, &given)?;
    let replayed = stream.capture(|| bad.launch(&stream))?;
    let bits = |fixture: &Fixture, stream: &Stream| -> Verdict<Vec<u32>> {
        Ok(fixture.outputs(stream)?.concat().into_iter().map(f32::to_bits).collect())
    };

    // SAFETY: the graph captured this fixture, whose buffers wait for the device when dropped.
    unsafe { replayed.replay(stream.queue()) }?;
    let untouched = bits(&good, &stream)?;
    stream.capture(|| good.launch(&stream))?;
    let refused = matches!(good.plan()?.run(&mut stream), Err(Error::BadOffsets(_)));
    ensure!(refused, "the call after bad offsets did not report them");
    ensure!(bits(&good, &stream)? == untouched, "the call that reported them wrote its output");
    good.plan()?.run(&mut stream)?;
    good.verify(&stream)?;
    ensure!(context.device.check().is_err(), "the report hid them from a check");

    bad.launch(&stream)?;
    ensure!(context.device.check().is_err(), "a check did not report them");
    Ok(good.plan()?.run(&mut stream)?)
}

/// Another stream rewrites the offsets while launches read them. Those launches may be wrong, but
/// they end, and each later one is right, whether it is replayed or eager.
pub fn offsets_changed_mid_launch(context: &Context) -> Verdict {
    context.needs_gpu()?;
    let (stream, racer) = (Stream::new(context.device)?, Stream::new(context.device)?);
    // Past 512 groups, more launches read the offsets.
    let counts = context.scaled(&[12, 100, 600][..], &[12]);
    let calls =
        counts.iter().flat_map(|&groups| [Call::Rows, Call::Wgrad].map(|call| (call, groups)));
    each_accepted(calls, |(call, groups)| {
        let with = |sizes: &[usize]| {
            let mut spec = Spec::new(call, sizes);
            // Each persistent CTA then takes many tiles from the atomic tile counter.
            spec.options.max_sms = Some(8);
            context.fixture(&stream, spec)
        };
        let (even, mut lopsided) = (vec![3; groups], vec![0; groups]);
        lopsided[1] = 3 * groups;
        let (mut working, sources) = (with(&even)?, [with(&even)?, with(&lopsided)?]);
        let graph = stream.capture(|| working.launch(&stream))?;
        // SAFETY: the graph captured `working`, whose buffers wait for the device when dropped.
        let replay = || unsafe { graph.replay(stream.queue()) };
        for source in sources.iter().cycle().take(context.scaled(400, 2)) {
            replay()?;
            copy(&racer, &working.offsets(), &source.offsets())?;
        }
        racer.synchronize()?;
        working.refill(&stream)?;
        replay()?;
        working.verify(&stream)?;
        working.refill(&stream)?;
        working.launch(&stream)?;
        working.verify(&stream)
    })?;
    // A launch that read some ends from each version may have found them decreasing.
    match context.device.check() {
        Err(Error::BadOffsets(_)) => Ok(()),
        other => Ok(other?),
    }
}

/// The problems that `spec` makes of some group sizes follow bad offsets as clamped, and set the flag.
pub(super) fn follows_clamped_offsets(
    context: &Context,
    spec: impl Fn(&[usize]) -> Spec,
) -> Verdict {
    context.needs_gpu()?;
    context.device.check()?;
    let stream = Stream::new(context.device)?;
    let examples = BAD_OFFSETS.into_iter().take(context.scaled(usize::MAX, 1));
    each_accepted(examples, |((are_sizes, is_64_bit), given, sizes, tail)| {
        let offsets = OffsetsFormat { on_device: true, are_sizes, is_64_bit };
        let spec = Spec { offsets, tail, ..spec(&sizes) };
        let flagged = verify_with_offsets(context, &stream, spec, &given)?;
        ensure!(flagged, "{given:?} did not set the flag");
        Ok(())
    })
}

/// Checks that `offsets` give the result of `spec`'s own sizes, and says whether they set the flag.
pub(super) fn verify_with_offsets(
    context: &Context,
    stream: &Stream,
    spec: Spec,
    offsets: &[i64],
) -> Verdict<bool> {
    let mut fixture = context.fixture(stream, spec)?;
    fixture.write_offsets(stream, offsets)?;
    fixture.launch(stream)?;
    fixture.verify(stream)?;
    Ok(context.take_flag())
}
