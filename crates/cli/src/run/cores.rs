//! Which cores each rank gets.

use rankwire_cluster::{HostCpus, count_usable_cpus, run_on_cpus};
use rankwire_shm::Cores;

pub struct Plan {
    pub size: usize,
    pub cores: Cores,
    /// The numbers of each rank's CPUs, if the ranks are bound.
    bindings: Option<Vec<Vec<usize>>>,
}

impl Plan {
    pub fn new(size: usize, bind: bool) -> Plan {
        // A cgroup's quota can make `usable_count` fewer than the CPUs that we may run on.
        let (allowed, usable_count) = (HostCpus::current(), count_usable_cpus());
        let shares = (bind && size <= usable_count).then(|| allowed.divide(size));
        let cpus = match &shares {
            Some(shares) => shares.iter().map(|share| share[0]).collect(),
            None => allowed.select(size.min(usable_count)),
        };
        let (ranks_per_core, own) = (size.div_ceil(usable_count), usable_count / size);
        let bindings =
            shares.map(|shares| shares.iter().map(|share| share.iter().map(|cpu| cpu.id).collect()).collect());
        Plan { size, cores: Cores { ranks_per_core, own, cpus, cache_sizes: allowed.cache_sizes() }, bindings }
    }

    /// Calls `spawn` on the CPUs of `rank`, which the new process inherits.
    pub fn bound<T>(&self, rank: usize, spawn: impl FnOnce() -> T) -> T {
        match &self.bindings {
            Some(bindings) => run_on_cpus(bindings[rank].iter().copied(), spawn),
            None => spawn(),
        }
    }
}
