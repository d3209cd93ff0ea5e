//! Finds out when ranks disagree about the collectives that match by order, with no message for a short wait.
//!
//! A call's *mark* is a hash of its signature and of all earlier ones, and rides on its messages. So any message that
//! is received verifies every call so far. That leaves a rank which waits for a message that will never be sent.
//! After a while it queries its peer, which compares marks, now or when it gets to that call, or says that it has
//! ended the call.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::context::Context;
use super::history::History;
use super::proposals::PROPOSAL_TAG;
use super::queue::Key;
use super::recent::Recent;
use super::{OutboundPayload, Protocol};
use crate::transport::{Class, Header, Kind};
use crate::{Datatype, Error, Group, Rank, Signature, Step};

/// Stands in for the mark of a call that has ended. A mark's low bits are zero.
const ENDED: u64 = 1;
/// More than the 1,024 calls by which a rank that only sends may be ahead of the rank that finds the mismatch.
const MAX_HISTORY_LEN: usize = 1280;
/// How many calls of a dropped communicator are remembered.
const DROPPED_HISTORY_LEN: usize = 2;

/// One rank's calls on one communicator.
#[derive(Default)]
struct Order {
    context: u64,
    /// How many have begun.
    count: u64,
    digest: u64,
    /// The marks of the last ones, from the oldest that has not ended.
    live: VecDeque<u64>,
    /// The marks and signatures of the last ones, since the last synchronizing call that succeeded.
    unverified: VecDeque<(u64, Signature)>,
    /// Other ranks' marks for calls that have not begun here, the nearest last.
    early: SmallVec<EarlyMark, 2>,
    /// The last calls of the neighbours that have finished with the communicator.
    final_histories: Vec<(u32, History)>,
    /// The numbers of the recent calls that take part in a [negotiation](super::proposals).
    negotiating: Vec<u64>,
    /// A call has failed, so a missing or stray message proves nothing.
    has_failed: bool,
    /// `count` when this rank last ended a service's request on the communicator.
    request_start: u64,
    /// `None` until the first call.
    group: Option<Group>,
}

#[derive(Clone, Copy)]
struct EarlyMark {
    number: u64,
    mark: u64,
    source: u32,
    is_proposal: bool,
}

#[derive(Default)]
pub(super) struct OrderedCalls {
    orders: Vec<Order>,
    free_indices: Vec<usize>,
    index_by_context: FxHashMap<u64, usize>,
    /// How many calls succeeded on each communicator that was dropped, and the last of them.
    dropped: Recent<(u64, History)>,
}

impl Order {
    fn get_history(&self) -> History {
        let calls = self.unverified.iter().map(|(mark, signature)| (*mark, signature.describe())).collect();
        History { start: self.count - self.unverified.len() as u64, calls }
    }

    fn add_early_mark(&mut self, early: EarlyMark) {
        let index = self.early.partition_point(|other| other.number > early.number);
        match self.early.get_mut(index).filter(|other| (other.number, other.mark) == (early.number, early.mark)) {
            Some(same) => same.is_proposal |= early.is_proposal,
            None => self.early.insert(index, early),
        }
    }
}

impl OrderedCalls {
    fn get(&self, context: u64) -> Option<&Order> {
        self.index_by_context.get(&context).map(|&index| &self.orders[index])
    }

    fn get_or_insert(&mut self, context: u64) -> usize {
        *self.index_by_context.entry(context).or_insert_with(|| {
            let index = self.free_indices.pop().unwrap_or(self.orders.len());
            self.orders.resize_with(self.orders.len().max(index + 1), Order::default);
            self.orders[index].context = context;
            index
        })
    }

    #[cold]
    fn open(&mut self, context: &Context) -> usize {
        let index = self.get_or_insert(context.get_epoch_id());
        self.orders[index].group = Some(context.group.clone());
        context.order_index.store(index, Relaxed);
        index
    }

    fn remove(&mut self, index: usize) -> Order {
        self.free_indices.push(index);
        std::mem::take(&mut self.orders[index])
    }

