//! The build's cache of compiled objects, which builds on several machines may share.
#![cfg(unix)]

#[allow(dead_code)]
#[path = "../build/needs.rs"]
mod needs;
#[allow(dead_code)]
#[path = "../build/objects.rs"]
mod objects;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

thread_local! {
    static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap();
}

fn cache_folder() -> PathBuf {
    FOLDER.with(|folder| folder.path().into())
}
use cache_folder as out_dir;

/// What the cache holds after this script has stood in for the linker. Its output is `$2`.
fn link(script: &str) -> String {
    let mut linker = Command::new("sh");
    linker.args(["-ec", script, "sh"]);
    fs::read_to_string(objects::link(linker, &[], &[]).unwrap().path).unwrap()
}

#[test]
fn an_object_is_made_once() {
    assert_eq!([link("printf first > $2"), link("false")], ["first"; 2]);
}

#[test]
fn an_object_that_another_build_finishes_meanwhile_is_not_replaced() {
    assert_eq!(link("printf ours > $2; printf theirs > ${2%/*/*}/${2##*/}"), "theirs");
}
