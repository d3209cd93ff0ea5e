//! Locks and scoped threads.

use std::num::NonZero;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

/// These threads copy memory, and this many use all of its bandwidth.
const MAX_THREADS: usize = 32;

/// Locks without regard to poison: a rank that panics fails the job, so what it left half done is never used.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The cores that this process may use.
pub(crate) fn count_cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Calls `work` on up to `thread_count` threads, the caller's included, and returns each call's result.
///
/// The number of calls is not certain, so they must take their work from a shared queue.
pub(crate) fn run_on_threads<T: Send>(thread_count: usize, work: impl Fn() -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().name("rankwire-io".to_owned()).spawn_scoped(scope, &work).ok();
        let threads: Vec<_> = (1..thread_count.min(MAX_THREADS)).map_while(spawn).collect();
        let mut results = vec![work()];
        for thread in threads {
            results.push(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    })
}
