//! A set of ranks, and the ways to run a body on each.

use std::sync::Arc;

use rankwire_cluster::move_to_cpu;
use rankwire_core::{Comm, Endpoint, Error, Result};
use tokio::runtime::Handle;

use crate::config::Config;
use crate::deployment::{Deployment, ExecutionMode, WorldSpec};
use crate::journal::Journal;
use crate::membership::{Connection, Membership};
use crate::monitor::Monitor;
use crate::observer::in_current_span;
use crate::rank::{Endings, RankFuture, create_rank_future};

/// The ranks of this process, ready to run.
pub struct World(pub(crate) WorldSpec);

impl World {
    /// A world of `size` ranks in this process, with the default settings.
    pub fn threads(size: usize) -> World {
        World::with_membership(None, Config { ranks: Some(size), ..Config::default() })
    }

    /// The world that a launcher started this process in, or else one of threads, with settings from `RANKWIRE_*`
    /// variables.
    pub fn from_env() -> Result<World> {
        World::new(Config::from_env()?)
    }

    /// Like [`World::from_env`], with these settings.
    pub fn new(config: Config) -> Result<World> {
        let membership = crate::launch::connect(&config)?;
        let journal = membership.as_ref().and_then(|_| Journal::open());
        Ok(World(WorldSpec { config, membership, monitor: Monitor::default(), journal }))
    }

    /// A world on any transport.
    ///
    /// A `Connection` identifies neither machines nor processes. So collectives choose their algorithms, and ranks are
    /// assigned to GPUs, as if each rank were a process and all were on one machine.
    pub fn over(connection: Connection, config: Config) -> World {
        World::with_membership(Some(connection.into()), config)
    }

    /// A world with one rank for each process of the host program's communicator, numbered alike. Every one of them
    /// must call this, as for a collective. It takes none of the host's messages and does not finalise MPI.
    #[cfg(feature = "mpi")]
    pub fn on_mpi(comm: rankwire_mpi::MpiComm, config: Config) -> Result<World> {
        let membership = crate::mpi::linked::connect(Some(comm), &config)?;
        crate::launch::mark_as_member(&config)?;
        Ok(World::with_membership(Some(membership), config))
    }

    fn with_membership(membership: Option<Membership>, config: Config) -> World {
        World(WorldSpec { config, membership, monitor: Monitor::default(), journal: None })
    }

    /// The number of ranks, in all processes.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The world ranks that run in this process.
    pub fn local_ranks(&self) -> Vec<usize> {
        match &self.0.membership {
            Some(membership) => membership.ends.iter().map(|end| end.rank()).collect(),
            None => (0..self.size()).collect(),
        }
    }

    /// A handle for snapshots and statistics of the ranks, once they run.
    pub fn monitor(&self) -> Monitor {
        self.0.monitor.clone()
    }

    /// Runs `body` on each rank of this process, on threads of the world's own, and blocks until all have ended.
    ///
    /// Returns their results in rank order. If a rank failed, returns the first cause instead, unless a survivor
    /// [acknowledged](Comm::acknowledge_failures) that failure: then the failed rank merely has no result.
    pub fn run<T, F>(self, body: impl Fn(Comm) -> F + Send + Sync + 'static) -> Result<Vec<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (deployment, endpoints) = Deployment::new(self.0, ExecutionMode::Job)?;
        run_to_end(deployment, endpoints, body)
    }

    /// Like [`World::run`], for a body that blocks: each rank gets a plain thread, and calls
    /// [`wait`](rankwire_core::Op::wait) on its operations.
    pub fn run_blocking<T>(self, body: impl Fn(Comm) -> Result<T> + Send + Sync + 'static) -> Result<Vec<T>>
    where
        T: Send + 'static,
    {
        let (deployment, endpoints) = Deployment::new(self.0, ExecutionMode::Blocking)?;
        let (body, cpu_ids) = (Arc::new(body), deployment.start_cpu_ids.clone());
        let first_rank = endpoints[0].world().rank();
        run_to_end(deployment, endpoints, move |comm| {
            let (body, cpu_id) = (body.clone(), cpu_ids.get(comm.rank().wrapping_sub(first_rank)).copied());
            let run_body = move || {
                cpu_id.into_iter().for_each(move_to_cpu);
                body(comm)
            };
            async move {
                match tokio::task::spawn_blocking(in_current_span(run_body)).await {
                    Ok(result) => result,
                    Err(error) => std::panic::resume_unwind(error.try_into_panic().map_err(Error::other)?),
                }
            }
        })
    }

    /// Like [`World::run`], with the ranks as tasks of the caller's tokio runtime, which needs its timer enabled. They
    /// poll only briefly, and yield to its other tasks meanwhile. Dropping the future stops them.
    pub async fn run_async<T, F>(self, body: impl Fn(Comm) -> F + Send + Sync + 'static) -> Result<Vec<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mode = ExecutionMode::Host(Handle::try_current().map_err(Error::other)?);
        let (mut deployment, endpoints) = Deployment::new(self.0, mode)?;
        let (futures, endings) = create_rank_futures(&mut deployment, endpoints, body);
        deployment.start_ranks(futures).0.await?;
        endings.result()
    }
}

fn run_to_end<T, F>(
    mut deployment: Deployment,
    endpoints: Vec<Endpoint>,
    body: impl Fn(Comm) -> F + Send + Sync + 'static,
) -> Result<Vec<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let (futures, endings) = create_rank_futures(&mut deployment, endpoints, body);
    deployment.block_on(futures)?;
    endings.result()
}

fn create_rank_futures<T, F>(
    deployment: &mut Deployment,
    endpoints: Vec<Endpoint>,
    body: impl Fn(Comm) -> F + Send + Sync + 'static,
) -> (Vec<RankFuture>, Arc<Endings<T>>)
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let (endings, body) = (Endings::new(deployment.journal.take()), Arc::new(body));
    let futures = endpoints.into_iter().map(|endpoint| {
        let (comm, body) = (endpoint.world(), body.clone());
        create_rank_future(endpoint, endings.clone(), move || body(comm))
    });
    (futures.collect(), endings)
}
