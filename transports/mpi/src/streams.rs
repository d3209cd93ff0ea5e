//! One world's byte streams to and from each peer, as MPI messages.
//!
//! Short messages from all peers match receives that are posted in advance. One may announce a body, which follows on a
//! second communicator and is received into a buffer of its own. MPI forbids leaving a message unreceived, so each stream
//! has an explicit end, which the peer answers by ending its own.

use std::collections::VecDeque;
use std::time::Duration;

use rankwire_core::{Buffer, Error, Rank, Result};
use rankwire_network::Receiver;

use crate::ffi::{Calls, Channel, Direction, MESSAGE_CAPACITY, Message, MessageBuffer, Receive, Step, Transfer};

/// The receives for short messages. They match in the order in which they were posted, and are read in that order.
const POSTED_COUNT: usize = 8;
/// The most requests for one peer, since MPIs slow down badly with thousands, and the bytes at which no more are started.
const WINDOW_REQUEST_COUNT: usize = 64;
const WINDOW_LEN: usize = 4 << 20;

/// The tag of a message of the stream's bytes.
const BYTES_TAG: u16 = 0;
/// The same, followed by a [`BodyHeader`].
const BODY_TAG: u16 = 1;
/// The tags of the empty message that ends a stream.
const CLOSED_TAG: u16 = 2;
const FINALISED_TAG: u16 = 3;

/// A body's length, and the alignment to allocate it with.
type BodyHeader = [u64; 2];

/// Where to deliver. Without one, what arrives is discarded.
type Target<'a, 'b> = Option<&'a mut (dyn Receiver + 'b)>;

#[derive(Clone, Copy)]
#[repr(u16)]
pub(crate) enum EndReason {
    Closed = CLOSED_TAG,
    Finalised = FINALISED_TAG,
}

impl EndReason {
    pub fn describe(self) -> &'static str {
        match self {
            EndReason::Closed => "MPI: closed by the peer",
            EndReason::Finalised => "the host program finalised MPI before the world had ended",
        }
    }
}

/// A part of a stream that waits for a body to arrive: its own, or an earlier one.
enum InboundEvent {
    Bytes(Vec<u8>),
    Body(Transfer),
    End(EndReason),
}

struct PendingSend {
    transfer: Transfer,
    is_body: bool,
}

#[derive(Default)]
struct Peer {
    sends: VecDeque<PendingSend>,
    pending_len: usize,
    /// The next poll reports it.
    send_error: Option<Error>,
    events: VecDeque<InboundEvent>,
    /// The network layer has opened or accepted the connection.
    is_announced: bool,
    /// It is in `busy_peers`.
    is_listed: bool,
    has_sent_end: bool,
    has_received_end: bool,
    is_abandoned: bool,
}

pub(crate) struct Streams {
    messages: Channel,
    bodies: Channel,
    pub peer_timeout: Duration,
    peers: Vec<Peer>,
    /// The peers that wait for MPI to complete something.
    busy_peers: VecDeque<Rank>,
    posted: VecDeque<Receive>,
    idle_buffers: Vec<Box<MessageBuffer>>,
    /// The next message to send.
    scratch: Vec<u8>,
    /// The last poll found no message.
    was_idle: bool,
    /// MPI has failed to receive, and is not asked again.
    is_broken: bool,
    /// All streams from this process have been ended.
    pub is_ending: bool,
}

impl Streams {
    pub fn new(messages: Channel, bodies: Channel, peer_timeout: Duration) -> Streams {
        let mut peers = Vec::from_iter((0..messages.size).map(|_| Peer::default()));
        peers[messages.rank] = Peer { has_sent_end: true, has_received_end: true, ..Peer::default() };
        Streams {
            messages,
            bodies,
            peer_timeout,
            peers,
            busy_peers: VecDeque::new(),
            posted: VecDeque::new(),
            idle_buffers: (0..POSTED_COUNT).map(|_| Box::new([0; MESSAGE_CAPACITY])).collect(),
            scratch: Vec::new(),
            was_idle: true,
            is_broken: false,
            is_ending: false,
        }
    }

