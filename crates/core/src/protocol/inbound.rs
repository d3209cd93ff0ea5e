//! Acts on the frames that a transport delivers.

use std::ops::ControlFlow;

use serde::de::DeserializeOwned;

use super::message::{Body, Envelope, Message, ReassemblyBuffer};
use super::queue::{Id, Key};
use super::{OutboundPayload, Protocol};
use crate::transport::{Class, Fate, Header, Kind, Payload, Sink};
use crate::{Buffer, Cause, CauseKind, Rank, Result, Tag};

/// Where a receive puts its message. The message is known to fit.
pub(crate) trait ReceiveTarget {
    /// Takes a copy of the whole message.
    fn copy(&mut self, bytes: &[u8]);

    /// Whether it can [`adopt`](Self::adopt) this buffer without a copy.
    fn can_adopt(&self, _buffer: &Buffer) -> bool {
        false
    }

    /// Takes the whole message.
    fn adopt(&mut self, buffer: Buffer) {
        self.copy(&buffer);
    }

    /// The place for a message of `len` bytes that comes in chunks. The same each time.
    fn get_buffer(&mut self, len: usize) -> Result<&mut [u8]>;
}

/// The receive on whose behalf the transport is being polled.
pub(crate) struct PollTarget<'a> {
    pub receive: Option<Id>,
    /// If present, a message that needs no long copy goes straight from the transport to here, and completes the
    /// receive.
    pub buffer: Option<&'a mut dyn ReceiveTarget>,
    pub delivered: Option<Envelope>,
}

impl PollTarget<'_> {
    pub fn none() -> Self {
        PollTarget { receive: None, buffer: None, delivered: None }
    }
}

pub(crate) struct Inbound<'a, 'b> {
    pub protocol: &'a mut Protocol,
    pub target: &'a mut PollTarget<'b>,
}

type Checked<T> = Result<T, &'static str>;

impl Sink for Inbound<'_, '_> {
    fn frame(&mut self, from: Rank, header: &Header, payload: Payload<'_>) -> ControlFlow<()> {
        let source = from as u32;
        if self.protocol.has_errors && self.protocol.peer(source).fate.is_some() {
            return ControlFlow::Continue(());
        }
        let for_target = match header.kind {
            Kind::MESSAGE => self.message(source, header, payload),
            _ => self.handle_control_frame(source, header, payload),
        };
        match for_target {
            Ok(true) => return ControlFlow::Break(()),
            Ok(false) => {}
            Err(problem) if from < self.protocol.size => self.protocol.fail_corrupt_peer(source, problem),
            Err(_) => {}
        }
        ControlFlow::Continue(())
    }

    fn gone(&mut self, rank: Rank, fate: &Fate) {
        if rank < self.protocol.size {
            self.protocol.remove_peer(rank as u32, fate);
        }
    }

    fn reclaim(&mut self) {
        self.protocol.reclaim();
    }
}

#[inline]
fn get_address(source: u32, header: &Header) -> Key {
    Key { context: header.context, generation: header.generation, class: header.class, source, tag: header.tag }
}

#[inline]
fn check(header: &Header, len: usize) -> Checked<()> {
    let size = header.datatype.size();
    let whole = if size.is_power_of_two() { len & (size - 1) == 0 } else { size > 0 && len.is_multiple_of(size) };
    let valid = whole && header.tag <= Tag::MAX.to_i32() as u32 && header.class.0 <= Class::NAMED.0;
    if valid && len <= isize::MAX as usize { Ok(()) } else { Err("a message's tag, class or length is impossible") }
}

impl Protocol {
    /// Checks a message that came by the short cut, and fails its sender if it is impossible.
    #[inline]
    pub fn validate_message(&mut self, source: u32, header: &Header, len: usize) -> bool {
        check(header, len).inspect_err(|problem| self.fail_corrupt_peer(source, problem)).is_ok()
    }

    #[cold]
    fn fail_corrupt_peer(&mut self, source: u32, problem: &str) {
        self.remove_peer(source, &Fate::Failed(Cause::new(CauseKind::Corrupt, problem)));
    }
}

