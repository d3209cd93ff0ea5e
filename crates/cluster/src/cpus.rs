//! This host's CPUs, caches and NUMA nodes, and the choice of CPUs for threads and processes.
//!
//! The files are those of the kernel's `Documentation/ABI/stable/sysfs-devices-system-cpu` and `sysfs-devices-node`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rankwire_core::{CacheSizes, Cpu};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde::{Deserialize, Serialize};

/// A set of one host's CPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostCpus {
    /// In ascending order, which is by proximity.
    pub(crate) cpus: Vec<Cpu>,
    pub(crate) cache_sizes: CacheSizes,
}

impl HostCpus {
    /// The CPUs in this thread's affinity mask. A CPU that sysfs does not describe counts as a core.
    pub fn current() -> HostCpus {
        static ONLINE: LazyLock<HostCpus> = LazyLock::new(|| HostCpus::read(Path::new("/sys/devices/system")));
        match sched_getaffinity(None) {
            Ok(mask) => ONLINE.restrict((0..CpuSet::MAX_CPU).filter(|&id| mask.is_set(id))),
            Err(_) => ONLINE.restrict(0..count_usable_cpus()),
        }
    }

    /// The online CPUs beneath `system_directory`. A core or a cache is identified by its lowest CPU.
    fn read(system_directory: &Path) -> HostCpus {
        let (mut cores, mut caches, mut numa_nodes) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        for (node, directory) in list_numbered_entries(&system_directory.join("node"), "node") {
            numa_nodes.extend(read_cpu_list(&directory.join("cpulist")).into_iter().map(|id| (id, node)));
        }
        let (mut cpus, mut all_cache_sizes) = (Vec::new(), Vec::new());
        for id in read_cpu_list(&system_directory.join("cpu/online")) {
            let directory = system_directory.join(format!("cpu/cpu{id}"));
            // One CPU's files describe all that share its core or its cache, which saves most reads on a large host.
            if !cores.contains_key(&id) {
                let siblings = read_cpu_list(&directory.join("topology/thread_siblings_list"));
                cores.extend(siblings.into_iter().map(|sibling| (sibling, id)));
            }
            if !caches.contains_key(&id)
                && let Some((sharing_cpus, cache_sizes)) = read_caches(&directory.join("cache"))
            {
                caches.extend(sharing_cpus.into_iter().map(|other| (other, id)));
                all_cache_sizes.push(cache_sizes);
            }
            let [numa_node, cache, core] = [&numa_nodes, &caches, &cores].map(|domains| domains.get(&id).copied());
            cpus.push(Cpu {
                numa_node: numa_node.unwrap_or(0),
                cache: cache.unwrap_or(0),
                core: core.unwrap_or(id),
                id,
            });
        }
        cpus.sort_unstable();
        HostCpus { cpus, cache_sizes: all_cache_sizes.into_iter().reduce(CacheSizes::min).unwrap_or_default() }
    }

    fn restrict(&self, ids: impl Iterator<Item = usize>) -> HostCpus {
        let known: BTreeMap<_, _> = self.cpus.iter().map(|cpu| (cpu.id, *cpu)).collect();
        let mut cpus: Vec<_> = ids.map(|id| known.get(&id).copied().unwrap_or(Cpu::flat(id))).collect();
        cpus.sort_unstable();
        HostCpus { cpus, cache_sizes: self.cache_sizes }
    }

    /// The smallest caches of the host.
    pub fn cache_sizes(&self) -> CacheSizes {
        self.cache_sizes
    }

    /// CPUs for `thread_count` threads, or all if there are fewer. Neighbours share a cache, then a NUMA node, and SMT
    /// siblings are used only once every core is.
    pub fn select(&self, thread_count: usize) -> Vec<Cpu> {
        select_in_order(&self.cpus, thread_count)
    }

    /// Like [`HostCpus::select`], beginning at the CPU that this thread is on. The kernel chose that one as idle, so two
    /// jobs on one host do not both begin at CPU 0.
    pub fn select_near_caller(&self, thread_count: usize) -> Vec<Cpu> {
        self.select_near(sched_getcpu(), thread_count)
    }

    fn select_near(&self, first_id: usize, thread_count: usize) -> Vec<Cpu> {
        let mut cpus = self.cpus.clone();
        if let Some(first) = self.cpus.iter().find(|cpu| cpu.id == first_id) {
            cpus.sort_by_key(|cpu| {
                let numa_node = (cpu.numa_node != first.numa_node, cpu.numa_node);
                (numa_node, (cpu.cache != first.cache, cpu.cache), cpu.core < first.core)
            });
        }
        select_in_order(&cpus, thread_count)
    }

