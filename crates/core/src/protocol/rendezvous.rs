//! The sender's side of messages beyond the budget, and their cancellation.
//!
//! The protocol holds such a send's payload and sends it when it is granted, whether or not the send is polled. Until
//! then it can be cancelled, and from then on it is certain to arrive.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::exports::Export;
use super::notifications::OperationId;
use super::{OutboundPayload, Protocol};
use crate::Buffer;
use crate::transport::{Header, Kind};

/// How many requests that are still too large to pass over when credit comes back.
const LOOK_AHEAD: usize = 16;
/// A cancelled request leaves two frames in the transport until its receiver reads them. Once a receiver has this many
/// to read, later requests stay here, where cancelling one leaves nothing.
const MAX_UNACKNOWLEDGED_CANCELS: u32 = 64;

#[derive(Default)]
pub(super) struct Rendezvous {
    /// How many messages have been given a transfer number, which is the low half of this count.
    pub transfer_count: u64,
    pub sends: FxHashMap<u32, RendezvousSend>,
    /// The sequence numbers of the waiting sends that credit alone could grant.
    awaiting_credit: BTreeSet<u64>,
    /// The destinations and sequence numbers of the sends whose requests have not been sent.
    deferred: BTreeSet<(u32, u64)>,
}

pub(crate) struct RendezvousSend {
    pub(super) to: u32,
    pub(super) header: Header,
    len: usize,
    pub(super) sequence_number: u64,
    pub state: SendState,
    /// Its receiver has failed and been replaced.
    pub is_orphaned: bool,
    pub(super) is_watched: bool,
}

#[derive(Default)]
pub(crate) enum SendBody {
    /// The send's call is still running, and will send the payload or hand over a copy.
    #[default]
    Borrowed,
    Owned(Buffer),
    External(Export),
}

pub(crate) enum SendState {
    Waiting(SendBody),
    /// The budget is charged, and the payload has been sent unless it was borrowed.
    Granted,
}

impl Rendezvous {
    pub fn get_send(&mut self, transfer: u32) -> &mut RendezvousSend {
        self.sends.get_mut(&transfer).expect("a rendezvous lives until its send ends it")
    }

    fn allocate_sequence_number(&mut self) -> u64 {
        self.transfer_count += 1;
        self.transfer_count - 1
    }
}

impl Protocol {
    /// A send that has not been [ended](Self::end_rendezvous).
    pub fn get_send(&mut self, transfer: u32) -> &mut RendezvousSend {
        self.rendezvous.get_send(transfer)
    }

    pub fn has_rendezvous_sends(&self) -> bool {
        !self.rendezvous.sends.is_empty()
    }

    /// Sends the envelope of a charged message whose chunks follow. Returns its transfer number.
    pub fn announce_eager(&mut self, to: u32, header: Header, len: usize) -> u32 {
        let transfer = self.rendezvous.allocate_sequence_number() as u32;
        let envelope = Header { kind: Kind::EAGER_ENVELOPE, transfer, ..header };
        self.queue_frame(to, envelope, OutboundPayload::Number(len as u64));
        transfer
    }

    /// Starts a send that could not be charged. Returns its transfer number.
    pub fn start_rendezvous(&mut self, to: u32, header: Header, len: usize, body: SendBody) -> u32 {
        let sequence_number = self.rendezvous.allocate_sequence_number();
        let (transfer, state) = (sequence_number as u32, SendState::Waiting(body));
        let send = RendezvousSend { to, header, len, sequence_number, state, is_orphaned: false, is_watched: false };
        self.rendezvous.sends.insert(transfer, send);
        let peer = self.peer(to);
        if peer.deferred_count > 0 || peer.unacknowledged_cancel_count >= MAX_UNACKNOWLEDGED_CANCELS {
            peer.deferred_count += 1;
            self.rendezvous.deferred.insert((to, sequence_number));
        } else {
            self.send_request(transfer);
        }
        transfer
    }

    fn send_request(&mut self, transfer: u32) {
        let RendezvousSend { to, header, len, sequence_number, .. } = *self.get_send(transfer);
        let request = Header { kind: Kind::RENDEZVOUS_REQUEST, transfer, ..header };
        self.queue_frame(to, request, OutboundPayload::Number(len as u64));
        // Credit may have come since the caller was refused, and no more need come.
        if self.budget.has_room_for(len) {
            self.grant(transfer);
        } else if self.budget.can_ever_fit(len) {
            self.rendezvous.awaiting_credit.insert(sequence_number);
        }
    }

