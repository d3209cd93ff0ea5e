//! Paces a thread that waits for MPI while a world starts or closes. MPI offers nothing to sleep on.

use std::time::{Duration, Instant};

/// How long to poll without sleeping. A sleep takes about this long at the least.
const SPIN_DURATION: Duration = Duration::from_micros(60);
const MAX_SLEEP: Duration = Duration::from_millis(1);

/// Pauses between two polls, for longer the longer nothing has happened.
pub(crate) fn pause(idle_since: Instant) {
    match idle_since.elapsed() {
        idle if idle < SPIN_DURATION => std::thread::yield_now(),
        idle => std::thread::sleep(MAX_SLEEP.min(idle / 8)),
    }
}
