//! The room in a queue.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam_utils::CachePadded;
use rankwire_core::{Error, Result, Step};
use tokio::sync::{Semaphore, TryAcquireError};

/// A fair semaphore whose permits are released lazily, so that a rank touches no cache line of its callers'.
///
/// A releaser counts its permit and then checks for waiters. A waiter counts itself and then collects the permits. All
/// four accesses are `SeqCst`, so at least one side sees the other.
pub(super) struct Permits {
    semaphore: Semaphore,
    released_count: CachePadded<AtomicUsize>,
    waiter_count: CachePadded<AtomicUsize>,
}

struct WaiterGuard<'a>(&'a AtomicUsize);

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Permits {
    pub const MAX: usize = Semaphore::MAX_PERMITS;

    pub fn new(count: usize) -> Permits {
        Permits {
            semaphore: Semaphore::new(count),
            released_count: Default::default(),
            waiter_count: Default::default(),
        }
    }

    /// Returns whether it got a permit.
    #[inline]
    pub fn try_acquire(&self) -> Step<bool> {
        let acquired = self.semaphore.try_acquire().or_else(|_| {
            self.collect_released();
            self.semaphore.try_acquire()
        });
        match acquired.map(|permit| permit.forget()) {
            Ok(()) => Ok(true),
            Err(TryAcquireError::NoPermits) => Ok(false),
            Err(TryAcquireError::Closed) => Err(Error::ShuttingDown.into()),
        }
    }

    /// Cancel-safe.
    pub async fn acquire(&self) -> Result<()> {
        self.waiter_count.fetch_add(1, SeqCst);
        let _waiter = WaiterGuard(&self.waiter_count);
        self.collect_released();
        self.semaphore.acquire().await.map(|permit| permit.forget()).map_err(|_| Error::ShuttingDown)
    }

    #[inline]
    pub fn release(&self) {
        self.released_count.fetch_add(1, SeqCst);
        if self.waiter_count.load(SeqCst) > 0 {
            self.collect_released();
        }
    }

    #[inline(never)]
    fn collect_released(&self) {
        self.semaphore.add_permits(self.released_count.swap(0, SeqCst));
    }

    /// Fails every acquisition from now on.
    pub fn close(&self) {
        self.semaphore.close();
    }

    pub fn is_closed(&self) -> bool {
        self.semaphore.is_closed()
    }
}
