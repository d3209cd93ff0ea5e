//! Where a service is in its life: which ranks are ready, whether it is shutting down, and how it ended.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_lite::{Stream, StreamExt, stream};
use rankwire_core::{Cause, Error, Rank, Result};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};

/// How long the ranks have to stop in a shutdown that the program did not ask for.
pub(super) const DEFAULT_SHUTDOWN_DEADLINE: Duration = Duration::from_secs(30);
/// How many events a subscriber may be behind before it misses some.
const EVENT_CAPACITY: usize = 1024;

/// A change in a service, from [`Service::events`](super::Service::events).
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment explains its fields")]
pub enum ServiceEvent {
    /// The rank has begun to take requests, after this many `restarts`.
    RankReady { rank: Rank, restarts: usize },
    /// The rank has failed. It is started again after `restart_delay`, or with `None` stays failed
    /// unless its process is replaced.
    RankFailed { rank: Rank, cause: Cause, restart_delay: Option<Duration> },
    /// The rank has returned.
    RankFinished { rank: Rank },
    /// This process takes no more requests, and its ranks have until `deadline` from now to end.
    ShutdownBegan { deadline: Duration },
    /// The last event, with what [`Service::ended`](super::Service::ended) returns.
    Ended { outcome: Result<()> },
    /// The subscriber was too slow, and has missed `count` events.
    Lagged { count: u64 },
}

/// What this process's program does with its handle.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum HostRole {
    #[default]
    Unknown,
    /// It waits for the service to end, and has made no request since it began to.
    Passive,
    /// It makes requests although it waits.
    Active,
}

pub(super) struct Lifecycle {
    /// How many ranks must be ready for the service to be.
    rank_count: usize,
    status: watch::Sender<Status>,
    events: broadcast::Sender<ServiceEvent>,
    /// What was last reported of each rank of another process: its restart count, and whether it had ended.
    remote_stages: Mutex<BTreeMap<Rank, (u32, bool)>>,
    /// Copies for the path of each request.
    is_shutting_down: AtomicBool,
    is_passive: AtomicBool,
    failure_count: AtomicUsize,
    unsettled_count: AtomicUsize,
}

#[derive(Default)]
struct Status {
    /// The last event of each rank that has had one.
    ranks: BTreeMap<Rank, ServiceEvent>,
    ready_count: usize,
    /// Why the service will never be ready again.
    refusal: Option<Error>,
    shutdown_deadline: Option<Duration>,
    shutdown_start: Option<Instant>,
    host_role: HostRole,
    outcome: Option<Result<()>>,
}

impl Lifecycle {
    pub fn new(rank_count: usize) -> Lifecycle {
        let (status, remote_stages, is_shutting_down, is_passive, failure_count, unsettled_count) = Default::default();
        let events = broadcast::Sender::new(EVENT_CAPACITY);
        Lifecycle {
            rank_count,
            status,
            events,
            remote_stages,
            is_shutting_down,
            is_passive,
            failure_count,
            unsettled_count,
        }
    }

    pub fn report_ready(&self, rank: Rank, restarts: usize) {
        self.report(rank, ServiceEvent::RankReady { rank, restarts }, None);
    }

    pub fn report_finished(&self, rank: Rank) {
        self.report(rank, ServiceEvent::RankFinished { rank }, Some(Error::RankFinished { rank }));
    }

    /// Call it once the rank's peers can see the failure.
    pub fn report_failed(&self, rank: Rank, cause: Cause, restart_delay: Option<Duration>) {
        self.failure_count.fetch_add(1, Release);
        let refusal = restart_delay.is_none().then(|| Error::RankFailed { rank, cause: cause.clone() });
        self.report(rank, ServiceEvent::RankFailed { rank, cause, restart_delay }, refusal);
    }

    /// Reports a rank of another process, unless the same or something later has been reported of it. The failure of
    /// one that `is_replaceable` leaves the service able to become ready again.
    pub fn report_remote(&self, rank: Rank, restart_count: u32, end: Option<&Error>, is_replaceable: bool) {
        let stage = (restart_count, end.is_some());
        let mut stages = self.remote_stages.lock().unwrap_or_else(PoisonError::into_inner);
        if stages.get(&rank) >= Some(&stage) {
            return;
        }
        stages.insert(rank, stage);
        match end {
            None => self.report_ready(rank, restart_count as usize),
            Some(Error::RankFailed { cause, .. }) if is_replaceable => {
                self.failure_count.fetch_add(1, Release);
                self.report(rank, ServiceEvent::RankFailed { rank, cause: cause.clone(), restart_delay: None }, None);
            }
            Some(Error::RankFailed { cause, .. }) => self.report_failed(rank, cause.clone(), None),
            Some(error) => self.report(rank, ServiceEvent::RankFinished { rank }, Some(error.clone())),
        }
    }

    fn report(&self, rank: Rank, event: ServiceEvent, refusal: Option<Error>) {
        let is_ready = |event: &ServiceEvent| matches!(event, ServiceEvent::RankReady { .. });
        self.status.send_modify(|status| {
            let previous = status.ranks.insert(rank, event.clone());
            status.ready_count += usize::from(is_ready(&event));
            status.ready_count -= usize::from(previous.as_ref().is_some_and(is_ready));
            status.refusal = status.refusal.take().or(refusal);
            drop(self.events.send(event));
        });
    }

    /// How many times a rank has failed.
    #[inline]
    pub fn get_failure_count(&self) -> usize {
        self.failure_count.load(Acquire)
    }