    /// Forgets a send, and cancels it unless it was granted. Returns the buffer that it still held.
    pub fn end_rendezvous(&mut self, transfer: u32) -> Option<Buffer> {
        let RendezvousSend { to, sequence_number, state, is_orphaned, mut is_watched, .. } =
            self.rendezvous.sends.remove(&transfer)?;
        self.notifications.unwatch(&mut is_watched);
        let SendState::Waiting(body) = state else { return None };
        self.rendezvous.awaiting_credit.remove(&sequence_number);
        if self.rendezvous.deferred.remove(&(to, sequence_number)) {
            self.peer(to).deferred_count -= 1;
        } else if !is_orphaned {
            self.peer(to).unacknowledged_cancel_count += 1;
            self.queue_frame(to, Header::control(Kind::CANCEL, transfer), OutboundPayload::Number(0));
        }
        match body {
            SendBody::Owned(buffer) => return Some(buffer),
            SendBody::External(export) => self.defer_drop(export),
            SendBody::Borrowed => {}
        }
        None
    }

    pub(super) fn handle_cancel(&mut self, source: u32, transfer: u32) {
        self.remove_incomplete(source, transfer);
        self.queue_frame(source, Header::control(Kind::CANCEL_ACK, transfer), OutboundPayload::Number(0));
    }

    pub(super) fn handle_cancel_ack(&mut self, source: u32) {
        let peer = self.peer(source);
        peer.unacknowledged_cancel_count = peer.unacknowledged_cancel_count.saturating_sub(1);
        if peer.unacknowledged_cancel_count < MAX_UNACKNOWLEDGED_CANCELS {
            self.take_deferred(source).into_iter().for_each(|transfer| self.send_request(transfer));
        }
    }

    /// The transfer numbers of the deferred sends to `peer`, oldest first.
    fn take_deferred(&mut self, peer: u32) -> Vec<u32> {
        self.peer(peer).deferred_count = 0;
        let deferred = self.rendezvous.deferred.extract_if((peer, 0)..=(peer, u64::MAX), |_| true);
        deferred.map(|(_, sequence_number)| sequence_number as u32).collect()
    }

    /// Keeps the sends that were meant for a failed `peer` from reaching its successor.
    pub(super) fn orphan_sends(&mut self, peer: u32) {
        self.take_deferred(peer);
        for (&transfer, send) in self.rendezvous.sends.iter_mut().filter(|(_, send)| send.to == peer) {
            send.is_orphaned = true;
            self.notifications.notify(OperationId::Send(transfer), &mut send.is_watched);
        }
    }

    pub(super) fn handle_clear_to_send(&mut self, source: u32, transfer: u32) {
        let Rendezvous { sends, deferred, .. } = &self.rendezvous;
        if sends.get(&transfer).is_some_and(|it| it.to == source && !deferred.contains(&(source, it.sequence_number))) {
            self.grant(transfer);
        }
    }

    /// Grants the oldest sends that the budget has room for.
    pub(super) fn grant_within_budget(&mut self) {
        loop {
            let Rendezvous { sends, awaiting_credit, .. } = &self.rendezvous;
            let mut oldest = awaiting_credit.iter().take(LOOK_AHEAD).map(|&sequence_number| sequence_number as u32);
            let Some(transfer) = oldest.find(|transfer| self.budget.has_room_for(sends[transfer].len)) else { return };
            self.grant(transfer);
        }
    }

    fn grant(&mut self, transfer: u32) {
        let Some(send) = self.rendezvous.sends.get_mut(&transfer) else { return };
        self.rendezvous.awaiting_credit.remove(&send.sequence_number);
        if send.is_orphaned || self.peers.entry(send.to as usize).fate.is_some() {
            return;
        }
        let SendState::Waiting(body) = std::mem::replace(&mut send.state, SendState::Granted) else { return };
        let (to, len) = (send.to, send.len);
        self.notifications.notify(OperationId::Send(transfer), &mut send.is_watched);
        self.charge(to, len);
        match body {
            SendBody::Borrowed => {}
            SendBody::Owned(buffer) => {
                self.queue_frame(to, Header::control(Kind::CHUNK, transfer), OutboundPayload::Data(buffer));
            }
            SendBody::External(export) => self.export(transfer, export),
        }
    }
}
