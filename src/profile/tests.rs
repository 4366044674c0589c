//! `tests/profile-v1.json` stands for the profiles that users have stored. Never change it.

use rstest::rstest;
use tempfile::TempDir;

use super::*;
use crate::Device;
use crate::ir::{DType, Features, Format, KernelParameters, Layout, Operation, ScaleFormat};
use crate::ir::{Schedule, Shape};

const VERSION_1: &str = include_str!("../../tests/profile-v1.json");

fn device() -> DeviceInfo {
    DeviceInfo { name: "Fake GPU".into(), architecture: "sm80".into(), sms: 4, ..<_>::default() }
}

/// Those of the stored profile, in its order and under other names. The last is a twin in f16.
fn kernels() -> Vec<Kernel> {
    use {DType::*, Operation::*};
    let cpu = Device::cpu().kernels().next().unwrap();
    let tile = Shape { m: 64, n: 64, k: 8 };
    let new = |operation, input: DType, schedule| {
        let (formats, features) = (vec![[input.into(); 2]], Features::RAGGED_ROWS);
        Kernel {
            operation,
            input,
            formats,
            features,
            schedule,
            tile,
            is_tuned: true,
            ..cpu.clone()
        }
    };
    let (tuned, decode) = (new(Gemm, F32, cpu.schedule), |has_n_loop| Schedule::Decode {
        ctas_per_sm: 1,
        has_n_loop,
    });
    let packed =
        vec![[Bf16.into(), Format { element: U4, scales: Some(ScaleFormat::new([32, 1])) }]];
    let mut padless = Kernel { sms_per_tile: 2, ..new(Gemm, Bf16, cpu.schedule) };
    [padless.rules[0].layout, padless.rules[1].layout] =
        [Layout::RowMajor, Layout::ColumnMajor].map(Some);
    padless.rules[0].contiguous_multiple = Some(8);
    let mut all = vec![Kernel { is_tuned: false, ..tuned.clone() }; 3];
    all.extend([
        tuned,
        padless,
        Kernel { uses_tf32: true, ..new(Gemm, F32, decode(false)) },
        new(Gemm, E4m3, decode(true)),
        new(SlotGemm, E4m3Fnuz, Schedule::StreamK),
        Kernel { formats: packed.clone(), ..new(ActivatedGemm, Bf16, Schedule::RoundRobin) },
        Kernel { formats: packed, ..new(Gemm, Bf16, Schedule::AStationary) },
    ]);
    let gathering =
        |input| Kernel { features: Features::GATHER, ..new(ActivatedGemm, input, cpu.schedule) };
    all.extend([Bf16, F16].map(gathering));
    all
}

fn resolve(kernels: &[Kernel]) -> (Profile, Vec<String>) {
    File::parse(VERSION_1.as_bytes()).unwrap().resolve(Path::new(""), &device(), kernels).unwrap()
}

fn speeds(profile: &Profile) -> Vec<u32> {
    profile.kernels.iter().map(|own| own.map_or(0, |it| it.macs_per_cycle as u32)).collect()
}

fn find_named(bytes: &[u8]) -> Result<Option<Profile>> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("fake-gpu-sm80-4.json"), bytes).unwrap();
    find(&device(), &kernels(), &ProfileSetting::Named(folder.path().into()))
}

#[test]
fn the_built_in_profile_is_an_h100_s_and_has_every_parameter() {
    let mut unmatched = Vec::new();
    BUILT_IN.file.shared(Parameters::zeroed(), &mut unmatched);
    assert_eq!(unmatched, [""; 0]);
    assert!(BUILT_IN.file.device.name.contains("H100"), "other cards' memory is scaled from that");
}

#[test]
fn version_1_opens_whatever_the_kernels_are_called() {
    let (profile, unmatched) = resolve(&kernels());
    assert!(!unmatched.iter().any(|it| it.contains("kernel")), "{unmatched:?}");
    assert_eq!(speeds(&profile), [0, 0, 1, 2, 100, 200, 300, 400, 500, 600, 700, 700]);
    assert_eq!((profile.parameters.aux_start, profile.parameters.bytes_per_cycle), (5125.0, 21.5));
    let KernelParameters { row_overhead, start, traffic, tile_overhead, .. } =
        profile.kernels[4].unwrap();
    assert_eq!([row_overhead, start, traffic, tile_overhead], [90.0, 1.25, 1.5, 0.75]);
}

