//! Ordered sets of world ranks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Error, Peer, Rank, Result};

/// An ordered set of world ranks: the members of a communicator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group(Members);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Members {
    /// Worlds, rows and columns take constant memory, however many ranks each hold a copy.
    Strided {
        first: usize,
        step: usize,
        len: usize,
    },
    Listed(Arc<List>),
}

#[derive(Debug, PartialEq, Eq)]
struct List {
    ranks: Vec<Rank>,
    positions: FxHashMap<Rank, Rank>,
}

impl Group {
    pub(crate) fn world(len: usize) -> Group {
        Group(Members::Strided { first: 0, step: 1, len })
    }

    /// The group of these world ranks, in this order. None may appear twice.
    pub fn new(world_ranks: impl IntoIterator<Item = Rank>) -> Result<Group> {
        let ranks: Vec<Rank> = world_ranks.into_iter().collect();
        let first = ranks.first().copied().unwrap_or(0);
        let step = ranks.get(1).map_or(1, |second| second.saturating_sub(first));
        if step > 0 && ranks.windows(2).all(|pair| pair[1].checked_sub(pair[0]) == Some(step)) {
            return Ok(Group(Members::Strided { first, step, len: ranks.len() }));
        }
        let mut positions = FxHashMap::default();
        for (position, &rank) in ranks.iter().enumerate() {
            if positions.insert(rank, position).is_some() {
                return Err(Error::invalid(format_args!("world rank {rank} appears twice in a group")));
            }
        }
        Ok(Group(Members::Listed(Arc::new(List { ranks, positions }))))
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        match &self.0 {
            Members::Strided { len, .. } => *len,
            Members::Listed(list) => list.ranks.len(),
        }
    }

    /// The world rank of the group's rank `rank`.
    #[inline]
    pub fn world_rank(&self, rank: Rank) -> Result<Rank> {
        let found = match &self.0 {
            Members::Strided { first, step, len } => (rank < *len).then(|| first + rank * step),
            Members::Listed(list) => list.ranks.get(rank).copied(),
        };
        found.ok_or_else(|| Error::InvalidRank { rank, size: self.size() })
    }

    /// The rank that `world_rank` has in the group, if it is a member.
    #[inline]
    pub fn rank_of(&self, world_rank: Rank) -> Option<Rank> {
        match &self.0 {
            Members::Strided { first, step: 1, len } => world_rank.checked_sub(*first).filter(|rank| rank < len),
            Members::Strided { first, step, len } => {
                let offset = world_rank.checked_sub(*first)?;
                (offset % step == 0 && offset / step < *len).then(|| offset / step)
            }
            Members::Listed(list) => list.positions.get(&world_rank).copied(),
        }
    }

    /// The members' world ranks, in order.
    pub fn world_ranks(&self) -> impl Iterator<Item = Rank> + '_ {
        (0..self.size()).filter_map(|rank| self.world_rank(rank).ok())
    }

    /// Whether it has no members.
    pub fn is_empty(&self) -> bool {
        self.size() == 0
    }

    /// The group of these ranks of this group, in the order given (`MPI_Group_incl`).
    pub fn include(&self, ranks: impl IntoIterator<Item = Rank>) -> Result<Group> {
        Group::new(ranks.into_iter().map(|rank| self.world_rank(rank)).collect::<Result<Vec<_>>>()?)
    }

    /// This group without these of its ranks (`MPI_Group_excl`).
    pub fn exclude(&self, ranks: impl IntoIterator<Item = Rank>) -> Result<Group> {
        Ok(self.difference(&self.include(ranks)?))
    }

    /// This group's members, then the rest of `other`'s (`MPI_Group_union`).
    pub fn union(&self, other: &Group) -> Group {
        Group::distinct(self.world_ranks().chain(other.difference(self).world_ranks()))
    }

    /// The members that `other` has too, in this group's order (`MPI_Group_intersection`).
    pub fn intersection(&self, other: &Group) -> Group {
        Group::distinct(self.world_ranks().filter(|&rank| other.rank_of(rank).is_some()))
    }

    /// The members that `other` lacks, in this group's order (`MPI_Group_difference`).
    pub fn difference(&self, other: &Group) -> Group {
        Group::distinct(self.world_ranks().filter(|&rank| other.rank_of(rank).is_none()))
    }

    /// Whether the two have the same members, in any order. `==` compares the order too.
    pub fn has_same_members(&self, other: &Group) -> bool {
        self.size() == other.size() && self.world_ranks().all(|rank| other.rank_of(rank).is_some())
    }

    /// What `other` calls this group's `peer`, or `None` if it lacks that rank (`MPI_Group_translate_ranks`). The
    /// null process is the null process in every group.
    pub fn translate(&self, peer: impl Into<Peer>, other: &Group) -> Result<Option<Peer>> {
        match peer.into() {
            Peer::Null => Ok(Some(Peer::Null)),
            Peer::Rank(rank) => Ok(other.rank_of(self.world_rank(rank)?).map(Peer::Rank)),
        }
    }

    fn distinct(world_ranks: impl Iterator<Item = Rank>) -> Group {
        Group::new(world_ranks).expect("set operations repeat no member")
    }
}
