//! Ranks that fail, and what the launcher and the other ranks make of it.

use std::time::{Duration, SystemTime};

use libtest_mimic::Trial;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire::prelude::*;
use rankwire::{CauseKind, Error, Result};

use crate::support::*;

pub const PROGRAMS: &[Program] = &[("churn", churn), ("one-fails", one_fails), ("recovers", recovers)];
const TAG: Tag = Tag::new(1, 0);
const RECOVERED: &str = "rankwire: the other ranks recovered\n";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![
        twenty_random_kills_are_errors_for_the_rest,
        the_first_failure_is_named_and_gives_the_status,
        a_failure_that_the_rest_recover_from_is_no_failure_of_the_job,
        a_rank_that_never_joins_is_an_error_for_the_rest,
        a_death_beneath_a_wrapper_is_seen,
    ];
    let long = trials![two_hundred_random_kills_are_errors_for_the_rest];
    trials.extend(long.into_iter().map(|trial| trial.with_ignored_flag(true).with_kind("long")));
    trials
}

fn microseconds() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros()
}

/// The size of the world, the victim, and how long it lives: evenly spread over the orders of magnitude from before it
/// has joined to well into the run.
fn plot(seed: u64) -> (usize, usize, Duration) {
    let mut random = SmallRng::seed_from_u64(seed);
    let size = random.random_range(2..=6);
    (size, random.random_range(0..size), Duration::from_secs_f64(10f64.powf(random.random_range(-4.5..-0.8))))
}

/// Exchanges checked messages of every size until a rank dies.
fn churn(seed: u64) -> Result<()> {
    let (_, victim, life) = plot(seed);
    println!("pid {}", std::process::id());
    if std::env::var("RANKWIRE_RANK") == Ok(victim.to_string()) {
        std::thread::spawn(move || {
            std::thread::sleep(life);
            println!("killed {}", microseconds());
            die()
        });
    }
    let run = World::from_env()?.run(move |comm| async move {
        let mut random = SmallRng::seed_from_u64(seed);
        let error = loop {
            if let Err(error) = round(&comm, random.random_range(0..4), 1 << random.random_range(0..20)).await {
                break error;
            }
        };
        println!("error {}", microseconds());
        // The neighbour that this rank was waiting for may be a survivor that has heard already, and left.
        let named = matches!(&error, Error::RankFailed { rank, .. } if *rank == victim);
        assert!(named || matches!(error, Error::RankFinished { .. }), "{error}");
        assert!(comm.acknowledge_failures().iter().map(|(rank, _)| *rank).eq([victim]));
        Ok(())
    });
    run.map(drop)
}

async fn round(comm: &Comm, kind: u32, len: usize) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mine, mut got) = (pattern((rank + len) as u64, len), vec![0; len]);
    match kind {
        0 => drop(comm.sendrecv(&mine, next, &mut got, previous, TAG).await?),
        1 => {
            comm.send_vec(mine, next, TAG).await?;
            got = comm.recv_vec(previous, TAG).await?.0;
        }
        _ => {
            let most = comm.allreduce(mine, Max).await?;
            assert!(most == pattern((size - 1 + len) as u64, len), "a result is damaged");
            return Ok(());
        }
    }
    assert!(got == pattern((previous + len) as u64, len), "a message is damaged");
    Ok(())
}

fn kill_at_random(seeds: std::ops::Range<u64>) {
    let mut delays = Vec::new();
    for seed in seeds {
        let ((size, victim, _), scratch) = (plot(seed), tempfile::tempdir().unwrap());
        let mut job = job(&format!("-n {size} --keep-going"), "churn", seed);
        let ended = run(job.env("TMPDIR", scratch.path()).current_dir(&scratch));
        let numbers = |word| ended.out.lines().filter_map(move |line| line.strip_prefix(word)?.parse::<u128>().ok());
        let told = format!("rankwire: rank {victim} was killed by signal SIGKILL\n{RECOVERED}");
        assert_eq!(ended.err, told, "seed {seed}");
        assert!(ended.code == Some(0) && numbers("error ").count() == size - 1, "seed {seed}: {ended:?}");
        delays.push(numbers("error ").max().unwrap().saturating_sub(numbers("killed ").next().unwrap()));
        assert!(numbers("pid ").all(|pid| state(pid as u32).is_none()), "seed {seed} left a process");
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    }
    let mut shared = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    // A benchmark keeps a directory there.
    assert!(!shared.any(|entry| entry.path().is_file() && entry.file_name().to_string_lossy().starts_with("rankwire")));
    delays.sort_unstable();
    let (median, longest) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("from the kill to the last survivor's error: median {median} µs, longest {longest} µs");
    assert!(longest < 1_000_000);
}

