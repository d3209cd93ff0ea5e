//! What one rank's end, gateway and inbox share with the coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::mpsc::Sender;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use rankwire_core::Rank;
use rankwire_core::transport::{Communicator, Fate, Wakes};
use tokio::sync::watch;

/// Work for the coordinator's thread, which cannot be done under an endpoint's lock.
pub(super) enum Event {
    StateChanged,
    Wake(Wakes),
    Close(Box<dyn Communicator>),
}

pub(in crate::service) struct Handover {
    state: Mutex<State>,
    changes: watch::Sender<()>,
    events: Sender<Event>,
    /// How long a lost process is awaited, where its absence would end the service.
    timeout: Duration,
    /// Whether `next_end` is present, for the path of each poll.
    pub(super) has_next_end: AtomicBool,
    /// The end can revive peers, and the inbox has yet to act on that.
    pub(super) has_new_successors: AtomicBool,
}

#[derive(Default)]
pub(super) struct State {
    /// For each rank that has been restarted, how many times that was when this rank revived it.
    pub restart_counts: BTreeMap<Rank, u32>,
    /// The peers whose failure the gateway has dealt with, until they are revived.
    pub failed_ranks: BTreeSet<Rank>,
    /// Those of them that have a successor.
    pub replaced_ranks: BTreeSet<Rank>,
    pub next_end: Option<Box<dyn Communicator>>,
    /// A peer has moved to an end of which this rank has yet to get its own.
    pub is_behind: bool,
    pub alarm: Option<Waker>,
    /// How this rank has ended.
    pub fate: Option<Fate>,
}

impl Handover {
    pub(super) fn new(restart_counts: BTreeMap<Rank, u32>, timeout: Duration, events: Sender<Event>) -> Handover {
        let (changes, has_next_end, has_new_successors) = Default::default();
        let state = Mutex::new(State { restart_counts, ..State::default() });
        Handover { state, changes, events, timeout, has_next_end, has_new_successors }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changes.send_replace(());
        self.post(Event::StateChanged);
        result
    }

    /// The coordinator's thread lasts until every local rank has ended.
    pub(super) fn post(&self, event: Event) {
        drop(self.events.send(event));
    }

    pub fn copy_restart_counts(&self) -> BTreeMap<Rank, u32> {
        self.lock().restart_counts.clone()
    }

    /// Returns true once for each time that peers have become ready to be revived.
    #[inline]
    pub fn take_new_successors(&self) -> bool {
        self.has_new_successors.load(Acquire) && self.has_new_successors.swap(false, AcqRel)
    }

    /// Calls `wake` whenever [`take_new_successors`](Self::take_new_successors) has something to report. Never returns.
    pub async fn watch_successors(&self, wake: impl Fn()) {
        let mut changes = self.changes.subscribe();
        loop {
            self.has_new_successors.load(Acquire).then(&wake);
            changes.changed().await.expect("the sender outlives the wait");
        }
    }

    /// Lets the failed `peer` be replaced, and waits until this rank has revived it. Returns its restart count.
    pub async fn wait_for_successor(&self, peer: Rank) -> u32 {
        let mut changes = self.changes.subscribe();
        self.update(|state| state.failed_ranks.insert(peer));
        while self.lock().failed_ranks.contains(&peer) {
            changes.changed().await.expect("the sender outlives the wait");
        }
        self.lock().restart_counts[&peer]
    }

    /// Completes after the timeout, unless successors have come that this rank is too busy for, or it has ended.
    pub async fn wait_for_timeout(&self) {
        let is_waiting = |state: &State| state.replaced_ranks.is_empty() && state.fate.is_none();
        loop {
            tokio::time::sleep(self.timeout).await;
            if is_waiting(&self.lock()) {
                return;
            }
        }
    }
}
