//! The chunks that a rank owns, in memory as far as its budget goes.
//!
//! The first to arrive stay in memory, and later ones pass through a small buffer to disk. Replacing old chunks would
//! spill no less, and the allocator would keep what they freed for the threads that had allocated them.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use bytemuck::cast_slice;
use rankwire_core::{Element, Rank, Result};
use rustc_hash::FxHashMap;

use super::record::Header;
use super::spill::{Extent, SpillFile};

/// The most of the budget that is kept free for chunks on their way to disk.
const BUFFER: usize = 8 << 20;
/// A stream's first block grows to about this many bytes. Later ones start with them.
const BLOCK: usize = 32 << 10;
/// What a block costs besides its contents: its place in the stream, and the allocator's share.
const CHARGE: usize = 160;

/// What one rank has done in a shuffle so far. Bytes are those of metadata and data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShuffleStats {
    /// The chunks that have reached this rank, its own included.
    pub received_chunks: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// How many times the rank has spilled.
    pub spills: u64,
    /// The length of its spill file, which also holds 16 bytes for each chunk.
    pub spilled_bytes: u64,
}

/// Records, the last of which may have loose data.
pub(super) struct Block<T> {
    pub records: Vec<u8>,
    pub loose: Vec<T>,
}

/// The chunks from one rank for one partition, in the order of insertion: the head, the extents, the tail.
pub(super) struct Stream<T> {
    pub head: VecDeque<Block<T>>,
    pub last_extent: Extent,
    pub tail: VecDeque<Block<T>>,
}

pub(super) struct Store<T> {
    streams: FxHashMap<(u32, u32), Stream<T>>,
    in_memory: usize,
    limit: usize,
    /// The memory that the heads take, once they are closed.
    heads: Option<usize>,
    directory: Option<PathBuf>,
    pub spill: Option<Arc<SpillFile>>,
    pub stats: ShuffleStats,
    /// The rank whose statistics count the spills too.
    pub rank: Option<rankwire_core::Endpoint>,
}

impl<T> Block<T> {
    fn cost(&self) -> usize {
        CHARGE + self.records.capacity() + self.loose.capacity() * size_of::<T>()
    }
}

impl<T: Element> Store<T> {
    pub fn new(limit: usize, directory: Option<PathBuf>) -> Store<T> {
        let (streams, stats) = Default::default();
        Store { streams, in_memory: 0, limit, heads: None, directory, spill: None, stats, rank: None }
    }

    /// Adds a record and its `loose` data. After an error the store is incomplete.
    pub fn add(&mut self, source: Rank, header: Header, record: &[u8], loose: Vec<T>) -> Result<()> {
        let cost = header.len() + size_of_val(&*loose);
        if self.heads.is_none() && self.in_memory + cost > self.limit - BUFFER.min(self.limit / 4) {
            self.heads = Some(self.in_memory);
        }
        let empty = || Stream { head: VecDeque::new(), last_extent: Extent::default(), tail: VecDeque::new() };
        let stream = self.streams.entry((header.partition, source as u32)).or_insert_with(empty);
        let blocks = if self.heads.is_none() { &mut stream.head } else { &mut stream.tail };
        let capacity = match blocks.back().filter(|block| block.loose.is_empty()).map(|block| &block.records) {
            None => Some(0),
            Some(open) => (open.len() + header.len() > open.capacity().max(BLOCK / 2)).then_some(BLOCK),
        };
        if let Some(capacity) = capacity {
            // Most streams of a wide shuffle never get a second block.
            blocks.reserve_exact(blocks.is_empty().into());
            blocks.push_back(Block { records: Vec::with_capacity(capacity), loose: Vec::new() });
            self.in_memory += CHARGE + capacity;
        }
        let block = blocks.back_mut().expect("there is an open block");
        self.in_memory -= block.cost();
        block.records.extend_from_slice(record);
        block.loose = loose;
        self.in_memory += block.cost();
        self.stats.received_chunks += 1;
        self.stats.received_bytes += header.payload();
        if let Some(heads) = self.heads.filter(|_| self.in_memory > self.limit) {
            let before = self.stats.spilled_bytes;
            self.spill(heads)?;
            self.rank.iter().for_each(|rank| rank.count_spill(self.stats.spilled_bytes - before));
        }
        Ok(())
    }

    /// Moves the tails to disk.
    #[cold]
    fn spill(&mut self, heads: usize) -> Result<()> {
        let spill = match &self.spill {
            Some(spill) => spill,
            None => {
                let directory = self.directory.clone().unwrap_or_else(std::env::temp_dir);
                self.spill.insert(Arc::new(SpillFile::create(directory)?))
            }
        };
        self.stats.spills += 1;
        self.in_memory = heads;
        spill.append(&mut self.stats.spilled_bytes, |file| {
            for stream in self.streams.values_mut().filter(|stream| !stream.tail.is_empty()) {
                let tail = std::mem::take(&mut stream.tail);
                let parts = tail.iter().flat_map(|block| [&block.records, cast_slice(&block.loose)]);
                stream.last_extent = file.extent(stream.last_extent, parts)?;
            }
            Ok(())
        })
    }

    /// Takes a partition's streams, in the order of their sources.
    pub fn take(&mut self, partition: usize, size: usize) -> VecDeque<(Rank, Stream<T>)> {
        (0..size).filter_map(|rank| Some((rank, self.streams.remove(&(partition as u32, rank as u32))?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_full_disk_is_an_error_that_names_the_directory() {
        for len in [10, 100_000] {
            let file = std::fs::File::options().write(true).open("/dev/full").unwrap();
            let mut store = Store::<u8>::new(0, None);
            store.spill = Some(Arc::new(SpillFile { file, directory: "/scratch".into() }));
            let data = vec![1; len];
            let header = Header::new(0, &[], &data).unwrap();
            let loose = header.loose().map_or_else(Vec::new, |_| data.clone());
            let mut record = Vec::new();
            header.write(&[], &data, &mut record);
            let error = store.add(0, header, &record, loose).unwrap_err();
            assert!(error.to_string().starts_with("cannot spill to /scratch: No space left on device"), "{error}");
        }
    }
}
