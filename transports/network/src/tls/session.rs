//! One TLS connection, with no I/O: bytes in, bytes out.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};

use super::credentials::Credentials;
use crate::send_buffer::SendBuffer;

const RECORD_HEADER_LEN: usize = 5;
/// The most input that is kept unprocessed. It is a record, or a handshake message, of which ours are below 1 KiB.
const MAX_PARTIAL_LEN: usize = 32 << 10;

/// Why a [`Session`] is of no more use.
#[derive(Debug)]
pub struct TlsError {
    description: String,
    is_untrusted_key: bool,
}

impl TlsError {
    fn new(description: impl fmt::Display) -> TlsError {
        TlsError { description: description.to_string(), is_untrusted_key: false }
    }

    /// Whether the peer speaks TLS as we do, but does not hold a key of this job.
    pub fn is_untrusted_key(&self) -> bool {
        self.is_untrusted_key
    }
}

impl From<rustls::Error> for TlsError {
    fn from(error: rustls::Error) -> TlsError {
        match error {
            rustls::Error::InvalidCertificate(_) => {
                TlsError { description: "the peer does not hold a key of this job".into(), is_untrusted_key: true }
            }
            rustls::Error::AlertReceived(rustls::AlertDescription::UnknownCA) => {
                TlsError::new("the peer does not trust this process's key, as one with a wrong token would not")
            }
            error => TlsError::new(error),
        }
    }
}

impl fmt::Display for TlsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TLS: {}", self.description)
    }
}

impl std::error::Error for TlsError {}

enum Side {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

/// One side of a TLS connection. What its methods append to `output` must be sent in that order.
pub struct Session {
    side: Side,
    /// Input that ends within a record, or within a handshake message that spans several.
    partial: Vec<u8>,
    is_established: bool,
}

/// The arguments of one pass through rustls's state machine.
struct Pass<'a> {
    plaintext: &'a [u8],
    output: &'a mut SendBuffer,
    deliver: &'a mut dyn FnMut(&[u8]),
    consumed_len: usize,
}

impl Session {
    /// The side that opens the connection. Its first message goes to `output`.
    pub fn connect(credentials: &Credentials, output: &mut SendBuffer) -> Result<Session, TlsError> {
        // The key identifies the peer. An address in place of a name keeps SNI out of the handshake.
        let name = IpAddr::V4(Ipv4Addr::UNSPECIFIED).into();
        let mut session =
            Session::new(Side::Client(UnbufferedClientConnection::new(credentials.client.clone(), name)?));
        session.process_partial(&[], output, &mut |_| {})?;
        Ok(session)
    }

    /// The side that accepts it.
    pub fn accept(credentials: &Credentials) -> Result<Session, TlsError> {
        Ok(Session::new(Side::Server(UnbufferedServerConnection::new(credentials.server.clone())?)))
    }

    fn new(side: Side) -> Session {
        Session { side, partial: Vec::new(), is_established: false }
    }

    /// Whether the peer is authenticated, and [`encrypt`](Self::encrypt) may be called.
    pub fn is_established(&self) -> bool {
        self.is_established
    }

    /// Takes the next bytes from the peer, and passes the plaintext of each authentic record to `deliver`.
    pub fn decrypt(
        &mut self,
        mut input: &mut [u8],
        output: &mut SendBuffer,
        deliver: &mut dyn FnMut(&[u8]),
    ) -> Result<(), TlsError> {
        while !self.partial.is_empty() && !input.is_empty() {
            let (completion, rest) = input.split_at_mut(count_missing_bytes(&self.partial).min(input.len()));
            self.partial.extend_from_slice(completion);
            input = rest;
            self.process_partial(&[], output, deliver)?;
        }
        if !input.is_empty() {
            let mut pass = Pass { plaintext: &[], output, deliver, consumed_len: 0 };
            self.is_established = self.side.process(input, &mut pass)?;
            let rest = &input[pass.consumed_len..];
            check_partial_len(rest.len())?;
            self.partial.extend_from_slice(rest);
        }
        Ok(())
    }

