//! Cases about shapes, layouts and options.

use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::array::Array;
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Call, OffsetsFormat, Order, Padding, pick};
use super::subject::Subject;
use super::{Context, Shortfall, Spec, Verdict, each_accepted, ensure};
use crate::{Error, Groups, Product, Stream, Tensor};

/// Each spec, once for each of `values`.
pub(super) fn across<T: Copy, const N: usize>(
    specs: impl IntoIterator<Item = Spec>,
    values: [T; N],
    change: impl Fn(Spec, T) -> Spec,
) -> Vec<Spec> {
    specs.into_iter().flat_map(|spec| values.map(|value| change(spec.clone(), value))).collect()
}

fn in_all_layouts(specs: impl IntoIterator<Item = Spec>) -> Vec<Spec> {
    let specs = across(specs, [BY_ROWS, BY_COLUMNS], |spec, a| Spec { a, ..spec });
    across(specs, [BY_ROWS, BY_COLUMNS], |spec, b| Spec { b, ..spec })
}

fn with_all_epilogues(specs: impl IntoIterator<Item = Spec>) -> Vec<Spec> {
    let specs = across(specs, [false, true], Spec::accumulating);
    let specs = across(specs, [false, true], |spec, f32_output| Spec { f32_output, ..spec });
    across(specs, [None, Some(false)], |spec, bias| Spec { bias, ..spec })
}

fn as_stacks_and_lists(specs: impl IntoIterator<Item = Spec>) -> Vec<Spec> {
    across(specs, [false, true], |spec, as_lists| Spec { as_lists, ..spec })
}

/// An expert-parallel rank that gets no tokens still owes zero gradients.
pub fn no_tokens(context: &Context) -> Verdict {
    context.check(as_stacks_and_lists(in_all_layouts(Spec::every_call(&[0, 0, 0, 0]))))
}

pub fn empty_groups(context: &Context) -> Verdict {
    let specs = [&[16, 0, 16][..], &[0, 8, 0, 0, 8, 0]].into_iter().flat_map(Spec::every_call);
    context.check(as_stacks_and_lists(with_all_epilogues(specs)))
}

pub fn no_groups(context: &Context) -> Verdict {
    let specs = across(Spec::every_call(&[]), [0, 70], |spec, tail| Spec { tail, ..spec });
    let specs = across(specs, [false, true], |spec, on_device| Spec {
        offsets: OffsetsFormat { on_device, ..spec.offsets },
        ..spec
    });
    context.check(as_stacks_and_lists(with_all_epilogues(specs)))
}

pub fn zero_k_or_n(context: &Context) -> Verdict {
    let specs =
        across(Spec::every_call(&[300, 0, 5]), [(0, 64), (64, 0), (0, 0)], |mut spec, (k, n)| {
            // An empty sum must not meet alpha.
            spec.options.alpha = if k == 0 && !spec.is_bias_gradient { f32::MAX } else { 1.0 };
            Spec { k, n, tail: 3, ..spec }
        });
    context.check(as_stacks_and_lists(with_all_epilogues(specs)))
}

pub fn tails(context: &Context) -> Verdict {
    let specs = across(Spec::every_call(&[16, 24]), [24, 300], |spec, tail| Spec { tail, ..spec });
    let specs = across(specs, [false, true], |mut spec, keep_tail| {
        spec.options.keep_tail = keep_tail;
        spec
    });
    context.check(with_all_epilogues(specs).into_iter().chain(in_all_layouts(
        [Call::Rows, Call::Columns].map(|call| Spec { tail: 24, ..Spec::new(call, &[16, 23]) }),
    )))
}

