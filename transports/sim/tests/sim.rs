//! The simulator's own promises. The conformance suite checks it as a transport.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rankwire_core::{ANY_SOURCE, CauseKind, Comm, Error, Result, Tag, Topology, WaitKind};
use rankwire_sim::{Problem, Simulation, When};

const TAG: Tag = Tag::new(5, 1);
const SECOND: Duration = Duration::from_secs(1);

/// Rank 0 returns the others in the order that their messages came.
async fn race(comm: Comm) -> Result<Vec<usize>> {
    let mut order = vec![0; if comm.rank() == 0 { comm.size() - 1 } else { 0 }];
    if comm.rank() > 0 {
        comm.send(&[comm.rank()], 0, TAG).await?;
    }
    for place in order.chunks_mut(1) {
        comm.recv(place, ANY_SOURCE, TAG).await?;
    }
    Ok(order)
}

fn kind<T>(outcome: &Result<T>) -> Option<(usize, CauseKind)> {
    if let Err(Error::RankFailed { rank, cause }) = outcome { Some((*rank, cause.kind)) } else { None }
}

#[test]
fn a_seed_replays_its_run_and_seeds_cover_every_order() {
    let run = |seed| {
        let report = Simulation::new(5).run(seed, race);
        assert_eq!((report.messages, report.bytes), (4, 32));
        (report.schedule, report.elapsed, report.results().unwrap())
    };
    (0..20).for_each(|seed| assert_eq!(run(seed), run(seed)));
    assert_eq!((0..300).map(|seed| run(seed).2).collect::<HashSet<_>>().len(), 24);
}

#[test]
fn time_is_virtual() {
    let year = 365 * 86_400 * SECOND;
    let report = Simulation::new(1).run(0, async |comm| Ok(comm.probe(0, TAG).timeout(year).await));
    assert!(report.elapsed >= year && report.elapsed < year + SECOND);
    assert!(matches!(report.results().unwrap()[..], [Err(Error::Timeout)]));
}

#[test]
fn a_deadlock_names_who_waits_for_whom() {
    let report = Simulation::new(4).budget(0).run(3, async |comm| match comm.rank() {
        0 | 2 => comm.probe(1, TAG).await.map(drop),
        1 => comm.send(&[0u8], 2, Tag::new(6, 0)).await,
        _ => std::future::pending().await,
    });
    assert!(report.elapsed < SECOND);
    let failure = report.results().unwrap_err();
    let Problem::Deadlock(snapshot) = &failure.problem else { panic!("{failure}") };
    assert_eq!((snapshot.cycle(), snapshot.ranks[1].1[0].kind), (vec![1, 2], WaitKind::Send));
    let lines = [
        "seed 3: deadlock".to_string(),
        format!("rank 1 waits to send to rank 2 with {}, beyond its budget", Tag::new(6, 0)),
        format!("rank 2 waits to receive from rank 1 with {TAG}"),
        format!("rank 0 waits to receive from rank 1 with {TAG}"),
        "rank 3 waits for no rank".to_string(),
    ];
    assert_eq!(failure.to_string(), lines.join("\n"));
}

#[test]
fn a_run_that_never_ends_is_stopped_and_freed() {
    let held = Arc::new(());
    let failure = Simulation::new(2).step_limit(1000).explore([0], |comm| {
        let held = held.clone();
        async move {
            while comm.probe(0, TAG).timeout(SECOND).await.is_err() {}
            Ok(held)
        }
    });
    assert!(matches!(failure.unwrap_err().problem, Problem::Endless(_)));
    assert_eq!(Arc::strong_count(&held), 1);
}

#[test]
fn a_loop_with_no_await_is_reported() {
    let failure = Simulation::new(2).explore([0], async |comm| {
        while comm.rank() == 0 && comm.try_probe(1, TAG)?.is_none() {}
        comm.send(&[0u8], 0, TAG).await
    });
    assert!(failure.unwrap_err().to_string().contains("no `await`"));
}

#[test]
fn a_kill_can_fall_between_two_sends() {
    for seed in 0..20 {
        let report = Simulation::new(5).kill(0, When::after_messages(2..3)).run(seed, async |comm| match comm.rank() {
            0 => (1..5).try_for_each(|to| comm.try_send(&[0u8], to, TAG).map(drop)),
            _ => comm.recv(&mut [0u8], 0, TAG).await.map(drop),
        });
        let dead = Some((0, CauseKind::Killed));
        assert!(report.outcomes().unwrap().iter().map(kind).eq([dead, None, None, dead, dead]));
    }
}

#[test]
fn the_seed_picks_a_victim_whom_all_hear_of() {
    let simulation = Simulation::new(40).kill_any(When::between(SECOND..2 * SECOND));
    let victim = |seed| {
        let outcomes = simulation.run(seed, async |comm| comm.probe(ANY_SOURCE, TAG).await).outcomes().unwrap();
        assert!(outcomes.iter().all(|outcome| kind(outcome) == kind(&outcomes[0])), "{outcomes:?}");
        kind(&outcomes[0]).unwrap().0
    };
    assert!((0..20).map(victim).collect::<HashSet<_>>().len() > 5);
}

#[test]
fn both_sides_of_a_partition_go_on() {
    let simulation = Simulation::new(4).partition([2, 3], When::at(SECOND));
    let explored = simulation.explore(0..20, async |comm| {
        let (near, far) = (comm.rank() ^ 1, comm.rank() ^ 2);
        comm.sendrecv(&[0u8], far, &mut [0u8], far, TAG).await?;
        assert_eq!(kind(&comm.probe(far, TAG).await), Some((far, CauseKind::Unreachable)));
        comm.sendrecv(&[0u8], near, &mut [0u8], near, TAG).await
    });
    explored.unwrap();
}

#[test]
fn bad_settings_are_errors() {
    let error = |simulation: Simulation| simulation.explore([1], race).unwrap_err().to_string();
    assert!(error(Simulation::new(0)).contains("bad value for ranks"));
    assert!(error(Simulation::new(2).kill(2, When::at(SECOND))).contains("there is no rank 2"));
}

#[test]
fn the_report_counts_traffic_between_hosts() {
    let simulation = Simulation::new(6).topology(Topology::uniform(2, 1, 3, 3));
    let report = simulation.run(0, race);
    assert_eq!((report.messages, report.inter_host_messages), (5, 3));
    assert_eq!(report.inter_host_bytes, 3 * size_of::<usize>() as u64);
    assert_eq!(Simulation::new(6).run(0, race).inter_host_messages, 0);
}

#[test]
fn a_topology_of_another_size_is_an_error() {
    let failure = Simulation::new(5).topology(Topology::uniform(2, 1, 3, 3)).run(0, race).results().unwrap_err();
    assert!(failure.to_string().contains("it has 6 ranks, and the simulation has 5"), "{failure}");
}
