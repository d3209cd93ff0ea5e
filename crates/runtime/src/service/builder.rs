//! Starts a service, and sees it to its end.

use std::future::pending;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join_all, join3};
use futures_lite::future::or;
use metrics::{Counter, Gauge};
use rankwire_cluster::{RootJob, count_usable_cpus};
use rankwire_core::{Comm, Endpoint, Error, Rank, Result};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::actor::{Actor, run_actor};
use super::constructor::ConstructorMonitor;
use super::frame::{Codec, Distributed, Encoding, Local};
use super::gateway::{Gateway, refuse_frames};
use super::group_call::SlotPool;
use super::handle::{Service, Shared};
use super::inbox::Inbox;
use super::lifecycle::Lifecycle;
use super::permits::Permits;
use super::queue::RequestQueue;
use super::quiescence::QuiescenceDetector;
use super::rank_state::{FanOutDetector, RankState};
use super::rank_supervisor::{EndpointGuard, Supervision};
use super::replacement::{Coordinator, Handover};
use super::restart::{RestartBarrier, RestartPolicy, RestartStrategy};
use super::router::{Dispatch, Router};
use super::telemetry::Telemetry;
use crate::World;
use crate::deployment::{Deployment, ExecutionMode, RunFuture};
use crate::rank::{Endings, RankFuture};

/// The names of the control communicators. Those of requests are hashes.
const GATEWAY_COMM_NAME: u64 = 0;
const MARKER_COMM_NAME: u64 = 1;

/// The options of a [`Service`], from [`World::service`].
#[must_use]
pub struct ServiceBuilder<E = Local> {
    world: World,
    options: Options,
    encoding: PhantomData<fn() -> E>,
}

struct Options {
    capacity: usize,
    policy: RestartPolicy,
    host: Option<Handle>,
    metrics_name: Option<Arc<str>>,
}

impl World {
    /// Begins a long-lived world, whose ranks the host program calls into.
    pub fn service(self) -> ServiceBuilder {
        let options = Options { capacity: 256, policy: RestartPolicy::default(), host: None, metrics_name: None };
        ServiceBuilder { world: self, options, encoding: PhantomData }
    }
}

impl<E> ServiceBuilder<E> {
    /// Sets how many of this process's requests may wait for each rank, and how many to all ranks may be in flight,
    /// before callers wait too. 256 by default.
    pub fn queue(mut self, requests: usize) -> Self {
        self.options.capacity = requests;
        self
    }

    /// Restarts a rank that panics or returns an error, up to this many `times` in any `period`. Beyond that it stays
    /// failed. Only a world of threads can do this. A process that is started again needs no such option to rejoin.
    ///
    /// The requests that the old rank had begun get its failure, and the new one gets those that it had not.
    pub fn restart(mut self, times: usize, period: Duration) -> Self {
        (self.options.policy.max_count, self.options.policy.period) = (times, period);
        self
    }

    /// Sets the delay before a restart: by default 10 ms at first, and at most 5 s. Jitter takes up to half of it off.
    ///
    /// It doubles with each failure, until the rank has replied with success or has run for `max`.
    pub fn backoff(mut self, initial: Duration, max: Duration) -> Self {
        (self.options.policy.initial_delay, self.options.policy.max_delay) = (initial, max);
        self
    }

    /// Sets which ranks a [`restart`](Self::restart) includes. By default only the one that failed.
    pub fn restart_strategy(mut self, strategy: RestartStrategy) -> Self {
        self.options.policy.strategy = strategy;
        self
    }

    /// Runs the ranks as tasks of this runtime, which needs its timer enabled, instead of on threads of the world's
    /// own.
    pub fn on_runtime(mut self, runtime: Handle) -> Self {
        self.options.host = Some(runtime);
        self
    }

    /// Reports requests, queues and restarts to the `metrics` crate, with `name` as the label `service`. Install the
    /// recorder before the service starts.
    pub fn metrics(mut self, name: &str) -> Self {
        self.options.metrics_name = Some(name.into());
        self
    }

    /// Lets the handle reach the ranks of other processes, which needs requests and replies that are serde values.
    /// Every process must call this. With one process, nothing is encoded.
    pub fn distributed(self) -> ServiceBuilder<Distributed> {
        ServiceBuilder { world: self.world, options: self.options, encoding: PhantomData }
    }

    /// Starts each rank as the actor that `new` makes for it. That runs again for a restart.
    pub fn start_actors<A: Actor, F>(
        self,
        new: impl Fn(Comm) -> F + Send + Sync + 'static,
    ) -> Result<Service<A::Request, A::Reply>>
    where
        F: Future<Output = Result<A>> + Send + 'static,
        E: Encoding<A::Request, A::Reply>,
    {
        let quiescence = Arc::new(QuiescenceDetector::new(self.world.local_ranks().len()));
        let RestartPolicy { max_count, strategy, .. } = self.options.policy;
        let is_successor = self.world.0.membership.iter().flat_map(|it| &it.job).any(RootJob::is_successor);
        let constructors = (is_successor || max_count > 0 && strategy == RestartStrategy::OneForOne)
            .then(|| Arc::new(ConstructorMonitor::new(self.world.0.size(), is_successor)));
        self.launch(Some(quiescence.clone()), constructors.clone(), move |comm, inbox| {
            run_actor(new(comm.clone()), comm, inbox, quiescence.clone(), constructors.clone())
        })
    }

