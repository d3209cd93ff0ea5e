//! Opens, admits and closes connections.
//!
//! The side that needs a link connects and sends a hello, and records follow only once that is accepted. If both sides
//! connect at once, the connection from the lower index is kept.

use std::time::{Duration, Instant};

use rankwire_core::{Error, Result};

use super::{Hub, State};
use crate::backend::{Backend, ConnectionError, ConnectionId};
use crate::connection::{Connection, Stage};
use crate::hello::{Hello, HelloKind, ProcessId};
use crate::peer::{LinkState, Peer};
use crate::settings::Process;

/// The most callers that have not identified themselves. The oldest is closed, and calls again if it is a peer.
const MAX_UNIDENTIFIED_COUNT: usize = 128;
/// The longest that a caller has to identify itself, unless `peer_timeout` is shorter.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The bounds of the delay between attempts to connect, which doubles.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(5);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

impl<B: Backend> Hub<B> {
    /// Connects to a process if this is its first use. Returns whether frames to it should be kept.
    #[inline]
    pub(super) fn prepare_link(&mut self, index: usize) -> bool {
        if self.state.peers[index].link == LinkState::Unused && !self.state.peers[index].has_ended() {
            self.state.activate(index);
            self.run_deferred_calls();
        }
        self.state.peers[index].is_active() && !self.state.peers[index].has_ended()
    }

    /// Sees to it that the end of `rank` will be reported.
    pub fn watch(&mut self, rank: usize) {
        self.prepare_link(self.state.find_process(rank));
    }

    /// Closes the handshakes that have stalled, and repeats the attempts to connect that are due.
    pub fn handle_deadlines(&mut self) {
        let state = &mut self.state;
        while state.get_handshake_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            let problem = format!("its handshake did not complete within {:?}", state.get_handshake_timeout());
            state.schedule_close(state.unidentified[0], Some(problem));
        }
        self.run_deferred_calls();
    }

    pub(super) fn connect_pending_links(&mut self) {
        let now = Instant::now();
        self.state.next_connect = None;
        for index in 0..self.state.peers.len() {
            match self.state.peers[index].link {
                LinkState::Pending(Some(time)) if time <= now => self.connect(index),
                LinkState::Pending(Some(time)) => self.state.schedule_connect(index, time),
                _ => {}
            }
        }
    }

    fn connect(&mut self, index: usize) {
        let state = &mut self.state;
        let (local, remote) = (state.get_process_id(state.local_index), state.get_process_id(index));
        let request = Hello::new(state.job_id, HelloKind::REQUEST, local, remote);
        let connection = match Connection::connect(index, request, state.credentials.as_ref()) {
            Ok(connection) => connection,
            Err(error) => return state.lose_process(index, &error.to_string()),
        };
        match self.backend.connect(index) {
            Ok(id) => {
                state.insert_connection(id, connection);
                state.peers[index].link = LinkState::Connecting(id);
                state.responding.push(id);
            }
            Err(error) => state.handle_connect_error(index, error),
        }
    }

    pub(super) fn send_handshakes(&mut self) {
        while let Some(id) = self.state.responding.pop() {
            let output = self.state.connections[id].as_mut().map(|it| std::mem::take(&mut it.output));
            if let Some(output) = output.filter(|output| !output.as_bytes().is_empty()) {
                self.backend.send(id, output.as_bytes(), None, &mut self.state.pools);
            }
        }
    }

    pub(super) fn close_connections(&mut self) {
        while let Some((id, problem)) = self.state.closing.pop() {
            if let Some(problem) = problem {
                let remote = self.backend.describe_connection(id);
                tracing::warn!(transport = B::NAME, remote, problem, "closed a connection that was not admitted");
            }
            self.state.connections.get_mut(id).map(Option::take);
            self.backend.close(id);
        }
    }

    /// Whether every link that the start needs is established. One that has failed is an error, as is any other once
    /// `expired_timeout` is given.
    pub fn check_connections(&mut self, expired_timeout: Option<Duration>) -> Result<bool> {
        let peers = self.state.peers.iter().enumerate();
        let is_failed = |peer: &Peer| match peer.link {
            LinkState::Departed => !peer.has_ended(),
            link => link == LinkState::Lost,
        };
        let failed = peers.clone().find(|(_, peer)| is_failed(peer));
        let pending = peers.clone().find(|(_, peer)| peer.is_active() && !peer.is_established());
        let (index, peer, time_limit) = match (failed, pending, expired_timeout) {
            (Some((index, peer)), ..) => (index, peer, String::new()),
            (None, Some((index, peer)), Some(timeout)) => (index, peer, format!(" within {timeout:.1?}")),
            (None, pending, _) => {
                self.state.is_started = pending.is_none();
                return Ok(self.state.is_started);
            }
        };
        Err(Error::transport(format_args!(
            "{} could not connect to rank {}{time_limit}: {}; {}",
            B::NAME,
            peer.ranks.start,
            peer.last_error.as_deref().unwrap_or("nothing came from it"),
            self.backend.get_connect_advice(index)
        )))
    }

    /// See [`Network::replace_process`](crate::Network::replace_process).
    pub fn replace_process(&mut self, index: usize, incarnation: u32, set_address: impl FnOnce(&mut B)) -> bool {
        let state = &mut self.state;
        if index == state.local_index || state.peers.get(index).is_none_or(|peer| peer.incarnation >= incarnation) {
            return false;
        }
        state.lose_process(index, "its process has been replaced");
        let Peer { ref ranks, has_batch, is_scheduled, .. } = state.peers[index];
        let successor = Peer::new(Process { ranks: ranks.clone(), incarnation });
        state.peers[index] = Peer { has_batch, is_scheduled, ..successor };
        state.is_membership_changed = true;
        if !B::IS_LAZY {
            state.activate(index);
        }
        self.send_handshakes();
        self.close_connections();
        set_address(&mut self.backend);
        self.run_deferred_calls();
        true
    }
}

