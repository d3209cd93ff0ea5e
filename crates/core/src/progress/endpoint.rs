//! What a runtime holds of a rank.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use super::driver::Drive;
use super::poll_owner::is_polled_by_driver;
use super::shared::Shared;
use crate::transport::{Communicator, Fate};
use crate::{Rank, RequestSource, Settings, Wait};

/// One rank's connection to the world. A runtime makes it, hands [`Endpoint::world`] to the rank's body, and closes it.
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Shared>);

impl Endpoint {
    /// Starts a rank on its end of a transport.
    pub fn new(transport: Box<dyn Communicator>, settings: Settings) -> Endpoint {
        let shared = Arc::new(Shared::new(transport, settings));
        if let Some(transport) = &mut shared.lock().transport {
            transport.start(Waker::from(shared.clone()));
        }
        Endpoint(shared)
    }

    /// The settings that it was made with.
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Runs `future`, and the rank's started operations beside it. Whenever it waits for this rank's messages, the
    /// transport is polled for a short while.
    pub fn drive<F: Future>(&self, future: F) -> impl Future<Output = F::Output> {
        Drive::new(&self.0, future)
    }

    /// Has the rank's driver watch `source` while it spins. Only the first call has an effect.
    pub fn set_request_source(&self, source: Arc<dyn RequestSource>) {
        self.0.request_source.get_or_init(|| source);
        self.0.lock().protocol.is_in_service = true;
    }

    /// Whether a future that waits for the [`RequestSource`] will be polled again without a call of `waker`.
    #[inline]
    pub fn is_polled_by_driver(&self, waker: &Waker) -> bool {
        is_polled_by_driver(&self.0, waker)
    }

    /// Advances the started operations as far as they go without waiting.
    #[inline]
    pub(crate) fn advance_started(&self) {
        let mut engine = self.0.lock();
        if !engine.tasks.is_empty() || engine.protocol.has_rendezvous_sends() {
            engine.drain();
            engine.adopt_idle_tasks();
            drop(engine);
            if self.0.has_ready_tasks.load(Relaxed) {
                self.0.poll_ready_tasks();
            }
        }
    }

    /// Has arrivals handled at once by other threads, since this rank is about to compute.
    pub(crate) fn prepare_to_compute(&self) {
        let mut engine = self.0.lock();
        engine.is_driver_awake = false;
        engine.arm();
    }

    /// See [`Communicator::open_wakeup_descriptors`].
    pub fn open_wakeup_descriptors(&self) -> Vec<OwnedFd> {
        self.0.lock().transport.as_mut().map(|transport| transport.open_wakeup_descriptors()).unwrap_or_default()
    }

    /// See [`Communicator::set_descriptor_watched`].
    pub fn set_descriptor_watched(&self, is_watched: bool) {
        self.0.lock().transport.iter_mut().for_each(|transport| transport.set_descriptor_watched(is_watched));
    }

    /// Does what the transport's alarm does: handles what has arrived, and wakes the operations concerned.
    pub fn trigger_alarm(&self) {
        self.0.lock().transport.iter_mut().for_each(|transport| transport.acknowledge_wakeup());
        self.0.wake_by_ref();
    }

    /// The failed world ranks that the program has acknowledged.
    pub fn acknowledged_failures(&self) -> Vec<Rank> {
        self.0.lock().protocol.membership.failures.iter().filter(|it| it.is_acknowledged).map(|it| it.rank).collect()
    }

    /// The rank's operations that have not completed.
    pub fn waits(&self) -> Vec<Wait> {
        self.0.lock().protocol.list_waits()
    }

    /// The operations that began to wait between the third-last and the second-last call of this.
    pub fn long_waits(&self) -> Vec<Wait> {
        self.0.lock().protocol.list_long_waits()
    }

    /// Whether the rank has ended.
    pub fn is_closed(&self) -> bool {
        self.0.lock().transport.is_none()
    }

    /// Handles everything that has arrived, where an operation handles only a bounded amount.
    pub fn catch_up(&self) {
        loop {
            let mut engine = self.0.lock();
            if !engine.transport.as_mut().is_some_and(|transport| transport.ready()) {
                return;
            }
            engine.drain();
        }
    }

    /// Adds a spill to the rank's statistics.
    pub fn count_spill(&self, bytes: u64) {
        let statistics = &mut self.0.lock().protocol.statistics;
        (statistics.spills, statistics.spilled_bytes) = (statistics.spills + 1, statistics.spilled_bytes + bytes);
    }

    /// Ends the rank: delivers what it sent, and tells its peers. Later calls on its communicators fail.
    pub fn close(&self, fate: &Fate) {
        self.flush_exports();
        let transport = self.0.lock().close();
        self.0.stop_timers();
        if let Some(transport) = transport {
            transport.close(fate);
        }
    }
}