    pub fn mark_announced(&mut self, rank: Rank) {
        self.peers[rank].is_announced = true;
    }

    #[inline]
    pub fn has_room(&self, to: Rank) -> bool {
        self.peers[to].sends.len() < WINDOW_REQUEST_COUNT && self.peers[to].pending_len < WINDOW_LEN
    }

    #[inline]
    pub fn has_transfers(&self) -> bool {
        !self.busy_peers.is_empty()
    }

    #[inline]
    fn list_if_busy(&mut self, rank: Rank) {
        let peer = &mut self.peers[rank];
        let is_busy = !peer.sends.is_empty() || !peer.events.is_empty() || peer.send_error.is_some();
        if is_busy && !std::mem::replace(&mut peer.is_listed, true) {
            self.busy_peers.push_back(rank);
        }
    }

    #[inline]
    pub fn send(&mut self, calls: &mut Calls, to: Rank, head: &[u8], body: Option<Buffer>) {
        if !self.peers[to].has_sent_end && self.peers[to].send_error.is_none() {
            self.peers[to].send_error = self.start_sends(calls, to, head, body.filter(|body| !body.is_empty())).err();
            self.list_if_busy(to);
        }
    }

    #[inline]
    fn start_sends(&mut self, calls: &mut Calls, to: Rank, head: &[u8], body: Option<Buffer>) -> Result<()> {
        let is_joined = body.is_some() && head.len() + size_of::<BodyHeader>() <= MESSAGE_CAPACITY;
        let (head, prefix) = head.split_at(if is_joined { 0 } else { head.len() });
        head.chunks(MESSAGE_CAPACITY).try_for_each(|part| self.send_message(calls, to, BYTES_TAG, [part, &[]]))?;
        let Some(body) = body else { return Ok(()) };
        let header: BodyHeader = [body.len() as u64, body.word_size().unwrap_or(1) as u64];
        self.send_message(calls, to, BODY_TAG, [prefix, bytemuck::bytes_of(&header)])?;
        let direction = Direction::To(to, Transfer::tag(body.len()));
        let mut transfer = Transfer::new(body, direction);
        transfer.start(calls, &self.bodies)?;
        self.peers[to].push_send(transfer, true);
        Ok(())
    }

    #[inline]
    fn send_message(&mut self, calls: &mut Calls, to: Rank, tag: u16, parts: [&[u8]; 2]) -> Result<()> {
        self.scratch.clear();
        parts.iter().for_each(|part| self.scratch.extend_from_slice(part));
        if let Some(transfer) = Transfer::send_now(calls, &self.messages, to, tag, &mut self.scratch)? {
            self.peers[to].push_send(transfer, false);
        }
        Ok(())
    }

    fn send_end(&mut self, calls: &mut Calls, to: Rank, reason: EndReason) {
        if !std::mem::replace(&mut self.peers[to].has_sent_end, true) {
            if let Err(error) = self.send_message(calls, to, reason as u16, [&[], &[]]) {
                self.peers[to].send_error = Some(error);
            }
            self.list_if_busy(to);
        }
    }

    pub fn end_all(&mut self, calls: &mut Calls, reason: EndReason) {
        if !std::mem::replace(&mut self.is_ending, true) {
            (0..self.peers.len()).for_each(|to| self.send_end(calls, to, reason));
        }
    }

