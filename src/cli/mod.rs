//! The `groupmm` command. It is part of the library so that the Python wheel can carry it too.

mod bench;
mod check;
mod files;
mod listings;
mod run;
mod stress;
mod timing;
mod tune;
mod workloads;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub use listings::devices_json;

use crate::host::TryGrow;

/// Grouped GEMM: many matrix products of different sizes in one launch.
///
/// GROUPMM_BACKEND picks the device, GROUPMM_KERNEL forces a kernel, GROUPMM_PROFILE names a profile
/// or `none`, and GROUPMM_LOG=debug shows each choice.
#[derive(Parser)]
#[command(name = "groupmm", bin_name = "groupmm", version)]
struct Arguments {
    /// Print one JSON value instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List each backend's devices, or why it has none
    Devices,
    /// List every kernel of this build
    Kernels,
    /// Multiply the tensors of a safetensors file
    Run(run::Arguments),
    /// Run the conformance suite on the device at hand
    Check(check::Arguments),
    /// Check and then time grouped GEMMs
    Bench(bench::Arguments),
    /// Time the kernels on the GPU at hand, and write a profile by which they are then chosen
    Tune(tune::Arguments),
}

/// What a command prints, in both formats.
struct Outcome {
    text: String,
    json: serde_json::Value,
    succeeded: bool,
}

impl Outcome {
    fn success(text: String, json: serde_json::Value) -> Self {
        Self { text, json, succeeded: true }
    }
}

/// Left-aligned columns.
fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A progress bar on stderr, which shows only if that is a terminal.
fn progress(length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}");
    ProgressBar::new(length as u64)
        .with_style(style.expect("it is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Fails unless the host has memory to parse this much JSON. The parser would abort instead.
fn ensure_room_to_parse(json_bytes: usize) -> crate::Result<()> {
    const MOST_GROWTH: usize = 32;
    let mut room = Vec::<u8>::new();
    room.make_room(json_bytes.saturating_mul(MOST_GROWTH))?;
    std::hint::black_box(room);
    Ok(())
}

fn execute(arguments: Arguments) -> anyhow::Result<bool> {
    crate::settings::backend()?;
    let outcome = match arguments.command {
        Command::Devices => listings::devices(),
        Command::Kernels => listings::kernels(),
        Command::Run(arguments) => run::run(&arguments)?,
        Command::Check(arguments) => check::check(&arguments)?,
        Command::Bench(arguments) => bench::bench(&arguments)?,
        Command::Tune(arguments) => tune::tune(&arguments)?,
    };
    let report = if arguments.json { format!("{:#}", outcome.json) } else { outcome.text };
    match writeln!(io::stdout(), "{report}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(outcome.succeeded),
    }
}

/// Runs a command line, whose first word is the program, and returns the exit status.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    match Arguments::try_parse_from(words).map(execute) {
        Ok(Ok(succeeded)) => (!succeeded).into(),
        Ok(Err(error)) => {
            eprintln!("error: {error:#}");
            1
        }
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code() as u8
        }
    }
}
