//! Makes operations of collective calls: those that borrow their data, and those that own it and so advance unpolled.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::Comm;
use super::exchange::{Call, Exchange};
use super::op::Op;
use super::probe::Probe;
use crate::progress::{Task, TaskHandle};
use crate::protocol::{Accept, Key};
use crate::transport::Class;
use crate::{Error, Result, Step};

/// An [`Exchange`] that holds its communicator, for a future that borrows nothing.
pub struct OwnedExchange {
    /// `None` once it has been released.
    comm: Option<Comm>,
    call: Call,
}

impl OwnedExchange {
    /// The exchange. Call it once.
    #[inline(always)]
    pub fn resume(&mut self) -> Exchange<'_> {
        Exchange { comm: self.comm.as_ref().expect("the communicator is held"), call: self.call.take() }
    }

    /// Gives the communicator back, for the next call to use without counting a reference.
    #[inline(always)]
    pub fn release(mut self) -> Option<Comm> {
        self.comm.take()
    }
}

impl Drop for OwnedExchange {
    #[inline(always)]
    fn drop(&mut self) {
        if self.comm.is_some() {
            drop(self.resume());
        }
    }
}

struct CollectiveTask<F, T> {
    future: Pin<Box<Option<F>>>,
    output: Option<Step<T>>,
    comm: Option<Comm>,
}

impl<F, T> Task for CollectiveTask<F, T>
where
    F: Future<Output = (Step<T>, Option<Comm>)> + Send + 'static,
    T: Send + 'static,
{
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(future) = self.future.as_mut().as_pin_mut() {
            let (output, comm) = ready!(future.poll(cx));
            (self.output, self.comm) = (Some(output), comm);
            self.future.set(None);
        }
        Poll::Ready(())
    }
}

struct StartedCollective<'a, F, T>(Step<TaskHandle<'a>>, PhantomData<fn() -> (F, T)>);

impl<F, T> Future for StartedCollective<'_, F, T>
where
    CollectiveTask<F, T>: Task,
{
    type Output = Step<T>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Step<T>> {
        match &mut self.0 {
            Ok(handle) => handle.poll(cx, |task: &mut CollectiveTask<F, T>| task.output.take().expect("it has ended")),
            Err(error) => Poll::Ready(Err(error.clone())),
        }
    }
}

impl<'a> Exchange<'a> {
    /// Runs a call that owns its data in the table of started operations, where it advances whenever its rank waits.
    ///
    /// The future that `create_future` makes finishes the exchange, and then [releases](OwnedExchange::release) it.
    #[inline(always)]
    pub fn start<F, T>(
        begun: Step<Exchange<'a>>,
        create_future: impl FnOnce(OwnedExchange) -> F,
    ) -> impl Future<Output = Step<T>> + Send + Unpin + 'a
    where
        F: Future<Output = (Step<T>, Option<Comm>)> + Send + 'static,
        T: Send + 'static,
    {
        let handle = match begun {
            Ok(mut exchange) => {
                let comm = exchange.comm;
                let spare = comm.lock().tasks.take_spare::<CollectiveTask<F, T>>();
                let mut task = spare
                    .unwrap_or_else(|| Box::new(CollectiveTask { future: Box::pin(None), output: None, comm: None }));
                let held = task.comm.take().filter(|held| Arc::ptr_eq(&held.context, &comm.context));
                let held = held.unwrap_or_else(|| Comm::new(comm.endpoint.clone(), comm.context.clone()));
                let owned = OwnedExchange { comm: Some(held), call: exchange.call.take() };
                let mut slot = task.future.as_mut();
                // With no old future to drop first, the new one is written in place, and not copied whole.
                assert!(slot.is_none(), "a spare task has ended");
                slot.set(Some(create_future(owned)));
                Ok(TaskHandle::insert(&mut comm.lock(), task))
            }
            Err(error) => Err(error),
        };
        StartedCollective::<F, T>(handle, PhantomData)
    }
}

pin_project_lite::pin_project! {
    /// Unboxes a future's error in the caller's own code, where a success need not pass through memory.
    struct CollectiveCall<'a, F> {
        #[pin]
        future: F,
        comm: &'a Comm,
        // After a mismatch: a probe that no message matches, which ends with the communicator's poison.
        explanation: Option<Box<Probe<'a>>>,
    }
}

impl<T, F: Future<Output = Step<T>>> Future for CollectiveCall<'_, F> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let this = self.project();
        let mut error = None;
        if this.explanation.is_none() {
            match ready!(this.future.poll(cx)) {
                Ok(value) => return Poll::Ready(Ok(value)),
                Err(boxed) => error = Some(boxed),
            }
        }
        poll_explanation(this.comm, error, this.explanation, cx).map(|error| Err(*error))
    }
}

#[cold]
#[inline(never)]
fn poll_explanation<'a>(
    comm: &'a Comm,
    error: Option<Box<Error>>,
    explanation: &mut Option<Box<Probe<'a>>>,
    cx: &Context<'_>,
) -> Poll<Box<Error>> {
    let (context, source) = (comm.context.get_epoch_id(), comm.world_rank());
    match error.map(|error| (error.is_unexplained_mismatch(), *error)) {
        Some((false, error)) => return Poll::Ready(error.into()),
        Some((true, Error::Mismatch { first, second, .. }))
            if context != comm.context.id && !comm.lock().protocol.is_mismatch_known(context) =>
        {
            return Poll::Ready(
                Error::Mismatch { first, second, detail: "a collective before a restart".into() }.into(),
            );
        }
        _ => {}
    }
    let probe = explanation.get_or_insert_with(|| {
        let pattern = Key { context, generation: u32::MAX, class: Class::INTERNAL, source, tag: 0 };
        Box::new(Probe::post(comm, Ok(Some(pattern)), Accept::Nothing))
    });
    let ended = ready!(probe.advance(Some(cx.waker())));
    Poll::Ready(ended.expect_err("no point-to-point message has that generation").into())
}

impl Comm {
    /// Makes an operation of a future that finishes an [`Exchange`] on this communicator.
    #[doc(hidden)]
    #[inline(always)]
    pub fn create_collective<T, F: Future<Output = Step<T>>>(
        &self,
        future: F,
    ) -> Op<'_, impl Future<Output = Result<T>>> {
        Op::new(self, CollectiveCall { future, comm: self, explanation: None })
    }
}
