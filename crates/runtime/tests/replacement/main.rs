//! Processes of a service that are killed and started again.

mod job;
mod program;

use std::time::{Duration, Instant};

use job::{Job, Variables};
use program::PROGRAM_VARIABLE;
use rustix::process::Signal;

const TCP: (&str, &str) = ("RANKWIRE_TRANSPORT", "tcp");
/// For a process that is expected to wait in vain.
const SHORT_START_TIMEOUT: (&str, &str) = ("RANKWIRE_START_TIMEOUT", "1s");
const REFUSAL: &str = "a running job refuses a process";

/// Returns the time from each start until all processes had answers again, in ascending order.
fn restart_in_turn(program: &str, variables: Variables<'_>, restart_count: usize) -> Vec<Duration> {
    let mut job = Job::start(4, program, variables);
    job.check();
    let mut delays = Vec::new();
    for index in (0..4).cycle().take(restart_count) {
        let start = Instant::now();
        job.restart(index);
        job.check();
        delays.push(start.elapsed());
    }
    job.stop();
    delays.sort();
    delays
}

fn assert_answers_within_two_seconds(variables: Variables<'_>) {
    let delays = restart_in_turn("actors", variables, 4 * 100);
    let (median, longest) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("{} restarts: median {median:.0?}, longest {longest:.0?}", delays.len());
    assert!(longest < Duration::from_secs(2));
}

#[test]
fn each_process_rejoins_with_default_settings() {
    restart_in_turn("actors", &[], 5);
}

#[test]
fn each_process_rejoins_over_tcp_with_one_port() {
    restart_in_turn("actors", &[TCP, ("RANKWIRE_PORT", "own")], 5);
}

#[test]
fn processes_with_several_plain_bodies_on_the_hosts_runtime_rejoin() {
    restart_in_turn("plain", &[("RANKWIRE_RANKS_PER_PROCESS", "2")], 3);
}

#[test]
#[ignore = "it takes minutes, and its bound needs an idle machine"]
fn answers_resume_within_two_seconds_in_100_rounds_on_shared_memory() {
    assert_answers_within_two_seconds(&[]);
}

#[test]
#[ignore = "it takes minutes, and its bound needs an idle machine"]
fn answers_resume_within_two_seconds_in_100_rounds_on_tcp() {
    assert_answers_within_two_seconds(&[TCP]);
}

#[test]
#[ignore = "it takes minutes"]
fn kills_during_a_rejoin_leave_a_service_that_answers() {
    let mut job = Job::start(4, "actors", &[]);
    job.check();
    for _ in 0..200 {
        let start = Instant::now();
        job.restart(fastrand::usize(..4));
        job.supervise_until_answered();
        let rejoin_time = start.elapsed();
        job.restart(fastrand::usize(..4));
        std::thread::sleep(rejoin_time.mul_f64(fastrand::f64()));
        job.restart(fastrand::usize(..4));
        job.supervise_until_answered();
    }
    job.stop();
}

#[test]
fn survivors_serve_each_other_until_all_lost_processes_are_back() {
    let mut job = Job::start(4, "actors", &[]);
    job.check();
    [0, 2].into_iter().for_each(|index| job.processes[index].kill());
    job.restart(2);
    for (rank, expected) in [("0", "Err(RankFailed { rank: 0"), ("3", "Ok(3)")] {
        job.processes[1].send_command(rank);
        job.processes[1].assert_output_contains(expected);
    }
    job.restart(0);
    job.check();
    job.stop();
}

#[test]
fn a_second_process_with_a_rank_is_refused_and_the_first_goes_on() {
    let mut job = Job::start(2, "actors", &[]);
    job.check();
    (0..2).for_each(|index| job.spawn_process(index, &[SHORT_START_TIMEOUT]).assert_output_contains(REFUSAL));
    job.check();
    job.stop();
}

#[test]
fn a_job_that_is_no_service_refuses_a_returning_process() {
    for index in 0..2 {
        let mut job = Job::start(2, "job", &[]);
        job.processes.iter().for_each(|process| process.assert_output_contains("ready"));
        job.processes[index].kill();
        job.spawn_process(index, &[SHORT_START_TIMEOUT]).assert_output_contains(REFUSAL);
    }
}

#[test]
fn a_successor_that_differs_gets_an_error_and_the_next_one_rejoins() {
    let mut job = Job::start(2, "actors", &[]);
    job.check();
    job.processes[1].kill();
    job.spawn_process(1, &[("RANKWIRE_RANKS_PER_PROCESS", "3")]).assert_output_contains("it is 3, and was 1");
    job.spawn_process(1, &[(PROGRAM_VARIABLE, "job")]).assert_output_contains("must start that with `distributed()`");
    job.restart_counts[1] = 1;
    job.restart(1);
    job.check();
    job.stop();
}

#[test]
fn a_collective_in_a_successors_constructor_is_an_error() {
    let mut job = Job::start(2, "passive with a barrier", &[]);
    job.processes.iter().for_each(|process| process.assert_output_contains("ready"));
    job.restart(1);
    job.processes[1].assert_output_contains("skip it if `comm.restarts()` is above 0");
}

#[test]
fn a_stopped_process_that_resumes_after_its_replacement_reaches_nobody() {
    let mut job = Job::start(3, "actors", &[TCP, ("RANKWIRE_PEER_TIMEOUT", "4s")]);
    job.check();
    job.processes[1].send_signal(Signal::STOP);
    let successor = job.spawn_process(1, &[]);
    let mut predecessor = std::mem::replace(&mut job.processes[1], successor);
    job.restart_counts[1] = 1;
    job.check();
    predecessor.send_signal(Signal::CONT);
    predecessor.send_command("2");
    predecessor.assert_output_contains("Err(RankFailed { rank: 2");
    job.check();
    job.stop();
}

#[test]
fn survivors_shut_down_if_process_0_does_not_return() {
    let mut job = Job::start(2, "passive", &[("RANKWIRE_START_TIMEOUT", "5s")]);
    job.processes.iter().for_each(|process| process.assert_output_contains("ready"));
    let start = Instant::now();
    job.processes[0].kill();
    assert_eq!(job.processes[1].read_output(), "ended");
    assert!(start.elapsed() >= Duration::from_secs(5));
}
