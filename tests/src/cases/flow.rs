//! The budget.

use std::time::Duration;

use futures::future::{join, try_join_all};
use rankwire::prelude::*;
use rankwire::{Error, Result};

use super::*;
use crate::Need::RealTime;
use crate::case::cases;

const BUDGET: usize = 1 << 20;

cases![
    sends_complete_up_to_the_budget { sizes: &[2, 3], budget: Some(BUDGET) },
    a_send_beyond_the_budget_waits { budget: Some(BUDGET) },
    credit_releases_a_waiting_send { budget: Some(BUDGET) },
    posted_receives_unblock_long_sends { sizes: &[1, 2], budget: Some(BUDGET) },
    everything_works_without_a_budget { budget: Some(0) },
    a_flood_stays_in_budget { budget: Some(BUDGET) },
    ten_million_messages_wait_for_a_sleeper { budget: Some(BUDGET), needs: &[RealTime], long: true },
    a_dropped_communicator_frees_its_budget { budget: Some(BUDGET) },
    many_operations_are_in_flight { budget: Some(BUDGET) },
    refusing_each_other_does_not_hang { budget: Some(0) },
    spare_capacity_does_not_wait_in_a_mailbox,
    a_rank_that_only_sends_to_neighbours_cannot_flood_them { sizes: &[2, 8] },
];

async fn sends_complete_up_to_the_budget(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    for len in LENGTHS.into_iter().filter(|&len| len < BUDGET).chain([BUDGET, 1, BUDGET]) {
        comm.send(&pattern(rank, len), (rank + 1) % size, A).await?;
        comm.barrier().await?;
        expect_pattern(&comm, (rank + size - 1) % size, A, (rank + size - 1) % size, len).await?;
    }
    Ok(())
}

async fn a_send_beyond_the_budget_waits(comm: Comm) -> Result<()> {
    if comm.rank() == 1 {
        await_signal(&comm, 0).await?;
        return expect_pattern(&comm, 0, A, 2, 2 * BUDGET).await;
    }
    let first = pattern(1, 2 * BUDGET);
    assert!(!comm.try_send(&first, 1, A)?);
    assert!(matches!(comm.send(&first, 1, A).timeout(Duration::from_millis(20)).await, Err(Error::Timeout)));
    signal(&comm, 1).await?;
    comm.send(&pattern(2, 2 * BUDGET), 1, A).await
}

async fn credit_releases_a_waiting_send(comm: Comm) -> Result<()> {
    if comm.rank() == 1 {
        comm.probe(0, B).await?;
        expect_pattern(&comm, 0, A, 1, BUDGET).await?;
        await_signal(&comm, 0).await?;
        return expect_pattern(&comm, 0, B, 2, BUDGET / 2).await;
    }
    comm.send(&pattern(1, BUDGET), 1, A).await?;
    comm.send(&pattern(2, BUDGET / 2), 1, B).await?;
    signal(&comm, 1).await
}

async fn posted_receives_unblock_long_sends(comm: Comm) -> Result<()> {
    let (peer, len) = (comm.size() - 1 - comm.rank(), 3 * BUDGET);
    let (data, mut buffer) = (pattern(comm.rank(), len), vec![0; len]);
    let receive = comm.recv(&mut buffer, peer, A);
    comm.send(&data, peer, A).await?;
    receive.await?;
    assert!(buffer == pattern(peer, len));
    buffer.fill(0);
    comm.sendrecv(&data, peer, &mut buffer, peer, A).await?;
    assert!(buffer == pattern(peer, len));
    let send = comm.send_vec(data, peer, A);
    expect_pattern(&comm, peer, A, peer, len).await?;
    Ok(send.await?)
}

async fn everything_works_without_a_budget(comm: Comm) -> Result<()> {
    for len in LENGTHS {
        if comm.rank() == 0 {
            comm.send(&pattern(1, len), 1, A).await?;
            comm.send_vec(pattern(2, len), 1, A).await?;
        } else {
            expect_pattern(&comm, 0, A, 1, len).await?;
            assert!(comm.recv_vec::<u8>(0, A).await?.0 == pattern(2, len));
        }
    }
    assert_eq!(comm.allreduce(vec![1u32; 100_000], Sum).await?[99_999], 2);
    Ok(())
}

