//! Decrypts and decodes what a back end delivers, and sorts it into the inboxes.

use rankwire_core::{Buffer, Rank};

use super::State;
use crate::backend::{ConnectionError, ConnectionId, Receiver};
use crate::connection::{Connection, Stage};
use crate::hello::Hello;
use crate::pools::Pools;
use crate::record::{Decoder, Record, RecordSink};

/// Takes the records of the process with this index.
struct PeerSink<'a> {
    state: &'a mut State,
    index: usize,
}

impl RecordSink for PeerSink<'_> {
    #[inline]
    fn handle_record(&mut self, record: Record<'_>) -> Result<(), String> {
        let (envelope, payload) = match record {
            Record::Frame(envelope, payload) => (envelope, payload),
            Record::Control(control) => return self.state.handle_control(self.index, control),
        };
        let State { peers, inboxes, first_rank, is_alarm_due, .. } = self.state;
        let (from, to) = (envelope.from as Rank, envelope.to as Rank);
        let inbox = inboxes.get_mut(to.wrapping_sub(*first_rank)).filter(|_| peers[self.index].ranks.contains(&from));
        let inbox = inbox.ok_or_else(|| format!("a frame from rank {from} to rank {to} is on the wrong connection"))?;
        *is_alarm_due |= inbox.push_frame(from, &envelope.header, payload);
        Ok(())
    }

    #[inline]
    fn get_pools(&mut self) -> &mut Pools {
        &mut self.state.pools
    }
}

fn create_invalid_input_error(problem: impl ToString) -> ConnectionError {
    ConnectionError { description: problem.to_string(), is_refusal: true }
}

impl State {
    #[inline]
    fn is_open(&self, id: ConnectionId) -> bool {
        self.connections.get(id).is_some_and(Option::is_some) && self.closing.iter().all(|&(other, _)| other != id)
    }

    /// Runs `handle` on a connection that is open, and closes it on an error.
    #[inline]
    fn with_connection(
        &mut self,
        id: ConnectionId,
        handle: impl FnOnce(&mut State, &mut Connection) -> Result<(), ConnectionError>,
    ) {
        let Some(mut connection) = self.is_open(id).then(|| self.connections[id].take()).flatten() else { return };
        let outcome = handle(self, &mut connection);
        if !connection.output.as_bytes().is_empty() {
            self.responding.push(id);
        }
        self.connections[id] = Some(connection);
        if let Err(error) = outcome {
            self.handle_connection_error(id, error);
        }
    }

    /// Runs `decode` if the connection is established.
    #[inline]
    fn with_decoder(
        &mut self,
        stage: &mut Stage,
        decode: impl FnOnce(&mut Decoder, &mut PeerSink<'_>) -> Result<(), String>,
    ) -> Result<(), ConnectionError> {
        let Stage::Established(index, decoder) = stage else { return Ok(()) };
        self.peers[*index].was_heard = true;
        decode(decoder, &mut PeerSink { state: self, index: *index }).map_err(create_invalid_input_error)
    }

    #[inline]
    fn receive_plaintext(
        &mut self,
        id: ConnectionId,
        stage: &mut Stage,
        reply: &mut Option<Hello>,
        mut bytes: &[u8],
    ) -> Result<(), ConnectionError> {
        if let Stage::Connecting(_, reader) | Stage::Accepting(_, reader) = stage
            && let Some(hello) = reader.read(&mut bytes).map_err(create_invalid_input_error)?
        {
            let index = match *stage {
                Stage::Connecting(index, _) => self.check_reply(index, &hello)?,
                _ => self.answer_request(&hello, reply)?,
            };
            *stage = Stage::Established(index, Decoder::new());
            self.establish_link(index, id);
        }
        self.with_decoder(stage, |decoder, sink| decoder.decode(bytes, sink))
    }
}

impl Receiver for State {
    fn accept(&mut self, id: ConnectionId) {
        self.accept_connection(id);
    }

    #[inline]
    fn receive_bytes(&mut self, id: ConnectionId, bytes: &mut [u8]) {
        self.with_connection(id, |state, connection| {
            let Connection { session, stage, output, unsent_hello } = connection;
            let mut outcome = Ok(());
            let mut deliver = |plaintext: &[u8]| {
                if outcome.is_ok() {
                    outcome = state.receive_plaintext(id, stage, unsent_hello, plaintext);
                }
            };
            match session {
                Some(session) => session.decrypt(bytes, output, &mut deliver).map_err(create_invalid_input_error)?,
                None => deliver(bytes),
            }
            connection.write_hello().map_err(create_invalid_input_error)?;
            outcome
        });
    }

    fn receive_buffer(&mut self, id: ConnectionId, mut buffer: Buffer) {
        let connection = self.connections.get(id).and_then(Option::as_deref);
        if let Some(Connection { session: None, stage: Stage::Established(..), .. }) = connection {
            self.with_connection(id, |state, connection| {
                state.with_decoder(&mut connection.stage, |decoder, sink| decoder.decode_buffer(buffer, sink))
            });
        } else {
            self.receive_bytes(id, &mut buffer);
            self.pools.recycle(buffer);
        }
    }

    #[inline]
    fn get_unfilled(&mut self, id: ConnectionId) -> Option<&mut [u8]> {
        let is_usable = self.credentials.is_none() && self.is_open(id);
        let connection = self.connections.get_mut(id)?.as_mut().filter(|_| is_usable)?;
        let Stage::Established(_, decoder) = &mut connection.stage else { return None };
        // If the allocation fails, it does so again in `receive_bytes`, which reports it.
        decoder.get_unfilled(&mut self.pools).ok()?
    }

    fn mark_filled(&mut self, id: ConnectionId, len: usize) {
        self.with_connection(id, |state, connection| {
            state.with_decoder(&mut connection.stage, |decoder, sink| decoder.mark_filled(len, sink))
        });
    }

    fn report_activity(&mut self, id: ConnectionId) {
        self.with_connection(id, |state, connection| state.with_decoder(&mut connection.stage, |_, _| Ok(())));
    }

    fn report_closed(&mut self, id: ConnectionId, error: ConnectionError) {
        self.with_connection(id, |_, _| Err(error));
    }

    fn report_lost(&mut self, process: usize, description: &str) {
        self.handle_disconnection(process, description);
    }

    fn get_pools(&mut self) -> &mut Pools {
        &mut self.pools
    }
}
