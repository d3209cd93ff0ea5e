//! What holds for every collective: order, ids, mismatches and poison.

use std::pin::pin;
use std::time::Duration;

use futures::future::{select, try_join_all};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rankwire::prelude::*;
use rankwire::{Error, Result, Snapshot};

use super::*;
use crate::Need::RealTime;
use crate::case::cases;

cases![
    a_barrier_waits_for_the_last { sizes: &[2, 5] },
    collectives_keep_clear_of_messages { sizes: &[3] },
    ids_match_in_any_order { sizes: &[3] },
    a_live_id_is_refused,
    an_id_is_reused_at_once { sizes: &[4], needs: &[RealTime] },
    over_a_million_collectives_keep_their_order { needs: &[RealTime], long: true },
    different_operations_mismatch { sizes: &[2, 3, 8] },
    different_roots_mismatch { sizes: &[2, 3, 8] },
    a_null_root_on_one_rank_mismatches { sizes: &[2, 5] },
    different_lengths_mismatch { sizes: &[2, 5] },
    different_types_mismatch { sizes: &[2, 5] },
    different_operators_mismatch { sizes: &[2, 5] },
    a_wait_for_a_rank_that_has_moved_on_mismatches,
    a_wait_for_a_rank_that_has_dropped_the_communicator_mismatches,
    a_wait_beside_other_traffic_mismatches { needs: &[RealTime] },
    two_roots_that_never_wait_mismatch,
    a_late_or_distracted_rank_is_no_mismatch { sizes: &[2, 5] },
    dropping_a_collective_poisons { sizes: &[2, 5] },
    a_dropped_collective_withdraws_its_receive,
    the_waits_of_crossed_collectives_form_a_cycle,
    a_cancelled_id_fails_alone { sizes: &[2, 5] },
];

async fn a_barrier_waits_for_the_last(comm: Comm) -> Result<()> {
    for late in 0..comm.size() {
        if comm.rank() == late {
            pause(&comm, 5).await;
            assert_eq!(comm.try_probe(ANY_SOURCE, Tag::new(late as i32, 0))?, None, "a rank passed the barrier early");
        }
        comm.barrier().await?;
        comm.send(&[0u8], late, Tag::new(late as i32, 0)).await?;
    }
    comm.barrier().await
}

async fn collectives_keep_clear_of_messages(comm: Comm) -> Result<()> {
    let any = comm.recv_vec::<u32>(ANY_SOURCE, ANY_TAG);
    assert_eq!(comm.allreduce(vec![1u32], Sum).await?, [3]);
    assert_eq!(comm.with_id(0).allreduce(vec![2u32], Sum).await?, [6]);
    comm.send(&[77u32], (comm.rank() + 1) % 3, Tag::new(0, 0)).await?;
    assert_eq!(any.await?.0, [77]);
    Ok(())
}

async fn ids_match_in_any_order(comm: Comm) -> Result<()> {
    let mut ids: Vec<i32> = (0..50).chain([Tag::MAX.op()]).collect();
    ids.rotate_left(17 * comm.rank());
    let sums = try_join_all(ids.iter().map(|&id| comm.with_id(id).allreduce(vec![id], Sum))).await?;
    assert!(sums.into_iter().eq(ids.iter().map(|id| vec![3 * id])));
    assert!(matches!(comm.with_id(1 << 20).barrier().await, Err(Error::Tag(_))));
    Ok(())
}

async fn a_live_id_is_refused(comm: Comm) -> Result<()> {
    let first = comm.with_id(5).barrier();
    assert!(matches!(comm.with_id(5).barrier().await, Err(Error::IdInUse { id: 5 })));
    first.await?;
    comm.with_id(5).barrier().await
}

async fn an_id_is_reused_at_once(comm: Comm) -> Result<()> {
    let mut random = SmallRng::seed_from_u64(comm.rank() as u64);
    for round in 0..10_000 {
        if random.random_ratio(1, 500) {
            pause(&comm, 1).await;
        }
        if round % 3 == 0 {
            assert_eq!(comm.with_id(1).allreduce(vec![round; round % 2], Max).await?, vec![round; round % 2]);
        } else {
            let mut value = [round + comm.rank()];
            comm.with_id(1).broadcast(&mut value, round % 4).await?;
            assert_eq!(value, [round + round % 4]);
        }
    }
    Ok(())
}

async fn over_a_million_collectives_keep_their_order(comm: Comm) -> Result<()> {
    for round in 0..(1u64 << 20) + 1000 {
        assert_eq!(comm.allreduce(vec![round], Sum).await?, [2 * round]);
    }
    Ok(())
}

