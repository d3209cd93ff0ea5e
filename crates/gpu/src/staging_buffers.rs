//! The pinned chunks that staged copies pass through.

use crate::driver::{Event, RawContext};
use crate::error::{During, Error, Result};
use crate::pinned::PinnedBuffer;

/// Large enough to hide the cost of a call, and small enough to stay in a core's cache and to be pinned quickly.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

pub(crate) struct Chunk {
    pub(crate) bytes: PinnedBuffer<u8>,
    /// The end of the last copy that used `bytes`.
    pub(crate) copied: Event,
}

/// One thread's two chunks. It is never dropped, so a chunk outlives the copies that are queued on it.
pub(crate) struct Staging(pub(crate) [Chunk; 2]);

impl Staging {
    pub(crate) fn new(context: RawContext, ordinal: usize) -> Result<Self> {
        let create_chunk = || {
            let copied = context.create_event().during(ordinal, "create an event")?;
            Ok::<_, Error>(Chunk { bytes: PinnedBuffer::new(context, ordinal, CHUNK_BYTES)?, copied })
        };
        Ok(Self([create_chunk()?, create_chunk()?]))
    }
}
