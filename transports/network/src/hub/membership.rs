//! Tracks which ranks have ended, and decides when this process may leave.
//!
//! A process tells those that it has links to when one of its ranks ends, after that rank's frames. It leaves once they
//! have acknowledged that. A link that breaks earlier, or stays silent, is the failure of the peer's remaining ranks.
//!
//! With a lazy back end most pairs have no link, so the processes also form a ring. Each keeps a link to the next one
//! that is running, its *successor*, and forwards every notice to it. A process leaves only when a running successor has
//! all its notices, so the news that a rank finished outlives its process. If a process has departed and none of the
//! following ones has its notices, it was killed, and its predecessor reports that.

use std::time::Duration;

use rankwire_core::transport::Fate;
use rankwire_core::{Cause, CauseKind, Rank};

use super::{Hub, State};
use crate::backend::Backend;
use crate::inbox::Inbox;
use crate::notice::{Control, Event, Notice, compress_indices};
use crate::peer::{LinkState, Peer};

/// Heartbeats in one `peer_timeout`.
const HEARTBEAT_COUNT: u32 = 10;
/// A peer is given up after this many of our heartbeats with nothing from it, which is always within the timeout.
/// Counting heartbeats rather than time keeps a job alive that was suspended as a whole.
const MAX_SILENT_HEARTBEAT_COUNT: u32 = HEARTBEAT_COUNT - 2;
/// A peer that another process has given up counts as silent for this many, which leaves it the rest of the timeout.
const SUSPECT_HEARTBEAT_COUNT: u32 = MAX_SILENT_HEARTBEAT_COUNT - (HEARTBEAT_COUNT - MAX_SILENT_HEARTBEAT_COUNT);
/// The most characters of a failure's detail that other processes get. It keeps a notice within one record.
const MAX_DETAIL_LEN: usize = 16 << 10;

impl<B: Backend> Hub<B> {
    /// Tells the peers that this process is alive, and gives up on those that have long been silent.
    pub fn send_heartbeats(&mut self) {
        let state = &mut self.state;
        state.pools.trim();
        let silence = state.get_heartbeat_interval() * MAX_SILENT_HEARTBEAT_COUNT;
        for index in 0..state.peers.len() {
            let peer = &mut state.peers[index];
            let is_awaited = match peer.link {
                LinkState::Established(_) => true,
                LinkState::Pending(_) | LinkState::Connecting(_) => state.is_started,
                LinkState::Departed => !peer.has_ended(),
                LinkState::Unused | LinkState::Lost => false,
            };
            let is_silent = !std::mem::take(&mut peer.was_heard) && is_awaited;
            peer.silent_heartbeat_count = if is_silent { peer.silent_heartbeat_count + 1 } else { 0 };
            if peer.silent_heartbeat_count >= MAX_SILENT_HEARTBEAT_COUNT {
                let error = peer.last_error.as_ref().filter(|_| !peer.is_established());
                let error = error.map(|error| format!(" ({error})")).unwrap_or_default();
                state.lose_process(index, &format!("nothing has come from its process for {silence:.1?}{error}"));
            } else if peer.is_established() && !peer.has_unsent_bytes() {
                state.send_control(index, &Control::Heartbeat);
            }
        }
        self.run_deferred_calls();
    }

    /// Sends a rank's fate after all its frames. Returns its inbox, to drop outside the lock.
    pub fn end_rank(&mut self, rank: Rank, fate: &Fate) -> Inbox {
        let state = &mut self.state;
        let inbox = std::mem::replace(state.get_inbox(rank), Inbox { is_closed: true, ..Inbox::default() });
        let mut fate = fate.clone();
        if let Fate::Failed(cause) = &mut fate {
            cause.detail = cause.detail.chars().take(MAX_DETAIL_LEN).collect::<String>().into();
        }
        let active: Vec<_> = (0..state.peers.len()).filter(|&index| state.peers[index].is_active()).collect();
        let event = Event::RankEnded { rank, fate, recipients: compress_indices(active.iter().copied()) };
        let notice = state.create_notice(state.local_index, event);
        let has_ended = state.has_ended();
        for index in active {
            state.send_control(index, &Control::Notice(notice.clone()));
            if has_ended {
                state.request_sync(index, false);
            }
        }
        state.log_notice(notice);
        self.flush_batches(false);
        self.run_deferred_calls();
        inbox
    }
}

