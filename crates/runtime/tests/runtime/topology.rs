//! The topology that a world gives its ranks, and the affinity of their threads.

use rankwire_cluster::{HostCpus, count_usable_cpus};
use rankwire_core::transport::Communicator;
use rankwire_core::{Level, Topology};
use rankwire_runtime::{Config, Connection, World};

/// That of all ranks of this process.
fn get_topology(world: World) -> Topology {
    let mut topologies = world.run(async |comm| Ok(comm.endpoint().settings().topology.clone())).unwrap();
    topologies.dedup();
    assert_eq!(topologies.len(), 1);
    topologies.remove(0)
}

#[test]
fn threads_are_one_process_with_a_thread_for_each_cpu() {
    let cpu_count = count_usable_cpus();
    let topology = get_topology(World::threads(3 * cpu_count));
    assert!(topology.is_one_process());
    assert_eq!((topology.get_domain_count(Level::Thread), topology.ranks_per_core()), (cpu_count, 3));
    assert_eq!((topology.get_rank_index_on_host(2), topology.get_process_index_on_host(2)), (2, 0));
    assert_eq!(topology.cache_sizes(), HostCpus::current().cache_sizes());
}

#[test]
fn processes_of_unequal_size_on_a_custom_transport_get_one_topology() {
    let mut ports = rankwire_threads::connect(6, false);
    let [first, second] = [4, 2].map(|rank_count| {
        let ends = ports.drain(..rank_count).map(|port| Box::new(port) as Box<dyn Communicator>).collect();
        get_topology(World::over(Connection { ends, ranks_per_core: 2, cores: 0 }, Config::default()))
    });
    assert_eq!(first, second);
    assert_eq!((first.get_rank_index_on_host(5), first.ranks_per_core(), first.is_one_process()), (5, 2, false));
}

#[test]
fn ranks_keep_the_affinity_mask_of_their_caller() {
    for size in [count_usable_cpus(), 2 * count_usable_cpus()] {
        let expected = vec![HostCpus::current(); size];
        assert_eq!(World::threads(size).run(async |_| Ok(HostCpus::current())).unwrap(), expected);
        assert_eq!(World::threads(size).run_blocking(|_| Ok(HostCpus::current())).unwrap(), expected);
    }
}
