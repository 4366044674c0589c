//! What a caller may set beside the operands.

use crate::ir::{Epilogue, Hints};

/// Settings of one call. Start from [`Options::default`] and set fields.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Scales `a * b`, but not the bias or the old output. 1 by default.
    pub alpha: f32,
    /// Adds to the output instead of overwriting it.
    pub accumulate: bool,
    /// Leaves the rows past the last offset alone instead of zeroing them.
    pub keep_tail: bool,
    /// For ragged rows: makes each row's bits independent of all other rows.
    pub batch_invariant: bool,
    /// Lets a GPU round f32 inputs to TF32, for its tensor cores.
    pub allow_tf32: bool,
    /// Occupies at most this many of a GPU's SMs. The CPU ignores it.
    pub max_sms: Option<usize>,
    /// For ragged rows: how many rows a non-empty group usually has. It only guides the choice
    /// of kernel, which otherwise assumes even groups.
    pub rows_hint: Option<usize>,
    /// Forces a kernel by name, before `GROUPMM_KERNEL` does.
    pub kernel: Option<String>,
    /// For the conformance suite: repacks all that can be, in parts of about so many bytes.
    pub(crate) forced_repacking: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            alpha: 1.0,
            accumulate: false,
            keep_tail: false,
            batch_invariant: false,
            allow_tf32: false,
            max_sms: None,
            rows_hint: None,
            kernel: None,
            forced_repacking: None,
        }
    }
}

impl Options {
    pub(crate) fn epilogue(&self) -> Epilogue {
        let Self { alpha, accumulate, keep_tail, .. } = *self;
        Epilogue { alpha, accumulate, keep_tail, ..Epilogue::default() }
    }

    pub(crate) fn hints(&self) -> Hints {
        let Self { batch_invariant, allow_tf32, max_sms, rows_hint, .. } = *self;
        Hints { batch_invariant, allow_tf32, max_sms, rows_hint }
    }
}
