//! Which receive gets which message.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rankwire::prelude::*;
use rankwire::{Error, Result};

use super::*;
use crate::Need::RealTime;
use crate::case::cases;

cases![
    a_token_goes_round_a_ring { sizes: &[1, 2, 5, 16] },
    a_receive_picks_its_tag,
    receives_take_their_place_when_called,
    wildcards_report_source_and_tag { sizes: &[4] },
    a_wildcard_starves_no_source { sizes: &[3] },
    order_holds_across_sizes,
    order_holds_past_65536_messages { needs: &[RealTime] },
    a_million_tags_match_in_reverse { needs: &[RealTime] },
    a_probe_leaves_the_message,
    a_matched_probe_claims_the_message,
    try_forms_do_not_wait,
    a_rank_out_of_range_is_named,
];

async fn a_token_goes_round_a_ring(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    if rank == 0 {
        comm.send(&[0usize], 1 % size, A).await?;
    }
    for lap in 0..20 {
        let mut token = [usize::MAX];
        comm.recv(&mut token, (rank + size - 1) % size, A).await?;
        assert_eq!(token[0], lap * size + (rank + size - 1) % size);
        if rank != 0 || lap < 19 {
            comm.send(&[token[0] + 1], (rank + 1) % size, A).await?;
        }
    }
    Ok(())
}

async fn a_receive_picks_its_tag(comm: Comm) -> Result<()> {
    for (number, tag) in [A, B, Tag::MAX].into_iter().enumerate().filter(|_| comm.rank() == 0) {
        comm.send(&pattern(number, 10), 1, tag).await?;
    }
    for (number, tag) in [A, B, Tag::MAX].into_iter().enumerate().rev().filter(|_| comm.rank() == 1) {
        expect_pattern(&comm, 0, tag, number, 10).await?;
    }
    Ok(())
}

async fn receives_take_their_place_when_called(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        await_signal(&comm, 1).await?;
        let (first, second) = (comm.send(&[1u8], 1, A), comm.send(&[2u8], 1, A));
        second.await?;
        first.await?;
        return comm.send(&[3u8], 1, A).await;
    }
    let [mut first, mut second, mut third] = [[0u8]; 3];
    let (a, b, c) =
        (comm.recv(&mut first, ANY_SOURCE, A), comm.recv(&mut second, 0, A), comm.recv(&mut third, 0, ANY_TAG));
    signal(&comm, 0).await?;
    c.await?;
    b.await?;
    a.await?;
    assert_eq!([first, second, third], [[1], [2], [3]]);
    Ok(())
}

async fn wildcards_report_source_and_tag(comm: Comm) -> Result<()> {
    let rank = comm.rank();
    if rank > 0 {
        return comm.send(&vec![rank; rank], 0, Tag::new(rank as i32, 3)).await;
    }
    let mut seen = Vec::new();
    for _ in 1..comm.size() {
        let mut buffer = [0usize; 8];
        let status = comm.recv(&mut buffer, ANY_SOURCE, ANY_TAG).await?;
        let from = buffer[0];
        assert_eq!((status.source, status.tag, status.count), (Peer::Rank(from), Some(Tag::new(from as i32, 3)), from));
        assert_eq!(buffer[from], 0, "the rest of the buffer is untouched");
        seen.push(from);
    }
    seen.sort_unstable();
    assert_eq!(seen, [1, 2, 3]);
    Ok(())
}

/// Rank 1 keeps messages waiting until rank 2's one message has been received.
async fn a_wildcard_starves_no_source(comm: Comm) -> Result<()> {
    match comm.rank() {
        0 => {
            let mut from = 1;
            for received in 0.. {
                from = comm.recv::<u8>(&mut [], ANY_SOURCE, A).await?.source.rank().unwrap_or(from);
                comm.send(&[from], 1, B).await?;
                match (from, received) {
                    (2, _) => break,
                    (_, 50) => signal(&comm, 2).await?,
                    _ => assert!(received < 10_000_000, "rank 2 is starved"),
                }
            }
        }
        1 => {
            let mut last = [1usize];
            for sent in 0.. {
                comm.send::<u8>(&[], 0, A).await?;
                if sent >= 20 && comm.recv(&mut last, 0, B).await.map(|_| last == [2])? {
                    break;
                }
            }
        }
        _ => {
            await_signal(&comm, 0).await?;
            comm.send::<u8>(&[], 0, A).await?;
        }
    }
    comm.barrier().await
}

