//! Lets a caller on the host's runtime poll an idle rank itself, which spares a short request two trips through tokio's
//! scheduler. A rank is left to its own task if its poll takes long, so that ranks still work in parallel, or if callers
//! on several threads compete for it, so that it takes their requests in batches and stays in one core's cache.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rankwire_core::get_thread_id;
use rankwire_core::transport::Fate;
use tokio::runtime::{Handle, Id};
use tracing::Span;

use super::penalty::CallerHistory;
use crate::rank::RankFuture;

/// About what it takes to wake another worker, which could have run a longer poll in parallel.
const MAX_INLINE_TIME: Duration = Duration::from_micros(10);
/// Added for the first rank, whose poll finds the caches cold if requests are rare.
const COLD_START_TIME: Duration = Duration::from_micros(20);
const MAX_PENALTY: u32 = 1 << 12;

thread_local! {
    /// A handler that calls a service must not nest the polls of ranks.
    static IS_POLLING: Cell<bool> = const { Cell::new(false) };
}

#[repr(align(128))]
pub(super) struct InlineTask {
    state: Mutex<State>,
    /// The task found the state locked, and the caller that holds it must wake the task again.
    needs_wake: AtomicBool,
}

struct State {
    future: Option<RankFuture>,
    /// Set if a caller's poll ended the future.
    fate: Option<Fate>,
    waker: Waker,
    /// The span that the task runs in.
    span: Span,
}

/// Drops the future with its task.
struct FutureGuard(Arc<InlineTask>);

impl Drop for FutureGuard {
    fn drop(&mut self) {
        let _future = self.0.state.lock().unwrap_or_else(PoisonError::into_inner).future.take();
    }
}

impl InlineTask {
    pub fn new() -> InlineTask {
        let (waker, span) = (Waker::noop().clone(), Span::none());
        let state = Mutex::new(State { future: None, fate: None, waker, span });
        InlineTask { state, needs_wake: false.into() }
    }

    /// The future for the rank's own task.
    pub fn attach(self: Arc<Self>, future: RankFuture) -> RankFuture {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).future = Some(future);
        let guard = FutureGuard(self);
        Box::pin(poll_fn(move |cx| guard.0.poll_as_task(cx)))
    }

    #[inline]
    fn poll_as_task(&self, cx: &mut Context<'_>) -> Poll<Fate> {
        let retry_lock = |_| {
            self.needs_wake.store(true, Relaxed);
            fence(SeqCst);
            self.state.try_lock()
        };
        let Ok(mut state) = self.state.try_lock().or_else(retry_lock) else { return Poll::Pending };
        if !state.waker.will_wake(cx.waker()) {
            (state.waker, state.span) = (cx.waker().clone(), Span::current());
        }
        match &mut state.future {
            Some(future) => future.as_mut().poll(cx),
            None => Poll::Ready(state.fate.take().expect("the rank has ended once")),
        }
    }

    /// Polls the rank in place of a call of `waker`, which is all that it waits for. Returns whether it did.
    #[inline]
    fn try_poll(&self, waker: &Waker) -> bool {
        let Ok(mut guard) = self.state.try_lock() else { return false };
        let state = &mut *guard;
        let mut has_polled = false;
        if let Some(future) = state.future.as_mut().filter(|_| state.waker.will_wake(waker)) {
            let _span = state.span.enter();
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(fate) => (state.future, state.fate) = (None, Some(fate)),
                Poll::Pending => has_polled = true,
            }
        }
        let other_waker = (!has_polled).then(|| state.waker.clone());
        drop(guard);
        fence(SeqCst);
        if self.needs_wake.load(Relaxed) && self.needs_wake.swap(false, Relaxed) {
            other_waker.as_ref().unwrap_or(waker).wake_by_ref();
        }
        has_polled
    }
}

/// Clears [`IS_POLLING`], also on a panic.
struct PollingGuard;

impl Drop for PollingGuard {
    #[inline]
    fn drop(&mut self) {
        IS_POLLING.set(false);
    }
}

/// Returns false at the first long poll, which shows that the request is long on the other ranks too.
#[inline]
fn poll_while_short<'a>(ranks: &mut impl Iterator<Item = (&'a InlineTask, Waker)>) -> bool {
    IS_POLLING.set(true);
    let (_guard, mut start) = (PollingGuard, Instant::now() + COLD_START_TIME);
    ranks.all(|(task, waker)| {
        if !task.try_poll(&waker) {
            waker.wake();
        }
        let now = Instant::now();
        now - std::mem::replace(&mut start, now) <= MAX_INLINE_TIME
    })
}

/// Polls or wakes the idle ranks that have been given one request. They are tasks of the runtime `runtime_id`.
#[inline]
pub(super) fn poll_or_wake<'a>(
    mut ranks: impl Iterator<Item = (&'a InlineTask, Waker)>,
    runtime_id: Id,
    history: &CallerHistory,
) {
    let is_on_runtime = || Handle::try_current().is_ok_and(|runtime| runtime.id() == runtime_id);
    if history.penalty.try_enter() && !IS_POLLING.get() {
        let has_paid = match [0, get_thread_id()].contains(&history.thread_id.load(Relaxed)) {
            true if !is_on_runtime() => return ranks.for_each(|(_, waker)| waker.wake()),
            true => poll_while_short(&mut ranks),
            false => false,
        };
        history.thread_id.store(if has_paid { get_thread_id() } else { 0 }, Relaxed);
        if has_paid { history.penalty.record_success() } else { history.penalty.record_failure(MAX_PENALTY) }
    }
    ranks.for_each(|(_, waker)| waker.wake());
}
