//! Writes beside the target and renames, so that a reader sees the old file or the whole new one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

/// The file that writing to `path` would replace or make.
pub(super) fn resolved(path: &Path) -> Result<PathBuf> {
    Ok(fs::canonicalize(path).or_else(|_| std::path::absolute(path))?)
}

/// A new file beside a resolved path, and the permissions that it should end with.
fn beside(path: &Path) -> Result<(TempPath, fs::Permissions)> {
    let old = fs::metadata(path).ok();
    ensure!(old.as_ref().is_none_or(fs::Metadata::is_file), "it is not a regular file");
    let folder = path.parent().context("it names no file")?;
    // `File::create_new` gives the permissions of any new file, where a temporary one is private.
    let file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    let permissions = old.map_or_else(|| file.as_file().metadata(), Ok)?.permissions();
    Ok((file.into_temp_path(), permissions))
}

pub(super) fn ensure_replaceable(path: &Path) -> Result<()> {
    beside(&resolved(path)?).map(drop)
}

/// `write` fills the file that it is given, or puts another in its place.
pub(super) fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let path = resolved(path)?;
    let (file, permissions) = beside(&path)?;
    write(&file)?;
    let written = fs::File::open(&file)?;
    written.set_permissions(permissions)?;
    written.sync_all()?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}
