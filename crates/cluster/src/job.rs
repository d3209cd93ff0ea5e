//! Connects the processes that a bootstrap has found.

use std::ops::Range;

use rankwire_core::transport::Communicator;
use rankwire_core::{Error, Level, Rank, Result, Settings, Topology};
use rankwire_network::Backend;
use rankwire_shm::{Process, Rendezvous};
use rankwire_ucx::JobSize;
use serde::{Deserialize, Serialize};

use crate::cores::{CpuResources, JobLayout};
use crate::exchange::exchange;
use crate::mixed::{Mixed, Route};
use crate::plan::{Plan, Routing};
use crate::{Bootstrap, Causal, network};

/// Far above any real job, and below what a frame can number.
const MAX_RANKS: usize = 1 << 24;

/// One process's part of a connected job.
pub struct Ends {
    /// One for each of its ranks, in order.
    pub ends: Vec<Box<dyn Communicator>>,
    /// How many cores it has to itself.
    pub cores: usize,
    /// Of the whole job.
    pub topology: Topology,
    /// By process.
    pub(crate) ranks: Vec<Range<Rank>>,
    pub(crate) resources: Vec<CpuResources>,
    pub(crate) tcp_network: Option<rankwire_network::Network<rankwire_tcp::Tcp>>,
}

#[derive(Serialize, Deserialize)]
struct PeerInfo {
    plan: Plan,
    resources: CpuResources,
    shm: Vec<u8>,
    has_rdma: bool,
}

/// Connects every pair of ranks: by threads within a process, by shared memory within a machine, and otherwise by TCP
/// or UCX.
///
/// If any process fails to, all return its error. Ranks are numbered process by process.
pub fn connect(bootstrap: &mut dyn Bootstrap, plan: Plan) -> Result<Ends> {
    let rendezvous = (plan.routing == Routing::Auto).then(Rendezvous::new).transpose();
    let peer = rendezvous.as_ref().map_err(Error::clone).map(|rendezvous| PeerInfo {
        plan: plan.clone(),
        has_rdma: plan.routing == Routing::Auto && network::has_rdma(),
        resources: CpuResources::current(plan.ranks),
        shm: rendezvous.as_ref().map(Rendezvous::card).unwrap_or_default(),
    });
    let (peers, rendezvous) = (exchange(bootstrap, peer)?, rendezvous?);
    let ranks = number(&peers)?;
    let (own, size) = (bootstrap.index(), ranks.last().map_or(0, |last| last.end));
    let is_near = |index: usize| rendezvous.as_ref().is_some_and(|it| it.is_near(&peers[index].shm));
    let (near, far): (Vec<_>, Vec<_>) = (0..peers.len()).filter(|&index| index != own).partition(|&it| is_near(it));

    // Otherwise only the process that makes the shared memory would learn that there are too many ranks for it.
    let local_rank_count = near.iter().chain([&own]).map(|&index| ranks[index].len()).sum();
    exchange(bootstrap, if near.is_empty() { Ok(()) } else { rankwire_shm::footprint(local_rank_count).map(drop) })?;
    let JobLayout { topology, core_counts } = JobLayout::new(&Vec::from_iter(peers.iter().map(|peer| &peer.resources)));
    let get_host = |ranks: &Range<Rank>| topology.get_domain(Level::Host, ranks.start);
    let machine_process_count = ranks.iter().filter(|other| get_host(other) == get_host(&ranks[own])).count();
    let job_size = JobSize { process_count: peers.len(), machine_process_count };

    // All processes have far peers, or none has.
    let uses_ucx = plan.routing == Routing::Ucx || peers.iter().all(|peer| peer.has_rdma);
    let is_mixed = plan.ranks > 1 || !near.is_empty();
    let mut tcp_network = None;
    let ucx_ports = match uses_ucx && !far.is_empty() {
        true => network::connect_ucx(bootstrap, &plan, &ranks, &far, job_size)?,
        false => None,
    };
    let network = match ucx_ports {
        Some(ports) => box_network_ports(ports, is_mixed, rankwire_ucx::Port::poll_sparingly),
        None if far.is_empty() => Vec::new(),
        None => {
            let ports = network::connect_tcp(bootstrap, &plan, &ranks)?;
            tcp_network = ports.first().map(rankwire_tcp::Port::get_network);
            box_network_ports(ports, is_mixed, rankwire_tcp::Port::poll_sparingly)
        }
    };

    let processes: Vec<_> = peers
        .iter()
        .zip(&ranks)
        .map(|(peer, ranks)| Process { card: peer.shm.clone(), ranks: ranks.clone().collect() })
        .collect();
    let shm = rendezvous.filter(|_| !near.is_empty()).map(|it| it.connect(&processes, plan.start_timeout)).transpose();
    exchange(bootstrap, shm.as_ref().map(drop).map_err(Error::clone))?;

    let mut routes = vec![Route::Network; size];
    near.iter().for_each(|&index| routes[ranks[index].clone()].fill(Route::Shm));
    routes[ranks[own].clone()].fill(Route::Threads);
    let cores = core_counts[own];
    let threads =
        (plan.ranks > 1 || peers.len() == 1).then(|| rankwire_threads::connect(plan.ranks, plan.ranks <= cores));
    let ends = Mixed::combine(ranks[own].clone(), routes, threads, shm?, network);
    let resources = peers.into_iter().map(|peer| peer.resources).collect();
    Ok(Ends { ends, cores, topology, ranks, resources, tcp_network })
}

