//! The transport-independent part of rankwire: its types, its protocol, and the progress layer that runs the protocol.
//!
//! Programs depend on the `rankwire` crate, which re-exports what they need from here. A transport implements
//! [`transport::Communicator`]; a runtime wraps one in an [`Endpoint`] for each rank; collectives are written over
//! [`Exchange`]. This crate does no I/O.
//!
//! Modules import in one direction: `types`, `sync`, `transport`, `protocol`, `progress`, `comm`, `life`.

#![deny(unsafe_code)]

mod comm;
pub mod life;
mod progress;
mod protocol;
mod settings;
mod spin;
#[allow(unsafe_code)]
mod sync;
mod topology;
pub mod transport;
mod types;

pub use comm::{
    Comm, Exchange, Import, Matched, Message, Op, OwnedExchange, Recv, RecvVec, Request, SendError, SendSlice, SendVec,
};
#[doc(hidden)]
pub use comm::{CommUsage, EncodedValue, decode_value, encode_value};
pub use progress::Endpoint;
pub use settings::{Clock, CollectiveCheck, RequestSource, Settings, Sleep};
pub use spin::{Spin, SpinTimeout};
#[doc(hidden)]
pub use sync::get_thread_id;
pub use topology::{CacheSizes, Cpu, Level, ProcessLayout, Topology};
pub use types::buffer::{Buffer, Lease};
pub use types::element::{Datatype, Element, stable_hash};
pub use types::error::{Cause, CauseKind, Error, Result, Step};
pub use types::external::{ExternalBody, ExternalPayload, ExternalTarget, ImportCache, ImportProgress, Reference};
pub use types::group::Group;
pub use types::peer::{ANY_SOURCE, ANY_TAG, PROC_NULL, Peer, Rank, Source, Status};
pub use types::signature::{Operation, OperatorId, Signature};
pub use types::snapshot::{Snapshot, Wait, WaitKind};
pub use types::split_vec::SplitVec;
pub use types::statistics::Statistics;
pub use types::tag::{Tag, TagOverflow};
