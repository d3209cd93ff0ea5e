//! Bounded polling, for waits that are shorter than a thread's wake-up.

use std::time::{Duration, Instant};

/// A sleeping thread takes about 40 µs to wake. A wait that outlasts this timeout loses little by sleeping.
const TIMEOUT: Duration = Duration::from_micros(300);

/// After this long the awaited thread may need this core.
const YIELD_AFTER: Duration = Duration::from_micros(5);

/// The start of a wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpinWait(Instant);

impl SpinWait {
    pub(crate) fn start() -> Self {
        Self(Instant::now())
    }

    /// Pauses between two polls. Returns `false` once the caller should sleep instead.
    pub(crate) fn pause(self) -> bool {
        match self.0.elapsed() {
            elapsed if elapsed < YIELD_AFTER => std::hint::spin_loop(),
            elapsed if elapsed < TIMEOUT => std::thread::yield_now(),
            _ => return false,
        }
        true
    }
}
