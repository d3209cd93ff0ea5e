//! Synchronization between threads, with the `unsafe` code that it needs. loom checks the lock and the transfer.

mod barrier;
mod biased_lock;
mod primitives;
mod single_copy;

pub use barrier::Barrier;
pub(crate) use biased_lock::{BiasedLock, Guard};
pub use primitives::get_thread_id;
pub(crate) use single_copy::{CopyFn, SingleCopyTransfer, offer_single_copy};
