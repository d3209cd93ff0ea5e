//! Services whose ranks are in several processes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::try_join_all;
use libtest_mimic::Trial;
use rankwire::prelude::*;
use rankwire::{Actor, Call, Error, Inbox, Message, Rank, Result, Service, ServiceBuilder};
use serde::{Deserialize, Serialize};

use crate::support::*;

const TAG: Tag = Tag::new(0, 0);
const DEADLINE: Duration = Duration::from_secs(60);

pub const PROGRAMS: &[Program] = &[
    ("service-calls", |mode| run_service(mode, make_calls)),
    ("service-front", |mode| run_service(mode, serve_behind_front)),
    ("service-relay", |mode| run_service(mode, relay_during_shutdown)),
    ("service-death", |mode| run_service(mode, survive_death)),
    ("service-mixed", |mode| run_service(mode, omit_distributed)),
    ("service-front-failure", |mode| run_service(mode, lose_front)),
    ("service-other-front-failure", |mode| run_service(mode, lose_other_front)),
    ("service-order", |mode| run_service(mode, call_all_after_send)),
    ("service-types", |mode| run_service(mode, disagree_on_types)),
];

/// A test's name, the launcher's options, the program, and the lines that its three ranks print.
const TESTS: [(&str, &str, &str, &[&str]); 9] = [
    ("the_death_of_any_last_front_shuts_the_service_down", "--keep-going", "service-other-front-failure", &["ok"; 2]),
    ("a_request_to_all_ranks_follows_an_earlier_send", "", "service-order", &["ok"; 3]),
    ("the_failure_of_rank_0_shuts_the_service_down", "--keep-going", "service-front-failure", &["ok"; 2]),
    ("a_process_that_is_not_distributed_is_an_error", "", "service-mixed", &["ok"; 2]),
    ("every_process_calls_every_rank", "", "service-calls", &["ok"; 3]),
    ("deadlines_and_shutdown_reach_other_processes", "", "service-front", &["50"; 2]),
    ("work_that_actors_pass_between_processes_outlasts_a_shutdown", "", "service-relay", &["60"; 3]),
    ("a_dead_process_fails_its_callers_and_no_others", "--keep-going", "service-death", &["ok"; 2]),
    ("processes_with_different_request_types_get_an_error", "", "service-types", &["ok"; 2]),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, options, program, expected) in TESTS {
        for (transport, mode) in [("shm", 0), ("shm", 1), ("ucx", 0)] {
            let check = move || {
                let ended = run(&mut job(&format!("-n 3 --transport {transport} {options}"), program, mode));
                assert!(ended.out.lines().eq(expected.iter().copied()), "{ended:?}");
                assert_eq!(ended.code == Some(0), options.is_empty(), "{ended:?}");
                Ok(())
            };
            let is_missing = transport == "ucx" && rankwire_ucx::version().is_err();
            let trial = Trial::test(format!("services::{transport}-{mode}::{name}"), check);
            trials.push(trial.with_ignored_flag(is_missing).with_kind(if is_missing { "needs UCX" } else { "" }));
        }
    }
    trials
}

/// With `mode` 1, the ranks are tasks of the program's runtime.
fn run_service(mode: u64, program: impl AsyncFnOnce(ServiceBuilder, Vec<Rank>) -> Result<()>) -> Result<()> {
    let (runtime, world) = (tokio::runtime::Runtime::new()?, World::from_env()?);
    let (local_ranks, builder) = (world.local_ranks(), world.service().queue(4));
    runtime
        .block_on(program(if mode == 1 { builder.on_runtime(runtime.handle().clone()) } else { builder }, local_ranks))
}

#[derive(Clone, Serialize, Deserialize)]
enum Request {
    Echo(String),
    Sum(u64),
    FailOn(Rank),
    /// Passes a message on this many times.
    Relay(u64),
    WaitForCancellation,
    CountCancellations,
    /// Counts as an arrival.
    Store(String),
    CountArrivals,
    Die,
}

static ARRIVAL_COUNT: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Shard {
    cancellation_count: u64,
}

impl Actor for Shard {
    type Request = Request;
    type Reply = String;

