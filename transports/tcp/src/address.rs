//! Chooses the address at which one process reaches another.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use if_addrs::{IfAddr, Interface};
use rankwire_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// The addresses of a process's network namespace, each with its subnet's prefix length. Loopback is left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostAddresses(Vec<(IpAddr, u8)>);

/// IPv4 first. An IPv6 link-local address is of no use without the remote side's scope.
fn list_interfaces() -> io::Result<Vec<Interface>> {
    let mut interfaces = if_addrs::get_if_addrs()?;
    interfaces.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
    interfaces.sort_by_key(|interface| (!interface.is_oper_up(), interface.ip().is_ipv6()));
    Ok(interfaces)
}

fn is_in_subnet(ip: IpAddr, (member, prefix_len): (IpAddr, u8)) -> bool {
    let common_len = match (ip, member) {
        (IpAddr::V4(ip), IpAddr::V4(member)) => (ip.to_bits() ^ member.to_bits()).leading_zeros(),
        (IpAddr::V6(ip), IpAddr::V6(member)) => (ip.to_bits() ^ member.to_bits()).leading_zeros(),
        _ => return false,
    };
    common_len >= prefix_len.into()
}

impl HostAddresses {
    /// Those of this process.
    pub fn read() -> Result<HostAddresses> {
        let interfaces = list_interfaces()?.into_iter().filter(|interface| !interface.is_loopback());
        let get_subnet = |interface: Interface| match interface.addr {
            IfAddr::V4(address) => (address.ip.into(), address.prefixlen),
            IfAddr::V6(address) => (address.ip.into(), address.prefixlen),
        };
        Ok(HostAddresses(interfaces.map(get_subnet).collect()))
    }

    /// The address that the `interface` setting selects: a device's name, or one of its addresses.
    pub fn resolve_interface(interface: &str) -> Result<IpAddr> {
        let interfaces = list_interfaces()?;
        let found = interfaces.iter().find(|it| it.name == interface || interface.parse() == Ok(it.ip()));
        found.map(Interface::ip).ok_or_else(|| {
            let known: Vec<_> = interfaces.iter().map(|it| format!("{} ({})", it.name, it.ip())).collect();
            Error::config("interface", format_args!("{interface:?} is none of {}", known.join(", ")))
        })
    }
}

/// Where a process listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerAddress {
    port: u16,
    /// An address that is known to work, or is the only one.
    preferred_ip: Option<IpAddr>,
    host: HostAddresses,
}

impl PeerAddress {
    /// The address of `listener` on `host`. `route_ip` is the local address of a connection to another process, if any.
    pub fn new(listener: &TcpListener, host: HostAddresses, route_ip: Option<IpAddr>) -> Result<PeerAddress> {
        let bound = listener.local_addr()?;
        let route_ip = route_ip.map(|ip| ip.to_canonical()).filter(|ip| !ip.is_loopback());
        let preferred_ip = if bound.ip().is_unspecified() { route_ip } else { Some(bound.ip()) };
        Ok(PeerAddress { port: bound.port(), preferred_ip, host })
    }

    /// The address that a process on `local` should connect to.
    pub fn select(&self, local: &HostAddresses) -> SocketAddr {
        // An address that both have, such as a container bridge's, leads back to the local host.
        let candidates = self.host.0.iter().map(|&(ip, _)| ip).filter(|&ip| local.0.iter().all(|own| own.0 != ip));
        let in_subnet = candidates.clone().find(|&ip| local.0.iter().any(|&subnet| is_in_subnet(ip, subnet)));
        let ip = self.preferred_ip.or(in_subnet).or(candidates.clone().next());
        SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_host(ips: &[&str]) -> HostAddresses {
        HostAddresses(ips.iter().map(|ip| (ip.parse().unwrap(), 24)).collect())
    }

    #[test]
    fn a_known_route_is_preferred_and_then_a_common_subnet() {
        let local = create_host(&["172.17.0.1", "10.0.0.1"]);
        let select = |preferred_ip: Option<&str>, ips: &[&str]| {
            let preferred_ip = preferred_ip.map(|ip| ip.parse().unwrap());
            PeerAddress { port: 7, preferred_ip, host: create_host(ips) }.select(&local).to_string()
        };
        assert_eq!(select(Some("10.9.0.2"), &["10.0.0.2", "10.9.0.2"]), "10.9.0.2:7");
        assert_eq!(select(None, &["172.17.0.1", "10.9.0.2", "10.0.0.2"]), "10.0.0.2:7");
        assert_eq!(select(None, &["172.17.0.1", "10.9.0.2"]), "10.9.0.2:7");
        assert_eq!(select(None, &["172.17.0.1", "10.0.0.1"]), "127.0.0.1:7");
    }

    #[test]
    fn an_interface_is_found_by_name_or_address() {
        for interface in ["lo", "127.0.0.1"] {
            assert_eq!(HostAddresses::resolve_interface(interface).unwrap(), Ipv4Addr::LOCALHOST);
        }
        assert!(HostAddresses::resolve_interface("none0").unwrap_err().to_string().contains("lo (127.0.0.1)"));
    }
}
