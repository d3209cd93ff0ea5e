//! Runs the cases that force each algorithm in the simulator, at every size up to 33 and on several layouts.

use libtest_mimic::Trial;
use rankwire::Topology;
use rankwire::sim::Simulation;
use rankwire_core::{Cpu, ProcessLayout};

const MAX_SIZE: usize = 33;

/// A name, and the topology for a number of ranks.
type Layout = (&'static str, fn(usize) -> Topology);

const LAYOUTS: [Layout; 5] = [
    ("threads", |size| Topology::uniform(1, 1, size, size.div_ceil(2))),
    ("uneven-hosts", create_uneven_hosts),
    ("processes", |size| Topology::uniform(1, size, 1, size.div_ceil(3))),
    ("alternating-hosts", |size| create_topology(size, |process| (process % 3, 1 + process % 2))),
    ("one-host", |size| create_topology(size, |process| (0, 2 + process % 3))),
];

/// `describe(process)` is that process's host and number of ranks. Each rank has a core.
fn create_topology(size: usize, describe: fn(usize) -> (usize, usize)) -> Topology {
    let mut end = 0;
    Topology::new((0..).map(describe).map_while(|(host, rank_count)| {
        let start = end;
        end = size.min(start + rank_count);
        (start < end).then(|| ProcessLayout {
            host,
            rank_count: end - start,
            cpus: (start..end).map(Cpu::flat).collect(),
        })
    }))
}

/// Hosts of two processes, of one to three ranks each.
pub fn create_uneven_hosts(size: usize) -> Topology {
    create_topology(size, |process| (process / 2, [2, 1, 3][process % 3]))
}

pub fn list_trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for case in rankwire_conformance::cases() {
        let Some(name) = case.name.strip_prefix("algorithms::") else { continue };
        for (layout_index, (layout_name, create_layout)) in LAYOUTS.into_iter().enumerate() {
            for size in 1..=MAX_SIZE {
                // The long tier has the other combinations of layout and size.
                let is_quick = match name {
                    "short_inputs_under_each_algorithm" => layout_index == size % 2 || size <= 9,
                    "segmented_inputs_under_each_algorithm" => {
                        layout_index == size % LAYOUTS.len() && (size <= 8 || size % 8 == 1)
                    }
                    "subcommunicators_in_any_order" => size % 4 == 1 && layout_index == 1 + size / 4 % 2 * 2,
                    _ => (layout_index, size) == (1, 5),
                };
                let run = move || {
                    let report = Simulation::new(size).topology(create_layout(size)).run(size as u64, case.body);
                    Ok(report.results().map(drop)?)
                };
                let trial = Trial::test(format!("sim-matrix::{layout_name}::{name}::n{size}"), run);
                trials.push(trial.with_ignored_flag(!is_quick).with_kind(if is_quick { "" } else { "long" }));
            }
        }
    }
    trials
}
