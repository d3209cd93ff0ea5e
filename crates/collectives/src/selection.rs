//! Chooses each collective's algorithm, and holds every threshold and tuning constant with its reason.
//!
//! All members must choose alike, so nothing here reads anything but the call's size and the communicator's layout.

use std::sync::atomic::Ordering::Relaxed;

use rankwire_core::Comm;

use crate::layout::Layout;
use crate::tree::Tree;

/// A long slice travels in segments of this size. It is no more than a transport's chunk, so that the receiver reads a
/// segment where the sender wrote it.
pub(crate) const SEGMENT_BYTES: usize = 32 << 10;
/// Up to this size, copying a message once more costs less than taking over its buffer or pipelining it.
pub(crate) const MAX_SHORT_BLOCK_BYTES: usize = SEGMENT_BYTES / 4;
/// How many segments of an `alltoallv` block are in flight: enough to cover a round trip, with every peer's in cache.
const ALLTOALLV_WINDOW: usize = 3;
/// The size of an `alltoallv` block's descriptor: one cache line.
pub(crate) const DESCRIPTOR_BYTES: usize = 64;

/// Above this, halving's saving in bytes outweighs its second round of messages.
const MAX_DOUBLING_BYTES: usize = SEGMENT_BYTES / 2;
/// Up to this, the time of a reduce goes on its own instructions, so it skips those of pipelining.
const MAX_UNSEGMENTED_REDUCE_BYTES: usize = 32;
/// Halving shares out the root's work, at the price of more copies in all. That needs a message's worth of bytes for
/// each rank, and cores to share the work.
const MIN_HALVING_BYTES_PER_RANK: usize = 4 << 10;
const MIN_HALVING_CORES: usize = 4;
/// The most that is taken through all of halving's levels at a time. It bounds the scratch space for partial results.
const MAX_HALVING_CHUNK_BYTES: usize = 4 << 20;
/// With blocks of half a segment, a ring's extra steps cost less than doubling's rereading of the blocks from memory.
const MIN_RING_BYTES_PER_RANK: usize = SEGMENT_BYTES / 2;
/// Up to this many ranks, sending blocks of unknown lengths to every rank is quicker than sharing the lengths first.
const MAX_LINEAR_ALLGATHERV_RANKS: usize = 16;
/// Forwarding blocks along the tree saves the root a message for each rank, which pays if they are many and short.
const MIN_TREE_GATHER_RANKS: usize = 9;
const MAX_TREE_GATHER_BYTES: usize = 512;
/// Likewise for sending an alltoall's blocks several times over.
const MIN_BRUCK_RANKS: usize = 12;
const MAX_BRUCK_BYTES: usize = 128;
/// Blocks this short fit the transports' queues, so all are sent before any is received.
const MAX_LINEAR_ALLTOALL_BYTES: usize = SEGMENT_BYTES / 16;
/// A chain does the least work in a scan, and its ranks need not wait for later ones. Past this many cores, doubling's
/// fewer steps count for more.
const MAX_CHAIN_SCAN_CORES: usize = 4;
/// Up to this, a scan's subtree totals are cheaper to copy into one message than to send one by one.
const MAX_UNSEGMENTED_SCAN_BYTES: usize = 1 << 10;
/// The kernel schedules the processes on a core in no useful order, so at most this many hops cost as little as one.
const MAX_PROCESS_HOPS_PER_CORE: usize = 8;
/// Past this, the copying at a star's centre outweighs the time slices that are saved.
const MAX_STAR_BYTES: usize = 2 << 10;
/// How many cores' ranks one star serves. Its centre handles their messages one by one.
const STAR_CORES: usize = 4;
/// Sharing part of a vector takes a message, so the part must dwarf one.
const MIN_SHARED_BYTES: usize = 2 << 10;
/// More cores than this add nothing to the speed of memory, and each costs every rank a message.
const MAX_SHARED_MEMORY_WORKERS: usize = 64;
/// Bounds what is copied aside for a late receiver of an unsegmented message.
const MAX_UNSEGMENTED_BYTES: usize = 16 << 20;
/// What a leader holds at a time in a hierarchical collective: enough to cover a network's latency, and still in cache.
/// It is more than any window, so a rank that only sends waits for credit in each such chunk.
pub(crate) const HIERARCHICAL_CHUNK_BYTES: usize = 32 * SEGMENT_BYTES;

/// What an algorithm is chosen for. Each says which bytes count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// The partial results. A barrier is an allreduce of none.
    Allreduce,
    /// An allreduce that owns its vector, which ranks can share.
    AllreduceOwned,
    /// The partial results.
    ReduceScatter,
    /// The values.
    Reduce,
    /// The partial results.
    Scan,
    /// The buffer.
    Broadcast,
    /// One block. Also for a scatter.
    Gather,
    /// All the blocks.
    Allgather,
    /// The lengths of the blocks, which only their owners know.
    AllgatherOwned,
    /// One block.
    Alltoall,
    /// An alltoall that owns its vector.
    AlltoallOwned,
    /// On two ranks, the longer of the blocks that they exchange. Otherwise none, since no rank knows them all.
    Alltoallv,
}

