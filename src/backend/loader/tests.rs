//! Loading, probing and the self-test, against the fakes in `tests/fakes`.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Barrier;
use std::{fs, io, thread};

use rstest::rstest;
use tempfile::{NamedTempFile, TempDir};

use crate::backend::cutlass;
use crate::backend::shim::Shim;
use crate::settings::ProfileSetting;
use crate::{
    BackendKind, Device, Error, Groups, Options, Product, Stream, Tensor, TensorMut, device,
};

fn compile(fake: &str, defines: &[&str], folder: &TempDir) -> PathBuf {
    let library = folder.path().join(format!("lib{fake}.so.1"));
    let mut cc = Command::new("cc");
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-shared", "-fPIC", "-O1", "-Iinclude"]);
    cc.args(defines.iter().map(|define| format!("-D{define}")));
    cc.arg(format!("tests/fakes/{fake}.c")).args(["-lm", "-o"]).arg(&library);
    assert!(cc.status().unwrap().success());
    library
}

fn image(defines: &[&str]) -> Vec<u8> {
    fs::read(compile("shim", defines, &TempDir::new().unwrap())).unwrap()
}

fn load(image: &[u8]) -> Result<Shim, String> {
    Shim::load(BackendKind::Cutlass, None, "fake.so", image)
}

/// The fake shim's devices, under a fake driver.
fn probe(shim: &[&str], driver: &[&str]) -> Result<Vec<Device>, String> {
    let folder = TempDir::new().unwrap();
    let (shim, driver) =
        (Box::leak(Box::new(load(&image(shim))?)), compile("driver", driver, &folder));
    let probe = cutlass::probe_with(Ok(shim), driver.to_str().unwrap());
    device::register(BackendKind::Cutlass, probe).map_err(|unavailable| unavailable.reason)
}

/// The kernel's name, and the result.
fn multiply(device: Device, options: &Options) -> crate::Result<(&'static str, Vec<f32>)> {
    let mut stream = Stream::new(device)?;
    let (a, b) = (stream.upload(&[1.0f32, 2.0])?, stream.upload(&[3.0f32, 4.0])?);
    let mut out = stream.zeros::<f32>(2)?;
    let (a, b) = (Tensor::new(&a, &[2, 1])?, Tensor::new(&b, &[2, 1, 1])?);
    let product = Product::ragged_rows(a, b, Groups::sizes(&[1, 1]))?;
    let mut plan = product.plan(TensorMut::new(&mut out, &[2, 1])?, options)?;
    plan.run(&mut stream)?;
    Ok((&plan.kernel().name, stream.download(&out)?))
}

fn inode(path: &Path) -> u64 {
    fs::metadata(path).unwrap().ino()
}

#[test]
fn the_cache_file_is_private_and_all_who_race_for_it_get_one_file() {
    let (cache, image, start) = (TempDir::new().unwrap(), vec![7; 1 << 22], Barrier::new(8));
    let race = || {
        start.wait();
        inode(&super::cache_file(cache.path(), "fake.so", &image).unwrap())
    };
    let inodes = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(race)).map(|thread| thread.join().unwrap())
    });
    let path = cache.path().join("fake.so");
    assert_eq!(inodes, [inode(&path); 8]);
    assert_eq!(fs::read_dir(&cache).unwrap().count(), 1);
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o077, 0);
}

#[rstest]
#[case::damaged(image(&[])[..100].into())]
#[case::of_another_build(image(&["DEVICES=2"]))]
fn a_cache_file_that_differs_is_neither_loaded_nor_replaced(#[case] other: Vec<u8>) {
    let (cache, image) = (TempDir::new().unwrap(), image(&[]));
    let path = cache.path().join("fake.so");
    fs::write(&path, &other).unwrap();
    let shim = Shim::load(BackendKind::Cutlass, Some(cache.path()), "fake.so", &image).unwrap();
    assert_eq!(shim.devices().unwrap().len(), 1);
    assert!(fs::read(&path).unwrap() == other);
}

#[test]
fn without_a_writable_cache_each_shim_loads_from_memory_as_itself() {
    for (defines, count) in [("DEVICES=2", 2), ("DEVICES=3", 3)] {
        let cache = Some("/dev/null/cache".as_ref());
        let shim = Shim::load(BackendKind::Cutlass, cache, "fake.so", &image(&[defines])).unwrap();
        assert_eq!(shim.devices().unwrap().len(), count);
    }
}

#[test]
fn a_file_that_is_no_library_is_a_reason() {
    assert!(load(&[7; 4096]).err().unwrap().contains("ELF"));
}

