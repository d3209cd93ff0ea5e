//! Protocols alone, connected by queues that a seeded schedule empties, against a simple model.

use std::collections::VecDeque;
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::transport::{Class, Sink};
use crate::{Element, Group};

const RANK_COUNT: usize = 3;
const RECEIVER: u32 = 0;

struct Network {
    protocols: Vec<Protocol>,
    /// By source and destination.
    links: [[VecDeque<(Header, Buffer)>; RANK_COUNT]; RANK_COUNT],
}

/// What the model knows of a send. Its payload begins with its index among all sends.
struct ModelSend {
    source: u32,
    tag: u32,
    transfer: Option<u32>,
    is_cancelled: bool,
}

impl Network {
    fn new(budget: usize) -> Network {
        let protocols = (0..RANK_COUNT).map(|rank| Protocol::new(rank, RANK_COUNT, budget, 0, 0, false)).collect();
        Network { protocols, links: Default::default() }
    }

    fn collect_frames(&mut self) {
        for (source, protocol) in self.protocols.iter_mut().enumerate() {
            for (to, header, payload) in protocol.outbox.drain(..) {
                payload.pass_to(|payload| self.links[source][to as usize].push_back((header, payload.into_buffer())));
            }
        }
    }

    /// Returns whether there was a frame.
    fn deliver_one(&mut self, from: usize, to: usize) -> bool {
        self.collect_frames();
        let Some((header, payload)) = self.links[from][to].pop_front() else { return false };
        let mut inbound = Inbound { protocol: &mut self.protocols[to], target: &mut PollTarget::none() };
        let _ = inbound.frame(from, &header, Payload::Owned(payload));
        true
    }

    fn deliver_all(&mut self) {
        while (0..RANK_COUNT * RANK_COUNT).any(|link| self.deliver_one(link / RANK_COUNT, link % RANK_COUNT)) {}
    }

    fn send(&mut self, source: u32, context: u64, tag: u32, payload: Vec<u32>) -> Option<u32> {
        let header = Header { context, tag, datatype: u32::DATATYPE, ..Header::control(Kind::MESSAGE, 0) };
        let (protocol, buffer) = (&mut self.protocols[source as usize], Buffer::from_vec(payload));
        if !protocol.try_charge(RECEIVER, Class::USER, buffer.len()) {
            return Some(protocol.start_rendezvous(RECEIVER, header, buffer.len(), SendBody::Owned(buffer)));
        }
        protocol.queue_frame(RECEIVER, header, OutboundPayload::Data(buffer));
        None
    }

    /// Ends a send, and returns whether that has cancelled it.
    fn end_send(&mut self, source: u32, transfer: u32) -> bool {
        self.protocols[source as usize].end_rendezvous(transfer).is_some()
    }

    fn post(&mut self, source: u32, tag: u32) -> (Key, Id) {
        let pattern = Key { context: 0, generation: 0, class: Class::USER, source, tag };
        (pattern, self.protocols[0].post(pattern, Accept::Typed(u32::DATATYPE, usize::MAX)))
    }

    /// Completes a receive if its message is complete, and returns the first element.
    fn try_complete(&mut self, receive: Id) -> Option<usize> {
        let protocol = &mut self.protocols[0];
        let Stage::Matched(message) = protocol.receives[receive].stage else { return None };
        protocol.messages[message].is_complete().then(|| {
            let first =
                bytemuck::pod_read_unaligned::<u32>(&protocol.messages[message].split_into_parts().chunks[0][..4]);
            protocol.finish(receive);
            protocol.consume(message).body = Body::Short;
            first as usize
        })
    }
}

