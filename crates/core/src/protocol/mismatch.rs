//! Turns the finding that two ranks disagree into an error that says what they disagree on.
//!
//! A frame carries only a hash of its call. So the rank that finds a mismatch asks the other for its
//! [history](History), and poisons the communicator when that arrives or the other rank has ended.
//!
//! Calls in which neither rank waits for the other are compared when the ranks have finished with the communicator:
//! each sends its neighbours in a binomial tree the calls that no synchronizing collective has verified.

use rustc_hash::{FxHashMap, FxHashSet};

use super::communicators::Poison;
use super::history::History;
use super::queue::Key;
use super::{OutboundPayload, Protocol};
use crate::transport::{Class, Header, Kind};
use crate::{Error, Group, Rank, Tag};

/// Bounds the memory of a program that keeps dropping communicators without seeing their errors.
const MAX_UNREPORTED_COUNT: usize = 1024;

#[derive(Default)]
pub(super) struct Mismatches {
    investigations: FxHashMap<u64, Investigation>,
    /// The first mismatches that this rank has found and its program has not seen, with their communicators.
    unreported: Vec<(u64, Error)>,
    /// The peers that have been sent a history or asked for one.
    contacted_peers: FxHashSet<u32>,
}

struct Investigation {
    /// The address of the message that showed the mismatch.
    key: Key,
    group: Group,
    own_history: History,
}

impl Mismatches {
    /// Forgets those of the epochs before `epoch_id`.
    pub fn remove_mismatches_before(&mut self, epoch_id: u64) {
        self.investigations.retain(|&id, _| id >= epoch_id);
        self.unreported.retain(|(id, _)| *id >= epoch_id);
    }
}

fn name_ordered_call(number: u64) -> String {
    format!("collective number {number}")
}

/// The parent and the children of `rank` in a binomial tree.
fn list_neighbours(rank: Rank, size: usize) -> impl Iterator<Item = Rank> {
    let children = (0..(rank | size.next_power_of_two()).trailing_zeros()).map(move |level| rank + (1 << level));
    children.filter(move |&child| child < size).chain((rank > 0).then(|| rank & (rank - 1)))
}

impl Protocol {
    /// Acts on the finding that this rank and `key.source` disagree about the call of this address.
    #[cold]
    pub fn investigate_mismatch(&mut self, group: &Group, key: Key) {
        let Key { context, generation, class, source, tag } = key;
        if self.is_mismatch_known(context) || self.is_past_epoch(context) {
            return;
        }
        let investigation = Investigation { key, group: group.clone(), own_history: self.get_history(&key) };
        let final_history = self.ordered_calls.get_final_history(context, source).filter(|_| class == Class::ORDERED);
        match final_history.cloned() {
            Some(history) => self.conclude_investigation(investigation, &history),
            None if self.has_ended(source) => self.conclude_investigation(investigation, &History::default()),
            None => {
                self.mismatches.investigations.insert(context, investigation);
                self.mismatches.contacted_peers.insert(source);
                let header = Header { context, generation, class, tag, ..Header::control(Kind::HISTORY_REQUEST, 0) };
                self.queue_frame(source, header, OutboundPayload::Number(0));
            }
        }
    }

    /// Whether the communicator is poisoned, or will be once a peer has answered.
    pub fn is_mismatch_known(&self, context: u64) -> bool {
        self.is_poisoned(context) || self.mismatches.investigations.contains_key(&context)
    }

    /// Leaves the reporting to the rank that has poisoned the communicator.
    pub(super) fn cancel_investigation(&mut self, context: u64) {
        self.mismatches.investigations.remove(&context);
    }

    /// Notes that the program knows that this communicator is poisoned.
    pub fn mark_mismatch_reported(&mut self, context: u64) {
        self.mismatches.unreported.retain(|(id, _)| *id != context);
    }

    fn get_history(&self, key: &Key) -> History {
        match key.class {
            Class::NAMED => self.named_calls.get_history(key),
            _ => self.ordered_calls.get_history(key.context),
        }
    }

    pub(super) fn handle_history_request(&mut self, key: Key) {
        let header = Header { context: key.context, ..Header::control(Kind::HISTORY, 0) };
        self.queue_frame(key.source, header, OutboundPayload::encode(&self.get_history(&key)));
    }

