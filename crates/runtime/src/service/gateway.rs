//! One rank's exchange of requests and replies with every rank of a distributed service.
//!
//! It runs on the supervisor's runtime, so a handler that computes delays no frame. It receives from each rank
//! separately, and so sees a rank's end just after its last frame.

mod successors;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use futures::future::{join, join_all, join5};
use futures_lite::future::or;
use rankwire_core::{ANY_SOURCE, ANY_TAG, Comm, CommUsage, Error, Rank, Result, Step};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{oneshot, watch};
use tracing::Span;

use super::frame::{Codec, Frame, RemoteKind, RequestHeader};
use super::group_call::GroupCall;
use super::lifecycle::{DEFAULT_SHUTDOWN_DEADLINE, HostRole, Lifecycle};
use super::permits::Permits;
use super::queue::{Entry, RequestQueue};
use super::remote_responder::{ControlChannel, RemoteResponder};
use super::replacement::Handover;
use super::request::{Request, RequestContext, Responder, SharedResponder};

/// The ids of a rank's requests start at its restart count, shifted by this. So it takes no reply to a predecessor's.
const REQUEST_ID_SHIFT: u32 = 48;

pub(super) struct Gateway<Q, R> {
    channel: Arc<ControlChannel>,
    codec: Codec<Q, R>,
    queue: Arc<RequestQueue<Q, R>>,
    lifecycle: Arc<Lifecycle>,
    /// Present if processes can be replaced.
    pub handover: Option<Arc<Handover>>,
    /// Of this rank.
    restart_count: u32,
    next_id: AtomicU64,
    state: watch::Sender<State<R>>,
}

struct State<R> {
    pending: FxHashMap<u64, PendingRequest<R>>,
    /// Why this rank sends no further request.
    refusal: Option<Error>,
    /// The ranks that may still send this one a request.
    open_ranks: FxHashSet<Rank>,
    /// The ranks that have ended, and the error for using them.
    ended_ranks: FxHashMap<Rank, Error>,
    /// The ranks that have not ended, and whose programs may still begin a shutdown.
    front_ranks: FxHashSet<Rank>,
    /// This rank's requests to each other rank alone.
    sent: FxHashMap<Rank, SentCounts>,
    /// How many requests each rank has sent to this one alone.
    received_counts: FxHashMap<Rank, u64>,
    /// For each rank that has been restarted, which incarnation the other fields are about.
    restart_counts: BTreeMap<Rank, u32>,
}

#[derive(Default)]
struct SentCounts {
    total: u64,
    unanswered: usize,
}

/// A request that this rank has sent.
pub(super) struct PendingRequest<R> {
    pub unanswered_ranks: FxHashSet<Rank>,
    pub caller: Caller<R>,
}

pub(super) enum Caller<R> {
    /// The reply releases a permit.
    Single(Option<oneshot::Sender<Step<R>>>, Arc<Permits>),
    Group(Arc<GroupCall<R>>),
}

impl<R> PendingRequest<R> {
    /// Records the reply of `rank`. With `is_final`, it stands for those of all ranks.
    fn record_reply(&mut self, rank: Rank, reply: Result<Option<R>>, usage: CommUsage, is_final: bool) {
        if !self.unanswered_ranks.remove(&rank) {
            return;
        }
        match &mut self.caller {
            Caller::Single(sender, permits) => {
                permits.release();
                sender
                    .take()
                    .zip(reply.transpose())
                    .into_iter()
                    .for_each(|(sender, reply)| drop(sender.send(reply.map_err(Box::new))));
            }
            Caller::Group(call) => {
                call.record_reply(rank, reply, usage);
                self.unanswered_ranks
                    .extract_if(|_| is_final)
                    .for_each(|rank| call.record_reply(rank, Ok(None), usage));
            }
        }
    }

    /// Answers for every rank that has not.
    pub fn fail(mut self, error: &Error) {
        if let Some(&rank) = self.unanswered_ranks.iter().next() {
            self.record_reply(rank, Err(error.clone()), CommUsage::default(), true);
        }
    }
}

