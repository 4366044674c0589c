//! The devices that the environment asks for.

use std::cell::Cell;
use std::env;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;

use super::stream::{Stream, StreamKind};
use super::{Error, Result};

static DEVICES: LazyLock<Result<Vec<Device>>> = LazyLock::new(|| {
    let listed = env::var("GROUPMM_EMULATOR_DEVICES");
    let listed = listed.as_deref().unwrap_or("gfx90a,gfx942,gfx950");
    let compute_units = setting("GROUPMM_EMULATOR_CUS", 4)?;
    let visible = visible(listed, env::var("HIP_VISIBLE_DEVICES").ok().as_deref());
    if visible.is_empty() {
        return Err(Error::NO_DEVICE);
    }
    let devices = visible.into_iter().enumerate();
    Ok(devices
        .map(|(index, architecture)| Device::new(index, architecture, compute_units))
        .collect())
});

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub struct Device {
    pub index: usize,
    pub architecture: String,
    pub compute_units: i32,
    pub allocated_bytes: AtomicU64,
    pub null_stream: Arc<Stream>,
    /// The streams that callers have created.
    pub streams: RwLock<Vec<Arc<Stream>>>,
}

impl Device {
    pub const MEMORY_BYTES: u64 = 64 << 30;

    fn new(index: usize, architecture: &str, compute_units: i32) -> Self {
        Self {
            index,
            architecture: architecture.to_owned(),
            compute_units,
            allocated_bytes: AtomicU64::new(0),
            null_stream: Arc::new(Stream::new(index, StreamKind::Null)),
            streams: RwLock::default(),
        }
    }

    pub fn all() -> Result<&'static [Self]> {
        DEVICES.as_deref().map_err(|error| *error)
    }

    pub fn get(index: impl TryInto<usize>) -> Result<&'static Self> {
        let devices = Self::all()?;
        index.try_into().ok().and_then(|index| devices.get(index)).ok_or(Error::INVALID_DEVICE)
    }

    pub fn current() -> Result<&'static Self> {
        Self::get(CURRENT.get())
    }

    pub fn make_current(&self) {
        CURRENT.set(self.index);
    }

    /// The gfx9 family includes CDNA; later ones are RDNA.
    fn is_gfx9(&self) -> bool {
        self.architecture.starts_with("gfx9")
    }

    /// The architecture with its features.
    pub fn target(&self) -> String {
        let features = if self.is_gfx9() { ":sramecc+:xnack-" } else { "" };
        format!("{}{features}", self.architecture)
    }

    pub fn wave_lanes(&self) -> i32 {
        if self.is_gfx9() { 64 } else { 32 }
    }

    pub fn lds_bytes(&self) -> usize {
        if self.architecture == "gfx950" { 160 << 10 } else { 64 << 10 }
    }

    /// Runs all queued work, and leaves any fault for a later wait to report.
    pub fn drain(&self) -> Vec<Arc<Stream>> {
        // Newest first, so that streams do not seem ordered by their creation.
        let mut streams: Vec<_> = self.streams.read().iter().rev().cloned().collect();
        streams.push(self.null_stream.clone());
        streams.iter().for_each(|stream| stream.drain());
        streams
    }

    pub fn synchronize(&self) -> Result {
        self.drain().iter().map(|stream| stream.take_fault()).fold(Ok(()), Result::and)
    }
}

/// A positive integer from the environment.
pub fn setting(name: &str, default: i32) -> Result<i32> {
    let Ok(text) = env::var(name) else { return Ok(default) };
    text.parse().ok().filter(|&value| value > 0).ok_or_else(|| {
        Error::INVALID_VALUE.because(format!("{name} must be a positive integer, not `{text}`"))
    })
}

/// As in HIP, the selection ends at its first invalid entry, and repeats are dropped.
fn visible<'a>(listed: &'a str, selection: Option<&str>) -> Vec<&'a str> {
    let listed: Vec<_> = listed.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    let Some(selection) = selection else { return listed };
    let index = |entry: &str| entry.trim().parse().ok().filter(|&index| index < listed.len());
    let mut indices: Vec<usize> = Vec::new();
    for index in selection.split(',').map_while(index) {
        if !indices.contains(&index) {
            indices.push(index);
        }
    }
    indices.into_iter().map(|index| listed[index]).collect()
}

#[cfg(test)]
mod tests {
    use super::visible;

    #[test]
    fn visible_devices_filter_and_reorder() {
        assert_eq!(visible("a,b,c", None), ["a", "b", "c"]);
        assert_eq!(visible("a,b,c", Some("2,0,2")), ["c", "a"]);
        assert_eq!(visible("a,b,c", Some("1,3,0")), ["b"]);
        for none in ["", "-1", "x,0"] {
            assert!(visible("a,b,c", Some(none)).is_empty());
        }
    }
}
