//! The lock round MPI, and the streams of this process's worlds, which must be closed before MPI is finalised.

use std::time::Instant;

use spin::mutex::{SpinMutex, SpinMutexGuard};
use spin::relax::Yield;

use crate::backoff;
use crate::ffi::Calls;
use crate::streams::{EndReason, Streams};

/// A world's entry, which its back end keeps until it is dropped.
pub(crate) enum Slot {
    Free,
    Open(Box<Streams>),
    Closed,
}

pub(crate) struct Registry {
    pub calls: Calls,
    pub slots: Vec<Slot>,
    /// `MPI_Finalize` would wait for that peer for ever.
    pub has_lost_peer: bool,
}

static REGISTRY: SpinMutex<Registry, Yield> =
    SpinMutex::new(Registry { calls: Calls::ONLY, slots: Vec::new(), has_lost_peer: false });

#[inline]
pub(crate) fn lock() -> SpinMutexGuard<'static, Registry, Yield> {
    REGISTRY.lock()
}

/// Returns the index of the world's slot.
pub(crate) fn add_world(streams: Streams) -> usize {
    let slots = &mut lock().slots;
    let index = slots.iter().position(|slot| matches!(slot, Slot::Free)).unwrap_or(slots.len());
    slots.resize_with(slots.len().max(index + 1), || Slot::Free);
    slots[index] = Slot::Open(Box::new(streams));
    index
}

/// Ends a world's streams, and discards what arrives until each peer has ended its own, or has long been silent.
pub(crate) fn close_world(index: usize, reason: EndReason) {
    let mut idle_since = Instant::now();
    loop {
        let mut guard = lock();
        let Registry { calls, slots, has_lost_peer } = &mut *guard;
        let Slot::Open(streams) = &mut slots[index] else { return };
        streams.end_all(calls, reason);
        if streams.poll(calls, None) {
            idle_since = Instant::now();
        }
        if (streams.is_drained() || idle_since.elapsed() >= streams.peer_timeout)
            && let Slot::Open(streams) = std::mem::replace(&mut slots[index], Slot::Closed)
        {
            *has_lost_peer |= !streams.release(calls);
            return;
        }
        drop(guard);
        backoff::pause(idle_since);
    }
}

/// Called when the host program finalises MPI.
pub(crate) fn close_all_worlds() {
    let slot_count = lock().slots.len();
    (0..slot_count).for_each(|index| close_world(index, EndReason::Finalised));
}