/// A rank whose call returned must see the error at its next one. No rank leaves before the others have seen it,
/// which would give them another error; the collectives of a second communicator hold them.
pub(super) async fn assert_poisoned(comm: &Comm, first: Result<()>, expected: fn(&Error) -> bool) -> Result<()> {
    let result = match first {
        Ok(()) => comm.barrier().await,
        error => error,
    };
    let errors = [result.unwrap_err(), comm.barrier().await.unwrap_err(), comm.send(&[0u8], 0, A).await.unwrap_err()];
    assert!(errors.iter().all(expected), "{errors:?}");
    comm.derive(comm.group().clone(), u64::MAX, false)?.barrier().await
}

pub(super) async fn assert_mismatch(comm: &Comm, first: Result<()>) -> Result<()> {
    assert_poisoned(comm, first, |error| matches!(error, Error::Mismatch { .. })).await
}

fn is_last(comm: &Comm) -> bool {
    comm.rank() == comm.size() - 1
}

async fn different_operations_mismatch(comm: Comm) -> Result<()> {
    let first = if is_last(&comm) { comm.broadcast(&mut [0u8], 0).await } else { comm.barrier().await };
    assert_mismatch(&comm, first).await
}

async fn different_roots_mismatch(comm: Comm) -> Result<()> {
    // Each waits for another, so no data is ever sent.
    assert_mismatch(&comm, comm.broadcast(&mut [0u8], (comm.rank() + 1) % comm.size()).await).await
}

async fn a_null_root_on_one_rank_mismatches(comm: Comm) -> Result<()> {
    let root = if comm.rank() == 0 { PROC_NULL } else { Peer::Rank(0) };
    assert_mismatch(&comm, comm.broadcast(&mut [0u8], root).await).await
}

async fn different_lengths_mismatch(comm: Comm) -> Result<()> {
    // Far enough apart that the ranks pick different algorithms.
    let len = if comm.rank() == 1 { 100_000 } else { 1 };
    assert_mismatch(&comm, comm.allreduce(vec![1f32; len], Sum).await.map(drop)).await
}

async fn different_types_mismatch(comm: Comm) -> Result<()> {
    let first = match is_last(&comm) {
        true => comm.allreduce(vec![rankwire::f16::ONE], Sum).await.map(drop),
        false => comm.allreduce(vec![rankwire::bf16::ONE], Sum).await.map(drop),
    };
    assert_mismatch(&comm, first).await
}

async fn different_operators_mismatch(comm: Comm) -> Result<()> {
    let first = if is_last(&comm) { comm.allreduce(vec![1], Max).await } else { comm.allreduce(vec![1], Sum).await };
    assert_mismatch(&comm, first.map(drop)).await
}

/// Long enough for a rank that waits to ask its peer why.
const DOUBT_MS: u64 = 40;

fn is_mismatch<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Mismatch { first: 0, second: 1, .. }))
}

/// Rank 0 sends nothing in it, and rank 1 waits for rank 0.
async fn one_sided_broadcast(comm: &Comm) -> Result<()> {
    comm.broadcast(&mut [0u8], if comm.rank() == 0 { PROC_NULL } else { Peer::Rank(0) }).await
}

async fn a_wait_for_a_rank_that_has_moved_on_mismatches(world: Comm) -> Result<()> {
    for late in [0, 1] {
        let comm = world.duplicate().await?;
        if comm.rank() == late {
            pause(&comm, DOUBT_MS).await;
        }
        let moved_on = async {
            one_sided_broadcast(&comm).await?;
            for _ in 0..1000 {
                comm.broadcast(&mut [0u8], PROC_NULL).await?;
            }
            comm.recv(&mut [0u8], 1, A).await
        };
        assert!(is_mismatch(moved_on.await));
    }
    world.barrier().await
}

async fn a_wait_for_a_rank_that_has_dropped_the_communicator_mismatches(world: Comm) -> Result<()> {
    let comm = world.duplicate().await?;
    if world.rank() == 0 {
        one_sided_broadcast(&comm).await?;
        drop(comm);
        signal(&world, 1).await?;
    } else {
        await_signal(&world, 0).await?;
        assert!(is_mismatch(one_sided_broadcast(&comm).await));
    }
    world.barrier().await
}

/// The waiting rank is never idle.
async fn a_wait_beside_other_traffic_mismatches(world: Comm) -> Result<()> {
    let comm = world.duplicate().await?;
    if world.rank() == 0 {
        one_sided_broadcast(&comm).await?;
        signal(&world, 1).await?;
        while world.recv_vec::<u8>(1, ANY_TAG).await?.1.tag == Some(A) {
            signal(&world, 1).await?;
        }
        return world.barrier().await;
    }
    await_signal(&world, 0).await?;
    let chatter = async {
        loop {
            world.send(&[0u8], 0, A).await.and(await_signal(&world, 0).await).unwrap();
        }
    };
    let result = select(pin!(one_sided_broadcast(&comm)), pin!(chatter)).await.factor_first().0;
    assert!(is_mismatch(result));
    world.send(&[0u8], 0, B).await?;
    world.barrier().await
}

