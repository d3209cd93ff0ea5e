//! What a process knows of its job before it connects.

use std::io;
use std::ops::Range;
use std::time::Duration;

use rankwire_core::Rank;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::tls::Credentials;

/// Distinguishes a job from others that have its token or its ports. Without TLS, it alone admits a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobId(pub(crate) [u8; 16]);

impl JobId {
    /// A random one. One process generates it, and the bootstrap gives it to the others.
    pub fn generate() -> io::Result<JobId> {
        let mut bytes = [0; 16];
        // A request this short is never partial.
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
        Ok(JobId(bytes))
    }
}

/// One process of a job.
#[derive(Clone, Debug)]
pub struct Process {
    /// Its world ranks.
    pub ranks: Range<Rank>,
    /// How many times it has been replaced.
    pub incarnation: u32,
}

/// The settings of one process's [`Network`](crate::Network).
#[derive(Clone)]
pub struct Settings {
    /// The same in every process.
    pub job_id: JobId,
    /// Every process of the job, in rank order.
    pub processes: Vec<Process>,
    /// This process's index in `processes`.
    pub local_index: usize,
    /// A process that is silent for nearly this long is reported as unreachable. The same in every process.
    pub peer_timeout: Duration,
    /// `None` turns TLS off. All processes must agree on that.
    pub credentials: Option<Credentials>,
}
