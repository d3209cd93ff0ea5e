//! Yields to a host's executor, so that it serves its timers and I/O before it polls the rank again.

use std::cell::Cell;
use std::sync::Arc;
use std::task::Waker;
use std::thread::LocalKey;

use super::poll_owner::DriverId;
use super::shared::Shared;

thread_local! {
    /// This thread is in [`block_on`], so its executor, if it has one, cannot run.
    static IS_BLOCKED: Cell<bool> = const { Cell::new(false) };
    /// The driver that a host's executor is polling on this thread, whether or not it spins.
    static HOST_DRIVER: Cell<DriverId> = const { Cell::new(DriverId::NONE) };
    /// An operation beneath that driver has yielded.
    static HAS_YIELDED: Cell<bool> = const { Cell::new(false) };
}

/// Restores a thread-local variable when it is dropped, also on a panic.
pub(super) struct RestoreGuard<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);

impl<T: Copy> Drop for RestoreGuard<T> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

/// Blocks this thread until `future` completes.
#[inline]
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let _guard = RestoreGuard(&IS_BLOCKED, IS_BLOCKED.replace(true));
    futures_lite::future::block_on(future)
}

/// Notes, for one poll, that `waker` belongs to a driver on a host's executor.
#[inline]
pub(super) fn enter_host_driver(shared: &Arc<Shared>, waker: &Waker) -> RestoreGuard<DriverId> {
    RestoreGuard(&HOST_DRIVER, HOST_DRIVER.replace(DriverId::new(shared, waker)))
}

/// Whether the driver's future is pending because it has yielded, and not because it waits.
#[inline]
pub(super) fn take_yield_flag() -> bool {
    HAS_YIELDED.take()
}

/// Wakes a driver's task once its executor has done its other work, or at once if that executor is blocked.
pub(super) fn defer_wake(shared: &Shared, waker: &Waker) {
    if IS_BLOCKED.get() { waker.wake_by_ref() } else { shared.settings.clock.defer_wake(waker) }
}

/// Has an operation polled again after it returns `Pending`. Any waker but the driver's may be that of a nested
/// executor, which would never return to the host's.
#[cold]
pub(crate) fn request_yield(shared: &Arc<Shared>, waker: &Waker) {
    if HOST_DRIVER.get() == DriverId::new(shared, waker) {
        HAS_YIELDED.set(true);
        defer_wake(shared, waker);
    } else {
        waker.wake_by_ref();
    }
}
