//! A folder in which a test runs the command, and the files that it gives it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rstest::fixture;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub type Entry<'a> = (&'static str, Dtype, &'a [usize], &'a [f32]);

pub const RUN: [&str; 4] = ["run", "in", "-o", "out"];

pub fn file(entries: &[Entry]) -> Vec<u8> {
    file_with(entries, &[])
}

pub fn file_with(entries: &[Entry], metadata: &[(&str, &str)]) -> Vec<u8> {
    let encode = |&(_, dtype, _, values): &Entry| -> Vec<u8> {
        let element = |&value: &f32| match dtype {
            Dtype::I32 => (value as i32).to_le_bytes().to_vec(),
            Dtype::I64 | Dtype::F64 => (value as i64).to_le_bytes().to_vec(),
            Dtype::BF16 => groupmm::bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => groupmm::f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F32 => value.to_le_bytes().to_vec(),
            other => unimplemented!("no test writes {other}"),
        };
        values.iter().flat_map(element).collect()
    };
    let data: Vec<_> = entries.iter().map(encode).collect();
    let view = |(entry, data): (&Entry, _)| {
        (entry.0, TensorView::new(entry.1, entry.2.into(), data).unwrap())
    };
    let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into()));
    let metadata = (metadata.len() > 0).then(|| metadata.collect());
    safetensors::serialize(entries.iter().zip(data.iter().map(Vec::as_slice)).map(view), metadata)
        .unwrap()
}

pub struct Folder {
    root: TempDir,
    /// The words that come before `groupmm`.
    launcher: Vec<String>,
}

#[fixture]
pub fn folder() -> Folder {
    Folder { root: TempDir::new().unwrap(), launcher: Vec::new() }
}

impl Folder {
    /// From now on the command runs under these words too, innermost.
    pub fn under(mut self, words: &[&str]) -> Self {
        self.launcher.extend(words.iter().map(|word| word.to_string()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn fake_driver(&self, name: &str, defines: &[&str]) {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "tests/fakes/driver.c", "-o"]).arg(self.path(name));
        assert!(
            cc.args(defines.iter().map(|define| format!("-D{define}"))).status().unwrap().success()
        );
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Whether it succeeded, its stdout and its stderr.
    pub fn run(&self, arguments: &[&str], variables: &[(&str, &str)]) -> (bool, String, String) {
        let mut command = Command::new("env");
        command.args(&self.launcher).arg(env!("CARGO_BIN_EXE_groupmm"));
        let output = command
            .current_dir(&self.root)
            .args(arguments)
            .envs(variables.to_vec())
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (output.status.success(), stdout, stderr)
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        let (succeeded, stdout, stderr) =
            self.run(&[arguments, &["--json"]].concat(), &[("GROUPMM_LOG", "debug")]);
        assert!(succeeded, "{stdout}{stderr}");
        serde_json::from_str(&stdout).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, arguments: &[&str], variables: &[(&str, &str)], cause: &str) {
        let (succeeded, stdout, stderr) = self.run(arguments, variables);
        assert!(!succeeded && stdout.is_empty() && stderr.contains(cause), "{stdout}{stderr}");
    }

    pub fn result(&self, name: &str) -> Vec<f32> {
        let bytes = self.read(name);
        let out = SafeTensors::deserialize(&bytes).unwrap().tensor("out").unwrap();
        out.data().chunks(4).map(bytemuck::pod_read_unaligned).collect()
    }
}
