//! The fitter, on times that a model with hidden parameters gives, with noise.

use fastrand::Rng;
use rstest::rstest;

use super::fit::{blank, fit};
use super::problems::Family;
use super::timings::Candidate;
use super::*;
use crate::ir::{DType, Features, Hints, Kernel, Named, Operation, Schedule, Shape};

fn target(
    kernels: &'static [Kernel],
    architecture_id: u32,
    sms: usize,
    shared_kib: usize,
) -> Target {
    let (name, shared_bytes) = ("Imagined".into(), shared_kib << 10);
    Target {
        device: DeviceInfo { name, architecture_id, sms, shared_bytes, ..<_>::default() },
        kernels,
    }
}

/// Persistent and decode kernels for bf16. It needs no build with GPU kernels.
fn small_table() -> Target {
    let is_like = |it: &&Kernel| (it.operation, it.input) == (Operation::Gemm, DType::Bf16);
    let cpu = Device::cpu().kernels().find(is_like).unwrap();
    let persistent = Schedule::Persistent { trims_rows: true, row_overhead: 100 };
    let decode = Schedule::Decode { ctas_per_sm: 2, has_n_loop: false };
    let rows = [
        (256, 256, persistent, 2000),
        (64, 128, persistent, 2000),
        (16, 64, decode, 300),
        (64, 64, decode, 900),
    ];
    let kernel = |(index, (m, n, schedule, macs_per_cycle))| Kernel {
        name: format!("kernel_{m}x{n}"),
        is_tuned: true,
        features: match schedule {
            Schedule::Decode { .. } => Features::RAGGED_ROWS,
            _ => Features::RAGGED_ROWS | Features::RAGGED_K,
        },
        tile: Shape { m, n, k: 64 },
        shared_bytes: 1 << 10,
        schedule,
        macs_per_cycle,
        index,
        ..cpu.clone()
    };
    target(Vec::from_iter(rows.into_iter().enumerate().map(kernel)).leak(), 0, 108, 163)
}

fn h100() -> Target {
    target(cutlass::SHIM.as_ref().unwrap().kernels(), 90, 132, 227)
}

fn mi300x() -> Target {
    target(ck::SHIM.as_ref().unwrap().kernels(), 0x942, 304, 64)
}

/// Its logarithm is nearly normal, with this deviation.
fn factor(rng: &mut Rng, deviation: f64) -> f64 {
    (2.0 * deviation * (rng.f64() + rng.f64() + rng.f64() - 1.5)).exp()
}

fn hidden(target: &Target) -> Profile {
    let (mut profile, mut rng) = (blank(target), Rng::with_seed(1));
    let own = profile.kernels.iter_mut().flatten().flat_map(Named::values_mut);
    own.chain(profile.parameters.values_mut()).for_each(|it| *it *= factor(&mut rng, 0.3));
    profile
}

/// As a file holds them. Each is off by about 1%, and one in 100 of those to fit was disturbed by other work.
fn timings(target: &Target, truth: Profile, problems: usize) -> Vec<u8> {
    let device = DeviceInfo { profile: Some(truth), ..target.device.clone() };
    let (source, mut rng) = (Source::new(target, 0, false), Rng::with_seed(2));
    let mut timings = Timings::new(target);
    for index in 0..problems {
        let Some(drawn) = source.draw(index, 0) else { continue };
        let time = |&(outline, kernel): &(usize, &'static Kernel)| {
            let us = 2.0 + drawn.outlines.cycles(outline, kernel, &device) / 1700.0;
            let disturbance = if rng.usize(..100) == 0 && !is_held_out(index) { 1.5 } else { 1.0 };
            Candidate { outline, kernel, us: us * factor(&mut rng, 0.01) * disturbance }
        };
        let timed = Vec::from_iter(drawn.candidates.iter().map(time));
        timings.add(drawn.problem, is_held_out(index), &drawn.outlines, &timed);
    }
    serde_json::to_vec(&timings).unwrap()
}

fn samples(target: &Target, truth: Profile, problems: usize) -> Vec<Sample> {
    let (samples, unusable) =
        Timings::parse(&timings(target, truth, problems)).unwrap().samples(target);
    assert_eq!(unusable, 0);
    samples
}

fn assert_that_the_fit_finds_the_fastest(target: &Target, problems: usize) -> Vec<Sample> {
    let samples = samples(target, hidden(target), problems);
    let (held_out, seen): (Vec<_>, Vec<_>) = samples.iter().partition(|it| it.is_held_out);
    let profile = fitted(target, &seen, Path::new("")).unwrap().1;
    let losses = Losses::of(target, Some(profile), &held_out);
    let (all, table) = (&losses.0[0], losses.table());
    println!("{table}");
    assert!(all.built_in.mean > 0.02 && all.profile.mean < 0.01, "{table}");
    assert!(!losses.is_profile_worse());
    samples
}

