//! The point-to-point calls. Peers are checked and the null process is dealt with here, once.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Comm;
use super::destination::Owned;
use super::message::EncodedValue;
use super::op::Op;
use super::probe::{Matched, Probe};
use super::receive::{Receive, Recv, RecvVec};
use super::send::{Outcome, SendSlice, SendVec, failed};
use super::step::StepLimit;
use super::stream::Interleave;
use crate::protocol::Accept;
use crate::protocol::{ANY, Key};
use crate::transport::{Class, Header, Kind};
use crate::{Buffer, Datatype, Element, Peer, Result, Source, Status, Tag};

const SHORT_VALUE: usize = 8 << 10;
/// The spare bytes of a vector that the charge for each message covers.
const MAX_UNCHARGED_LEN: usize = 128;

impl Comm {
    /// Sends a copy of `data` (`MPI_Isend`).
    ///
    /// Within the rank's budget the message is on its way when this returns, whatever its size. Beyond the budget, the
    /// operation waits for the matching receive, and holds a copy of whatever the receiver was not ready for.
    #[inline(always)]
    pub fn send<'a, T: Element>(&'a self, data: &'a [T], to: impl Into<Peer>, tag: Tag) -> Op<'a, SendSlice<'a>> {
        Op::new(self, SendSlice::new(self, self.send_slice(data, to.into(), tag, &mut || ())))
    }

    /// Sends `data` only if that needs no waiting, and returns whether it did.
    pub fn try_send<T: Element>(&self, data: &[T], to: impl Into<Peer>, tag: Tag) -> Result<bool> {
        let Some(to) = self.resolve(to.into())? else { return Ok(true) };
        self.endpoint.advance_started();
        self.send_eager(to, &self.header(tag, T::DATATYPE), cast_slice(data), &mut || ())
    }

    /// Gives `data` away. Between ranks of one process, [`recv_vec`](Comm::recv_vec) gets the same allocation.
    /// Spare capacity of more than an eighth is freed first.
    #[inline]
    pub fn send_vec<T: Element>(&self, data: Vec<T>, to: impl Into<Peer>, tag: Tag) -> Op<'_, SendVec<'_, T>> {
        Op::new(self, SendVec::new(self, self.send_buffer(shrink_into_buffer(data), T::DATATYPE, to.into(), tag)))
    }

    /// Sends a serde value, which only a [`recv_value`](Comm::recv_value) of the same type accepts.
    pub fn send_value<T>(&self, value: &T, to: impl Into<Peer>, tag: Tag) -> Op<'_, SendSlice<'_>>
    where
        T: Serialize + DeserializeOwned,
    {
        let unsent = match EncodedValue::new(value) {
            Ok(bytes) => self.send_encoded(bytes, Datatype::of_value::<T>(), to.into(), tag),
            Err(error) => failed(error, None),
        };
        Op::new(self, SendSlice::new(self, unsent))
    }

    /// Receives a message into the start of `buffer` (`MPI_Irecv`). `from` may be [`ANY_SOURCE`](crate::ANY_SOURCE)
    /// and `tag` [`ANY_TAG`](crate::ANY_TAG).
    ///
    /// A message of another type, or one that is too long, is an error and stays in the mailbox. Cancel-safe.
    #[inline(always)]
    pub fn recv<'a, T: Element>(
        &'a self,
        buffer: &'a mut [T],
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> Op<'a, Recv<'a>> {
        Op::new(self, Recv(self.post(buffer, from.into(), tag.into())))
    }

    /// Receives a message if one has arrived whole.
    pub fn try_recv<T: Element>(
        &self,
        buffer: &mut [T],
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Option<Status>> {
        let from = from.into();
        let poll = self.post(buffer, from, tag.into()).advance(StepLimit::AllOrNothing, None);
        self.finish_attempt(from, poll)
    }

    /// Receives a message of any length as a vector, which is empty from the null process. Cancel-safe.
    #[inline(always)]
    pub fn recv_vec<T: Element>(&self, from: impl Into<Source>, tag: impl Into<Option<Tag>>) -> Op<'_, RecvVec<'_, T>> {
        Op::new(
            self,
            RecvVec(Receive::post(self, self.pattern(from.into(), tag.into()), T::DATATYPE, Owned::default())),
        )
    }

    /// Receives a serde value, which is `None` only from the null process. Cancel-safe.
    #[inline(always)]
    pub fn recv_value<T: DeserializeOwned>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> Op<'_, impl Future<Output = Result<(Option<T>, Status)>>> {
        let pattern = self.pattern(from.into(), tag.into());
        Op::new(self, Receive::post(self, pattern, Datatype::of_value::<T>(), Owned::<u8>::default()).value())
    }

    /// Sends and receives at once (`MPI_Sendrecv`). The receive completes last, so a failure or a cancellation loses
    /// no incoming message.
    #[inline(always)]
    pub fn sendrecv<'a, S: Element, R: Element>(
        &'a self,
        data: &'a [S],
        to: impl Into<Peer>,
        buffer: &'a mut [R],
        from: impl Into<Source>,
        tag: Tag,
    ) -> Op<'a, impl Future<Output = Result<Status>>> {
        let mut receive = self.post(buffer, from.into(), Some(tag));
        let unsent = match receive.rejected() {
            None => self.send_slice(data, to.into(), tag, &mut || receive.absorb()),
            Some(error) => failed(error, None),
        };
        let mut send = SendSlice::new(self, unsent);
        let both = poll_fn(move |cx| {
            if Pin::new(&mut send).poll(cx)?.is_pending() {
                // Two ranks that refuse each other's message must not go on waiting to send.
                ready!(receive.advance(StepLimit::Absorb, Some(cx.waker())))?;
                return Poll::Pending;
            }
            receive.advance(StepLimit::Complete, Some(cx.waker()))
        });
        Op::new(self, both)
    }

    /// Waits for a matching message and describes it, without receiving it (`MPI_Probe`).
    pub fn probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> Op<'_, impl Future<Output = Result<Status>>> {
        let mut probe = Probe::post(self, self.pattern(from.into(), tag.into()), Accept::Nothing);
        Op::new(self, poll_fn(move |cx| probe.advance(Some(cx.waker()))))
    }

    /// Describes the first matching message, if there is one (`MPI_Iprobe`).
    pub fn try_probe(&self, from: impl Into<Source>, tag: impl Into<Option<Tag>>) -> Result<Option<Status>> {
        let from = from.into();
        let poll = Probe::post(self, self.pattern(from, tag.into()), Accept::Nothing).advance(None);
        self.finish_attempt(from, poll)
    }

    /// Waits for a matching message and claims it, so that no other task can receive it first (`MPI_Mprobe`).
    pub fn matched_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> Op<'_, impl Future<Output = Result<Matched<'_>>>> {
        let mut probe = Probe::post(self, self.pattern(from.into(), tag.into()), Accept::Anything);
        Op::new(
            self,
            async move { poll_fn(|cx| probe.advance(Some(cx.waker()))).await.map(|status| probe.matched(status)) },
        )
    }

    /// Claims the first matching message, if there is one (`MPI_Improbe`).
    pub fn try_matched_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Option<Matched<'_>>> {
        let from = from.into();
        let mut probe = Probe::post(self, self.pattern(from, tag.into()), Accept::Anything);
        let found = match probe.advance(None) {
            Poll::Ready(status) => Poll::Ready(status.map(|status| probe.matched(status))),
            Poll::Pending => {
                drop(probe);
                Poll::Pending
            }
        };
        self.finish_attempt(from, found)
    }

    /// Ends a `try_` call. A program may poll with these instead of waiting, so they do what a wait would.
    fn finish_attempt<T>(&self, from: Source, poll: Poll<Result<T>>) -> Result<Option<T>> {
        if self.context.class == Class::USER {
            self.endpoint.advance_started();
            if poll.is_pending()
                && let Ok(Some(pattern)) = self.pattern(from, None)
                && pattern.needs_query()
            {
                self.lock().protocol.subscribe(pattern.context, pattern.source);
            }
        }
        match poll {
            Poll::Ready(result) => result.map(Some),
            Poll::Pending => Ok(None),
        }
    }

    #[inline(always)]
    fn post<'a, T: Element>(
        &'a self,
        buffer: &'a mut [T],
        from: Source,
        tag: Option<Tag>,
    ) -> Receive<'a, &'a mut [u8]> {
        Receive::post(self, self.pattern(from, tag), T::DATATYPE, cast_slice_mut(buffer))
    }

    #[inline(always)]
    fn send_slice<T: Element>(&self, data: &[T], to: Peer, tag: Tag, interleave: Interleave<'_>) -> Outcome {
        match self.resolve(to) {
            Ok(to) => self.start_send(to?, &self.header(tag, T::DATATYPE), cast_slice(data), interleave),
            Err(error) => failed(error, None),
        }
    }

    /// A short value is copied and its vector used again. That costs less than freeing the vector on another thread.
    fn send_encoded(&self, bytes: EncodedValue, datatype: Datatype, to: Peer, tag: Tag) -> Outcome {
        if bytes.len() <= SHORT_VALUE
            && let Ok(Some(to)) = self.resolve(to)
            && self.send_short(to, &self.header(tag, datatype), &bytes)
        {
            return None;
        }
        self.send_buffer(shrink_into_buffer(bytes.into_vec()), datatype, to, tag)
    }

    fn send_buffer(&self, buffer: Buffer, datatype: Datatype, to: Peer, tag: Tag) -> Outcome {
        match self.resolve(to) {
            Ok(to) => self.start_send_buffer(to?, self.header(tag, datatype), buffer),
            Err(error) => failed(error, Some(buffer)),
        }
    }

    /// The peer's world rank; `None` for the null process.
    #[inline(always)]
    pub(super) fn resolve(&self, peer: Peer) -> Result<Option<u32>> {
        peer.rank().map(|rank| self.group().world_rank(rank).map(|rank| rank as u32)).transpose()
    }

    #[inline(always)]
    pub(super) fn header(&self, tag: Tag, datatype: Datatype) -> Header {
        let (context, class, tag) = (self.context.id, self.context.class, tag.to_i32() as u32);
        let incarnation = self.endpoint.settings().incarnation;
        self.context.has_unverified_use.store(true, Relaxed);
        Header { context, datatype, tag, incarnation, kind: Kind::MESSAGE, class, ..Header::zeroed() }
    }

    #[inline(always)]
    pub(super) fn pattern(&self, from: Source, tag: Option<Tag>) -> Result<Option<Key>> {
        let source = match from {
            Source::Peer(peer) => self.resolve(peer)?,
            Source::Any => Some(ANY),
        };
        let (context, class, tag) = (self.context.id, self.context.class, tag.map_or(ANY, |tag| tag.to_i32() as u32));
        Ok(source.map(|source| Key { context, generation: 0, class, source, tag }))
    }
}

/// The budget is charged for a vector's length, so the vector must not hold much more memory than that.
#[inline]
fn shrink_into_buffer<T: Element>(mut data: Vec<T>) -> Buffer {
    if (data.capacity() - data.len()) * size_of::<T>() > MAX_UNCHARGED_LEN + size_of_val(&*data) / 8 {
        data.shrink_to_fit();
    }
    Buffer::from_vec(data)
}
