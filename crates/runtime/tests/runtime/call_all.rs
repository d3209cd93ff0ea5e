//! Requests to all ranks.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use futures::poll;
use rankwire_collectives::{Collectives, Communicators, Sum};
use rankwire_core::{Comm, Error, Result};

use crate::scripted::*;
use crate::service::list_builders;
use crate::{HANG, TAG, panic_quietly};

/// Each rank contributes `value` times one more than its rank.
pub async fn compute_sum(comm: &Comm, value: u64) -> Result<u64> {
    Ok(comm.allreduce(vec![value * (comm.rank() as u64 + 1)], Sum).await?[0])
}

pub fn create_sum_script(value: u64) -> Script {
    script!(|comm| compute_sum(comm, value).await)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_rank_gets_concurrent_requests_in_one_order() {
    for builder in list_builders(4) {
        let (service, orders) = (start_scripted(builder.queue(8)), Arc::new(Mutex::new([const { Vec::new() }; 4])));
        let spawn_caller = |value: u64| {
            let script = script!(
                [orders] | comm | {
                    orders.lock().unwrap()[comm.rank()].push(value);
                    compute_sum(comm, value).await
                }
            );
            let service = service.clone();
            tokio::spawn(async move { assert_eq!(service.call_all(script).await.unwrap(), 10 * value) })
        };
        join_all((0..500).map(spawn_caller)).await.into_iter().for_each(Result::unwrap);
        let orders = orders.lock().unwrap().clone();
        assert!(orders[0].len() == 500 && orders.iter().all(|order| *order == orders[0]));
        assert_eq!(service.call_each(script!(|comm| Ok(comm.rank() as u64))).await.unwrap(), [0, 1, 2, 3]);
        service.shutdown(HANG).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn requests_in_flight_run_their_collectives_in_any_order() {
    for builder in list_builders(3) {
        let service = start_scripted(builder);
        let create_script = |value: u64| {
            create_raw_script(move |_, call| async move {
                tokio::spawn(async move {
                    tokio::time::sleep(Duration::from_millis(value * (call.comm().rank() as u64 + 1) % 7)).await;
                    let sum = compute_sum(call.comm(), value).await;
                    call.reply(sum);
                });
            })
        };
        let sums = join_all((0..50).map(|value| service.call_all(create_script(value)))).await;
        assert!(sums.into_iter().map(Result::unwrap).eq((0..50).map(|value| 6 * value)));
        service.shutdown(HANG).await.unwrap();
    }
}

/// Each goes wrong on rank 1, and comes with a part of its error.
fn list_faulty_scripts() -> [(Script, &'static str); 8] {
    [
        (
            script!(|comm| if comm.rank() == 1 { Err(Error::other("no shard")) } else { compute_sum(comm, 1).await }),
            "no shard",
        ),
        (
            create_raw_script(|_, call| async move {
                if call.comm().rank() != 1 {
                    let sum = compute_sum(call.comm(), 1).await;
                    call.reply(sum);
                }
            }),
            "rank 1 dropped the request",
        ),
        (script!(|comm| if comm.rank() == 1 { Ok(0) } else { compute_sum(comm, 1).await }), "rank 1 has dropped"),
        (
            script!(|comm| if comm.rank() == 1 { Ok(0) } else { comm.broadcast(&mut [7u64], 0).await.map(|()| 0) }),
            "disagree on the collectives",
        ),
        (
            script!(|comm| if comm.rank() == 1 {
                comm.barrier().await.map(|()| 0)
            } else {
                compute_sum(comm, 1).await
            }),
            "barrier",
        ),
        (script!(|comm| comm.broadcast(&mut [7u64], comm.rank()).await.map(|()| 0)), "disagree"),
        (
            script!(|comm| if comm.rank() == 1 { Ok(0) } else { comm.probe(1, TAG).await.map(|_| 0) }),
            "rank 1 has dropped",
        ),
        (
            script!(|comm| {
                if comm.rank() != 1 {
                    return compute_sum(comm, 1).await;
                }
                drop(comm.allreduce(vec![0u64; 100_000], Sum));
                Err(Error::Timeout)
            }),
            "",
        ),
    ]
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_request_that_fails_harms_no_other() {
    for builder in list_builders(3) {
        let service = start_scripted(builder);
        for (script, expected) in list_faulty_scripts() {
            let call_sum = |value| service.call_all(create_sum_script(value));
            let (before, failed, after) = tokio::join!(biased; call_sum(1), service.call_all(script), call_sum(2));
            let error = failed.unwrap_err().to_string();
            assert!(error.contains(expected) && !error.is_empty(), "expected {expected:?} in {error:?}");
            assert_eq!((before.unwrap(), after.unwrap()), (6, 12));
            assert!(join_all((0..4).map(call_sum)).await.into_iter().map(Result::unwrap).eq([0, 6, 12, 18]));
        }
        service.shutdown(HANG).await.unwrap();
    }
}

/// Longer than it takes to learn that a peer has left a request.
const NOTICE_TIMEOUT: Duration = Duration::from_millis(500);

#[tokio::test]
async fn what_one_request_leaves_reaches_no_other() {
    for builder in list_builders(2) {
        let (service, kept) = (start_scripted(builder), Arc::new(Mutex::new(Vec::new())));
        let leave_message = script!(|comm| comm.send(&[1u64], 1 - comm.rank(), TAG).await.map(|()| 0));
        let leave_named = script!(|comm| match comm.rank() {
            0 => comm.with_id(3).broadcast(&mut [1u64], 0).timeout(Duration::ZERO).await.map_or(Ok(0), |()| Ok(0)),
            _ => Ok(0),
        });
        let keep_comm = script!([kept] | comm | Ok((kept.lock().unwrap().push(comm.clone()), 0).1));
        for script in [leave_message, leave_named, keep_comm] {
            service.call_all(script).await.unwrap();
            for comm in kept.lock().unwrap().iter() {
                assert!(comm.try_send(&[1u64], 1 - comm.rank(), TAG).unwrap());
            }
            let exchange = script!(|comm| {
                let (peer, mut values) = (1 - comm.rank(), [0, 20 * (1 - comm.rank() as u64)]);
                comm.sendrecv(&[2u64], peer, &mut values[..1], peer, TAG).await?;
                comm.with_id(3).broadcast(&mut values[1..], 0).await?;
                compute_sum(&comm.duplicate().await?, values[0] + values[1]).await
            });
            assert_eq!(service.call_each(exchange).await.unwrap(), [66, 66]);
        }
    }
}

#[tokio::test]
async fn a_cancelled_request_runs_on_every_rank_or_on_none() {
    for builder in list_builders(3) {
        let (service, run_count) = (start_scripted(builder), Arc::new(AtomicU64::new(0)));
        for (occupied_count, expected) in [(3, 0), (1, 3)] {
            let releases = join_all((0..occupied_count).map(|rank| occupy_rank(&service, rank, || ()))).await;
            let script = script!([run_count] | comm | compute_sum(comm, run_count.fetch_add(1, Relaxed)).await);
            let mut call = Box::pin(service.call_all(script));
            assert!(poll!(&mut call).is_pending());
            crate::wait_until(|| (run_count.load(Relaxed) == 3 - occupied_count as u64).then_some(())).await;
            drop((call, releases));
            assert_eq!(service.call_all(create_sum_script(5)).await.unwrap(), 30);
            assert_eq!(run_count.load(Relaxed), expected);
        }
    }
}

#[tokio::test]
async fn a_fan_out_of_separate_calls_is_right_until_one_is_cancelled_and_then_an_error() {
    for (builder, is_queue_full) in list_builders(2).into_iter().zip([true, false, true]) {
        let service = start_scripted(builder.queue(1));
        let fan_out = async |value| {
            let call = |rank| service.call(rank, create_sum_script(value));
            tokio::try_join!(call(0), call(1))
        };
        assert_eq!(fan_out(1).await.unwrap(), (3, 3));
        let release = occupy_rank(&service, 1, || ()).await;
        if is_queue_full {
            service.send(1, script!(|_| Ok(0))).await.unwrap();
        }
        tokio::time::timeout(Duration::from_millis(20), fan_out(10)).await.unwrap_err();
        drop(release);
        let error = fan_out(100).await.unwrap_err().to_string();
        assert!(error.contains("use `Service::call_all`"), "{error}");
        assert_eq!(service.call_all(create_sum_script(7)).await.unwrap(), 21);
    }
}

#[tokio::test]
async fn collectives_on_the_world_are_never_matched_across_requests() {
    for builder in list_builders(2) {
        let service = start_scripted(builder);
        let call_with_failing = |failing_ranks: &'static [usize], value| {
            service.call_all(create_raw_script(move |world, call| async move {
                match failing_ranks.contains(&world.rank()) {
                    true => call.reply(Err(Error::other("bad query"))),
                    false => call.reply(compute_sum(&world, value).await),
                }
            }))
        };
        call_with_failing(&[0, 1], 1).await.unwrap_err();
        assert_eq!(call_with_failing(&[], 10).await.unwrap(), 30);
        call_with_failing(&[0], 100).await.unwrap_err();
        let error = call_with_failing(&[], 1000).await.unwrap_err().to_string();
        assert!(error.contains("service request id") || error.contains("left a request"), "{error}");
    }
}

#[tokio::test]
async fn an_error_ends_the_collectives_of_its_request_on_the_world() {
    let check = async |builder, id: Option<i32>, fails_first: bool| {
        let service = start_scripted(builder);
        let script = create_raw_script(move |world, call| async move {
            let barrier = async || match id {
                Some(id) => world.with_id(id).barrier().await,
                None => world.barrier().await,
            };
            let result = if world.rank() == 0 && fails_first { Ok(()) } else { barrier().await };
            call.reply(if world.rank() == 0 { Err(Error::other("bad query")) } else { result.map(|()| 0) });
        });
        assert_eq!(service.call_all(script).await.unwrap_err().to_string(), "bad query");
        assert_eq!(service.call_all(create_sum_script(1)).await.unwrap(), 6);
        let use_world = create_raw_script(|world, call| async move { call.reply(compute_sum(&world, 1).await) });
        let result = service.call_all(use_world).await.map_err(|error| error.to_string());
        match fails_first {
            true => assert!(result.unwrap_err().contains("rank 0 left a request")),
            false => assert_eq!(result, Ok(6)),
        }
    };
    let cases = [(None, true), (Some(1), true), (None, false)].into_iter();
    join_all(cases.flat_map(|(id, fails_first)| list_builders(3).map(|builder| check(builder, id, fails_first)))).await;
}

#[tokio::test]
async fn a_rank_that_replies_without_a_collective_on_the_world_ends_it() {
    for builder in list_builders(3) {
        let script = create_raw_script(|world, call| async move {
            let result = if world.rank() == 1 { Ok(()) } else { world.barrier().await };
            call.reply(result.map(|()| 0));
        });
        let error = start_scripted(builder).call_all(script).await.unwrap_err().to_string();
        assert!(error.contains("rank 1 left a request"), "{error}");
    }
}

#[tokio::test]
async fn a_rank_may_reply_between_the_start_and_the_end_of_a_collective_on_the_world() {
    let check = async |builder| {
        // Rank 1 replies at once, and does its part in the long broadcast much later than a drop notice takes.
        let script = create_raw_script(|world, call| async move {
            let mut values = vec![world.rank() as u64; 100_000];
            let broadcast = world.broadcast(&mut values, 1);
            if world.rank() == 1 {
                call.reply(Ok(0));
                world.sleep(NOTICE_TIMEOUT).await;
                return broadcast.await.unwrap();
            }
            let result = broadcast.await;
            call.reply(result.map(|()| values[0]));
        });
        assert_eq!(start_scripted(builder).call_all(script).await.unwrap(), 1);
    };
    join_all(list_builders(2).map(check)).await;
}

#[tokio::test]
async fn a_failed_request_leaves_unrelated_collectives_on_the_world_alone() {
    let check = async |builder| {
        let script = create_raw_script(|world, call| async move {
            world.barrier().await.unwrap();
            let is_late = world.rank() == 1;
            let unrelated = tokio::spawn(async move {
                world.sleep(if is_late { NOTICE_TIMEOUT } else { Duration::ZERO }).await;
                world.with_id(9).barrier().await
            });
            if is_late {
                return call.reply(Err(Error::other("bad query")));
            }
            unrelated.await.unwrap().unwrap();
            call.reply(Ok(0));
        });
        let service = start_scripted(builder);
        assert_eq!(service.call_all(script).await.unwrap_err().to_string(), "bad query");
        let use_world = create_raw_script(|world, call| async move { call.reply(compute_sum(&world, 1).await) });
        assert_eq!(service.call_all(use_world).await.unwrap(), 3);
    };
    join_all(list_builders(2).map(check)).await;
}

#[tokio::test]
async fn a_later_request_does_not_hide_a_deferred_collective_whose_request_has_failed() {
    let check = async |builder| {
        let (service, (sender, mut results)) = (start_scripted(builder), tokio::sync::mpsc::unbounded_channel());
        let script = create_raw_script(move |world, call| {
            let sender = sender.clone();
            async move {
                let (first, second) = (world.duplicate().await.unwrap(), world.duplicate().await.unwrap());
                if world.rank() == 1 {
                    second.barrier().await.unwrap();
                    call.reply(Err(Error::other("bad query")));
                    // The communicator stays live, so that only the request's failure can end the wait.
                    return sender.send(Err(first)).unwrap();
                }
                let mut barrier = Box::pin(async move { first.barrier().await });
                assert!(futures_lite::future::poll_once(&mut barrier).await.is_none());
                second.barrier().await.unwrap();
                tokio::spawn(async move {
                    sender.send(Ok(barrier.await)).unwrap();
                    drop(call);
                });
            }
        });
        let use_world = create_raw_script(|world, call| async move { call.reply(compute_sum(&world, 1).await) });
        let (first, second) = futures::future::join(service.call_all(script), service.call_all(use_world)).await;
        assert_eq!((first.unwrap_err().to_string().as_str(), second.unwrap()), ("bad query", 3));
        let outcomes = tokio::time::timeout(HANG, async { [results.recv().await, results.recv().await] }).await;
        let error = outcomes.unwrap().into_iter().flatten().flatten().next().unwrap().unwrap_err().to_string();
        assert!(error.contains("rank 1 left a request"), "{error}");
    };
    join_all(list_builders(2).map(check)).await;
}

#[tokio::test]
async fn a_deferred_error_after_a_panic_does_not_replace_the_cause() {
    for builder in (0..10).flat_map(|_| list_builders(1)) {
        let script = create_raw_script(|world, call| async move {
            std::thread::spawn(move || {
                while !world.endpoint().is_closed() {
                    std::thread::yield_now();
                }
                call.reply(Err(Error::Closed));
            });
            panic_quietly()
        });
        assert_panicked(start_scripted(builder).call(0, script).await, 0);
    }
}

#[tokio::test]
async fn a_rank_that_stays_failed_fails_every_later_request() {
    for builder in list_builders(3) {
        let service = start_scripted(builder);
        let crash = script!(|comm| if comm.rank() == 2 { panic_quietly() } else { compute_sum(comm, 1).await });
        let (crashed, queued) = tokio::join!(biased; service.call_all(crash), service.call_all(create_sum_script(1)));
        for result in [crashed, queued, service.call_all(create_sum_script(1)).await] {
            assert_panicked(result, 2);
        }
        assert_eq!(service.call(0, script!(|_| Ok(4))).await.unwrap(), 4);
        assert_panicked(service.shutdown(HANG).await, 2);
    }
}