    /// Forgets the calls of the epochs before `epoch_id`.
    pub fn remove_orders_before(&mut self, epoch_id: u64) {
        for (_, index) in self.index_by_context.extract_if(|&id, _| id < epoch_id).collect::<Vec<_>>() {
            self.remove(index);
        }
    }

    pub fn count_calls(&self) -> u64 {
        self.orders.iter().map(|order| order.count).sum()
    }

    pub fn get_history(&self, context: u64) -> History {
        let get_dropped = || self.dropped.get(context).map(|(_, history)| history.clone());
        self.get(context).map(Order::get_history).or_else(get_dropped).unwrap_or_default()
    }

    /// Whether the program has had an error from a call on the communicator, or has cancelled one.
    pub fn has_failed(&self, context: u64) -> bool {
        let has_dropped_failed = || self.dropped.get(context).is_some_and(|(count, _)| *count == 0);
        self.get(context).map_or_else(has_dropped_failed, |order| order.has_failed)
    }

    pub fn get_final_history(&self, context: u64, peer: u32) -> Option<&History> {
        self.get(context)?.final_histories.iter().find(|(source, _)| *source == peer).map(|(_, history)| history)
    }

    /// Whether the call that a receive with `pattern` belongs to has begun and not ended.
    pub fn is_live(&self, pattern: &Key) -> bool {
        self.get(pattern.context).is_some_and(|order| {
            let later_count = (order.count as u32).wrapping_sub(pattern.generation).wrapping_sub(1);
            order.live.iter().nth_back(later_count as usize).is_some_and(|&mark| mark != ENDED)
        })
    }

    /// The communicator and number of every call that has not ended.
    pub fn list_live(&self) -> impl Iterator<Item = (u64, u64)> {
        self.orders.iter().flat_map(|order| {
            let numbered = (order.count - order.live.len() as u64..).zip(&order.live);
            numbered.filter(|(_, mark)| **mark != ENDED).map(|(number, _)| (order.context, number))
        })
    }
}

/// The number nearest to `count` that has these low bits, unless it is negative.
#[inline]
fn get_call_number(generation: u32, count: u64) -> Option<u64> {
    count.checked_add_signed((generation.wrapping_sub(count as u32) as i32).into())
}

impl Protocol {
    /// Begins the communicator's next call. Returns its number and its mark.
    #[inline(always)]
    pub fn begin_ordered_call(&mut self, context: &Context, signature: Signature) -> Step<(u64, u64)> {
        let (calls, index) = (&mut self.ordered_calls, context.order_index.load(Relaxed));
        let index = if index < calls.orders.len() { index } else { calls.open(context) };
        let order = &mut calls.orders[index];
        order.digest = (order.digest.rotate_left(23) ^ signature.compute_hash()).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (number, mark) = (order.count, Datatype::hashed::<u8>(order.digest).hash());
        order.count += 1;
        order.live.push_back(mark);
        if order.unverified.len() == MAX_HISTORY_LEN {
            order.unverified.pop_front();
        }
        order.unverified.push_back((mark, signature));
        let mut has_proposals = false;
        while let Some(early) = order.early.last().filter(|early| early.number == number).copied() {
            order.early.pop();
            if early.mark != mark {
                return Err(self.refuse_call(context, number, early.source));
            }
            has_proposals |= early.is_proposal;
        }
        if has_proposals {
            self.decline_proposals(context.get_epoch_id(), number as u32);
        }
        Ok((number, mark))
    }

    /// Like [`begin_ordered_call`](Self::begin_ordered_call), for a call that answers proposals itself.
    pub fn begin_negotiating_call(&mut self, context: &Context, signature: Signature) -> Step<(u64, u64)> {
        let index = self.ordered_calls.open(context);
        let order = &mut self.ordered_calls.orders[index];
        let oldest_live = order.count - order.live.len() as u64;
        order.negotiating.retain(|&number| number >= oldest_live);
        order.negotiating.push(order.count);
        self.begin_ordered_call(context, signature)
    }

