//! The tests of start-up and failure that are not conformance cases.

use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use crate::launcher::{Job, Layout};
use crate::needs::Tool::{self, *};
use crate::needs::{self, NEW_PREFIX, Needs};
use crate::programs::{PASSED, PROGRAM};

/// What a job's output must be.
#[derive(Clone, Copy)]
pub enum Expect {
    /// This many processes passed, and the job succeeded with nothing else printed.
    Silence(usize),
    /// This many passed, whatever became of the rest.
    Passes(usize),
    /// This many printed an error with this text.
    Errors(usize, &'static str),
    /// For each pair, this many lines of the output contain the text.
    Lines(&'static [(usize, &'static str)]),
}

use Expect::*;

pub fn check(launcher: &Command, program: &str, expect: Expect) -> Result<(), String> {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "300"]).arg(launcher.get_program()).args(launcher.get_args());
    for (name, value) in launcher.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let output =
        command.arg(std::env::current_exe().unwrap()).env(PROGRAM, program).stdin(Stdio::null()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let lines = |wanted: &dyn Fn(&str) -> bool| text.lines().filter(|line| wanted(line)).count();
    text.lines().filter(|line| line.starts_with("after ")).for_each(|line| println!("{line}"));
    let right = match expect {
        Silence(count) => output.status.success() && text == format!("{PASSED}\n").repeat(count),
        Passes(count) => lines(&|line| line == PASSED) == count,
        Errors(count, error) => lines(&|line| line.starts_with("error: ") && line.contains(error)) == count,
        Lines(expected) => expected.iter().all(|&(count, text)| lines(&|line| line.contains(text)) == count),
    };
    if right { Ok(()) } else { Err(format!("{}\n{text}", output.status)) }
}

pub fn with(mut command: Command, variables: &[(&str, &str)]) -> Command {
    command.envs(variables.iter().copied());
    command
}

/// It listens on every device that it finds, so it gets a namespace with none but loopback.
pub fn mpirun(program: &str, size: usize) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--net", "sh", "-c", r#"ip link set lo up && exec "$0" "$@""#, program]);
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", &size.to_string()]).env("PATH", needs::path());
    command
}

fn slurm() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "bash"]);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/cluster/slurm.sh")).env("PATH", needs::path());
    command
}

