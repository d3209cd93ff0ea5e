//! What a service does after a rank has failed.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::poll;
use rankwire_collectives::{Collectives, Communicators};
use rankwire_core::{Cause, Comm, Error, Rank, Result};
use rankwire_runtime::{Actor, RestartStrategy, ServiceBuilder};

use crate::call_all::{compute_sum, create_sum_script};
use crate::scripted::*;
use crate::service::list_builders;
use crate::{HANG, panic_quietly};

const SHORT_DELAY: Duration = Duration::from_millis(1);

/// A script that computes the sum on the world.
fn create_world_script(value: u64) -> Script {
    create_raw_script(move |world, call| async move {
        let sum = async { world.with_id(1).barrier().await.and(compute_sum(&world.duplicate().await?, value).await) };
        call.reply(sum.await);
    })
}

#[tokio::test]
async fn collectives_work_after_each_restart() {
    for builder in list_builders(3) {
        let service = start_scripted(builder.restart(100, HANG).backoff(SHORT_DELAY, SHORT_DELAY));
        for value in 0..30 {
            let rank = value as usize % 3;
            match value % 5 {
                0 | 1 => crash_rank(&service, rank).await,
                2 => _ = join_all([crash_rank(&service, rank), crash_rank(&service, (rank + 1) % 3)]).await,
                // It dies inside a collective, which poisons the request's communicator or the world.
                kind => {
                    let crash = create_raw_script(move |world, call| async move {
                        let comm = if kind == 3 { call.comm() } else { &world };
                        let barrier = comm.barrier();
                        if world.rank() == rank {
                            panic_quietly();
                        }
                        let result = barrier.await.and(comm.barrier().await);
                        call.reply(result.map(|()| 0));
                    });
                    assert_panicked(service.call_all(crash).await, rank);
                }
            }
            assert_eq!(service.call_all(create_sum_script(value)).await.unwrap(), 6 * value);
            assert_eq!(service.call_all(create_world_script(value)).await.unwrap(), 6 * value);
        }
        service.shutdown(HANG).await.unwrap();
    }
}

#[tokio::test]
async fn collectives_and_recover_work_once_a_restart_is_acknowledged() {
    for builder in list_builders(3) {
        let service = start_scripted(builder.restart(2, HANG));
        for rank in [1, 2] {
            crash_rank(&service, rank).await;
            let script = script!(|world| {
                world.acknowledge_failures();
                let (before, survivors) = (compute_sum(world, 1).await?, world.duplicate().await?);
                // `recover` poisons the world, so every rank must have left its collectives.
                survivors.barrier().await?;
                Ok(before + compute_sum(&world.recover().await?, 10).await?)
            });
            let sums = join_all((0..3).map(|rank| service.call(rank, script.clone()))).await;
            assert!(sums.iter().all(|sum| matches!(sum, Ok(66))), "{sums:?}");
        }
    }
}

#[tokio::test]
async fn a_communicator_from_before_a_restart_is_an_error_and_not_a_hang() {
    for builder in list_builders(2) {
        let (service, kept) = (start_scripted(builder.restart(1, HANG)), Arc::new(Mutex::new(None)));
        let stored = kept.clone();
        let keep = create_raw_script(move |world, call| {
            let stored = stored.clone();
            async move {
                let duplicate = world.duplicate().await.unwrap();
                if world.rank() == 0 {
                    *stored.lock().unwrap() = Some(duplicate);
                }
                call.reply(Ok(0));
            }
        });
        service.call_all(keep).await.unwrap();
        crash_rank(&service, 1).await;
        assert_eq!(service.call_all(create_sum_script(1)).await.unwrap(), 3);
        let old = kept.lock().unwrap().take().unwrap();
        let error = old.barrier().await.unwrap_err().to_string();
        assert!(error.contains("rank 1 was restarted") && error.contains("on purpose"), "{error}");
    }
}

