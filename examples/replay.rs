//! Finds a wildcard race by trying seeds in the simulator, replays it, and checks the fix.
//!
//! `cargo run --example replay` searches. `cargo run --example replay SEED` runs that one schedule.

use std::process::ExitCode;
use std::time::Duration;

use rankwire::prelude::*;
use rankwire::sim::Simulation;
use rankwire::{Error, Result};

const RANKS: usize = 4;
const SEEDS: u64 = 5000;
const ROUNDS: i32 = 3;
/// Long enough that a worker is hardly ever a round ahead of another, which is why the bug hides.
const WORK: Duration = Duration::from_micros(200);

/// In each round, rank 0 adds up one number from every worker. Workers do not wait for it.
///
/// The bug: if all rounds share a tag, a fast worker's next number can be taken for a slow worker's current one.
async fn sum_rounds(comm: Comm, fixed: bool) -> Result<()> {
    for round in 1..=ROUNDS {
        let tag = Tag::new(if fixed { round } else { 0 }, 0);
        if comm.rank() > 0 {
            comm.sleep(WORK).await;
            comm.send(&[round], 0, tag).await?;
            continue;
        }
        let (mut number, mut sum, mut sources) = ([0], 0, Vec::new());
        for _ in 1..comm.size() {
            sources.extend(comm.recv(&mut number, ANY_SOURCE, tag).await?.source.rank());
            sum += number[0];
        }
        if sum != round * (comm.size() as i32 - 1) {
            return Err(Error::other(format!("round {round} came to {sum}, with numbers from ranks {sources:?}")));
        }
    }
    Ok(())
}

fn search() -> Result<()> {
    let simulation = Simulation::new(RANKS);
    let Err(found) = simulation.explore(0..SEEDS, |comm| sum_rounds(comm, false)) else {
        return Err(Error::other("no seed showed the race"));
    };
    println!("found    {found}");
    match simulation.run(found.seed, |comm| sum_rounds(comm, false)).results() {
        Err(again) if again.to_string() == found.to_string() => println!("replayed {again}"),
        _ => return Err(Error::other("the seed did not replay the failure")),
    }
    simulation.explore(0..SEEDS, |comm| sum_rounds(comm, true))?;
    println!("with a tag for each round, all {SEEDS} seeds pass");
    Ok(())
}

fn replay(seed: &str) -> Result<()> {
    let seed = seed.parse().map_err(|_| Error::other("usage: replay [SEED]"))?;
    Simulation::new(RANKS).run(seed, |comm| sum_rounds(comm, false)).results()?;
    println!("seed {seed} passes");
    Ok(())
}

fn main() -> ExitCode {
    let run = std::env::args().nth(1).map_or_else(search, |seed| replay(&seed));
    if run.inspect_err(|error| eprintln!("replay: {error}")).is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[test]
fn the_race_is_found_replayed_and_fixed() {
    search().unwrap();
}
