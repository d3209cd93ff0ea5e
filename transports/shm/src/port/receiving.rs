//! Reads the rings, and acts on the peers' requests and ends.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rankwire_core::transport::{Barrier, Fate, Sink};
use rankwire_core::{Cause, CauseKind};

use super::{Port, Standing};
use crate::LocalRank;
use crate::inbound::Inbound;
use crate::layout::request;

/// Arrivals without sleep after which senders are spared their fence. They repay the barrier that this costs.
const WATCH_AT: u32 = 256;
/// That barrier interrupts every rank that is running, so with more ranks than this the senders keep their fence.
const WATCH_UP_TO: usize = 16;

impl Port {
    #[inline]
    fn has_notices(&self) -> bool {
        self.segment.control(self.local_rank).polled.0.notices.load(Relaxed) != self.notices
    }

    #[inline(always)]
    pub(super) fn has_chores(&self) -> bool {
        self.has_notices() || self.stuck.len() | self.asking.len() != 0
    }

    #[inline]
    pub(super) fn has_work(&mut self) -> bool {
        if self.inbound.iter().any(|inbound| inbound.ring.ready()) || self.has_notices() || !self.asking.is_empty() {
            return true;
        }
        // A backlog that moves counts, so that its sender stays awake.
        let moved = !self.stuck.is_empty() && self.flush(false);
        self.attentive |= moved;
        moved
    }

    #[inline(always)]
    pub(super) fn note_sends(&mut self) {
        if std::mem::take(&mut self.sent) {
            self.inbound.iter_mut().for_each(|inbound| inbound.ring.expect_reply());
        }
    }

    #[inline(always)]
    pub(super) fn note_arrival(&mut self) {
        self.arrivals = self.arrivals.wrapping_add(1);
        if self.arrivals.is_multiple_of(WATCH_AT) && self.peers.len() <= WATCH_UP_TO {
            self.segment.control(self.local_rank).polled.0.doorbell.watch(Barrier::Processes);
        }
    }

    #[inline]
    pub(super) fn read_rings(&mut self, sink: &mut dyn Sink) -> ControlFlow<()> {
        self.note_sends();
        let count = self.inbound.len();
        for _ in 0..count {
            self.turn = if self.turn + 1 < self.inbound.len() { self.turn + 1 } else { 0 };
            if !self.inbound[self.turn].ring.ready() {
                continue;
            }
            self.note_arrival();
            match self.inbound[self.turn].deliver(&mut self.pool, self.segment.layout.slots, sink) {
                Ok(flow) => flow?,
                Err(cause) => return self.expel(cause, sink),
            }
        }
        ControlFlow::Continue(())
    }

    /// Stops listening to the peer whose turn it was, and reads the other rings.
    #[cold]
    fn expel(&mut self, cause: Cause, sink: &mut dyn Sink) -> ControlFlow<()> {
        self.report(self.inbound[self.turn].source.local_rank, &Fate::Failed(cause), sink);
        self.read_rings(sink)
    }

    fn report(&mut self, peer: LocalRank, fate: &Fate, sink: &mut dyn Sink) {
        self.inbound.retain(|inbound| inbound.source.local_rank != peer);
        self.peers[peer].unused = None;
        self.give_up(peer, Standing::Gone);
        // A corrupt peer may still be running, and no frame can reach it now.
        if matches!(fate, Fate::Failed(Cause { kind: CauseKind::Corrupt, .. })) {
            self.segment.exclude_peer(self.local_rank, peer);
        }
        sink.gone(self.ranks[peer], fate);
    }

    #[inline(never)]
    pub(super) fn poll_with_chores(&mut self, sink: &mut dyn Sink) {
        if self.has_notices() {
            self.read_notices(sink);
        }
        if !self.stuck.is_empty() {
            if self.service.get_alarm_state(self.local_rank).standing_in.swap(false, Relaxed) {
                let attentive = std::mem::take(&mut self.attentive);
                self.flush(!attentive);
            } else {
                self.attentive |= self.flush(false);
            }
        }
        let arrivals = self.arrivals;
        if self.read_rings(sink).is_break() {
            return;
        }
        // While frames are coming the rank may well receive them, which frees their chunks without a copy.
        let (segment, starved) = (&self.segment, arrivals == self.arrivals);
        self.asking.retain(|&peer| {
            let word = &segment.pair(peer, self.local_rank).request;
            match word.load(Acquire) {
                wish if wish & request::CHUNKS == 0 => {}
                wish if starved || wish & request::URGENT != 0 => {
                    sink.reclaim();
                    self.pool.holder.give_back(peer);
                }
                _ => return true,
            }
            segment.notify(peer, word.swap(0, AcqRel) & request::URGENT != 0);
            false
        });
    }

    fn read_notices(&mut self, sink: &mut dyn Sink) {
        self.notices = self.segment.control(self.local_rank).polled.0.notices.load(Acquire);
        // Looked for until no more turn up, so that an end is never reported without the one that caused it.
        let (mut ended, mut known) = (Vec::new(), usize::MAX);
        while ended.len() != known && (known == usize::MAX || !ended.is_empty()) {
            known = ended.len();
            let live = (0..self.peers.len()).filter(|&peer| self.peers[peer].standing != Standing::Gone);
            ended = live
                .filter(|&peer| self.segment.has_ended(peer) || self.segment.is_excluded_by(self.local_rank, peer))
                .collect();
        }
        for peer in 0..self.peers.len() {
            if let Some(ring) = self.peers[peer].unused.take_if(|ring| ring.ready()) {
                self.inbound.push(Inbound::new(peer, self.ranks[peer], ring));
            }
            if matches!(self.peers[peer].standing, Standing::Stranger | Standing::Reading)
                && !self.segment.is_reading(peer)
            {
                self.give_up(peer, Standing::Deaf);
            }
            let asks = self.segment.pair(peer, self.local_rank).request.load(Acquire) != 0;
            if asks && self.peers[peer].standing != Standing::Gone && !self.asking.contains(&peer) {
                self.asking.push(peer);
            }
        }
        if !ended.is_empty() {
            while self.read_rings(sink).is_break() {}
            ended.sort_by_cached_key(|&peer| self.segment.ended_at(peer));
            for peer in ended {
                // A peer that is running may still be reading our chunks.
                if self.segment.has_ended(peer) {
                    self.pool.write_off(peer);
                }
                // Exclusion comes first: if the peer counted as finished, this rank could recover without a quorum.
                let fate = match self.segment.is_excluded_by(self.local_rank, peer) {
                    true => Fate::Failed(Cause::new(CauseKind::Unreachable, "it has excluded this rank")),
                    false => self.segment.fate(peer),
                };
                self.report(peer, &fate, sink);
            }
        }
    }
}