    async fn request(&mut self, comm: &Comm, request: Request) -> Result<String> {
        match request {
            Request::Echo(text) => Ok(format!("{text} {}", comm.rank())),
            Request::Sum(value) => Ok(comm.allreduce(vec![value], Sum).await?[0].to_string()),
            Request::FailOn(rank) if rank == comm.rank() => Err(Error::other("no shard")),
            Request::FailOn(_) => comm.barrier().await.map(|()| String::new()),
            Request::Relay(0) => Ok(ARRIVAL_COUNT.fetch_add(1, Relaxed).to_string()),
            Request::Relay(hops) => {
                comm.send_value(&(hops - 1), (comm.rank() + 1) % comm.size(), TAG).await.map(|()| String::new())
            }
            Request::CountCancellations | Request::WaitForCancellation => Ok(self.cancellation_count.to_string()),
            Request::Store(_) => Ok(ARRIVAL_COUNT.fetch_add(1, Relaxed).to_string()),
            Request::CountArrivals => Ok(ARRIVAL_COUNT.load(Relaxed).to_string()),
            Request::Die => die(),
        }
    }

    async fn handle_call(&mut self, request: Request, mut call: Call<String>) -> Result<()> {
        if let Request::WaitForCancellation = request {
            assert!(call.deadline().is_some());
            call.cancelled().await;
            self.cancellation_count += 1;
        }
        let reply = self.request(call.comm(), request).await;
        call.reply(reply);
        Ok(())
    }

    async fn message(&mut self, comm: &Comm, message: Message) -> Result<()> {
        self.request(comm, Request::Relay(message.value()?)).await.map(drop)
    }
}

fn start_shards(builder: ServiceBuilder) -> Result<Service<Request, String>> {
    builder.distributed().start_actors(|_| async { Ok(Shard::default()) })
}

async fn make_calls(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    let (service, first_value) = (start_shards(builder)?, 1000 * local_ranks[0] as u64);
    let (text, size) = ("x".repeat(100_000), service.size());
    for rank in 0..size {
        assert_eq!(service.call(rank, Request::Echo(text.clone())).await?, format!("{text} {rank}"));
        assert_eq!(service.call_all(Request::FailOn(rank)).await.unwrap_err().to_string(), "no shard");
    }
    assert_eq!(service.call_each(Request::Echo("rank".into())).await?, ["rank 0", "rank 1", "rank 2"]);
    let check_sum = async |value| {
        drop(futures::poll!(Box::pin(service.call_all(Request::Sum(1)))));
        service.call_all(Request::Sum(value)).await.map(|sum| assert_eq!(sum, (size as u64 * value).to_string()))
    };
    try_join_all((first_value..first_value + 200).map(check_sum)).await?;
    let error = service.call(local_ranks[0], Request::Sum(1)).await.unwrap_err().to_string();
    assert!(error.contains("use `Service::call_all`"), "{error}");
    service.shutdown(DEADLINE).await.map(|()| println!("ok"))
}

async fn serve_behind_front(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    let service = start_shards(builder)?;
    if local_ranks[0] != 1 {
        return service.ended().await.map(|()| println!("{}", ARRIVAL_COUNT.load(Relaxed)));
    }
    service.ready().await?;
    let with_short_timeout = service.with_timeout(Duration::from_millis(20));
    // A request may be skipped, if its deadline passes before it is begun.
    while service.call(2, Request::CountCancellations).await? == "0" {
        assert!(matches!(with_short_timeout.call(2, Request::WaitForCancellation).await, Err(Error::Timeout) | Ok(_)));
    }
    while service.call(0, Request::CountCancellations).await? == "0" {
        assert!(matches!(with_short_timeout.call_all(Request::WaitForCancellation).await, Err(Error::Timeout) | Ok(_)));
    }
    let with_long_timeout = service.with_timeout(DEADLINE);
    let mut calls = Box::pin(try_join_all((0..4).map(|_| with_long_timeout.call(2, Request::WaitForCancellation))));
    // The rank's earlier replies have freed their room by the time that this one comes.
    service.call(2, Request::CountCancellations).await?;
    assert!(futures::poll!(&mut calls).is_pending());
    assert!(matches!(service.try_call(2, Request::Sum(0)).await, Err(Error::QueueFull { rank: Some(2), .. })));
    drop(calls);
    for index in 0..100 {
        service.send(index % 2 * 2, Request::Relay(0)).await?;
    }
    service.shutdown_all(DEADLINE).await
}

