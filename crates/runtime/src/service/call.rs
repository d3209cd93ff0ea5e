//! A handler's side of one request.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use rankwire_core::{Comm, CommUsage, Error, Result};
use tracing::Span;

use super::call_table::{CallTable, SlotComm};
use super::rank_state::CurrentRequest;
use super::request::RequestContext;

/// The context of a request, and the way back to its caller.
///
/// It can be kept, or moved to another task, and answered later. Dropping it gives the caller an error.
pub struct Call<R> {
    pub(super) table: Arc<CallTable<R>>,
    /// `None` once it has been answered.
    pub(super) key: Option<usize>,
    pub(super) request: CurrentRequest,
    pub(super) slot_comm: Option<Box<SlotComm>>,
    pub(super) expects_reply: bool,
    pub(super) context: Option<Arc<RequestContext>>,
}

impl<R> Call<R> {
    /// For a request to all ranks, a communicator of them all that belongs to this request. For any other, the world.
    #[inline]
    pub fn comm(&self) -> &Comm {
        self.slot_comm.as_ref().map_or(&self.table.world, |slot| &slot.comm)
    }

    /// Whether every rank gets this request.
    pub fn is_collective(&self) -> bool {
        self.slot_comm.is_some()
    }

    /// Whether the request came from a call, rather than from [`Service::send`](super::Service::send).
    #[inline]
    pub fn expects_reply(&self) -> bool {
        self.expects_reply
    }

    /// When the caller stops waiting, if it has said so.
    pub fn deadline(&self) -> Option<Instant> {
        self.context.as_ref()?.deadline
    }

    /// The caller's current span. It is disabled if the caller is in another process.
    #[inline]
    pub fn span(&self) -> &Span {
        static NO_SPAN: Span = Span::none();
        self.context.as_ref().map_or(&NO_SPAN, |context| &context.span)
    }

    /// Whether the caller has stopped waiting: it was dropped, its deadline has passed, or it has had an error.
    pub fn is_cancelled(&self) -> bool {
        self.context.as_deref().is_some_and(RequestContext::is_expired)
            || self.key.and_then(|key| self.table.with_responder(key, |it| it.is_cancelled())).unwrap_or(true)
    }

    /// Completes when the caller has stopped waiting. Cancel-safe.
    pub async fn cancelled(&mut self) {
        let poll_cancelled = |cx: &mut std::task::Context<'_>| {
            self.key
                .and_then(|key| self.table.with_responder(key, |it| it.poll_cancelled(cx)))
                .unwrap_or(Poll::Ready(()))
        };
        poll_fn(poll_cancelled).await;
    }

    /// Answers the caller, if one is still waiting. In a request to all ranks, an error ends the others' collectives.
    #[inline]
    pub fn reply(mut self, reply: Result<R>) {
        // Such an error is an effect of the rank's end. For a dropped call, the supervisor gives the cause.
        if reply.is_err() && self.table.world.endpoint().is_closed() {
            return;
        }
        let Some(key) = self.key.take() else { return };
        self.table.state.end_request(self.request);
        let (mut usage, mut slot_comm) = (CommUsage::default(), self.slot_comm.take());
        match (&slot_comm, &reply) {
            (None, _) => {}
            (Some(slot), Ok(_)) => usage = slot.comm.end_request(),
            (Some(slot), Err(error)) => slot.comm.abandon(format_args!("failed the request: {error}")),
        }
        if reply.is_ok() {
            self.table.record_success();
        }
        if let Some(responder) = self.table.remove(key, slot_comm.take_if(|_| usage.is_reusable)) {
            responder.respond(self.table.world.rank(), reply, usage);
        }
    }
}

impl<R> Drop for Call<R> {
    #[inline]
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        match &self.slot_comm {
            Some(slot) => slot.comm.abandon("dropped the request"),
            None if self.expects_reply => {}
            // Another process waits for this to free the request's room.
            None => {
                return self
                    .table
                    .remove(key, None)
                    .into_iter()
                    .for_each(|it| it.fail(self.comm().rank(), Error::Closed));
            }
        }
        self.table.state.end_request(self.request);
        self.table.record_drop(Some(key));
    }
}

impl<R> std::fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").field("comm", self.comm()).field("deadline", &self.deadline()).finish_non_exhaustive()
    }
}
