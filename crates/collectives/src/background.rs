//! Protocol work that must go on while a rank's body is busy with something else.
//!
//! Like the engine's matching, it is done by whichever thread wakes it. So it needs no thread or runtime of its own,
//! and under a simulator it is as repeatable as the rest.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use rankwire_core::{Clock, Comm, Sleep};

/// The most polls that one wake-up costs its thread, which may have heartbeats to send. Timers take over the rest.
const TURN: usize = 64;
const LATER: Duration = Duration::from_millis(1);

thread_local! {
    /// Present while this thread is polling. Tasks wake each other, and would otherwise nest without limit.
    static WOKEN: RefCell<Option<VecDeque<Arc<Background>>>> = const { RefCell::new(None) };
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A future that is polled by its wakers. It lives until it completes or is cancelled.
pub(crate) struct Background {
    slot: Mutex<Slot>,
    clock: Arc<dyn Clock>,
}

#[derive(Default)]
struct Slot {
    /// Out while a thread polls it.
    future: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    woken_while_out: bool,
    cancelled: bool,
    timer: Option<Sleep>,
}

impl Background {
    pub fn start(comm: &Comm, future: impl Future<Output = ()> + Send + 'static) -> Arc<Background> {
        let slot = Mutex::new(Slot { future: Some(Box::pin(future)), ..Slot::default() });
        let task = Arc::new(Background { slot, clock: comm.endpoint().settings().clock.clone() });
        task.wake_by_ref();
        task
    }

    pub fn cancel(&self) {
        let cancelled = std::mem::replace(&mut *lock(&self.slot), Slot { cancelled: true, ..Slot::default() });
        drop(cancelled);
    }

    /// Returns whether it must be polled again.
    fn poll(self: &Arc<Self>) -> bool {
        let mut slot = lock(&self.slot);
        slot.woken_while_out = slot.future.is_none();
        let Some(mut future) = slot.future.take() else { return false };
        drop(slot);
        if future.as_mut().poll(&mut Context::from_waker(&self.clone().into())).is_ready() {
            return false;
        }
        let mut slot = lock(&self.slot);
        if !slot.cancelled {
            slot.future = Some(future);
        }
        slot.woken_while_out
    }

    fn postpone(self: &Arc<Self>) {
        let (mut slot, waker) = (lock(&self.slot), self.clone().into());
        while slot.timer.insert(self.clock.sleep(LATER)).as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {}
    }
}

impl Wake for Background {
    fn wake(self: Arc<Self>) {
        let outermost = WOKEN.with_borrow_mut(|woken| {
            let outermost = woken.is_none();
            woken.get_or_insert_default().push_back(self);
            outermost
        });
        if !outermost {
            return;
        }
        let mut polls = 0;
        while let Some(task) = WOKEN.with_borrow_mut(|woken| woken.as_mut()?.pop_front()) {
            polls += 1;
            if polls > TURN {
                task.postpone();
            } else if task.poll() {
                task.wake();
            }
        }
        WOKEN.set(None);
    }
}

/// State that background work changes and callers wait on.
#[derive(Default)]
pub(crate) struct Watched<T>(Mutex<(T, Vec<Waker>)>);

impl<T> Watched<T> {
    /// Uses the state without waking anybody. `access` must not communicate, since that can run background work.
    pub fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        access(&mut lock(&self.0).0)
    }

    pub fn update(&self, change: impl FnOnce(&mut T)) {
        let mut guard = lock(&self.0);
        change(&mut guard.0);
        let waiting = std::mem::take(&mut guard.1);
        drop(guard);
        waiting.into_iter().for_each(Waker::wake);
    }

    /// Tries `attempt` after each update, until it gives something.
    pub fn until<R>(&self, mut attempt: impl FnMut(&mut T) -> Option<R>) -> impl Future<Output = R> {
        poll_fn(move |cx| {
            let (state, waiting) = &mut *lock(&self.0);
            let found = attempt(state);
            if found.is_none() && !waiting.iter().any(|waker| waker.will_wake(cx.waker())) {
                waiting.push(cx.waker().clone());
            }
            found.map_or(Poll::Pending, Poll::Ready)
        })
    }
}
