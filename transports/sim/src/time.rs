//! Virtual time, which is counted in nanoseconds.

use std::time::Duration;

/// Saturates at a century, which leaves room to add many of them.
pub(crate) fn nanoseconds(duration: Duration) -> u64 {
    duration.min(Duration::from_secs(100 * 365 * 86_400)).as_nanos() as u64
}
