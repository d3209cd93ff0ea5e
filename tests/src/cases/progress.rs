//! Operations advance while their rank waits for something else, and a wait that can never end is an error.

use std::pin::pin;
use std::time::Duration;

use futures::poll;
use rankwire::prelude::*;
use rankwire::{Error, Result, WaitKind};

use super::*;
use crate::Need::{Blocking, RealTime};
use crate::case::cases;

cases![
    sends_beyond_the_budget_advance_during_receives { budget: Some(1 << 20) },
    six_sends_of_24_mib_advance_during_receives { needs: &[RealTime] },
    a_barrier_advances_during_a_receive { sizes: &[2, 5] },
    a_collective_that_was_polled_once_advances_during_a_receive { sizes: &[2, 5] },
    owned_and_short_collectives_advance_during_a_receive { sizes: &[2, 5] },
    a_collective_advances_during_a_polling_loop { needs: &[Blocking] },
    a_collective_advances_during_a_sleep,
    a_request_advances_while_its_rank_blocks { sizes: &[2, 3], needs: &[Blocking] },
    a_request_gives_its_result_and_can_be_cancelled { budget: Some(0) },
    a_polling_loop_sees_its_barrier_before_its_peers_ends { sizes: &[2, 4] },
    a_collective_advances_under_another_executor { needs: &[Blocking] },
    a_dropped_request_frees_its_id_at_once { needs: &[RealTime] },
    a_wildcard_fails_when_some_peers_finish_and_the_rest_drop { sizes: &[4] },
    an_unpolled_long_collective_is_listed,
    a_collective_fails_when_a_member_drops_the_communicator { sizes: &[2, 5] },
    a_fence_fails_when_a_member_drops_the_window { sizes: &[2, 5] },
    messages_fail_when_the_peer_drops_the_communicator { sizes: &[2, 6], budget: Some(1 << 16) },
];

async fn send_before_receiving(comm: Comm, len: usize) -> Result<()> {
    let peer = 1 - comm.rank();
    let payloads: Vec<_> = (0..6).map(|index| pattern(6 * comm.rank() + index, len)).collect();
    let sends: Vec<_> = payloads.iter().map(|payload| comm.send(payload, peer, A)).collect();
    for index in 0..6 {
        expect_pattern(&comm, peer, A, 6 * peer + index, len).await?;
    }
    for send in sends {
        send.await?;
    }
    Ok(())
}

async fn sends_beyond_the_budget_advance_during_receives(comm: Comm) -> Result<()> {
    send_before_receiving(comm, 600_001).await
}

async fn six_sends_of_24_mib_advance_during_receives(comm: Comm) -> Result<()> {
    send_before_receiving(comm, 24 << 20).await
}

/// Rank 0 awaits `call` only once every other rank has completed it.
async fn complete_last<T>(comm: &Comm, call: impl Future<Output = Result<T>>) -> Result<T> {
    if comm.rank() > 0 {
        let result = call.await?;
        return signal(comm, 0).await.map(|()| result);
    }
    for rank in 1..comm.size() {
        await_signal(comm, rank).await?;
    }
    call.await
}

async fn a_barrier_advances_during_a_receive(comm: Comm) -> Result<()> {
    complete_last(&comm, comm.barrier()).await?;
    complete_last(&comm, comm.with_id(3).barrier()).await
}

async fn a_collective_that_was_polled_once_advances_during_a_receive(comm: Comm) -> Result<()> {
    if comm.rank() > 0 {
        await_signal(&comm, 0).await?;
    }
    let mut duplicate = pin!(comm.duplicate());
    if comm.rank() == 0 {
        assert!(poll!(&mut duplicate).is_pending());
        for rank in 1..comm.size() {
            signal(&comm, rank).await?;
        }
    }
    complete_last(&comm, duplicate).await?.barrier().await
}

