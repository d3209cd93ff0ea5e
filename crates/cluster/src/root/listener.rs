//! The root's side of joining: it listens until every rank has come.
//!
//! A caller costs one descriptor and a bounded handshake until it proves itself, and nothing waits for it.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of_mut};
use rankwire_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::claim::{Claim, MAGIC};
use super::tls_stream::{TlsStream, set_timeout};
use super::{EXIT_CHECK_INTERVAL, REJOIN_ADVICE, Ticket, member, tell};
use crate::{PROTOCOL, PeerError, other_version};

/// The most callers that have not proved themselves. The oldest makes way, and calls again if it is a member.
const CALLERS: usize = 128;
/// The longest that a caller has to prove itself.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the root of a job that is off stays to tell those who come late.
const GRACE: Duration = Duration::from_secs(1);
/// The most missing ranks that an error lists.
const LISTED: usize = 8;

struct Caller {
    stream: TlsStream,
    remote: SocketAddr,
    start: Instant,
}

impl Caller {
    /// Reads from the socket once, so that no caller can hold up the others.
    fn read_claim(&mut self) -> io::Result<Option<Claim>> {
        match self.stream.receive() {
            Ok(false) => {
                return Err(io::Error::other("it hung up during the handshake, as one with a wrong token does"));
            }
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return Err(error),
            _ if self.stream.get_buffered_len() < size_of::<Claim>() => return Ok(None),
            _ => {}
        }
        let mut claim = Claim::zeroed();
        self.stream.read_exact(bytes_of_mut(&mut claim)).map(|()| Some(claim))
    }

    fn reject(self, problem: impl Display) {
        tracing::warn!(remote = %self.remote, %problem, "closed a connection that did not join the job");
    }
}

struct JoinListener<'a> {
    ticket: Ticket<'a>,
    listener: &'a TcpListener,
    callers: VecDeque<Caller>,
    /// By rank. The root's own place stays empty.
    members: Vec<Option<TlsStream>>,
    /// Why the job is off, and since when.
    off: Option<(String, Instant)>,
}

/// Returns the connections to ranks 1 and up.
pub(super) fn gather(ticket: Ticket<'_>, listener: &TcpListener) -> Result<Vec<TlsStream>> {
    let start = Instant::now();
    let members = (0..ticket.size).map(|_| None).collect();
    let mut join_listener = JoinListener { ticket, listener, callers: VecDeque::new(), members, off: None };
    let mut last_exit_check = start;
    loop {
        let left = match &join_listener.off {
            Some((why, since)) => GRACE.checked_sub(since.elapsed()).ok_or_else(|| Error::transport(why))?,
            None if join_listener.missing().next().is_none() => break,
            None => ticket.timeout.saturating_sub(start.elapsed()),
        };
        if join_listener.off.is_none() && left.is_zero() {
            let error = Error::transport(join_listener.absence());
            return tell(join_listener.members.iter_mut().flatten(), Err(error)).map(|_| Vec::new());
        }
        if join_listener.off.is_none() && last_exit_check.elapsed() >= EXIT_CHECK_INTERVAL {
            last_exit_check = Instant::now();
            if let Err(error) = ticket.check_exits() {
                return tell(join_listener.members.iter_mut().flatten(), Err(error)).map(|_| Vec::new());
            }
        }
        if let Err(error) = join_listener.serve(left.min(EXIT_CHECK_INTERVAL)) {
            let why = format!("rank 0 cannot take connections at {}: {error}", ticket.address);
            return tell(join_listener.members.iter_mut().flatten(), Err(Error::transport(why))).map(|_| Vec::new());
        }
    }
    let mut members: Vec<_> = join_listener.members.into_iter().flatten().collect();
    tell(&mut members, Ok(Vec::new())).map(|_| members)
}

pub(super) fn listen(ticket: Ticket<'_>) -> Result<TcpListener> {
    let listener = TcpListener::bind(ticket.address).map_err(|error| {
        // The address may be taken, or be another machine's, because another process is rank 0.
        let taken = matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable);
        match taken.then(|| member::call(ticket, PROTOCOL)) {
            Some(Ok(Err(verdict))) if PeerError::find_in(&verdict).is_some() => verdict,
            _ => Error::transport(format_args!(
                "rank 0 cannot listen at {}: {error}; RANKWIRE_ROOT must be a free port on rank 0's own machine",
                ticket.address
            )),
        }
    })?;
    listener.set_nonblocking(true)?;
    // All the members may call at once.
    rustix::net::listen(&listener, i32::MAX).map_err(io::Error::from)?;
    Ok(listener)
}

