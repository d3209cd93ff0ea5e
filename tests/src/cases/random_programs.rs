//! Random programs, one after another in one world.

use std::time::Duration;

use futures_lite::future::or;
use rankwire::prelude::*;
use rankwire::{Config, Error, Result};

use crate::Need::Blocking;
use crate::case::cases;
use crate::random_programs::Program;

const SMALL_BUDGET: usize = 4 << 10;
const PROGRAM_COUNT: u64 = 20;
/// Shorter than the harness's timeout, so that a hang is reported with its program.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(200);

cases![
    with_no_budget { sizes: &[1, 2, 3, 9], budget: Some(0) },
    with_a_small_budget { sizes: &[2, 5], budget: Some(SMALL_BUDGET) },
    with_the_default_budget { sizes: &[3, 8] },
    with_loops_that_never_yield { sizes: &[5], budget: Some(SMALL_BUDGET), needs: &[Blocking] },
];

async fn run_programs(world: Comm, budget: usize, may_block: bool) -> Result<()> {
    let first_seed = (budget + world.size()) as u64 * PROGRAM_COUNT;
    for seed in first_seed..first_seed + PROGRAM_COUNT {
        let program = Program::generate(seed, world.size(), budget, may_block);
        // Its own communicator keeps a program's wildcards from matching the next program's messages.
        let comm = world.duplicate().await?;
        let timeout = async {
            world.endpoint().settings().clock.sleep(PROGRAM_TIMEOUT).await;
            Err(Error::Timeout)
        };
        or(program.run(&comm), timeout).await.map_err(|error| Error::other(format!("{error}, in the {program}")))?;
    }
    Ok(())
}

async fn with_no_budget(world: Comm) -> Result<()> {
    run_programs(world, 0, false).await
}

async fn with_a_small_budget(world: Comm) -> Result<()> {
    run_programs(world, SMALL_BUDGET, false).await
}

async fn with_the_default_budget(world: Comm) -> Result<()> {
    run_programs(world, Config::default().budget, false).await
}

async fn with_loops_that_never_yield(world: Comm) -> Result<()> {
    run_programs(world, SMALL_BUDGET, true).await
}
