//! The writing end.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::bytes_of;

use rankwire_core::transport::{Header, copy_short};

use super::reply_buffer::{PayloadDescriptor, ReplyBuffers};
use super::{LINE, Memory, Position, SHORT, Shape, VECTOR_MARK, prefetch_for_write};

/// In a burst the writer takes this many slots' lines back from the reader at a time, before it needs them. Only stores
/// that are close together overlap their misses.
const BATCH: u32 = 16;

/// The writing end of a ring.
pub struct Writer {
    pub(super) memory: Memory,
    written: Position,
    /// The reader's position when last looked at; it is read again only when the ring seems full.
    consumed: Position,
    /// The frame before which slots have been claimed.
    prepared: u32,
    pub(super) reply_buffers: Option<Arc<ReplyBuffers>>,
}

impl Writer {
    pub(super) fn new(memory: Memory) -> Writer {
        Writer { memory, written: Position::default(), consumed: Position::default(), prepared: 0, reply_buffers: None }
    }

    /// The writing end of a ring in memory that `owner` keeps alive.
    ///
    /// # Safety
    ///
    /// `base` is aligned to 128 bytes and points to `shape.footprint()` bytes, which were zero when the ring was first
    /// used and stay mapped while `owner` lives. Only one `Writer` and one [`Reader`](super::Reader) of this shape ever
    /// use them. If two ends are [coupled](super::couple), the other ends of their rings are coupled with each other or
    /// not at all.
    #[cfg(not(loom))]
    pub unsafe fn from_raw(base: NonNull<u8>, shape: Shape, owner: Arc<dyn Any + Send + Sync>) -> Writer {
        // SAFETY: the caller's promise.
        Writer::new(unsafe { Memory::from_raw(base, shape, owner) })
    }

    /// How many frames have been pushed, wrapping.
    #[inline]
    pub fn frames(&self) -> u32 {
        self.written.frames
    }

    /// Whether a frame with a payload of at most 24 bytes can be pushed now.
    #[inline]
    pub fn has_slot(&mut self) -> bool {
        self.fits(Position { frames: self.written.frames.wrapping_add(1), bytes: self.written.bytes })
    }

    #[inline]
    fn fits(&mut self, next: Position) -> bool {
        let Shape { slots, bytes } = self.memory.shape;
        let fits = |consumed: Position| {
            next.frames.wrapping_sub(consumed.frames) <= slots && next.bytes.wrapping_sub(consumed.bytes) <= bytes
        };
        fits(self.consumed) || {
            let word = self.memory.consumed().load(Acquire);
            self.consumed = Position { frames: (word >> 32) as u32, bytes: word as u32 };
            fits(self.consumed)
        }
    }

    /// Publishes a frame, with a `mark` of the transport's own. Returns false if there is no room for it now.
    ///
    /// # Panics
    ///
    /// If the mark is 128 or more.
    #[inline(always)]
    #[must_use]
    pub fn push(&mut self, header: &Header, mark: u8, payload: &[u8]) -> bool {
        assert!(mark < VECTOR_MARK, "the mark is the ring's own");
        if payload.len() > SHORT {
            return self.push_long(header, mark, payload);
        }
        self.has_slot() && {
            self.publish(header, mark, payload.len(), payload);
            true
        }
    }

    #[inline(never)]
    fn push_long(&mut self, header: &Header, mark: u8, payload: &[u8]) -> bool {
        if payload.len() > self.memory.shape.max_payload() || !self.has_slot() {
            return false;
        }
        if let Some(descriptor) = self.reply_buffers.as_ref().and_then(|reply_buffers| reply_buffers.load(payload)) {
            self.publish(header, mark, payload.len(), bytes_of(&descriptor));
            return true;
        }
        let (start, bytes) = self.memory.place(self.written.bytes, payload.len());
        if !self.fits(Position { frames: self.written.frames.wrapping_add(1), bytes }) {
            return false;
        }
        // SAFETY: `place` keeps the range inside the byte area, and `fits` shows that the reader has left it.
        unsafe { start.as_ptr().copy_from_nonoverlapping(payload.as_ptr(), payload.len()) };
        self.written.bytes = bytes;
        self.publish(header, mark, payload.len(), bytes_of(&PayloadDescriptor::default()));
        self.prepare_bytes(payload.len());
        true
    }

    /// Fills the next slot, which `fits` must have found free.
    #[inline(always)]
    pub(super) fn publish(&mut self, header: &Header, mark: u8, len: usize, short: &[u8]) {
        let (slot, frames) = (self.memory.slot(self.written.frames), self.written.frames.wrapping_add(1));
        slot.body.with_mut(
            #[inline(always)]
            |body| {
                // SAFETY: the reader has left this slot, and it will not return before the new stamp.
                let body = unsafe { &mut *body };
                body.header = header.to_words();
                copy_short(&mut body.short[..short.len()], short);
            },
        );
        slot.stamp.store(u64::from(frames) << 32 | u64::from(mark) << 24 | len as u64, Release);
        self.written.frames = frames;
    }

    /// Prepares for the next frames. Call it after a push, with whether more are likely to follow before a reply.
    /// If not, the cache miss of a claim would only delay the rank's own stores.
    #[inline(always)]
    pub fn prepare(&mut self, is_burst: bool) {
        let lead = self.prepared.wrapping_sub(self.written.frames) as i32;
        if !is_burst || lead > 2 * BATCH as i32 {
            return;
        }
        let first = self.written.frames.wrapping_add(lead.max(1) as u32);
        self.prepared = first.wrapping_add(BATCH);
        if self.prepared.wrapping_sub(self.consumed.frames) <= self.memory.shape.slots {
            // Stores, since some processors ignore a prefetch for writing if they have a shared copy of the line.
            for frame in (0..BATCH).map(|step| first.wrapping_add(step)) {
                // SAFETY: the reader has left this slot, and it will not return before a new stamp.
                self.memory.slot(frame).body.with_mut(|body| unsafe { (*body).short[0] = 0 });
            }
        }
    }

    /// Asks for the lines that another payload of this length would take, while the reader is busy with the last.
    fn prepare_bytes(&self, len: usize) {
        let (start, passed) = self.memory.place(self.written.bytes, len);
        if passed.wrapping_sub(self.written.bytes) <= self.memory.shape.bytes / 4 {
            (0..len).step_by(LINE).for_each(|offset| prefetch_for_write(start.as_ptr().wrapping_add(offset)));
        }
    }
}
