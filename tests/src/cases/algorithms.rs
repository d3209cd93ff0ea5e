//! Every collective under each algorithm that can run it, against the same serial reference as with the default ones.

use rankwire::prelude::*;
use rankwire::selection::{Algorithm, Collective, force_algorithm, get_algorithm};
use rankwire::{Rank, Result};

use super::collective_results::{check_movements, check_order_and_rounding};
use crate::Need::RealTime;
use crate::case::cases;

cases![
    short_inputs_under_each_algorithm { sizes: &[2, 7] },
    segmented_inputs_under_each_algorithm { sizes: &[2, 7], needs: &[RealTime] },
    chunked_inputs_under_each_algorithm { sizes: &[5], needs: &[RealTime] },
    subcommunicators_in_any_order { sizes: &[7], needs: &[RealTime] },
];

const REDUCTIONS: &[Collective] = &[Collective::AllreduceOwned, Collective::Reduce, Collective::Scan];
const MOVEMENTS: &[Collective] = &[
    Collective::Broadcast,
    Collective::Gather,
    Collective::Allgather,
    Collective::AlltoallOwned,
    Collective::Alltoallv,
];

/// Runs the reductions on `vector_len` elements, and the other collectives on blocks of about `block_len`.
async fn check_algorithms(comm: &Comm, algorithms: &[Algorithm], vector_len: usize, block_len: usize) -> Result<()> {
    for &algorithm in algorithms {
        force_algorithm(comm, Some(algorithm));
        let [runs_reductions, runs_movements] = [REDUCTIONS, MOVEMENTS]
            .map(|collectives| collectives.iter().any(|&collective| get_algorithm(comm, collective, 4) == algorithm));
        let is_restricted = matches!(algorithm, Algorithm::LinearSendRecv | Algorithm::SharedMemory);
        assert!(runs_reductions || runs_movements || is_restricted, "forcing {algorithm:?} has no effect");
        if runs_reductions {
            check_order_and_rounding(comm, vector_len).await?;
            comm.barrier().await?;
        }
        if runs_movements {
            check_movements(comm, block_len).await?;
        }
    }
    force_algorithm(comm, None);
    Ok(())
}

async fn short_inputs_under_each_algorithm(comm: Comm) -> Result<()> {
    check_algorithms(&comm, Algorithm::ALL, 0, 0).await?;
    check_algorithms(&comm, Algorithm::ALL, comm.size() + 2, 3).await
}

/// A vector, and the blocks together, take more than one segment.
async fn segmented_inputs_under_each_algorithm(comm: Comm) -> Result<()> {
    check_algorithms(&comm, Algorithm::ALL, 8_209, 8_300 / comm.size()).await
}

/// The data takes more segments than a window holds, and a vector more than one chunk of halving.
async fn chunked_inputs_under_each_algorithm(comm: Comm) -> Result<()> {
    use Algorithm::*;

    let len = 41_001;
    check_algorithms(&comm, &[Linear, Ring, Pairwise], 0, len).await?;
    let broadcast_block_len = len / comm.size();
    let pipelines = [BinomialTreeSegmented, ChainPipeline, BinaryTreePipeline, RecursiveDoubling, HierarchicalShort];
    check_algorithms(&comm, &pipelines, len, broadcast_block_len).await?;
    check_algorithms(&comm, &[RecursiveHalving, HierarchicalLong], 140_001, broadcast_block_len).await
}

/// The members of a host are not consecutive, or are not whole subtrees, or are all in one process.
async fn subcommunicators_in_any_order(comm: Comm) -> Result<()> {
    let rank = comm.rank();
    let scrambled = (rank as u32 + 1).wrapping_mul(0x9e37_79b9) as Rank;
    let rotated = (rank + 1) % comm.size();
    for (colour, key) in [(0, scrambled), (0, rank % 3), (0, rotated), (rank % 2, comm.size() - rank), (rank / 2, 0)] {
        let part = comm.split(colour, key as i64).await?.expect("every rank gives a colour");
        check_algorithms(&part, &[Algorithm::HierarchicalShort], 3, 2).await?;
        check_algorithms(&part, &[Algorithm::HierarchicalLong], 4_099, 2).await?;
        check_order_and_rounding(&part, 1_500).await?;
        check_movements(&part, 8_300 / part.size()).await?;
    }
    Ok(())
}
