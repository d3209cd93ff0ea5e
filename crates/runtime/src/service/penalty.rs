//! Keeps callers from repeating a short cut that has stopped paying.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// How many requests skip the short cut after it has failed. That doubles with each failure, and shrinks with success.
const MIN_PENALTY: u32 = 4;

/// How the short cuts of one rank's callers, or of the callers of all ranks, have gone.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct CallerHistory {
    pub penalty: Penalty,
    /// The thread of the last caller that polled the ranks, or 0 after a failure.
    pub thread_id: AtomicUsize,
    /// How many callers that might have spun for a reply are asleep.
    pub sleeper_count: AtomicUsize,
}

/// It uses loads and stores, not locked updates: losing a count to another caller does no harm.
#[derive(Default)]
pub(super) struct Penalty {
    remaining: AtomicU32,
    next: AtomicU32,
}

impl Penalty {
    /// Returns whether this request may take the short cut.
    #[inline]
    pub fn try_enter(&self) -> bool {
        self.remaining
            .load(Relaxed)
            .checked_sub(1)
            .inspect(|&remaining| self.remaining.store(remaining, Relaxed))
            .is_none()
    }

    #[inline]
    pub fn record_success(&self) {
        let next = self.next.load(Relaxed);
        if next > 0 {
            self.next.store(next - next.div_ceil(16), Relaxed);
        }
    }

    pub fn record_failure(&self, max_penalty: u32) {
        let penalty = self.next.load(Relaxed);
        self.remaining.store(penalty, Relaxed);
        self.next.store((2 * penalty).clamp(MIN_PENALTY, max_penalty), Relaxed);
    }
}

#[test]
fn failures_in_a_row_double_the_penalty_and_successes_remove_it() {
    let penalty = Penalty::default();
    let count_skipped_after_failure = || {
        penalty.record_failure(16);
        (0..).take_while(|_| !penalty.try_enter()).count()
    };
    assert_eq!([(); 5].map(|()| count_skipped_after_failure()), [0, 4, 8, 16, 16]);
    (0..16).for_each(|_| penalty.record_success());
    assert_eq!(count_skipped_after_failure(), 0);
}
