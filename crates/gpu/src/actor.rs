//! The device actor: a mailbox of jobs, and the threads that take jobs from it.
//!
//! A caller hands a job straight to the thread that runs it. The threads belong to no runtime, so one actor serves
//! every world in the process.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::error::{Error, Result};
use crate::lock;
use crate::spin::SpinWait;

/// Work for a thread. It returns what wakes its caller.
pub(crate) type Job = Box<dyn FnOnce() -> Reply + Send>;
pub(crate) type Reply = Box<dyn FnOnce()>;

pub(crate) struct Actor {
    thread_limit: usize,
    state: Mutex<State>,
    wakeup: Condvar,
    /// Whether the mailbox has a job, for the thread that polls without the lock.
    has_jobs: AtomicBool,
}

#[derive(Default)]
struct State {
    mailbox: VecDeque<Job>,
    thread_count: usize,
    /// Threads that will look in the mailbox before they sleep.
    ready_count: usize,
    sleeping_count: usize,
    /// Wake-ups that no sleeping thread has taken yet.
    wakeup_count: usize,
}

impl Actor {
    /// An actor that runs up to `thread_limit` jobs at a time. It starts threads on demand, and keeps them.
    pub(crate) fn new(thread_limit: usize) -> Self {
        Self { thread_limit, state: Mutex::default(), wakeup: Condvar::new(), has_jobs: false.into() }
    }

    /// Queues `job`. It is dropped if the actor has no thread and cannot start one.
    pub(crate) fn submit(&'static self, job: Job) -> Result<()> {
        let mut state = lock(&self.state);
        if state.mailbox.len() >= state.ready_count {
            if state.sleeping_count > 0 {
                state.sleeping_count -= 1;
                state.wakeup_count += 1;
                state.ready_count += 1;
                self.wakeup.notify_one();
            } else if state.thread_count < self.thread_limit {
                match spawn_thread(|| self.run_jobs()) {
                    Ok(()) => (state.thread_count, state.ready_count) = (state.thread_count + 1, state.ready_count + 1),
                    Err(error) if state.thread_count == 0 => return Err(error),
                    Err(_) => {}
                }
            }
        }
        state.mailbox.push_back(job);
        drop(state);
        self.has_jobs.store(true, Relaxed);
        Ok(())
    }

    /// Queues work that has no caller to wake.
    pub(crate) fn spawn(&'static self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.submit(Box::new(|| {
            work();
            Box::new(|| ())
        }))
    }

    fn run_jobs(&self) {
        loop {
            let reply = self.take_job()();
            // Before the reply, so that the caller's next job counts on this thread instead of waking another.
            lock(&self.state).ready_count += 1;
            reply();
        }
    }

    fn take_job(&self) -> Job {
        let mut spin = SpinWait::start();
        let (mut state, mut may_poll) = (lock(&self.state), true);
        loop {
            let job = state.mailbox.pop_front();
            self.has_jobs.store(!state.mailbox.is_empty(), Relaxed);
            if let Some(job) = job {
                state.ready_count -= 1;
                return job;
            }
            // One polling thread is enough, and more would take cores from the ranks.
            if may_poll && state.ready_count == 1 {
                drop(state);
                while may_poll && !self.has_jobs.load(Relaxed) {
                    may_poll = spin.pause();
                }
                state = lock(&self.state);
                continue;
            }
            state.ready_count -= 1;
            state.sleeping_count += 1;
            state = self.wakeup.wait_while(state, |it| it.wakeup_count == 0).unwrap_or_else(PoisonError::into_inner);
            state.wakeup_count -= 1;
            (spin, may_poll) = (SpinWait::start(), true);
        }
    }
}

pub(crate) const THREAD_NAME: &str = "rankwire-gpu";

/// Runs `body` on a new thread, on any of the process's cores.
pub(crate) fn spawn_thread(body: impl FnOnce() + Send + 'static) -> Result<()> {
    let body = move || {
        reset_affinity();
        body();
    };
    std::thread::Builder::new().name(THREAD_NAME.into()).spawn(body).map(drop).map_err(not_running)
}

/// A thread inherits its parent's cores, and a rank may be bound to one. Takes the process's instead.
pub(crate) fn reset_affinity() {
    #[cfg(target_os = "linux")]
    if let Ok(cores) = rustix::thread::sched_getaffinity(Some(rustix::process::getpid())) {
        let _ = rustix::thread::sched_setaffinity(None, &cores);
    }
}

pub(crate) fn not_running(cause: impl ToString) -> Error {
    Error::Actor(cause.to_string())
}
