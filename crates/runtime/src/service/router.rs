//! Takes each request to its rank's queue, to all ranks' in one order, or to a gateway.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwire_core::{Error, Rank, Result, Step};
use smallvec::SmallVec;
use tokio::runtime::Id;
use tokio::sync::oneshot;

use super::frame::{Frame, RemoteKind};
use super::gateway::{Caller, Gateway, PendingRequest};
use super::group_call::{GroupCall, GroupReceiver, SlotPool};
use super::inline_task::{InlineTask, poll_or_wake};
use super::lifecycle::Lifecycle;
use super::penalty::CallerHistory;
use super::permits::Permits;
use super::queue::{Entry, RequestQueue};
use super::request::{Request, RequestContext, Responder};

/// Requests to this many ranks need no allocation for their copies and wakers.
const INLINE_RANK_COUNT: usize = 8;

pub(super) struct Router<Q, R> {
    pub size: usize,
    pub capacity: usize,
    pub lifecycle: Arc<Lifecycle>,
    /// This process's ranks, in order.
    pub queues: Vec<Arc<RequestQueue<Q, R>>>,
    /// One for each of those if the service is distributed over several processes, and otherwise none.
    pub gateways: Vec<Arc<Gateway<Q, R>>>,
    /// With gateways, the room for this process's requests to each rank of the others.
    pub remote_permits: Vec<Arc<Permits>>,
    pub slots: Arc<SlotPool>,
    pub dispatch: Dispatch,
    pub group_history: CallerHistory,
    /// Held while a request goes into every queue. Holds the reason once no such request is accepted.
    pub group_refusal: Mutex<Option<Error>>,
}

/// What a caller does once its request is in a queue.
#[derive(Clone, Copy)]
pub(super) enum Dispatch {
    /// It wakes the rank.
    Wake,
    /// It wakes the rank, whose thread can run beside its own, and may spin for the reply.
    WakeAndSpin,
    /// It may poll the rank, which is a task of this runtime.
    Inline(Id),
}

/// A caller's hold on its request. Dropping it cancels the request, unless that has succeeded.
pub(super) struct CancelGuard<'a, Q, R> {
    router: &'a Router<Q, R>,
    /// Present if the caller may spin for the reply.
    pub history: Option<&'a CallerHistory>,
    /// The request is to one rank, and is lost if its caller gives up now.
    pub would_be_lost: bool,
    group_call: Option<Arc<GroupCall<R>>>,
    remote: Option<(&'a Gateway<Q, R>, u64)>,
}

impl<'a, Q, R> CancelGuard<'a, Q, R> {
    #[inline]
    pub fn new(router: &'a Router<Q, R>) -> Self {
        CancelGuard { router, history: None, would_be_lost: false, group_call: None, remote: None }
    }

    #[inline]
    pub fn disarm(&mut self) {
        (self.would_be_lost, self.group_call, self.remote) = (false, None, None);
    }
}

impl<Q, R> Drop for CancelGuard<'_, Q, R> {
    #[inline]
    fn drop(&mut self) {
        if self.would_be_lost {
            self.router.queues[0].state.record_lost_request();
        }
        self.group_call.as_ref().inspect(|call| call.cancel());
        self.remote.inspect(|(gateway, id)| gateway.cancel_request(*id));
    }
}

impl<Q, R> Router<Q, R> {
    #[inline]
    pub fn find_queue(&self, rank: Rank) -> Option<&RequestQueue<Q, R>> {
        let index = match self.queues.len() == self.size {
            true => rank,
            false => self.queues.binary_search_by_key(&rank, |queue| queue.rank).ok()?,
        };
        self.queues.get(index).map(Arc::as_ref)
    }

    /// The room for requests to `rank`, or with `None` to all ranks.
    #[inline]
    pub fn get_permits(&self, rank: Option<Rank>) -> Result<&Arc<Permits>> {
        let permits = match rank {
            None => (self.queues.len() == self.size || !self.gateways.is_empty()).then_some(&self.slots.permits),
            Some(rank) => self.find_queue(rank).map(|queue| &queue.permits).or_else(|| self.remote_permits.get(rank)),
        };
        permits.ok_or_else(|| self.explain_unreachable(rank))
    }

    #[cold]
    fn explain_unreachable(&self, rank: Option<Rank>) -> Error {
        let subject = match rank {
            Some(rank) if rank >= self.size => return Error::InvalidRank { rank, size: self.size },
            Some(rank) => format!("rank {rank} is in another process"),
            None => "some ranks are in other processes".into(),
        };
        Error::invalid(format_args!("{subject}; start the service with `distributed()` in every process"))
    }

