//! A root address for a job on one machine.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with, sockopt};

/// A free loopback port for rank 0 to listen on. While this lives, the system gives the port to nobody else.
pub struct LoopbackPort {
    address: SocketAddrV4,
    /// Bound but not listening, which leaves a listener free to bind too.
    _socket: OwnedFd,
}

impl LoopbackPort {
    /// Finds one.
    pub fn reserve() -> io::Result<LoopbackPort> {
        let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
        Ok(LoopbackPort { address: getsockname(&socket)?.try_into()?, _socket: socket })
    }

    /// The root address.
    pub fn address(&self) -> SocketAddrV4 {
        self.address
    }
}
