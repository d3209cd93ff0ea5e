//! Tells which lines cannot be run here.

use std::process::Command;

use libtest_mimic::{Completion, Trial};

use crate::output;

/// What the line needs and does not have.
pub fn missing(line: &str) -> Option<&'static str> {
    let needs = [
        // Even where there is a cluster, it is not the tests' to change.
        (line.starts_with("kubectl"), "needs Kubernetes"),
        (line.contains("/bundle/run"), "needs a GPU and the bundle"),
        (line.contains("--device gpu") && !rankwire::gpu::gpus().is_ok_and(|gpus| !gpus.is_empty()), "needs a GPU"),
        (line.contains("RANKWIRE_TRANSPORT=mpi"), "needs the mpi feature: tests/run-mpi runs it"),
        (line.starts_with("mpirun") && !has_open_mpi(), "needs Open MPI"),
    ];
    needs.into_iter().find_map(|(is_missing, why)| is_missing.then_some(why))
}

fn has_open_mpi() -> bool {
    output(Command::new("mpirun").arg("--version")).is_ok_and(|text| text.starts_with(b"mpirun (Open"))
}

/// It stays ignored with `--ignored`, which runs the long tests.
pub fn ignored(name: String, why: &'static str) -> Trial {
    Trial::ignorable_test(name, move || Ok(Completion::ignored_with(why))).with_ignored_flag(true).with_kind(why)
}
