//! The one binary tree that reductions follow, fixed by the number of ranks.
//!
//! It is a perfect tree over the largest power of two of *leaves* that the ranks can fill. Each of the first leaves is
//! a pair of adjacent ranks, whose second is an *extra* rank. The lower ranks are always the left operand.

use std::ops::Range;

use rankwire_core::Rank;

#[derive(Clone, Copy)]
pub(crate) struct Tree {
    pub leaves: usize,
    /// How many leaves are pairs.
    pub pairs: usize,
}

impl Tree {
    #[inline]
    pub fn new(size: usize) -> Tree {
        let leaves = 1 << size.ilog2();
        Tree { leaves, pairs: size - leaves }
    }

    /// The leaf that `rank` represents. `None` for an extra rank, which `rank - 1` represents.
    #[inline]
    pub fn get_leaf(self, rank: Rank) -> Option<usize> {
        match rank < 2 * self.pairs {
            true if rank % 2 == 1 => None,
            true => Some(rank / 2),
            false => Some(rank - self.pairs),
        }
    }

    #[inline]
    pub fn get_containing_leaf(self, rank: Rank) -> usize {
        if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs }
    }

    /// The rank that represents `leaf`.
    #[inline]
    pub fn get_rank(self, leaf: usize) -> Rank {
        leaf + leaf.min(self.pairs)
    }

    /// The rank that `rank` sends its subtree's result to; `None` for rank 0.
    #[inline]
    pub fn parent(self, rank: Rank) -> Option<Rank> {
        match self.get_leaf(rank) {
            None => Some(rank - 1),
            Some(0) => None,
            Some(leaf) => Some(self.get_rank(leaf & (leaf - 1))),
        }
    }

    /// The ranks that send their results to `rank`, in the order that they are combined, within the subtree of `width`
    /// leaves around it.
    #[inline]
    pub fn children(self, rank: Rank, width: usize) -> impl DoubleEndedIterator<Item = Rank> + Send {
        let (leaf, extra, levels) = match self.get_leaf(rank) {
            None => (0, None, 0),
            Some(leaf) => (leaf, (leaf < self.pairs).then_some(rank + 1), (leaf | width).trailing_zeros()),
        };
        extra.into_iter().chain((0..levels).map(move |level| self.get_rank(leaf + (1 << level))))
    }

    /// The distances between partners, in leaves, from the bottom level up.
    #[inline]
    pub fn distances(self) -> impl DoubleEndedIterator<Item = usize> + Send {
        (0..self.leaves.ilog2()).map(|level| 1 << level)
    }

    /// The ranks of the subtree of `width` leaves around `leaf`.
    #[inline]
    pub fn get_subtree(self, leaf: usize, width: usize) -> Range<Rank> {
        let first = leaf & !(width - 1);
        self.get_rank(first)..self.get_rank(first + width)
    }

    /// The ranks whose results go up through `rank`, itself included.
    #[inline]
    pub fn get_descendants(self, rank: Rank) -> Range<Rank> {
        match self.get_leaf(rank) {
            None => rank..rank + 1,
            Some(leaf) => self.get_subtree(leaf, 1 << (leaf | self.leaves).trailing_zeros()),
        }
    }
}
