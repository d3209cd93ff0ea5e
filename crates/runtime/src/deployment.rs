//! The threads and endpoints of a world that is about to run.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use rankwire_cluster::{HostCpus, RootJob, count_usable_cpus, move_to_cpu};
use rankwire_core::{Endpoint, Error, ProcessLayout, Result, Settings, Spin, SpinTimeout, Topology};
use rankwire_threads::Restarter;
use tokio::runtime::Handle;

use crate::clock::TokioClock;
use crate::config::{Config, Placement};
use crate::journal::Journal;
use crate::membership::Membership;
use crate::monitor::Monitor;
use crate::observer::Observer;
use crate::pool::{WorkerConfig, WorkerPool};
use crate::rank::RankFuture;
use crate::reactor::run_with_reactor;
use crate::runtime_thread::RuntimeThread;
use crate::supervisor::supervise;

/// How long a job's thread spins on a core of its own. Waking takes about 50 µs, so after a wait this long it adds 1%.
const JOB_SPIN_TIMEOUT: SpinTimeout = SpinTimeout::fixed(Duration::from_millis(5));
/// A service spins while requests are frequent, for a few times what waking takes: any less, and two ranks would go on
/// waking each other late.
const SERVICE_SPIN_TIMEOUT: SpinTimeout = SpinTimeout::adaptive(Duration::from_micros(250));
/// For threads that share a core. Most of it is the others' turns, each of which may copy a long message.
const SHARED_CORE_SPIN_TIMEOUT: SpinTimeout = SpinTimeout::fixed(Duration::from_millis(2));
/// On a host's runtime: about what it takes to sleep and be woken.
const COOPERATIVE_SPIN_TIMEOUT: SpinTimeout = SpinTimeout::adaptive(Duration::from_micros(50));

/// The same for a job, whose ranks wait for each other's computing and copying too.
const HOST_JOB_SPIN_TIMEOUT: SpinTimeout = SpinTimeout::adaptive(Duration::from_micros(500));
/// With more ranks than this on one of a host's workers, or on one core, a round of polls costs more than wakeups.
const MAX_POLLING_RANKS_PER_WORKER: usize = 8;

/// What a world consists of before it runs.
pub(crate) struct WorldSpec {
    pub config: Config,
    /// `None` for a world of threads, which is connected once it is known how its ranks will be placed.
    pub membership: Option<Membership>,
    pub monitor: Monitor,
    /// Only for a world that `rankwire run` started.
    pub journal: Option<Journal>,
}

impl WorldSpec {
    /// The number of ranks, in all processes.
    pub fn size(&self) -> usize {
        match &self.membership {
            Some(membership) => membership.topology.rank_count(),
            None => self.config.ranks.unwrap_or_else(count_usable_cpus),
        }
    }
}

/// How ranks are run.
pub(crate) enum ExecutionMode {
    /// On the world's own threads, as its placement says.
    Job,
    /// The same, for ranks that may be idle for most of the time.
    Service,
    /// Each on a plain thread, with their actors on the supervisor's.
    Blocking,
    /// As tasks of the host's runtime.
    Host(Handle),
    /// The same, for a service, whose callers need that runtime's workers too.
    HostService(Handle),
}

/// What polls the ranks' futures.
enum Executor {
    /// The supervisor's runtime.
    Supervisor,
    Blocking(Vec<RuntimeThread>),
    SharedThreads(WorkerPool),
}

pub(crate) struct Deployment {
    /// The supervisor's runtime.
    runtime: Handle,
    executor: Executor,
    observer: Observer,
    /// The thread of `runtime`, unless that is the host's.
    supervisor: Option<RuntimeThread>,
    /// The CPU that each rank starts on, if each has a thread and a CPU of its own. Otherwise it is empty.
    pub start_cpu_ids: Vec<usize>,
    pub restarter: Option<Restarter>,
    pub journal: Option<Journal>,
}

/// The ranks, from their start until their threads are gone. Dropping it stops them.
pub(crate) type RunFuture = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// Connects a world of `size` threads on `core_count` cores.
fn connect_threads(size: usize, core_count: usize, ranks_poll: bool) -> (Membership, Option<Restarter>) {
    let allowed = HostCpus::current();
    let layout = ProcessLayout { host: 0, rank_count: size, cpus: allowed.select_near_caller(size.min(core_count)) };
    let topology = Topology::new([layout]).with_cache_sizes(allowed.cache_sizes());
    let ports = rankwire_threads::connect(size, ranks_poll);
    let restarter = ports.first().map(|port| port.restarter());
    let ends = ports.into_iter().map(|port| Box::new(port) as _).collect();
    (Membership { ends, core_count, topology, has_real_cpus: true, job: None }, restarter)
}

