//! A job that loses a rank and finishes. It counts primes in rounds, and rank 0 fails halfway.
//!
//! `cargo run --release --example survive`, or under `rankwire run --keep-going` with two or more ranks. Either way
//! the job's status is 0.

use std::process::ExitCode;

use rankwire::prelude::*;
use rankwire::{Config, Error, Result};

const ROUNDS: usize = 20;
const PER_ROUND: usize = 50_000;
const PRIMES_BELOW_A_MILLION: usize = 78_498;

fn is_prime(number: usize) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

/// Adds a count for each round that is left. The work is shared among whichever ranks `comm` has.
async fn count_primes(comm: &Comm, counts: &mut Vec<usize>, fails_at: Option<usize>) -> Result<()> {
    // A failure can end a round on some ranks after others have completed it.
    counts.truncate(comm.allreduce(vec![counts.len()], Min).await?[0]);
    for round in counts.len()..ROUNDS {
        if fails_at == Some(round) {
            return Err(Error::other("this rank's disk has caught fire"));
        }
        let bound = |rank| round * PER_ROUND + rank * PER_ROUND / comm.size();
        let mine = (bound(comm.rank())..bound(comm.rank() + 1)).filter(|&number| is_prime(number)).count();
        counts.extend(comm.allreduce(vec![mine], Sum).await?);
    }
    Ok(())
}

/// Returns the communicator that finished the job.
async fn job(mut comm: Comm, fails_at: Option<usize>) -> Result<Comm> {
    let mut counts = Vec::new();
    while let Err(error) = count_primes(&comm, &mut counts, fails_at).await {
        match error {
            // A member failed, or another one noticed that first, or completed the last round and left.
            Error::RankFailed { .. } | Error::Poisoned { .. } | Error::RankFinished { .. } => {
                comm = comm.recover().await?
            }
            error => return Err(error),
        }
    }
    match counts.iter().sum() {
        PRIMES_BELOW_A_MILLION => Ok(comm),
        wrong => Err(Error::other(format!("counted {wrong} primes"))),
    }
}

fn run() -> Result<()> {
    let mut config = Config::from_env()?;
    config.ranks.get_or_insert(4);
    let world = World::new(config)?.run(|comm| async move {
        let (ranks, fails_at) = (comm.size(), (comm.rank() == 0).then_some(ROUNDS / 2));
        let survivors = job(comm, fails_at).await?;
        if survivors.rank() == 0 {
            println!("{} of {ranks} ranks survived, and counted all the primes below a million", survivors.size());
        }
        Ok(())
    });
    world.map(drop)
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("survive: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[test]
fn the_count_is_right_whichever_ranks_fail() {
    let plans: [&[Option<usize>]; 3] =
        [&[Some(10), None], &[None, Some(0), None], &[Some(3), Some(3), None, Some(19), None]];
    for plan in plans {
        let sizes = World::threads(plan.len()).run(move |comm| job(comm.clone(), plan[comm.rank()]));
        let survivors = plan.iter().filter(|fails_at| fails_at.is_none()).count();
        assert_eq!(sizes.unwrap().iter().map(Comm::size).collect::<Vec<_>>(), vec![survivors; survivors]);
    }
}