    /// Returns whether anything happened.
    #[inline]
    pub fn poll(&mut self, calls: &mut Calls, mut target: Target<'_, '_>) -> bool {
        // After an idle poll another message is unlikely, and asking for one would delay the answer to the first.
        let max_count = if self.was_idle { 1 } else { POSTED_COUNT };
        let count = (0..max_count).take_while(|_| self.receive_message(calls, target.as_deref_mut())).count();
        self.was_idle = count == 0;
        let mut has_progressed = count > 0;
        for _ in 0..self.busy_peers.len() {
            let Some(rank) = self.busy_peers.pop_front() else { break };
            self.peers[rank].is_listed = false;
            has_progressed |= self.advance_peer(calls, rank, target.as_deref_mut()).unwrap_or_else(|error| {
                self.fail_peer(rank, &error, target.as_deref_mut());
                true
            });
            self.list_if_busy(rank);
        }
        has_progressed
    }

    /// Returns whether anything happened.
    #[inline]
    fn receive_message(&mut self, calls: &mut Calls, mut target: Target<'_, '_>) -> bool {
        match self.take_message(calls) {
            Ok(None) => return false,
            Ok(Some(Message { from, tag, mut buffer, len })) => {
                if let Err(error) = self.handle_message(calls, from, tag, &mut buffer[..len], target.as_deref_mut()) {
                    self.fail_peer(from, &error, target);
                }
                self.idle_buffers.push(buffer);
            }
            Err(error) => {
                self.is_broken = true;
                (0..self.peers.len()).for_each(|rank| self.fail_peer(rank, &error, target.as_deref_mut()));
            }
        }
        true
    }

    /// Receives are posted again only when there is no message, so that no answer waits for that.
    #[inline]
    fn take_message(&mut self, calls: &mut Calls) -> Result<Option<Message>> {
        while !self.is_broken {
            if let Some(oldest) = self.posted.front_mut()
                && let Some(message) = oldest.test(calls)?
            {
                self.posted.pop_front();
                return Ok(Some(message));
            }
            let was_posted = !self.posted.is_empty();
            while let Some(buffer) = self.idle_buffers.pop() {
                self.posted.push_back(Receive::start(calls, &self.messages, buffer)?);
            }
            if was_posted {
                break;
            }
        }
        Ok(None)
    }

    #[inline]
    fn handle_message(
        &mut self,
        calls: &mut Calls,
        from: Rank,
        tag: u16,
        bytes: &mut [u8],
        mut target: Target<'_, '_>,
    ) -> Result<()> {
        let peer = &mut self.peers[from];
        if peer.is_abandoned {
            return Ok(());
        }
        let header_len = if tag == BODY_TAG { size_of::<BodyHeader>() } else { 0 };
        let len = bytes.len().checked_sub(header_len).ok_or_else(|| Error::other("a body's header is cut short"))?;
        let (bytes, header) = bytes.split_at_mut(len);
        if let Some(receiver) = target.as_deref_mut().filter(|_| !bytes.is_empty()) {
            if !std::mem::replace(&mut peer.is_announced, true) {
                receiver.accept(from);
            }
            if peer.events.is_empty() {
                receiver.receive_bytes(from, bytes);
            } else {
                receiver.report_activity(from);
                peer.events.push_back(InboundEvent::Bytes(bytes.to_vec()));
            }
        }
        let event = match tag {
            BYTES_TAG => return Ok(()),
            BODY_TAG => {
                let [len, align] = bytemuck::pod_read_unaligned::<BodyHeader>(header).map(|word| word as usize);
                let buffer = match target {
                    Some(receiver) => receiver.get_pools().allocate(len, align)?,
                    None => Buffer::zeroed(len, align)?,
                };
                let mut transfer = Transfer::new(buffer, Direction::From(from, Transfer::tag(len)));
                transfer.start(calls, &self.bodies)?;
                InboundEvent::Body(transfer)
            }
            CLOSED_TAG => InboundEvent::End(EndReason::Closed),
            FINALISED_TAG => InboundEvent::End(EndReason::Finalised),
            _ => return Err(Error::other(format!("an MPI message has the unknown tag {tag}"))),
        };
        peer.events.push_back(event);
        self.list_if_busy(from);
        Ok(())
    }

