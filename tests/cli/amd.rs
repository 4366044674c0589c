//! The AMD backend, on the interpreter. Those that need its kernels are ignored unless asked for:
//! `ci/test.sh` builds all of them and asks.
#![allow(unsafe_code)]

use std::env;
use std::process::Command;

use groupmm::conformance::CASES;
use groupmm::{BackendKind, Device};
use rstest::rstest;
use safetensors::Dtype;
use serde_json::Value;

use crate::support::{Folder, RUN, file, folder};
use crate::{A, B, OFFS};

const WITH_EMULATOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/ci/with-emulator.sh");
const KFD_TOPOLOGY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/ci/kfd-topology.sh");
const TWO_RUNTIMES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fakes/two_runtimes.c");
/// For `prepared_by`. It makes an empty library of PyTorch's, which is linked to the interpreter.
const LINK_PYTORCH: &str = "cc -shared -xc /dev/null -xnone \
                            -Wl,--no-as-needed,-rpath,$(dirname $hip) $hip -o libc10_hip.so";
pub const ON_AMD: (&str, &str) = ("GROUPMM_BACKEND", "ck");

/// A runtime that has no call but the one for its version.
fn fake_runtime(folder: &Folder, name: &str, version: &str) {
    folder.fake_driver(
        name,
        &["cuDriverGetVersion=hipRuntimeGetVersion", &format!("VERSION={version}")],
    );
}

/// With an input for `RUN`.
pub fn emulating(devices: &str) -> Folder {
    let folder = folder().under(&[WITH_EMULATOR, devices]);
    folder.write("in", file(&[A, B, OFFS]));
    folder
}

/// `setup` runs just before the command, and finds the interpreter's library in `$hip`.
fn prepared_by(setup: &str) -> Folder {
    let script = format!("hip=${{LD_LIBRARY_PATH%%:*}}/libamdhip64.so.7; {setup}; exec \"$@\"");
    emulating("gfx942").under(&["sh", "-ec", &script, "sh"])
}

fn report(folder: &Folder, arguments: &[&str], variables: &[(&str, &str)]) -> Value {
    let (succeeded, stdout, stderr) = folder.run(&[arguments, &["--json"]].concat(), variables);
    let report: Value = serde_json::from_str(&stdout).expect(&stderr);
    let results = report["results"].as_array().into_iter().flatten();
    let failures: Vec<_> = results.filter(|result| result["status"] == "failed").collect();
    assert!(succeeded, "{failures:#?}{stderr}");
    report
}

#[rstest]
#[case::gfx90a("gfx90a", 65)]
#[case::gfx942("gfx942", 75)]
#[case::gfx950("gfx950", 71)]
#[ignore = "it needs the AMD kernels"]
fn the_conformance_suite_passes_and_reaches_every_kernel(
    #[case] architecture: &str,
    #[case] count: usize,
) {
    let report = report(&emulating(architecture), &["check", "--quick"], &[ON_AMD]);
    assert_eq!(report["skipped"], 0);
    let passes = |kernel: &str| {
        let results = report["results"].as_array().unwrap().iter();
        results.filter(|result| result["kernel"] == kernel && result["status"] == "passed").count()
    };
    assert_eq!(passes("auto"), CASES.len());
    let mut kernels = groupmm::kernels();
    kernels.retain(|kernel| kernel.architecture == architecture);
    assert_eq!(kernels.len(), count);
    for kernel in kernels {
        let passes = passes(&kernel.name);
        // The suite has fewer cases for FP8, and for auxiliary, block-sparse and slot kernels.
        let has_fewer =
            ["e4m3", "aux_", "sparse", "slots"].iter().any(|kind| kernel.name.contains(kind));
        // A slot GEMM in FP8 serves only the cases that have an FP8 layer.
        let is_for_fp8_layers = ["e4m3", "slots"].iter().all(|kind| kernel.name.contains(kind));
        let fewest = match (is_for_fp8_layers, has_fewer) {
            (true, _) => 8,
            (_, true) => 12,
            _ => 16,
        };
        assert!(passes >= fewest, "{} ran only {passes} cases", kernel.name);
    }
}