/// Runs one schedule. Returns how many sends were cancelled.
fn run_schedule(seed: u64) -> usize {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let mut network = Network::new(*[0, 600, 3000].choose(rng).unwrap());
    let (mut sends, mut receives) = (Vec::<ModelSend>::new(), Vec::<(Key, Id, Option<usize>)>::new());
    let complete_receives = |network: &mut Network, receives: &mut Vec<(Key, Id, Option<usize>)>| {
        for (_, id, result) in receives.iter_mut().filter(|(.., result)| result.is_none()) {
            *result = network.try_complete(*id);
        }
    };
    for _ in 0..150 {
        let (source, tag) = (rng.random_range(1..RANK_COUNT as u32), rng.random_range(0..2));
        match rng.random_range(0..12) {
            0..2 => {
                let payload = vec![sends.len() as u32; *[1, 50, 1000].choose(rng).unwrap()];
                sends.push(ModelSend {
                    source,
                    tag,
                    transfer: network.send(source, 0, tag, payload),
                    is_cancelled: false,
                });
            }
            2..4 => {
                let (pattern, id) =
                    network.post(*[source, source, ANY].choose(rng).unwrap(), *[tag, ANY].choose(rng).unwrap());
                receives.push((pattern, id, None));
            }
            4 => {
                if let Some(send) =
                    sends.iter_mut().rev().filter(|it| it.transfer.is_some()).nth(rng.random_range(0..3))
                {
                    send.is_cancelled = network.end_send(send.source, send.transfer.take().unwrap());
                }
            }
            5 => complete_receives(&mut network, &mut receives),
            6..10 => _ = network.deliver_one(source as usize, 0),
            _ => _ = network.deliver_one(0, source as usize),
        }
    }
    // Enough wildcards for whatever is left.
    for _ in 0..sends.len() {
        let (pattern, id) = network.post(ANY, ANY);
        receives.push((pattern, id, None));
    }
    network.deliver_all();
    complete_receives(&mut network, &mut receives);
    network.deliver_all();

    // The model: cancelled sends never happened. In the order posted, each receive gets the oldest message that
    // matches it and that no earlier receive got, from whichever source it did get one.
    let mut is_available: Vec<bool> = sends.iter().map(|send| !send.is_cancelled).collect();
    for (pattern, _, result) in &receives {
        let source = result.map_or(pattern.source, |index| sends[index].source);
        let is_match =
            |send: &ModelSend| [send.source, ANY].contains(&source) && [send.tag, ANY].contains(&pattern.tag);
        let expected = (0..sends.len()).find(|&index| is_available[index] && is_match(&sends[index]));
        assert!(pattern.source == ANY || pattern.source == source, "seed {seed}");
        assert_eq!(*result, expected, "seed {seed}: the receive of {pattern:?}");
        expected.into_iter().for_each(|index| is_available[index] = false);
    }
    assert!(!is_available.contains(&true), "seed {seed}: a message was lost");
    assert!(!network.protocols[0].has_tentative_matches() && network.protocols[0].messages.is_empty(), "seed {seed}");
    for source in 1..RANK_COUNT {
        let pending_credit = network.protocols[0].peer(source as u32).pending_credit;
        assert_eq!(network.protocols[source].peer(RECEIVER).charged, pending_credit, "seed {seed}: budget was lost");
    }
    sends.iter().filter(|send| send.is_cancelled).count()
}

#[test]
fn random_schedules_match_as_if_cancelled_sends_had_never_been_called() {
    let cancelled_count: usize = (0..3000).map(run_schedule).sum();
    assert!(cancelled_count > 3000, "only {cancelled_count} sends were cancelled");
}

#[test]
fn cancelled_sends_leave_a_bounded_number_of_frames_for_a_stopped_receiver() {
    let mut network = Network::new(1000);
    for _ in 0..10_000 {
        let transfer = network.send(1, 0, 0, vec![0; 1000]).unwrap();
        assert!(network.end_send(1, transfer));
    }
    // The short one is within the budget, but must not overtake the long one.
    let transfers = [vec![1; 1000], vec![2]].map(|payload| network.send(1, 0, 0, payload));
    network.collect_frames();
    assert!(network.links[1][0].len() <= 128 && transfers.iter().all(Option::is_some));
    let receives = [network.post(1, 0).1, network.post(1, 0).1];
    network.deliver_all();
    assert_eq!(receives.map(|receive| network.try_complete(receive)), [Some(1), Some(2)]);
}

/// Ids with the top bit set, as those of derived communicators are.
const FIRST_ID: u64 = 1 << 63;
const SECOND_ID: u64 = FIRST_ID + 1;

fn add_communicator(protocol: &mut Protocol, id: u64) {
    let rank = protocol.rank as usize;
    protocol.add_communicator(&Arc::new(Context::new(id, Group::world(RANK_COUNT), rank, Class::USER)));
}

#[test]
fn dropping_a_communicator_visits_only_its_own_messages() {
    let mut network = Network::new(usize::MAX);
    [FIRST_ID, SECOND_ID].into_iter().for_each(|id| add_communicator(&mut network.protocols[0], id));
    for context in (0..999).map(|index| [0, FIRST_ID, FIRST_ID][index % 3]).chain([SECOND_ID]) {
        network.send(1, context, 0, vec![0]);
    }
    network.deliver_all();
    let protocol = &mut network.protocols[0];
    assert_eq!(protocol.list_unexpected(SECOND_ID).len(), 1);
    protocol.remove_communicator(SECOND_ID);
    assert_eq!(protocol.messages.occupancy().0, 999);
    protocol.remove_communicator(FIRST_ID);
    assert_eq!(protocol.messages.occupancy().0, 333);
}

#[test]
fn poison_is_forgotten_with_its_communicator_also_if_it_arrives_late() {
    let mut network = Network::new(0);
    network.protocols.iter_mut().for_each(|protocol| add_communicator(protocol, FIRST_ID));
    network.protocols[2].remove_communicator(FIRST_ID);
    network.protocols[0].poison(FIRST_ID, &Group::world(RANK_COUNT), Poison::By(0, "revoked it".into()));
    network.deliver_all();
    assert_eq!(network.protocols.iter().map(|it| it.has_errors).collect::<Vec<_>>(), [true, true, false]);
    network.protocols.iter_mut().for_each(|protocol| protocol.remove_communicator(FIRST_ID));
    assert!(network.protocols.iter().all(|protocol| !protocol.has_errors && !protocol.is_poisoned(FIRST_ID)));
}
