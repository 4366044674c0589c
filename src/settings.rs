//! The run-time environment variables. Those that steer a call are read at every call, but for the profile.

use std::path::PathBuf;
use std::sync::LazyLock;

use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level, dispatcher};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::error::{Error, Result};
use crate::ir::BackendKind;

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// `GROUPMM_BACKEND`, or `None` for `auto`.
pub(crate) fn backend() -> Result<Option<BackendKind>> {
    let Some(name) = variable("GROUPMM_BACKEND") else { return Ok(None) };
    match name.to_lowercase().as_str() {
        "auto" => Ok(None),
        "cutlass" | "cuda" => Ok(Some(BackendKind::Cutlass)),
        "ck" | "hip" | "rocm" => Ok(Some(BackendKind::Ck)),
        "cpu" => Ok(Some(BackendKind::Cpu)),
        _ => Err(Error::InvalidArgument(format!(
            "GROUPMM_BACKEND is `{name}`, but must be auto, cutlass (or cuda), ck (or hip, rocm) \
             or cpu"
        ))),
    }
}

pub(crate) fn kernel() -> Option<String> {
    variable("GROUPMM_KERNEL")
}

/// `GROUPMM_PROFILE`.
pub(crate) enum ProfileSetting {
    /// The device's profile in the user's folder, if it has one there.
    Usual,
    None,
    /// A file, or a folder that has a file for the device.
    Named(PathBuf),
}

pub(crate) fn profile() -> ProfileSetting {
    // A path need not be Unicode.
    match std::env::var_os("GROUPMM_PROFILE").filter(|value| !value.is_empty()) {
        None => ProfileSetting::Usual,
        Some(value) if value.eq_ignore_ascii_case("none") => ProfileSetting::None,
        Some(path) => ProfileSetting::Named(path.into()),
    }
}

/// `GROUPMM_PROGRAMMATIC_EDGES`.
pub(crate) fn keeps_programmatic_edges() -> Result<bool> {
    match variable("GROUPMM_PROGRAMMATIC_EDGES").as_deref() {
        None | Some("0") => Ok(false),
        Some("1") => Ok(true),
        Some(value) => Err(Error::InvalidArgument(format!(
            "GROUPMM_PROGRAMMATIC_EDGES is `{value}`, but must be 0 or 1"
        ))),
    }
}

static FILTER: LazyLock<Option<String>> = LazyLock::new(|| variable("GROUPMM_LOG"));

static STDERR: LazyLock<Dispatch> = LazyLock::new(|| {
    let parsed = FILTER.as_deref().map(str::parse::<Targets>).transpose();
    let warnings = || Targets::new().with_default(Level::WARN);
    let filter = parsed.as_ref().ok().cloned().flatten().unwrap_or_else(warnings);
    let lines = tracing_subscriber::fmt().with_max_level(Level::TRACE).without_time();
    let dispatch = Dispatch::new(lines.with_writer(std::io::stderr).finish().with(filter));
    if let Err(error) = parsed {
        dispatcher::with_default(&dispatch, || tracing::warn!("GROUPMM_LOG is ignored: {error}"));
    }
    dispatch
});

/// Runs `emit`, whose events go to the program's own subscriber if it has one and `GROUPMM_LOG` is
/// unset, or else to stderr. A library must not install a global subscriber.
pub(crate) fn log(emit: impl FnOnce()) {
    if FILTER.is_none() && dispatcher::get_default(|current| !current.is::<NoSubscriber>()) {
        emit();
    } else {
        dispatcher::with_default(&STDERR, emit);
    }
}
