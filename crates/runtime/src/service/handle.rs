//! The host's handle on a service.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use futures_lite::Stream;
use rankwire_core::{Clock, Error, Rank, Result, Step};
use tokio::sync::oneshot;

use super::group_call::Replies;
use super::lifecycle::{DEFAULT_SHUTDOWN_DEADLINE, ServiceEvent};
use super::permits::Permits;
use super::reply_spinner::ReplySpinner;
use super::router::{CancelGuard, Router};
use super::telemetry::{RequestKind, Telemetry};
use crate::Monitor;

/// The host's handle on a running world, whose ranks take requests `Q` and give replies `R`.
///
/// Clones are cheap, and work from any task or executor. Dropping the last one begins a
/// [`shutdown`](Service::shutdown) with a deadline of 30 s.
pub struct Service<Q, R> {
    pub(super) shared: Arc<Shared<Q, R>>,
    pub(super) timeout: Option<Duration>,
    pub(super) deadline: Option<Instant>,
}

pub(super) struct Shared<Q, R> {
    pub router: Arc<Router<Q, R>>,
    pub monitor: Monitor,
    pub telemetry: Option<Telemetry>,
    pub clock: Arc<dyn Clock>,
}

/// How a request gets its room in a queue.
pub(super) enum Admission {
    Wait,
    Refuse,
    Reserved(Reservation),
}

/// A permit that no request holds yet. Dropping it releases that.
pub(super) struct Reservation(pub Option<Arc<Permits>>);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.iter().for_each(|permits| permits.release());
    }
}

impl<Q, R> Service<Q, R> {
    /// The number of ranks, in all processes.
    pub fn size(&self) -> usize {
        self.shared.router.size
    }

    /// Snapshots and statistics of the ranks.
    pub fn monitor(&self) -> &Monitor {
        &self.shared.monitor
    }

