//! Tells an operation who is polling it.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};
use std::task::{Wake, Waker};

/// The address of an endpoint's shared state, and the identity of a waker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DriverId {
    endpoint: usize,
    waker: (usize, usize),
}

thread_local! {
    /// The driver that is polling on this thread.
    static CURRENT_DRIVER: Cell<DriverId> = const { Cell::new(DriverId::NONE) };
    /// An operation beneath that driver has returned `Pending`.
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
}

impl DriverId {
    pub const NONE: DriverId = DriverId { endpoint: 0, waker: (0, 0) };

    #[inline]
    pub fn new<T>(endpoint: &Arc<T>, waker: &Waker) -> DriverId {
        let waker = (waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr());
        DriverId { endpoint: Arc::as_ptr(endpoint).addr(), waker }
    }
}

/// Makes a driver the current one. Dropping it restores the enclosing driver, also on a panic.
pub(super) struct DriverScope(DriverId, bool);

impl DriverScope {
    #[inline]
    pub fn enter(driver: DriverId) -> DriverScope {
        DriverScope(CURRENT_DRIVER.replace(driver), IS_WAITING.replace(false))
    }

    /// Whether an operation has returned `Pending` in this scope.
    #[inline]
    pub fn has_waiting_operation(&self) -> bool {
        IS_WAITING.get()
    }
}

impl Drop for DriverScope {
    #[inline]
    fn drop(&mut self) {
        CURRENT_DRIVER.set(self.0);
        IS_WAITING.set(self.1);
    }
}

/// Who will poll an operation that is about to return `Pending`.
pub(super) enum PollOwner {
    /// A driver, which needs no waker.
    Driver,
    /// A driver, but something in between has its own wakers, and might even block the thread.
    Nested,
    /// Whoever its waker wakes.
    Executor,
}

#[inline]
pub(super) fn get_poll_owner<T>(endpoint: &Arc<T>, waker: &Waker) -> PollOwner {
    let (current, caller) = (CURRENT_DRIVER.get(), DriverId::new(endpoint, waker));
    if current.endpoint != caller.endpoint {
        return PollOwner::Executor;
    }
    IS_WAITING.set(true);
    if current.waker == caller.waker { PollOwner::Driver } else { PollOwner::Nested }
}

/// Whether a driver will poll the operation again by itself.
#[inline(always)]
pub(crate) fn is_polled_by_driver<T>(endpoint: &Arc<T>, waker: &Waker) -> bool {
    matches!(get_poll_owner(endpoint, waker), PollOwner::Driver)
}

/// A waker that wakes nothing, and tells the operations inside any future why they are polled.
#[derive(Clone, Copy)]
pub(crate) enum Marker {
    /// The operation has timed out, and is about to be dropped. It can still choose between success and cancellation.
    Timeout,
    /// The operation is to advance while its rank computes.
    Start,
}

struct NoWake;

#[allow(clippy::manual_noop_waker, reason = "each marker needs an address of its own")]
impl Wake for NoWake {
    fn wake(self: Arc<Self>) {}
}

impl Marker {
    pub fn get_waker(self) -> &'static Waker {
        static WAKERS: LazyLock<[Waker; 2]> = LazyLock::new(|| std::array::from_fn(|_| Arc::new(NoWake).into()));
        &WAKERS[self as usize]
    }

    #[cold]
    pub fn is_any(waker: &Waker) -> bool {
        Marker::Timeout.is(waker) || Marker::Start.is(waker)
    }

    pub fn is(self, waker: &Waker) -> bool {
        waker.data() == self.get_waker().data()
    }
}
