//! The wakers of the operations that are asleep.

use std::task::Waker;

use rustc_hash::FxHashMap;

use crate::protocol::OperationId;
use crate::transport::Wakes;

#[derive(Default)]
pub(crate) struct Wakers {
    /// By the receive's id. A receive that completes without being woken leaves its waker for the next to reuse.
    receives: Vec<Option<Waker>>,
    sends: FxHashMap<u32, Option<Waker>>,
    /// Those to call once the lock is released.
    pub pending: Wakes,
}

/// Stores `waker`. The one that it replaces is woken later, since dropping a waker can run any code.
#[inline]
pub(super) fn replace_waker(slot: &mut Option<Waker>, waker: &Waker, pending: &mut Wakes) {
    if !slot.as_ref().is_some_and(|old| old.will_wake(waker)) {
        pending.extend(slot.replace(waker.clone()));
    }
}

impl Wakers {
    #[inline]
    pub(super) fn register(&mut self, operation: OperationId, waker: &Waker) {
        let slot = match operation {
            OperationId::Receive(id) => {
                if self.receives.len() <= id as usize {
                    self.receives.resize(id as usize + 1, None);
                }
                &mut self.receives[id as usize]
            }
            OperationId::Send(transfer) => self.sends.entry(transfer).or_default(),
        };
        replace_waker(slot, waker, &mut self.pending);
    }

    /// Has the operation's waker, if it has one, called once the lock is released.
    #[inline]
    pub(super) fn schedule(&mut self, operation: OperationId) {
        let waker = match operation {
            OperationId::Receive(id) => self.receives.get_mut(id as usize).and_then(Option::take),
            OperationId::Send(transfer) => self.sends.remove(&transfer).flatten(),
        };
        if let Some(waker) = waker {
            self.pending.push(waker);
        }
    }

    pub(super) fn schedule_all(&mut self) {
        self.pending.extend(self.receives.drain(..).flatten());
        self.pending.extend(self.sends.drain().filter_map(|(_, waker)| waker));
    }
}