impl State {
    pub fn get_heartbeat_interval(&self) -> Duration {
        self.peer_timeout / HEARTBEAT_COUNT
    }

    /// Whether all local ranks have ended.
    pub fn has_ended(&self) -> bool {
        self.inboxes.iter().all(|inbox| inbox.is_closed)
    }

    /// Whether the local ranks have ended, and every peer that must know has acknowledged it. After a start that failed,
    /// nobody must.
    pub fn can_leave(&self) -> bool {
        let is_awaited = |peer: &Peer| {
            peer.unacknowledged_sync_count > 0 || self.must_outlast_peers && peer.is_active() && !peer.has_ended()
        };
        self.has_ended() && !(self.is_started && self.peers.iter().any(is_awaited))
    }

    fn create_notice(&self, process: usize, event: Event) -> Notice {
        Notice { process, incarnation: self.peers[process].incarnation, event }
    }

    fn log_notice(&mut self, notice: Notice) {
        let rank = if let Event::RankEnded { rank, .. } = notice.event { Some(rank) } else { None };
        if self.notice_keys.insert((notice.process, notice.incarnation, rank)) {
            self.notices.push(notice);
        }
        self.is_membership_changed = true;
    }

    fn request_sync(&mut self, index: usize, needs_notices: bool) {
        self.peers[index].unacknowledged_sync_count += 1;
        self.send_control(index, &Control::Sync { needs_notices });
    }

    /// Begins a new link with the ends of the local ranks so far.
    pub(super) fn send_local_notices(&mut self, index: usize) {
        for position in 0..self.notices.len() {
            if self.notices[position].process == self.local_index {
                self.send_control(index, &Control::Notice(self.notices[position].clone()));
            }
        }
        if self.has_ended() {
            self.request_sync(index, false);
        }
    }

    /// Sends a peer the notices about third processes that it has not had from this one.
    fn forward_notices(&mut self, index: usize) {
        let start = std::mem::replace(&mut self.peers[index].forwarded_count, self.notices.len());
        for position in start..self.notices.len() {
            if ![index, self.local_index].contains(&self.notices[position].process) {
                self.send_control(index, &Control::Notice(self.notices[position].clone()));
            }
        }
    }

    pub(super) fn handle_control(&mut self, sender: usize, control: Control) -> Result<(), String> {
        match control {
            Control::Heartbeat => {}
            Control::Notice(notice) => self.handle_notice(sender, notice)?,
            Control::Sync { needs_notices } => {
                if needs_notices {
                    self.forward_notices(sender);
                }
                self.send_control(sender, &Control::SyncAck);
            }
            Control::SyncAck => {
                let count = &mut self.peers[sender].unacknowledged_sync_count;
                *count = count.checked_sub(1).ok_or("it acknowledged a sync that was not sent")?;
                self.is_membership_changed = true;
            }
        }
        Ok(())
    }

    fn handle_notice(&mut self, sender: usize, notice: Notice) -> Result<(), String> {
        let (index, local_index) = (notice.process, self.local_index);
        let peer = self.peers.get(index).ok_or_else(|| format!("a notice names the unknown process {index}"))?;
        if index == local_index || notice.incarnation != peer.incarnation {
            return Ok(());
        }
        match &notice.event {
            Event::RankEnded { rank, .. } if !peer.ranks.contains(rank) => {
                return Err(format!("a notice names rank {rank}, which is not in process {index}"));
            }
            Event::RankEnded { rank, fate, recipients } => {
                if index == sender || !recipients.iter().any(|range| range.contains(&local_index)) {
                    self.report_fate(index, *rank, fate);
                } else {
                    // The notice will come directly. If the process is killed first, this link detects that.
                    self.activate(index);
                }
            }
            // A link of our own is better evidence, and may still hold frames.
            Event::ProcessLost(_) if peer.is_established() => {}
            Event::ProcessLost(reason) if peer.has_ended() || !peer.is_active() && peer.link != LinkState::Unused => {
                self.lose_process(index, reason);
            }
            // The author may be the one that was cut off, so an attempt to connect decides.
            Event::ProcessLost(reason) => {
                let peer = &mut self.peers[index];
                peer.reported_loss = Some(reason.clone());
                peer.silent_heartbeat_count = peer.silent_heartbeat_count.max(SUSPECT_HEARTBEAT_COUNT);
                self.activate(index);
            }
        }
        self.log_notice(notice);
        Ok(())
    }

