//! Copies between pageable memory and the device through pinned chunks.
//!
//! A thread fills or drains one chunk while the GPU's copy engine works on another. One thread moves about a fifth of
//! what the bus can, so a long copy is shared among several.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::thread;

use cudarc::driver::result;

use crate::context::Context;
use crate::driver::RawStream;
use crate::error::{During, Error, Result};
use crate::staging_buffers::{CHUNK_BYTES, Chunk, Staging};
use crate::{actor, lock};

/// A thread takes as long to start as a tenth of this takes to copy.
const BYTES_PER_THREAD: usize = 4 << 20;

/// This many threads fill any host link, even from a file.
const THREAD_LIMIT: usize = 16;

/// How many more helper threads the process's copies may start.
static SPARE_THREADS: LazyLock<AtomicUsize> =
    LazyLock::new(|| (thread::available_parallelism().map_or(1, NonZero::get).min(THREAD_LIMIT) - 1).into());

/// Device memory, and the stream that orders the copies to or from it.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    context: &'static Context,
    stream: RawStream,
    address: u64,
    byte_count: usize,
    helper_limit: usize,
}

impl Transfer {
    /// # Safety
    ///
    /// `address` starts `byte_count` bytes of device memory, which stay allocated until `stream` has finished.
    pub(crate) unsafe fn new(context: &'static Context, stream: RawStream, address: u64, byte_count: usize) -> Self {
        Self { context, stream, address, byte_count, helper_limit: (byte_count / BYTES_PER_THREAD).saturating_sub(1) }
    }

    /// Keeps the copy on the calling thread, which then sees the chunks in order.
    pub(crate) fn in_order(self) -> Self {
        Self { helper_limit: 0, ..self }
    }

    /// The byte range of each chunk.
    fn get_ranges(self) -> impl Iterator<Item = Range<usize>> + Send {
        (0..self.byte_count).step_by(CHUNK_BYTES).map(move |start| start..self.byte_count.min(start + CHUNK_BYTES))
    }

    /// Queues the upload of each chunk, once `fill` has written it. `items` has one item for each chunk.
    pub(crate) fn upload<I, E: From<Error> + Send>(
        self,
        items: impl Iterator<Item = I> + Send,
        fill: impl Fn(I, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let check = |outcome: Result<(), _>| outcome.during(self.context.gpu.ordinal, "take a copy from the host");
        self.share_out(items, |Staging(chunks), next_item| {
            while let Some((range, item)) = next_item() {
                chunks.swap(0, 1);
                let Chunk { bytes, copied } = &mut chunks[0];
                check(copied.wait())?;
                let bytes = &mut bytes[..range.len()];
                fill(item, bytes)?;
                // SAFETY: the range is inside the device memory, and the event guards the chunk.
                check(unsafe { result::memcpy_htod_async(self.address + range.start as u64, bytes, self.stream.0) })?;
                check(copied.record(self.stream))?;
            }
            Ok(())
        })
    }

    /// Passes each chunk to `consume`, after the work already queued on the stream.
    pub(crate) fn download<I, E: From<Error> + Send>(
        self,
        items: impl Iterator<Item = I> + Send,
        consume: impl Fn(I, &[u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let check = |outcome: Result<(), _>| outcome.during(self.context.gpu.ordinal, "copy to the host");
        self.share_out(items, |Staging(chunks), next_item| {
            let mut arriving = None;
            loop {
                chunks.swap(0, 1);
                let ([spare, filled], requested) = (&mut *chunks, next_item());
                if let Some((range, _)) = &requested {
                    check(spare.copied.wait())?;
                    let (bytes, address) = (&mut spare.bytes[..range.len()], self.address + range.start as u64);
                    // SAFETY: the range is inside the device memory, and the event guards the chunk.
                    check(unsafe { result::memcpy_dtoh_async(bytes, address, self.stream.0) })?;
                    check(spare.copied.record(self.stream))?;
                }
                if let Some((range, item)) = std::mem::replace(&mut arriving, requested) {
                    check(filled.copied.wait())?;
                    consume(item, &filled.bytes[..range.len()])?;
                }
                if arriving.is_none() {
                    return Ok(());
                }
            }
        })
    }

    /// Runs `work` on this thread, and on as many others as the copy is worth. An error ends the items for all.
    fn share_out<I, E: From<Error> + Send>(
        self,
        items: impl Iterator<Item = I> + Send,
        work: impl Fn(&mut Staging, &dyn Fn() -> Option<(Range<usize>, I)>) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let items = Mutex::new(Some(self.get_ranges().zip(items)));
        let run = || {
            let _current = self.context.raw.enter();
            let mut lease = StagingLease::take(self.context)?;
            let staging = lease.staging.as_mut().expect("it is taken only by `drop`");
            work(staging, &|| lock(&items).as_mut()?.next()).inspect_err(|_| *lock(&items) = None)
        };
        let helpers = ThreadPermits::take(self.helper_limit);
        if helpers.0 == 0 {
            return run();
        }
        thread::scope(|scope| {
            let body = || {
                actor::reset_affinity();
                run()
            };
            // The other threads do the share of one that does not start.
            let spawn = |_| thread::Builder::new().name(actor::THREAD_NAME.into()).spawn_scoped(scope, body).ok();
            let threads: Vec<_> = (0..helpers.0).filter_map(spawn).collect();
            threads.into_iter().fold(run(), |outcome, thread| {
                outcome.and(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })
        })
    }
}

struct ThreadPermits(usize);

impl ThreadPermits {
    fn take(limit: usize) -> Self {
        Self(SPARE_THREADS.update(Relaxed, Relaxed, |spare| spare.saturating_sub(limit)).min(limit))
    }
}

impl Drop for ThreadPermits {
    fn drop(&mut self) {
        SPARE_THREADS.fetch_add(self.0, Relaxed);
    }
}

/// Returns a [`Staging`] to its context, also when a caller's closure panics.
struct StagingLease {
    context: &'static Context,
    staging: Option<Staging>,
}

impl StagingLease {
    fn take(context: &'static Context) -> Result<Self> {
        let idle = lock(&context.idle_staging).pop();
        let staging = if let Some(staging) = idle { staging } else { Staging::new(context.raw, context.gpu.ordinal)? };
        Ok(Self { context, staging: Some(staging) })
    }
}

impl Drop for StagingLease {
    fn drop(&mut self) {
        lock(&self.context.idle_staging).extend(self.staging.take());
    }
}
