//! The thread that polls a process's back end when its ranks do not.
//!
//! While ranks are polling, every arrival would wake a thread that slept on the back end's descriptor, and take a core
//! from them. So then it only checks every few milliseconds. Otherwise it sleeps on the descriptor.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rankwire_core::Result;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::backend::{Backend, PollScope};
use crate::hub::Hub;

/// The longest that a batch waits for a rank that has begun to compute.
const FLUSH_INTERVAL: Duration = Duration::from_millis(1);
/// The same for what arrives, while the ranks leave nothing undone. Each check takes about 20 µs from one of them.
const CHECK_INTERVAL: Duration = Duration::from_millis(4);
/// The first backoff when the back end can neither advance nor be slept on. It grows up to [`FLUSH_INTERVAL`].
const MIN_BACKOFF: Duration = Duration::from_micros(20);
/// Each backoff is longer than the last by its length over this, which makes it about that share of the wait so far.
const IDLE_BACKOFF_DIVISOR: u32 = 8;
/// The same during a transfer, of which a back end may move a few fragments at each poll without being able to tell.
const TRANSFER_BACKOFF_DIVISOR: u32 = 256;
/// Polls between chances for the ranks to take the lock.
const MAX_POLL_COUNT: usize = 16;

/// A hub, and what its ranks and its progress thread tell each other.
pub(crate) struct Driver<B> {
    pub hub: Hub<B>,
    /// A rank has polled since the thread last checked.
    was_polled: bool,
    /// A rank has left work undone since then.
    had_work: bool,
    /// The thread will check again within [`FLUSH_INTERVAL`], without being signalled.
    is_check_imminent: bool,
    /// Until it checks again, it leaves arrivals to the ranks.
    pub is_ignoring_arrivals: bool,
}

/// What the thread does until its next check.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    None,
    /// For [`FLUSH_INTERVAL`], while the ranks poll.
    Flush,
    /// For [`CHECK_INTERVAL`], while they poll and each of their sends leaves at once.
    Check,
    Backoff,
    /// For the back end's descriptor.
    Event,
}

impl<B: Backend> Driver<B> {
    /// Sends the batches and polls, on behalf of a rank. Returns whether anything happened.
    #[inline]
    pub fn poll_for_rank(&mut self, scope: PollScope) -> bool {
        self.was_polled = true;
        self.hub.flush_batches(false);
        self.hub.poll(scope)
    }

    /// Does what the ranks have left undone. After a wait that timed out, any batch has had its time to fill.
    fn check(&mut self, has_timed_out: bool) -> Wait {
        let (was_polled, had_work) = (std::mem::take(&mut self.was_polled), std::mem::take(&mut self.had_work));
        let hub = &mut self.hub;
        if has_timed_out {
            hub.flush_batches(!was_polled);
        }
        if was_polled && !hub.state.needs_wakeup_thread() && !hub.state.has_ended() {
            return if had_work || hub.has_work() { Wait::Flush } else { Wait::Check };
        }
        for poll_count in 0..MAX_POLL_COUNT {
            if !hub.poll(PollScope::All) {
                return match hub.backend.arm() {
                    _ if hub.state.has_batches() && !hub.state.needs_wakeup_thread() => Wait::Flush,
                    _ if hub.state.has_batches() => Wait::Backoff,
                    true => Wait::Event,
                    false if poll_count > 0 || hub.poll(PollScope::All) => Wait::None,
                    false if hub.backend.arm() => Wait::Event,
                    false => Wait::Backoff,
                };
            }
            if hub.state.is_alarm_due {
                break;
            }
        }
        hub.flush_batches(false);
        Wait::None
    }
}

