//! Sends. An eager one is over when its call returns; only a rendezvous has anything left to poll.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::Comm;
use super::stream::{Interleave, compute_receiver_deadline, relax};
use crate::progress::Marker;
use crate::protocol::{OperationId, SendBody, SendState};
use crate::transport::{Class, Header, Kind, Payload};
use crate::{Buffer, Element, Error, Result};

/// How many bytes are copied aside between two checks whether the receiver has become ready.
const COPY_STEP_LEN: usize = 256 << 10;

/// A send that did not complete in its call. Boxed by its owners, to keep the usual case small.
pub(super) enum Unsent {
    Failed(Error, Option<Buffer>),
    Rendezvous { to: u32, transfer: u32 },
}

/// `None` is a send that is complete.
pub(super) type Outcome = Option<Box<Unsent>>;

#[cold]
pub(super) fn failed(error: Error, buffer: Option<Buffer>) -> Outcome {
    Some(Box::new(Unsent::Failed(error, buffer)))
}

impl Comm {
    /// Sends a borrowed payload if the budget has room, and returns whether it did.
    #[inline(always)]
    pub(super) fn send_eager(&self, to: u32, header: &Header, data: &[u8], interleave: Interleave<'_>) -> Result<bool> {
        if self.send_short(to, header, data) { Ok(true) } else { self.send_any(to, *header, data, interleave) }
    }

    pub(super) fn send_short(&self, to: u32, header: &Header, data: &[u8]) -> bool {
        self.lock().send_short(to, header, data)
    }

    #[inline(never)]
    fn send_any(&self, to: u32, header: Header, data: &[u8], interleave: Interleave<'_>) -> Result<bool> {
        let mut engine = self.lock();
        let limits = engine.get_limits(to)?;
        engine.protocol.check_usable(&self.context, header.class)?;
        if !engine.try_charge(to, header.class, data.len()) {
            return Ok(false);
        }
        if data.len() <= limits.inline {
            engine.send_frame(to, header, Payload::Inline(data));
            return Ok(true);
        }
        let header = match data.len() <= limits.chunk {
            true => header,
            false => Header::control(Kind::CHUNK, engine.protocol.announce_eager(to, header, data.len())),
        };
        drop(engine);
        self.stream(to, header, data, interleave).map(|()| true)
    }

    #[inline(always)]
    pub(super) fn start_send(&self, to: u32, header: &Header, data: &[u8], interleave: Interleave<'_>) -> Outcome {
        match self.send_eager(to, header, data, interleave) {
            Ok(true) => None,
            Ok(false) => self.start_slice_rendezvous(to, *header, data, interleave),
            Err(error) => failed(error, None),
        }
    }

    #[cold]
    fn start_slice_rendezvous(&self, to: u32, header: Header, data: &[u8], interleave: Interleave<'_>) -> Outcome {
        let mut engine = self.lock();
        let is_short = engine.get_limits(to).is_ok_and(|limits| data.len() <= limits.inline);
        let body = if is_short { SendBody::Owned(Buffer::from_vec(data.to_vec())) } else { SendBody::Borrowed };
        let transfer = engine.protocol.start_rendezvous(to, header, data.len(), body);
        drop(engine);
        if !is_short && let Err(error) = self.hand_over_slice(to, transfer, data, interleave) {
            self.lock().end_rendezvous(transfer);
            return failed(error, None);
        }
        Some(Box::new(Unsent::Rendezvous { to, transfer }))
    }

    /// Ends the borrow of a rendezvous. Until the send is granted, `data` is copied aside; the rest is sent directly.
    fn hand_over_slice(&self, to: u32, transfer: u32, data: &[u8], interleave: Interleave<'_>) -> Result<()> {
        let (spin, deadline) = (self.endpoint.settings().spin, compute_receiver_deadline(data.len()));
        let (header, mut copy) = (Header::control(Kind::CHUNK, transfer), Vec::new());
        loop {
            let mut engine = self.lock();
            engine.drain();
            engine.flush();
            engine.get_limits(to)?;
            let SendState::Waiting(body) = &mut engine.protocol.get_send(transfer).state else { break };
            if copy.len() == data.len() {
                *body = SendBody::Owned(Buffer::from_vec(copy));
                return Ok(());
            }
            drop(engine);
            interleave();
            if copy.is_empty() && spin.owns_thread() && Instant::now() < deadline {
                relax(spin);
                continue;
            }
            let rest = &data[copy.len()..];
            copy.try_reserve_exact(rest.len()).map_err(|_| {
                Error::other(format!("no memory for a copy of a {}-byte message that is beyond the budget", data.len()))
            })?;
            copy.extend_from_slice(&rest[..rest.len().min(COPY_STEP_LEN)]);
        }
        let rest = &data[copy.len()..];
        if !copy.is_empty() {
            copy.shrink_to_fit();
            self.lock().send_frame(to, header, Payload::Owned(Buffer::from_vec(copy)));
        }
        self.stream(to, header, rest, interleave)
    }

