//! Runs one rank of a service, incarnation after incarnation.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use metrics::Counter;
use rankwire_core::life::{Ending, live, stopped};
use rankwire_core::transport::Fate;
use rankwire_core::{Cause, CauseKind, Comm, Endpoint, Error, Result, Settings};
use rankwire_threads::Restarter;

use super::SpinLock;
use super::call_table::CallTable;
use super::constructor::ConstructorMonitor;
use super::inbox::Inbox;
use super::quiescence::QuiescenceDetector;
use super::rank_state::CurrentRequest;
use super::restart::{RestartBarrier, RestartHistory, RestartPolicy, Trigger};
use super::router::Router;
use crate::Monitor;
use crate::rank::Endings;

/// Closes the endpoint of a rank that is stopped before its body starts. Until then its transport keeps it alive.
pub(super) struct EndpointGuard(pub Endpoint);

impl Drop for EndpointGuard {
    fn drop(&mut self) {
        if !self.0.is_closed() {
            self.0.close(&Fate::Failed(stopped()));
        }
    }
}

/// What the supervisors of a process's ranks share.
pub(super) struct Supervision<Q, R> {
    pub router: Arc<Router<Q, R>>,
    pub policy: RestartPolicy,
    pub restarter: Option<Restarter>,
    /// Only for [`RestartStrategy::OneForAll`](super::RestartStrategy::OneForAll).
    pub barrier: Option<RestartBarrier>,
    /// Only for actors.
    pub quiescence: Option<Arc<QuiescenceDetector>>,
    /// Only for actors that are restarted one for one.
    pub constructors: Option<Arc<ConstructorMonitor>>,
    /// The calls of each rank's current incarnation, by the index of its queue.
    pub tables: Vec<SpinLock<Option<Arc<CallTable<R>>>>>,
    pub endings: Arc<Endings<()>>,
    pub monitor: Monitor,
}

impl<Q, R> Supervision<Q, R> {
    /// Runs the rank whose queue has this `index`, until it has ended for good.
    pub async fn run_rank<F: Future<Output = Result<()>>>(
        &self,
        index: usize,
        mut guard: EndpointGuard,
        restart_counter: Counter,
        body: &impl Fn(Comm, Inbox<Q, R>) -> F,
    ) -> Fate {
        let (queue, lifecycle) = (&self.router.queues[index], &self.router.lifecycle);
        let (rank, mut history) = (queue.rank, RestartHistory::default());
        loop {
            let (endpoint, start, mut restart) = (&guard.0, Instant::now(), None);
            let began_in_shutdown = lifecycle.is_shutting_down();
            queue.state.set_current_request(CurrentRequest::NONE);
            endpoint.set_request_source(queue.state.clone());
            let table = Arc::new(CallTable::new(endpoint.world(), queue.state.clone()));
            let _previous = self.tables[index].lock().replace(table.clone());
            drop(_previous);
            // This comes before the peers hear of a failure, so that their messages to the successor are kept.
            let record = |mut ending| {
                match &mut ending {
                    Ending::Failed(cause, ..) => {
                        let was_healthy = table.has_succeeded() || start.elapsed() > self.policy.max_delay;
                        let trigger = self.plan_restart(index, cause, was_healthy, &mut history);
                        restart = trigger.zip(self.restarter.as_ref()).map(|(trigger, it)| (trigger, it.plan(rank)));
                        if let Some((Trigger { delay, .. }, _)) = &restart {
                            lifecycle.announce_restart();
                            return tracing::warn!(rank, "restarting in {delay:?}: it {cause}");
                        }
                        tracing::error!(rank, "rank {rank} {cause}");
                    }
                    // Such ranks acknowledge failures without the program's doing.
                    Ending::Returned((), acknowledged) if self.quiescence.is_some() || self.policy.max_count > 0 => {
                        acknowledged.clear();
                    }
                    Ending::Returned(..) => {}
                }
                self.endings.record(&endpoint.world(), ending);
            };
            let life = live(endpoint.clone(), || self.run_body(index, &table, body), record);
            let fate = self.answer_dropped(index, &table, life).await;
            let error = match &fate {
                Fate::Finished => Error::RankFinished { rank },
                Fate::Failed(cause) => {
                    lifecycle.report_failed(rank, cause.clone(), restart.as_ref().map(|(trigger, _)| trigger.delay));
                    Error::RankFailed { rank, cause: cause.clone() }
                }
            };
            let Some((trigger, successor)) = restart else {
                if fate == Fate::Finished {
                    lifecycle.report_finished(rank);
                }
                self.fail_rank(index, &error);
                self.barrier.iter().for_each(RestartBarrier::leave);
                self.quiescence.iter().for_each(|quiescence| quiescence.leave());
                return fate;
            };
            table.fail(&Error::RankFailed { rank: trigger.rank, cause: trigger.cause.clone() });
            // The old inbox may be waiting in a task of its own.
            queue.wake();
            restart_counter.increment(1);
            self.quiescence.iter().for_each(|quiescence| quiescence.record_work());
            let settings = endpoint.settings();
            self.wait_for_restart(settings, trigger.delay, began_in_shutdown).await;
            let settings = Settings { incarnation: settings.incarnation.saturating_add(1), ..settings.clone() };
            guard = EndpointGuard(Endpoint::new(Box::new(successor.connect()), settings));
            guard.0.set_restart_cause(trigger.rank, trigger.cause);
            self.monitor.replace(&guard.0);
        }
    }

