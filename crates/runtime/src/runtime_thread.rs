//! A thread with a single-threaded tokio runtime, for the supervisor or for one rank.

use std::thread::JoinHandle;

use rankwire_core::{Error, Result};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;

/// The same as a main thread's, since a rank's body is a program's `main`.
const STACK_SIZE: usize = 8 << 20;
/// tokio's default.
const MAX_BLOCKING_THREADS: usize = 512;

/// For a thread that may run a rank.
pub(crate) fn configure_thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.into()).stack_size(STACK_SIZE)
}

/// Call it on the thread that will drop the runtime, since that is an error inside the caller's own runtime.
pub(crate) fn build_runtime(name: &str, extra_blocking_threads: usize) -> std::io::Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    builder.enable_all().thread_name(name).thread_stack_size(STACK_SIZE);
    builder.max_blocking_threads(MAX_BLOCKING_THREADS + extra_blocking_threads).build()
}

/// Dropping it stops the thread and its runtime.
pub(crate) struct RuntimeThread {
    pub runtime: Handle,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl RuntimeThread {
    pub fn start(name: String, extra_blocking_threads: usize) -> Result<RuntimeThread> {
        let ((stop, stopped), (started, runtime)) = (oneshot::channel(), std::sync::mpsc::channel());
        let thread = configure_thread(&name).spawn(move || match build_runtime(&name, extra_blocking_threads) {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => drop(started.send(Err(error))),
        })?;
        let runtime = runtime.recv().map_err(Error::other)??;
        Ok(RuntimeThread { runtime, stop: Some(stop), thread: Some(thread) })
    }

    /// Leaves the thread to run `future`, and then to end by itself.
    pub fn end_with(mut self, future: impl Future<Output = ()> + Send + 'static) {
        let (stop, _detached) = (self.stop.take(), self.thread.take());
        self.runtime.spawn(async move {
            future.await;
            drop(stop);
        });
    }
}

impl Drop for RuntimeThread {
    fn drop(&mut self) {
        self.stop = None;
        // Tasks' panics are caught by the runtime, so the thread has none to report.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
