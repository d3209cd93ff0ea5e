//! The rules that are checked for each collective in turn: mismatches, null roots, ids and running ahead.

use futures::FutureExt;
use futures::future::try_join_all;
use rankwire::prelude::*;
use rankwire::{Error, Result};

use super::*;
use crate::Need::{OneProcess, RealTime};
use crate::case::cases;

cases![
    any_two_collectives_mismatch { sizes: &[2, 3, 6], needs: &[RealTime] },
    each_collective_finds_a_rank_that_disagrees { sizes: &[2, 5, 17], needs: &[RealTime] },
    a_null_root_changes_nothing_and_keeps_its_place { sizes: &[1, 3] },
    every_collective_runs_at_once_by_id { sizes: &[2, 5] },
    a_rank_that_only_sends_cannot_run_far_ahead { needs: &[RealTime] },
    counts_that_differ_by_a_little_mismatch { needs: &[RealTime] },
    one_long_block_cannot_run_far_ahead { sizes: &[2, 3], needs: &[RealTime] },
    bad_shapes_are_refused { sizes: &[3] },
    owned_blocks_move_without_a_copy { sizes: &[3], needs: &[OneProcess] },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    // With a root and lengths of their own.
    BroadcastVec,
    BroadcastValue,
    ReduceValue,
    GatherValue,
    Gatherv,
    Scatterv,
    // With a root and one length.
    GathervInto,
    ScattervInto,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    // With one length.
    Scan,
    ExclusiveScan,
    Allreduce,
    AllreduceInPlace,
    ReduceScatter,
    ReduceScatterv,
    Allgather,
    AllgathervInto,
    AlltoallvInto,
    Alltoall,
    // With neither.
    Allgatherv,
    Alltoallv,
    Barrier,
}

use Kind::*;

#[rustfmt::skip]
const KINDS: [Kind; 25] = [
    BroadcastVec, BroadcastValue, ReduceValue, GatherValue, Gatherv, Scatterv, GathervInto, ScattervInto, Broadcast,
    Reduce, Gather, Scatter, Scan, ExclusiveScan, Allreduce, AllreduceInPlace, ReduceScatter, ReduceScatterv, Allgather,
    AllgathervInto, AlltoallvInto, Alltoall, Allgatherv, Alltoallv, Barrier,
];

#[derive(Clone, Copy, Debug)]
struct Call {
    kind: Kind,
    len: usize,
    root: Peer,
}

impl Call {
    fn new(kind: Kind, len: usize) -> Call {
        Call { kind, len, root: Peer::Rank(0) }
    }

    /// Makes the call, and returns every argument and result.
    async fn make(self, comm: &Comm, id: Option<i32>) -> Result<Vec<Vec<u32>>> {
        let (Call { kind, len, root }, size, seed) = (self, comm.size(), comm.rank() as u32 + 1);
        let (mut mine, mut all, mut blocks) = (vec![seed; len], vec![seed; len * size], vec![vec![seed; len]; size]);
        let counts = vec![len; size];
        macro_rules! make {
            ($on:expr) => {
                match kind {
                    BroadcastVec => $on.broadcast_vec(&mut mine, root).await?,
                    BroadcastValue => $on.broadcast_value(&mut mine, root).await?,
                    ReduceValue => blocks.extend($on.reduce_value(mine.clone(), Vec::max, root).await?),
                    GatherValue => blocks.extend($on.gather_value(mine.clone(), root).await?),
                    Gatherv => blocks.extend($on.gatherv(&mut mine, root).await?),
                    Scatterv => mine.extend($on.scatterv(&mut blocks, root).await?),
                    GathervInto => $on.gatherv_into(&mine, &mut all, &counts, root).await?,
                    ScattervInto => $on.scatterv_into(&all, &counts, &mut mine, root).await?,
                    AllgathervInto => $on.allgatherv_into(&mine, &mut all, &counts).await?,
                    AlltoallvInto => $on.alltoallv_into(&all.clone(), &counts, &mut all, &counts).await?,
                    Broadcast => $on.broadcast(&mut mine, root).await?,
                    Reduce => $on.reduce(&mut mine, Sum, root).await?,
                    Gather => $on.gather(&mine, &mut all, root).await?,
                    Scatter => $on.scatter(&all, &mut mine, root).await?,
                    Scan => $on.scan(&mut mine, Sum).await?,
                    ExclusiveScan => $on.exclusive_scan(&mut mine, Sum, 0).await?,
                    Allreduce => mine = $on.allreduce(mine, Sum).await?,
                    AllreduceInPlace => $on.allreduce_in_place(&mut mine, Sum).await?,
                    ReduceScatter => all = $on.reduce_scatter(&mut all, Sum).await?.to_vec(),
                    ReduceScatterv => all = $on.reduce_scatterv(&mut all, &counts, Sum).await?.to_vec(),
                    Allgather => $on.allgather(&mine, &mut all).await?,
                    Alltoall => all = $on.alltoall(all).await?,
                    Allgatherv => blocks = $on.allgatherv(mine.clone()).await?,
                    Alltoallv => blocks = $on.alltoallv(blocks).await?,
                    Barrier => $on.barrier().await?,
                }
            };
        }
        match id {
            Some(id) => make!(comm.with_id(id)),
            None => make!(comm),
        }
        blocks.extend([mine, all]);
        Ok(blocks)
    }
}

