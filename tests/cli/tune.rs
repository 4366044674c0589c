//! `groupmm tune`, and the profiles that it writes. The interpreter's times mean nothing, so the
//! fitter has unit tests of its own.

use std::fs;

use rstest::rstest;
use serde_json::Value;

use crate::amd::{ON_AMD, emulating};
use crate::support::{Folder, RUN, folder};

#[rstest]
#[case::cpu(&["tune"], "there is no GPU to tune")]
#[case::no_timings(&["tune", "--from-timings", "missing"], "missing: No such file")]
#[case::a_profile(&["tune", "--from-timings", "profile"], "not \"groupmm timings\"")]
#[case::ignored_flag(&["tune", "--from-timings", "profile", "--seed", "1"], "cannot be used with")]
#[case::quick_is_never_the_usual_one(&["tune", "--quick"], "--output")]
fn tune_refuses(folder: Folder, #[case] arguments: &[&str], #[case] cause: &str) {
    folder.write("profile", include_str!("../profile-v1.json"));
    folder.fails(arguments, &[("GROUPMM_BACKEND", "cpu")], cause);
}

#[test]
#[ignore = "it needs the AMD kernels"]
fn a_profile_for_gfx942_is_fitted_and_then_used_or_refused() {
    let folder = emulating("gfx942");
    let home = folder.path("home");
    let run = |arguments: &[&str], profile: &str| {
        let home = ("XDG_CONFIG_HOME", home.to_str().unwrap());
        folder
            .run(arguments, &[ON_AMD, home, ("GROUPMM_PROFILE", profile), ("GROUPMM_LOG", "debug")])
    };
    let report = |arguments: &str, profile| {
        let (succeeded, stdout, stderr) =
            run(&Vec::from_iter(arguments.split(' ').chain(["--json"])), profile);
        assert!(succeeded, "{stdout}{stderr}");
        serde_json::from_str::<Value>(&stdout).unwrap()
    };

    // A damaged profile does not stand in the way of a new one.
    folder.write("damaged", "{");
    let tuned = report(
        "tune --quick --problems 14 --seconds 3000 --save-timings times -o first",
        "damaged",
    );
    assert_eq!((&tuned["problems"], &tuned["written"]), (&14.into(), &true.into()));
    let usual = home.join("groupmm/profiles");
    fs::create_dir_all(&usual).unwrap();
    let again = report("tune --from-timings times -o home/groupmm/profiles", "");
    let path = folder.path(again["profile"].as_str().unwrap());
    assert_eq!(fs::read(&path).unwrap(), folder.read("first"));
    assert_eq!(
        report("tune --from-timings times --evaluate", "first")["held_out"],
        tuned["held_out"]
    );
    folder.fails(&["tune", "--from-timings", "times", "-o", "times"], &[], "would lose them");

    let log = |profile, succeeds| {
        let (succeeded, _, stderr) = run(&RUN, profile);
        assert_eq!(succeeded, succeeds, "{stderr}");
        stderr
    };
    assert!(log("", true).contains(&format!("follow the profile {}", path.display())));
    assert!(log("first", true).contains("follow the profile first"));
    assert!(!log("none", true).contains("profile"));
    assert!(log("damaged", false).contains("GROUPMM_PROFILE names damaged: it is damaged"));
    assert_eq!(report("devices", "first")[1]["devices"][0]["profile"], "first");

    let text = String::from_utf8(folder.read("first")).unwrap();
    fs::write(&path, text.replacen("persistent 16-bit", "former 16-bit", 1)).unwrap();
    let stale = log("", true);
    assert!(stale.contains("from a build with other kernels") && stale.contains("follow the"));
    fs::write(&path, include_str!("../profile-v1.json")).unwrap();
    let foreign = log("", true);
    assert!(foreign.contains("is not used: it is for \"Fake GPU\"") && !foreign.contains("follow"));
}
