#[path = "../../crates/gpu/tests/shim/mod.rs"]
mod shim;

use std::process::Command;

use super::*;

/// The first `gpu_rank_count` ranks use a GPU.
fn assert_learns(rank_count: usize, gpu_rank_count: usize) {
    let body = move |comm: Comm| async move {
        let device = if comm.rank() < gpu_rank_count { Some(Device::for_comm(&comm).await?) } else { None };
        train(&comm, device).await
    };
    let accuracies = World::threads(rank_count).run(body).unwrap();
    assert!(accuracies.iter().all(|&accuracy| accuracy == accuracies[0] && accuracy >= LEAST_ACCURACY));
}

#[test]
fn the_model_learns_on_any_number_of_ranks() {
    for rank_count in [1, 3, 8] {
        assert_learns(rank_count, 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_model_learns_on_a_gpu() {
    assert_learns(2, 2);
    assert_learns(3, 1);
}

#[test]
#[ignore = "needs GCC 12 or Clang 15; tests/run installs one and runs this"]
fn the_model_learns_on_the_shim() {
    assert!(shim::can_build(), "there is no compiler for the stand-in");
    let (shim, mut command) = (shim::Shim::build(), Command::new(std::env::current_exe().unwrap()));
    let output = shim.apply(command.args(["--ignored", "on_a_gpu"])).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}
