//! Collectives on buffers, against the host's.

use std::pin::pin;

use futures::future::{poll_immediate, try_join};
use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use rankwire_collectives::{BitAnd, BitOr, BitXor, LogicalAnd, LogicalOr, LogicalXor, Max, Min, Product, Sum};
use rankwire_collectives::{Collectives, Communicators, Operator, ThroughF32};
use rankwire_core::{Element, Error, PROC_NULL, Result};
use rankwire_gpu::Device;
use rankwire_numeric::{Float16, bf16, f16};
use rankwire_runtime::World;

use crate::layouts::{Layout, Rank, kill_this_process, programs};
use crate::{Case, cases};

pub fn all() -> Vec<Case> {
    let on_every_layout = programs![Everywhere, |_| true => each_collective_gives_the_hosts_result];
    let on_plain_layouts = programs![Everywhere, Layout::is_plain =>
        any_ranks_may_make_the_hosts_call,
        other_operators_and_types_run_on_the_host,
        collectives_are_ordered_by_their_calls,
        disagreement_is_an_error,
        a_cancelled_collective_poisons,
    ];
    let on_threads = programs![Everywhere, |layout| layout.is_plain() && layout.process_count == 1 =>
        float_operators_have_the_hosts_bits,
        integer_operators_have_the_hosts_bits,
    ];
    let with_little_memory = programs![OnShim, Layout::is_plain => a_rank_that_cannot_prepare_fails_one_call];
    let with_kills = programs![Everywhere, |layout| layout.is_plain() && layout.ranks_per_process == 1 =>
        a_killed_worker_is_an_error,
    ];
    let programs = on_every_layout.chain(on_plain_layouts).chain(on_threads).chain(with_little_memory);
    programs.chain(with_kills).chain(cases![Everywhere: any_number_of_ranks_follows_the_hosts_tree]).collect()
}

fn create_random(seed: usize) -> SmallRng {
    SmallRng::seed_from_u64(seed as u64)
}

/// Numbers of many magnitudes, so that their sum depends on the order.
fn create_floats<T: Float16>(seed: usize, len: usize) -> Vec<T> {
    let mut random = create_random(seed);
    (0..len).map(|_| T::nearest(random.random_range(-1.0..1.0) * 2f64.powi(random.random_range(-14..14)))).collect()
}

/// Any bit patterns, of which a quarter are zero or only a sign.
fn create_bits<T: Element>(seed: usize, len: usize) -> Vec<T> {
    let (mut random, mut values) = (create_random(seed), vec![T::zeroed(); len]);
    for value in &mut values {
        let bytes = bytemuck::bytes_of_mut(value);
        match random.random_range(0..8) {
            0 => {}
            1 => bytes[size_of::<T>() - 1] = 0x80,
            _ => random.fill_bytes(bytes),
        }
    }
    values
}

/// Equality of bits, under which all NaNs are equal.
#[allow(clippy::eq_op, reason = "a NaN differs from itself")]
fn have_same_bits<T: Element + PartialEq>(left: &[T], right: &[T]) -> bool {
    let is_same = |(a, b): (&T, &T)| bytemuck::bytes_of(a) == bytemuck::bytes_of(b) || a != a && b != b;
    left.len() == right.len() && left.iter().zip(right).all(is_same)
}

/// The results of allreduce, reduce-scatter, allgather, alltoall, and a broadcast from each rank.
async fn run_on_host(rank: &Rank, values: &[bf16]) -> Result<Vec<Vec<bf16>>> {
    let (comm, mut all) = (&rank.comm, vec![bf16::ZERO; values.len() * rank.comm.size()]);
    let mut results = vec![comm.allreduce(values.to_vec(), Sum).await?];
    results.push(comm.reduce_scatter(&mut values.to_vec(), Sum).await?.to_vec());
    comm.allgather(values, &mut all).await?;
    results.extend([all, comm.alltoall(values.to_vec()).await?]);
    for root in 0..comm.size() {
        let mut copy = values.to_vec();
        comm.broadcast(&mut copy, root).await?;
        results.push(copy);
    }
    Ok(results)
}

async fn run_on_device(rank: &Rank, values: &[bf16], is_on_all_ranks: bool) -> Result<Vec<Vec<bf16>>> {
    let (Rank { comm, device, .. }, mut copies) = (rank, Vec::new());
    for _ in 0..comm.size() + 2 {
        copies.push(rank.upload(values).await?);
    }
    let (input, first) = (copies.remove(0), copies.remove(0));
    let calls = async {
        let mut results = vec![device.allreduce(comm, first, Sum).await?];
        results.push(device.reduce_scatter(comm, &input, Sum).await?);
        results.extend([device.allgather(comm, &input).await?, device.alltoall(comm, &input).await?]);
        for (root, copy) in copies.into_iter().enumerate() {
            results.push(device.broadcast(comm, copy, root).await?);
        }
        Ok(results)
    };
    let results = if is_on_all_ranks { rank.assert_stays_on_device(calls).await? } else { calls.await? };
    assert!(rank.download(input).await? == values, "a borrowed input has changed");
    futures::future::try_join_all(results.into_iter().map(|result| rank.download(result))).await
}

