//! The collectives that match by operation id, each of which can fail alone.
//!
//! An id can be used again as soon as its call has returned, so ranks may be in different calls with one id. Each
//! counts its calls with that id, and frames carry the count as their generation.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::context::Context;
use super::history::History;
use super::queue::{ANY, Key};
use super::{OutboundPayload, Protocol};
use crate::transport::{Class, Header, Kind};
use crate::{Error, Group, Rank, Result, Signature, Tag};

/// How many ids share an entry of the counts, which then take 2 MiB if all ids are used.
const PAGE_LEN: usize = 32;
/// How many calls that have ended can still be described to a rank that finds a mismatch.
const ENDED_HISTORY_LEN: usize = 64;

#[derive(Default)]
pub(super) struct NamedCalls {
    by_context: FxHashMap<u64, Calls>,
    /// How many have begun.
    pub call_count: u64,
}

/// One communicator's calls.
#[derive(Default)]
struct Calls {
    /// How many have begun with each id, wrapping.
    counts: FxHashMap<u32, [u16; PAGE_LEN]>,
    live: FxHashMap<u32, Signature>,
    ended: VecDeque<(CallId, Signature)>,
    /// The calls that have failed on another rank and have not ended here, with that rank and its reason.
    failures: FxHashMap<CallId, (u32, String)>,
    /// How many of those are live.
    live_failure_count: usize,
}

/// An operation id and a generation.
type CallId = (u32, u16);

fn get_call_id(key: &Key) -> CallId {
    (key.tag >> Tag::STAGE_BITS, key.generation as u16)
}

fn get_pattern(context: u64, (id, generation): CallId) -> Key {
    Key { context, generation: generation.into(), class: Class::NAMED, source: ANY, tag: id << Tag::STAGE_BITS }
}

impl Calls {
    /// How many calls with this id have begun since this one, itself included. It is not positive for a future one.
    fn get_age(&self, (id, generation): CallId) -> i16 {
        let count = self.counts.get(&(id / PAGE_LEN as u32)).map_or(0, |page| page[id as usize % PAGE_LEN]);
        count.wrapping_sub(generation) as i16
    }

    fn is_live(&self, call: CallId) -> bool {
        self.get_age(call) == 1 && self.live.contains_key(&call.0)
    }

    fn has_ended(&self, call: CallId) -> bool {
        self.get_age(call) > 0 && !self.is_live(call)
    }
}

impl NamedCalls {
    pub fn has_errors(&self) -> bool {
        self.by_context.values().any(|calls| calls.live_failure_count > 0)
    }

    /// Whether the call that a receive with `pattern` belongs to has begun and not ended.
    pub fn is_live(&self, pattern: &Key) -> bool {
        self.by_context.get(&pattern.context).is_some_and(|calls| calls.is_live(get_call_id(pattern)))
    }

    pub fn remove_communicator(&mut self, context: u64) {
        self.by_context.remove(&context);
    }

    /// Forgets the calls of the epochs before `epoch_id`.
    pub fn remove_calls_before(&mut self, epoch_id: u64) {
        self.by_context.retain(|&id, _| id >= epoch_id);
    }

    /// Whether the call of this address has ended here.
    pub fn has_ended(&self, key: &Key) -> bool {
        self.by_context.get(&key.context).is_some_and(|calls| calls.has_ended(get_call_id(key)))
    }

    /// The call of this address, numbered by its generation.
    pub fn get_history(&self, key: &Key) -> History {
        let call = get_call_id(key);
        let signature = self.by_context.get(&key.context).and_then(|calls| match calls.is_live(call) {
            true => calls.live.get(&call.0),
            false => calls.ended.iter().rfind(|(ended, _)| *ended == call).map(|(_, signature)| signature),
        });
        let calls = signature.map(|signature| (signature.compute_hash(), signature.describe()));
        History { start: key.generation.into(), calls: Vec::from_iter(calls) }
    }

    /// The communicator and id of every call that has not ended.
    pub fn list_live(&self) -> impl Iterator<Item = (u64, u32)> {
        self.by_context.iter().flat_map(|(&context, calls)| calls.live.keys().map(move |&id| (context, id)))
    }
}