async fn relay_during_shutdown(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    let service = builder.start_actors(|_| async { Ok(Shard::default()) })?;
    let error = service.call((local_ranks[0] + 1) % 3, Request::Sum(0)).await.unwrap_err();
    assert!(error.to_string().contains("is in another process; start the service with `distributed()`"));
    assert!(matches!(service.call_all(Request::Sum(0)).await, Err(Error::InvalidArgument(_))));
    // Rank 0 has shut down long before the last of these is sent.
    tokio::time::sleep(Duration::from_millis(50) * local_ranks[0] as u32).await;
    for hops in 0..60 {
        service.send(local_ranks[0], Request::Relay(hops)).await?;
    }
    service.shutdown(DEADLINE).await.map(|()| println!("{}", ARRIVAL_COUNT.load(Relaxed)))
}

async fn survive_death(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    let service = start_shards(builder)?;
    if local_ranks[0] != 1 {
        return service.ended().await.map(|()| println!("ok"));
    }
    service.ready().await?;
    let results = tokio::join!(biased; service.call(2, Request::Die), service.call_all(Request::Sum(1)));
    let later = [service.call(2, Request::Sum(1)).await, service.call_all(Request::Sum(1)).await];
    for result in [results.0, results.1].into_iter().chain(later) {
        assert!(matches!(result, Err(Error::RankFailed { rank: 2, .. })), "{result:?}");
    }
    assert!(!service.is_ready());
    assert_eq!(service.call(0, Request::Echo("rank".into())).await?, "rank 0");
    service.shutdown_all(DEADLINE).await.map(|()| println!("ok"))
}

async fn disagree_on_types(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    if local_ranks[0] == 2 {
        let body = |_, mut inbox: Inbox<u8, u8>| async move { inbox.recv().await.map_or(Ok(()), |_| unreachable!()) };
        return builder.distributed().start(body)?.shutdown(DEADLINE).await;
    }
    let body = |_, mut inbox: Inbox<u64, ()>| async move {
        while let Some((_, call)) = inbox.recv().await {
            let result = call.comm().barrier().await;
            call.reply(result);
        }
        Ok(())
    };
    let service = builder.distributed().start(body)?;
    for result in [service.call(2, 0).await, service.call_all(0).await] {
        assert!(result.unwrap_err().to_string().starts_with("rank 2 has the request and reply types (u8, u8)"));
    }
    service.shutdown(DEADLINE).await.map(|()| println!("ok"))
}

async fn omit_distributed(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    if local_ranks[0] == 2 {
        return builder.start_actors(|_| async { Ok(Shard::default()) })?.shutdown(DEADLINE).await;
    }
    let service = start_shards(builder)?;
    for error in [service.ready().await.unwrap_err(), service.call(2, Request::Sum(0)).await.unwrap_err()] {
        assert_eq!(error.to_string(), "rank 2 started its service without `distributed()`");
    }
    service.shutdown(DEADLINE).await.map(|()| println!("ok"))
}

async fn lose_front(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    let service = start_shards(builder)?;
    if local_ranks[0] == 0 {
        service.ready().await?;
        service.call(0, Request::Die).await?;
    }
    service.ended().await.map(|()| println!("ok"))
}

async fn lose_other_front(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    let service = start_shards(builder)?;
    if local_ranks[0] == 1 {
        service.call_all(Request::Sum(1)).await?;
        die();
    }
    service.ended().await.map(|()| println!("ok"))
}

async fn call_all_after_send(builder: ServiceBuilder, local_ranks: Vec<Rank>) -> Result<()> {
    let service = start_shards(builder)?;
    if local_ranks[0] != 1 {
        return service.ended().await.map(|()| println!("ok"));
    }
    for count in 1..=200 {
        // A long request takes longer to arrive than a short one does through rank 0.
        service.send(2, Request::Store("x".repeat(if count % 20 == 0 { 4 << 20 } else { 0 }))).await?;
        assert_eq!(service.call_each(Request::CountArrivals).await?[2], count.to_string());
    }
    service.shutdown_all(DEADLINE).await.map(|()| println!("ok"))
}
