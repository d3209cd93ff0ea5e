//! Finds the MPIs, builds `peer.c` with each, and runs it in each one's fastest settings for one machine.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::contender::{Contender, UCX_ON_TCP, output};
use crate::rows::Row;

/// Open MPI does not choose UCX on a machine without a fast network, though it is often the faster.
const OVER_UCX: &[&str] = &["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"];
const OWN_MEMORY: &[&str] = &["--mca", "pml", "ob1"];
const OWN_TCP: &[&str] = &["--mca", "pml", "ob1", "--mca", "btl", "tcp,self"];

const ENVIRONMENT: [(&str, &str); 8] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("UCX_TLS", "sm,self"),
    ("UCX_NET_DEVICES", "lo"),
    ("FI_TCP_IFACE", "lo"),
    ("HYDRA_IFACE", "lo"),
];

pub struct Mpi {
    name: String,
    pub version: String,
    pub compiler: PathBuf,
    libraries: Option<PathBuf>,
    launcher: PathBuf,
    /// `None` for MPICH, which takes no settings.
    open_mpi: Option<&'static [&'static str]>,
    peer: PathBuf,
    tcp: bool,
}

impl Mpi {
    /// A command that lacks only the program to start, unless so many ranks are not worth timing.
    pub fn launch(&self, ranks: usize) -> anyhow::Result<Option<Command>> {
        let crowded = ranks > std::thread::available_parallelism()?.get();
        let mut command = Command::new(&self.launcher);
        match self.open_mpi {
            Some(settings) => command.args(settings).args(crowded.then_some("--oversubscribe")),
            // MPICH never gives up its core, so each message to a crowded rank waits for the scheduler's next tick.
            None if crowded => return Ok(None),
            None => command.args(["-bind-to", "core"]),
        };
        command.envs(ENVIRONMENT).envs(self.tcp.then_some(UCX_ON_TCP)).args(["-n", &ranks.to_string()]);
        Ok(Some(command))
    }

    /// The variable with which a program that has no rpath finds this MPI.
    pub fn library_path(&self) -> Option<(&str, &Path)> {
        Some(("LD_LIBRARY_PATH", self.libraries.as_deref()?))
    }

    /// The same MPI kept to TCP, if it can be.
    pub fn on_tcp(self) -> Option<Mpi> {
        let open_mpi = Some(if self.open_mpi? == OVER_UCX { OVER_UCX } else { OWN_TCP });
        Some(Mpi { open_mpi, tcp: true, ..self })
    }
}

/// The MPIs under `prefixes`, and those on PATH if there are none or `system` asks for them.
pub fn find(prefixes: &[PathBuf], system: bool) -> anyhow::Result<Vec<Mpi>> {
    let mut found: Vec<Mpi> = Vec::new();
    for prefix in prefixes {
        found.extend(prepare(&prefix.join("bin/mpicc"), &prefix.join("bin/mpirun"), Some(&prefix.join("lib")))?);
    }
    // Debian tells its two MPIs apart by a suffix.
    for suffix in [".openmpi", ".mpich", ""].into_iter().filter(|_| system || prefixes.is_empty()) {
        let [compiler, launcher] = ["mpicc", "mpirun"].map(|tool| PathBuf::from(format!("{tool}{suffix}")));
        if output(Command::new(&compiler).arg("-show")).is_ok() {
            let mut more = prepare(&compiler, &launcher, None)?;
            more.retain(|new| found.iter().all(|old| old.name != new.name));
            found.extend(more);
        }
    }
    Ok(found)
}

fn prepare(compiler: &Path, launcher: &Path, libraries: Option<&Path>) -> anyhow::Result<Vec<Mpi>> {
    let banner = output(Command::new(launcher).arg("--version"))?;
    let version = banner.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    let version = version.with_context(|| format!("{} prints no version", launcher.display()))?;
    let is_mpich = banner.contains("HYDRA");
    let peer =
        std::env::current_exe()?.with_file_name(format!("peer-{}-{version}", if is_mpich { "mpich" } else { "ompi" }));
    let mut build = Command::new(compiler);
    // Below -O3, GCC does not vectorise the loops that write the buffers, as a release build of rankwire does.
    build.env("OMPI_CC", "cc").env("MPICH_CC", "cc").arg("-O3").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peer.c"));
    output(build.args(libraries.map(|path| format!("-Wl,-rpath,{}", path.display()))).arg("-o").arg(&peer))?;
    let settings = match is_mpich {
        true => vec![(format!("MPICH {version}"), None)],
        false => vec![
            (format!("Open MPI {version}, UCX"), Some(OVER_UCX)),
            (format!("Open MPI {version}"), Some(OWN_MEMORY)),
        ],
    };
    Ok(settings
        .into_iter()
        .map(|(name, open_mpi)| Mpi {
            name,
            version: version.into(),
            compiler: compiler.into(),
            libraries: libraries.map(PathBuf::from),
            launcher: launcher.into(),
            open_mpi,
            peer: peer.clone(),
            tcp: false,
        })
        .collect())
}

impl Contender for Mpi {
    fn name(&self) -> &str {
        &self.name
    }

    fn time(&self, rows: &[Row]) -> anyhow::Result<Vec<f64>> {
        let Some(mut command) = self.launch(rows[0].ranks)? else { return Ok(vec![f64::INFINITY; rows.len()]) };
        command.arg(&self.peer);
        command.args(rows.iter().flat_map(|row| [row.case.clone(), row.bytes.to_string()]));
        let times: Vec<f64> = output(&mut command)?.lines().filter_map(|line| line.parse().ok()).collect();
        ensure!(times.len() == rows.len(), "{} does not know one of the cases", self.name);
        Ok(times)
    }
}