    /// Keeps ranks from beginning requests, which would fail, until a restart's epoch is known. Call it before the
    /// failure is visible, and [`settle_restart`](Self::settle_restart) once it has been reported.
    pub fn announce_restart(&self) {
        self.unsettled_count.fetch_add(1, Release);
    }

    pub fn settle_restart(&self) {
        self.unsettled_count.fetch_sub(1, Release);
    }

    #[inline]
    pub fn has_unsettled_restart(&self) -> bool {
        self.unsettled_count.load(Acquire) > 0
    }

    /// Only the first call has an effect.
    pub fn begin_shutdown(&self, deadline: Duration) {
        self.is_shutting_down.store(true, Release);
        self.status.send_modify(|status| {
            if status.shutdown_deadline.is_none() && status.outcome.is_none() {
                (status.shutdown_deadline, status.shutdown_start) = (Some(deadline), Some(Instant::now()));
                status.refusal.get_or_insert(Error::ShuttingDown);
                drop(self.events.send(ServiceEvent::ShutdownBegan { deadline }));
            }
        });
    }

    #[inline]
    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down.load(Acquire)
    }

    /// Only the first call has an effect.
    pub fn report_ended(&self, outcome: Result<()>) {
        self.status.send_modify(|status| {
            if status.outcome.is_none() {
                status.outcome = Some(outcome.clone());
                status.refusal.get_or_insert(outcome.clone().err().unwrap_or(Error::ShuttingDown));
                drop(self.events.send(ServiceEvent::Ended { outcome }));
            }
        });
    }

    pub fn is_ready(&self) -> bool {
        self.get_readiness(&self.status.borrow()).is_some_and(|readiness| readiness.is_ok())
    }

    fn get_readiness(&self, status: &Status) -> Option<Result<()>> {
        status.refusal.clone().map(Err).or((status.ready_count == self.rank_count).then_some(Ok(())))
    }

    pub async fn wait_until_ready(&self) -> Result<()> {
        self.wait_for(|status| self.get_readiness(status)).await
    }

    pub fn is_rank_ready(&self, rank: Rank) -> bool {
        matches!(self.status.borrow().ranks.get(&rank), Some(ServiceEvent::RankReady { .. }))
    }

    /// Waits until this rank has been ready.
    pub async fn wait_for_rank(&self, rank: Rank) {
        self.wait_for(|status| matches!(status.ranks.get(&rank), Some(ServiceEvent::RankReady { .. })).then_some(()))
            .await;
    }

    /// Waits until the count of failures differs from `failure_count`.
    pub async fn wait_for_failure(&self, failure_count: usize) {
        self.wait_for(|_| (self.get_failure_count() != failure_count).then_some(())).await;
    }

    /// Returns the deadline.
    pub async fn wait_for_shutdown(&self) -> Duration {
        self.wait_for(|status| status.shutdown_deadline).await
    }

    /// Waits for a shutdown, and returns the time left until half of its deadline has passed.
    pub async fn get_time_to_half_deadline(&self) -> Duration {
        let (deadline, start) = self.wait_for(|status| status.shutdown_deadline.zip(status.shutdown_start)).await;
        (deadline / 2).saturating_sub(start.elapsed())
    }

    /// The program has begun to wait for the service's end.
    pub fn record_wait(&self) {
        self.change_role(HostRole::Unknown, HostRole::Passive);
    }

    #[inline]
    pub fn record_request(&self) {
        if self.is_passive.load(Acquire) {
            self.change_role(HostRole::Passive, HostRole::Active);
        }
    }

    #[cold]
    fn change_role(&self, old: HostRole, new: HostRole) {
        self.status.send_modify(|status| {
            if status.host_role == old {
                status.host_role = new;
                self.is_passive.store(new == HostRole::Passive, Release);
            }
        });
    }

    pub fn get_role(&self) -> HostRole {
        self.status.borrow().host_role
    }

    /// Returns the program's role once that differs from `known`.
    pub async fn wait_for_role(&self, known: HostRole) -> HostRole {
        self.wait_for(|status| Some(status.host_role).filter(|&role| role != known)).await
    }

    pub async fn wait_for_outcome(&self) -> Result<()> {
        self.wait_for(|status| status.outcome.clone()).await
    }

    async fn wait_for<T>(&self, get_value: impl Fn(&Status) -> Option<T>) -> T {
        let (mut receiver, mut value) = (self.status.subscribe(), None);
        let found = receiver.wait_for(|status| {
            value = get_value(status);
            value.is_some()
        });
        drop(found.await);
        value.expect("the sender outlives the wait")
    }

    /// The events that describe the present state, and then each new one.
    pub fn subscribe(&self) -> impl Stream<Item = ServiceEvent> + Send + Unpin + use<> {
        let status = self.status.borrow();
        let mut present: Vec<_> = status.ranks.values().cloned().collect();
        present.extend(status.shutdown_deadline.map(|deadline| ServiceEvent::ShutdownBegan { deadline }));
        present.extend(status.outcome.clone().map(|outcome| ServiceEvent::Ended { outcome }));
        let receiver = status.outcome.is_none().then(|| self.events.subscribe());
        let later = stream::unfold(receiver, async |receiver| {
            let mut receiver = receiver?;
            let event = match receiver.recv().await {
                Ok(event) => event,
                Err(RecvError::Lagged(count)) => ServiceEvent::Lagged { count },
                Err(RecvError::Closed) => return None,
            };
            let is_last = matches!(event, ServiceEvent::Ended { .. });
            Some((event, (!is_last).then_some(receiver)))
        });
        stream::iter(present).chain(Box::pin(later))
    }
}
