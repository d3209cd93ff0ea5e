//! A shuffle's settings, and who owns which partition.

use std::path::PathBuf;

use rankwire_core::{Error, Rank, Result, stable_hash};

/// Every rank looks at every partition once, when the shuffle starts.
const MAX_PARTITIONS: usize = 1 << 24;

/// Which rank gets each partition of a shuffle.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ownership {
    /// Partition `p` goes to rank `p % size`.
    #[default]
    RoundRobin,
    /// Each rank gets one run of partitions, in rank order. The runs differ in length by at most one.
    Contiguous,
    /// Partition `p` goes to the rank at index `p`.
    Listed(Vec<Rank>),
}

/// The settings of a [`Shuffle`](crate::Shuffle). A bare number converts to that many partitions, with the defaults.
#[derive(Clone, Debug)]
pub struct ShuffleOptions {
    pub(super) partitions: usize,
    ownership: Ownership,
    pub(super) budget: usize,
    pub(super) spill_dir: Option<PathBuf>,
}

/// What a rank needs to know of the ownership.
pub(super) struct Layout {
    pub owned: Vec<usize>,
    /// The other ranks that own something, starting with the next one, so that no rank is everybody's first.
    pub owners: Vec<Rank>,
    pub hash: u64,
}

impl ShuffleOptions {
    /// A shuffle of this many partitions, which must be the same on every rank.
    pub fn new(partitions: usize) -> ShuffleOptions {
        ShuffleOptions { partitions, ownership: Ownership::RoundRobin, budget: 256 << 20, spill_dir: None }
    }

    /// Who gets each partition; the same on every rank. Round robin by default.
    pub fn ownership(self, ownership: Ownership) -> ShuffleOptions {
        ShuffleOptions { ownership, ..self }
    }

    /// How many bytes this rank keeps in memory before it spills to disk. 256 MiB by default.
    pub fn budget(self, bytes: usize) -> ShuffleOptions {
        ShuffleOptions { budget: bytes, ..self }
    }

    /// Where this rank spills. By default, [`std::env::temp_dir`].
    pub fn spill_dir(self, directory: impl Into<PathBuf>) -> ShuffleOptions {
        ShuffleOptions { spill_dir: Some(directory.into()), ..self }
    }

    #[inline]
    pub(super) fn owner(&self, partition: usize, size: usize) -> Result<Rank> {
        match &self.ownership {
            _ if partition >= self.partitions => Err(Error::invalid(format_args!(
                "there is no partition {partition} in a shuffle of {}",
                self.partitions
            ))),
            Ownership::RoundRobin => Ok(partition % size),
            Ownership::Contiguous => Ok((partition as u64 * size as u64 / self.partitions as u64) as Rank),
            Ownership::Listed(owners) if owners[partition] < size => Ok(owners[partition]),
            Ownership::Listed(owners) => Err(Error::InvalidRank { rank: owners[partition], size }),
        }
    }

    /// Checks the settings.
    pub(super) fn layout(&self, rank: Rank, size: usize) -> Result<Layout> {
        let partitions = self.partitions;
        if partitions > MAX_PARTITIONS {
            return Err(Error::invalid(format_args!(
                "a shuffle has at most {MAX_PARTITIONS} partitions, not {partitions}"
            )));
        }
        if let Ownership::Listed(owners) = &self.ownership
            && owners.len() != partitions
        {
            return Err(Error::invalid(format_args!("{} owners are listed for {partitions} partitions", owners.len())));
        }
        if let Some(directory) = self.spill_dir.as_ref().filter(|directory| !directory.is_dir()) {
            return Err(Error::config("spill_dir", format_args!("{} is not a directory", directory.display())));
        }
        let (mut owned, mut owns, mut hash) = (Vec::new(), vec![false; size], 0);
        for partition in 0..partitions {
            let owner = self.owner(partition, size)?;
            (owns[owner], hash) = (true, stable_hash(&[hash, owner as u64]));
            owned.extend((owner == rank).then_some(partition));
        }
        let owners = (rank + 1..size).chain(0..rank).filter(|&other| owns[other]).collect();
        Ok(Layout { owned, owners, hash })
    }
}

impl From<usize> for ShuffleOptions {
    fn from(partitions: usize) -> ShuffleOptions {
        ShuffleOptions::new(partitions)
    }
}
