//! What the processes of a service send each other: a serde header, and after it a request or a reply.

use std::sync::Arc;
use std::time::Duration;

use rankwire_core::{Cause, CommUsage, Datatype, Error, Rank, Result, decode_value, encode_value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::request::Slot;

/// The default for a [`ServiceBuilder`](super::ServiceBuilder): a handle reaches the ranks of its own process.
#[derive(Clone, Copy, Debug)]
pub struct Local;

/// After [`ServiceBuilder::distributed`](super::ServiceBuilder::distributed): a handle reaches every rank.
#[derive(Clone, Copy, Debug)]
pub struct Distributed;

/// The requests `Q` and replies `R` that a service can have: any if it is [`Local`], and serde values if it is
/// [`Distributed`].
pub trait Encoding<Q, R> {
    #[doc(hidden)]
    fn get_codec() -> Option<Codec<Q, R>>;
}

impl<Q, R> Encoding<Q, R> for Local {
    fn get_codec() -> Option<Codec<Q, R>> {
        None
    }
}

impl<Q: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned> Encoding<Q, R> for Distributed {
    fn get_codec() -> Option<Codec<Q, R>> {
        Some(Codec {
            datatype: Datatype::of_value::<(Q, R)>().code(),
            type_name: std::any::type_name::<(Q, R)>(),
            encode_request: encode_value,
            decode_request: |bytes, rank| decode_value(bytes, rank, None),
            encode_reply: encode_value,
            decode_reply: |bytes, rank| decode_value(bytes, rank, None),
        })
    }
}

/// The serde functions of a service's types, for code that has no serde bounds.
#[doc(hidden)]
pub struct Codec<Q, R> {
    pub(super) datatype: u64,
    pub(super) type_name: &'static str,
    pub(super) encode_request: fn(&Q, &mut Vec<u8>) -> Result<()>,
    pub(super) decode_request: fn(&[u8], Rank) -> Result<Q>,
    pub(super) encode_reply: fn(&R, &mut Vec<u8>) -> Result<()>,
    pub(super) decode_reply: fn(&[u8], Rank) -> Result<R>,
}

impl<Q, R> Clone for Codec<Q, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Q, R> Copy for Codec<Q, R> {}

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Request(RequestHeader),
    /// With `is_final`, the request was to all ranks and reaches no other.
    Reply {
        id: u64,
        error: Option<RemoteError>,
        has_value: bool,
        usage: CommUsage,
        is_final: bool,
    },
    /// The caller of this request has stopped waiting. Rank 0 forwards that for a request to all ranks.
    Cancel {
        origin: Rank,
        id: u64,
        is_group: bool,
    },
    /// The sender's service is not distributed.
    NotDistributed,
    /// The sender has begun to take requests.
    Ready,
    /// Whether the sender's program only waits for the service to end.
    Passive(bool),
    /// The sender sends no further request.
    Closed,
    Shutdown {
        deadline: Duration,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RequestHeader {
    /// The rank that the reply goes to, and its number for the request.
    pub origin: Rank,
    pub id: u64,
    /// How many times `origin` has been restarted.
    pub restart_count: u32,
    /// For a request that rank 0 has forwarded, the epoch that it began in.
    pub epoch_id: u64,
    pub kind: RemoteKind,
    /// The time left, since machines' clocks differ.
    pub timeout: Option<Duration>,
    pub datatype: u64,
    /// For a request to all ranks: each rank that it could reach before an earlier request from `origin` does, its
    /// restart count, and how many requests `origin` has sent to that incarnation alone.
    pub predecessors: Vec<(Rank, u32, u64)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum RemoteKind {
    Send,
    Call,
    /// To all ranks, of which the first `reply_count` send their values. It goes to rank 0, which puts it in order and
    /// forwards it to the others as it begins it.
    Group {
        slot: Slot,
        reply_count: usize,
    },
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("a frame has no part that fails to encode")
    }

    /// Returns the header and what follows it.
    pub fn decode(bytes: &[u8]) -> Option<(Frame, &[u8])> {
        postcard::take_from_bytes(bytes).ok()
    }
}

/// The errors that a caller may act on keep their variants. Any other keeps its text.
#[derive(Serialize, Deserialize)]
pub(super) enum RemoteError {
    RankFailed(Rank, Cause),
    RankFinished(Rank),
    Mismatch(Rank, Rank, Arc<str>),
    Poisoned(Rank, Arc<str>),
    CommunicatorDropped(Rank),
    CollectiveFailed(i32, Rank, Arc<str>),
    InvalidArgument(Arc<str>),
    Timeout,
    ShuttingDown,
    Other(String),
}

impl From<Error> for RemoteError {
    fn from(error: Error) -> RemoteError {
        match error {
            Error::RankFailed { rank, cause } => RemoteError::RankFailed(rank, cause),
            Error::RankFinished { rank } => RemoteError::RankFinished(rank),
            Error::Mismatch { first, second, detail } => RemoteError::Mismatch(first, second, detail),
            Error::Poisoned { rank, reason } => RemoteError::Poisoned(rank, reason),
            Error::CommunicatorDropped { rank } => RemoteError::CommunicatorDropped(rank),
            Error::CollectiveFailed { id, rank, reason } => RemoteError::CollectiveFailed(id, rank, reason),
            Error::InvalidArgument(problem) => RemoteError::InvalidArgument(problem),
            Error::Timeout => RemoteError::Timeout,
            Error::ShuttingDown => RemoteError::ShuttingDown,
            error => RemoteError::Other(error.to_string()),
        }
    }
}

impl From<RemoteError> for Error {
    fn from(error: RemoteError) -> Error {
        match error {
            RemoteError::RankFailed(rank, cause) => Error::RankFailed { rank, cause },
            RemoteError::RankFinished(rank) => Error::RankFinished { rank },
            RemoteError::Mismatch(first, second, detail) => Error::Mismatch { first, second, detail },
            RemoteError::Poisoned(rank, reason) => Error::Poisoned { rank, reason },
            RemoteError::CommunicatorDropped(rank) => Error::CommunicatorDropped { rank },
            RemoteError::CollectiveFailed(id, rank, reason) => Error::CollectiveFailed { id, rank, reason },
            RemoteError::InvalidArgument(problem) => Error::InvalidArgument(problem),
            RemoteError::Timeout => Error::Timeout,
            RemoteError::ShuttingDown => Error::ShuttingDown,
            RemoteError::Other(text) => Error::other(text),
        }
    }
}