    /// Returns whether anything happened.
    fn advance_peer(&mut self, calls: &mut Calls, rank: Rank, mut target: Target<'_, '_>) -> Result<bool> {
        let has_received = self.advance_receives(calls, rank, target.as_deref_mut())?;
        let (peer, mut has_sent) = (&mut self.peers[rank], false);
        peer.send_error.take().map_or(Ok(()), Err)?;
        while let Some(PendingSend { transfer, is_body }) = peer.sends.front_mut() {
            let step = transfer.test(calls, if *is_body { &self.bodies } else { &self.messages })?;
            has_sent |= !matches!(step, Step::Waiting);
            let Some(send) = peer.sends.pop_front_if(|_| matches!(step, Step::Done)) else { break };
            peer.pending_len -= send.transfer.get_len();
            if let Some(receiver) = &mut target {
                receiver.get_pools().recycle(send.transfer.into_buffer());
            }
        }
        Ok(has_received || has_sent)
    }

    /// Returns whether anything happened.
    fn advance_receives(&mut self, calls: &mut Calls, from: Rank, mut target: Target<'_, '_>) -> Result<bool> {
        let mut has_progressed = false;
        loop {
            let peer = &mut self.peers[from];
            if let Some(InboundEvent::Body(transfer)) = peer.events.front_mut() {
                match transfer.test(calls, &self.bodies)? {
                    Step::Waiting => return Ok(has_progressed),
                    Step::Moved => {
                        target.into_iter().for_each(|receiver| receiver.report_activity(from));
                        return Ok(true);
                    }
                    Step::Done => {}
                }
            }
            match (peer.events.pop_front(), target.as_deref_mut()) {
                (None, _) => return Ok(has_progressed),
                (Some(InboundEvent::Bytes(mut bytes)), Some(receiver)) => receiver.receive_bytes(from, &mut bytes),
                (Some(InboundEvent::Body(body)), Some(receiver)) => receiver.receive_buffer(from, body.into_buffer()),
                (Some(InboundEvent::End(reason)), receiver) => {
                    peer.has_received_end = true;
                    self.send_end(calls, from, EndReason::Closed);
                    receiver.into_iter().for_each(|receiver| receiver.report_lost(from, reason.describe()));
                }
                (Some(_), None) => {}
            }
            has_progressed = true;
        }
    }

    #[cold]
    fn fail_peer(&mut self, rank: Rank, error: &Error, target: Target<'_, '_>) {
        if rank != self.messages.rank {
            self.peers[rank].abandon();
            target.into_iter().for_each(|receiver| receiver.report_lost(rank, &error.to_string()));
        }
    }

    pub fn abandon_unless_ended(&mut self, rank: Rank) {
        if !self.peers[rank].has_received_end {
            self.peers[rank].abandon();
        }
    }

    /// Whether nothing more will be sent or received.
    pub fn is_drained(&self) -> bool {
        !self.has_transfers() && self.peers.iter().all(|peer| peer.has_received_end || peer.is_abandoned)
    }

    /// Returns false if a peer was lost. Then requests may be left, so the communicators are not freed.
    pub fn release(self, calls: &mut Calls) -> bool {
        let is_clean = self.is_drained() && !self.is_broken && self.peers.iter().all(|peer| !peer.is_abandoned);
        if !self.is_broken {
            self.posted.into_iter().for_each(|receive| receive.cancel(calls));
        }
        if is_clean {
            calls.free(self.messages);
            calls.free(self.bodies);
        }
        is_clean
    }
}

impl Peer {
    fn push_send(&mut self, transfer: Transfer, is_body: bool) {
        self.pending_len += transfer.get_len();
        self.sends.push_back(PendingSend { transfer, is_body });
    }

    /// Stops all traffic with the peer, which will notice the silence if it is alive.
    fn abandon(&mut self) {
        *self = Peer { is_abandoned: true, has_sent_end: true, is_listed: self.is_listed, ..Peer::default() };
    }
}
