//! A member's side of joining: it calls the root until that answers.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use bytemuck::bytes_of;
use rankwire_core::{Error, Result};
use rankwire_network::TlsError;

use super::claim::{Claim, MAGIC};
use super::tls_stream::{TlsStream, set_timeout};
use super::{EXIT_CHECK_INTERVAL, REJOIN_ADVICE, SLACK, Ticket, hear};
use crate::PROTOCOL;

/// The longest wait for one step of one attempt.
const ATTEMPT: Duration = Duration::from_secs(5);
/// Shorter, since a restarted root's name may lead to its old address for a while, where nothing answers.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) fn join(ticket: Ticket<'_>) -> Result<TlsStream> {
    let (Ticket { rank, address, timeout, .. }, start, mut pause) = (ticket, Instant::now(), FIRST_PAUSE);
    loop {
        match call(ticket, PROTOCOL) {
            Ok(answer) => return answer,
            Err(error) if start.elapsed() >= timeout => {
                return Err(Error::transport(format_args!(
                    "rank {rank} did not find rank 0 at {address} within {timeout:?} ({error}); check that it is \
                     running and has not started the job without this process, or raise RANKWIRE_START_TIMEOUT; \
                     {REJOIN_ADVICE}"
                )));
            }
            Err(_) => std::thread::sleep(pause),
        }
        if start.elapsed() >= EXIT_CHECK_INTERVAL {
            ticket.check_exits()?;
        }
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
}

/// One attempt. The outer error is worth another: even the root's name may not exist yet.
pub(super) fn call(ticket: Ticket<'_>, version: u32) -> io::Result<Result<TlsStream>> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in ticket.address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| call_at(address, ticket, version));
    }
    outcome
}

fn call_at(at: SocketAddr, ticket: Ticket<'_>, version: u32) -> io::Result<Result<TlsStream>> {
    let Ticket { rank, size, address, credentials, timeout, .. } = ticket;
    let socket = TcpStream::connect_timeout(&at, CONNECT_TIMEOUT.min(timeout))?;
    if socket.local_addr()? == at {
        // TCP connects a socket to itself if it is given the port that it calls. That would keep the root from listening.
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    set_timeout(&socket, ATTEMPT.min(timeout))?;
    let (mut stream, mut reply) = (TlsStream::connect(socket, credentials)?, [0; MAGIC.len()]);
    let outcome =
        stream.write_all(bytes_of(&Claim::new(version, rank, size))).and_then(|()| stream.read_exact(&mut reply));
    let tls_error = outcome.as_ref().err().and_then(io::Error::get_ref).and_then(|it| it.downcast_ref::<TlsError>());
    if tls_error.is_some_and(TlsError::is_untrusted_key) {
        return Ok(Err(Error::config("token", format_args!("those of rank {rank} and of rank 0 at {address} differ"))));
    }
    if tls_error.is_some() || outcome.map(|()| reply != MAGIC)? {
        let problem = format_args!("what listens at {address} is not a rankwire job, or is one of an older version");
        return Ok(Err(Error::config("root", problem)));
    }
    set_timeout(&stream.socket, timeout.saturating_add(SLACK))?;
    Ok(hear(&mut stream).map(|_| stream))
}