/// The flood must stall with the receiver asleep, and another tag must still get through.
async fn flood(comm: Comm, count: usize) -> Result<()> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    if comm.rank() == 1 {
        let (sent, _) = comm.recv_vec::<usize>(0, B).await?;
        assert!(sent[0] * 100 < BUDGET, "{} messages were in the mailbox at once", sent[0]);
        let mut number = [0];
        for expected in 0..count {
            comm.recv(&mut number, 0, A).await?;
            assert_eq!(number, [expected]);
        }
        return Ok(());
    }
    let sent = AtomicUsize::new(0);
    let flood = async {
        for number in 0..count {
            comm.send(&[number], 1, A).await?;
            sent.store(number, Relaxed);
        }
        Ok(())
    };
    let other = async {
        pause(&comm, 100).await;
        comm.send(&[sent.load(Relaxed)], 1, B).await
    };
    let (flood, other): (Result<()>, _) = join(flood, other).await;
    flood.and(other)
}

async fn a_flood_stays_in_budget(comm: Comm) -> Result<()> {
    flood(comm, 20_000).await
}

async fn ten_million_messages_wait_for_a_sleeper(comm: Comm) -> Result<()> {
    flood(comm, 10_000_000).await
}

async fn a_dropped_communicator_frees_its_budget(comm: Comm) -> Result<()> {
    for round in 0..8 {
        let unread = comm.duplicate().await?;
        // Rank 1 drops it before the message comes in even rounds, and after in odd ones.
        let unread = (comm.rank() == 0 || round % 2 == 1).then_some(unread);
        comm.barrier().await?;
        if let Some(unread) = unread.as_ref().filter(|_| comm.rank() == 0) {
            unread.send(&pattern(round, BUDGET / 2), 1, A).await?;
        }
        comm.barrier().await?;
    }
    Ok(())
}

async fn many_operations_are_in_flight(comm: Comm) -> Result<()> {
    let (peer, tag) = (1 - comm.rank(), |number: usize| Tag::new(number as i32, 0));
    let payloads: Vec<_> = (0..200).map(|number| pattern(number, LENGTHS[number % 12])).collect();
    let sends = try_join_all(payloads.iter().enumerate().map(|(number, data)| comm.send(data, peer, tag(number))));
    let receives = try_join_all((0..200).rev().map(|number| comm.recv_vec::<u8>(peer, tag(number))));
    let (sent, received) = join(sends, receives).await;
    assert!(received?.iter().rev().map(|(data, _)| data).eq(&payloads));
    sent.map(drop)
}

async fn refusing_each_other_does_not_hang(comm: Comm) -> Result<()> {
    let peer = 1 - comm.rank();
    let refused = comm.sendrecv(&[1u8; 4], peer, &mut [0u32], peer, A).timeout(Duration::from_millis(200)).await;
    // The first to refuse withdraws its own message, which the other may then never see.
    let refusals = usize::from(matches!(refused, Err(Error::TypeMismatch { .. })));
    assert!(refused.is_err() && comm.allreduce(vec![refusals], Sum).await?[0] > 0);
    Ok(())
}

async fn spare_capacity_does_not_wait_in_a_mailbox(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        let mut data = Vec::with_capacity(1 << 20);
        data.push(7u64);
        return Ok(comm.send_vec(data, 1, A).await?);
    }
    let (data, _) = comm.recv_vec::<u64>(0, A).await?;
    assert!(data == [7] && data.capacity() < 100, "the capacity is {}", data.capacity());
    Ok(())
}

/// The last rank has no sources, and rank 0 is slow.
async fn a_rank_that_only_sends_to_neighbours_cannot_flood_them(comm: Comm) -> Result<()> {
    const BLOCK_LEN: usize = 1 << 20;
    let (is_receiver, last) = (comm.rank() == 0, comm.size() - 1);
    let graph = comm.graph(is_receiver.then_some(last), (comm.rank() == last).then_some(0)).await?;
    let (data, mut slots) = (vec![1u8; BLOCK_LEN], vec![0u8; graph.sources().len() * BLOCK_LEN]);
    for round in 0..8 {
        if is_receiver {
            pause(&comm, 5).await;
            comm.endpoint().catch_up();
            // A block is one message, or one for each 32 KiB.
            let (queue_depth, max_depth) = (comm.statistics().queue_depth, if round < 4 { 1 } else { 33 });
            assert!(queue_depth <= max_depth + comm.size(), "{queue_depth} messages wait in round {round}");
        }
        match round {
            0..4 => drop(graph.neighbour_alltoallv(vec![data.clone(); graph.destinations().len()]).await?),
            _ => graph.neighbour_allgather(&data, &mut slots).await?,
        }
    }
    comm.barrier().await
}
