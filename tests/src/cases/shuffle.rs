//! The streaming shuffle and the sparse alltoall.

use rankwire::prelude::*;
use rankwire::{Chunk, Error, Result, Shuffle};

use super::failure::panic_quietly;
use super::*;
use crate::Need::{OneProcess, RealTime};
use crate::case::cases;

cases![
    chunks_reach_their_owners_in_order { sizes: &[1, 2, 3, 8] },
    four_budgets_for_one_rank_spill { sizes: &[1, 4] },
    inserts_do_not_wait_for_the_owners_program { sizes: &[2, 5] },
    shuffles_overlap_in_any_order { sizes: &[2, 3] },
    shuffles_in_a_row_keep_apart { sizes: &[4] },
    ten_thousand_shuffles_keep_apart { sizes: &[4], long: true },
    a_vector_is_not_copied { needs: &[OneProcess, RealTime] },
    a_disk_error_reaches_every_rank { sizes: &[3] },
    a_failure_ends_the_shuffle { sizes: &[4], victims: 1 },
    dropping_or_forgetting_it_is_an_error_for_the_others { sizes: &[3] },
    revoking_the_communicator_ends_the_shuffle,
    misuse_is_refused_and_loses_nothing,
    ranks_must_agree_on_ownership,
    sparse_blocks_follow_the_lists { sizes: &[1, 2, 7] },
    sparse_lists_that_disagree_are_an_error { sizes: &[2, 5] },
    sparse_calls_on_one_id_keep_apart { sizes: &[4] },
];

/// The `number`th chunk that `source` has for `partition`.
fn chunk(source: Rank, partition: usize, number: usize, len: usize) -> Chunk<u8> {
    let seed = (source * 101 + partition) * 1009 + number;
    Chunk { source, metadata: pattern(seed, number % 3 * 7), data: pattern(seed + 1, len) }
}

async fn fill(comm: &Comm, shuffle: &Shuffle<u8>, partitions: usize, lengths: &[usize]) -> Result<()> {
    for (number, &len) in lengths.iter().enumerate() {
        for partition in 0..partitions {
            let Chunk { metadata, data, .. } = chunk(comm.rank(), partition, number, len);
            shuffle.insert(partition, &metadata, data).await?;
        }
    }
    shuffle.finish().await
}

async fn verify(comm: &Comm, shuffle: &Shuffle<u8>, lengths: &[usize]) -> Result<()> {
    for &partition in shuffle.owned().iter().rev() {
        let mut chunks = shuffle.extract(partition).await?;
        for source in 0..comm.size() {
            for (number, &len) in lengths.iter().enumerate() {
                let right = chunks.next().transpose()? == Some(chunk(source, partition, number, len));
                assert!(right, "chunk {number} from rank {source} for partition {partition} is wrong");
            }
        }
        assert!(chunks.next().is_none());
    }
    Ok(())
}

async fn chunks_reach_their_owners_in_order(comm: Comm) -> Result<()> {
    const LENGTHS: [usize; 9] = [0, 1, 8192, 8193, 100, 70_000, 5000, 5000, 3];
    let (rank, size) = (comm.rank(), comm.size());
    let listed = [size - 1, 0, 0, size - 1, 0];
    for (ownership, owners) in [
        (Ownership::RoundRobin, [0, 1, 2, 3, 4].map(|partition| partition % size)),
        (Ownership::Contiguous, [0, 1, 2, 3, 4].map(|partition| partition * size / 5)),
        (Ownership::Listed(listed.to_vec()), listed),
    ] {
        let owned: Vec<usize> = (0..5).filter(|&partition| owners[partition] == rank).collect();
        for budget in [0, 100_000, 1 << 30] {
            let shuffle = comm.shuffle(ShuffleOptions::new(5).ownership(ownership.clone()).budget(budget)).await?;
            assert_eq!(shuffle.owned(), owned);
            fill(&comm, &shuffle, 5, &LENGTHS).await?;
            verify(&comm, &shuffle, &LENGTHS).await?;
            let stats = shuffle.stats();
            assert_eq!(stats.received_chunks as usize, owned.len() * size * LENGTHS.len());
            assert!(budget == 100_000 || (stats.spills > 0) == (budget == 0 && !owned.is_empty()), "{stats:?}");
        }
    }
    let empty = comm.shuffle::<u8>(size).await?;
    empty.finish().await?;
    verify(&comm, &empty, &[]).await
}

