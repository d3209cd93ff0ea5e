//! The messages of one collective call.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytemuck::{cast_slice, cast_slice_mut};
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};

use super::Comm;
use super::destination::{Destination, Owned};
use super::import::Import;
use super::receive::{Progress, Receive, post};
use super::send::Unsent;
use super::step::StepLimit;
use super::stream::Interleave;
use crate::progress::Locked;
use crate::protocol::{Accept, Export, Id, Key, PROPOSAL_TAG, Poison};
use crate::transport::{Class, Header, Kind};
use crate::{
    Buffer, CauseKind, Datatype, Element, Error, ExternalPayload, Operation, Rank, Result, Signature, Step, Tag,
    stable_hash,
};

/// One collective call's private channel to the other members, on which algorithms are written.
///
/// Messages from one rank are received in the order sent. Each carries the call's signature, and one with another
/// signature is an [`Error::Mismatch`]. Sends are exempt from the budget, so they never wait. Dropping an exchange
/// without [`finish`](Exchange::finish) poisons the communicator, or fails the call's id.
pub struct Exchange<'a> {
    pub(super) comm: &'a Comm,
    pub(super) call: Call,
}

/// What an exchange knows of its call.
pub(super) struct Call {
    /// The id that its messages go under.
    epoch_id: u64,
    /// What its messages carry: a hash of its signature, and for a call without an id, of all earlier ones.
    mark: u64,
    /// Its position among the communicator's collectives, or its operation id.
    number: u64,
    operation: &'static Operation,
    /// How many calls have had its operation id before.
    generation: u16,
    class: Class,
    is_finished: bool,
    /// The receive that [`Exchange::poll_recv_whole`] waits for.
    posted_receive: Option<Id>,
    /// Open for as long as the call. Boxed, to keep the usual case small.
    span: Option<Box<Span>>,
}

impl Call {
    /// Moves the call, and with it the duty to end it.
    #[inline(always)]
    pub fn take(&mut self) -> Call {
        let is_finished = std::mem::replace(&mut self.is_finished, true);
        Call { span: self.span.take(), posted_receive: self.posted_receive.take(), is_finished, ..*self }
    }
}

