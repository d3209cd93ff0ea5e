//! Everything that can go wrong.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Datatype, Rank, Tag, TagOverflow};

/// The result of a rankwire call, and of a rank's body.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The result of a part of a collective. It fits a register, where moving a whole [`Error`] from one future to the next
/// would stall for longer than a short message takes.
pub type Step<T = ()> = Result<T, Box<Error>>;

/// An error from rankwire. Failed and finished ranks are named by their number in the world.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A call named a rank that the communicator does not have.
    #[error("there is no rank {rank} in a communicator of size {size}")]
    InvalidRank { rank: Rank, size: usize },
    /// A tag or an operation id did not fit.
    #[error(transparent)]
    Tag(#[from] TagOverflow),
    /// The matching message has another element type. It stays in the mailbox.
    #[error("the message from rank {rank} with {tag} holds {sent}, not {expected}; it is still in the mailbox")]
    TypeMismatch { rank: Rank, tag: Tag, sent: Datatype, expected: Datatype },
    /// The matching message does not fit the buffer. It stays in the mailbox.
    #[error(
        "the message from rank {rank} with {tag} has {count} elements but the buffer holds {capacity}; \
         it is still in the mailbox"
    )]
    BufferTooSmall { rank: Rank, tag: Tag, count: usize, capacity: usize },
    /// A rank that the call depends on has failed.
    #[error("rank {rank} {cause}")]
    RankFailed { rank: Rank, cause: Cause },
    /// A rank that the call depends on has returned, and its messages are used up.
    #[error("rank {rank} has finished, so it will neither send nor receive again")]
    RankFinished { rank: Rank },
    /// A rank that the call waits for has dropped the communicator, and its messages are used up.
    #[error("rank {rank} has dropped the communicator, so it will neither send nor receive on it again")]
    CommunicatorDropped { rank: Rank },
    /// A wildcard receive has nobody left to hear from.
    #[error("every other rank of the communicator has ended or dropped it, and none left a matching message")]
    NoSenders,
    /// Two ranks called different collectives at the same point. The communicator is poisoned.
    #[error("ranks {first} and {second} disagree on {detail}")]
    Mismatch { first: Rank, second: Rank, detail: Arc<str> },
    /// A collective with an operation id was cancelled or failed on another rank. The communicator is still usable.
    #[error("the collective with id {id} has failed: rank {rank} {reason}")]
    CollectiveFailed { id: i32, rank: Rank, reason: Arc<str> },
    /// The communicator can no longer be used.
    #[error("the communicator is poisoned: rank {rank} {reason}")]
    Poisoned { rank: Rank, reason: Arc<str> },
    /// A recovery left this rank out. It must not go on as if it were the job.
    #[error("this rank cannot go on after the failure: {reason}")]
    Excluded { reason: Arc<str> },
    /// Another collective with this operation id has not returned yet.
    #[error("operation id {id} belongs to a collective that has not returned yet")]
    IdInUse { id: i32 },
    /// The time given to [`Op::timeout`](crate::Op::timeout), or a request's deadline, ran out.
    #[error("the operation timed out")]
    Timeout,
    /// The sender cancelled a message after a matched probe had claimed it.
    #[error("rank {rank} cancelled the message that was probed")]
    Withdrawn { rank: Rank },
    /// The call came after the rank's body had ended.
    #[error("this rank has ended, so its communicators are closed")]
    Closed,
    /// The request came after a shutdown had begun.
    #[error("the world is shutting down, and takes no more requests")]
    ShuttingDown,
    /// A service's queue had no room for a request that was not to wait. A request to all ranks names none.
    #[error("the queue for {} is full: it holds {capacity} requests", rank.map_or("all ranks".into(), |rank| format!("rank {rank}")))]
    QueueFull { rank: Option<Rank>, capacity: usize },
    /// Ranks had to be stopped at the deadline of a shutdown. The snapshot is from that moment.
    #[error("ranks were still running {deadline:?} after the shutdown began, and were stopped\n{snapshot}")]
    Overdue { deadline: std::time::Duration, snapshot: Arc<crate::Snapshot> },
    /// A message was received, but its serde value could not be decoded. `bytes` is the whole message. A collective's has
    /// no tag.
    #[error("cannot decode the {type_name} from rank {rank}: {problem}; the error holds its {} bytes", bytes.len())]
    Decoding { rank: Rank, tag: Option<Tag>, type_name: &'static str, problem: Arc<str>, bytes: Arc<[u8]> },
    /// A serde value could not be encoded, or is not of the type that was asked for.
    #[error("{0}")]
    Encoding(Arc<str>),
    /// An argument makes no sense, for the reason given.
    #[error("{0}")]
    InvalidArgument(Arc<str>),
    /// A setting has a value that cannot be used.
    #[error("bad value for {setting}: {problem}")]
    Config { setting: Arc<str>, problem: Arc<str> },
    /// A transport is missing or could not start.
    #[error("{0}")]
    Transport(Arc<str>),
    /// An error of the program's own, or of the operating system.
    #[error(transparent)]
    Other(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps any error or message, so that a rank's body can return it.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        Error::Other(error.into().into())
    }

    /// An [`Error::InvalidArgument`] with this text.
    pub fn invalid(problem: impl fmt::Display) -> Error {
        Error::InvalidArgument(problem.to_string().into())
    }

    /// A mismatch whose detail is still being asked for. It never reaches the program.
    pub(crate) fn unexplained_mismatch(rank: Rank, other: Rank) -> Error {
        Error::Mismatch { first: rank.min(other), second: rank.max(other), detail: "".into() }
    }

    pub(crate) fn is_unexplained_mismatch(&self) -> bool {
        matches!(self, Error::Mismatch { detail, .. } if detail.is_empty())
    }

    /// An [`Error::Config`] for this setting.
    pub fn config(setting: &str, problem: impl fmt::Display) -> Error {
        Error::Config { setting: setting.into(), problem: problem.to_string().into() }
    }

    /// An [`Error::Transport`] with this text.
    pub fn transport(problem: impl fmt::Display) -> Error {
        Error::Transport(problem.to_string().into())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Error::other(error)
    }
}

impl From<Box<dyn std::error::Error + Send + Sync>> for Error {
    fn from(error: Box<dyn std::error::Error + Send + Sync>) -> Error {
        Error::other(error)
    }
}

/// Why a rank failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The sort of failure.
    pub kind: CauseKind,
    /// The panic's message, the error's text, the signal's name, and so on.
    pub detail: Arc<str>,
}

/// The ways in which a rank can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CauseKind {
    /// Its body panicked.
    Panicked,
    /// Its body returned an error.
    Errored,
    /// Its process died, or the host program stopped it.
    Killed,
    /// It cannot be reached, but may still be running.
    Unreachable,
    /// It sent something that is not a valid frame, and may still be running.
    Corrupt,
}

impl Cause {
    /// A cause of this kind.
    pub fn new(kind: CauseKind, detail: impl fmt::Display) -> Cause {
        Cause { kind, detail: detail.to_string().into() }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            CauseKind::Panicked => "panicked",
            CauseKind::Errored => "returned an error",
            CauseKind::Killed => "was killed",
            CauseKind::Unreachable => "is unreachable",
            CauseKind::Corrupt => "sent a corrupt frame",
        };
        write!(f, "{what}: {}", self.detail)
    }
}

impl From<Box<Error>> for Error {
    fn from(error: Box<Error>) -> Error {
        *error
    }
}