/// `odd` makes one call and the others another, on a communicator of their own. Every third time they give an id.
async fn expect_mismatch(world: &Comm, name: &mut u64, odd: Rank, calls: [Call; 2]) -> Result<()> {
    *name += 1;
    let (comm, id) = (world.derive(world.group().clone(), *name, false)?, name.is_multiple_of(3).then_some(4));
    let result = match calls[usize::from(comm.rank() == odd)].make(&comm, id).await {
        // The rank that finds it out may have sent its part of the first barrier already.
        Ok(_) => comm.barrier().await.and(comm.barrier().await),
        Err(error) => Err(error),
    };
    assert!(matches!(result, Err(Error::Mismatch { .. })), "{calls:?} with rank {odd} and id {id:?} gave {result:?}");
    Ok(())
}

async fn any_two_collectives_mismatch(comm: Comm) -> Result<()> {
    let mut name = 1 << 32;
    for (usual, other) in KINDS.into_iter().flat_map(|usual| KINDS.map(|other| (usual, other))) {
        for len in [1, 5000].into_iter().filter(|_| usual != other) {
            let odd = (name / 2) as usize % comm.size();
            expect_mismatch(&comm, &mut name, odd, [Call::new(usual, len), Call::new(other, len)]).await?;
        }
    }
    comm.barrier().await
}

async fn each_collective_finds_a_rank_that_disagrees(comm: Comm) -> Result<()> {
    let (mut name, last) = (1 << 32, comm.size() - 1);
    for (kind, odd) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, last)]) {
        let call = Call::new(kind, 1);
        // 8,192 elements are one whole piece.
        let lens = [[1, 0], [1, 9000], [9000, 1], [8192, 16_384], [16_384, 8192]];
        for lens in lens.into_iter().filter(|_| (GathervInto..=Alltoall).contains(&kind)) {
            expect_mismatch(&comm, &mut name, odd, lens.map(|len| Call { len, ..call })).await?;
        }
        let (first, last) = (Peer::Rank(0), Peer::Rank(last));
        for roots in [[first, last], [last, first], [first, PROC_NULL], [PROC_NULL, last]] {
            if kind <= Scatter {
                expect_mismatch(&comm, &mut name, odd, roots.map(|root| Call { root, ..call })).await?;
            }
        }
    }
    comm.barrier().await
}

async fn a_null_root_changes_nothing_and_keeps_its_place(comm: Comm) -> Result<()> {
    let untouched = Call::new(Barrier, 3).make(&comm, None).await?;
    // Rank 0 makes all its calls before any other rank makes one.
    if comm.rank() > 0 {
        await_signal(&comm, 0).await?;
    }
    for kind in KINDS.into_iter().filter(|&kind| kind <= Scatter) {
        for id in [None, Some(7)] {
            let mut call = Box::pin(Call { kind, len: 3, root: PROC_NULL }.make(&comm, id));
            // An operation may give the executor a turn, but not two running.
            let result = (&mut call).now_or_never().or_else(|| call.now_or_never());
            assert_eq!(result.expect("a call with a null root had to wait")?, untouched, "{kind:?}");
        }
    }
    for to in (1..comm.size()).filter(|_| comm.rank() == 0) {
        signal(&comm, to).await?;
    }
    assert_eq!(comm.allreduce(vec![1], Sum).await?, [comm.size()]);
    if comm.size() > 1 {
        let calls = [Call::new(Barrier, 0), Call { kind: Gather, len: 0, root: PROC_NULL }];
        expect_mismatch(&comm, &mut (1 << 32), 1, calls).await?;
    }
    comm.barrier().await
}

async fn every_collective_runs_at_once_by_id(comm: Comm) -> Result<()> {
    let calls = KINDS.into_iter().flat_map(|kind| [2, 9000].map(|len| Call { kind, len, root: Peer::Rank(1) }));
    let mut expected = Vec::new();
    for (id, call) in calls.enumerate() {
        expected.push((id as i32, call, call.make(&comm, None).await?));
    }
    expected.rotate_left(7 * comm.rank());
    for _reuse in 0..2 {
        let found = try_join_all(expected.iter().map(|(id, call, _)| call.make(&comm, Some(*id)))).await?;
        found.iter().zip(&expected).for_each(|(found, (_, call, expected))| assert!(found == expected, "{call:?}"));
    }
    Ok(())
}

