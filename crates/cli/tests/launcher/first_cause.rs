//! Rank 2 fails and its peers fail because of it, but they report first. The first cause must still be named.

use std::thread::sleep;
use std::time::Duration;

use libtest_mimic::Trial;
use rankwire::prelude::*;
use rankwire::{Config, Error, Result};
use rankwire_cluster::Root;

use crate::support::*;

pub const PROGRAMS: &[Program] = &[
    ("unwind-slowly", unwind_slowly),
    ("exit-late", exit_late),
    ("fail-after-recovery", fail_after_recovery),
    ("leave-during-start", leave_during_start),
];
const TAG: Tag = Tag::new(1, 0);
const CAUSE: &str = "rank 2 panicked: on purpose";
/// Longer than the launcher's delay before a report.
const EXIT_DELAY: Duration = Duration::from_millis(600);

pub fn trials() -> Vec<Trial> {
    trials![world_run_names_the_first_cause_on_threads, the_first_cause_is_named_despite_delays_on_shm]
}

struct SleepOnDrop(Duration);

impl Drop for SleepOnDrop {
    fn drop(&mut self) {
        sleep(self.0);
    }
}

/// Waits for the next higher rank, and fails with it: rank 1 by a panic, and rank 0 by returning the error.
async fn fail_with_next_rank(comm: &Comm) -> Result<()> {
    let result = comm.probe(comm.rank() + 1, TAG).await.map(drop);
    assert!(comm.rank() == 0 || result.is_ok(), "{result:?}");
    result
}

/// Rank 2 poisons the world as it unwinds, and ends `delay_ms` later.
fn unwind_slowly(delay_ms: u64) -> Result<()> {
    let run = World::from_env()?.run(move |comm| async move {
        if comm.rank() < 2 {
            return fail_with_next_rank(&comm).await;
        }
        let _delay = SleepOnDrop(Duration::from_millis(delay_ms));
        let _barrier = comm.barrier();
        panic!("on purpose")
    });
    run.map(drop)
}

/// Rank 2's process outlives its peers. With `mode` 0 it never exits, with 1 it exits with 0, and with 2 its rank
/// returns early and the process fails.
fn exit_late(mode: u64) -> Result<()> {
    let world = World::from_env()?;
    let is_cause = world.local_ranks() == [2];
    let run = world.run(move |comm| async move {
        match (comm.rank(), mode) {
            (2, 2) => Ok(()),
            (2, _) => panic!("on purpose"),
            (_, 2) => comm.probe(2, TAG).await.map(drop),
            _ => fail_with_next_rank(&comm).await,
        }
    });
    if is_cause {
        sleep(if mode == 0 { Duration::from_secs(600) } else { EXIT_DELAY });
        std::process::exit(if mode == 2 { 42 } else { 0 });
    }
    run.map(drop)
}

/// Rank 1 revokes the world and all recover, so that poison is not the reason for rank 2's later failure.
fn fail_after_recovery(_: u64) -> Result<()> {
    let run = World::from_env()?.run(|comm| async move {
        match comm.rank() {
            1 => comm.revoke(),
            _ => assert!(comm.probe(1, TAG).await.is_err()),
        }
        let comm = comm.recover().await?;
        comm.barrier().await?;
        assert!(comm.rank() < 2, "on purpose");
        fail_with_next_rank(&comm).await
    });
    run.map(drop)
}

/// Rank 2 closes its connection to the root after all have joined, and exits later.
fn leave_during_start(_: u64) -> Result<()> {
    let config = Config::from_env()?;
    let (Some(2), Some(root), Some(token)) = (config.rank, &config.root, &config.token) else {
        return World::new(config).and_then(|_| Err(Error::other("the world started")));
    };
    drop(Root::join(2, 3, root, token, config.start_timeout)?);
    sleep(EXIT_DELAY);
    std::process::exit(42)
}

fn world_run_names_the_first_cause_on_threads() {
    for name in ["unwind-slowly", "fail-after-recovery"] {
        let mut command = create_command(&program(name, 300));
        command.env("RANKWIRE_RANKS", "3").env("RANKWIRE_PLACEMENT", "threads");
        run(&mut command).failed_with(1, &format!("error: {CAUSE}"));
    }
}

/// Runs a job of three ranks. Checks its status, and that the launcher reports exactly one rank, with `expected`.
#[track_caller]
fn check_report(options: &str, (name, number): (&str, u64), status: i32, expected: &str) -> Ended {
    let ended = run(&mut job(&format!("-n 3 {options}"), name, number));
    ended.failed_with(status, &format!("rankwire: {expected}"));
    assert_eq!(ended.err.matches("rankwire: rank ").count(), 1, "{ended:?}");
    ended
}

fn the_first_cause_is_named_despite_delays_on_shm() {
    check_delays("shm");
}

pub fn check_delays(transport: &str) {
    let options = &format!("--transport {transport} --grace 60s");
    // Beyond the time for which the peers wait for rank 2, only the launcher can know the cause.
    check_report(options, ("unwind-slowly", 1500), 1, CAUSE);
    for (program, error_count) in [(("unwind-slowly", 50), 3), (("fail-after-recovery", 0), 3), (("exit-late", 1), 2)] {
        let ended = check_report(options, program, 1, CAUSE);
        let errors = ended.err.lines().filter(|line| line.starts_with(&format!("error: {CAUSE}")));
        assert_eq!(errors.count(), error_count, "{ended:?}");
    }
    check_report(&format!("--transport {transport} --grace 300ms"), ("exit-late", 0), 1, CAUSE);
    check_report(options, ("exit-late", 2), 42, "rank 2 failed with exit status 42");
}

pub fn check_exit_during_start() {
    check_report("--transport ucx --grace 60s", ("leave-during-start", 0), 42, "rank 2 failed with exit status 42");
}
