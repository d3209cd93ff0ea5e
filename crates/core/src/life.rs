//! A rank's body from its start to its end, and the result of a run. For runtimes and simulators.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_lite::FutureExt;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::transport::Fate;
use crate::{Cause, CauseKind, Endpoint, Error, Rank, Result};

/// How long a rank that fails on a poisoned communicator waits to learn whether the poisoning rank failed. That rank
/// has only to unwind, but one that goes on may itself be waiting for this one.
const TRIGGER_TIMEOUT: Duration = Duration::from_secs(1);
const TRIGGER_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The other rank that a failure is a consequence of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trigger {
    /// Its world rank.
    pub rank: Rank,
    /// Its failure, if that was known. Otherwise it had poisoned a communicator or finished, and may have failed since.
    pub cause: Option<Cause>,
}

/// How one rank ended.
#[derive(Debug)]
pub enum Ending<T> {
    /// With its result, and the failed ranks that it had acknowledged.
    Returned(T, Vec<Rank>),
    /// With its cause, the error if it returned one, and its trigger if it failed because of another rank.
    Failed(Cause, Option<Error>, Option<Trigger>),
}

/// Tells the peers however the rank ends.
struct Guard<T, R: FnOnce(Ending<T>)> {
    endpoint: Endpoint,
    record: Option<R>,
    result: std::marker::PhantomData<fn(T)>,
}

impl<T, R: FnOnce(Ending<T>)> Guard<T, R> {
    fn end(&mut self, ending: Ending<T>) -> Fate {
        let fate = match &ending {
            Ending::Returned(..) => Fate::Finished,
            Ending::Failed(cause, ..) => Fate::Failed(cause.clone()),
        };
        if let Some(record) = self.record.take() {
            record(ending);
            self.endpoint.close(&fate);
        }
        fate
    }
}

impl<T, R: FnOnce(Ending<T>)> Drop for Guard<T, R> {
    fn drop(&mut self) {
        if self.record.is_some() {
            self.end(Ending::Failed(stopped(), None, None));
        }
    }
}

/// The cause of a rank whose life was dropped.
pub fn stopped() -> Cause {
    Cause::new(CauseKind::Killed, "the host program stopped it")
}

/// Runs `body` as the rank behind `endpoint`. When that returns, panics or is dropped, calls `record` and then ends the
/// rank.
pub fn live<T, F: Future<Output = Result<T>>>(
    endpoint: Endpoint,
    body: impl FnOnce() -> F,
    record: impl FnOnce(Ending<T>),
) -> impl Future<Output = Fate> {
    let mut guard = Guard { endpoint, record: Some(record), result: std::marker::PhantomData };
    async move {
        let run = guard.endpoint.drive(async {
            let result = body().await?;
            guard.endpoint.check_last_collectives().await.map(|()| result)
        });
        let (cause, error) = match AssertUnwindSafe(run).catch_unwind().await {
            Ok(Ok(result)) => return guard.end(Ending::Returned(result, guard.endpoint.acknowledged_failures())),
            Ok(Err(error)) => (Cause::new(CauseKind::Errored, describe(&error)), Some(error)),
            Err(panic) => (Cause::new(CauseKind::Panicked, panic_message(&*panic)), None),
        };
        let blamed = find_blamed_rank(&guard.endpoint, error.as_ref());
        // A rank that fails inside a collective poisons it first. Only within one process is its ending seen anyway.
        if let Some(rank) = blamed.filter(|_| !guard.endpoint.settings().one_process) {
            wait_for_end(&guard.endpoint, rank).await;
        }
        let trigger = find_trigger(&guard.endpoint, blamed, error.as_ref());
        guard.end(Ending::Failed(cause, error, trigger))
    }
}

/// The other rank that `error` names, or else the last that an operation's error did: the body may have wrapped that
/// error, or panicked on it.
fn find_blamed_rank(endpoint: &Endpoint, error: Option<&Error>) -> Option<Rank> {
    let world = endpoint.world();
    let named = match error {
        Some(
            &(Error::RankFailed { rank, .. }
            | Error::Poisoned { rank, .. }
            | Error::RankFinished { rank }
            | Error::CommunicatorDropped { rank }
            | Error::CollectiveFailed { rank, .. }),
        ) => Some(rank),
        _ => None,
    };
    named.filter(|&rank| rank != world.rank() && rank < world.size()).or(endpoint.0.lock().protocol.membership.blamed)
}

