//! Cases about ragged rows as decode has them: a few rows to a group, and many groups with none.

use super::offsets::verify_with_offsets;
use super::shapes::across;
use super::spec::{BY_COLUMNS, BY_ROWS, Call, OffsetsFormat};
use super::{Context, Shortfall, Spec, Verdict, ensure};
use crate::Stream;
use crate::ir::Features;

/// These cases test only the small-M kernels and the library's own choice.
fn needs_small_m_kernel(context: &Context) -> Verdict {
    let is_other = context
        .kernel
        .is_some_and(|kernel| !kernel.takes(Features::SEGMENTS) && !kernel.is_for_decode());
    if is_other { Err(Shortfall::Unsupported) } else { Ok(()) }
}

fn check(context: &Context, specs: Vec<Spec>) -> Verdict {
    needs_small_m_kernel(context)?;
    context.check(across(specs, [BY_ROWS, BY_COLUMNS], |spec, b| Spec { b, ..spec }))
}

/// Group counts around the number of threads in a CTA, with fewer rows than groups and with more.
pub fn few_rows(context: &Context) -> Verdict {
    let mut specs = Vec::new();
    for &groups in context.scaled(&[1, 127, 128, 129, 257, 512, 513][..], &[129]) {
        let sparse = |group: usize| usize::from(group % 37 == 3 || group + 1 == groups);
        let dense = |group: usize| if group == 70 { 131 } else { group * group % 7 };
        for (sizes, tail) in
            [(Vec::from_iter((0..groups).map(sparse)), 2), ((0..groups).map(dense).collect(), 67)]
        {
            let offsets =
                OffsetsFormat { on_device: true, are_sizes: false, is_64_bit: groups % 2 == 0 };
            specs.push(Spec { n: 8, k: 8, tail, offsets, ..Spec::new(Call::Rows, &sizes) });
        }
    }
    check(context, across(specs, [false, true], Spec::accumulating))
}

/// Eight CTAs that split K then get no k-block, one, or more than their stages hold.
pub fn long_k(context: &Context) -> Verdict {
    let spec = Spec { n: 40, tail: 1, ..Spec::new(Call::Rows, &[3, 0, 18]) };
    let specs = across([spec], [264, context.scaled(10_504, 2312)], |spec, k| Spec { k, ..spec });
    check(context, across(specs, [None, Some(true)], |spec, bias| Spec { bias, ..spec }))
}

/// With so few SMs a CTA loops over several tiles along N, whose k-blocks may or may not fill its
/// stages.
pub fn large_n(context: &Context) -> Verdict {
    let mut spec = Spec { tail: 2, ..Spec::new(Call::Rows, &[context.scaled(70, 17), 0, 3]) };
    (spec.n, spec.options.max_sms) = (context.scaled(2312, 1032), Some(2));
    let ks = context.scaled(&[8, 16, 24, 48, 64, 100, 128, 192, 264][..], &[24]);
    let specs = ks.iter().map(|&k| Spec { k, ..spec.clone() });
    let specs = across(specs, [false, true], |spec, adds| {
        Spec { bias: adds.then_some(false), ..spec }.accumulating(adds)
    });
    check(context, specs)
}

/// Every CTA must notice a bad offset, however far it lies from the CTA's own group.
pub fn one_bad_offset(context: &Context) -> Verdict {
    context.needs_gpu()?;
    needs_small_m_kernel(context)?;
    let stream = Stream::new(context.device)?;
    context.device.check()?;
    for bad in [40, 199, 299] {
        // Its end lies before its start, so it gives its rows to the next group or to the tail.
        let mut sizes = vec![2; 301];
        (sizes[bad], sizes[bad + 1]) = (0, 4);
        let tail = sizes.pop().expect("there are sizes");
        let mut ends = Vec::from_iter((1..=300).map(|groups| 2 * groups));
        ends[bad] -= 3;
        let spec = Spec { n: 8, k: 8, tail, ..Spec::new(Call::Rows, &sizes) };
        let flagged = verify_with_offsets(context, &stream, spec, &ends)?;
        ensure!(flagged, "the end of group {bad} did not set the flag");
    }
    Ok(())
}