/// N-D inputs and outputs, including those whose outer dimensions have no single stride.
pub fn outer_dimensions(context: &Context) -> Verdict {
    let specs = across(Spec::every_call(&[16, 15, 5]), [2, 3], |spec, fold| Spec {
        fold: Some(fold),
        tail: 6,
        ..spec
    });
    let orders = [BY_ROWS, Arrangement(Order::Interleaved, Padding::Aligned)];
    let specs = across(specs, orders, |spec, a| Spec { a, b: a, ..spec });
    let specs = across(specs, orders, |spec, d| Spec { d, ..spec });
    context.check(across(specs, [false, true], Spec::accumulating))
}

pub fn odd_k(context: &Context) -> Verdict {
    let spec = Spec { k: 1025, n: context.scaled(512, 24), ..Spec::new(Call::Rows, &[2, 2, 2, 2]) };
    context.check(across(
        [spec],
        [Padding::None, Padding::Odd, Padding::Aligned],
        |spec, padding| {
            let (a, b) =
                (Arrangement(Order::RowMajor, padding), Arrangement(Order::ColumnMajor, padding));
            Spec { a, b, ..spec }
        },
    ))
}

pub fn padded_layouts(context: &Context) -> Verdict {
    let specs =
        across(Spec::every_call(&[100, 156]), [72, 100, 136], |spec, k| Spec { k, n: 128, ..spec });
    context
        .check(across(in_all_layouts(specs), [BY_ROWS, BY_COLUMNS], |spec, d| Spec { d, ..spec }))
}

/// Group sizes on each side of a tile's M, and then every partial M that a tile can have.
pub fn sizes_around_tiles(context: &Context) -> Verdict {
    let heights: Vec<_> = (1..=context.scaled(530, 270)).step_by(context.scaled(1, 15)).collect();
    let every_height =
        [Call::Rows, Call::RaggedK].map(|call| Spec { n: 16, k: 24, ..Spec::new(call, &heights) });
    context.check(in_all_layouts(Spec::every_call(&[1, 63, 65, 127, 255, 257]).chain(every_height)))
}

pub fn widths_around_tiles(context: &Context) -> Verdict {
    let widths = [1, 4, 7, 8, 33, 40, 63, 72, 120, 129, 136, 200, 255, 264, 513];
    let specs =
        across(Spec::every_call(&[70, 3]), widths, |spec, n| Spec { n, k: n % 97, m: 9, ..spec });
    context.check(across(specs, [false, true], |spec, f32_output| Spec {
        f32_output,
        bias: Some(f32_output),
        ..spec
    }))
}

pub fn mismatched_k(context: &Context) -> Verdict {
    context.adapt(Spec::new(Call::Rows, &[]))?;
    let stream = Stream::new(context.device)?;
    let x = Array::new(&stream, context.input(), &[32, 256], BY_ROWS)?;
    let w = Array::new(&stream, context.input(), &[2, 512, 64], BY_ROWS)?;
    let (x, w) = (Tensor::from_view(x.view()), Tensor::from_view(w.view()));
    let Err(Error::InvalidArgument(message)) = Product::ragged_rows(x, w, Groups::sizes(&[16, 16]))
    else {
        return Err(Shortfall::Failed("it was not refused as an invalid argument".into()));
    };
    ensure!(message.contains("256") && message.contains("512"), "`{message}` lacks a size");
    context.checked.fetch_add(1, Ordering::Relaxed);
    Ok(())
}

/// Host offsets of this many groups fill several set-up launches. Scaled down, most are empty, and
/// accumulate so that they have nothing to write.
pub fn many_groups(context: &Context) -> Verdict {
    let has_a_row = |group: usize| context.is_full || group < 70 || group.is_multiple_of(101);
    let sizes = Vec::from_iter((0..context.scaled(65_536, 9_000)).map(|g| has_a_row(g).into()));
    let specs = [Call::Rows, Call::Wgrad]
        .map(|call| Spec { n: 8, k: 8, ..Spec::new(call, &sizes) }.accumulating(!context.is_full));
    let bias_gradient = Spec { is_bias_gradient: true, ..specs[1].clone() };
    context.check(across(
        specs.into_iter().chain([bias_gradient]),
        [false, true],
        |spec, on_device| Spec {
            offsets: OffsetsFormat { on_device, are_sizes: true, is_64_bit: on_device },
            ..spec
        },
    ))
}

