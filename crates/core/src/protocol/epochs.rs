//! The world's epochs. A restart begins a new one, in which the world's collectives start afresh and it has no poison.
//!
//! The world's collectives and poison go under the id of its epoch, and its point-to-point messages always under
//! [`WORLD_ID`]. Ranks that have acknowledged the same restarts have the same id, and each
//! restart makes it greater. So frames of a later epoch wait, and those of an earlier one are discarded.

use std::sync::atomic::Ordering::Relaxed;

use super::Protocol;
use super::communicators::Poison;
use super::context::{Context, WORLD_ID};
use super::queue::Key;
use crate::transport::Class;
use crate::{Cause, Error, Rank, Result, stable_hash};

pub(super) struct Epoch {
    id: u64,
    /// The failure that ended the previous one.
    last_failure: Option<(Rank, Cause)>,
}

impl Epoch {
    pub fn new(id: u64) -> Epoch {
        Epoch { id, last_failure: None }
    }
}

/// The id of the epoch in which these ranks have been restarted this many times.
pub(crate) fn compute_epoch_id(restart_counts: &[(Rank, u32)]) -> u64 {
    let restarted = restart_counts.iter().filter(|(_, count)| *count > 0);
    let (total, hash) = restarted.fold((0, 0), |(total, hash), &(rank, count)| {
        (total + u64::from(count), stable_hash(&[hash, rank as u64, count.into()]))
    });
    total << 24 | hash >> 40
}

impl Protocol {
    /// Whether `id` is that of an epoch which has ended. Every derived communicator's is greater than any epoch's.
    #[inline]
    pub fn is_past_epoch(&self, id: u64) -> bool {
        id < self.epoch.id
    }

    /// Whether this address or pattern belongs to a collective of an epoch which has ended.
    #[inline]
    pub fn is_stale(&self, key: &Key) -> bool {
        self.is_past_epoch(key.context) && key.class != Class::USER
    }

    /// Whether a message may have been sent in an epoch that has no poison, and that this rank has yet to begin.
    pub(super) fn may_be_of_later_epoch(&self, key: &Key) -> bool {
        self.is_in_service && key.context == WORLD_ID && key.class == Class::USER
    }

    /// Checks that a receive with this pattern can still be matched.
    #[inline]
    pub fn check_epoch(&self, key: &Key) -> Result<()> {
        match &self.epoch.last_failure {
            Some((rank, cause)) if self.is_stale(key) => Err(Error::RankFailed { rank: *rank, cause: cause.clone() }),
            _ => Ok(()),
        }
    }

    /// For a rank that is itself a successor: its epoch began because `rank` failed with `cause`.
    pub fn set_last_failure(&mut self, rank: Rank, cause: Cause) {
        self.epoch.last_failure = Some((rank, cause));
    }

    /// Why a request of another epoch has no collectives on this rank.
    pub fn get_expiry_poison(&self) -> Poison {
        match &self.epoch.last_failure {
            Some((rank, cause)) => Poison::Restarted(*rank as u32, cause.clone()),
            None => Poison::By(self.rank, "has not seen the restart that preceded the request".into()),
        }
    }

    /// Begins the epoch `id`, in which `rank` names the successor of one that failed with `cause`.
    pub fn begin_epoch(&mut self, world: &Context, id: u64, rank: Rank, cause: Cause) {
        let previous_id = std::mem::replace(&mut self.epoch, Epoch { id, last_failure: Some((rank, cause)) }).id;
        world.epoch_id.store(id, Relaxed);
        world.order_index.store(usize::MAX, Relaxed);
        world.unpaced_cost.store(0, Relaxed);
        self.communicators.remove_poison_before(id);
        self.ordered_calls.remove_orders_before(id);
        self.named_calls.remove_calls_before(id);
        self.mismatches.remove_mismatches_before(id);
        self.drop_checks(|key| key.context < id);
        self.stop_named(previous_id);
        let stale = self.messages.queued().filter(|(_, key, _)| self.is_stale(key));
        self.discard_messages(stale.map(|(message, ..)| message).collect());
        self.update_has_errors();
        self.notify_all();
    }
}
