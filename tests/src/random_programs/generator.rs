//! Makes programs that cannot deadlock, and in which each receive has a known set of possible messages.
//!
//! A program is a sequence of events: transfers, collectives and splits. Every rank starts its operations of one event
//! before it waits for any of a later event. So all operations of the first incomplete event get started, and it
//! completes with no buffering. That still holds when a wait is moved later or a start earlier, which makes the
//! nonblocking calls.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rankwire::{Rank, Tag};

use super::program::{
    Call, Collective, CollectiveKind, Message, Operation, Payload, Polling, Prelude, Program, Statement, Transfer,
};

const MAX_EVENT_COUNT: usize = 40;
const MAX_MESSAGES_PER_TRANSFER: usize = 4;
/// Above the largest chunk of any transport.
const MAX_LENGTH: usize = 600_000;
/// Serde encodes a byte at a time, which would dominate a program's cost.
const MAX_VALUE_LENGTH: usize = 40_000;
/// Sizes at which a transport or a collective may change its protocol.
const BOUNDARY_LENGTHS: [usize; 6] = [24, 512, 1 << 10, 2 << 10, 8 << 10, 32 << 10];
/// A collective whose borrowed buffers are each at most this long must advance while it is not polled.
const MAX_SHORT_COLLECTIVE_LENGTH: usize = 1 << 10;
/// Few tags, so that messages often have the same one.
const SHARED_TAG_COUNT: i32 = 3;
const COLLECTIVE_KINDS: [CollectiveKind; 15] = {
    use CollectiveKind::*;
    [
        Barrier,
        Broadcast,
        Reduce,
        Allreduce,
        AllreduceInPlace,
        ReduceScatter,
        Scan,
        ExclusiveScan,
        Gather,
        Scatter,
        Allgather,
        Allgatherv,
        Alltoall,
        Alltoallv,
        AlltoallvInto,
    ]
};

struct Generator {
    random: SmallRng,
    may_block: bool,
    program: Program,
    /// By world rank: the operations that have a `Start` and no `Wait` yet.
    outstanding: Vec<Vec<usize>>,
    /// By world rank: no `Start` is moved before this statement index.
    min_start_indices: Vec<usize>,
    nonblocking_probability: f64,
}

impl Program {
    /// The program for `seed`, to run on `rank_count` ranks whose mailbox budget is `budget` bytes.
    /// With `may_block`, some of its polling loops never yield their thread.
    pub fn generate(seed: u64, rank_count: usize, budget: usize, may_block: bool) -> Program {
        let mut random = SmallRng::seed_from_u64(seed);
        let program = Program {
            seed,
            budget,
            communicators: vec![(0..rank_count).collect()],
            transfers: Vec::new(),
            operations: Vec::new(),
            statements: vec![Vec::new(); rank_count],
        };
        // The proportions differ between programs, so that some have long runs of one pattern.
        let [nonblocking_probability, collective_probability, wait_probability] =
            [[0.1, 0.5, 0.95], [0.05, 0.25, 0.7], [0.02, 0.2, 0.5]].map(|choices| choices[random.random_range(0..3)]);
        let (outstanding, min_start_indices) = (vec![Vec::new(); rank_count], vec![0; rank_count]);
        let mut generator =
            Generator { random, may_block, program, outstanding, min_start_indices, nonblocking_probability };
        for _ in 0..generator.random.random_range(1..=MAX_EVENT_COUNT) {
            generator.add_event(collective_probability);
            generator.add_random_waits(wait_probability);
        }
        generator.add_random_waits(1.0);
        generator.program
    }
}