fn decode_number(payload: &Payload<'_>) -> Checked<usize> {
    let bytes = payload.bytes().try_into().map_err(|_| "a control frame has the wrong length")?;
    usize::try_from(u64::from_le_bytes(bytes)).map_err(|_| "a length does not fit this machine")
}

fn decode_notice<T: DeserializeOwned>(payload: &Payload<'_>) -> Checked<T> {
    postcard::from_bytes(payload.bytes()).map_err(|_| "a notice is unreadable")
}

/// Each method returns whether the frame was for the target.
impl Inbound<'_, '_> {
    #[inline(always)]
    fn message(&mut self, source: u32, header: &Header, payload: Payload<'_>) -> Checked<bool> {
        let (protocol, key, len) = (&mut *self.protocol, get_address(source, header), payload.bytes().len());
        check(header, len)?;
        if let Some(target) = &mut self.target.buffer
            && !matches!(&payload, Payload::Owned(buffer) if !target.can_adopt(buffer))
            && let Some(receive) = protocol.receives.first_matching(&key)
            && Some(receive) == self.target.receive
            && !protocol.has_tentative_matches()
            && protocol.receives[receive].takes(header.datatype, len)
        {
            match payload {
                Payload::Inline(bytes) => target.copy(bytes),
                Payload::Owned(buffer) => target.adopt(buffer),
            }
            protocol.finish(receive);
            protocol.return_credit(source, header.class, len);
            self.target.delivered = Some(Envelope { source, tag: header.tag, datatype: header.datatype, len });
            (self.target.receive, self.target.buffer) = (None, None);
            return Ok(true);
        }
        Ok(self.keep(key, header, payload))
    }

    #[inline(always)]
    fn keep(&mut self, key: Key, header: &Header, payload: Payload<'_>) -> bool {
        let message = self.protocol.hold_message(key, header.datatype, payload.bytes().len());
        self.protocol.stage(message, payload);
        self.protocol.match_message(message);
        self.is_for_target(message)
    }

    fn is_for_target(&mut self, message: Id) -> bool {
        self.target.receive.is_some()
            && self.protocol.messages.get_mut(message).and_then(|it| it.owner) == self.target.receive
    }

    #[inline(never)]
    fn handle_control_frame(&mut self, source: u32, header: &Header, payload: Payload<'_>) -> Checked<bool> {
        let key = get_address(source, header);
        match header.kind {
            Kind::EAGER_ENVELOPE | Kind::RENDEZVOUS_REQUEST => {
                self.announce(source, header, decode_number(&payload)?)?
            }
            Kind::CHUNK => {
                return self.chunk(source, header.transfer, payload.bytes().len(), Some(payload.into_buffer()));
            }
            Kind::COPIED if self.protocol.one_process => {
                return self.chunk(source, header.transfer, decode_number(&payload)?, None);
            }
            Kind::REFERENCE => return Ok(self.reference(source, header.transfer, payload)),
            Kind::FETCHED if self.protocol.matching.transfers.contains_key(&(source, header.transfer)) => {
                return self.chunk(source, header.transfer, payload.bytes().len(), Some(payload.into_buffer()));
            }
            Kind::FETCHED => {}
            Kind::COMMIT => _ = self.protocol.commit_transfer(source, header.transfer),
            Kind::FETCH => self.protocol.fetch_export(source, header.transfer),
            Kind::RELEASE => self.protocol.release_export(source, header.transfer),
            Kind::CREDIT => self.protocol.refund(source, decode_number(&payload)?),
            Kind::CLEAR_TO_SEND => self.protocol.handle_clear_to_send(source, header.transfer),
            Kind::CANCEL => self.protocol.handle_cancel(source, header.transfer),
            Kind::CANCEL_ACK => self.protocol.handle_cancel_ack(source),
            Kind::MARK_QUERY | Kind::CALL_ENDED | Kind::FINAL_HISTORY | Kind::CALL_FAILED
                if self.protocol.is_past_epoch(header.context) => {}
            Kind::MARK_QUERY if header.class == Class::ORDERED => self.protocol.handle_mark_query(key, header.datatype),
            Kind::CALL_ENDED if header.class == Class::ORDERED => self.protocol.handle_call_ended(key),
            Kind::HISTORY_REQUEST => self.protocol.handle_history_request(key),
            Kind::HISTORY => self.protocol.handle_history(key, &decode_notice(&payload)?),
            Kind::FINAL_HISTORY => self.protocol.handle_final_history(key, decode_notice(&payload)?),
            Kind::FLUSH => {
                let answer = Header { kind: Kind::MESSAGE, ..*header };
                self.protocol.queue_frame(source, answer, OutboundPayload::Data(Buffer::default()));
            }
            Kind::SUBSCRIBE => self.protocol.add_subscriber(header.context, source, header.generation),
            Kind::DROPPED => self.protocol.handle_dropped(header.context, source, header.generation != 0),
            Kind::CALL_FAILED => self.protocol.handle_call_failed(key, decode_notice(&payload)?),
            Kind::EXCLUDE => {
                let cause = Cause::new(CauseKind::Unreachable, "it has excluded this rank");
                self.protocol.remove_peer(source, &Fate::Failed(cause));
            }
            Kind::POISON => self.protocol.record_poison(header.context, decode_notice(&payload)?),
            _ => return Err("a frame is of no known kind"),
        }
        Ok(false)
    }

