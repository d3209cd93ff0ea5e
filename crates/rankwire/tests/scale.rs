//! How the collectives' messages grow with the number of ranks, counted in the simulator.

use rankwire::prelude::*;
use rankwire::sim::{Simulation, When};
use rankwire::{Error, Result};

const OPERATIONS: [&str; 19] = [
    "barrier",
    "broadcast",
    "long broadcast",
    "reduce",
    "allreduce",
    "long allreduce",
    "reduce_scatter",
    "scan",
    "exclusive_scan",
    "gather",
    "gatherv",
    "scatter",
    "scatterv",
    "allgather",
    "allgatherv",
    "duplicate",
    "split",
    "cartesian",
    "window",
];

/// Enough elements for the algorithms that cut a payload up.
const LONG: usize = 16 << 10;

/// Calls a collective and checks its result.
async fn call(comm: Comm, operation: &str) -> Result<()> {
    let (rank, size, root) = (comm.rank() as u32, comm.size(), comm.size() / 3);
    let (len, at_root) = (if operation.starts_with("long") { LONG } else { 1 }, comm.rank() == root);
    let ranks = |wanted: bool| (0..if wanted { size as u32 } else { 0 }).collect::<Vec<_>>();
    let mut mine = vec![rank; len];
    let right = match operation.trim_start_matches("long ") {
        "barrier" => comm.barrier().await.map(|()| true)?,
        "broadcast" => comm.broadcast(&mut mine, root).await.map(|()| mine == vec![root as u32; len])?,
        "reduce" => comm.reduce(&mut mine, Max, root).await.map(|()| !at_root || mine == [size as u32 - 1])?,
        "allreduce" => comm.allreduce(mine, Max).await? == vec![size as u32 - 1; len],
        "reduce_scatter" => comm.reduce_scatter(&mut ranks(true), Sum).await? == [rank * size as u32],
        "scan" => comm.scan(&mut mine, Sum).await.map(|()| mine == [(0..=rank).sum::<u32>()])?,
        "exclusive_scan" => comm.exclusive_scan(&mut mine, Sum, 0).await.map(|()| mine == [(0..rank).sum::<u32>()])?,
        "gather" => {
            let mut all = vec![0; ranks(at_root).len()];
            comm.gather(&mine, &mut all, root).await.map(|()| all == ranks(at_root))?
        }
        "gatherv" => comm.gatherv(&mut mine, root).await?.concat() == ranks(at_root),
        "scatter" => {
            mine.fill(u32::MAX);
            comm.scatter(&ranks(at_root), &mut mine, root).await.map(|()| mine == [rank])?
        }
        "scatterv" => {
            let mut all: Vec<_> = ranks(at_root).into_iter().map(|rank| vec![rank]).collect();
            comm.scatterv(&mut all, root).await? == mine
        }
        "allgather" => {
            let mut all = vec![0; size];
            comm.allgather(&mine, &mut all).await.map(|()| all == ranks(true))?
        }
        "allgatherv" => comm.allgatherv(mine).await?.concat() == ranks(true),
        "duplicate" => comm.duplicate().await?.size() == size,
        "split" => comm.split(comm.rank() % 2, 0).await?.is_some_and(|half| half.rank() == comm.rank() / 2),
        "cartesian" => comm.cartesian([0, 0], [true, true]).await.map(|_| true)?,
        "window" => comm.window(mine).await.map(|_| true)?,
        _ => false,
    };
    if right { Ok(()) } else { Err(Error::other(format!("{operation} gave a wrong result"))) }
}

/// No collective takes more than 4 n log2 n messages, and a rank that dies in one leaves nobody waiting.
fn check(size: usize) {
    let bound = 4 * size as u64 * u64::from(size.ilog2());
    for operation in OPERATIONS {
        let counts = [Simulation::new(size), Simulation::new(size).as_threads(size / 16)].map(|world| {
            let report = world.run(1, |comm| call(comm, operation));
            let messages = report.messages;
            report.results().unwrap();
            messages
        });
        println!("{size} ranks, {operation}: {counts:?} messages as processes and as threads");
        assert!(counts.iter().all(|&count| count <= bound), "{operation}: {counts:?} is over {bound}");
    }
    let body = async |comm: Comm| {
        if call(comm.clone(), "allreduce").await.is_ok() {
            let _ = comm.barrier().await;
        }
        comm.recover().await?.allreduce(vec![1], Sum).await
    };
    let report = Simulation::new(size).kill_any(When::after_messages(1..size as u64)).run(1, body);
    println!("{size} ranks, a kill in an allreduce, the recovery and another allreduce: {} messages", report.messages);
    assert!(report.messages <= bound);
    assert!(report.results().unwrap() == vec![[size - 1]; size - 1]);
}

#[test]
fn messages_grow_as_n_log_n() {
    [64, 200].into_iter().for_each(check);
}

#[test]
#[ignore = "long: 4,096 ranks"]
fn messages_are_n_log_n_at_4096_ranks() {
    check(4096);
}
