//! Waits for a reply from a rank's own thread, by spinning while that pays.
//!
//! A caller that sleeps leaves its runtime's worker with nothing to do, and waking that takes many times as long as a
//! short request does. While other callers are asleep, the workers have those to run, and a spin would delay them and
//! the runtime's timers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::oneshot::Receiver;

use super::penalty::{CallerHistory, Penalty};

/// Less than it takes to sleep and be woken.
const SPIN_TIMEOUT: Duration = Duration::from_micros(10);
const CHECKS_PER_CLOCK_READ: usize = 16;
const MAX_PENALTY: u32 = 256;

/// Counts its caller among the sleepers from its first `Pending` until it is dropped.
pub(super) struct ReplySpinner<'a> {
    history: &'a CallerHistory,
    is_asleep: bool,
}

impl<'a> ReplySpinner<'a> {
    #[inline]
    pub fn spin<T>(receiver: &Receiver<T>, history: &'a CallerHistory) -> Self {
        match history.penalty.try_enter() {
            true if history.sleeper_count.load(Relaxed) > 0 => history.penalty.record_failure(MAX_PENALTY),
            true => spin_for_reply(receiver, &history.penalty),
            false => {}
        }
        ReplySpinner { history, is_asleep: false }
    }

    #[inline]
    pub fn record_sleep(&mut self) {
        if !std::mem::replace(&mut self.is_asleep, true) {
            self.history.sleeper_count.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for ReplySpinner<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_asleep {
            self.history.sleeper_count.fetch_sub(1, Relaxed);
        }
    }
}

/// Returns once the reply has come, or is unlikely to come soon.
#[inline]
fn spin_for_reply<T>(receiver: &Receiver<T>, penalty: &Penalty) {
    let mut start = None;
    while (0..CHECKS_PER_CLOCK_READ).all(|_| receiver.is_empty().then(std::hint::spin_loop).is_some()) {
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN_TIMEOUT {
            return penalty.record_failure(MAX_PENALTY);
        }
    }
    penalty.record_success();
}