macro_rules! algorithms {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A way to run collectives. Each is in the file of `algorithms` whose name it starts or ends with.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Algorithm {
            $($(#[$doc])* $name,)*
        }

        impl Algorithm {
            /// In the order of their discriminants.
            pub const ALL: &[Algorithm] = &[$(Algorithm::$name),*];
        }
    };
}

algorithms! {
    /// One message for each block, straight to its destination.
    Linear,
    /// Two ranks stream one message each way.
    LinearSendRecv,
    /// One message on each edge of the tree.
    BinomialTree,
    /// The same, a segment at a time.
    BinomialTreeSegmented,
    /// One message from each rank to the next.
    Chain,
    /// The same, a segment at a time.
    ChainPipeline,
    /// Each rank passes every segment on to two others.
    BinaryTreePipeline,
    /// Partners at doubling distances exchange all that they have.
    RecursiveDoubling,
    /// Partners at doubling distances exchange half of what they have.
    RecursiveHalving,
    /// Every block passes through every rank.
    Ring,
    /// A block makes one hop for each bit of its distance.
    Bruck,
    /// Each pair of ranks exchanges its blocks in turn.
    Pairwise,
    /// Ranks that share cores send to one of them.
    Star,
    /// Ranks of one process work on each other's vectors.
    SharedMemory,
    /// Through the leaders of processes and hosts, in the fewest steps.
    HierarchicalShort,
    /// Through those leaders, with the fewest bytes.
    HierarchicalLong,
}

/// The algorithm for `collective` on `bytes`. With a constant `collective`, it folds to a few comparisons.
#[inline(always)]
pub(crate) fn select_algorithm(collective: Collective, bytes: usize, layout: &Layout) -> Algorithm {
    use Algorithm::*;
    use Collective::*;

    if layout.forced_algorithm.load(Relaxed) != 0
        && let Some(algorithm) = get_forced_algorithm(collective, bytes, layout)
    {
        return algorithm;
    }
    if layout.is_nested()
        && let Some(algorithm) = select_hierarchical(collective, bytes, layout)
    {
        return algorithm;
    }
    let (size, is_one_process) = (layout.size, layout.is_one_process());
    let suits_star = |bytes| is_time_sliced(layout) && bytes <= MAX_STAR_BYTES;
    let suits_shared_memory = |bytes| bytes >= MIN_SHARED_BYTES && is_one_process && size > 1;
    match collective {
        AllreduceOwned if suits_shared_memory(bytes) && suits_shared_memory(bytes / count_workers(layout)) => {
            SharedMemory
        }
        Allreduce | AllreduceOwned | ReduceScatter if bytes > MAX_DOUBLING_BYTES && size > 1 => RecursiveHalving,
        Allreduce | AllreduceOwned | ReduceScatter if suits_star(bytes) => Star,
        Allreduce | AllreduceOwned | ReduceScatter => RecursiveDoubling,

        Reduce if bytes <= MAX_UNSEGMENTED_REDUCE_BYTES => BinomialTree,
        Reduce if bytes >= MIN_HALVING_BYTES_PER_RANK * size && size >= MIN_HALVING_CORES * layout.ranks_per_core => {
            RecursiveHalving
        }
        Reduce => BinomialTreeSegmented,

        Scan if size > MAX_CHAIN_SCAN_CORES * count_cheap_hops(layout) => RecursiveDoubling,
        Scan if bytes <= MAX_UNSEGMENTED_SCAN_BYTES => Chain,
        Scan => ChainPipeline,

        Broadcast if bytes <= SEGMENT_BYTES || is_unsegmented(bytes, layout) => BinomialTree,
        Broadcast if fills_chain(bytes, size.div_ceil(count_cheap_hops(layout))) => ChainPipeline,
        Broadcast => BinaryTreePipeline,

        Gather if size >= MIN_TREE_GATHER_RANKS && bytes <= MAX_TREE_GATHER_BYTES => BinomialTree,
        Gather => Linear,

        AllgatherOwned if size <= MAX_LINEAR_ALLGATHERV_RANKS => Linear,
        Allgather if size == 2 && bytes <= MAX_SHORT_BLOCK_BYTES => Linear,
        Allgather if is_unsegmented(bytes, layout) => LinearSendRecv,
        Allgather | AllgatherOwned if suits_ring(bytes, size) => Ring,
        Allgather | AllgatherOwned if suits_star(bytes) => Star,
        Allgather | AllgatherOwned => RecursiveDoubling,

        AlltoallOwned if suits_shared_memory(bytes / 2) => SharedMemory,
        Alltoall | AlltoallOwned if size >= MIN_BRUCK_RANKS && bytes <= MAX_BRUCK_BYTES => {
            if suits_star(bytes * size) && is_one_star(layout) { Star } else { Bruck }
        }
        Alltoall | AlltoallOwned if bytes <= MAX_LINEAR_ALLTOALL_BYTES => Linear,
        Alltoall | AlltoallOwned => Pairwise,

        Alltoallv if is_unsegmented(bytes, layout) => LinearSendRecv,
        // The descriptors go by the choice for an alltoall.
        Alltoallv if size >= MIN_BRUCK_RANKS => Bruck,
        Alltoallv => Pairwise,
    }
}

/// The part of [`select_algorithm`] for nested layouts. `None` leaves the call to a flat algorithm.
#[inline(never)]
fn select_hierarchical(collective: Collective, bytes: usize, layout: &Layout) -> Option<Algorithm> {
    use Algorithm::{HierarchicalLong, HierarchicalShort};
    use Collective::*;

    let (hierarchy, level_count) = (layout.get_hierarchy(), layout.size.ilog2() as usize + 1);
    // On one host there is no network to spare, and the flat algorithms put every core to work on long data.
    let has_network = layout.host_count > 1;
    match collective {
        Allreduce | AllreduceOwned | ReduceScatter | Reduce
            if bytes.saturating_mul(hierarchy.max_subtree_count) <= MAX_DOUBLING_BYTES =>
        {
            Some(HierarchicalShort)
        }
        // Consecutive ranks meet this bound. Past it, leaders could combine little, and would only be a bottleneck.
        Allreduce | AllreduceOwned | Reduce if has_network && hierarchy.max_subtree_count <= 2 * level_count => {
            Some(HierarchicalLong)
        }
        Broadcast | Allgather if bytes <= SEGMENT_BYTES => Some(HierarchicalShort),
        Broadcast | Allgather if has_network => Some(HierarchicalLong),
        AllgatherOwned if has_network => Some(HierarchicalShort),
        // A leader holds its members' blocks, and sends to every other leader: no more messages than by Bruck's.
        Alltoall | AlltoallOwned
            if has_network
                && bytes <= MAX_BRUCK_BYTES
                && bytes * layout.size * hierarchy.max_group_size <= HIERARCHICAL_CHUNK_BYTES
                && hierarchy.groups.len() <= hierarchy.max_group_size * level_count =>
        {
            Some(HierarchicalShort)
        }
        _ => None,
    }
}

/// The forced algorithm, if it can run `collective`.
#[cold]
fn get_forced_algorithm(collective: Collective, bytes: usize, layout: &Layout) -> Option<Algorithm> {
    use Algorithm::*;
    use Collective::*;

    let algorithm = Algorithm::ALL[usize::from(layout.forced_algorithm.load(Relaxed)).checked_sub(1)?];
    let is_allreduce = matches!(collective, Allreduce | AllreduceOwned | ReduceScatter);
    let is_allgather = matches!(collective, Allgather | AllgatherOwned);
    let is_alltoall = matches!(collective, Alltoall | AlltoallOwned);
    // Those that need bytes would send nothing for an empty call, and so not synchronise the ranks.
    let is_capable = match algorithm {
        Linear => is_allgather || is_alltoall || collective == Gather,
        LinearSendRecv => matches!(collective, Allgather | Alltoallv) && layout.size == 2,
        BinomialTree => matches!(collective, Broadcast | Reduce | Gather),
        BinomialTreeSegmented => collective == Reduce,
        Chain => collective == Scan,
        ChainPipeline => matches!(collective, Broadcast | Scan),
        BinaryTreePipeline => collective == Broadcast,
        RecursiveDoubling => is_allreduce || is_allgather || collective == Scan,
        RecursiveHalving => (is_allreduce || collective == Reduce) && bytes > 0,
        Ring => is_allgather && bytes > 0,
        Bruck => is_alltoall || collective == Alltoallv,
        Pairwise => is_alltoall && bytes > 0 || collective == Alltoallv,
        Star => is_allreduce || is_allgather || is_alltoall,
        SharedMemory => matches!(collective, AllreduceOwned | AlltoallOwned) && layout.is_one_process(),
        HierarchicalShort => is_allreduce || is_allgather || is_alltoall || matches!(collective, Broadcast | Reduce),
        HierarchicalLong => (is_allreduce || is_allgather || matches!(collective, Broadcast | Reduce)) && bytes > 0,
    };
    is_capable.then_some(algorithm)
}

/// For tests: makes `comm` use `algorithm` for every collective that it can run. All members must call this alike,
/// while they are in no collective.
pub fn force_algorithm(comm: &Comm, algorithm: Option<Algorithm>) {
    Layout::of(comm).forced_algorithm.store(algorithm.map_or(0, |algorithm| algorithm as u8 + 1), Relaxed);
}

/// For tests: the algorithm that `comm` uses for `collective` on `bytes`.
pub fn get_algorithm(comm: &Comm, collective: Collective, bytes: usize) -> Algorithm {
    select_algorithm(collective, bytes, Layout::of(comm))
}

/// Whether members are processes that share a core, and so pay the kernel each time that they take turns.
#[inline(always)]
fn is_time_sliced(layout: &Layout) -> bool {
    layout.ranks_per_core > 1 && !layout.is_one_process()
}

/// How many segments may be in flight from one rank: few, to stay in cache, unless each turn costs a time slice.
#[inline]
pub(crate) fn get_window(layout: &Layout) -> usize {
    if is_time_sliced(layout) { 16 } else { 4 }
}

/// How many segments of an `alltoallv` block of `bytes` are sent before its pair's turn, and how many within it.
/// Threads take turns cheaply, and gain more from having few segments in flight.
#[inline]
pub(crate) fn split_alltoallv_window(bytes: usize, layout: &Layout) -> (usize, usize) {
    let is_deferred = layout.is_one_process() && bytes > MAX_SHORT_BLOCK_BYTES;
    if is_deferred { (0, ALLTOALLV_WINDOW) } else { (ALLTOALLV_WINDOW, 0) }
}

/// How many hops of a chain cost as much as one between cores. Ranks that share a core would only take turns anyway.
#[inline]
fn count_cheap_hops(layout: &Layout) -> usize {
    if layout.is_one_process() { layout.ranks_per_core } else { layout.ranks_per_core.min(MAX_PROCESS_HOPS_PER_CORE) }
}

/// Whether a chain of `hop_count` takes no longer to fill than `bytes` take to pass through it.
#[inline]
pub(crate) fn fills_chain(bytes: usize, hop_count: usize) -> bool {
    bytes.div_ceil(SEGMENT_BYTES) >= hop_count
}

#[inline]
pub(crate) fn suits_ring(bytes: usize, size: usize) -> bool {
    bytes >= size * MIN_RING_BYTES_PER_RANK
}

/// Whether a slice that is only copied goes as one message, which two threads that both poll copy once and together.
/// With more ranks, a receiver is often busy with another peer.
#[inline(always)]
pub(crate) fn is_unsegmented(bytes: usize, layout: &Layout) -> bool {
    bytes <= MAX_UNSEGMENTED_BYTES && layout.size == 2 && layout.is_one_process() && layout.ranks_per_core == 1
}

/// Whether segments are written to a slice of `bytes` with stores that bypass the cache. Data that does not fit there
/// would only evict the segments in flight.
#[inline]
pub(crate) fn is_non_temporal(bytes: usize, layout: &Layout) -> bool {
    layout.cache_sizes.is_exceeded_by_copy(bytes.saturating_mul(layout.ranks_per_core))
}

/// How many leaves share a core. Their messages would only take turns, so in recursive doubling one acts for all.
#[inline(always)]
pub(crate) fn get_core_width(layout: &Layout) -> usize {
    layout.ranks_per_core.next_power_of_two().min(Tree::new(layout.size).leaves)
}

/// The same for an allgather of `bytes`. Past a segment, sending each of them all the blocks costs more than the turns.
pub(crate) fn get_allgather_core_width(bytes: usize, layout: &Layout) -> usize {
    if bytes <= SEGMENT_BYTES { get_core_width(layout) } else { 1 }
}

/// How many leaves one star serves.
pub(crate) fn get_star_width(layout: &Layout) -> usize {
    (STAR_CORES * get_core_width(layout)).min(Tree::new(layout.size).leaves)
}

fn is_one_star(layout: &Layout) -> bool {
    get_star_width(layout) == Tree::new(layout.size).leaves
}

/// How many bytes go through all of halving's levels at a time, so that they are still in cache for the next.
pub(crate) fn get_halving_chunk_bytes(layout: &Layout) -> usize {
    (Tree::new(layout.size).leaves * get_window(layout) * SEGMENT_BYTES).min(MAX_HALVING_CHUNK_BYTES)
}

/// The distance between the ranks that reduce in shared memory: one on each core.
pub(crate) fn get_worker_stride(layout: &Layout) -> usize {
    layout.ranks_per_core.max(layout.size.div_ceil(MAX_SHARED_MEMORY_WORKERS))
}

#[inline]
fn count_workers(layout: &Layout) -> usize {
    layout.size.div_ceil(get_worker_stride(layout))
}
