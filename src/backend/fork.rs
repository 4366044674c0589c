//! Tells a forked child from its parent without a system call, which can take a microsecond in a
//! sandbox.

use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between this process and the one that first asked.
pub(super) fn depth() -> u32 {
    #[cfg(unix)]
    {
        extern "C" fn count() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCHING: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only changes an atomic, which is allowed in a child of any process.
        WATCHING
            .call_once(|| assert_eq!(unsafe { libc::pthread_atfork(None, None, Some(count)) }, 0));
    }
    FORKS.load(Ordering::Relaxed)
}
