//! Buffers as the payloads of messages and collectives.
//!
//! A payload travels by reference: itself between threads, and as a range of an IPC [`arena`] between processes. A
//! receiver that cannot use the reference gets the bytes through the host.

mod arena;
mod call;
mod collectives;
mod host_route;
mod import;
mod kernels;
mod payload;
mod point_to_point;

use std::sync::Arc;

pub use point_to_point::SendError;

use crate::context::Context;
use crate::device::Task;
use crate::error::{During, Result};
use crate::memory::Memory;
use crate::spin::SpinWait;
use crate::stream::Stream;

/// Runs a step that blocks, on a thread that is not a rank's.
fn spawn_step<T: Send + 'static>(
    context: &'static Context,
    work: impl FnOnce(&mut Stream) -> Result<T> + Send + 'static,
) -> Task<T> {
    Task::spawn(&context.message_actor, context, work)
}

/// Queues work from this thread, and leaves it running. [`wait_until_idle`] waits for it.
fn queue_work<T>(context: &'static Context, work: impl FnOnce(&mut Stream) -> Result<T>) -> Result<T> {
    Stream::scope(context, |stream| work(stream).and_then(|value| stream.detach().map(|()| value)))
}

/// Waits for the work that has been queued on `memory`, without blocking the thread.
async fn wait_until_idle(memory: &Arc<Memory>) -> Result<()> {
    let (context, spin) = (memory.context, SpinWait::start());
    let check = move |outcome: Result<(), _>| outcome.during(context.gpu.ordinal, "finish a message's work");
    for fence in memory.get_pending_fences() {
        loop {
            match fence.query() {
                Some(outcome) => break check(outcome)?,
                None if spin.pause() => futures_lite::future::yield_now().await,
                None => break spawn_step(context, move |_| check(fence.wait())).await?,
            }
        }
    }
    Ok(())
}
