//! The protocol for [external payloads](crate::types::external): the sender's exports, and the receiver's answers.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::message::{Body, ReassemblyBuffer};
use super::queue::Id;
use super::{OutboundPayload, Protocol};
use crate::transport::{Fate, Header, Kind, Payload};
use crate::types::external::{ExternalPayload, ImportCache, LocalReference, Reference};
use crate::{Buffer, CauseKind};

/// Sends an export's bytes as `FETCHED` frames, once however often it is called.
pub(crate) trait ChunkSender: Send + Sync {
    /// Blocks until they are sent, and ends the export. `is_fetched` says whether the receiver has asked for them.
    fn send_chunks(&self, transfer: u32, is_fetched: bool);
}

/// A payload that the sender keeps for a receiver.
#[derive(Clone)]
pub(crate) struct Export {
    pub to: u32,
    pub payload: Arc<dyn ExternalPayload>,
    /// `None` in a collective, whose payloads are only ever used in place.
    pub sender: Option<Arc<dyn ChunkSender>>,
}

#[derive(Default)]
pub(crate) struct Exports {
    by_transfer: FxHashMap<u32, Export>,
    /// Those whose `REFERENCE` waits for the payload to be ready.
    unpublished: Vec<u32>,
    /// By the world rank of their sender.
    import_caches: FxHashMap<u32, ImportCache>,
}

impl Protocol {
    /// Sends the body of an announced message by reference, as soon as its payload is ready.
    pub fn export(&mut self, transfer: u32, export: Export) {
        if self.one_process || export.to == self.rank {
            let reference = Buffer::from_lease(LocalReference(export.payload));
            return self.queue_frame(
                export.to,
                Header::control(Kind::REFERENCE, transfer),
                OutboundPayload::Data(reference),
            );
        }
        if !export.payload.is_ready() {
            self.queue_frame(export.to, Header::control(Kind::COMMIT, transfer), OutboundPayload::Number(0));
        }
        self.exports.by_transfer.insert(transfer, export);
        self.exports.unpublished.push(transfer);
        self.publish_exports();
    }

    pub fn publish_exports(&mut self) {
        for transfer in std::mem::take(&mut self.exports.unpublished) {
            match self.exports.by_transfer.get(&transfer) {
                Some(Export { to, payload, .. }) if payload.is_ready() => {
                    let descriptor = OutboundPayload::Data(Buffer::from_vec(payload.get_descriptor().to_vec()));
                    self.queue_frame(*to, Header::control(Kind::REFERENCE, transfer), descriptor);
                }
                Some(_) => self.exports.unpublished.push(transfer),
                None => {}
            }
        }
    }

    pub fn has_exports(&self) -> bool {
        !self.exports.by_transfer.is_empty()
    }

    /// The exports whose receivers may still ask for chunks.
    pub fn get_fetchable_exports(&self) -> Vec<(u32, Arc<dyn ChunkSender>)> {
        let exports = self.exports.by_transfer.iter();
        exports.filter_map(|(&transfer, export)| Some((transfer, export.sender.clone()?))).collect()
    }

    /// Handles a `FETCH` frame.
    pub(super) fn fetch_export(&mut self, receiver: u32, transfer: u32) {
        let export = self.exports.by_transfer.get(&transfer).filter(|export| export.to == receiver);
        if let Some(Export { payload, sender: Some(sender), .. }) = export.cloned() {
            self.defer(move || payload.spawn_blocking(Box::new(move || sender.send_chunks(transfer, true))));
        }
    }

    /// Forgets an export that `receiver` will not read any more.
    pub fn release_export(&mut self, receiver: u32, transfer: u32) {
        if self.exports.by_transfer.get(&transfer).is_some_and(|export| export.to == receiver) {
            let export = self.exports.by_transfer.remove(&transfer);
            self.defer_drop(export);
        }
    }

    /// Forgets an export that its receiver may be reading. Its memory is never reused.
    pub fn abandon_export(&mut self, transfer: u32) {
        match self.exports.by_transfer.remove(&transfer) {
            Some(export) if !export.payload.get_descriptor().is_empty() => std::mem::forget(export.payload),
            export => self.defer_drop(export),
        }
    }

