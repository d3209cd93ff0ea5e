//! Communicators that are poisoned or dropped, here or on a peer.
//!
//! Announcing every drop would take n² frames. Instead a rank that has waited for a while *subscribes* to the peer that
//! it waits for, which answers once it has dropped the communicator.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::context::{Context, Scope, is_world_id};
use super::message::Body;
use super::queue::{ANY, Id};
use super::recent::Recent;
use super::{OutboundPayload, Protocol};
use crate::transport::{Class, Header, Kind};
use crate::{Cause, Error, Group, Rank};

/// Why a communicator is poisoned. Ranks are world ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Poison {
    /// These ranks disagree on what the text says.
    Mismatch(u32, u32, String),
    /// This rank finished without taking part in a collective.
    Finished(u32),
    /// This rank did what the text says.
    By(u32, String),
    /// This rank failed during the request that the communicator belongs to, and was restarted.
    Restarted(u32, Cause),
}

impl Poison {
    pub fn to_error(&self) -> Error {
        match *self {
            Poison::Mismatch(a, b, ref detail) => {
                Error::Mismatch { first: a.min(b) as Rank, second: a.max(b) as Rank, detail: detail.as_str().into() }
            }
            Poison::Finished(rank) => Error::RankFinished { rank: rank as Rank },
            Poison::Restarted(rank, ref cause) => Error::RankFailed { rank: rank as Rank, cause: cause.clone() },
            Poison::By(rank, ref reason) => Error::Poisoned { rank: rank as Rank, reason: reason.as_str().into() },
        }
    }
}

#[derive(Default)]
pub(super) struct Communicators {
    /// The derived communicators that have a handle on this rank.
    live: FxHashMap<u64, LiveCommunicator>,
    /// How many of those share the poison of each other communicator.
    child_counts: FxHashMap<u64, usize>,
    poisoned: FxHashMap<u64, Poison>,
    dropped: Recent<()>,
    /// How many live communicators have a member that is known to have dropped them.
    partly_dropped_count: usize,
    subscribers: FxHashMap<u64, Vec<u32>>,
    /// The `DROPPED` frames to send at the next tick of the timer, and at the one after. A rank that fails drops its
    /// communicators first, and the delay lets its peers hear the real cause.
    pending_notices: [FxHashSet<(u32, u64)>; 2],
}

struct LiveCommunicator {
    context: Arc<Context>,
    subscribed_to: FxHashSet<u32>,
    /// Each peer that has dropped it, and whether that peer was then in a [bound call](super::bound_calls).
    dropped_by: FxHashMap<u32, bool>,
}

impl Communicators {
    pub fn has_errors(&self) -> bool {
        !self.poisoned.is_empty() || self.partly_dropped_count > 0
    }

    /// Forgets the poison of the epochs before `epoch_id`.
    pub fn remove_poison_before(&mut self, epoch_id: u64) {
        self.poisoned.retain(|&id, _| id >= epoch_id);
    }
}

impl Protocol {
    pub fn add_communicator(&mut self, context: &Arc<Context>) {
        let (subscribed_to, dropped_by) = Default::default();
        let live = LiveCommunicator { context: context.clone(), subscribed_to, dropped_by };
        self.communicators.live.insert(context.id, live);
        if context.parent_id != context.id {
            *self.communicators.child_counts.entry(context.parent_id).or_default() += 1;
        }
    }

    /// Notes that this rank has dropped its last handle on a communicator.
    pub fn remove_communicator(&mut self, id: u64) {
        let Some(LiveCommunicator { context, dropped_by, .. }) = self.communicators.live.remove(&id) else { return };
        // A service compares the collectives of its requests itself, and gives any mismatch to the caller.
        self.close_order(id, context.scope == Scope::Request);
        self.named_calls.remove_communicator(id);
        let communicators = &mut self.communicators;
        communicators.partly_dropped_count -= usize::from(!dropped_by.is_empty());
        communicators.dropped.insert(id, ());
        if let Entry::Occupied(mut count) = communicators.child_counts.entry(context.parent_id)
            && context.parent_id != id
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        for id in [id, context.parent_id] {
            if !self.needs_poison(id) {
                self.communicators.poisoned.remove(&id);
            }
        }
        for subscriber in self.communicators.subscribers.remove(&id).unwrap_or_default() {
            self.notify_dropped(id, subscriber);
        }
        // This frees their senders' budgets.
        self.list_unexpected(id).into_iter().for_each(|message| _ = self.discard_if_unreceivable(message));
        self.update_has_errors();
        self.defer_drop(context);
    }

