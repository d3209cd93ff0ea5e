//! Puts, gets and accumulates between fences.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire::prelude::*;
use rankwire::{Error, Result, bf16};

use super::failure::panic_quietly;
use super::*;
use crate::case::cases;

cases![
    random_epochs_equal_a_serial_model { sizes: &[1, 2, 3, 4, 5, 9] },
    long_accesses_round_a_ring { sizes: &[1, 2, 3, 6] },
    long_accumulates_from_every_rank_keep_their_order { sizes: &[2, 3] },
    a_null_target_has_no_effect { sizes: &[2, 5] },
    accesses_out_of_bounds_are_refused,
    sixteen_bit_accumulates_are_rounded_once { sizes: &[3] },
    operators_must_agree,
    a_cancelled_fence_leaves_old_or_new_values,
    a_cancelled_fence_keeps_the_elements_being_read,
    a_cancelled_fence_leaves_no_intermediate_value,
    a_failure_ends_a_fence { sizes: &[3, 6], victims: 1 },
];

const GET: u8 = 0;
const PUT: u8 = 1;
const ACCUMULATE: u8 = 2;

fn len_at(rank: Rank) -> usize {
    3000 + 500 * rank
}

/// Neither commutative nor associative, so any other order shows.
fn mix(left: u64, right: u64) -> u64 {
    left.wrapping_mul(31).wrapping_add(right)
}

/// What `origin` does in an epoch: a verb, a target, an offset and data.
fn script(epoch: usize, origin: Rank, size: usize) -> Vec<(u8, Rank, usize, Vec<u64>)> {
    let mut random = SmallRng::seed_from_u64((epoch * 64 + origin) as u64);
    let access = |random: &mut SmallRng| {
        let (target, count) = (random.random_range(0..size), [0, 1, 40, 511, 512, 2500][random.random_range(0..6)]);
        let offset = random.random_range(0..=len_at(target) - count);
        (random.random_range(GET..=ACCUMULATE), target, offset, (0..count).map(|_| random.random()).collect())
    };
    (0..random.random_range(0..[2, 12][epoch % 2])).map(|_| access(&mut random)).collect()
}

async fn random_epochs_equal_a_serial_model(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let mut model: Vec<Vec<u64>> = (0..size).map(|rank| vec![rank as u64; len_at(rank)]).collect();
    let mut window = comm.window(model[rank].clone()).await?;
    for number in 0..40 {
        let (mut mine, mut epoch) = (script(number, rank, size), window.epoch_with(mix));
        for (verb, target, offset, data) in &mut mine {
            match *verb {
                GET => epoch.get(data, *target, *offset)?,
                PUT if number % 4 < 2 => epoch.put(data.clone(), *target, *offset)?,
                PUT => epoch.put(&*data, *target, *offset)?,
                _ => epoch.accumulate(&*data, *target, *offset)?,
            }
        }
        epoch.fence().await?;
        for (_, target, offset, data) in mine.into_iter().filter(|access| access.0 == GET) {
            assert!(data == model[target][offset..][..data.len()], "a get in epoch {number}");
        }
        let mut all: Vec<_> = (0..size).flat_map(|origin| script(number, origin, size)).collect();
        all.sort_by_key(|access| access.0);
        for (verb, target, offset, data) in all.into_iter().filter(|access| access.0 != GET) {
            let places = model[target][offset..].iter_mut().zip(data);
            places.for_each(|(place, value)| *place = if verb == PUT { value } else { mix(*place, value) });
        }
        assert!(*window == model[rank], "epoch {number}");
    }
    Ok(())
}

async fn long_accesses_round_a_ring(comm: Comm) -> Result<()> {
    const LEN: usize = 300_001;
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut window = comm.window([pattern(rank, LEN), vec![0; 2 * LEN]].concat()).await?;
    let (data, mut fetched) = (pattern(rank + size, LEN), vec![0; LEN]);
    let mut epoch = window.epoch_with(Sum);
    epoch.get(&mut fetched, next, 0)?;
    epoch.put(&data, next, LEN)?;
    epoch.accumulate(&data, previous, 2 * LEN)?;
    epoch.fence().await?;
    assert!(fetched == pattern(next, LEN));
    assert!(*window == [rank, previous + size, next + size].map(|seed| pattern(seed, LEN)).concat());
    Ok(())
}

