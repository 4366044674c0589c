//! The command, as a user runs it.
#![cfg(all(feature = "cli", target_os = "linux"))]

mod amd;
mod support;
mod tune;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use rstest::rstest;
use safetensors::Dtype;
use serde_json::{Value, json};

use support::{Entry, Folder, RUN, file, file_with, folder};

const A: Entry = ("a", Dtype::F32, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
const B: Entry = ("b", Dtype::F32, &[2, 2, 1], &[1.0, 1.0, 10.0, 0.0]);
const BATCH: Entry = ("a", Dtype::F32, &[2, 1, 2], &[1.0, 2.0, 3.0, 4.0]);
const NO_ROWS: Entry = ("a", Dtype::F32, &[0, 2], &[]);
const OFFS: Entry = ("offs", Dtype::I32, &[2], &[1.0, 3.0]);
const SIZES: Entry = ("sizes", Dtype::I64, &[2], &[1.0, 1.0]);

#[rstest]
#[case::offs(&[A, B, OFFS], &[3.0, 30.0, 50.0])]
#[case::sizes_and_bias(&[A, B, SIZES, ("bias", Dtype::F32, &[2, 1], &[0.5, 1.0])], &[3.5, 31.0, 0.0])]
#[case::batch(&[BATCH, B], &[3.0, 30.0])]
#[case::no_rows(&[NO_ROWS, B, ("offs", Dtype::I32, &[2], &[0.0, 0.0])], &[])]
fn run_multiplies(folder: Folder, #[case] entries: &[Entry<'_>], #[case] expected: &[f32]) {
    folder.write("in", file(entries));
    assert!(folder.json(&RUN)["kernel"].as_str().unwrap().contains("f32"));
    assert_eq!(folder.result("out"), expected);
}

#[rstest]
#[case::missing(None, "in: it cannot be read: No such file")]
#[case::empty(Some(vec![]), "cut short")]
#[case::cut(Some(file(&[A, B, OFFS]).split_last().unwrap().1.into()), "cut short")]
#[case::pickle(Some(b"PK\x03\x04 and the rest of an archive".into()), "not in safetensors format")]
#[case::no_b(Some(file(&[A, OFFS])), "no tensor `b`")]
#[case::misnamed(Some(file(&[A, B, ("offsets", OFFS.1, OFFS.2, OFFS.3)])), "a tensor \"offsets\"")]
#[case::spare(Some(file(&[A, B, OFFS, ("Bias", Dtype::F32, &[2, 1], &[1.0; 2])])), "a tensor \"Bias\"")]
#[case::misspelt(Some(file(&[A, B, OFFS, ("bais", Dtype::F32, &[2, 1], &[1.0; 2])])), "a tensor \"bais\"")]
#[case::option(Some(file(&[A, B, OFFS, ("scale_a", Dtype::F32, &[1], &[2.0])])), "a tensor \"scale_a\"")]
#[case::both(Some(file(&[A, B, OFFS, SIZES])), "both `offs` and `sizes`")]
#[case::f64(Some(file(&[("a", Dtype::F64, A.2, A.3), B, OFFS])), "`a` is F64")]
#[case::mismatched_k(Some(file(&[("a", A.1, &[2, 3], A.3), B, SIZES])), "3 columns, but `b` has 2 rows")]
#[case::offsets(Some(file(&[A, B, ("offs", Dtype::I32, &[2], &[1.0, 4.0])])), "`offs[1]` is 4")]
fn a_bad_input_is_named_and_the_old_output_stays(
    folder: Folder,
    #[case] input: Option<Vec<u8>>,
    #[case] cause: &str,
) {
    input.inspect(|bytes| folder.write("in", bytes));
    folder.write("out", "old");
    folder.fails(&RUN, &[], cause);
    assert_eq!(folder.read("out"), b"old");
}

#[rstest]
fn run_takes_what_is_no_argument_and_writes_an_ordinary_file(folder: Folder) {
    let expected = ("expected", Dtype::F32, &[3][..], &[3.0, 30.0, 50.0][..]);
    folder.write("in", file_with(&[A, B, OFFS, expected], &[("format", "pt"), ("dtype", "f32")]));
    folder.json(&RUN);
    assert_eq!(folder.result("out"), [3.0, 30.0, 50.0]);
    let mode = |name| fs::metadata(folder.path(name)).unwrap().permissions().mode();
    assert_eq!(mode("out"), mode("in"));
}

/// On the CPU, with so many MiB of data. The kernels that the program carries do not count.
fn within(mebibytes: usize) -> Folder {
    let script = format!("ulimit -d {}; exec \"$@\"", mebibytes << 10);
    let variables = ["GROUPMM_BACKEND=cpu", "RAYON_NUM_THREADS=1", "MALLOC_ARENA_MAX=1"];
    folder().under(&variables).under(&["sh", "-c", &script, "sh"])
}

#[test]
fn run_holds_its_result_once() {
    let (ones, ends) = ([1.0; 4096], ("offs", Dtype::I32, &[1][..], &[4096.0][..]));
    let input = file(&[("a", A.1, &[4096, 1], &ones), ("b", B.1, &[1, 1, 4096], &ones), ends]);
    let [roomy, cramped] = [100, 50].map(within);
    roomy.write("in", &input);
    roomy.json(&RUN);
    assert!(roomy.result("out") == vec![1.0; 1 << 24]);
    cramped.write("in", &input);
    cramped.fails(&RUN, &[], "the host cannot allocate 67108864 bytes");
}

#[test]
fn json_that_the_host_cannot_hold_is_an_error() {
    let folder = within(50);
    folder.write("w.json", WORKLOADS.replace("3, ", &"0,".repeat(1 << 23)));
    folder.fails(&["bench", "w.json"], &[], "the host cannot allocate");
    folder.write("in", file(&[("a", A.1, &[1; 1 << 22], &[1.0])]));
    folder.fails(&RUN, &[], "the host cannot allocate");
}

#[rstest]
#[case("./in", "is the input")]
#[case(".", "not a regular file")]
#[case("missing/out", "cannot write missing/out")]
fn a_bad_output_is_named_and_leaves_nothing_behind(
    folder: Folder,
    #[case] output: &str,
    #[case] cause: &str,
) {
    folder.write("in", file(&[A, B, OFFS]));
    folder.fails(&["run", "in", "-o", output], &[], cause);
    assert_eq!(folder.read("in"), file(&[A, B, OFFS]));
    assert_eq!(fs::read_dir(folder.path(".")).unwrap().count(), 1);
}

#[rstest]
fn a_replaced_output_keeps_its_link_and_permissions(folder: Folder) {
    let target = folder.path("target");
    folder.write("in", file(&[A, B, OFFS]));
    folder.write("target", "old");
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, folder.path("out")).unwrap();
    folder.json(&RUN);
    assert_eq!(folder.result("target"), [3.0, 30.0, 50.0]);
    assert_eq!(fs::metadata(target).unwrap().permissions().mode() & 0o777, 0o640);
}

