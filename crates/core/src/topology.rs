//! Which ranks share a thread, a core, a cache, a NUMA node, a process and a host. The terms are hwloc's.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A resource that ranks can share.
///
/// `Thread`, `Core`, `Cache`, `NumaNode` and `Host` each contain the one before, and so do `Thread`, `Process` and
/// `Host`. A process may span NUMA nodes or share a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// A worker thread under the default placement, which gives a process at most one for each of its CPUs.
    Thread,
    /// A physical core, with its SMT siblings.
    Core,
    /// A last-level cache.
    Cache,
    /// A NUMA node.
    NumaNode,
    /// An address space.
    Process,
    /// A machine: one kernel, with all its containers.
    Host,
}

/// A logical CPU (hwloc's processing unit). Its identifiers are compared only with those of the same host.
///
/// CPUs sort by proximity: those of a core are adjacent, then those of a cache, then those of a NUMA node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cpu {
    /// Identifies its NUMA node.
    pub numa_node: usize,
    /// Identifies its last-level cache.
    pub cache: usize,
    /// Identifies its core.
    pub core: usize,
    /// The operating system's number for it.
    pub id: usize,
}

impl Cpu {
    /// A CPU without SMT siblings, on a host with one last-level cache and one NUMA node.
    pub fn flat(id: usize) -> Cpu {
        Cpu { numa_node: 0, cache: 0, core: id, id }
    }
}

/// The capacities of a CPU's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSizes {
    /// The level 2 cache, which is usually private to a core.
    pub l2_bytes: usize,
    /// The whole of one last-level cache.
    pub last_level_bytes: usize,
}

impl CacheSizes {
    /// Whether the source and the destination of a copy of `len` bytes are too large to stay in cache. A last-level
    /// cache larger than the default is shared by too many cores to count in full.
    #[inline]
    pub fn is_exceeded_by_copy(self, len: usize) -> bool {
        len > self.last_level_bytes.min(CacheSizes::default().last_level_bytes) / 2
    }

    /// The smaller of each size.
    #[must_use]
    pub fn min(self, other: CacheSizes) -> CacheSizes {
        CacheSizes {
            l2_bytes: self.l2_bytes.min(other.l2_bytes),
            last_level_bytes: self.last_level_bytes.min(other.last_level_bytes),
        }
    }
}

/// Typical of a current server, for a host that does not report its caches.
impl Default for CacheSizes {
    fn default() -> CacheSizes {
        CacheSizes { l2_bytes: 1 << 20, last_level_bytes: 32 << 20 }
    }
}

/// One process, as [`Topology::new`] takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessLayout {
    /// Identifies its host.
    pub host: usize,
    /// How many consecutive world ranks it holds.
    pub rank_count: usize,
    /// The CPU of each of its worker threads, among which its ranks are divided in equal consecutive blocks. CPUs
    /// beyond `rank_count` are unused.
    pub cpus: Vec<Cpu>,
}

/// The layout of a world's ranks. Every rank has an equal value, so decisions that depend on it alone agree.
///
/// Clones share their tables, whose size is proportional to the number of threads, not of ranks. Methods that take a
/// world rank panic if it is not below [`Topology::rank_count`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    tables: Arc<Tables>,
    ranks_per_core: usize,
    cache_sizes: CacheSizes,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Tables {
    /// In world rank order.
    threads: Vec<ThreadEntry>,
    processes: Vec<ProcessEntry>,
    rank_count: usize,
    core_count: usize,
    cache_count: usize,
    numa_node_count: usize,
    host_count: usize,
}

#[derive(Debug, PartialEq, Eq)]
struct ThreadEntry {
    first_rank: u32,
    cpu_id: u32,
    core: u32,
    cache: u32,
    numa_node: u32,
    process: u32,
}

#[derive(Debug, PartialEq, Eq)]
struct ProcessEntry {
    first_rank: u32,
    host: u32,
    index_on_host: u32,
    first_rank_index_on_host: u32,
}

/// Numbers distinct keys from 0, in order of first appearance.
fn get_or_assign_index<K: Hash + Eq>(indices: &mut HashMap<K, u32>, key: K) -> u32 {
    let next_index = indices.len() as u32;
    *indices.entry(key).or_insert(next_index)
}

