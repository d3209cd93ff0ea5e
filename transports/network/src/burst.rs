//! Decides whether a short frame is sent at once or joins a batch.
//!
//! The first frames of a burst leave at once, so a lone message loses no time. The rest wait until a rank of their
//! process next waits, or the batch is full, or the progress thread finds them. After a long burst that
//! ended in a wait, another is likely, and even its first frame joins the batch.

use std::time::{Duration, Instant};

/// Frames further apart than this are not a burst: several times what one send takes on TCP.
const MAX_GAP: Duration = Duration::from_micros(50);
/// The most frames of a burst that leave on their own.
const MAX_UNBATCHED_COUNT: u32 = 16;

/// The recent sends to one process.
#[derive(Default)]
pub(crate) struct Burst {
    batched_count: u32,
    /// The process's count of waits when this burst began.
    wait_count: u64,
    /// How many of its frames have left on their own, and when the last did.
    unbatched_count: u32,
    last_send: Option<Instant>,
    /// How many more than one may do so. It grows for a sender that computes after a few sends.
    allowance: u32,
    is_long_burst_expected: bool,
}

impl Burst {
    /// Returns whether the next frame joins the batch. `wait_count` changes whenever a rank waits.
    #[inline]
    pub fn try_batch(&mut self, wait_count: u64) -> bool {
        if self.batched_count == 0 && !self.is_long_burst_expected {
            if self.wait_count != wait_count || self.last_send.is_none_or(|last| last.elapsed() > MAX_GAP) {
                (self.wait_count, self.unbatched_count) = (wait_count, 0);
            }
            if self.unbatched_count <= self.allowance {
                return false;
            }
        }
        self.batched_count += 1;
        true
    }

    /// Records that a frame or a full batch has just left.
    #[inline]
    pub fn record_send(&mut self) {
        (self.unbatched_count, self.last_send) = (self.unbatched_count.saturating_add(1), Some(Instant::now()));
    }

    /// Records that the batch is leaving. It `is_late` if no rank waited in time to send it.
    #[inline]
    pub fn end_batch(&mut self, is_late: bool) {
        if self.batched_count > 0 {
            self.is_long_burst_expected = self.batched_count >= MAX_UNBATCHED_COUNT && !is_late;
        }
        match std::mem::take(&mut self.batched_count) {
            MAX_UNBATCHED_COUNT.. => self.allowance = 0,
            count if is_late => self.allowance = (self.allowance + count).min(MAX_UNBATCHED_COUNT),
            _ => {}
        }
    }
}

#[test]
fn a_first_frame_is_batched_only_after_a_long_burst_that_ended_in_a_wait() {
    let mut burst = Burst { batched_count: MAX_UNBATCHED_COUNT, ..Burst::default() };
    burst.end_batch(false);
    assert!(burst.try_batch(1));
    burst.end_batch(false);
    assert!(!burst.try_batch(2));

    burst.batched_count = MAX_UNBATCHED_COUNT;
    burst.end_batch(true);
    assert!(!burst.try_batch(3));
}
