//! How calls name the other side, and what a receive reports.

use crate::{Datatype, Element, Tag};

/// A rank's number in its communicator, in `0..size`.
pub type Rank = usize;

/// The other side of a call: a rank, or the null process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    /// A real rank.
    Rank(Rank),
    /// The null process. Every call that names it succeeds at once and moves nothing.
    Null,
}

/// Whom a receive or a probe accepts a message from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// That peer only.
    Peer(Peer),
    /// Any rank of the communicator.
    Any,
}

/// The null process, under MPI's name.
pub const PROC_NULL: Peer = Peer::Null;
/// Matches a message from any rank.
pub const ANY_SOURCE: Source = Source::Any;
/// Matches a message with any tag.
pub const ANY_TAG: Option<Tag> = None;

impl Peer {
    /// The rank, unless this is the null process.
    #[inline]
    pub const fn rank(self) -> Option<Rank> {
        match self {
            Peer::Rank(rank) => Some(rank),
            Peer::Null => None,
        }
    }
}

impl From<Rank> for Peer {
    #[inline]
    fn from(rank: Rank) -> Peer {
        Peer::Rank(rank)
    }
}

/// `None` is the null process, so that `rank.checked_sub(1)` names a neighbour.
impl From<Option<Rank>> for Peer {
    #[inline]
    fn from(rank: Option<Rank>) -> Peer {
        rank.map_or(Peer::Null, Peer::Rank)
    }
}

impl<P: Into<Peer>> From<P> for Source {
    #[inline]
    fn from(peer: P) -> Source {
        Source::Peer(peer.into())
    }
}

/// What a receive or a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// The sender.
    pub source: Peer,
    /// The message's tag; `None` ("any") from the null process.
    pub tag: Option<Tag>,
    /// The number of elements. For a serde value, the length of its encoding.
    pub count: usize,
    pub(crate) datatype: Datatype,
}

impl Status {
    /// The status of a receive from the null process.
    pub const NULL: Status = Status { source: Peer::Null, tag: ANY_TAG, count: 0, datatype: u8::DATATYPE };

    /// Whether the message's elements are `T`s.
    pub fn holds<T: Element>(&self) -> bool {
        self.datatype == T::DATATYPE
    }
}
