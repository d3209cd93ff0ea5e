//! Memory for long payloads, which the connections of a process share.

use rankwire_core::{Buffer, Result};
use rankwire_ring::{BufferPool, ChunkPool};

/// Recycled buffers. Fresh memory costs a page fault for every 4 KiB, several times the copy.
pub struct Pools {
    chunk_len: usize,
    chunks: ChunkPool,
    vectors: BufferPool,
}

impl Pools {
    pub(crate) fn new(chunk_len: usize) -> Pools {
        // Only spare chunks are taken, so the window does not apply.
        Pools { chunk_len, chunks: ChunkPool::new(chunk_len, 0), vectors: BufferPool::default() }
    }

    /// A buffer of `len` bytes, all of which the caller overwrites. `align` is that of the payload's elements.
    pub fn allocate(&mut self, len: usize, align: usize) -> Result<Buffer> {
        // A chunk will be copied out and dropped. Anything else may become the user's vector.
        if len == self.chunk_len { Ok(self.chunks.spare(0, len)) } else { self.vectors.take(len, align) }
    }

    /// Takes a buffer whose bytes are no longer needed.
    pub fn recycle(&mut self, buffer: Buffer) {
        self.vectors.recycle(buffer);
    }

    pub(crate) fn trim(&mut self) {
        self.vectors.trim();
    }
}