/// With more compute units than by default, split-K has more splits, and the prefix sums more CTAs.
#[test]
#[ignore = "it needs the AMD kernels"]
fn a_stress_run_passes_on_a_wider_device() {
    let variables = [ON_AMD, ("GROUPMM_EMULATOR_CUS", "24")];
    let stress = ["check", "--quick", "--stress", "40", "--seed", "1"];
    let report_of = |arguments| report(&emulating("gfx942"), arguments, &variables);
    let tally = report_of(&stress[..]);
    assert!(["from_graphs", "with_bad_offsets"].iter().all(|kind| tally[kind].as_u64() > Some(0)));
    assert_eq!(report_of(&["check", "--quick", "long_weight"])["failed"], 0);
}

/// Those cases accumulate too, so a tile that is computed twice fails as one that is left out does.
/// Under HIP 6, the 76 compute units are taken for two XCDs.
#[rstest]
#[case("5", "1", "70000000")]
#[case("7", "3", "70000000")]
#[case("4", "8", "70000000")]
#[case("24", "6", "70000000")]
#[case("76", "1", "60400000")]
#[ignore = "it needs the AMD kernels"]
fn each_tile_is_computed_once_whatever_the_xcds(
    #[case] compute_units: &str,
    #[case] xcds: &str,
    #[case] version: &str,
) {
    for (kernel, cases) in [
        ("gfx942_bf16_rr_32x128x64_padded", ["many_groups", "random_problems"]),
        ("gfx942_bf16_sparse_256", ["sparse_epilogues", "sparse_long_and_wide"]),
    ] {
        let variables = [
            ON_AMD,
            ("GROUPMM_KERNEL", kernel),
            ("GROUPMM_EMULATOR_CUS", compute_units),
            ("GROUPMM_EMULATOR_XCDS", xcds),
            ("GROUPMM_EMULATOR_VERSION", version),
        ];
        let arguments = [["check", "--quick"], cases].concat();
        assert!(report(&emulating("gfx942"), &arguments, &variables)["passed"].as_u64() >= Some(2));
    }
}

/// Without `--quick`, each kernel has a thread, and they all load and test theirs at once.
#[test]
#[ignore = "it needs the AMD kernels"]
fn first_calls_may_come_from_many_threads() {
    let report = report(&emulating("gfx942"), &["check", "short_tour"], &[ON_AMD]);
    assert!(report["passed"].as_u64().unwrap() > 20, "{report}");
}

/// The accumulators are exact, and need more bits than the type has.
#[rstest]
#[case::gfx90a("gfx90a")]
#[case::gfx942("gfx942")]
#[case::gfx950("gfx950")]
#[ignore = "it needs the AMD kernels"]
fn run_writes_the_same_bits_as_the_cpu(
    #[case] architecture: &str,
    #[values(Dtype::BF16, Dtype::F16)] dtype: Dtype,
) {
    let folder = emulating(architecture);
    let values = |len: usize| Vec::from_iter((0..len).map(|i| (i * i % 23) as f32 - 7.0));
    let (a, b) = (values(300 * 192), values(3 * 192 * 136));
    let offs = ("offs", Dtype::I32, &[3][..], &[170.0, 170.0, 290.0][..]);
    folder.write(
        "in",
        file(&[("a", dtype, &[300, 192], &a), ("b", dtype, &[3, 192, 136], &b), offs]),
    );
    let kernel = report(&folder, &RUN, &[ON_AMD])["kernel"].clone();
    assert!(kernel.as_str().unwrap().starts_with(architecture), "{kernel}");
    report(&folder, &["run", "in", "-o", "cpu"], &[("GROUPMM_BACKEND", "cpu")]);
    assert!(folder.read("out") == folder.read("cpu"));
}