async fn four_budgets_for_one_rank_spill(comm: Comm) -> Result<()> {
    const BUDGET: usize = 2 << 20;
    let directory = tempfile::tempdir()?;
    let shuffle = comm.shuffle(ShuffleOptions::new(1).budget(BUDGET).spill_dir(directory.path())).await?;
    let lengths = [1 << 10, 31 << 10, 96 << 10].repeat(4 * BUDGET / comm.size() / (128 << 10));
    fill(&comm, &shuffle, 1, &lengths).await?;
    verify(&comm, &shuffle, &lengths).await?;
    assert_eq!(shuffle.stats().spilled_bytes >= 3 * BUDGET as u64, comm.rank() == 0);
    assert_eq!(directory.path().read_dir()?.count(), 0, "the spill file has a name");
    Ok(())
}

/// The ranks take turns, while the others wait in a call that has nothing to do with the shuffle.
async fn inserts_do_not_wait_for_the_owners_program(comm: Comm) -> Result<()> {
    let (shuffle, lengths) = (comm.shuffle(ShuffleOptions::new(3).budget(1 << 16)).await?, [3000, 20_000].repeat(20));
    for turn in 0..comm.size() {
        if turn == comm.rank() {
            fill(&comm, &shuffle, 3, &lengths).await?;
        }
        comm.barrier().await?;
    }
    verify(&comm, &shuffle, &lengths).await
}

async fn shuffles_overlap_in_any_order(comm: Comm) -> Result<()> {
    let mut shuffles = Vec::new();
    for partitions in 2..5 {
        let shuffle = comm.shuffle(ShuffleOptions::new(partitions).budget(1 << 16)).await?;
        shuffles.push((shuffle, partitions, [partitions * 1000, 30_000].repeat(10)));
    }
    shuffles.rotate_left(comm.rank());
    for (shuffle, partitions, lengths) in &shuffles {
        fill(&comm, shuffle, *partitions, lengths).await?;
    }
    for (shuffle, _, lengths) in shuffles.iter().rev() {
        verify(&comm, shuffle, lengths).await?;
    }
    Ok(())
}

/// Two of the ranks own nothing, so they run ahead.
async fn in_a_row(comm: Comm, count: usize) -> Result<()> {
    for round in 0..count {
        let (shuffle, lengths) = (comm.shuffle(2).await?, [round % 50, round % 7 * 2000]);
        if pattern(round * 4 + comm.rank(), 1)[0] < 4 {
            pause(&comm, 1).await;
        }
        fill(&comm, &shuffle, 2, &lengths).await?;
        verify(&comm, &shuffle, &lengths).await?;
    }
    Ok(())
}

async fn shuffles_in_a_row_keep_apart(comm: Comm) -> Result<()> {
    in_a_row(comm, 300).await
}

async fn ten_thousand_shuffles_keep_apart(comm: Comm) -> Result<()> {
    in_a_row(comm, 10_000).await
}

async fn a_vector_is_not_copied(comm: Comm) -> Result<()> {
    let (shuffle, data) = (comm.shuffle::<f64>(2).await?, vec![1.5; 1 << 16]);
    shuffle.insert(1 - comm.rank(), &data.as_ptr().addr().to_le_bytes(), data).await?;
    shuffle.finish().await?;
    let chunk = shuffle.extract(comm.rank()).await?.next().unwrap()?;
    assert_eq!(chunk.metadata, chunk.data.as_ptr().addr().to_le_bytes());
    Ok(())
}

async fn a_disk_error_reaches_every_rank(comm: Comm) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let options = ShuffleOptions::new(1).budget(1 << 16).spill_dir(directory.path());
    let shuffle = comm.shuffle::<u8>(options).await?;
    directory.close()?;
    comm.barrier().await?;
    let error = match comm.rank() {
        0 => shuffle.finish().await.and(shuffle.extract(0).await.map(drop)),
        _ => fill(&comm, &shuffle, 1, &[10_000; 1000]).await,
    };
    assert!(error.unwrap_err().to_string().contains("cannot spill to"));
    comm.barrier().await
}

async fn a_failure_ends_the_shuffle(comm: Comm) -> Result<()> {
    let shuffle = comm.shuffle::<u8>(2).await?;
    if comm.rank() == 3 {
        for rank in 0..3 {
            await_signal(&comm, rank).await?;
        }
        std::mem::forget(shuffle);
        panic_quietly();
    }
    signal(&comm, 3).await?;
    let error = match comm.rank() {
        0 => shuffle.finish().await.and(shuffle.extract(0).await.map(drop)).unwrap_err(),
        _ => loop {
            match shuffle.insert(0, &[], &[0; 100]).await {
                Ok(()) => pause(&comm, 1).await,
                Err(error) => break error,
            }
        },
    };
    assert!(matches!(error, Error::RankFailed { rank: 3, .. }), "{error}");
    assert_eq!(comm.acknowledge_failures().len(), 1);
    Ok(())
}

