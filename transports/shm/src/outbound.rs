//! The sending half of a pair: its ring, and the backlog of frames that did not fit.

use std::collections::VecDeque;

use bytemuck::bytes_of;
use rankwire_core::transport::{Header, Payload};
use rankwire_core::{Buffer, Lease};
use rankwire_ring::ring::Writer;

use crate::LocalRank;
use crate::chunk::Chunk;
use crate::layout::{CHUNK, mark, request};
use crate::pool::Pool;

const SHORT: usize = 24;
/// A backlog that a flood has grown past this many frames gives its memory back.
const KEPT: usize = 1 << 14;

enum Body {
    Short([u8; SHORT], u8),
    Long(Buffer),
}

pub(crate) struct Outbound {
    to: LocalRank,
    ring: Writer,
    inline: usize,
    backlog: VecDeque<(Header, Body)>,
    /// How many bytes of the backlog's first frame have gone, if it is going in parts.
    sent: Option<usize>,
}

/// What a flush did.
#[derive(Default)]
pub(crate) struct Flushed {
    pub moved: bool,
    pub urgent: bool,
    /// The [`request`] bit for what stopped it, or zero if the backlog is empty.
    pub lacks: u32,
}

impl Outbound {
    pub fn new(to: LocalRank, ring: Writer, inline: usize) -> Outbound {
        Outbound { to, ring, inline, backlog: VecDeque::new(), sent: None }
    }

    #[inline]
    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    /// How many entries have gone into the ring, wrapping.
    pub fn entries(&self) -> u32 {
        self.ring.frames()
    }

    /// Whether a chunk that is filled now can go at once.
    pub fn is_clear(&mut self) -> bool {
        self.backlog.is_empty() && self.ring.has_slot()
    }

    /// Sends a frame through the ring alone, if it can go now.
    #[inline(always)]
    pub fn push_bytes(&mut self, header: &Header, bytes: &[u8]) -> bool {
        self.backlog.is_empty() && self.ring.push(header, mark::BYTES, bytes)
    }

    #[inline(always)]
    pub fn prepare(&mut self, burst: bool) {
        self.ring.prepare(burst);
    }

    /// Sends a frame that is in a chunk already, if it can go now.
    pub fn push_leased(&mut self, header: &Header, buffer: &mut Buffer, pool: &mut Pool) -> bool {
        match buffer.lease_mut::<Chunk>() {
            Some(chunk) if chunk.may_go(&pool.holder, self.to) && self.is_clear() => {
                let (mark, location) = pool.lend(chunk, self.to);
                self.ring.push(header, mark, bytes_of(&location))
            }
            _ => false,
        }
    }

    pub fn queue(&mut self, header: &Header, mut payload: Payload<'_>) {
        // A chunk must not wait here: the frames before it may need it.
        let scarce = match &mut payload {
            Payload::Owned(buffer) => buffer.lease_mut::<Chunk>().is_some(),
            Payload::Inline(_) => false,
        };
        let body = match payload.bytes() {
            bytes if bytes.len() <= SHORT => {
                let mut short = [0; SHORT];
                short[..bytes.len()].copy_from_slice(bytes);
                Body::Short(short, bytes.len() as u8)
            }
            bytes if scarce => Body::Long(Buffer::from_vec(bytes.to_vec())),
            _ => Body::Long(payload.into_buffer()),
        };
        self.backlog.push_back((*header, body));
    }

    /// Sends as much of the backlog as fits. If it has to `make_do` without chunks, long frames go through the ring.
    pub fn flush(&mut self, pool: &mut Pool, make_do: bool) -> Flushed {
        let (mut flushed, before) = (Flushed::default(), self.entries());
        while let Some((header, body)) = self.backlog.front() {
            let bytes = match body {
                Body::Short(bytes, len) => &bytes[..usize::from(*len)],
                Body::Long(buffer) => buffer,
            };
            let mut lane = Lane { to: self.to, ring: &mut self.ring, pool, header, inline: self.inline };
            if let Err(lacks) = lane.frame(bytes, &mut self.sent, make_do) {
                flushed.lacks = lacks;
                break;
            }
            flushed.urgent |= header.is_urgent();
            if let Some((_, Body::Long(buffer))) = self.backlog.pop_front() {
                pool.buffer_pool.recycle(buffer);
            }
        }
        if self.backlog.is_empty() && self.backlog.capacity() > KEPT {
            self.discard();
        }
        Flushed { moved: self.entries() != before, ..flushed }
    }

    pub fn discard(&mut self) {
        (self.backlog, self.sent) = (VecDeque::new(), None);
    }
}

/// The means to send one frame. Errors are the [`request`] bit for what is lacking.
struct Lane<'a> {
    to: LocalRank,
    ring: &'a mut Writer,
    pool: &'a mut Pool,
    header: &'a Header,
    inline: usize,
}

impl Lane<'_> {
    #[inline]
    fn frame(&mut self, bytes: &[u8], sent: &mut Option<usize>, make_do: bool) -> Result<(), u32> {
        if bytes.len() <= self.inline {
            return self.entry(mark::BYTES, bytes);
        }
        if sent.is_none() {
            if bytes.len() <= CHUNK {
                match self.chunk(bytes) {
                    Err(request::CHUNKS) if make_do => {}
                    outcome => return outcome,
                }
            }
            self.entry(mark::PARTS, &(bytes.len() as u64).to_ne_bytes())?;
        }
        let done = sent.get_or_insert(0);
        while *done < bytes.len() {
            let part = |longest: usize| &bytes[*done..bytes.len().min(*done + longest)];
            *done += match self.chunk(part(CHUNK)) {
                Err(request::CHUNKS) if make_do => {
                    self.entry(mark::BYTES, part(self.inline)).map_err(|_| request::CHUNKS)?;
                    part(self.inline).len()
                }
                outcome => outcome.map(|()| part(CHUNK).len())?,
            };
        }
        *sent = None;
        Ok(())
    }

    #[inline]
    fn entry(&mut self, mark: u8, bytes: &[u8]) -> Result<(), u32> {
        if self.ring.push(self.header, mark, bytes) { Ok(()) } else { Err(request::ROOM) }
    }

    fn chunk(&mut self, bytes: &[u8]) -> Result<(), u32> {
        if !self.ring.has_slot() {
            return Err(request::ROOM);
        }
        let mut chunk = self.pool.take(self.to, bytes.len(), self.pool.share).ok_or(request::CHUNKS)?;
        chunk.copy_in(bytes);
        let (mark, location) = self.pool.lend(&mut chunk, self.to);
        self.entry(mark, bytes_of(&location))
    }
}
