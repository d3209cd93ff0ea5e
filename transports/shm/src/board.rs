//! How ranks get each other's attention, and post how they ended.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, fence};
use std::time::Duration;

use rankwire_core::transport::Fate;
use rankwire_core::{Cause, CauseKind};
use rustix::thread::futex;
use rustix::time::{ClockId, clock_gettime};

use crate::LocalRank;
use crate::segment::Segment;

const RUNNING: u32 = 0;
/// It reads nothing more, but is still delivering its backlog.
const CLOSING: u32 = 1;

/// Who says that a rank has ended. The first to say so is believed.
#[derive(Clone, Copy)]
pub(crate) enum Witness<'a> {
    Itself(&'a Fate),
    Launcher(&'a Fate),
    /// Another process saw it die. There may be many, so they write no text.
    Peer,
}

const ENDED_BY_ITSELF: u32 = 2;
const ENDED_BY_LAUNCHER: u32 = 3;
const ENDED_BY_PEER: u32 = 4;

/// The time that all processes of a machine agree on.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

impl Segment {
    /// Wakes the thread of the process that `local_rank` is in.
    pub fn rouse(&self, local_rank: LocalRank) {
        let bell = &self.control(self.homes[local_rank]).bell;
        bell.fetch_add(1, SeqCst);
        // It fails only for a bad address.
        let _ = futex::wake(bell, futex::Flags::empty(), 1);
    }

    /// Sets off the rank's alarm.
    #[inline(never)]
    pub fn summon(&self, local_rank: LocalRank) {
        if self.control(local_rank).summoned.swap(1, SeqCst) == 0 {
            self.rouse(local_rank);
        }
    }

    /// Call after publishing something for the rank. Sets off its alarm if it is asleep or the news is `urgent`.
    #[inline(always)]
    pub fn ring(&self, local_rank: LocalRank, urgent: bool) {
        if !self.fenceable {
            fence(SeqCst);
        }
        if self.control(local_rank).polled.0.doorbell.ring() || urgent {
            self.wake(local_rank, urgent);
        }
    }

    /// An urgent frame goes to the thread, which acts also while the host's runtime is blocked.
    #[inline(never)]
    fn wake(&self, local_rank: LocalRank, urgent: bool) {
        if urgent || !self.wakeup_sender.try_wake(&self.control(local_rank).wakeup) {
            self.summon(local_rank);
        }
    }

    /// Makes the rank look at all its peers' words.
    pub fn notify(&self, local_rank: LocalRank, urgent: bool) {
        self.control(local_rank).polled.0.notices.fetch_add(1, Release);
        self.ring(local_rank, urgent);
    }

    /// Notifies every rank that has not ended. It takes no earlier summons on trust: a process may have died between
    /// raising the flag and making the call.
    fn notify_all(&self) {
        for local_rank in (0..self.layout.rank_count).filter(|&local_rank| !self.has_ended(local_rank)) {
            self.control(local_rank).polled.0.notices.fetch_add(1, Release);
            self.control(local_rank).summoned.store(1, SeqCst);
            self.rouse(local_rank);
        }
    }

    /// Tells `peer`, which may still be running, that `local_rank` will neither write to it nor read from it again.
    pub fn exclude_peer(&self, local_rank: LocalRank, peer: LocalRank) {
        self.pair(local_rank, peer).is_excluded.store(1, Release);
        self.notify(peer, true);
    }

    /// If so, all frames from `peer` to `local_rank` are in their ring.
    pub fn is_excluded_by(&self, local_rank: LocalRank, peer: LocalRank) -> bool {
        self.pair(peer, local_rank).is_excluded.load(Acquire) != 0
    }

    pub fn is_reading(&self, local_rank: LocalRank) -> bool {
        self.control(local_rank).state.load(Acquire) == RUNNING
    }

    /// If so, all its frames are in the rings.
    pub fn has_ended(&self, local_rank: LocalRank) -> bool {
        self.control(local_rank).state.load(Acquire) > CLOSING
    }

    pub fn ended_at(&self, local_rank: LocalRank) -> Duration {
        Duration::from_nanos(self.control(local_rank).ended_at.load(Relaxed))
    }

    /// Whether the rank was declared dead by the launcher, rather than ending by itself.
    pub fn was_cut_short(&self, local_rank: LocalRank) -> bool {
        self.control(local_rank).state.load(Acquire) == ENDED_BY_LAUNCHER
    }

    /// Notes the time as that of the rank's end, unless an earlier one is known.
    pub fn stamp(&self, local_rank: LocalRank) {
        let _ = self.control(local_rank).ended_at.compare_exchange(0, now().as_nanos() as u64, Relaxed, Relaxed);
    }

    pub fn stop_reading(&self, local_rank: LocalRank) {
        self.stamp(local_rank);
        let _ = self.control(local_rank).state.compare_exchange(RUNNING, CLOSING, AcqRel, Acquire);
        self.notify_all();
    }

    /// Posts the end of these ranks, where it has not been posted, and tells the others in any case.
    pub fn end(&self, local_ranks: impl IntoIterator<Item = LocalRank>, witness: Witness<'_>) {
        for local_rank in local_ranks.into_iter().filter(|&local_rank| !self.has_ended(local_rank)) {
            let control = self.control(local_rank);
            let (state, text) = match witness {
                Witness::Itself(fate) => (ENDED_BY_ITSELF, Some((&control.last_words[..], fate))),
                Witness::Launcher(fate) => (ENDED_BY_LAUNCHER, Some((&control.verdict[..], fate))),
                Witness::Peer => (ENDED_BY_PEER, None),
            };
            text.into_iter().for_each(|(room, fate)| write(room, fate));
            self.stamp(local_rank);
            let _ = control.state.try_update(AcqRel, Acquire, |old| (old <= CLOSING).then_some(state));
        }
        self.notify_all();
    }

    /// The fate of a rank that has ended.
    pub fn fate(&self, local_rank: LocalRank) -> Fate {
        let control = self.control(local_rank);
        let fate = match control.state.load(Acquire) {
            ENDED_BY_ITSELF => read(&control.last_words),
            ENDED_BY_LAUNCHER => read(&control.verdict),
            ENDED_BY_PEER => Some(killed("its process ended")),
            _ => None,
        };
        fate.unwrap_or_else(|| Fate::Failed(Cause::new(CauseKind::Corrupt, "the record of its end is unreadable")))
    }
}

pub(crate) fn killed(detail: impl std::fmt::Display) -> Fate {
    Fate::Failed(Cause::new(CauseKind::Killed, detail))
}

fn write(room: &[AtomicU8], fate: &Fate) {
    /// More than the encoding adds to the text.
    const OVERHEAD: usize = 16;
    let mut fate = fate.clone();
    if let Fate::Failed(Cause { detail, .. }) = &mut fate {
        let end = (0..=detail.len().min(room.len() - OVERHEAD)).rfind(|&end| detail.is_char_boundary(end));
        *detail = detail[..end.unwrap_or(0)].into();
    }
    let bytes = postcard::to_vec(&fate).unwrap_or_default();
    room.iter().zip(bytes).for_each(|(cell, byte)| cell.store(byte, Relaxed));
}

fn read(room: &[AtomicU8]) -> Option<Fate> {
    postcard::from_bytes(&room.iter().map(|cell| cell.load(Relaxed)).collect::<Vec<_>>()).ok()
}
