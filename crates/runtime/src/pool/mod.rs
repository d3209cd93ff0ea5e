//! The threads that ranks share when they outnumber the cores.
//!
//! Each worker is a run queue of neighbouring ranks, a tokio runtime and one thread. Ranks stay on their worker, so most
//! of their messages never leave one core's cache. When a rank computes or blocks, it keeps the thread, and the
//! watchdog gives the queue and the runtime a new one, as Go's scheduler does.

mod run_queue;
#[cfg(test)]
mod tests;
mod watchdog;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::thread::JoinHandle;

use async_task::Task;
use rankwire_core::life::stopped;
use rankwire_core::transport::Fate;
use rankwire_core::{Error, Result};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::rank::RankFuture;
use run_queue::{RunQueue, WatchdogSignal};
pub(crate) use worker::WorkerConfig;

/// Dropping it cancels its ranks, and blocks until those that are in a poll have returned from it.
pub(crate) struct WorkerPool {
    workers: Vec<(Arc<RunQueue>, Handle)>,
    tasks: Vec<Task<()>>,
    watchdog: Option<JoinHandle<()>>,
}

impl WorkerPool {
    pub fn start(configs: Vec<WorkerConfig>) -> Result<WorkerPool> {
        let signal = Arc::<WatchdogSignal>::default();
        let create_queue = |config: &WorkerConfig| Arc::new(RunQueue::new(config.rank_count, signal.clone()));
        let queues: Vec<_> = configs.iter().map(create_queue).collect();
        let workers = configs.into_iter().zip(queues.clone()).collect();
        let (started, runtimes) = std::sync::mpsc::channel();
        let builder = std::thread::Builder::new().name("rankwire-watch".into());
        let watchdog = builder.spawn(move || watchdog::run(workers, &signal, started))?;
        let workers = queues.into_iter().zip(runtimes.recv().map_err(Error::other)??).collect();
        Ok(WorkerPool { workers, tasks: Vec::new(), watchdog: Some(watchdog) })
    }

    pub fn worker_count(&self) -> usize {
        self.workers.len()
    }

    /// Starts `future` on a worker, which takes at most its `rank_count`. Returns that worker's runtime, and a future
    /// that only waits for the rank's fate.
    pub fn spawn(&mut self, worker_index: usize, future: RankFuture) -> (Handle, RankFuture) {
        let ((queue, runtime), (sender, receiver)) = (&self.workers[worker_index], oneshot::channel());
        queue.add_rank();
        let task = RankTask { future: Some(future), sender: Some(sender), queue: queue.clone() };
        let queue = queue.clone();
        let (runnable, task) = async_task::spawn(task, move |runnable| queue.push(runnable));
        runnable.schedule();
        self.tasks.push(task);
        (runtime.clone(), Box::pin(async { receiver.await.unwrap_or_else(|_| Fate::Failed(stopped())) }))
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.tasks.clear();
        self.workers.iter().for_each(|(queue, _)| queue.close());
        // Ranks' panics are caught, so the thread has none to report.
        let _ = self.watchdog.take().map(JoinHandle::join);
    }
}

/// Counts a rank in its queue, and keeps a panic in one of its destructors from ending the thread or the process.
struct RankTask {
    /// `None` only inside `drop`.
    future: Option<RankFuture>,
    sender: Option<oneshot::Sender<Fate>>,
    queue: Arc<RunQueue>,
}

impl Future for RankTask {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let future = self.future.as_mut().expect("the task has not been dropped");
        if let Ok(poll) = catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))) {
            let fate = ready!(poll);
            let _ = self.sender.take().map(|sender| sender.send(fate));
        }
        Poll::Ready(())
    }
}

impl Drop for RankTask {
    fn drop(&mut self) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.future = None));
        self.queue.remove_rank();
    }
}
