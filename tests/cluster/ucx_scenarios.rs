//! The tests of how UCX is set up in a process, and of the environments in which it must start or fail clearly.

use std::process::Command;

use libtest_mimic::Trial;

use crate::launcher::{Job, Layout};
use crate::needs::Needs;
use crate::needs::Tool::{self, *};
use crate::programs::PASSED;
use crate::scenarios::Expect::*;
use crate::scenarios::check;
use crate::ucx_programs::LOGGED_TEXT;

/// Runs `launcher` with a private `/dev/shm` of `size`, and then prints how many files are left there.
fn with_private_dev_shm(size: &str, launcher: Command) -> Command {
    let script = format!(
        r#"mount -t tmpfs -o size={size} tmpfs /dev/shm || exit; "$0" "$@"; echo "files left: $(ls /dev/shm | wc -l).""#
    );
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--mount", "sh", "-c", &script]).arg(launcher.get_program());
    command.envs(launcher.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

pub fn create_trials(needs: &Needs) -> Vec<Trial> {
    let mut trials = create_version_trials(needs, "ucx", Ucx, |job| job);
    trials.extend(create_version_trials(needs, "new_ucx", NewUcx, Job::with_new_ucx));
    let both_versions = Errors(2, "UCX 1.13.");
    for (name, job) in [("tcp", Job::ucx_on_tcp()), ("sm", Job::shared_memory())] {
        let launcher = job.with_new_ucx_in_last_process().command(2);
        let name = format!("ucx::different_versions_on_one_host_are_named_on_{name}");
        trials.push(needs.create_trial(&name, &[Ucx, NewUcx], move || check(&launcher, "allreduce", both_versions)));
    }
    let launcher = Job::on(Layout::TwoHosts).with_ucx().with_new_ucx_in_last_process().command(2);
    trials.push(needs.create_trial("ucx::different_versions_on_two_hosts", &[Ucx, NewUcx, Namespaces], move || {
        check(&launcher, "unattended", Silence(2))
    }));
    let hosts = Job::on(Layout::TwoHosts).with_ucx();
    for (name, peer_timeout, program, expect) in [
        ("a_cut_link_is_found_on_both_sides", "3s", "cut", Passes(2)),
        ("a_kill_in_mid_message", "1h", "kill-midway", Passes(1)),
    ] {
        let launcher = hosts.clone().with("RANKWIRE_PEER_TIMEOUT", peer_timeout).command(2);
        let test = move || check(&launcher, program, expect);
        trials.push(needs.create_trial(&format!("ucx::{name}"), &[Ucx, Namespaces], test));
    }
    trials
}

/// The tests for the UCX installation `ucx`, which `select_ucx` makes a job use.
fn create_version_trials(needs: &Needs, prefix: &str, ucx: Tool, select_ucx: fn(Job) -> Job) -> Vec<Trial> {
    let trial = |name: &str, tools: &[Tool], launcher: Command, program: &'static str, expect| {
        needs.create_trial(&format!("{prefix}::{name}"), tools, move || check(&launcher, program, expect))
    };
    let (tcp, sm) = (select_ucx(Job::ucx_on_tcp()), select_ucx(Job::shared_memory()));
    let all_transports = select_ucx(Job::ucx());
    let firewalled =
        select_ucx(Job::on(Layout::TwoHosts).with_ucx()).with_firewall().with("RANKWIRE_START_TIMEOUT", "5s");
    let without_timers = sm.clone().with("RANKWIRE_PEER_TIMEOUT", "1h").with("UCX_KEEPALIVE_INTERVAL", "60m");
    // UCX 1.22 crashes if the other process takes the free space below the minimum while it starts.
    let too_large_segments = sm
        .clone()
        .with("UCX_POSIX_USE_PROC_LINK", "n")
        .with("UCX_MM_RX_BUFS_GROW", "4096")
        .with("UCX_POSIX_SHM_MIN_SIZE", "0");
    let (local, isolated) = (&[ucx][..], &[ucx, Namespaces][..]);
    let mut trials = vec![
        trial(
            "a_firewall_fails_the_start_within_its_timeout",
            isolated,
            firewalled.with("RANKWIRE_PEER_TIMEOUT", "1h").command(2),
            "allreduce",
            Lines(&[(1, "UCX could not connect to rank 0 "), (1, "UCX could not connect to rank 1 "), (2, "firewall")]),
        ),
        trial("an_unreaped_kill_on_sm_needs_no_timer", local, without_timers.command(2), "kill", Passes(1)),
        trial("a_child_inherits_no_ucx_descriptor", local, all_transports.command(2), "child-descriptors", Silence(2)),
        trial("ranks_on_a_host_runtime_on_sm", local, without_timers.command(2), "on-host-runtime", Silence(2)),
        trial(
            "ranks_on_a_host_runtime_on_tcp",
            local,
            tcp.clone().with("RANKWIRE_PEER_TIMEOUT", "10h").command(3),
            "on-host-runtime",
            Silence(3),
        ),
        trial("rdma_only_opens_no_tcp_port", local, all_transports.command(1), "rdma-only", Silence(1)),
        trial("a_child_inherits_no_tcp_socket", local, tcp.command(2), "child-descriptors", Silence(2)),
        trial(
            "a_full_dev_shm_is_not_needed",
            isolated,
            with_private_dev_shm("4k", sm.command(2)),
            "allreduce",
            Passes(2),
        ),
        trial(
            "named_segments_that_do_not_fit_are_explained",
            isolated,
            with_private_dev_shm("20m", too_large_segments.command(2)),
            "allreduce",
            Errors(2, "bytes. Please check that /dev/shm"),
        ),
        trial(
            "named_segments_still_connect",
            isolated,
            with_private_dev_shm(
                "64m",
                sm.clone().with("UCX_TLS", "posix").with("UCX_POSIX_USE_PROC_LINK", "n").command(2),
            ),
            "allreduce",
            Passes(2),
        ),
        trial(
            "a_kill_leaves_nothing_in_dev_shm",
            isolated,
            with_private_dev_shm("64m", sm.command(2)),
            "killed-during-allocation",
            Lines(&[(1, "SIGXFSZ"), (1, "files left: 0.")]),
        ),
        trial(
            "a_fatal_message_is_printed_and_aborts",
            local,
            tcp.command(2),
            "fatal-log",
            Lines(&[(2, LOGGED_TEXT), (1, "SIGABRT")]),
        ),
        trial("an_error_message_is_not_printed", local, tcp.command(2), "error-log", Silence(2)),
        trial(
            "the_users_log_level_trigger_aborts",
            local,
            tcp.clone().with("UCX_LOG_LEVEL_TRIGGER", "error").command(2),
            "error-log",
            Lines(&[(2, LOGGED_TEXT), (1, "SIGABRT")]),
        ),
        trial(
            "the_job_size_is_passed_to_ucx",
            local,
            tcp.clone().with("UCX_LOG_LEVEL", "debug").command(3),
            "allreduce",
            Lines(&[(3, "estimated number of endpoints is 3"), (3, "estimated number of endpoints per node is 3")]),
        ),
        trial(
            "several_senders_share_no_queue_by_default",
            local,
            all_transports.clone().with("UCX_LOG_LEVEL", "info").command(3),
            "allreduce",
            Lines(&[(3, PASSED), (0, "sysv/memory"), (0, "posix/memory")]),
        ),
    ];
    let launcher = with_private_dev_shm("64m", all_transports.command(24));
    trials.push(trial("24_ranks_run_with_64_mb_of_dev_shm", isolated, launcher, "allreduce", Passes(24)));
    for (name, launcher, program) in [
        ("every_kill_on_sm_is_noticed_in_1s", sm.command(3), "timed-kill"),
        ("a_killed_sender_never_blocks_the_others", all_transports.command(3), "kill-during-sends"),
    ] {
        let repeat = move || (0..100).try_for_each(|_| check(&launcher, program, Passes(2)));
        trials.push(needs.create_trial(&format!("long::{prefix}::{name}"), local, repeat));
    }
    trials
}