/// Lists that are too long for one launch's parameters.
pub fn long_lists(context: &Context) -> Verdict {
    let sizes: Vec<_> = (0..300).map(|group| group % 5).collect();
    let specs = Spec::every_call(&sizes)
        .filter(|spec| matches!(spec.call, Call::Rows | Call::Wgrad | Call::List));
    context.check(specs.map(|spec| Spec { n: 8, k: 16, as_lists: true, bias: Some(true), ..spec }))
}

/// These results need more bits than 16-bit types have, so a second rounding would show.
pub fn one_rounding(context: &Context) -> Verdict {
    let specs = across(Spec::every_call(&[200, 90]), [BY_ROWS, BY_COLUMNS], |mut spec, d| {
        spec.options.alpha = 3.015_625;
        Spec { k: 200, d, ..spec }
    });
    context.check(with_all_epilogues(specs))
}

pub fn nan_stays_in_its_group(context: &Context) -> Verdict {
    let specs = across(Spec::every_call(&[13, 70, 5, 2]), [0, 1, 2], |spec, group| Spec {
        poisoned: Some(group),
        tail: 9,
        ..spec
    });
    context.check(in_all_layouts(specs))
}

/// The error bounds follow from the type and K. TF32 or 16-bit accumulators would break them.
pub fn real_values(context: &Context) -> Verdict {
    let specs = across(Spec::every_call(&[700, 9]), [8, 1100], |spec, k| Spec {
        k,
        n: 24,
        is_real: true,
        bias: Some(true),
        ..spec
    });
    let specs = across(specs, crate::DType::FLOATS, |spec, input| Spec { input, ..spec });
    let specs = specs
        .into_iter()
        .filter(|spec| context.kernel.is_none_or(|kernel| kernel.input == spec.input));
    context.check(across(specs, [false, true], |spec, f32_output| Spec { f32_output, ..spec }))
}

/// With so few SMs, each persistent CTA takes many tiles of mixed kinds.
pub fn few_sms(context: &Context) -> Verdict {
    let specs = across(Spec::every_call(&[300, 0, 17, 130]), [1, 2, 7], |mut spec, sms| {
        spec.options.max_sms = Some(sms);
        Spec { n: 328, k: context.scaled(328, 40), tail: 20, as_lists: sms == 2, ..spec }
    });
    // On Hopper the last groups get tiles with a smaller M, and with a long K a CTA claims its next
    // tile midway through the current one.
    let rows = Spec { n: 136, k: 776, tail: 20, ..Spec::new(Call::Rows, &[2300, 200, 0, 30]) };
    let ragged_k =
        Spec { n: 520, k: 264, b: BY_COLUMNS, ..Spec::new(Call::RaggedK, &[701, 0, 777]) };
    // With a short K and many waves it claims tiles ahead.
    let short = Spec {
        n: 1288,
        k: 24,
        b: BY_COLUMNS,
        ..Spec::new(Call::Rows, &[3, 0, 140, 9, 1, 20].repeat(2))
    };
    let long = across([rows, ragged_k, short], [false, true], |mut spec, as_lists| {
        spec.options.max_sms = Some(8);
        Spec { as_lists, ..spec }
    });
    let specs = specs.into_iter().chain(long.into_iter().filter(|_| context.is_full));
    context.check(across(specs, [false, true], Spec::accumulating))
}