#[rstest]
#[case::no_entry(&["groupmm_shim_entry=other"], &["VERSION=13000"], "groupmm_shim_entry")]
#[case::no_table(&["TABLE=0"], &["VERSION=13000"], "failed to start")]
#[case::unknown_type(&["FOURTH=.outputs=1<<20"], &["VERSION=13000"], "unknown dtype 20")]
#[case::unknown_operation(&["FOURTH=.operation=99"], &["VERSION=13000"], "unknown operation 99")]
#[case::unknown_feature(&["FOURTH=.features=1<<30"], &["VERSION=13000"], "unknown feature")]
#[case::no_format(&["FOURTH=.format_count=0"], &["VERSION=13000"], "fourth takes no format")]
#[case::no_device(&["DEVICES=0"], &["VERSION=13000"], "CUDA_VISIBLE_DEVICES")]
#[case::driver_lacks_a_symbol(&[], &["VERSION=13000", "cuDriverGetVersion=other"], "cuDriverGetVersion")]
#[case::old_driver(&[], &["VERSION=12040"], "CUDA 12.4, but the kernels were built with CUDA 13.0; update")]
fn an_unusable_backend_says_why(
    #[case] shim: &[&str],
    #[case] driver: &[&str],
    #[case] cause: &str,
) {
    let reason = probe(shim, driver).unwrap_err();
    assert!(reason.contains(cause), "{reason}");
}

#[test]
fn a_build_without_kernels_and_a_machine_without_a_driver_are_both_named() {
    let absent =
        cutlass::probe_with(Err(&"no kernels".to_owned()), "libmissing.so.1").err().unwrap();
    assert!(absent.reason.contains("no kernels") && absent.reason.contains("libmissing.so.1"));
    assert!(!absent.hides_a_gpu);
}

#[test]
fn a_later_driver_works() {
    let devices = probe(&["ARCHITECTURE=86"], &["VERSION=14020"]).unwrap();
    assert_eq!((devices[0].name(), devices[0].architecture()), ("Fake GPU", "sm86"));
    assert_eq!(devices[0].usable(), Ok(()));
}

#[test]
fn an_unknown_architecture_is_an_error_with_a_remedy() {
    let device = probe(&["ARCHITECTURE=170"], &["VERSION=13000"]).unwrap()[0];
    let Err(Error::Unavailable(reason)) = multiply(device, &Options::default()) else { panic!() };
    assert!(reason.contains("GROUPMM_CUDA_ARCHS=sm170"), "{reason}");
}

#[rstest]
fn kernels_that_fail_their_test_are_passed_over(#[values(false, true)] inits: bool) {
    let device = probe(&[], &["VERSION=13000"]).unwrap()[0];
    if inits {
        device.init().unwrap();
        assert_eq!([0, 1, 2].map(|index| device.has_disabled(index)), [true, true, false]);
    }
    assert_eq!(multiply(device, &Options::default()), Ok(("right", vec![3.0, 8.0])));
    let forced = Options { kernel: Some("wrong".into()), ..Options::default() };
    let Err(Error::Unsupported(reason)) = multiply(device, &forced) else { panic!() };
    assert!(reason.contains("self-test"), "{reason}");
}

#[rstest]
#[case::none(ProfileSetting::None, false, "right")]
#[case::named(ProfileSetting::Named("tests/profile-v1.json".into()), false, "fourth")]
#[case::batch_invariant(ProfileSetting::Named("tests/profile-v1.json".into()), true, "right")]
fn a_device_keeps_the_first_profile_that_it_can_read(
    #[case] setting: ProfileSetting,
    #[case] batch_invariant: bool,
    #[case] kernel: &str,
) {
    let device = probe(&["FOURTH=.is_tuned=1"], &["VERSION=13000"]).unwrap()[0];
    let (missing, is_named) =
        (|| ProfileSetting::Named("missing".into()), matches!(setting, ProfileSetting::Named(_)));
    assert!(device.settle_profile(missing).is_err());
    assert_eq!(
        [device.settle_profile(|| setting), device.settle_profile(missing)],
        [Ok(()), Ok(())]
    );
    assert_eq!(device.profile().unwrap().is_some(), is_named);
    let options = Options { batch_invariant, ..Options::default() };
    assert_eq!(multiply(device, &options), Ok((kernel, vec![3.0, 8.0])));
}

#[test]
fn a_test_uses_nothing_of_a_context_that_was_destroyed() {
    let device = probe(&["CHANGES_CONTEXT=1"], &["VERSION=13000"]).unwrap()[0];
    assert_eq!((device.init(), device.has_disabled(2)), (Ok(()), false));
}

#[test]
fn a_busy_device_is_no_verdict_on_its_kernels() {
    let device = probe(&["BUSY=1"], &["VERSION=13000"]).unwrap()[0];
    let busy = Error::Runtime("CUDA: the device is busy".into());
    assert_eq!(multiply(device, &Options::default()), Err(busy));
    assert_eq!(multiply(device, &Options::default()), Ok(("right", vec![3.0, 8.0])));
}

