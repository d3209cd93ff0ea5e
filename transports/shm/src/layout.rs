//! Where everything is in a segment. It follows from the number of ranks alone, so no offset is read from a peer.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use rankwire_core::transport::Limits;
use rankwire_core::{Error, Result};
use rankwire_ring::Doorbell;
use rankwire_ring::ring::Shape;

use crate::LocalRank;
use crate::wakeup::WakeupAddress;

/// The most ranks that can share memory. The rings grow with its square.
pub const MAX_RANKS: usize = 1024;

/// Small enough that both copies of a chunk stay in cache, large enough to dwarf its frame.
pub(crate) const CHUNK: usize = 32 << 10;
const PAGE: usize = 4096;
/// Chunks start in mid-page. Large vectors start just after a page does, and a copy takes nearly twice as long on some
/// processors when its destination is that little further into its page than its source.
const SKEW: usize = PAGE / 2;

/// Two cache lines of its own, since processors fetch lines in pairs.
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub T);

/// One rank's words. Like everything in a segment, they start as zeros and any bytes are valid.
#[repr(C)]
pub(crate) struct Control {
    pub polled: Apart<Polled>,
    /// Set when the rank's alarm is to be set off.
    pub summoned: AtomicU32,
    /// The futex that a process's thread sleeps on. Only its first rank's is used.
    pub bell: AtomicU32,
    pub wakeup: WakeupAddress,
    /// One of the states in [`crate::board`].
    pub state: AtomicU32,
    /// Set if the rank still held chunks when it ended.
    pub keeps_chunks: AtomicU32,
    /// The monotonic clock when the rank ended, in nanoseconds.
    pub ended_at: AtomicU64,
    /// The same clock when it last waited for a message, if it shares a core.
    pub waited_at: AtomicU64,
    /// The rank's fate, as it wrote it.
    pub last_words: [AtomicU8; 3 << 10],
    /// The rank's fate, as the launcher wrote it.
    pub verdict: [AtomicU8; 256],
}

/// What a waiting rank and its senders keep reading, and which seldom changes.
#[repr(C)]
pub(crate) struct Polled {
    pub doorbell: Doorbell,
    /// Changes when there is news other than a frame in a ring that the rank already polls.
    pub notices: AtomicU32,
}

/// The words beside the ring from one rank to another.
#[repr(C, align(128))]
pub(crate) struct Pair {
    /// The receiver flips a chunk's bit to hand it back.
    pub returned: AtomicU64,
    /// What a sender with a backlog is asking for. The receiver clears it to answer.
    pub request: AtomicU32,
    /// Set once the sender has excluded the receiver, after its last frame.
    pub is_excluded: AtomicU32,
}

/// What a ring entry's payload is.
pub(crate) mod mark {
    /// The frame's bytes.
    pub const BYTES: u8 = 0;
    /// The index and length of the chunk that holds the frame's bytes.
    pub const CHUNK: u8 = 1;
    /// The length of a frame whose bytes are those of the entries that follow.
    pub const PARTS: u8 = 2;
    /// Like `CHUNK`, for one of the receiver's own, which it had lent to the sender.
    pub const RETURN: u8 = 3;
}

/// The bits of a pair's `request` word.
pub(crate) mod request {
    /// The ring is full.
    pub const ROOM: u32 = 1;
    /// The receiver should copy what it has not received out of our chunks.
    pub const CHUNKS: u32 = 2;
    /// Neither rank seems to be polling, so the request and its answer set off alarms.
    pub const URGENT: u32 = 4;
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub rank_count: usize,
    pub slots: usize,
    pub ring: Shape,
    /// The chunks in each pool: at most the bits in a word.
    pub chunks: usize,
}

impl Layout {
    pub fn new(rank_count: usize) -> Result<Layout> {
        let (slots, bytes, chunks) = match rank_count {
            1..=4 => (1024, 64 << 10, 64),
            5..=8 => (512, 64 << 10, 64),
            9..=16 => (128, 16 << 10, 64),
            17..=32 => (64, 16 << 10, 32),
            33..=64 => (32, 4 << 10, 16),
            65..=128 => (16, 2 << 10, 16),
            129..=MAX_RANKS => (8, 1 << 10, 16),
            _ => {
                let problem =
                    format_args!("shared memory connects 1 to {MAX_RANKS} ranks of a machine, not {rank_count}");
                return Err(Error::transport(problem));
            }
        };
        Ok(Layout { rank_count, slots: slots as usize, ring: Shape::new(slots, bytes), chunks })
    }

    pub fn limits(&self) -> Limits {
        Limits { inline: self.ring.max_payload().min(8 << 10), chunk: CHUNK }
    }

    #[inline]
    pub fn control(&self, local_rank: LocalRank) -> usize {
        local_rank * size_of::<Control>()
    }

    /// A ring lies just after its pair's words.
    #[inline]
    pub fn pair(&self, from: LocalRank, to: LocalRank) -> usize {
        self.control(self.rank_count) + (to * self.rank_count + from) * (size_of::<Pair>() + self.ring.footprint())
    }

    #[inline]
    pub fn chunk(&self, owner: LocalRank, index: usize) -> usize {
        self.pair(0, self.rank_count).next_multiple_of(PAGE) + SKEW + (owner * self.chunks + index) * CHUNK
    }

    pub fn len(&self) -> usize {
        self.chunk(self.rank_count, 0)
    }
}

/// The bytes of shared memory that `ranks` ranks of one machine use together, whatever they send.
pub fn footprint(ranks: usize) -> Result<usize> {
    Layout::new(ranks).map(|layout| layout.len())
}