impl<Q: Send + 'static, R: Send + 'static> Gateway<Q, R> {
    pub fn new(
        comm: Comm,
        codec: Codec<Q, R>,
        queue: Arc<RequestQueue<Q, R>>,
        lifecycle: Arc<Lifecycle>,
        handover: Option<Arc<Handover>>,
    ) -> Self {
        let (pending, ended_ranks, sent, received_counts) = Default::default();
        let restart_counts = handover.as_ref().map(|it| it.copy_restart_counts()).unwrap_or_default();
        let (open_ranks, front_ranks) = ((0..comm.size()).collect(), (0..comm.size()).collect());
        let state = State {
            pending,
            refusal: None,
            open_ranks,
            ended_ranks,
            front_ranks,
            sent,
            received_counts,
            restart_counts,
        };
        let restart_count = state.get_restart_count(queue.rank);
        let next_id = AtomicU64::new(u64::from(restart_count) << REQUEST_ID_SHIFT);
        let (channel, state) = (Arc::new(ControlChannel::new(comm)), watch::Sender::new(state));
        Gateway { channel, codec, queue, lifecycle, handover, restart_count, next_id, state }
    }

    /// Runs until this rank has ended. `shut_down` begins the shutdown of this process.
    pub async fn run(&self, local_ranks: &[Rank], shut_down: &(impl Fn(Duration) + Sync)) {
        let receive = |rank| self.serve_rank(rank, local_ranks.binary_search(&rank).is_err(), shut_down);
        let report_ready = async {
            self.lifecycle.wait_for_rank(self.queue.rank).await;
            self.send_to_all(&Frame::Ready, 0);
        };
        let receives = join(join_all((0..self.channel.comm.size()).map(receive)), self.wake_for_successors());
        join5(receives, report_ready, self.report_role(), self.detect_lost_front(shut_down), self.close_queue()).await;
    }

    async fn report_role(&self) {
        let mut role = HostRole::Unknown;
        while role != HostRole::Active {
            role = self.lifecycle.wait_for_role(role).await;
            self.send_to_all(&Frame::Passive(role == HostRole::Passive), 0);
        }
    }

    /// Begins the shutdown of every process once a rank has failed and no program is left that would.
    async fn detect_lost_front(&self, shut_down: &impl Fn(Duration)) {
        let has_failure =
            |state: &State<R>| state.ended_ranks.values().any(|it| matches!(it, Error::RankFailed { .. }));
        let is_lost = |state: &State<R>| state.front_ranks.is_empty() && has_failure(state);
        loop {
            self.wait_until(is_lost).await;
            or(self.wait_for_replacement_timeout(), self.wait_until(|state| !is_lost(state))).await;
            if is_lost(&self.state.borrow()) {
                break;
            }
        }
        self.send_to_all(&Frame::Shutdown { deadline: DEFAULT_SHUTDOWN_DEADLINE }, 0);
        shut_down(DEFAULT_SHUTDOWN_DEADLINE);
    }

    /// Returns how the present incarnation of `rank` has ended, or `None` if this rank has ended first.
    async fn receive_from(&self, rank: Rank, is_remote: bool, shut_down: &impl Fn(Duration)) -> Option<Error> {
        let restart_count = self.state.borrow().get_restart_count(rank);
        let report =
            |end: Option<&Error>| self.lifecycle.report_remote(rank, restart_count, end, self.handover.is_some());
        let error = loop {
            let bytes = match self.channel.comm.recv_vec::<u8>(rank, ANY_TAG).await {
                Ok((bytes, _)) => bytes,
                // This rank has ended, and its supervisor answers the callers with the cause.
                Err(Error::Closed) => return None,
                Err(error) => break error,
            };
            let Some((frame, payload)) = Frame::decode(&bytes) else {
                break Error::transport(format_args!("rank {rank} sent a service frame that cannot be decoded"));
            };
            match frame {
                Frame::Request(header) => {
                    self.wait_for_predecessors(&header).await;
                    self.accept_request(header, payload);
                }
                Frame::Reply { id, error, has_value, usage, is_final } => {
                    let decode = || has_value.then(|| (self.codec.decode_reply)(payload, rank)).transpose();
                    self.record_reply(id, rank, error.map_or_else(decode, |error| Err(error.into())), usage, is_final);
                }
                Frame::Cancel { origin, id, is_group } => self.channel.cancel_and_forward(origin, id, is_group),
                Frame::NotDistributed => {
                    break Error::invalid(format_args!("rank {rank} started its service without `distributed()`"));
                }
                Frame::Ready if is_remote => report(None),
                Frame::Ready => {}
                Frame::Passive(true) => self.update(|state| _ = state.front_ranks.remove(&rank)),
                Frame::Passive(false) => self.update(|state| _ = state.front_ranks.insert(rank)),
                Frame::Closed => self.update(|state| _ = state.open_ranks.remove(&rank)),
                Frame::Shutdown { deadline } => shut_down(deadline),
            }
        };
        if is_remote {
            report(Some(&error));
        }
        // If rank 0 fails, the cancellations that it would forward are lost.
        let has_lost_forwarder = rank == 0 && matches!(error, Error::RankFailed { .. });
        self.channel.cancel_all(|origin, is_group| origin == rank || is_group && has_lost_forwarder);
        let ids: Vec<u64> = self.update(|state| {
            state.open_ranks.remove(&rank);
            state.front_ranks.remove(&rank);
            state.ended_ranks.insert(rank, error.clone());
            state.pending.keys().copied().collect()
        });
        // Rank 0 forwards the requests to all ranks.
        ids.into_iter().for_each(|id| self.record_reply(id, rank, Err(error.clone()), CommUsage::default(), rank == 0));
        Some(error)
    }

