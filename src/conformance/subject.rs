//! What the fixtures of all operations have in common.

use fastrand::Rng;

use super::Verdict;
use super::workspace::Workspace;
use crate::{Result, Stream};

pub(super) trait Subject: Send {
    fn workspaces(&mut self) -> &mut [Workspace];

    /// Puts bad values into tables on the device, if it has any that the device is sure to flag, and
    /// says whether it did. `verify` then expects what the contract makes of them.
    fn corrupt(&mut self, _stream: &Stream, _rng: &mut Rng) -> Result<bool> {
        Ok(false)
    }

    /// Queues what must come before a launch if indices on the device have changed.
    fn update(&mut self, _stream: &Stream) -> Result<()> {
        Ok(())
    }

    /// Plans anew and queues the call, on a workspace that the last call left dirty. Like `update`,
    /// it neither waits nor allocates on the device.
    fn launch(&self, stream: &Stream) -> Result<()>;

    /// Checks the outputs, and what surrounds them, after one launch since the last refill.
    fn verify(&self, stream: &Stream) -> Verdict;
}
