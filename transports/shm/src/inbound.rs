//! The receiving half of a pair. Nothing that the peer wrote is used before it is checked.

use std::ops::ControlFlow;

use bytemuck::try_pod_read_unaligned;
use rankwire_core::transport::{Header, Payload, Sink, Taken};
use rankwire_core::{Buffer, Cause, CauseKind, Rank};
use rankwire_ring::ring::Reader;

use crate::LocalRank;
use crate::layout::mark;
use crate::pool::Pool;

pub(crate) struct Inbound {
    pub ring: Reader,
    pub source: Source,
}

pub(crate) struct Source {
    pub local_rank: LocalRank,
    pub rank: Rank,
    /// A frame that is coming in parts, and how many of its bytes have come.
    partial: Option<Box<(Buffer, usize)>>,
}

type Delivered = Result<ControlFlow<()>, Cause>;

#[cold]
fn corrupt(problem: &str) -> Cause {
    Cause::new(CauseKind::Corrupt, problem)
}

impl Inbound {
    pub fn new(local_rank: LocalRank, rank: Rank, ring: Reader) -> Inbound {
        Inbound { ring, source: Source { local_rank, rank, partial: None } }
    }

    #[inline(always)]
    pub fn take(&mut self, header: &Header, buffer: &mut [u8]) -> Taken {
        // A part has its frame's header, and must not pass for the whole.
        if self.source.partial.is_none() { self.ring.take(header, buffer) } else { Taken::Other }
    }

    /// Delivers all that was in the ring when it was called, unless `sink` breaks.
    #[inline]
    pub fn deliver(&mut self, pool: &mut Pool, slots: usize, sink: &mut dyn Sink) -> Delivered {
        for _ in 0..slots {
            let source = &mut self.source;
            let popped = self.ring.pop(|header, mark, bytes| match (mark, &source.partial) {
                (mark::BYTES, None) => Ok(sink.frame(source.rank, header, Payload::Inline(bytes))),
                _ => source.entry(pool, header, mark, bytes, sink).map_err(Box::new),
            });
            match popped {
                Ok(Some(Ok(ControlFlow::Continue(())))) => {}
                Ok(Some(flow)) => return flow.map_err(|cause| *cause),
                Ok(None) => break,
                Err(_) => return Err(corrupt("a frame is longer than its ring")),
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

impl Source {
    #[inline(never)]
    fn entry(&mut self, pool: &mut Pool, header: &Header, mark: u8, bytes: &[u8], sink: &mut dyn Sink) -> Delivered {
        let payload = match mark {
            mark::BYTES => Payload::Inline(bytes),
            mark::CHUNK | mark::RETURN => {
                let chunk = try_pod_read_unaligned(bytes)
                    .ok()
                    .and_then(|location| pool.receive(self.local_rank, mark, location));
                Payload::Owned(Buffer::from_lease(chunk.ok_or_else(|| corrupt("a chunk is outside its pool"))?))
            }
            mark::PARTS if self.partial.is_none() => {
                let len = try_pod_read_unaligned::<u64>(bytes).ok().and_then(|len| usize::try_from(len).ok());
                let len = len.ok_or_else(|| corrupt("a long frame has no length"))?;
                let buffer = pool.buffer_pool.take(len, header.align()).map_err(|error| corrupt(&error.to_string()))?;
                self.partial = Some(Box::new((buffer, 0)));
                return Ok(ControlFlow::Continue(()));
            }
            _ => return Err(corrupt("a ring entry is of no known kind, or out of place")),
        };
        let Some((buffer, filled)) = self.partial.as_deref_mut() else {
            return Ok(sink.frame(self.rank, header, payload));
        };
        let part = payload.bytes();
        let room = buffer[*filled..].get_mut(..part.len());
        room.ok_or_else(|| corrupt("a part runs past the end of its frame"))?.copy_from_slice(part);
        *filled += part.len();
        Ok(match self.partial.take_if(|partial| partial.1 == partial.0.len()) {
            Some(whole) => sink.frame(self.rank, header, Payload::Owned(whole.0)),
            None => ControlFlow::Continue(()),
        })
    }
}
