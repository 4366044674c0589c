//! `ci/with-emulator.sh`, and the library as a program loads it.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

use crate::support::compile_hip;

/// A folder outside the repository, with a link to the script.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/with-emulator.sh");
        symlink(script, folder.path().join("link")).unwrap();
        Self(folder)
    }

    /// The exit status, stdout and stderr.
    fn run(&self, variables: &[(&str, &str)], arguments: &[&str]) -> (i32, String, String) {
        let mut command = Command::new(self.0.path().join("link"));
        command.current_dir(&self.0).env_remove("RUSTFLAGS").envs(variables.iter().copied());
        let output = command.args(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }
}

#[test]
fn the_script_is_transparent() {
    let shell = r#"printf '%s|' "$@" "${RUSTFLAGS-unset}"; test -L link && exit 42"#;
    let (status, stdout, _) =
        Folder::new().run(&[], &["gfx942", "sh", "-c", shell, "sh", "a b", ""]);
    assert_eq!((status, &*stdout), (42, "a b||unset|"));
}

#[test]
fn the_script_explains_misuse() {
    let folder = Folder::new();
    for arguments in [
        &["gfx942"][..],
        &["cargo", "test"],
        &["--hip=5", "gfx942", "true"],
        &["--hip=7", "gfx942,gfx950", "true"],
    ] {
        let (status, stdout, stderr) = folder.run(&[], arguments);
        assert!(status == 2 && stdout.is_empty() && stderr.starts_with("usage:"), "{stderr}");
    }
    let nowhere =
        ["GROUPMM_EMULATOR_LLVM", "GROUPMM_TOOLCHAIN_DIR", "ROCM_PATH"].map(|name| (name, "."));
    let (status, _, stderr) = folder.run(&nowhere, &["gfx942", "true"]);
    assert!(status == 1 && stderr.contains("ci/fetch-toolchain.sh hip"), "{stderr}");
}

#[test]
fn a_program_sees_the_devices_that_were_asked_for() {
    let folder = Folder::new();
    let object = compile_hip(include_str!("program.hip"), &["-fPIC"]);
    fs::write(folder.0.path().join("program.o"), object).unwrap();
    let (status, _, stderr) = folder.run(&[], &["gfx942", "cc", "program.o", "-lamdhip64"]);
    assert_eq!(status, 0, "{stderr}");

    let (_, stdout, _) = folder.run(&[], &["gfx942", "./a.out"]);
    let device = "groupmm interpreter (gfx942), gfx942:sramecc+:xnack-, 4 CUs, 64 KiB: status 0";
    assert_eq!(stdout, format!("70000000\n{device}, sum 1170\n{device}, sum 1178\n"));

    let variables = [
        ("HIP_VISIBLE_DEVICES", "2,1"),
        ("GROUPMM_EMULATOR_CUS", "96"),
        ("GROUPMM_EMULATOR_VERSION", "60342134"),
    ];
    let (_, stdout, _) = folder.run(&variables, &["gfx90a,gfx1100,gfx950", "./a.out"]);
    let expected = [
        "60342134",
        "groupmm interpreter (gfx950), gfx950:sramecc+:xnack-, 96 CUs, 160 KiB: status 0, sum 1170",
        "groupmm interpreter (gfx1100), gfx1100, 96 CUs, 64 KiB: status 209, sum 0",
    ];
    assert_eq!(stdout.lines().collect::<Vec<_>>(), expected);

    let (status, ..) = folder.run(&[("HIP_VISIBLE_DEVICES", "")], &["gfx942", "./a.out"]);
    assert_eq!(status, 100, "hipErrorNoDevice");
}
