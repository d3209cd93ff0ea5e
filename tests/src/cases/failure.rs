//! Ranks that panic, fail, are killed or finish.

use rankwire::prelude::*;
use rankwire::{CauseKind, Error, Result};

use super::*;
use crate::Need::Processes;
use crate::case::cases;

cases![
    a_panic_ends_every_kind_of_wait { sizes: &[6], victims: 1, budget: Some(1 << 16) },
    an_error_ends_every_kind_of_wait { sizes: &[6], victims: 1, budget: Some(1 << 16) },
    a_kill_ends_every_kind_of_wait { sizes: &[6], victims: 1, budget: Some(1 << 16), needs: &[Processes] },
    an_exit_ends_every_kind_of_wait { sizes: &[6], victims: 1, budget: Some(1 << 16), needs: &[Processes] },
    a_panic_ends_an_allreduce { sizes: &[4, 9], victims: 1 },
    a_failed_ranks_messages_are_delivered { victims: 1 },
    a_message_that_was_only_announced_is_not_delivered { victims: 1, budget: Some(0) },
    acknowledging_frees_wildcards { sizes: &[3], victims: 1 },
    a_finished_rank_is_an_error_after_its_messages,
    a_wildcard_fails_when_all_have_finished { sizes: &[4] },
    finishing_without_a_collective_is_an_error { sizes: &[2, 5] },
];

/// Panics without the noise of the panic hook.
pub(super) fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}

fn assert_names<T: std::fmt::Debug>(result: Result<T>, victim: usize, kind: CauseKind) {
    let named = matches!(&result, Err(Error::RankFailed { rank, cause }) if *rank == victim && cause.kind == kind);
    // A transport over a network sees a killed process only as a lost connection.
    let lost = matches!(&result, Err(Error::RankFailed { rank, cause }) if *rank == victim && cause.kind == CauseKind::Unreachable);
    assert!(named || lost && kind == CauseKind::Killed, "{result:?}");
}

async fn every_kind_of_wait(comm: Comm, kind: CauseKind, end: fn() -> Result<()>) -> Result<()> {
    const VICTIM: usize = 2;
    let result = match comm.rank() {
        VICTIM => {
            for rank in (0..comm.size()).filter(|&rank| rank != VICTIM) {
                await_signal(&comm, rank).await?;
            }
            pause(&comm, 5).await;
            return end();
        }
        rank => {
            signal(&comm, VICTIM).await?;
            match rank {
                0 => comm.recv(&mut [0u8], VICTIM, A).await.map(drop),
                1 => comm.probe(ANY_SOURCE, A).await.map(drop),
                3 => comm.send(&vec![0u8; 1 << 20], VICTIM, A).await,
                4 => comm.matched_probe(VICTIM, ANY_TAG).await.map(drop),
                _ => comm.barrier().await,
            }
        }
    };
    assert_names(result, VICTIM, kind);
    assert_names(comm.send(&[0u8], VICTIM, A).await, VICTIM, kind);
    assert_names(comm.allreduce(vec![1u8], Sum).await, VICTIM, kind);
    assert_eq!(comm.acknowledge_failures().iter().map(|(rank, _)| *rank).collect::<Vec<_>>(), [VICTIM]);
    Ok(())
}

async fn a_panic_ends_every_kind_of_wait(comm: Comm) -> Result<()> {
    every_kind_of_wait(comm, CauseKind::Panicked, || panic_quietly()).await
}

async fn an_error_ends_every_kind_of_wait(comm: Comm) -> Result<()> {
    every_kind_of_wait(comm, CauseKind::Errored, || Err(Error::other("on purpose"))).await
}

async fn a_kill_ends_every_kind_of_wait(comm: Comm) -> Result<()> {
    use rustix::process::{Signal, getpid, kill_process};
    every_kind_of_wait(comm, CauseKind::Killed, || kill_process(getpid(), Signal::KILL).map_err(Error::other)).await
}

async fn an_exit_ends_every_kind_of_wait(comm: Comm) -> Result<()> {
    every_kind_of_wait(comm, CauseKind::Killed, || std::process::exit(0)).await
}

