//! Tests of `rankwire run` and of shared memory between real processes. The binary is also the ranks' program.

mod children;
mod deaths;
mod first_cause;
mod jobs;
mod lifetime;
mod mpirun;
mod services;
mod streams;
mod support;
mod ucx;
mod worlds;
mod wrappers;

use std::process::ExitCode;

fn main() -> ExitCode {
    let programs = [
        children::PROGRAMS,
        deaths::PROGRAMS,
        first_cause::PROGRAMS,
        jobs::PROGRAMS,
        services::PROGRAMS,
        worlds::PROGRAMS,
    ]
    .concat();
    if let Some(code) = support::run_program(&programs) {
        return code;
    }
    let trials = [
        deaths::trials,
        first_cause::trials,
        jobs::trials,
        lifetime::trials,
        mpirun::trials,
        services::trials,
        streams::trials,
        ucx::trials,
        worlds::trials,
        wrappers::trials,
    ];
    rankwire_conformance::run_trials(trials.iter().flat_map(|trials| trials()).collect())
}