    /// Whether any handle on this rank, now or later, could see the communicator's poison.
    fn needs_poison(&self, id: u64) -> bool {
        !self.is_past_epoch(id) && (!self.is_dropped(id) || self.communicators.child_counts.contains_key(&id))
    }

    /// Poisons, on this rank, the derived communicators that included the predecessor of `peer`.
    pub(super) fn poison_communicators_of(&mut self, peer: u32, cause: &Cause) {
        let live = self.communicators.live.values().filter(|live| live.context.group.rank_of(peer as Rank).is_some());
        // A service's own protocols go on with the successor.
        let live = live.filter(|live| live.context.scope != Scope::Request || live.context.class != Class::INTERNAL);
        for (id, scope) in live.map(|live| (live.context.id, live.context.scope)).collect::<Vec<_>>() {
            let poison = match scope {
                Scope::Program => {
                    Poison::By(peer, format!("was restarted after this communicator was made: it {cause}"))
                }
                Scope::Request | Scope::DerivedFromRequest => Poison::Restarted(peer, cause.clone()),
            };
            self.record_poison(id, poison);
        }
    }

    /// Whether the communicator has no poison, and no subscription from or to this rank.
    pub fn is_quiet(&self, id: u64) -> bool {
        let Communicators { live, subscribers, .. } = &self.communicators;
        !self.is_poisoned(id)
            && !subscribers.contains_key(&id)
            && live.get(&id).is_some_and(|live| live.subscribed_to.is_empty())
    }

    pub(super) fn get_live_context(&self, id: u64) -> Option<&Context> {
        self.communicators.live.get(&id).map(|live| &*live.context)
    }

    #[inline]
    pub(super) fn is_dropped(&self, id: u64) -> bool {
        !is_world_id(id) && self.communicators.dropped.get(id).is_some()
    }

    pub(super) fn is_poisoned(&self, id: u64) -> bool {
        self.communicators.poisoned.contains_key(&id)
    }

    /// The communicator's poison, as an error that the caller gives to the program.
    pub(super) fn report_poison(&mut self, context: &Context) -> Option<Error> {
        let id = [context.get_epoch_id(), context.parent_id].into_iter().find(|&id| self.is_poisoned(id))?;
        self.mark_mismatch_reported(id);
        Some(self.communicators.poisoned[&id].to_error())
    }

    /// Poisons a communicator here and on its other members.
    pub fn poison(&mut self, id: u64, members: &Group, poison: Poison) {
        if !self.is_poisoned(id) && !self.is_past_epoch(id) {
            self.poison_on(members.world_ranks(), id, poison);
        }
    }

    /// Poisons a communicator here and on these world ranks.
    pub fn poison_on(&mut self, members: impl Iterator<Item = Rank>, id: u64, poison: Poison) {
        let (header, rank) = (Header { context: id, ..Header::control(Kind::POISON, 0) }, self.rank);
        for member in members.map(|member| member as u32).filter(|&member| member != rank) {
            self.queue_frame(member, header, OutboundPayload::encode(&poison));
        }
        self.record_poison(id, poison);
    }

    pub fn record_poison(&mut self, id: u64, poison: Poison) {
        self.cancel_investigation(id);
        if self.needs_poison(id) && !self.is_poisoned(id) {
            self.communicators.poisoned.insert(id, poison);
            self.has_errors = true;
            self.drop_checks(|key| key.context == id);
            self.stop_named(id);
            self.discard_messages(self.list_unexpected(id));
            self.notify_all();
        }
    }

    /// Asks to be told when `source`, or for [`ANY`] the next members that could send, drop the communicator.
    pub fn subscribe(&mut self, id: u64, source: u32) {
        let Some(LiveCommunicator { context, subscribed_to, .. }) = self.communicators.live.get_mut(&id) else {
            return;
        };
        let mut peers = Vec::new();
        if source == ANY {
            // Twice as many each time, so that learning of n drops takes log n delays.
            let first = context.first_sender.load(Relaxed);
            let members = (first..=2 * first).map_while(|member| context.group.world_rank(member).ok());
            peers.extend(members.map(|peer| peer as u32).filter(|&peer| subscribed_to.insert(peer)));
        } else if subscribed_to.insert(source) {
            peers.push(source);
        }
        let generation = context.request_count.load(Relaxed);
        let header = Header { context: id, generation, ..Header::control(Kind::SUBSCRIBE, 0) };
        peers.into_iter().for_each(|peer| self.queue_frame(peer, header, OutboundPayload::Number(0)));
    }

