//! Whether the driver is installed, and handles to its objects that any thread may use.

use std::sync::LazyLock;

use cudarc::driver::{DriverError, result, sys};

use crate::spin::SpinWait;

pub(crate) type DriverResult<T = ()> = Result<T, DriverError>;

pub(crate) const OUT_OF_MEMORY: DriverError = DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY);

/// Whether NVIDIA's driver library can be loaded. Unlike [`gpus`](crate::gpus), this does not start it.
pub fn is_driver_installed() -> bool {
    // SAFETY: this loads NVIDIA's driver library, whose initialisers have no preconditions.
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    *IS_INSTALLED
}

/// A GPU's primary context, which is never released.
#[derive(Clone, Copy)]
pub(crate) struct RawContext(pub(crate) sys::CUcontext);

/// A stream, which is never destroyed.
#[derive(Clone, Copy)]
pub(crate) struct RawStream(pub(crate) sys::CUstream);

/// A memory pool, which is never destroyed.
#[derive(Clone, Copy)]
pub(crate) struct RawPool(pub(crate) sys::CUmemoryPool);

/// A point in a stream's work.
pub(crate) struct Event {
    context: RawContext,
    handle: sys::CUevent,
}

macro_rules! thread_safe {
    ($($handle:ty),+) => {$(
        // SAFETY: the driver's handles belong to no thread.
        unsafe impl Send for $handle {}
        // SAFETY: the driver locks its objects itself.
        unsafe impl Sync for $handle {}
    )+};
}

thread_safe!(RawContext, RawStream, RawPool, Event);

/// Restores the context that its thread had, which may be another GPU's or the host program's.
pub(crate) struct ContextGuard(Option<sys::CUcontext>);

/// Identifies a GPU in every process, whichever GPUs each can see.
pub(crate) fn get_uuid(ordinal: usize) -> DriverResult<[u8; 16]> {
    Ok(bytemuck::cast(result::device::get_uuid(result::device::get(ordinal as i32)?)?.bytes))
}

impl RawContext {
    /// Makes the context current on this thread. If that fails, so does the next call, which reports it.
    pub(crate) fn enter(self) -> ContextGuard {
        let previous = result::ctx::get_current().ok().flatten().unwrap_or_default();
        // SAFETY: the context is never released.
        ContextGuard((previous != self.0 && unsafe { result::ctx::set_current(self.0) }.is_ok()).then_some(previous))
    }

    pub(crate) fn create_stream(self) -> DriverResult<RawStream> {
        let _current = self.enter();
        result::stream::create(result::stream::StreamKind::NonBlocking).map(RawStream)
    }

    pub(crate) fn create_event(self) -> DriverResult<Event> {
        let (_current, mut handle) = (self.enter(), std::ptr::null_mut());
        let flags =
            sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: `handle` is a live variable.
        unsafe { sys::cuEventCreate(&mut handle, flags) }.result()?;
        Ok(Event { context: self, handle })
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: it was this thread's context when the guard was made, or null for none.
            let _ = unsafe { result::ctx::set_current(previous) };
        }
    }
}

impl RawStream {
    /// Makes later work on this stream wait for `event`, which may be another GPU's.
    pub(crate) fn wait_for(self, event: &Event) -> DriverResult {
        // SAFETY: both handles are live.
        unsafe { sys::cuStreamWaitEvent(self.0, event.handle, 0) }.result()
    }
}

impl Event {
    /// Moves the event to the end of the work queued on `stream`, which is of the same context.
    pub(crate) fn record(&self, stream: RawStream) -> DriverResult {
        let _current = self.context.enter();
        // SAFETY: both handles are live.
        unsafe { result::event::record(self.handle, stream.0) }
    }

    /// The outcome of the work before the event, or `None` while that is running.
    pub(crate) fn query(&self) -> Option<DriverResult> {
        let _current = self.context.enter();
        // SAFETY: the handle is live.
        match unsafe { sys::cuEventQuery(self.handle) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => None,
            outcome => Some(outcome.result()),
        }
    }

    /// Waits for the work before the event: by polling at first, and then asleep.
    pub(crate) fn wait(&self) -> DriverResult {
        let (_current, spin) = (self.context.enter(), SpinWait::start());
        loop {
            if let Some(outcome) = self.query() {
                return outcome;
            }
            if !spin.pause() {
                // SAFETY: the handle is live.
                return unsafe { result::event::synchronize(self.handle) };
            }
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the handle is not used again. The driver keeps an event that a stream still waits for.
        let _ = unsafe { result::event::destroy(self.handle) };
    }
}