    pub(super) fn handle_history(&mut self, key: Key, history: &History) {
        if self.mismatches.investigations.get(&key.context).is_some_and(|it| it.key.source == key.source)
            && let Some(investigation) = self.mismatches.investigations.remove(&key.context)
        {
            self.conclude_investigation(investigation, history);
        }
    }

    /// Concludes, without their answers, the investigations of the peers that `is_unavailable` picks.
    pub(super) fn end_investigations(&mut self, is_unavailable: impl Fn(u32) -> bool) {
        let ended = self.mismatches.investigations.extract_if(|_, it| is_unavailable(it.key.source));
        for (_, investigation) in ended.collect::<Vec<_>>() {
            self.conclude_investigation(investigation, &History::default());
        }
    }

    fn conclude_investigation(&mut self, Investigation { key, group, own_history }: Investigation, theirs: &History) {
        let (rank, other) = (self.rank, key.source);
        let name_call = |number| match key.class {
            Class::NAMED => format!("the collective with id {}", key.tag >> Tag::STAGE_BITS),
            _ => name_ordered_call(number),
        };
        let detail = History::describe_mismatch([(rank, &own_history), (other, theirs)], name_call);
        let detail = detail.unwrap_or_else(|| {
            let own_call = own_history.iter().rfind(|(number, ..)| *number as u32 == key.generation);
            let call = own_call.map_or(name_call(key.generation.into()), |(number, _, call)| {
                format!("{}, {}", call.operation, name_call(number))
            });
            match theirs.calls.is_empty() {
                true => format!("{call}: the arguments of rank {other} are no longer known"),
                false => format!("the messages of {call}, although their arguments agree"),
            }
        });
        self.poison_for_mismatch(key.context, &group, Poison::Mismatch(rank, other, detail));
    }

    fn poison_for_mismatch(&mut self, context: u64, group: &Group, poison: Poison) {
        if !self.is_poisoned(context) {
            if !self.ordered_calls.has_failed(context) && self.mismatches.unreported.len() < MAX_UNREPORTED_COUNT {
                self.mismatches.unreported.push((context, poison.to_error()));
            }
            self.poison(context, group, poison);
        }
    }

    /// Sends this rank's last calls on a communicator to its neighbours.
    pub(super) fn send_final_history(&mut self, context: u64, group: &Group, history: &History) {
        let Some(rank) = group.rank_of(self.rank as Rank).filter(|_| !history.calls.is_empty()) else { return };
        let header = Header { context, class: Class::ORDERED, ..Header::control(Kind::FINAL_HISTORY, 0) };
        for peer in list_neighbours(rank, group.size()).filter_map(|member| group.world_rank(member).ok()) {
            self.mismatches.contacted_peers.insert(peer as u32);
            self.queue_frame(peer as u32, header, OutboundPayload::encode(history));
        }
    }

    /// Compares a peer's last calls with those that this rank has made. `group` is `None` if it has dropped them.
    pub(super) fn compare_histories(&mut self, key: Key, group: Option<&Group>, ours: &History, theirs: &History) {
        if let Some(detail) = History::describe_mismatch([(self.rank, ours), (key.source, theirs)], name_ordered_call) {
            let poison = Poison::Mismatch(self.rank, key.source, detail);
            self.poison_for_mismatch(key.context, group.unwrap_or(&Group::world(0)), poison);
        }
    }

    /// Begins the check at this rank's end. Returns the peers that must each answer a `FLUSH` with this header first.
    ///
    /// If a peer answers before it has sent its own last calls, it will compare ours. Otherwise we have got them.
    pub fn start_final_check(&mut self, flush_header: Header) -> Vec<u32> {
        self.send_final_histories();
        let peers: Vec<u32> = self.mismatches.contacted_peers.drain().collect();
        for &peer in &peers {
            self.queue_frame(peer, Header { kind: Kind::FLUSH, ..flush_header }, OutboundPayload::Number(0));
        }
        peers
    }

    /// Ends that check. Returns a mismatch that this rank has found and its program has not seen.
    pub fn finish_final_check(&mut self) -> Option<Error> {
        self.end_investigations(|_| true);
        self.mismatches.unreported.drain(..).next().map(|(_, error)| error)
    }
}