    /// Moves on to the next members, if a wait on the communicator has been slow enough to subscribe to any.
    pub fn renew_wildcard_subscription(&mut self, id: u64) {
        if self.communicators.live.get(&id).is_some_and(|live| !live.subscribed_to.is_empty()) {
            self.subscribe(id, ANY);
        }
    }

    /// `request_count` is the subscriber's. To it, a rank that has ended one request more has dropped the communicator.
    pub(super) fn add_subscriber(&mut self, id: u64, subscriber: u32, request_count: u32) {
        let is_ahead = |live: &LiveCommunicator| live.context.request_count.load(Relaxed) != request_count;
        if self.is_dropped(id) || self.communicators.live.get(&id).is_some_and(is_ahead) {
            self.notify_dropped(id, subscriber);
        } else {
            self.communicators.subscribers.entry(id).or_default().push(subscriber);
        }
    }

    fn notify_dropped(&mut self, id: u64, subscriber: u32) {
        self.communicators.pending_notices[1].insert((subscriber, id));
        (self.notifications.needs_drop_timer, self.notifications.is_dirty) = (true, true);
    }

    /// A tick of the timer that [`Notifications::needs_drop_timer`](super::Notifications::needs_drop_timer) asks for.
    pub fn send_drop_notices(&mut self) {
        let [due, later] = &mut self.communicators.pending_notices;
        self.notifications.needs_drop_timer = !later.is_empty();
        self.notifications.is_dirty = true;
        for (subscriber, id) in std::mem::replace(due, std::mem::take(later)) {
            let generation = self.has_live_bound_call(id).into();
            let header = Header { context: id, generation, ..Header::control(Kind::DROPPED, 0) };
            self.queue_frame(subscriber, header, OutboundPayload::Number(0));
        }
    }

    pub(super) fn handle_dropped(&mut self, id: u64, source: u32, is_in_bound_call: bool) {
        let Some(live) = self.communicators.live.get_mut(&id) else { return };
        self.communicators.partly_dropped_count += usize::from(live.dropped_by.is_empty());
        live.dropped_by.insert(source, is_in_bound_call);
        self.has_errors = true;
        self.check_bound_calls();
        self.notify_all();
    }

    /// Whether `peer` is known to have dropped the communicator.
    #[inline]
    pub fn is_dropped_by(&self, id: u64, peer: u32) -> bool {
        let Communicators { partly_dropped_count, live, .. } = &self.communicators;
        *partly_dropped_count > 0 && live.get(&id).is_some_and(|live| live.dropped_by.contains_key(&peer))
    }

    /// Whether `peer` will send nothing more for the request of this communicator, on any other either.
    pub(super) fn has_left_request(&self, id: u64, peer: u32) -> bool {
        let is_in_bound_call = self.communicators.live.get(&id).and_then(|live| live.dropped_by.get(&peer));
        is_in_bound_call.is_some_and(|&is_in_bound_call| !is_in_bound_call || self.is_poisoned(id))
    }

    /// Throws away those of `messages` whose senders need nothing more to be sent.
    pub(super) fn discard_messages(&mut self, messages: Vec<Id>) {
        for message in messages {
            if self.messages[message].is_discardable() {
                self.discard_message(message);
            }
        }
    }

    /// Throws a message away, and gives its sender any answer that it waits for.
    pub(super) fn discard_message(&mut self, message: Id) {
        self.decline_if_proposal(message);
        self.consume_with_reference(message).into_iter().for_each(|export| self.send_release(export));
    }

    /// Throws away a message that nothing can receive, if its sender allows that yet. Returns whether it did.
    #[inline]
    pub(super) fn discard_if_unreceivable(&mut self, message: Id) -> bool {
        let key = *self.messages.key(message);
        let is_dropped = self.is_dropped(key.context);
        let is_unreceivable = is_dropped
            || self.is_stale(&key)
            || self.has_errors && self.is_poisoned(key.context) && !self.may_be_of_later_epoch(&key)
            || key.class == Class::NAMED && self.named_calls.has_ended(&key);
        if !is_unreceivable || self.messages[message].owner.is_some() {
            return false;
        }
        if self.messages[message].is_discardable() {
            self.discard_message(message);
            return true;
        }
        if is_dropped && matches!(&self.messages[message].body, Body::Chunked(parts) if parts.is_cancellable) {
            self.notify_dropped(key.context, key.source);
        }
        false
    }
}
