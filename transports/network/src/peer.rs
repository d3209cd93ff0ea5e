//! What is queued for another process, and what is known of it.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use rankwire_core::{Buffer, Rank};

use crate::backend::ConnectionId;
use crate::burst::Burst;
use crate::record::Encoder;
use crate::settings::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkState {
    /// Nothing has needed it.
    Unused,
    /// It is needed, and this process connects at that time. With `None`, the peer connects.
    Pending(Option<Instant>),
    Connecting(ConnectionId),
    Established(ConnectionId),
    /// The process is not at its address. Whether its ranks finished or failed may be unknown yet.
    Departed,
    /// It has been given up.
    Lost,
}

/// A part of the stream that waits for room in the back end's window.
pub(crate) struct Segment {
    pub head: Vec<u8>,
    pub body: Option<Buffer>,
    /// How much of the body has been encrypted.
    pub sent_len: usize,
}

pub(crate) struct Peer {
    pub ranks: Range<Rank>,
    pub incarnation: u32,
    pub link: LinkState,

    pub segments: VecDeque<Segment>,
    /// The records after `segments`.
    pub encoder: Encoder,
    pub burst: Burst,
    /// It is in the hub's list of batches, and in that of peers to transmit to.
    pub has_batch: bool,
    pub is_scheduled: bool,

    /// Something has come since the last heartbeat.
    pub was_heard: bool,
    pub silent_heartbeat_count: u32,
    pub retry_delay: Duration,
    /// Why the last attempt to connect failed, or why it was given up.
    pub last_error: Option<String>,
    /// Why another process has given it up, if this one had no link to it then.
    pub reported_loss: Option<String>,

    /// Its ranks whose end has been reported to ours.
    pub ended_ranks: BTreeSet<Rank>,
    /// How many notices of the hub's log it has been sent.
    pub forwarded_count: usize,
    pub unacknowledged_sync_count: u32,
    /// The hub's count of departures when it was last asked for its notices.
    pub queried_at: Option<u64>,
    /// It has been sent the log since the last local rank ended.
    pub has_handover: bool,
}

impl Peer {
    pub fn new(Process { ranks, incarnation }: Process) -> Peer {
        Peer {
            ranks,
            incarnation,
            link: LinkState::Unused,
            segments: VecDeque::new(),
            encoder: Encoder::default(),
            burst: Burst::default(),
            has_batch: false,
            is_scheduled: false,
            was_heard: false,
            silent_heartbeat_count: 0,
            retry_delay: Duration::ZERO,
            last_error: None,
            reported_loss: None,
            ended_ranks: BTreeSet::new(),
            forwarded_count: 0,
            unacknowledged_sync_count: 0,
            queried_at: None,
            has_handover: false,
        }
    }

    /// Whether all its ranks have ended.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ended_ranks.len() == self.ranks.len()
    }

    /// Whether it has a connection, or will have.
    #[inline]
    pub fn is_active(&self) -> bool {
        matches!(self.link, LinkState::Pending(_) | LinkState::Connecting(_) | LinkState::Established(_))
    }

    pub fn is_established(&self) -> bool {
        matches!(self.link, LinkState::Established(_))
    }

    #[inline]
    pub fn has_unsent_bytes(&self) -> bool {
        !self.segments.is_empty() || !self.encoder.bytes.is_empty()
    }

    /// Moves the encoded records to `segments`, followed by `body`.
    pub fn seal_segment(&mut self, body: Option<Buffer>) {
        self.segments.push_back(Segment { head: std::mem::take(&mut self.encoder.bytes), body, sent_len: 0 });
    }

    /// Drops what is queued, and enters `link`. Returns the connection, if there was one.
    pub fn deactivate(&mut self, link: LinkState) -> Option<ConnectionId> {
        (self.segments, self.encoder, self.unacknowledged_sync_count) = Default::default();
        match std::mem::replace(&mut self.link, link) {
            LinkState::Connecting(connection) | LinkState::Established(connection) => Some(connection),
            _ => None,
        }
    }
}