impl Topology {
    /// The topology of `processes`, which are in world rank order. Cache sizes are the default ones.
    ///
    /// # Panics
    ///
    /// If a process has no rank or no CPU, or if there are more than `u32::MAX` ranks.
    pub fn new(processes: impl IntoIterator<Item = ProcessLayout>) -> Topology {
        let mut tables = Tables::default();
        let (mut hosts, mut cores, mut caches, mut numa_nodes) = Default::default();
        // For each host, the processes and ranks so far.
        let mut host_totals = Vec::<(u32, u32)>::new();
        let mut cpu_rank_counts = HashMap::<_, usize>::new();
        for ProcessLayout { host, rank_count, cpus } in processes {
            let (process, first_rank) = (tables.processes.len() as u32, tables.rank_count as u32);
            assert!(rank_count > 0 && !cpus.is_empty(), "process {process} has {rank_count} ranks and CPUs {cpus:?}");
            tables.rank_count += rank_count;
            assert!(u32::try_from(tables.rank_count).is_ok(), "{} ranks exceed u32::MAX", tables.rank_count);

            let host = get_or_assign_index(&mut hosts, host);
            host_totals.resize(hosts.len(), (0, 0));
            let (index_on_host, first_rank_index_on_host) = host_totals[host as usize];
            host_totals[host as usize] = (index_on_host + 1, first_rank_index_on_host + rank_count as u32);
            tables.processes.push(ProcessEntry { first_rank, host, index_on_host, first_rank_index_on_host });

            let thread_count = cpus.len().min(rank_count);
            let get_first_index = |thread: usize| (thread * rank_count).div_ceil(thread_count);
            for (thread, cpu) in cpus[..thread_count].iter().enumerate() {
                *cpu_rank_counts.entry((host, cpu.id)).or_default() +=
                    get_first_index(thread + 1) - get_first_index(thread);
                tables.threads.push(ThreadEntry {
                    first_rank: first_rank + get_first_index(thread) as u32,
                    cpu_id: cpu.id as u32,
                    core: get_or_assign_index(&mut cores, (host, cpu.numa_node, cpu.cache, cpu.core)),
                    // With sub-NUMA clustering one cache spans nodes. It counts once in each, so that levels nest.
                    cache: get_or_assign_index(&mut caches, (host, cpu.numa_node, cpu.cache)),
                    numa_node: get_or_assign_index(&mut numa_nodes, (host, cpu.numa_node)),
                    process,
                });
            }
        }
        (tables.core_count, tables.cache_count) = (cores.len(), caches.len());
        (tables.numa_node_count, tables.host_count) = (numa_nodes.len(), hosts.len());
        let ranks_per_core = cpu_rank_counts.into_values().max().unwrap_or(1);
        Topology { tables: Arc::new(tables), ranks_per_core, cache_sizes: CacheSizes::default() }
    }

    /// Equal hosts of equal processes, numbered host by host. A host has one last-level cache and one NUMA node, and
    /// its processes divide its cores in consecutive blocks.
    ///
    /// # Panics
    ///
    /// If `ranks_per_process` is 0.
    pub fn uniform(
        host_count: usize,
        processes_per_host: usize,
        ranks_per_process: usize,
        cores_per_host: usize,
    ) -> Topology {
        Topology::new((0..host_count * processes_per_host).map(|process| {
            let index = process % processes_per_host;
            let [start, end] = [index, index + 1].map(|index| index * cores_per_host / processes_per_host);
            let cpus = (start..end.max(start + 1)).take(ranks_per_process).map(Cpu::flat).collect();
            ProcessLayout { host: process / processes_per_host, rank_count: ranks_per_process, cpus }
        }))
    }

    /// Overrides [`Topology::ranks_per_core`], for a limit that CPU numbers do not show, such as a cgroup's quota.
    #[must_use]
    pub fn with_ranks_per_core(self, ranks_per_core: usize) -> Topology {
        Topology { ranks_per_core: ranks_per_core.max(1), ..self }
    }

    /// Sets [`Topology::cache_sizes`].
    #[must_use]
    pub fn with_cache_sizes(self, cache_sizes: CacheSizes) -> Topology {
        Topology { cache_sizes, ..self }
    }

    /// The number of ranks in the world.
    pub fn rank_count(&self) -> usize {
        self.tables.rank_count
    }

    /// How many ranks take turns on one logical CPU, where that is most.
    pub fn ranks_per_core(&self) -> usize {
        self.ranks_per_core
    }

    /// The smallest caches of any host.
    pub fn cache_sizes(&self) -> CacheSizes {
        self.cache_sizes
    }

    /// Whether all ranks share one address space, in which an owned buffer arrives as itself, not as a copy.
    pub fn is_one_process(&self) -> bool {
        self.tables.processes.len() == 1
    }

    /// A number that is equal for exactly the ranks that share `level` with `world_rank`. Domains are numbered from 0,
    /// in the order of their lowest ranks. A domain's ranks need not be consecutive, except in a thread or a process.
    pub fn get_domain(&self, level: Level, world_rank: usize) -> usize {
        let Tables { threads, processes, rank_count, .. } = &*self.tables;
        assert!(world_rank < *rank_count, "world rank {world_rank} is outside a topology of {rank_count} ranks");
        let index = threads.partition_point(|thread| thread.first_rank as usize <= world_rank) - 1;
        let thread = &threads[index];
        match level {
            Level::Thread => index,
            Level::Core => thread.core as usize,
            Level::Cache => thread.cache as usize,
            Level::NumaNode => thread.numa_node as usize,
            Level::Process => thread.process as usize,
            Level::Host => processes[thread.process as usize].host as usize,
        }
    }

