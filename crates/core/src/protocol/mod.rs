//! One rank's protocol: a state machine with no I/O, lock, waker or clock.
//!
//! Frames come in through [`Inbound`], calls and timer ticks through the methods of [`Protocol`]. Frames go out
//! through its outbox, and changes to operations through its [`Notifications`].
//!
//! A message within the sender's budget is *eager*: it travels at once, whole or as an envelope and chunks. Beyond the
//! budget it is a *rendezvous*: only a request travels, and the chunks follow when a receive has matched it or credit
//! has come back.

mod bound_calls;
mod communicators;
mod context;
mod epochs;
mod exports;
mod flow_control;
mod history;
mod inbound;
mod matching;
mod membership;
mod message;
mod mismatch;
mod named_calls;
mod notifications;
mod ordered_calls;
mod proposals;
mod queue;
mod recent;
mod rendezvous;
#[cfg(all(test, not(loom)))]
mod tests;
mod waits;

use std::collections::VecDeque;

pub(crate) use communicators::Poison;
pub(crate) use context::{Context, Scope, derive_id};
pub(crate) use epochs::compute_epoch_id;
pub(crate) use exports::{ChunkSender, Export};
pub(crate) use inbound::{Inbound, PollTarget, ReceiveTarget};
pub(crate) use message::{Accept, Body, Envelope, ReassemblyBuffer, Stage};
pub(crate) use notifications::{Notifications, OperationId};
pub(crate) use proposals::PROPOSAL_TAG;
use queue::Queue;
pub(crate) use queue::{ANY, Id, Key};
pub(crate) use rendezvous::{SendBody, SendState};

use crate::transport::{Fate, Header, Kind, Limits, Payload, RankMap};
use crate::{Buffer, Statistics};

pub(crate) struct Protocol {
    pub rank: u32,
    size: usize,
    pub incarnation: u16,
    /// Whether peers share this address space, and so can copy from each other's memory.
    one_process: bool,
    pub messages: Queue<message::Message>,
    pub receives: Queue<message::Receive>,
    matching: matching::Matching,
    peers: RankMap<PeerState>,
    budget: flow_control::Budget,
    rendezvous: rendezvous::Rendezvous,
    exports: exports::Exports,
    /// The counts that are not kept elsewhere.
    pub statistics: Statistics,
    wait_checkpoints: waits::Checkpoints,
    ordered_calls: ordered_calls::OrderedCalls,
    named_calls: named_calls::NamedCalls,
    bound_calls: Vec<bound_calls::BoundCall>,
    mismatches: mismatch::Mismatches,
    communicators: communicators::Communicators,
    pub membership: membership::Membership,
    epoch: epochs::Epoch,
    /// Only the ranks of a service are restarted.
    pub is_in_service: bool,
    /// Some call may have to fail: a rank has failed, a communicator is poisoned, and so on. Until then no call checks.
    pub has_errors: bool,
    /// Frames to send, each with its destination.
    pub outbox: VecDeque<(u32, Header, OutboundPayload)>,
    pub notifications: Notifications,
}

pub(crate) enum OutboundPayload {
    Number(u64),
    Data(Buffer),
}

impl OutboundPayload {
    /// Passes it to `send` in the form that a transport takes.
    pub fn pass_to(self, send: impl FnOnce(Payload<'_>)) {
        match self {
            OutboundPayload::Number(number) => send(Payload::Inline(&number.to_le_bytes())),
            OutboundPayload::Data(buffer) => send(Payload::Owned(buffer)),
        }
    }

    fn encode(value: &impl serde::Serialize) -> OutboundPayload {
        OutboundPayload::Data(Buffer::from_vec(postcard::to_vec(value).unwrap_or_default()))
    }
}

#[derive(Default)]
pub(crate) struct PeerState {
    /// `None` until the peer is first used, and again once it is gone.
    pub limits: Option<Limits>,
    fate: Option<Box<Fate>>,
    /// Budget that this peer has yet to return.
    charged: usize,
    /// Budget of this peer's that we have yet to return.
    pending_credit: usize,
    /// The `CANCEL` frames that it has not answered.
    unacknowledged_cancel_count: u32,
    /// The sends to it whose requests wait for those answers.
    deferred_count: u32,
    /// The transport's count of consumed chunks when we last gave up waiting for it to change.
    pub stalled_at: Option<u64>,
}

impl Protocol {
    pub fn new(
        rank: usize,
        size: usize,
        budget: usize,
        incarnation: u16,
        epoch_id: u64,
        one_process: bool,
    ) -> Protocol {
        Protocol {
            rank: rank as u32,
            size,
            incarnation,
            one_process,
            messages: Queue::default(),
            receives: Queue::default(),
            matching: Default::default(),
            peers: RankMap::new(size),
            budget: flow_control::Budget::new(budget, size),
            rendezvous: Default::default(),
            exports: Default::default(),
            statistics: Default::default(),
            wait_checkpoints: Default::default(),
            ordered_calls: Default::default(),
            named_calls: Default::default(),
            bound_calls: Default::default(),
            mismatches: Default::default(),
            communicators: Default::default(),
            membership: Default::default(),
            epoch: epochs::Epoch::new(epoch_id),
            is_in_service: false,
            has_errors: false,
            outbox: VecDeque::new(),
            notifications: Default::default(),
        }
    }

    #[inline]
    pub fn peer(&mut self, rank: u32) -> &mut PeerState {
        self.peers.entry(rank as usize)
    }

    fn queue_frame(&mut self, to: u32, header: Header, payload: OutboundPayload) {
        self.outbox.push_back((to, header, payload));
        self.notifications.is_dirty = true;
    }

    /// Queues a frame that is only about a communicator.
    fn queue_notice(&mut self, to: u32, kind: Kind, context: u64) {
        self.queue_frame(to, Header { context, ..Header::control(kind, 0) }, OutboundPayload::Number(0));
    }

    fn update_has_errors(&mut self) {
        self.has_errors =
            self.membership.has_errors() || self.communicators.has_errors() || self.named_calls.has_errors();
    }
}
