//! Matches messages with receives, and puts them back when either is cancelled.
//!
//! A match with a rendezvous request is *tentative* until the first chunk shows that the sender has not cancelled it.
//! The receive might then need the next message after all, so meanwhile it keeps its position in the queue. A message
//! and a receive match only if each is the other's oldest candidate. That way a cancellation reorders nothing.

use std::ops::ControlFlow;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::context::{Context, is_world_id};
use super::message::{Accept, Body, Envelope, Message, SHORT, Stage};
use super::queue::{Chains, Id, Key};
use super::{OutboundPayload, Protocol};
use crate::transport::{Class, Header, Kind, Payload, copy_short};
use crate::{Buffer, Datatype};

/// How many staging vectors are kept, so that short messages allocate nothing in a steady state.
const MAX_SPARE_VECTORS: usize = 128;

#[derive(Default)]
pub(super) struct Matching {
    /// Announced messages that are not complete, by source and transfer.
    pub transfers: FxHashMap<(u32, u32), Id>,
    tentative_count: usize,
    /// Includes the pattern of every queued receive that a tentative match keeps from a queued message.
    blocked_patterns: FxHashSet<Key>,
    /// One of those receives has not been told that its peer has ended.
    has_withheld_error: bool,
    /// The unexpected messages of each communicator but the world, so that dropping one visits no others.
    by_context: Chains,
    spare: Vec<Vec<u8>>,
    /// Messages that may hold scarce memory. Some have been consumed since.
    scarce: Vec<Id>,
}

fn get_context_key(context: u64) -> Key {
    Key { context, generation: 0, class: Class::USER, source: 0, tag: 0 }
}

impl Protocol {
    /// Whether a message and a receive that match may have to stay in their queues.
    #[inline(always)]
    pub fn has_tentative_matches(&self) -> bool {
        self.matching.tentative_count | self.matching.blocked_patterns.len() != 0
    }

    /// Adds a receive, which takes its place in the order now.
    #[inline(always)]
    pub fn post(&mut self, pattern: Key, accept: Accept) -> Id {
        let receive = self.hold_receive(pattern, accept);
        if self.messages.is_empty() {
            self.receives.enqueue(receive)
        } else {
            self.match_receive(receive)
        }
        receive
    }

    /// Has the next message that matches `pattern` checked and thrown away.
    pub fn post_check(&mut self, pattern: Key, signature: Datatype, context: &Arc<Context>) {
        let receive = self.hold_receive(pattern, Accept::Signature(signature));
        let kept = &mut self.receives[receive].context;
        if !kept.as_ref().is_some_and(|kept| Arc::ptr_eq(kept, context)) {
            *kept = Some(context.clone());
        }
        self.match_receive(receive);
    }

    #[inline(always)]
    fn hold_receive(&mut self, pattern: Key, accept: Accept) -> Id {
        let (id, receive) = self.receives.hold(pattern);
        (receive.accept, receive.is_bound, receive.stage) = (accept, false, Stage::Waiting);
        id
    }

    /// Adds a message, held, with an empty body.
    #[inline(always)]
    pub(super) fn hold_message(&mut self, address: Key, datatype: Datatype, len: usize) -> Id {
        let (id, message) = self.messages.hold(address);
        (message.datatype, message.len, message.owner) = (datatype, len, None);
        id
    }

    /// Matches a held receive with the oldest message for it, or queues it.
    #[inline(never)]
    fn match_receive(&mut self, receive: Id) {
        match self.messages.first_matched_by(self.receives.key(receive)) {
            Some(message) if self.has_tentative_matches() && self.has_older_candidate(message, receive) => {
                self.matching.blocked_patterns.insert(*self.receives.key(receive));
                self.receives.enqueue(receive);
            }
            Some(message) => _ = self.apply_receive(receive, message),
            None => self.receives.enqueue(receive),
        }
    }

    /// Whether a queued receive that is older than `receive` matches `message`.
    fn has_older_candidate(&mut self, message: Id, receive: Id) -> bool {
        let oldest = self.receives.first_matching(self.messages.key(message));
        oldest.is_some_and(|oldest| self.receives.get_age(oldest) < self.receives.get_age(receive))
    }