async fn wait_for_end(endpoint: &Endpoint, rank: Rank) {
    for _ in 0..TRIGGER_TIMEOUT.as_millis() / TRIGGER_POLL_INTERVAL.as_millis() {
        endpoint.catch_up();
        if endpoint.0.lock().get_limits(rank as u32).is_err() {
            return;
        }
        endpoint.settings().clock.sleep(TRIGGER_POLL_INTERVAL).await;
    }
}

fn find_trigger(endpoint: &Endpoint, blamed: Option<Rank>, error: Option<&Error>) -> Option<Trigger> {
    let engine = endpoint.0.lock();
    let failures = &engine.protocol.membership.failures;
    // A failed body that no operation reported may be a consequence of this rank's own poison. A lost process is not,
    // and its loss is timed too late to be ordered.
    let is_lost = |cause: &Cause| !matches!(cause.kind, CauseKind::Panicked | CauseKind::Errored);
    // Transports report a failure before its consequences.
    let first = failures.iter().find(|it| !it.is_acknowledged && (blamed.is_some() || is_lost(&it.cause)));
    if let Some(first) = first {
        return Some(Trigger { rank: first.rank, cause: Some(first.cause.clone()) });
    }
    let rank = blamed?;
    let cause = failures.iter().find(|failure| failure.rank == rank).map(|failure| failure.cause.clone());
    // An acknowledged failure counts only if the body returned it.
    (cause.is_none() || matches!(error, Some(Error::RankFailed { .. }))).then_some(Trigger { rank, cause })
}

/// Follows triggers from the `earliest` failure to one that has none. If they form a cycle, returns the first member
/// reached: a rank that poisoned a communicator went on, and failed only because its peer did.
pub fn find_first_cause(earliest: usize, get_trigger: impl Fn(usize) -> Option<usize>) -> usize {
    let (mut current, mut visited) = (earliest, FxHashSet::default());
    while visited.insert(current)
        && let Some(trigger) = get_trigger(current)
    {
        current = trigger;
    }
    current
}

/// The results in rank order, or the first cause of a failure that no survivor acknowledged. `endings` are in the order
/// that they happened.
pub fn conclude<T>(endings: Vec<(Rank, Ending<T>)>) -> Result<Vec<T>> {
    let (mut results, mut failures, mut recovered) = (Vec::new(), Vec::new(), FxHashSet::default());
    for (rank, ending) in endings {
        match ending {
            Ending::Returned(result, acknowledged) => {
                results.push((rank, result));
                recovered.extend(acknowledged);
            }
            Ending::Failed(cause, error, trigger) => failures.push((rank, cause, error, trigger)),
        }
    }
    failures.retain(|(rank, ..)| !recovered.contains(rank));
    if failures.is_empty() {
        results.sort_unstable_by_key(|(rank, _)| *rank);
        return Ok(results.into_iter().map(|(_, result)| result).collect());
    }
    let indices: FxHashMap<_, _> = failures.iter().enumerate().map(|(index, (rank, ..))| (*rank, index)).collect();
    let first = find_first_cause(0, |index| indices.get(&failures[index].3.as_ref()?.rank).copied());
    let (rank, cause, error, trigger) = failures.swap_remove(first);
    let remote_trigger = trigger.filter(|it| !indices.contains_key(&it.rank) && !recovered.contains(&it.rank));
    match (remote_trigger, error) {
        (Some(Trigger { rank, cause: Some(cause) }), _) => Err(Error::RankFailed { rank, cause }),
        (_, Some(error @ (Error::RankFailed { .. } | Error::Mismatch { .. }))) => Err(error),
        _ => Err(Error::RankFailed { rank, cause }),
    }
}

/// The error with its sources, cut short, since a chain of echoes quotes each before it.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    const LONGEST: usize = 2000;
    let chain = std::iter::successors(Some(error), |error| error.source());
    let text = chain.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    text.chars().take(LONGEST).collect()
}

/// The text of a caught panic.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