/// Connects every pair of processes by `backend` alone. Returns the end of this process's one rank, and the job's layout.
pub fn connect_over(
    bootstrap: &mut dyn Bootstrap,
    plan: Plan,
    backend: impl Backend,
) -> Result<(Box<dyn Communicator>, JobLayout)> {
    let peer = PeerInfo { plan: plan.clone(), resources: CpuResources::current(1), shm: Vec::new(), has_rdma: false };
    let problem = "on this transport each process is one rank; start more processes";
    let peer = if plan.ranks == 1 { Ok(peer) } else { Err(Error::config("ranks_per_process", problem)) };
    let peers = exchange(bootstrap, peer)?;
    let settings = network::exchange_settings(bootstrap, &plan, &number(&peers)?)?;
    let port = network::start_network(bootstrap, &plan, Ok(backend), settings)?.remove(0);
    Ok((Box::new(Causal::new(port)), JobLayout::new(&Vec::from_iter(peers.iter().map(|peer| &peer.resources)))))
}

/// A port that `is_mixed` with faster transports is polled sparingly. Any other is its rank's whole end.
fn box_network_ports<P: Communicator>(
    ports: Vec<P>,
    is_mixed: bool,
    poll_sparingly: fn(&mut P),
) -> Vec<Box<dyn Communicator>> {
    let box_port = |mut port| -> Box<dyn Communicator> {
        if !is_mixed {
            return Box::new(Causal::new(port));
        }
        poll_sparingly(&mut port);
        Box::new(port)
    };
    ports.into_iter().map(box_port).collect()
}

/// Each process's ranks, once it is clear that their settings agree.
fn number(peers: &[PeerInfo]) -> Result<Vec<Range<Rank>>> {
    const RANKS: &str = "ranks_per_process";
    let (mut ranks, mut size) = (Vec::new(), 0usize);
    for (index, PeerInfo { plan, .. }) in peers.iter().enumerate() {
        let first = &peers[0].plan;
        let differences = [
            ("transport", plan.routing != first.routing),
            ("encryption", plan.is_encrypted != first.is_encrypted),
            ("budget", plan.budget != first.budget),
            ("peer_timeout", plan.peer_timeout != first.peer_timeout),
        ];
        if let Some((setting, _)) = differences.into_iter().find(|(_, differs)| *differs) {
            return Err(Error::config(setting, format_args!("ranks 0 and {index} differ; give all the same")));
        }
        let start = size;
        size += Settings::check_ranks(plan.ranks).map_err(|error| match error {
            Error::Config { problem, .. } => Error::config(RANKS, format_args!("{problem}, on rank {index}")),
            error => error,
        })?;
        if size > MAX_RANKS {
            let problem = format_args!("a job has at most {MAX_RANKS} ranks, and {} processes hold {size}", index + 1);
            return Err(Error::config(RANKS, problem));
        }
        ranks.push(start..size);
    }
    Ok(ranks)
}
