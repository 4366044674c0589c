//! What a stream or a graph holds.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::memory::Transfer;
use super::module::Launch;
use super::{Error, Result};

pub enum Work {
    Launch(Launch),
    Transfer(Transfer),
    /// Notes when the stream reaches it.
    Marker(Arc<OnceLock<Instant>>),
}

impl Work {
    /// A panic becomes an error here, so that the stream moves on and does not repeat it.
    pub fn run(&self) -> Result {
        let run = || match self {
            Self::Launch(launch) => launch.run(),
            Self::Transfer(transfer) => transfer.run(),
            Self::Marker(reached) => {
                reached.get_or_init(Instant::now);
                Ok(())
            }
        };
        panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(Error::UNKNOWN))
    }
}
