//! Wakes a rank through a socket that its host's reactor watches, with no thread in between.
//!
//! The socket is an abstract datagram one, so a sender needs one descriptor for all its peers. A datagram carries no
//! data: whoever else sends one only causes a poll.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

/// A rank's words in the segment.
#[repr(C)]
pub(crate) struct WakeupAddress {
    name: AtomicU64,
    /// Nonzero while the rank's reactor watches the socket.
    is_watched: AtomicU32,
}

/// The socket from which a process sends, once it has a peer that needs it.
pub(crate) struct WakeupSender(LazyLock<Option<OwnedFd>>);

fn create_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

fn get_socket_address(name: u64) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("rankwire-wakeup-{name:016x}").as_bytes())?)
}

impl WakeupAddress {
    /// Creates the rank's socket.
    pub fn bind(&self) -> io::Result<OwnedFd> {
        let (socket, name) = (create_socket()?, crate::link::random()? as u64);
        net::bind(&socket, &get_socket_address(name)?)?;
        self.name.store(name, Relaxed);
        Ok(socket)
    }

    pub fn set_watched(&self, is_watched: bool) {
        self.is_watched.store(is_watched.into(), Release);
    }
}

impl WakeupSender {
    pub fn new() -> WakeupSender {
        WakeupSender(LazyLock::new(|| create_socket().ok()))
    }

    /// Returns whether the rank has been woken.
    pub fn try_wake(&self, address: &WakeupAddress) -> bool {
        let send = |socket| -> io::Result<usize> {
            Ok(net::sendto(socket, &[0], SendFlags::NOSIGNAL, &get_socket_address(address.name.load(Relaxed))?)?)
        };
        address.is_watched.load(Acquire) != 0 && self.0.as_ref().is_some_and(|socket| send(socket).is_ok())
    }
}