    /// Keeps a request that rank 0 has forwarded from overtaking those that its origin has sent directly.
    async fn wait_for_predecessors(&self, header: &RequestHeader) {
        let RequestHeader { origin, restart_count, ref predecessors, .. } = *header;
        if restart_count > 0 {
            self.wait_until(|state| state.get_restart_count(origin) >= restart_count).await;
        }
        let is_own = |&&(rank, count, _): &&(Rank, u32, u64)| (rank, count) == (self.queue.rank, self.restart_count);
        if let Some((.., count)) = predecessors.iter().find(is_own) {
            let has_received = |state: &State<R>| state.received_counts.get(&origin) >= Some(count);
            self.wait_until(|state| has_received(state) || state.has_ended(origin, restart_count)).await;
        }
    }

    fn accept_request(&self, header: RequestHeader, payload: &[u8]) {
        let RequestHeader { origin, id, restart_count, epoch_id, kind, datatype, .. } = header;
        let responder = Arc::new(RemoteResponder::new(self.channel.clone(), header, payload, self.codec.encode_reply));
        if self.state.borrow().has_ended(origin, restart_count) {
            self.channel.cancel(origin, id);
        }
        let body = match datatype == self.codec.datatype {
            true => (self.codec.decode_request)(payload, origin),
            false => Err(Error::invalid(format_args!(
                "rank {} has the request and reply types {}, and rank {} has others",
                self.queue.rank, self.codec.type_name, origin
            ))),
        };
        let pushed = body.and_then(|body| {
            let context = RequestContext::create(responder.deadline, Span::none());
            let request = Request { body, responder: Responder::Shared(responder.clone()), context };
            self.queue.push(Entry { request, holds_permit: false })?.into_iter().for_each(Waker::wake);
            Ok(())
        });
        if let Err(error) = pushed {
            let endpoint = self.channel.comm.endpoint();
            if let Some(slot) = responder.get_slot().filter(|_| self.queue.rank > 0) {
                let comm = endpoint.create_request_comm(slot.get_comm_name(epoch_id));
                comm.abandon(format_args!("failed the request: {error}"));
            }
            responder.respond(self.queue.rank, Err(error), CommUsage::default());
        }
        if !matches!(kind, RemoteKind::Group { .. }) {
            self.update(|state| *state.received_counts.entry(origin).or_default() += 1);
        }
    }

    /// In a shutdown, closes this rank's queue once no further request can come.
    async fn close_queue(&self) {
        self.lifecycle.wait_for_shutdown().await;
        self.update(|state| _ = state.refusal.get_or_insert(Error::ShuttingDown));
        if self.queue.rank > 0 {
            self.send_to_all(&Frame::Closed, 0);
        } else {
            self.channel.send(&Frame::Closed.encode(), 0);
        }
        self.wait_until(|state| state.open_ranks.is_empty()).await;
        self.queue.close(Error::ShuttingDown);
        if self.queue.rank == 0 {
            drop(self.channel.unforwarded_count.subscribe().wait_for(|&count| count == 0).await);
            self.send_to_all(&Frame::Closed, 1);
        }
    }
}

/// For a rank whose service is not distributed: tells that to each rank that takes it to be.
pub(super) async fn refuse_frames(comm: Comm) {
    let channel = ControlChannel::new(comm);
    while let Ok((_, status)) = channel.comm.recv_vec::<u8>(ANY_SOURCE, ANY_TAG).await {
        status.source.rank().into_iter().for_each(|rank| channel.send(&Frame::NotDistributed.encode(), rank));
    }
}

