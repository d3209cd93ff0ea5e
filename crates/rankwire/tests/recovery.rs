//! The recovery protocol, mostly under the simulator, with faults at every point of it.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire::prelude::*;
use rankwire::sim::{Simulation, When};
use rankwire::transport::{Communicator, Connection, Payload, Wakes};
use rankwire::{Config, Error, Group, Rank, Result};

/// Far longer than any recovery takes in virtual time.
const LONG: Duration = Duration::from_secs(60);

async fn pause(comm: &Comm, duration: Duration) {
    comm.endpoint().settings().clock.sleep(duration).await;
}

/// The members of each generation of communicators, which must be the same on every rank that gets one.
#[derive(Default)]
struct History(RefCell<Vec<Group>>);

impl History {
    async fn recover(&self, comm: &Comm, generation: usize) -> Result<Comm> {
        let (next, mut groups) = (comm.recover().await?, self.0.borrow_mut());
        if groups.len() == generation {
            groups.push(next.group().clone());
        }
        assert_eq!(next.group(), &groups[generation], "generation {generation}");
        Ok(next)
    }

    /// Recovers until a barrier works after every fault has struck.
    async fn settle(&self, mut comm: Comm) -> Result<Group> {
        for generation in 0.. {
            comm = self.recover(&comm, generation).await?;
            pause(&comm, LONG).await;
            if comm.barrier().await.is_ok() {
                break;
            }
        }
        Ok(comm.group().clone())
    }
}

fn during_recovery(size: usize) -> When {
    When::after_messages(0..9 * size as u64)
}

/// Returns the ranks that went on, having checked why the others did not.
fn survivors(seed: u64, outcomes: Vec<Result<Group>>) -> Vec<Rank> {
    let ranks: Vec<Rank> = (0..outcomes.len()).filter(|&rank| outcomes[rank].is_ok()).collect();
    for (rank, outcome) in outcomes.iter().enumerate() {
        match outcome {
            Ok(group) => assert!(group.rank_of(rank).is_some(), "seed {seed}"),
            Err(Error::Excluded { .. }) => {}
            Err(error) => assert!(error.to_string().contains("was killed"), "seed {seed}: {error}"),
        }
    }
    ranks
}

fn kills(seeds: Range<u64>) {
    for seed in seeds {
        let (size, history) = (4 + seed as usize % 6, History::default());
        let when = || When::after_messages(0..6 * size as u64);
        let victims = [0, 1, size - 1 - seed as usize % 2];
        let world = victims.iter().fold(Simulation::new(size), |world, &rank| world.kill(rank, when()));
        let survivors = survivors(seed, world.run(seed, |comm| history.settle(comm)).outcomes().unwrap());
        assert!((0..size).all(|rank| victims.contains(&rank) || survivors.contains(&rank)), "seed {seed}");
    }
}

/// The ranks return as soon as they have a communicator, so latecomers cannot ask them for it.
fn early_leavers(seeds: Range<u64>) {
    for seed in seeds {
        let (size, history) = (3 + seed as usize % 5, History::default());
        let world = Simulation::new(size).kill(0, during_recovery(size)).kill_any(during_recovery(size));
        let body = async |comm: Comm| {
            if (seed >> 3) as usize % 8 != comm.rank() {
                history.recover(&comm, 0).await?;
            }
            Ok(())
        };
        for error in world.run(seed, body).outcomes().unwrap().into_iter().filter_map(Result::err) {
            assert!(error.to_string().contains("was killed"), "seed {seed}: {error}");
        }
    }
}

fn partitions(seeds: Range<u64>) {
    for seed in seeds {
        let (size, history) = (2 + seed as usize % 7, History::default());
        let (cut, rest): (Vec<Rank>, Vec<Rank>) = (0..size).partition(|rank| (seed / 7) >> rank & 1 == 1);
        let world = Simulation::new(size).partition(cut.clone(), When::after_messages(0..8 * (size as u64 - 1)));
        let majority = [cut, rest].into_iter().find(|side| 2 * side.len() > size).unwrap_or_default();
        let outcomes = world.run(seed, |comm| history.settle(comm)).outcomes().unwrap();
        assert_eq!(survivors(seed, outcomes), majority, "seed {seed}");
    }
}