impl Deployment {
    /// Also returns the endpoints of this process's ranks, in order.
    pub fn new(world: WorldSpec, mode: ExecutionMode) -> Result<(Deployment, Vec<Endpoint>)> {
        let size = world.size();
        let WorldSpec { config, membership, monitor, journal } = world;
        if membership.as_ref().is_some_and(|it| it.job.as_ref().is_some_and(RootJob::is_successor)) {
            return Err(Error::invalid(
                "this process has replaced one of a distributed service, and must start that with `distributed()`",
            ));
        }
        let rank_count = Settings::check_ranks(membership.as_ref().map_or(size, |it| it.ends.len()))?;
        let core_count = membership.as_ref().map_or_else(count_usable_cpus, |it| it.core_count);
        let has_own_threads = match mode {
            ExecutionMode::Job | ExecutionMode::Service => {
                config.placement == Placement::Threads || rank_count <= core_count.max(1)
            }
            ExecutionMode::Blocking => true,
            ExecutionMode::Host(_) | ExecutionMode::HostService(_) => false,
        };
        // How many ranks can poll on a host's runtime at once. One more would only wait for a worker.
        let max_polling_count = match &mode {
            ExecutionMode::Host(runtime) => runtime.metrics().num_workers().min(core_count),
            ExecutionMode::HostService(_) => core_count.min(1),
            _ => 0,
        };
        let own_core_timeout =
            if matches!(mode, ExecutionMode::Service) { SERVICE_SPIN_TIMEOUT } else { JOB_SPIN_TIMEOUT };
        // A service's callers need a core too.
        let shares_with_host = matches!(mode, ExecutionMode::Service) && rank_count >= core_count;
        let ranks_per_core = membership.as_ref().map_or(1, |it| it.topology.ranks_per_core());
        let is_host_job = matches!(mode, ExecutionMode::Host(_)) && size > 1;
        let (spin, spin_timeout) = match has_own_threads {
            true if shares_with_host => (Spin::Yield, SERVICE_SPIN_TIMEOUT),
            true if rank_count <= core_count => (Spin::Busy, own_core_timeout),
            true => (Spin::Yield, SHARED_CORE_SPIN_TIMEOUT),
            false if is_host_job => match rank_count.div_ceil(max_polling_count.max(1)) {
                rank_load if rank_load.max(ranks_per_core) > MAX_POLLING_RANKS_PER_WORKER => {
                    (Spin::Never, SpinTimeout::ZERO)
                }
                _ if core_count == 0 => (Spin::YieldTaskAndCore, HOST_JOB_SPIN_TIMEOUT),
                1 => (Spin::Cooperative, HOST_JOB_SPIN_TIMEOUT),
                _ => (Spin::YieldTask, HOST_JOB_SPIN_TIMEOUT),
            },
            false if rank_count <= max_polling_count && size > 1 => (Spin::Cooperative, COOPERATIVE_SPIN_TIMEOUT),
            false => (Spin::Never, SpinTimeout::ZERO),
        };
        if has_own_threads {
            // Before any thread is started, when the kernel grants it at once.
            rankwire_core::transport::Barrier::Threads.enable();
        }
        let (Membership { ends, topology, has_real_cpus, .. }, restarter) =
            membership.map_or_else(|| connect_threads(size, core_count, spin != Spin::Never), |it| (it, None));
        // The kernel starts a process's threads on one CPU, and can take 100 ms to separate two that spin.
        let should_move = has_real_cpus && rank_count.min(core_count) > 1;
        let get_cpu_id = |index: usize| should_move.then(|| topology.get_cpu_id(ends[index].rank()));
        let start_cpu_ids = (0..rank_count).filter(|_| spin == Spin::Busy).filter_map(get_cpu_id).collect();

        let observer = Observer::new(&config, monitor.clone(), (rank_count < size).then(|| ends[0].rank()))?;
        let (runtime, supervisor) = match &mode {
            ExecutionMode::Host(runtime) | ExecutionMode::HostService(runtime) => (runtime.clone(), None),
            _ => RuntimeThread::start("rankwire".into(), rank_count).map(|it| (it.runtime.clone(), Some(it)))?,
        };
        let executor = match mode {
            ExecutionMode::Blocking | ExecutionMode::Host(_) | ExecutionMode::HostService(_) => Executor::Supervisor,
            _ if has_own_threads => {
                let threads = (0..rank_count).map(|index| RuntimeThread::start(format!("rankwire-{index}"), 0));
                Executor::Blocking(threads.collect::<Result<_>>()?)
            }
            _ => {
                let worker_count = core_count.max(1);
                let get_first_index = |worker: usize| (worker * rank_count).div_ceil(worker_count);
                let configure_worker = |worker| WorkerConfig {
                    name: format!("rankwire-{worker}"),
                    rank_count: get_first_index(worker + 1) - get_first_index(worker),
                    cpu_id: get_cpu_id(get_first_index(worker)),
                    spin: if shares_with_host { Spin::Yield } else { Spin::Busy },
                    spin_timeout: if core_count > 0 { own_core_timeout } else { SpinTimeout::ZERO },
                };
                Executor::SharedThreads(WorkerPool::start((0..worker_count).map(configure_worker).collect())?)
            }
        };
        let restart_count = ends[0].list_restart_counts().into_iter().find(|&(rank, _)| rank == ends[0].rank());
        let settings = Settings {
            budget: config.budget,
            spin,
            spin_timeout,
            may_pause: supervisor.is_some(),
            one_process: topology.is_one_process(),
            topology,
            incarnation: restart_count.map_or(0, |(_, count)| count.try_into().unwrap_or(u16::MAX)),
            clock: Arc::new(TokioClock(runtime.clone())),
        };
        let endpoints: Vec<_> = ends.into_iter().map(|end| Endpoint::new(end, settings.clone())).collect();
        monitor.attach(&endpoints);
        journal.iter().for_each(|journal| journal.began(endpoints.iter().map(|it| it.world().rank()).collect()));
        Ok((Deployment { runtime, executor, observer, supervisor, start_cpu_ids, restarter, journal }, endpoints))
    }

