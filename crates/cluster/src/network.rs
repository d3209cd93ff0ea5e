//! Starts the transport between machines. Every process of the job makes the same calls.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::ops::Range;

use rankwire_core::{Error, Rank, Result};
use rankwire_network::{Backend, Credentials, JobId, KeyPair, Network, Port, Process, Settings};
use rankwire_tcp::{HostAddresses, PeerAddress, Tcp};
use rankwire_ucx::{Devices, JobSize, Remote, Ucx, Worker};

use crate::Bootstrap;
use crate::exchange::exchange;
use crate::plan::{Plan, Routing};

/// Whether this machine has an active InfiniBand or RoCE port, and UCX to use it with.
pub(crate) fn has_rdma() -> bool {
    let list = |directory| std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut ports = list("/sys/class/infiniband".into()).flat_map(|device| list(device.join("ports")));
    let is_active = |state: String| state.trim_end().ends_with(": ACTIVE");
    ports.any(|port| std::fs::read_to_string(port.join("state")).is_ok_and(is_active))
        && rankwire_ucx::version().is_ok()
}

/// Agrees on the job's id and keys. `ranks` has those of each process.
pub(crate) fn exchange_settings(bootstrap: &mut dyn Bootstrap, plan: &Plan, ranks: &[Range<Rank>]) -> Result<Settings> {
    let from_token = bootstrap.get_credentials().filter(|_| plan.is_encrypted);
    let key_pair = (plan.is_encrypted && from_token.is_none()).then(KeyPair::generate).transpose();
    let public_key = key_pair.as_ref().map(|pair| pair.as_ref().map(KeyPair::get_public_key)).map_err(Error::clone);
    let entries = exchange(bootstrap, public_key.and_then(|key| Ok((JobId::generate()?, key))))?;
    let trusted_keys: Vec<_> = entries.iter().filter_map(|&(_, key)| key).collect();
    let from_keys = key_pair?.map(|key_pair| Credentials::new(&key_pair, &trusted_keys)).transpose()?;
    Ok(Settings {
        job_id: entries[0].0,
        processes: ranks.iter().map(|ranks| Process { ranks: ranks.clone(), incarnation: 0 }).collect(),
        local_index: bootstrap.index(),
        peer_timeout: plan.peer_timeout,
        credentials: from_token.or(from_keys),
    })
}

pub(crate) fn start_network<B: Backend>(
    bootstrap: &mut dyn Bootstrap,
    plan: &Plan,
    backend: Result<B>,
    settings: Settings,
) -> Result<Vec<Port<B>>> {
    let started = backend.and_then(|backend| Network::start(backend, settings));
    // In a step of its own, so that no process waits for a peer whose set-up has failed.
    exchange(bootstrap, started.as_ref().map(drop).map_err(Error::clone))?;
    let (network, ports) = started?;
    exchange(bootstrap, network.wait_for_connections(plan.start_timeout))?;
    Ok(ports)
}

/// Returns a port for each local rank.
pub(crate) fn connect_tcp(
    bootstrap: &mut dyn Bootstrap,
    plan: &Plan,
    ranks: &[Range<Rank>],
) -> Result<Vec<rankwire_tcp::Port>> {
    let settings = exchange_settings(bootstrap, plan, ranks)?;
    let hosts = exchange(bootstrap, HostAddresses::read())?;
    let host = &hosts[bootstrap.index()];
    let bound = bind_listener(bootstrap, plan, host, hosts.iter().all(|other| other == host));
    let addresses = exchange(bootstrap, bound.as_ref().map(|(_, address)| address.clone()).map_err(Error::clone))?;
    let backend = Tcp::new(bound?.0, addresses.iter().map(|address| address.select(host)).collect());
    start_network(bootstrap, plan, backend, settings)
}

/// A job whose processes all have the same addresses `is_local`, and stays on loopback.
fn bind_listener(
    bootstrap: &mut dyn Bootstrap,
    plan: &Plan,
    host: &HostAddresses,
    is_local: bool,
) -> Result<(TcpListener, PeerAddress)> {
    let interface_ip = plan.interface.as_deref().map(HostAddresses::resolve_interface).transpose()?;
    let is_suitable = |listener: &TcpListener| {
        let has_ip = |ip: IpAddr| ip.is_unspecified() || interface_ip.is_none_or(|expected| ip == expected);
        listener.local_addr().is_ok_and(|address| Some(address.port()) == plan.port && has_ip(address.ip()))
    };
    let ip = interface_ip.or(is_local.then_some(Ipv4Addr::LOCALHOST.into()));
    let listener = match bootstrap.take_listener().filter(is_suitable) {
        Some(listener) => listener,
        None => rankwire_tcp::bind_listener(ip, plan.port.unwrap_or(0))?,
    };
    let address = PeerAddress::new(&listener, host.clone(), interface_ip.or(bootstrap.get_route_ip()))?;
    Ok((listener, address))
}

/// Connects to the processes whose indices are in `far`. Returns a port for each local rank, or `None` if UCX was chosen
/// automatically and some process cannot open an RDMA device with it.
pub(crate) fn connect_ucx(
    bootstrap: &mut dyn Bootstrap,
    plan: &Plan,
    ranks: &[Range<Rank>],
    far: &[usize],
    job_size: JobSize,
) -> Result<Option<Vec<rankwire_ucx::Port>>> {
    let devices = if plan.routing == Routing::Auto { Devices::Rdma } else { Devices::All };
    let mut worker = Worker::new(job_size, devices);
    let address = match worker.as_mut().map_err(|error| error.clone()).and_then(Worker::get_address) {
        Err(error) if devices == Devices::Rdma => {
            tracing::warn!(%error, "UCX cannot use this machine's RDMA devices, so the job uses TCP");
            Ok(None)
        }
        address => address.map(Some),
    };
    let Some(addresses) = exchange(bootstrap, address)?.into_iter().collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let settings = exchange_settings(bootstrap, plan, ranks)?;
    let create_remote = |&index: &usize| Remote { index, first_rank: ranks[index].start, address: &addresses[index] };
    let remotes = Vec::from_iter(far.iter().map(create_remote));
    let backend = worker.and_then(|worker| Ucx::new(worker, bootstrap.index(), &remotes));
    start_network(bootstrap, plan, backend, settings).map(Some)
}