impl<'a> Exchange<'a> {
    /// Takes the next position in the order of `comm`'s collectives, or the operation id `id`.
    #[inline(always)]
    pub fn begin(comm: &'a Comm, id: Option<i32>, signature: Signature) -> Step<Exchange<'a>> {
        let (signature, request_comm_id) = comm.check_with_service(signature)?;
        if let Some(id) = id {
            return Exchange::begin_named(comm, id, signature).map(|exchange| exchange.bind(request_comm_id));
        }
        let (operation, mut engine) = (signature.get_operation(), comm.lock());
        engine.protocol.check_usable(&comm.context, Class::ORDERED)?;
        let (number, mark) = engine.protocol.begin_ordered_call(&comm.context, signature)?;
        Ok(Exchange::new(comm, engine, operation, Class::ORDERED, number, 0, mark).bind(request_comm_id))
    }

    #[inline(never)]
    fn begin_named(comm: &'a Comm, id: i32, signature: Signature) -> Step<Exchange<'a>> {
        let (operation, mark, mut engine) = (signature.get_operation(), signature.compute_hash(), comm.lock());
        engine.protocol.check_usable(&comm.context, Class::NAMED)?;
        Tag::try_new(id, 0).map_err(Error::from)?;
        let generation = engine.protocol.begin_named_call(&comm.context, id as u32, signature)?;
        comm.context.has_unverified_use.store(true, Relaxed);
        Ok(Exchange::new(comm, engine, operation, Class::NAMED, id as u64, generation, mark))
    }

    /// Like [`begin`](Exchange::begin) with no id, for a call that will [send proposals](Exchange::send_proposal).
    pub fn begin_negotiating(comm: &'a Comm, signature: Signature) -> Step<Exchange<'a>> {
        let (signature, request_comm_id) = comm.check_with_service(signature)?;
        let (operation, mut engine) = (signature.get_operation(), comm.lock());
        engine.protocol.check_usable(&comm.context, Class::ORDERED)?;
        let (number, mark) = engine.protocol.begin_negotiating_call(&comm.context, signature)?;
        Ok(Exchange::new(comm, engine, operation, Class::ORDERED, number, 0, mark).bind(request_comm_id))
    }

    #[inline(always)]
    fn new(
        comm: &'a Comm,
        engine: Locked<'_>,
        operation: &'static Operation,
        class: Class,
        number: u64,
        generation: u16,
        mark: u64,
    ) -> Self {
        let epoch_id = comm.context.get_epoch_id();
        drop(engine);
        let span = if Level::DEBUG <= LevelFilter::current() { open_span(comm, number, operation) } else { None };
        let (is_finished, posted_receive) = (false, None);
        let call = Call { epoch_id, mark, number, operation, generation, class, is_finished, posted_receive, span };
        Exchange { comm, call }
    }

    /// Notes that the call belongs to the current request of the communicator `request_comm_id`, if there is one.
    #[inline(always)]
    fn bind(self, request_comm_id: Option<u64>) -> Self {
        if let Some(request_comm_id) = request_comm_id {
            self.comm.lock().protocol.bind_call(self.pattern(0), self.comm.group(), request_comm_id);
        }
        self
    }

    /// The communicator.
    #[inline(always)]
    pub fn comm(&self) -> &'a Comm {
        self.comm
    }

    /// A number that is the same on every member, and that no other call without an id has: a name for
    /// `Comm::derive`.
    pub fn name(&self) -> u64 {
        stable_hash(&[self.call.number, u64::from(self.call.class.0)])
    }

    /// Whether a call that sends or receives `bytes` which no tally counts is the one to wait for its receiver. About
    /// one in every `period` bytes is, whatever the pattern of sizes, and both ends get the same answer.
    #[inline(always)]
    pub fn is_sampled(&self, bytes: usize, period: usize) -> bool {
        // Multiples of the golden ratio are spread evenly, and so is every arithmetic progression of them.
        let fraction = (self.call.number as u32).wrapping_mul(0x9e37_79b9);
        ((u64::from(fraction) * period as u64) >> 32) < bytes as u64
    }

    /// Adds `cost` to the communicator's tally, and says whether that has filled another `period`. Members that give
    /// the same costs get the same answers. Calls with an id have no common order to count in, so each is due.
    #[inline(always)]
    pub fn is_due(&self, cost: usize, period: usize) -> bool {
        if self.call.class == Class::NAMED {
            return true;
        }
        let tally = self.comm.context.unpaced_cost.load(Relaxed).saturating_add(cost);
        self.comm.context.unpaced_cost.store(if tally < period { tally } else { 0 }, Relaxed);
        tally >= period
    }

    /// Sends a copy of `data`.
    #[inline(always)]
    pub fn send<T: Element>(&self, data: &[T], to: Rank) -> Step {
        let (to, header) = (self.world(to)?, self.header::<T>());
        if self.comm.send_short(to, &header, cast_slice(data)) {
            return Ok(());
        }
        self.send_long(cast_slice(data), to, &header, &mut || ())
    }

    #[inline(never)]
    fn send_long(&self, data: &[u8], to: u32, header: &Header, interleave: Interleave<'_>) -> Step {
        unless_finished(self.comm.send_eager(to, header, data, interleave).map(drop))
    }

    /// Gives away a buffer of `T`s.
    pub fn send_buffer<T: Element>(&self, buffer: Buffer, to: Rank) -> Step {
        self.send_with_header(self.header::<T>(), buffer, to)
    }

    #[inline(always)]
    fn send_with_header(&self, header: Header, buffer: Buffer, to: Rank) -> Step {
        match self.comm.start_send_buffer(self.world(to)?, header, buffer).map(|unsent| *unsent) {
            Some(Unsent::Failed(error, _)) => unless_finished(Err(error)),
            _ => Ok(()),
        }
    }

    /// Receives a message that fills `buffer` exactly. The call takes it if it is here, and otherwise posts a receive.
    #[inline(always)]
    pub fn recv<'b, T: Element>(&'b self, buffer: &'b mut [T], from: Rank) -> impl Future<Output = Step> + 'b {
        let (buffer, datatype) = (cast_slice_mut::<T, u8>(buffer), Datatype::hashed::<T>(self.call.mark));
        let progress = self.take_or_post(buffer, from, datatype);
        self.fill(Receive { comm: self.comm, progress, datatype, destination: buffer }, from)
    }

    /// [`recv`](Exchange::recv) with no future of its own. Poll it with one length and one `from` until it is ready.
    /// Only that last poll writes to `buffer`, so each may pass other memory.
    #[inline(always)]
    pub fn poll_recv_whole<T: Element>(&mut self, buffer: &mut [T], from: Rank, cx: &Context<'_>) -> Poll<Step> {
        let (buffer, datatype) = (cast_slice_mut::<T, u8>(buffer), Datatype::hashed::<T>(self.call.mark));
        let progress = match self.call.posted_receive.take() {
            Some(id) => Progress::Posted(id),
            None => match self.take_or_post(buffer, from, datatype) {
                Progress::Done => return Poll::Ready(Ok(())),
                progress => progress,
            },
        };
        let mut receive = Receive { comm: self.comm, progress, datatype, destination: buffer };
        let poll = self.poll_fill(&mut receive, StepLimit::AllOrNothing, from, cx);
        if let Progress::Posted(id) = receive.progress {
            (self.call.posted_receive, receive.progress) = (Some(id), Progress::Done);
        }
        poll
    }

    #[inline(always)]
    fn take_or_post(&self, buffer: &mut [u8], from: Rank, datatype: Datatype) -> Progress {
        let source = match self.world(from) {
            Ok(source) => source,
            Err(error) => return Progress::Failed(error),
        };
        let header = Header { datatype, incarnation: 0, ..self.header::<u8>() };
        let taken = self.comm.lock().take_unposted(&header, source, buffer);
        match taken {
            None => post(self.comm, Ok(Some(self.pattern(source))), Accept::Typed(datatype, buffer.len())),
            Some(len) if len == buffer.len() => Progress::Done,
            Some(len) => {
                Progress::Failed(self.length_mismatch(from, len / datatype.size(), buffer.len() / datatype.size()))
            }
        }
    }

    /// Receives a message of any length, uncopied where possible. The buffer is aligned for `T`. It may be the
    /// transport's own memory, so use it and drop it, or call [`Buffer::into_vec`].
    #[inline(always)]
    pub fn recv_buffer<T: Element>(&self, from: Rank) -> impl Future<Output = Step<Buffer>> + '_ {
        self.take_buffer(self.post::<T, _>(Owned::<T>::default(), from), from)
    }

    #[inline(always)]
    fn take_buffer<T: Element>(
        &self,
        mut receive: Receive<'a, Owned<T>>,
        from: Rank,
    ) -> impl Future<Output = Step<Buffer>> + '_ {
        poll_fn(move |cx| {
            let poll = receive.advance_owned(StepLimit::Complete, Some(cx.waker()));
            poll.map_ok(|(buffer, _)| buffer).map_err(|error| self.convert_error(error, from))
        })
    }

