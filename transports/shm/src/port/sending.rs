//! Backlogs, from the first frame that does not fit to the rank's end.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::{Parker, Unparker};
use rankwire_core::transport::{Fate, Header, Payload};

use super::{Port, Standing};
use crate::board::Witness;
use crate::layout::request;
use crate::{LocalRank, lock};

/// A flood looks for room after this many frames, since each look takes a cache line from the receiver.
const RETRY: usize = 64;
/// A vector of up to this many bytes is copied into the ring and dropped. Every ring takes that much.
const SHORT_VECTOR: usize = 512;
/// How long a rank that has failed waits for a peer to take any of its backlog. The others are waiting for the news.
const FAILED_PATIENCE: Duration = Duration::from_millis(500);

impl Port {
    #[inline(never)]
    pub(super) fn send_slowly(&mut self, to: LocalRank, header: &Header, mut payload: Payload<'_>) {
        let peer = &mut self.peers[to];
        if matches!(peer.standing, Standing::Deaf | Standing::Gone) {
            return;
        }
        if let Payload::Owned(buffer) = &mut payload
            && peer.outbound.push_leased(header, buffer, &mut self.pool)
        {
            return self.published(to, header.is_urgent());
        }
        if payload.bytes().len() <= SHORT_VECTOR && peer.outbound.push_bytes(header, payload.bytes()) {
            return self.published(to, header.is_urgent());
        }
        peer.outbound.queue(header, payload);
        let backlog = peer.outbound.backlog();
        if backlog == 1 {
            self.stuck.push(to);
            self.flush(false);
        } else if backlog.is_multiple_of(RETRY) || header.is_urgent() {
            self.attentive |= self.flush(false);
        }
    }

    fn published(&mut self, to: LocalRank, urgent: bool) {
        if self.peers[to].standing == Standing::Stranger {
            self.peers[to].standing = Standing::Reading;
            self.segment.notify(to, urgent);
        } else {
            self.segment.ring(to, urgent);
        }
    }

    /// Sends what it can of every backlog, and asks for room for the rest. Returns whether anything went.
    #[inline(never)]
    pub(super) fn flush(&mut self, urgent: bool) -> bool {
        let (mut moved, mut needs_tick) = (false, false);
        for index in (0..self.stuck.len()).rev() {
            let to = self.stuck[index];
            let (peer, word) = (&mut self.peers[to], &self.segment.pair(self.local_rank, to).request);
            let answered =
                if peer.requested != 0 && word.load(Acquire) == 0 { std::mem::take(&mut peer.requested) } else { 0 };
            // The peer has given back all the chunks that it will, so waiting for more could be for ever.
            let make_do = answered & request::CHUNKS != 0;
            let before = self.pool.returns(to);
            let mut flushed = peer.outbound.flush(&mut self.pool, false);
            if make_do && !flushed.moved && before == self.pool.returns(to) {
                flushed = peer.outbound.flush(&mut self.pool, true);
            }
            if flushed.moved {
                moved = true;
                self.published(to, flushed.urgent);
            }
            if flushed.lacks == 0 {
                self.stuck.swap_remove(index);
                continue;
            }
            // The peer may have answered since we looked. A request that follows an urgent one must be urgent too, or
            // its answer would wake nobody, with the tick stopped.
            let wish =
                flushed.lacks | if urgent { request::URGENT } else { self.peers[to].requested & request::URGENT };
            if wish & !self.peers[to].requested != 0 {
                self.peers[to].requested |= wish;
                self.request(to, wish);
                if flushed.lacks == request::CHUNKS {
                    self.pool.hoarders().for_each(|hoarder| self.request(hoarder, wish));
                }
            }
            needs_tick |= self.peers[to].requested & request::URGENT == 0;
        }
        self.service.tick(self.local_rank, needs_tick);
        moved
    }

    fn request(&self, of: LocalRank, wish: u32) {
        // It may hide the answer to an urgent request, so its own answer must be as urgent.
        let wish = wish | self.peers[of].requested & request::URGENT;
        let before = self.segment.pair(self.local_rank, of).request.fetch_or(wish, AcqRel);
        if wish & !before != 0 {
            self.segment.notify(of, wish & request::URGENT != 0);
        }
    }

    /// Drops the backlog for a peer that will not read it.
    pub(super) fn give_up(&mut self, peer: LocalRank, standing: Standing) {
        self.peers[peer].standing = standing;
        self.peers[peer].outbound.discard();
        self.stuck.retain(|&local_rank| local_rank != peer);
        self.flush(false);
    }

    fn is_read_by(&self, peer: LocalRank) -> bool {
        self.segment.is_reading(peer) && !self.segment.is_excluded_by(self.local_rank, peer)
    }

    /// Blocks until every peer has taken its backlog, ended or excluded this rank. A peer that is alive takes it on its
    /// process's thread.
    pub(super) fn deliver_backlogs(&mut self, fate: &Fate) {
        struct Unpark(Unparker);
        impl std::task::Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let parker = Parker::new();
        *lock(&self.service.get_alarm_state(self.local_rank).alarm) =
            Some(Arc::new(Unpark(parker.unparker().clone())).into());
        self.segment.stop_reading(self.local_rank);
        let mut moved_at = Instant::now();
        loop {
            while let Some(&peer) = self.stuck.iter().find(|&&peer| !self.is_read_by(peer)) {
                self.give_up(peer, Standing::Deaf);
            }
            if self.flush(true) {
                moved_at = Instant::now();
            }
            if self.stuck.is_empty() || *fate != Fate::Finished && moved_at.elapsed() >= FAILED_PATIENCE {
                return;
            }
            parker.park_timeout(FAILED_PATIENCE);
        }
    }

    pub(super) fn end(&mut self, fate: &Fate) {
        self.closed = true;
        *lock(&self.service.get_alarm_state(self.local_rank).alarm) = None;
        self.service.tick(self.local_rank, false);
        // Another thread may be copying out of a peer's chunk, which that peer would reuse as soon as it heard.
        let keeps_chunks = Arc::get_mut(&mut self.pool.holder).is_none();
        self.segment.control(self.local_rank).keeps_chunks.store(keeps_chunks.into(), Release);
        self.segment.end([self.local_rank], Witness::Itself(fate));
    }
}
