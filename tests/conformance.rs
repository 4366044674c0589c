//! The suite of `groupmm check`, on the device that `GROUPMM_BACKEND` picks.
#![cfg(feature = "cli")]

use std::io::Write;
use std::sync::RwLock;

use groupmm::Device;
use groupmm::conformance::{CASES, Context, Shortfall, Spec};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rstest::rstest;

/// Cases that capture graphs or read the device's flag must run alone.
static DEVICE: RwLock<()> = RwLock::new(());

#[test]
fn every_case_with_every_kernel() {
    let _alone = DEVICE.write();
    let (device, mut failures) = (Device::preferred().unwrap(), Vec::new());
    for case in CASES {
        let reports = case.run(device, false);
        if let Err(Shortfall::Skipped(why)) = &reports[0].verdict {
            // Past the test harness's capture, so that a skip is seen.
            writeln!(std::io::stderr(), "skipped {} on {device}: {why}", case.name).unwrap();
        }
        for report in reports {
            if let Err(Shortfall::Failed(what)) = report.verdict {
                failures.push(format!(
                    "{} {:?}: {what}",
                    case.name,
                    report.kernel.map(|k| &k.name)
                ));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Unlike the suite's own random problems, a failure here shrinks to a small one.
#[rstest]
#[case::small(40, 400)]
#[case::several_tiles(600, 12)]
fn random_problems_shrink(#[case] longest: usize, #[case] cases: u32) {
    let _shared = DEVICE.read();
    let context = Context::new(Device::preferred().unwrap(), None, true);
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    };
    let problems = (prop::collection::vec(0..longest, 0..5), 0..longest, 0..longest, any::<u64>());
    let outcome = TestRunner::new(config).run(&problems, |(sizes, n, k, seed)| {
        prop_assert_eq!(context.check([Spec::random(&sizes, n, k, seed)]), Ok(()));
        Ok(())
    });
    outcome.unwrap();
}
