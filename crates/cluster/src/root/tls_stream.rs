//! A TCP connection under TLS, for the join protocol.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rankwire_network::{Credentials, SendBuffer, Session, TlsError};

/// The most ciphertext of one read.
const READ_LEN: usize = 16 << 10;

/// A read or a write first completes the handshake. An error of TLS is one of kind `InvalidData` that holds a
/// [`TlsError`].
pub(super) struct TlsStream {
    pub socket: TcpStream,
    session: Session,
    output: SendBuffer,
    plaintext: VecDeque<u8>,
}

fn convert_error(error: TlsError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

impl TlsStream {
    pub fn connect(socket: TcpStream, credentials: &Credentials) -> io::Result<TlsStream> {
        let mut output = SendBuffer::default();
        let session = Session::connect(credentials, &mut output).map_err(convert_error)?;
        let mut stream = TlsStream { socket, session, output, plaintext: VecDeque::new() };
        stream.flush().map(|()| stream)
    }

    pub fn accept(socket: TcpStream, credentials: &Credentials) -> io::Result<TlsStream> {
        let session = Session::accept(credentials).map_err(convert_error)?;
        Ok(TlsStream { socket, session, output: SendBuffer::default(), plaintext: VecDeque::new() })
    }

    /// Reads from the socket once. Returns false at its end.
    pub fn receive(&mut self) -> io::Result<bool> {
        let mut input = [0; READ_LEN];
        let len = self.socket.read(&mut input)?;
        let deliver = &mut |bytes: &[u8]| self.plaintext.extend(bytes);
        self.session.decrypt(&mut input[..len], &mut self.output, deliver).map_err(convert_error)?;
        self.flush().map(|()| len > 0)
    }

    /// How many bytes can be read without the socket.
    pub fn get_buffered_len(&self) -> usize {
        self.plaintext.len()
    }
}

/// Makes a socket's reads and writes block for at most `timeout`.
pub(super) fn set_timeout(socket: &TcpStream, timeout: Duration) -> io::Result<()> {
    let timeout = Some(timeout.max(Duration::from_millis(1)));
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(timeout)?;
    socket.set_write_timeout(timeout)
}

impl Read for TlsStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.plaintext.is_empty() && self.receive()? {}
        self.plaintext.read(buffer)
    }
}

impl Write for TlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while !self.session.is_established() {
            if !self.receive()? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        self.session.encrypt(bytes, &mut self.output).map_err(convert_error)?;
        self.flush().map(|()| bytes.len())
    }

    /// The output of a handshake fits an empty socket's buffer, so this also suits a nonblocking one.
    fn flush(&mut self) -> io::Result<()> {
        // The root has a stream to each process, so it must not keep a buffer for each.
        let output = std::mem::take(&mut self.output);
        self.socket.write_all(output.as_bytes()).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}
