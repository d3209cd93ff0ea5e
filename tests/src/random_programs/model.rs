//! The data that a program sends, and the results that it must get. It makes no rankwire call.

use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rankwire::{Peer, Rank, Tag};

use super::program::{Call, Collective, CollectiveKind, Message, Program};

/// The result of an operation.
#[derive(Default)]
pub(super) struct Outcome {
    pub data: Vec<u8>,
    /// A receive's source and tag.
    pub envelope: Option<(Peer, Option<Tag>)>,
}

fn make_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

impl Message {
    pub fn make_data(&self) -> Vec<u8> {
        make_bytes(self.data_seed, self.length)
    }
}

impl Collective {
    pub fn get_block_length(&self, source: Rank, destination: Rank) -> usize {
        use CollectiveKind::*;
        match self.kind {
            Allgatherv | Alltoallv | AlltoallvInto => {
                let quarter_count = (self.data_seed % 5) as usize + source + 2 * destination;
                (self.block_length * (quarter_count % 5)).div_ceil(4)
            }
            _ => self.block_length,
        }
    }

    /// What `source` contributes to the result of `destination`.
    fn make_block(&self, source: Rank, destination: Rank) -> Vec<u8> {
        let destination = if self.kind.has_block_per_destination() { destination } else { 0 };
        let seed = self.data_seed ^ ((source as u64) << 32 | destination as u64);
        make_bytes(seed, self.get_block_length(source, destination))
    }

    pub fn make_input_blocks(&self, rank: Rank, size: usize) -> Vec<Vec<u8>> {
        let block_count = if self.kind.has_block_per_destination() { size } else { 1 };
        (0..block_count).map(|destination| self.make_block(rank, destination)).collect()
    }

    fn compute_result(&self, rank: Rank, size: usize) -> Vec<u8> {
        use CollectiveKind::*;
        let sum_blocks = |sources: Range<Rank>| {
            let mut sums = vec![0u8; self.block_length];
            for source in sources {
                sums.iter_mut()
                    .zip(self.make_block(source, rank))
                    .for_each(|(sum, term)| *sum = sum.wrapping_add(term));
            }
            sums
        };
        match self.kind {
            Barrier => Vec::new(),
            Gather if rank != self.root => Vec::new(),
            Reduce if rank != self.root => self.make_block(rank, rank),
            Broadcast | Scatter => self.make_block(self.root, rank),
            Reduce | Allreduce | AllreduceInPlace | ReduceScatter => sum_blocks(0..size),
            Scan => sum_blocks(0..rank + 1),
            ExclusiveScan => sum_blocks(0..rank),
            Gather | Allgather | Allgatherv | Alltoall | Alltoallv | AlltoallvInto => {
                (0..size).map(|source| self.make_block(source, rank)).collect::<Vec<_>>().concat()
            }
        }
    }
}

impl Program {
    /// Checks all of one rank's outcomes, each with the index of its operation, in the order of their starts.
    pub(super) fn check_outcomes(&self, world_rank: Rank, outcomes: &[(usize, Outcome)]) -> Result<(), String> {
        let mut unreceived: Vec<_> = self.transfers.iter().map(|transfer| transfer.messages.clone()).collect();
        for (index, Outcome { data, envelope }) in outcomes {
            let operation = self.operations[*index];
            let expected = match operation.call {
                Call::Send { .. } | Call::Split { .. } => continue,
                Call::Collective(collective) => {
                    let members = &self.communicators[operation.communicator_index];
                    let rank = members.iter().position(|&member| member == world_rank);
                    collective.compute_result(rank.expect("a collective's caller is a member"), members.len())
                }
                Call::Receive { transfer_index, .. } => {
                    // A wildcard may take any source's message, but only the first that is left of that source.
                    let (source, tag) = envelope.expect("a receive has an envelope");
                    let messages = &mut unreceived[transfer_index];
                    let message_index = messages.iter().position(|message| Peer::Rank(message.source) == source);
                    match message_index.map(|message_index| messages.remove(message_index)) {
                        Some(message) if Some(message.tag) == tag => message.make_data(),
                        expected => {
                            return Err(format!("#{index} received from {source:?} with {tag:?}, not {expected:?}"));
                        }
                    }
                }
            };
            if *data != expected {
                let common_length = data.iter().zip(&expected).take_while(|(left, right)| left == right).count();
                let (length, expected_length) = (data.len(), expected.len());
                return Err(format!(
                    "#{index} got {length} bytes, which differ from the expected {expected_length} at byte {common_length}"
                ));
            }
        }
        Ok(())
    }
}
