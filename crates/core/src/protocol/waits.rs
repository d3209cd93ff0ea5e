//! Lists the operations that have not completed, and acts on those that have waited for a while.

use rustc_hash::FxHashSet;

use super::Protocol;
use super::context::{WORLD_ID, is_world_id};
use super::message::{Accept, Receive, Stage};
use super::queue::{ANY, Key};
use super::rendezvous::SendState;
use crate::transport::Class;
use crate::{Rank, Tag, Wait, WaitKind};

/// Counts of operations at earlier moments, which date an operation without its reading a clock.
#[derive(Default)]
pub(super) struct Checkpoints {
    /// How many receives and transfers there had been at the last three reports of long waits, oldest first.
    reports: [(u64, u64); 3],
    /// The collectives that were unpolled at each of the last three reports.
    unpolled: [FxHashSet<CollectiveId>; 3],
    /// How many receives there had been when peers were last queried.
    queried: u64,
    /// How many receives there had been at the last call of `has_slow_waits`.
    checked: u64,
}

/// A communicator, a class, and a call's generation or tag.
type CollectiveId = (u64, Class, u32);

impl Key {
    /// Whether a receive with this pattern could wait for ever for a peer that has not ended.
    #[inline]
    pub fn needs_query(&self) -> bool {
        self.class.is_collective() || !is_world_id(self.context) && self.class != Class::INTERNAL
    }

    fn get_collective_id(&self) -> CollectiveId {
        (self.context, self.class, if self.class == Class::NAMED { self.tag } else { self.generation })
    }
}

impl Protocol {
    fn is_waiting(&self, receive: &Receive) -> bool {
        match receive.stage {
            Stage::Waiting => !matches!(receive.accept, Accept::Signature(..)),
            Stage::Matched(message) => !receive.is_untyped() && !self.messages[message].is_complete(),
            Stage::Seen(_) | Stage::Withdrawn(_) => false,
        }
    }

    /// Every operation that has not completed.
    pub fn list_waits(&self) -> Vec<Wait> {
        let unpolled = self.find_unpolled(|_| true).into_iter().map(describe_unpolled);
        self.list_receives(|_, _, _| true).chain(self.list_sends(|_, _| true)).chain(unpolled).collect()
    }

    /// The operations that began to wait between the third-last and the second-last call of this.
    pub fn list_long_waits(&mut self) -> Vec<Wait> {
        let unpolled = self.find_unpolled(|_| true);
        let checkpoints = &mut self.wait_checkpoints;
        let [start, end, last] = checkpoints.reports;
        checkpoints.reports = [end, last, (self.receives.added(), self.rendezvous.transfer_count)];
        let [oldest, older, newest] = &checkpoints.unpolled;
        let is_long = |id: &&CollectiveId| newest.contains(id) && older.contains(id) && !oldest.contains(id);
        let mut waits: Vec<Wait> = unpolled.iter().filter(is_long).copied().map(describe_unpolled).collect();
        checkpoints.unpolled.rotate_left(1);
        checkpoints.unpolled[2] = unpolled;
        // This is how a server idles, and how the runtime's own protocols listen.
        let is_idle = |key: &Key| match key.class {
            Class::INTERNAL => key.source == ANY,
            _ => key.tag == ANY && (key.source == ANY || key.source == self.rank),
        };
        waits.extend(self.list_receives(|age, key, is_watched| {
            (start.0..end.0).contains(&age) && (key.class.is_collective() || is_watched && !is_idle(key))
        }));
        waits.extend(
            self.list_sends(|sequence_number, is_watched| is_watched && (start.1..end.1).contains(&sequence_number)),
        );
        waits
    }

