//! Sends one stream as numbered active messages.
//!
//! A long buffer is cut into fragments, and only a few are with UCX at once, so no call into UCX takes long. The queue
//! owns all the memory that UCX is sending from, so it must outlive the worker.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rankwire_core::Buffer;

use crate::worker::{Endpoint, Envelope, Request, Worker};

const FRAGMENT_LEN: usize = 2 << 20;
/// No more fragments are started while this many bytes, or this many active messages, are with UCX.
const WINDOW_LEN: usize = 4 << 20;
const WINDOW_MESSAGE_COUNT: usize = 64;
/// The longest head that travels in the header of its body's active message. Every UCX transport has room for it.
const MAX_PREFIX_LEN: usize = 128;

struct OutboundMessage {
    prefix: Vec<u8>,
    data: Arc<Buffer>,
    /// How much of the data has been handed to UCX.
    started_len: usize,
}

/// An active message that UCX has not finished with.
struct PendingSend {
    request: Option<Request>,
    len: usize,
    _header: Vec<u8>,
    data: Arc<Buffer>,
}

/// After an error from any method, the endpoint must be closed.
#[derive(Default)]
pub(crate) struct SendQueue {
    /// The index of this process.
    source: u32,
    next_sequence: u32,
    messages: VecDeque<OutboundMessage>,
    pending: VecDeque<PendingSend>,
    pending_len: usize,
}

impl SendQueue {
    pub fn new(source: usize) -> SendQueue {
        SendQueue { source: source as u32, ..SendQueue::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.messages.is_empty()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.messages.is_empty() && self.is_window_open()
    }

    #[inline]
    fn is_window_open(&self) -> bool {
        self.pending_len < WINDOW_LEN && self.pending.len() < WINDOW_MESSAGE_COUNT
    }

    /// Appends `head` and then `body`. A head that UCX takes at once is not copied.
    #[inline]
    pub fn push(
        &mut self,
        worker: &mut Worker,
        to: &Endpoint,
        head: &[u8],
        body: Option<Buffer>,
    ) -> Result<(), String> {
        let body = body.filter(|body| !body.is_empty());
        let (head, prefix) =
            if body.is_some() && head.len() <= MAX_PREFIX_LEN { (&[][..], head) } else { (head, &[][..]) };
        if !head.is_empty() {
            if self.is_empty() && worker.try_send(to, &self.create_envelope(head.len(), 1), head)? {
                self.next_sequence = self.next_sequence.wrapping_add(1);
            } else {
                self.push_message(&[], Buffer::from_vec(head.to_vec()));
            }
        }
        body.into_iter().for_each(|body| self.push_message(prefix, body));
        Ok(())
    }

    fn push_message(&mut self, prefix: &[u8], data: Buffer) {
        self.messages.push_back(OutboundMessage { prefix: prefix.to_vec(), data: Arc::new(data), started_len: 0 });
    }

    /// Ends the stream after what has been started.
    pub fn send_end(&mut self, worker: &mut Worker, to: &Endpoint) -> Result<(), String> {
        self.messages.clear();
        self.start_send(worker, to, &[], &Arc::default(), 0..0)
    }

    /// Retires the sends that have completed, and starts as many as the window allows. Without an endpoint, the rest are
    /// dropped. Returns whether anything happened.
    pub fn advance(
        &mut self,
        worker: &mut Worker,
        to: Option<&Endpoint>,
        mut recycle: impl FnMut(Buffer),
    ) -> Result<bool, String> {
        let mut has_progressed = false;
        while let Some(send) = self.pending.front_mut() {
            let outcome = worker.poll_request(&mut send.request);
            if send.request.is_some() {
                break;
            }
            (self.pending_len, has_progressed) = (self.pending_len - send.len, true);
            self.pending.pop_front().and_then(|send| Arc::into_inner(send.data)).map(&mut recycle);
            outcome?;
        }
        let Some(to) = to else {
            self.messages.clear();
            return Ok(has_progressed);
        };
        while self.is_window_open()
            && let Some(OutboundMessage { prefix, data, started_len }) = self.messages.pop_front()
        {
            let end = data.len().min(started_len + FRAGMENT_LEN);
            self.start_send(worker, to, &prefix, &data, started_len..end)?;
            has_progressed = true;
            if end < data.len() {
                self.messages.push_front(OutboundMessage { prefix: Vec::new(), data, started_len: end });
            } else {
                Arc::into_inner(data).map(&mut recycle);
            }
        }
        Ok(has_progressed)
    }

    #[inline]
    fn create_envelope(&self, len: usize, align: usize) -> Envelope {
        Envelope { len: len as u64, align: align as u64, source: self.source, sequence: self.next_sequence }
    }

    fn start_send(
        &mut self,
        worker: &mut Worker,
        to: &Endpoint,
        prefix: &[u8],
        data: &Arc<Buffer>,
        fragment: Range<usize>,
    ) -> Result<(), String> {
        let envelope = self.create_envelope(data.len(), data.word_size().unwrap_or(1));
        let (header, len) = ([bytemuck::bytes_of(&envelope), prefix].concat(), fragment.len());
        self.next_sequence = self.next_sequence.wrapping_add(1);
        // SAFETY: both are on the heap, and are kept in `pending` until the request completes.
        if let request @ Some(_) = unsafe { worker.send(to, &header, &data[fragment]) }? {
            self.pending_len += len;
            self.pending.push_back(PendingSend { request, len, _header: header, data: data.clone() });
        }
        Ok(())
    }

    /// The last call before the worker is dropped.
    pub fn free_requests(&mut self, worker: &mut Worker) {
        self.pending.iter_mut().for_each(|send| worker.free_request(send.request.take()));
    }
}