    /// A handle whose requests each end with [`Error::Timeout`] after `timeout`. Their handlers see that deadline.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Service { timeout: Some(timeout), ..self.clone() }
    }

    /// Like [`with_timeout`](Service::with_timeout), with one deadline for all its requests.
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Service { deadline: Some(deadline), ..self.clone() }
    }

    /// Gives `request` to `rank` and waits for the reply. If the rank fails while it handles that, the error says how.
    ///
    /// Dropping the future cancels the request: it is skipped if the rank has not begun it, and otherwise the handler
    /// [can see that](super::Call::is_cancelled).
    #[inline]
    pub fn call(&self, rank: Rank, request: Q) -> impl Future<Output = Result<R>> {
        self.call_rank(rank, request, Admission::Wait)
    }

    /// Like [`call`](Service::call), but fails with [`Error::QueueFull`] instead of waiting for room.
    #[inline]
    pub fn try_call(&self, rank: Rank, request: Q) -> impl Future<Output = Result<R>> {
        self.call_rank(rank, request, Admission::Refuse)
    }

    /// Gives `request` to `rank`, waiting only for room in its queue. Once this has returned `Ok`, the rank gets the
    /// request, unless it ends for good first.
    pub async fn send(&self, rank: Rank, request: Q) -> Result<()> {
        let deadline = self.get_deadline();
        let send = pin!(async {
            let mut guard = CancelGuard::new(&self.shared.router);
            if !self.try_admit(&mut guard, Some(rank), Admission::Wait)? {
                self.wait_for_room(Some(rank)).await?;
            }
            self.shared.router.submit(&mut guard, rank, request, None, None)?;
            guard.disarm();
            Ok(())
        });
        self.observe(RequestKind::Send, deadline, send).await
    }

    #[inline]
    pub(super) async fn call_rank(&self, rank: Rank, request: Q, admission: Admission) -> Result<R> {
        let deadline = self.get_deadline();
        let call = pin!(async {
            let mut guard = CancelGuard::new(&self.shared.router);
            if !self.try_admit(&mut guard, Some(rank), admission)? {
                self.wait_for_room(Some(rank)).await?;
            }
            let (sender, receiver) = oneshot::channel();
            self.shared.router.submit(&mut guard, rank, request, Some(sender), deadline)?;
            wait_for_reply(receiver, &mut guard).await
        });
        self.observe(RequestKind::Call, deadline, call).await
    }

    #[inline]
    fn get_deadline(&self) -> Option<Instant> {
        let from_timeout = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        from_timeout.into_iter().chain(self.deadline).min()
    }

    /// Takes a permit for a request to `rank`, or with `None` to all ranks. Returns false if it has to be waited for.
    #[inline]
    fn try_admit(&self, guard: &mut CancelGuard<'_, Q, R>, rank: Option<Rank>, admission: Admission) -> Step<bool> {
        let router = &*self.shared.router;
        let permits = router.get_permits(rank)?;
        router.lifecycle.record_request();
        match admission {
            Admission::Reserved(_) if permits.is_closed() => return Err(Error::ShuttingDown.into()),
            Admission::Reserved(mut reservation) => return Ok(reservation.0.take().is_some()),
            _ if permits.try_acquire()? => return Ok(true),
            _ => guard.would_be_lost = rank.is_some(),
        }
        match admission {
            Admission::Refuse => Err(Error::QueueFull { rank, capacity: router.capacity }.into()),
            _ => Ok(false),
        }
    }

    /// Boxed, to keep the future of a request small.
    #[cold]
    fn wait_for_room(&self, rank: Option<Rank>) -> Pin<Box<impl Future<Output = Result<()>>>> {
        Box::pin(async move { self.shared.router.get_permits(rank)?.acquire().await })
    }

    /// Runs `request` until `deadline`, and records it in the metrics.
    #[inline]
    fn observe<'a, T>(
        &'a self,
        kind: RequestKind,
        deadline: Option<Instant>,
        mut request: Pin<&'a mut impl Future<Output = Step<T>>>,
    ) -> impl Future<Output = Result<T>> {
        let (mut timer, mut sleep) = (self.shared.telemetry.as_ref().map(|it| it.start_request(kind)), None);
        poll_fn(move |cx| {
            let result = match (request.as_mut().poll(cx), deadline) {
                (Poll::Ready(result), _) => result,
                (Poll::Pending, None) => return Poll::Pending,
                (Poll::Pending, Some(deadline)) => {
                    let create_sleep = || self.shared.clock.sleep(deadline.saturating_duration_since(Instant::now()));
                    // A tokio timer panics if its runtime has shut down, which ends the request too.
                    let poll_sleep = || sleep.get_or_insert_with(create_sleep).as_mut().poll(cx);
                    ready!(catch_unwind(AssertUnwindSafe(poll_sleep)).unwrap_or(Poll::Ready(())));
                    Err(Error::Timeout.into())
                }
            };
            timer.take().into_iter().for_each(|timer| timer.finish(&result));
            Poll::Ready(result.map_err(Error::from))
        })
    }

    /// Whether every rank that this handle reaches takes requests: none is starting, restarting or ended, and no
    /// shutdown has begun. For a readiness probe.
    pub fn is_ready(&self) -> bool {
        self.shared.router.lifecycle.is_ready()
    }

    /// Waits until [`is_ready`](Service::is_ready). The error says why that will never be.
    pub async fn ready(&self) -> Result<()> {
        self.shared.router.lifecycle.wait_until_ready().await
    }

    /// The last event of each rank so far, and then each new event, up to [`ServiceEvent::Ended`].
    pub fn events(&self) -> impl Stream<Item = ServiceEvent> + Send + Unpin + use<Q, R> {
        self.shared.router.lifecycle.subscribe()
    }

    /// Refuses this process's new requests, lets the ranks deal with those that were accepted, and returns what
    /// [`ended`] does. Actors, and the ranks of a distributed service, end once every process has begun its shutdown.
    ///
    /// Ranks that are still running after `deadline` are stopped at their next `await`, and the error says what they
    /// were waiting for. If several tasks call this, the first deadline holds.
    ///
    /// [`ended`]: Service::ended
    pub async fn shutdown(&self, deadline: Duration) -> Result<()> {
        self.shared.router.begin_shutdown(deadline);
        self.ended().await
    }

    /// Like [`shutdown`](Service::shutdown), and also begins one in every other process of a distributed service.
    pub async fn shutdown_all(&self, deadline: Duration) -> Result<()> {
        self.shared.router.begin_remote_shutdown(deadline)?;
        self.shutdown(deadline).await
    }

    /// Waits until every rank of this process has ended. The error is the first failure of a rank that stayed failed.
    pub async fn ended(&self) -> Result<()> {
        self.shared.router.lifecycle.record_wait();
        self.shared.router.lifecycle.wait_for_outcome().await
    }
}

