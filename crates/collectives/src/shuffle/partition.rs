//! Reads one partition back, a chunk at a time.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, BufRead, BufReader};
use std::sync::Arc;

use rankwire_core::{Element, Rank, Result};

use super::record::Header;
use super::spill::{Extent, ExtentReader, SpillFile};
use super::store::Stream;

/// What one call of [`Shuffle::insert`](crate::Shuffle::insert) gave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk<T> {
    /// The rank that inserted it.
    pub source: Rank,
    /// Its metadata.
    pub metadata: Vec<u8>,
    /// Its data.
    pub data: Vec<T>,
}

/// The chunks of one partition, by source rank and then in the order of insertion.
///
/// Spilled chunks are read as the iterator reaches them, so a partition may be larger than memory.
pub struct Partition<T> {
    streams: VecDeque<(Rank, Stream<T>)>,
    spill: Option<Arc<SpillFile>>,
    /// The first stream's unread extents, latest first.
    extents: Vec<Extent>,
    reader: Option<BufReader<ExtentReader>>,
    /// The bytes that have been read of the first stream's first block.
    read: usize,
}

impl<T: Element> Partition<T> {
    pub(super) fn new(streams: VecDeque<(Rank, Stream<T>)>, spill: Option<Arc<SpillFile>>) -> Partition<T> {
        Partition { streams, spill, extents: Vec::new(), reader: None, read: 0 }
    }

    /// The data of all the remaining chunks, joined.
    pub fn concat(self) -> Result<Vec<T>> {
        let mut all = Vec::new();
        for chunk in self {
            match chunk?.data {
                data if all.is_empty() => all = data,
                data => all.extend(data),
            }
        }
        Ok(all)
    }

    fn read_chunk(&mut self) -> io::Result<Option<Chunk<T>>> {
        while let Some((source, stream)) = self.streams.front_mut() {
            let source = *source;
            if let Some(reader) = &mut self.reader
                && !reader.fill_buf()?.is_empty()
            {
                let header = Header::read(reader)?;
                return Ok(Some(Chunk {
                    source,
                    metadata: header.read_metadata(reader)?,
                    data: header.read_data(reader)?,
                }));
            }
            if let Some(spill) = self.spill.as_ref().filter(|_| stream.head.is_empty()) {
                self.extents.extend(spill.chain(std::mem::take(&mut stream.last_extent))?);
                self.reader = self.extents.pop().map(|extent| spill.open(extent));
                if self.reader.is_some() {
                    continue;
                }
            }
            let blocks = if stream.head.is_empty() { &mut stream.tail } else { &mut stream.head };
            let Some(block) = blocks.front_mut() else {
                self.streams.pop_front();
                continue;
            };
            let records = &mut &block.records[self.read..];
            let header = Header::read(records)?;
            let metadata = header.read_metadata(records)?;
            let data =
                if header.loose().is_some() { std::mem::take(&mut block.loose) } else { header.read_data(records)? };
            self.read += header.len();
            if records.is_empty() {
                self.read = 0;
                blocks.pop_front();
            }
            return Ok(Some(Chunk { source, metadata, data }));
        }
        Ok(None)
    }
}

impl<T: Element> Iterator for Partition<T> {
    type Item = Result<Chunk<T>>;

    fn next(&mut self) -> Option<Self::Item> {
        let chunk = self.read_chunk().map_err(|error| {
            self.streams.clear();
            let place = self.spill.as_ref().map_or("memory".into(), |spill| spill.directory.display().to_string());
            io::Error::new(error.kind(), format!("cannot read a shuffle's chunk back from {place}: {error}")).into()
        });
        chunk.transpose()
    }
}

impl<T> fmt::Debug for Partition<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition").finish_non_exhaustive()
    }
}
