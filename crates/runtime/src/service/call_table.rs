//! The requests that one incarnation of a rank has begun and not answered.
//!
//! Their responders are kept here and not in the handlers' [`Call`](super::Call)s, so that callers get an error when
//! the rank fails or is stopped, even if a blocked thread or a stray task holds the call.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};

use rankwire_core::{Comm, Error};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::SpinLock;
use super::rank_state::RankState;
use super::request::{Responder, Slot};

#[repr(align(128))]
pub(super) struct CallTable<R> {
    pub world: Comm,
    pub state: Arc<RankState>,
    calls: SpinLock<Calls<R>>,
    /// The supervisor has something to do. Written under the lock.
    needs_supervisor: AtomicBool,
    is_closed: AtomicBool,
    has_succeeded: AtomicBool,
}

struct Calls<R> {
    responders: Slab<Responder<R>>,
    /// The communicators that are in no request, by their slot's key.
    idle_comms: FxHashMap<u64, Option<Box<SlotComm>>>,
    dropped: Dropped<R>,
    supervisor: Option<Waker>,
    /// The rank's body has returned, and its supervisor waits for the last reply.
    is_draining: bool,
}

/// What the rank has dropped. Only its supervisor can tell whether that was part of a failure.
pub(super) struct Dropped<R> {
    pub responders: Vec<Responder<R>>,
    pub has_inbox: bool,
}

impl<R> Default for Dropped<R> {
    fn default() -> Self {
        Dropped { responders: Vec::new(), has_inbox: false }
    }
}

/// The communicator of a request to all ranks, while a handler has it.
pub(super) struct SlotComm {
    slot_key: u64,
    pub name: u64,
    pub comm: Comm,
}

impl<R> CallTable<R> {
    pub fn new(world: Comm, state: Arc<RankState>) -> Self {
        let (responders, idle_comms, dropped) = Default::default();
        let calls = SpinLock::new(Calls { responders, idle_comms, dropped, supervisor: None, is_draining: false });
        CallTable {
            world,
            state,
            calls,
            needs_supervisor: false.into(),
            is_closed: false.into(),
            has_succeeded: false.into(),
        }
    }

    /// Whether the incarnation has ended.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    /// Whether the incarnation has replied to any request with success.
    pub fn has_succeeded(&self) -> bool {
        self.has_succeeded.load(Acquire)
    }

    #[inline]
    pub fn record_success(&self) {
        self.has_succeeded.store(true, Release);
    }

    /// Returns the key of the call, and for a request to all ranks its communicator in the epoch `epoch_id`.
    #[inline]
    pub fn insert(&self, responder: Responder<R>, slot: Option<Slot>, epoch_id: u64) -> (usize, Option<Box<SlotComm>>) {
        let mut calls = self.calls.lock();
        let key = calls.responders.insert(responder);
        let Some(slot) = slot else { return (key, None) };
        let (name, idle) = (slot.get_comm_name(epoch_id), calls.idle_comms.entry(slot.key).or_default().take());
        drop(calls);
        let create = || SlotComm { slot_key: slot.key, name, comm: self.world.endpoint().create_request_comm(name) };
        (key, Some(idle.filter(|idle| idle.name == name).unwrap_or_else(|| Box::new(create()))))
    }

    /// Takes the responder of a call that is being answered, and keeps its communicator if that is given.
    #[inline]
    pub fn remove(&self, key: usize, reusable: Option<Box<SlotComm>>) -> Option<Responder<R>> {
        let mut calls = self.calls.lock();
        let responder = calls.responders.try_remove(key)?;
        let replaced = reusable.and_then(|it| calls.idle_comms.insert(it.slot_key, Some(it)));
        let waker = if calls.is_draining { calls.supervisor.clone() } else { None };
        drop(calls);
        drop(replaced);
        waker.into_iter().for_each(Waker::wake);
        Some(responder)
    }

    /// Returns `None` if the call has been failed.
    pub fn with_responder<T>(&self, key: usize, access: impl FnOnce(&mut Responder<R>) -> T) -> Option<T> {
        self.calls.lock().responders.get_mut(key).map(access)
    }

    /// Notes that the call `key`, or with `None` the inbox, was dropped.
    pub fn record_drop(&self, key: Option<usize>) {
        let mut calls = self.calls.lock();
        let responder = key.and_then(|key| calls.responders.try_remove(key));
        calls.dropped.responders.extend(responder);
        calls.dropped.has_inbox |= key.is_none();
        self.needs_supervisor.store(true, Release);
        let waker = calls.supervisor.clone();
        drop(calls);
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn set_supervisor(&self, waker: Waker) {
        let _old = self.calls.lock().supervisor.replace(waker);
    }

    #[inline]
    pub fn take_dropped(&self) -> Option<Dropped<R>> {
        self.needs_supervisor.load(Acquire).then(|| {
            let mut calls = self.calls.lock();
            self.needs_supervisor.store(false, Release);
            std::mem::take(&mut calls.dropped)
        })
    }

    /// Waits, on the supervisor's task, until every call has been answered or dropped.
    pub fn poll_drained(&self, _: &mut Context<'_>) -> Poll<()> {
        let mut calls = self.calls.lock();
        calls.is_draining = true;
        if !calls.responders.is_empty() {
            return Poll::Pending;
        }
        let idle_comms = std::mem::take(&mut calls.idle_comms);
        drop(calls);
        drop(idle_comms);
        Poll::Ready(())
    }

    /// Ends the incarnation, and answers its calls with `error`.
    pub fn fail(&self, error: &Error) {
        self.is_closed.store(true, Release);
        let mut calls = self.calls.lock();
        let mut responders = std::mem::take(&mut calls.dropped.responders);
        responders.extend(calls.responders.drain());
        let _released = (std::mem::take(&mut calls.idle_comms), calls.supervisor.take());
        drop(calls);
        responders.into_iter().for_each(|responder| responder.fail(self.world.rank(), error.clone()));
    }
}
