//! The messages by which processes tell each other which ranks have ended.

use std::ops::Range;

use rankwire_core::Rank;
use rankwire_core::transport::Fate;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    /// It comes from the rank's own process.
    RankEnded {
        rank: Rank,
        fate: Fate,
        /// The processes that are told directly, after the rank's frames. They must not act on a forwarded copy.
        recipients: Vec<Range<usize>>,
    },
    /// Another process has given up on this one, for this reason.
    ProcessLost(String),
}

/// What has happened to one incarnation of one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub process: usize,
    pub incarnation: u32,
    pub event: Event,
}

/// A message between two processes rather than two ranks.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// The sender is alive.
    Heartbeat,
    Notice(Notice),
    /// Asks for a `SyncAck`, which shows that all earlier records have been handled.
    Sync {
        /// Whether every notice that the receiver has should come before it.
        needs_notices: bool,
    },
    SyncAck,
}

/// The ascending `indices` as ranges.
pub(crate) fn compress_indices(indices: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for index in indices {
        match ranges.last_mut() {
            Some(last) if last.end == index => last.end += 1,
            _ => ranges.push(index..index + 1),
        }
    }
    ranges
}