    fn report_fate(&mut self, index: usize, rank: Rank, fate: &Fate) {
        if self.peers[index].ended_ranks.insert(rank) {
            for inbox in &mut self.inboxes {
                self.is_alarm_due |= inbox.push_fate(rank, fate);
            }
        }
    }

    fn end_link(&mut self, index: usize, link: LinkState) {
        if let Some(id) = self.peers[index].deactivate(link) {
            self.schedule_close(id, None);
        }
        self.departure_count += 1;
        self.is_membership_changed = true;
    }

    pub(super) fn mark_departed(&mut self, index: usize) {
        match self.peers[index].reported_loss.take() {
            Some(reason) => self.lose_process(index, &reason),
            None => self.end_link(index, LinkState::Departed),
        }
    }

    pub(super) fn handle_disconnection(&mut self, index: usize, description: &str) {
        self.lose_process(index, &format!("the connection to its process was lost ({description})"));
    }

    /// Closes the link to a process for good, and reports its remaining ranks as failed.
    #[cold]
    pub(super) fn lose_process(&mut self, index: usize, reason: &str) {
        if self.peers[index].link == LinkState::Lost || self.peers[index].has_ended() {
            let link = if self.peers[index].link == LinkState::Lost { LinkState::Lost } else { LinkState::Departed };
            return self.end_link(index, link);
        }
        self.end_link(index, LinkState::Lost);
        let ranks = self.peers[index].ranks.clone();
        tracing::warn!(process = index, ?ranks, reason, "gave up on a process");
        self.peers[index].last_error = Some(reason.into());
        let fate = Fate::Failed(Cause::new(CauseKind::Unreachable, reason));
        ranks.for_each(|rank| self.report_fate(index, rank, &fate));
        self.log_notice(self.create_notice(index, Event::ProcessLost(reason.into())));
    }

    /// Acts on new notices, links and departures.
    pub(super) fn update_ring(&mut self) {
        if !self.is_lazy {
            return;
        }
        let (count, local_index) = (self.peers.len(), self.local_index);
        let following = (1..count).map(move |distance| (local_index + distance) % count);
        let is_running = |&index: &usize| {
            !self.peers[index].has_ended() && !matches!(self.peers[index].link, LinkState::Departed | LinkState::Lost)
        };
        let successor = following.clone().find(is_running);
        // A machine's processes are usually consecutive and fall silent together, so their timeouts must overlap.
        let mut skipped = following.clone().take_while(|&index| Some(index) != successor);
        if skipped.any(|index| self.peers[index].link == LinkState::Lost) {
            let candidates: Vec<_> = following.clone().filter(is_running).collect();
            candidates.into_iter().for_each(|index| self.activate(index));
        }
        if let Some(successor) = successor {
            self.activate(successor);
            self.forward_notices(successor);
        }
        // Links that exist anyway take notices round the ring in fewer steps, and past a process that is stopped.
        for distance in (0..usize::BITS).map(|shift| 1 << shift).take_while(|&distance| distance < count) {
            for index in [(local_index + distance) % count, (local_index + count - distance) % count] {
                if self.peers[index].is_established() {
                    self.forward_notices(index);
                }
            }
        }
        if !self.has_ended() {
            self.resolve_departures(following.take_while(|&index| Some(index) != successor).chain(successor));
        } else if let Some(successor) = successor
            && !std::mem::replace(&mut self.peers[successor].has_handover, true)
        {
            self.request_sync(successor, false);
        }
    }

    /// Finds out how the departed processes in `indices`, which run up to the successor, have ended.
    fn resolve_departures(&mut self, indices: impl Iterator<Item = usize>) {
        let (mut unexplained, mut is_answered) = (Vec::new(), true);
        for index in indices {
            match self.peers[index].link {
                LinkState::Departed if !self.peers[index].has_ended() => unexplained.push(index),
                LinkState::Departed | LinkState::Lost => {}
                _ if unexplained.is_empty() => {}
                _ => {
                    // A process that departs passes its notices on, so each departure outdates the earlier answers.
                    if self.peers[index].queried_at.replace(self.departure_count) != Some(self.departure_count) {
                        self.activate(index);
                        self.request_sync(index, true);
                    }
                    is_answered &= self.peers[index].unacknowledged_sync_count == 0;
                }
            }
        }
        for index in unexplained.into_iter().filter(|_| is_answered) {
            let description = self.peers[index].last_error.clone().unwrap_or_default();
            self.handle_disconnection(index, &description);
        }
    }
}