#[rstest]
fn variables_pick_the_backend_and_kernel_and_show_the_choice(folder: Folder) {
    folder.write("in", file(&[A, B, OFFS]));
    let cpu = ("GROUPMM_BACKEND", "CPU");
    let (_, stdout, log) =
        folder.run(&RUN, &[cpu, ("GROUPMM_KERNEL", "cpu_f32"), ("GROUPMM_LOG", "groupmm=debug")]);
    assert!(
        stdout.contains("cpu_f32 on cpu") && log.contains("cpu_f32 (forced by name)"),
        "{stdout}{log}"
    );
    assert_eq!(folder.run(&RUN, &[cpu, ("GROUPMM_LOG", "")]).2, "");
    folder.fails(&RUN, &[cpu, ("GROUPMM_KERNEL", "cpu_f16")], "it takes f16 inputs");
    folder.fails(
        &RUN,
        &[("GROUPMM_BACKEND", "Cuda"), ("CUDA_VISIBLE_DEVICES", "")],
        "(CUDA) is unavailable",
    );
    let hidden = [("GROUPMM_BACKEND", "rocm"), ("HIP_VISIBLE_DEVICES", "-1")];
    folder.fails(&RUN, &hidden, "(HIP) is unavailable");
    folder.fails(&["devices"], &[("GROUPMM_BACKEND", "tpu")], "GROUPMM_BACKEND is `tpu`");
}

