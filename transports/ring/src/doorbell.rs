//! The handshake by which a receiver sleeps without missing an arrival.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use rankwire_core::transport::Barrier;

use crate::sync::{AtomicU32, fence};

const IDLE: u32 = 0;
const ARMED: u32 = 1;
/// Plus the [`Barrier`] that stands in for the senders' fences.
const WATCHED: u32 = 2;

/// A flag that a receiver raises before it sleeps and a sender checks after it publishes.
///
/// Each side writes, fences and then reads the other's write, so at least one of them sees the other. All zero bytes
/// are a valid doorbell, so it can live in shared memory.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Doorbell(AtomicU32);

impl Doorbell {
    /// The receiver's half. It must look for arrivals once more afterwards, and may sleep only if there are none.
    #[inline]
    pub fn arm(&self) {
        let before = self.0.swap(ARMED, Relaxed);
        fence(SeqCst);
        if let Some(barrier) = before.checked_sub(WATCHED) {
            Doorbell::fence_senders(barrier);
        }
    }

    #[cold]
    fn fence_senders(barrier: u32) {
        let barrier = if barrier == Barrier::Threads as u32 { Barrier::Threads } else { Barrier::Processes };
        if barrier.is_enabled() {
            barrier.execute();
        }
    }

    /// Spares the senders their fence, which waits for a cache line to cross between cores, at the cost of a
    /// `barrier` in the next [`arm`](Doorbell::arm). For a receiver that has been polling for some time. Every sender
    /// must have enabled the barrier.
    pub fn watch(&self, barrier: Barrier) {
        if barrier.is_enabled() && self.0.load(Relaxed) == IDLE {
            let _ = self.0.compare_exchange(IDLE, WATCHED + barrier as u32, Relaxed, Relaxed);
        }
    }

    /// The sender's half, after publishing. Returns true to the one caller that must wake the receiver.
    #[inline]
    #[must_use]
    pub fn ring(&self) -> bool {
        compiler_fence(SeqCst);
        if self.0.load(Relaxed) >= WATCHED {
            return false;
        }
        fence(SeqCst);
        self.0.load(Relaxed) == ARMED && self.0.compare_exchange(ARMED, IDLE, Relaxed, Relaxed).is_ok()
    }
}
