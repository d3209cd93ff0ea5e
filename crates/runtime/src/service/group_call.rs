//! A request to all ranks, on its caller's side: whether it runs, and what the ranks' replies add up to.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rankwire_core::{CommUsage, Error, Rank, Result, Step};
use tokio::sync::oneshot;

use super::SpinLock;
use super::permits::Permits;
use super::request::{Cancellation, SharedResponder, Slot};

/// The states of a request that no rank has begun. Any other value is its epoch's id.
const QUEUED: u64 = u64::MAX;
const SKIPPED: u64 = u64::MAX - 1;

/// The slots of this process's requests to all ranks. There is a permit for each that is free or not yet made.
pub(super) struct SlotPool {
    pub permits: Arc<Permits>,
    /// The free slots, of which the last was used last, and the key of the next new one.
    slots: SpinLock<(Vec<Slot>, u64)>,
}

impl SlotPool {
    /// `first_rank` is this process's.
    pub fn new(capacity: usize, first_rank: Rank) -> SlotPool {
        let slots = SpinLock::new((Vec::new(), (first_rank as u64) << 32));
        SlotPool { permits: Arc::new(Permits::new(capacity)), slots }
    }

    fn take_slot(&self) -> Slot {
        let (free, next_key) = &mut *self.slots.lock();
        free.pop().unwrap_or_else(|| Slot {
            key: std::mem::replace(next_key, *next_key + 1),
            generation: 0,
            use_count: 0,
        })
    }
}

/// A slot and its permit, which go back to the pool when this is dropped.
struct SlotLease {
    pool: Arc<SlotPool>,
    slot: Slot,
    is_reusable: bool,
}

impl Drop for SlotLease {
    fn drop(&mut self) {
        let generation = self.slot.generation + u64::from(!self.is_reusable);
        self.pool.slots.lock().0.push(Slot { generation, use_count: self.slot.use_count.wrapping_add(1), ..self.slot });
        self.pool.permits.release();
    }
}

/// The reply of each rank, or of rank 0 alone.
pub(super) type Replies<R> = smallvec::SmallVec<Option<R>, 1>;
pub(super) type GroupReceiver<R> = oneshot::Receiver<Step<Replies<R>>>;

pub(super) struct GroupCall<R> {
    state: AtomicU64,
    pub slot: Slot,
    cancellation: Cancellation,
    progress: SpinLock<Progress<R>>,
}

struct Progress<R> {
    unanswered_count: usize,
    replies: Replies<R>,
    /// The first error, if that may be the consequence of one that is still to come.
    secondary_error: Option<Error>,
    /// The first rank that reported a digest, and that digest.
    first_digest: Option<(Rank, u64)>,
    is_reusable: bool,
    /// `None` once the caller has been answered.
    sender: Option<oneshot::Sender<Step<Replies<R>>>>,
    /// `None` once every rank has replied.
    lease: Option<SlotLease>,
}

/// Whether a rank gets `error` when another one leaves the request early.
pub(super) fn is_secondary(error: &Error) -> bool {
    matches!(error, Error::Poisoned { .. } | Error::CommunicatorDropped { .. } | Error::CollectiveFailed { .. })
}

impl<R> GroupCall<R> {
    /// Takes a slot from `pool`, for which the caller has taken a permit. It keeps the first `reply_count` replies.
    pub fn new(pool: &Arc<SlotPool>, size: usize, reply_count: usize) -> (Arc<GroupCall<R>>, GroupReceiver<R>) {
        let ((sender, receiver), slot) = (oneshot::channel(), pool.take_slot());
        let progress = SpinLock::new(Progress {
            unanswered_count: size,
            replies: (0..reply_count).map(|_| None).collect(),
            secondary_error: None,
            first_digest: None,
            is_reusable: true,
            sender: Some(sender),
            lease: Some(SlotLease { pool: pool.clone(), slot, is_reusable: false }),
        });
        (Arc::new(GroupCall { state: QUEUED.into(), slot, cancellation: Default::default(), progress }), receiver)
    }

    /// Has the request skipped if no rank has begun it, and otherwise tells its handlers.
    pub fn cancel(&self) {
        let _ = self.state.compare_exchange(QUEUED, SKIPPED, AcqRel, Acquire);
        self.cancellation.cancel();
    }

    /// Takes the one reply of `rank`, which may leave out a value that is not kept.
    pub fn record_reply(&self, rank: Rank, mut reply: Result<Option<R>>, usage: CommUsage) {
        let mut progress = self.progress.lock();
        progress.unanswered_count -= 1;
        progress.is_reusable &= usage.is_reusable;
        if let Some(digest) = usage.digest
            && let (other, other_digest) = *progress.first_digest.get_or_insert((rank, digest))
            && other_digest != digest
        {
            let detail = "the collectives of a request to all ranks".into();
            let mismatch = Error::Mismatch { first: rank.min(other), second: rank.max(other), detail };
            progress.is_reusable = false;
            progress.secondary_error.get_or_insert(mismatch);
        }
        let mut outcome = None;
        match &mut reply {
            Ok(value) => progress.replies.get_mut(rank).into_iter().for_each(|kept| *kept = value.take()),
            Err(error) if is_secondary(error) => _ = progress.secondary_error.get_or_insert_with(|| error.clone()),
            Err(error) => outcome = Some(Err(error.clone())),
        }
        let mut lease = None;
        if progress.unanswered_count == 0 {
            lease = progress.lease.take();
            lease.iter_mut().for_each(|lease| lease.is_reusable = progress.is_reusable);
            outcome.get_or_insert_with(|| match progress.secondary_error.take() {
                Some(error) => Err(error),
                None => Ok(std::mem::take(&mut progress.replies)),
            });
        }
        let sender = progress.sender.take_if(|_| outcome.is_some());
        drop(progress);
        drop(lease);
        if let Some((sender, outcome)) = sender.zip(outcome) {
            if outcome.is_err() {
                self.cancel();
            }
            drop(sender.send(outcome.map_err(Box::new)));
        }
    }
}

impl<R: Send> SharedResponder<R> for GroupCall<R> {
    fn get_slot(&self) -> Option<Slot> {
        Some(self.slot)
    }

    fn begin(&self, epoch_id: u64, is_expired: bool) -> Option<u64> {
        let (mut state, proposal) = (self.state.load(Acquire), if is_expired { SKIPPED } else { epoch_id });
        if state == QUEUED {
            state = self.state.compare_exchange(QUEUED, proposal, AcqRel, Acquire).err().unwrap_or(proposal);
        }
        (state != SKIPPED).then_some(state)
    }

    fn respond(&self, rank: Rank, reply: Result<R>, usage: CommUsage) {
        self.record_reply(rank, reply.map(Some), usage);
    }

    fn get_cancellation(&self) -> &Cancellation {
        &self.cancellation
    }
}