impl Protocol {
    /// Begins the next call with a valid `id`. Returns its generation.
    pub fn begin_named_call(&mut self, context: &Context, id: u32, signature: Signature) -> Result<u16> {
        let epoch_id = context.get_epoch_id();
        self.named_calls.call_count += 1;
        let calls = self.named_calls.by_context.entry(epoch_id).or_default();
        if calls.live.contains_key(&id) {
            return Err(Error::IdInUse { id: id as i32 });
        }
        let count = &mut calls.counts.entry(id / PAGE_LEN as u32).or_default()[id as usize % PAGE_LEN];
        let generation = std::mem::replace(count, count.wrapping_add(1));
        calls.live.insert(id, signature);
        if calls.failures.contains_key(&(id, generation)) {
            calls.live_failure_count += 1;
            let result = self.check_named_call(&get_pattern(epoch_id, (id, generation)));
            self.end_named_call(epoch_id, id, generation, false);
            result?;
        }
        Ok(generation)
    }

    /// Checks that the call of this address has not failed on another rank.
    pub fn check_named_call(&self, key: &Key) -> Result<()> {
        let call = get_call_id(key);
        match self.named_calls.by_context.get(&key.context).and_then(|calls| calls.failures.get(&call)) {
            Some((rank, reason)) => {
                Err(Error::CollectiveFailed { id: call.0 as i32, rank: *rank as Rank, reason: reason.as_str().into() })
            }
            None => Ok(()),
        }
    }

    pub fn end_named_call(&mut self, context: u64, id: u32, generation: u16, has_succeeded: bool) {
        let Some(calls) = self.named_calls.by_context.get_mut(&context) else { return };
        if calls.ended.len() == ENDED_HISTORY_LEN {
            calls.ended.pop_front();
        }
        calls.ended.extend(calls.live.remove(&id).map(|signature| ((id, generation), signature)));
        let has_failed_elsewhere = calls.failures.remove(&(id, generation)).is_some();
        if has_failed_elsewhere {
            calls.live_failure_count -= 1;
            self.update_has_errors();
        }
        if has_failed_elsewhere || !has_succeeded {
            self.discard_call(get_pattern(context, (id, generation)));
        }
    }

    /// Frees what a failed call has left in the mailbox. Its later messages are discarded as they arrive.
    fn discard_call(&mut self, pattern: Key) {
        self.drop_checks(|key| Key { source: ANY, ..*key } == pattern);
        while let Some(message) = self.messages.first_matched_by(&pattern) {
            self.messages.dequeue(message);
            self.discard_if_unreceivable(message);
        }
    }

    /// Tells the other members that a live call has failed here, unless it has failed on one of them.
    pub fn fail_named_call(&mut self, members: &Group, pattern: &Key, reason: &str) {
        let Key { context, generation, class, tag, .. } = *pattern;
        if self.check_named_call(pattern).is_ok() && !self.is_poisoned(context) && !self.is_past_epoch(context) {
            let header = Header { context, generation, class, tag, ..Header::control(Kind::CALL_FAILED, 0) };
            let rank = self.rank;
            for member in members.world_ranks().map(|member| member as u32).filter(|&member| member != rank) {
                self.queue_frame(member, header, OutboundPayload::encode(&reason));
            }
        }
    }

    pub(super) fn handle_call_failed(&mut self, key: Key, reason: String) {
        if self.is_dropped(key.context) {
            return;
        }
        let (calls, call) = (self.named_calls.by_context.entry(key.context).or_default(), get_call_id(&key));
        let pattern = get_pattern(key.context, call);
        if calls.has_ended(call) {
            return self.discard_call(pattern);
        }
        if calls.failures.contains_key(&call) {
            return;
        }
        calls.failures.insert(call, (key.source, reason));
        if calls.is_live(call) {
            calls.live_failure_count += 1;
            self.has_errors = true;
            let receives = self.receives.iter_mut().filter(|(_, key, _)| Key { source: ANY, ..**key } == pattern);
            receives.map(|(id, ..)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.notify_receive(id));
        }
    }
}
