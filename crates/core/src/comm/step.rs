//! Advances a posted receive or probe against the engine.

use std::task::{Poll, Waker};

use super::Comm;
use super::destination::Shortcut;
use crate::progress::{Engine, Locked, is_polled_by_driver};
use crate::protocol::{ANY, Id, Key};
use crate::protocol::{Body, Envelope, OperationId, PollTarget, ReceiveTarget, Stage};
use crate::sync::SingleCopyTransfer;
use crate::transport::copy_short;
use crate::transport::{Class, Header, Kind, Taken};
use crate::types::external::Reference;
use crate::{Buffer, Datatype, Error, Result};

/// How far one call of [`step`] may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StepLimit {
    /// To completion.
    Complete,
    /// To completion if the whole message is here, and otherwise nowhere.
    AllOrNothing,
    /// It may copy, but the message must still be able to go back.
    Absorb,
    /// It only waits until the message has something to take.
    Peek,
}

/// Withdraws a receive. What it had copied of its message goes back with the rest.
#[cold]
pub(super) fn cancel(comm: &Comm, id: Id, target: &mut dyn ReceiveTarget) {
    let mut engine = comm.lock();
    if let Stage::Matched(message) = engine.protocol.receives[id].stage
        && let message = &mut engine.protocol.messages[message]
        && let Body::Chunked(parts) = &mut message.body
        && parts.taken > 0
        && let Ok(buffer) = target.get_buffer(message.len)
    {
        parts.chunks.push_front(Buffer::from_vec(buffer[..std::mem::take(&mut parts.taken)].to_vec()));
    }
    engine.protocol.cancel_receive(id);
}

/// The two commonest steps of a receive: its short message is the transport's next frame, or is in the
/// mailbox already.
#[inline(always)]
pub(super) fn shortcut(comm: &Comm, id: Id, datatype: Datatype, buffer: &mut [u8], waker: &Waker) -> Shortcut {
    let mut engine = comm.lock();
    let protocol = &mut engine.protocol;
    if let Stage::Matched(message) = protocol.receives[id].stage
        && let Body::Short = protocol.messages[message].body
    {
        let Envelope { source, tag, len, .. } = protocol.envelope(message);
        protocol.finish(id);
        copy_short(&mut buffer[..len], &protocol.consume(message).short[..len]);
        return Shortcut::Received { source, tag, len };
    }
    let Key { context, generation, class, source, tag } = *protocol.receives.key(id);
    if source == ANY || tag == ANY {
        return Shortcut::Missed;
    }
    let header = Header { context, datatype, tag, generation, transfer: 0, incarnation: 0, kind: Kind::MESSAGE, class };
    match engine.take_short(id, &header, source, buffer) {
        Taken::Bytes(len) => Shortcut::Received { source, tag, len },
        Taken::Nothing
            if is_polled_by_driver(&comm.endpoint.0, waker)
                && !engine.has_sleeping_operations()
                && !engine.tasks.has_idle_task() =>
        {
            Shortcut::Pending
        }
        Taken::Nothing => {
            engine.wait(OperationId::Receive(id), waker);
            Shortcut::Pending
        }
        Taken::Other => Shortcut::Missed,
    }
}

pub(super) enum Found {
    /// The message is in the target, and the receive is gone from the engine.
    Received(Envelope),
    /// The message was only looked at.
    Seen(Envelope),
    /// The message is matched, and has something to take.
    Peeked(Envelope),
}