    /// Forgets the exports to, and the imports from, a peer that has ended.
    pub(super) fn end_exports_to(&mut self, peer: u32, fate: &Fate) {
        let cause = if let Fate::Failed(cause) = fate { Some(cause.kind) } else { None };
        let may_be_running = matches!(cause, Some(CauseKind::Unreachable | CauseKind::Corrupt));
        // A collective that was forgotten may have left a kernel running in a process that lives on.
        let may_be_in_use =
            |export: &Export| may_be_running || export.sender.is_none() && cause != Some(CauseKind::Killed);
        let exports = self.exports.by_transfer.iter().filter(|(_, export)| export.to == peer);
        for (transfer, is_in_use) in exports.map(|(&transfer, it)| (transfer, may_be_in_use(it))).collect::<Vec<_>>() {
            if is_in_use { self.abandon_export(transfer) } else { self.release_export(peer, transfer) }
        }
        if let Some(cache) = self.exports.import_caches.remove(&peer) {
            self.defer_drop(cache);
        }
    }

    /// Forgets every export and import, as this rank ends.
    pub(super) fn end_exports(&mut self) {
        let transfers: Vec<_> = self.exports.by_transfer.keys().copied().collect();
        transfers.into_iter().for_each(|transfer| self.abandon_export(transfer));
        let caches = std::mem::take(&mut self.exports.import_caches);
        self.defer_drop(caches);
    }

    /// Notes that the send of an announced message has completed, and returns the message.
    pub(super) fn commit_transfer(&mut self, source: u32, transfer: u32) -> Option<Id> {
        let message = *self.matching.transfers.get(&(source, transfer))?;
        let parts = self.messages[message].split_into_parts();
        (parts.is_cleared, parts.is_committed) = (true, true);
        self.confirm_match(message);
        Some(message)
    }

    /// Ends a message whose sender has ended. If its send had completed it keeps its place, so that no receive takes a
    /// later message for it.
    pub(super) fn end_transfer(&mut self, source: u32, transfer: u32) {
        let Some(&message) = self.matching.transfers.get(&(source, transfer)) else { return };
        let parts = self.messages[message].split_into_parts();
        if !parts.is_committed {
            return self.remove_incomplete(source, transfer);
        }
        let lost = ReassemblyBuffer { is_cleared: true, complete: true, is_lost: true, ..ReassemblyBuffer::default() };
        let parts = std::mem::replace(parts, lost);
        self.defer_drop(parts);
        self.matching.transfers.remove(&(source, transfer));
        self.discard_if_unreceivable(message);
    }

    /// Handles a `REFERENCE` frame. Returns its message, unless that is gone or has begun to arrive as chunks.
    pub(super) fn attach_reference(&mut self, source: u32, transfer: u32, mut payload: Payload<'_>) -> Option<Id> {
        let message = self.commit_transfer(source, transfer)?;
        let parts = self.messages[message].split_into_parts();
        if parts.arrived > 0 {
            return None;
        }
        if let Payload::Owned(buffer) = &mut payload
            && let Some(LocalReference(payload)) = buffer.lease_mut()
        {
            (parts.reference, parts.complete) = (Some(Reference::Local(payload.clone())), true);
            self.matching.transfers.remove(&(source, transfer));
        } else {
            let cache = self.exports.import_caches.entry(source).or_default().clone();
            parts.reference = Some(Reference::Remote(payload.bytes().into(), cache));
        }
        Some(message)
    }

    /// Asks for the chunks of a message that has a remote reference, in its place.
    pub fn fetch_chunks(&mut self, message: Id) {
        if let Body::Chunked(parts) = &mut self.messages[message].body
            && parts.reference.take_if(|reference| matches!(reference, Reference::Remote(..))).is_some()
        {
            let header = Header::control(Kind::FETCH, parts.transfer);
            self.queue_frame(self.messages.key(message).source, header, OutboundPayload::Number(0));
        }
    }

    /// Removes a message and its body. Returns the source and transfer to [release](Self::send_release), if it held a
    /// remote reference.
    pub fn consume_with_reference(&mut self, message: Id) -> Option<(u32, u32)> {
        let source = self.messages.key(message).source;
        let Body::Chunked(parts) = std::mem::take(&mut self.consume(message).body) else { return None };
        let (transfer, is_remote) = (parts.transfer, matches!(parts.reference.as_ref()?, Reference::Remote(..)));
        self.defer_drop(parts);
        is_remote.then(|| {
            self.matching.transfers.remove(&(source, transfer));
            (source, transfer)
        })
    }

    /// Tells the sender of an export that this rank has finished with it.
    pub fn send_release(&mut self, (source, transfer): (u32, u32)) {
        self.queue_frame(source, Header::control(Kind::RELEASE, transfer), OutboundPayload::Number(0));
    }
}
