//! What one process brings to a job.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Which transports connect the processes of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routing {
    /// Shared memory within a machine. Between machines, UCX if all have RDMA devices, and otherwise TCP.
    Auto,
    /// TCP throughout.
    Tcp,
    /// UCX throughout.
    Ucx,
}

/// What one process brings to a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// How many ranks it holds.
    pub ranks: usize,
    /// The same in every process.
    pub routing: Routing,
    /// Whether the network transport uses TLS. The same in every process.
    pub is_encrypted: bool,
    /// The TCP port that it listens on. With `None`, the system chooses one.
    pub port: Option<u16>,
    /// The name or an address of the network device that it listens on.
    pub interface: Option<String>,
    /// Each rank's budget. The same in every process.
    pub budget: usize,
    /// How soon a process that cannot be reached is given up. The same in every process.
    pub peer_timeout: Duration,
    /// How long to wait for the others.
    pub start_timeout: Duration,
}
