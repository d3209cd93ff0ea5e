//! The suite that every rankwire transport passes.
//!
//! A [`Case`] is a rank program that checks itself. A [`Target`] is a way to run one. A test binary with
//! `harness = false` passes its targets to [`main`]:
//!
//! ```no_run
//! use rankwire::World;
//! use rankwire_conformance::{Target, main as run_suite};
//!
//! run_suite(vec![Target::in_process("threads", |config| World::new(config))]);
//! ```

#![forbid(unsafe_code)]

mod case;
mod cases;
pub mod random_programs;
mod target;

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Trial};

pub use case::{Case, Need};
pub use cases::all as cases;
pub use target::Target;

/// Runs every case on every target that it applies to. When a target has started this binary as a rank, runs that rank.
pub fn main(targets: Vec<Target>) -> ExitCode {
    main_with(targets, Vec::new())
}

/// Like [`main`], with some tests of the caller's own.
pub fn main_with(targets: Vec<Target>, mut trials: Vec<Trial>) -> ExitCode {
    if let Some(code) = target::run_as_rank() {
        return code;
    }
    for target in targets.into_iter().map(Arc::new) {
        for case in cases().into_iter().filter(|case| target.offers(case)) {
            for &size in case.sizes.iter().filter(|&&size| target.takes(size)) {
                let (target, name) = (target.clone(), format!("{}::{}::n{size}", target.name, case.name));
                let long = case.long || !(target.quick)(&case, size);
                let ignored = long || target.missing.is_some();
                let kind = target.missing.clone().unwrap_or_else(|| if long { "long" } else { "" }.into());
                let trial = Trial::test(name, move || Ok(target.check(&case, size)?));
                trials.push(trial.with_ignored_flag(ignored).with_kind(kind));
            }
        }
    }
    run_trials(trials)
}

/// Runs `trials`. Of those that are ignored, `--ignored` runs only the kind `long`: the others lack something.
pub fn run_trials(trials: Vec<Trial>) -> ExitCode {
    let keep_ignored = |trial: Trial| {
        if !trial.has_ignored_flag() || trial.kind() == "long" {
            return trial;
        }
        let (kind, completion) = (trial.kind(), Completion::ignored_with(trial.kind()));
        Trial::ignorable_test(trial.name(), || Ok(completion)).with_ignored_flag(true).with_kind(kind)
    };
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().map(keep_ignored).collect()).exit_code()
}

/// Compiles the sample of the manual that needs an MPI.
#[cfg(all(doctest, feature = "mpi"))]
#[doc = include_str!("../../docs/mpi.md")]
mod mpi_page {}