fn twenty_random_kills_are_errors_for_the_rest() {
    kill_at_random(1000..1020);
}

fn two_hundred_random_kills_are_errors_for_the_rest() {
    kill_at_random(0..200);
}

/// Rank 2 fails in the way that `how` picks, and where it can, its process is the last to end.
fn one_fails(how: u64) -> Result<()> {
    let world = World::from_env()?;
    let is_victim = world.local_ranks() == [2];
    let run = world.run(move |comm| async move {
        match (comm.rank(), how) {
            (2, 0) => panic!("on purpose"),
            (2, 1) => Err(Error::other("no input")),
            (2, 2) => std::process::exit(0),
            (2, _) => die(),
            _ => comm.allreduce(vec![1], Sum).await,
        }
    });
    if is_victim && matches!(&run, Err(Error::RankFailed { cause, .. }) if cause.kind != CauseKind::Killed) {
        std::thread::sleep(Duration::from_millis(400));
        std::process::exit(42);
    }
    run.map(drop)
}

fn the_first_failure_is_named_and_gives_the_status() {
    check_first_failure("shm");
}

pub fn check_first_failure(transport: &str) {
    for (how, code, told, seen) in [
        (0, 42, "rank 2 panicked: on purpose (exit status 42)", "rank 2 panicked: on purpose"),
        (1, 42, "rank 2 returned an error: no input (exit status 42)", "rank 2 returned an error: no input"),
        (2, 1, "rank 2 exited while it was still running", "rank 2 was killed: its process ended"),
        (3, 137, "rank 2 was killed by signal SIGKILL", "rank 2 was killed: its process ended"),
    ] {
        // The survivors must see a death for themselves, and not by their timeout.
        let mut job = job(&format!("-n 4 --grace 60s --transport {transport}"), "one-fails", how);
        let ended = run(job.env("RANKWIRE_PEER_TIMEOUT", "1h"));
        ended.failed_with(code, &format!("rankwire: {told}"));
        assert_eq!(ended.err.matches("rankwire: ").count(), 1, "{ended:?}");
        // Over a network, a process that has died only looks unreachable.
        let seen = if transport == "ucx" && how >= 2 { "rank 2 " } else { seen };
        assert_eq!(ended.err.matches(&format!("error: {seen}")).count(), 3, "{ended:?}");
    }
}

/// Rank 0 fails and the rest recover. With 1, a survivor's process then fails. With 2, rank 0's process takes part in
/// another world before it fails.
fn recovers(then: u64) -> Result<()> {
    let world = World::from_env()?;
    let rank = world.local_ranks()[0];
    let run = world.run(|comm| async move {
        if comm.rank() == 0 {
            return Err(Error::other("no input"));
        }
        assert!(comm.barrier().await.is_err());
        comm.recover().await?.barrier().await
    });
    if then == 2 {
        World::from_env()?.run(|comm| async move { comm.barrier().await })?;
    }
    if (then, rank) == (1, 1) {
        std::process::exit(9);
    }
    run.map(drop)
}

fn a_failure_that_the_rest_recover_from_is_no_failure_of_the_job() {
    check_recovery("shm");
    run(&mut job("-n 3 --keep-going", "recovers", 2)).failed_with(1, "rank 0 failed with exit status 1");
}

pub fn check_recovery(transport: &str) {
    let recovers = |options, then| run(&mut job(&format!("-n 3 --transport {transport} {options}"), "recovers", then));
    let told = "rankwire: rank 0 returned an error: no input (exit status 1)\n";
    let ended = recovers("--keep-going", 0);
    assert!(ended.code == Some(0) && ended.err.contains(told) && ended.err.contains(RECOVERED), "{ended:?}");
    recovers("--grace 60s", 0).failed_with(1, told);
    recovers("--keep-going", 1).failed_with(9, "rankwire: rank 1 failed with exit status 9");
}

fn a_rank_that_never_joins_is_an_error_for_the_rest() {
    let ended = run(script("-n 2", r#"[ $RANKWIRE_RANK = 1 ] || exec "$0" "$@""#).args(program("one-fails", 0)));
    ended.failed_with(1, "error: rank 1 was killed: its process ended with exit status 0");
}

fn a_death_beneath_a_wrapper_is_seen() {
    let text = r#""$0" "$@" || [ $RANKWIRE_RANK = 2 ] || exit 7; sleep 600"#;
    let ended = run(script("-n 3 --grace 200ms", text).args(program("one-fails", 3)));
    assert!(ended.code == Some(7) && ended.err.contains("error: rank 2 was killed"), "{ended:?}");
}
