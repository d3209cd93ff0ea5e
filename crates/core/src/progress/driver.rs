//! Polls a rank's root future, its adopted tasks and its transport.
//!
//! While a driver polls its future, the operations inside need no waker and leave the transport unarmed: the driver
//! watches both and polls again. Before it sleeps it polls once more as an executor would, and they register as usual.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::poll_owner::{DriverId, DriverScope};
use super::shared::Shared;
use super::timer::TimerKind;
use super::yielding::{defer_wake, enter_host_driver, take_yield_flag};
use crate::{Spin, SpinTimeout};

/// Checks of the transport between yields to the executor, which other tasks on this thread are waiting for.
const CHECKS_PER_YIELD: u32 = 128;
/// Polls of a busy future between yields to the executor.
const POLLS_PER_YIELD: u32 = 256;
/// The same on a host's runtime, whose other tasks are more urgent.
const COOPERATIVE_POLLS_PER_YIELD: u32 = 8;
/// A rank that offers its core to other processes checks again at once, unless their turns have taken this long.
const MAX_IDLE_TIME_PER_YIELD: Duration = Duration::from_micros(50);
/// Polls between searches for an operation that waits beside others which keep the driver busy.
const POLLS_PER_SLOW_WAIT_CHECK: usize = 4096;

struct DriverState<'a> {
    shared: &'a Arc<Shared>,
    /// It has told the engine that it polls the transport.
    is_awake: bool,
    idle_since: Option<Instant>,
    spin_timeout: SpinTimeout,
    /// When it went to sleep, if its timeout adapts to that.
    slept_at: Option<Instant>,
    /// Its entry among those that a ready task wakes.
    registration: Option<DriverId>,
    polls_until_slow_wait_check: usize,
}

impl DriverState<'_> {
    /// Waits for something that is worth another poll. Returns false if nothing came.
    #[inline]
    fn spin(&mut self, event_count: u32) -> bool {
        self.is_awake = true;
        self.polls_until_slow_wait_check -= 1;
        if self.polls_until_slow_wait_check == 0 {
            self.check_slow_waits();
        }
        let request_source = self.shared.request_source.get();
        for _ in 0..if self.shared.settings.spin.owns_core() { CHECKS_PER_YIELD } else { 1 } {
            let mut engine = self.shared.lock();
            engine.is_driver_awake = true;
            if self.shared.get_event_count() != event_count
                || engine.transport.as_mut().is_some_and(|transport| transport.ready())
                || request_source.is_some_and(|source| source.take_signal())
            {
                self.idle_since = None;
                return true;
            }
            drop(engine);
            std::hint::spin_loop();
        }
        false
    }

    #[cold]
    fn check_slow_waits(&mut self) {
        let mut engine = self.shared.lock();
        self.polls_until_slow_wait_check = POLLS_PER_SLOW_WAIT_CHECK + engine.protocol.receives.capacity();
        if engine.protocol.has_slow_waits() {
            engine.request_timer(TimerKind::SlowWait);
        }
    }

    fn stop_polling(&mut self) {
        (self.is_awake, self.idle_since) = (false, None);
        let mut engine = self.shared.lock();
        engine.is_driver_awake = false;
        engine.serve_sleeping_operations();
    }

    #[inline]
    fn poll_ready_tasks(&self) {
        if self.shared.has_ready_tasks.load(Relaxed) {
            self.shared.poll_ready_tasks();
        }
    }

    /// Sees to it that the started operations advance although the driver returns to its executor.
    #[inline]
    fn prepare_to_sleep(&mut self, waker: &Waker) {
        let id = DriverId::new(self.shared, waker);
        if self.registration != Some(id) {
            self.register(Some((id, waker)));
        }
        if self.spin_timeout.is_adaptive() && !take_yield_flag() {
            self.slept_at = Some(Instant::now());
        }
        if self.shared.has_ready_tasks.load(Relaxed) {
            waker.wake_by_ref();
        }
        // The future may wait for something that does not adopt them, such as a timer or a shuffle.
        if self.shared.has_unadopted_tasks.load(Relaxed) {
            self.shared.lock().request_timer(TimerKind::SlowWait);
        }
    }

    #[cold]
    fn register(&mut self, entry: Option<(DriverId, &Waker)>) {
        let mut engine = self.shared.lock();
        let drivers = &mut engine.tasks.drivers;
        let old = drivers.iter().position(|(id, _)| Some(*id) == self.registration).map(|index| drivers.remove(index));
        drivers.extend(entry.map(|(id, waker)| (id, waker.clone())));
        self.registration = entry.map(|(id, _)| id);
        drop(engine);
        drop(old);
    }
}

