//! A process's handle on its network transport.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_core::{Error, Rank, Result};

use crate::backend::Backend;
use crate::hub::Hub;
use crate::port::Port;
use crate::progress::Shared;
use crate::settings::Settings;

/// The longest pause between checks of the connections at the start.
const MAX_CONNECT_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The most by which the wait for connections is shorter than the start's timeout. The processes whose connections
/// work wait for that timeout, and must get the error of one whose connections do not.
const MAX_REPORT_MARGIN: Duration = Duration::from_secs(5);

/// A process's handle on its network transport. The transport lasts until all its [`Port`]s are closed or dropped.
pub struct Network<B: Backend> {
    shared: Arc<Shared<B>>,
}

impl<B: Backend> Network<B> {
    /// Starts the progress thread, and begins to connect. Returns a port for each local rank, which reaches the ranks of
    /// all other processes. Call [`Network::wait_for_connections`] before using them.
    pub fn start(backend: B, settings: Settings) -> Result<(Network<B>, Vec<Port<B>>)> {
        let ranks: Range<Rank> = settings.processes[settings.local_index].ranks.clone();
        let size = settings.processes.last().map_or(0, |last| last.ranks.end);
        let shared = Shared::start(Hub::new(backend, settings))?;
        let ports = ranks.map(|rank| Port::new(shared.clone(), rank, size)).collect();
        Ok((Network { shared }, ports))
    }

    /// Waits, for less than `start_timeout`, until the first links are established: to the next process with a lazy back
    /// end, and otherwise to all.
    pub fn wait_for_connections(&self, start_timeout: Duration) -> Result<()> {
        let (start, timeout) = (Instant::now(), start_timeout - MAX_REPORT_MARGIN.min(start_timeout / 4));
        loop {
            let expired_timeout = (start.elapsed() >= timeout).then_some(timeout);
            if self
                .shared
                .with_driver(|driver| driver.hub.check_connections(expired_timeout))
                .ok_or(Error::Closed)??
            {
                return Ok(());
            }
            std::thread::sleep(MAX_CONNECT_POLL_INTERVAL.min(start.elapsed() / 4));
        }
    }

    /// Runs `call` on the back end, unless this process has left the job.
    pub fn with_backend<T>(&self, call: impl FnOnce(&mut B) -> T) -> Option<T> {
        self.shared.with_driver(|driver| call(&mut driver.hub.backend))
    }

    /// Moves on to a newer `incarnation` of the process with this `index`. The ranks of the old one that had not ended
    /// are reported as failed, its connection is closed, and it is refused from then on. `set_address` then tells the
    /// back end where the new one is.
    ///
    /// Returns false, and does nothing, if `incarnation` is not newer or this process has left the job.
    pub fn replace_process(&self, index: usize, incarnation: u32, set_address: impl FnOnce(&mut B)) -> bool {
        self.shared.with_driver(|driver| driver.hub.replace_process(index, incarnation, set_address)).unwrap_or(false)
    }
}

impl<B: Backend> Port<B> {
    /// The process's handle on this transport.
    pub fn get_network(&self) -> Network<B> {
        Network { shared: self.shared.clone() }
    }
}
