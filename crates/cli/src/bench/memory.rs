//! Refuses a row whose memory is not available, before any of it is allocated.
//!
//! Fallible allocation would not be enough: under overcommit it succeeds, and the kernel kills the process later.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::hint::black_box;

use anyhow::ensure;
use indicatif::BinaryBytes;
use rankwire::prelude::*;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::cases::{Case, Payload, Row, WINDOW};
use super::name;
use super::timing::complete;

/// A send operation, and its entry in the receiver's mailbox.
const BYTES_PER_BACKLOG_MESSAGE: usize = 512;

/// How many ranks share each resource.
#[derive(Clone, Copy)]
pub(super) struct RankCounts {
    pub world: usize,
    pub host: usize,
    pub process: usize,
}

/// An upper estimate of the bytes that `rank_count` ranks, the root among them, hold at once: their buffers, and the
/// library's temporary copies.
fn estimate_peak_bytes(row: Row, world_size: usize, rank_count: usize) -> usize {
    use Case::*;
    let pairwise_copies = match row.payload {
        Payload::Slice => 3,
        Payload::Owned => 4,
        Payload::Value => 6,
    };
    let copies_per_rank = match row.case {
        Barrier | Split => 0,
        Backlog => return row.bytes.saturating_mul(BYTES_PER_BACKLOG_MESSAGE),
        Latency => pairwise_copies,
        Rate | Bandwidth => pairwise_copies * WINDOW,
        Broadcast | AppBroadcast | Gather | Gatherv | Scatter | Scatterv => 2,
        Reduce | Allreduce | AllreduceInPlace | ReduceScatter | Scan | ExclusiveScan => 3,
        AppPingPong | AppAllreduce | AppUnevenArrival | AppAllgather | AppAlltoallv => 3,
        Put | Get | Accumulate | AppHalo => 5,
        Neighbours => 6,
        Alltoall | Allgather | Allgatherv | Shuffle => 2 * world_size + 2,
        Alltoallv => 3 * world_size + 1,
    };
    let root_copies = if matches!(row.case, Gather | Gatherv | Scatter | Scatterv) { 2 * world_size } else { 0 };
    row.bytes.saturating_mul(copies_per_rank * rank_count + root_copies)
}

/// The host's available memory, or what is left under this process's cgroup limit if that is less.
fn read_available_bytes() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    // `free_memory` would count the cgroup's page cache as used, although the kernel reclaims it.
    let cgroup_bytes = system.process(pid)?.cgroup_limits().map(|it| it.total_memory.saturating_sub(it.rss));
    Some(system.available_memory().min(cgroup_bytes.unwrap_or(u64::MAX)))
}

pub(super) fn check_rows(rows: &[Row], rank_counts: RankCounts) -> anyhow::Result<()> {
    let available_bytes = read_available_bytes().unwrap_or(u64::MAX);
    for &row in rows {
        let prefix = format!("not enough memory for {} with --bytes {}", name(row.case), row.bytes);
        let host_bytes = estimate_peak_bytes(row, rank_counts.world, rank_counts.host) as u64;
        ensure!(
            host_bytes <= available_bytes,
            "{prefix}: the {} ranks of this host need up to {}, and {} is available; reduce --bytes or -n",
            rank_counts.host,
            BinaryBytes(host_bytes),
            BinaryBytes(available_bytes),
        );
        // The allocation is never written, so it tests only the process's own limits, such as RLIMIT_AS.
        let process_bytes = estimate_peak_bytes(row, rank_counts.world, rank_counts.process);
        ensure!(
            black_box(&mut Vec::<u8>::new()).try_reserve_exact(process_bytes).is_ok(),
            "{prefix}: a process cannot allocate {}; reduce --bytes, or raise `ulimit -v` and `ulimit -d`",
            BinaryBytes(process_bytes as u64),
        );
    }
    Ok(())
}

/// Counts the ranks that have this rank's host name. It is a collective.
pub(super) async fn count_host_ranks(comm: &Comm, blocking: bool) -> rankwire::Result<usize> {
    let mut hasher = DefaultHasher::new();
    System::host_name().ok().hash(&mut hasher);
    let (own_hash, mut hashes) = ([hasher.finish()], vec![0; comm.size()]);
    complete!(blocking, comm.allgather(&own_hash, &mut hashes))?;
    Ok(hashes.iter().filter(|&&hash| hash == own_hash[0]).count())
}
