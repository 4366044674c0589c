//! A shim's sources and objects. Results are cached outside `OUT_DIR` under a hash of their
//! sources, flags and compilers, so that every profile, clippy and pip share one compile.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::needs::Needs;
use crate::{Result, cache_folder, out_dir};

const COMMON: &str = "shim-common";
const ABI: &str = "include";
pub const EXPORTS: &str = "shim-common/exports.map";

pub struct Built {
    pub path: PathBuf,
    pub key: String,
}

/// One vendor's folder, with what both vendors compile.
pub struct Sources<'a> {
    pub folder: &'a str,
    /// Changes whenever a compiler or a library does.
    pub identity: &'a str,
}

fn hash(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part.as_ref().len().to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Renames, unless another build has come first: a linker on any machine may have its file mapped.
fn publish(partial: PathBuf, finished: &Path) -> Result<()> {
    match tempfile::TempPath::try_from_path(partial)?.persist_noclobber(finished) {
        // Some file systems have only a plain rename.
        Err(failure) if !finished.exists() => Ok(failure.path.persist(finished)?),
        _ => Ok(()),
    }
}

/// Cargo hides a build script's output unless it has `-vv`, so this goes to any terminal too.
fn show_progress(line: &str) {
    eprintln!("{line}");
    if let Ok(mut terminal) = fs::File::options().write(true).open("/dev/tty") {
        // The escape sequence erases cargo's progress bar, which cargo then draws again.
        let _ = terminal.write_all(format!("\r\x1b[K{line}\n").as_bytes());
    }
}

/// Runs `command` to make the cached file `name`, unless it is there. `review` may reject its log,
/// which is cached too, since another build may judge it otherwise.
fn cached(
    name: &str,
    progress: &str,
    mut command: Command,
    review: impl Fn(&str) -> Result<()>,
) -> Result<PathBuf> {
    let (shared, log_name) = (cache_folder().join("objects"), format!("{name}.log"));
    let mut folder = shared.clone();
    if ![name, &log_name].iter().all(|file| shared.join(file).exists()) {
        show_progress(progress);
        // A sandboxed build may write only to OUT_DIR.
        let scratch = fs::create_dir_all(&shared)
            .and_then(|()| tempfile::tempdir_in(&shared))
            .or_else(|_| tempfile::tempdir_in(out_dir()))?;
        let output = command.arg("-o").arg(scratch.path().join(name)).output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(format!("{command:?} failed:\n{log}").into());
        }
        fs::write(scratch.path().join(&log_name), &*log)?;
        folder = scratch.path().with_file_name("");
        for file in [name, &log_name] {
            publish(scratch.path().join(file), &folder.join(file))?;
        }
    }
    review(&fs::read_to_string(folder.join(log_name))?)?;
    Ok(folder.join(name))
}

impl Sources<'_> {
    fn include_path(&self) -> [&str; 3] {
        [self.folder, COMMON, ABI]
    }

    /// Adds `file` and every file of ours that it includes.
    fn collect(&self, file: &Path, found: &mut BTreeSet<(String, String)>) -> Result<()> {
        let text = fs::read_to_string(file)?;
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if !found.insert((name, text.clone())) {
            return Ok(());
        }
        for line in text.lines().filter_map(|line| line.strip_prefix("#include \"")) {
            let included = line.split('"').next().unwrap_or_default();
            let elsewhere = self.include_path().map(|folder| Path::new(folder).join(included));
            let mut places = [file.with_file_name(included)].into_iter().chain(elsewhere);
            let missing = || format!("{} includes {included}, which is missing", file.display());
            self.collect(&places.find(|place| place.exists()).ok_or_else(missing)?, found)?;
        }
        Ok(())
    }

    /// `command` holds only what `identity` covers, such as paths.
    pub fn compile(
        &self,
        source: &Path,
        mut command: Command,
        flags: &[String],
        review: impl Fn(&str) -> Result<()>,
    ) -> Result<PathBuf> {
        let mut files = BTreeSet::new();
        self.collect(source, &mut files)?;
        let texts = files.iter().flat_map(|(name, text)| [name, text]).chain(flags);
        let key = hash(texts.map(String::as_str).chain([self.identity]));
        command.args(flags).args(self.include_path().map(|folder| format!("-I{folder}")));
        command.arg(source);
        let progress = format!("{:>12} {}", "Compiling", source.display());
        cached(&format!("{key}.o"), &progress, command, review)
    }

    /// Calls `compile` in parallel for each source. It gives no object for one that is left out.
    pub fn compile_all(
        &self,
        compile: impl Fn(&Path, &Needs) -> Result<Option<PathBuf>> + Sync,
    ) -> Result<Vec<PathBuf>> {
        let mut sources = Vec::new();
        for folder in self.include_path() {
            println!("cargo::rerun-if-changed={folder}");
            for entry in walkdir::WalkDir::new(folder) {
                let path = entry?.into_path();
                if path.extension().is_some_and(|end| end == "cu" || end == "hip") {
                    let needs = Needs::parse(&fs::read_to_string(&path)?)
                        .map_err(|fault| format!("{}: {fault}", path.display()))?;
                    sources.push((path, needs));
                }
            }
        }
        // The slow ones go first, so that none is left running alone at the end.
        sources.sort_by_key(|(_, needs)| !needs.is_slow);
        let objects = sources.iter().par_bridge().map(|(source, needs)| compile(source, needs));
        let mut objects = objects.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        objects.sort();
        Ok(objects)
    }
}

/// Defines `kBuiltFor` of shim-common/registry.cuh. Each architecture has its name, and the first,
/// last and excluded ids of its devices.
pub fn devices_flag(built_for: impl Iterator<Item = (String, [u32; 3])>) -> String {
    let rows = built_for
        .map(|(name, [first, last, excluded])| format!("{{\"{name}\",{first},{last},{excluded}}}"));
    format!("-DGROUPMM_DEVICES={}", rows.collect::<Vec<_>>().join(","))
}

pub fn link(mut command: Command, flags: &[&str], objects: &[PathBuf]) -> Result<Built> {
    let names = objects.iter().filter_map(|object| object.file_name()?.to_str());
    let key = hash(names.chain(flags.iter().copied()).chain([&*fs::read_to_string(EXPORTS)?]));
    command.args(objects).args(flags);
    let progress = format!("{:>12} the GPU kernels", "Linking");
    Ok(Built { path: cached(&format!("{key}.so"), &progress, command, |_| Ok(()))?, key })
}
