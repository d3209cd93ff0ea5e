//! The k-mer filter on a GPU.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;

use rankwire_bloom::{ErrorRateSample, FilterFile, Hits, KmerFilter, Params};

use crate::buffer::{Arg, Buffer};
use crate::context::Kernel;
use crate::device::{Device, Task};
use crate::error::{Error, Result};
use crate::kmer_batch::{Batch, BatchPool};
use crate::source::{self, THREADS, TILE_GROUPS, WARPS};
use crate::stream::{Grid, Stream};
use crate::words::Words;

/// A [`KmerFilter`] in a GPU's memory, with the same bits and the same answers.
///
/// Clones are handles to one filter. Any number of inserts and queries may be in flight, from any number of ranks; a
/// query sees every insert that had finished when it was handed over.
#[derive(Clone, Debug)]
pub struct DeviceKmerFilter {
    params: Params,
    words: Words,
    kernels: Arc<Kernels>,
    batch_pool: Arc<BatchPool>,
}

#[derive(Debug)]
struct Kernels {
    insert: Kernel,
    query: Kernel,
    count_hits: Kernel,
}

impl Kernels {
    fn load(params: &Params, stream: &Stream) -> Result<Self> {
        let source = source::kmer(params);
        Ok(Self {
            insert: stream.kernel(&source, "insert")?,
            query: stream.kernel(&source, "query")?,
            count_hits: stream.kernel(&source::bits(), "count_hits")?,
        })
    }
}

/// Two bitmaps over a text's symbols. Bit `i % 32` of word `i / 32` is for the k-mer that starts at symbol `i`.
#[derive(Debug)]
#[non_exhaustive]
pub struct KmerBitmaps {
    /// The k-mers that are in the filter.
    pub found: Buffer<u32>,
    /// The k-mers that were looked up: whole, and made of the alphabet's letters.
    pub valid: Buffer<u32>,
}

impl DeviceKmerFilter {
    /// An empty filter of `blocks` blocks of 32 bytes.
    pub fn new(device: Device, params: Params, blocks: u32) -> Task<Self> {
        device.run(move |stream| Self::with_words(params, Words::zeros(device, stream, blocks)?, stream))
    }

    /// A copy of a filter on the host. Pass an `Arc` to keep the original.
    pub fn upload(device: Device, filter: impl Borrow<KmerFilter> + Send + 'static) -> Task<Self> {
        device.run(move |stream| {
            let filter = filter.borrow();
            Self::with_words(*filter.params(), Words { device, buffer: stream.upload(filter.words())? }, stream)
        })
    }

    /// The filter in a seekable file, read by several threads and verified, with no copy of the whole on the host.
    pub fn load(device: Device, file: impl Borrow<FilterFile> + Send + 'static) -> Task<Self> {
        device.run(move |stream| {
            let file = file.borrow();
            if !file.is_seekable() {
                let path = file.path().display();
                return Err(Error::Invalid(format!("{path} is not seekable; read it on the host and upload it")));
            }
            let read_chunk = |offset, chunk: &mut [u8]| file.read_chunk(offset, chunk).map_err(Error::Filter);
            let buffer = stream.upload_with(4 * file.block_count() as usize, read_chunk)?;
            file.verify_checksum()?;
            Self::with_words(*file.params(), Words { device, buffer }, stream)
        })
    }

    /// Compiles and loads the kernels for `params`, which the first such filter would otherwise wait for.
    pub fn load_kernels(device: Device, params: Params) -> Task<()> {
        device.run(move |stream| Kernels::load(&params, stream).map(drop))
    }

    fn with_words(params: Params, words: Words, stream: &Stream) -> Result<Self> {
        Ok(Self { params, words, kernels: Arc::new(Kernels::load(&params, stream)?), batch_pool: Arc::default() })
    }

    /// Copies the filter to the host.
    pub fn download(&self) -> Task<KmerFilter> {
        self.task(|this, stream| {
            let mut filter = KmerFilter::new(this.params, this.words.blocks())?;
            stream.read(&this.words.buffer, filter.words_mut())?;
            Ok(filter)
        })
    }

