//! Which code the build makes of a CUDA source file, given its `// build:` line.

#[path = "../build/gencode.rs"]
mod gencode;
#[path = "../build/needs.rs"]
mod needs;

use needs::Needs;
use rstest::rstest;

const ALL: &[u32] = &[80, 90, 100, 120];
const ANY_LATER: u32 = u32::MAX;

fn code_for(line: &str, architectures: &[u32], has_stand_in: bool) -> Vec<gencode::Code> {
    let architectures = &architectures.iter().copied().collect();
    let needs = Needs::parse(&format!("// A family.\n// build: {line}\n")).unwrap();
    gencode::Build { architectures, has_families: true, has_stand_in }.code_for(&needs)
}

#[rstest]
#[case("slow", ALL, &[(80, 89), (90, 99), (100, 119), (120, ANY_LATER)])]
#[case("unused=100..119", ALL, &[(80, 89), (90, 99), (120, ANY_LATER)])]
#[case("unused=100..119", &[100], &[(100, ANY_LATER)])]
#[case("unused=120..", ALL, &[(80, 89), (90, 99), (100, 119)])]
#[case("target=sm90a registers=168", ALL, &[(90, 90)])]
#[case("target=sm90a", &[80, 100], &[])]
#[case("target=sm100", ALL, &[(100, 109)])]
#[case("target=sm100", &[101, 103], &[(103, 109)])]
fn a_file_is_built_for_the_devices_that_may_use_it(
    #[case] line: &str,
    #[case] architectures: &[u32],
    #[case] devices: &[(u32, u32)],
) {
    let codes = code_for(line, architectures, false);
    assert_eq!(Vec::from_iter(codes.iter().map(|code| (code.first, code.last))), devices);
}

#[test]
fn ptx_is_kept_only_for_a_major_version_that_has_no_machine_code() {
    assert_eq!(
        Vec::from_iter(code_for("", ALL, false).iter().map(gencode::Code::flag)),
        [
            "-gencode=arch=compute_80,code=[sm_80]",
            "-gencode=arch=compute_90,code=[sm_90]",
            "-gencode=arch=compute_100,code=[sm_100,compute_100]",
            "-gencode=arch=compute_120,code=[sm_120,compute_120]",
        ]
    );
}

#[test]
fn the_stand_in_is_built_for_hopper() {
    assert_eq!(code_for("target=sm100", &[90], true), code_for("target=sm90a", &[90], false));
}

#[rstest]
fn a_word_that_the_build_does_not_know_is_refused(
    #[values("fast", "target=sm90", "registers=many", "unused=90")] word: &str,
) {
    assert!(Needs::parse(&format!("// build: slow {word}")).unwrap_err().contains(word));
}