async fn ordered(comm: Comm, count: usize, longest: usize) -> Result<()> {
    let mut random = SmallRng::seed_from_u64(count as u64);
    for number in 0..count {
        let len = LENGTHS[random.random_range(0..if number % 64 == 0 || count < 1000 { longest } else { 6 })];
        match (comm.rank(), random.random_range(0..4)) {
            (0, 0) => comm.send_vec(pattern(number, len), 1, A).await?,
            (0, _) => comm.send(&pattern(number, len), 1, A).await?,
            _ => expect_pattern(&comm, 0, A, number, len).await?,
        }
    }
    Ok(())
}

async fn order_holds_across_sizes(comm: Comm) -> Result<()> {
    ordered(comm, 100, LENGTHS.len() - 1).await
}

async fn order_holds_past_65536_messages(comm: Comm) -> Result<()> {
    ordered(comm, 70_000, LENGTHS.len() - 2).await
}

/// With a search that is not constant-time, this would take hours.
async fn a_million_tags_match_in_reverse(comm: Comm) -> Result<()> {
    const DEPTH: i32 = 100_000;
    for first in (0..1_000_000).step_by(DEPTH as usize) {
        for at in 0..DEPTH {
            if comm.rank() == 0 {
                comm.send(&[first + at], 1, Tag::from_i32(first + at)?).await?;
            } else {
                let (wanted, mut buffer) = (first + DEPTH - 1 - at, [0]);
                let from = if at % 2 == 0 { ANY_SOURCE } else { 0.into() };
                comm.recv(&mut buffer, from, Tag::from_i32(wanted)?).await?;
                assert_eq!(buffer, [wanted]);
            }
        }
        comm.barrier().await?;
    }
    Ok(())
}

async fn a_probe_leaves_the_message(comm: Comm) -> Result<()> {
    for len in [0, 3, 100_000] {
        if comm.rank() == 0 {
            comm.send(&vec![1.5f32; len], 1, B).await?;
            continue;
        }
        let status = comm.probe(ANY_SOURCE, ANY_TAG).await?;
        assert_eq!((status.source, status.tag, status.count), (Peer::Rank(0), Some(B), len));
        assert!(status.holds::<f32>() && !status.holds::<u32>());
        assert_eq!(comm.try_probe(0, B)?, Some(status));
        assert_eq!(comm.recv_vec::<f32>(0, B).await?, (vec![1.5; len], status));
    }
    Ok(())
}

async fn a_matched_probe_claims_the_message(comm: Comm) -> Result<()> {
    for len in [5, 100_000] {
        if comm.rank() == 0 {
            comm.send(&pattern(1, len), 1, A).await?;
            comm.send(&pattern(2, len), 1, A).await?;
            continue;
        }
        drop(comm.matched_probe(0, A).await?);
        let wrong = comm.matched_probe(0, A).await?.recv_vec::<i8>().await;
        assert!(matches!(wrong, Err(Error::TypeMismatch { .. })), "{wrong:?}");
        let first = comm.try_matched_probe(ANY_SOURCE, A)?.expect("the message was put back");
        expect_pattern(&comm, 0, A, 2, len).await?;
        let mut buffer = vec![0; first.status().count];
        first.recv(&mut buffer).await?;
        assert!(buffer == pattern(1, len));
    }
    Ok(())
}

async fn try_forms_do_not_wait(comm: Comm) -> Result<()> {
    let mut buffer = vec![0u8; 200_000];
    if comm.rank() == 0 {
        await_signal(&comm, 1).await?;
        assert!(comm.try_send(&pattern(1, buffer.len()), 1, A)?);
        return Ok(());
    }
    assert_eq!((comm.try_recv(&mut buffer, 0, A)?, comm.try_probe(0, A)?), (None, None));
    assert!(comm.try_matched_probe(0, A)?.is_none());
    signal(&comm, 0).await?;
    while comm.try_recv(&mut buffer, 0, A)?.is_none() {
        pause(&comm, 1).await;
    }
    assert!(buffer == pattern(1, buffer.len()));
    Ok(())
}

async fn a_rank_out_of_range_is_named(comm: Comm) -> Result<()> {
    let refused = comm.send_vec(vec![7u8], 9, A).await.unwrap_err();
    assert_eq!(refused.data, Some(vec![7]));
    let errors = [
        refused.error,
        comm.send(&[0u8], 9, A).await.unwrap_err(),
        comm.recv(&mut [0u8], 9, A).await.unwrap_err(),
        comm.sendrecv(&[0u8], comm.rank(), &mut [0u8], 9, A).await.unwrap_err(),
        comm.probe(9, A).await.unwrap_err(),
        comm.broadcast(&mut [0u8], 9).await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.to_string(), "there is no rank 9 in a communicator of size 2");
    }
    assert_eq!(comm.try_probe(comm.rank(), A)?, None, "a refused sendrecv sends nothing");
    comm.barrier().await
}