/// Runs each warp role and epilogue of a kernel once, over several tiles. It is small enough for a
/// race checker.
pub fn short_tour(context: &Context) -> Verdict {
    let small = |call| {
        let mut spec = Spec { n: 136, k: 136, tail: 3, ..Spec::new(call, &[133, 0, 9]) };
        spec.options.max_sms = Some(2);
        spec
    };
    context.check([
        Spec { k: 328, b: BY_COLUMNS, bias: Some(false), ..small(Call::Rows) },
        Spec { as_lists: true, ..small(Call::Rows).accumulating(true) },
        Spec { f32_output: true, as_lists: true, ..small(Call::Wgrad).accumulating(true) },
        Spec { b: BY_COLUMNS, ..small(Call::RaggedK) },
        Spec { n: 8, ..small(Call::Columns) },
        Spec { is_bias_gradient: true, ..small(Call::Wgrad) },
    ])
}

/// Nothing is compiled or tuned at run time: every row count needs the same workspace, and gets the
/// kernel that it would have got before any of them ran.
pub fn changing_row_count(context: &Context) -> Verdict {
    let stream = Stream::new(context.device)?;
    let spec = |rows: usize| Spec { n: 16, k: 16, ..Spec::new(Call::Rows, &[1000, rows - 1000]) };
    let fixtures =
        (4096..context.scaled(4196, 4100)).map(|rows| context.fixture(&stream, spec(rows)));
    let fixtures = fixtures.collect::<Verdict<Vec<_>>>()?;
    let choices = || {
        let plans = fixtures.iter().map(|fixture| fixture.plan());
        let choices =
            plans.map(|plan| plan.map(|plan| (&plan.kernel().name, plan.workspace_bytes())));
        choices.collect::<Result<Vec<_>, Error>>()
    };
    let before = choices()?;
    for fixture in &fixtures {
        fixture.launch(&stream)?;
        fixture.verify(&stream)?;
    }
    ensure!(choices()? == before, "running the calls changed their kernels from {before:?}");
    ensure!(
        before.iter().all(|choice| choice.1 == before[0].1),
        "workspace sizes vary: {before:?}"
    );
    Ok(())
}

/// One row meets the same weights alone, and at each place among any number of others.
pub fn batch_invariance(context: &Context) -> Verdict {
    let stream = Stream::new(context.device)?;
    let spec =
        Spec { n: 72, k: 700, is_real: true, f32_output: true, ..Spec::new(Call::Rows, &[]) };
    each_accepted(in_all_layouts([spec]), |mut spec| {
        spec.options.batch_invariant = true;
        let mut alone = None;
        for sizes in [&[1][..], &[2], &[3, 17], &[40, 1], &[5, 300]] {
            let mut fixture =
                context.fixture(&stream, Spec { sizes: sizes.into(), ..spec.clone() })?;
            let (crate::Operand::One(x), crate::Operand::One(w)) = (&mut fixture.a, &mut fixture.b)
            else {
                unreachable!("ragged rows with a stack");
            };
            let (rows, weights) = (x.places(None), w.places(Some(sizes.len() - 1)));
            let (start, rng) = (rows.rows.len() - sizes[sizes.len() - 1], &mut Rng::with_seed(1));
            weights.each().for_each(|place| w.values[place] = rng.f32() - 0.5);
            let probes: Vec<_> =
                (start..rows.rows.len()).step_by(7).chain([rows.rows.len() - 1]).collect();
            for col in &rows.cols {
                let value = rng.f32() - 0.5;
                probes.iter().for_each(|&row| x.values[rows.rows[row] + col] = value);
            }
            x.upload(&stream)?;
            w.upload(&stream)?;
            fixture.launch(&stream)?;
            fixture.verify(&stream)?;
            let (found, places) =
                (&fixture.outputs(&stream)?[0], fixture.d.as_slice()[0].places(None));
            for row in probes {
                let bits: Vec<_> =
                    places.cols.iter().map(|col| found[places.rows[row] + col].to_bits()).collect();
                ensure!(
                    *alone.get_or_insert_with(|| bits.clone()) == bits,
                    "row {row} of {sizes:?} has other bits"
                );
            }
        }
        Ok(())
    })
}