    /// The supervisor's thread, if it has one, must outlive the run.
    pub fn start_ranks(self, futures: Vec<RankFuture>) -> (RunFuture, Option<RuntimeThread>) {
        let Deployment { runtime, mut executor, observer, supervisor, start_cpu_ids, .. } = self;
        let rank_count = futures.len();
        let futures = futures.into_iter().zip(observer.get_endpoints()).map(|(future, endpoint)| match supervisor {
            None if !endpoint.settings().topology.is_one_process() => Box::pin(run_with_reactor(endpoint, future)),
            _ => future,
        });
        let futures = futures.collect();
        let assign_runtime = |(index, future): (usize, RankFuture)| match &mut executor {
            Executor::Supervisor => (runtime.clone(), future),
            Executor::Blocking(threads) => {
                (threads[index].runtime.clone(), start_on_cpu(start_cpu_ids.get(index).copied(), future))
            }
            Executor::SharedThreads(pool) => pool.spawn(index * pool.worker_count() / rank_count, future),
        };
        let ranks = observer.observe(futures).enumerate().map(assign_runtime).collect();
        let run = async move {
            or(supervise(ranks), observer.watch()).await?;
            if matches!(executor, Executor::Supervisor) && !observer.is_recording() {
                return Ok(());
            }
            // These block, which the supervisor's thread may not: it keeps the time.
            let shut_down = move || {
                drop(executor);
                observer.finish()
            };
            runtime.spawn_blocking(shut_down).await.map_err(Error::other)?
        };
        (Box::pin(run), supervisor)
    }

    /// Blocks until the ranks have ended.
    pub fn block_on(self, futures: Vec<RankFuture>) -> Result<()> {
        let runtime = self.runtime.clone();
        let (run, _supervisor) = self.start_ranks(futures);
        futures_lite::future::block_on(tokio::task::unconstrained(runtime.spawn(run))).map_err(Error::other)?
    }

    /// Returns at once, and leaves the run to the future that `wrap` makes of it.
    pub fn detach<F>(self, futures: Vec<RankFuture>, wrap: impl FnOnce(RunFuture) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let runtime = self.runtime.clone();
        match self.start_ranks(futures) {
            (run, Some(supervisor)) => supervisor.end_with(wrap(run)),
            (run, None) => drop(runtime.spawn(wrap(run))),
        }
    }
}

/// Moves in the first poll, since a thread that sleeps after its move may be woken on any CPU.
fn start_on_cpu(cpu_id: Option<usize>, future: RankFuture) -> RankFuture {
    let Some(cpu_id) = cpu_id else { return future };
    Box::pin(async move {
        move_to_cpu(cpu_id);
        future.await
    })
}
