//! Tells a member of a job from its descendants, which inherit its environment and so appear to have its rank.
//!
//! A member cannot remove the variables, since other threads may be reading them. It instead holds an empty `memfd`
//! whose name identifies the membership and the process. Children inherit the descriptor, which covers orphans and
//! other namespaces. Those that have closed it find it among their ancestors' descriptors.

use std::fmt::{Debug, Display};
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::MetadataExt;

use rankwire_shm::list_ancestors;
use rustix::fs::{MemfdFlags, memfd_create};
use sha2::{Digest, Sha256};

/// Marks a process as the holder of one rank of one job.
pub struct MemberMarker {
    /// The part of the name that identifies the membership.
    prefix: String,
}

impl MemberMarker {
    /// `membership` identifies the job and the rank. Its hash is visible to other processes, so it must hold no secret.
    pub fn new(membership: impl Debug) -> MemberMarker {
        let hash = Sha256::digest(format!("{membership:?}"));
        let hash: String = hash[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        MemberMarker { prefix: format!("rankwire-member-{hash}-") }
    }

    /// Marks this process for the rest of its life.
    pub fn set(&self) -> io::Result<()> {
        let process_id = get_process_id();
        if !self.list_owners("self").any(|owner| owner == process_id) {
            // Deliberately never closed, not even on `exec`.
            let _ = memfd_create(format!("{}{process_id}", self.prefix), MemfdFlags::empty())?.into_raw_fd();
        }
        Ok(())
    }

    /// Whether this process descends from one that has set the marker.
    pub fn is_inherited(&self) -> bool {
        let process_id = get_process_id();
        let of_ancestors = list_ancestors("self").flat_map(|pid| self.list_owners(pid.as_raw_pid()));
        self.list_owners("self").chain(of_ancestors).next().is_some_and(|owner| owner != process_id)
    }

    /// The processes that set the markers which `process` holds. It is a name under `/proc`.
    fn list_owners(&self, process: impl Display) -> impl Iterator<Item = String> {
        let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
        descriptors.filter_map(|descriptor| {
            let target = descriptor.path().read_link().ok()?;
            let owner = target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(&self.prefix)?;
            Some(owner.trim_end_matches(" (deleted)").to_owned())
        })
    }
}

/// Unique across process id namespaces, and kept by `exec`.
fn get_process_id() -> String {
    let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
    format!("{namespace}-{}", std::process::id())
}