/// Does what can be done without waiting. With a waker, it also arranges for another poll.
pub(super) fn step(
    comm: &Comm,
    id: Id,
    target: &mut dyn ReceiveTarget,
    limit: StepLimit,
    waker: Option<&Waker>,
) -> Poll<Result<Found>> {
    let mut engine = comm.lock();
    let (mut drained, mut has_failed_once) = (false, false);
    loop {
        match engine.protocol.receives[id].stage {
            Stage::Waiting => {}
            Stage::Seen(envelope) => return Poll::Ready(Ok(Found::Seen(envelope))),
            Stage::Withdrawn(source) => return Poll::Ready(Err(comm.get_withdrawn_error(&mut engine, source))),
            Stage::Matched(message) if engine.protocol.receives[id].is_untyped() => {
                engine.protocol.receives[id].is_bound = true;
                return Poll::Ready(Ok(Found::Seen(engine.protocol.envelope(message))));
            }
            Stage::Matched(message) => {
                let envelope = engine.protocol.envelope(message);
                let parts = match &mut engine.protocol.messages[message].body {
                    Body::Chunked(parts) => Some(parts),
                    _ => None,
                };
                if parts.as_ref().is_some_and(|parts| parts.is_lost) {
                    engine.protocol.consume_with_reference(message);
                    engine.protocol.receives[id].stage = Stage::Withdrawn(envelope.source);
                    continue;
                }
                let whole = parts.as_ref().is_none_or(|parts| parts.complete);
                let reference = parts.as_ref().and_then(|parts| parts.reference.as_ref());
                if limit == StepLimit::Peek {
                    if whole || reference.is_some() || parts.is_some_and(|parts| !parts.chunks.is_empty()) {
                        return Poll::Ready(Ok(Found::Peeked(envelope)));
                    }
                } else if let Some(reference) = reference {
                    match reference.clone() {
                        Reference::Remote(..) => engine.protocol.fetch_chunks(message),
                        Reference::Local(_) if limit == StepLimit::Absorb => {}
                        Reference::Local(payload) => {
                            // The message is complete, so nothing takes it away meanwhile.
                            drop(engine);
                            payload.read(target.get_buffer(envelope.len)?)?;
                            let protocol = &mut comm.lock().protocol;
                            protocol.finish(id);
                            protocol.consume_with_reference(message);
                            return Poll::Ready(Ok(Found::Received(envelope)));
                        }
                    }
                } else if whole && limit != StepLimit::Absorb {
                    if parts.is_some_and(|parts| parts.taken > 0 || parts.chunks.len() > 1) {
                        target.get_buffer(envelope.len)?;
                    }
                    engine.protocol.finish(id);
                    deliver(engine, message, envelope.len, target)?;
                    return Poll::Ready(Ok(Found::Received(envelope)));
                } else if let Some(parts) =
                    parts.filter(|parts| limit != StepLimit::AllOrNothing && !parts.chunks.is_empty())
                {
                    let (buffer, start) = (target.get_buffer(envelope.len)?, parts.taken);
                    let mut chunk = parts.chunks.pop_front().unwrap_or_default();
                    if let Some(transfer) = chunk.lease_mut::<SingleCopyTransfer>() {
                        parts.is_being_copied = true;
                        engine = copy_from_sender(comm, engine, id, message, transfer, &mut buffer[start..]);
                    } else {
                        parts.taken += chunk.len();
                        drop(engine);
                        comm.select_copy(envelope.len)(&mut buffer[start..][..chunk.len()], &chunk);
                        drop(chunk);
                        engine = comm.lock();
                    }
                    drained = false;
                    continue;
                }
            }
        }
        if !drained {
            drained = true;
            let direct = matches!(limit, StepLimit::Complete | StepLimit::AllOrNothing)
                .then_some(&mut *target as &mut dyn ReceiveTarget);
            let mut poll_target = PollTarget { receive: Some(id), buffer: direct, delivered: None };
            engine.drain_for(&mut poll_target);
            match poll_target.delivered {
                Some(envelope) => return Poll::Ready(Ok(Found::Received(envelope))),
                None => continue,
            }
        }
        if let Stage::Waiting = engine.protocol.receives[id].stage {
            let key @ Key { class, source, .. } = *engine.protocol.receives.key(id);
            let mut status =
                engine.protocol.check_epoch(&key).and_then(|()| engine.check_peer(&comm.context, class, source));
            if class == Class::NAMED && engine.protocol.has_errors && !matches!(status, Err(Error::RankFailed { .. })) {
                status = engine.protocol.check_named_call(&key).and(status);
            }
            // Checking a peer can drain. And a rank's end may be the effect of a failure whose notice is just behind.
            if !matches!(engine.protocol.receives[id].stage, Stage::Waiting) || status.is_err() && !has_failed_once {
                (drained, has_failed_once) = (false, status.is_err());
                continue;
            }
            if let Err(error) = status {
                if engine.protocol.is_held_back(id) {
                    engine.protocol.check_usable(&comm.context, class)?;
                } else if class == Class::USER && engine.should_delay_error(&error) {
                    drop(engine);
                    waker.into_iter().for_each(Waker::wake_by_ref);
                    return Poll::Pending;
                } else {
                    return Poll::Ready(Err(error));
                }
            }
        } else if let Some(error) = comm.find_communicator_error(&mut engine, id) {
            return Poll::Ready(Err(error));
        }
        if let Some(waker) = waker {
            engine.wait(OperationId::Receive(id), waker);
        }
        return Poll::Pending;
    }
}

fn copy_from_sender<'a>(
    comm: &'a Comm,
    engine: Locked<'a>,
    id: Id,
    message: Id,
    transfer: &mut SingleCopyTransfer,
    buffer: &mut [u8],
) -> Locked<'a> {
    drop(engine);
    let copied = transfer.copy_to(buffer);
    let mut engine = comm.lock();
    // The sender may have cancelled or failed since, and the receive may have matched another message.
    if matches!(engine.protocol.receives[id].stage, Stage::Matched(still) if still == message)
        && let Body::Chunked(parts) = &mut engine.protocol.messages[message].body
        && std::mem::take(&mut parts.is_being_copied)
    {
        parts.taken += copied;
    }
    engine
}

/// Takes a complete message out of the engine. Long copies are made after the lock is released.
#[inline]
fn deliver(mut engine: Locked<'_>, message: Id, len: usize, target: &mut dyn ReceiveTarget) -> Result<()> {
    let message = engine.protocol.consume(message);
    match std::mem::take(&mut message.body) {
        Body::Short => target.copy(&message.short[..len]),
        Body::Staged(bytes) => {
            target.copy(&bytes);
            engine.protocol.recycle(bytes);
        }
        Body::Whole(buffer) => {
            drop(engine);
            target.adopt(buffer);
        }
        Body::Chunked(mut parts) => {
            drop(engine);
            if parts.taken == 0 && parts.chunks.len() == 1 {
                target.adopt(parts.chunks.pop_front().unwrap_or_default());
            }
            for chunk in parts.chunks {
                target.get_buffer(len)?[parts.taken..][..chunk.len()].copy_from_slice(&chunk);
                parts.taken += chunk.len();
            }
        }
    }
    Ok(())
}

impl Comm {
    #[cold]
    fn get_withdrawn_error(&self, engine: &mut Engine, source: u32) -> Error {
        let rank = self.group().rank_of(source as usize).unwrap_or_default();
        engine
            .get_limits(source)
            .err()
            .or_else(|| engine.protocol.get_predecessor_error(source))
            .unwrap_or(Error::Withdrawn { rank })
    }

    /// The error for a receive whose message is under way, if the communicator has failed meanwhile.
    fn find_communicator_error(&self, engine: &mut Engine, id: Id) -> Option<Error> {
        let key = *engine.protocol.receives.key(id);
        engine.protocol.check_epoch(&key).and_then(|()| engine.protocol.check_usable(&self.context, key.class)).err()
    }
}
