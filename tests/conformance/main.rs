//! Runs the conformance suite on each transport.

mod algorithms;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rankwire::sim::Simulation;
use rankwire::transport::Connection;
use rankwire::{Config, Placement, Result, World};
use rankwire_conformance::{Case, Need, Target};

fn main() -> ExitCode {
    let targets = vec![
        Target::in_process("threads", World::new).offering(&[Need::SharedMemory]),
        Target::in_process("own-threads", |mut config| {
            config.placement = Placement::Threads;
            World::new(config)
        })
        .at_sizes(|size| size <= 1024),
        Target::in_process("as-processes", as_processes),
        Target::custom("host-runtime", in_host_runtime).offering(&[Need::OneProcess, Need::Sleep, Need::RealTime]),
        simulated("sim", 4, Duration::MAX),
        // A thousand seeds of the largest cases would take hours.
        simulated("sim-seeds", 1000, Duration::from_secs(3)).quick(|_, _| false),
        Target::custom("sim-hosts", on_simulated_hosts).at_sizes(|size| size > 3),
    ];
    rankwire_conformance::main_with(targets, algorithms::list_trials())
}

/// Threads that run the algorithms for processes with a core each.
fn as_processes(config: Config) -> Result<World> {
    let ports = rankwire_threads::connect(config.ranks.unwrap_or(1), false);
    let ends = ports.into_iter().map(|port| Box::new(port) as _).collect();
    Ok(World::over(Connection { ends, ranks_per_core: 1, cores: 0 }, config))
}

fn in_host_runtime(case: &Case, size: usize) -> Result<usize, String> {
    let run = || tokio::runtime::Runtime::new()?.block_on(World::new(case.config(size))?.run_async(case.body));
    run().map(|passed| passed.len()).map_err(|error| error.to_string())
}

/// Collectives take their hierarchical forms.
fn on_simulated_hosts(case: &Case, size: usize) -> Result<usize, String> {
    let simulation = Simulation::new(size).budget(case.config(size).budget);
    let report = simulation.topology(algorithms::create_uneven_hosts(size)).run(0, case.body);
    report.results().map(|passed| passed.len()).map_err(|failure| failure.to_string())
}

/// Runs up to `seed_count` seeds, and begins none after `time_limit`. Odd seeds take the paths of ranks on threads.
fn simulated(name: &str, seed_count: u64, time_limit: Duration) -> Target {
    Target::custom(name, move |case, size| {
        let processes = Simulation::new(size).budget(case.config(size).budget);
        let start = Instant::now();
        (0..seed_count).take_while(|_| start.elapsed() < time_limit).try_fold(0, |_, seed| {
            let threads = processes.clone().as_threads(1 + seed as usize / 2 % 4);
            let report = if seed % 2 == 0 { &processes } else { &threads }.run(seed, case.body);
            match report.results().map_err(|failure| failure.to_string())?.len() {
                passed if passed + case.victims == size => Ok(passed),
                passed => Err(format!("seed {seed}: {passed} of {size} ranks passed")),
            }
        })
    })
}
