//! Ranks that Open MPI's launcher starts.

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::*;
use crate::{children, worlds};

const SYSTEM_MPIRUN: &str = "mpirun.openmpi";

pub fn trials() -> Vec<Trial> {
    let require = |mpirun: &str, kind: &'static str, trials: Vec<Trial>| {
        let is_missing = !create_launcher(mpirun).arg("--version").output().is_ok_and(|it| it.status.success());
        trials.into_iter().map(move |it| it.with_ignored_flag(is_missing).with_kind(if is_missing { kind } else { "" }))
    };
    let system = trials![children_of_ranks_get_threads_under_mpirun, a_world_configured_in_code_joins_under_mpirun];
    let prefixed = trials![libpmix_is_found_in_the_prefix_of_mpirun];
    require(SYSTEM_MPIRUN, "needs Open MPI and namespaces", system)
        .chain(require(&get_prefixed_mpirun(), "needs RANKWIRE_TEST_UCX and namespaces", prefixed))
        .collect()
}

fn get_prefixed_mpirun() -> String {
    format!("{}/bin/mpirun", std::env::var("RANKWIRE_TEST_UCX").unwrap_or("/nonexistent".into()))
}

/// `mpirun` listens on every device, so it gets a network namespace with only loopback.
fn create_launcher(mpirun: &str) -> Command {
    let script = r#"PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$0" "$@""#;
    let mut command = create_command(&["unshare", "--user", "--map-root-user", "--net", "sh", "-c", script, mpirun]);
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", "2"]);
    command
}

fn children_of_ranks_get_threads_under_mpirun() {
    children::check_children(&mut create_launcher(SYSTEM_MPIRUN), 1);
}

fn a_world_configured_in_code_joins_under_mpirun() {
    worlds::check_configured_world(&mut create_launcher(SYSTEM_MPIRUN), 0);
}

fn libpmix_is_found_in_the_prefix_of_mpirun() {
    // The loader finds this empty file first, so the system's library cannot be loaded.
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("libpmix.so.2"), "").unwrap();
    let library_path = format!("LD_LIBRARY_PATH={}", directory.path().display());
    // The first wrapper leaves only the launcher's memory map to go by, and the second only its variable.
    for wrapper in [&["env", "-u", "OMPI_LIBDIR_LOC"][..], &["unshare", "--pid", "--fork", "--mount-proc"]] {
        let mut launcher = create_launcher(&get_prefixed_mpirun());
        launcher.args(wrapper).args(["env", &library_path, "UCX_NET_DEVICES=lo"]).args(program("sum", 1));
        assert_eq!(run(&mut launcher).lines(), ["[[2]]"; 2]);
    }
}
