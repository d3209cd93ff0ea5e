//! 64 callers with random timeouts, while ranks panic at random. Alone in its process, since it measures the heap.

use std::alloc::System;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rankwire_collectives::{Collectives, Sum};
use rankwire_core::{Comm, Error, Rank, Result};
use rankwire_runtime::{Actor, RestartStrategy, Service, ServiceBuilder, World};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const RANK_COUNT: usize = 5;
const CALLER_COUNT: u64 = 64;
const REQUESTS_PER_PANIC: u64 = 500;
const HANG: Duration = Duration::from_secs(120);
/// Each rank remembers up to 8,192 dropped communicators, in tables of up to 2 MiB.
const MAX_GROWTH: usize = RANK_COUNT * (2 << 20);

#[derive(Clone, Copy)]
struct Request {
    value: u64,
    /// Which collectives to run, if it is to all ranks.
    kind: Option<u8>,
    victim: Option<Rank>,
}

struct Shard;

impl Actor for Shard {
    type Request = Request;
    type Reply = u64;

    async fn request(&mut self, comm: &Comm, Request { value, kind, victim }: Request) -> Result<u64> {
        let mut part = [value * (comm.rank() as u64 + 1)];
        // In the middle of the request, for one of the kinds.
        if kind == Some(1) {
            comm.barrier().await?;
        }
        if victim == Some(comm.rank()) {
            std::panic::resume_unwind(Box::new("on purpose"));
        }
        match kind {
            None => {}
            Some(0) => comm.reduce(&mut part, Sum, 0).await?,
            Some(1) => comm.allreduce_in_place(&mut part, Sum).await?,
            Some(2) => part[0] = comm.reduce_value(part[0], |left, right| left + right, 0).await?.unwrap_or_default(),
            Some(_) => part[0] = comm.gather_value(part[0], 0).await?.into_iter().sum(),
        }
        Ok(part[0])
    }
}

/// Makes a request to `rank`, or to all, and checks any answer. Returns whether there was one.
async fn check_request(service: &Service<Request, u64>, rank: Option<Rank>, request: Request) -> bool {
    let (reply, weight) = match rank {
        Some(rank) => (service.call(rank, Request { kind: None, ..request }).await, rank + 1),
        None => (service.call_all(request).await, RANK_COUNT * (RANK_COUNT + 1) / 2),
    };
    match &reply {
        Ok(answer) => assert_eq!(*answer, request.value * weight as u64, "an answer is wrong"),
        Err(Error::Timeout | Error::RankFailed { .. }) => {}
        Err(error) => panic!("{error}"),
    }
    reply.is_ok()
}

async fn run_caller(service: Service<Request, u64>, seed: u64, request_count: u64, answer_count: Arc<AtomicU64>) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..request_count {
        let victim = (random.u64(..REQUESTS_PER_PANIC) == 0).then(|| random.usize(..RANK_COUNT));
        let request = Request { value: random.u64(..1 << 40), kind: Some(random.u8(..4)), victim };
        let rank = (random.u8(..4) == 0).then(|| victim.unwrap_or(random.usize(..RANK_COUNT)));
        let timeout = Duration::from_micros(random.u64(..4000));
        let is_answered = match random.u8(..4) {
            0 => check_request(&service.with_timeout(timeout), rank, request).await,
            1 => tokio::time::timeout(timeout, check_request(&service, rank, request)).await.unwrap_or(false),
            2 => futures_lite::future::poll_once(check_request(&service, rank, request)).await.unwrap_or(false),
            _ => tokio::time::timeout(HANG, check_request(&service, rank, request)).await.expect("a request hung"),
        };
        answer_count.fetch_add(is_answered.into(), Relaxed);
        if victim.is_some() {
            // Another caller's panic can fail it, but not a hundred times in a row.
            let mut attempts = 0..100;
            while !check_request(&service.with_timeout(HANG), None, Request { victim: None, ..request }).await {
                attempts.next().expect("the service did not answer after a restart");
            }
        }
    }
}

fn get_live_bytes() -> usize {
    let stats = HEAP.stats();
    stats.bytes_allocated.saturating_sub(stats.bytes_deallocated)
}

async fn stress_service(builder: ServiceBuilder, request_count: u64) {
    let builder = builder.queue(16).restart(usize::MAX, Duration::ZERO).backoff(Duration::ZERO, Duration::ZERO);
    let (service, answer_count) = (builder.start_actors(|_| async { Ok(Shard) }).unwrap(), Arc::new(AtomicU64::new(0)));
    let (mut events, mut heap_sizes) = (service.events(), Vec::new());
    let count_failures = tokio::spawn(async move {
        let mut failure_count = 0;
        while let Some(event) = futures::StreamExt::next(&mut events).await {
            failure_count += u64::from(matches!(event, rankwire_runtime::ServiceEvent::RankFailed { .. }));
        }
        failure_count
    });
    for phase in 0..4 {
        let share = request_count.div_ceil(4 * CALLER_COUNT);
        let spawn_caller = |index| {
            tokio::spawn(run_caller(service.clone(), phase * CALLER_COUNT + index, share, answer_count.clone()))
        };
        futures::future::try_join_all((0..CALLER_COUNT).map(spawn_caller)).await.unwrap();
        heap_sizes.push(get_live_bytes());
    }
    service.ready().await.unwrap();
    service.shutdown(HANG).await.unwrap();
    let (answer_count, failure_count) = (answer_count.load(Relaxed), count_failures.await.unwrap());
    println!("{answer_count} answers, {failure_count} failures, heap sizes {heap_sizes:?}");
    assert!(answer_count > request_count / 10 && failure_count > request_count / REQUESTS_PER_PANIC / 10);
    assert!(heap_sizes[3] < heap_sizes[0] + MAX_GROWTH, "the heap grew: {heap_sizes:?}");
}

fn stress_each_placement(request_count: u64) {
    static EXCLUSIVE: Mutex<()> = Mutex::new(());
    let _exclusive = EXCLUSIVE.lock().unwrap_or_else(PoisonError::into_inner);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut config = rankwire_runtime::Config::default();
    (config.ranks, config.placement) = (Some(RANK_COUNT), rankwire_runtime::Placement::Threads);
    let builders = [
        World::threads(RANK_COUNT).service(),
        World::new(config).unwrap().service(),
        World::threads(RANK_COUNT).service().on_runtime(runtime.handle().clone()),
        World::threads(RANK_COUNT).service().restart_strategy(RestartStrategy::OneForAll),
    ];
    builders.into_iter().for_each(|builder| runtime.block_on(stress_service(builder, request_count)));
}

#[test]
fn fifty_thousand_requests_get_right_answers_or_errors() {
    stress_each_placement(50_000);
}

#[test]
#[ignore = "it takes minutes"]
fn a_million_requests_get_right_answers_or_errors() {
    stress_each_placement(1_000_000);
}