#[tokio::test]
async fn the_new_rank_gets_the_requests_that_were_not_begun() {
    for builder in list_builders(2) {
        let (service, send_count) = (start_scripted(builder.restart(1, HANG)), Arc::new(AtomicUsize::new(0)));
        let releases = [occupy_rank(&service, 0, || ()).await, occupy_rank(&service, 1, || panic_quietly()).await];
        service.send(1, script!([send_count] | _ | Ok(send_count.fetch_add(1, Relaxed) as u64))).await.unwrap();
        let mut call = Box::pin(service.call(1, script!(|comm| Ok(comm.restarts() as u64))));
        let mut group_call = Box::pin(service.call_all(create_sum_script(4)));
        assert!(poll!(&mut call).is_pending() && poll!(&mut group_call).is_pending());
        let [first, second] = releases;
        drop(second);
        assert_eq!((call.await.unwrap(), send_count.load(Relaxed)), (1, 1));
        drop(first);
        assert_eq!(group_call.await.unwrap(), 12);
    }
}

#[tokio::test]
async fn a_request_that_spans_a_restart_fails_with_the_cause() {
    for uses_world in [false, true] {
        for builder in list_builders(2) {
            let (service, begun) = (start_scripted(builder.restart(1, HANG)), Arc::new(AtomicUsize::new(0)));
            let (release, counted) = (occupy_rank(&service, 1, || panic_quietly()).await, begun.clone());
            // Rank 0 begins it before the failure, and the new rank 1 after it.
            let script = create_raw_script(move |world, call| {
                counted.fetch_add(1, Relaxed);
                async move {
                    let comm = if uses_world { &world } else { call.comm() };
                    let reply = if world.rank() == 0 { Ok(0) } else { compute_sum(comm, 1).await };
                    call.reply(reply);
                }
            });
            let mut call = Box::pin(service.call_all(script));
            assert!(poll!(&mut call).is_pending());
            crate::wait_until(|| (begun.load(Relaxed) == 1).then_some(())).await;
            drop(release);
            assert_panicked(call.await, 1);
        }
    }
}

/// Counts its requests and its peers' failures, and panics on the rank that a request names.
#[derive(Default)]
struct Counter {
    request_count: u64,
    failure_count: u64,
}

impl Actor for Counter {
    type Request = Option<Rank>;
    type Reply = (u64, u64);

    async fn request(&mut self, comm: &Comm, victim: Option<Rank>) -> Result<(u64, u64)> {
        if victim == Some(comm.rank()) {
            panic_quietly();
        }
        comm.barrier().await?;
        self.request_count += 1;
        Ok((self.request_count, self.failure_count))
    }

    async fn peer_failed(&mut self, _: &Comm, _: Rank, _: Cause) -> Result<()> {
        self.failure_count += 1;
        Ok(())
    }
}

#[tokio::test]
async fn survivors_keep_their_state_unless_all_ranks_restart() {
    let strategies = [
        (RestartStrategy::OneForOne, [(2, 1), (1, 0), (2, 1)]),
        (RestartStrategy::OneForAll, [(1, 0), (1, 0), (1, 0)]),
    ];
    for (strategy, expected) in strategies {
        for builder in list_builders(3) {
            let create_actor = move |comm: Comm| async move {
                // Only ranks that start together can do this.
                if strategy == RestartStrategy::OneForAll {
                    comm.barrier().await?;
                }
                Ok(Counter::default())
            };
            let service = builder.restart(1, HANG).restart_strategy(strategy).start_actors(create_actor).unwrap();
            assert_eq!(service.call_each(None).await.unwrap(), [(1, 0); 3]);
            assert!(service.call_all(Some(1)).await.unwrap_err().to_string().ends_with("rank 1 panicked: on purpose"));
            assert_eq!(service.call_each(None).await.unwrap(), expected);
            service.shutdown(HANG).await.unwrap();
        }
    }
}

/// Calls a barrier in its constructor, and with `true` also for each failed peer. It panics at each request.
struct Joiner(bool);

impl Actor for Joiner {
    type Request = ();
    type Reply = ();

    async fn request(&mut self, _: &Comm, (): ()) -> Result<()> {
        panic_quietly()
    }

    async fn peer_failed(&mut self, comm: &Comm, _: Rank, _: Cause) -> Result<()> {
        if self.0 { comm.barrier().await } else { Ok(()) }
    }
}