impl Generator {
    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).expect("`choices` is not empty")
    }

    fn choose_length(&mut self) -> usize {
        match self.random.random_range(0..100) {
            0..8 => 0,
            8..50 => self.random.random_range(1..=64),
            50..75 => self.random.random_range(1..=3000),
            75..90 => self.choose(&BOUNDARY_LENGTHS) + self.random.random_range(0..=2) - 1,
            90..98 => self.random.random_range(1..=70_000),
            _ => self.random.random_range(1..=MAX_LENGTH),
        }
    }

    fn choose_nonblocking(&mut self) -> bool {
        self.random.random_bool(self.nonblocking_probability)
    }

    fn add_event(&mut self, collective_probability: f64) {
        let communicator_count = self.program.communicators.len();
        let communicator_index =
            if self.random.random_bool(0.4) { 0 } else { self.random.random_range(0..communicator_count) };
        if self.random.random_bool(0.04) {
            self.add_split(communicator_index);
        } else if self.random.random_bool(collective_probability) {
            let kind = self.choose(&COLLECTIVE_KINDS);
            self.add_collective(communicator_index, kind);
        } else if self.program.communicators[communicator_index].len() > 1 && self.random.random_bool(0.2) {
            self.add_any_source_transfer(communicator_index);
        } else {
            self.add_single_transfer(communicator_index);
        }
    }

    /// Each rank waits for one outstanding operation after another, in any order, with `probability` each time.
    fn add_random_waits(&mut self, probability: f64) {
        for (outstanding, statements) in self.outstanding.iter_mut().zip(&mut self.program.statements) {
            while !outstanding.is_empty() && self.random.random_bool(probability) {
                let index = self.random.random_range(0..outstanding.len());
                statements.push(Statement::Wait(outstanding.swap_remove(index)));
            }
        }
    }

    fn add_operation(&mut self, communicator_index: usize, rank: Rank, call: Call, is_nonblocking: bool) {
        let world_rank = self.program.communicators[communicator_index][rank];
        let (operation, index) = (Operation { communicator_index, call }, self.program.operations.len());
        self.program.operations.push(operation);
        let mut start_index = self.program.statements[world_rank].len();
        if is_nonblocking && self.random.random_bool(0.5) {
            while start_index > self.min_start_indices[world_rank]
                && self.can_start_before(operation, self.program.statements[world_rank][start_index - 1])
                && self.random.random_bool(0.8)
            {
                start_index -= 1;
            }
        }
        self.program.statements[world_rank].insert(start_index, Statement::Start(index));
        if is_nonblocking {
            self.outstanding[world_rank].push(index);
        } else {
            self.program.statements[world_rank].push(Statement::Wait(index));
        }
    }

    /// Whether starting `operation` before `statement` keeps every match as it is, and adds no earlier wait.
    fn can_start_before(&self, operation: Operation, statement: Statement) -> bool {
        if matches!(operation.call, Call::Receive { prelude, .. } if prelude != Prelude::None) {
            return false;
        }
        let Statement::Start(earlier_index) = statement else { return true };
        let earlier = self.program.operations[earlier_index];
        match (earlier.call, operation.call) {
            _ if earlier.communicator_index != operation.communicator_index => true,
            (Call::Collective(_), Call::Collective(_)) => false,
            (Call::Send { transfer_index: first, .. }, Call::Send { transfer_index: second, .. })
            | (Call::Receive { transfer_index: first, .. }, Call::Receive { transfer_index: second, .. }) => {
                !can_cross_match(&self.program.transfers[first], &self.program.transfers[second])
            }
            _ => true,
        }
    }

    /// Keeps the later operations of `world_rank` after all its statements so far.
    fn forbid_earlier_starts(&mut self, world_rank: Rank) {
        self.min_start_indices[world_rank] = self.program.statements[world_rank].len();
    }

    fn add_split(&mut self, parent_index: usize) {
        let members = self.program.communicators[parent_index].clone();
        let color_count = self.random.random_range(1..=3);
        let choose_arguments = |_| {
            let color = self.random.random_bool(0.9).then(|| self.random.random_range(0..color_count));
            (color, self.random.random_range(-1..=1i64))
        };
        let arguments: Vec<_> = members.iter().map(choose_arguments).collect();
        let mut result_indices = vec![None; members.len()];
        for color in 0..color_count {
            let mut ranks: Vec<_> = (0..members.len()).filter(|&rank| arguments[rank].0 == Some(color)).collect();
            ranks.sort_by_key(|&rank| (arguments[rank].1, rank));
            if !ranks.is_empty() {
                ranks.iter().for_each(|&rank| result_indices[rank] = Some(self.program.communicators.len()));
                self.program.communicators.push(ranks.into_iter().map(|rank| members[rank]).collect());
            }
        }
        for (rank, (color, key)) in arguments.into_iter().enumerate() {
            let call = Call::Split { color, key, result_index: result_indices[rank] };
            self.add_operation(parent_index, rank, call, false);
            self.forbid_earlier_starts(members[rank]);
        }
    }

    fn add_collective(&mut self, communicator_index: usize, kind: CollectiveKind) {
        let size = self.program.communicators[communicator_index].len();
        let length = if kind == CollectiveKind::Barrier { 0 } else { self.choose_length() };
        let block_count = if kind.has_block_per_rank() { size } else { 1 };
        let (root, block_length) = (self.random.random_range(0..size), length.div_ceil(block_count));
        let call = Call::Collective(Collective { kind, root, block_length, data_seed: self.random.random() });
        let advances_unpolled = !kind.borrows_data() || block_length * block_count <= MAX_SHORT_COLLECTIVE_LENGTH;
        for rank in 0..size {
            let is_nonblocking = advances_unpolled && self.choose_nonblocking();
            self.add_operation(communicator_index, rank, call, is_nonblocking);
        }
    }

    fn choose_shared_tag(&mut self) -> Tag {
        Tag::new(self.random.random_range(0..SHARED_TAG_COUNT), 0)
    }

    fn make_message(&mut self, source: Rank, tag: Tag, is_value: bool) -> Message {
        let length = self.choose_length().min(if is_value { MAX_VALUE_LENGTH } else { MAX_LENGTH });
        Message { source, tag, length, data_seed: self.random.random() }
    }

    fn add_single_transfer(&mut self, communicator_index: usize) {
        let size = self.program.communicators[communicator_index].len();
        // Half of the transfers are among the first three ranks, so that their queues get deep in a large world too.
        let rank_count = if self.random.random_bool(0.5) { size.min(3) } else { size };
        let source = self.random.random_range(0..rank_count);
        let is_to_self = rank_count == 1 || self.random.random_bool(0.05);
        let destination =
            if is_to_self { source } else { (source + self.random.random_range(1..rank_count)) % rank_count };
        let (tag, is_value) = (self.choose_shared_tag(), self.random.random_bool(0.15));
        let (messages, tag_pattern) =
            (vec![self.make_message(source, tag, is_value)], self.random.random_bool(0.8).then_some(tag));
        let transfer_index = self.program.transfers.len();
        self.program.transfers.push(Transfer { destination, source_pattern: Some(source), tag_pattern, messages });
        // A rank that sends to itself must not block in the first of its two operations.
        let (is_send_nonblocking, is_receive_nonblocking) = (self.choose_nonblocking(), self.choose_nonblocking());
        if is_to_self && self.random.random_bool(0.5) {
            self.add_receive(communicator_index, transfer_index, is_value, true, false);
            self.add_send(communicator_index, transfer_index, 0, is_value, is_send_nonblocking);
        } else {
            self.add_send(communicator_index, transfer_index, 0, is_value, is_send_nonblocking || is_to_self);
            self.add_receive(communicator_index, transfer_index, is_value, is_receive_nonblocking, true);
        }
    }

    /// The receives must match no later message. Either their tag is unique, or they take any tag and complete before
    /// a barrier.
    fn add_any_source_transfer(&mut self, communicator_index: usize) {
        let (members, transfer_index) =
            (self.program.communicators[communicator_index].clone(), self.program.transfers.len());
        let (destination, is_value) = (self.random.random_range(0..members.len()), self.random.random_bool(0.15));
        let tag_pattern = self.random.random_bool(0.7).then(|| Tag::new(SHARED_TAG_COUNT + transfer_index as i32, 0));
        let message_count = self.random.random_range(1..=MAX_MESSAGES_PER_TRANSFER);
        let make_message = |_| {
            let source = (destination + self.random.random_range(1..members.len())) % members.len();
            let tag = tag_pattern.unwrap_or_else(|| self.choose_shared_tag());
            self.make_message(source, tag, is_value)
        };
        let messages = (0..message_count).map(make_message).collect();
        self.program.transfers.push(Transfer { destination, source_pattern: None, tag_pattern, messages });
        for message_index in 0..message_count {
            let is_nonblocking = self.choose_nonblocking();
            self.add_send(communicator_index, transfer_index, message_index, is_value, is_nonblocking);
            let is_nonblocking = tag_pattern.is_some() && self.choose_nonblocking();
            self.add_receive(communicator_index, transfer_index, is_value, is_nonblocking, true);
        }
        if tag_pattern.is_none() {
            let barrier = Collective { kind: CollectiveKind::Barrier, root: 0, block_length: 0, data_seed: 0 };
            for (rank, world_rank) in members.into_iter().enumerate() {
                self.add_operation(communicator_index, rank, Call::Collective(barrier), false);
                self.forbid_earlier_starts(world_rank);
            }
        }
    }

    fn add_send(
        &mut self,
        communicator_index: usize,
        transfer_index: usize,
        message_index: usize,
        is_value: bool,
        is_nonblocking: bool,
    ) {
        let Message { source, .. } = self.program.transfers[transfer_index].messages[message_index];
        let payload = match () {
            _ if is_value => Payload::SerdeValue,
            _ if self.random.random_bool(0.7) => Payload::Slice,
            _ => Payload::Vector,
        };
        let call = Call::Send { transfer_index, message_index, payload };
        self.add_operation(communicator_index, source, call, is_nonblocking);
    }

    fn add_receive(
        &mut self,
        communicator_index: usize,
        transfer_index: usize,
        is_value: bool,
        is_nonblocking: bool,
        can_have_prelude: bool,
    ) {
        let payload = if is_value {
            Payload::SerdeValue
        } else {
            self.choose(&[Payload::Slice, Payload::Slice, Payload::Vector])
        };
        let is_busy = self.may_block && self.random.random_bool(0.5);
        let polling = if is_busy { Polling::Busy } else { Polling::Yielding };
        let prelude = match self.random.random_range(0..12) {
            _ if !can_have_prelude => Prelude::None,
            0 => Prelude::Probe,
            1 => Prelude::TryProbeLoop(polling),
            2 if payload == Payload::Slice => Prelude::TryRecvLoop(polling),
            _ => Prelude::None,
        };
        let destination = self.program.transfers[transfer_index].destination;
        let call = Call::Receive { transfer_index, payload, prelude };
        self.add_operation(communicator_index, destination, call, is_nonblocking);
    }
}

/// Whether a receive of one transfer might match a message of the other, given that they have one communicator.
fn can_cross_match(first: &Transfer, second: &Transfer) -> bool {
    let can_overlap = |first: Option<usize>, second: Option<usize>| first.zip(second).is_none_or(|(a, b)| a == b);
    let get_tag = |transfer: &Transfer| transfer.tag_pattern.map(|tag| tag.to_i32() as usize);
    first.destination == second.destination
        && can_overlap(first.source_pattern, second.source_pattern)
        && can_overlap(get_tag(first), get_tag(second))
}
