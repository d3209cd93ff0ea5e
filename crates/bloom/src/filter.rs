//! The k-mer filter's public face.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{require, same, supported};
use crate::kernel::{self, Input, Target};
use crate::memory::{Memory, SharedMemory};
use crate::{Block, ErrorRateSample, Hits, KmerHits, Packed, Params, Result, SimdLevel};

/// A set of k-mers that never misses one that was inserted, and rarely reports one that was not.
///
/// Its bits depend only on the parameters, the block count and the k-mers inserted.
/// Calls that take `records` read those byte ranges of `text`, which may overlap and come in any order,
/// and panic if one is outside it. Batches of short records are much faster than one call for each.
#[derive(Clone)]
pub struct KmerFilter {
    params: Params,
    level: SimdLevel,
    memory: Memory,
}

impl KmerFilter {
    /// An empty filter of `blocks` blocks of 32 bytes.
    pub fn new(params: Params, blocks: u32) -> Result<Self> {
        require!(blocks > 0, "a filter needs at least one block");
        Ok(Self { params, level: SimdLevel::detect(), memory: Memory::zeroed(u64::from(blocks) * 32)? })
    }

    /// An empty filter of the size that [`Params::blocks_for`] gives.
    pub fn with_capacity(params: Params, kmers: u64, error_rate: f64) -> Result<Self> {
        Self::new(params, params.blocks_for(kmers, error_rate)?)
    }

    /// The parameters.
    pub fn params(&self) -> &Params {
        &self.params
    }

    /// The SIMD level that inserts and queries run at: the CPU's best, unless forced.
    pub fn simd_level(&self) -> SimdLevel {
        self.level
    }

    /// Forces a SIMD level. Results are the same at every level.
    pub fn set_simd_level(&mut self, level: SimdLevel) -> Result<()> {
        self.level = supported(level)?;
        Ok(())
    }

    /// Inserts a sequence's k-mers, and returns how many were not skipped.
    pub fn insert(&mut self, sequence: &[u8]) -> u64 {
        self.insert_input(Input::Sequence(sequence))
    }

    /// Inserts the k-mers of packed symbols, and returns their number.
    ///
    /// # Panics
    ///
    /// If the words hold fewer symbols than stated.
    pub fn insert_packed(&mut self, symbols: Packed<'_>) -> u64 {
        self.insert_input(Input::Packed(symbols))
    }

    /// Inserts each record's k-mers, and returns how many were not skipped.
    pub fn insert_batch(&mut self, text: &[u8], records: &[Range<usize>]) -> u64 {
        self.insert_input(Input::Records(text, records))
    }

    fn insert_input(&mut self, input: Input<'_>) -> u64 {
        kernel::insert(&self.params, self.level, Target::Exclusive(self.memory.view_mut()), input)
    }

    /// Counts a sequence's k-mers that are in the filter.
    pub fn query(&self, sequence: &[u8]) -> Hits {
        let mut hits = [Hits::default()];
        kernel::count(&self.params, self.level, self.blocks(), Input::Sequence(sequence), &mut hits);
        hits[0]
    }

    /// Replaces the contents of `hits` with the counts for each record.
    /// To learn only whether records match, [`screen_batch`](Self::screen_batch) is faster.
    pub fn query_batch(&self, text: &[u8], records: &[Range<usize>], hits: &mut Vec<Hits>) {
        hits.clear();
        hits.resize(records.len(), Hits::default());
        kernel::count(&self.params, self.level, self.blocks(), Input::Records(text, records), hits);
    }

    /// Says which of a sequence's k-mers are in the filter.
    pub fn query_kmers(&self, sequence: &[u8]) -> KmerHits {
        self.mark_one(Input::Sequence(sequence), self.params.positions(sequence.len()))
    }

    /// Says which k-mers of packed symbols are in the filter.
    ///
    /// # Panics
    ///
    /// If the words hold fewer symbols than stated.
    pub fn query_packed(&self, symbols: Packed<'_>) -> KmerHits {
        symbols.check(self.params.alphabet().bits());
        self.mark_one(Input::Packed(symbols), symbols.len.saturating_sub(self.params.k() - 1))
    }

    /// Says which k-mers of each record are in the filter.
    pub fn query_batch_kmers(&self, text: &[u8], records: &[Range<usize>]) -> Vec<KmerHits> {
        let empty = |record: &Range<usize>| KmerHits::new(self.params.positions(text[record.clone()].len()));
        let mut hits: Vec<KmerHits> = records.iter().map(empty).collect();
        kernel::mark(&self.params, self.level, self.blocks(), Input::Records(text, records), &mut hits);
        hits
    }