pub(super) fn random_problem(seed: u64) -> Spec {
    let rng = &mut Rng::with_seed(!seed);
    let mut length = |most: usize| match rng.usize(..8) {
        0 => 0,
        1..4 => rng.usize(1..20),
        _ => rng.usize(1..most),
    };
    let sizes: Vec<_> = (0..seed % 6).map(|_| length(300)).collect();
    // Mostly widths that TMA can store.
    let unit = if seed.is_multiple_of(4) { 1 } else { 8 };
    let [n, k] = [300, 330].map(|most| length(most).next_multiple_of(unit));
    Spec::random(&sizes, n, k, seed)
}

pub fn random_problems(context: &Context) -> Verdict {
    context.check((0..context.scaled(1000, 100)).map(random_problem))
}

/// The groups are so few and so long that a GPU uses split-K.
pub(super) fn random_long_k(context: &Context, seed: u64) -> Spec {
    let (rng, longest) = (&mut Rng::with_seed(!seed), context.scaled(12_000, 3000));
    let mut sizes = vec![longest + rng.usize(..1000)];
    sizes.extend((0..seed % 4).map(|_| pick(rng, &[0, 1, 512, 513, 700, longest / 2])));
    rng.shuffle(&mut sizes);
    let widths = context.scaled(&[1, 8, 24, 35, 72][..], &[3, 8, 16]);
    let mut spec = Spec::random(&sizes, pick(rng, widths), pick(rng, widths), seed);
    spec.call = pick(rng, &[Call::Wgrad, Call::Wgrad, Call::RaggedK]);
    spec.is_bias_gradient &= spec.call == Call::Wgrad;
    spec.options.max_sms = None;
    spec
}

pub fn long_weight_gradients(context: &Context) -> Verdict {
    let drawn = (0..context.scaled(40, 6)).map(|seed| random_long_k(context, seed));
    let plain = Spec { n: 16, k: 8, ..Spec::new(Call::Wgrad, &[4000]) };
    let bias_gradient = Spec { is_bias_gradient: true, ..plain.clone() };
    if context.kernel.is_none() && !context.device.is_cpu() {
        let fixture = context.fixture(
            &Stream::new(context.device)?,
            Spec { n: 256, ..Spec::new(Call::Wgrad, &[20_000]) },
        )?;
        let reason = fixture.plan()?.explain().reason;
        ensure!(reason.contains("split-K"), "one long group gets no split-K: {reason}");
    }
    context.check(drawn.chain([plain, bias_gradient]))
}

/// Long runs of empty groups lie between the others, which the tile scheduler must skip.
pub(super) fn random_with_many_groups(seed: u64) -> Spec {
    let rng = &mut Rng::with_seed(!seed);
    let mut sizes = vec![0; pick(rng, &[511, 512, 513, 575, 2048, 4160])];
    let (count, start) = (sizes.len(), rng.usize(..sizes.len() - 40));
    for _ in 0..20 {
        let (near, anywhere) = (start + rng.usize(..40), rng.usize(..count));
        sizes[pick(rng, &[0, near, anywhere, anywhere, count - 1])] = pick(rng, &[1, 2, 70]);
    }
    let (call, as_lists) = (pick(rng, &[Call::Rows, Call::Rows, Call::Wgrad]), false);
    let mut spec = Spec { call, as_lists, ..Spec::random(&sizes, 8, 8, seed) };
    spec.is_bias_gradient &= call == Call::Wgrad;
    // Empty groups then have nothing to write, and so no tiles.
    if call == Call::Wgrad {
        (spec.options.accumulate, spec.bias) = (true, None);
    }
    spec
}

pub fn many_groups_of_any_form(context: &Context) -> Verdict {
    let batch = Spec { m: 3, n: 8, k: 8, ..Spec::new(Call::Batched, &[1; 2100]) };
    let drawn = (0..context.scaled(16, 3)).map(random_with_many_groups);
    context.check(drawn.chain(context.is_full.then_some(batch)))
}