/// It runs again under the interpreter, where it can ask HIP itself.
#[test]
#[ignore = "it needs the AMD kernels"]
fn a_device_that_is_not_current_serves_and_the_current_one_stays() {
    if env::var_os("GROUPMM_EMULATOR_DEVICES").is_none() {
        let mut again = Command::new(WITH_EMULATOR);
        again.arg("gfx90a,gfx950,gfx942").arg(env::current_exe().unwrap());
        let output = again.args(["--ignored", "a_device_that_is_not_current"]).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        return assert!(printed.contains("ok. 1 passed"), "{printed}");
    }
    // SAFETY: the interpreter's initialisers ask nothing, and these are the types of its calls.
    let (set_device, get_device) = unsafe {
        let hip = Box::leak(Box::new(libloading::Library::new("libamdhip64.so.7").unwrap()));
        let set = hip.get::<extern "C" fn(i32) -> i32>("hipSetDevice").unwrap();
        (set, hip.get::<extern "C" fn(&mut i32) -> i32>("hipGetDevice").unwrap())
    };
    assert_eq!(set_device(2), 0);
    let device = Device::new(BackendKind::Ck, 1).unwrap();
    assert_eq!(device.architecture(), "gfx950");
    let wanted = ["first_call_under_capture", "new_thread", "bad_device_offsets"];
    for case in CASES.iter().filter(|case| wanted.contains(&case.name)) {
        assert_eq!(case.run(device, true)[0].verdict, Ok(()), "{}", case.name);
        let mut current = -1;
        assert_eq!((get_device(&mut current), current), (0, 2), "{}", case.name);
    }
}

#[test]
#[ignore = "it needs the AMD kernels"]
fn devices_follow_hip_visible_devices() {
    let folder = emulating("gfx90a,gfx942,gfx950");
    let backends = report(&folder, &["devices"], &[("HIP_VISIBLE_DEVICES", "2,0")]);
    let devices = backends[1]["devices"].as_array().unwrap();
    assert_eq!(Vec::from_iter(devices.iter().map(|d| &d["architecture"])), ["gfx950", "gfx90a"]);
    folder.fails(&RUN, &[ON_AMD, ("HIP_VISIBLE_DEVICES", "-1")], "check HIP_VISIBLE_DEVICES");
}

#[test]
#[ignore = "it needs the AMD kernels"]
fn an_unknown_architecture_is_named_and_another_device_serves() {
    let message = "gfx1100); of AMD's GPUs, groupmm supports only gfx90a, gfx942, gfx950";
    emulating("gfx1100").fails(&RUN, &[ON_AMD], message);
    assert_eq!(report(&emulating("gfx1100,gfx942"), &RUN, &[ON_AMD])["device"], "hip:1");
}

#[test]
#[ignore = "it needs the AMD kernels"]
fn amd_serves_beside_an_nvidia_driver_that_cannot() {
    let folder = prepared_by("LD_LIBRARY_PATH=$LD_LIBRARY_PATH:.");
    folder.fake_driver("libcuda.so.1", &["VERSION=11080"]);
    let (_, stdout, stderr) = folder.run(&RUN, &[("GROUPMM_BACKEND", "auto")]);
    assert!(stdout.contains("on hip:0") && stderr.contains("(CUDA)"), "{stdout}{stderr}");
}

#[rstest]
#[case::only_version_7("ln -s $hip libamdhip64.so.7; LD_LIBRARY_PATH=.")]
#[case::only_version_6(
    "ln -s $hip libamdhip64.so.6; LD_LIBRARY_PATH=.; export GROUPMM_EMULATOR_VERSION=60140091"
)]
#[case::under_rocm_path(
    "mkdir lib; ln -s $hip lib/libamdhip64.so.7; export LD_LIBRARY_PATH= ROCM_PATH=."
)]
#[ignore = "it needs the AMD kernels"]
fn a_versioned_runtime_is_found(#[case] setup: &str) {
    let folder = prepared_by(setup);
    report(&folder, &RUN, &[ON_AMD, ("ROCM_PATH", "/nonexistent")]);
    assert_eq!(folder.result("out"), [3.0, 30.0, 50.0]);
}

