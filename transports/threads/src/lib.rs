//! The rankwire transport between ranks of one process.
//!
//! Each rank has one inbox that any rank can write to. A pair that talks often also gets a lane: a lock-free ring for
//! the common case, which overflows into the inbox. One table says who is alive. So memory grows with the number of
//! ranks and not of pairs, and a send never has to wait.

#![forbid(unsafe_code)]

mod inbox;
mod incarnations;
mod lane;
mod port;
mod restart;
mod roster;

use std::sync::Arc;

pub use port::Port;
pub use restart::{Restarter, Successor};

/// Connects `size` ranks, and returns their ends in rank order.
///
/// Lanes pay off only for ranks that poll, so ask for them only if the ranks do.
pub fn connect(size: usize, lanes: bool) -> Vec<Port> {
    let roster = Arc::new(roster::Roster::new(size));
    (0..size).map(|rank| Port::new(rank, roster.clone(), lanes, Default::default())).collect()
}
