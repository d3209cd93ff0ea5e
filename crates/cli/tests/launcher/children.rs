//! Programs that a rank starts, under each way of starting a job.

use std::process::{Command, Stdio};

use rankwire::Result;
use rankwire::prelude::*;

use crate::support::*;

pub const PROGRAMS: &[Program] = &[("start-children", start_children), ("start-job", start_job)];

/// Bash scripts that run their arguments: directly, as an orphan, and without inherited descriptors.
const CHILD_SCRIPTS: [&str; 3] = [
    r#"exec "$@""#,
    r#"(while [ -e /proc/$$ ]; do sleep 0.01; done; exec "$@") &"#,
    r#"for path in /proc/$$/fd/*; do fd=${path##*/}; [ $fd -le 2 ] || exec {fd}>&-; done; "$@"; exit"#,
];

/// Prints the output of a child that sums over its world.
fn run_child(script: &str) -> Result<()> {
    let mut command = Command::new("bash");
    command.args(["-c", script, "bash"]).args(program("sum", 1)).env("RANKWIRE_RANKS", "5");
    let mut child = command.env("RANKWIRE_START_TIMEOUT", "1s").stdout(Stdio::piped()).spawn()?;
    let output = child.stdout.take();
    child.wait()?;
    print!("{}", output.map(std::io::read_to_string).transpose()?.unwrap_or_default());
    Ok(())
}

/// Starts children while it is a rank, and one afterwards.
fn start_children(_: u64) -> Result<()> {
    World::from_env()?.run(|comm| async move {
        assert_eq!(comm.size(), 2);
        CHILD_SCRIPTS.into_iter().try_for_each(run_child)?;
        comm.barrier().await
    })?;
    run_child(CHILD_SCRIPTS[0])
}

/// `launcher` starts two processes. Each is a wrapper that runs `program_count` programs in turn, all of them ranks.
#[track_caller]
pub fn check_children(launcher: &mut Command, program_count: usize) {
    let script = r#""$0" "$@" && "#.repeat(program_count) + "true";
    let ended = run(launcher.args(["sh", "-c", &script]).args(program("start-children", 0)));
    assert_eq!(ended.lines(), vec!["[[5], [5], [5], [5], [5]]"; 8 * program_count], "{ended:?}");
}

/// Rank 0 runs a job of its own, whose ranks are its descendants.
fn start_job(_: u64) -> Result<()> {
    let run = World::from_env()?.run(|comm| async move {
        if comm.rank() == 0 {
            assert!(job("-n 2 --transport ucx", "sum", 1).stdout(Stdio::inherit()).status()?.success());
        }
        comm.barrier().await
    });
    run.map(drop)
}

#[track_caller]
pub fn check_nested_job(launcher: &mut Command) {
    assert_eq!(run(launcher.args(program("start-job", 0))).lines(), ["[[2]]"; 2]);
}
