//! State for each peer that costs nothing for peers never spoken to.

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;

use crate::Rank;

/// Worlds up to this size index an array; larger ones hash, so that memory grows with ranks and not with pairs.
const DENSE: usize = 128;

/// A value for every rank of a world, made on first use.
#[derive(Debug)]
pub struct RankMap<T> {
    /// Padded, since the maps of different ranks are allocated side by side and written for every message.
    dense: Box<[CachePadded<T>]>,
    sparse: FxHashMap<Rank, T>,
}

impl<T: Default> RankMap<T> {
    /// A map for a world of `size` ranks.
    pub fn new(size: usize) -> RankMap<T> {
        let dense = if size <= DENSE { size } else { 0 };
        RankMap { dense: (0..dense).map(|_| CachePadded::default()).collect(), sparse: FxHashMap::default() }
    }

    /// The value for `rank`.
    #[inline]
    pub fn entry(&mut self, rank: Rank) -> &mut T {
        #[inline(never)]
        fn hashed<T: Default>(sparse: &mut FxHashMap<Rank, T>, rank: Rank) -> &mut T {
            sparse.entry(rank).or_default()
        }
        match self.dense.get_mut(rank) {
            Some(value) => value,
            None => hashed(&mut self.sparse, rank),
        }
    }
}