/// Anything may be left, but never two communicators, and never a rank that waits.
fn mayhem(seeds: Range<u64>) {
    let mut survived = 0;
    for seed in seeds.clone() {
        let (size, history) = (5 + seed as usize % 5, History::default());
        let mut random = SmallRng::seed_from_u64(seed);
        let picks: [u32; 12] = random.random();
        let pick = |index: u64| picks[index as usize] as usize;
        let when = || When::after_messages(0..6 * size as u64);
        let world = Simulation::new(size).kill_any(when()).partition([pick(0) % size], when());
        // Single links break too, so that ranks disagree on who is reachable.
        let body = async |comm: Comm| {
            let break_links = async {
                for link in (1..=seed % 4).filter(|&link| pick(link) % size == comm.rank()) {
                    pause(&comm, Duration::from_micros(pick(link + 4) as u64 % 200)).await;
                    comm.sever((comm.rank() + 1 + pick(link + 8) % (size - 1)) % size)?;
                }
                std::future::pending().await
            };
            futures_lite::future::or(history.settle(comm.clone()), break_links).await
        };
        survived += u64::from(!survivors(seed, world.run(seed, body).outcomes().unwrap()).is_empty());
    }
    assert!(2 * survived > seeds.end - seeds.start, "only {survived} runs had survivors");
}

/// The messages for each rank of a recovery from these faults.
fn cost(size: usize, faults: impl Fn(Simulation) -> Simulation) -> u64 {
    let body = async |comm: Comm| {
        pause(&comm, LONG).await;
        let result = comm.recover().await;
        pause(&comm, LONG).await;
        result.map(drop)
    };
    let report = faults(Simulation::new(size)).run(size as u64, body);
    let messages = report.messages;
    assert!(2 * report.outcomes().unwrap().iter().flatten().count() > size);
    messages / size as u64
}

fn linear_cost(size: usize) {
    let start = || When::at(Duration::ZERO);
    let costs = [
        cost(size, |world| world.kill(size / 2, start())),
        cost(size, |world| world.kill(0, When::after_messages(5 * size as u64..6 * size as u64)).kill(1, start())),
        cost(size, |world| world.partition((0..size / 8).map(|rank| 2 * rank), start())),
    ];
    assert!(costs[0] <= 9 && costs.iter().all(|&cost| cost <= 18), "{costs:?}");
}

#[test]
fn survivors_agree_when_leaders_are_killed() {
    kills(0..1500);
}

#[test]
fn latecomers_agree_with_ranks_that_have_finished() {
    early_leavers(0..1500);
}

#[test]
fn only_a_majority_goes_on_after_a_partition() {
    partitions(0..1800);
}

#[test]
fn kills_partitions_and_broken_links_leave_at_most_one_communicator() {
    mayhem(0..1500);
}

/// Only the receiver of the bad frame knows that anything is wrong.
#[test]
fn a_corrupt_rank_may_still_be_running() {
    for (size, from, to, expected) in [(3, 1, 0, 2), (3, 0, 2, 2), (4, 1, 2, 3), (2, 1, 0, 0), (2, 0, 1, 0)] {
        let mut ports = rankwire_threads::connect(size, false);
        ports[from].send(to, &bytemuck::Zeroable::zeroed(), Payload::Inline(&[]), &mut Wakes::new());
        let ends = ports.into_iter().map(|port| Box::new(port) as _).collect();
        let world = World::over(Connection { ends, ranks_per_core: 1, cores: 0 }, Config::default());
        let sizes = world.run(|comm| async move {
            match comm.recover().await {
                Err(Error::Excluded { .. }) => Ok(None),
                survivors => survivors?.allreduce(vec![1], Sum).await.map(|sum| Some(sum[0])),
            }
        });
        assert_eq!(Vec::from_iter(sizes.unwrap().into_iter().flatten()), vec![expected; expected], "{from} to {to}");
    }
}

#[test]
fn messages_grow_linearly() {
    [64, 512].into_iter().for_each(linear_cost);
}

#[test]
#[ignore = "long: 4,096 ranks"]
fn messages_are_linear_at_4096_ranks() {
    linear_cost(4096);
}

#[test]
#[ignore = "long: 160,000 seeds"]
fn many_more_seeds() {
    [kills, early_leavers, partitions, mayhem].into_iter().for_each(|scenario| scenario(2000..42_000));
}

/// A call with an id has bare signatures on their way, which are as empty as a block may be.
#[test]
fn a_revoked_collective_takes_no_signature_for_data() {
    for seed in 0..300 {
        let report = Simulation::new(3).run(seed, |comm| async move {
            pause(&comm, Duration::from_micros((37 + 11 * comm.rank() as u64) * seed % 300)).await;
            let gathered = comm.with_id(1).allgatherv(vec![comm.rank() as u8]).await;
            if comm.rank() == 1 {
                comm.revoke();
            }
            Ok(gathered.map_or_else(|error| matches!(error, Error::Poisoned { .. }), |all| all == [[0], [1], [2]]))
        });
        assert_eq!(report.results().unwrap(), [true; 3], "seed {seed}");
    }
}
