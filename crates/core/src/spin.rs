//! How, and for how long, a thread polls before it sleeps.

use std::time::{Duration, Instant};

/// After this long the peer may be waiting for our core, so a spinning thread yields it between checks.
const YIELD_DELAY: Duration = Duration::from_micros(30);
/// A yield that takes this long has run another program. Each further one would lose a time slice, whereas a thread that
/// is woken preempts that program.
const CONTENDED_YIELD_TIME: Duration = Duration::from_micros(300);
/// A sleep this short may be no more than two threads waking each other.
const SHORT_SLEEP: Duration = Duration::from_micros(250);
/// The least adaptive timeout that is not zero: a fraction of what sleeping and waking cost.
const MIN_ADAPTIVE_TIMEOUT: Duration = Duration::from_micros(4);

/// What a rank does for a short while before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// Nothing: its thread has other work.
    Never,
    /// It polls, and yields to its executor every few microseconds: its thread is a host program's.
    Cooperative,
    /// It yields to a host's executor after each check: it shares that executor's threads with other ranks.
    YieldTask,
    /// It also offers its core to other threads: its process has no core to itself.
    YieldTaskAndCore,
    /// It offers its core to other threads: it has a thread to itself, but not a core.
    Yield,
    /// It polls: it has a core to itself.
    Busy,
}

impl Spin {
    /// Whether the rank has its thread to itself, and so may wait inside a call.
    #[inline]
    pub fn owns_thread(self) -> bool {
        matches!(self, Spin::Yield | Spin::Busy)
    }

    /// Whether the rank polls on a thread of a host's executor.
    #[inline]
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Spin::Cooperative | Spin::YieldTask | Spin::YieldTaskAndCore)
    }

    /// Whether the rank has a core to itself, for as long as it is polled.
    #[inline]
    pub(crate) fn owns_core(self) -> bool {
        matches!(self, Spin::Cooperative | Spin::Busy)
    }

    /// Whether a thread that has found nothing to do for `idle_time` should check again. It may first yield its core.
    pub fn should_retry(self, idle_time: Duration, timeout: SpinTimeout) -> bool {
        if self == Spin::Never || idle_time >= timeout.current {
            return false;
        }
        if matches!(self, Spin::Yield | Spin::YieldTaskAndCore) {
            std::thread::yield_now();
        } else if self == Spin::Busy && idle_time >= YIELD_DELAY {
            let start = Instant::now();
            std::thread::yield_now();
            return start.elapsed() < CONTENDED_YIELD_TIME;
        }
        true
    }
}

/// How long a thread spins before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpinTimeout {
    current: Duration,
    /// `None` if it does not adapt.
    max: Option<Duration>,
}

impl SpinTimeout {
    /// No spinning.
    pub const ZERO: SpinTimeout = SpinTimeout::fixed(Duration::ZERO);

    /// Always `timeout`.
    pub const fn fixed(timeout: Duration) -> SpinTimeout {
        SpinTimeout { current: timeout, max: None }
    }

    /// Up to `max` while work is frequent, and zero while it is rare, like the kernel's `haltpoll` governor.
    pub const fn adaptive(max: Duration) -> SpinTimeout {
        SpinTimeout { current: max, max: Some(max) }
    }

    /// Whether the thread should sleep at once.
    #[inline]
    pub fn is_zero(self) -> bool {
        self.current.is_zero()
    }

    /// Whether [`record_sleep`](Self::record_sleep) has any effect.
    #[inline]
    pub fn is_adaptive(self) -> bool {
        self.max.is_some()
    }

    /// Adapts to a spin that timed out, and was followed by a sleep of `duration`.
    pub fn record_sleep(&mut self, duration: Duration) {
        let Some(max) = self.max else { return };
        // It shrinks faster than it grows, so that rare requests with a few quick messages each cost little.
        self.current = match duration < SHORT_SLEEP.max(max) {
            true => (self.current * 2).max(MIN_ADAPTIVE_TIMEOUT).min(max),
            false => Some(self.current / 8).filter(|&it| it >= MIN_ADAPTIVE_TIMEOUT).unwrap_or_default(),
        };
    }
}

#[test]
fn an_adaptive_timeout_follows_the_sleeps() {
    let (max, long_sleep) = (Duration::from_micros(250), Duration::from_millis(2));
    let mut timeout = SpinTimeout::adaptive(max);
    (0..2).for_each(|_| timeout.record_sleep(long_sleep));
    assert!(timeout.is_zero());
    (0..7).for_each(|_| timeout.record_sleep(Duration::from_micros(50)));
    assert_eq!(timeout.current, max);

    let mut fixed = SpinTimeout::fixed(max);
    fixed.record_sleep(long_sleep);
    assert_eq!(fixed.current, max);
}
