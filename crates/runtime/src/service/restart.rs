//! Whether, when and with whom a failed rank is restarted.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rankwire_core::{Cause, Rank};
use tokio::sync::watch;

/// Which ranks a failure restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RestartStrategy {
    /// The rank that failed. The others keep their state.
    #[default]
    OneForOne,
    /// Every rank, for state that the ranks build together. The others are stopped at their next `await`.
    OneForAll,
}

#[derive(Clone, Copy)]
pub(super) struct RestartPolicy {
    pub max_count: usize,
    pub period: Duration,
    pub initial_delay: Duration,
    pub max_delay: Duration,
    pub strategy: RestartStrategy,
}

impl Default for RestartPolicy {
    fn default() -> RestartPolicy {
        RestartPolicy {
            max_count: 0,
            period: Duration::ZERO,
            initial_delay: Duration::from_millis(10),
            max_delay: Duration::from_secs(5),
            strategy: RestartStrategy::default(),
        }
    }
}

/// One rank's restarts.
#[derive(Default)]
pub(super) struct RestartHistory {
    /// When those within the period were.
    times: VecDeque<Instant>,
    /// How many incarnations in a row have been unhealthy.
    unhealthy_count: u32,
}

impl RestartHistory {
    /// Records a failure, and returns the delay before the restart. `None` if the rank has reached its limit.
    pub fn record_failure(&mut self, policy: &RestartPolicy, was_healthy: bool) -> Option<Duration> {
        let now = Instant::now();
        while self.times.pop_front_if(|time| now - *time >= policy.period).is_some() {}
        self.times.push_back(now);
        let exponent = if was_healthy { 0 } else { self.unhealthy_count };
        self.unhealthy_count = exponent.saturating_add(1);
        let delay = policy.initial_delay.saturating_mul(2u32.saturating_pow(exponent)).min(policy.max_delay);
        // The jitter keeps ranks that failed together from all loading their state at once.
        (self.times.len() <= policy.max_count).then(|| delay / 2 + (delay / 2).mul_f64(fastrand::f64()))
    }
}

/// Has all ranks stop before any starts again, so that no new rank meets an old one.
pub(super) struct RestartBarrier(watch::Sender<Generation>);

struct Generation {
    number: u64,
    /// The ranks that have not ended for good, and those of them that have stopped.
    member_count: usize,
    stopped_count: usize,
    trigger: Option<Trigger>,
}

/// The failure that causes a restart, and the delay before that.
#[derive(Clone)]
pub(super) struct Trigger {
    pub rank: Rank,
    pub cause: Cause,
    pub delay: Duration,
}

impl RestartBarrier {
    pub fn new(member_count: usize) -> RestartBarrier {
        RestartBarrier(watch::Sender::new(Generation { number: 0, member_count, stopped_count: 0, trigger: None }))
    }

    /// Returns the trigger of the restart that is under way, or else begins the one that `create_trigger` returns.
    pub fn join_or_begin(&self, create_trigger: impl FnOnce() -> Option<Trigger>) -> Option<Trigger> {
        let mut trigger = None;
        self.0.send_modify(|generation| {
            generation.trigger = generation.trigger.take().or_else(create_trigger);
            trigger.clone_from(&generation.trigger);
        });
        trigger
    }

    pub async fn wait_for_trigger(&self) -> Trigger {
        let mut receiver = self.0.subscribe();
        let generation = receiver.wait_for(|generation| generation.trigger.is_some()).await;
        generation.ok().and_then(|generation| generation.trigger.clone()).expect("the sender outlives the wait")
    }

    /// Waits until every member has stopped.
    pub async fn wait_for_others(&self) {
        let number = self.update(|generation| generation.stopped_count += 1);
        drop(self.0.subscribe().wait_for(|generation| generation.number != number).await);
    }

    /// A rank has ended for good.
    pub fn leave(&self) {
        self.update(|generation| generation.member_count -= 1);
    }

    /// Returns the number of the generation that it changed.
    fn update(&self, change: impl FnOnce(&mut Generation)) -> u64 {
        let mut number = 0;
        self.0.send_modify(|generation| {
            number = generation.number;
            change(generation);
            if generation.stopped_count == generation.member_count {
                (generation.number, generation.stopped_count, generation.trigger) = (number + 1, 0, None);
            }
        });
        number
    }
}

#[test]
fn the_delay_doubles_with_jitter_until_a_rank_is_healthy() {
    let policy = RestartPolicy { max_count: 50, period: Duration::MAX, ..RestartPolicy::default() };
    let mut history = RestartHistory::default();
    for exponent in 0..40 {
        let nominal = Duration::from_millis((10u64 << exponent).min(5000));
        assert!((nominal / 2..=nominal).contains(&history.record_failure(&policy, false).unwrap()));
    }
    let delays: Vec<_> = (0..10).map(|_| history.record_failure(&policy, true).unwrap()).collect();
    assert!(delays.iter().all(|delay| *delay <= policy.initial_delay) && delays.iter().any(|it| *it != delays[0]));
    assert_eq!(history.record_failure(&policy, true), None);
}
