//! Joins a job that spans machines: one with a root address, or one that `mpirun` or `srun` started.

use std::time::Duration;

use rankwire_cluster::{Ends, PeerError, Plan, Pmix, RootJob, RootSettings, Routing};
use rankwire_core::{Error, Result};

use crate::config::{Config, Transport};
use crate::journal::Journal;
use crate::membership::Membership;

/// Heartbeats go ten times in the timeout, and a loaded machine cannot be trusted with them any more often.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);
/// Beyond this, a timeout is as good as none.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) fn start(config: &Config) -> Result<Option<Membership>> {
    if config.transport == Transport::Threads {
        return Ok(None);
    }
    let plan = create_plan(config)?;
    let journal = Journal::open();
    let report = |error: Error| match PeerError::find_in(&error) {
        Some(error) => {
            journal.iter().for_each(|journal| journal.record_start_failure(error));
            Error::transport(error)
        }
        None => error,
    };
    let Some((job, Ends { ends, cores, topology, .. })) = join(config, plan, journal.as_ref()).map_err(report)? else {
        return Ok(None);
    };
    // A successor has the topology of the first start, which may describe another machine.
    let has_real_cpus = !job.as_ref().is_some_and(RootJob::is_successor);
    // `rankwire run` starts no process again.
    let job = job.filter(|_| journal.is_none() && ends.len() < topology.rank_count());
    Ok(Some(Membership { ends, core_count: cores, topology, has_real_cpus, job }))
}

pub(crate) fn create_plan(config: &Config) -> Result<Plan> {
    Ok(Plan {
        ranks: config.ranks_per_process,
        routing: match config.transport {
            Transport::Tcp => Routing::Tcp,
            Transport::Ucx => Routing::Ucx,
            _ => Routing::Auto,
        },
        is_encrypted: config.encryption,
        port: config.port,
        interface: config.interface.clone(),
        budget: config.budget,
        peer_timeout: timeout("peer_timeout", config.peer_timeout)?,
        start_timeout: timeout("start_timeout", config.start_timeout)?,
    })
}

fn timeout(setting: &str, timeout: Duration) -> Result<Duration> {
    if timeout < SHORTEST_TIMEOUT {
        return Err(Error::config(setting, format_args!("{timeout:?} is below the least, {SHORTEST_TIMEOUT:?}")));
    }
    Ok(timeout.min(LONGEST_TIMEOUT))
}

fn join(config: &Config, plan: Plan, journal: Option<&Journal>) -> Result<Option<(Option<RootJob>, Ends)>> {
    let is_one_of_several = config.size.map_or(config.rank.is_some(), |size| size > 1);
    if config.root.is_some() || is_one_of_several && !Pmix::is_offered() {
        fn given<'a, T>(setting: &str, value: &'a Option<T>) -> Result<&'a T> {
            let problem = "it is not set; a job needs RANKWIRE_RANK, RANKWIRE_SIZE, RANKWIRE_ROOT and RANKWIRE_TOKEN";
            value.as_ref().ok_or_else(|| Error::config(setting, problem))
        }
        let (rank, size) = (*given("rank", &config.rank)?, *given("size", &config.size)?);
        let (root, token) = (given("root", &config.root)?, given("token", &config.token)?);
        let find_exit = || journal?.find_exit(root);
        let settings = RootSettings { index: rank, process_count: size, address: root.clone(), token: token.clone() };
        return RootJob::join(settings, plan, &find_exit).map(|(job, ends)| Some((Some(job), ends)));
    }
    if Pmix::is_offered() {
        return Ok(Some((None, rankwire_cluster::connect(&mut Pmix::join(plan.start_timeout)?, plan)?)));
    }
    // Each process would otherwise do the whole job, and write the same files.
    let several = |name| std::env::var(name).is_ok_and(|size| size.parse().is_ok_and(|size: usize| size > 1));
    let advice = if several("SLURM_STEP_NUM_TASKS") {
        "srun started several processes without PMIx; use `srun --mpi=pmix`"
    } else if several("PMI_SIZE") {
        "a launcher without PMIx, such as MPICH's, started several processes; use Open MPI's `mpirun` or RANKWIRE_TRANSPORT=mpi"
    } else if config.transport == Transport::Tcp {
        "no job was found for TCP to connect; use `rankwire run --transport tcp`, `mpirun` or `srun`"
    } else if config.transport == Transport::Ucx {
        "no job was found for UCX to connect; use `rankwire run --transport ucx`, `mpirun` or `srun`"
    } else {
        return Ok(None);
    };
    Err(Error::transport(format_args!(
        "{advice}, or set RANKWIRE_TRANSPORT=threads for each process to run on its own"
    )))
}