    /// Passes the bytes of the blocks to `consume`, as [`Stream::read_with`] does, and gives its first error.
    pub fn download_with<E: From<Error> + Send + 'static>(
        &self,
        consume: impl Fn(usize, &[u8]) -> Result<(), E> + Send + Sync + 'static,
    ) -> Task<Result<(), E>> {
        self.task(move |this, stream| Ok(stream.read_with(&this.words.buffer, consume)))
    }

    /// As [`KmerFilter::load_factor`].
    pub fn load_factor(&self) -> Task<f64> {
        self.task(|this, stream| this.words.compute_load_factor(stream))
    }

    /// As [`KmerFilter::estimated_error_rate`].
    pub fn estimated_error_rate(&self) -> Task<f64> {
        self.task(|this, stream| {
            let sample = ErrorRateSample::new(&this.params, this.block_count());
            Ok(sample.estimate_error_rate(this.words.gather_blocks(stream, sample.block_indexes())?))
        })
    }

    /// The number of blocks.
    pub fn block_count(&self) -> u32 {
        self.words.blocks()
    }

    /// The parameters.
    pub fn params(&self) -> &Params {
        &self.params
    }

    /// Inserts the k-mers of these byte ranges of `text`, and gives how many were not skipped.
    ///
    /// The records are copied before this returns. Batches of a megabyte or more make good use of the GPU.
    ///
    /// # Panics
    ///
    /// If a record is outside `text`.
    pub fn insert_batch(&self, text: &[u8], records: &[Range<usize>]) -> Task<u64> {
        let batch = self.batch_pool.gather(&self.params, text, records);
        self.task(move |this, stream| {
            let text = stream.upload(batch.text());
            this.batch_pool.recycle(batch, stream);
            let inserted = this.insert_text(stream, &text?)?;
            Ok(stream.download(&inserted)?[0])
        })
    }

    /// Counts each record's k-mers that are in the filter. The arguments are as for
    /// [`insert_batch`](Self::insert_batch).
    pub fn query_batch(&self, text: &[u8], records: &[Range<usize>]) -> Task<Vec<Hits>> {
        let mut batch = self.batch_pool.gather(&self.params, text, records);
        self.task(move |this, stream| {
            let hits = this.count_hits(stream, &mut batch);
            this.batch_pool.recycle(batch, stream);
            hits
        })
    }

    fn count_hits(&self, stream: &mut Stream, batch: &mut Batch) -> Result<Vec<Hits>> {
        let (starts, text, record_count) =
            (stream.upload(batch.starts())?, stream.upload(batch.text())?, batch.record_count);
        let KmerBitmaps { found, valid } = self.query_text(stream, &text)?;
        let counts = stream.allocate(record_count)?;
        let (found, valid) = (Arg::shared(&found), Arg::shared(&valid));
        let args = [found, valid, Arg::shared(&starts), Arg::value(&record_count), Arg::buffer(&counts)];
        // SAFETY: `starts` has `record_count + 1` positions, in order and inside the text that the bitmaps cover.
        unsafe { stream.launch(&self.kernels.count_hits, Grid::covering(32 * record_count, THREADS), &args) }?;
        let results = batch.results_mut();
        stream.read(&counts, results)?;
        Ok(results.iter().map(|&[hits, kmers]| Hits { hits, kmers }).collect())
    }

    /// Adds the k-mers of another filter on the same GPU. If its parameters or size differ, nothing changes.
    pub fn merge(&self, other: &Self) -> Task<()> {
        let (ours, theirs) = (self.params, other.params);
        let differ = || Error::Invalid(format!("filters with {ours:?} and {theirs:?} cannot be merged"));
        self.words.merge(&other.words, (ours == theirs).then_some(()).ok_or_else(differ))
    }

    /// In a task: queues the insert of a text that is on the device already, and gives one element, the number of
    /// k-mers inserted. A symbol that is not in the alphabet, such as a newline, separates records.
    pub fn insert_text(&self, stream: &mut Stream, text: &Buffer<u8>) -> Result<Buffer<u64>> {
        let (inserted, blocks) = (stream.zeros(1)?, self.words.blocks());
        let filter = Arg::shared(&self.words.buffer);
        let args = [Arg::shared(text), Arg::value(&text.len), filter, Arg::value(&blocks), Arg::buffer(&inserted)];
        // SAFETY: `insert` takes these arguments, reads `len` bytes and writes inside `blocks` blocks.
        unsafe { stream.launch(&self.kernels.insert, tiles(self.groups(text)), &args) }?;
        Ok(inserted)
    }

    /// In a task: queues the query of each k-mer of a text that is on the device already.
    pub fn query_text(&self, stream: &mut Stream, text: &Buffer<u8>) -> Result<KmerBitmaps> {
        let (groups, blocks) = (self.groups(text), self.words.blocks());
        let bitmaps = KmerBitmaps { found: stream.allocate(groups)?, valid: stream.allocate(groups)? };
        let args = [
            Arg::shared(text),
            Arg::value(&text.len),
            Arg::shared(&self.words.buffer),
            Arg::value(&blocks),
            Arg::buffer(&bitmaps.found),
            Arg::buffer(&bitmaps.valid),
            Arg::value(&groups),
        ];
        // SAFETY: `query` takes these arguments, reads `len` bytes and `blocks` blocks, and writes `groups` words.
        unsafe { stream.launch(&self.kernels.query, tiles(groups), &args) }?;
        Ok(bitmaps)
    }

    /// How many groups of 32 symbols the text has.
    fn groups(&self, text: &Buffer<u8>) -> usize {
        (text.len / self.params.alphabet().width()).div_ceil(32)
    }

    fn task<T: Send + 'static>(&self, work: impl FnOnce(&Self, &mut Stream) -> Result<T> + Send + 'static) -> Task<T> {
        let this = self.clone();
        self.words.device.run(move |stream| work(&this, stream))
    }
}

fn tiles(groups: usize) -> Grid {
    Grid::covering(32 * groups.div_ceil(TILE_GROUPS as usize), 32 * WARPS)
}