pub fn all(needs: &Needs) -> Vec<Trial> {
    let trial = |name: &str, tools: &[Tool], launcher: Command, program: &'static str, expect| {
        needs.create_trial(name, tools, move || check(&launcher, program, expect))
    };
    let (tcp, sm, hosts) = (Job::ucx_on_tcp(), Job::shared_memory(), Job::on(Layout::TwoHosts));
    let timeout = |timeout| hosts.clone().with("RANKWIRE_PEER_TIMEOUT", timeout).command(2);
    let (ucx, far) = (("RANKWIRE_TRANSPORT", "ucx"), &[Namespaces]);
    let alone = |variables| with(Command::new("env"), variables);
    let old_mpirun = |size, variables| with(mpirun("mpirun.openmpi", size), variables);
    let prefix = std::env::var(NEW_PREFIX).unwrap_or_default();
    let new_mpirun = || mpirun(&format!("{prefix}/bin/mpirun"), 3);
    let new_libraries = [ucx, ("LD_LIBRARY_PATH", &format!("{prefix}/lib"))];
    vec![
        trial("heat::ucx_tcp", &[Ucx], tcp.command(3), "heat", Silence(3)),
        trial("heat::ucx_sm", &[Ucx], sm.command(3), "heat", Silence(3)),
        trial("heat::new_ucx", &[NewUcx], tcp.clone().with_new_ucx().command(3), "heat", Silence(3)),
        trial("heat::mixed", far, Job::on(Layout::Mixed).command(8), "heat", Silence(4)),
        trial("heat::mpirun", &[Mpirun], old_mpirun(3, &[("RANKWIRE_RANKS_PER_PROCESS", "2")]), "heat", Silence(3)),
        trial("heat::mpirun_on_ucx", &[Mpirun, Ucx], old_mpirun(3, &[ucx]), "heat", Silence(3)),
        trial("heat::new_mpirun", &[NewUcx, Mpirun], with(new_mpirun(), &new_libraries), "heat", Silence(3)),
        trial("heat::new_mpirun_with_old_pmix", &[NewUcx, Mpirun], new_mpirun(), "heat", Passes(3)),
        trial("long::heat::slurm", &[Slurm, Ucx], slurm(), "heat", Passes(6)),
        trial("start::from_code", &[Ucx], tcp.command(2), "from-code", Silence(2)),
        trial("start::machine_indices", far, Job::on(Layout::Mixed).command(8), "machine-indices", Silence(4)),
        trial("start::machine_indices_under_mpirun", &[Mpirun], old_mpirun(3, &[]), "machine-indices", Silence(3)),
        trial("start::two_worlds_in_turn", &[Ucx], tcp.command(3), "two-worlds", Silence(3)),
        trial("start::two_worlds_under_mpirun", &[Mpirun, Ucx], old_mpirun(2, &[ucx]), "two-worlds", Silence(2)),
        trial("start::a_missing_rank_under_mpirun", &[Mpirun], old_mpirun(2, &[]), "rank-1-stays-away", Passes(1)),
        trial("start::settings_that_differ", &[], tcp.command(3), "budgets-differ", Silence(3)),
        trial(
            "start::without_ucx",
            &[],
            Job::ucx_on_tcp().without_ucx().command(2),
            "heat",
            Errors(2, "apt install libucx0"),
        ),
        trial(
            "start::one_host_needs_no_ucx",
            &[],
            Job::on(Layout::Loopback).without_ucx().command(2),
            "heat",
            Silence(2),
        ),
        trial(
            "start::no_such_device",
            &[Ucx],
            tcp.clone().with("UCX_NET_DEVICES", "none0").command(2),
            "heat",
            Errors(2, "none0"),
        ),
        trial(
            "start::srun_without_pmix",
            &[],
            alone(&[("SLURM_STEP_NUM_TASKS", "2")]),
            "heat",
            Errors(1, "--mpi=pmix"),
        ),
        trial(
            "start::no_root",
            &[],
            alone(&[("RANKWIRE_RANK", "0"), ("RANKWIRE_SIZE", "2")]),
            "heat",
            Errors(1, "for root"),
        ),
        trial("start::no_size", &[], alone(&[("RANKWIRE_RANK", "1")]), "heat", Errors(1, "for size")),
        trial("host::signal_handlers_are_unchanged", &[Ucx], tcp.command(2), "signals", Silence(2)),
        trial("host::signal_handlers_under_mpirun", &[Mpirun, Ucx], old_mpirun(2, &[ucx]), "signals", Silence(2)),
        trial(
            "host::signal_handlers_with_new_ucx",
            &[NewUcx],
            tcp.clone().with_new_ucx().command(2),
            "signals",
            Silence(2),
        ),
        trial("progress::sends_arrive_unattended_on_tcp", &[Ucx], tcp.command(2), "unattended", Silence(2)),
        trial("progress::sends_arrive_unattended_on_sm", &[Ucx], sm.command(2), "unattended", Silence(2)),
        trial("failure::a_kill_needs_no_timeout", far, timeout("1h"), "kill", Passes(1)),
        trial("failure::a_kill_in_mid_message", far, timeout("1h"), "kill-midway", Passes(1)),
        trial("failure::a_service_outlives_its_world", &[Ucx], tcp.command(2), "service", Passes(1)),
        trial("failure::an_end_does_not_overtake_a_failure", &[Ucx], tcp.command(3), "echo-of-failure", Silence(3)),
        trial("failure::an_end_does_not_overtake_a_poison", &[Ucx], tcp.command(3), "echo-of-poison", Silence(3)),
        trial("host::exit_during_traffic_is_clean", &[Ucx], tcp.command(3), "exit", Silence(3)),
        trial("failure::a_cut_link_is_found_on_both_sides", far, timeout("3s"), "cut", Passes(2)),
        trial("failure::a_busy_rank_is_not_dead", far, timeout("3s"), "busy", Silence(2)),
        trial("long::failure::a_cut_link_by_default", far, hosts.command(2), "cut", Passes(2)),
    ]
}
