//! The socket on which a process accepts connections.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use rankwire_core::{Error, Result};
use rustix::io::Errno;
use rustix::net::{bind, listen, sockopt};

use crate::socket::create_socket;

/// Listens at `ip`, or with `None` at all addresses. With `port` 0 the system chooses one.
pub fn bind_listener(ip: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let listener = match bind_to(SocketAddr::new(ip.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port)) {
        Err(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) if ip.is_none() => bind_to((Ipv4Addr::UNSPECIFIED, port).into()),
        outcome => outcome,
    };
    listener.map_err(|error| {
        let (error, ip) = (io::Error::from(error), ip.map(|ip| format!(" of {ip}")).unwrap_or_default());
        Error::transport(format_args!(
            "cannot listen on TCP port {port}{ip}: {error}; each process of a machine needs a free RANKWIRE_PORT, or none"
        ))
    })
}

fn bind_to(address: SocketAddr) -> Result<TcpListener, Errno> {
    let socket = create_socket(address)?;
    // An earlier job's connections may still be in TIME_WAIT.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    bind(&socket, &address)?;
    // All peers may connect at once. The kernel lowers the backlog to its own limit.
    listen(&socket, i32::MAX)?;
    Ok(socket.into())
}