async fn dropping_or_forgetting_it_is_an_error_for_the_others(comm: Comm) -> Result<()> {
    let (dropped, forgotten) = (comm.shuffle::<u8>(2).await?, comm.shuffle::<u8>(2).await?);
    if comm.rank() == 2 {
        drop(dropped);
        std::mem::forget(forgotten);
        return Ok(());
    }
    let error = dropped.finish().await.and(dropped.extract(comm.rank()).await).unwrap_err().to_string();
    assert!(error.contains("rank 2 dropped a shuffle") || error.contains("rank 2 has finished"), "{error}");
    let error = forgotten.finish().await.and(forgotten.extract(comm.rank()).await).unwrap_err();
    assert!(error.to_string().contains("has finished"), "{error}");
    Ok(())
}

async fn revoking_the_communicator_ends_the_shuffle(comm: Comm) -> Result<()> {
    let shuffle = comm.shuffle::<u8>(2).await?;
    if comm.rank() == 1 {
        await_signal(&comm, 0).await?;
        comm.revoke();
    } else {
        shuffle.finish().await?;
        signal(&comm, 1).await?;
        assert!(shuffle.extract(0).await.unwrap_err().to_string().ends_with("rank 1 revoked it"));
    }
    Ok(())
}

async fn misuse_is_refused_and_loses_nothing(comm: Comm) -> Result<()> {
    let refused = |result: Result<()>, text: &str| assert!(result.unwrap_err().to_string().contains(text), "{text}");
    for (options, text) in [
        (ShuffleOptions::new(usize::MAX), "at most"),
        (ShuffleOptions::new(2).ownership(Ownership::Listed(vec![0])), "1 owners are listed for 2"),
        (ShuffleOptions::new(1).ownership(Ownership::Listed(vec![2])), "no rank 2"),
        (ShuffleOptions::new(1).spill_dir("/no/such/place"), "not a directory"),
    ] {
        refused(comm.shuffle::<u8>(options).await.map(drop), text);
    }
    let (shuffle, rank) = (comm.shuffle::<u32>(2).await?, comm.rank());
    refused(shuffle.insert(2, &[], &[1]).await, "no partition 2");
    refused(shuffle.insert(0, &vec![0; 2 << 20], &[1]).await, "metadata");
    refused(shuffle.extract(rank).await.map(drop), "call finish");
    drop(shuffle.insert(0, &[], &[99]));
    shuffle.insert(1 - rank, &[], &[7, 8]).await?;
    shuffle.finish().await?;
    refused(shuffle.insert(0, &[], &[1]).await, "after this rank finished");
    refused(shuffle.extract(1 - rank).await.map(drop), "belongs to rank");
    assert_eq!(shuffle.extract(rank).await?.concat()?, [7, 8]);
    refused(shuffle.extract(rank).await.map(drop), "already");
    Ok(())
}

async fn ranks_must_agree_on_ownership(comm: Comm) -> Result<()> {
    let result = comm.shuffle::<u8>(ShuffleOptions::new(1).ownership(Ownership::Listed(vec![comm.rank()]))).await;
    assert!(matches!(result, Err(Error::Mismatch { .. })), "{result:?}");
    Ok(())
}

async fn sparse_blocks_follow_the_lists(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = (Peer::Rank((rank + 1) % size), (rank + size - 1) % size);
    let outgoing = [(next, pattern(rank, 70_000)), (PROC_NULL, vec![1]), (next, vec![]), (rank.into(), vec![2])];
    let incoming = comm.sparse_alltoall(outgoing, [previous.into(), previous.into(), PROC_NULL, rank.into()]).await?;
    assert!(incoming == [pattern(previous, 70_000), vec![], vec![], vec![2]]);
    Ok(())
}

async fn sparse_lists_that_disagree_are_an_error(comm: Comm) -> Result<()> {
    let nothing = Vec::<(Rank, Vec<u8>)>::new;
    let error = comm.sparse_alltoall(nothing(), (comm.rank() == 1).then_some(0)).await.unwrap_err();
    assert!(error.to_string().contains("lists disagree"), "{error}");
    assert!(matches!(comm.sparse_alltoall(nothing(), [99]).await, Err(Error::InvalidRank { rank: 99, .. })));
    comm.barrier().await
}

/// Only two ranks have anything to exchange in each round.
async fn sparse_calls_on_one_id_keep_apart(comm: Comm) -> Result<()> {
    for round in 0..10_000 {
        let (from, to) = (round % 4, round / 4 % 4);
        if pattern(round * 4 + comm.rank(), 2) < vec![0, 100] {
            pause(&comm, 1).await;
        }
        let (outgoing, sources) =
            ((comm.rank() == from).then(|| (to, vec![round])), (comm.rank() == to).then_some(from));
        let incoming = comm.with_id(7).sparse_alltoall(outgoing, sources).await?;
        assert_eq!(incoming, Vec::from_iter(sources.map(|_| vec![round])));
    }
    Ok(())
}