/// They overlap, so no rank can lend its window.
async fn long_accumulates_from_every_rank_keep_their_order(comm: Comm) -> Result<()> {
    const LEN: usize = 70_001;
    let (mut window, data) = (comm.window(vec![0; LEN]).await?, vec![comm.rank() as u64 + 1; LEN]);
    let mut epoch = window.epoch_with(mix);
    (0..comm.size())
        .try_for_each(|target| epoch.accumulate(&data, target, 0).and(epoch.accumulate(&[9], target, 0)))?;
    epoch.fence().await?;
    let origins = 1..=comm.size() as u64;
    assert_eq!(window[0], origins.clone().flat_map(|value| [value, 9]).fold(0, mix));
    assert!(window[1..] == vec![origins.fold(0, mix); LEN - 1]);

    // Each addition alone would be rounded away.
    let mut window = comm.window(vec![bf16::from_f32(256.0); LEN]).await?;
    let mut epoch = window.epoch_with(Sum);
    (0..2).try_for_each(|_| epoch.accumulate(vec![bf16::ONE; LEN], 0, 0))?;
    epoch.fence().await?;
    assert!(comm.rank() > 0 || *window == vec![bf16::from_f32((256 + 2 * comm.size()) as f32); LEN]);
    Ok(())
}

async fn a_null_target_has_no_effect(comm: Comm) -> Result<()> {
    let (mut window, mut buffer) = (comm.window(vec![1u32]).await?, [7]);
    let mut epoch = window.epoch_with(Sum);
    epoch.put(&[2], PROC_NULL, usize::MAX)?;
    epoch.get(&mut buffer, PROC_NULL, 0)?;
    epoch.accumulate(&[3], PROC_NULL, 0)?;
    // Rank 0 has only null targets, and still closes the epoch.
    epoch.accumulate(&[10], comm.rank().checked_sub(1), 0)?;
    epoch.fence().await?;
    assert_eq!((buffer, window.into_vec()), ([7], vec![if comm.rank() + 1 < comm.size() { 11 } else { 1 }]));
    Ok(())
}

async fn accesses_out_of_bounds_are_refused(comm: Comm) -> Result<()> {
    let (mut window, mut buffer) = (comm.window(vec![0u8; 3 * comm.rank()]).await?, [0]);
    assert_eq!((window.len_at(0)?, window.len_at(1)?), (0, 3));
    let mut epoch = window.epoch();
    let error = epoch.put(&[1, 2], 1, 2).unwrap_err();
    assert_eq!(error.to_string(), "2 elements at offset 2 do not fit rank 1's window of 3");
    assert!(epoch.put(&[1], 1, usize::MAX).is_err() && epoch.get(&mut buffer, 0, 0).is_err());
    assert!(matches!(epoch.put(&[1], 2, 0), Err(Error::InvalidRank { rank: 2, size: 2 })));
    assert!(epoch.accumulate(&[1], 1, 0).unwrap_err().to_string().contains("epoch_with"));
    epoch.put(&[5], 1, 2)?;
    epoch.fence().await?;
    assert_eq!(*window, [0, 0, 5][..3 * comm.rank()]);
    Ok(())
}

/// Rounding after each addition would stop at 256.
async fn sixteen_bit_accumulates_are_rounded_once(comm: Comm) -> Result<()> {
    let mut window = comm.window(vec![bf16::ZERO; 5]).await?;
    let mut epoch = window.epoch_with(Sum);
    for _ in 0..256 {
        for (count, offset) in [(2, 0), (1, 4), (2, 1)] {
            epoch.accumulate(vec![bf16::ONE; count], 0, offset)?;
        }
    }
    epoch.fence().await?;
    assert!(comm.rank() > 0 || *window == [768.0, 1536.0, 768.0, 0.0, 768.0].map(bf16::from_f32));
    Ok(())
}

