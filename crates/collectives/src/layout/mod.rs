//! Where a communicator's members are: the part of the topology that algorithms and their selection read.

mod hierarchy;

use std::ops::Deref;
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError, Weak};

use rankwire_core::{CacheSizes, Comm, Group, Level, Rank, Topology};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use hierarchy::{Hierarchy, MergeStep, NodeId, Route, merge_subtrees};

/// The size of a group, and its first and last world rank.
type CacheKey = (usize, Option<Rank>, Option<Rank>);

/// A layout takes time and memory in proportion to its members, so the ranks of a process share it.
static CACHE: LazyLock<Mutex<FxHashMap<CacheKey, Vec<Weak<SharedLayout>>>>> = LazyLock::new(Mutex::default);

/// One rank's handle on the layout of a communicator.
pub(crate) struct Layout {
    shared: Arc<SharedLayout>,
    /// 0, or one more than the index of the algorithm that a test has forced.
    pub forced_algorithm: AtomicU8,
}

/// The same on every member.
pub(crate) struct SharedLayout {
    pub size: usize,
    /// How many ranks take turns on one CPU, members or not, where that is most.
    pub ranks_per_core: usize,
    pub process_count: usize,
    pub host_count: usize,
    pub cache_sizes: CacheSizes,
    group: Group,
    topology: Topology,
    hierarchy: OnceLock<Hierarchy>,
}

impl Layout {
    #[inline(always)]
    pub fn of(comm: &Comm) -> &Layout {
        comm.get_or_insert_layout(|| Layout { shared: get_shared_layout(comm), forced_algorithm: AtomicU8::new(0) })
    }
}

impl Deref for Layout {
    type Target = SharedLayout;

    #[inline(always)]
    fn deref(&self) -> &SharedLayout {
        &self.shared
    }
}

#[cold]
fn get_shared_layout(comm: &Comm) -> Arc<SharedLayout> {
    let (group, topology) = (comm.group(), &comm.endpoint().settings().topology);
    let size = group.size();
    let key = (size, group.world_rank(0).ok(), group.world_rank(size - 1).ok());
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if cache.len() == cache.capacity() {
        cache.retain(|_, layouts| layouts.iter().any(|layout| layout.strong_count() > 0));
    }
    let layouts = cache.entry(key).or_default();
    layouts.retain(|layout| layout.strong_count() > 0);
    let mut candidates = layouts.iter().filter_map(Weak::upgrade);
    if let Some(layout) = candidates.find(|layout| layout.group == *group && layout.topology == *topology) {
        return layout;
    }
    let layout = Arc::new(SharedLayout::new(group.clone(), topology.clone()));
    layouts.push(Arc::downgrade(&layout));
    layout
}

impl SharedLayout {
    fn new(group: Group, topology: Topology) -> SharedLayout {
        let count_domains =
            |level| FxHashSet::from_iter(group.world_ranks().map(|rank| topology.get_domain(level, rank))).len();
        SharedLayout {
            size: group.size(),
            ranks_per_core: topology.ranks_per_core(),
            process_count: count_domains(Level::Process),
            host_count: count_domains(Level::Host),
            cache_sizes: topology.cache_sizes(),
            group,
            topology,
            hierarchy: OnceLock::new(),
        }
    }

    /// Whether the members share an address space, in which an owned buffer arrives as itself.
    #[inline(always)]
    pub fn is_one_process(&self) -> bool {
        self.process_count == 1
    }

    /// Whether there are several hosts, or on one host several processes, and one of them has several members.
    #[inline(always)]
    pub fn is_nested(&self) -> bool {
        let group_count = if self.host_count > 1 { self.host_count } else { self.process_count };
        group_count > 1 && group_count < self.size
    }

    pub fn get_hierarchy(&self) -> &Hierarchy {
        self.hierarchy.get_or_init(|| {
            let find_leaders = |level| {
                let mut leaders = FxHashMap::default();
                let domains = self.group.world_ranks().map(|rank| self.topology.get_domain(level, rank));
                domains.enumerate().map(|(rank, domain)| *leaders.entry(domain).or_insert(rank)).collect::<Vec<_>>()
            };
            let group_level = if self.host_count > 1 { Level::Host } else { Level::Process };
            Hierarchy::new(&find_leaders(group_level), &find_leaders(Level::Process))
        })
    }
}