    /// The operating system's number for the CPU that is assigned to the thread of `world_rank`. The thread is not
    /// necessarily bound to it.
    pub fn get_cpu_id(&self, world_rank: usize) -> usize {
        self.tables.threads[self.get_domain(Level::Thread, world_rank)].cpu_id as usize
    }

    /// How many domains of `level` hold a rank.
    pub fn get_domain_count(&self, level: Level) -> usize {
        match level {
            Level::Thread => self.tables.threads.len(),
            Level::Core => self.tables.core_count,
            Level::Cache => self.tables.cache_count,
            Level::NumaNode => self.tables.numa_node_count,
            Level::Process => self.tables.processes.len(),
            Level::Host => self.tables.host_count,
        }
    }

    /// The index of `world_rank` among the ranks of its host: MPI's local rank.
    pub fn get_rank_index_on_host(&self, world_rank: usize) -> usize {
        let process = self.get_process(world_rank);
        process.first_rank_index_on_host as usize + (world_rank - process.first_rank as usize)
    }

    /// The index of the process of `world_rank` among the processes of its host.
    pub fn get_process_index_on_host(&self, world_rank: usize) -> usize {
        self.get_process(world_rank).index_on_host as usize
    }

    fn get_process(&self, world_rank: usize) -> &ProcessEntry {
        &self.tables.processes[self.get_domain(Level::Process, world_rank)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_domains(topology: &Topology, level: Level) -> Vec<usize> {
        let domains: Vec<_> = (0..topology.rank_count()).map(|rank| topology.get_domain(level, rank)).collect();
        assert_eq!(domains.iter().max().map(|last| last + 1), Some(topology.get_domain_count(level)));
        domains
    }

    #[test]
    fn a_uniform_topology_is_numbered_host_by_host() {
        let topology = Topology::uniform(2, 2, 3, 4);
        assert_eq!(list_domains(&topology, Level::Thread), [0, 0, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7]);
        assert_eq!(list_domains(&topology, Level::Core), list_domains(&topology, Level::Thread));
        assert_eq!(list_domains(&topology, Level::Process), [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]);
        for level in [Level::Cache, Level::NumaNode, Level::Host] {
            assert_eq!(list_domains(&topology, level), [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1]);
        }
        assert_eq!((topology.ranks_per_core(), topology.is_one_process()), (2, false));
    }

    #[test]
    fn processes_that_outnumber_cores_share_cores_but_not_threads() {
        let topology = Topology::uniform(1, 5, 1, 2);
        assert_eq!(list_domains(&topology, Level::Thread), [0, 1, 2, 3, 4]);
        assert_eq!(list_domains(&topology, Level::Core), [0, 0, 0, 1, 1]);
        assert_eq!(topology.ranks_per_core(), 3);
    }

    #[test]
    fn smt_siblings_share_a_core_without_taking_turns() {
        let cpus = [(1, 8, 8, 8), (1, 8, 8, 24), (1, 12, 12, 12), (0, 0, 0, 0)];
        let cpus = cpus.map(|(numa_node, cache, core, id)| Cpu { numa_node, cache, core, id }).to_vec();
        let topology = Topology::new([ProcessLayout { host: 7, rank_count: 4, cpus }]);
        assert_eq!(list_domains(&topology, Level::Core), [0, 0, 1, 2]);
        assert_eq!(list_domains(&topology, Level::Cache), [0, 0, 1, 2]);
        assert_eq!(list_domains(&topology, Level::NumaNode), [0, 0, 0, 1]);
        assert_eq!((topology.ranks_per_core(), topology.is_one_process()), (1, true));
    }

    #[test]
    fn indices_on_a_host_skip_the_processes_of_other_hosts() {
        let processes = [(9, 3), (4, 2), (9, 1), (4, 1)];
        let topology = Topology::new(processes.map(|(host, rank_count)| ProcessLayout {
            host,
            rank_count,
            cpus: vec![Cpu::flat(0)],
        }));
        assert_eq!(list_domains(&topology, Level::Host), [0, 0, 0, 1, 1, 0, 1]);
        assert_eq!(std::array::from_fn(|rank| topology.get_rank_index_on_host(rank)), [0, 1, 2, 0, 1, 3, 2]);
        assert_eq!(std::array::from_fn(|rank| topology.get_process_index_on_host(rank)), [0, 0, 0, 0, 0, 1, 1]);
    }

    #[test]
    fn a_million_ranks_take_one_entry_for_each_thread() {
        let topology = Topology::uniform(1, 1, 1 << 20, 64);
        assert_eq!((topology.tables.threads.len(), topology.ranks_per_core()), (64, 1 << 14));
        assert_eq!(topology.get_domain(Level::Thread, (1 << 20) - 1), 63);
    }
}
