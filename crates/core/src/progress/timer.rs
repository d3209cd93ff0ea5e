//! Timers that belong to no task.

use std::sync::{Mutex, PoisonError};
use std::task::{Context, Waker};
use std::time::Duration;

use crate::{Clock, Sleep};

#[derive(Clone, Copy)]
pub(super) enum TimerKind {
    /// Polls the transport for a driver that is awake but held up by other code.
    Backstop,
    /// Acts on operations that have waited for a while.
    SlowWait,
    /// Tells subscribers of dropped communicators.
    DropNotice,
}

impl TimerKind {
    pub const ALL: [TimerKind; 3] = [TimerKind::Backstop, TimerKind::SlowWait, TimerKind::DropNotice];

    fn get_bit(self) -> u8 {
        1 << self as u8
    }
}

/// A set of timers. The engine notes which to start, and they are started once its lock is released.
#[derive(Clone, Copy, Default)]
pub(super) struct TimerSet(u8);

impl TimerSet {
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn contains(self, kind: TimerKind) -> bool {
        self.0 & kind.get_bit() != 0
    }

    pub fn insert(&mut self, kind: TimerKind) {
        self.0 |= kind.get_bit();
    }

    pub fn remove(&mut self, kind: TimerKind) {
        self.0 &= !kind.get_bit();
    }
}

#[derive(Default)]
pub(super) struct Timer(Mutex<Option<Sleep>>);

impl Timer {
    /// Has `waker` woken after `delay`, in place of whatever it was set for.
    #[cold]
    pub fn start(&self, clock: &dyn Clock, delay: Duration, waker: Waker) {
        // Held throughout, so that a thread which is slow here cannot replace a live timer by one that has fired.
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while slot.insert(clock.sleep(delay)).as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {}
    }

    pub fn stop(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}