async fn two_roots_that_never_wait_mismatch(world: Comm) -> Result<()> {
    let comm = world.duplicate().await?;
    let both = async {
        comm.broadcast(&mut [0u8], comm.rank()).await?;
        comm.recv(&mut [0u8], 1 - comm.rank(), A).await
    };
    assert!(is_mismatch(both.await));
    world.barrier().await
}

async fn a_late_or_distracted_rank_is_no_mismatch(comm: Comm) -> Result<()> {
    let (mut first, mut second) = ([comm.rank() + 1], [comm.rank() + 2]);
    if comm.rank() == 0 {
        pause(&comm, DOUBT_MS).await;
    }
    let unpolled = comm.broadcast(&mut first, 0);
    comm.broadcast(&mut second, 0).await?;
    if comm.rank() == 0 {
        pause(&comm, DOUBT_MS).await;
    }
    unpolled.await?;
    assert_eq!((first, second), ([1], [2]));
    comm.barrier().await
}

async fn dropping_a_collective_poisons(comm: Comm) -> Result<()> {
    // The dropped call may have sent all its messages, and then the others' calls complete.
    let barrier = comm.barrier();
    let first = if comm.rank() == 1 {
        drop(barrier);
        Ok(())
    } else {
        barrier.await
    };
    assert_poisoned(&comm, first, |error| matches!(error, Error::Poisoned { rank: 1, .. })).await
}

async fn a_dropped_collective_withdraws_its_receive(comm: Comm) -> Result<()> {
    let duplicate = comm.duplicate().await?;
    if comm.rank() == 1 {
        return await_signal(&comm, 0).await;
    }
    let mut values = [0u64; 75];
    let request = duplicate.allreduce_in_place(&mut values, Sum).start();
    assert!(comm.endpoint().waits().iter().any(|wait| wait.peer == Some(1)));
    drop(request);
    assert_eq!(comm.endpoint().waits(), []);
    signal(&comm, 1).await
}

/// The long-wait report prints the cycle of these waits.
async fn the_waits_of_crossed_collectives_form_a_cycle(comm: Comm) -> Result<()> {
    async fn assert_cycle(comm: &Comm) -> Result<()> {
        let (peer, waits) = (1 - comm.rank(), comm.endpoint().waits());
        comm.send_value(&waits, peer, A).await?;
        let peer_waits = comm.recv_value(peer, A).await?.0.unwrap();
        assert_eq!(Snapshot { ranks: vec![(comm.rank(), waits), (peer, peer_waits)] }.cycle(), [comm.rank(), peer]);
        Ok(())
    }
    let (rank, peer) = (comm.rank(), 1 - comm.rank());
    let communicators = [comm.duplicate().await?, comm.duplicate().await?];

    let request = communicators[rank].barrier().start();
    assert_cycle(&comm).await?;
    communicators[peer].barrier().await?;
    request.await?;
    comm.barrier().await?;

    let request = comm.with_id(rank as i32).barrier().start();
    assert_cycle(&comm).await?;
    comm.with_id(peer as i32).barrier().await?;
    request.await
}

async fn a_cancelled_id_fails_alone(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    for (round, len) in [1, 100_000, 1, 100_000].into_iter().enumerate() {
        let other = comm.with_id(2).allreduce(vec![round], Sum);
        // The others make the call before it is cancelled in the first rounds, and after in the last.
        if rank == 1 && round < 2 {
            pause(&comm, 20).await;
            drop(comm.with_id(1).allreduce(vec![9u8; len], Sum));
        } else if rank == 1 {
            let call = comm.with_id(1).allreduce(vec![9u8; len], Sum);
            assert!(matches!(call.timeout(Duration::from_millis(5)).await, Err(Error::Timeout)));
        }
        if round >= 2 {
            comm.barrier().await?;
        }
        if rank != 1 {
            let result = comm.with_id(1).allreduce(vec![9u8; len], Sum).await.map(drop);
            assert!(matches!(result, Err(Error::CollectiveFailed { id: 1, rank: 1, .. })), "{result:?}");
        }
        assert_eq!(other.await?, [round * size]);
        assert!(comm.with_id(1).allreduce(vec![1u8; len], Sum).await? == vec![size as u8; len]);
    }
    comm.barrier().await
}
