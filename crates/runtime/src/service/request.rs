//! A request on its way to a rank, and the way back to its caller.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use rankwire_core::{CommUsage, Error, Rank, Result, Step, stable_hash};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::Span;
use tracing::level_filters::LevelFilter;

use super::SpinLock;

pub(super) struct Request<Q, R> {
    pub body: Q,
    pub responder: Responder<R>,
    /// `None` if it has neither a deadline nor a span, which keeps the usual request small.
    pub context: Option<Arc<RequestContext>>,
}

pub(super) struct RequestContext {
    pub deadline: Option<Instant>,
    pub span: Span,
}

impl RequestContext {
    #[inline]
    pub fn create(deadline: Option<Instant>, span: Span) -> Option<Arc<RequestContext>> {
        (deadline.is_some() || !span.is_none()).then(|| Arc::new(RequestContext { deadline, span }))
    }

    /// The context of a caller in this process.
    #[inline]
    pub fn capture(deadline: Option<Instant>) -> Option<Arc<RequestContext>> {
        // Without a subscriber no span is enabled.
        if deadline.is_none() && LevelFilter::current() == LevelFilter::OFF {
            return None;
        }
        RequestContext::create(deadline, Span::current())
    }

    #[inline]
    pub fn is_expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }
}

pub(super) enum Responder<R> {
    /// For [`Service::send`](super::Service::send).
    None,
    Local(oneshot::Sender<Step<R>>),
    Shared(Arc<dyn SharedResponder<R>>),
}

/// The responder of a request to all ranks, or of one from another process.
pub(super) trait SharedResponder<R>: Send + Sync {
    /// The communicator of a request to all ranks.
    fn get_slot(&self) -> Option<Slot>;

    /// Returns the epoch that the request runs in, or `None` to skip it. The first rank to ask decides for all.
    fn begin(&self, epoch_id: u64, is_expired: bool) -> Option<u64>;

    /// Takes the one reply of `rank`.
    fn respond(&self, rank: Rank, reply: Result<R>, usage: CommUsage);

    fn get_cancellation(&self) -> &Cancellation;

    fn expects_reply(&self) -> bool {
        true
    }
}

/// The usage of a rank that has skipped a request.
pub(super) const UNUSED: CommUsage = CommUsage { digest: None, is_reusable: true };

impl<R> Responder<R> {
    #[inline]
    pub fn respond(self, rank: Rank, reply: Result<R>, usage: CommUsage) {
        match self {
            Responder::None => {}
            Responder::Local(sender) => drop(sender.send(reply.map_err(Box::new))),
            Responder::Shared(shared) => shared.respond(rank, reply, usage),
        }
    }

    /// Answers a request that `rank` will not complete.
    pub fn fail(self, rank: Rank, error: Error) {
        self.respond(rank, Err(error), CommUsage::default());
    }

    #[inline]
    pub fn expects_reply(&self) -> bool {
        match self {
            Responder::None => false,
            Responder::Local(_) => true,
            Responder::Shared(shared) => shared.expects_reply(),
        }
    }

    #[inline]
    pub fn get_slot(&self) -> Option<Slot> {
        if let Responder::Shared(shared) = self { shared.get_slot() } else { None }
    }

    /// See [`SharedResponder::begin`].
    #[inline]
    pub fn begin(&self, epoch_id: u64, is_expired: bool) -> Option<u64> {
        match self {
            Responder::None => Some(epoch_id),
            Responder::Local(sender) => (!is_expired && !sender.is_closed()).then_some(epoch_id),
            Responder::Shared(shared) => shared.begin(epoch_id, is_expired),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        match self {
            Responder::None => false,
            Responder::Local(sender) => sender.is_closed(),
            Responder::Shared(shared) => shared.get_cancellation().is_cancelled(),
        }
    }

    pub fn poll_cancelled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self {
            Responder::None => Poll::Pending,
            Responder::Local(sender) => sender.poll_closed(cx),
            Responder::Shared(shared) => shared.get_cancellation().poll_cancelled(cx),
        }
    }
}

/// Names a communicator that one request to all ranks uses at a time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Slot {
    /// The same for as long as the service runs, and different for every slot of every process.
    pub key: u64,
    /// How many of the slot's communicators have been given up.
    pub generation: u64,
    /// How many requests have used the slot before this one.
    pub use_count: u32,
}

impl Slot {
    /// Differs between requests, unless they are 2³² uses of one slot apart.
    #[inline]
    pub fn get_request_id(self) -> u64 {
        (self.key.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ u64::from(self.use_count)) & (u64::MAX >> 1)
    }

    #[inline]
    pub fn get_comm_name(self, epoch_id: u64) -> u64 {
        stable_hash(&[self.key, self.generation, epoch_id])
    }
}

/// Tells handlers that nobody waits for their replies any longer.
#[derive(Default)]
pub(super) struct Cancellation {
    is_cancelled: AtomicBool,
    wakers: SpinLock<Vec<Waker>>,
}

impl Cancellation {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Release);
        let wakers = std::mem::take(&mut *self.wakers.lock());
        wakers.into_iter().for_each(Waker::wake);
    }

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Acquire)
    }

    fn poll_cancelled(&self, cx: &Context<'_>) -> Poll<()> {
        let mut wakers = self.wakers.lock();
        if self.is_cancelled() {
            return Poll::Ready(());
        }
        if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            wakers.push(cx.waker().clone());
        }
        Poll::Pending
    }
}
