//! Ranks that have ended, and ranks that have failed and been started again.
//!
//! To this rank a peer stays failed until the program acknowledges that. The transport keeps the incarnations apart
//! until then; here, whatever was waiting for the old one is ended before the new one is admitted.

use rustc_hash::FxHashMap;

use super::context::{Context, WORLD_ID};
use super::message::Stage;
use super::{PeerState, Protocol};
use crate::transport::{Class, Fate, Kind};
use crate::{Cause, CauseKind, Error, Rank, Result};

#[derive(Default)]
pub(crate) struct Membership {
    /// Failed world ranks, in the order that we heard of them.
    pub failures: Vec<Failure>,
    /// The last other rank whose failure or poison was returned as an error, unless the program has recovered since.
    pub blamed: Option<Rank>,
    /// How many failures there have been, with those that have left the list because the rank was restarted.
    failure_count: usize,
    /// The peers whose successors this rank has admitted, and why the last predecessor failed.
    restarted: FxHashMap<u32, Cause>,
    /// This rank has ended.
    is_closed: bool,
}

pub(crate) struct Failure {
    /// How many came before it.
    pub number: usize,
    pub rank: Rank,
    pub cause: Cause,
    /// The program has said that it knows.
    pub is_acknowledged: bool,
}

impl Membership {
    pub(super) fn has_errors(&self) -> bool {
        self.is_closed || !self.failures.is_empty()
    }

    /// The failures from this number on.
    pub fn get_failures_since(&self, number: usize) -> &[Failure] {
        &self.failures[self.failures.partition_point(|failure| failure.number < number)..]
    }
}

impl Protocol {
    /// Checks that a call of this class may start, or go on, on the communicator.
    #[inline]
    pub fn check_usable(&mut self, context: &Context, class: Class) -> Result<()> {
        if self.has_errors { self.find_error(context, class) } else { Ok(()) }
    }

    #[cold]
    fn find_error(&mut self, context: &Context, class: Class) -> Result<()> {
        if self.membership.is_closed {
            return Err(Error::Closed);
        }
        let poison = self.report_poison(context);
        // A failure is the likely cause of the poison, and the more useful thing to report.
        if class.is_collective() || poison.is_some() {
            self.check_no_member_failed(context, 0)?;
        }
        if let Some(Error::Poisoned { rank, .. }) = poison
            && rank != self.rank as Rank
        {
            self.membership.blamed = Some(rank);
        }
        poison.map_or(Ok(()), Err)
    }

    /// Considers the failures from the number `first` on.
    pub fn check_no_member_failed(&mut self, context: &Context, first: usize) -> Result<()> {
        let mut failures = self.membership.get_failures_since(first).iter();
        match failures.find(|failure| context.group.rank_of(failure.rank).is_some()) {
            Some(Failure { rank, cause, .. }) => Err(self.blame(*rank, cause.clone())),
            None => Ok(()),
        }
    }

    fn blame(&mut self, rank: Rank, cause: Cause) -> Error {
        self.membership.blamed = Some(rank);
        Error::RankFailed { rank, cause }
    }

    /// The error for using a peer that has ended.
    pub fn get_ended_error(&mut self, peer: u32) -> Error {
        match self.peer(peer).fate.as_deref().cloned() {
            Some(Fate::Failed(cause)) => self.blame(peer as Rank, cause),
            _ => Error::RankFinished { rank: peer as Rank },
        }
    }

    /// The error for an operation that was meant for the predecessor of `peer`, if it has one.
    pub fn get_predecessor_error(&self, peer: u32) -> Option<Error> {
        Some(Error::RankFailed { rank: peer as Rank, cause: self.membership.restarted.get(&peer)?.clone() })
    }

    pub fn has_ended(&mut self, peer: u32) -> bool {
        self.peer(peer).fate.is_some()
    }

    pub(super) fn remove_peer(&mut self, rank: u32, fate: &Fate) {
        if self.has_ended(rank) || rank == self.rank {
            return;
        }
        let peer = self.peer(rank);
        (peer.limits, peer.fate) = (None, Some(Box::new(fate.clone())));
        if let Fate::Failed(cause) = fate {
            let (number, cause) = (self.membership.failure_count, cause.clone());
            self.membership.failures.push(Failure { number, rank: rank as Rank, cause, is_acknowledged: false });
            self.membership.failure_count += 1;
            self.has_errors = true;
        }
        let incomplete: Vec<_> = self.matching.transfers.keys().filter(|key| key.0 == rank).copied().collect();
        incomplete.into_iter().for_each(|(_, transfer)| self.end_transfer(rank, transfer));
        self.drop_checks(|key| key.source == rank);
        self.end_exports_to(rank, fate);
        self.end_investigations(|peer| peer == rank);
        self.refund(rank, usize::MAX);
        self.notify_all();
    }

    /// Stops hearing from a rank that may still be running, and makes that mutual.
    pub fn exclude_peer(&mut self, rank: u32) {
        // Only a corrupt rank has been given up without the transport's knowledge.
        let fate = self.peer(rank).fate.as_deref();
        if fate.is_none_or(|fate| matches!(fate, Fate::Failed(cause) if cause.kind == CauseKind::Corrupt)) {
            self.queue_notice(rank, Kind::EXCLUDE, WORLD_ID);
        }
        let cause = Cause::new(CauseKind::Unreachable, "the survivors of a failure excluded it");
        self.remove_peer(rank, &Fate::Failed(cause));
    }

    /// Lets `peer` name the successor of a rank that failed with `cause`.
    pub fn admit_successor(&mut self, peer: u32, cause: Cause) {
        self.orphan_sends(peer);
        *self.peer(peer) = PeerState::default();
        self.poison_communicators_of(peer, &cause);
        self.membership.restarted.insert(peer, cause);
        let orphaned = self.receives.queued().filter(|(_, key, _)| key.source == peer);
        for receive in orphaned.map(|(receive, ..)| receive).collect::<Vec<_>>() {
            self.receives.dequeue(receive);
            self.receives[receive].stage = Stage::Withdrawn(peer);
            self.notify_receive(receive);
        }
    }

    /// Ends this rank: every operation fails from now on.
    pub fn close(&mut self) {
        (self.membership.is_closed, self.has_errors) = (true, true);
        self.notify_all();
        self.discard_messages(self.messages.queued().map(|(id, ..)| id).collect());
        self.reclaim();
        self.end_exports();
    }
}
