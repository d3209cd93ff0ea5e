//! A worker's runnable ranks, and the parking and waking of its thread and of the watchdog.
//!
//! Both park in the same way: set a flag, then check for work. Whoever adds work then checks the flag. All four accesses
//! are `SeqCst`, so at least one side sees the other.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use async_task::Runnable;
use crossbeam_queue::ArrayQueue;
use tokio::runtime::Runtime;
use tokio::sync::Notify;

pub(super) struct RunQueue {
    /// Has a slot for each rank, and a rank is in it at most once.
    runnable: ArrayQueue<Runnable>,
    /// There is no work for the thread, nor for the watchdog. The waker clears it, since the thread may be in a tokio
    /// task that blocks.
    is_parked: AtomicBool,
    unparked: Notify,
    unfinished_rank_count: AtomicUsize,
    is_closed: AtomicBool,
    watchdog: Arc<WatchdogSignal>,
}

impl RunQueue {
    pub fn new(rank_count: usize, watchdog: Arc<WatchdogSignal>) -> RunQueue {
        let (is_parked, unparked, unfinished_rank_count, is_closed) = Default::default();
        let runnable = ArrayQueue::new(rank_count);
        RunQueue { runnable, is_parked, unparked, unfinished_rank_count, is_closed, watchdog }
    }

    pub fn push(&self, runnable: Runnable) {
        self.runnable.push(runnable).expect("the run queue has a slot for each of its ranks");
        self.unpark();
    }

    pub fn pop(&self) -> Option<Runnable> {
        self.runnable.pop()
    }

    pub fn is_empty(&self) -> bool {
        self.runnable.is_empty()
    }

    pub fn add_rank(&self) {
        self.unfinished_rank_count.fetch_add(1, SeqCst);
    }

    pub fn remove_rank(&self) {
        self.unfinished_rank_count.fetch_sub(1, SeqCst);
        self.unpark_if_finished();
    }

    /// Lets the thread end once all ranks have been dropped.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.unpark_if_finished();
    }

    fn unpark_if_finished(&self) {
        if self.is_finished() {
            self.unpark();
            // Also from its timeout, which would delay the end of the world.
            self.watchdog.interrupt();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.is_closed.load(SeqCst) && self.unfinished_rank_count.load(SeqCst) == 0
    }

    pub fn is_parked(&self) -> bool {
        self.is_parked.load(SeqCst)
    }

    /// Runs the tasks, timers and I/O of `runtime` until a rank is runnable. Whoever sets `is_retired` must then call
    /// [`RunQueue::unpark`].
    pub fn park(&self, runtime: &Runtime, is_retired: &AtomicBool) {
        let unparked = self.unparked.notified();
        self.is_parked.store(true, SeqCst);
        if self.is_empty() && !self.is_finished() && !is_retired.load(SeqCst) {
            runtime.block_on(unparked);
        }
        // Not a plain store: if this thread has been retired, the flag may be its successor's.
        self.unpark();
    }

    #[inline]
    pub fn unpark(&self) {
        if self.is_parked() && self.is_parked.swap(false, SeqCst) {
            self.unparked.notify_waiters();
            self.watchdog.unpark();
        }
    }
}

/// Lets the watchdog sleep while every worker is parked.
#[derive(Default)]
pub(super) struct WatchdogSignal {
    thread: OnceLock<Thread>,
    is_parked: AtomicBool,
}

impl WatchdogSignal {
    /// Makes this thread the watchdog. Call it before any worker starts.
    pub fn register_thread(&self) {
        self.thread.get_or_init(std::thread::current);
    }

    /// Parks the watchdog if `is_idle`, and returns whether it did. It may wake spuriously.
    pub fn park_if(&self, is_idle: impl FnOnce() -> bool) -> bool {
        self.is_parked.store(true, SeqCst);
        let is_idle = is_idle();
        if is_idle {
            std::thread::park();
        }
        self.is_parked.store(false, SeqCst);
        is_idle
    }

    fn unpark(&self) {
        if self.is_parked.load(SeqCst) {
            self.interrupt();
        }
    }

    fn interrupt(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }
}