    pub(super) fn start_send_buffer(&self, to: u32, header: Header, buffer: Buffer) -> Outcome {
        let mut engine = self.lock();
        if let Err(error) =
            engine.get_limits(to).and_then(|_| engine.protocol.check_usable(&self.context, header.class))
        {
            return failed(error, Some(buffer));
        }
        if engine.try_charge(to, header.class, buffer.len()) {
            engine.send_frame(to, header, Payload::Owned(buffer));
            return None;
        }
        let transfer = engine.protocol.start_rendezvous(to, header, buffer.len(), SendBody::Owned(buffer));
        Some(Box::new(Unsent::Rendezvous { to, transfer }))
    }

    /// An error is decided, and the send cancelled, under one lock, so that no grant can come in between.
    fn poll_rendezvous(&self, to: u32, transfer: u32, cx: &Context<'_>) -> Poll<Result<(), (Error, Option<Buffer>)>> {
        let mut engine = self.lock();
        engine.drain();
        engine.flush();
        let is_orphaned = engine.protocol.get_send(transfer).is_orphaned;
        let predecessor_error = is_orphaned.then(|| engine.protocol.get_predecessor_error(to)).flatten();
        let status = predecessor_error.map_or_else(|| engine.check_peer(&self.context, Class::USER, to), Err);
        let result = match (&engine.protocol.get_send(transfer).state, status) {
            (SendState::Granted, _) => Ok(()),
            (_, Err(error)) => Err(error),
            _ if Marker::Timeout.is(cx.waker()) => Err(Error::Timeout),
            _ => {
                engine.wait(OperationId::Send(transfer), cx.waker());
                return Poll::Pending;
            }
        };
        let buffer = engine.end_rendezvous(transfer);
        Poll::Ready(result.map_err(|error| (error, buffer)))
    }
}

/// The future of [`Comm::send`].
pub struct SendSlice<'a> {
    comm: &'a Comm,
    unsent: Outcome,
}

impl<'a> SendSlice<'a> {
    #[inline]
    pub(super) fn new(comm: &'a Comm, unsent: Outcome) -> Self {
        SendSlice { comm, unsent }
    }

    #[inline(never)]
    fn poll_unsent(&mut self, cx: &Context<'_>) -> Poll<Result<(), (Error, Option<Buffer>)>> {
        let result = match self.unsent.as_deref_mut() {
            None => Ok(()),
            Some(Unsent::Failed(error, buffer)) => Err((error.clone(), buffer.take())),
            Some(Unsent::Rendezvous { to, transfer }) => ready!(self.comm.poll_rendezvous(*to, *transfer, cx)),
        };
        self.unsent = None;
        Poll::Ready(result)
    }
}

impl Future for SendSlice<'_> {
    type Output = Result<()>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.unsent.is_none() { Poll::Ready(Ok(())) } else { self.poll_unsent(cx).map_err(|(error, _)| error) }
    }
}

impl Drop for SendSlice<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(Unsent::Rendezvous { transfer, .. }) = self.unsent.as_deref() {
            let buffer = self.comm.lock().end_rendezvous(*transfer);
            drop(buffer);
        }
    }
}

/// The future of [`Comm::send_vec`].
pub struct SendVec<'a, T>(SendSlice<'a>, PhantomData<fn() -> T>);

impl<'a, T> SendVec<'a, T> {
    pub(super) fn new(comm: &'a Comm, unsent: Outcome) -> Self {
        SendVec(SendSlice::new(comm, unsent), PhantomData)
    }
}

impl<T: Element> Future for SendVec<'_, T> {
    type Output = Result<(), SendError<T>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.0.unsent.is_none() {
            return Poll::Ready(Ok(()));
        }
        let poll = self.0.poll_unsent(cx);
        poll.map_err(|(error, buffer)| SendError { error, data: buffer.map(Buffer::into_vec) })
    }
}

/// A failed [`Comm::send_vec`], with the vector. `?` turns it into the [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct SendError<T> {
    /// What went wrong.
    pub error: Error,
    /// The vector that was not sent. It is `None` if the error was converted from an [`Error`].
    pub data: Option<Vec<T>>,
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> From<SendError<T>> for Error {
    fn from(failed: SendError<T>) -> Error {
        failed.error
    }
}

impl<T> From<Error> for SendError<T> {
    fn from(error: Error) -> SendError<T> {
        SendError { error, data: None }
    }
}
