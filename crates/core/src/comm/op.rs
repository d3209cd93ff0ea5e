//! The one wrapper that gives every operation its async, blocking, timeout and started forms.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::Comm;
use crate::progress::{Marker, block_on, request_yield};
use crate::{Endpoint, Error};

/// A rank yields to its executor after this many operations, even if none had to wait.
const OPERATIONS_PER_YIELD: u32 = 512;
/// Copying this many bytes takes about as long as a short operation.
const BYTES_PER_OPERATION: usize = 4 << 10;

impl Comm {
    /// Counts a copy of `len` bytes towards the next yield, if a host's tasks wait for this rank's thread.
    pub(super) fn charge_copy(&self, len: usize) {
        let shared = &self.endpoint.0;
        if shared.settings.spin.is_on_host() {
            let count = (len / BYTES_PER_OPERATION).min(OPERATIONS_PER_YIELD as usize) as u32;
            shared.completed_count.store(shared.completed_count.load(Relaxed).saturating_add(count), Relaxed);
        }
    }
}

pin_project_lite::pin_project! {
    /// An operation that has taken its place in the order. Await it, or [`wait`](Op::wait) for it on a plain thread.
    ///
    /// Until then it advances whenever its rank waits in another call, unless it is a long collective on borrowed data.
    ///
    /// Dropping it cancels it: a receive puts its message back, a send arrives whole or not at all, and a collective
    /// poisons its communicator or fails its id.
    #[must_use = "dropping an operation cancels it; await it or call `wait`"]
    pub struct Op<'a, F> {
        endpoint: &'a Endpoint,
        #[pin]
        future: F,
    }
}

impl<'a, F: Future> Op<'a, F> {
    /// Makes an operation of a future that uses `comm`.
    #[doc(hidden)]
    #[inline]
    pub fn new(comm: &'a Comm, future: F) -> Self {
        Op { endpoint: comm.endpoint(), future }
    }

    /// Blocks this thread until the operation completes. Not for async code, whose thread other tasks may share.
    #[inline]
    pub fn wait(self) -> F::Output {
        assert!(!self.endpoint.settings().clock.is_virtual(), "a simulated rank cannot block in `wait`; use `await`");
        block_on(self.endpoint.drive(self.future))
    }

    /// Cancels the operation with [`Error::Timeout`] once it has waited for `limit`. A send that times out is never
    /// delivered.
    pub fn timeout<T, E>(self, limit: Duration) -> Op<'a, impl Future<Output = Result<T, E>>>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let Op { endpoint, future } = self;
        let limited = async move {
            let (mut future, mut timer) = (pin!(future), None);
            poll_fn(|cx| {
                if let Poll::Ready(result) = future.as_mut().poll(cx) {
                    return Poll::Ready(result);
                }
                ready!(timer.get_or_insert_with(|| endpoint.settings().clock.sleep(limit)).as_mut().poll(cx));
                // A send may have been granted since that poll. In this one it succeeds or is cancelled, atomically.
                match future.as_mut().poll(&mut Context::from_waker(Marker::Timeout.get_waker())) {
                    Poll::Pending => Poll::Ready(Err(Error::Timeout.into())),
                    completed => completed,
                }
            })
            .await
        };
        Op { endpoint, future: limited }
    }

    /// Lets the operation advance also while its rank computes, on other threads. A long collective on borrowed data
    /// still advances only while its request is tested or waited for.
    pub fn start(self) -> Request<'a, F> {
        self.endpoint.0.lock().tasks.request_count += 1;
        let mut request = Request { endpoint: self.endpoint, future: Box::pin(self.future), output: None };
        request.test();
        request
    }
}

impl<F: Future> Future for Op<'_, F> {
    type Output = F::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // Loads and stores, not locked adds: losing a count to another thread does no harm.
        let completed_count = &self.endpoint.0.completed_count;
        if completed_count.load(Relaxed) >= OPERATIONS_PER_YIELD && !Marker::is_any(cx.waker()) {
            completed_count.store(0, Relaxed);
            request_yield(&self.endpoint.0, cx.waker());
            return Poll::Pending;
        }
        // Only completions count. A yield in the middle of a wait would start the driver's spin afresh.
        let poll = self.project().future.poll(cx);
        if poll.is_ready() {
            completed_count.store(completed_count.load(Relaxed).saturating_add(1), Relaxed);
        }
        poll
    }
}

/// An operation that advances while its rank computes (`MPI_Request`). See [`Op::start`].
///
/// Await it, or [`wait`](Request::wait) for it on a plain thread. Dropping it cancels the operation.
#[must_use = "dropping a request cancels it; await it or call `wait`"]
pub struct Request<'a, F: Future> {
    endpoint: &'a Endpoint,
    future: Pin<Box<F>>,
    output: Option<F::Output>,
}

impl<'a, F: Future> Request<'a, F> {
    /// Advances the operation without waiting, and returns whether it has completed (`MPI_Test`). Awaiting a completed
    /// request gives its result at once.
    pub fn test(&mut self) -> bool {
        if self.output.is_none() {
            match self.future.as_mut().poll(&mut Context::from_waker(Marker::Start.get_waker())) {
                Poll::Ready(output) => self.output = Some(output),
                Poll::Pending => {
                    self.endpoint.advance_started();
                    self.endpoint.prepare_to_compute();
                }
            }
        }
        self.output.is_some()
    }

    /// See [`Op::wait`].
    pub fn wait(self) -> F::Output {
        Op { endpoint: self.endpoint, future: self }.wait()
    }

    /// See [`Op::timeout`]. The time counts from the first wait for the result.
    pub fn timeout<T, E>(self, limit: Duration) -> Op<'a, impl Future<Output = Result<T, E>>>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        Op { endpoint: self.endpoint, future: self }.timeout(limit)
    }
}

impl<F: Future> Drop for Request<'_, F> {
    fn drop(&mut self) {
        self.endpoint.0.lock().tasks.request_count -= 1;
    }
}

/// The output is never pinned.
impl<F: Future> Unpin for Request<'_, F> {}

impl<F: Future> Future for Request<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.output.take().map_or_else(|| self.future.as_mut().poll(cx), Poll::Ready)
    }
}