async fn owned_and_short_collectives_advance_during_a_receive(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    assert!(complete_last(&comm, comm.allreduce(vec![1; 100_000], Sum)).await? == vec![size; 100_000]);
    assert_eq!(complete_last(&comm, comm.allgatherv(vec![rank; rank])).await?[size - 1].len(), size - 1);
    assert_eq!(complete_last(&comm, comm.alltoall(vec![rank; size])).await?, Vec::from_iter(0..size));

    let (mut values, mut all) = ([rank + 1; 100], vec![0; size]);
    complete_last(&comm, comm.broadcast(&mut values, 0)).await?;
    complete_last(&comm, comm.allreduce_in_place(&mut values, Sum)).await?;
    complete_last(&comm, comm.scan(&mut values, Sum)).await?;
    complete_last(&comm, comm.allgather(&values[..1], &mut all)).await?;
    assert_eq!(all, Vec::from_iter((1..=size).map(|count| count * size)));
    complete_last(&comm, comm.scatter(&all, &mut values[..1], 0)).await?;
    assert_eq!(values[0], all[rank]);

    let (mut vector, mut text) = (vec![rank; 3 + rank], format!("rank {rank}"));
    complete_last(&comm, comm.broadcast_vec(&mut vector, 0)).await?;
    complete_last(&comm, comm.broadcast_value(&mut text, 0)).await?;
    assert_eq!((vector, text), (vec![0; 3], "rank 0".into()));

    let (ring, mut slots) = (complete_last(&comm, comm.cartesian([size], [true])).await?, [0; 2]);
    complete_last(&comm, ring.neighbour_allgather(&[rank], &mut slots)).await?;
    assert_eq!(slots, [(rank + size - 1) % size, (rank + 1) % size]);
    assert!(complete_last(&comm, comm.split(0, 0)).await?.is_some());
    assert_eq!(complete_last(&comm, comm.window(vec![0u8; 3])).await?.len(), 3);
    Ok(())
}

async fn a_collective_advances_during_a_polling_loop(comm: Comm) -> Result<()> {
    let barrier = comm.barrier();
    if comm.rank() == 1 {
        barrier.await?;
        return signal(&comm, 0).await;
    }
    while comm.try_probe(1, SIGNAL)?.is_none() {
        std::thread::yield_now();
    }
    barrier.await
}

async fn a_collective_advances_during_a_sleep(comm: Comm) -> Result<()> {
    let barrier = comm.barrier();
    if comm.rank() == 1 {
        return barrier.await;
    }
    while comm.statistics().messages_sent == 0 {
        pause(&comm, 5).await;
    }
    barrier.await
}

async fn a_request_advances_while_its_rank_blocks(comm: Comm) -> Result<()> {
    if comm.rank() > 0 {
        await_signal(&comm, 0).await?;
        return comm.allreduce(vec![1u64; 100_000], Sum).await.map(drop);
    }
    let mut request = comm.allreduce(vec![1u64; 100_000], Sum).start();
    assert!(!request.test());
    for rank in 1..comm.size() {
        signal(&comm, rank).await?;
    }
    // These calls only read the rank's state.
    while !comm.endpoint().waits().is_empty() {
        std::thread::sleep(Duration::from_millis(2));
    }
    assert!(request.await? == vec![comm.size() as u64; 100_000]);
    Ok(())
}

async fn a_request_gives_its_result_and_can_be_cancelled(comm: Comm) -> Result<()> {
    let (peer, data) = (1 - comm.rank(), pattern(comm.rank(), 100_000));
    drop(comm.send(&[0u8], peer, A).start());
    let timed_out = comm.send(&data[..10], peer, A).start().timeout(Duration::from_millis(1)).await;
    assert!(matches!(timed_out, Err(Error::Timeout)));
    comm.barrier().await?;
    let (send, mut receive) = (comm.send(&data, peer, A).start(), comm.recv_vec::<u8>(peer, A).start());
    while !receive.test() {
        pause(&comm, 1).await;
    }
    assert!(receive.await?.0 == pattern(peer, 100_000));
    send.await
}

async fn an_unpolled_long_collective_is_listed(comm: Comm) -> Result<()> {
    let mut values = vec![1u32; 10_000];
    let call = comm.allreduce_in_place(&mut values, Sum);
    let waits = comm.endpoint().waits();
    assert!(matches!(waits[..], [wait] if wait.kind == WaitKind::UnpolledCollective(0)), "{waits:?}");
    assert_eq!(waits[0].to_string(), "without polling its collective number 0");
    call.await
}

