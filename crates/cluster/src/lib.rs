//! Starts rankwire across machines, and puts each pair of ranks on its fastest route.
//!
//! The processes of a job first find each other, through [PMIx](Pmix) or a [root address](Root). Either gives them a
//! [`Bootstrap`], over which [`connect`] exchanges what the transports need. No message of the program's travels over it.

#![deny(unsafe_code)]

mod causal;
mod cgroup;
mod cores;
mod cpus;
mod exchange;
mod job;
mod marker;
mod mixed;
mod network;
mod news;
mod plan;
#[allow(unsafe_code)]
mod pmix;
mod rejoin;
mod root;

use std::fmt;
use std::net::{IpAddr, TcpListener};

use rankwire_core::{Error, Result};
use rankwire_network::Credentials;

pub use causal::Causal;
pub use cores::{CpuResources, JobLayout};
pub use cpus::{HostCpus, count_usable_cpus, move_to_cpu, run_on_cpus};
pub use job::{Ends, connect, connect_over};
pub use marker::MemberMarker;
pub use plan::{Plan, Routing};
pub use pmix::Pmix;
pub use rejoin::{FailureCheck, Reconnection, RootJob, RootSettings};
pub use root::{LoopbackPort, Root, Token};

/// Changes whenever two builds could no longer work together.
const PROTOCOL: u32 = 6;

/// The processes of a job that is starting.
pub trait Bootstrap {
    /// This process's number.
    fn index(&self) -> usize;

    /// Gives `entry` to every process, and returns all of theirs in order.
    fn all_gather(&mut self, entry: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// The credentials that all processes have already. With `None`, they exchange public keys by `all_gather`.
    fn get_credentials(&self) -> Option<Credentials> {
        None
    }

    /// The local address of a connection to another machine of the job.
    fn get_route_ip(&self) -> Option<IpAddr> {
        None
    }

    /// The socket that this process has listened on, which the TCP transport can take over.
    fn take_listener(&mut self) -> Option<TcpListener> {
        None
    }
}

/// A start that failed because of another process. It travels in [`Error::Other`].
#[derive(Debug)]
pub struct PeerError {
    /// The index of that process.
    pub process: usize,
    message: String,
}

impl PeerError {
    fn create(process: usize, message: impl fmt::Display) -> Error {
        Error::other(PeerError { process, message: message.to_string() })
    }

    /// The one that `error` holds, if any.
    pub fn find_in(error: &Error) -> Option<&PeerError> {
        if let Error::Other(inner) = error { inner.downcast_ref() } else { None }
    }
}

impl fmt::Display for PeerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for PeerError {}

fn other_version(rank: usize, theirs: u32) -> String {
    format!(
        "rank {rank} speaks version {theirs} of rankwire's protocol, not {PROTOCOL}; \
         build every program of the job with the same rankwire"
    )
}