    /// [`send`](Exchange::send) and [`recv`](Exchange::recv), interleaved so that long messages stream both ways.
    pub fn sendrecv<'b, S: Element, R: Element>(
        &'b self,
        data: &[S],
        to: Rank,
        buffer: &'b mut [R],
        from: Rank,
    ) -> Step<impl Future<Output = Step> + use<'a, 'b, S, R>> {
        let mut receive = self.post::<R, _>(cast_slice_mut(buffer), from);
        self.send_long(cast_slice(data), self.world(to)?, &self.header::<S>(), &mut || receive.absorb())?;
        Ok(self.fill(receive, from))
    }

    /// Sends a non-empty message that a rank which began the call with [`begin`](Exchange::begin) declines.
    pub fn send_proposal(&self, proposal: Vec<u8>, to: Rank) -> Step {
        self.send_with_header(Header { tag: PROPOSAL_TAG, ..self.header::<u8>() }, Buffer::from_vec(proposal), to)
    }

    /// Receives a proposal. It is `None` if `from` has declined this rank's, or has finished without seeing it.
    pub async fn recv_proposal(&self, from: Rank) -> Step<Option<Vec<u8>>> {
        let (pattern, datatype) =
            (Key { tag: PROPOSAL_TAG, ..self.pattern(self.world(from)?) }, self.header::<u8>().datatype);
        match self
            .take_buffer(Receive::post(self.comm, Ok(Some(pattern)), datatype, Owned::<u8>::default()), from)
            .await
        {
            Err(error) if matches!(*error, Error::RankFinished { .. }) => Ok(None),
            received => Ok(Some(received?.into_vec()).filter(|proposal| !proposal.is_empty())),
        }
    }

    /// Sends a reference to `payload`, which must be ready.
    pub fn send_reference(&self, payload: Arc<dyn ExternalPayload>, to: Rank) -> Step {
        let export = Export { to: self.world(to)?, payload, sender: None };
        unless_finished(self.comm.start_export(self.header::<u8>(), 0, export).map(drop))
    }

    /// Receives what [`send_reference`](Exchange::send_reference) sent.
    pub async fn recv_reference(&self, from: Rank) -> Step<Import> {
        let mut receive = self.post::<u8, _>(Owned::<u8>::default(), from);
        let peeked = poll_fn(|cx| receive.advance(StepLimit::Peek, Some(cx.waker()))).await;
        peeked.map_err(|error| self.convert_error(error, from))?;
        let source = self.world(from)?;
        // The message is gone again if its sender has just failed.
        receive
            .take_import()
            .ok_or_else(|| self.comm.lock().get_limits(source).map_or_else(Box::new, |_| unexpected_message(from)))
    }

    /// Sends the signature alone, for the receiver's [`expect_signature`](Exchange::expect_signature).
    pub fn send_signature(&self, to: Rank) -> Step {
        self.send::<u8>(&[], to)
    }

    /// Has the next message from `from` checked and thrown away whenever it comes, even after this call has returned.
    pub fn expect_signature(&self, from: Rank) -> Step {
        let pattern = self.pattern(self.world(from)?);
        let mut engine = self.comm.lock();
        engine.protocol.post_check(pattern, self.header::<u8>().datatype, &self.comm.context);
        // A rank that only ever sends would otherwise never take these in.
        engine.drain();
        Ok(engine.protocol.check_usable(&self.comm.context, self.call.class)?)
    }

    /// The error for finding that `other` disagrees about this call.
    #[cold]
    fn mismatch(&self, other: Rank) -> Box<Error> {
        let mismatch = |other| Error::unexplained_mismatch(self.comm.world_rank() as Rank, other as Rank).into();
        self.world(other).map_or_else(|error| error, mismatch)
    }

    /// The error for a message from `source` that has `sent_count` elements in place of `expected_count`.
    #[cold]
    pub fn length_mismatch(&self, source: Rank, sent_count: usize, expected_count: usize) -> Box<Error> {
        let (rank, operation) = (self.comm.world_rank(), self.call.operation.get_name());
        let mismatch = |source| {
            let detail = format!(
                "the length of a block in {operation}: rank {source} sent {sent_count} elements \
                 where rank {rank} expected {expected_count}"
            );
            Poison::Mismatch(rank, source, detail).to_error().into()
        };
        self.world(source).map_or_else(|error| error, mismatch)
    }

    /// Ends the call, once. An error reaches the other members, so that none is left waiting.
    #[inline(always)]
    pub fn finish<T>(&mut self, result: Step<T>) -> Step<T> {
        match result {
            Ok(value) => {
                self.end(true);
                Ok(value)
            }
            Err(error) => Err(self.fail(error)),
        }
    }

    #[inline(always)]
    fn end(&mut self, has_succeeded: bool) {
        let (call, context) = (&mut self.call, &self.comm.context);
        assert!(!std::mem::replace(&mut call.is_finished, true), "a collective was finished twice");
        if call.span.is_some() {
            call.span = None;
        }
        let protocol = &mut self.comm.lock().protocol;
        match call.class {
            Class::ORDERED => protocol.end_ordered_call(context, call.epoch_id, call.number, has_succeeded),
            _ => protocol.end_named_call(call.epoch_id, call.number as u32, call.generation, has_succeeded),
        }
    }

    #[cold]
    fn fail(&mut self, mut error: Box<Error>) -> Box<Error> {
        match *error {
            // Every member hears of such a failure anyway, and their point-to-point messages can go on.
            Error::RankFailed { ref cause, .. } if cause.kind != CauseKind::Corrupt => {}
            Error::Closed | Error::CollectiveFailed { .. } => {}
            Error::Mismatch { first, second, .. } if error.is_unexplained_mismatch() => {
                let other = if first == self.comm.world_rank() as Rank { second } else { first };
                self.comm.lock().protocol.investigate_mismatch(self.comm.group(), self.pattern(other as u32));
            }
            Error::Mismatch { first, second, ref detail } => {
                self.poison(Poison::Mismatch(first as u32, second as u32, detail.to_string()));
            }
            Error::RankFinished { rank } => self.poison(Poison::Finished(rank as u32)),
            Error::CommunicatorDropped { rank } => {
                let poison =
                    Poison::By(rank as u32, "has dropped it, and other ranks wait for it in a collective".into());
                *error = poison.to_error();
                self.poison(poison);
            }
            Error::RankFailed { .. } => {
                self.poison(Poison::By(self.comm.world_rank(), format!("failed in a collective: {error}")));
            }
            _ => self.report_failure(&format!("failed in a collective: {error}")),
        }
        self.end(false);
        error
    }

    /// Tells the other members that this rank has given up the call.
    fn report_failure(&self, reason: &str) {
        match self.call.class {
            Class::ORDERED => self.poison(Poison::By(self.comm.world_rank(), reason.into())),
            _ => self.comm.lock().protocol.fail_named_call(self.comm.group(), &self.pattern(0), reason),
        }
    }

    fn poison(&self, poison: Poison) {
        self.comm.poison(self.call.epoch_id, poison);
    }

    #[cold]
    fn abandon(&mut self) {
        if let Some(id) = self.call.posted_receive.take() {
            self.comm.lock().protocol.cancel_receive(id);
        }
        self.report_failure("dropped a collective that it had started");
        self.end(false);
    }

    #[inline(always)]
    fn fill<'b>(
        &'b self,
        mut receive: Receive<'b, &'b mut [u8]>,
        from: Rank,
    ) -> impl Future<Output = Step> + use<'a, 'b> {
        poll_fn(
            #[inline(always)]
            move |cx| match receive.progress {
                Progress::Done => Poll::Ready(Ok(())),
                _ => self.poll_fill(&mut receive, StepLimit::Complete, from, cx),
            },
        )
    }

    #[inline(never)]
    fn poll_fill(
        &self,
        receive: &mut Receive<'_, &mut [u8]>,
        limit: StepLimit,
        from: Rank,
        cx: &Context<'_>,
    ) -> Poll<Step> {
        Poll::Ready(match ready!(receive.advance(limit, Some(cx.waker()))) {
            Ok(status) if status.count * status.datatype.size() == receive.destination.len() => Ok(()),
            Ok(status) => {
                Err(self.length_mismatch(from, status.count, receive.destination.len() / status.datatype.size()))
            }
            Err(error) => Err(self.convert_error(error, from)),
        })
    }

    /// A receive's error as a collective's.
    #[cold]
    fn convert_error(&self, error: Error, from: Rank) -> Box<Error> {
        match error {
            Error::TypeMismatch { .. } => self.mismatch(from),
            Error::BufferTooSmall { count, capacity, .. } => self.length_mismatch(from, count, capacity),
            error => error.into(),
        }
    }

    #[inline(always)]
    fn post<T: Element, D: Destination>(&self, destination: D, from: Rank) -> Receive<'a, D> {
        let pattern = self.comm.group().world_rank(from).map(|source| Some(self.pattern(source as u32)));
        Receive::post(self.comm, pattern, Datatype::hashed::<T>(self.call.mark), destination)
    }

    #[inline(always)]
    fn header<T: Element>(&self) -> Header {
        let Key { context, generation, class, tag, .. } = self.pattern(0);
        let (datatype, incarnation) =
            (Datatype::hashed::<T>(self.call.mark), self.comm.endpoint.settings().incarnation);
        Header { context, datatype, tag, generation, transfer: 0, incarnation, kind: Kind::MESSAGE, class }
    }

    #[inline(always)]
    fn pattern(&self, source: u32) -> Key {
        let (class, number) = (self.call.class, self.call.number as u32);
        let (generation, tag) = if class == Class::ORDERED {
            (number, 0)
        } else {
            (self.call.generation.into(), number << Tag::STAGE_BITS)
        };
        Key { context: self.call.epoch_id, generation, class, source, tag }
    }

    #[inline(always)]
    fn world(&self, rank: Rank) -> Step<u32> {
        Ok(self.comm.group().world_rank(rank)? as u32)
    }
}

#[cold]
fn unexpected_message(from: Rank) -> Box<Error> {
    Error::transport(format_args!("rank {from} sent bytes where a collective expected a reference")).into()
}

#[cold]
fn open_span(comm: &Comm, number: u64, operation: &Operation) -> Option<Box<Span>> {
    let span = tracing::debug_span!("collective", operation = %operation.get_name(), number, size = comm.size());
    (!span.is_disabled()).then(|| Box::new(span))
}

/// A rank may complete a collective and finish before another sends it a signature. One that finished without
/// taking part is found out by whoever waits for it.
#[inline(always)]
fn unless_finished(sent: Result<()>) -> Step {
    if let Err(Error::RankFinished { .. }) = sent { Ok(()) } else { Ok(sent?) }
}

impl Drop for Exchange<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.call.is_finished {
            self.abandon();
        }
    }
}
