//! The contract between rankwire and whatever moves its bytes.
//!
//! A transport carries frames between two different, real ranks: reliably, and in order for each pair. Matching,
//! flow control, PROC_NULL, messages to oneself and collectives all happen above it.

#[allow(unsafe_code)]
mod copy;
mod frame;
mod rank_map;

use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::task::Waker;

use serde::{Deserialize, Serialize};

pub use copy::{copy_past_cache, copy_short};
pub(crate) use frame::{Class, Kind};
pub use frame::{Header, Payload};
pub use rank_map::RankMap;

pub use crate::sync::Barrier;
use crate::{Buffer, Cause, Rank};

/// Wakers to call once the endpoint's lock is released.
pub type Wakes = smallvec::SmallVec<Waker, 4>;

/// How a rank ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    /// Its body returned a result.
    Finished,
    /// Anything else.
    Failed(Cause),
}

/// The sizes in which a payload is cut for one peer.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest [`Payload::Inline`]. At least 512.
    pub inline: usize,
    /// The longest buffer asked of [`Communicator::lease`]. A longer borrowed payload travels as several.
    pub chunk: usize,
}

/// What [`Communicator::take`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    /// The frame, whose payload had this length.
    Bytes(usize),
    /// Nothing at all to deliver, from any rank.
    Nothing,
    /// Anything else. The caller goes on to [`Communicator::poll`].
    Other,
}

/// One rank's end of a transport.
///
/// Every method but `close` is called under the endpoint's lock, from any thread, and must not block.
pub trait Communicator: Send + 'static {
    /// This rank's number in the world.
    fn rank(&self) -> Rank;

    /// The number of ranks in the world.
    fn size(&self) -> usize;

    /// The payload sizes for frames to `to`.
    fn limits(&self, to: Rank) -> Limits;

    /// Called once, first. Waking `alarm` makes the endpoint call [`poll`](Self::poll) on the waking thread, so a
    /// transport's own thread may do that at any time to make progress for a rank that is busy. It takes the
    /// endpoint's lock: from inside a method, or under a lock that a method takes, push it to `wakes` instead.
    fn start(&mut self, alarm: Waker);

    /// Accepts a frame for `to`. It must arrive with no further call from this rank, so a transport that queues
    /// needs a thread to flush. Flow control above keeps the queue bounded. A frame to a rank that is gone is dropped.
    ///
    /// A frame that [is urgent](Header::is_urgent) sets off the receiver's alarm even if that is not armed.
    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, wakes: &mut Wakes);

    /// A buffer of `len` bytes, which the caller fills and passes to [`send`](Self::send).
    ///
    /// While enough is on its way to `to` already, the error holds a number that changes whenever `to` consumes some.
    /// The caller waits for that briefly, and then takes a [`spare`](Self::spare).
    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64>;

    /// Like [`lease`](Self::lease), for a receiver that is not keeping up.
    fn spare(&mut self, _to: Rank, len: usize) -> Buffer {
        Buffer::from_vec(vec![0u8; len])
    }

    /// Asks to be told when `peer` finishes. Failures are reported to every rank unasked.
    fn watch(&mut self, _peer: Rank) {}

    /// Moves on to the successor of a failed `peer`, if it was restarted, and returns whether it did. Until then no
    /// frame may pass between this rank and the successor; those that it sends are kept.
    fn revive(&mut self, _peer: Rank) -> bool {
        false
    }

    /// For each rank that has been restarted, in rank order, how many times that was when this rank moved on to it.
    fn list_restart_counts(&self) -> Vec<(Rank, u32)> {
        Vec::new()
    }

    /// Whether [`poll`](Self::poll) has something to deliver. A waiting rank calls this in a tight loop.
    fn ready(&mut self) -> bool;

    /// Delivers a bounded amount of what has arrived, favouring no peer. It should stop when `sink` breaks.
    fn poll(&mut self, sink: &mut dyn Sink);

    /// A short cut for the commonest receive. If the next frame from `from` has exactly this header, and a payload
    /// that fits, this may copy the payload to `buffer` instead of delivering it.
    fn take(&mut self, _from: Rank, _header: &Header, _buffer: &mut [u8]) -> Taken {
        Taken::Other
    }

    /// Arranges for the next arrival to set off the alarm, once. Returns false if there is something to poll already.
    fn arm(&mut self) -> bool;

    /// For a transport that needs a thread of its own to set off the alarm: nonblocking descriptors for the caller's
    /// reactor to watch instead. Each time one becomes readable, the caller discards whatever can be read from it, calls
    /// [`acknowledge_wakeup`](Self::acknowledge_wakeup), and then sets off the alarm itself.
    fn open_wakeup_descriptors(&mut self) -> Vec<OwnedFd> {
        Vec::new()
    }

    /// Says that the caller is about to set off the alarm, so the transport need not.
    fn acknowledge_wakeup(&mut self) {}

    /// Says whether that reactor is free to act. Only then may an arrival signal the descriptor in place of the alarm.
    fn set_descriptor_watched(&mut self, _is_watched: bool) {}

    /// Delivers what was sent, tells the peers how this rank ended, and drops the alarm. May block for a bounded time.
    fn close(self: Box<Self>, fate: &Fate);
}

/// Where a transport delivers. It checks frames itself: a transport need only make sure of their extent.
pub trait Sink {
    /// Takes the next frame from `from`. Breaks when the caller has what it was waiting for.
    fn frame(&mut self, from: Rank, header: &Header, payload: Payload<'_>) -> ControlFlow<()>;

    /// Reports that `rank` has ended, after the last of its frames. Repeats are ignored.
    fn gone(&mut self, rank: Rank, fate: &Fate);

    /// Moves every waiting payload out of [scarce](crate::Lease::is_scarce) memory.
    fn reclaim(&mut self);
}
