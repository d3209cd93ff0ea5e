//! What a launcher and its ranks tell each other at the start.

use rankwire_core::{CacheSizes, Cpu, ProcessLayout, Rank, Topology};
use serde::{Deserialize, Serialize};

use crate::link::Address;

/// The environment variable by which a launcher tells a process where to find it.
pub const LAUNCHER_VARIABLE: &str = "RANKWIRE_LAUNCHER";

/// The launcher's reply. The first variant is the same in every version.
#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Refused(String),
    NotARank,
    /// The segment comes with it.
    Welcome {
        size: usize,
        cores: Cores,
    },
}

/// How a job's ranks share the machine's cores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cores {
    /// How many ranks share a core.
    pub ranks_per_core: usize,
    /// How many cores each rank has to itself.
    pub own: usize,
    /// The CPUs that the ranks are assigned to, in equal consecutive blocks. There is at most one for each rank.
    pub cpus: Vec<Cpu>,
    /// Of the machine.
    pub cache_sizes: CacheSizes,
}

impl Cores {
    /// The topology of a job of `size` ranks.
    pub fn build_topology(&self, size: usize) -> Topology {
        let ranks_per_cpu = size.div_ceil(self.cpus.len().max(1));
        let get_cpu = |rank: Rank| self.cpus.get(rank / ranks_per_cpu).copied().unwrap_or_default();
        let processes = (0..size).map(|rank| ProcessLayout { host: 0, rank_count: 1, cpus: vec![get_cpu(rank)] });
        Topology::new(processes).with_ranks_per_core(self.ranks_per_core).with_cache_sizes(self.cache_sizes)
    }
}

pub(crate) fn format_ticket(address: &Address, rank: Rank) -> String {
    format!("{:x}:{:x}:{rank}", address.name, address.secret)
}

pub(crate) fn parse_ticket(ticket: &str) -> Option<(Address, Rank)> {
    let [name, secret, rank] = ticket.split(':').collect::<Vec<_>>()[..] else { return None };
    let hex = |text| u128::from_str_radix(text, 16).ok();
    Some((Address { name: hex(name)?, secret: hex(secret)? }, rank.parse().ok()?))
}