impl JoinListener<'_> {
    fn missing(&self) -> impl Iterator<Item = usize> {
        (1..self.ticket.size).filter(|&rank| self.members[rank].is_none())
    }

    fn absence(&self) -> String {
        let listed: Vec<_> = self.missing().take(LISTED).map(|rank| rank.to_string()).collect();
        let who = match self.missing().count() {
            1 => format!("rank {}", listed[0]),
            ..=LISTED => format!("ranks {}", listed.join(", ")),
            count => format!("ranks {} and {} more", listed.join(", "), count - LISTED),
        };
        let Ticket { address, timeout, .. } = self.ticket;
        format!(
            "{who} did not join the job at {address} within {timeout:?}; start every rank, or raise \
             RANKWIRE_START_TIMEOUT; {REJOIN_ADVICE}"
        )
    }

    /// Waits at most `left` for something to happen, and deals with it.
    fn serve(&mut self, left: Duration) -> io::Result<()> {
        let fds = self.callers.iter().map(|caller| caller.stream.socket.as_fd()).chain([self.listener.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut fds, Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        for (mut caller, is_ready) in std::mem::take(&mut self.callers).into_iter().zip(ready) {
            match if is_ready { caller.read_claim() } else { Ok(None) } {
                Ok(Some(claim)) => self.admit(caller, claim),
                Ok(None) if caller.start.elapsed() < HANDSHAKE_TIMEOUT => self.callers.push_back(caller),
                Ok(None) => caller.reject(format_args!("its handshake did not complete within {HANDSHAKE_TIMEOUT:?}")),
                Err(error) => caller.reject(error),
            }
        }
        (0..CALLERS / 4).try_for_each(|_| self.accept())?;
        // A member that has gone since it joined may yet be started again.
        if self.missing().next().is_none() {
            self.members.iter_mut().for_each(|member| drop(member.take_if(|stream| has_gone(stream))));
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        let (socket, remote) = match self.listener.accept() {
            Ok(accepted) => accepted,
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                return self.callers.pop_front().map(|oldest| oldest.reject(&error)).ok_or(error);
            }
            // Nobody is calling, or the caller has hung up.
            Err(_) => return Ok(()),
        };
        if socket.set_nonblocking(true).is_ok() {
            let stream = TlsStream::accept(socket, self.ticket.credentials)?;
            self.callers.push_back(Caller { stream, remote, start: Instant::now() });
        }
        if self.callers.len() > CALLERS
            && let Some(oldest) = self.callers.pop_front()
        {
            oldest.reject(format_args!("it is the oldest of more than {CALLERS} incomplete handshakes"));
        }
        Ok(())
    }

    fn admit(&mut self, caller: Caller, claim: Claim) {
        let Some(claim) = claim.parse() else { return caller.reject("it is not joining a job") };
        let (Ticket { size, timeout, .. }, mut stream) = (self.ticket, caller.stream);
        if set_timeout(&stream.socket, timeout).and_then(|()| stream.write_all(&MAGIC)).is_err() {
            return;
        }
        let why = match (claim, &self.off) {
            (_, Some((why, _))) => return drop(tell([&mut stream], Err(Error::transport(why)))),
            ((version, rank, _), _) if version != PROTOCOL => other_version(rank, version),
            ((_, rank, theirs), _) if theirs != size || rank >= size => {
                format!("rank {rank} was given the size {theirs}, and rank 0 the size {size}")
            }
            ((_, rank, _), _) if rank == 0 || self.members[rank].as_ref().is_some_and(|first| !has_gone(first)) => {
                format!("two processes were given rank {rank}; each needs its own RANKWIRE_RANK")
            }
            ((_, rank, _), _) => return self.members[rank] = Some(stream),
        };
        drop(tell(self.members.iter_mut().flatten().chain([&mut stream]), Err(Error::transport(&why))));
        self.off = Some((why, Instant::now()));
    }
}

/// A member sends nothing while it waits, so anything to read is the end of its connection.
fn has_gone(stream: &TlsStream) -> bool {
    poll(&mut [PollFd::new(&stream.socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