    /// Appends the records for `plaintext` to `output`.
    pub fn encrypt(&mut self, plaintext: &[u8], output: &mut SendBuffer) -> Result<(), TlsError> {
        self.process_partial(plaintext, output, &mut |_| {})?;
        if self.is_established { Ok(()) } else { Err(TlsError::new("the handshake is not complete")) }
    }

    fn process_partial(
        &mut self,
        plaintext: &[u8],
        output: &mut SendBuffer,
        deliver: &mut dyn FnMut(&[u8]),
    ) -> Result<(), TlsError> {
        let mut pass = Pass { plaintext, output, deliver, consumed_len: 0 };
        self.is_established = self.side.process(&mut self.partial, &mut pass)?;
        self.partial.drain(..pass.consumed_len);
        check_partial_len(self.partial.len())
    }
}

fn check_partial_len(len: usize) -> Result<(), TlsError> {
    match len {
        ..=MAX_PARTIAL_LEN => Ok(()),
        _ => Err(TlsError::new(format_args!("a handshake message is longer than {MAX_PARTIAL_LEN} bytes"))),
    }
}

/// How many bytes would complete the last record of `records`, or else the next header. Never zero.
fn count_missing_bytes(records: &[u8]) -> usize {
    let mut end = 0;
    while let Some(&[.., high, low]) = records.get(end..end + RECORD_HEADER_LEN) {
        end += RECORD_HEADER_LEN + usize::from(u16::from_be_bytes([high, low]));
    }
    if end > records.len() { end - records.len() } else { end + RECORD_HEADER_LEN - records.len() }
}

impl Side {
    /// Runs until rustls needs more input. Returns whether the handshake is complete.
    fn process(&mut self, input: &mut [u8], pass: &mut Pass<'_>) -> Result<bool, TlsError> {
        loop {
            let input = &mut input[pass.consumed_len..];
            let outcome = match self {
                Side::Client(connection) => pass.handle_status(connection.process_tls_records(input)),
                Side::Server(connection) => pass.handle_status(connection.process_tls_records(input)),
            };
            match outcome {
                Ok(Some(is_established)) => return Ok(is_established),
                Ok(None) => {}
                Err(error) => {
                    self.write_alert(pass);
                    return Err(error);
                }
            }
        }
    }

    /// Takes the alert that rustls may have queued for an error, which tells the peer why it is disconnected.
    fn write_alert(&mut self, pass: &mut Pass<'_>) {
        pass.plaintext = &[];
        let _ = match self {
            Side::Client(it) if it.wants_write() => pass.handle_status(it.process_tls_records(&mut [])),
            Side::Server(it) if it.wants_write() => pass.handle_status(it.process_tls_records(&mut [])),
            _ => Ok(None),
        };
    }
}

impl Pass<'_> {
    /// Returns `None` if rustls has more to do, and otherwise whether the handshake is complete.
    fn handle_status<Data>(&mut self, status: UnbufferedStatus<'_, '_, Data>) -> Result<Option<bool>, TlsError> {
        self.consumed_len += status.discard;
        match status.state? {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record().transpose()? {
                    self.consumed_len += record.discard;
                    (self.deliver)(record.payload);
                }
            }
            ConnectionState::EncodeTlsData(mut data) => {
                let mut encode = |capacity| self.output.append_with(capacity, |spare| data.encode(spare));
                match encode(0) {
                    Err(EncodeError::InsufficientSize(error)) => encode(error.required_size),
                    outcome => outcome,
                }
                .map_err(TlsError::new)?;
            }
            ConnectionState::TransmitTlsData(data) => data.done(),
            ConnectionState::BlockedHandshake => return Ok(Some(false)),
            ConnectionState::WriteTraffic(_) if self.plaintext.is_empty() => return Ok(Some(true)),
            ConnectionState::WriteTraffic(mut traffic) => {
                let mut encrypt = |len| self.output.append_with(len, |spare| traffic.encrypt(self.plaintext, spare));
                match encrypt(0) {
                    Err(EncryptError::InsufficientSize(error)) => encrypt(error.required_size),
                    outcome => outcome,
                }
                .map_err(TlsError::new)?;
                return Ok(Some(true));
            }
            _ => return Err(TlsError::new("the peer has closed the session")),
        }
        Ok(None)
    }
}
