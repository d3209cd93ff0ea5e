//! Copies into a chunk in whichever of two ways is faster just now.
//!
//! A chunk's lines were last read by its receiver. If that core shares a cache with ours, ordinary stores are best. If
//! it is on another die, each store first fetches its line from there, and writing straight to memory takes half the
//! time. A virtual machine's cores can go from one to the other within seconds, so both ways are timed as they are
//! used.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rankwire_core::transport::copy_past_cache;

/// A shorter copy is not worth timing.
const MIN_TIMED_LEN: usize = 16 << 10;
/// One copy in this many goes the other way, to see if that has become the faster. Odd, so that it falls on every part
/// of a message in turn.
const TRIAL_PERIOD: u32 = 47;

/// The recent copies for one peer. Two threads may lose each other's updates, which is harmless.
#[derive(Default)]
pub struct AdaptiveCopy {
    copies: AtomicU32,
    /// Nanoseconds for each KiB, through the cache and past it.
    costs: [AtomicU32; 2],
}

impl AdaptiveCopy {
    /// Copies `from` over `to`, which another core will read.
    pub fn copy(&self, to: &mut [u8], from: &[u8]) {
        if from.len() < MIN_TIMED_LEN {
            return to.copy_from_slice(from);
        }
        let ([cached, direct], copies) =
            (self.costs.each_ref().map(|cost| cost.load(Relaxed)), self.copies.load(Relaxed));
        self.copies.store(copies.wrapping_add(1), Relaxed);
        // It must be clearly faster, since it leaves the receiver to read from memory.
        let bypass = (direct != 0 && direct + direct / 2 < cached) != (copies % TRIAL_PERIOD == TRIAL_PERIOD - 1);
        let start = Instant::now();
        if bypass {
            copy_past_cache(to, from)
        } else {
            to.copy_from_slice(from)
        }
        let cost = (start.elapsed().as_nanos().min(1 << 24) as u32 / (from.len() >> 10) as u32).max(1);
        // The cap keeps a page fault or an interrupt from counting for much.
        let old = if bypass { direct } else { cached };
        self.costs[usize::from(bypass)]
            .store(if old == 0 { cost } else { (old + cost.min(2 * old)).div_ceil(2) }, Relaxed);
    }
}