async fn each_collective_gives_the_hosts_result(rank: Rank) -> Result<()> {
    // The stand-in's kernels are slow, and the host's route needs several segments.
    let large = if crate::is_shim(rank.device) && rank.layout.stays_on_device { 5003 } else { 750_003 };
    for block_len in [0, 1, 2, 8, 2048, large] {
        let values = create_floats(rank.comm.rank(), block_len * rank.comm.size());
        let expected = run_on_host(&rank, &values).await?;
        assert!(run_on_device(&rank, &values, true).await? == expected, "blocks of {block_len}");
    }
    // Bytes, at every alignment.
    let bytes = create_bits::<u8>(rank.comm.rank(), 37 * rank.comm.size());
    let swapped = rank.device.alltoall(&rank.comm, &rank.upload(&bytes).await?).await?;
    assert_eq!(rank.download(swapped).await?, rank.comm.alltoall(bytes.clone()).await?);
    let unchanged = rank.device.broadcast(&rank.comm, rank.upload(&bytes).await?, PROC_NULL).await?;
    assert_eq!(rank.download(unchanged).await?, bytes);
    Ok(())
}

async fn any_ranks_may_make_the_hosts_call(rank: Rank) -> Result<()> {
    for block_len in [3, 100_000] {
        let values = create_floats(rank.comm.rank(), block_len * rank.comm.size());
        let expected = run_on_host(&rank, &values).await?;
        for device_ranks in 1..1 << rank.comm.size() {
            let results = match device_ranks >> rank.comm.rank() & 1 {
                _ if block_len > 3 && !matches!(device_ranks, 1 | 6) => continue,
                1 => run_on_device(&rank, &values, false).await?,
                _ => run_on_host(&rank, &values).await?,
            };
            assert!(results == expected, "ranks {device_ranks:#b} on devices");
        }
    }
    rank.comm.barrier().await?;
    assert_eq!(rank.comm.statistics().queue_depth, 0, "a proposal was left in the mailbox");
    Ok(())
}

async fn assert_hosts_bits<T: Element + PartialEq>(rank: &Rank, op: impl Operator<T> + Copy) -> Result<()> {
    let values = create_bits::<T>(rank.comm.rank(), 3001);
    let reduced = rank.device.allreduce(&rank.comm, rank.upload(&values).await?, op).await?;
    let (reduced, expected) = (rank.download(reduced).await?, rank.comm.allreduce(values, op).await?);
    assert!(have_same_bits(&reduced, &expected), "operator {} on {}", op.code(), T::DATATYPE);
    Ok(())
}

macro_rules! assert_operators {
    ($rank:expr, $($element:ty: $($op:expr),+;)+) => {
        $($(assert_hosts_bits::<$element>($rank, $op).await?;)+)+
    };
}

async fn float_operators_have_the_hosts_bits(rank: Rank) -> Result<()> {
    assert_operators!(&rank,
        bf16: Sum, Product, Min, Max, ThroughF32(Sum);
        f16: Sum, Product, Min, Max;
        f32: Sum, Min;
        f64: Product, Max;
    );
    Ok(())
}

async fn integer_operators_have_the_hosts_bits(rank: Rank) -> Result<()> {
    assert_operators!(&rank,
        u8: BitOr; i8: Min; u16: Product; i16: LogicalXor; u32: Max; i32: Sum;
        u64: BitXor, LogicalAnd; i64: Max; usize: BitAnd; isize: LogicalOr;
    );
    Ok(())
}

async fn other_operators_and_types_run_on_the_host(rank: Rank) -> Result<()> {
    assert_operators!(&rank,
        u32: u32::saturating_add;
        u128: Sum;
        bf16: ThroughF32(|left: f32, right: f32| left.max(right));
    );
    Ok(())
}

fn any_number_of_ranks_follows_the_hosts_tree() {
    for rank_count in [1, 2, 7, 13, 129] {
        let body = |comm: rankwire_core::Comm| async move {
            // In f32, where every rounding shows.
            let mut random = create_random(comm.rank());
            let values: Vec<f32> = (0..1001).map(|_| random.random_range(-1.0..1.0)).collect();
            let (device, expected) = (Device::for_comm(&comm).await?, comm.allreduce(values.clone(), Sum).await?);
            let buffer = device.run(move |stream| stream.upload(&values)).await?;
            let buffer = device.allreduce::<f32>(&comm, buffer, Sum).await?;
            Ok(device.run(move |stream| stream.download(&buffer)).await? == expected)
        };
        assert_eq!(World::threads(rank_count).run(body).unwrap(), vec![true; rank_count]);
    }
}

async fn collectives_are_ordered_by_their_calls(rank: Rank) -> Result<()> {
    let Rank { comm, device, .. } = &rank;
    let (ones, twos) = (rank.upload(&[bf16::ONE; 9]).await?, rank.upload(&[bf16::nearest(2.0); 9]).await?);
    let (first, second) = (device.allreduce(comm, ones, Sum), device.allreduce(comm, twos, Sum));
    let (first, second) = match comm.rank() % 2 {
        0 => try_join(first, second).await?,
        _ => try_join(second, first).await.map(|(second, first)| (first, second))?,
    };
    assert_eq!(rank.download(first).await?, [bf16::nearest(comm.size() as f64); 9]);
    assert_eq!(rank.download(second).await?, [bf16::nearest(2.0 * comm.size() as f64); 9]);
    Ok(())
}

