//! Marks the end of a run of work on one stream, for other streams and for the host to wait on.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::driver::{DriverResult, Event, RawContext, RawStream};

/// A fence is *open* while its stream may queue more work before it, and then *recorded* or *complete*.
pub(crate) struct Fence {
    context: RawContext,
    stream: RawStream,
    event: OnceLock<Event>,
    is_complete: AtomicBool,
}

impl Fence {
    pub(crate) fn open(context: RawContext, stream: RawStream) -> Self {
        Self { context, stream, event: OnceLock::new(), is_complete: false.into() }
    }

    /// Fixes the fence at the present end of its stream.
    pub(crate) fn record(&self) -> DriverResult {
        self.create_event().map(|event| drop(self.event.set(event)))
    }

    /// Notes that the host has seen the work end.
    pub(crate) fn mark_complete(&self) {
        self.is_complete.store(true, Ordering::Release);
    }

    /// Whether the work is known to have succeeded or been waited for.
    pub(crate) fn is_complete(&self) -> bool {
        self.query() == Some(Ok(()))
    }

    /// The outcome of the work, or `None` if it has not ended or the fence is open.
    pub(crate) fn query(&self) -> Option<DriverResult> {
        if self.is_complete.load(Ordering::Acquire) {
            return Some(Ok(()));
        }
        Some(self.event.get()?.query()?.inspect(|()| self.mark_complete()))
    }

    /// Blocks until the work queued so far has ended.
    pub(crate) fn wait(&self) -> DriverResult {
        self.with_event(Event::wait)
    }

    /// Makes later work on `stream` wait for the work queued so far.
    pub(crate) fn order_before(&self, stream: RawStream) -> DriverResult {
        self.with_event(|event| stream.wait_for(event))
    }

    fn with_event(&self, action: impl FnOnce(&Event) -> DriverResult) -> DriverResult {
        match self.event.get() {
            _ if self.is_complete.load(Ordering::Acquire) => Ok(()),
            Some(event) => action(event),
            None => action(&self.create_event()?),
        }
    }

    fn create_event(&self) -> DriverResult<Event> {
        let event = self.context.create_event()?;
        event.record(self.stream).map(|()| event)
    }
}
