//! The collective calls with which the processes of a communicator start a world.

use std::sync::Arc;
use std::time::Instant;

use rankwire_core::{Rank, Result};

use crate::ffi::{Calls, Channel, Collective, MpiComm};
use crate::library::Library;
use crate::{backoff, registry};

/// The processes of a world that is starting. Each must make the same calls, in the same order.
pub struct Group {
    /// `None` only during the drop.
    channel: Option<Channel>,
    pub(crate) library: Arc<Library>,
}

impl Group {
    /// A collective call on `comm`. Without one it is on `MPI_COMM_WORLD`, and MPI is initialised unless the host program
    /// has done that.
    pub fn join(comm: Option<MpiComm>) -> Result<Group> {
        let library = Library::open(comm.is_some())?;
        Ok(Group { channel: Some(create_channel(|calls| calls.duplicate(comm.as_ref()))?), library })
    }

    fn get_channel(&self) -> &Channel {
        self.channel.as_ref().expect("a group has its channel until it is dropped")
    }

    /// This process's rank.
    pub fn get_rank(&self) -> Rank {
        self.get_channel().rank
    }

    /// The number of processes.
    pub fn get_size(&self) -> usize {
        self.get_channel().size
    }

    /// Gives `entry` to every process, and returns all of theirs in order.
    pub fn all_gather(&mut self, mut entry: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let gather = |bytes: &[u8]| wait_for_collective(|calls| calls.allgather(self.get_channel(), bytes));
        let lengths = gather(&(entry.len() as u64).to_le_bytes())?;
        let lengths = lengths.as_chunks().0[..self.get_size()].iter().map(|len| u64::from_le_bytes(*len) as usize);
        entry.resize(lengths.clone().fold(1, usize::max), 0);
        Ok(gather(&entry)?.chunks(entry.len()).zip(lengths).map(|(entry, len)| entry[..len].to_vec()).collect())
    }

    /// Another communicator of the same processes.
    pub(crate) fn duplicate_channel(&self) -> Result<Channel> {
        create_channel(|calls| calls.duplicate_channel(self.get_channel()))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.channel.take().into_iter().for_each(|channel| registry::lock().calls.free(channel));
    }
}

fn create_channel(duplicate: impl FnOnce(&mut Calls) -> Result<Collective<mpi_sys::MPI_Comm>>) -> Result<Channel> {
    let comm = wait_for_collective(duplicate)?;
    registry::lock().calls.channel(*comm)
}

/// It does not hold the lock between polls, since other worlds of this process need it.
fn wait_for_collective<T: ?Sized>(start: impl FnOnce(&mut Calls) -> Result<Collective<T>>) -> Result<Box<T>> {
    let (mut call, start_time) = (start(&mut registry::lock().calls)?, Instant::now());
    loop {
        if let Some(result) = call.test(&mut registry::lock().calls)? {
            return Ok(result);
        }
        backoff::pause(start_time);
    }
}
