//! Two buffers that a pair of ranks pass back and forth. Whoever has read one may write it next.
//!
//! Reading a cache line that another core wrote moves it to this core. A reply in the same lines therefore costs one
//! crossing, where a reply in a ring's byte area costs two: one to fetch the lines back, and one to deliver them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::{Pod, Zeroable};

use super::Memory;

/// Where a long payload is. It takes the place of a short one in the slot, and is all zero for the byte area.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PayloadDescriptor {
    /// One more than the reply buffer's index in the sender's [`ReplyBuffers`].
    pub code: u64,
    /// The identity of the ring that the reply buffer belongs to.
    ring: u64,
}

/// One rank's view. Each ring has a reply buffer, which its writer holds at first. The outgoing ring's comes first.
#[repr(align(128))]
pub(super) struct ReplyBuffers {
    rings: [Memory; 2],
    /// Set only by the rank's reader, and cleared only by its writer.
    held: [AtomicBool; 2],
}

// SAFETY: `held` keeps the writer and the reader, who are the only users, off the same reply buffer.
unsafe impl Sync for ReplyBuffers {}

impl ReplyBuffers {
    pub fn new(outgoing: Memory, incoming: Memory) -> ReplyBuffers {
        ReplyBuffers { rings: [outgoing, incoming], held: [true, false].map(AtomicBool::new) }
    }

    /// Copies `payload` into a reply buffer and gives that up, if this rank holds one with room. Only the writer calls it.
    #[inline]
    pub fn load(&self, payload: &[u8]) -> Option<PayloadDescriptor> {
        let usable = |&at: &usize| payload.len() <= self.rings[at].shape.reply_buffer() && self.held[at].load(Acquire);
        let at = (0..2).find(usable)?;
        // SAFETY: it has room, and this rank is its only holder.
        unsafe { self.rings[at].reply_buffer().as_ptr().copy_from_nonoverlapping(payload.as_ptr(), payload.len()) };
        self.held[at].store(false, Relaxed);
        Some(PayloadDescriptor { code: at as u64 + 1, ring: self.rings[at].identity })
    }

    /// Shows `read` the `len` bytes that a peer's descriptor names, and then holds their reply buffer. `None` if the peer cannot
    /// have held it. Only the reader calls it.
    #[inline]
    pub fn unload<R>(&self, descriptor: PayloadDescriptor, len: usize, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let at = 2u64.checked_sub(descriptor.code)? as usize;
        let (ring, held) = (self.rings.get(at)?, &self.held[at]);
        if ring.identity != descriptor.ring || len > ring.shape.reply_buffer() || held.load(Relaxed) {
            return None;
        }
        // SAFETY: the range is inside the reply buffer, which the peer has given up and our writer does not hold yet.
        let result = read(unsafe { super::fetch(ring.reply_buffer(), len) });
        held.store(true, Release);
        Some(result)
    }
}
