//! What differs between transports: how the ranks find each other, and how they hear of a death.

use std::process::Command;

use rankwire_cluster::{LoopbackPort, Token};
use rankwire_shm::{Cores, Failure, Host};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    /// Shared memory
    Shm,
    /// TCP, on the loopback device
    Tcp,
    /// UCX, on the loopback device
    Ucx,
}

/// The launcher's side of a transport. It lives as long as the job.
pub trait Wiring {
    /// Tells the process that `command` starts that it is `rank`. `RANKWIRE_RANK` and `RANKWIRE_SIZE` are set already.
    fn enrol(&self, rank: usize, command: &mut Command);

    /// Reports that the process of `rank` has ended, and `how`. Returns why its rank failed, if the transport knows.
    fn ended(&self, _rank: usize, _how: &str) -> Option<Failure> {
        None
    }

    /// The address at which the ranks wait for each other, if they do. They must be told of exits while they wait.
    fn get_root_address(&self) -> Option<String> {
        None
    }

    /// Whether the other ranks see a death only once the process has been reaped.
    fn needs_reaping(&self) -> bool {
        false
    }
}

impl Transport {
    pub(super) fn prepare(self, size: usize, cores: Cores) -> anyhow::Result<Box<dyn Wiring>> {
        match self {
            Transport::Shm => Ok(Box::new(Host::new(size, cores)?)),
            Transport::Tcp => Ok(Box::new(Loopback::new(rankwire::Transport::Tcp)?)),
            Transport::Ucx => {
                // Asked here, so that its absence is reported once rather than by every rank.
                rankwire_ucx::version()?;
                Ok(Box::new(Loopback::new(rankwire::Transport::Ucx)?))
            }
        }
    }
}

impl Wiring for Host {
    fn enrol(&self, rank: usize, command: &mut Command) {
        Host::enrol(self, rank, command);
    }

    fn ended(&self, rank: usize, how: &str) -> Option<Failure> {
        Host::ended(self, rank, how)
    }
}

/// A job whose ranks find each other as they would on a cluster.
struct Loopback {
    root: LoopbackPort,
    token: String,
    transport: rankwire::Transport,
}

impl Loopback {
    fn new(transport: rankwire::Transport) -> std::io::Result<Loopback> {
        Ok(Loopback { root: LoopbackPort::reserve()?, token: Token::generate()?, transport })
    }
}

impl Wiring for Loopback {
    fn enrol(&self, _rank: usize, command: &mut Command) {
        command.env("RANKWIRE_ROOT", self.root.address().to_string()).env("RANKWIRE_TOKEN", &self.token);
        command.env("RANKWIRE_TRANSPORT", self.transport.to_string());
        if self.transport == rankwire::Transport::Ucx && std::env::var_os("UCX_NET_DEVICES").is_none() {
            command.env("UCX_NET_DEVICES", "lo");
        }
    }

    fn get_root_address(&self) -> Option<String> {
        Some(self.root.address().to_string())
    }

    fn needs_reaping(&self) -> bool {
        self.transport == rankwire::Transport::Ucx
    }
}