    /// Starts `body` on each rank. It should return when its inbox ends.
    pub fn start<Q: Send + 'static, R: Send + 'static, F>(
        self,
        body: impl Fn(Comm, Inbox<Q, R>) -> F + Send + Sync + 'static,
    ) -> Result<Service<Q, R>>
    where
        F: Future<Output = Result<()>> + Send + 'static,
        E: Encoding<Q, R>,
    {
        self.launch(None, None, body)
    }

    fn launch<Q: Send + 'static, R: Send + 'static, F>(
        self,
        quiescence: Option<Arc<QuiescenceDetector>>,
        constructors: Option<Arc<ConstructorMonitor>>,
        body: impl Fn(Comm, Inbox<Q, R>) -> F + Send + Sync + 'static,
    ) -> Result<Service<Q, R>>
    where
        F: Future<Output = Result<()>> + Send + 'static,
        E: Encoding<Q, R>,
    {
        let ServiceBuilder { mut world, options, .. } = self;
        options.check(&world)?;
        let Options { capacity, policy, host, metrics_name } = options;
        let (monitor, telemetry) = (world.monitor(), metrics_name.map(Telemetry::new));
        let dispatch = match &host {
            // The rank's task has the reactor of its transport, and the subscriber of a timeline.
            Some(_) if world.0.membership.is_some() || world.0.config.trace.is_some() => Dispatch::Wake,
            Some(runtime) => Dispatch::Inline(runtime.id()),
            None if count_usable_cpus() > 1 => Dispatch::WakeAndSpin,
            None => Dispatch::Wake,
        };
        let coordinator =
            world.0.membership.as_mut().filter(|_| E::get_codec().is_some()).and_then(Coordinator::attach);
        let (mut deployment, endpoints) =
            Deployment::new(world.0, host.map_or(ExecutionMode::Service, ExecutionMode::HostService))?;
        let handovers = coordinator.as_ref().map_or(&[][..], |coordinator| &coordinator.handovers);
        let router =
            Arc::new(create_router(&endpoints, handovers, capacity, dispatch, E::get_codec(), telemetry.as_ref()));
        let supervision = Arc::new(Supervision {
            router: router.clone(),
            policy,
            restarter: deployment.restarter.take(),
            barrier: (policy.strategy == RestartStrategy::OneForAll).then(|| RestartBarrier::new(endpoints.len())),
            quiescence,
            constructors,
            tables: endpoints.iter().map(|_| Default::default()).collect(),
            endings: Endings::new(deployment.journal.take()),
            monitor: monitor.clone(),
        });
        let has_other_processes = endpoints.len() < router.size;
        let create_comms = |name, is_needed: bool| {
            endpoints.iter().filter(|_| is_needed).map(|endpoint| endpoint.create_control_comm(name)).collect()
        };
        let marker_comms = create_comms(MARKER_COMM_NAME, has_other_processes);
        let refusing_comms = create_comms(GATEWAY_COMM_NAME, has_other_processes && router.gateways.is_empty());
        let (clock, body) = (endpoints[0].settings().clock.clone(), Arc::new(body));
        let create_future = |(index, endpoint): (usize, Endpoint)| {
            let rank = endpoint.world().rank();
            let restart_counter = telemetry.as_ref().map_or_else(Counter::noop, |it| it.register_restarts(rank));
            let (supervision, body, guard) = (supervision.clone(), body.clone(), EndpointGuard(endpoint));
            let future: RankFuture =
                Box::pin(async move { supervision.run_rank(index, guard, restart_counter, &*body).await });
            if let Dispatch::Inline(_) = dispatch { router.queues[index].task.clone().attach(future) } else { future }
        };
        let futures = endpoints.into_iter().enumerate().map(create_future).collect();
        let exclusion = coordinator.map(|coordinator| coordinator.start(router.lifecycle.clone())).transpose()?;
        let guard = OutcomeGuard(supervision);
        deployment.detach(futures, move |run| run_service(run, guard, marker_comms, refusing_comms, exclusion));
        Ok(Service { shared: Arc::new(Shared { router, monitor, telemetry, clock }), timeout: None, deadline: None })
    }
}

