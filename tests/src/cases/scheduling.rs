//! Ranks that poll, block or compute without yielding, beside others that may share their thread.

use std::time::{Duration, Instant};

use rankwire::Result;
use rankwire::prelude::*;

use super::*;
use crate::Need::{Blocking, OneProcess};
use crate::case::cases;

/// At this size ranks 0 and 1 share a thread on any machine of up to 256 CPUs.
const LARGE_SIZE: usize = 257;
/// Reached only if a rank is starved.
const TIMEOUT: Duration = Duration::from_secs(120);

cases![
    a_try_probe_loop_does_not_starve_its_sender { sizes: &[2, 7], needs: &[Blocking] },
    a_try_recv_loop_does_not_starve_its_sender { sizes: &[2, 7], needs: &[Blocking] },
    every_rank_blocks_in_wait { sizes: &[2, 7], needs: &[Blocking] },
    other_ranks_go_on_while_one_computes { sizes: &[2, 7], needs: &[Blocking] },
    a_try_probe_loop_does_not_starve_its_sender { sizes: &[LARGE_SIZE], needs: &[OneProcess, Blocking] },
    a_try_recv_loop_does_not_starve_its_sender { sizes: &[LARGE_SIZE], needs: &[OneProcess, Blocking] },
    every_rank_blocks_in_wait { sizes: &[LARGE_SIZE], needs: &[OneProcess, Blocking] },
    other_ranks_go_on_while_one_computes { sizes: &[LARGE_SIZE], needs: &[OneProcess, Blocking] },
    every_rank_has_the_same_topology { sizes: &[2, 7] },
];

/// Repeats `attempt` without yielding until it returns true.
fn poll_until(mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !attempt()? {
        assert!(start.elapsed() < TIMEOUT, "rank 1 made no progress while rank 0 kept its thread");
    }
    Ok(())
}

/// Rank 0 calls `attempt` until the message that rank 1 sends only after rank 0's last `await` has arrived.
async fn poll_for_reply(comm: &Comm, attempt: impl FnMut() -> Result<bool>) -> Result<()> {
    match comm.rank() {
        0 => signal(comm, 1).await.and_then(|()| poll_until(attempt))?,
        1 => {
            await_signal(comm, 0).await?;
            comm.send(&[7u8], 0, A).await?;
        }
        _ => {}
    }
    comm.barrier().await
}

async fn a_try_probe_loop_does_not_starve_its_sender(comm: Comm) -> Result<()> {
    poll_for_reply(&comm, || Ok(comm.try_probe(1, A)?.is_some())).await
}

async fn a_try_recv_loop_does_not_starve_its_sender(comm: Comm) -> Result<()> {
    let mut buffer = [0u8];
    poll_for_reply(&comm, || Ok(comm.try_recv(&mut buffer, 1, A)?.is_some())).await?;
    assert_eq!(buffer, [if comm.rank() == 0 { 7 } else { 0 }]);
    Ok(())
}

async fn every_rank_blocks_in_wait(comm: Comm) -> Result<()> {
    let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    // The `await` returns each rank to its shared thread, so the second round needs new handoffs.
    for round in 0..2 {
        let mut received = [0];
        comm.send(&[comm.rank() + round], next, A).wait()?;
        comm.recv(&mut received, previous, A).timeout(TIMEOUT).wait()?;
        assert_eq!(received, [previous + round]);
        comm.barrier().timeout(TIMEOUT).wait()?;
        comm.barrier().await?;
    }
    Ok(())
}

/// Rank 0 stops only after the others have passed a token round, using tokio's tasks and timers on the way.
async fn other_ranks_go_on_while_one_computes(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        signal(&comm, 1).await?;
        poll_until(|| {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(200) {}
            Ok(comm.try_probe(comm.size() - 1, SIGNAL)?.is_some())
        })?;
    } else {
        await_signal(&comm, comm.rank() - 1).await?;
        if comm.rank() <= 2 {
            tokio::spawn(tokio::time::sleep(Duration::from_millis(1))).await.expect("the task does not panic");
        }
        signal(&comm, (comm.rank() + 1) % comm.size()).await?;
    }
    comm.barrier().await
}

async fn every_rank_has_the_same_topology(comm: Comm) -> Result<()> {
    let topology = &comm.endpoint().settings().topology;
    assert_eq!(topology.rank_count(), comm.size());
    let description = format!("{topology:?}").into_bytes();
    comm.send(&description, (comm.rank() + 1) % comm.size(), A).await?;
    let (received, _) = comm.recv_vec::<u8>((comm.rank() + comm.size() - 1) % comm.size(), A).await?;
    assert_eq!(String::from_utf8_lossy(&received), String::from_utf8_lossy(&description));
    Ok(())
}
