//! A communicator in the shapes that other async code expects.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{Sink, Stream};
use rankwire_core::{Comm, Element, Error, Peer, Result, Source, Status, Tag};

use crate::observer::in_current_span;

/// Streams, sinks and heavy work for a [`Comm`].
pub trait Adapters {
    /// The matching messages. It ends when their senders have finished, or after an error.
    ///
    /// A message is taken only while the stream is being polled for it. Dropping the stream loses none.
    fn stream<T: Element>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> impl Stream<Item = Result<(Vec<T>, Status)>> + Send + Unpin + 'static;

    /// Sends each vector as [`Comm::send_vec`] does. It takes no more while one waits for the budget.
    fn sink<T: Element>(
        &self,
        to: impl Into<Peer>,
        tag: Tag,
    ) -> impl Sink<Vec<T>, Error = Error> + Send + Unpin + 'static;

    /// Runs `work` on a thread that no task shares, so that it holds up no other rank and none of the host's tasks.
    /// A panic in it is the caller's. It starts with the call, and runs to its end even if the future is dropped.
    fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = Result<T>> + Send + 'static;
}

impl Adapters for Comm {
    fn stream<T: Element>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> impl Stream<Item = Result<(Vec<T>, Status)>> + Send + Unpin + 'static {
        messages(self.clone(), from.into(), tag.into())
    }

    fn sink<T: Element>(
        &self,
        to: impl Into<Peer>,
        tag: Tag,
    ) -> impl Sink<Vec<T>, Error = Error> + Send + Unpin + 'static {
        Outlet { comm: self.clone(), to: to.into(), tag, sending: None }
    }

    fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = Result<T>> + Send + 'static {
        let ((done, result), work) = (tokio::sync::oneshot::channel(), in_current_span(work));
        self.endpoint()
            .settings()
            .clock
            .offload(Box::new(move || drop(done.send(catch_unwind(AssertUnwindSafe(work))))));
        async { Ok(result.await.map_err(|_| Error::Closed)?.unwrap_or_else(|panic| resume_unwind(panic))) }
    }
}

fn messages<T: Element>(
    comm: Comm,
    from: Source,
    tag: Option<Tag>,
) -> impl Stream<Item = Result<(Vec<T>, Status)>> + Send + Unpin {
    let next = move |comm: Option<Comm>| async move {
        let comm = comm?;
        match comm.recv_vec(from, tag).await {
            Ok((_, Status { source: Peer::Null, .. })) | Err(Error::RankFinished { .. } | Error::NoSenders) => None,
            Ok(message) => Some((Ok(message), Some(comm))),
            Err(error) => Some((Err(error), None)),
        }
    };
    Box::pin(futures::StreamExt::fuse(futures::stream::unfold(Some(comm), next)))
}

struct Outlet {
    comm: Comm,
    to: Peer,
    tag: Tag,
    sending: Option<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
}

impl Outlet {
    fn poll_sent(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let sent = ready!(self.sending.as_mut().map_or(Poll::Ready(Ok(())), |send| send.as_mut().poll(cx)));
        self.sending = None;
        Poll::Ready(sent)
    }
}

impl<T: Element> Sink<Vec<T>> for Outlet {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_sent(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, data: Vec<T>) -> Result<()> {
        let (comm, to, tag) = (self.comm.clone(), self.to, self.tag);
        self.sending = Some(Box::pin(async move { Ok(comm.send_vec(data, to, tag).await?) }));
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_sent(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_sent(cx)
    }
}
