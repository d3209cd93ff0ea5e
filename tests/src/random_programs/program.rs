//! A program as data, and its listing.

use std::fmt;

use rankwire::{Rank, Tag};

/// The statements of every rank. A rank is numbered in the communicator of its operation, unless stated otherwise.
pub struct Program {
    pub(super) seed: u64,
    pub(super) budget: usize,
    /// The world ranks of each communicator's members. The first is the world.
    pub(super) communicators: Vec<Vec<Rank>>,
    pub(super) transfers: Vec<Transfer>,
    pub(super) operations: Vec<Operation>,
    /// By world rank.
    pub(super) statements: Vec<Vec<Statement>>,
}

/// Messages to one rank, and as many receives, which all have one pattern and match no other message.
#[derive(Debug)]
pub(super) struct Transfer {
    pub destination: Rank,
    /// `None` is `ANY_SOURCE`, with which there can be several messages.
    pub source_pattern: Option<Rank>,
    pub tag_pattern: Option<Tag>,
    /// Those of one source are in the order of their sends.
    pub messages: Vec<Message>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub source: Rank,
    pub tag: Tag,
    pub length: usize,
    pub data_seed: u64,
}

/// Each operation, named by its index, is started once and then waited for once. A blocking call is a `Start` that is
/// directly followed by its `Wait`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Statement {
    Start(usize),
    Wait(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub communicator_index: usize,
    pub call: Call,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    Send { transfer_index: usize, message_index: usize, payload: Payload },
    Receive { transfer_index: usize, payload: Payload, prelude: Prelude },
    Collective(Collective),
    Split { color: Option<usize>, key: i64, result_index: Option<usize> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Payload {
    Slice,
    Vector,
    SerdeValue,
}

/// What a receive's `Start` blocks in, until the message has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Prelude {
    None,
    Probe,
    TryProbeLoop(Polling),
    /// It receives the message too.
    TryRecvLoop(Polling),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Polling {
    Yielding,
    Busy,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Collective {
    pub kind: CollectiveKind,
    pub root: Rank,
    /// The length of a block, or its maximum where the lengths vary.
    pub block_length: usize,
    pub data_seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CollectiveKind {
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
}

impl CollectiveKind {
    pub fn borrows_data(self) -> bool {
        !matches!(self, Self::Barrier | Self::Allreduce | Self::Allgatherv | Self::Alltoall | Self::Alltoallv)
    }

    /// Whether a rank's input has a block for each rank.
    pub fn has_block_per_destination(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter | Self::Alltoall | Self::Alltoallv | Self::AlltoallvInto)
    }

    /// Whether a rank's input or result has a block for each rank.
    pub fn has_block_per_rank(self) -> bool {
        self.has_block_per_destination() || matches!(self, Self::Gather | Self::Allgather | Self::Allgatherv)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Program { seed, budget, communicators, transfers, operations, statements } = self;
        writeln!(f, "program with seed {seed}, {} ranks and a budget of {budget} bytes", statements.len())?;
        for (index, members) in communicators.iter().enumerate() {
            writeln!(f, "communicator {index}: world ranks {members:?}")?;
        }
        for (index, transfer) in transfers.iter().enumerate() {
            writeln!(f, "transfer {index}: {transfer:?}")?;
        }
        for (rank, statements) in statements.iter().enumerate() {
            writeln!(f, "world rank {rank}:")?;
            for statement in statements {
                match *statement {
                    Statement::Start(index) => {
                        let Operation { communicator_index, call } = operations[index];
                        writeln!(f, "  start #{index} on communicator {communicator_index}: {call:?}")?
                    }
                    Statement::Wait(index) => writeln!(f, "  wait #{index}")?,
                }
            }
        }
        Ok(())
    }
}
