//! What a run returns.

use rankwire::prelude::*;
use rankwire::{Error, Result};

fn panic_quietly() -> Result<usize> {
    std::panic::resume_unwind(Box::new("boom"))
}

#[test]
fn results_come_in_rank_order() {
    assert_eq!(World::threads(9).run(|comm| async move { Ok(comm.rank()) }).unwrap(), (0..9).collect::<Vec<_>>());
}

#[test]
fn the_first_cause_is_reported_and_not_its_echoes() {
    for ranks in [2, 8, 2000] {
        let run = World::threads(ranks).run(|comm| async move {
            let barrier = comm.barrier();
            if comm.rank() == 1 { panic_quietly() } else { barrier.await.map(|()| 0) }
        });
        assert_eq!(run.unwrap_err().to_string(), "rank 1 panicked: boom");
    }
}

#[test]
fn a_blocking_rank_fails_like_any_other() {
    let run = World::threads(3).run_blocking(|comm| match comm.rank() {
        2 => panic_quietly(),
        _ => comm.barrier().wait().map(|()| 0),
    });
    assert_eq!(run.unwrap_err().to_string(), "rank 2 panicked: boom");
}

#[test]
fn only_an_acknowledged_failure_is_forgiven() {
    let run = |acknowledge: bool| {
        World::threads(3).run(move |comm| async move {
            if comm.rank() == 1 {
                return panic_quietly();
            }
            assert!(comm.barrier().await.is_err() && (!acknowledge || comm.acknowledge_failures().len() == 1));
            Ok(comm.rank())
        })
    };
    assert_eq!(run(true).unwrap(), [0, 2]);
    assert!(matches!(run(false), Err(Error::RankFailed { rank: 1, .. })));
}

#[test]
fn a_communicator_that_outlives_its_rank_is_closed() {
    let comm = World::threads(2).run(|comm| async move { Ok(comm) }).unwrap().remove(0);
    assert!(matches!(comm.send(&[0u8], 1, Tag::MAX).wait(), Err(Error::Closed)));
    assert!(matches!(comm.recv(&mut [0u8], 1, Tag::MAX).wait(), Err(Error::Closed)));
    assert!(matches!(comm.barrier().wait(), Err(Error::Closed)));
}

#[test]
fn an_impossible_number_of_ranks_is_refused() {
    for ranks in [0, usize::MAX] {
        let error = World::threads(ranks).run(|_| async { Ok(()) }).unwrap_err();
        assert!(error.to_string().starts_with("bad value for ranks"), "{error}");
    }
}

#[tokio::test]
async fn a_world_runs_from_inside_a_runtime_in_both_ways() {
    let body = |comm: Comm| async move { comm.allreduce(vec![1u8], Sum).await };
    assert_eq!(World::threads(3).run(body).unwrap(), [[3]; 3]);
    assert_eq!(World::threads(3).run_async(body).await.unwrap(), [[3]; 3]);
}

#[test]
fn a_run_fails_if_every_rank_broadcasts_as_the_root() {
    for round in 0..60 {
        let run =
            World::threads(2 + round % 3).run(|comm| async move { comm.broadcast(&mut [0u8], comm.rank()).await });
        let Err(Error::Mismatch { detail, .. }) = run else { panic!("round {round} gave {run:?}") };
        assert!(detail.contains("broadcast"), "{detail}");
    }
}