impl<Q, R> Gateway<Q, R> {
    fn update<T>(&self, change: impl FnOnce(&mut State<R>) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| result = Some(change(state)));
        result.expect("`send_modify` calls its closure")
    }

    /// Like [`update`](Self::update), for a change that no wait depends on.
    fn update_silently(&self, change: impl FnOnce(&mut State<R>)) {
        self.state.send_if_modified(|state| {
            change(state);
            false
        });
    }

    async fn wait_until(&self, condition: impl Fn(&State<R>) -> bool) {
        drop(self.state.subscribe().wait_for(condition).await);
    }

    pub fn send_to_all(&self, frame: &Frame, first_rank: Rank) {
        self.channel.send_to_all(&frame.encode(), first_rank);
    }

    fn record_reply(&self, id: u64, rank: Rank, reply: Result<Option<R>>, usage: CommUsage, is_final: bool) {
        self.update(|state| {
            let Some(pending) = state.pending.get_mut(&id) else { return };
            pending.record_reply(rank, reply, usage, is_final);
            if pending.unanswered_ranks.is_empty() {
                if let Caller::Single(..) = pending.caller {
                    state.sent.entry(rank).or_default().unanswered -= 1;
                }
                state.pending.remove(&id);
            }
        });
    }

    pub fn is_open(&self) -> bool {
        self.state.borrow().refusal.is_none()
    }

    /// Sends `request` to `to`, and returns its id. If it cannot, it fails `pending`.
    pub fn send_request(
        &self,
        request: &Q,
        (to, kind): (Rank, RemoteKind),
        deadline: Option<Instant>,
        pending: PendingRequest<R>,
    ) -> Result<u64> {
        let (id, is_group) = (self.next_id.fetch_add(1, Relaxed), matches!(kind, RemoteKind::Group { .. }));
        let timeout = deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let predecessors = if is_group { self.list_predecessors() } else { Vec::new() };
        let (origin, restart_count, datatype) = (self.queue.rank, self.restart_count, self.codec.datatype);
        let header = RequestHeader { origin, id, restart_count, epoch_id: 0, kind, timeout, datatype, predecessors };
        let mut frame = Frame::Request(header).encode();
        let mut error = (self.codec.encode_request)(request, &mut frame).err();
        // The frame is sent under the lock, so that it comes before this rank's `Closed`.
        self.update_silently(|state| {
            let find_ended = || state.ended_ranks.iter().find(|(rank, _)| pending.unanswered_ranks.contains(rank));
            error = error.take().or(state.refusal.clone()).or_else(|| Some(find_ended()?.1.clone()));
            if let Some(error) = &error {
                return pending.fail(error);
            }
            if !is_group {
                let sent = state.sent.entry(to).or_default();
                (sent.total, sent.unanswered) = (sent.total + 1, sent.unanswered + 1);
            }
            state.pending.insert(id, pending);
            self.channel.send(&frame, to);
        });
        error.map_or(Ok(id), Err)
    }

    fn list_predecessors(&self) -> Vec<(Rank, u32, u64)> {
        let state = self.state.borrow();
        state
            .sent
            .iter()
            .filter(|(_, sent)| sent.unanswered > 0)
            .map(|(&rank, sent)| (rank, state.get_restart_count(rank), sent.total))
            .collect()
    }

    /// Tells the ranks that have not answered the request `id` that its caller has stopped waiting.
    pub fn cancel_request(&self, id: u64) {
        let state = self.state.borrow();
        let Some(PendingRequest { unanswered_ranks, caller }) = state.pending.get(&id) else { return };
        let is_group = matches!(caller, Caller::Group(_));
        let ranks: Vec<Rank> = if is_group { vec![0] } else { unanswered_ranks.iter().copied().collect() };
        drop(state);
        let frame = Frame::Cancel { origin: self.queue.rank, id, is_group }.encode();
        ranks.into_iter().for_each(|rank| self.channel.send(&frame, rank));
    }

    /// Sends no further request, and waits for the replies that come to this rank.
    pub async fn drain(&self) {
        self.update(|state| _ = state.refusal.get_or_insert(Error::RankFinished { rank: self.queue.rank }));
        let expects_reply = |pending: &PendingRequest<R>| !matches!(pending.caller, Caller::Single(None, _));
        self.wait_until(|state| !state.pending.values().any(expects_reply)).await;
    }

    /// Answers the callers whose replies would have come to this rank, which has ended.
    pub fn fail(&self, error: &Error) {
        let pending = self.update(|state| {
            state.refusal.get_or_insert(error.clone());
            std::mem::take(&mut state.pending)
        });
        pending.into_values().for_each(|pending| pending.fail(error));
    }
}
