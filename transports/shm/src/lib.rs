//! The rankwire transport between processes of one machine, over shared memory.
//!
//! The ranks of a machine share one sealed, nameless segment. It holds a small ring for each ordered pair, and a pool
//! of chunks for each sender through which long messages are pipelined. Every word has one writer or is changed by one
//! atomic instruction, so a process can be killed at any moment. What does not fit waits in its sender's own memory.
//!
//! There are two ways to connect. A launcher keeps a [`Host`], and the processes that it starts call [`join`]. Processes
//! that something else started, and that can exchange a few bytes, each use a [`Rendezvous`].

#![deny(unsafe_code)]

mod affinity;
mod board;
#[allow(unsafe_code)]
mod chunk;
mod host;
mod inbound;
mod join;
mod layout;
mod link;
mod outbound;
mod pool;
mod port;
#[allow(unsafe_code)]
mod process;
mod protocol;
mod rendezvous;
#[allow(unsafe_code)]
mod segment;
mod service;
#[cfg(test)]
mod tests;
mod wakeup;

pub use host::{Failure, Host};
pub use join::{Joined, join};
pub use layout::{MAX_RANKS, footprint};
pub use port::Port;
pub use process::{list_ancestors, tether};
pub use protocol::{Cores, LAUNCHER_VARIABLE};
pub use rendezvous::{Process, Rendezvous};

/// A rank's index among those that share a segment.
type LocalRank = usize;

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