impl State {
    /// When [`Hub::handle_deadlines`] should next be called.
    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.next_connect.into_iter().chain(self.get_handshake_deadline()).min()
    }

    fn get_handshake_timeout(&self) -> Duration {
        HANDSHAKE_TIMEOUT.min(self.peer_timeout)
    }

    /// That of the oldest caller that has not identified itself.
    fn get_handshake_deadline(&self) -> Option<Instant> {
        match self.connections[*self.unidentified.front()?].as_ref()?.stage {
            Stage::Accepting(start, _) => Some(start + self.get_handshake_timeout()),
            _ => None,
        }
    }

    fn get_process_id(&self, index: usize) -> ProcessId {
        ProcessId { index: index as u32, incarnation: self.peers[index].incarnation }
    }

    /// Asks for a link to a process, unless it has or had one.
    pub(super) fn activate(&mut self, index: usize) {
        if index == self.local_index || self.peers[index].link != LinkState::Unused {
            return;
        }
        self.peers[index].link = LinkState::Pending(None);
        if self.is_lazy || self.local_index < index {
            self.schedule_connect(index, Instant::now());
        }
        self.send_local_notices(index);
    }

    fn schedule_connect(&mut self, index: usize, time: Instant) {
        self.peers[index].link = LinkState::Pending(Some(time));
        self.next_connect = Some(self.next_connect.map_or(time, |next| next.min(time)));
    }

    fn insert_connection(&mut self, id: ConnectionId, connection: Connection) {
        if self.connections.len() <= id {
            self.connections.resize_with(id + 1, || None);
        }
        self.connections[id] = Some(Box::new(connection));
    }

    pub(super) fn schedule_close(&mut self, id: ConnectionId, problem: Option<String>) {
        self.unidentified.retain(|&other| other != id);
        if self.closing.iter().all(|&(other, _)| other != id) {
            self.closing.push((id, problem));
        }
    }

    pub(super) fn accept_connection(&mut self, id: ConnectionId) {
        match Connection::accept(self.credentials.as_ref()) {
            Ok(connection) => self.insert_connection(id, connection),
            Err(error) => return self.schedule_close(id, Some(error.to_string())),
        }
        if self.is_lazy {
            self.unidentified.push_back(id);
        }
        if self.unidentified.len() > MAX_UNIDENTIFIED_COUNT {
            let problem = format!("it is the oldest of more than {MAX_UNIDENTIFIED_COUNT} incomplete handshakes");
            self.schedule_close(self.unidentified[0], Some(problem));
        }
    }

    /// Sets the `reply` to a caller's hello. Returns the caller's index if it is accepted.
    pub(super) fn answer_request(
        &mut self,
        request: &Hello,
        reply: &mut Option<Hello>,
    ) -> Result<usize, ConnectionError> {
        let ProcessId { index, incarnation } = request.from;
        let index = index as usize;
        let is_for_this_process = request.has_job_id(self.job_id)
            && request.kind == HelloKind::REQUEST
            && request.to == self.get_process_id(self.local_index)
            && index != self.local_index;
        let (kind, problem) = match self.peers.get(index).filter(|_| is_for_this_process) {
            None => (HelloKind::REFUSED, "it is for another job or process"),
            Some(peer) if incarnation < peer.incarnation => (HelloKind::REFUSED, "its process has been replaced"),
            Some(peer) if incarnation > peer.incarnation => (HelloKind::RETRY, "its incarnation is not known yet"),
            Some(peer) => match peer.link {
                // Frames to it have been dropped, so a connection would have a gap.
                LinkState::Lost | LinkState::Departed => (HelloKind::REFUSED, "its process has been given up"),
                LinkState::Established(_) => (HelloKind::RETRY, "its process is connected already"),
                LinkState::Connecting(_) if self.local_index < index => (HelloKind::RETRY, "both sides connected"),
                _ => (HelloKind::ACCEPTED, ""),
            },
        };
        *reply = Some(request.create_reply(kind));
        match kind {
            HelloKind::ACCEPTED => Ok(index),
            _ => Err(ConnectionError { description: problem.into(), is_refusal: kind == HelloKind::REFUSED }),
        }
    }

    /// Returns `index` if that process has accepted our hello.
    pub(super) fn check_reply(&self, index: usize, reply: &Hello) -> Result<usize, ConnectionError> {
        let is_expected = reply.has_job_id(self.job_id) && reply.from == self.get_process_id(index);
        match reply.kind {
            HelloKind::ACCEPTED if is_expected => Ok(index),
            HelloKind::RETRY => Err(ConnectionError { description: "it was not ready".into(), is_refusal: false }),
            _ => Err(ConnectionError { description: "it refused this process".into(), is_refusal: true }),
        }
    }

    pub(super) fn establish_link(&mut self, index: usize, id: ConnectionId) {
        self.unidentified.retain(|&other| other != id);
        let peer = &mut self.peers[index];
        let was_active = peer.is_active();
        if let LinkState::Connecting(other) = std::mem::replace(&mut peer.link, LinkState::Established(id))
            && other != id
        {
            self.schedule_close(other, None);
        }
        if !was_active {
            self.send_local_notices(index);
        }
        self.schedule_transmit(index);
        self.is_membership_changed = true;
    }

    pub(super) fn handle_connection_error(&mut self, id: ConnectionId, error: ConnectionError) {
        match self.connections[id].as_ref().map(|connection| &connection.stage) {
            Some(&Stage::Established(index, _)) => self.handle_disconnection(index, &error.description),
            Some(&Stage::Connecting(index, _)) => {
                self.schedule_close(id, None);
                self.handle_connect_error(index, error);
            }
            // A peer that connected as we did closes its own connection, which is no cause for a warning.
            _ => self.schedule_close(id, error.is_refusal.then_some(error.description)),
        }
    }

    fn handle_connect_error(&mut self, index: usize, error: ConnectionError) {
        let peer = &mut self.peers[index];
        let description = peer.last_error.insert(error.description).clone();
        if !self.is_lazy && error.is_refusal {
            self.lose_process(index, &description);
        } else if error.is_refusal {
            self.mark_departed(index);
        } else {
            peer.retry_delay = (2 * peer.retry_delay).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
            let time = Instant::now() + peer.retry_delay;
            self.schedule_connect(index, time);
            self.is_deadline_changed = true;
        }
    }
}
