//! Starting, signalling and stopping a job.

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::support::*;

pub fn trials() -> Vec<Trial> {
    trials![
        bad_command_lines_are_refused,
        ranks_are_bound_when_there_are_enough_cores,
        the_rest_are_stopped_after_the_grace_period,
        keep_going_lets_the_rest_finish,
        signals_reach_every_rank,
        a_second_interrupt_kills,
        a_suspended_job_stops_and_continues,
        nothing_outlives_a_killed_launcher,
        nothing_outlives_a_finished_job,
    ]
}

fn bad_command_lines_are_refused() {
    run(&mut rankwire("run -n 2 -- ./no-such-program")).failed_with(127, "cannot start ./no-such-program as rank 0");
    run(&mut rankwire("run -n 2 -- /dev/null")).failed_with(126, "cannot start /dev/null");
    run(&mut rankwire("run -n 0 -- true")).failed_with(1, "-n must be from 1 to 1024");
    run(&mut rankwire("run -n 1000000 -- true")).failed_with(1, "-n must be from 1 to 1024");
    run(&mut rankwire("run -n 2")).failed_with(2, "PROGRAM");
}

fn ranks_are_bound_when_there_are_enough_cores() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let distinct = |options: String| {
        let ended = run(&mut rankwire(&format!("run {options} -- grep Cpus_allowed: /proc/self/status")));
        ended.lines().into_iter().collect::<std::collections::HashSet<_>>().len()
    };
    assert_eq!(distinct(format!("-n {cores}")), cores);
    assert_eq!(distinct(format!("-n {cores} --no-bind")), 1);
}

fn the_rest_are_stopped_after_the_grace_period() {
    // Rank 2 ignores SIGTERM, so it takes SIGKILL.
    let text = "case $RANKWIRE_RANK in 0) sleep 0.2; exit 3;; 2) trap '' TERM;; esac; sleep 600";
    let ended = run(&mut script("-n 3 --grace 100ms", text));
    ended.failed_with(3, "rankwire: rank 0 failed with exit status 3\nrankwire: stopping 2 ranks");
    assert_eq!(ended.err.lines().count(), 2, "{ended:?}");
}

fn keep_going_lets_the_rest_finish() {
    let ended = run(&mut script("-n 2 --keep-going", "[ $RANKWIRE_RANK = 0 ] && exit 3; sleep 6; echo done"));
    assert_eq!((ended.code, &*ended.out), (Some(3), "done\n"));
}

fn signals_reach_every_rank() {
    for (name, number) in [("INT", Signal::INT), ("TERM", Signal::TERM), ("USR1", Signal::USR1)] {
        let text = format!("trap 'echo caught; exit 0' {name}; echo $$; while :; do sleep 0.05; done");
        let (launcher, _) = start(&mut script("-n 3", &text), 3);
        signal(&launcher, number);
        assert_eq!(finish(launcher).lines(), ["caught"; 3]);
    }
    let (launcher, _) = start(&mut script("-n 2", "echo $$; exec sleep 600"), 2);
    signal(&launcher, Signal::INT);
    finish(launcher).failed_with(130, "SIGINT");
}

fn a_second_interrupt_kills() {
    let (launcher, pids) = start(&mut script("-n 2", "trap '' INT; echo $$; sleep 600"), 2);
    eventually(|| {
        signal(&launcher, Signal::INT);
        pids.iter().all(|&pid| state(pid).is_none())
    });
    assert_ne!(finish(launcher).code, Some(0));
}

fn a_suspended_job_stops_and_continues() {
    let (launcher, mut pids) = start(&mut script("-n 2", "echo $$; exec sleep 600"), 2);
    pids.push(launcher.id());
    signal(&launcher, Signal::TSTP);
    eventually(|| pids.iter().all(|&pid| state(pid) == Some('T')));
    signal(&launcher, Signal::CONT);
    eventually(|| pids.iter().all(|&pid| state(pid) == Some('S')));
    signal(&launcher, Signal::TERM);
    assert_eq!(finish(launcher).code, Some(143));
}

fn nothing_outlives_a_killed_launcher() {
    // The sleep lets the launcher finish starting.
    let (launcher, pids) = start(&mut script("-n 3", "sleep 0.2; sleep 600 & echo $!; echo $$; wait"), 6);
    signal(&launcher, Signal::KILL);
    finish(launcher);
    all_end(&pids);
}

fn nothing_outlives_a_finished_job() {
    let (launcher, pids) = start(&mut script("-n 2", "sleep 600 & echo $!"), 2);
    assert_eq!(finish(launcher).code, Some(0));
    all_end(&pids);
}
