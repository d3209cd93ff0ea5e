//! rankwire's collectives, written once above the transports.

#![forbid(unsafe_code)]

mod agree;
mod algorithms;
mod allgather;
mod allreduce;
mod alltoall;
mod api;
mod background;
mod broadcast;
mod call;
mod communicators;
mod counts;
mod direct;
#[doc(hidden)]
pub mod external;
mod flow;
mod gather;
mod layout;
mod operator;
mod recovery;
mod reduce;
mod scan;
#[doc(hidden)]
pub mod selection;
mod shuffle;
mod sparse;
mod split;
mod start;
mod subset;
mod topology;
mod tree;
mod values;
mod window;

pub use api::{Collectives, WithId};
pub use communicators::{Communicators, SparseAlltoall};
pub use operator::{
    BitAnd, BitOr, BitXor, Located, LogicalAnd, LogicalOr, LogicalXor, Max, MaxLoc, Min, MinLoc, Operator, Product,
    Sum, ThroughF32,
};
pub use shuffle::{Chunk, Ownership, Partition, Shuffle, ShuffleOptions, ShuffleStats};
pub use topology::{Cartesian, Graph, choose_dimensions};
pub use window::{Epoch, Window};
