use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{self, Poll};

use bytemuck::Pod;
use rankwire_core::life::panic_message;
use rankwire_core::{Comm, Op};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{OnceCell, oneshot};

use crate::actor::{self, Actor};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::pinned::PinnedBuffer;
use crate::probe::{Gpu, gpus};
use crate::spin::SpinWait;
use crate::stream::Stream;

/// A handle to one GPU's actor. All handles to a GPU in a process share the same actor.
#[derive(Clone, Copy)]
pub struct Device {
    pub(crate) context: &'static Context,
}

/// Each GPU, and its context once that has been started.
type Slot = (Gpu, OnceCell<&'static Context>);

async fn get_slots() -> Result<&'static [Slot]> {
    static SLOTS: OnceCell<Vec<Slot>> = OnceCell::const_new();
    let probe = || async { Ok(run_on_new_thread(gpus).await?.into_iter().map(|gpu| (gpu, OnceCell::new())).collect()) };
    SLOTS.get_or_try_init(probe).await.map(Vec::as_slice)
}

async fn run_on_new_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    actor::spawn_thread(move || drop(sender.send(work())))?;
    receiver.await.map_err(actor::not_running)?
}

impl Device {
    /// The GPU with this ordinal. The first call for it starts its actor.
    ///
    /// # Errors
    ///
    /// Those of [`gpus`], [`Error::NoSuchGpu`], or the driver's if the GPU does not start.
    pub async fn open(ordinal: usize) -> Result<Self> {
        let slots = get_slots().await?;
        let (gpu, context) = slots.get(ordinal).ok_or(Error::NoSuchGpu { ordinal, count: slots.len() })?;
        let start = || run_on_new_thread(|| Context::start(gpu.clone()));
        Ok(Self { context: context.get_or_try_init(start).await? })
    }

    /// The GPU for this rank: the job's ranks on a machine take its GPUs in turn, whatever `comm` numbers them.
    pub fn for_comm(comm: &Comm) -> Op<'_, impl Future<Output = Result<Self>> + Send + use<>> {
        let endpoint = comm.endpoint();
        Op::new(comm, Self::for_rank(endpoint.settings().topology.get_rank_index_on_host(endpoint.world().rank())))
    }

    /// The GPU for the rank with this index on its machine: consecutive indexes take the machine's GPUs in turn.
    pub async fn for_rank(rank: usize) -> Result<Self> {
        Self::open(rank % get_slots().await?.len()).await
    }

    /// What GPU this is.
    pub fn gpu(&self) -> &Gpu {
        &self.context.gpu
    }

    /// Hands `work` to the actor, at once. The task ends when `work` has returned and the GPU has done all it queued.
    ///
    /// Up to eight tasks run at a time, each on its own stream, so one's copies overlap another's kernels. Others wait
    /// their turn, so a task must not wait for another. To order two tasks, await the first. An error or a panic
    /// fails only this task, except that CUDA refuses all later work once a kernel has faulted.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce(&mut Stream) -> Result<T> + Send + 'static) -> Task<T> {
        Task::spawn(&self.context.actor, self.context, work)
    }

    /// Allocates `len` zero elements of pinned host memory, as a task. See [`Stream::allocate_pinned`].
    pub fn allocate_pinned<T: Pod + Send>(&self, len: usize) -> Task<PinnedBuffer<T>> {
        self.run(move |stream| stream.allocate_pinned(len))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(self.gpu()).finish()
    }
}

/// The result of [`Device::run`], to be awaited on any executor. If it is dropped the task still runs.
#[derive(Debug)]
#[must_use = "a task's error is lost unless it is awaited"]
pub struct Task<T> {
    receiver: oneshot::Receiver<Result<T>>,
    spin: SpinWait,
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn(
        actor: &'static Actor,
        context: &'static Context,
        work: impl FnOnce(&mut Stream) -> Result<T> + Send + 'static,
    ) -> Self {
        let ((sender, mut receiver), ordinal) = (oneshot::channel(), context.gpu.ordinal);
        let submitted = actor.submit(Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(|| Stream::scope(context, work)))
                .unwrap_or_else(|panic| Err(Error::Panicked { ordinal, message: panic_message(&*panic).to_owned() }));
            // The result of a dropped task is dropped here, and its destructor must not end the thread.
            Box::new(move || drop(catch_unwind(AssertUnwindSafe(|| drop(sender.send(result))))))
        }));
        if let Err(error) = submitted {
            let sender;
            (sender, receiver) = oneshot::channel();
            drop(sender.send(Err(error)));
        }
        Self { receiver, spin: SpinWait::start() }
    }
}

impl<T> Task<T> {
    /// Blocks this thread until the task ends. Not for async code, nor for another task.
    pub fn wait(self) -> Result<T> {
        futures_lite::future::block_on(self)
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        match self.receiver.try_recv() {
            Ok(result) => Poll::Ready(result),
            Err(closed @ TryRecvError::Closed) => Poll::Ready(Err(actor::not_running(closed))),
            // A short task ends sooner than a sleeping executor would wake. Its other tasks run between the polls.
            Err(TryRecvError::Empty) if self.spin.pause() => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Err(_) => Pin::new(&mut self.receiver).poll(context).map(|reply| reply.map_err(actor::not_running)?),
        }
    }
}
