//! Runs the conformance suite, and the tests of start-up and failure, on TCP, on UCX and on mixed worlds.
//!
//! This binary is also its own launcher and its own ranks. Hosts are network namespaces, and all else stays on loopback.

mod echoes;
mod hosts;
mod launcher;
mod needs;
mod network_programs;
mod network_scenarios;
mod programs;
mod relay;
mod scenarios;
mod ucx_programs;
mod ucx_scenarios;

use std::process::ExitCode;

use rankwire_conformance::{Case, Need, Target};

use launcher::{Job, Layout};
use needs::{Needs, Tool};

fn main() -> ExitCode {
    if let Some(code) = launcher::run_as_launcher().or_else(programs::run_as_program) {
        return code;
    }
    let needs = Needs::probe();
    let target = |name: &str, tools: &[Tool], job: Job| {
        let processes = if job.layout == Layout::Mixed { &[][..] } else { &[Need::Processes] };
        let target = Target::launched(name, move |size| job.command(size)).offering(&[Need::Sleep]).offering(processes);
        target.unless(needs.missing(tools))
    };
    let small: fn(&Case, usize) -> bool = |_, size| size <= 6;
    let failures: fn(&Case, usize) -> bool = |case, size| case.victims > 0 && size <= 6;
    let targets = vec![
        target("tcp-tls", &[], Job::tcp()).quick(small),
        target("tcp-plain", &[], Job::tcp().without_encryption())
            .quick(|case, size| size == 2 || case.victims > 0 && size <= 6),
        target("ucx-default", &[Tool::Ucx], Job::ucx()).quick(|case, size| case.victims > 0 && size == 3),
        target("ucx-tcp", &[Tool::Ucx], Job::ucx_on_tcp()).quick(small),
        target("ucx-tcp-plain", &[Tool::Ucx], Job::ucx_on_tcp().without_encryption())
            .quick(|case, size| case.victims > 0 && size == 3),
        target("ucx-sm", &[Tool::Ucx], Job::shared_memory()).quick(failures),
        target("ucx-sm-plain", &[Tool::Ucx], Job::shared_memory().without_encryption()).quick(|_, size| size == 2),
        target("new-ucx-tcp", &[Tool::NewUcx], Job::ucx_on_tcp().with_new_ucx()).quick(failures),
        target("new-ucx-sm", &[Tool::NewUcx], Job::shared_memory().with_new_ucx()).quick(failures),
        target("mixed", &[Tool::Namespaces], Job::on(Layout::Mixed)).quick(|_, size| (3..=9).contains(&size)),
        target("ucx-two-hosts", &[Tool::Ucx, Tool::Namespaces], Job::on(Layout::TwoHosts).with_ucx()).quick(failures),
    ];
    let mut trials = scenarios::all(&needs);
    trials.extend(network_scenarios::create_trials(&needs));
    trials.extend(ucx_scenarios::create_trials(&needs));
    rankwire_conformance::main_with(targets, trials)
}
