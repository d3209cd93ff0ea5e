//! MPI's model (ranks, tags, collectives) as a library that is async, safe to embed, and reports failures instead of
//! hanging.
//!
//! # Ranks
//!
//! A [`World`] runs one body on each rank. The body gets a [`Comm`], which knows its rank and reaches the others.
//!
//! ```
//! use rankwire::prelude::*;
//!
//! let totals = World::threads(4).run(|comm| async move {
//!     comm.allreduce(vec![comm.rank() as f64], Sum).await
//! })?;
//! assert_eq!(totals, vec![vec![6.0]; 4]);
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! With [`World::from_env`], the same program runs as threads, or as processes when a launcher starts it.
//!
//! # Messages
//!
//! A receive matches on the source and a [`Tag`]. Every call that names a peer also takes the null process, and then
//! does nothing, so the ends of a line need no special case.
//!
//! ```
//! use rankwire::prelude::*;
//!
//! const HALO: Tag = Tag::new(1, 0);
//!
//! let ghosts = World::threads(3).run(|comm| async move {
//!     let left = Peer::from(comm.rank().checked_sub(1));
//!     let right = Peer::from(Some(comm.rank() + 1).filter(|&rank| rank < comm.size()));
//!     let mut ghost = [-1];
//!     comm.sendrecv(&[comm.rank() as i32], right, &mut ghost, left, HALO).await?;
//!     Ok(ghost[0])
//! })?;
//! assert_eq!(ghosts, [-1, 0, 1]);
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! Payloads are slices ([`Comm::send`]), vectors that move without a copy ([`Comm::send_vec`]) and serde values
//! ([`Comm::send_value`]). Each call returns an [`Op`], which can be awaited, given a [`timeout`](Op::timeout), or
//! [waited](Op::wait) for on a plain thread.
//!
//! ```
//! use rankwire::prelude::*;
//!
//! const GREETING: Tag = Tag::new(0, 0);
//!
//! World::threads(2).run_blocking(|comm| {
//!     if comm.rank() == 0 {
//!         return comm.send_value(&String::from("hello"), 1, GREETING).wait();
//!     }
//!     let (text, status) = comm.recv_value::<String>(ANY_SOURCE, ANY_TAG).wait()?;
//!     assert_eq!((text.as_deref(), status.source), (Some("hello"), Peer::Rank(0)));
//!     Ok(())
//! })?;
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! # Topologies, windows and shuffles
//!
//! The [`Communicators`] trait makes these, and splits communicators. A grid knows each rank's neighbours.
//!
//! ```
//! use rankwire::prelude::*;
//!
//! const HALO: Tag = Tag::new(1, 0);
//!
//! let totals = World::from_env()?.run(|comm| async move {
//!     let (edge, mut ghost, residual) = ([1.0], [0.0], 0.5);
//!     let line = comm.cartesian([comm.size()], [false]).await?;
//!     let (left, right) = line.shift(0, 1);
//!     line.sendrecv(&edge, right, &mut ghost, left, HALO).await?;
//!     comm.allreduce(vec![residual], Sum).await
//! })?;
//! assert_eq!(totals[0], [0.5 * totals.len() as f64]);
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! # Failures
//!
//! When a rank fails, whatever waits for it gets an error that names it, and the run reports the first cause.
//! Or the survivors [`recover`](Communicators::recover), and go on without it.
//!
//! ```
//! use rankwire::prelude::*;
//!
//! let run = World::threads(4).run(|comm| async move {
//!     if comm.rank() == 2 {
//!         return Err(rankwire::Error::other("out of paper"));
//!     }
//!     comm.barrier().await
//! });
//! assert_eq!(run.unwrap_err().to_string(), "rank 2 returned an error: out of paper");
//! ```

#![forbid(unsafe_code)]

#[cfg(feature = "bloom")]
pub use rankwire_bloom as bloom;
#[doc(hidden)]
pub use rankwire_collectives::selection;
pub use rankwire_collectives::{
    BitAnd, BitOr, BitXor, Cartesian, Chunk, Collectives, Communicators, Epoch, Graph, Located, LogicalAnd, LogicalOr,
    LogicalXor, Max, MaxLoc, Min, MinLoc, Operator, Ownership, Partition, Product, Shuffle, ShuffleOptions,
    ShuffleStats, SparseAlltoall, Sum, ThroughF32, Window, WithId, choose_dimensions,
};
pub use rankwire_core::{
    ANY_SOURCE, ANY_TAG, Cause, CauseKind, Comm, Datatype, Element, Error, Group, Matched, Message, Op, PROC_NULL,
    Peer, Rank, Result, SendError, Snapshot, Source, Statistics, Status, Tag, TagOverflow, Topology, Wait, WaitKind,
};
#[cfg(feature = "cuda")]
pub use rankwire_gpu as gpu;
pub use rankwire_numeric::{self as numeric, bf16, f16};
#[cfg(feature = "mpi")]
pub use rankwire_runtime::MpiComm;
pub use rankwire_runtime::{
    Actor, Adapters, Call, Config, Distributed, Encoding, Inbox, Local, Monitor, Placement, RestartStrategy, Service,
    ServiceBuilder, ServiceEvent, Token, TowerService, Transport, World,
};
pub use rankwire_sim as sim;
#[cfg(feature = "bloom")]
pub use rankwire_workloads as workloads;

/// What most programs need, for a glob import.
pub mod prelude {
    pub use crate::{
        ANY_SOURCE, ANY_TAG, Adapters, Collectives, Comm, Communicators, Max, Min, Ownership, PROC_NULL, Peer, Product,
        ShuffleOptions, SparseAlltoall, Sum, Tag, World,
    };
}

/// For writing a transport, and running a [`World`] over it.
pub mod transport {
    pub use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Taken, Wakes};
    pub use rankwire_core::{Buffer, Lease};
    pub use rankwire_runtime::Connection;
}
