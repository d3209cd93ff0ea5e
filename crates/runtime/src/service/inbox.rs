//! A rank's side of the host's requests.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_lite::Stream;
use rankwire_core::Error;

use super::call::Call;
use super::call_table::CallTable;
use super::lifecycle::Lifecycle;
use super::queue::{RequestQueue, Waiter};
use super::rank_state::CurrentRequest;
use super::replacement::Handover;
use super::request::{Request, RequestContext, UNUSED};

/// A rank yields to its executor after this many requests in a row, as a task that reads a tokio channel does.
const REQUESTS_PER_YIELD: u32 = 128;
/// A rank that has taken this many without waiting has concurrent callers. Instead of sleeping it checks again after its
/// executor's other tasks, so that those callers need not wake it and their requests form the next batch.
const MIN_CONTENDED_BATCH_LEN: u32 = 2;

/// The host's requests to one rank, in the order that they were accepted. It is also a [`Stream`].
pub struct Inbox<Q, R> {
    queue: Arc<RequestQueue<Q, R>>,
    table: Arc<CallTable<R>>,
    pub(super) lifecycle: Arc<Lifecycle>,
    /// Present if processes can be replaced.
    handover: Option<Arc<Handover>>,
    /// Without restarts an acknowledgement would only hide a failure from the host.
    has_restarts: bool,
    /// How many failures there had been in this process when the rank was last told to acknowledge them.
    seen_failure_count: usize,
    /// It has been told so since it last took a request.
    has_acknowledged: bool,
    has_reported_ready: bool,
    requests_until_yield: u32,
}

pub(super) enum Next<Q, R> {
    Request(Q, Call<R>),
    /// The rank must acknowledge all failures before it takes the next request.
    Failures,
    /// The rank must return `Pending`. It has been woken already.
    Yield,
    End,
}

impl<Q, R> Inbox<Q, R> {
    pub(super) fn new(
        queue: Arc<RequestQueue<Q, R>>,
        table: Arc<CallTable<R>>,
        lifecycle: Arc<Lifecycle>,
        handover: Option<Arc<Handover>>,
        has_restarts: bool,
    ) -> Self {
        Inbox {
            queue,
            table,
            lifecycle,
            has_restarts: has_restarts || handover.is_some(),
            handover,
            seen_failure_count: 0,
            has_acknowledged: false,
            has_reported_ready: false,
            requests_until_yield: REQUESTS_PER_YIELD,
        }
    }

    /// The next request, or `None` once a shutdown has begun and every accepted one has been taken. Cancel-safe.
    ///
    /// It skips requests whose callers have stopped waiting. Before a request to all ranks, it
    /// [acknowledges](rankwire_core::Comm::acknowledge_failures) the failures of ranks that have been restarted.
    pub async fn recv(&mut self) -> Option<(Q, Call<R>)> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// Says that the rank's next collectives belong to no request, although its last may have no reply yet.
    pub(super) fn leave_request(&self) {
        self.queue.state.set_current_request(CurrentRequest::NONE);
    }

