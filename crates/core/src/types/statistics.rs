//! What a rank counts.

use serde::{Deserialize, Serialize};

use crate::Rank;

/// One rank's counts since it started, over all its communicators. Collectives' messages are included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The world rank.
    pub rank: Rank,
    /// The messages that it has sent, however many chunks each took.
    pub messages_sent: u64,
    /// The bytes in them.
    pub bytes_sent: u64,
    /// The messages that have left its mailbox.
    pub messages_received: u64,
    /// The bytes in them.
    pub bytes_received: u64,
    /// How often an operation has gone to sleep. A wait that ends while the rank spins is not counted.
    pub waits: u64,
    /// The messages that are in its mailbox now.
    pub queue_depth: usize,
    /// The most that there have been at once.
    pub peak_queue_depth: usize,
    /// How many times its shuffles have spilled to disk.
    pub spills: u64,
    /// The bytes that they wrote.
    pub spilled_bytes: u64,
}
