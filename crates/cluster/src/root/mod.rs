//! Finds the job through its first process, which listens at an address that all were given.
//!
//! Each connection is under TLS, with a key that both sides derive from the job's token. Once all have joined, the root
//! stops accepting and relays the members' all-gathers.

mod claim;
mod listener;
mod loopback;
mod member;
#[cfg(test)]
mod tests;
mod tls_stream;
mod token;

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener};
use std::time::Duration;

use rankwire_core::{Error, Result};
use rankwire_network::Credentials;

pub use loopback::LoopbackPort;
use tls_stream::TlsStream;
pub use token::Token;

use crate::{Bootstrap, PeerError};

/// The most processes in a job. The root holds a connection to each.
const MAX_PROCESSES: usize = 1 << 16;
/// The longest message, far above the addresses of that many processes.
const MAX_MESSAGE: u64 = 1 << 30;
/// How much longer than the root a member waits, so that it hears the root's verdict.
const SLACK: Duration = Duration::from_secs(5);

/// Ends the error of a process that has waited in vain, since it cannot tell whether it is early or late.
const REJOIN_ADVICE: &str = "a running job refuses a process, unless it is a service with `distributed()` that has \
                             lost the one with the same rank";

/// How often a process that waits for the others asks its [`ExitCheck`].
const EXIT_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Returns a process that the launcher has seen exit, and how it did. The job cannot start without it.
pub type ExitCheck<'a> = &'a (dyn Fn() -> Option<(usize, String)> + Sync);

/// What the root tells a member: everyone's entries, or why the job is off.
type Verdict = Result<Vec<Vec<u8>>, String>;

/// A job whose processes were each given their rank, the size, the root address and the token.
pub struct Root {
    rank: usize,
    /// The root's connections to ranks 1 and up, or a member's to the root.
    streams: Vec<TlsStream>,
    listener: Option<TcpListener>,
    credentials: Credentials,
}

/// What a process was given.
#[derive(Clone, Copy)]
struct Ticket<'a> {
    rank: usize,
    size: usize,
    address: &'a str,
    credentials: &'a Credentials,
    timeout: Duration,
    find_exit: ExitCheck<'a>,
}

impl Ticket<'_> {
    fn check_exits(&self) -> Result<()> {
        (self.find_exit)().map_or(Ok(()), |(rank, how)| {
            Err(PeerError::create(rank, format_args!("rank {rank} did not join the job: {how}; see its output")))
        })
    }
}

impl Root {
    /// Waits until all `size` processes have joined, for at most about `timeout`. They may start in any order. Rank 0
    /// listens at `address`, which is a host and a port.
    pub fn join(rank: usize, size: usize, address: &str, token: &Token, timeout: Duration) -> Result<Root> {
        Root::join_with_exit_check(rank, size, address, token, timeout, &|| None)
    }

    /// Like [`Root::join`], but fails as soon as `find_exit` returns a process.
    pub fn join_with_exit_check(
        rank: usize,
        size: usize,
        address: &str,
        token: &Token,
        timeout: Duration,
        find_exit: ExitCheck<'_>,
    ) -> Result<Root> {
        Root::join_with_listener(rank, size, address, token, timeout, find_exit, None)
    }

    /// Rank 0 may be given a nonblocking `listener` that is bound to `address` already.
    pub(crate) fn join_with_listener(
        rank: usize,
        size: usize,
        address: &str,
        token: &Token,
        timeout: Duration,
        find_exit: ExitCheck<'_>,
        listener: Option<TcpListener>,
    ) -> Result<Root> {
        if !(1..=MAX_PROCESSES).contains(&size) {
            return Err(Error::config("size", format_args!("{size} is outside 1..={MAX_PROCESSES}")));
        }
        if rank >= size {
            return Err(Error::config("rank", format_args!("{rank} is not below the size, {size}")));
        }
        let port = address.rsplit_once(':').filter(|(host, _)| !host.is_empty()).map(|(_, port)| port.parse::<u16>());
        if !matches!(port, Some(Ok(1..))) {
            return Err(Error::config("root", format_args!("{address:?} is not a host and port, such as node1:7400")));
        }
        let credentials = token.derive_credentials()?;
        let ticket = Ticket { rank, size, address, credentials: &credentials, timeout, find_exit };
        let listener =
            (rank == 0 && size > 1).then(|| listener.map_or_else(|| listener::listen(ticket), Ok)).transpose()?;
        let streams = match &listener {
            Some(listener) => listener::gather(ticket, listener)?,
            None if rank == 0 => Vec::new(),
            None => vec![member::join(ticket)?],
        };
        Ok(Root { rank, streams, listener, credentials })
    }
}

impl Bootstrap for Root {
    fn index(&self) -> usize {
        self.rank
    }

    fn all_gather(&mut self, entry: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if self.rank > 0 {
            send(&mut self.streams[0], &entry).map_err(|error| left(0, &error))?;
            return hear(&mut self.streams[0]);
        }
        let others =
            self.streams.iter_mut().zip(1..).map(|(stream, rank)| receive(stream).map_err(|error| left(rank, &error)));
        let entries = std::iter::once(Ok(entry)).chain(others).collect();
        tell(&mut self.streams, entries)
    }

    fn get_credentials(&self) -> Option<Credentials> {
        Some(self.credentials.clone())
    }

    fn get_route_ip(&self) -> Option<IpAddr> {
        let addresses = self.streams.iter().filter_map(|stream| stream.socket.local_addr().ok());
        addresses.map(|address| address.ip().to_canonical()).find(|ip| !ip.is_loopback())
    }

    fn take_listener(&mut self) -> Option<TcpListener> {
        self.listener.take()
    }
}

fn left(rank: usize, error: &io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => format!("rank {rank} fell silent during start-up"),
        _ => format!("rank {rank} left during start-up ({error}); see its output"),
    };
    PeerError::create(rank, message)
}

/// Gives members the root's verdict. One that has gone is noticed at the next step.
fn tell<'a>(
    streams: impl IntoIterator<Item = &'a mut TlsStream>,
    verdict: Result<Vec<Vec<u8>>>,
) -> Result<Vec<Vec<u8>>> {
    let message = postcard::to_vec(&verdict.as_ref().map_err(Error::to_string)).map_err(Error::other)?;
    streams.into_iter().for_each(|stream| drop(send(stream, &message)));
    verdict
}

fn hear(root: impl Read) -> Result<Vec<Vec<u8>>> {
    let message = receive(root).map_err(|error| left(0, &error))?;
    let verdict: Verdict = postcard::from_bytes(&message).map_err(Error::other)?;
    verdict.map_err(|message| PeerError::create(0, message))
}

fn send(mut stream: impl Write, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u64).to_le_bytes(), message].concat())
}

fn receive(mut stream: impl Read) -> io::Result<Vec<u8>> {
    let (mut len, mut message) = ([0; 8], Vec::new());
    stream.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    let read = stream.take(len.min(MAX_MESSAGE)).read_to_end(&mut message)?;
    if read as u64 == len { Ok(message) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
