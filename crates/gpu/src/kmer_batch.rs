//! Batches of records in the form that the k-mer kernels read, gathered straight into pinned memory.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rankwire_bloom::Params;

use crate::{PinnedBuffer, Stream};

/// The most pinned memory that one filter keeps: enough for a hundred batches of a megabyte in flight.
const MAX_POOL_BYTES: usize = 128 << 20;

/// A larger batch goes through the stream's own pinned chunks, which several threads fill.
const MAX_BUFFER_BYTES: usize = 8 << 20;

/// Pinned buffers between batches. Pinning takes far longer than a batch, so they are kept until the filter is dropped.
#[derive(Debug, Default)]
pub(crate) struct BatchPool(Mutex<PoolState>);

#[derive(Debug, Default)]
struct PoolState {
    idle: Vec<PinnedBuffer<u64>>,
    /// Includes the buffers that batches hold.
    allocated_bytes: usize,
}

enum Storage {
    Pinned(PinnedBuffer<u64>),
    Pageable(Vec<u64>),
}

/// The symbol at which each record starts and the number of symbols, and then the text: the records end to end, each
/// cut to whole symbols and followed by one symbol of zero bytes, which no alphabet has.
pub(crate) struct Batch {
    storage: Storage,
    pub(crate) record_count: usize,
    text_len: usize,
}

impl BatchPool {
    /// Copies `records` of `source` to a pinned buffer, or to the heap if none is idle.
    pub(crate) fn gather(&self, params: &Params, source: &[u8], records: &[Range<usize>]) -> Batch {
        let (width, record_count) = (params.alphabet().width(), records.len());
        let count_symbols = |len: usize| if width == 1 { len } else { len / width };
        let symbol_count: usize = records.iter().map(|record| count_symbols(source[record.clone()].len()) + 1).sum();
        let text_len = symbol_count * width;
        // The results, two words for each record, come back into the same buffer.
        let word_count = (record_count + 1 + text_len.div_ceil(8)).max(2 * record_count);
        let pinned = {
            let idle = &mut self.lock().idle;
            idle.iter().rposition(|buffer| buffer.len() >= word_count).map(|index| idle.remove(index))
        };
        let storage = pinned.map_or_else(|| Storage::Pageable(vec![0; word_count]), Storage::Pinned);
        let mut batch = Batch { storage, record_count, text_len };

        let (starts, text) = batch.words_mut().split_at_mut(record_count + 1);
        let (text, mut symbol): (&mut [u8], _) = (bytemuck::cast_slice_mut(text), 0);
        for (record, start) in records.iter().zip(&mut *starts) {
            let len = count_symbols(record.len());
            let (letters, separator) = text[symbol * width..][..(len + 1) * width].split_at_mut(len * width);
            letters.copy_from_slice(&source[record.start..][..len * width]);
            separator.fill(0);
            (*start, symbol) = (symbol as u64, symbol + len + 1);
        }
        starts[record_count] = symbol as u64;
        batch
    }

    /// Takes back a batch's pinned buffer. If it had none, pins one for a later batch of its size.
    pub(crate) fn recycle(&self, batch: Batch, stream: &Stream) {
        let buffer = match batch.storage {
            Storage::Pinned(buffer) => Some(buffer),
            // Batches also work without pinned memory, so a refusal is not an error.
            Storage::Pageable(words) => Some(words.len().next_power_of_two())
                .filter(|word_count| self.reserve_bytes(8 * word_count))
                .and_then(|word_count| stream.allocate_pinned(word_count).ok()),
        };
        self.lock().idle.extend(buffer);
    }

    fn reserve_bytes(&self, byte_count: usize) -> bool {
        let mut state = self.lock();
        let fits = byte_count <= MAX_BUFFER_BYTES && state.allocated_bytes + byte_count <= MAX_POOL_BYTES;
        state.allocated_bytes += if fits { byte_count } else { 0 };
        fits
    }

    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Batch {
    pub(crate) fn starts(&self) -> &[u64] {
        &self.words()[..=self.record_count]
    }

    pub(crate) fn text(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words()[self.record_count + 1..])[..self.text_len]
    }

    /// Room for two counts for each record, which overwrites the starts and the text.
    pub(crate) fn results_mut(&mut self) -> &mut [[u64; 2]] {
        let record_count = self.record_count;
        &mut self.words_mut().as_chunks_mut().0[..record_count]
    }

    fn words(&self) -> &[u64] {
        match &self.storage {
            Storage::Pinned(words) => words,
            Storage::Pageable(words) => words,
        }
    }

    fn words_mut(&mut self) -> &mut [u64] {
        match &mut self.storage {
            Storage::Pinned(words) => words,
            Storage::Pageable(words) => words,
        }
    }
}