    /// Ends the call with this number, which began in the epoch `epoch_id`.
    #[inline(always)]
    pub fn end_ordered_call(&mut self, context: &Context, epoch_id: u64, number: u64, has_succeeded: bool) {
        let Some(order) = self.ordered_calls.orders.get_mut(context.order_index.load(Relaxed)) else { return };
        // A call can outlive its epoch, and one that was forgotten its communicator.
        if order.context != epoch_id || order.live.is_empty() {
            return;
        }
        order.has_failed |= !has_succeeded;
        let later_count = (order.count - number - 1) as usize;
        if let Some(index) = order.unverified.len().checked_sub(later_count + 1)
            && has_succeeded
            && order.unverified[index].1.is_synchronizing()
        {
            if later_count == 0 { order.unverified.clear() } else { drop(order.unverified.drain(..=index)) }
        }
        if order.live.len() == 1 {
            return order.live.clear();
        }
        let index = order.live.len() - later_count - 1;
        order.live[index] = ENDED;
        while order.live.front() == Some(&ENDED) {
            order.live.pop_front();
        }
    }

    /// Ends a service's request on the communicator. Returns the digest of its calls, if all have succeeded.
    pub fn end_request_calls(&mut self, context: &Context) -> Option<u64> {
        let Some(order) = self.ordered_calls.orders.get_mut(context.order_index.load(Relaxed)) else { return Some(0) };
        // The service has verified the calls of earlier requests.
        let call_count = order.count - std::mem::replace(&mut order.request_start, order.count);
        order.unverified.drain(..order.unverified.len().saturating_sub(call_count as usize));
        (!order.has_failed && order.live.is_empty()).then_some(order.digest)
    }

    /// Notes that this rank has dropped a communicator. Its last calls are compared, unless it `is_verified_elsewhere`.
    pub(super) fn close_order(&mut self, context: u64, is_verified_elsewhere: bool) {
        let Some(index) = self.ordered_calls.index_by_context.remove(&context) else { return };
        let mut order = self.ordered_calls.remove(index);
        if is_verified_elsewhere {
            order.has_failed = true;
            self.mark_mismatch_reported(context);
        }
        let mut history = self.verify_with_neighbours(&order);
        history.keep_last(DROPPED_HISTORY_LEN);
        self.ordered_calls.dropped.insert(context, (if order.has_failed { 0 } else { order.count }, history));
    }

    /// Does for the communicators that are still live what dropping them would.
    pub(super) fn send_final_histories(&mut self) {
        for index in 0..self.ordered_calls.orders.len() {
            let order = std::mem::take(&mut self.ordered_calls.orders[index]);
            self.verify_with_neighbours(&order);
            self.ordered_calls.orders[index] = order;
        }
    }

    /// Compares the last calls with those of the neighbours, here or there. Returns them.
    fn verify_with_neighbours(&mut self, order: &Order) -> History {
        let Some(group) = order.group.as_ref().filter(|_| !order.has_failed && !self.is_poisoned(order.context)) else {
            return History::default();
        };
        let history = order.get_history();
        self.send_final_history(order.context, group, &history);
        for (source, theirs) in &order.final_histories {
            self.compare_histories(get_key(order.context, 0, *source), Some(group), &history, theirs);
        }
        history
    }

    pub(super) fn handle_final_history(&mut self, key: Key, theirs: History) {
        self.handle_history(key, &theirs);
        let ours = self.ordered_calls.get_history(key.context);
        if self.is_dropped(key.context) {
            return self.compare_histories(key, None, &ours, &theirs);
        }
        let index = self.ordered_calls.get_or_insert(key.context);
        let order = &mut self.ordered_calls.orders[index];
        if order.has_failed {
            return;
        }
        if let Some((number, mark, _)) = theirs.iter().next_back().filter(|(number, ..)| *number >= order.count) {
            order.add_early_mark(EarlyMark { number, mark, source: key.source, is_proposal: false });
        }
        let group = order.group.clone();
        self.compare_histories(key, group.as_ref(), &ours, &theirs);
        let histories = &mut self.ordered_calls.orders[index].final_histories;
        histories.retain(|(source, _)| *source != key.source);
        histories.push((key.source, theirs));
    }

