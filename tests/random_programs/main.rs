//! Random programs on the simulator, where a deadlock is detected at once and a seed replays it.
//!
//! `RANKWIRE_TEST_SEED=N` runs only that seed.

use std::ops::Range;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rankwire::Config;
use rankwire::sim::Simulation;
use rankwire_conformance::random_programs::Program;

const MAX_RANK_COUNT: usize = 9;
/// Far more than any program needs. A deadlock with a polling loop in it ends here.
const STEP_LIMIT: u64 = 2_000_000;

/// The seed selects the world, the program and the schedule.
fn check_seed(seed: u64) -> Result<(), String> {
    let mut random = SmallRng::seed_from_u64(!seed);
    let rank_count = random.random_range(1..=MAX_RANK_COUNT);
    let budget = *[0, 0, 300, 4 << 10, 100 << 10, Config::default().budget].choose(&mut random).unwrap();
    let mut simulation = Simulation::new(rank_count).budget(budget).step_limit(STEP_LIMIT);
    if random.random_bool(0.5) {
        simulation = simulation.as_threads(random.random_range(1..=4));
    }
    let program = &Program::generate(seed, rank_count, budget, false);
    let report = simulation.run(seed, |comm| async move { program.run(&comm).await });
    match report.results() {
        Ok(results) if results.len() == rank_count => Ok(()),
        Ok(results) => Err(format!("{program}only {} ranks returned", results.len())),
        Err(failure) => Err(format!("{program}{simulation:?}\n{failure}")),
    }
}

fn check_seeds(seeds: Range<u64>) {
    let selected_seed = std::env::var("RANKWIRE_TEST_SEED").ok().map(|text| text.parse::<u64>().unwrap());
    for seed in selected_seed.map_or(seeds, |seed| seed..seed + 1) {
        if let Err(report) = check_seed(seed) {
            panic!("{report}\nreplay it with RANKWIRE_TEST_SEED={seed}");
        }
    }
}

#[test]
fn a_thousand_programs_match_the_model() {
    check_seeds(0..1000);
}

#[test]
#[ignore = "long"]
fn a_hundred_thousand_programs_match_the_model() {
    check_seeds(0..100_000);
}
