//! A receive of the next short message, from any rank.

use std::ffi::c_int;
use std::ptr::NonNull;

use mpi_sys as sys;
use rankwire_core::{Rank, Result};

use super::{Calls, Channel, Request, check};

/// The length of the longest message that a [`Receive`] takes.
pub(crate) const MESSAGE_CAPACITY: usize = 16 << 10;

pub(crate) type MessageBuffer = [u8; MESSAGE_CAPACITY];

pub(crate) struct Message {
    pub from: Rank,
    pub tag: u16,
    pub buffer: Box<MessageBuffer>,
    pub len: usize,
}

/// If it is dropped while MPI may write to its buffer, that is leaked.
pub(crate) struct Receive {
    /// From `Box::leak`. `None` once it has been handed on.
    buffer: Option<NonNull<MessageBuffer>>,
    request: Request,
}

// SAFETY: the buffer is this value's own.
unsafe impl Send for Receive {}

impl Receive {
    #[inline(always)]
    pub fn start(_: &mut Calls, channel: &Channel, buffer: Box<MessageBuffer>) -> Result<Receive> {
        let buffer = NonNull::from(Box::leak(buffer));
        // SAFETY: the buffer has this length, and nothing touches or frees it until the request is complete.
        let request = Request::start("MPI_Irecv", |request| unsafe {
            let (byte, from, tag) = (sys::RSMPI_UINT8_T, sys::RSMPI_ANY_SOURCE, sys::RSMPI_ANY_TAG);
            sys::MPI_Irecv(buffer.as_ptr().cast(), MESSAGE_CAPACITY as c_int, byte, from, tag, channel.comm, request)
        })?;
        Ok(Receive { buffer: Some(buffer), request })
    }

    /// The message, the first time that the receive is found complete.
    #[inline(always)]
    pub fn test(&mut self, calls: &mut Calls) -> Result<Option<Message>> {
        let Some(status) = self.request.test(calls)? else { return Ok(None) };
        let mut len = 0;
        // SAFETY: MPI wrote the status, for a receive of this type, and has done with the buffer, which was a box.
        let buffer = unsafe {
            sys::MPI_Get_count(&status, sys::RSMPI_UINT8_T, &mut len);
            self.buffer.take().map(|buffer| Box::from_raw(buffer.as_ptr()))
        };
        Ok(buffer.map(|buffer| Message {
            from: status.MPI_SOURCE as Rank,
            tag: status.MPI_TAG as u16,
            buffer,
            len: len as usize,
        }))
    }

    /// Frees the buffer if MPI lets go at once. It may not, if a dead peer's message matched.
    pub fn cancel(mut self, calls: &mut Calls) {
        const TRIES: usize = 1000;
        // SAFETY: while there is a buffer the request is live. It must still be completed (3.8.4).
        if self.buffer.is_some() && check("MPI_Cancel", unsafe { sys::MPI_Cancel(&mut self.request.0) }).is_ok() {
            (0..TRIES).find_map(|_| self.test(calls).transpose());
        }
    }
}
