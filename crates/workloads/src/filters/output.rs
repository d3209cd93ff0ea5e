//! Saves a filter from either device, on several threads where the file allows it.

use std::io::Write;
use std::sync::{Arc, Mutex};

use rankwire_bloom::{Block, FileEnvelope, KmerFilter, Params};

use crate::Error;
use crate::files::{Extent, Output};
use crate::sync::{lock, run_on_threads};

/// Small enough that the checksum and the copy share one trip to memory.
const CHUNK_SIZE: usize = 512 << 10;

/// The output for a filter of a known size.
pub(crate) struct FilterOutput {
    output: Output,
    /// `None` for a stream, which gets nothing until the filter has passed its checks.
    writer: Option<Arc<FilterWriter>>,
}

/// Takes a filter's blocks in chunks, from any threads and in any order.
pub(crate) struct FilterWriter {
    envelope: FileEnvelope,
    /// The header and the blocks.
    extent: Extent,
}

impl FilterWriter {
    pub(crate) fn write_chunk(&self, offset: usize, chunk: &[u8]) -> Result<(), Error> {
        self.envelope.add_chunk(offset, chunk);
        self.extent.write_at(chunk, self.envelope.header().len() + offset)
    }
}

impl FilterOutput {
    pub(crate) fn new(mut output: Output, params: &Params, block_count: u32) -> Self {
        let envelope = FileEnvelope::new(params, block_count);
        let extent = output.reserve(envelope.header().len() + block_count as usize * size_of::<Block>());
        Self { output, writer: extent.map(|extent| Arc::new(FilterWriter { envelope, extent })) }
    }

    /// As [`Extent::preallocate_while`].
    pub(crate) fn preallocate_while(&self, thread_count: usize, should_continue: impl Fn() -> bool + Sync) {
        if let Some(writer) = &self.writer {
            writer.extent.preallocate_while(thread_count, should_continue);
        }
    }

    pub(crate) fn save(mut self, filter: &KmerFilter, thread_count: usize) -> Result<(), Error> {
        if let Some(writer) = &self.writer {
            let chunks = bytemuck::cast_slice(filter.words()).chunks(CHUNK_SIZE);
            let thread_count = if self.output.is_parallel() { thread_count.min(chunks.len()) } else { 1 };
            let chunks = Mutex::new(chunks.zip((0..).step_by(CHUNK_SIZE)));
            let write_chunks = || {
                std::iter::from_fn(|| lock(&chunks).next())
                    .try_for_each(|(chunk, offset)| writer.write_chunk(offset, chunk))
            };
            run_on_threads(thread_count, write_chunks).into_iter().collect::<Result<(), _>>()?;
        } else {
            filter.write_to(&mut self.output).map_err(|cause| self.output.error(cause))?;
        }
        self.commit()
    }

    /// Takes the blocks before [`commit`](Self::commit). `None` for a stream, which needs [`save`](Self::save).
    pub(crate) fn get_writer(&self) -> Option<Arc<FilterWriter>> {
        self.writer.clone()
    }

    pub(crate) fn commit(mut self) -> Result<(), Error> {
        if let Some(FilterWriter { envelope, extent }) = self.writer.as_deref() {
            extent.write_at(envelope.header(), 0)?;
            self.output.write_all(&envelope.compute_trailer()).map_err(|cause| self.output.error(cause))?;
        }
        Output::commit_all([self.output])
    }
}
