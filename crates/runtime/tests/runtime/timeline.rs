use std::path::Path;

use rankwire_core::{Comm, Exchange, Operation, Result, Signature};
use rankwire_runtime::{Config, World};
use serde_json::Value;

fn traced(path: &Path) -> World {
    let mut config = Config::default();
    (config.ranks, config.trace) = (Some(3), Some(path.into()));
    World::new(config).unwrap()
}

const HUDDLE: Operation = Operation::synchronizing("Huddle");

fn huddle(comm: Comm) -> Result<()> {
    Ok(Exchange::begin(&comm, None, Signature::new(&HUDDLE))?.finish(Ok(()))?)
}

/// Each rank has a track of its own, with its collective inside it.
fn check(path: &Path) {
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    for rank in ["rank 0", "rank 1", "rank 2"] {
        let track = &events.iter().find(|event| event["name"] == rank).expect(rank)["id"];
        let slices = events.iter().filter(|event| event["id"] == *track);
        let slices: Vec<_> =
            slices.map(|event| [&event["ph"], &event["name"]].map(|it| it.as_str().unwrap())).collect();
        assert_eq!(slices, [["b", rank], ["b", "Huddle"], ["e", "Huddle"], ["e", rank]]);
    }
}

/// One test, since a process records one file at a time.
#[test]
fn each_world_in_turn_writes_a_complete_timeline() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    traced(&path("run.json")).run(|comm| async { huddle(comm) }).unwrap();
    traced(&path("run.json")).run_blocking(huddle).unwrap();
    for _ in 0..2 {
        runtime.block_on(traced(&path("run.json")).run_async(|comm| async { huddle(comm) })).unwrap();
    }
    ["run.json", "run.2.json", "run.3.json", "run.4.json"].into_iter().for_each(|name| check(&path(name)));

    for (path, problem) in [(path("missing/run.json"), "No such file"), ("/dev/full".into(), "No space")] {
        let error = traced(&path).run_blocking(huddle).unwrap_err().to_string();
        assert!(error.contains(&format!("cannot write {}: {problem}", path.display())), "{error}");
    }
}