    fn announce(&mut self, source: u32, header: &Header, len: usize) -> Checked<()> {
        check(header, len)?;
        let protocol = &mut *self.protocol;
        if protocol.matching.transfers.contains_key(&(source, header.transfer)) {
            return Err("a message was announced twice");
        }
        let is_eager = header.kind == Kind::EAGER_ENVELOPE;
        let parts = ReassemblyBuffer {
            transfer: header.transfer,
            is_cleared: is_eager,
            is_cancellable: !is_eager,
            ..ReassemblyBuffer::default()
        };
        let message = protocol.hold_message(get_address(source, header), header.datatype, len);
        protocol.messages[message].body = Body::Chunked(Box::new(parts));
        protocol.matching.transfers.insert((source, header.transfer), message);
        protocol.match_message(message);
        Ok(())
    }

    fn reference(&mut self, source: u32, transfer: u32, payload: Payload<'_>) -> bool {
        let protocol = &mut *self.protocol;
        let Some(message) = protocol.attach_reference(source, transfer, payload) else { return false };
        if let Some(receive) = protocol.messages[message].owner {
            protocol.notify_receive(receive);
        }
        protocol.discard_if_unreceivable(message);
        self.is_for_target(message)
    }

    fn chunk(&mut self, source: u32, transfer: u32, bytes: usize, chunk: Option<Buffer>) -> Checked<bool> {
        const STRAY: &str = "a chunk belongs to no message, or runs past its end";
        let protocol = &mut *self.protocol;
        let Some(&id) = protocol.matching.transfers.get(&(source, transfer)) else {
            // One of the sender's threads may still be streaming to this rank's predecessor.
            return if protocol.incarnation > 0 { Ok(false) } else { Err(STRAY) };
        };
        let Message { body: Body::Chunked(parts), len, owner, .. } = &mut protocol.messages[id] else {
            return Err(STRAY);
        };
        if bytes > *len - parts.arrived {
            return Err(STRAY);
        }
        parts.arrived += bytes;
        parts.reference = None;
        (parts.is_cleared, parts.complete) = (true, parts.arrived == *len);
        let (scarce, complete, owner) = (chunk.as_ref().is_some_and(Buffer::is_scarce), parts.complete, *owner);
        parts.chunks.extend(chunk);
        if scarce {
            protocol.note_scarce(id);
        }
        protocol.confirm_match(id);
        if let Some(receive) = owner {
            protocol.notify_receive(receive);
        }
        if complete {
            protocol.matching.transfers.remove(&(source, transfer));
            protocol.discard_if_unreceivable(id);
        }
        Ok(self.is_for_target(id))
    }
}
