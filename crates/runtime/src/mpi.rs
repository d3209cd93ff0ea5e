//! Runs a world over the site's MPI.

#[cfg(feature = "mpi")]
pub use rankwire_mpi::MpiComm;

use rankwire_core::{Error, Result};

use crate::config::{Config, Transport};
use crate::membership::Membership;

/// The name and version of the MPI that this program is linked to, or what is missing. It does not initialise MPI.
pub fn mpi_version() -> Result<String> {
    #[cfg(feature = "mpi")]
    let version = Some(rankwire_mpi::version());
    #[cfg(not(feature = "mpi"))]
    let version = None;
    found(version)
}

fn found(version: Option<String>) -> Result<String> {
    let missing = "this build has no MPI transport; install an MPI and libclang, and build with `--features mpi`";
    version.ok_or_else(|| Error::transport(missing))
}

pub(crate) fn start(config: &Config) -> Result<Option<Membership>> {
    match config.transport {
        #[cfg(feature = "mpi")]
        Transport::Mpi => linked::connect(None, config).map(Some),
        #[cfg(not(feature = "mpi"))]
        Transport::Mpi => mpi_version().map(|_| None),
        _ => Ok(None),
    }
}

#[cfg(feature = "mpi")]
pub(crate) mod linked {
    use rankwire_cluster::{Bootstrap, JobLayout, PeerError};
    use rankwire_mpi::{Group, Mpi};

    use super::*;

    /// Where launchers put the number of processes that they started.
    const SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

    struct MpiBootstrap(Group);

    impl Bootstrap for MpiBootstrap {
        fn index(&self) -> usize {
            self.0.get_rank()
        }

        fn all_gather(&mut self, entry: Vec<u8>) -> Result<Vec<Vec<u8>>> {
            self.0.all_gather(entry)
        }
    }

    pub(crate) fn connect(comm: Option<MpiComm>, config: &Config) -> Result<Membership> {
        let (is_whole_job, plan) = (comm.is_none(), crate::cluster::create_plan(config)?);
        let group = Group::join(comm)?;
        if is_whole_job && group.get_size() == 1 {
            check_alone()?;
        }
        let backend = Mpi::new(&group, plan.peer_timeout)?;
        let (end, JobLayout { topology, core_counts }) =
            rankwire_cluster::connect_over(&mut MpiBootstrap(group), plan, backend)
                .map_err(|error| PeerError::find_in(&error).map(Error::transport).unwrap_or(error))?;
        Ok(Membership {
            core_count: core_counts[end.rank()],
            ends: vec![end],
            topology,
            has_real_cpus: true,
            job: None,
        })
    }

    /// Under another MPI's launcher each process finds itself alone, and would do the whole job.
    fn check_alone() -> Result<()> {
        let started = SIZES.iter().find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
        match started {
            Some(started @ 2..) => Err(Error::transport(format_args!(
                "a launcher started {started} processes, but MPI finds only this one; use the launcher of {}",
                rankwire_mpi::version()
            ))),
            _ => Ok(()),
        }
    }
}
