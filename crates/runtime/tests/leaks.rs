//! Alone in its process, since it counts the process's threads, descriptors and heap.

use std::alloc::System;
use std::time::Duration;

use rankwire_core::{Comm, Error, Result, Tag};
use rankwire_runtime::{Adapters, Inbox, ServiceBuilder, World};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::runtime::Runtime;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const TAG: Tag = Tag::new(0, 0);
const HANG: Duration = Duration::from_secs(120);
/// For tables of the runtime's that grow once. It is less than 16 bytes for each world or restart.
const SLACK: isize = 15_000;

/// Threads, descriptors and bytes of heap.
fn usage() -> [isize; 3] {
    let count = |directory| std::fs::read_dir(directory).unwrap().count() as isize;
    let heap = HEAP.stats();
    [count("/proc/self/task"), count("/proc/self/fd"), heap.bytes_allocated as isize - heap.bytes_deallocated as isize]
}

/// A thread takes a moment to go after its last act.
fn assert_back_to(before: [isize; 3]) {
    let back = || usage().into_iter().zip(before).zip([0, 0, SLACK]).all(|((now, then), slack)| now <= then + slack);
    let settled = (0..2000).any(|_| back() || (std::thread::sleep(Duration::from_millis(10)), false).1);
    assert!(settled, "threads, descriptors and heap went from {before:?} to {:?}", usage());
}

/// Leaves messages unreceived, some of them in a lane.
async fn chatter(comm: &Comm) -> Result<()> {
    let peer = (comm.rank() + 1) % comm.size();
    for len in [1; 10].into_iter().chain([50_000]) {
        let _ = comm.send(&vec![0u8; len], peer, TAG).await;
    }
    Ok(())
}

async fn serve(comm: Comm, mut inbox: Inbox<bool, ()>) -> Result<()> {
    while let Some((fail, call)) = inbox.recv().await {
        comm.acknowledge_failures();
        chatter(&comm).await?;
        while let Ok(Some(message)) = comm.try_matched_probe(rankwire_core::ANY_SOURCE, TAG) {
            message.recv_message().await?;
        }
        if fail {
            return Err(Error::other("on purpose"));
        }
        call.reply(Ok(()));
    }
    Ok(())
}

async fn use_service(builder: ServiceBuilder, deadline: Duration) {
    let service = builder.restart(1, HANG).backoff(Duration::ZERO, Duration::ZERO).start(serve).unwrap();
    assert!(service.call(0, true).await.is_err() && service.call(0, false).await.is_ok());
    assert!(service.shutdown(deadline).await.is_ok() || deadline.is_zero());
}

fn one_world(number: usize, host: &Runtime) {
    let world = World::threads(2 + number % 2);
    match number / 2 % 7 {
        0 => drop(world.run(|comm| async move { comm.offload(|| ()).await.and(chatter(&comm).await) }).unwrap()),
        1 => drop(world.run_blocking(|comm| comm.probe(0, TAG).timeout(Duration::ZERO).wait()).unwrap_err()),
        2 => {
            let stuck = world.run_async(|comm| async move { chatter(&comm).await.and(comm.probe(0, Tag::MAX).await) });
            host.block_on(async { tokio::time::timeout(Duration::ZERO, stuck).await }).unwrap_err();
        }
        3 => host.block_on(use_service(world.service(), HANG)),
        4 => host.block_on(use_service(world.service(), Duration::ZERO)),
        5 => {
            // Its ranks are dropped before they are first polled.
            let idle = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            drop(world.service().on_runtime(idle.handle().clone()).start(serve).unwrap());
        }
        _ => host.block_on(use_service(world.service().on_runtime(host.handle().clone()), HANG)),
    }
}

/// A thread keeps the last few chunks that it has read, so its heap is largest just after a long message.
fn fill_chunk_caches(host: &Runtime) {
    let send_long_message = |comm: Comm| async move {
        let mut buffer = vec![0u8; 1 << 20];
        match comm.rank() {
            0 => comm.send(&buffer, 1, TAG).await,
            _ => comm.recv(&mut buffer, 0, TAG).await.map(drop),
        }
    };
    let current_thread = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for runtime in [host, &current_thread] {
        runtime.block_on(World::threads(2).run_async(send_long_message)).unwrap();
    }
}

#[test]
fn a_thousand_worlds_and_a_thousand_restarts_leak_nothing() {
    let host = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let [threads, descriptors, _] = usage();
    (0..28).for_each(|number| one_world(number, &host));
    fill_chunk_caches(&host);
    assert_back_to([threads, descriptors, isize::MAX / 2]);
    let before = usage();
    (0..1000).for_each(|number| one_world(number, &host));
    assert_back_to(before);

    // Rank 2 never acknowledges a failure, and rank 0 always does.
    let service = World::threads(3).service().on_runtime(host.handle().clone());
    let service = service.restart(1, Duration::ZERO).backoff(Duration::ZERO, Duration::ZERO).start(serve).unwrap();
    let restart = |_| {
        let calls = async { (service.call(1, true).await, service.call(0, false).await) };
        assert!(matches!(host.block_on(calls), (Err(_), Ok(()))));
    };
    (0..50).for_each(restart);
    fill_chunk_caches(&host);
    let before = usage();
    (0..1000).for_each(restart);
    assert_back_to(before);
}
