//! Maps record indexes to file offsets by counting lines, on all the threads that ask.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use memchr::{memchr_iter, memmem};

use super::parser::Format;
use crate::files::PlainFile;
use crate::sync::lock;

/// A thread counts this many blocks at a time. A lookup reads one block again, so that must be a small part of them.
const BLOCKS_PER_CHUNK: u64 = 8;

/// An index of the records from `first_offset` on, which is where record 0 starts.
///
/// It counts *marks*: the starts of all lines in FASTQ, and of header lines in FASTA, after `first_offset`.
pub(super) struct RecordIndex {
    file: PlainFile,
    format: Format,
    first_offset: u64,
    block_size: u64,
    counts: Mutex<Counts>,
    /// Notified when a chunk has been counted.
    counted: Condvar,
}

struct Counts {
    /// The marks before each block, as far as all earlier chunks have been counted.
    totals: Vec<u64>,
    /// The marks in each block of the chunks that were counted before an earlier one.
    early_chunks: BTreeMap<u64, Vec<u64>>,
    next_chunk: u64,
}

impl RecordIndex {
    pub(super) fn new(file: PlainFile, format: Format, first_offset: u64, chunk_size: u64) -> Self {
        let counts = Mutex::new(Counts { totals: vec![0], early_chunks: BTreeMap::new(), next_chunk: 0 });
        let block_size = chunk_size.div_ceil(BLOCKS_PER_CHUNK);
        Self { file, format, first_offset, block_size, counts, counted: Condvar::new() }
    }

    /// How many records start before `offset`.
    pub(super) fn count_records_before(&self, offset: u64) -> Option<u64> {
        // A mark is found by the line break before it.
        let end = offset.checked_sub(1)?;
        let block = end.checked_sub(self.first_offset)? / self.block_size;
        let earlier_marks = self.count_until(|totals| totals.len() as u64 > block)?.totals[block as usize];
        let marks = earlier_marks + self.count_marks(self.get_block_range(block).start..end, &mut Vec::new());
        Some(1 + marks / self.marks_per_record())
    }

    /// The offset of the record with index `record`, which is not 0.
    pub(super) fn find_record(&self, record: u64) -> Option<u64> {
        let mark = record * self.marks_per_record();
        let counts = self.count_until(|totals| totals.last() >= Some(&mark))?;
        let block = counts.totals.partition_point(|&total| total < mark).checked_sub(1)?;
        let skipped_marks = (mark - counts.totals[block] - 1) as usize;
        drop(counts);
        let (range, mut text) = (self.get_block_range(block as u64), Vec::new());
        self.read_for_marks(range.clone(), &mut text);
        let line_break = match self.format {
            Format::Fastq => memchr_iter(b'\n', &text).nth(skipped_marks),
            Format::Fasta => memmem::find_iter(&text, b"\n>").nth(skipped_marks),
        };
        Some(range.start + line_break? as u64 + 1)
    }

    fn marks_per_record(&self) -> u64 {
        if self.format == Format::Fastq { 4 } else { 1 }
    }

    fn get_block_range(&self, block: u64) -> Range<u64> {
        let start = self.first_offset + block * self.block_size;
        start..start + self.block_size
    }

    /// Counts further chunks until the totals satisfy `is_enough`. Returns `None` if the file ends first.
    fn count_until(&self, is_enough: impl Fn(&[u64]) -> bool) -> Option<MutexGuard<'_, Counts>> {
        let (mut counts, mut text) = (lock(&self.counts), Vec::new());
        while !is_enough(&counts.totals) {
            let (chunk, first_block) = (counts.next_chunk, counts.next_chunk * BLOCKS_PER_CHUNK);
            if self.get_block_range(first_block).start < self.file.len() {
                // A chunk beyond this lookup is not wasted, as it serves the next one.
                counts.next_chunk += 1;
                drop(counts);
                let blocks = first_block..first_block + BLOCKS_PER_CHUNK;
                let marks = blocks.map(|block| self.count_marks(self.get_block_range(block), &mut text)).collect();
                counts = lock(&self.counts);
                counts.add_chunk(chunk, marks);
                self.counted.notify_all();
            } else if counts.count_complete_chunks() < chunk {
                counts = self.counted.wait(counts).unwrap_or_else(PoisonError::into_inner);
            } else {
                return None;
            }
        }
        Some(counts)
    }

    /// The marks whose line break is in `range`.
    fn count_marks(&self, range: Range<u64>, text: &mut Vec<u8>) -> u64 {
        self.read_for_marks(range, text);
        match self.format {
            Format::Fastq => memchr_iter(b'\n', text).count() as u64,
            Format::Fasta => memmem::find_iter(text, b"\n>").count() as u64,
        }
    }

    fn read_for_marks(&self, range: Range<u64>, text: &mut Vec<u8>) {
        // The predictions after a failed read are wrong, and so the parser reads that text and reports the error.
        if self.file.read_range(range.start..range.end + u64::from(self.format == Format::Fasta), text).is_err() {
            text.clear();
        }
    }
}

impl Counts {
    fn count_complete_chunks(&self) -> u64 {
        (self.totals.len() as u64 - 1) / BLOCKS_PER_CHUNK
    }

    fn add_chunk(&mut self, chunk: u64, marks: Vec<u64>) {
        self.early_chunks.insert(chunk, marks);
        while let Some(marks) = self.early_chunks.remove(&self.count_complete_chunks()) {
            for count in marks {
                self.totals.push(self.totals[self.totals.len() - 1] + count);
            }
        }
    }
}
