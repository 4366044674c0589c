//! Turns a hang into a failure that says how far the run came.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::Tally;
use crate::conformance::{Shortfall, Verdict};

/// The first round also loads the kernels, and a driver may have to compile them.
const FIRST_ROUND_FACTOR: u32 = 20;

/// Runs `rounds` on a thread of its own, which is left behind if it stops reporting.
pub fn watch(
    patience: Duration,
    report: impl Fn(&Tally),
    rounds: impl FnOnce(&mut Tally, &dyn Fn(&Tally)) -> Verdict + Send + 'static,
) -> (Tally, Verdict) {
    let (sender, reports) = mpsc::channel();
    let runner = thread::spawn(move || {
        let mut tally = Tally::default();
        let verdict = rounds(&mut tally, &|tally| drop(sender.send(tally.clone())));
        (tally, verdict)
    });
    let mut last = Tally::default();
    loop {
        let wait = if last.rounds == 0 { patience * FIRST_ROUND_FACTOR } else { patience };
        match reports.recv_timeout(wait) {
            Ok(tally) => last = tally,
            Err(RecvTimeoutError::Disconnected) => return runner.join().expect("it only verifies"),
            Err(RecvTimeoutError::Timeout) => {
                let what = format!("round {} hangs: it has taken {wait:?}", last.rounds + 1);
                return (last, Err(Shortfall::Failed(what)));
            }
        }
        report(&last);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_that_never_ends_fails_with_the_tally_before_it() {
        let (tally, verdict) = watch(
            Duration::from_millis(500),
            |_| (),
            |tally, report| {
                tally.rounds = 3;
                report(tally);
                loop {
                    thread::park();
                }
            },
        );
        assert_eq!(tally.rounds, 3);
        assert_eq!(verdict, Err(Shortfall::Failed("round 4 hangs: it has taken 500ms".into())));
    }
}
