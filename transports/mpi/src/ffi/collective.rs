//! Communicators, and the collective calls that set a world up.

use std::ffi::c_int;

use mpi_sys as sys;
use rankwire_core::{Error, Rank, Result};

use super::{Calls, Request, check};

/// A communicator of the host program's, to run a world on.
#[derive(Debug)]
pub struct MpiComm(i32);

impl MpiComm {
    /// Takes the integer that `MPI_Comm_c2f` gives, which has one type in every MPI and every language's bindings.
    ///
    /// # Safety
    ///
    /// The communicator must not be freed until the world has been made. If MPI's thread level is
    /// `MPI_THREAD_SERIALIZED`, the host program must make no MPI call from then until the world has ended.
    pub unsafe fn from_fortran(handle: i32) -> MpiComm {
        MpiComm(handle)
    }
}

/// A communicator of our own, on which errors are returned.
pub(crate) struct Channel {
    pub(super) comm: sys::MPI_Comm,
    pub rank: Rank,
    pub size: usize,
}

// SAFETY: a communicator belongs to the process, not to a thread.
unsafe impl Send for Channel {}

/// A collective call that writes a `T`. If it is dropped early its memory is leaked, since MPI may still write there.
pub(crate) struct Collective<T: ?Sized> {
    request: Request,
    /// From `Box::into_raw`.
    result: Option<*mut T>,
}

impl<T: ?Sized> Collective<T> {
    /// The result, the first time that the call is found complete.
    pub fn test(&mut self, calls: &mut Calls) -> Result<Option<Box<T>>> {
        let result = self.request.test(calls)?.and_then(|_| self.result.take());
        // SAFETY: it was a box, and MPI has done with it.
        Ok(result.map(|result| unsafe { Box::from_raw(result) }))
    }
}

/// # Safety
///
/// `comm` must be a live intracommunicator, and the caller must hold [`Calls`].
unsafe fn start_duplicate(comm: sys::MPI_Comm) -> Result<Collective<sys::MPI_Comm>> {
    // SAFETY: MPI may write the new handle as late as the completion, so that is on the heap.
    unsafe {
        let new = Box::into_raw(Box::new(sys::RSMPI_COMM_NULL));
        let request = Request::start("MPI_Comm_idup", |request| sys::MPI_Comm_idup(comm, new, request))?;
        Ok(Collective { request, result: Some(new) })
    }
}

impl Calls {
    /// Starts to duplicate `comm`, or `MPI_COMM_WORLD`. No message of one can match a receive of the other (7.4.2).
    pub fn duplicate(&mut self, comm: Option<&MpiComm>) -> Result<Collective<sys::MPI_Comm>> {
        // SAFETY: MPI is running, and whoever made `comm` vouched for it.
        unsafe {
            let comm = comm.map_or(sys::RSMPI_COMM_WORLD, |comm| sys::RSMPI_Comm_f2c(comm.0));
            if comm == sys::RSMPI_COMM_NULL {
                return Err(Error::invalid("this process was given MPI_COMM_NULL; only members can make the world"));
            }
            let mut inter = 0;
            check("MPI_Comm_test_inter", sys::MPI_Comm_test_inter(comm, &mut inter))?;
            if inter != 0 {
                return Err(Error::invalid("a world cannot run on an intercommunicator; use MPI_Intercomm_merge"));
            }
            start_duplicate(comm)
        }
    }

    /// Starts to duplicate a communicator of our own.
    pub fn duplicate_channel(&mut self, channel: &Channel) -> Result<Collective<sys::MPI_Comm>> {
        // SAFETY: a channel's communicator is live, and `self` shows that the lock is held.
        unsafe { start_duplicate(channel.comm) }
    }

    /// Takes over the result of [`Calls::duplicate`].
    pub fn channel(&mut self, comm: sys::MPI_Comm) -> Result<Channel> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the communicator is complete, and ours alone.
        unsafe {
            check("MPI_Comm_set_errhandler", sys::MPI_Comm_set_errhandler(comm, sys::RSMPI_ERRORS_RETURN))?;
            check("MPI_Comm_rank", sys::MPI_Comm_rank(comm, &mut rank))?;
            check("MPI_Comm_size", sys::MPI_Comm_size(comm, &mut size))?;
        }
        Ok(Channel { comm, rank: rank as Rank, size: size as usize })
    }

    /// Starts to gather as many bytes from every rank.
    pub fn allgather(&mut self, channel: &Channel, bytes: &[u8]) -> Result<Collective<[u8]>> {
        let count = c_int::try_from(bytes.len()).map_err(Error::other)?;
        let mut all = vec![0; bytes.len() * channel.size];
        // The input must outlive the call too. It lies behind the output, and so comes back with it.
        all.extend_from_slice(bytes);
        let all = Box::into_raw(all.into_boxed_slice());
        // SAFETY: the two parts have the lengths that are passed, do not overlap, and live until the completion.
        let request = Request::start("MPI_Iallgather", |request| unsafe {
            let (own, byte) = (all.cast::<u8>().add(bytes.len() * channel.size), sys::RSMPI_UINT8_T);
            sys::MPI_Iallgather(own.cast(), count, byte, all.cast(), count, byte, channel.comm, request)
        })?;
        Ok(Collective { request, result: Some(all) })
    }

    /// It is collective in name, but the standard expects it to be local (7.4.3), as it is in Open MPI and MPICH.
    pub fn free(&mut self, mut channel: Channel) {
        // SAFETY: the handle is ours, and is not used again. A failure leaves nothing to do.
        unsafe { sys::MPI_Comm_free(&mut channel.comm) };
    }
}
