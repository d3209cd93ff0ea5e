//! Ranks beneath other tools, and a launcher short of descriptors.

use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use crate::support::*;

const VALGRIND: &str = "valgrind --quiet --fair-sched=yes --error-exitcode=9";
const UNSHARE: &str = "unshare --user --map-current-user --pid --fork";

pub fn trials() -> Vec<Trial> {
    let needing = |wrapper, trials: Vec<Trial>| {
        let works = shell(&format!("{wrapper} true")).output().is_ok_and(|output| output.status.success());
        trials.into_iter().map(move |trial| trial.with_ignored_flag(!works))
    };
    needing(VALGRIND, trials![valgrind_finds_no_fault_in_threads_or_shared_memory])
        .chain(needing(UNSHARE, trials![a_rank_may_have_its_own_pid_namespace]))
        .chain(trials![a_launcher_without_descriptors_gives_up])
        .collect()
}

fn shell(line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", line, RANKWIRE]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn valgrind_finds_no_fault_in_threads_or_shared_memory() {
    for case in [
        "latency --bytes 3000",
        "latency --bytes 70000",
        "latency --payload owned --bytes 100",
        "allreduce --bytes 300000",
    ] {
        for launcher in ["", r#""$0" run -n 2 --"#] {
            let ended = run(&mut shell(&format!(r#"exec {launcher} {VALGRIND} "$0" bench {case}"#)));
            assert_eq!(ended.lines().len(), 1, "{ended:?}");
        }
    }
}

fn a_rank_may_have_its_own_pid_namespace() {
    let ended = run(rankwire(&format!("run -n 2 -- {UNSHARE}")).args(program("sum", 1)));
    assert_eq!(ended.lines(), ["[[2]]", "[[2]]"]);
}

fn a_launcher_without_descriptors_gives_up() {
    let mut refused = 0;
    for limit in (16..48).step_by(2) {
        let mut job = shell(&format!(r#"ulimit -n {limit} && exec "$0" run -n 4 -- "$@""#));
        let ended = run(job.args(program("sum", 1)));
        assert!(ended.code == Some(0) || !ended.err.is_empty(), "{ended:?}");
        refused += usize::from(ended.code != Some(0));
    }
    assert!(refused > 0);
}