    /// Gives each of `process_count` processes an equal run of neighbouring cores, so that its own threads have room.
    /// Processes split a core's SMT siblings only if they outnumber the cores. They must not outnumber the CPUs.
    pub fn divide(&self, process_count: usize) -> Vec<Vec<Cpu>> {
        let mut units: Vec<_> = self.cpus.chunk_by(is_same_core).collect();
        if units.len() < process_count {
            return divide_cores(&units, process_count);
        }
        let unit_count = units.len();
        let get_len = |index: usize| (index + 1) * unit_count / process_count - index * unit_count / process_count;
        (0..process_count).map(|index| units.drain(..get_len(index)).flatten().copied().collect()).collect()
    }
}

/// Gives every core to at least one process, and no process parts of two cores.
fn divide_cores(cores: &[&[Cpu]], process_count: usize) -> Vec<Vec<Cpu>> {
    let selected = select_in_order(&cores.concat(), process_count);
    let shares = cores.iter().zip(selected.chunk_by(is_same_core)).flat_map(|(core, users)| {
        let get_start = move |index: usize| index * core.len() / users.len();
        (0..users.len()).map(move |index| core[get_start(index)..get_start(index + 1)].to_vec())
    });
    shares.collect()
}

fn is_same_core(left: &Cpu, right: &Cpu) -> bool {
    left.core == right.core
}

/// `count` of `cpus`, in their order: the first CPU of each core, then the second of each, and so on.
fn select_in_order(cpus: &[Cpu], count: usize) -> Vec<Cpu> {
    let sibling_indices = cpus.chunk_by(is_same_core).flat_map(|core| 0..core.len());
    let mut selected: Vec<_> = sibling_indices.zip(0..cpus.len()).collect();
    selected.sort_unstable();
    selected.truncate(count);
    selected.sort_unstable_by_key(|&(_, index)| index);
    selected.into_iter().map(|(_, index)| cpus[index]).collect()
}

/// How many CPUs this process may keep busy, given its affinity mask and its cgroup's quota.
pub fn count_usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Calls `work` with this thread bound to the CPUs `ids`, and then restores its affinity mask. A process that `work`
/// starts inherits the binding. Where a sandbox forbids binding, `work` runs unbound.
pub fn run_on_cpus<T>(ids: impl IntoIterator<Item = usize>, work: impl FnOnce() -> T) -> T {
    let Ok(allowed) = sched_getaffinity(None) else { return work() };
    let mut mask = CpuSet::new();
    ids.into_iter().filter(|&id| id < CpuSet::MAX_CPU && allowed.is_set(id)).for_each(|id| mask.set(id));
    let is_bound = sched_setaffinity(None, &mask).is_ok();
    let output = work();
    if is_bound {
        let _ = sched_setaffinity(None, &allowed);
    }
    output
}

/// Moves this thread to the CPU `id` and leaves it unbound, so the kernel may still move it, and its children are free.
pub fn move_to_cpu(id: usize) {
    if sched_getcpu() != id {
        run_on_cpus([id], || ());
    }
}

fn read_line(path: &Path) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

/// Reads a list such as `0-3,8`. It is empty if the file is missing.
fn read_cpu_list(path: &Path) -> Vec<usize> {
    let parse_range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    read_line(path).unwrap_or_default().split(',').filter_map(parse_range).flatten().collect()
}

/// The entries of `directory` whose names are `prefix` and a number.
fn list_numbered_entries(directory: &Path, prefix: &str) -> impl Iterator<Item = (usize, PathBuf)> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(move |entry| Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?, entry.path())))
}

