//! Opaque handles for C callers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;

use super::{Error, Result};

/// No handle is given out twice, so a stale one, or one of another type, is always caught. HIP
/// reserves the smallest values for special streams.
static NEXT: AtomicUsize = AtomicUsize::new(0x1000);

pub struct Handles<T>(RwLock<BTreeMap<usize, Arc<T>>>);

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Self(RwLock::new(BTreeMap::new()))
    }

    pub fn insert(&self, object: impl Into<Arc<T>>) -> usize {
        let handle = NEXT.fetch_add(8, Ordering::Relaxed);
        self.0.write().insert(handle, object.into());
        handle
    }

    pub fn get(&self, handle: usize) -> Result<Arc<T>> {
        self.0.read().get(&handle).cloned().ok_or(Error::INVALID_HANDLE)
    }

    pub fn remove(&self, handle: usize) -> Result<Arc<T>> {
        self.0.write().remove(&handle).ok_or(Error::INVALID_HANDLE)
    }
}