#[test]
#[ignore = "it needs the AMD kernels"]
fn the_runtime_that_the_process_has_wins() {
    let folder = prepared_by(
        "cp $hip libamdhip64-1a2b.so; export LD_PRELOAD=./libamdhip64-1a2b.so LD_LIBRARY_PATH=.",
    );
    fake_runtime(&folder, "libamdhip64.so", "50700000");
    report(&folder, &RUN, &[ON_AMD]);
    assert_eq!(folder.result("out"), [3.0, 30.0, 50.0]);

    // Even over a better one.
    let folder = prepared_by("export LD_PRELOAD=./libamdhip64-1a2b.so");
    fake_runtime(&folder, "libamdhip64-1a2b.so", "50700000");
    folder.fails(&RUN, &[ON_AMD], "the runtime is HIP 5.7");
}

/// Only the interpreter can run anything.
#[rstest]
#[case::the_first("$hip ./libamdhip64-1a2b.so")]
#[case::that_of_pytorch("./libamdhip64-1a2b.so ./libc10_hip.so ./libamdhip64-3c4d.so")]
#[ignore = "it needs the AMD kernels"]
fn of_several_runtimes_one_is_taken(#[case] loaded: &str) {
    let folder = prepared_by(&format!("{LINK_PYTORCH}; export LD_PRELOAD=\"{loaded}\""));
    for name in ["libamdhip64-1a2b.so", "libamdhip64-3c4d.so"] {
        fake_runtime(&folder, name, "50700000");
    }
    report(&folder, &RUN, &[ON_AMD]);
    assert_eq!(folder.result("out"), [3.0, 30.0, 50.0]);
}

/// The other runtime has another soname, and comes first. If it is global, the loader binds
/// PyTorch's calls to it, whatever PyTorch is linked to.
#[rstest]
#[case::local("RTLD_LOCAL", "hip:0")]
#[case::global("RTLD_GLOBAL", "the runtime is HIP 5.7")]
#[ignore = "it needs the AMD kernels"]
fn the_runtime_that_gets_the_calls_of_pytorch_is_taken(#[case] scope: &str, #[case] shown: &str) {
    let folder = prepared_by(&format!(
        "{LINK_PYTORCH}; cc -shared -fPIC -DSCOPE={scope} {TWO_RUNTIMES} -o load.so; \
         cc -shared -fPIC -DOTHER -Wl,-soname,libamdhip64.so.5 {TWO_RUNTIMES} -o libamdhip64.so.5; \
         export LD_PRELOAD=./load.so"
    ));
    let (_, stdout, stderr) = folder.run(&["devices"], &[]);
    assert!(stdout.contains(shown), "{stdout}{stderr}");
}

#[rstest]
#[case::hip_6("60400000", "gfx950", "HIP 6.4, but this machine's MI350 (gfx950) needs HIP 7.0")]
#[case::hip_7("70000000", "gfx950", "check HIP_VISIBLE_DEVICES")]
#[case::another_gpu("60400000", "gfx942", "check HIP_VISIBLE_DEVICES")]
#[ignore = "it needs the AMD kernels"]
fn a_runtime_that_does_not_know_gfx950_is_named(
    #[case] version: &str,
    #[case] present: &str,
    #[case] cause: &str,
) {
    let folder = prepared_by(&format!("{KFD_TOPOLOGY} {present} .; export HSA_MODEL_TOPOLOGY=."));
    let variables = [ON_AMD, ("GROUPMM_EMULATOR_VERSION", version), ("HIP_VISIBLE_DEVICES", "-1")];
    folder.fails(&RUN, &variables, cause);
}

#[rstest]
#[case::old(
    "libamdhip64.so.5",
    "50731921",
    "HIP 5.7, but the kernels need HIP 6.1 or later; update ROCm"
)]
#[case::lacks_a_symbol(
    "libamdhip64.so.7",
    "70000000",
    "libamdhip64 lacks hipDeviceSynchronize; update"
)]
#[case::absent("libother.so", "70000000", "were not found); install ROCm 6.1 or later")]
#[ignore = "it needs the AMD kernels"]
fn an_unusable_runtime_is_named(#[case] name: &str, #[case] version: &str, #[case] cause: &str) {
    let folder = prepared_by("export LD_LIBRARY_PATH=. ROCM_PATH=.");
    fake_runtime(&folder, name, version);
    folder.fails(&RUN, &[ON_AMD], cause);
}
