//! Batches frames, and passes each peer's stream to the back end as its window allows.

use rankwire_core::Rank;
use rankwire_core::transport::{Header, Payload};

use super::{Hub, State};
use crate::backend::{Backend, ConnectionId};
use crate::notice::Control;
use crate::peer::LinkState;
use crate::record::Envelope;
use crate::tls::TlsError;

/// The most parts that one call encrypts for one peer. It bounds how long the lock is held, and input is not read.
const MAX_ENCRYPTED_PART_COUNT: usize = 16;

impl<B: Backend> Hub<B> {
    #[inline]
    pub fn send(&mut self, from: Rank, to: Rank, header: &Header, payload: Payload<'_>) {
        let index = self.state.find_process(to);
        if !self.prepare_link(index) {
            return;
        }
        let envelope = Envelope { header: *header, from: from as u32, to: to as u32 };
        let (peer, len) = (&mut self.state.peers[index], payload.bytes().len());
        if len > B::LIMITS.inline {
            peer.encoder.push_long_header(&envelope, len);
            peer.seal_segment(Some(payload.into_buffer()));
        } else {
            peer.encoder.push_frame(&envelope, payload.bytes());
            if !header.is_urgent()
                && peer.burst.try_batch(self.state.wait_count)
                && peer.encoder.bytes.len() < B::BATCH_LEN
            {
                if !std::mem::replace(&mut peer.has_batch, true) {
                    self.state.batched_peers.push(index);
                }
                return;
            }
        }
        peer.burst.end_batch(false);
        self.transmit_now(index);
        self.state.peers[index].burst.record_send();
    }

    /// Sends every batch. They are late if no rank came to do it.
    #[inline]
    pub fn flush_batches(&mut self, is_late: bool) {
        while let Some(index) = self.state.batched_peers.pop() {
            let peer = &mut self.state.peers[index];
            peer.has_batch = false;
            peer.burst.end_batch(is_late);
            self.transmit_now(index);
        }
    }

    #[inline]
    fn transmit_now(&mut self, index: usize) {
        self.transmit(index);
        if self.state.is_membership_changed {
            self.run_deferred_calls();
        }
    }

    /// Returns whether anything was sent.
    pub(super) fn transmit_scheduled(&mut self) -> bool {
        let mut has_sent = false;
        // A peer that still has bytes is appended again.
        let count = self.state.scheduled_peers.len();
        for position in 0..count {
            let index = self.state.scheduled_peers[position];
            self.state.peers[index].is_scheduled = false;
            has_sent |= self.transmit(index);
        }
        self.state.scheduled_peers.drain(..count);
        has_sent
    }

    /// Sends what the peer's window has room for, and schedules the rest. Returns whether anything was sent.
    #[inline]
    fn transmit(&mut self, index: usize) -> bool {
        let peer = &self.state.peers[index];
        let mut has_sent = false;
        if let LinkState::Established(connection) = peer.link {
            has_sent = peer.has_unsent_bytes() && self.backend.can_send(connection);
            if self.state.credentials.is_none() {
                self.transmit_plain(index, connection);
            } else if let Err(error) = self.transmit_encrypted(index, connection) {
                self.ciphertext.clear();
                self.state.lose_process(index, &error.to_string());
            }
        }
        let peer = &mut self.state.peers[index];
        if peer.encoder.bytes.len() >= B::BATCH_LEN {
            peer.seal_segment(None);
        }
        if peer.has_unsent_bytes() {
            self.state.schedule_transmit(index);
        }
        has_sent
    }

    #[inline]
    fn transmit_plain(&mut self, index: usize, connection: ConnectionId) {
        let (peer, pools) = (&mut self.state.peers[index], &mut self.state.pools);
        while peer.has_unsent_bytes() && self.backend.can_send(connection) {
            if let Some(segment) = peer.segments.pop_front() {
                self.backend.send(connection, &segment.head, segment.body, pools);
            } else {
                self.backend.send(connection, &peer.encoder.bytes, None, pools);
                peer.encoder.bytes.clear();
            }
        }
    }

    fn transmit_encrypted(&mut self, index: usize, connection: ConnectionId) -> Result<(), TlsError> {
        let State { peers, pools, connections, .. } = &mut self.state;
        let Some(session) = connections[connection].as_mut().and_then(|it| it.session.as_mut()) else { return Ok(()) };
        let (peer, ciphertext) = (&mut peers[index], &mut self.ciphertext);
        for _ in 0..MAX_ENCRYPTED_PART_COUNT {
            if !peer.has_unsent_bytes() || !self.backend.can_send(connection) {
                break;
            }
            if let Some(segment) = peer.segments.front_mut() {
                session.encrypt(&std::mem::take(&mut segment.head), ciphertext)?;
                let rest = &segment.body.as_deref().unwrap_or_default()[segment.sent_len..];
                let len = rest.len().min(B::ENCRYPTED_PART_LEN);
                session.encrypt(&rest[..len], ciphertext)?;
                segment.sent_len += len;
                if len == rest.len() {
                    peer.segments.pop_front().and_then(|it| it.body).into_iter().for_each(|body| pools.recycle(body));
                }
            } else {
                session.encrypt(&peer.encoder.bytes, ciphertext)?;
                peer.encoder.bytes.clear();
            }
            if ciphertext.as_bytes().len() <= B::LIMITS.inline {
                self.backend.send(connection, ciphertext.as_bytes(), None, pools);
                ciphertext.clear();
            } else {
                self.backend.send(connection, &[], Some(self.ciphertext_pool.detach(ciphertext)), pools);
            }
        }
        Ok(())
    }
}

impl State {
    /// Called whenever a rank waits.
    #[inline]
    pub fn end_bursts(&mut self) {
        self.wait_count += 1;
    }

    #[inline]
    pub fn has_batches(&self) -> bool {
        !self.batched_peers.is_empty()
    }

    #[inline]
    pub fn has_scheduled_peers(&self) -> bool {
        !self.scheduled_peers.is_empty()
    }

    /// A link that is not established is scheduled when it becomes so.
    pub(super) fn schedule_transmit(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if peer.is_established() && !std::mem::replace(&mut peer.is_scheduled, true) {
            self.scheduled_peers.push(index);
        }
    }

    pub(super) fn send_control(&mut self, index: usize, control: &Control) {
        if self.peers[index].is_active() {
            self.peers[index].encoder.push_control(control);
            self.schedule_transmit(index);
        }
    }
}