async fn operators_must_agree(comm: Comm) -> Result<()> {
    let mut window = comm.window(vec![0u8]).await?;
    let epoch = if comm.rank() == 0 { window.epoch_with(Sum) } else { window.epoch_with(Max) };
    assert!(matches!(epoch.fence().await, Err(Error::Mismatch { .. })));
    comm.barrier().await
}

/// Rank 1 stalls after it has sent its request, so rank 0 gives up with a range on loan.
async fn a_cancelled_fence_leaves_old_or_new_values(comm: Comm) -> Result<()> {
    let (mut window, data) = (comm.window(pattern(1, 30_000)).await?, [255; 10_000]);
    let mut epoch = window.epoch();
    if comm.rank() == 1 {
        epoch.put(&data, 0, 10_000)?;
        let mut fence = std::pin::pin!(epoch.fence());
        assert!(futures::poll!(&mut fence).is_pending());
        signal(&comm, 0).await?;
        return await_signal(&comm, 0).await;
    }
    await_signal(&comm, 1).await?;
    assert!(matches!(epoch.fence().timeout(Duration::from_millis(5)).await, Err(Error::Timeout)));
    let before = pattern(1, 30_000);
    assert!(window[..10_000] == before[..10_000] && window[20_000..] == before[20_000..]);
    assert!((10_000..20_000).all(|index| [before[index], 255].contains(&window[index])));
    signal(&comm, 1).await
}

async fn a_cancelled_fence_keeps_the_elements_being_read(comm: Comm) -> Result<()> {
    let (mut window, mut buffer) = (comm.window(pattern(1, 30_000)).await?, [0; 10_000]);
    let mut epoch = window.epoch();
    if comm.rank() == 1 {
        epoch.get(&mut buffer, 0, 10_000)?;
        let mut fence = std::pin::pin!(epoch.fence());
        assert!(futures::poll!(&mut fence).is_pending());
        signal(&comm, 0).await?;
        return await_signal(&comm, 0).await;
    }
    await_signal(&comm, 1).await?;
    assert!(matches!(epoch.fence().timeout(Duration::from_millis(5)).await, Ok(()) | Err(Error::Timeout)));
    assert!(*window == pattern(1, 30_000));
    signal(&comm, 1).await
}

async fn a_failure_ends_a_fence(comm: Comm) -> Result<()> {
    let fence = async {
        let mut window = comm.window(vec![0u8]).await?;
        if comm.rank() == 1 {
            panic_quietly();
        }
        window.epoch().fence().await
    };
    assert!(matches!(fence.await, Err(Error::RankFailed { rank: 1, .. })));
    assert_eq!(comm.acknowledge_failures().len(), 1);
    Ok(())
}

/// Rank 0's own put is applied, and then it waits for rank 1's, which overlaps it and is held up behind a get.
async fn a_cancelled_fence_leaves_no_intermediate_value(comm: Comm) -> Result<()> {
    let (mut window, data, mut buffer) = (comm.window(vec![9u8; 10_000]).await?, [comm.rank() as u8; 10_000], [0]);
    let mut epoch = window.epoch();
    epoch.put(&data, 0, 0)?;
    if comm.rank() == 1 {
        epoch.get(&mut buffer, 0, 0)?;
        let mut fence = std::pin::pin!(epoch.fence());
        assert!(futures::poll!(&mut fence).is_pending());
        signal(&comm, 0).await?;
        return await_signal(&comm, 0).await;
    }
    await_signal(&comm, 1).await?;
    assert!(matches!(epoch.fence().timeout(Duration::from_millis(5)).await, Err(Error::Timeout)));
    assert!(window.iter().all(|value| [9, 1].contains(value)));
    signal(&comm, 1).await
}