impl Drop for DriverState<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_awake {
            self.stop_polling();
        }
        if self.registration.is_some() {
            self.register(None);
        }
    }
}

pin_project_lite::pin_project! {
    pub(super) struct Drive<'a, F> {
        #[pin]
        future: F,
        state: DriverState<'a>,
    }
}

impl<'a, F> Drive<'a, F> {
    #[inline]
    pub fn new(shared: &'a Arc<Shared>, future: F) -> Self {
        let polls_until_slow_wait_check = POLLS_PER_SLOW_WAIT_CHECK;
        let state = DriverState {
            shared,
            is_awake: false,
            idle_since: None,
            spin_timeout: shared.settings.spin_timeout,
            slept_at: None,
            registration: None,
            polls_until_slow_wait_check,
        };
        Drive { future, state }
    }
}

impl<F: Future> Drive<'_, F> {
    /// Polls until the future completes or the driver should yield. Returns `None` if it should sleep.
    #[inline(always)]
    fn poll_busily(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Option<Poll<F::Output>> {
        let this = self.project();
        let (mut future, state) = (this.future, this.state);
        let shared = state.shared;
        let owns_thread = shared.settings.spin.owns_thread();
        if let Some(slept_at) = state.slept_at.take() {
            state.spin_timeout.record_sleep(slept_at.elapsed());
        }
        if state.spin_timeout.is_zero() {
            shared.engine.release_bias();
            return None;
        }
        if owns_thread {
            shared.engine.set_home_thread();
        }
        for _ in 0..if owns_thread { POLLS_PER_YIELD } else { COOPERATIVE_POLLS_PER_YIELD } {
            let event_count = shared.get_event_count();
            let scope = DriverScope::enter(DriverId::new(shared, cx.waker()));
            state.poll_ready_tasks();
            let (poll, is_waiting) = (future.as_mut().poll(cx), scope.has_waiting_operation());
            drop(scope);
            if poll.is_ready() {
                return Some(poll);
            }
            if !is_waiting {
                // The future waits for something else, or polls its operations only when they are woken.
                let mut engine = shared.lock();
                if !engine.has_sleeping_operations() {
                    drop(engine);
                    state.stop_polling();
                    state.prepare_to_sleep(cx.waker());
                    return Some(Poll::Pending);
                }
                engine.drain();
            }
            if state.spin(event_count) {
                continue;
            }
            let idle_time = state.idle_since.get_or_insert_with(Instant::now).elapsed();
            if shared.settings.spin.should_retry(idle_time, state.spin_timeout) {
                if shared.settings.spin == Spin::YieldTaskAndCore && idle_time < MAX_IDLE_TIME_PER_YIELD {
                    continue;
                }
                break;
            }
            state.stop_polling();
            shared.engine.release_bias();
            return None;
        }
        // Among tasks that take turns the executor is never idle, so it serves its timers and I/O at its own interval.
        if owns_thread || shared.settings.spin == Spin::YieldTask {
            cx.waker().wake_by_ref();
        } else {
            defer_wake(shared, cx.waker());
        }
        Some(Poll::Pending)
    }
}

impl<F: Future> Future for Drive<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let shared = self.state.shared;
        let _host_guard = shared.settings.spin.is_on_host().then(|| enter_host_driver(shared, cx.waker()));
        let mut _scope = None;
        if self.state.shared.settings.spin != Spin::Never {
            if let Some(poll) = self.as_mut().poll_busily(cx) {
                return poll;
            }
            _scope = Some(DriverScope::enter(DriverId::NONE));
        }
        let this = self.project();
        this.state.poll_ready_tasks();
        let poll = this.future.poll(cx);
        if poll.is_pending() {
            this.state.prepare_to_sleep(cx.waker());
        }
        poll
    }
}
