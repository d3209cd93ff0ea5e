//! What a world tells `tracing`: a span for each rank, and a warning of each long wait.

use std::time::Duration;

use rankwire_core::{Endpoint, Rank, Result};
use tracing::instrument::WithSubscriber;
use tracing::{Dispatch, Instrument, Span, dispatcher};

use crate::rank::RankFuture;
use crate::timeline::Timeline;
use crate::{Config, Monitor};

/// The ranks are looked at no more often than this, however short a wait counts as long.
const SHORTEST_TICK: Duration = Duration::from_millis(1);

pub(crate) struct Observer {
    monitor: Monitor,
    long_wait: Duration,
    timeline: Option<Timeline>,
}

impl Observer {
    /// `part` is this process's first rank, if there are other processes.
    pub fn new(config: &Config, monitor: Monitor, part: Option<Rank>) -> Result<Observer> {
        let timeline = config.trace.as_deref().map(|path| Timeline::join(path, part)).transpose()?;
        Ok(Observer { monitor, long_wait: config.long_wait, timeline })
    }

    pub fn get_endpoints(&self) -> Vec<Endpoint> {
        self.monitor.endpoints()
    }

    pub fn is_recording(&self) -> bool {
        self.timeline.is_some()
    }

    /// Completes the timeline. This blocks.
    pub fn finish(self) -> Result<()> {
        self.timeline.map_or(Ok(()), Timeline::leave)
    }

    fn dispatch(&self) -> Option<&Dispatch> {
        self.timeline.as_ref().map(Timeline::dispatch)
    }

    /// Puts each rank in its span. With tracing off they are left as they are.
    pub fn observe(&self, futures: Vec<RankFuture>) -> impl Iterator<Item = RankFuture> {
        self.monitor.endpoints().into_iter().zip(futures).map(|(endpoint, future)| {
            let rank = endpoint.world().rank();
            let span = within(self.dispatch(), || tracing::info_span!(parent: None, "rank", rank));
            match self.dispatch() {
                Some(dispatch) => Box::pin(future.instrument(span).with_subscriber(dispatch.clone())),
                None if span.is_disabled() => future,
                None => Box::pin(future.instrument(span)),
            }
        })
    }

    /// Warns of long waits, for ever. Operations read no clock: those that outlast three looks have waited for two ticks.
    pub async fn watch<T>(&self) -> T {
        if self.long_wait.is_zero() {
            return std::future::pending().await;
        }
        let (tick, limit) = ((self.long_wait / 2).max(SHORTEST_TICK), humantime::format_duration(self.long_wait));
        loop {
            tokio::time::sleep(tick).await;
            let mut has_long_wait = false;
            for endpoint in self.monitor.endpoints() {
                let rank = endpoint.world().rank();
                for wait in endpoint.long_waits() {
                    has_long_wait = true;
                    within(self.dispatch(), || tracing::warn!(rank, "rank {rank} has waited over {limit} {wait}"));
                }
                tokio::task::coop::consume_budget().await;
            }
            if has_long_wait && let cycle @ [first, ..] = &self.monitor.snapshot().cycle()[..] {
                let chain: String = cycle.iter().map(|rank| format!("{rank} -> ")).collect();
                within(self.dispatch(), || tracing::warn!("ranks wait for each other in a cycle: {chain}{first}"));
            }
        }
    }
}

fn within<T>(dispatch: Option<&Dispatch>, work: impl FnOnce() -> T) -> T {
    match dispatch {
        Some(dispatch) => dispatcher::with_default(dispatch, work),
        None => work(),
    }
}

/// Has `work` run in the current span, on whichever thread.
pub(crate) fn in_current_span<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let span = Span::current();
    move || within(Span::with_subscriber(&span, |(_, dispatch)| dispatch.clone()).as_ref(), || span.in_scope(work))
}
