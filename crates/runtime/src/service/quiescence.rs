//! Finds the moment in a shutdown when no actor has anything left to do.
//!
//! An actor that finds nothing is idle for the current round. One that finishes a piece of work, and so may have sent a
//! message, begins a new round. When all of a process's actors are idle in one round, it sends a marker to every rank
//! of the others, which follows its messages and says whether it has worked since its last. If none has, all are done.

use rankwire_core::{ANY_TAG, Comm, Rank, Tag};
use tokio::sync::watch;

const MARKER_TAG: Tag = Tag::new(0, 0);

pub(super) struct QuiescenceDetector(watch::Sender<Round>);

#[derive(Default)]
struct Round {
    number: u64,
    work_count: u64,
    idle_count: usize,
    actor_count: usize,
    is_quiescent: bool,
}

impl QuiescenceDetector {
    pub fn new(actor_count: usize) -> QuiescenceDetector {
        QuiescenceDetector(watch::Sender::new(Round { actor_count, ..Round::default() }))
    }

    /// To be read before looking for work.
    pub fn get_round(&self) -> u64 {
        self.0.borrow().number
    }

    pub fn record_work(&self) {
        self.begin_round(|round| round.work_count += 1);
    }

    /// An actor has ended for good.
    pub fn leave(&self) {
        self.begin_round(|round| (round.work_count, round.actor_count) = (round.work_count + 1, round.actor_count - 1));
    }

    fn begin_round(&self, change: impl FnOnce(&mut Round)) {
        self.0.send_modify(|round| {
            (round.number, round.idle_count) = (round.number + 1, 0);
            change(round);
        });
    }

    /// Returns true at quiescence, or false when a new round begins. A caller that drops this must
    /// [`record_work`](Self::record_work).
    pub async fn wait_while_idle(&self, number: u64) -> bool {
        self.0.send_if_modified(|round| {
            round.idle_count += usize::from(round.number == number);
            round.idle_count == round.actor_count
        });
        let mut receiver = self.0.subscribe();
        let round = receiver.wait_for(|round| round.is_quiescent || round.number != number).await;
        round.is_ok_and(|round| round.is_quiescent)
    }

    /// Runs until quiescence. `comms` has a control communicator for each rank of this process.
    pub async fn run(&self, comms: &[Comm], remote_ranks: &[Rank]) {
        let (mut receiver, mut reported_count) = (self.0.subscribe(), None);
        loop {
            let idle = receiver.wait_for(|round| round.idle_count == round.actor_count).await;
            let work_count = idle.map_or(0, |round| round.work_count);
            let has_worked = reported_count.replace(work_count) != Some(work_count);
            if remote_ranks.is_empty() || !exchange_markers(comms, remote_ranks, has_worked).await {
                return self.0.send_modify(|round| round.is_quiescent = true);
            }
            self.begin_round(|_| ());
        }
    }
}

/// Returns whether any process has worked. A rank that has ended sends nothing more, so errors are ignored.
async fn exchange_markers(comms: &[Comm], remote_ranks: &[Rank], mut has_worked: bool) -> bool {
    let pairs = || comms.iter().flat_map(|comm| remote_ranks.iter().map(move |&rank| (comm, rank))).collect::<Vec<_>>();
    pairs().into_iter().for_each(|(comm, rank)| drop(comm.try_send(&[u8::from(has_worked)], rank, MARKER_TAG)));
    for (comm, rank) in pairs() {
        let mut marker = [0u8];
        drop(comm.recv(&mut marker, rank, ANY_TAG).await);
        has_worked |= marker != [0];
    }
    has_worked
}