impl<Q: Clone, R: Send + 'static> Service<Q, R> {
    /// Gives `request` to every rank, waits until all have replied, and returns the reply of rank 0. If any rank fails
    /// or replies with an error, it returns the first cause.
    ///
    /// Every rank gets such requests in the same order, each with a [communicator](super::Call::comm) of its own, so
    /// any number may be in flight. Dropping the future cancels the request: every rank skips it if none has begun
    /// it, and otherwise every rank runs it.
    pub async fn call_all(&self, request: Q) -> Result<R> {
        self.call_first(request, Admission::Wait).await
    }

    /// Like [`call_all`](Service::call_all), but fails with [`Error::QueueFull`] instead of waiting for room.
    pub async fn try_call_all(&self, request: Q) -> Result<R> {
        self.call_first(request, Admission::Refuse).await
    }

    /// Like [`call_all`](Service::call_all), but returns every rank's reply, in rank order.
    pub async fn call_each(&self, request: Q) -> Result<Vec<R>> {
        let mut replies = Vec::with_capacity(self.size());
        replies.extend(self.call_group(request, self.size(), Admission::Wait).await?.into_iter().flatten());
        Ok(replies)
    }

    pub(super) async fn call_first(&self, request: Q, admission: Admission) -> Result<R> {
        let reply = self.call_group(request, 1, admission).await?.pop().flatten();
        reply.ok_or_else(|| Error::transport("the reply of rank 0 has no value"))
    }

    async fn call_group(&self, request: Q, reply_count: usize, admission: Admission) -> Result<Replies<R>> {
        let deadline = self.get_deadline();
        let call = pin!(async {
            let mut guard = CancelGuard::new(&self.shared.router);
            if !self.try_admit(&mut guard, None, admission)? {
                self.wait_for_room(None).await?;
            }
            let receiver = self.shared.router.submit_to_all(&mut guard, request, reply_count, deadline)?;
            wait_for_reply(receiver, &mut guard).await
        });
        self.observe(RequestKind::CallAll, deadline, call).await
    }
}

#[inline(always)]
fn wait_for_reply<T, Q, R>(
    mut receiver: oneshot::Receiver<Step<T>>,
    guard: &mut CancelGuard<'_, Q, R>,
) -> impl Future<Output = Step<T>> {
    let mut spinner = guard.history.map(|history| ReplySpinner::spin(&receiver, history));
    poll_fn(move |cx| {
        let Poll::Ready(reply) = Pin::new(&mut receiver).poll(cx) else {
            spinner.iter_mut().for_each(ReplySpinner::record_sleep);
            return Poll::Pending;
        };
        guard.would_be_lost = false;
        Poll::Ready(match reply {
            Ok(reply) => reply.inspect(|_| guard.disarm()),
            Err(_) => Err(Error::other("the service was stopped before it replied").into()),
        })
    })
}

impl<Q, R> Drop for Shared<Q, R> {
    fn drop(&mut self) {
        self.router.begin_shutdown(DEFAULT_SHUTDOWN_DEADLINE);
    }
}

impl<Q, R> Clone for Service<Q, R> {
    fn clone(&self) -> Self {
        Service { shared: self.shared.clone(), ..*self }
    }
}

impl<Q, R> std::fmt::Debug for Service<Q, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Service").field("size", &self.size()).finish_non_exhaustive()
    }
}
