//! What the runtime tells a rank's endpoint about its surroundings.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::spin::{Spin, SpinTimeout};
use crate::topology::Topology;

/// A timer from a [`Clock`].
pub type Sleep = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The source of timeouts, which a simulator replaces.
pub trait Clock: Send + Sync + 'static {
    /// A future that completes after `duration`, on whichever thread or executor polls it. Polling it must not call
    /// the waker.
    fn sleep(&self, duration: Duration) -> Sleep;

    /// Runs `work` where it holds up no task. A virtual clock stands still meanwhile, so here will do.
    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }

    /// Wakes the task that is being polled once its executor has run its other tasks, timers and I/O.
    fn defer_wake(&self, waker: &Waker) {
        waker.wake_by_ref();
    }

    /// Lets other threads run the tasks that this thread has woken, because its own task will not yield for a while.
    fn share_woken_tasks(&self) {}

    /// Whether time passes only while the ranks yield, so that none may block its thread.
    fn is_virtual(&self) -> bool {
        false
    }
}

/// A service's side of one of its ranks.
pub trait RequestSource: Send + Sync + 'static {
    /// Whether a request has arrived since the last call. A rank that spins calls this in a tight loop.
    fn take_signal(&self) -> bool;

    /// Called as this thread begins a collective on a communicator that belongs to no request.
    fn check_collective(&self) -> CollectiveCheck;
}

/// What becomes of a collective that a service's rank begins. A text says what the rank did.
#[derive(Clone, Copy, Debug)]
pub enum CollectiveCheck {
    /// It runs as usual.
    Allow,
    /// It is a mismatch unless every member makes it in the same request.
    BindToRequest {
        /// The request's id.
        id: u64,
        /// The name of the request's own communicator.
        comm_name: u64,
    },
    /// Its request began before a restart. It fails on this rank with that cause, and takes no position in the order.
    Expired,
    /// It fails, and poisons its communicator.
    Poison(&'static str),
}

/// The settings of one [`Endpoint`](crate::Endpoint).
#[derive(Clone)]
pub struct Settings {
    /// How many bytes this rank may have sent that nobody has received yet. The same on every rank.
    pub budget: usize,
    /// How this rank waits.
    pub spin: Spin,
    /// How long it spins before it sleeps.
    pub spin_timeout: SpinTimeout,
    /// Whether its thread is one of the world's own. On any other it must not pause, even for a microsecond.
    pub may_pause: bool,
    /// Which ranks share a thread, a cache, a process or a host. The same on every rank.
    pub topology: Topology,
    /// Whether all ranks of the world share one address space, in which an owned buffer arrives as itself, not as a copy.
    pub one_process: bool,
    /// How many times this rank has been restarted.
    pub incarnation: u16,
    /// The source of timeouts.
    pub clock: Arc<dyn Clock>,
}

impl Settings {
    /// The budget, unless the program sets another.
    pub const DEFAULT_BUDGET: usize = 128 << 20;

    /// Checks the number of ranks to start in one process. Each takes about 10 KiB before it does anything.
    pub fn check_ranks(count: usize) -> crate::Result<usize> {
        const MOST: usize = 1 << 20;
        match count {
            1..=MOST => Ok(count),
            _ => Err(crate::Error::config("ranks", format_args!("{count} is outside 1..={MOST}"))),
        }
    }
}