/// The fake has only a versioned soname, as a real driver does.
#[rstest]
fn a_gpu_that_cannot_be_used_is_reported_and_the_cpu_serves(folder: Folder) {
    folder.fake_driver("libcuda.so.1", &["VERSION=11080"]);
    folder.write("in", file(&[A, B, OFFS]));
    let (succeeded, stdout, stderr) =
        folder.run(&RUN, &[("LD_LIBRARY_PATH", "."), ("GROUPMM_BACKEND", "auto")]);
    let has_kernels = groupmm::kernels()[0].backend == groupmm::BackendKind::Cutlass;
    let cause =
        if has_kernels { "the driver is for CUDA 11.8" } else { "this build has no CUDA kernels" };
    assert!(succeeded && stdout.contains("on cpu") && stderr.contains(cause), "{stdout}{stderr}");
}

#[rstest]
fn listings_describe_every_backend_and_kernel(folder: Folder) {
    let backends = folder.json(&["devices"]);
    for (backend, name) in backends.as_array().unwrap().iter().zip(["cutlass", "ck", "cpu"]) {
        assert_eq!(backend["backend"], name);
        assert_eq!(backend["reason"].is_null(), backend["devices"] != json!([]));
    }
    for kernel in folder.json(&["kernels"]).as_array().unwrap() {
        let [name, architecture] =
            ["name", "architecture"].map(|key| kernel[key].as_str().unwrap());
        // The sm80 (mma.sync) kernels keep that name on every later GPU.
        assert_eq!(kernel["tuned"], name.starts_with(architecture) || name.starts_with("sm80_"));
        // No label claims more than the README's support table does.
        let proof = match kernel["backend"].as_str().unwrap() {
            "ck" => "run on the interpreter",
            "cutlass" if architecture != "sm90" => "only compiled",
            _ => "run on hardware",
        };
        assert!(
            [proof, "only compiled"].contains(&kernel["support"].as_str().unwrap()),
            "{kernel}"
        );
    }
}

#[rstest]
fn a_stress_run_follows_its_seed(folder: Folder) {
    let kinds = |seed| {
        let arguments = ["check", "--quick", "--stress", "0", "--seed", seed, "--json"];
        let (succeeded, stdout, stderr) = folder.run(&arguments, &[("GROUPMM_BACKEND", "cpu")]);
        assert!(succeeded, "{stdout}{stderr}");
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!((&report["rounds"], &report["growth_bytes"]), (&json!(1), &Value::Null));
        report["kinds"].clone()
    };
    assert_eq!(kinds("1"), kinds("1"));
    assert_ne!(kinds("1"), kinds("2"));
    folder.fails(&["check", "--stress", "0"], &[("GROUPMM_KERNEL", "any")], "unset GROUPMM_KERNEL");
}

#[rstest]
fn check_counts_each_outcome_apart(folder: Folder) {
    let arguments = ["check", "odd_k", "bad_device_o", "--json"];
    let (succeeded, stdout, _) = folder.run(&arguments, &[("GROUPMM_BACKEND", "cpu")]);
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert!(succeeded);
    assert_eq!(
        ["passed", "failed", "skipped", "unsupported"].map(|key| &report[key]),
        [4, 0, 15, 11]
    );
    assert!(!folder.run(&arguments, &[("GROUPMM_KERNEL", "nonsense")]).0);
    assert!(!folder.run(&["check", "nonsense"], &[]).0);
    folder.fails(&["check", "odd_k", "--seed", "1"], &[], "--seed");
}