/// The CPUs that share one CPU's last-level cache, and the sizes of its caches.
fn read_caches(cache_directory: &Path) -> Option<(Vec<usize>, CacheSizes)> {
    let levels: BTreeMap<usize, PathBuf> = list_numbered_entries(cache_directory, "index")
        .filter(|(_, directory)| read_line(&directory.join("type")).as_deref() != Some("Instruction"))
        .filter_map(|(_, directory)| Some((read_line(&directory.join("level"))?.parse().ok()?, directory)))
        .collect();
    let read_size = |directory: &PathBuf| {
        let kibibytes: usize = read_line(&directory.join("size"))?.strip_suffix('K')?.parse().ok()?;
        (kibibytes > 0).then_some(kibibytes << 10)
    };
    let (last_level, default) = (levels.values().next_back()?, CacheSizes::default());
    let cache_sizes = CacheSizes {
        l2_bytes: levels.get(&2).and_then(read_size).unwrap_or(default.l2_bytes),
        last_level_bytes: read_size(last_level).unwrap_or(default.last_level_bytes),
    };
    Some((read_cpu_list(&last_level.join("shared_cpu_list")), cache_sizes))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets, each a NUMA node with two L3 caches of two cores. Even cores are on socket 0, and CPU `n + 8` is the
    /// SMT sibling of CPU `n`.
    fn read_two_sockets() -> HostCpus {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        write("cpu/online".into(), "0-15");
        write("node/online".into(), "0-2");
        write("node/node0/cpulist".into(), "0,2,4,6,8,10,12,14");
        write("node/node1/cpulist".into(), "1,3,5,7,9,11,13,15");
        write("node/node2/cpulist".into(), "");
        for id in 0..16 {
            let (core, first_of_cache) = (id % 8, id % 8 / 4 * 4 + id % 2);
            let siblings = format!("{core},{}", core + 8);
            let sharing_cpus = [0, 2, 8, 10].map(|offset| (first_of_cache + offset).to_string()).join(",");
            write(format!("cpu/cpu{id}/topology/thread_siblings_list"), &siblings);
            let caches = [
                ["1", "Data", "48K", &siblings],
                ["1", "Instruction", "32K", &siblings],
                ["2", "Unified", "2048K", &siblings],
                ["3", "Unified", if first_of_cache == 5 { "16384K" } else { "98304K" }, &sharing_cpus],
            ];
            for (index, values) in caches.into_iter().enumerate() {
                for (name, value) in ["level", "type", "size", "shared_cpu_list"].into_iter().zip(values) {
                    write(format!("cpu/cpu{id}/cache/index{index}/{name}"), value);
                }
            }
        }
        HostCpus::read(root.path())
    }

    fn list_ids(cpus: &[Cpu]) -> Vec<usize> {
        cpus.iter().map(|cpu| cpu.id).collect()
    }

    fn list_shares(host: &HostCpus, process_count: usize) -> Vec<Vec<usize>> {
        host.divide(process_count).iter().map(|share| list_ids(share)).collect()
    }

    #[test]
    fn sysfs_gives_cores_caches_and_numa_nodes() {
        let host = read_two_sockets();
        assert_eq!(list_ids(&host.cpus), [0, 8, 2, 10, 4, 12, 6, 14, 1, 9, 3, 11, 5, 13, 7, 15]);
        assert_eq!(host.cpus[15], Cpu { numa_node: 1, cache: 5, core: 7, id: 15 });
        assert_eq!(host.cache_sizes, CacheSizes { l2_bytes: 2 << 20, last_level_bytes: 16 << 20 });
    }

    #[test]
    fn without_sysfs_each_cpu_is_a_core() {
        let host = HostCpus::read(tempfile::tempdir().unwrap().path()).restrict(2..4);
        assert_eq!(host, HostCpus { cpus: vec![Cpu::flat(2), Cpu::flat(3)], cache_sizes: CacheSizes::default() });
    }

    #[test]
    fn threads_fill_a_cache_then_a_numa_node_and_use_smt_siblings_last() {
        let host = read_two_sockets();
        assert_eq!(list_ids(&host.select(2)), [0, 2]);
        assert_eq!(list_ids(&host.select(5)), [0, 2, 4, 6, 1]);
        assert_eq!(list_ids(&host.select(10)), [0, 8, 2, 10, 4, 6, 1, 3, 5, 7]);
        assert_eq!(host.select(100), host.cpus);
        assert_eq!(list_ids(&host.select_near(15, 5)), [7, 5, 1, 3, 0]);
    }

    #[test]
    fn selection_stays_within_the_affinity_mask() {
        let host = read_two_sockets().restrict([1, 4, 9, 11].into_iter());
        assert_eq!(list_ids(&host.select(3)), [4, 1, 11]);
    }

    #[test]
    fn processes_get_whole_cores_while_there_are_enough() {
        let host = read_two_sockets();
        assert_eq!(list_shares(&host, 4), [[0, 8, 2, 10], [4, 12, 6, 14], [1, 9, 3, 11], [5, 13, 7, 15]]);
        assert_eq!(list_shares(&host, 3)[1], [4, 12, 6, 14, 1, 9]);
        assert_eq!(list_shares(&host, 9)[..4], [vec![0], vec![8], vec![2, 10], vec![4, 12]]);
        for process_count in 1..=16 {
            let shares = list_shares(&host, process_count);
            assert_eq!((shares.len(), shares.concat()), (process_count, list_ids(&host.cpus)));
        }
    }

    #[test]
    fn a_binding_ends_with_its_work() {
        let allowed = HostCpus::current();
        let last = *allowed.cpus.last().unwrap();
        assert_eq!(run_on_cpus([last.id], || (sched_getcpu(), HostCpus::current().cpus)), (last.id, vec![last]));
        assert_eq!(HostCpus::current(), allowed);
    }
}
