//! The chunks that one rank has the use of. It keeps the last few that a peer sent, to answer that peer in.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex};

use rankwire_core::Lease;
use rankwire_ring::{AdaptiveCopy, RECENT_BUFFER_COUNT, RecentBufferCache};

use crate::layout::CHUNK;
use crate::segment::Segment;
use crate::{LocalRank, lock};

/// One rank's view of a segment. Each chunk that the rank holds has a reference to it.
pub(crate) struct Holder {
    pub segment: Arc<Segment>,
    pub local_rank: LocalRank,
    keeps: bool,
    partners: Box<[Partner]>,
}

#[derive(Default)]
struct Partner {
    adaptive_copy: AdaptiveCopy,
    /// Chunks by owner and index.
    kept: Mutex<RecentBufferCache<(LocalRank, usize)>>,
}

impl Holder {
    /// With `keeps`, it keeps chunks to answer in. That needs a pool with some to spare for every peer.
    pub fn new(segment: Arc<Segment>, local_rank: LocalRank, keeps: bool) -> Arc<Holder> {
        let keeps = keeps && segment.layout.rank_count * RECENT_BUFFER_COUNT <= segment.layout.chunks / 2;
        let partners = (0..segment.layout.rank_count).map(|_| Partner::default()).collect();
        Arc::new(Holder { segment, local_rank, keeps, partners })
    }

    /// A chunk that was just read from `peer`, to be filled for it.
    pub fn reuse(self: &Arc<Self>, peer: LocalRank, len: usize) -> Option<Chunk> {
        let (owner, index) = lock(&self.partners[peer].kept).take(len)?;
        Chunk::new(self, [owner, peer], index, len).map(|mut chunk| {
            chunk.is_warm = true;
            chunk
        })
    }

    /// Hands back the chunks that were kept for `peer`.
    pub fn give_back(&self, peer: LocalRank) {
        lock(&self.partners[peer].kept).drain().for_each(|chunk| self.hand_back(chunk));
    }

    fn hand_back(&self, (owner, index): (LocalRank, usize)) {
        self.segment.pair(owner, self.local_rank).returned.fetch_xor(1 << index, Release);
    }
}

/// A chunk that is being filled for a peer, or has come from one. Dropping it keeps it or hands it back.
pub(crate) struct Chunk {
    holder: Arc<Holder>,
    /// The holder or the peer.
    owner: LocalRank,
    peer: LocalRank,
    index: usize,
    bytes: NonNull<[u8]>,
    /// Its lines are in this core's cache.
    is_warm: bool,
    is_passed_on: bool,
}

// SAFETY: a chunk is the only way to its range of plain bytes, like a `&mut [u8]`, and keeps them mapped.
unsafe impl Send for Chunk {}
// SAFETY: as for `Send`; a shared chunk only reads.
unsafe impl Sync for Chunk {}

impl Chunk {
    /// The first `len` bytes of a chunk that the holder has the use of. `None` if there are no such bytes.
    pub fn new(holder: &Arc<Holder>, [owner, peer]: [LocalRank; 2], index: usize, len: usize) -> Option<Chunk> {
        let bytes = NonNull::slice_from_raw_parts(holder.segment.chunk(owner, index).filter(|_| len <= CHUNK)?, len);
        Some(Chunk { holder: holder.clone(), owner, peer, index, bytes, is_warm: false, is_passed_on: false })
    }

    /// Whether `holder` can pass it on to `to`.
    pub fn may_go(&self, holder: &Arc<Holder>, to: LocalRank) -> bool {
        Arc::ptr_eq(&self.holder, holder) && (self.owner == holder.local_rank || self.owner == to)
    }

    /// Gives up the chunk without handing it back, and returns its owner, index and length.
    pub fn pass_on(&mut self) -> (LocalRank, usize, usize) {
        let len = self.bytes.len();
        (self.is_passed_on, self.bytes) = (true, NonNull::slice_from_raw_parts(self.bytes.cast(), 0));
        (self.owner, self.index, len)
    }
}

impl Lease for Chunk {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped while `holder` lives, and nobody else uses it until it is handed back.
        unsafe { self.bytes.as_ref() }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`; a chunk has one holder at a time.
        unsafe { self.bytes.as_mut() }
    }

    fn copy_in(&mut self, bytes: &[u8]) {
        // SAFETY: as in `bytes_mut`.
        let to = unsafe { self.bytes.as_mut() };
        if self.is_warm {
            to.copy_from_slice(bytes)
        } else {
            self.holder.partners[self.peer].adaptive_copy.copy(to, bytes)
        }
    }

    fn is_scarce(&self) -> bool {
        true
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.is_passed_on {
            return;
        }
        let (holder, chunk) = (&self.holder, (self.owner, self.index));
        let spare = if holder.keeps {
            lock(&holder.partners[self.peer].kept).keep(chunk, self.bytes.len())
        } else {
            Some(chunk)
        };
        spare.into_iter().for_each(|chunk| holder.hand_back(chunk));
    }
}
