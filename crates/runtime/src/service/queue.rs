//! The requests that wait for one rank. The queue outlives the rank's incarnations, so a restart loses none of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crossbeam_utils::CachePadded;
use metrics::Gauge;
use rankwire_core::{Error, Rank, Step};

use super::SpinLock;
use super::inline_task::InlineTask;
use super::penalty::CallerHistory;
use super::permits::Permits;
use super::rank_state::RankState;
use super::request::Request;

/// A request that takes room, and one that does not: it is to all ranks, or its own process has made room for it.
pub(super) struct Entry<Q, R> {
    pub request: Request<Q, R>,
    pub holds_permit: bool,
}

pub(super) struct RequestQueue<Q, R> {
    pub rank: Rank,
    pub state: Arc<RankState>,
    /// One for each request of this process to this rank alone that there is room for.
    pub permits: Arc<Permits>,
    /// Used only if the rank is a task of the host's runtime.
    pub task: Arc<InlineTask>,
    pub history: CallerHistory,
    depth: Gauge,
    incoming: CachePadded<SpinLock<Incoming<Q, R>>>,
    /// The oldest entries. The rank takes all of `incoming` at once, so that it rarely contends with the callers.
    batch: CachePadded<SpinLock<VecDeque<Entry<Q, R>>>>,
}

struct Incoming<Q, R> {
    entries: VecDeque<Entry<Q, R>>,
    waiter: Waiter<Waker>,
    /// Why no further request is accepted.
    refusal: Option<Box<Error>>,
}

/// How a rank that found its queue empty learns of the next request.
#[derive(Default)]
pub(super) enum Waiter<W> {
    /// It checks again by itself.
    #[default]
    None,
    /// Its driver spins on the signal in its [`RankState`].
    Driver,
    Task(W),
}

impl<Q, R> RequestQueue<Q, R> {
    pub fn new(rank: Rank, state: RankState, capacity: usize, depth: Gauge) -> Self {
        RequestQueue {
            rank,
            state: Arc::new(state),
            permits: Arc::new(Permits::new(capacity)),
            task: Arc::new(InlineTask::new()),
            history: CallerHistory::default(),
            depth,
            incoming: SpinLock::new(Incoming { entries: VecDeque::new(), waiter: Waiter::None, refusal: None }).into(),
            batch: Default::default(),
        }
    }

    /// Adds `entry`, and returns a waker to call outside the caller's locks. A refused entry is dropped.
    #[inline]
    pub fn push(&self, entry: Entry<Q, R>) -> Step<Option<Waker>> {
        let mut incoming = self.incoming.lock();
        if let Some(error) = &incoming.refusal {
            let error = error.clone();
            drop(incoming);
            entry.holds_permit.then(|| self.permits.release());
            return Err(error);
        }
        incoming.entries.push_back(entry);
        let waiter = std::mem::take(&mut incoming.waiter);
        drop(incoming);
        let waker = self.signal(waiter);
        self.depth.increment(1);
        Ok(waker)
    }

    /// Signals a driver, or returns the waker of a task.
    #[inline]
    fn signal(&self, waiter: Waiter<Waker>) -> Option<Waker> {
        match waiter {
            Waiter::None => {}
            Waiter::Driver => self.state.raise_signal(),
            Waiter::Task(waker) => return Some(waker),
        }
        None
    }

    /// Takes the oldest entry, or `None` once the queue is closed and empty. If it has to wait, it stores what
    /// `get_waiter` returns.
    #[inline]
    pub fn poll_pop<'a>(&self, get_waiter: impl FnOnce() -> Waiter<&'a Waker>) -> Poll<Option<Entry<Q, R>>> {
        let mut batch = self.batch.lock();
        if batch.is_empty() {
            let mut incoming = self.incoming.lock();
            if incoming.entries.is_empty() {
                if incoming.refusal.is_some() {
                    return Poll::Ready(None);
                }
                let waiter = match (get_waiter(), &incoming.waiter) {
                    (Waiter::Task(new), Waiter::Task(old)) if new.will_wake(old) => return Poll::Pending,
                    (Waiter::Task(waker), _) => Waiter::Task(waker.clone()),
                    (Waiter::Driver, _) => Waiter::Driver,
                    (Waiter::None, _) => Waiter::None,
                };
                let _old = std::mem::replace(&mut incoming.waiter, waiter);
                drop((incoming, batch));
                return Poll::Pending;
            }
            std::mem::swap(&mut *batch, &mut incoming.entries);
        }
        Poll::Ready(batch.pop_front())
    }

    /// Undoes [`poll_pop`](Self::poll_pop).
    pub fn push_front(&self, entry: Entry<Q, R>) {
        self.batch.lock().push_front(entry);
    }

    /// Frees the room of an entry that has been popped for good.
    #[inline]
    pub fn release(&self, entry: Entry<Q, R>) -> Request<Q, R> {
        entry.holds_permit.then(|| self.permits.release());
        self.depth.decrement(1);
        entry.request
    }

    pub fn is_empty(&self) -> bool {
        let batch = self.batch.lock();
        batch.is_empty() && self.incoming.lock().entries.is_empty()
    }

    /// Refuses further requests with `error`, unless it refuses them already. The rank still gets the others.
    pub fn close(&self, error: Error) {
        self.incoming.lock().refusal.get_or_insert(error.into());
        self.wake();
    }

    /// Has whoever waits for an entry poll again.
    pub fn wake(&self) {
        let waiter = std::mem::take(&mut self.incoming.lock().waiter);
        self.signal(waiter).into_iter().for_each(Waker::wake);
    }

    /// Like [`close`](Self::close), and answers the waiting requests with `error`.
    pub fn fail(&self, error: &Error) {
        self.close(error.clone());
        while let Poll::Ready(Some(entry)) = self.poll_pop(|| Waiter::None) {
            self.release(entry).responder.fail(self.rank, error.clone());
        }
    }
}
