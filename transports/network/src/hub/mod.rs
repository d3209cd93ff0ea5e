//! A process's connections and inboxes, which its ranks and its progress thread share under one lock.
//!
//! A back end's `poll` borrows the back end, so what it delivers changes only the [`State`]. That lists the calls which
//! are due, and [`Hub::run_deferred_calls`] makes them before the lock is released.

mod connecting;
mod membership;
mod receiving;
mod sending;

use std::collections::{HashSet, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwire_core::Rank;

use crate::backend::{Backend, ConnectionId, PollScope};
use crate::connection::Connection;
use crate::inbox::Inbox;
use crate::notice::Notice;
use crate::peer::Peer;
use crate::pools::Pools;
use crate::send_buffer::{SendBuffer, SendBufferPool};
use crate::settings::{JobId, Settings};
use crate::tls::Credentials;

pub(crate) struct Hub<B> {
    pub backend: B,
    pub state: State,
    /// The ciphertext of the next send.
    ciphertext: SendBuffer,
    ciphertext_pool: SendBufferPool,
}

/// All of a hub but its back end.
pub(crate) struct State {
    job_id: JobId,
    credentials: Option<Credentials>,
    is_lazy: bool,
    must_outlast_peers: bool,
    peer_timeout: Duration,
    /// Every process of the job, by index. Of the local one, only the ranks and the incarnation are used.
    peers: Vec<Peer>,
    local_index: usize,
    first_rank: Rank,
    /// By local rank.
    inboxes: Vec<Inbox>,
    /// By id. An entry is empty while its input is being handled.
    connections: Vec<Option<Box<Connection>>>,
    /// The connections whose callers have not identified themselves, oldest first.
    unidentified: VecDeque<ConnectionId>,
    pools: Pools,

    /// The peers that may hold a batch.
    batched_peers: Vec<usize>,
    /// The peers with bytes to send as soon as their window has room.
    scheduled_peers: Vec<usize>,
    /// The connections with handshake bytes to send.
    responding: Vec<ConnectionId>,
    /// The connections to close, each with the problem to report if it was never established.
    closing: Vec<(ConnectionId, Option<String>)>,
    /// No later than the first time at which a pending link should be connected.
    next_connect: Option<Instant>,
    /// Counts the times that a rank has waited, each of which ends the bursts.
    wait_count: u64,

    /// Every notice that this process has made or received, in that order.
    notices: Vec<Notice>,
    /// Their processes, incarnations and ranks.
    notice_keys: HashSet<(usize, u32, Option<Rank>)>,
    /// Counts the peers that have departed or been lost.
    departure_count: u64,
    is_membership_changed: bool,
    /// Until the start is complete, its own timeout applies to connecting, and not `peer_timeout`.
    is_started: bool,

    /// Some inbox's alarm is due.
    pub is_alarm_due: bool,
    /// The progress thread should recompute how long it may sleep.
    pub is_deadline_changed: bool,
}

impl<B: Backend> Hub<B> {
    pub fn new(backend: B, settings: Settings) -> Hub<B> {
        let Settings { job_id, processes, local_index, peer_timeout, credentials } = settings;
        let ranks = processes[local_index].ranks.clone();
        let state = State {
            job_id,
            credentials,
            is_lazy: B::IS_LAZY,
            must_outlast_peers: backend.must_outlast_peers(),
            peer_timeout,
            peers: processes.into_iter().map(Peer::new).collect(),
            local_index,
            first_rank: ranks.start,
            inboxes: ranks.map(|_| Inbox::default()).collect(),
            connections: Vec::new(),
            unidentified: VecDeque::new(),
            pools: Pools::new(B::LIMITS.chunk),
            batched_peers: Vec::new(),
            scheduled_peers: Vec::new(),
            responding: Vec::new(),
            closing: Vec::new(),
            next_connect: None,
            wait_count: 0,
            notices: Vec::new(),
            notice_keys: HashSet::new(),
            departure_count: 0,
            is_membership_changed: true,
            is_started: false,
            is_alarm_due: false,
            is_deadline_changed: false,
        };
        let mut hub = Hub { backend, state, ciphertext: SendBuffer::default(), ciphertext_pool: Default::default() };
        if !B::IS_LAZY {
            let reachable = (0..hub.state.peers.len()).filter(|&index| hub.backend.can_reach(index));
            reachable.for_each(|index| hub.state.activate(index));
        }
        hub.run_deferred_calls();
        hub
    }

    /// Polls the back end once. Returns whether anything happened.
    #[inline]
    pub fn poll(&mut self, scope: PollScope) -> bool {
        let has_progressed = self.backend.poll(&mut self.state, scope);
        if has_progressed || !self.state.scheduled_peers.is_empty() {
            return self.run_deferred_calls() || has_progressed;
        }
        false
    }

    /// Makes the back-end calls that changes of the state have asked for. Returns whether any records were sent.
    pub fn run_deferred_calls(&mut self) -> bool {
        let mut has_sent = false;
        loop {
            if std::mem::take(&mut self.state.is_membership_changed) {
                self.state.update_ring();
            }
            if self.state.next_connect.is_some_and(|time| time <= Instant::now()) {
                self.connect_pending_links();
            }
            if !self.state.responding.is_empty() || !self.state.closing.is_empty() {
                self.send_handshakes();
                self.close_connections();
            }
            has_sent |= self.transmit_scheduled();
            if !self.state.is_membership_changed {
                return has_sent;
            }
        }
    }

    /// Whether something would be left undone if no rank called again.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.state.has_batches() || self.state.has_scheduled_peers() || self.backend.has_transfers()
    }
}

impl State {
    #[inline]
    pub fn get_inbox(&mut self, rank: Rank) -> &mut Inbox {
        &mut self.inboxes[rank - self.first_rank]
    }

    /// Whether a rank sleeps, and only the progress thread can wake it.
    pub fn needs_wakeup_thread(&self) -> bool {
        self.inboxes.iter().any(|inbox| inbox.is_armed && !inbox.has_reactor)
    }

    pub fn take_due_alarms(&mut self) -> Vec<Waker> {
        self.is_alarm_due = false;
        let take_alarm = |inbox: &mut Inbox| std::mem::take(&mut inbox.is_alarm_due).then(|| inbox.alarm.clone())?;
        self.inboxes.iter_mut().filter_map(take_alarm).collect()
    }

    /// The index of the process that holds `rank`, which is in the world.
    #[inline]
    fn find_process(&self, rank: Rank) -> usize {
        self.peers.partition_point(|peer| peer.ranks.end <= rank)
    }
}