async fn a_panic_ends_an_allreduce(comm: Comm) -> Result<()> {
    for round in 0.. {
        if (comm.rank(), round) == (3, 10) {
            panic_quietly();
        }
        match comm.allreduce(vec![1usize; 1 + round % 2 * 20_000], Sum).await {
            Ok(sums) => assert!(round < 10 && sums.iter().all(|&sum| sum == comm.size())),
            Err(error) => {
                assert_eq!(error.to_string(), "rank 3 panicked: on purpose");
                break;
            }
        }
    }
    assert_eq!(comm.acknowledge_failures().len(), 1);
    Ok(())
}

async fn a_failed_ranks_messages_are_delivered(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        for len in LENGTHS {
            comm.send(&pattern(len, len), 1, A).await?;
        }
        panic_quietly();
    }
    assert_names(comm.probe(0, B).await, 0, CauseKind::Panicked);
    for len in LENGTHS {
        expect_pattern(&comm, 0, A, len, len).await?;
    }
    assert_eq!(comm.acknowledge_failures().len(), 1);
    Ok(())
}

async fn a_message_that_was_only_announced_is_not_delivered(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        std::mem::forget(comm.send(&pattern(0, 100_000), 1, A));
        await_signal(&comm, 1).await?;
        panic_quietly();
    }
    let announced = comm.matched_probe(0, A).await?;
    signal(&comm, 0).await?;
    assert_names(comm.probe(0, B).await, 0, CauseKind::Panicked);
    assert_names(announced.recv_vec::<u8>().await.map(|(_, status)| status), 0, CauseKind::Panicked);
    assert_eq!(comm.acknowledge_failures().len(), 1);
    Ok(())
}

async fn acknowledging_frees_wildcards(comm: Comm) -> Result<()> {
    match comm.rank() {
        0 => {
            for _ in 0..2 {
                assert_names(comm.recv_vec::<u8>(ANY_SOURCE, A).await, 2, CauseKind::Panicked);
            }
            assert_eq!(comm.failures(), comm.acknowledge_failures());
            signal(&comm, 1).await?;
            assert_eq!(comm.recv_vec::<u8>(ANY_SOURCE, A).await?.0, [5]);
            Ok(())
        }
        1 => {
            await_signal(&comm, 0).await?;
            comm.send(&[5u8], 0, A).await?;
            assert!(comm.probe(2, A).await.is_err() && comm.acknowledge_failures().len() == 1);
            Ok(())
        }
        _ => panic_quietly(),
    }
}

async fn a_finished_rank_is_an_error_after_its_messages(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        for number in 0..3000 {
            comm.send(&pattern(number, LENGTHS[number % 8]), 1, A).await?;
        }
        return Ok(());
    }
    assert!(matches!(comm.probe(0, B).await, Err(Error::RankFinished { rank: 0 })));
    for number in 0..3000 {
        expect_pattern(&comm, 0, A, number, LENGTHS[number % 8]).await?;
    }
    assert!(matches!(comm.try_recv(&mut [0u8], 0, A), Err(Error::RankFinished { rank: 0 })));
    assert!(matches!(comm.send(&[0u8], 0, A).await, Err(Error::RankFinished { rank: 0 })));
    Ok(())
}

async fn a_wildcard_fails_when_all_have_finished(comm: Comm) -> Result<()> {
    if comm.rank() != 1 {
        pause(&comm, 3 * comm.rank() as u64).await;
        return signal(&comm, 1).await;
    }
    for _ in 1..comm.size() {
        comm.recv::<u8>(&mut [], ANY_SOURCE, ANY_TAG).await?;
    }
    assert!(matches!(comm.probe(ANY_SOURCE, ANY_TAG).await, Err(Error::NoSenders)));
    Ok(())
}

async fn finishing_without_a_collective_is_an_error(comm: Comm) -> Result<()> {
    if comm.rank() != 1 {
        let result = comm.barrier().await;
        assert!(matches!(result, Err(Error::RankFinished { .. })), "{result:?}");
    }
    Ok(())
}
