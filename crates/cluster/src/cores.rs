//! Works out how a job's processes share their hosts: the job's topology, and each process's cores, which decide whether
//! its ranks may spin.

use std::collections::BTreeMap;

use rankwire_core::{CacheSizes, Cpu, ProcessLayout, Topology};
use serde::{Deserialize, Serialize};

use crate::cgroup::{CpuQuota, read_cpu_quotas};
use crate::cpus::HostCpus;

/// Where a process may run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CpuResources {
    /// The same for all the containers of one host.
    boot_id: String,
    allowed: HostCpus,
    /// Those of its cgroup and of that cgroup's ancestors.
    quotas: Vec<CpuQuota>,
    rank_count: usize,
}

impl CpuResources {
    /// Those of this process, which holds `rank_count` ranks.
    pub fn current(rank_count: usize) -> CpuResources {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        CpuResources { boot_id, allowed: HostCpus::current(), quotas: read_cpu_quotas(), rank_count }
    }

    /// How many cores it has to itself, and how many ranks share each of those that it runs on. `neighbours` are the
    /// processes of its host, itself included.
    fn compute_share(&self, neighbours: &[&CpuResources]) -> (usize, usize) {
        let count_ranks = |competes: &dyn Fn(&CpuResources) -> bool| {
            neighbours.iter().filter(|other| competes(other)).map(|other| other.rank_count).sum::<usize>().max(1)
        };
        // By number alone, since another container's sysfs may describe the same CPU differently.
        let mut ids: Vec<_> = self.allowed.cpus.iter().map(|cpu| cpu.id).collect();
        ids.sort_unstable();
        let overlaps = |other: &CpuResources| other.allowed.cpus.iter().any(|cpu| ids.binary_search(&cpu.id).is_ok());
        // Each limit is a number of cores, and the number of ranks that compete for them.
        let affinity_limit = (ids.len().max(1), count_ranks(&overlaps));
        let quota_limits = self.quotas.iter().map(|quota| {
            (quota.core_count, count_ranks(&|other| other.quotas.iter().any(|it| it.cgroup_id == quota.cgroup_id)))
        });
        quota_limits.chain([affinity_limit]).fold((usize::MAX, 1), |(own, ranks_per_core), (core_count, rank_count)| {
            (own.min(core_count * self.rank_count / rank_count), ranks_per_core.max(rank_count.div_ceil(core_count)))
        })
    }

    /// The CPUs of its `thread_count` threads. Processes with one affinity mask divide it in world rank order, and this
    /// one is `neighbours[index]`.
    fn assign_cpus(&self, thread_count: usize, neighbours: &[&CpuResources], index: usize) -> Vec<Cpu> {
        let count_ranks = |processes: &[&CpuResources]| -> usize {
            processes.iter().filter(|other| other.allowed == self.allowed).map(|other| other.rank_count).sum()
        };
        let (first_rank_index, total_rank_count) = (count_ranks(&neighbours[..index]), count_ranks(neighbours));
        let cpus = self.allowed.select(total_rank_count);
        let first_cpu_index = first_rank_index * cpus.len() / total_rank_count;
        cpus.into_iter().skip(first_cpu_index).take(thread_count).collect()
    }
}

/// How all processes of a job are laid out. Each process computes the same value.
pub struct JobLayout {
    /// Of the job's ranks.
    pub topology: Topology,
    /// How many cores each process has to itself.
    pub core_counts: Vec<usize>,
}