#[test]
fn the_fit_finds_the_fastest_plans_for_problems_that_it_has_not_seen() {
    assert_that_the_fit_finds_the_fastest(&small_table(), 500);
}

#[rstest]
#[case::of_h100(h100())]
#[case::of_MI300X(mi300x())]
#[allow(non_snake_case)]
#[ignore = "it needs the card's kernels"]
fn every_family_and_every_tuned_kernel_is_timed_and_fitted(#[case] target: Target) {
    let samples = assert_that_the_fit_finds_the_fastest(&target, 1000);
    assert!(Family::ALL.iter().all(|family| samples.iter().any(|it| it.family == *family)));
    let described =
        profile::descriptions(target.kernels, |it| it.runs_on(target.device.architecture_id));
    let all = Vec::from_iter(samples.iter().flat_map(|it| &it.candidates));
    let is_missed = |kernel: &&Kernel| {
        let own = &described[kernel.index];
        own.is_some() && kernel.is_tuned && all.iter().all(|it| described[it.kernel.index] != *own)
    };
    let missed = Vec::from_iter(target.kernels.iter().filter(is_missed).map(|it| &it.name));
    assert!(missed.is_empty(), "{missed:?}");
}

#[rstest]
#[case::faster_on_MI300X(1.3, true)]
#[case::slower_on_MI300X(0.5, false)]
#[allow(non_snake_case)]
#[ignore = "it needs the card's kernels"]
fn the_pipelined_kernel_wins_over_ck_tile_s_if_it_measures(#[case] speed: f64, #[case] wins: bool) {
    let (target, name) = (mi300x(), "gfx942_bf16_256x256x32");
    let (mut truth, pipelined) =
        (blank(&target), target.kernels.iter().find(|it| it.name == name).unwrap());
    truth.kernels[pipelined.index].as_mut().unwrap().macs_per_cycle *= speed;
    let samples = samples(&target, truth, 300);
    let profile = fitted(&target, &Vec::from_iter(&samples), Path::new("")).unwrap().1;
    let [forward, ..] = crate::select::tests::layer::Layer::plain(&[4096; 8], 4096, 4096).passes();
    let is_chosen = |profile, batch_invariant| {
        let (device, mut gemm) = (DeviceInfo { profile, ..target.device.clone() }, forward.clone());
        gemm.hints = Hints { batch_invariant, ..gemm.hints };
        crate::select::rank(target.kernels, &gemm, &device)[0].1 == pipelined.index
    };
    assert_eq!(is_chosen(Some(profile.clone()), false), wins);
    assert!(!is_chosen(None, false) && !is_chosen(Some(profile), true));
}

#[test]
fn the_same_times_give_the_same_profile_and_what_they_do_not_show_stays_built_in() {
    let target = small_table();
    let samples = samples(&target, hidden(&target), 70);
    let [first, second] = [(); 2].map(|()| fit(&target, &Vec::from_iter(&samples), || ()));
    assert_eq!((first.parameters, &first.kernels), (second.parameters, &second.kernels));
    let (fitted, built_in) = (first.parameters, blank(&target).parameters);
    assert!((fitted.round_robin_start / built_in.round_robin_start - 1.0).abs() < 1e-9);
    assert!((fitted.persistent_start / built_in.persistent_start - 1.0).abs() > 1e-3);
}

#[test]
fn a_profile_that_the_times_contradict_is_found_to_be_worse() {
    let target = small_table();
    let samples = samples(&target, blank(&target), 70);
    assert!(
        Losses::of(&target, Some(hidden(&target)), &Vec::from_iter(&samples)).is_profile_worse()
    );
}

#[test]
fn times_of_a_kernel_that_is_gone_are_counted_and_a_new_name_changes_nothing() {
    let old = small_table();
    let timings = Timings::parse(&timings(&old, blank(&old), 30)).unwrap();
    let changed = |change: fn(&mut Kernel)| {
        let kernels = old.kernels.to_vec().leak();
        change(&mut kernels[1]);
        timings.samples(&Target { kernels, ..old.clone() }).1
    };
    assert_eq!(changed(|kernel| kernel.name = "renamed".into()), 0);
    assert!(changed(|kernel| kernel.tile.k *= 2) > 0);
}

#[rstest]
#[case::no_sms("\"sms\":108", "\"sms\":0", "has 0 SMs")]
#[case::no_such_kernel("\"kernel\":1,", "\"kernel\":9,", "out of range")]
#[case::negative_time("\"us\":", "\"us\":-", "out of range")]
#[case::huge("\"groups\":", "\"groups\":9999", "out of range")]
#[case::a_profile("groupmm timings", "groupmm profile", "not \"groupmm timings\"")]
fn damaged_timings_are_refused(#[case] from: &str, #[case] to: &str, #[case] cause: &str) {
    let target = small_table();
    let text = String::from_utf8(timings(&target, blank(&target), 7)).unwrap();
    let error = Timings::parse(text.replace(from, to).as_bytes()).err().unwrap().to_string();
    assert!(error.contains(cause), "{error}");
}