    /// Waits, on the rank's own task, until every call that it has taken has been answered or dropped.
    pub(super) async fn wait_for_replies(&self) {
        poll_fn(|cx| self.table.poll_drained(cx)).await;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    fn poll_recv(&mut self, cx: &Context<'_>) -> Poll<Option<(Q, Call<R>)>> {
        loop {
            match ready!(self.poll_next_request(cx, false)) {
                Next::Request(body, call) => return Poll::Ready(Some((body, call))),
                Next::End => return Poll::Ready(None),
                Next::Yield => return Poll::Pending,
                Next::Failures if !self.has_restarts => {}
                Next::Failures => {
                    self.table.world.endpoint().catch_up();
                    self.table.world.acknowledge_failures();
                }
            }
        }
    }

    /// With `reports_all_failures`, it gives [`Next::Failures`] also before a request to this rank alone.
    #[inline]
    pub(super) fn poll_next_request(&mut self, cx: &Context<'_>, reports_all_failures: bool) -> Poll<Next<Q, R>> {
        let (world, state) = (&self.table.world, &self.queue.state);
        if self.table.is_closed() {
            return Poll::Ready(Next::End);
        }
        if !std::mem::replace(&mut self.has_reported_ready, true) {
            self.lifecycle.report_ready(world.rank(), world.restarts());
        }
        loop {
            if self.requests_until_yield == 0 {
                self.requests_until_yield = REQUESTS_PER_YIELD;
                world.endpoint().settings().clock.defer_wake(cx.waker());
                return Poll::Pending;
            }
            let (batch_len, mut should_recheck) = (REQUESTS_PER_YIELD - self.requests_until_yield, false);
            let get_waiter = || {
                if world.endpoint().is_polled_by_driver(cx.waker()) {
                    return Waiter::Driver;
                }
                should_recheck = batch_len >= MIN_CONTENDED_BATCH_LEN;
                if should_recheck { Waiter::None } else { Waiter::Task(cx.waker()) }
            };
            let popped = self.queue.poll_pop(get_waiter);
            // After the pop, which has registered the waker or taken a request that may be of the new epoch.
            if self.handover.as_ref().is_some_and(|handover| handover.take_new_successors()) {
                if let Poll::Ready(Some(entry)) = popped {
                    self.queue.push_front(entry);
                }
                world.revive_acknowledged();
                return Poll::Ready(Next::Failures);
            }
            let Poll::Ready(entry) = popped else {
                self.requests_until_yield = REQUESTS_PER_YIELD;
                if !should_recheck {
                    return Poll::Pending;
                }
                cx.waker().wake_by_ref();
                return Poll::Ready(Next::Yield);
            };
            let Some(entry) = entry else {
                self.leave_request();
                return Poll::Ready(Next::End);
            };
            if self.lifecycle.has_unsettled_restart() {
                self.queue.push_front(entry);
                self.requests_until_yield = 0;
                continue;
            }
            let Request { responder, context, .. } = &entry.request;
            let (slot, failure_count) = (responder.get_slot(), self.lifecycle.get_failure_count());
            let has_new_failures = (reports_all_failures || slot.is_some()) && failure_count != self.seen_failure_count;
            let own_epoch_id = world.endpoint().get_epoch_id();
            let epoch_id = match has_new_failures {
                true => None,
                false => responder.begin(own_epoch_id, context.as_deref().is_some_and(RequestContext::is_expired)),
            };
            if has_new_failures || epoch_id.is_some_and(|id| id != own_epoch_id) && !self.has_acknowledged {
                // An acknowledgement covers the request's epoch only if it comes after the request began.
                (self.seen_failure_count, self.has_acknowledged) = (failure_count, !has_new_failures);
                self.queue.push_front(entry);
                return Poll::Ready(Next::Failures);
            }
            (self.has_acknowledged, self.requests_until_yield) = (false, self.requests_until_yield - 1);
            let Request { body, responder, context } = self.queue.release(entry);
            let Some(epoch_id) = epoch_id else {
                if slot.is_none() {
                    state.record_lost_request();
                }
                responder.respond(world.rank(), Err(Error::Timeout), UNUSED);
                continue;
            };
            let expects_reply = responder.expects_reply();
            let (key, slot_comm) = self.table.insert(responder, slot, epoch_id);
            let request = match slot {
                None => CurrentRequest::single(key),
                Some(_) if epoch_id != own_epoch_id => CurrentRequest::EXPIRED,
                Some(slot) => CurrentRequest(slot.get_request_id()),
            };
            state.set_current_request(request);
            match &slot_comm {
                Some(slot) if request == CurrentRequest::EXPIRED => slot.comm.expire(),
                Some(slot) => state.set_comm_name(slot.name),
                None => {}
            }
            let call = Call { table: self.table.clone(), key: Some(key), request, slot_comm, expects_reply, context };
            return Poll::Ready(Next::Request(body, call));
        }
    }
}

impl<Q, R> Stream for Inbox<Q, R> {
    type Item = (Q, Call<R>);

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_recv(cx)
    }
}

impl<Q, R> Drop for Inbox<Q, R> {
    fn drop(&mut self) {
        self.table.record_drop(None);
    }
}