impl JobLayout {
    /// `processes` are in world rank order, and each holds at least one rank.
    pub fn new(processes: &[&CpuResources]) -> JobLayout {
        let (mut host_indices, mut hosts) = (BTreeMap::new(), Vec::<Vec<_>>::new());
        let mut positions = Vec::new();
        for &process in processes {
            let host = *host_indices.entry(&process.boot_id).or_insert(hosts.len());
            hosts.resize_with(host_indices.len(), Vec::new);
            positions.push((host, hosts[host].len()));
            hosts[host].push(process);
        }
        let (mut layouts, mut core_counts, mut max_ranks_per_core) = (Vec::new(), Vec::new(), 1);
        for (process, (host, index)) in processes.iter().zip(positions) {
            let (core_count, ranks_per_core) = process.compute_share(&hosts[host]);
            let cpus = process.assign_cpus(core_count.clamp(1, process.rank_count), &hosts[host], index);
            layouts.push(ProcessLayout { host, rank_count: process.rank_count, cpus });
            core_counts.push(core_count);
            max_ranks_per_core = max_ranks_per_core.max(ranks_per_core);
        }
        let cache_sizes = processes.iter().map(|process| process.allowed.cache_sizes).reduce(CacheSizes::min);
        let topology = Topology::new(layouts).with_ranks_per_core(max_ranks_per_core);
        JobLayout { topology: topology.with_cache_sizes(cache_sizes.unwrap_or_default()), core_counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of `quotas` is a cgroup's inode and its core count.
    fn create_resources(
        machine: &str,
        cpus: std::ops::Range<usize>,
        quotas: &[(u64, usize)],
        ranks: usize,
    ) -> CpuResources {
        let quotas = quotas.iter().map(|&(inode, core_count)| CpuQuota { cgroup_id: (0, inode), core_count }).collect();
        let allowed = HostCpus { cpus: cpus.map(Cpu::flat).collect(), cache_sizes: CacheSizes::default() };
        CpuResources { boot_id: machine.into(), allowed, quotas, rank_count: ranks }
    }

    fn create_layout(processes: &[CpuResources]) -> JobLayout {
        JobLayout::new(&Vec::from_iter(processes))
    }

    /// The first process's cores, and the job's ranks per core.
    fn get_first_share(processes: &[CpuResources]) -> (usize, usize) {
        let layout = create_layout(processes);
        (layout.core_counts[0], layout.topology.ranks_per_core())
    }

    /// The indices on its host of each process and of its first rank, given its host and rank count.
    fn find_positions(processes: &[(&str, usize)]) -> Vec<(usize, usize)> {
        let with_own_cpu = |(cpu, &(machine, ranks))| create_resources(machine, cpu..cpu + 1, &[], ranks);
        let all: Vec<_> = processes.iter().enumerate().map(with_own_cpu).collect();
        let topology = create_layout(&all).topology;
        let first_ranks = (0..all.len()).map(|index| all[..index].iter().map(|it| it.rank_count).sum());
        first_ranks
            .map(|rank| (topology.get_process_index_on_host(rank), topology.get_rank_index_on_host(rank)))
            .collect()
    }

    #[test]
    fn processes_with_one_affinity_mask_divide_it() {
        let list_cpus = |processes: &[CpuResources]| {
            let topology = create_layout(processes).topology;
            Vec::from_iter((0..topology.rank_count()).map(|rank| topology.get_cpu_id(rank)))
        };
        let spacious = [("a", 2), ("b", 1), ("a", 3)].map(|(host, ranks)| create_resources(host, 8..16, &[], ranks));
        assert_eq!(list_cpus(&spacious), [8, 9, 8, 10, 11, 12]);
        assert_eq!(list_cpus(&vec![create_resources("a", 0..4, &[], 4); 2]), [0, 0, 1, 1, 2, 2, 3, 3]);
        assert_eq!(list_cpus(&vec![create_resources("a", 0..2, &[], 1); 5]), [0, 0, 0, 1, 1]);
        assert_eq!(list_cpus(&[create_resources("a", 0..64, &[(1, 2)], 4)]), [0, 0, 1, 1]);
    }

    #[test]
    fn block_placement_restarts_the_indices_on_each_machine() {
        assert_eq!(find_positions(&[("a", 1), ("a", 1), ("b", 1), ("b", 1)]), [(0, 0), (1, 1), (0, 0), (1, 1)]);
    }

    #[test]
    fn round_robin_placement_skips_other_machines() {
        assert_eq!(find_positions(&[("a", 1), ("b", 1), ("a", 1), ("b", 1)]), [(0, 0), (0, 0), (1, 1), (1, 1)]);
    }

    #[test]
    fn the_first_rank_index_sums_unequal_rank_counts() {
        let processes = [("a", 3), ("b", 2), ("a", 1), ("c", 5), ("b", 4), ("a", 2)];
        assert_eq!(find_positions(&processes), [(0, 0), (0, 0), (1, 3), (0, 0), (1, 2), (2, 4)]);
    }

    #[test]
    fn only_processes_on_the_same_cores_compete() {
        let separate = [
            create_resources("a", 0..1, &[], 1),
            create_resources("a", 1..2, &[], 1),
            create_resources("b", 0..1, &[], 1),
        ];
        assert_eq!(get_first_share(&separate), (1, 1));
        assert_eq!(get_first_share(&vec![create_resources("a", 0..8, &[], 2); 2]), (4, 1));
        assert_eq!(get_first_share(&vec![create_resources("a", 0..2, &[], 1); 5]), (0, 3));
    }

    #[test]
    fn processes_under_one_quota_share_it() {
        assert_eq!(get_first_share(&vec![create_resources("a", 0..64, &[(1, 2)], 4); 3]), (0, 6));
        assert_eq!(get_first_share(&vec![create_resources("a", 0..64, &[(1, 8)], 1); 4]), (2, 1));
        let bound = [0, 1, 2].map(|cpu| create_resources("a", cpu..cpu + 1, &[(1, 2)], 1));
        assert_eq!(get_first_share(&bound), (0, 2));
        let siblings = [2, 3, 4, 5].map(|inode| create_resources("a", 0..64, &[(inode, 4), (1, 4)], 1));
        assert_eq!(get_first_share(&siblings), (1, 1));
    }

    #[test]
    fn separate_quotas_are_not_shared() {
        assert_eq!(get_first_share(&[1, 2, 3].map(|inode| create_resources("a", 0..64, &[(inode, 2)], 4))), (2, 2));
        assert_eq!(get_first_share(&["a", "b"].map(|machine| create_resources(machine, 0..64, &[(1, 4)], 1))), (4, 1));
    }
}
