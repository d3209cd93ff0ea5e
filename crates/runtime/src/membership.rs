//! A process's part of a job.

use rankwire_cluster::RootJob;
use rankwire_core::Topology;
use rankwire_core::transport::Communicator;

/// This process's ends of a transport.
pub struct Connection {
    /// One for each rank of this process, in rank order.
    pub ends: Vec<Box<dyn Communicator>>,
    /// How many ranks share a core, on the most crowded machine. It must be the same in every process.
    pub ranks_per_core: usize,
    /// How many cores this process may count on having to itself. With none, its ranks yield instead of spinning.
    pub cores: usize,
}

pub(crate) struct Membership {
    /// One for each rank of this process, in rank order.
    pub ends: Vec<Box<dyn Communicator>>,
    /// How many cores this process has to itself.
    pub core_count: usize,
    pub topology: Topology,
    /// Whether the CPUs of `topology` are the host's real ones.
    pub has_real_cpus: bool,
    /// Present if lost processes can be replaced, until a distributed service takes it.
    pub job: Option<RootJob>,
}

/// A `Connection` does not say which ranks other processes hold, and every rank needs the same topology. So each rank
/// counts as a process, and all are on one host. That also suits a transport that copies within a process.
impl From<Connection> for Membership {
    fn from(Connection { ends, ranks_per_core, cores }: Connection) -> Membership {
        let size = ends.first().map_or(0, |end| end.size());
        let topology = Topology::uniform(1, size, 1, size.div_ceil(ranks_per_core.max(1)));
        let topology = topology.with_ranks_per_core(ranks_per_core);
        Membership { ends, core_count: cores, topology, has_real_cpus: false, job: None }
    }
}
