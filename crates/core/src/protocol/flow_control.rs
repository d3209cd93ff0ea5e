//! The budget for bytes that have been sent and not received, and the credit that returns it.

use super::{OutboundPayload, Protocol};
use crate::transport::{Class, Header, Kind};

/// What a waiting message costs its receiver besides its payload: an entry in the mailbox and in its indexes.
const MESSAGE_OVERHEAD: usize = 256;
/// The most credit that a receiver holds back, so that small messages need no answer each.
const MAX_CREDIT_BATCH: usize = 256 << 10;

pub(super) struct Budget {
    /// The budget, plus room for all the credit that receivers may be holding back.
    limit: usize,
    charged: usize,
    credit_batch: usize,
}

impl Budget {
    pub fn new(budget: usize, size: usize) -> Budget {
        let credit_batch = (budget / 16 / size).min(MAX_CREDIT_BATCH);
        // One more overhead, so that a message of exactly the budget is within it.
        let limit = if budget == 0 { 0 } else { budget.saturating_add(credit_batch * size + MESSAGE_OVERHEAD) };
        Budget { limit, charged: 0, credit_batch }
    }

    #[inline]
    pub fn has_room_for(&self, len: usize) -> bool {
        self.charged + len + MESSAGE_OVERHEAD <= self.limit
    }

    /// Whether there is room for a message once all credit has come back.
    pub fn can_ever_fit(&self, len: usize) -> bool {
        len + MESSAGE_OVERHEAD <= self.limit
    }
}

impl Protocol {
    /// Charges the budget for an eager message, if one may be sent.
    #[inline(always)]
    pub fn try_charge(&mut self, to: u32, class: Class, len: usize) -> bool {
        if class != Class::USER {
            self.count_sent(len);
        } else if self.budget.has_room_for(len) && self.peer(to).deferred_count == 0 {
            self.charge(to, len);
        } else {
            return false;
        }
        true
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, to: u32, len: usize) {
        self.budget.charged += len + MESSAGE_OVERHEAD;
        self.peer(to).charged += len + MESSAGE_OVERHEAD;
        self.count_sent(len);
    }

    #[inline(always)]
    fn count_sent(&mut self, len: usize) {
        self.statistics.messages_sent += 1;
        self.statistics.bytes_sent += len as u64;
    }

    /// The receiver's side: a message of `len` bytes from `source` has left the mailbox.
    #[inline(always)]
    pub fn return_credit(&mut self, source: u32, class: Class, len: usize) {
        self.statistics.messages_received += 1;
        self.statistics.bytes_received += len as u64;
        if class == Class::USER {
            let credit_batch = self.budget.credit_batch;
            let peer = self.peer(source);
            peer.pending_credit += len + MESSAGE_OVERHEAD;
            if peer.pending_credit > credit_batch {
                self.send_credit(source);
            }
        }
    }

    #[cold]
    fn send_credit(&mut self, source: u32) {
        let amount = std::mem::take(&mut self.peer(source).pending_credit);
        self.queue_frame(source, Header::control(Kind::CREDIT, 0), OutboundPayload::Number(amount as u64));
    }

    /// The sender's side: `peer` has returned `amount`.
    pub(super) fn refund(&mut self, peer: u32, amount: usize) {
        let peer = self.peer(peer);
        let amount = amount.min(peer.charged);
        peer.charged -= amount;
        self.budget.charged -= amount;
        self.grant_within_budget();
    }
}
