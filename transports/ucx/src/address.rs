//! What the processes of a job tell each other before they connect.

use std::fmt;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rankwire_core::{Error, Rank, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

/// A release of UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// Identifies a process, and the kernel and namespaces that it runs in.
#[derive(Serialize, Deserialize)]
struct ProcessIdentity {
    boot_id: String,
    /// The inode numbers of the namespaces.
    pid_namespace: u64,
    ipc_namespace: u64,
    pid: i32,
    /// Distinguishes it from a later process with its `pid`, and from one on a VM that was cloned with its `boot_id`.
    start_time: u64,
}

impl ProcessIdentity {
    /// `None` without `/proc`.
    fn read_current() -> Option<ProcessIdentity> {
        let read_namespace = |name| Some(std::fs::metadata(format!("/proc/self/ns/{name}")).ok()?.ino());
        Some(ProcessIdentity {
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?,
            pid_namespace: read_namespace("pid")?,
            ipc_namespace: read_namespace("ipc")?,
            pid: rustix::process::getpid().as_raw_pid(),
            start_time: read_start_time("self")?,
        })
    }
}

/// Field 22 of `/proc/<process>/stat`. Field 2 is the name in parentheses, which may contain any character.
fn read_start_time(process: impl fmt::Display) -> Option<u64> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(22 - 3)?.parse().ok()
}

/// The content of [`Remote::address`](crate::Remote::address).
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerAddress {
    version: Version,
    process: Option<ProcessIdentity>,
    pub worker_address: Vec<u8>,
}

impl PeerAddress {
    /// The address of this process.
    pub fn new(version: Version, worker_address: Vec<u8>) -> PeerAddress {
        PeerAddress { version, process: ProcessIdentity::read_current(), worker_address }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_vec(self).map_err(Error::other)
    }

    pub fn decode(rank: Rank, bytes: &[u8]) -> Result<PeerAddress> {
        let address = postcard::from_bytes::<PeerAddress>(bytes).ok().filter(|it| !it.worker_address.is_empty());
        address.ok_or_else(|| Error::transport(format_args!("rank {rank} has no UCX address")))
    }

    /// A clause to append to any error about `peer`, which holds `rank`. It is empty if the UCX releases match.
    pub fn describe_version_mismatch(&self, peer: &PeerAddress, rank: Rank) -> String {
        let (local, remote) = (self.version, peer.version);
        if (local.major, local.minor) == (remote.major, remote.minor) {
            return String::new();
        }
        format!("; this process has UCX {local} and rank {rank} has UCX {remote}, so install one version for both")
    }

    /// Whether UCX may connect the two processes through its shared memory.
    pub fn shares_memory_with(&self, peer: &PeerAddress) -> bool {
        self.pair_on_same_kernel(peer).is_some_and(|(local, remote)| local.ipc_namespace == remote.ipc_namespace)
    }

    /// A descriptor that becomes readable when `peer` exits, if this process can see it and the kernel has pidfds.
    pub fn open_pidfd(&self, peer: &PeerAddress) -> Option<OwnedFd> {
        let (local, remote) = self.pair_on_same_kernel(peer)?;
        let pid = Pid::from_raw(remote.pid).filter(|_| local.pid_namespace == remote.pid_namespace)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        (read_start_time(remote.pid)? == remote.start_time).then_some(pidfd)
    }

    fn pair_on_same_kernel<'a>(&'a self, peer: &'a PeerAddress) -> Option<(&'a ProcessIdentity, &'a ProcessIdentity)> {
        self.process.as_ref().zip(peer.process.as_ref()).filter(|(local, remote)| local.boot_id == remote.boot_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_address(minor: u32, patch: u32) -> PeerAddress {
        PeerAddress::new(Version { major: 1, minor, patch }, vec![1])
    }

    #[test]
    fn a_mismatch_names_both_versions_and_ignores_the_patch_level() {
        assert_eq!(create_address(13, 0).describe_version_mismatch(&create_address(13, 1), 4), "");
        let text = create_address(13, 1).describe_version_mismatch(&create_address(22, 0), 4);
        assert!(text.contains("this process has UCX 1.13.1 and rank 4 has UCX 1.22.0"), "{text}");
    }

    #[test]
    fn another_process_with_the_same_pid_is_not_monitored() {
        let changes: [fn(&mut ProcessIdentity); 3] =
            [|it| it.boot_id.clear(), |it| it.pid_namespace += 1, |it| it.start_time += 1];
        let local = create_address(13, 1);
        assert!(local.open_pidfd(&create_address(13, 1)).is_some());
        for change in changes {
            let mut peer = create_address(13, 1);
            change(peer.process.as_mut().unwrap());
            assert!(local.open_pidfd(&peer).is_none());
        }
    }
}
