//! Times a world of 10,000 ranks from start to end, and how soon a panic reaches the ranks that wait.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rankwire::prelude::*;
use rankwire::{Error, Result};

const TOKEN: Tag = Tag::new(0, 0);

async fn ring_and_allreduce(comm: Comm) -> Result<()> {
    let (rank, size, mut token) = (comm.rank(), comm.size(), [0usize]);
    if rank > 0 {
        comm.recv(&mut token, rank - 1, TOKEN).await?;
    }
    comm.send(&[token[0] + 1], (rank + 1) % size, TOKEN).await?;
    if rank == 0 {
        comm.recv(&mut token, size - 1, TOKEN).await?;
    }
    comm.allreduce(token.to_vec(), Sum).await.map(drop)
}

/// The longest time from rank 0's panic to another rank's error.
fn news_of_a_panic(ranks: usize) -> Result<Duration> {
    let panicked = Arc::new(OnceLock::new());
    let delays = World::threads(ranks).run(move |comm| {
        let panicked = panicked.clone();
        async move {
            if comm.rank() == 0 {
                tokio::time::sleep(Duration::from_millis(200)).await;
                panicked.get_or_init(Instant::now);
                std::panic::resume_unwind(Box::new("on purpose"));
            }
            let failed = matches!(comm.recv(&mut [0u8], 0, TOKEN).await, Err(Error::RankFailed { rank: 0, .. }));
            comm.acknowledge_failures();
            panicked.get().filter(|_| failed).map(Instant::elapsed).ok_or_else(|| Error::other("no rank failed"))
        }
    })?;
    Ok(delays.into_iter().max().unwrap_or_default())
}

fn main() -> Result<()> {
    let start = Instant::now();
    World::threads(10_000).run(ring_and_allreduce)?;
    let (time, status) = (start.elapsed(), std::fs::read_to_string("/proc/self/status")?);
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
    println!("10,000 ranks start, pass a token round, allreduce and end: {time:.0?}, {peak} at most");
    for ranks in [2, 100, 10_000] {
        println!("a panic reaches all of {ranks} ranks: {:.1?}", news_of_a_panic(ranks)?);
    }
    Ok(())
}