impl Options {
    fn check(&self, world: &World) -> Result<()> {
        let Options { capacity, policy: RestartPolicy { max_count, initial_delay, max_delay, .. }, .. } = *self;
        if !(1..=Permits::MAX).contains(&capacity) {
            return Err(Error::config("queue", format_args!("{capacity} is outside 1..={}", Permits::MAX)));
        }
        if max_count > 0 && world.0.membership.is_some() {
            return Err(Error::config("restart", "only the ranks of a world of threads can be restarted"));
        }
        if initial_delay > max_delay {
            return Err(Error::config("backoff", format_args!("initial {initial_delay:?} exceeds max {max_delay:?}")));
        }
        Ok(())
    }
}

fn create_router<Q: Send + 'static, R: Send + 'static>(
    endpoints: &[Endpoint],
    handovers: &[Arc<Handover>],
    capacity: usize,
    dispatch: Dispatch,
    codec: Option<Codec<Q, R>>,
    telemetry: Option<&Telemetry>,
) -> Router<Q, R> {
    let size = endpoints[0].world().size();
    let detector = Arc::new(FanOutDetector::new(endpoints.len() < size, codec.is_some()));
    let codec = codec.filter(|_| endpoints.len() < size);
    let lifecycle = Arc::new(Lifecycle::new(if codec.is_some() { size } else { endpoints.len() }));
    let create_queue = |endpoint: &Endpoint| {
        let rank = endpoint.world().rank();
        let depth = telemetry.map_or_else(Gauge::noop, |telemetry| telemetry.register_queue_depth(rank));
        Arc::new(RequestQueue::new(rank, RankState::new(detector.clone()), capacity, depth))
    };
    let queues: Vec<_> = endpoints.iter().map(create_queue).collect();
    let create_gateway = |(index, endpoint): (usize, &Endpoint)| {
        let codec = codec?;
        Some(Arc::new(Gateway::new(
            endpoint.create_control_comm(GATEWAY_COMM_NAME),
            codec,
            queues[index].clone(),
            lifecycle.clone(),
            handovers.get(index).cloned(),
        )))
    };
    Router {
        size,
        capacity,
        gateways: endpoints.iter().enumerate().filter_map(create_gateway).collect(),
        remote_permits: (0..size).filter(|_| codec.is_some()).map(|_| Arc::new(Permits::new(capacity))).collect(),
        slots: Arc::new(SlotPool::new(capacity, queues[0].rank)),
        dispatch,
        group_history: Default::default(),
        group_refusal: Default::default(),
        lifecycle,
        queues,
    }
}

/// Answers every caller when the service ends, also if its runtime is dropped.
struct OutcomeGuard<Q, R>(Arc<Supervision<Q, R>>);

impl<Q, R> OutcomeGuard<Q, R> {
    fn finish(&self, outcome: Result<()>) {
        let error = outcome.clone().err().unwrap_or(Error::ShuttingDown);
        (0..self.0.tables.len()).for_each(|index| self.0.fail_rank(index, &error));
        self.0.router.lifecycle.report_ended(outcome);
    }
}

impl<Q, R> Drop for OutcomeGuard<Q, R> {
    fn drop(&mut self) {
        self.finish(Err(Error::other("the runtime that the ranks were on has shut down")));
    }
}

async fn run_service<Q: Send + 'static, R: Send + 'static>(
    mut run: RunFuture,
    guard: OutcomeGuard<Q, R>,
    marker_comms: Vec<Comm>,
    refusing_comms: Vec<Comm>,
    exclusion: Option<oneshot::Receiver<Error>>,
) {
    let Supervision { router, quiescence, endings, monitor, .. } = &*guard.0;
    let local_ranks: Vec<Rank> = router.queues.iter().map(|queue| queue.rank).collect();
    let remote_ranks: Vec<Rank> = (0..router.size).filter(|rank| local_ranks.binary_search(rank).is_err()).collect();
    let shut_down = |deadline| router.begin_shutdown(deadline);
    let coordinate = async {
        let gateways = join_all(router.gateways.iter().map(|gateway| gateway.run(&local_ranks, &shut_down)));
        let refusals = join_all(refusing_comms.into_iter().map(refuse_frames));
        join3(gateways, refusals, join_all(quiescence.iter().map(|it| it.run(&marker_comms, &remote_ranks)))).await;
        pending().await
    };
    let enforce_deadline = async {
        let deadline = router.lifecycle.wait_for_shutdown().await;
        tokio::time::sleep(deadline).await;
        Err(Error::Overdue { deadline, snapshot: Arc::new(monitor.snapshot()) })
    };
    let wait_for_exclusion = async {
        let Some(Ok(error)) = OptionFuture::from(exclusion).await else { return pending().await };
        Err(error)
    };
    let wait_for_ranks = async { run.as_mut().await.and_then(|()| endings.result().map(drop)) };
    // Before the run is dropped, which waits for a rank that is blocking its thread.
    guard.finish(or(or(wait_for_ranks, enforce_deadline), or(wait_for_exclusion, coordinate)).await);
}
