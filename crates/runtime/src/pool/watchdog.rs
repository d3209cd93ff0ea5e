//! Replaces a worker's thread when it is stalled in one rank's poll, or in a tokio task.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::Sender;
use std::thread::Scope;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::run_queue::{RunQueue, WatchdogSignal};
use super::worker::{ThreadState, Worker, WorkerConfig};
use crate::runtime_thread::{build_runtime, configure_thread};

/// A step that two consecutive checks see is stalled. So it delays the worker's other ranks by 4 to 8 ms, which leaves
/// 2 of the promised 10 ms for starting a thread. Any shorter, and copies of long messages would cause handoffs.
const CHECK_INTERVAL: Duration = Duration::from_millis(4);
/// Just after a handoff, since the next ranks often block too: thousands may each wait for the last of them.
const SHORT_CHECK_INTERVAL: Duration = Duration::from_micros(200);
/// With this many threads on one core, each waits far longer than 10 ms for the kernel, so another helps little, and
/// costs the working memory of one more rank. Threads that sleep are always replaced at once.
const MAX_COMPETING_THREADS: usize = 32;
/// Beyond that limit threads are still added, slowly, since their ranks may be polling for one that has none.
const OVERLOAD_STALL_TIMEOUT: Duration = Duration::from_millis(100);

/// Starts the workers, sends their runtimes to `started`, and watches them until their queues are finished.
pub(super) fn run(
    workers: Vec<(WorkerConfig, Arc<RunQueue>)>,
    signal: &WatchdogSignal,
    started: Sender<io::Result<Vec<Handle>>>,
) {
    signal.register_thread();
    let create_worker =
        |(config, queue): (WorkerConfig, _)| build_runtime(&config.name, 0).map(|it| Worker::new(config, queue, it));
    let workers = match workers.into_iter().map(create_worker).collect::<io::Result<Vec<_>>>() {
        Ok(workers) => workers,
        Err(error) => return drop(started.send(Err(error))),
    };
    std::thread::scope(|scope| match workers.iter().map(|worker| WatchedThread::spawn(scope, worker)).collect() {
        Ok(threads) => {
            let _ = started.send(Ok(workers.iter().map(|worker| worker.runtime.handle().clone()).collect()));
            watch_threads(scope, threads, signal);
        }
        Err(error) => {
            workers.iter().for_each(|worker| worker.queue.close());
            let _ = started.send(Err(error));
        }
    });
}

fn watch_threads<'a>(scope: &'a Scope<'a, '_>, mut threads: Vec<WatchedThread<'a>>, signal: &WatchdogSignal) {
    let mut last_handoff = None;
    while !threads.is_empty() {
        let now = Instant::now();
        for thread in &mut threads {
            if thread.is_stalled(now) && thread.replace(scope) {
                last_handoff = Some(now);
            }
        }
        threads.retain(|thread| !thread.worker.queue.is_finished());
        if !threads.is_empty() && !signal.park_if(|| threads.iter().all(|thread| thread.worker.queue.is_parked())) {
            let is_recent = last_handoff.is_some_and(|time| now - time < CHECK_INTERVAL);
            std::thread::park_timeout(if is_recent { SHORT_CHECK_INTERVAL } else { CHECK_INTERVAL });
        }
    }
}

/// A worker's current thread.
struct WatchedThread<'a> {
    worker: &'a Worker,
    state: Arc<ThreadState>,
    /// The step that the last check saw, and when it was first seen.
    last_step: Option<(u64, Instant)>,
}

impl<'a> WatchedThread<'a> {
    fn spawn(scope: &'a Scope<'a, '_>, worker: &'a Worker) -> io::Result<WatchedThread<'a>> {
        let thread = WatchedThread { worker, state: Arc::default(), last_step: None };
        let state = thread.state.clone();
        configure_thread(&worker.config.name).spawn_scoped(scope, move || worker.run(&state))?;
        Ok(thread)
    }

    fn is_stalled(&mut self, now: Instant) -> bool {
        self.worker.needs_tokio_turn.store(true, Relaxed);
        let step = self.state.get_step().filter(|_| !self.worker.queue.is_parked());
        let Some((_, since)) = self.last_step.filter(|&(last_step, _)| step == Some(last_step)) else {
            self.last_step = step.map(|step| (step, now));
            return false;
        };
        let is_overloaded = self.worker.retired_thread_count.load(Relaxed) >= MAX_COMPETING_THREADS;
        now - since >= if is_overloaded { OVERLOAD_STALL_TIMEOUT } else { CHECK_INTERVAL } || self.state.is_sleeping()
    }

    /// Returns false if the system has no thread to give. Then the next check tries again.
    fn replace(&mut self, scope: &'a Scope<'a, '_>) -> bool {
        let Ok(successor) = WatchedThread::spawn(scope, self.worker) else { return false };
        self.worker.retired_thread_count.fetch_add(1, SeqCst);
        std::mem::replace(self, successor).state.is_retired.store(true, SeqCst);
        self.worker.queue.unpark();
        true
    }
}
