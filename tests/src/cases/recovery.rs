//! Survivors that agree on a new communicator.

use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{Error, Result};

use super::failure::panic_quietly;
use super::*;
use crate::Need::Processes;
use crate::case::cases;

cases![
    survivors_go_on { sizes: &[2, 3, 9], victims: 1 },
    survivors_of_a_kill_go_on { sizes: &[4], victims: 1, needs: &[Processes] },
    it_frees_members_that_wait_for_live_ranks { sizes: &[6], victims: 1, budget: Some(1 << 16) },
    it_mends_a_poisoned_communicator { sizes: &[1, 2, 5] },
    ranks_that_finish_are_left_out { sizes: &[5] },
    leaders_may_fail_meanwhile { sizes: &[4, 8], victims: 3 },
    a_cancelled_call_loses_nothing { sizes: &[3] },
    other_communicators_are_unharmed { sizes: &[4], victims: 1 },
];

/// Recovers until a collective works, and checks that every member has the same members.
async fn settle(mut comm: Comm) -> Result<(Comm, Vec<Rank>)> {
    loop {
        comm = comm.recover().await?;
        let members: Vec<Rank> = comm.group().world_ranks().collect();
        match comm.allreduce(members.clone(), Max).await {
            Ok(highest) => assert_eq!(highest, members),
            Err(Error::RankFailed { .. } | Error::Poisoned { .. }) => continue,
            Err(error) => return Err(error),
        }
        return Ok((comm, members));
    }
}

async fn outlive_rank_0(comm: Comm) -> Result<()> {
    assert!(comm.barrier().await.is_err());
    let survivors = comm.recover().await?;
    assert_eq!((survivors.rank(), survivors.group()), (comm.rank() - 1, &comm.group().exclude([0])?));
    assert_eq!(survivors.allreduce(vec![1], Sum).await?, [comm.size() - 1]);
    Ok(())
}

async fn survivors_go_on(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        panic_quietly();
    }
    outlive_rank_0(comm).await
}

async fn survivors_of_a_kill_go_on(comm: Comm) -> Result<()> {
    use rustix::process::{Signal, getpid, kill_process};
    if comm.rank() == 0 {
        return kill_process(getpid(), Signal::KILL).map_err(Error::other);
    }
    outlive_rank_0(comm).await
}

/// Only rank 4 depends on the victim.
async fn it_frees_members_that_wait_for_live_ranks(comm: Comm) -> Result<()> {
    let stuck = match comm.rank() {
        0 => comm.recv(&mut [0u8], 1, A).await.map(drop),
        1 => comm.probe(2, A).await.map(drop),
        2 => comm.send(&vec![0u8; 1 << 20], 3, B).await,
        3 => comm.recv(&mut [0u8], 4, A).await.map(drop),
        4 => comm.recv(&mut [0u8], 5, A).await.map(drop),
        _ => {
            pause(&comm, 5).await;
            return Err(Error::other("on purpose"));
        }
    };
    assert!(stuck.is_err());
    assert_eq!(settle(comm).await?.1, [0, 1, 2, 3, 4]);
    Ok(())
}

async fn it_mends_a_poisoned_communicator(mut comm: Comm) -> Result<()> {
    let size = comm.size();
    for round in 0..30 {
        match round % 3 {
            0 if comm.rank() == round % size => comm.revoke(),
            1 => assert_eq!(comm.allreduce(vec![0u8; comm.rank()], Sum).await.is_err(), size > 1),
            _ => {}
        }
        let old = comm;
        comm = old.recover().await?;
        assert_eq!((comm.size(), comm.rank()), (size, old.rank()));
        assert!(old.barrier().await.is_err());
    }
    comm.barrier().await
}

async fn ranks_that_finish_are_left_out(comm: Comm) -> Result<()> {
    if comm.rank().is_multiple_of(2) {
        pause(&comm, 2 * comm.rank() as u64).await;
        return Ok(());
    }
    assert_eq!(settle(comm).await?.1, [1, 3]);
    Ok(())
}

/// Each of the first three ranks fails at some point of a recovery that it has begun.
async fn leaders_may_fail_meanwhile(comm: Comm) -> Result<()> {
    let size = comm.size();
    if comm.rank() < 3 {
        let _ = comm.recover().timeout(Duration::from_millis(comm.rank() as u64)).await;
        panic_quietly();
    }
    pause(&comm, comm.rank() as u64 % 3).await;
    assert_eq!(settle(comm).await?.1, Vec::from_iter(3..size));
    Ok(())
}

async fn a_cancelled_call_loses_nothing(comm: Comm) -> Result<()> {
    let side = comm.duplicate().await?;
    side.barrier().await?;
    match comm.rank() {
        0 => await_signal(&side, 1).await?,
        1 => {
            assert!(matches!(comm.recover().timeout(Duration::from_millis(2)).await, Err(Error::Timeout)));
            signal(&side, 0).await?;
        }
        _ => drop(comm.recover()),
    }
    assert_eq!(comm.recover().await?.allreduce(vec![1], Sum).await?, [3]);
    assert!(comm.recover().await.unwrap_err().to_string().contains("recovered already"));
    Ok(())
}

async fn other_communicators_are_unharmed(comm: Comm) -> Result<()> {
    let pair = comm.split(comm.rank() / 2, 0).await?.unwrap();
    if comm.rank() == 3 {
        for rank in 0..3 {
            await_signal(&comm, rank).await?;
        }
        pair.send(&[7u8], 0, A).await?;
        panic_quietly();
    }
    signal(&comm, 3).await?;
    assert!(comm.probe(3, B).await.is_err());
    assert_eq!(settle(comm.clone()).await?.1, [0, 1, 2]);
    if comm.rank() == 2 {
        assert_eq!(pair.recv_vec::<u8>(1, A).await?.0, [7]);
        return Ok(());
    }
    pair.barrier().await
}
