//! A sender's record of who has its chunks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use rankwire_ring::BufferPool;

use crate::LocalRank;
use crate::chunk::{Chunk, Holder};
use crate::layout::mark;

/// Sets of chunks are bits of a word. A chunk that is being filled counts as lent to its own sender.
pub(crate) struct Pool {
    pub holder: Arc<Holder>,
    /// Owned vectors that have been copied out, to copy others into.
    pub buffer_pool: BufferPool<{ 16 << 20 }>,
    free: u64,
    loans: Box<[Loans]>,
    /// The most chunks that one peer may have, so that a peer which is not receiving leaves some for the rest.
    pub share: u32,
    /// Whether chunks are used in turn. A chunk that was just read is in its reader's own cache, and writing it again
    /// costs twice as much as one that has sunk to the shared cache. Ranks that share a core reuse the lowest instead.
    rotates: bool,
    next: u32,
}

#[derive(Clone, Copy, Default)]
struct Loans {
    lent: u64,
    /// The pair's `returned` word when it was last read.
    seen: u64,
    returns: u64,
}

impl Pool {
    pub fn new(holder: Arc<Holder>, crowded: bool) -> Pool {
        let layout = holder.segment.layout;
        let share = if layout.rank_count > 2 { layout.chunks / 2 } else { layout.chunks } as u32;
        let (free, loans) = (u64::MAX >> (64 - layout.chunks), vec![Loans::default(); layout.rank_count].into());
        Pool { holder, buffer_pool: BufferPool::default(), free, loans, share, rotates: !crowded, next: 0 }
    }

    fn collect(&mut self, from: LocalRank) {
        let loans = &mut self.loans[from];
        if loans.lent != 0 {
            let word = self.holder.segment.pair(self.holder.local_rank, from).returned.load(Acquire);
            let back = (word ^ std::mem::replace(&mut loans.seen, word)) & loans.lent;
            loans.lent &= !back;
            loans.returns += u64::from(back.count_ones());
            self.free |= back;
        }
    }

    /// A chunk to fill for `to`, unless that has `window` of them or none is free.
    pub fn take(&mut self, to: LocalRank, len: usize, window: u32) -> Option<Chunk> {
        if let Some(chunk) = Holder::reuse(&self.holder, to, len) {
            return Some(chunk);
        }
        self.collect(to);
        if self.loans[to].lent.count_ones() >= window {
            return None;
        }
        let mut choice = self.free;
        if self.rotates {
            choice &= u64::MAX << self.next;
        }
        // Look for returns before going far up the pool, or round it again.
        if choice == 0 || !self.rotates && choice.trailing_zeros().is_multiple_of(8) && choice & 1 == 0 {
            (0..self.loans.len()).for_each(|local_rank| self.collect(local_rank));
            choice = self.free;
        }
        let index = choice.trailing_zeros();
        let chunk = Chunk::new(&self.holder, [self.holder.local_rank, to], index as usize, len)?;
        let bit = 1 << index;
        (self.free, self.next) = (self.free & !bit, (index + 1) % 64);
        self.loans[self.holder.local_rank].lent |= bit;
        Some(chunk)
    }

    /// Passes a filled chunk to `to`, and returns the mark, index and length for the frame.
    pub fn lend(&mut self, chunk: &mut Chunk, to: LocalRank) -> (u8, [u32; 2]) {
        let (owner, index, len) = chunk.pass_on();
        if owner != to {
            self.loans[self.holder.local_rank].lent &= !(1 << index);
            self.loans[to].lent |= 1 << index;
        }
        (if owner == to { mark::RETURN } else { mark::CHUNK }, [index as u32, len as u32])
    }

    /// The chunk that a frame from `from` names. `None` if that peer cannot have filled it.
    pub fn receive(&mut self, from: LocalRank, mark: u8, [index, len]: [u32; 2]) -> Option<Chunk> {
        let local_rank = self.holder.local_rank;
        if mark == mark::RETURN {
            let bit = 1u64.checked_shl(index).filter(|bit| self.loans[from].lent & bit != 0)?;
            self.loans[from].lent &= !bit;
            self.loans[from].returns += 1;
            self.loans[local_rank].lent |= bit;
        }
        let owner = if mark == mark::RETURN { local_rank } else { from };
        Chunk::new(&self.holder, [owner, from], index as usize, len as usize)
    }

    /// How many chunks `peer` has handed back.
    pub fn returns(&self, peer: LocalRank) -> u64 {
        self.loans[peer].returns
    }

    /// The peers that have chunks, if none is left.
    pub fn hoarders(&self) -> impl Iterator<Item = LocalRank> {
        let rank_count = if self.free == 0 { self.loans.len() } else { 0 };
        (0..rank_count).filter(|&local_rank| local_rank != self.holder.local_rank && self.loans[local_rank].lent != 0)
    }

    /// Takes back the chunks of a peer that has ended, unless its process may still be reading some.
    pub fn write_off(&mut self, peer: LocalRank) {
        self.holder.give_back(peer);
        if self.holder.segment.control(peer).keeps_chunks.load(Acquire) == 0 {
            self.free |= std::mem::take(&mut self.loans[peer].lent);
        }
    }
}
