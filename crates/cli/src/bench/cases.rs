//! The cases, and the parameters of one timed row.

use rankwire::prelude::*;
use rankwire::{Element, Operator, bf16, f16};

/// The messages in flight in `rate` and `bandwidth`.
pub(super) const WINDOW: usize = 64;
/// Not zero, so that every page is real.
pub(super) const FILL: u8 = 0x3c;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Case {
    /// Half a round trip
    Latency,
    /// One of 64 small messages in flight
    Rate,
    /// One of 64 large messages in flight
    Bandwidth,
    /// One of many waiting messages, received in reverse
    Backlog,
    Barrier,
    /// A sum
    Allreduce,
    /// This many bytes to each rank
    Alltoall,
    /// This many bytes to each rank, with counts
    Alltoallv,
    Broadcast,
    /// A sum, to rank 0
    Reduce,
    /// A sum, in a borrowed slice
    AllreduceInPlace,
    /// A sum of this many bytes, of which each rank gets a block
    ReduceScatter,
    /// A running sum
    Scan,
    /// A running sum of the ranks before
    ExclusiveScan,
    /// This many bytes from each rank
    Gather,
    /// This many bytes from each rank, with counts
    Gatherv,
    /// This many bytes to each rank
    Scatter,
    /// This many bytes to each rank, with counts
    Scatterv,
    /// This many bytes from each rank
    Allgather,
    /// This many bytes from each rank, with counts
    Allgatherv,
    /// This many bytes into the next rank's window, and a fence
    Put,
    /// This many bytes from the next rank's window, and a fence
    Get,
    /// A sum into the next rank's window, and a fence
    Accumulate,
    /// This many bytes to each neighbour on a ring
    Neighbours,
    /// A whole shuffle, of one chunk of this many bytes for each rank
    Shuffle,
    /// Two new communicators
    Split,
    /// Application step: half a round trip
    AppPingPong,
    /// Application step: `sendrecv` to the right and then to the left, on a ring
    AppHalo,
    /// Application step: a sum in place
    AppAllreduce,
    /// Application step: the root is the next rank in each step
    AppBroadcast,
    /// Application step: this many bytes from all ranks together
    AppAllgather,
    /// Application step: up to this many bytes to all ranks together, in unequal blocks
    AppAlltoallv,
    /// Application step: one rank in turn computes for 500 µs before a sum in place
    AppUnevenArrival,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Payload {
    /// A slice, copied into the receiver's buffer
    Slice,
    /// A vector, given away
    Owned,
    /// A string, as a serde value
    Value,
}

impl Case {
    pub fn is_pairwise(self) -> bool {
        matches!(self, Case::Latency | Case::Rate | Case::Bandwidth | Case::Backlog | Case::AppPingPong)
    }

    pub fn is_application_step(self) -> bool {
        use Case::*;
        matches!(
            self,
            AppPingPong | AppHalo | AppAllreduce | AppBroadcast | AppAllgather | AppAlltoallv | AppUnevenArrival
        )
    }

    /// Whether a rank may hold a block for every rank.
    pub fn has_blocks(self) -> bool {
        use Case::*;
        matches!(self, Alltoall | Alltoallv | Gather | Gatherv | Scatter | Scatterv | Allgather | Allgatherv)
    }

    pub fn usual_sizes(self, ranks: usize) -> &'static [usize] {
        match self {
            Case::Latency => &[8, 4096],
            Case::Rate => &[8],
            Case::Bandwidth => &[1 << 20],
            Case::Backlog => &[10_000],
            Case::Barrier | Case::Split => &[0],
            Case::Allreduce if ranks <= 2 => &[8, 1 << 20, 64 << 20],
            Case::Allreduce => &[8, 1 << 20],
            _ if self.is_application_step() => &[8, 600, 20_000, 700_000, 12_000_000],
            _ => &[64 << 10],
        }
    }

    /// The largest size for which one rank's buffer is within `memory`.
    pub fn largest(self, memory: usize, ranks: usize) -> usize {
        match self {
            Case::Rate | Case::Bandwidth => memory / WINDOW,
            Case::Backlog => Tag::MAX.to_i32() as usize,
            _ if self.has_blocks() || self == Case::Shuffle => memory / ranks.max(1),
            _ => memory,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub case: Case,
    pub bytes: usize,
    pub payload: Payload,
    pub wildcard: bool,
    pub blocking: bool,
}

impl Row {
    /// How many operations one repetition counts as.
    pub fn operations(self) -> usize {
        match self.case {
            Case::Latency | Case::AppPingPong => 2,
            Case::Rate | Case::Bandwidth => WINDOW,
            Case::Backlog => self.bytes.max(1),
            _ => 1,
        }
    }
}

/// An element type of reductions.
pub(super) trait Value: Element {
    const ONE: Self;
    const SUM: Self::Sum;
    type Sum: Operator<Self>;
}

macro_rules! values {
    ($($type:ty = $one:expr),*) => {$(
        impl Value for $type {
            const ONE: Self = $one;
            const SUM: Sum = Sum;
            type Sum = Sum;
        }
    )*};
}

values!(f32 = 1.0, f16 = f16::ONE, bf16 = bf16::ONE);
