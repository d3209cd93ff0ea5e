//! Puts one stream's active messages in order, and joins their fragments into the buffers that were sent.
//!
//! It owns all the memory that UCX is receiving into, so it must outlive the worker.

use std::collections::VecDeque;

use rankwire_core::Buffer;
use rankwire_network::{ConnectionId, Receiver};
use rustc_hash::FxHashMap;

use crate::worker::{Arrival, Data, Request, Worker};

/// A buffer whose fragments are coming in, or that waits for an earlier one.
struct ReassemblyBuffer {
    prefix: Vec<u8>,
    buffer: Buffer,
    /// The buffer's start and length. They are taken once, since a new reference would overlap what UCX is writing.
    start: *mut u8,
    len: usize,
    /// How many bytes have been copied or requested.
    claimed_len: usize,
    fetches: VecDeque<Option<Request>>,
}

// SAFETY: the pointer is into the value's own buffer.
unsafe impl Send for ReassemblyBuffer {}

impl ReassemblyBuffer {
    fn new(prefix: Vec<u8>, mut buffer: Buffer, claimed_len: usize) -> ReassemblyBuffer {
        let (len, start) = (buffer.len(), buffer.as_mut_ptr());
        ReassemblyBuffer { prefix, buffer, start, len, claimed_len, fetches: VecDeque::new() }
    }
}

/// After an error from any method, only [`Reassembler::abort`] may be called.
#[derive(Default)]
pub(crate) struct Reassembler {
    next_sequence: u32,
    /// The active messages that overtook an earlier one.
    out_of_order: FxHashMap<u32, Arrival>,
    buffers: VecDeque<ReassemblyBuffer>,
    has_end: bool,
}

#[inline]
fn deliver(receiver: &mut impl Receiver, id: ConnectionId, mut prefix: Vec<u8>, buffer: Buffer) {
    if !prefix.is_empty() {
        receiver.receive_bytes(id, &mut prefix);
    }
    receiver.receive_buffer(id, buffer);
}

impl Reassembler {
    /// Whether [`Reassembler::advance`] has nothing to do.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffers.is_empty() && !self.has_end
    }

    #[inline]
    pub fn push(
        &mut self,
        worker: &mut Worker,
        receiver: &mut impl Receiver,
        id: ConnectionId,
        arrival: Arrival,
    ) -> Result<(), String> {
        if arrival.envelope.sequence != self.next_sequence {
            let Some(duplicate) = self.out_of_order.insert(arrival.envelope.sequence, arrival) else { return Ok(()) };
            worker.discard(duplicate.data);
            return Err(format!("two active messages have the sequence number {}", duplicate.envelope.sequence));
        }
        let mut next = Some(arrival);
        while let Some(arrival) = next {
            self.push_in_order(worker, receiver, id, arrival)?;
            self.next_sequence = self.next_sequence.wrapping_add(1);
            next = if self.out_of_order.is_empty() { None } else { self.out_of_order.remove(&self.next_sequence) };
        }
        Ok(())
    }

    #[inline]
    fn push_in_order(
        &mut self,
        worker: &mut Worker,
        receiver: &mut impl Receiver,
        id: ConnectionId,
        Arrival { envelope, prefix, data }: Arrival,
    ) -> Result<(), String> {
        let total_len = usize::try_from(envelope.len).unwrap_or(usize::MAX);
        let is_first = self.buffers.back().is_none_or(|last| last.claimed_len == last.len);
        match data {
            data if total_len == 0 => {
                worker.discard(data);
                self.has_end = true;
            }
            Data::Eager(buffer) if is_first && buffer.len() == total_len => match self.buffers.is_empty() {
                true => deliver(receiver, id, prefix, buffer),
                false => self.buffers.push_back(ReassemblyBuffer::new(prefix, buffer, total_len)),
            },
            data => {
                if is_first {
                    match receiver.get_pools().allocate(total_len, envelope.align as usize) {
                        Ok(buffer) => self.buffers.push_back(ReassemblyBuffer::new(prefix, buffer, 0)),
                        Err(error) => {
                            worker.discard(data);
                            return Err(error.to_string());
                        }
                    }
                }
                receiver.report_activity(id);
                return self.push_fragment(worker, data);
            }
        }
        Ok(())
    }

    fn push_fragment(&mut self, worker: &mut Worker, data: Data) -> Result<(), String> {
        let len = match &data {
            Data::Eager(bytes) => bytes.len(),
            Data::Rendezvous(_, len) => *len,
            Data::OutOfMemory => return Err("this process has no memory for an eager message".into()),
        };
        let Some(last) = self.buffers.back_mut().filter(|last| len <= last.len - last.claimed_len) else {
            worker.discard(data);
            return Err(format!("a fragment of {len} bytes runs past the end of its buffer"));
        };
        let target = last.start.wrapping_add(last.claimed_len);
        match data {
            // SAFETY: the fragment fits, and nothing else has this part of the buffer.
            Data::Eager(bytes) => unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), len) },
            // SAFETY: as above. The buffer is given up only when all its fetches have succeeded.
            Data::Rendezvous(data, _) => last.fetches.push_back(unsafe { worker.fetch(data, target, len) }?),
            Data::OutOfMemory => {}
        }
        last.claimed_len += len;
        Ok(())
    }

    /// Delivers the buffers that are complete. Returns whether anything happened. The end of the stream is an error.
    pub fn advance(
        &mut self,
        worker: &mut Worker,
        receiver: &mut impl Receiver,
        id: ConnectionId,
    ) -> Result<bool, String> {
        let mut has_progressed = false;
        while let Some(first) = self.buffers.front_mut() {
            while let Some(fetch) = first.fetches.front_mut() {
                worker.poll_request(fetch)?;
                if fetch.is_some() {
                    return Ok(has_progressed);
                }
                first.fetches.pop_front();
                receiver.report_activity(id);
                has_progressed = true;
            }
            let Some(first) = self.buffers.pop_front_if(|first| first.claimed_len == first.len) else { break };
            deliver(receiver, id, first.prefix, first.buffer);
            has_progressed = true;
        }
        if self.has_end { Err("closed by the peer".into()) } else { Ok(has_progressed) }
    }

    /// Releases what belongs to UCX. The buffers stay, since the peer may be alive and still write to them.
    pub fn abort(&mut self, worker: &mut Worker) {
        self.out_of_order.drain().for_each(|(_, arrival)| worker.discard(arrival.data));
        let fetches = self.buffers.iter_mut().flat_map(|buffer| buffer.fetches.drain(..));
        fetches.for_each(|fetch| worker.free_request(fetch));
    }
}
