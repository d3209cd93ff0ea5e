//! One connection: its TLS session, and how far its hello has come.

use std::time::Instant;

use bytemuck::Zeroable;

use crate::hello::{Hello, HelloReader};
use crate::record::Decoder;
use crate::send_buffer::SendBuffer;
use crate::tls::{Credentials, Session, TlsError};

pub(crate) enum Stage {
    /// Opened here, to the process with this index, whose reply is awaited.
    Connecting(usize, HelloReader),
    /// Opened at this time by a caller that has yet to identify itself.
    Accepting(Instant, HelloReader),
    /// Carries the records of the process with this index.
    Established(usize, Decoder),
}

pub(crate) struct Connection {
    /// `None` without TLS.
    pub session: Option<Session>,
    pub stage: Stage,
    /// Handshake bytes for the back end. They precede all records.
    pub output: SendBuffer,
    /// A hello that has yet to go to `output`.
    pub unsent_hello: Option<Hello>,
}

impl Connection {
    pub fn connect(process: usize, request: Hello, credentials: Option<&Credentials>) -> Result<Connection, TlsError> {
        let mut output = SendBuffer::default();
        let session = credentials.map(|credentials| Session::connect(credentials, &mut output)).transpose()?;
        let stage = Stage::Connecting(process, HelloReader::zeroed());
        let mut connection = Connection { session, stage, output, unsent_hello: Some(request) };
        connection.write_hello().map(|()| connection)
    }

    pub fn accept(credentials: Option<&Credentials>) -> Result<Connection, TlsError> {
        let session = credentials.map(Session::accept).transpose()?;
        let stage = Stage::Accepting(Instant::now(), HelloReader::zeroed());
        Ok(Connection { session, stage, output: SendBuffer::default(), unsent_hello: None })
    }

    /// Moves `unsent_hello` to `output`, unless the TLS handshake is incomplete.
    #[inline]
    pub fn write_hello(&mut self) -> Result<(), TlsError> {
        let Some(hello) = self.unsent_hello.take_if(|_| self.session.as_ref().is_none_or(Session::is_established))
        else {
            return Ok(());
        };
        match &mut self.session {
            Some(session) => session.encrypt(bytemuck::bytes_of(&hello), &mut self.output)?,
            None => self.output.append(bytemuck::bytes_of(&hello)),
        }
        Ok(())
    }
}
