//! What the ranks of a world share: their inboxes, and who has ended.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rankwire_core::Rank;
use rankwire_core::transport::Fate;

use crate::inbox::{Batch, Content, Inbox, Incarnation, Sender};

/// How many lanes may lead to one rank, which has to poll them all.
const MAX_LANES: usize = 16;
/// The most failures that one poll reports. When thousands of ranks fail in turn, each needs only the first.
const FAILURES: usize = 16;

pub(crate) struct Roster {
    members: Box<[Member]>,
    /// Every rank reads this list for itself, so a failure costs no memory for each survivor until it looks. It
    /// holds the latest failure of each rank, by number.
    failures: Mutex<BTreeMap<usize, Failure>>,
    failed: AtomicUsize,
}

struct Failure {
    who: Sender,
    fate: Fate,
    restarted: bool,
}

#[derive(Default)]
struct Member {
    inbox: Inbox,
    lanes: AtomicUsize,
    life: Mutex<Life>,
}

#[derive(Default)]
struct Life {
    incarnation: Incarnation,
    fate: Option<Fate>,
    watchers: Vec<Sender>,
    /// If it fails, another follows.
    restarts: bool,
    /// The number of its predecessor's failure.
    previous: Option<usize>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Roster {
    pub fn new(size: usize) -> Roster {
        let members = (0..size).map(|_| Member::default()).collect();
        Roster { members, failures: Mutex::default(), failed: AtomicUsize::new(0) }
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn inbox(&self, rank: Rank) -> &Inbox {
        &self.members[rank].inbox
    }

    /// Whether one more lane may lead to `rank`.
    pub fn claim_lane(&self, rank: Rank) -> bool {
        self.members[rank].lanes.fetch_add(1, Relaxed) < MAX_LANES
    }

    /// Gives back the claims of lanes that are gone.
    pub fn set_lanes(&self, rank: Rank, lanes: usize) {
        self.members[rank].lanes.store(lanes, Relaxed);
    }

    /// How many ranks have failed. All that they sent is in the inboxes and lanes already.
    #[inline]
    pub fn failed(&self) -> usize {
        self.failed.load(Acquire)
    }

    /// Adds some of the failures with these numbers to `batch`. Returns the number to go on from.
    #[cold]
    pub fn report_failures(&self, numbers: Range<usize>, batch: &mut Batch) -> usize {
        let failures = lock(&self.failures);
        let mut unseen = failures.range(numbers.clone());
        unseen.by_ref().take(FAILURES).for_each(|(_, it)| batch.push(it.who, Content::Gone(it.fate.clone())));
        unseen.next().map_or(numbers.end, |(&number, _)| number)
    }

    /// The current incarnation of each rank that has been restarted.
    pub fn incarnations(&self) -> BTreeMap<Rank, Incarnation> {
        let current = |it: &Failure| (it.who.rank(), it.who.incarnation + Incarnation::from(it.restarted));
        lock(&self.failures).values().map(current).collect()
    }

    /// The current incarnation of `rank`, unless that has failed for good.
    pub fn latest(&self, rank: Rank) -> Option<Incarnation> {
        let life = lock(&self.members[rank].life);
        (!matches!(life.fate, Some(Fate::Failed(_)))).then_some(life.incarnation)
    }

    pub fn plan_restart(&self, rank: Rank) {
        lock(&self.members[rank].life).restarts = true;
    }

    /// Has `watcher` told of `rank`'s end by an event, which is posted now if that has come.
    pub fn watch(&self, watcher: Sender, rank: Rank) {
        let mut life = lock(&self.members[rank].life);
        if let Some(fate) = life.fate.clone() {
            // The watcher is awake and holds its own lock, so its doorbell is left alone.
            let news = |batch: &mut Batch| batch.push(Sender::new(rank, life.incarnation), Content::Gone(fate));
            return self.inbox(watcher.rank()).post_quietly(watcher.incarnation, news);
        }
        if watcher.incarnation > 0 {
            life.watchers.retain(|earlier| earlier.rank() != watcher.rank());
        }
        life.watchers.push(watcher);
    }

    pub fn end(&self, rank: Rank, fate: &Fate) {
        self.inbox(rank).close();
        self.set_lanes(rank, 0);
        // Held until the failure is listed, so that whoever reads of it there finds the successor here.
        let mut life = lock(&self.members[rank].life);
        let (who, failed) = (Sender::new(rank, life.incarnation), matches!(fate, Fate::Failed(_)));
        let restarted = std::mem::take(&mut life.restarts) && failed;
        if failed {
            let (mut failures, number) = (lock(&self.failures), self.failed.load(Relaxed));
            life.previous.replace(number).map(|previous| failures.remove(&previous));
            failures.insert(number, Failure { who, fate: fate.clone(), restarted });
            self.failed.store(number + 1, Release);
        }
        if restarted {
            life.incarnation += 1
        } else {
            life.fate = Some(fate.clone())
        }
        let watchers = std::mem::take(&mut life.watchers);
        drop(life);
        for watcher in watchers {
            let news = |batch: &mut Batch| batch.push(who, Content::Gone(fate.clone()));
            self.inbox(watcher.rank())
                .post(watcher.incarnation, true, news)
                .into_iter()
                .for_each(std::task::Waker::wake);
        }
        if failed {
            // Each incarnation has a new budget, so even a rank that never looks must drop what the earlier ones sent.
            let asleep = self.members.iter().filter(|member| member.inbox.doorbell().ring() || restarted);
            asleep.filter_map(|member| member.inbox.alarm()).for_each(std::task::Waker::wake);
        }
    }
}