    fn mark_one(&self, input: Input<'_>, positions: usize) -> KmerHits {
        let mut hits = KmerHits::new(positions);
        kernel::mark(&self.params, self.level, self.blocks(), input, std::slice::from_mut(&mut hits));
        hits
    }

    /// Adds another filter's k-mers. If its parameters or size differ, the error names which, and nothing changes.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.check_fits(&other.params, other.block_count())?;
        self.memory.merge(&other.memory);
        Ok(())
    }

    pub(crate) fn check_fits(&self, params: &Params, blocks: u32) -> Result<()> {
        self.params.check_same(params)?;
        same("block count", self.block_count(), blocks)
    }

    /// Removes every k-mer.
    pub fn clear(&mut self) {
        self.words_mut().fill(0);
    }

    /// The number of blocks.
    pub fn block_count(&self) -> u32 {
        self.blocks().len() as u32
    }

    /// The size of the blocks in bytes.
    pub fn size_bytes(&self) -> usize {
        size_of_val(self.blocks())
    }

    /// The share of bits that are set, from 0 to 1.
    pub fn load_factor(&self) -> f64 {
        self.memory.load_factor()
    }

    /// The chance that a random k-mer is wrongly reported, estimated from the bits in a fixed sample of blocks.
    pub fn estimated_error_rate(&self) -> f64 {
        let sample = ErrorRateSample::new(&self.params, self.block_count());
        sample.estimate_error_rate(sample.block_indexes().iter().map(|&index| self.blocks()[index as usize]))
    }

    /// The blocks.
    pub fn blocks(&self) -> &[Block] {
        self.memory.view()
    }

    /// The blocks' words, four to a block.
    pub fn words(&self) -> &[u64] {
        self.memory.view()
    }

    /// The blocks' words, to fill from a device or to OR with another rank's.
    pub fn words_mut(&mut self) -> &mut [u64] {
        self.memory.view_mut()
    }

    /// Opens the filter to inserts from several threads, without copying it.
    pub fn into_concurrent(self) -> ConcurrentFilter {
        ConcurrentFilter { params: self.params, level: self.level, memory: self.memory.share() }
    }
}

impl PartialEq for KmerFilter {
    fn eq(&self, other: &Self) -> bool {
        self.params == other.params && self.words() == other.words()
    }
}

impl Eq for KmerFilter {}

impl fmt::Debug for KmerFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KmerFilter").field("params", &self.params).field("blocks", &self.block_count()).finish()
    }
}

/// A [`KmerFilter`] that several threads fill at once, by atomic ORs. Share it by reference or in an `Arc`.
pub struct ConcurrentFilter {
    params: Params,
    level: SimdLevel,
    memory: SharedMemory,
}

impl ConcurrentFilter {
    /// The parameters.
    pub fn params(&self) -> &Params {
        &self.params
    }

    /// As [`KmerFilter::insert`].
    pub fn insert(&self, sequence: &[u8]) -> u64 {
        self.insert_input(Input::Sequence(sequence))
    }

    /// As [`KmerFilter::insert_packed`].
    pub fn insert_packed(&self, symbols: Packed<'_>) -> u64 {
        self.insert_input(Input::Packed(symbols))
    }

    /// As [`KmerFilter::insert_batch`].
    pub fn insert_batch(&self, text: &[u8], records: &[Range<usize>]) -> u64 {
        self.insert_input(Input::Records(text, records))
    }

    fn insert_input(&self, input: Input<'_>) -> u64 {
        kernel::insert(&self.params, self.level, Target::Shared(self.memory.blocks()), input)
    }

    /// ORs in part of a like filter's [`words`](KmerFilter::words), which starts at word `first`.
    ///
    /// # Panics
    ///
    /// If the part reaches past the filter's end.
    pub fn or_words(&self, first: usize, words: &[u64]) {
        for (ours, &word) in self.memory.blocks().as_flattened()[first..][..words.len()].iter().zip(words) {
            ours.fetch_or(word, Relaxed);
        }
    }

    /// Ends the inserts and returns the filter, without copying it.
    pub fn finish(self) -> KmerFilter {
        KmerFilter { params: self.params, level: self.level, memory: self.memory.unshare() }
    }
}

impl fmt::Debug for ConcurrentFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConcurrentFilter").field("params", &self.params).finish_non_exhaustive()
    }
}
