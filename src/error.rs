//! The one error type. Messages name the operand, the value and the rule.

/// Why a call failed. Arguments are refused before anything is written.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shape, stride, offset, device or setting breaks a rule.
    #[error("{0}")]
    InvalidArgument(String),
    /// An operand has an element type that the call does not take.
    #[error("{0}")]
    InvalidType(String),
    /// The call is valid, but the kernel that was forced cannot serve it.
    #[error("{0}")]
    Unsupported(String),
    /// A backend or device cannot be used. The message gives the remedy.
    #[error("{0}")]
    Unavailable(String),
    /// The device or the host has too little memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// The GPU's runtime reported a failure.
    #[error("{0}")]
    Runtime(String),
    /// An earlier call had bad offsets on the device. The first call that runs after that work has
    /// finished fails with this, and writes nothing. [`Device::check`](crate::Device::check) waits
    /// for the work, and reports it too.
    #[error("{0}")]
    BadOffsets(String),
}

impl Error {
    /// The message in parts that alternate between text and the name of an operand or option, and
    /// that begin and end with text. A wrapper can give those the names that its caller knows.
    ///
    /// ```
    /// let error = groupmm::Error::InvalidArgument("`out[1]` overlaps `a`".into());
    /// assert_eq!(error.parts(), ["`", "out", "[1]` overlaps `", "a", "`"]);
    /// ```
    pub fn parts(&self) -> Vec<&str> {
        let message = match self {
            // A message about an environment variable quotes its value, which is no operand.
            Self::InvalidArgument(text) | Self::InvalidType(text)
                if !text.starts_with("GROUPMM_") =>
            {
                text
            }
            Self::InvalidArgument(text)
            | Self::InvalidType(text)
            | Self::Unsupported(text)
            | Self::Unavailable(text)
            | Self::OutOfMemory(text)
            | Self::Runtime(text)
            | Self::BadOffsets(text) => return vec![text],
        };
        let (mut parts, mut taken) = (Vec::new(), 0);
        for (quote, _) in message.match_indices('`').step_by(2) {
            let (start, rest) = (quote + 1, &message[quote + 1..]);
            let after = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
            if after.len() < rest.len() && after.starts_with(['`', '[']) {
                let end = message.len() - after.len();
                parts.extend([&message[taken..start], &message[start..end]]);
                taken = end;
            }
        }
        parts.push(&message[taken..]);
        parts
    }
}

/// The result of any fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns [`Error::InvalidArgument`] with the message.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::Error::InvalidArgument(format!($($message)+)))
    };
}

/// Refuses unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            $crate::error::refuse!($($message)+);
        }
    };
}
pub(crate) use {refuse, require};
