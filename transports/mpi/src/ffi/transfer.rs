//! A nonblocking send or receive that owns its buffer.

use std::ffi::c_int;

use mpi_sys as sys;
use rankwire_core::{Buffer, Rank, Result};

use super::{Calls, Channel, Request};

/// The most bytes in one MPI message. A count is an `int`, and one call may copy this much with the lock held.
const PIECE: usize = 32 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    To(Rank, u16),
    From(Rank, u16),
}

pub(crate) enum Step {
    Waiting,
    /// One more piece of several is complete.
    Moved,
    Done,
}

/// If it is dropped while MPI may touch the buffer, the buffer is leaked. A send cannot be cancelled reliably.
pub(crate) struct Transfer {
    buffer: Buffer,
    len: usize,
    direction: Direction,
    /// How many bytes have been handed to MPI.
    started: usize,
    /// It stays after an error, which does not say that MPI has let go.
    request: Option<Request>,
}

impl Transfer {
    #[inline]
    pub fn new(buffer: Buffer, direction: Direction) -> Transfer {
        Transfer { len: buffer.len(), buffer, direction, started: 0, request: None }
    }

    /// Sends a short `message` and leaves it empty. Returns a transfer only if MPI does not complete that at once.
    #[inline(always)]
    pub fn send_now(
        calls: &mut Calls,
        channel: &Channel,
        to: Rank,
        tag: u16,
        message: &mut Vec<u8>,
    ) -> Result<Option<Transfer>> {
        // SAFETY: unless the send is complete on return, the bytes go to the transfer, without moving.
        let mut request = unsafe { send(channel, to, tag, message) }?;
        let tested = request.test(calls);
        if let Ok(Some(_)) = tested {
            message.clear();
            return Ok(None);
        }
        let (started, buffer) = (message.len(), Buffer::from_vec(std::mem::take(message)));
        let transfer =
            Transfer { buffer, len: started, direction: Direction::To(to, tag), started, request: Some(request) };
        tested.map(|_| Some(transfer))
    }

    /// The number of bytes in all its pieces.
    #[inline]
    pub fn get_len(&self) -> usize {
        self.len
    }

    /// Whether this many bytes travel as several messages, each started when the one before is complete.
    #[inline]
    fn is_long(len: usize) -> bool {
        len > PIECE
    }

    /// The tag for a payload of this length. A long one starts late, so it must not match a later one's receive.
    pub fn tag(len: usize) -> u16 {
        Transfer::is_long(len).into()
    }

    /// Hands the buffer to MPI now, unless it is long. Then [`Transfer::test`] does.
    #[inline]
    pub fn start(&mut self, calls: &mut Calls, channel: &Channel) -> Result<()> {
        if Transfer::is_long(self.buffer.len()) { Ok(()) } else { self.start_piece(calls, channel) }
    }

    #[inline]
    fn start_piece(&mut self, _: &mut Calls, channel: &Channel) -> Result<()> {
        let piece = self.started..self.buffer.len().min(self.started + PIECE);
        self.started = piece.end;
        // SAFETY: the bytes are on the heap, so they stay put when `self` moves, and nothing touches or frees them
        // while there is a request.
        self.request = Some(unsafe {
            match self.direction {
                Direction::To(to, tag) => send(channel, to, tag, &self.buffer[piece]),
                Direction::From(from, tag) => Request::start("MPI_Irecv", |request| {
                    let (count, room) = (piece.len() as c_int, self.buffer[piece].as_mut_ptr().cast());
                    sys::MPI_Irecv(room, count, sys::RSMPI_UINT8_T, from as c_int, tag.into(), channel.comm, request)
                }),
            }?
        });
        Ok(())
    }

    /// Advances it. After [`Step::Done`] only [`Transfer::into_buffer`] is left.
    #[inline]
    pub fn test(&mut self, calls: &mut Calls, channel: &Channel) -> Result<Step> {
        let Some(request) = &mut self.request else { return self.start_piece(calls, channel).map(|()| Step::Moved) };
        if request.test(calls)?.is_none() {
            return Ok(Step::Waiting);
        }
        self.request = None;
        if self.started == self.buffer.len() {
            return Ok(Step::Done);
        }
        self.start_piece(calls, channel).map(|()| Step::Moved)
    }

    /// The buffer, or an empty one if MPI still has it.
    #[inline]
    pub fn into_buffer(mut self) -> Buffer {
        if self.request.is_none() { std::mem::take(&mut self.buffer) } else { Buffer::default() }
    }
}

/// # Safety
///
/// The bytes must be at most a piece, and stay in place and unchanged until the request is complete.
#[inline(always)]
unsafe fn send(channel: &Channel, to: Rank, tag: u16, bytes: &[u8]) -> Result<Request> {
    let (start, count) = (bytes.as_ptr().cast(), bytes.len() as c_int);
    // SAFETY: the caller answers for the memory.
    Request::start("MPI_Isend", |request| unsafe {
        sys::MPI_Isend(start, count, sys::RSMPI_UINT8_T, to as c_int, tag.into(), channel.comm, request)
    })
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        if self.request.is_some() {
            std::mem::forget(std::mem::take(&mut self.buffer));
        }
    }
}
