//! Copies a long borrowed payload to its receiver, a chunk at a time.
//!
//! While the receiver keeps up, the chunks cycle through a few buffers that stay in cache, and the two copies overlap.
//! When it does not, the same chunks are the copy that is set aside.

use std::time::{Duration, Instant};

use super::Comm;
use crate::sync::{CopyFn, offer_single_copy};
use crate::transport::{Header, Kind, Payload, copy_past_cache};
use crate::{Buffer, Result, Spin};

/// How long to wait for the receiver to consume one chunk: several times what the copy takes.
const CHUNK_TIMEOUT: Duration = Duration::from_micros(25);

/// Several times the speed of a copy to fresh memory.
const WAIT_BYTES_PER_NANOSECOND: usize = 24;
const MAX_SINGLE_COPY_LEN: usize = 8 << 20;

/// The caller's own receive, advanced between chunks so that two ranks can stream to each other.
pub(super) type Interleave<'a> = &'a mut dyn FnMut();

/// Until when to wait for a receiver that would spare a copy of `len` bytes: a fraction of the time that takes.
pub(super) fn compute_receiver_deadline(len: usize) -> Instant {
    Instant::now() + Duration::from_nanos((len / WAIT_BYTES_PER_NANOSECOND) as u64)
}

/// What a sender does between two checks of a receiver that it waits for.
pub(super) fn relax(spin: Spin) {
    if spin == Spin::Yield { std::thread::yield_now() } else { std::hint::spin_loop() }
}

impl Comm {
    /// How the parts of a `message_len`-byte message are copied to its receiver's buffer.
    pub(super) fn select_copy(&self, message_len: usize) -> CopyFn {
        let is_non_temporal = self.endpoint.settings().topology.cache_sizes().is_exceeded_by_copy(message_len);
        if is_non_temporal { copy_past_cache } else { <[u8]>::copy_from_slice }
    }

    /// Sends `data` as frames with this header.
    pub(super) fn stream(&self, to: u32, header: Header, data: &[u8], interleave: Interleave<'_>) -> Result<()> {
        self.charge_copy(data.len());
        let mut rest = &data[self.send_single_copy(to, header, data, interleave)?..];
        while !rest.is_empty() {
            let mut chunk = self.lease_chunk(to, rest.len(), interleave)?;
            let (part, later) = rest.split_at(chunk.len());
            chunk.copy_in(part);
            self.lock().send_frame(to, header, Payload::Owned(chunk));
            rest = later;
            interleave();
        }
        Ok(())
    }

    /// Lets the receiver copy straight from `data`, for as long as it is ready to. Returns the number of bytes sent.
    fn send_single_copy(&self, to: u32, header: Header, data: &[u8], interleave: Interleave<'_>) -> Result<usize> {
        let settings = self.endpoint.settings();
        if !settings.one_process || !settings.spin.owns_core() || header.kind != Kind::CHUNK || to == self.world_rank()
        {
            return Ok(0);
        }
        let (copy, mut sent_len) = (self.select_copy(data.len()), 0);
        for part in data.chunks(MAX_SINGLE_COPY_LEN) {
            let mut engine = self.lock();
            // A receiver with a full window of chunks before it is not ready.
            if part.len() <= engine.get_limits(to)?.chunk || engine.lease(to, 0, false).is_err() {
                break;
            }
            let deadline = compute_receiver_deadline(part.len());
            let send = move |offer| {
                engine.send_frame(to, header, Payload::Owned(offer));
                drop(engine);
                if settings.spin == Spin::Cooperative {
                    settings.clock.share_woken_tasks();
                }
            };
            let should_wait = || {
                interleave();
                Instant::now() < deadline
            };
            if !offer_single_copy(part, copy, send, should_wait) {
                break;
            }
            let len = (part.len() as u64).to_le_bytes();
            self.lock().send_frame(to, Header { kind: Kind::COPIED, ..header }, Payload::Inline(&len));
            sent_len += part.len();
        }
        Ok(sent_len)
    }

    /// A buffer for the next chunk of `remaining_len` bytes. It is a spare one if the receiver is not consuming.
    fn lease_chunk(&self, to: u32, remaining_len: usize, interleave: Interleave<'_>) -> Result<Buffer> {
        let spin = self.endpoint.settings().spin;
        let may_wait = spin.owns_thread() || spin.owns_core();
        let mut waiting: Option<(u64, Instant)> = None;
        loop {
            let mut engine = self.lock();
            let len = remaining_len.min(engine.get_limits(to)?.chunk);
            let consumed_count = match engine.lease(to, len, false) {
                Ok(chunk) => return Ok(chunk),
                Err(consumed_count) => consumed_count,
            };
            let peer = engine.protocol.peer(to);
            match waiting {
                Some((before, since)) if before == consumed_count && since.elapsed() > CHUNK_TIMEOUT => {
                    peer.stalled_at = Some(consumed_count);
                }
                Some((before, _)) if before == consumed_count => {}
                _ if !may_wait || peer.stalled_at == Some(consumed_count) => {}
                _ => waiting = Some((consumed_count, Instant::now())),
            }
            if !may_wait || peer.stalled_at == Some(consumed_count) {
                return Ok(engine.lease(to, len, true).unwrap_or_default());
            }
            drop(engine);
            interleave();
            relax(spin);
        }
    }
}
