//! A view of a world's ranks from outside.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rankwire_core::{Endpoint, Snapshot, Statistics};

/// Looks at this process's ranks from any thread, without their help. It shows none until the world has started.
#[derive(Clone, Default)]
pub struct Monitor(Arc<Mutex<Vec<Endpoint>>>);

impl Monitor {
    /// What each running rank is waiting for.
    pub fn snapshot(&self) -> Snapshot {
        let running = self.endpoints().into_iter().filter(|endpoint| !endpoint.is_closed());
        Snapshot { ranks: running.map(|endpoint| (endpoint.world().rank(), endpoint.waits())).collect() }
    }

    /// Each rank's statistics, in rank order. They stay readable after the world has ended.
    pub fn statistics(&self) -> Vec<Statistics> {
        self.endpoints().iter().map(|endpoint| endpoint.world().statistics()).collect()
    }

    pub(crate) fn endpoints(&self) -> Vec<Endpoint> {
        self.lock().clone()
    }

    pub(crate) fn attach(&self, endpoints: &[Endpoint]) {
        *self.lock() = endpoints.to_vec();
    }

    /// Only a world of threads restarts ranks, so a rank is its own place in the list.
    pub(crate) fn replace(&self, endpoint: &Endpoint) {
        let _old = std::mem::replace(&mut self.lock()[endpoint.world().rank()], endpoint.clone());
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Endpoint>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
