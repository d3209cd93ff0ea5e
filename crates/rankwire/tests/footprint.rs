//! What ranks cost in allocations, memory and idle time. The tests take turns, since they measure the process.

use std::alloc::System;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{Config, Placement, Result};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const TAG: Tag = Tag::new(0, 0);
const ROUND_COUNT: usize = 500;

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The fewest allocations in the whole process during any of several stretches of round trips. The first stretches
/// set up lanes and queues, and the test harness allocates now and then.
async fn allocations(comm: Comm) -> Result<usize> {
    let (peer, mut fewest) = (comm.rank() ^ 1, usize::MAX);
    for _ in 0..20 {
        let before = HEAP.stats();
        for _ in 0..ROUND_COUNT {
            comm.sendrecv(&[0u64], peer, &mut [0u64], peer, TAG).await?;
            comm.send(&[0u8; 200], peer, TAG).await?;
            comm.recv(&mut [0u8; 200], ANY_SOURCE, ANY_TAG).await?;
            comm.barrier().await?;
        }
        let change = HEAP.stats() - before;
        fewest = fewest.min(change.allocations + change.reallocations);
    }
    Ok(fewest)
}

#[test]
fn a_small_send_and_receive_allocates_nothing() {
    let _alone = alone();
    let crowd = 4 * std::thread::available_parallelism().unwrap().get();
    for ranks in [2, crowd] {
        // Timers allocate, as often as the machine is slow. One rank doing so in each round would reach this.
        let allocation_count = World::threads(ranks).run(allocations).unwrap()[0];
        assert!(allocation_count < ROUND_COUNT, "{ranks} ranks allocated {allocation_count} times");
    }
}

fn live_bytes() -> usize {
    let stats = HEAP.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

#[test]
fn vectors_that_nobody_receives_are_freed() {
    let _alone = alone();
    let before = live_bytes();
    let sent = std::sync::Arc::new(std::sync::Barrier::new(2));
    let run = World::threads(2).run_blocking(move |comm| {
        // Enough messages for the pair to have its own ring.
        (0..50).try_for_each(|_| comm.barrier().wait())?;
        sent.wait();
        for _ in (0..20).filter(|_| comm.rank() == 0) {
            comm.send_vec(vec![1u32; 1 << 18], 1, TAG).wait()?;
        }
        sent.wait();
        Ok(())
    });
    run.unwrap();
    assert!(live_bytes() < before + (1 << 20), "{} bytes are left", live_bytes() - before);
}

/// The heap's size for each rank once a token has been round, and all are still alive.
fn bytes_for_each_of(ranks: usize) -> usize {
    let before = live_bytes();
    let heaps = World::threads(ranks).run(|comm| async move {
        let (rank, size, mut token) = (comm.rank(), comm.size(), [0usize]);
        if rank > 0 {
            comm.recv(&mut token, rank - 1, TAG).await?;
        }
        comm.send(&[token[0] + 1], (rank + 1) % size, TAG).await?;
        if rank == 0 {
            comm.recv(&mut token, size - 1, TAG).await?;
        }
        assert_eq!(comm.allreduce(token.to_vec(), Sum).await?, [size * (size + 1) / 2]);
        // A rank allocates for its first call of each collective, and rank 0 may be ahead of the others.
        comm.barrier().await?;
        let heap = if rank == 0 { live_bytes() } else { 0 };
        comm.barrier().await.map(|()| heap)
    });
    (heaps.unwrap()[0] - before) / ranks
}

#[test]
fn memory_grows_with_ranks_and_not_with_pairs() {
    let _alone = alone();
    let (few, many) = (bytes_for_each_of(1000), bytes_for_each_of(10_000));
    assert!(many < 24 << 10 && many < few * 5 / 4, "{few} bytes each for 1,000 ranks, and {many} for 10,000");
}

/// How many times the process's threads have been given a core.
fn timeslices() -> u64 {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let status = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok()).collect::<String>();
    status.lines().filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok()).sum()
}

fn cpu_ticks() -> u64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    stat.rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

#[test]
fn idle_ranks_sleep() {
    let _alone = alone();
    for (ranks, placement) in [(2, Placement::Auto), (64, Placement::Auto), (5, Placement::Threads)] {
        let mut config = Config::default();
        (config.ranks, config.placement) = (Some(ranks), placement);
        let use_while_idle = World::new(config).unwrap().run(|comm| async move {
            comm.barrier().await?;
            let mut used = (0, 0);
            if comm.rank() == 0 {
                tokio::time::sleep(Duration::from_millis(200)).await;
                let before = (cpu_ticks(), timeslices());
                tokio::time::sleep(Duration::from_millis(500)).await;
                used = (cpu_ticks() - before.0, timeslices().saturating_sub(before.1));
            }
            comm.barrier().await.map(|()| used)
        });
        let (ticks, slices) = use_while_idle.unwrap()[0];
        assert!(ticks <= 5 && slices <= 50, "{ranks} idle ranks used {ticks} ticks in {slices} slices");
    }
}

#[test]
fn poisoned_communicators_leave_nothing_behind() {
    let _alone = alone();
    let heaps = World::threads(2).run(|comm| async move {
        let mut heaps = Vec::new();
        // The table of communicators that were dropped lately fills in the first stretch.
        for _ in 0..2 {
            for _ in 0..2 * 8192 {
                let duplicate = comm.duplicate().await?;
                duplicate.revoke();
            }
            comm.barrier().await?;
            heaps.push(live_bytes());
            comm.barrier().await?;
        }
        Ok(heaps)
    });
    let heaps = &heaps.unwrap()[0];
    assert!(heaps[1] < heaps[0] + (100 << 10), "the heap went from {} to {} bytes", heaps[0], heaps[1]);
}
