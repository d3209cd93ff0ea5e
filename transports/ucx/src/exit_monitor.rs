//! Detects the exit of peer processes on this machine, through the kernel.
//!
//! UCX's shared memory has no connection that could break. Its keepalive polls `/proc`, where a killed process remains
//! until its parent reaps it. InfiniBand waits for its retransmissions to time out.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rankwire_network::PollScope;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

/// The worker's value in epoll events. A peer's is its index.
const WORKER_KEY: u64 = u64::MAX;
/// A check is a system call, which takes as long as a message through shared memory. So a tight loop reads the clock at
/// one poll in this many, and checks at this interval.
const CLOCK_STRIDE: u32 = 32;
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct ExitMonitor {
    epoll: OwnedFd,
    /// Closing a descriptor would remove it from `epoll`.
    _worker_events: OwnedFd,
    pidfds: Vec<OwnedFd>,
    poll_count: u32,
    last_check: Instant,
}

impl ExitMonitor {
    pub fn new(worker_events: OwnedFd) -> io::Result<ExitMonitor> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &worker_events, EventData::new_u64(WORKER_KEY), EventFlags::IN)?;
        let last_check = Instant::now();
        Ok(ExitMonitor { epoll, _worker_events: worker_events, pidfds: Vec::new(), poll_count: 0, last_check })
    }

    pub fn add_peer(&mut self, peer_index: usize, pidfd: OwnedFd) -> io::Result<()> {
        epoll::add(&self.epoll, &pidfd, EventData::new_u64(peer_index as u64), EventFlags::IN | EventFlags::ONESHOT)?;
        self.pidfds.push(pidfd);
        Ok(())
    }

    /// A descriptor that is readable when a peer has exited, or the worker has an event.
    pub fn open_event_descriptor(&self) -> io::Result<OwnedFd> {
        self.epoll.try_clone()
    }

    /// Counts a poll, and returns whether it should call [`ExitMonitor::take_exited_peers`].
    #[inline]
    pub fn is_check_due(&mut self, scope: PollScope) -> bool {
        self.poll_count = self.poll_count.wrapping_add(1);
        let is_overdue = || self.poll_count.is_multiple_of(CLOCK_STRIDE) && self.last_check.elapsed() >= CHECK_INTERVAL;
        !self.pidfds.is_empty() && (scope == PollScope::All || is_overdue())
    }

    /// The indices of the peers that have exited since the last call. It does not block.
    pub fn take_exited_peers(&mut self) -> impl Iterator<Item = usize> + use<> {
        self.last_check = Instant::now();
        let mut events = Vec::with_capacity(self.pidfds.len() + 1);
        // After an interruption the descriptor is still readable, so the caller tries again.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
        events.into_iter().map(|event| event.data.u64()).filter(|&key| key != WORKER_KEY).map(|key| key as usize)
    }
}