#[test]
fn a_build_with_other_kernels_uses_what_still_applies_and_names_the_rest() {
    let mut kernels = kernels();
    (kernels[4].tile.m, kernels[4].name) = (128, "taller".into());
    // Which of three alike is gone cannot be known, so the other two get nothing either.
    kernels.remove(0);
    let (profile, unmatched) = resolve(&kernels);
    assert_eq!(speeds(&profile), [0, 0, 2, 0, 200, 300, 400, 500, 600, 700, 700]);
    for difference in ["this build has no kernel like padless", "it lacks taller"] {
        assert!(unmatched.iter().any(|it| it == difference), "{unmatched:?}");
    }
}

#[test]
fn a_parameter_that_it_lacks_keeps_its_built_in_value() {
    let file = File::parse(VERSION_1.replace("aux_start", "retired").as_bytes()).unwrap();
    let (profile, unmatched) = file.resolve(Path::new(""), &device(), &kernels()).unwrap();
    assert_eq!(profile.parameters.aux_start, BUILT_IN.parameters.aux_start);
    for difference in ["it lacks `aux_start`", "this build has no `retired`"] {
        assert!(unmatched.iter().any(|it| it == difference), "{unmatched:?}");
    }
}

#[cfg(feature = "cli")]
#[test]
fn what_is_written_reads_back() {
    let (kernels, (mut profile, _)) = (kernels(), resolve(&kernels()));
    let expected = profile.clone();
    // Either twin may be the one that was timed.
    profile.kernels[10] = None;
    let text = serde_json::to_vec(&File::new(&profile, &device(), &kernels)).unwrap();
    let (found, unmatched) =
        File::parse(&text).unwrap().resolve(Path::new(""), &device(), &kernels).unwrap();
    assert_eq!(
        (found.parameters, found.kernels, unmatched),
        (expected.parameters, expected.kernels, vec![])
    );
}

#[rstest]
#[case::bom(format!("\u{feff}{VERSION_1}").into())]
#[case::crlf(VERSION_1.replace('\n', "\r\n").into())]
#[case::utf16(format!("\u{feff}{VERSION_1}").encode_utf16().flat_map(u16::to_le_bytes).collect())]
#[case::whole_numbers(VERSION_1.replace(".0,", ",").into())]
fn it_reads_the_same_as_an_editor_saves_it(#[case] bytes: Vec<u8>) {
    let (found, (expected, _)) = (find_named(&bytes).unwrap().unwrap(), resolve(&kernels()));
    assert_eq!((found.parameters, found.kernels), (expected.parameters, expected.kernels));
}

#[rstest]
#[case::empty("".into(), "it is damaged")]
#[case::cut_short(VERSION_1[..900].into(), "it is damaged")]
#[case::no_kernels(VERSION_1.replace("\"kernels\"", "\"kernel\""), "missing field `kernels`")]
#[case::zero(VERSION_1.replace("21.5", "0"), "`bytes_per_cycle` is 0.0, but must be from 1e-6")]
#[case::negative(VERSION_1.replace("1.25", "-1.25"), "`start` is -1.25")]
#[case::huge(VERSION_1.replace("21.5", "1e300"), "`bytes_per_cycle` is 1e300")]
#[case::later(VERSION_1.replace("\"version\": 1", "\"version\": 99"), "it has version 99")]
#[case::timings(VERSION_1.replace("profile", "timings"), "its `format` is \"groupmm timings\"")]
#[case::other_name(VERSION_1.replace("Fake", "Real"), "for \"Real GPU\" (sm80, 4 SMs), but")]
#[case::other_size(VERSION_1.replace("\"sms\": 4", "\"sms\": 8"), "8 SMs), but the device is")]
fn one_that_cannot_be_used_is_refused_with_the_cause(#[case] text: String, #[case] cause: &str) {
    let error = find_named(text.as_bytes()).unwrap_err().to_string();
    assert!(error.contains("fake-gpu-sm80-4.json") && error.contains(cause), "{error}");
}

#[rstest]
#[case::missing("/nowhere/profile.json", "No such file")]
#[case::endless("/dev/zero", "regular files")]
fn so_is_a_path_that_has_none(#[case] path: &str, #[case] cause: &str) {
    let error = find(&device(), &kernels(), &ProfileSetting::Named(path.into())).unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
}