/// What the ranks of a process share.
pub(crate) struct Shared<B> {
    /// `None` once the process has left the job.
    driver: SpinMutex<Option<Driver<B>>, Yield>,
    /// An eventfd that wakes the thread.
    signal: OwnedFd,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<B: Backend> Shared<B> {
    pub fn start(mut hub: Hub<B>) -> Result<Arc<Shared<B>>> {
        let events = hub.backend.open_event_descriptor()?;
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(std::io::Error::from)?;
        let driver =
            Driver { hub, was_polled: false, had_work: false, is_check_imminent: false, is_ignoring_arrivals: false };
        let shared = Arc::new(Shared { driver: SpinMutex::new(Some(driver)), signal, thread: Mutex::new(None) });
        let (name, for_thread) = (format!("rankwire-{}", B::NAME.to_lowercase()), shared.clone());
        let thread = std::thread::Builder::new().name(name).spawn(move || for_thread.run(events.as_ref()))?;
        *shared.thread.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
        Ok(shared)
    }

    /// Runs `call` under the lock, and wakes the thread if that leaves it something to do. Returns `None` if the process
    /// has left the job.
    #[inline]
    pub fn with_driver<R>(&self, call: impl FnOnce(&mut Driver<B>) -> R) -> Option<R> {
        let mut guard = self.driver.lock();
        let driver = guard.as_mut()?;
        let result = call(driver);
        let (has_work, state) = (driver.hub.has_work(), &mut driver.hub.state);
        let needs_thread = std::mem::take(&mut state.is_deadline_changed)
            || state.is_alarm_due
            || has_work && !driver.is_check_imminent;
        driver.had_work |= has_work;
        driver.is_check_imminent |= needs_thread;
        drop(guard);
        if needs_thread {
            self.wake_thread();
        }
        Some(result)
    }

    pub fn wake_thread(&self) {
        // It fails only if the counter is full, and then the thread is woken anyway.
        let _ = rustix::io::write(&self.signal, &1u64.to_ne_bytes());
    }

    /// Waits until every peer has what the local ranks sent, or is given up. They must all have ended.
    pub fn leave(&self) {
        self.wake_thread();
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        // An alarm on the thread itself may have dropped the last rank.
        let thread = thread.filter(|thread| thread.thread().id() != std::thread::current().id());
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!(transport = B::NAME, "the progress thread panicked");
        }
    }

    fn run(&self, events: Option<&OwnedFd>) {
        let (mut next_heartbeat, mut backoff, mut has_timed_out) = (Instant::now(), MIN_BACKOFF, false);
        loop {
            let mut guard = self.driver.lock();
            let Some(driver) = guard.as_mut() else { return };
            let now = Instant::now();
            if now >= next_heartbeat {
                driver.hub.poll(PollScope::All);
                driver.hub.send_heartbeats();
                next_heartbeat = now + driver.hub.state.get_heartbeat_interval();
            } else if driver.hub.state.get_next_deadline().is_some_and(|time| time <= now) {
                driver.hub.handle_deadlines();
            }
            let wait = driver.check(has_timed_out);
            if driver.hub.state.can_leave() {
                let driver = guard.take();
                drop(guard);
                return drop(driver);
            }
            driver.is_check_imminent = !matches!(wait, Wait::Event | Wait::Check);
            driver.is_ignoring_arrivals = matches!(wait, Wait::Flush | Wait::Check);
            let divisor =
                if driver.hub.backend.has_transfers() { TRANSFER_BACKOFF_DIVISOR } else { IDLE_BACKOFF_DIVISOR };
            let state = &mut driver.hub.state;
            state.is_deadline_changed = false;
            let deadline = state.get_next_deadline().map_or(next_heartbeat, |time| time.min(next_heartbeat));
            let alarms = state.take_due_alarms();
            drop(guard);
            alarms.into_iter().for_each(Waker::wake);
            let max_timeout = deadline.saturating_duration_since(Instant::now());
            has_timed_out = match wait {
                Wait::None => false,
                Wait::Flush => self.sleep(None, FLUSH_INTERVAL.min(max_timeout)),
                Wait::Check => self.sleep(None, CHECK_INTERVAL.min(max_timeout)),
                Wait::Backoff => self.sleep(None, backoff),
                Wait::Event => self.sleep(events, max_timeout),
            };
            backoff = if wait == Wait::Backoff { FLUSH_INTERVAL.min(backoff + backoff / divisor) } else { MIN_BACKOFF };
        }
    }

    /// Returns whether the whole `timeout` passed.
    fn sleep(&self, events: Option<&OwnedFd>, timeout: Duration) -> bool {
        let descriptors = [self.signal.as_fd(), events.unwrap_or(&self.signal).as_fd()];
        let mut descriptors = descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        let ready_count = poll(&mut descriptors, Timespec::try_from(timeout).ok().as_ref());
        if !descriptors[0].revents().is_empty() {
            let _ = rustix::io::read(&self.signal, &mut [0; 8]);
        }
        ready_count == Ok(0)
    }
}
