//! Grids, graphs and neighbourhood collectives.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwire::prelude::*;
use rankwire::{Error, Result, choose_dimensions};

use super::*;
use crate::case::cases;

cases![
    a_shift_is_null_off_the_edge { sizes: &[1, 4] },
    coordinates_are_row_major { sizes: &[12] },
    out_of_range_arguments_are_named { sizes: &[6] },
    sub_grids_keep_their_dimensions { sizes: &[12] },
    leftwards_arrives_as_from_the_right { sizes: &[1, 2, 3, 4, 6, 8, 9] },
    a_graphs_null_neighbours_keep_their_slots { sizes: &[1, 2, 5] },
    a_rank_that_only_sends_keeps_pace,
    bad_shapes_and_lists_are_refused { sizes: &[4] },
    blocks_of_different_lengths_are_a_mismatch,
];

async fn a_shift_is_null_off_the_edge(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let line = comm.cartesian([comm.size()], [false]).await?;
    let (left, right) = line.shift(0, 1);
    assert_eq!((left, right), (rank.checked_sub(1).into(), Some(rank + 1).filter(|&it| it < size).into()));
    assert_eq!((line.shift(0, -1), line.shift(0, isize::MIN)), ((right, left), (PROC_NULL, PROC_NULL)));
    let (edge, mut ghost) = ([rank as f64], [-1.0]);
    line.sendrecv(&edge, right, &mut ghost, left, A).await?;
    assert_eq!(ghost, [rank as f64 - 1.0]);
    let ring = comm.cartesian([0], [true]).await?;
    assert_eq!(ring.shift(0, 5), (((rank + 5 * size - 5) % size).into(), ((rank + 5) % size).into()));
    ring.barrier().await
}

async fn coordinates_are_row_major(comm: Comm) -> Result<()> {
    let (grid, rank) = (comm.cartesian([0, 0], [true, false]).await?, comm.rank());
    assert_eq!((grid.dimensions(), grid.periodic()), (&[4, 3][..], &[true, false][..]));
    assert_eq!((grid.coordinates(), grid.coordinates_of(7)?), (vec![rank / 3, rank % 3], vec![2, 1]));
    assert_eq!((grid.rank_at([-1, 2])?, grid.rank_at([0, 3])?), (Peer::Rank(11), PROC_NULL));
    Ok(())
}

async fn out_of_range_arguments_are_named(comm: Comm) -> Result<()> {
    let grid = comm.cartesian([3, 2], [true, false]).await?;
    for dimension in [2, usize::MAX].into_iter().filter(|_| comm.rank() == 0) {
        let panic = catch_unwind(AssertUnwindSafe(|| grid.shift(dimension, 1))).unwrap_err();
        let expected = format!("there is no dimension {dimension} in the grid [3, 2]; pass one in 0..2");
        assert_eq!(panic.downcast_ref(), Some(&expected));
    }
    for (error, argument) in [
        (grid.rank_at([0]).unwrap_err(), "1 coordinates"),
        (grid.rank_at([0; 3]).unwrap_err(), "3 coordinates"),
        (grid.sub_grid([true; 3]).await.unwrap_err(), "3 keep flags"),
        (comm.cartesian([3, 2], [true]).await.unwrap_err(), "1 periodic flags"),
    ] {
        assert_eq!(error.to_string(), format!("{argument} for the grid [3, 2]; pass 2, one for each dimension"));
    }
    assert!(matches!(grid.coordinates_of(6), Err(Error::InvalidRank { rank: 6, size: 6 })));
    assert_eq!((grid.rank_at([isize::MIN, 0])?, grid.rank_at([0, isize::MAX])?), (Peer::Rank(2), PROC_NULL));
    grid.barrier().await
}

async fn sub_grids_keep_their_dimensions(comm: Comm) -> Result<()> {
    let grid = comm.cartesian([2, 3, 2], [true, true, false]).await?;
    let [x, y, z] = grid.coordinates()[..] else { unreachable!() };
    let plane = grid.sub_grid([true, false, true]).await?;
    assert_eq!(
        (plane.dimensions(), plane.periodic(), plane.coordinates()),
        (&[2, 2][..], &[true, false][..], vec![x, z])
    );
    assert_eq!(plane.allreduce(vec![y, comm.rank()], Sum).await?, [4 * y, 14 + 8 * y]);
    let point = plane.sub_grid([false, false]).await?;
    assert_eq!((point.size(), point.sources()), (1, &[][..]));
    point.neighbour_allgather(&[1u8], &mut []).await
}

