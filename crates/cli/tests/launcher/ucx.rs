//! The commands on UCX. The transport's own tests are with the conformance suite.

use libtest_mimic::Trial;

use crate::support::*;
use crate::{children, first_cause, worlds};

pub fn trials() -> Vec<Trial> {
    let missing = rankwire_ucx::version().is_err();
    let trials = trials![
        bench_starts_its_ranks_on_ucx,
        a_ucx_job_stays_on_loopback,
        info_gives_the_version_of_ucx,
        the_first_cause_is_named_on_ucx,
        the_first_cause_is_named_despite_delays_on_ucx,
        an_exit_during_the_start_is_the_first_cause,
        an_exit_before_joining_is_an_error_for_the_rest,
        children_of_ranks_get_threads_on_ucx,
        children_of_ranks_get_threads_in_a_job_configured_by_variables,
        a_rank_can_start_a_job_of_its_own,
        a_world_configured_in_code_joins_on_ucx,
        survivors_recover_on_ucx
    ];
    let kind = if missing { "needs UCX" } else { "" };
    trials.into_iter().map(|trial| trial.with_ignored_flag(missing).with_kind(kind)).collect()
}

fn bench_starts_its_ranks_on_ucx() {
    let ended = run(&mut rankwire("bench barrier -n 3 --transport ucx --json"));
    let row: serde_json::Value = serde_json::from_str(&ended.lines().concat()).unwrap();
    assert!(row["transport"] == "ucx" && row["ranks"] == 3 && ended.err.is_empty(), "{ended:?}");
}

fn a_ucx_job_stays_on_loopback() {
    let mut job = script("-n 2 --transport ucx", "echo $UCX_NET_DEVICES ${RANKWIRE_ROOT%:*}");
    assert_eq!(run(job.env_remove("UCX_NET_DEVICES")).lines(), ["lo 127.0.0.1"; 2]);
}

fn the_first_cause_is_named_on_ucx() {
    crate::deaths::check_first_failure("ucx");
}

fn the_first_cause_is_named_despite_delays_on_ucx() {
    first_cause::check_delays("ucx");
}

fn an_exit_during_the_start_is_the_first_cause() {
    first_cause::check_exit_during_start();
}

fn an_exit_before_joining_is_an_error_for_the_rest() {
    for (rank, status) in [(0, 0), (0, 3), (2, 0), (2, 3)] {
        let text = format!(r#"[ $RANKWIRE_RANK != {rank} ] || exit {status}; exec "$0" "$@""#);
        let mut job = script("-n 3 --transport ucx --keep-going", &text);
        let ended = run(job.args(program("sum", 1)).env("RANKWIRE_START_TIMEOUT", "1h"));
        let error = format!("rank {rank} did not join the job: its process ended with exit status {status}");
        assert_eq!(ended.err.lines().filter(|it| it.starts_with(&format!("error: {error}"))).count(), 2, "{ended:?}");
        let report = ended.err.lines().find(|line| line.starts_with("rankwire: ")).unwrap_or_default();
        assert!(ended.code == Some(status.max(1)) && report.contains(&format!("rank {rank} ")), "{ended:?}");
    }
}

fn children_of_ranks_get_threads_on_ucx() {
    children::check_children(&mut rankwire("run -n 2 --transport ucx --"), 2);
}

/// The launcher only supplies the root address. The job looks like a Slurm step without PMIx.
fn children_of_ranks_get_threads_in_a_job_configured_by_variables() {
    let mut launcher = rankwire("run -n 2 --transport ucx -- env -u RANKWIRE_JOURNAL -u RANKWIRE_TRANSPORT");
    children::check_children(launcher.args(["SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=2"]), 1);
}

fn a_rank_can_start_a_job_of_its_own() {
    children::check_nested_job(&mut rankwire("run -n 2 --transport ucx --"));
}

fn a_world_configured_in_code_joins_on_ucx() {
    for index in 0..worlds::TRANSPORTS.len() {
        worlds::check_configured_world(&mut rankwire("run -n 2 --transport ucx --"), index);
    }
}

fn survivors_recover_on_ucx() {
    crate::deaths::check_recovery("ucx");
}

fn info_gives_the_version_of_ucx() {
    assert!(run(&mut rankwire("info")).lines().iter().any(|line| line.starts_with("ucx") && line.contains("UCX 1.")));
}
