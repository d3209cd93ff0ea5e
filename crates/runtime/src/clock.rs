//! Timeouts from tokio's timer, and heavy work on its blocking threads.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use rankwire_core::{Clock, Sleep};
use tokio::runtime::Handle;

/// The timer of the runtime that the supervisor is on, which keeps running when a rank blocks its own thread.
pub(crate) struct TokioClock(pub Handle);

impl Clock for TokioClock {
    fn sleep(&self, duration: Duration) -> Sleep {
        let _runtime = self.0.enter();
        let (mut sleep, mut waker) = (Box::pin(tokio::task::unconstrained(tokio::time::sleep(duration))), None);
        Box::pin(poll_fn(move |cx| poll_without_waking(sleep.as_mut(), &mut waker, cx)))
    }

    fn defer_wake(&self, waker: &Waker) {
        if pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker)).is_ready() {
            waker.wake_by_ref();
        }
    }

    /// tokio keeps the last task that a worker has woken for that worker alone. A newer one displaces it.
    fn share_woken_tasks(&self) {
        self.0.spawn(async {});
    }

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        self.0.spawn_blocking(work);
    }
}

thread_local! {
    /// While this thread polls a timer: whether that has called its waker.
    static WAS_WOKEN: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Passes wakeups on, except those from inside a poll of its timer.
struct TimerWaker(Waker);

impl Wake for TimerWaker {
    fn wake(self: Arc<Self>) {
        match WAS_WOKEN.get() {
            Some(_) => WAS_WOKEN.set(Some(true)),
            None => self.0.wake_by_ref(),
        }
    }
}

/// Polls `timer` as [`Clock::sleep`] requires. tokio calls the waker inside the poll if the timer fires while it
/// registers that, and the caller may hold a lock that its waker takes.
fn poll_without_waking(
    mut timer: Pin<&mut impl Future<Output = ()>>,
    cached_waker: &mut Option<Arc<TimerWaker>>,
    cx: &Context<'_>,
) -> Poll<()> {
    cached_waker.take_if(|cached| !cached.0.will_wake(cx.waker()));
    let waker = Waker::from(cached_waker.get_or_insert_with(|| Arc::new(TimerWaker(cx.waker().clone()))).clone());
    loop {
        /// Ends the poll, also if tokio panics because its runtime has shut down.
        struct PollScope;

        impl Drop for PollScope {
            fn drop(&mut self) {
                WAS_WOKEN.set(None);
            }
        }

        let _scope = PollScope;
        WAS_WOKEN.set(Some(false));
        let poll = timer.as_mut().poll(&mut Context::from_waker(&waker));
        if poll.is_ready() || WAS_WOKEN.get() != Some(true) {
            return poll;
        }
    }
}

#[test]
fn a_timer_that_wakes_inside_its_poll_is_polled_again_instead() {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    struct WakeCounter(AtomicUsize);

    impl Wake for WakeCounter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    let counter = Arc::new(WakeCounter(AtomicUsize::new(0)));
    let (waker, mut registered) = (Waker::from(counter.clone()), Vec::new());
    let timer = poll_fn(|cx| {
        registered.push(cx.waker().clone());
        if registered.len() == 1 {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    });
    assert!(poll_without_waking(pin!(timer), &mut None, &Context::from_waker(&waker)).is_pending());
    assert_eq!((registered.len(), counter.0.load(Relaxed)), (2, 0));
    registered[1].wake_by_ref();
    assert_eq!(counter.0.load(Relaxed), 1);
}
