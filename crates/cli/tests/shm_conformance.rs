//! Runs the conformance suite on processes that `rankwire run` starts.

use std::process::{Command, ExitCode};

use rankwire_conformance::{Need, Target};

fn main() -> ExitCode {
    let launcher = |size: usize| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rankwire"));
        command.args(["run", "--keep-going", "-n", &size.to_string(), "--"]);
        command
    };
    let on_host_runtime = move |size| {
        let mut command = launcher(size);
        command.env(Target::HOST_RUNTIME_VARIABLE, "1");
        command
    };
    rankwire_conformance::main(vec![
        Target::launched("shm", launcher).offering(&[Need::Processes, Need::Sleep, Need::SharedMemory]),
        // Blocking the runtime's one thread would stop its timers too.
        Target::launched("shm-host-runtime", on_host_runtime)
            .offering(&[Need::Processes, Need::Sleep])
            .without(Need::Blocking)
            .at_sizes(|size| size <= 3),
    ])
}
