//! Probes, and the message that a matched probe claims.

use std::task::{Poll, Waker};

use serde::de::DeserializeOwned;

use super::Comm;
use super::destination::{Destination, Owned};
use super::message::Message;
use super::op::Op;
use super::receive::{Progress, Receive, Recv, RecvVec, post};
use super::step::{Found, StepLimit, step};
use crate::protocol::Accept;
use crate::protocol::Key;
use crate::{Datatype, Element, Error, Result, Status};

/// A probe, or a matched probe.
pub(super) struct Probe<'a> {
    comm: &'a Comm,
    progress: Progress,
}

impl<'a> Probe<'a> {
    pub fn post(comm: &'a Comm, pattern: Result<Option<Key>>, accept: Accept) -> Self {
        Probe { comm, progress: post(comm, pattern, accept) }
    }

    pub fn advance(&mut self, waker: Option<&Waker>) -> Poll<Result<Status>> {
        match &self.progress {
            Progress::Posted(id) => step(self.comm, *id, &mut &mut [0u8; 0][..], StepLimit::Absorb, waker).map_ok(
                |(Found::Seen(envelope) | Found::Received(envelope) | Found::Peeked(envelope))| {
                    self.comm.status(envelope)
                },
            ),
            Progress::Failed(error) => Poll::Ready(Err(Error::clone(error))),
            Progress::Null | Progress::Done => Poll::Ready(Ok(Status::NULL)),
        }
    }

    pub fn matched(self, status: Status) -> Matched<'a> {
        Matched { probe: self, status }
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        if let Progress::Posted(id) = self.progress {
            self.comm.lock().protocol.cancel_receive(id);
        }
    }
}

/// A message that [`Comm::matched_probe`] has taken out of the mailbox, so that no other receive can get it.
///
/// Dropping it, or receiving it with a wrong type or too small a buffer, puts it back in its place.
pub struct Matched<'a> {
    probe: Probe<'a>,
    status: Status,
}

impl<'a> Matched<'a> {
    /// The message's source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it as [`Comm::recv`] does.
    pub fn recv<T: Element>(self, buffer: &'a mut [T]) -> Op<'a, Recv<'a>> {
        Op::new(self.probe.comm, Recv(self.typed(T::DATATYPE, bytemuck::cast_slice_mut(buffer))))
    }

    /// Receives it as [`Comm::recv_vec`] does.
    pub fn recv_vec<T: Element>(self) -> Op<'a, RecvVec<'a, T>> {
        Op::new(self.probe.comm, RecvVec(self.typed(T::DATATYPE, Owned::default())))
    }

    /// Receives it as [`Comm::recv_value`] does.
    pub fn recv_value<T: DeserializeOwned>(self) -> Op<'a, impl Future<Output = Result<(Option<T>, Status)>>> {
        Op::new(self.probe.comm, self.typed(Datatype::of_value::<T>(), Owned::<u8>::default()).value())
    }

    /// Receives it whatever its type. The null process has none to give, which is an error.
    pub fn recv_message(self) -> Op<'a, impl Future<Output = Result<Message>>> {
        let (comm, datatype) = (self.probe.comm, self.status.datatype);
        let mut receive = self.typed(datatype, Owned::<u8>::default());
        let message = std::future::poll_fn(move |cx| {
            receive.advance_owned(StepLimit::Complete, Some(cx.waker())).map(|received| match received? {
                (_, status) if status == Status::NULL => Err(Error::invalid("the null process sends no message")),
                (mut bytes, status) => {
                    bytes.release();
                    Ok(Message { status, bytes })
                }
            })
        });
        Op::new(comm, message)
    }

    fn typed<D: Destination>(mut self, datatype: Datatype, destination: D) -> Receive<'a, D> {
        let (comm, progress) = (self.probe.comm, std::mem::replace(&mut self.probe.progress, Progress::Done));
        if let Progress::Posted(id) = progress {
            comm.lock().protocol.retype(id, Accept::Typed(datatype, destination.capacity()));
        }
        Receive { comm, progress, datatype, destination }
    }
}