#[tokio::test]
async fn the_collective_of_a_constructor_that_is_restarted_alone_is_joined_or_an_error() {
    let check = async |builder: ServiceBuilder, joins: bool| {
        let create_actor = move |comm: Comm| async move { comm.barrier().await.map(|()| Joiner(joins)) };
        let service = builder.restart(100, HANG).start_actors(create_actor).unwrap();
        service.ready().await.unwrap();
        assert_panicked(service.call(1, ()).await, 1);
        match tokio::time::timeout(HANG, service.ready()).await.expect("the constructor hung") {
            Ok(()) => assert!(joins),
            Err(error) => assert!(!joins && error.to_string().contains("use `RestartStrategy::OneForAll`"), "{error}"),
        }
    };
    join_all([false, true].into_iter().flat_map(|joins| list_builders(3).map(|builder| check(builder, joins)))).await;
}

#[tokio::test]
async fn a_rank_that_fails_as_it_starts_backs_off_and_is_an_error_in_the_end() {
    for (builder, waits_for_failure) in list_builders(2).into_iter().zip([true, false, true]) {
        let start_times = Arc::new(Mutex::new(Vec::new()));
        let recorded = start_times.clone();
        let create_actor = move |comm: Comm| {
            let is_faulty = comm.rank() == 1;
            recorded.lock().unwrap().extend(is_faulty.then(Instant::now));
            async move { if is_faulty { Err(Error::other("no shard")) } else { Ok(Counter::default()) } }
        };
        let service = builder.restart(4, HANG).start_actors(create_actor).unwrap();
        if waits_for_failure {
            assert_eq!(service.ready().await.unwrap_err().to_string(), "rank 1 returned an error: no shard");
            let start_times = start_times.lock().unwrap();
            let delays: Vec<_> = start_times.array_windows().map(|[earlier, later]| *later - *earlier).collect();
            let is_long_enough = |(exponent, delay): (usize, &Duration)| delay.as_millis() >= 5 << exponent;
            assert!(delays.len() == 4 && delays.iter().enumerate().all(is_long_enough), "{delays:?}");
        }
        assert_eq!(service.shutdown(HANG).await.unwrap_err().to_string(), "rank 1 returned an error: no shard");
    }
}

#[tokio::test]
async fn a_shutdown_cuts_a_backoff_short_and_the_queue_is_served() {
    for builder in list_builders(1) {
        let service = start_scripted(builder.restart(1, HANG).backoff(10 * HANG, 10 * HANG));
        crash_rank(&service, 0).await;
        let (reply, outcome) = tokio::join!(biased; service.call(0, script!(|_| Ok(3))), service.shutdown(HANG));
        assert!(matches!((reply, outcome), (Ok(3), Ok(()))));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_request_after_a_failure_succeeds() {
    for strategy in [RestartStrategy::OneForOne, RestartStrategy::OneForAll] {
        for builder in list_builders(4) {
            let builder =
                builder.restart(1000, HANG).backoff(Duration::ZERO, Duration::ZERO).restart_strategy(strategy);
            let service = builder.start_actors(|_| async { Ok(Counter::default()) }).unwrap();
            for round in 0..200 {
                service.call_all(Some(round % 4)).await.unwrap_err();
                service.call_all(None).await.unwrap();
            }
        }
    }
}

/// Revokes the world, or passes a message to rank 0, which counts those. It panics at `None`.
struct Revoker(u64);

impl Actor for Revoker {
    type Request = Option<bool>;
    type Reply = u64;

    async fn request(&mut self, comm: &Comm, request: Option<bool>) -> Result<u64> {
        match request {
            Some(true) => comm.revoke(),
            Some(false) if comm.rank() > 0 => comm.send(&[0u8], 0, crate::TAG).await?,
            Some(false) => {}
            None => panic_quietly(),
        }
        Ok(self.0)
    }

    async fn message(&mut self, _: &Comm, _: rankwire_core::Message) -> Result<()> {
        self.0 += 1;
        Ok(())
    }
}

#[tokio::test]
async fn actors_outlive_a_poisoned_world_which_a_restart_heals() {
    for restart_count in [0, 1] {
        for builder in list_builders(3) {
            let service = builder.restart(restart_count, HANG).start_actors(|_| async { Ok(Revoker(0)) }).unwrap();
            service.call(0, Some(true)).await.unwrap();
            assert_panicked(service.call(1, None).await, 1);
            let sent = service.call(2, Some(false)).await;
            assert_eq!(sent.is_ok(), restart_count == 1, "{sent:?}");
            while service.call(0, Some(false)).await.unwrap() != restart_count as u64 {}
            assert_eq!(service.shutdown(HANG).await.is_ok(), restart_count == 1);
        }
    }
}
