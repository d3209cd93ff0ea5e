//! What these tests need of the machine.

use std::process::{Command, Stdio};

use libtest_mimic::Trial;

/// The prefix of a later UCX and Open MPI, such as a conda environment.
pub const NEW_PREFIX: &str = "RANKWIRE_TEST_UCX";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tool {
    Ucx,
    NewUcx,
    Namespaces,
    Mpirun,
    Slurm,
}

/// The tools that are missing, each with what to say.
pub struct Needs(Vec<(Tool, &'static str)>);

fn works(script: &str) -> bool {
    let status = Command::new("sh")
        .args(["-c", script])
        .env("PATH", path())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status();
    status.is_ok_and(|status| status.success())
}

/// A user's PATH often lacks the directories of `ip` and of daemons.
pub fn path() -> String {
    format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default())
}

impl Needs {
    pub fn probe() -> Needs {
        let namespaces = "unshare --user --map-root-user --net --ipc --mount \
 sh -c 'mount -t sysfs sysfs /sys && ip link add cable type veth peer name other'";
        let slurm = "unshare --net --uts --pid --fork --mount-proc which munged slurmctld slurmd sbatch ip";
        let found = [
            (Tool::Ucx, "needs UCX", works("ldconfig -p | grep libucp.so.0")),
            (Tool::NewUcx, "needs RANKWIRE_TEST_UCX", std::env::var_os(NEW_PREFIX).is_some()),
            (Tool::Namespaces, "needs iproute2 and namespaces", works(namespaces)),
            (Tool::Mpirun, "needs Open MPI and namespaces", works("command -v mpirun.openmpi") && works(namespaces)),
            (Tool::Slurm, "needs Slurm and root", works(slurm)),
        ];
        Needs(found.into_iter().filter(|(.., found)| !found).map(|(tool, why, _)| (tool, why)).collect())
    }

    /// A test that is ignored if one of `tools` is missing, or if its name starts with `long::`.
    pub fn create_trial(
        &self,
        name: &str,
        tools: &[Tool],
        test: impl FnOnce() -> Result<(), String> + Send + 'static,
    ) -> Trial {
        let reason = self.missing(tools).or_else(|| name.starts_with("long::").then(|| "long".into()));
        let trial = Trial::test(name, move || Ok(test()?));
        trial.with_ignored_flag(reason.is_some()).with_kind(reason.unwrap_or_default())
    }

    pub fn missing(&self, tools: &[Tool]) -> Option<String> {
        self.0.iter().find(|(tool, _)| tools.contains(tool)).map(|(_, why)| (*why).into())
    }
}