    /// Whether a queued receive is tentatively matched, or matches a queued message that is older than `message`.
    fn is_reserved(&mut self, receive: Id, message: Id) -> bool {
        let oldest = self.messages.first_matched_by(self.receives.key(receive));
        self.receives[receive].is_tentative
            || oldest.is_some_and(|oldest| self.messages.get_age(oldest) < self.messages.get_age(message))
    }

    /// Copies out the oldest message with this address if it is short and fills `buffer`. Goes on only if there is
    /// none, and no receive for one.
    #[inline(never)]
    pub fn take_queued(&mut self, key: &Key, datatype: Datatype, buffer: &mut [u8]) -> ControlFlow<Option<usize>> {
        let Some(id) = self.messages.first_matched_by(key) else {
            return self.receives.first_matching(key).map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(None));
        };
        let message = &self.messages[id];
        let fits = matches!(message.body, Body::Short) && (message.datatype, message.len) == (datatype, buffer.len());
        ControlFlow::Break(fits.then(|| {
            copy_short(buffer, &self.consume(id).short[..buffer.len()]);
            buffer.len()
        }))
    }

    /// Whether a receive without wildcards is the one that the next message for it would go to.
    #[inline(never)]
    pub fn is_next(&mut self, receive: Id) -> bool {
        let address = *self.receives.key(receive);
        matches!(self.receives[receive].stage, Stage::Waiting)
            && self.receives.first_matching(&address) == Some(receive)
    }

    /// Offers a held message to the receives that match it, oldest first, and queues it if none takes it.
    pub(super) fn match_message(&mut self, message: Id) {
        let key = *self.messages.key(message);
        while let Some(receive) = self.receives.first_matching(&key) {
            if self.has_tentative_matches() && self.is_reserved(receive, message) {
                self.matching.blocked_patterns.extend((0..4).map(|sort| key.widened(sort)));
                break;
            }
            if self.apply_queued_receive(receive, message) {
                return;
            }
        }
        self.messages.enqueue(message);
        if !is_world_id(key.context) && !std::mem::replace(&mut self.messages[message].is_indexed, true) {
            self.matching.by_context.insert(&get_context_key(key.context), message, 0);
        }
        if !self.discard_if_unreceivable(message) && key.class == Class::ORDERED {
            self.check_unexpected(key, self.messages[message].datatype);
        }
    }

    /// Whether a waiting receive may yet get a message that has arrived. If so, it is notified when that is decided.
    pub fn is_held_back(&mut self, receive: Id) -> bool {
        let is_held_back =
            self.has_tentative_matches() && self.messages.first_matched_by(self.receives.key(receive)).is_some();
        self.matching.has_withheld_error |= is_held_back;
        is_held_back
    }

    /// Makes the matches that no tentative one holds back any longer.
    #[cold]
    fn resume_matching(&mut self) {
        let mut patterns: Vec<Key> = self.matching.blocked_patterns.iter().copied().collect();
        let mut has_matched = true;
        while std::mem::take(&mut has_matched) {
            patterns.retain(|pattern| {
                while let Some(message) = self.messages.first_matched_by(pattern)
                    && let Some(receive) = self.receives.first_matching(self.messages.key(message))
                {
                    if self.is_reserved(receive, message) {
                        return true;
                    }
                    self.apply_queued_receive(receive, message);
                    has_matched = true;
                }
                self.matching.blocked_patterns.remove(pattern);
                false
            });
        }
        if std::mem::take(&mut self.matching.has_withheld_error) {
            self.notify_all();
        }
    }

    #[inline]
    fn resume_if_blocked(&mut self) {
        if !self.matching.blocked_patterns.is_empty() {
            self.resume_matching();
        }
    }

    #[inline(always)]
    fn apply_queued_receive(&mut self, receive: Id, message: Id) -> bool {
        self.receives.dequeue(receive);
        self.notify_receive(receive);
        self.apply_receive(receive, message)
    }

    /// Applies a held receive to a message that matches it. Returns whether the message is taken.
    #[inline(always)]
    fn apply_receive(&mut self, receive: Id, message: Id) -> bool {
        let envelope = self.envelope(message);
        let entry = &mut self.receives[receive];
        let is_typed = entry.takes(envelope.datatype, envelope.len);
        if is_typed || entry.is_untyped() {
            entry.stage = Stage::Matched(message);
            self.messages.dequeue(message);
            self.messages[message].owner = Some(receive);
            if is_typed && matches!(self.messages[message].body, Body::Chunked(_)) {
                self.request_chunks(receive, message);
            }
            return true;
        }
        entry.stage = Stage::Seen(envelope);
        matches!(entry.accept, Accept::Signature(..)) && self.check_signature(receive, message)
    }

    fn check_signature(&mut self, receive: Id, message: Id) -> bool {
        let check = self.receives.remove(receive);
        let Accept::Signature(signature) = check.accept else { return false };
        if signature == self.messages[message].datatype && self.messages[message].is_complete() {
            self.consume(message).body = Body::Short;
            return true;
        }
        if let Some(context) = self.receives[receive].context.take() {
            self.investigate_mismatch(&context.group, *self.messages.key(message));
        }
        false
    }

    /// Tells the sender of a rendezvous request that it has a receive.
    fn request_chunks(&mut self, receive: Id, message: Id) {
        let source = self.messages.key(message).source;
        let Body::Chunked(parts) = &mut self.messages[message].body else { return };
        if parts.is_cancellable && !self.receives[receive].is_bound {
            self.receives[receive].is_tentative = true;
            self.matching.tentative_count += 1;
            self.receives.enqueue(receive);
        }
        if !std::mem::replace(&mut parts.is_cleared, true) {
            let header = Header::control(Kind::CLEAR_TO_SEND, parts.transfer);
            self.queue_frame(source, header, OutboundPayload::Number(0));
        }
    }

    /// Notes that the sender of an announced message can no longer cancel it.
    pub(super) fn confirm_match(&mut self, message: Id) {
        let Message { body: Body::Chunked(parts), owner, .. } = &mut self.messages[message] else { return };
        if std::mem::take(&mut parts.is_cancellable)
            && let Some(receive) = *owner
        {
            self.clear_tentative(receive);
            self.resume_if_blocked();
        }
    }

    fn clear_tentative(&mut self, receive: Id) {
        if std::mem::take(&mut self.receives[receive].is_tentative) {
            self.matching.tentative_count -= 1;
            self.receives.dequeue(receive);
        }
    }

    /// Turns a matched probe into a receive. If that does not take the message, the message goes back.
    pub fn retype(&mut self, receive: Id, accept: Accept) {
        self.receives[receive].accept = accept;
        if let Stage::Matched(message) = self.receives[receive].stage
            && !self.apply_receive(receive, message)
        {
            self.messages[message].owner = None;
            self.match_message(message);
        }
    }

    #[inline]
    pub fn envelope(&self, message: Id) -> Envelope {
        let (key, message) = (self.messages.key(message), &self.messages[message]);
        Envelope { source: key.source, tag: key.tag, datatype: message.datatype, len: message.len }
    }

    /// Removes a receive, and puts back the message that it has matched.
    pub fn cancel_receive(&mut self, receive: Id) {
        let stage = self.receives[receive].stage;
        self.clear_tentative(receive);
        self.finish(receive);
        if let Stage::Matched(message) = stage {
            self.messages[message].owner = None;
            self.match_message(message);
        }
        self.resume_if_blocked();
    }

    /// Removes a receive that is not tentatively matched.
    #[inline(always)]
    pub fn finish(&mut self, receive: Id) {
        self.notifications.unwatch(&mut self.receives.remove(receive).is_watched);
    }

    /// Removes a complete message, and returns its budget. The caller takes its body.
    #[inline(always)]
    pub fn consume(&mut self, message: Id) -> &mut Message {
        let Key { source, class, .. } = *self.messages.key(message);
        self.return_credit(source, class, self.messages[message].len);
        self.remove_message(message)
    }

    #[inline(always)]
    fn remove_message(&mut self, id: Id) -> &mut Message {
        let message = self.messages.remove(id);
        if message.is_indexed {
            message.is_indexed = false;
            self.matching.by_context.remove(id);
        }
        message
    }

    /// Removes a message that will never be complete. Its receive goes back to waiting.
    pub(super) fn remove_incomplete(&mut self, source: u32, transfer: u32) {
        let Some(message) = self.matching.transfers.remove(&(source, transfer)) else { return };
        let message = self.remove_message(message);
        message.body = Body::Short;
        if let Some(receive) = message.owner {
            self.notify_receive(receive);
            self.clear_tentative(receive);
            if self.receives[receive].is_bound {
                self.receives[receive].stage = Stage::Withdrawn(source);
            } else {
                self.receives[receive].stage = Stage::Waiting;
                self.match_receive(receive);
            }
        }
        self.resume_if_blocked();
    }

    /// The messages of a communicator that no receive has matched.
    pub(super) fn list_unexpected(&self, context: u64) -> Vec<Id> {
        if is_world_id(context) {
            return self.messages.queued().filter(|(_, key, _)| key.context == context).map(|(id, ..)| id).collect();
        }
        let key = get_context_key(context);
        self.matching.by_context.iter(&key).filter(|&id| self.messages[id].owner.is_none()).collect()
    }

    /// Drops the signature checks that `is_dead` picks, whose messages will not come.
    pub(super) fn drop_checks(&mut self, is_dead: impl Fn(&Key) -> bool) {
        let checks = self
            .receives
            .iter_mut()
            .filter(|(_, key, entry)| matches!(entry.accept, Accept::Signature(..)) && is_dead(key));
        for receive in checks.map(|(receive, ..)| receive).collect::<Vec<_>>() {
            self.receives.remove(receive).context = None;
        }
    }

    /// Stops matching a communicator's collectives with ids. Without the checks, they would take a signature for data.
    pub(super) fn stop_named(&mut self, context: u64) {
        let named = self.receives.queued().filter(|(_, key, _)| (key.context, key.class) == (context, Class::NAMED));
        named.map(|(id, ..)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.receives.dequeue(id));
    }

    /// Gives a held message its payload.
    #[inline(always)]
    pub(super) fn stage(&mut self, message: Id, payload: Payload<'_>) {
        match payload {
            Payload::Inline(bytes) if bytes.len() <= SHORT => {
                copy_short(&mut self.messages[message].short[..bytes.len()], bytes)
            }
            Payload::Inline(bytes) => self.stage_bytes(message, bytes),
            Payload::Owned(buffer) => {
                let scarce = buffer.is_scarce();
                self.messages[message].body = Body::Whole(buffer);
                if scarce {
                    self.note_scarce(message);
                }
            }
        }
    }

    fn stage_bytes(&mut self, message: Id, bytes: &[u8]) {
        // A spare that is far too large would hold memory that the budget is not charged for.
        let spare = self.matching.spare.pop().filter(|spare| spare.capacity() <= 2 * bytes.len().max(128));
        let mut staged = spare.unwrap_or_default();
        staged.extend_from_slice(bytes);
        self.messages[message].body = Body::Staged(staged);
    }

    pub fn recycle(&mut self, mut staged: Vec<u8>) {
        if self.matching.spare.len() < MAX_SPARE_VECTORS {
            staged.clear();
            self.matching.spare.push(staged);
        }
    }

    pub(super) fn note_scarce(&mut self, message: Id) {
        let scarce = &mut self.matching.scarce;
        if scarce.len() == scarce.capacity() {
            scarce.sort_unstable();
            scarce.dedup();
            scarce.retain(|&id| {
                self.messages.get_mut(id).is_some_and(|it| it.buffers().any(|buffer| buffer.is_scarce()))
            });
            scarce.reserve(scarce.len() + 32);
        }
        if scarce.last() != Some(&message) {
            scarce.push(message);
        }
    }

    pub fn reclaim(&mut self) {
        for id in self.matching.scarce.drain(..) {
            self.messages.get_mut(id).into_iter().flat_map(Message::buffers).for_each(Buffer::release);
        }
    }
}
