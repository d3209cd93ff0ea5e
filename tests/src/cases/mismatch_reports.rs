//! What a mismatch says, and that one is found even if no rank waits.

use rankwire::prelude::*;
use rankwire::{Error, Group, Result};

use crate::case::cases;

cases![
    a_mismatch_names_the_argument_and_both_values,
    a_mismatch_names_the_first_call_that_differed,
    ranks_that_are_all_the_root_do_not_all_succeed { sizes: &[2, 3, 7] },
];

/// Rank 0 and rank 1 have made calls on `comm` that disagree. Both must get the error with this text.
async fn assert_detail<T>(comm: &Comm, first: Result<T>, expected: &str) {
    let error = match first {
        Ok(_) => comm.barrier().await.unwrap_err(),
        Err(error) => error,
    };
    assert!(matches!(error, Error::Mismatch { first: 0, second: 1, .. }), "{error}");
    assert_eq!(error.to_string(), format!("ranks 0 and 1 disagree on {expected}"));
}

async fn a_mismatch_names_the_argument_and_both_values(world: Comm) -> Result<()> {
    let (rank, is_first) = (world.rank(), world.rank() == 0);
    let describe = |argument, first, second| {
        format!("the {argument}, collective number 0: rank 0 gave {first} and rank 1 gave {second}")
    };

    let comm = world.duplicate().await?;
    let result = if is_first { comm.barrier().await } else { comm.broadcast(&mut [0u8], 0).await };
    assert_detail(&comm, result, "collective number 0: rank 0 called barrier and rank 1 called broadcast").await;

    let comm = world.duplicate().await?;
    let result = comm.allreduce(vec![0u8; 3 + 100_000 * rank], Sum).await;
    assert_detail(&comm, result, &describe("length of allreduce", "3", "100003")).await;

    let comm = world.duplicate().await?;
    let result = if is_first { comm.scan(&mut [0u32], Sum).await } else { comm.scan(&mut [0f32], Sum).await };
    assert_detail(&comm, result, &describe("element type of scan", "u32", "f32")).await;

    let comm = world.duplicate().await?;
    let result = if is_first { comm.allreduce(vec![0], Max).await } else { comm.allreduce(vec![0], i32::min).await };
    assert_detail(&comm, result, &describe("operator of allreduce", "Max", "min")).await;

    let comm = world.duplicate().await?;
    let result = comm.broadcast(&mut [0u8], 1 - rank).await;
    assert_detail(&comm, result, &describe("root of broadcast", "1", "0")).await;

    let (comm, counts) = (world.duplicate().await?, [[1, 2], [2, 1]][rank]);
    let result = comm.allgatherv_into(&[0u8], &mut [0; 3], &counts).await;
    assert_detail(&comm, result, &describe("counts of allgatherv_into", "[1, 2]", "[2, 1]")).await;

    let comm = world.duplicate().await?;
    let result = comm.with_id(9).allreduce(vec![0u8; 1 + rank], Sum).await;
    assert_detail(&comm, result, "the length of allreduce, the collective with id 9: rank 0 gave 1 and rank 1 gave 2")
        .await;

    let comm = world.duplicate().await?;
    let result = comm.gatherv_into(&[0u8; 2], &mut [0; 7], &[2, 5], 0).await;
    let expected = "the length of a block in gatherv_into: rank 1 sent 2 elements where rank 0 expected 5";
    assert_detail(&comm, result, expected).await;

    let comm = world.duplicate().await?;
    let result = comm.subset(Group::new([rank, 1 - rank])?).await;
    assert_detail(&comm, result, "the group of subset: rank 0 gave [0, 1] and its member 1 gave [1, 0]").await;
    world.barrier().await
}

async fn a_mismatch_names_the_first_call_that_differed(world: Comm) -> Result<()> {
    let comm = world.duplicate().await?;
    let calls = async {
        for number in 0..100 {
            comm.broadcast(&mut vec![0u8; if number == 7 { 1 + comm.rank() } else { 1 }], PROC_NULL).await?;
        }
        Ok(())
    };
    let expected = "the length of broadcast, collective number 7: rank 0 gave 1 and rank 1 gave 2";
    assert_detail(&comm, calls.await, expected).await;
    world.barrier().await
}

/// The check that a rank's end makes is made here early, on a communicator that is dropped and on one that is not.
async fn ranks_that_are_all_the_root_do_not_all_succeed(world: Comm) -> Result<()> {
    for is_dropped in [true, false] {
        let comm = world.duplicate().await?;
        let called = comm.broadcast(&mut [comm.rank()], comm.rank()).await;
        let _kept = (!is_dropped).then_some(comm);
        let checked = world.endpoint().check_last_collectives().await;
        let error_count = usize::from(matches!(called.and(checked), Err(Error::Mismatch { .. })));
        let error_count = world.allreduce(vec![error_count], Sum).await?[0];
        // A slower rank's last calls may have arrived only now.
        let _ = world.endpoint().check_last_collectives().await;
        assert!(error_count > 0);
    }
    Ok(())
}
