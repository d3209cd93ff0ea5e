//! One world's handle on its streams. A connection's id is its peer's rank.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rankwire_core::transport::Limits;
use rankwire_core::{Buffer, Rank, Result};
use rankwire_network::{Backend, ConnectionError, ConnectionId, PollScope, Pools, Receiver};

use crate::ffi::Calls;
use crate::group::Group;
use crate::library::Library;
use crate::registry::{self, Registry, Slot};
use crate::streams::{EndReason, Streams};

/// The MPI back end of one world in one process. Dropping it waits for each peer to acknowledge that.
pub struct Mpi {
    library: Arc<Library>,
    slot_index: usize,
    /// The peers to report as lost if the host program finalises MPI.
    unreported_peers: Vec<Rank>,
    /// A copy of the streams' state, which is read without the lock.
    has_transfers: bool,
}

impl Mpi {
    /// A collective call on `group`. At the drop, a peer that is silent for `peer_timeout` is given up.
    pub fn new(group: &Group, peer_timeout: Duration) -> Result<Mpi> {
        let streams = Streams::new(group.duplicate_channel()?, group.duplicate_channel()?, peer_timeout);
        Ok(Mpi {
            library: group.library.clone(),
            slot_index: registry::add_world(streams),
            unreported_peers: (0..group.get_size()).filter(|&rank| rank != group.get_rank()).collect(),
            has_transfers: false,
        })
    }

    /// Returns `None` once the host program has begun to finalise MPI.
    #[inline]
    fn with_streams<R>(&mut self, call: impl FnOnce(&mut Streams, &mut Calls) -> R) -> Option<R> {
        let Registry { calls, slots, .. } = &mut *registry::lock();
        self.has_transfers = false;
        let Slot::Open(streams) = &mut slots[self.slot_index] else { return None };
        let result = (!streams.is_ending).then(|| call(streams, calls))?;
        self.has_transfers = streams.has_transfers();
        Some(result)
    }
}

impl Backend for Mpi {
    const NAME: &str = "MPI";
    const LIMITS: Limits = Limits { inline: 8 << 10, chunk: 256 << 10 };
    /// Below the eager limit of Open MPI's shared memory.
    const BATCH_LEN: usize = 3 << 10;
    const ENCRYPTED_PART_LEN: usize = 256 << 10;
    const IS_LAZY: bool = false;

    /// The alternative is to wait in `MPI_Finalize`, which hangs if a peer dies.
    fn must_outlast_peers(&self) -> bool {
        self.library.is_ours()
    }

    fn connect(&mut self, process: usize) -> Result<ConnectionId, ConnectionError> {
        self.with_streams(|streams, _| streams.mark_announced(process));
        Ok(process)
    }

    #[inline]
    fn can_send(&self, connection: ConnectionId) -> bool {
        !self.has_transfers
            || !matches!(&registry::lock().slots[self.slot_index], Slot::Open(streams) if !streams.has_room(connection))
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, head: &[u8], body: Option<Buffer>, _: &mut Pools) {
        self.with_streams(|streams, calls| streams.send(calls, connection, head, body));
    }

    #[inline]
    fn poll(&mut self, receiver: &mut impl Receiver, _: PollScope) -> bool {
        self.with_streams(|streams, calls| streams.poll(calls, Some(&mut *receiver))).unwrap_or_else(|| {
            let peers = std::mem::take(&mut self.unreported_peers);
            peers.iter().for_each(|&peer| receiver.report_lost(peer, EndReason::Finalised.describe()));
            !peers.is_empty()
        })
    }

    #[inline]
    fn has_transfers(&self) -> bool {
        self.has_transfers
    }

    fn open_event_descriptor(&mut self) -> io::Result<Option<OwnedFd>> {
        Ok(None)
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn close(&mut self, connection: ConnectionId) {
        self.with_streams(|streams, _| streams.abandon_unless_ended(connection));
    }

    fn describe_connection(&self, connection: ConnectionId) -> String {
        format!("rank {connection}")
    }

    fn get_connect_advice(&self, _process: usize) -> String {
        "check that a plain MPI program can send messages between these processes".into()
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        registry::close_world(self.slot_index, EndReason::Closed);
        registry::lock().slots[self.slot_index] = Slot::Free;
    }
}
