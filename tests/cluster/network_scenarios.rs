//! The tests of encryption and of the TCP transport that are not conformance cases.

use std::process::Command;

use libtest_mimic::Trial;

use crate::launcher::{Job, Layout};
use crate::needs::Needs;
use crate::needs::Tool::{self, *};
use crate::programs::PASSED;
use crate::relay::{PAYLOAD_NOT_SEEN, PAYLOAD_SEEN};
use crate::scenarios::Expect::*;
use crate::scenarios::{check, mpirun, with};

fn with_descriptor_limit(limit: usize, launcher: Command) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"ulimit -n {limit} && exec "$0" "$@""#)]).arg(launcher.get_program());
    command.envs(launcher.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

/// The tests of what a relay between two hosts sees of `job`.
fn create_relay_trials(needs: &Needs, prefix: &str, tools: &[Tool], job: Job) -> [Trial; 2] {
    let (relayed, tools) = (job.with_relay(), [tools, &[Namespaces]].concat());
    let cases = [
        ("never_sees_a_payload", relayed.clone(), Lines(&[(2, PASSED), (1, PAYLOAD_NOT_SEEN)])),
        ("sees_a_payload_without_encryption", relayed.without_encryption(), Lines(&[(2, PASSED), (1, PAYLOAD_SEEN)])),
    ];
    cases.map(|(name, job, expect)| {
        let name = format!("{prefix}::a_relay_{name}");
        needs.create_trial(&name, &tools, move || check(&job.command(2), "known-payload", expect))
    })
}

pub fn create_trials(needs: &Needs) -> Vec<Trial> {
    let trial = |name: &str, tools: &[Tool], launcher: Command, program: &'static str, expect| {
        needs.create_trial(name, tools, move || check(&launcher, program, expect))
    };
    let (hosts, far) = (Job::on(Layout::TwoHosts), &[Namespaces][..]);
    let without_timeout = |job: Job| job.with("RANKWIRE_PEER_TIMEOUT", "10h");
    let firewalled = without_timeout(hosts.clone().with_firewall().with("RANKWIRE_START_TIMEOUT", "4s"));
    let limited =
        |size| with_descriptor_limit(4 * size, Job::tcp().with("RANKWIRE_START_TIMEOUT", "4min").command(size));
    let under_mpirun = with(mpirun("mpirun.openmpi", 3), &[("RANKWIRE_TRANSPORT", "tcp")]);
    let mut trials = vec![
        trial("tcp::heat_on_two_hosts_needs_no_ucx", far, hosts.clone().without_ucx().command(4), "heat", Silence(4)),
        trial("tcp::heat_with_keys_from_pmix", &[Mpirun], under_mpirun, "heat", Silence(3)),
        trial(
            "tcp::one_port_serves_the_join_and_two_worlds",
            far,
            hosts.clone().with("RANKWIRE_PORT", "7400").command(2),
            "one-port",
            Silence(2),
        ),
        trial(
            "tcp::a_firewall_fails_the_start_within_its_timeout",
            far,
            firewalled.command(2),
            "heat",
            Lines(&[(1, "TCP could not connect to rank 0 "), (1, "TCP could not connect to rank 1 "), (2, "firewall")]),
        ),
        trial(
            "tcp::an_unknown_interface_is_named",
            &[],
            Job::tcp().with("RANKWIRE_INTERFACE", "none0").command(2),
            "heat",
            Errors(2, "none0"),
        ),
        trial("tcp::processes_must_agree_on_encryption", &[], Job::tcp().command(3), "encryption-differs", Silence(3)),
        trial("tcp::sends_arrive_unattended", &[], Job::tcp().command(2), "unattended", Silence(2)),
        trial("tcp::exit_during_traffic_is_clean", &[], Job::tcp().command(3), "exit", Silence(3)),
        trial("tcp::an_end_does_not_overtake_a_failure", &[], Job::tcp().command(3), "echo-of-failure", Silence(3)),
        trial("tcp::an_end_does_not_overtake_a_poison", &[], Job::tcp().command(3), "echo-of-poison", Silence(3)),
        trial(
            "tcp::ranks_on_a_host_runtime",
            &[],
            without_timeout(Job::tcp()).command(3),
            "on-host-runtime",
            Silence(3),
        ),
        trial(
            "tcp::mixed_ranks_on_a_host_runtime",
            far,
            without_timeout(Job::on(Layout::Mixed)).command(8),
            "on-host-runtime",
            Silence(4),
        ),
        trial("tcp::an_allreduce_on_32_processes_connects_few_pairs", &[], limited(32), "few-connections", Silence(32)),
        trial("long::tcp::256_processes_need_1024_descriptors", &[], limited(256), "few-connections", Silence(256)),
    ];
    trials.extend(create_relay_trials(needs, "ucx", &[Ucx], hosts.clone().with_ucx()));
    trials.extend(create_relay_trials(needs, "tcp", &[], hosts));
    trials
}
