//! One nonblocking TCP connection, and the bytes that it has not taken yet.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rankwire_core::Buffer;
use rankwire_network::{ConnectionError, ConnectionId, Pools, Receiver};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// How much is read beyond the end of a long payload: enough for the next header, and little of a payload after that,
/// which would have to be copied.
const LOOKAHEAD_LEN: usize = 512;

pub(crate) fn create_socket(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None)
}

pub(crate) fn describe_error(error: Errno) -> ConnectionError {
    ConnectionError { description: format!("TCP: {}", io::Error::from(error)), is_refusal: error == Errno::CONNREFUSED }
}

pub(crate) struct Socket {
    pub descriptor: OwnedFd,
    pub remote: Option<SocketAddr>,
    unsent: VecDeque<Buffer>,
    /// How much of the first of those has been sent.
    sent_len: usize,
    /// The kernel reports an error only once. This one waits until all input has been read.
    send_error: Option<Errno>,
    /// Whether epoll reports that it is writable.
    pub is_waiting_to_send: bool,
}

impl Socket {
    pub fn new(descriptor: OwnedFd, remote: Option<SocketAddr>) -> Result<Socket, Errno> {
        sockopt::set_tcp_nodelay(&descriptor, true)?;
        let unsent = VecDeque::new();
        Ok(Socket { descriptor, remote, unsent, sent_len: 0, send_error: None, is_waiting_to_send: false })
    }

    pub fn connect(address: SocketAddr) -> Result<Socket, Errno> {
        let socket = Socket::new(create_socket(address)?, Some(address))?;
        // Otherwise its port, while in use or in TIME_WAIT, could keep a process from listening there.
        sockopt::set_socket_reuseaddr(&socket.descriptor, true)?;
        match net::connect(&socket.descriptor, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    #[inline]
    pub fn has_unsent_bytes(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Returns how many bytes are done with. After an error that is all of them.
    #[inline]
    fn write(&mut self, first: &[u8], second: &[u8]) -> usize {
        let outcome = match (self.send_error, first, second) {
            (Some(error), ..) => Err(error),
            (None, bytes, []) | (None, [], bytes) => net::send(&self.descriptor, bytes, SendFlags::NOSIGNAL),
            _ => {
                let slices = [IoSlice::new(first), IoSlice::new(second)];
                net::sendmsg(&self.descriptor, &slices, &mut Default::default(), SendFlags::NOSIGNAL)
            }
        };
        outcome.unwrap_or_else(|error| self.handle_send_error(error, first.len() + second.len()))
    }

    fn handle_send_error(&mut self, error: Errno, len: usize) -> usize {
        if matches!(error, Errno::AGAIN | Errno::INTR) {
            return 0;
        }
        if self.send_error.replace(error).is_none() {
            // Whatever the error, the reader must see an end.
            let _ = net::shutdown(&self.descriptor, net::Shutdown::Read);
        }
        len
    }

    #[inline]
    pub fn send(&mut self, head: &[u8], body: Option<Buffer>, pools: &mut Pools) {
        let mut sent_len =
            if self.unsent.is_empty() { self.write(head, body.as_deref().unwrap_or_default()) } else { 0 };
        if sent_len < head.len() {
            self.unsent.push_back(Buffer::from_vec(head[sent_len..].to_vec()));
        }
        sent_len = sent_len.saturating_sub(head.len());
        match body {
            Some(body) if sent_len == body.len() => pools.recycle(body),
            Some(body) => {
                self.sent_len += sent_len;
                self.unsent.push_back(body);
            }
            None => {}
        }
    }

    /// Sends what the kernel has room for. Returns whether that was anything.
    pub fn flush(&mut self, pools: &mut Pools) -> bool {
        let mut has_sent = false;
        while let Some(buffer) = self.unsent.pop_front() {
            let len = self.write(&buffer[self.sent_len..], &[]);
            (self.sent_len, has_sent) = (self.sent_len + len, has_sent || len > 0);
            if self.sent_len < buffer.len() {
                self.unsent.push_front(buffer);
                break;
            }
            self.sent_len = 0;
            pools.recycle(buffer);
        }
        has_sent
    }

    /// Reads once, through `scratch` or straight into a long payload. Returns whether anything came.
    #[inline]
    pub fn receive(
        &mut self,
        id: ConnectionId,
        scratch: &mut [u8],
        receiver: &mut impl Receiver,
    ) -> Result<bool, ConnectionError> {
        let (outcome, unfilled_len) = match receiver.get_unfilled(id) {
            Some(unfilled) => {
                let len = unfilled.len();
                let slices = &mut [IoSliceMut::new(unfilled), IoSliceMut::new(&mut scratch[..LOOKAHEAD_LEN])];
                (rustix::io::readv(&self.descriptor, slices), len)
            }
            None => (net::recv(&self.descriptor, &mut *scratch, RecvFlags::empty()).map(|(len, _)| len), 0),
        };
        let len = match (outcome, self.send_error) {
            (Ok(len @ 1..), _) => len,
            (Err(Errno::AGAIN | Errno::INTR), None) => return Ok(false),
            (_, Some(error)) | (Err(error), None) => return Err(describe_error(error)),
            (Ok(0), None) => {
                return Err(ConnectionError { description: "TCP: closed by the peer".into(), is_refusal: false });
            }
        };
        if unfilled_len > 0 {
            receiver.mark_filled(id, len.min(unfilled_len));
        }
        if len > unfilled_len {
            receiver.receive_bytes(id, &mut scratch[..len - unfilled_len]);
        }
        Ok(true)
    }
}