#[rstest]
#[case::all_skipped("", "bad_device_offsets", Some("none of these cases ran"))]
#[case::of_other_work("cpu_sparse_f32", "odd_k", Some("cpu_sparse_f32, which ran nothing"))]
#[case::never_launched("cpu_f32", "mismatched_k", Some("cpu_f32, which ran nothing"))]
#[case::launched("cpu_f32", "odd_k", None)]
#[case::its_own_reference("cpu_sparse_f32", "self_tests", Some("which ran nothing"))]
fn check_fails_if_nothing_ran(
    folder: Folder,
    #[case] kernel: &str,
    #[case] case: &str,
    #[case] cause: Option<&str>,
) {
    let variables = [("GROUPMM_BACKEND", "cpu"), ("GROUPMM_KERNEL", kernel)];
    let (succeeded, stdout, _) = folder.run(&["check", case], &variables);
    assert_eq!(succeeded, cause.is_none(), "{stdout}");
    assert!(stdout.contains(cause.unwrap_or("1 passed")), "{stdout}");
}

const WORKLOADS: &str =
    "[{\"name\": \"tiny\", \"suite\": \"train\",\r\n\"k\": 24, \"n\": 40, \"sizes\": [3, 0, 70]}]";

#[rstest]
#[case::plain(WORKLOADS.into())]
#[case::marked([b"\xef\xbb\xbf", WORKLOADS.as_bytes()].concat())]
#[case::utf_16([0xfeff].into_iter().chain(WORKLOADS.encode_utf16()).flat_map(u16::to_le_bytes).collect())]
fn bench_checks_and_times_each_pass(folder: Folder, #[case] workloads: Vec<u8>) {
    folder.write("w.json", workloads);
    let report = folder.json(&["bench", "w.json"]);
    assert_eq!([0, 1, 2].map(|i| &report["results"][i]["op"]), ["fwd", "dgrad", "wgrad"]);
    let [us, tflops] = ["us", "tflops"].map(|key| report["results"][0][key].as_f64().unwrap());
    assert!((us * tflops * 1e6 - 2.0 * 73.0 * 24.0 * 40.0).abs() < 1.0);
}

#[rstest]
fn bench_times_a_workload_in_its_own_type(folder: Folder) {
    let typed = WORKLOADS.replace("\"suite\": \"train\"", "\"dtype\": \"f32\"");
    folder.write("w.json", typed.replace("\"k\"", "\"comment\": \"a note\", \"_by\": 1, \"k\""));
    assert_eq!(folder.json(&["bench", "w.json", "--dtype", "f32"])["dtype"], "f32");
    folder.fails(&["bench", "w.json", "--dtype", "f16"], &[], "f32, but --dtype is f16");

    folder.write("w.json", format!("{},{}", typed.trim_end_matches(']'), &WORKLOADS[1..]));
    let report = folder.json(&["bench", "w.json"]);
    assert_eq!(report["dtype"], Value::Null);
    for (result, dtype) in report["results"].as_array().unwrap().iter().zip(["f32", "bf16"]) {
        assert!(result["dtype"] == dtype && result["kernel"].as_str().unwrap().contains(dtype));
    }
}

#[rstest]
#[case(&WORKLOADS.replace("suite", "dtype"), "`dtype` is \"train\"")]
#[case(&WORKLOADS.replace("suite", "layout"), "has a key `layout`")]
#[case(&WORKLOADS[..30], "w.json: it is not a JSON list of workloads: EOF")]
#[case(&WORKLOADS.replace("70", "-1"), "`-1`")]
#[case(&WORKLOADS.replace("24", "2147483648"), "the limit is 2^30")]
fn bad_workloads_are_named(folder: Folder, #[case] workloads: &str, #[case] cause: &str) {
    folder.write("w.json", workloads);
    folder.fails(&["bench", "w.json"], &[], cause);
}