    /// Runs the program's body, and then waits for the replies that it has left to other tasks or expects itself.
    async fn run_body<F: Future<Output = Result<()>>>(
        &self,
        index: usize,
        table: &Arc<CallTable<R>>,
        body: &impl Fn(Comm, Inbox<Q, R>) -> F,
    ) -> Result<()> {
        let (queue, lifecycle) = (&self.router.queues[index], &self.router.lifecycle);
        let handover = self.router.gateways.get(index).and_then(|gateway| gateway.handover.clone());
        let run = async {
            body(
                table.world.clone(),
                Inbox::new(queue.clone(), table.clone(), lifecycle.clone(), handover, self.policy.max_count > 0),
            )
            .await?;
            self.fail_queue(index, &Error::RankFinished { rank: queue.rank });
            poll_fn(|cx| table.poll_drained(cx)).await;
            if let Some(gateway) = self.router.gateways.get(index) {
                gateway.drain().await;
            }
            Ok(())
        };
        let wait_for_restart = async {
            let Some(barrier) = &self.barrier else { return pending().await };
            let Trigger { rank, cause, .. } = barrier.wait_for_trigger().await;
            Err(Error::RankFailed { rank, cause })
        };
        or(wait_for_restart, run).await
    }

    /// Runs `life`. What it drops is answered only if it then goes on, since otherwise its end is the reason.
    async fn answer_dropped(&self, index: usize, table: &CallTable<R>, life: impl Future<Output = Fate>) -> Fate {
        let (mut life, mut waker, rank) = (pin!(life), Waker::noop().clone(), table.world.rank());
        poll_fn(|cx| {
            if !waker.will_wake(cx.waker()) {
                waker.clone_from(cx.waker());
                table.set_supervisor(waker.clone());
            }
            let poll = table.state.poll_in_rank_task(|| life.as_mut().poll(cx));
            if poll.is_pending()
                && let Some(dropped) = table.take_dropped()
            {
                let error = Error::other(format!("rank {rank} dropped the request"));
                dropped.responders.into_iter().for_each(|responder| responder.fail(rank, error.clone()));
                // A rank that can be restarted may be cleaning up after an error, and its successor gets the queue.
                if dropped.has_inbox && self.policy.max_count == 0 {
                    self.fail_queue(index, &error);
                }
            }
            poll
        })
        .await
    }

    /// If a rank that has failed with `cause` is restarted, returns the failure that decided that, and the delay.
    fn plan_restart(
        &self,
        index: usize,
        cause: &Cause,
        was_healthy: bool,
        history: &mut RestartHistory,
    ) -> Option<Trigger> {
        let queue = &self.router.queues[index];
        let is_needed = !self.router.lifecycle.is_shutting_down() || !queue.is_empty();
        if self.constructors.as_ref().is_some_and(|it| it.is_deadlocked(queue.rank)) {
            return None;
        }
        let mut record_failure = || {
            let delay = history.record_failure(&self.policy, was_healthy).filter(|_| is_needed)?;
            Some(Trigger { rank: queue.rank, cause: cause.clone(), delay })
        };
        match &self.barrier {
            _ if cause.kind == CauseKind::Killed || self.restarter.is_none() => None,
            None => record_failure(),
            Some(barrier) => barrier.join_or_begin(record_failure),
        }
    }

    async fn wait_for_restart(&self, settings: &Settings, delay: Duration, began_in_shutdown: bool) {
        if let Some(barrier) = &self.barrier {
            barrier.wait_for_others().await;
        }
        self.router.lifecycle.settle_restart();
        let wait_for_shutdown = async {
            if began_in_shutdown { pending().await } else { _ = self.router.lifecycle.wait_for_shutdown().await }
        };
        // A shutdown cuts one delay short, so that the rank has the whole deadline for its requests.
        or(settings.clock.sleep(delay), wait_for_shutdown).await;
        tokio::task::yield_now().await;
    }

    fn fail_queue(&self, index: usize, error: &Error) {
        self.router.refuse_group_calls(error);
        self.router.queues[index].fail(error);
    }

    /// Answers every request of a rank that has ended for good, or is being stopped.
    pub fn fail_rank(&self, index: usize, error: &Error) {
        self.fail_queue(index, error);
        let table = self.tables[index].lock().take();
        table.inspect(|table| table.fail(error));
        self.router.gateways.get(index).inspect(|gateway| gateway.fail(error));
    }
}