async fn disagreement_is_an_error(rank: Rank) -> Result<()> {
    let Rank { comm, device, .. } = &rank;
    let uneven = rank.upload(&vec![1u8; comm.size() + 1]).await?;
    assert!(matches!(device.alltoall(comm, &uneven).await, Err(Error::InvalidArgument(_))));
    assert!(matches!(device.reduce_scatter(comm, &uneven, Sum).await, Err(Error::InvalidArgument(_))));
    assert!(matches!(device.broadcast(comm, uneven, 99).await, Err(Error::InvalidRank { rank: 99, .. })));
    for (odd_rank, is_other_call) in [(0, false), (0, true), (2, false), (2, true)] {
        let (duplicate, is_odd) = (comm.duplicate().await?, comm.rank() == odd_rank);
        let buffer = rank.upload(&vec![bf16::ONE; 8 + usize::from(is_odd)]).await?;
        let outcome = match is_odd && is_other_call {
            true => duplicate.barrier().await,
            false => device.allreduce(&duplicate, buffer, Sum).await.map(drop),
        };
        assert!(matches!(outcome, Err(Error::Mismatch { .. })), "{outcome:?}");
    }
    comm.barrier().await
}

/// Rank 0 is a worker. A rank that has not cancelled gets an error or the right result.
async fn a_cancelled_collective_poisons(rank: Rank) -> Result<()> {
    let Rank { comm, device, .. } = &rank;
    let expected = vec![bf16::nearest(comm.size() as f64); 5000];
    for (cancelling_rank, poll_count) in (0..2).flat_map(|rank| (0..10).map(move |count| (rank, count))) {
        let (duplicate, buffer) = (comm.duplicate().await?, rank.upload(&[bf16::ONE; 5000]).await?);
        comm.barrier().await?;
        let outcome = {
            let (mut call, mut outcome) = (pin!(device.allreduce(&duplicate, buffer, Sum)), None);
            for _ in 0..poll_count {
                if outcome.is_none() && comm.rank() == cancelling_rank {
                    outcome = poll_immediate(&mut call).await;
                    comm.sleep(std::time::Duration::from_millis(1)).await;
                }
            }
            if comm.rank() == cancelling_rank { outcome } else { Some(call.await) }
        };
        match outcome {
            Some(Ok(buffer)) => assert!(poll_count > 0 && rank.download(buffer).await? == expected),
            Some(Err(error)) => {
                assert!(matches!(error, Error::Poisoned { rank, .. } if rank == cancelling_rank), "{error}")
            }
            None => {}
        }
    }
    let buffer = device.allreduce(comm, rank.upload(&[bf16::ONE; 5000]).await?, Sum).await?;
    assert!(rank.download(buffer).await? == expected);
    Ok(())
}

async fn a_rank_that_cannot_prepare_fails_one_call(rank: Rank) -> Result<()> {
    let Rank { comm, device, .. } = &rank;
    let buffer = rank.upload(&vec![comm.rank() as u8; 100_000]).await?;
    comm.barrier().await?;
    let is_full = comm.rank() == 1;
    let filler = device.run(move |stream| stream.zeros::<u8>(if is_full { stream.free_memory()? - 1000 } else { 0 }));
    let filler = filler.await?;
    comm.barrier().await?;
    let error = device.allgather(comm, &buffer).await.unwrap_err();
    assert!(error.to_string().contains("is out of memory"), "{error}");
    drop(filler);
    comm.barrier().await?;

    let wrong_device = if is_full { Device::open(1 - device.gpu().ordinal).await? } else { *device };
    let error = wrong_device.allgather(comm, &buffer).await.unwrap_err();
    assert!(error.to_string().contains("was used in a task on GPU"), "{error}");
    let all = rank.download(device.allgather(comm, &buffer).await?).await?;
    assert!(all.into_iter().eq((0..comm.size() as u8).flat_map(|rank| vec![rank; 100_000])));
    Ok(())
}

async fn a_killed_worker_is_an_error(rank: Rank) -> Result<()> {
    let Rank { comm, device, .. } = &rank;
    let buffer = device.allreduce(comm, rank.upload(&[bf16::ONE; 5000]).await?, Sum).await?;
    comm.barrier().await?;
    let mut call = pin!(device.allreduce(comm, buffer, Sum));
    if comm.rank() == 0 {
        // Far enough to send its verdict, if the others are quick, and not to the end.
        comm.sleep(std::time::Duration::from_millis(100)).await;
        assert!(poll_immediate(&mut call).await.is_none());
        kill_this_process();
    }
    assert!(matches!(call.await, Err(Error::RankFailed { rank: 0, .. })));
    assert_eq!(comm.acknowledge_failures().len(), 1);
    Ok(())
}