#[rstest]
fn init_fails_if_no_kernel_does_all_that_it_claims(
    #[values(
        "SUMS",
        "ALPHA",
        "BIAS",
        "ACCUMULATION",
        "KEPT_TAIL",
        "LISTED_WEIGHTS",
        "LISTED_SHAPES"
    )]
    fault: &str,
) {
    let device = probe(&[&format!("FAULT={fault}")], &["VERSION=13000"]).unwrap()[0];
    let Err(Error::Unavailable(reason)) = device.init() else { panic!("it passed") };
    assert!(reason.ends_with("no other does their work: wrong, failing, right"), "{reason}");
}

#[rstest]
fn init_fails_if_one_kind_of_call_has_no_kernel(
    #[values(
        ".operation=GMM_BIAS_GRADIENT",
        ".formats=&f16",
        ".features=GMM_TAKES_RAGGED_ROWS|GMM_TAKES_SEGMENTS"
    )]
    kind: &str,
) {
    let device = probe(&[&format!("FOURTH={kind}")], &["VERSION=13000"]).unwrap()[0];
    let Err(Error::Unavailable(reason)) = device.init() else { panic!("it passed") };
    assert!(reason.ends_with(": fourth"), "{reason}");
    assert_eq!(multiply(device, &Options::default()), Ok(("right", vec![3.0, 8.0])));
}

#[test]
fn init_does_not_test_a_kernel_that_the_device_has_no_room_for() {
    let device = probe(&["FOURTH=.formats=&f16,.shared_bytes=1"], &["VERSION=13000"]).unwrap()[0];
    assert_eq!((device.init(), device.has_disabled(3)), (Ok(()), false));
}

#[rstest]
fn an_activated_kernel_passes_only_if_it_is_right(
    #[values("NO_FAULT", "GATES", "HIDDEN", "HIDDEN_GRADIENT", "PARTIALS")] fault: &str,
) {
    let defines = ["FOURTH=.operation=GMM_ACTIVATED_GEMM", &format!("FAULT={fault}")];
    let device = probe(&defines, &["VERSION=13000"]).unwrap()[0];
    assert_eq!((device.init(), device.has_disabled(3)), (Ok(()), fault != "NO_FAULT"));
}

#[test]
fn a_forked_child_blames_the_fork_and_not_the_kernel() {
    let device = probe(&[], &["VERSION=13000"]).unwrap()[0];
    let in_the_child = move || match device.may_use(2) {
        Err(Error::Unavailable(reason)) if reason.contains("was forked") => Ok(()),
        _ => Err(io::ErrorKind::Other.into()),
    };
    // SAFETY: the child only allocates, which glibc lets it do.
    let status = unsafe { Command::new("true").pre_exec(in_the_child).status() };
    assert!(status.unwrap().success());
}

#[test]
fn each_disabled_kernel_gets_one_warning() {
    let (device, log) = (probe(&[], &["VERSION=13000"]).unwrap()[0], NamedTempFile::new().unwrap());
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    tracing::subscriber::with_default(subscriber, || {
        (0..2).for_each(|_| assert!(multiply(device, &Options::default()).is_ok()));
    });
    let log = fs::read_to_string(log.path()).unwrap();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("WARN")));
    let [wrong, failing] = warnings[..] else { panic!("{log}") };
    assert!(
        wrong.contains("wrong failed its self-test") && wrong.ends_with("its answer was wrong")
    );
    assert!(
        failing.contains("failing failed its self-test") && failing.ends_with("no kernel image")
    );
}

#[cfg(feature = "cli")]
#[test]
fn the_suite_fails_a_kernel_that_is_disabled() {
    use crate::conformance::{CASES, Shortfall};

    let device = probe(&[], &["VERSION=13000"]).unwrap()[0];
    device.init().unwrap();
    let case = CASES.iter().find(|case| case.name == "mismatched_k").unwrap();
    let verdicts = Vec::from_iter(case.run(device, true).into_iter().map(|report| report.verdict));
    let disabled = || Err(Shortfall::Failed("it failed its self-test".into()));
    assert_eq!(verdicts, [Ok(()), disabled(), disabled(), Ok(())]);

    let (_, verdict) = crate::conformance::stress::run(device, true, Default::default(), |_| {});
    assert_eq!(verdict, Err(Shortfall::Failed("wrong failed its self-test".into())));
}

#[test]
fn statuses_and_missing_entries_become_errors() {
    let device = probe(&[], &["VERSION=13000"]).unwrap()[0];
    let too_large = Stream::new(device).unwrap().zeros::<u8>(1 << 30).unwrap_err();
    assert_eq!(too_large, Error::OutOfMemory("CUDA: out of memory".into()));
    assert_eq!(device.check(), Err(Error::Runtime("the shim lacks take_flag".into())));
}