    /// Whether the call of this generation has begun here, and takes no part in a negotiation.
    pub(super) fn is_plain_call(&self, context: u64, generation: u32) -> bool {
        self.ordered_calls.get(context).is_some_and(|order| {
            let number = get_call_number(generation, order.count);
            number.is_some_and(|number| number < order.count && !order.negotiating.contains(&number))
        })
    }

    #[cold]
    fn refuse_call(&mut self, context: &Context, number: u64, other: u32) -> Box<Error> {
        self.end_ordered_call(context, context.get_epoch_id(), number, false);
        self.report_disagreement(get_key(context.get_epoch_id(), number as u32, other));
        Error::unexplained_mismatch(self.rank as Rank, other as Rank).into()
    }

    /// Checks a message that no receive was waiting for. Of those that are early, it remembers one at a time.
    #[inline]
    pub(super) fn check_unexpected(&mut self, key: Key, datatype: Datatype) {
        if key.tag == PROPOSAL_TAG {
            self.compare_mark(key, datatype.hash(), true);
            self.decline_proposals(key.context, key.generation);
        } else if self.compare_mark(key, datatype.hash(), false) {
            self.report_disagreement(key);
        }
    }

    /// Asks the source of a receive that has waited for a while whether it is in the same call.
    pub(super) fn send_mark_query(&mut self, key: &Key, datatype: Datatype) {
        self.queue_frame(key.source, get_header(Kind::MARK_QUERY, key, datatype), OutboundPayload::Number(0));
    }

    pub(super) fn handle_mark_query(&mut self, key: Key, datatype: Datatype) {
        if self.compare_mark(key, datatype.hash(), true) {
            self.queue_frame(key.source, get_header(Kind::CALL_ENDED, &key, datatype), OutboundPayload::Number(0));
        }
    }

    /// Compares another rank's mark with ours, now or later. Returns true if that call has ended here.
    #[inline]
    fn compare_mark(&mut self, key: Key, mark: u64, is_waiting: bool) -> bool {
        let calls = &self.ordered_calls;
        let index = match calls.index_by_context.get(&key.context) {
            Some(&index) => index,
            None => match calls.dropped.get(key.context) {
                Some(&(count, _)) => {
                    return get_call_number(key.generation, count).is_some_and(|number| number < count);
                }
                None if self.is_dropped(key.context) => return false,
                None => self.ordered_calls.get_or_insert(key.context),
            },
        };
        let order = &mut self.ordered_calls.orders[index];
        let Some(number) = get_call_number(key.generation, order.count).filter(|_| !order.has_failed) else {
            return false;
        };
        if number < order.count {
            let index = order.live.len().checked_sub((order.count - number) as usize);
            let ours = index.map_or(ENDED, |index| order.live[index]);
            if ours != ENDED && ours != mark {
                self.report_disagreement(key);
            }
            return ours == ENDED;
        }
        if is_waiting || order.early.is_empty() {
            order.add_early_mark(EarlyMark { number, mark, source: key.source, is_proposal: key.tag == PROPOSAL_TAG });
        }
        false
    }

    /// A peer has ended the call of this address, and its messages have all arrived.
    pub(super) fn handle_call_ended(&mut self, key: Key) {
        if self.receives.first_matching(&key).is_some() {
            self.report_disagreement(key);
        }
    }

    #[cold]
    fn report_disagreement(&mut self, key: Key) {
        if let Some(group) = self.ordered_calls.get(key.context).and_then(|order| order.group.clone()) {
            self.investigate_mismatch(&group, key);
        }
    }
}

fn get_key(context: u64, generation: u32, source: u32) -> Key {
    Key { context, generation, class: Class::ORDERED, source, tag: 0 }
}

fn get_header(kind: Kind, &Key { context, generation, class, .. }: &Key, datatype: Datatype) -> Header {
    Header { context, generation, class, datatype, ..Header::control(kind, 0) }
}
