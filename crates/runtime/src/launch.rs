//! Finds out whether a launcher started this process, and connects it to the rest of its job.

use rankwire_cluster::MemberMarker;
use rankwire_core::Result;
use rankwire_core::transport::Communicator;
use rankwire_shm::Joined;

use crate::config::Config;
use crate::membership::Membership;

/// Connects to the job if its way of starting is the one in use, and otherwise returns `None`.
type Starter = fn(&Config) -> Result<Option<Membership>>;

/// The ways in which a job can start, besides `rankwire run` over shared memory. The first that applies is taken.
const STARTERS: &[Starter] = &[crate::mpi::start, crate::cluster::start];

/// The variables by which PMIx, MPICH's launcher and Slurm identify a job and a process in it.
const LAUNCHER_VARIABLES: [&str; 9] = [
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMI_FD",
    "PMI_PORT",
    "PMI_ID",
    "PMI_RANK",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_PROCID",
];

/// This process's ends of the job's transport, or `None` if it was started on its own.
pub(crate) fn connect(config: &Config) -> Result<Option<Membership>> {
    // Our own launcher comes first: beneath it, another's variables are about the launcher, not about this process.
    match rankwire_shm::join()? {
        Some(Joined::Rank(port, cores)) => {
            let topology = cores.build_topology(port.size());
            Ok(Some(Membership { ends: vec![port], core_count: cores.own, topology, has_real_cpus: true, job: None }))
        }
        Some(Joined::Child) => Ok(None),
        None => connect_unless_descendant(config),
    }
}

/// On TCP and UCX, `rankwire run` describes its job in variables, which a `Config` that was made in code lacks. They
/// apply unless `config` has a root address of its own, or asks to ignore the job.
fn add_launcher_settings(config: &Config) -> Result<Config> {
    let is_launched = std::env::var_os(crate::journal::VARIABLE).is_some();
    let applies = is_launched && config.root.is_none() && config.transport != crate::Transport::Threads;
    config.clone().with_variables(if applies { &["transport", "rank", "size", "root", "token"] } else { &[] })
}

/// A descendant of a member inherits that member's settings, and joins only a job that other settings describe.
fn connect_unless_descendant(config: &Config) -> Result<Option<Membership>> {
    let is_inherited = |marker: Option<MemberMarker>| marker.as_ref().map(MemberMarker::is_inherited);
    let launched_config = add_launcher_settings(config)?;
    let config = match (is_inherited(get_root_marker(&launched_config)), is_inherited(get_launcher_marker())) {
        (Some(true), Some(true) | None) | (None, Some(true)) => return Ok(None),
        (Some(true), Some(false)) => &Config { rank: None, size: None, root: None, ..config.clone() },
        _ => &launched_config,
    };
    let membership = STARTERS.iter().find_map(|starter| starter(config).transpose()).transpose()?;
    if membership.is_some() {
        mark_as_member(config)?;
    }
    Ok(membership)
}

/// Keeps this process's descendants out of its job. Call it after joining, since an MPI may set variables as it starts.
pub(crate) fn mark_as_member(config: &Config) -> Result<()> {
    Ok([get_root_marker(config), get_launcher_marker()].iter().flatten().try_for_each(MemberMarker::set)?)
}

fn get_root_marker(config: &Config) -> Option<MemberMarker> {
    let membership = (config.root.as_deref(), config.rank, config.size);
    (membership != (None, None, None)).then(|| MemberMarker::new(membership))
}

fn get_launcher_marker() -> Option<MemberMarker> {
    let values = LAUNCHER_VARIABLES.map(std::env::var_os);
    values.iter().any(Option::is_some).then(|| MemberMarker::new(&values))
}
