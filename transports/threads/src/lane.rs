//! A ring from one rank to another, with a side queue for leased buffers.
//!
//! A sender's frames stay in order across its lane and the inbox by two rules. An event says how many lane frames come
//! before it. And a sender that returns to its lane first puts a gate in it, which opens once its events are read.

use std::ops::ControlFlow;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use rankwire_core::transport::{Header, Payload, Sink, Taken};
use rankwire_core::{Buffer, Rank};
use rankwire_ring::ring::{self, Reader, Shape, Writer};

const SHAPE: Shape = Shape::new(1024, 64 << 10);
const BUFFERS: usize = 128;
/// Events written after finding the lane full, before it is tried again. Each try costs both sides a cache miss.
const DETOUR: u64 = 256;

/// The mark of a frame whose payload is the next buffer in the side queue.
const OWNED: u8 = 1;
/// The mark of a frame whose header starts with the number of events that come before it.
const GATE: u8 = 2;

pub(crate) struct LaneWriter {
    ring: Writer,
    buffers: Arc<ArrayQueue<Buffer>>,
    event_count: u64,
    /// While events have been written since the last gate: how many there must be before the lane is used again.
    resume_at: Option<u64>,
}

pub(crate) struct LaneReader {
    pub from: Rank,
    ring: Reader,
    buffers: Arc<ArrayQueue<Buffer>>,
    /// How many of the sender's events have been delivered since the lane was made.
    pub event_count: u64,
}

pub(crate) fn lane(from: Rank) -> (LaneWriter, LaneReader) {
    let ((writer, reader), buffers) = (ring::on_heap(SHAPE), Arc::new(ArrayQueue::new(BUFFERS)));
    let writer = LaneWriter { ring: writer, buffers: buffers.clone(), event_count: 0, resume_at: None };
    (writer, LaneReader { from, ring: reader, buffers, event_count: 0 })
}

impl LaneWriter {
    /// Joins it to the lane that comes back from the same peer.
    pub fn couple(&mut self, back: &mut LaneReader) {
        ring::couple(&mut self.ring, &mut back.ring);
    }

    /// Notes that a frame goes through the inbox. Returns how many lane frames come before it.
    pub fn detour(&mut self) -> u32 {
        self.event_count += 1;
        self.resume_at.get_or_insert(0);
        self.ring.frames()
    }

    #[inline(always)]
    pub fn push_bytes(&mut self, header: &Header, bytes: &[u8]) -> bool {
        self.resume_at.is_none() && self.ring.push(header, 0, bytes)
    }

    #[inline(always)]
    pub fn prepare(&mut self, burst: bool) {
        self.ring.prepare(burst);
    }

    /// Hands the payload back if it must go through the inbox.
    pub fn push<'a>(&mut self, header: &Header, payload: Payload<'a>) -> Result<(), Payload<'a>> {
        if self.resume_at.is_some_and(|events| self.event_count < events) {
            return Err(payload);
        }
        if self.resume_at.is_some() && self.ring.push(&bytemuck::cast([self.event_count, 0, 0, 0]), GATE, &[]) {
            self.resume_at = None;
        }
        let pushed = match payload {
            Payload::Inline(bytes) if self.push_bytes(header, bytes) => Ok(()),
            Payload::Owned(buffer) if self.resume_at.is_none() && self.ring.has_slot() => {
                self.ring.push_vector(header, buffer).or_else(|lease| {
                    let queued = self.buffers.push(lease).map_err(Payload::Owned);
                    queued.map(|()| assert!(self.ring.push(header, OWNED, &[]), "the ring had a free slot"))
                })
            }
            payload => Err(payload),
        };
        pushed.inspect_err(|_| self.resume_at = Some(self.event_count + DETOUR))
    }
}

impl LaneReader {
    pub fn frames(&self) -> u32 {
        self.ring.frames()
    }

    #[inline]
    pub fn ready(&self) -> bool {
        self.ring.ready()
    }

    #[inline]
    pub fn expect_reply(&mut self) {
        self.ring.expect_reply();
    }

    #[inline(always)]
    pub fn take(&mut self, header: &Header, buffer: &mut [u8]) -> Taken {
        self.ring.take(header, buffer)
    }

    /// Delivers the next frame, unless there is none or events come before it.
    #[inline(always)]
    pub fn deliver(&mut self, sink: &mut dyn Sink) -> Option<ControlFlow<()>> {
        match self.ring.peek()? {
            (header, GATE) if bytemuck::cast::<Header, [u64; 4]>(header)[0] > self.event_count => return None,
            (_, 0 | OWNED | GATE) => {}
            _ => return self.ring.pop_vector().map(|(header, it)| sink.frame(self.from, &header, Payload::Owned(it))),
        }
        let delivered = self.ring.pop(|header, mark, bytes| {
            let payload = match mark {
                GATE => return ControlFlow::Continue(()),
                OWNED => Payload::Owned(self.buffers.pop().expect("a buffer is queued before its frame")),
                _ => Payload::Inline(bytes),
            };
            sink.frame(self.from, header, payload)
        });
        delivered.expect("only our own writer has this ring")
    }
}
