//! The `transport` setting.

use std::fmt;
use std::str::FromStr;

/// How the processes of a job that spans machines are connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// By shared memory within a machine, and between machines by UCX if all have RDMA devices, or else by TCP.
    #[default]
    Auto,
    /// By TCP, even within a machine.
    Tcp,
    /// By UCX, even within a machine.
    Ucx,
    /// By the MPI that the program is linked to. It needs the `mpi` feature.
    Mpi,
    /// Not at all: this process is a world of its own, even under `mpirun` or `srun`.
    Threads,
}

const NAMES: [(Transport, &str); 5] = [
    (Transport::Auto, "auto"),
    (Transport::Tcp, "tcp"),
    (Transport::Ucx, "ucx"),
    (Transport::Mpi, "mpi"),
    (Transport::Threads, "threads"),
];

impl FromStr for Transport {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Transport, Self::Err> {
        NAMES
            .iter()
            .find(|(_, name)| *name == text)
            .map(|(transport, _)| *transport)
            .ok_or("expected auto, tcp, ucx, mpi or threads")
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NAMES.iter().filter(|(transport, _)| transport == self).try_for_each(|(_, name)| f.write_str(name))
    }
}
