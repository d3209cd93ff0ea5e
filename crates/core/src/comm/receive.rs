//! Receives into slices, vectors and serde values.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use serde::de::DeserializeOwned;

use super::Comm;
use super::destination::{Destination, Owned, Shortcut};
use super::step::{Found, StepLimit, cancel, shortcut, step};
use crate::protocol::{Accept, Envelope};
use crate::protocol::{Id, Key};
use crate::{Buffer, Datatype, Element, Error, Peer, Result, Status, Tag};

#[repr(u64)]
pub(super) enum Progress {
    Null,
    Failed(Box<Error>),
    Posted(Id),
    Done,
}

pub(super) struct Receive<'a, D: Destination> {
    pub comm: &'a Comm,
    pub progress: Progress,
    pub datatype: Datatype,
    pub destination: D,
}

impl<'a, D: Destination> Receive<'a, D> {
    /// Posts a receive for `pattern`; `None` is the null process.
    #[inline(always)]
    pub fn post(comm: &'a Comm, pattern: Result<Option<Key>>, datatype: Datatype, destination: D) -> Self {
        let progress = post(comm, pattern, Accept::Typed(datatype, destination.capacity()));
        Receive { comm, progress, datatype, destination }
    }

    #[inline(always)]
    pub fn advance(&mut self, reach: StepLimit, waker: Option<&Waker>) -> Poll<Result<Status>> {
        if let (&Progress::Posted(id), StepLimit::Complete | StepLimit::AllOrNothing, Some(waker)) =
            (&self.progress, reach, waker)
        {
            match self.destination.by_shortcut(
                #[inline(always)]
                |buffer| shortcut(self.comm, id, self.datatype, buffer, waker),
            ) {
                Shortcut::Received { source, tag, len } => {
                    self.progress = Progress::Done;
                    return Poll::Ready(Ok(self.comm.status(Envelope { source, tag, datatype: self.datatype, len })));
                }
                Shortcut::Pending => return Poll::Pending,
                Shortcut::Missed => {}
            }
        }
        self.advance_fully(reach, waker)
    }

    #[inline(never)]
    fn advance_fully(&mut self, reach: StepLimit, waker: Option<&Waker>) -> Poll<Result<Status>> {
        let id = match &self.progress {
            Progress::Posted(id) => *id,
            Progress::Null => return Poll::Ready(Ok(Status::NULL)),
            Progress::Failed(error) => return Poll::Ready(Err(Error::clone(error))),
            Progress::Done => panic!("a receive was polled after it completed"),
        };
        match ready!(step(self.comm, id, &mut self.destination, reach, waker)) {
            Ok(Found::Received(envelope)) => {
                self.comm.charge_copy(envelope.len);
                self.progress = Progress::Done;
                Poll::Ready(Ok(self.comm.status(envelope)))
            }
            Ok(Found::Peeked(envelope)) => Poll::Ready(Ok(self.comm.status(envelope))),
            other => Poll::Ready(Err(self.fail(other))),
        }
    }

    /// Copies what has arrived. An error is kept for a later `advance`.
    pub fn absorb(&mut self) {
        let _ = self.advance(StepLimit::Absorb, None);
    }

    /// The error, if the receive could not even be posted.
    #[inline(always)]
    pub fn rejected(&self) -> Option<Error> {
        if let Progress::Failed(error) = &self.progress { Some(Error::clone(error)) } else { None }
    }

    #[cold]
    fn fail(&mut self, found: Result<Found>) -> Error {
        let error = match found {
            Ok(Found::Seen(envelope) | Found::Received(envelope) | Found::Peeked(envelope)) => self.refusal(envelope),
            Err(error) => error,
        };
        self.cancel();
        self.progress = Progress::Failed(Box::new(error.clone()));
        error
    }

    fn refusal(&self, envelope: Envelope) -> Error {
        let Status { source, tag, count, datatype: sent } = self.comm.status(envelope);
        let (rank, tag, expected) = (source.rank().unwrap_or_default(), tag.unwrap_or_default(), self.datatype);
        if sent != expected {
            return Error::TypeMismatch { rank, tag, sent, expected };
        }
        Error::BufferTooSmall { rank, tag, count, capacity: self.destination.capacity() / sent.size() }
    }

    #[inline(always)]
    fn cancel(&mut self) {
        if let Progress::Posted(id) = self.progress {
            self.progress = Progress::Done;
            cancel(self.comm, id, &mut self.destination);
        }
    }
}

impl<D: Destination> Drop for Receive<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cancel();
    }
}

#[inline(always)]
pub(super) fn post(comm: &Comm, pattern: Result<Option<Key>>, accept: Accept) -> Progress {
    let pattern = match pattern {
        Ok(Some(pattern)) => pattern,
        Ok(None) => return Progress::Null,
        Err(error) => return rejected(error),
    };
    let mut engine = comm.lock();
    match engine.protocol.check_usable(&comm.context, pattern.class) {
        Ok(()) => Progress::Posted(engine.protocol.post(pattern, accept)),
        Err(error) => rejected(error),
    }
}

/// Inlined, so that a `Progress` stays in registers. One that is returned through memory stalls the loads that move it.
#[inline(always)]
pub(super) fn rejected(error: Error) -> Progress {
    #[cold]
    #[inline(never)]
    fn boxed(error: Error) -> Box<Error> {
        Box::new(error)
    }
    Progress::Failed(boxed(error))
}

impl Comm {
    #[inline(always)]
    pub(super) fn status(&self, Envelope { source, tag, datatype, len }: Envelope) -> Status {
        let size = datatype.size();
        let count = if size.is_power_of_two() { len >> size.trailing_zeros() } else { len / size };
        let source = Peer::from(self.group().rank_of(source as usize));
        Status { source, tag: Tag::from_i32(tag as i32).ok(), count, datatype }
    }
}

/// The future of [`Comm::recv`].
pub struct Recv<'a>(pub(super) Receive<'a, &'a mut [u8]>);

impl Future for Recv<'_> {
    type Output = Result<Status>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Status>> {
        self.0.advance(StepLimit::Complete, Some(cx.waker()))
    }
}

/// The future of [`Comm::recv_vec`].
pub struct RecvVec<'a, T: Element>(pub(super) Receive<'a, Owned<T>>);

impl<T: Element> Receive<'_, Owned<T>> {
    pub fn advance_owned(&mut self, reach: StepLimit, waker: Option<&Waker>) -> Poll<Result<(Buffer, Status)>> {
        self.advance(reach, waker).map_ok(|status| (std::mem::take(&mut self.destination.0), status))
    }
}

impl<T: Element> Future for RecvVec<'_, T> {
    type Output = Result<(Vec<T>, Status)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0
            .advance_owned(StepLimit::Complete, Some(cx.waker()))
            .map_ok(|(buffer, status)| (buffer.into_vec(), status))
    }
}

impl Receive<'_, Owned<u8>> {
    /// `None` comes from the null process.
    pub async fn value<T: DeserializeOwned>(mut self) -> Result<(Option<T>, Status)> {
        let (bytes, status) =
            std::future::poll_fn(|cx| self.advance_owned(StepLimit::Complete, Some(cx.waker()))).await?;
        let Peer::Rank(rank) = status.source else { return Ok((None, status)) };
        Ok((Some(super::message::decode_value(&bytes, rank, status.tag)?), status))
    }
}
