//! The reading end.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::{cast, cast_ref, pod_read_unaligned};

use rankwire_core::transport::{Header, Taken, copy_short};

use super::reply_buffer::{PayloadDescriptor, ReplyBuffers};
use super::{Memory, Position, SHORT, Shape, fetch, prefetch};

/// After this many frames in a row the reader is behind, and fetches this many slots ahead.
const BURST: u32 = 2;
const READ_AHEAD: u32 = 6;

/// The reading end of a ring.
pub struct Reader {
    pub(super) memory: Memory,
    read: Position,
    /// Frames read since the ring was last found empty, or since [`Reader::expect_reply`].
    burst: u32,
    pub(super) reply_buffers: Option<Arc<ReplyBuffers>>,
}

/// The writer published a length or a place that no payload can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

impl Reader {
    pub(super) fn new(memory: Memory) -> Reader {
        Reader { memory, read: Position::default(), burst: 0, reply_buffers: None }
    }

    /// The reading end of a ring in memory that `owner` keeps alive.
    ///
    /// # Safety
    ///
    /// As for [`Writer::from_raw`](super::Writer::from_raw).
    #[cfg(not(loom))]
    pub unsafe fn from_raw(base: NonNull<u8>, shape: Shape, owner: Arc<dyn Any + Send + Sync>) -> Reader {
        // SAFETY: the caller's promise.
        Reader::new(unsafe { Memory::from_raw(base, shape, owner) })
    }

    /// How many frames have been popped, wrapping.
    #[inline]
    pub fn frames(&self) -> u32 {
        self.read.frames
    }

    #[inline]
    fn stamp(&self) -> Option<u32> {
        let stamp = self.memory.slot(self.read.frames).stamp.load(Acquire);
        ((stamp >> 32) as u32 == self.read.frames.wrapping_add(1)).then_some(stamp as u32)
    }

    #[inline(always)]
    fn next_stamp(&mut self) -> Option<u32> {
        let stamp = self.stamp();
        if stamp.is_none() {
            self.burst = 0;
        }
        stamp
    }

    /// Says that the next frame is probably not written yet, because it answers one that this rank has just sent.
    /// Reading ahead would then take cache lines away from the writer.
    #[inline]
    pub fn expect_reply(&mut self) {
        self.burst = 0;
    }

    /// Whether a frame is waiting.
    #[inline]
    pub fn ready(&self) -> bool {
        self.stamp().is_some()
    }

    /// The next frame's header and mark, if there is one.
    #[inline]
    pub fn peek(&mut self) -> Option<(Header, u8)> {
        let mark = (self.next_stamp()? >> 24) as u8;
        // SAFETY: the stamp shows that the writer has finished the slot, and any bytes are a valid `Header`.
        Some((self.memory.slot(self.read.frames).body.with(|body| unsafe { cast((*body).header) }), mark))
    }

    /// [`Communicator::take`](rankwire_core::transport::Communicator::take) for this ring alone. Only a frame with mark 0 is
    /// taken.
    #[inline(always)]
    pub fn take(&mut self, header: &Header, buffer: &mut [u8]) -> Taken {
        let Some(len) = self.next_stamp().map(|stamp| stamp as usize) else { return Taken::Nothing };
        // A mark makes `len` longer than any payload.
        if len > buffer.len().min(self.memory.shape.max_payload()) {
            return Taken::Other;
        }
        let found = self.memory.slot(self.read.frames).body.with(|body| {
            // SAFETY: the stamp shows that the writer has finished the slot, and any bytes are a valid `Body`.
            let body = unsafe { &*body };
            let found = cast_ref::<_, Header>(&body.header).is(header);
            if found && len <= SHORT {
                copy_short(&mut buffer[..len], &body.short[..len]);
            }
            found
        });
        if !found || len > SHORT && self.read_long(len, |bytes| buffer[..len].copy_from_slice(bytes)).is_none() {
            return Taken::Other;
        }
        self.advance();
        Taken::Bytes(len)
    }

    /// Shows `read` the long payload of the frame whose stamp was just seen. `None` if there can be no such payload.
    #[inline]
    fn read_long<R>(&mut self, len: usize, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        // SAFETY: the stamp shows that the writer has finished the slot.
        let short = self.memory.slot(self.read.frames).body.with(|body| unsafe { (*body).short });
        let descriptor: PayloadDescriptor = pod_read_unaligned(&short[..size_of::<PayloadDescriptor>()]);
        if descriptor.code != 0 {
            return self.reply_buffers.as_ref()?.unload(descriptor, len, read);
        }
        if len > self.memory.shape.max_payload() {
            return None;
        }
        let (start, passed) = self.memory.place(self.read.bytes, len);
        // SAFETY: `place` keeps the range inside the byte area, and the writer stays out of it until `advance`.
        let result = read(unsafe { fetch(start, len) });
        self.read.bytes = passed;
        Some(result)
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.burst = self.burst.saturating_add(1);
        let read_ahead =
            |slots| prefetch(std::ptr::from_ref(self.memory.slot(self.read.frames.wrapping_add(slots))).cast());
        match self.burst {
            ..BURST => {}
            BURST => (1..=READ_AHEAD).for_each(read_ahead),
            _ => read_ahead(READ_AHEAD),
        }
        self.read.frames = self.read.frames.wrapping_add(1);
        self.memory.consumed().store(u64::from(self.read.frames) << 32 | u64::from(self.read.bytes), Release);
    }

    /// Passes the next frame's header, mark and payload to `take`, if there is one, and then frees its room.
    #[inline]
    pub fn pop<R>(&mut self, take: impl FnOnce(&Header, u8, &[u8]) -> R) -> Result<Option<R>, Corrupt> {
        let Some(stamp) = self.next_stamp() else { return Ok(None) };
        let (mark, len) = ((stamp >> 24) as u8, (stamp & 0xff_ffff) as usize);
        // SAFETY: the stamp shows that the writer has finished the slot, and any bytes are a valid `Body`.
        let body = self.memory.slot(self.read.frames).body.with(|body| unsafe { body.read() });
        let result = match body.short.get(..len) {
            Some(payload) => take(cast_ref(&body.header), mark, payload),
            None => self.read_long(len, |payload| take(cast_ref(&body.header), mark, payload)).ok_or(Corrupt)?,
        };
        self.advance();
        Ok(Some(result))
    }
}