async fn a_rank_that_only_sends_cannot_run_far_ahead(comm: Comm) -> Result<()> {
    for kind in KINDS.into_iter().filter(|&kind| kind <= ExclusiveScan) {
        let sender = usize::from(matches!(kind, Gatherv | GathervInto | Reduce | Gather));
        for (len, calls, id) in [(1, 1100, None), (20_000, 120, None), (1, 2, Some(1))] {
            if comm.rank() != sender {
                pause(&comm, 3).await;
                assert_eq!(comm.try_probe(sender, SIGNAL)?, None, "{calls} calls of {kind:?} ran ahead");
            }
            for _ in 0..calls {
                Call::new(kind, len).make(&comm, id).await?;
            }
            if comm.rank() == sender { signal(&comm, 1 - sender).await? } else { await_signal(&comm, sender).await? }
        }
    }
    Ok(())
}

async fn counts_that_differ_by_a_little_mismatch(comm: Comm) -> Result<()> {
    let mut name = 1 << 32;
    for (kind, pieces) in [GathervInto, ScattervInto, AlltoallvInto]
        .into_iter()
        .flat_map(|kind| [1, 4, 5, 16].map(|pieces| (kind, pieces)))
    {
        for odd in [0, 1] {
            expect_mismatch(&comm, &mut name, odd, [0, 1].map(|more| Call::new(kind, 8192 * pieces + more))).await?;
        }
    }
    comm.barrier().await
}

/// Only rank 0 has anything to send, in 600 pieces, and rank 1 is late.
async fn one_long_block_cannot_run_far_ahead(comm: Comm) -> Result<()> {
    const LEN: usize = 600 << 15;
    let (rank, size) = (comm.rank(), comm.size());
    let only = |owner, len| (0..size).map(|rank| if rank == owner { len } else { 0 }).collect::<Vec<_>>();
    let (data, mut all) = (pattern(0, LEN), vec![0; LEN]);
    let (sent, received) = (if rank == 0 { LEN } else { 0 }, if rank == 1 { LEN } else { 0 });
    pause(&comm, 20 * u64::from(rank == 1)).await;
    comm.allgatherv_into(&data[..sent], &mut all, &only(0, LEN)).await?;
    assert!(all == data);
    all.fill(0);
    pause(&comm, 20 * u64::from(rank == 1)).await;
    comm.alltoallv_into(&data[..sent], &only(1, sent), &mut all[..received], &only(0, received)).await?;
    assert!(all[..received] == data[..received]);
    assert!(comm.statistics().peak_queue_depth < 100, "{:?}", comm.statistics());
    Ok(())
}

async fn bad_shapes_are_refused(comm: Comm) -> Result<()> {
    let results = [
        comm.allgather(&[1u8], &mut [0; 4]).await,
        comm.alltoall(vec![1u8; 4]).await.map(drop),
        comm.alltoallv(vec![vec![1u8]; 2]).await.map(drop),
        comm.reduce_scatter(&mut [1u8; 4], Sum).await.map(drop),
        comm.reduce_scatterv(&mut [1u8; 4], &[2, 2], Sum).await.map(drop),
        comm.reduce_scatterv(&mut [1u8; 4], &[5, usize::MAX, 0], Sum).await.map(drop),
        comm.allgatherv_into(&[1u8], &mut [0; 4], &[1, 1, 1]).await,
        comm.allgatherv_into(&[1u8], &mut [0; 6], &[2, 2, 2]).await,
        comm.alltoallv_into(&[1u8; 3], &[], &mut [0; 3], &[1, 1, 1]).await,
        comm.alltoallv_into(&[1u8; 3], &[1, 1, 1], &mut [0; 6], &[2, 2, 2]).await,
    ];
    assert!(results.iter().all(|result| matches!(result, Err(Error::InvalidArgument(_)))), "{results:?}");
    let mut kept = vec![1u8];
    assert!(matches!(comm.gatherv(&mut kept, 3).await, Err(Error::InvalidRank { rank: 3, size: 3 })));
    assert_eq!(comm.allreduce(kept, Sum).await?, [3]);

    // Only the root can see that its buffer is too short, and the others must not wait for it.
    let result = comm.scatter(&[1u8; 2], &mut [0], 1).await;
    assert_eq!(matches!(result, Err(Error::InvalidArgument(_))), comm.rank() == 1);
    super::collective_rules::assert_mismatch(&comm, Ok(())).await
}

async fn owned_blocks_move_without_a_copy(comm: Comm) -> Result<()> {
    let marked = || {
        let mut block = vec![0; 10];
        block[0] = block.as_ptr().addr();
        block
    };
    let mut blocks = comm.alltoallv((0..comm.size()).map(|_| marked()).collect()).await?;
    let mut gathered = comm.gatherv(&mut blocks[0], 1).await?;
    blocks[0] = comm.scatterv(&mut gathered, 1).await?;
    assert!(blocks.iter().all(|block| block[0] == block.as_ptr().addr()));
    Ok(())
}