    /// Submits a request to one rank, for which the caller has taken a permit.
    #[inline]
    pub fn submit<'a>(
        &'a self,
        guard: &mut CancelGuard<'a, Q, R>,
        rank: Rank,
        body: Q,
        sender: Option<oneshot::Sender<Step<R>>>,
        deadline: Option<Instant>,
    ) -> Step {
        let Some(queue) = self.find_queue(rank) else {
            return self.submit_remote(guard, rank, &body, sender, deadline);
        };
        let responder = sender.map_or(Responder::None, Responder::Local);
        let request = Request { body, responder, context: RequestContext::capture(deadline) };
        let waker = queue.push(Entry { request, holds_permit: true })?;
        guard.would_be_lost = true;
        self.dispatch(guard, waker.map(|waker| (&*queue.task, waker)).into_iter(), &queue.history);
        Ok(())
    }

    /// Has the `idle_ranks` take a request that is in their queues.
    #[inline(always)]
    fn dispatch<'a>(
        &'a self,
        guard: &mut CancelGuard<'a, Q, R>,
        idle_ranks: impl ExactSizeIterator<Item = (&'a InlineTask, Waker)>,
        history: &'a CallerHistory,
    ) {
        match self.dispatch {
            Dispatch::Inline(runtime_id) if idle_ranks.len() > 0 => poll_or_wake(idle_ranks, runtime_id, history),
            _ => idle_ranks.for_each(|(_, waker)| waker.wake()),
        }
        guard.history = matches!(self.dispatch, Dispatch::WakeAndSpin).then_some(history);
    }

    #[inline(never)]
    fn submit_remote<'a>(
        &'a self,
        guard: &mut CancelGuard<'a, Q, R>,
        rank: Rank,
        body: &Q,
        sender: Option<oneshot::Sender<Step<R>>>,
        deadline: Option<Instant>,
    ) -> Step {
        let (gateway, kind) =
            (self.select_gateway(), if sender.is_some() { RemoteKind::Call } else { RemoteKind::Send });
        let caller = Caller::Single(sender, self.remote_permits[rank].clone());
        let pending = PendingRequest { unanswered_ranks: [rank].into_iter().collect(), caller };
        let id = gateway.send_request(body, (rank, kind), deadline, pending)?;
        (guard.would_be_lost, guard.remote) = (true, Some((gateway, id)));
        Ok(())
    }

    /// The first gateway whose rank has not ended, so that this process's requests to a rank stay in order.
    fn select_gateway(&self) -> &Gateway<Q, R> {
        self.gateways.iter().find(|gateway| gateway.is_open()).unwrap_or(&self.gateways[0])
    }

    fn lock_group_refusal(&self) -> MutexGuard<'_, Option<Error>> {
        self.group_refusal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses requests to all ranks from now on. Call it before any queue is closed.
    pub fn refuse_group_calls(&self, error: &Error) {
        self.lock_group_refusal().get_or_insert_with(|| error.clone());
    }

    pub fn begin_shutdown(&self, deadline: Duration) {
        self.refuse_group_calls(&Error::ShuttingDown);
        let permits = self.queues.iter().map(|queue| &queue.permits).chain(&self.remote_permits);
        permits.chain([&self.slots.permits]).for_each(|permits| permits.close());
        self.lifecycle.begin_shutdown(deadline);
        // A gateway closes its rank's queue once the other processes have sent their last requests.
        if self.gateways.is_empty() {
            self.queues.iter().for_each(|queue| queue.close(Error::ShuttingDown));
        }
    }

    pub fn begin_remote_shutdown(&self, deadline: Duration) -> Result<()> {
        self.get_permits(None)?;
        if !self.gateways.is_empty() {
            self.select_gateway().send_to_all(&Frame::Shutdown { deadline }, 0);
        }
        Ok(())
    }
}

impl<Q: Clone, R: Send + 'static> Router<Q, R> {
    /// Submits a request to all ranks, for which the caller has taken a permit.
    pub fn submit_to_all<'a>(
        &'a self,
        guard: &mut CancelGuard<'a, Q, R>,
        body: Q,
        reply_count: usize,
        deadline: Option<Instant>,
    ) -> Step<GroupReceiver<R>> {
        let (call, receiver) = GroupCall::new(&self.slots, self.size, reply_count);
        if !self.gateways.is_empty() {
            let (gateway, kind) = (self.select_gateway(), RemoteKind::Group { slot: call.slot, reply_count });
            let pending = PendingRequest { unanswered_ranks: (0..self.size).collect(), caller: Caller::Group(call) };
            let id = gateway.send_request(&body, (0, kind), deadline, pending)?;
            guard.remote = Some((gateway, id));
            return Ok(receiver);
        }
        // The copies are made first, so that a `clone` that panics leaves the request in no queue.
        let mut bodies: SmallVec<Q, INLINE_RANK_COUNT> = std::iter::repeat_n(body, self.size).collect();
        let mut wakers = SmallVec::<_, INLINE_RANK_COUNT>::new();
        let context = RequestContext::capture(deadline);
        let refusal = self.lock_group_refusal();
        refusal.clone().map_or(Ok(()), Err)?;
        for (queue, body) in self.queues.iter().zip(bodies.drain(..)) {
            let request = Request { body, responder: Responder::Shared(call.clone()), context: context.clone() };
            let pushed = queue.push(Entry { request, holds_permit: false });
            let waker = pushed.expect("no queue is closed before such requests are refused");
            wakers.extend(waker.map(|waker| (&*queue.task, waker)));
        }
        drop(refusal);
        // The last rank first: results flow towards rank 0, so a rank that is polled here then finds its operands.
        self.dispatch(guard, wakers.drain(..).rev(), &self.group_history);
        guard.group_call = Some(call);
        Ok(receiver)
    }
}