    fn list_receives(&self, filter: impl Fn(u64, &Key, bool) -> bool) -> impl Iterator<Item = Wait> {
        // A service listens to each rank of the other processes for as long as it runs.
        let receives = self.receives.aged().filter(|(_, key, _)| key.class != Class::INTERNAL || key.tag != ANY);
        let receives = receives.filter(move |&(age, key, it)| self.is_waiting(it) && filter(age, key, it.is_watched));
        receives.map(|(_, &Key { context, generation, class, source, tag }, _)| Wait {
            kind: match class {
                Class::ORDERED => WaitKind::Collective(generation),
                Class::NAMED => WaitKind::Collective(0),
                _ => WaitKind::Receive,
            },
            peer: (source != ANY).then_some(source as Rank),
            tag: Tag::from_i32(tag as i32).ok().filter(|_| class != Class::ORDERED),
            communicator: get_displayed_id(context),
        })
    }

    fn list_sends(&self, filter: impl Fn(u64, bool) -> bool) -> impl Iterator<Item = Wait> {
        let sends = self.rendezvous.sends.values().filter(move |send| {
            matches!(send.state, SendState::Waiting(_)) && filter(send.sequence_number, send.is_watched)
        });
        sends.map(|send| Wait {
            kind: WaitKind::Send,
            peer: Some(send.to as Rank),
            tag: Tag::from_i32(send.header.tag as i32).ok(),
            communicator: send.header.context,
        })
    }

    /// How many collectives have begun on the communicators that are live, and whether any has not ended.
    pub fn count_collectives(&self) -> (u64, bool) {
        let has_live_call = self.ordered_calls.list_live().next().is_some();
        (self.ordered_calls.count_calls().wrapping_add(self.named_calls.call_count), has_live_call)
    }

    /// Whether some collective that has not ended would not be woken by a message.
    pub fn has_unwatched_collectives(&self) -> bool {
        !self.find_unpolled(|receive| receive.is_watched).is_empty()
    }

    /// The collectives that have not ended and have no waiting receive that passes `filter`.
    fn find_unpolled(&self, filter: impl Fn(&Receive) -> bool) -> FxHashSet<CollectiveId> {
        let ordered = self.ordered_calls.list_live().map(|(context, number)| (context, Class::ORDERED, number as u32));
        let named = self.named_calls.list_live().map(|(context, id)| (context, Class::NAMED, id << Tag::STAGE_BITS));
        let mut calls: FxHashSet<_> = ordered.chain(named).collect();
        if !calls.is_empty() {
            for (_, key, _) in self.receives.aged().filter(|(_, _, it)| self.is_waiting(it) && filter(it)) {
                calls.remove(&key.get_collective_id());
            }
        }
        calls
    }

    /// Whether a receive that [`query_peers`](Self::query_peers) would act on has waited since the last call of this.
    pub fn has_slow_waits(&mut self) -> bool {
        let Checkpoints { queried, checked, .. } = &mut self.wait_checkpoints;
        let ages = *queried..std::mem::replace(checked, self.receives.added());
        self.receives.aged().any(|(age, key, _)| ages.contains(&age) && key.needs_query())
    }

    /// For each receive that has begun to wait since the last call of this, asks whether its message can still come.
    pub fn query_peers(&mut self) {
        let since = std::mem::replace(&mut self.wait_checkpoints.queried, self.receives.added());
        let receives = self.receives.aged().filter(|(age, key, _)| *age >= since && key.needs_query());
        let receives = receives.filter(|(_, _, receive)| self.is_waiting(receive));
        for (key, stage, accept) in receives.map(|(_, key, it)| (*key, it.stage, it.accept)).collect::<Vec<_>>() {
            if let (Class::ORDERED, Stage::Waiting, Accept::Typed(datatype, _)) = (key.class, stage, accept) {
                self.send_mark_query(&key, datatype);
            }
            self.subscribe(key.context, key.source);
        }
        self.check_bound_calls();
    }
}

fn describe_unpolled((communicator, class, number): CollectiveId) -> Wait {
    let (number, tag) = if class == Class::NAMED { (0, Tag::from_i32(number as i32).ok()) } else { (number, None) };
    Wait { kind: WaitKind::UnpolledCollective(number), peer: None, tag, communicator: get_displayed_id(communicator) }
}

fn get_displayed_id(id: u64) -> u64 {
    if is_world_id(id) { WORLD_ID } else { id }
}