fn assert_dropped_by_last(comm: &Comm, result: Result<()>) {
    let is_expected = matches!(&result, Err(Error::Poisoned { rank, reason })
        if *rank == comm.size() - 1 && reason.contains("dropped"));
    assert!(is_expected, "{result:?}");
}

async fn a_collective_fails_when_a_member_drops_the_communicator(comm: Comm) -> Result<()> {
    for (has_id, drops_late) in [(false, false), (false, true), (true, false)] {
        let duplicate = comm.duplicate().await?;
        if comm.rank() == comm.size() - 1 {
            pause(&comm, if drops_late { 100 } else { 0 }).await;
            drop(duplicate);
        } else if has_id {
            assert_dropped_by_last(&comm, duplicate.with_id(1).barrier().await);
        } else {
            assert_dropped_by_last(&comm, duplicate.barrier().await);
        }
        comm.barrier().await?;
    }
    Ok(())
}

async fn a_fence_fails_when_a_member_drops_the_window(comm: Comm) -> Result<()> {
    let window = comm.window(vec![0u8]).await?;
    if let Some(mut window) = (comm.rank() < comm.size() - 1).then_some(window) {
        assert_dropped_by_last(&comm, window.epoch().fence().await);
    }
    comm.barrier().await
}

async fn messages_fail_when_the_peer_drops_the_communicator(comm: Comm) -> Result<()> {
    let [for_send, for_polling, for_receives] =
        [comm.duplicate().await?, comm.duplicate().await?, comm.duplicate().await?];
    if comm.rank() > 0 {
        for_receives.send(&[comm.rank()], 0, A).await?;
        drop((for_send, for_polling, for_receives));
        return comm.barrier().await;
    }
    let is_dropped = |error| matches!(error, Error::CommunicatorDropped { rank: 1 });
    assert!(is_dropped(for_send.send(&pattern(0, 1 << 20), 1, A).await.unwrap_err()));
    while for_polling.try_probe(1, A).map_err(|error| assert!(is_dropped(error))).is_ok() {
        pause(&comm, 5).await;
    }
    assert!(is_dropped(for_receives.recv_vec::<u8>(1, B).await.unwrap_err()));
    for _ in 1..comm.size() {
        for_receives.recv(&mut [0usize], ANY_SOURCE, A).await?;
    }
    assert!(matches!(for_receives.recv(&mut [0usize], ANY_SOURCE, A).await, Err(Error::NoSenders)));
    comm.barrier().await
}

async fn a_polling_loop_sees_its_barrier_before_its_peers_ends(comm: Comm) -> Result<()> {
    let mut barrier = comm.barrier().start();
    loop {
        pause(&comm, if comm.rank() == 0 { 50 } else { 1 }).await;
        assert_eq!(comm.try_probe(ANY_SOURCE, A)?, None);
        if barrier.test() {
            return barrier.await;
        }
    }
}

async fn a_collective_advances_under_another_executor(comm: Comm) -> Result<()> {
    futures_lite::future::block_on(complete_last(&comm, comm.barrier()))
}

async fn a_dropped_request_frees_its_id_at_once(comm: Comm) -> Result<()> {
    for _ in 0..300 {
        drop(comm.with_id(7).allreduce(vec![1u8; 100_000], Sum).start());
        assert_eq!(comm.with_id(7).allreduce(vec![1], Sum).await?, [2]);
    }
    Ok(())
}

async fn a_wildcard_fails_when_some_peers_finish_and_the_rest_drop(comm: Comm) -> Result<()> {
    let duplicate = comm.duplicate().await?;
    match comm.rank() {
        0 => {
            assert!(matches!(duplicate.probe(ANY_SOURCE, A).await, Err(Error::NoSenders)));
            signal(&comm, 3).await
        }
        3 => {
            drop(duplicate);
            await_signal(&comm, 0).await
        }
        _ => {
            pause(&comm, 200).await;
            Ok(())
        }
    }
}
