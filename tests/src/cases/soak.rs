//! Random calls, sizes and cancellations, with every payload checked.
//!
//! All ranks draw the same plan from one seed, a round at a time. Each picks its own way of making the calls.

use std::pin::pin;

use futures::future::try_join;
use futures::poll;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rankwire::Result;
use rankwire::prelude::*;

use super::*;
use crate::Need::{RealTime, SharedMemory};
use crate::case::cases;

/// Small enough that some sends are beyond it.
const BUDGET: Option<usize> = Some(256 << 10);
const ROUND: usize = 500;
/// How much a process may grow after the first tenth of a soak.
const GROWTH: usize = 32 << 20;

cases![
    a_thousand_messages { sizes: &[3], budget: BUDGET },
    fifty_thousand_messages { sizes: &[2, 5], budget: BUDGET, needs: &[RealTime] },
    a_million_messages { sizes: &[3], budget: BUDGET, needs: &[RealTime], long: true },
    a_hundred_million_messages { budget: BUDGET, needs: &[RealTime, SharedMemory], long: true },
    poisoned_communicators_leave_memory_flat { needs: &[RealTime], long: true },
];

#[derive(Clone, Copy)]
struct Planned {
    number: usize,
    from: usize,
    to: usize,
    tag: Tag,
    len: usize,
}

fn plan(random: &mut SmallRng, first: usize, size: usize) -> Vec<Planned> {
    let message = |number| {
        let longest =
            [(1, 1 << 19), (10, 20_000), (200, 300)].into_iter().find(|(odds, _)| random.random_ratio(*odds, 2000));
        let len = random.random_range(0..=longest.map_or(32, |(_, longest)| longest));
        let (from, to) = (random.random_range(0..size), random.random_range(0..size));
        Planned { number, from, to, tag: Tag::new(random.random_range(0..3), 0), len }
    };
    (first..first + ROUND).map(message).collect()
}

async fn send_all(comm: &Comm, plan: &[Planned], mut random: SmallRng) -> Result<()> {
    for &Planned { number, to, tag, len, .. } in plan.iter().filter(|message| message.from == comm.rank()) {
        let data = pattern(number, len);
        match random.random_range(0..8) {
            0 => comm.send_vec(data, to, tag).await?,
            1 if comm.try_send(&data, to, tag)? => {}
            _ => comm.send(&data, to, tag).await?,
        }
    }
    Ok(())
}

async fn receive_all(comm: &Comm, plan: &[Planned], mut random: SmallRng) -> Result<()> {
    for &Planned { number, from, tag, len, .. } in plan.iter().filter(|message| message.to == comm.rank()) {
        let (mut data, pattern_tag) = (vec![0; len], random.random_bool(0.8).then_some(tag));
        let status = match random.random_range(0..10) {
            0 => comm.recv_vec(from, pattern_tag).await.map(|(vector, status)| (data = vector, status).1)?,
            1 => comm.matched_probe(from, pattern_tag).await?.recv(&mut data).await?,
            way => {
                let early = match way {
                    2 => comm.try_recv(&mut data, from, pattern_tag)?,
                    3 => match poll!(pin!(comm.recv(&mut data, from, pattern_tag))) {
                        std::task::Poll::Ready(status) => Some(status?),
                        std::task::Poll::Pending => None,
                    },
                    4 => (drop(comm.recv_vec::<u8>(ANY_SOURCE, ANY_TAG)), None).1,
                    _ => None,
                };
                match early {
                    Some(status) => status,
                    None => comm.recv(&mut data, from, pattern_tag).await?,
                }
            }
        };
        assert_eq!((status.source, status.tag, status.count), (Peer::Rank(from), Some(tag), len), "message {number}");
        assert!(data == pattern(number, len), "message {number} is damaged");
    }
    Ok(())
}

async fn collective(comm: &Comm, random: &mut SmallRng) -> Result<()> {
    let (rank, size, len) = (comm.rank(), comm.size(), 1 << random.random_range(0..13));
    match random.random_range(0..6) {
        0 => assert!(comm.allreduce(vec![rank; len], Sum).await? == vec![size * (size - 1) / 2; len]),
        1 => assert!(comm.alltoall(vec![rank; len * size]).await?.into_iter().eq((0..len * size).map(|at| at / len))),
        2 => {
            let (root, mut data) = (random.random_range(0..size), pattern(rank, len));
            comm.broadcast(&mut data, root).await?;
            assert!(data == pattern(root, len));
        }
        3 => comm.barrier().await?,
        _ => {}
    }
    Ok(())
}

fn resident_bytes() -> Result<usize> {
    let pages = std::fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).unwrap_or_default().parse::<usize>();
    Ok(pages.map_err(rankwire::Error::other)? * rustix::param::page_size())
}

/// Returns how much the process grew after the first tenth.
async fn soak(comm: Comm, messages: usize) -> Result<usize> {
    let (mut shared, mut own) = (SmallRng::seed_from_u64(messages as u64), SmallRng::seed_from_u64(comm.rank() as u64));
    let mut warm = 0;
    for first in (0..messages).step_by(ROUND) {
        let plan = plan(&mut shared, first, comm.size());
        try_join(
            send_all(&comm, &plan, SmallRng::from_rng(&mut own)),
            receive_all(&comm, &plan, SmallRng::from_rng(&mut own)),
        )
        .await?;
        collective(&comm, &mut shared).await?;
        if first == messages / 10 {
            warm = resident_bytes()?;
        }
    }
    comm.barrier().await?;
    assert_eq!(comm.try_probe(ANY_SOURCE, ANY_TAG)?, None, "a message was doubled");
    comm.barrier().await?;
    Ok(resident_bytes()?.saturating_sub(warm))
}

async fn a_thousand_messages(comm: Comm) -> Result<()> {
    soak(comm, 1000).await.map(drop)
}

async fn fifty_thousand_messages(comm: Comm) -> Result<()> {
    soak(comm, 50_000).await.map(drop)
}

async fn with_flat_memory(comm: Comm, messages: usize) -> Result<()> {
    let growth = soak(comm, messages).await?;
    assert!(growth < GROWTH, "the process grew by {growth} bytes");
    Ok(())
}

async fn a_million_messages(comm: Comm) -> Result<()> {
    with_flat_memory(comm, 1_000_000).await
}

async fn a_hundred_million_messages(comm: Comm) -> Result<()> {
    with_flat_memory(comm, 100_000_000).await
}

async fn poisoned_communicators_leave_memory_flat(comm: Comm) -> Result<()> {
    const COMMUNICATOR_COUNT: usize = 200_000;
    let mut resident_sizes = [0; 2];
    // The table of recently dropped communicators fills in the first pass.
    for resident_size in &mut resident_sizes {
        for _ in 0..COMMUNICATOR_COUNT {
            comm.duplicate().await?.revoke();
        }
        comm.barrier().await?;
        *resident_size = resident_bytes()?;
    }
    assert!(resident_sizes[1] < resident_sizes[0] + 16 * COMMUNICATOR_COUNT, "resident bytes: {resident_sizes:?}");
    Ok(())
}
