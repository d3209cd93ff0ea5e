//! Between hosts, a collective sends no more than one leader for each host would. Counted in the simulator.

use rankwire::prelude::*;
use rankwire::selection::{Algorithm, force_algorithm};
use rankwire::sim::Simulation;
use rankwire::{Result, Topology};

/// A message that is too long for one frame is announced by another, with its length.
const ANNOUNCEMENT_BYTES: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Call {
    Barrier,
    Allreduce,
    Reduce,
    Broadcast,
    Allgather,
    Alltoall,
}

/// Runs `call` on vectors or blocks of `len` bytes, and checks the result.
async fn run_call(comm: &Comm, call: Call, len: usize) -> Result<()> {
    // No host has the root as its first rank.
    let (rank, size, root) = (comm.rank(), comm.size(), comm.size() / 2 + 1);
    let (mut values, total) = (vec![rank as u8; len], (size * (size - 1) / 2) as u8);
    let list_ranks = || (0..size * len).map(|index| (index / len) as u8);
    let is_correct = match call {
        Call::Barrier => comm.barrier().await.map(|()| true)?,
        Call::Allreduce => comm.allreduce(values, Sum).await? == vec![total; len],
        Call::Reduce => {
            comm.reduce(&mut values, Sum, root).await.map(|()| rank != root || values == vec![total; len])?
        }
        Call::Broadcast => comm.broadcast(&mut values, root).await.map(|()| values == vec![root as u8; len])?,
        Call::Allgather => {
            let mut all = vec![0; size * len];
            comm.allgather(&values, &mut all).await.map(|()| all.into_iter().eq(list_ranks()))?
        }
        Call::Alltoall => comm.alltoall(values.repeat(size)).await?.into_iter().eq(list_ranks()),
    };
    assert!(is_correct, "{call:?} of {len} bytes gave rank {rank} a wrong result");
    Ok(())
}

/// The frames that `call` sends between hosts, and their bytes.
///
/// Ranks that end on a one-way collective exchange their last calls, so a barrier follows, whose traffic is subtracted.
fn count_traffic(topology: &Topology, call: Call, len: usize, algorithm: Option<Algorithm>) -> (usize, usize) {
    let [with_call, without_call] = [true, false].map(|makes_call| {
        let report = Simulation::new(topology.rank_count()).topology(topology.clone()).run(1, |comm| async move {
            force_algorithm(&comm, algorithm);
            if makes_call {
                run_call(&comm, call, len).await?;
            }
            comm.barrier().await
        });
        let traffic = (report.inter_host_messages as usize, report.inter_host_bytes as usize);
        report.results().unwrap();
        traffic
    });
    (with_call.0 - without_call.0, with_call.1 - without_call.1)
}

#[test]
fn sixty_four_hosts_of_sixty_four_ranks_send_what_their_leaders_would() {
    let (topology, doubling_count, tree_count) = (Topology::uniform(64, 4, 16, 64), 64 * 6, 63);
    assert_eq!(count_traffic(&topology, Call::Allreduce, 8, None), (doubling_count, doubling_count * 8));
    assert_eq!(count_traffic(&topology, Call::Broadcast, 8, None), (tree_count, tree_count * 8));
    let (frame_count, bytes) = count_traffic(&topology, Call::Allgather, 1, None);
    assert!(frame_count <= 2 * doubling_count, "{frame_count} frames");
    assert!(bytes <= 64 * 63 * 64 + doubling_count * ANNOUNCEMENT_BYTES, "{bytes} bytes");
}

/// With 3 ranks on a host, the edges of the flat tree cross between hosts at every level.
#[test]
fn hosts_that_are_not_subtrees_still_send_one_message_for_each_step() {
    let topology = Topology::uniform(8, 1, 3, 3);
    let expected_counts = [
        (Call::Barrier, 8 * 3, Algorithm::RecursiveDoubling),
        (Call::Allreduce, 8 * 3, Algorithm::RecursiveDoubling),
        (Call::Allgather, 8 * 3, Algorithm::RecursiveDoubling),
        (Call::Reduce, 7, Algorithm::BinomialTree),
        (Call::Broadcast, 7, Algorithm::BinomialTree),
        (Call::Alltoall, 8 * 7, Algorithm::Bruck),
    ];
    for (call, expected_count, flat_algorithm) in expected_counts {
        assert_eq!(count_traffic(&topology, call, 4, None).0, expected_count, "{call:?}");
        let (flat_count, _) = count_traffic(&topology, call, 4, Some(flat_algorithm));
        assert!(flat_count > expected_count, "{call:?} by {flat_algorithm:?} took {flat_count} messages");
    }
}

#[test]
fn long_data_enters_each_host_once() {
    let (topology, len) = (Topology::uniform(8, 2, 4, 8), 200_000);
    // Halving and then doubling each move 7/8 of the vector for each host.
    let expected_bytes =
        [(Call::Allreduce, len, 2 * 7 * len), (Call::Broadcast, len, 7 * len), (Call::Allgather, len / 64, 7 * len)];
    for (call, len, expected) in expected_bytes {
        let (frame_count, bytes) = count_traffic(&topology, call, len, None);
        assert!(
            bytes <= expected + frame_count * ANNOUNCEMENT_BYTES,
            "{call:?}: {bytes} bytes in {frame_count} frames"
        );
    }
}