/// The shapes include periodic dimensions of sizes 1 and 2, where both neighbours are one rank.
async fn leftwards_arrives_as_from_the_right(comm: Comm) -> Result<()> {
    let block = |rank: Rank, slot: usize, len| pattern(rank * 8 + slot, len);
    for periodic in [[true; 3], [false; 3], [true, false, true]] {
        let grid = comm.cartesian(choose_dimensions(comm.size(), [0; 3])?, periodic).await?;
        for len in [0, 3, 70_000] {
            let expected = |slot_there: fn(usize) -> usize, null: Vec<u8>| {
                let from = |(slot, peer): (usize, &Peer)| peer.rank().map(|rank| block(rank, slot_there(slot), len));
                grid.sources().iter().enumerate().map(|it| from(it).unwrap_or(null.clone())).collect::<Vec<_>>()
            };
            let blocks: Vec<_> = (0..6).map(|slot| block(comm.rank(), slot, len)).collect();
            let mut slots = vec![9; 6 * len];
            grid.neighbour_alltoall(&blocks.concat(), &mut slots).await?;
            assert!(slots == expected(|slot| slot ^ 1, vec![9; len]).concat());
            grid.neighbour_allgather(&blocks[0], &mut slots).await?;
            assert!(slots == expected(|_| 0, vec![9; len]).concat());
            assert!(grid.neighbour_alltoallv(blocks).await? == expected(|slot| slot ^ 1, vec![]));
        }
    }
    Ok(())
}

async fn a_graphs_null_neighbours_keep_their_slots(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let graph = comm.graph([Some(previous), None, Some(previous)], [None, Some(next), Some(next), None]).await?;
    assert_eq!(graph.destinations(), [PROC_NULL, next.into(), next.into(), PROC_NULL]);
    for _ in 0..20 {
        let mut slots = [99; 3];
        graph.neighbour_alltoall(&[0, 10 + rank, 20 + rank, 0], &mut slots).await?;
        assert_eq!(slots, [10 + previous, 99, 20 + previous]);
        graph.neighbour_allgather(&[rank], &mut slots).await?;
        assert_eq!(slots, [previous, 99, previous]);
        let blocks = graph.neighbour_alltoallv(vec![vec![0], vec![1; rank], vec![2], vec![0]]).await?;
        assert_eq!(blocks, [vec![1; previous], vec![], vec![2]]);
    }
    Ok(())
}

async fn a_rank_that_only_sends_keeps_pace(comm: Comm) -> Result<()> {
    let rank = comm.rank();
    let graph = comm.graph((rank == 1).then_some(0), (rank == 0).then_some(1)).await?;
    if rank == 1 {
        pause(&comm, 20).await;
        assert_eq!(comm.try_probe(0, SIGNAL)?, None);
    }
    for round in 0..100 {
        let mut slots = vec![0; rank];
        graph.neighbour_allgather(&[round], &mut slots).await?;
        assert_eq!(slots, vec![round; rank]);
    }
    if rank == 0 { signal(&comm, 1).await } else { await_signal(&comm, 0).await }
}

async fn bad_shapes_and_lists_are_refused(comm: Comm) -> Result<()> {
    assert!(comm.cartesian([3], [false]).await.unwrap_err().to_string().contains("exactly 4 ranks"));
    assert!(comm.cartesian([2, 2], [false]).await.unwrap_err().to_string().contains("1 periodic flags"));
    assert!(matches!(comm.graph([4], [0]).await, Err(Error::InvalidRank { rank: 4, size: 4 })));
    assert!(comm.graph([1], [0]).await.unwrap_err().to_string().contains("lists disagree"));
    let ring = comm.cartesian([4], [true]).await?;
    assert!(ring.neighbour_alltoall(&[1u8; 3], &mut [0; 2]).await.unwrap_err().to_string().contains("equal slots"));
    assert!(ring.neighbour_alltoallv(vec![vec![1u8]]).await.is_err() && ring.sub_grid([]).await.is_err());
    ring.barrier().await?;
    let result = comm.cartesian([4], [comm.rank() == 2]).await;
    assert!(matches!(result, Err(Error::Mismatch { .. })), "{result:?}");
    // A rank that left now could be heard of before the mismatch.
    ring.barrier().await
}

async fn blocks_of_different_lengths_are_a_mismatch(comm: Comm) -> Result<()> {
    let (ring, len) = (comm.cartesian([2], [true]).await?, comm.rank() + 1);
    let result = ring.neighbour_allgather(&vec![0u8; len], &mut vec![0; 2 * len]).await;
    assert!(matches!(result, Err(Error::Mismatch { .. })), "{result:?}");
    Ok(())
}
