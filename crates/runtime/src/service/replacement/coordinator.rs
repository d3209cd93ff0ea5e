//! The thread that connects the job anew when a process has been lost. It sleeps until then.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::{Receiver, channel};
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwire_cluster::{Reconnection, RootJob};
use rankwire_core::transport::{Communicator, Fate};
use rankwire_core::{Error, Rank, Result};
use tokio::sync::oneshot;

use super::handover::{Event, Handover};
use super::switching_end::SwitchingEnd;
use crate::membership::Membership;
use crate::service::lifecycle::Lifecycle;

/// The least time between the starts of two attempts, so that one which fails at once does not spin.
const MIN_ATTEMPT_INTERVAL: Duration = Duration::from_millis(250);

pub(in crate::service) struct Coordinator {
    job: RootJob,
    /// One for each rank of this process, in order.
    pub handovers: Vec<Arc<Handover>>,
    events: Receiver<Event>,
}

impl Coordinator {
    /// Wraps the ends of `membership`, if its job can replace processes.
    pub fn attach(membership: &mut Membership) -> Option<Coordinator> {
        let (job, (sender, events)) = (membership.job.take()?, channel());
        let create_handover = |_| {
            let restart_counts = job.list_restart_counts().into_iter().collect();
            Arc::new(Handover::new(restart_counts, job.get_start_timeout(), sender.clone()))
        };
        let handovers: Vec<_> = (0..membership.ends.len()).map(create_handover).collect();
        let ends = std::mem::take(&mut membership.ends).into_iter().zip(&handovers);
        membership.ends = ends.map(|(end, handover)| Box::new(SwitchingEnd::new(end, handover.clone())) as _).collect();
        Some(Coordinator { job, handovers, events })
    }

    /// The receiver gets an error if the others have given up this process.
    pub fn start(mut self, lifecycle: Arc<Lifecycle>) -> Result<oneshot::Receiver<Error>> {
        let (sender, receiver) = oneshot::channel();
        let run = move || self.run(&lifecycle).err().into_iter().zip([sender]).for_each(|(it, to)| drop(to.send(it)));
        std::thread::Builder::new().name("rankwire-rejoin".into()).spawn(run)?;
        Ok(receiver)
    }

    /// Runs until every local rank has ended.
    fn run(&mut self, lifecycle: &Lifecycle) -> Result<()> {
        while self.handovers.iter().any(|handover| handover.lock().fate.is_none()) {
            let is_due = !lifecycle.is_shutting_down()
                && self.handovers.iter().all(|handover| is_settled(handover))
                && !self.job.list_lost_processes(&list_failed_ranks(&self.handovers)).is_empty();
            let first_event = if is_due { None } else { self.events.recv().ok() };
            first_event.into_iter().chain(self.events.try_iter()).for_each(handle_event);
            if is_due {
                self.try_reconnect(lifecycle)?;
            }
        }
        self.events.try_iter().for_each(handle_event);
        Ok(())
    }

    /// The error is one that no further attempt could mend.
    fn try_reconnect(&mut self, lifecycle: &Lifecycle) -> Result<()> {
        let (start, handovers) = (Instant::now(), &self.handovers);
        let check_not_behind = || match handovers.iter().any(|handover| handover.lock().is_behind) {
            true => Err(Error::transport("the service has replaced a process without this one; start this one again")),
            false => Ok(()),
        };
        let check_failures = || {
            let has_ended = handovers.iter().all(|handover| handover.lock().fate.is_some());
            if has_ended || lifecycle.is_shutting_down() {
                return Err(Error::ShuttingDown);
            }
            check_not_behind().map(|()| list_failed_ranks(handovers))
        };
        match self.job.reconnect(&check_failures) {
            Ok(Reconnection::Connected { ends, replaced_ranks }) => {
                tracing::info!(ranks = ?replaced_ranks, "restarted processes have rejoined the service");
                let ended: Vec<_> =
                    handovers.iter().zip(ends).filter_map(|(it, end)| deliver_end(it, end, &replaced_ranks)).collect();
                ended.into_iter().for_each(|(end, fate)| end.close(&fate));
            }
            Ok(Reconnection::Excluded(error)) => return Err(error),
            Err(error) => {
                check_not_behind()?;
                if check_failures().is_ok() {
                    tracing::warn!(%error, "a lost process has not been replaced yet");
                }
                std::thread::sleep(MIN_ATTEMPT_INTERVAL.saturating_sub(start.elapsed()));
            }
        }
        Ok(())
    }
}

fn handle_event(event: Event) {
    match event {
        Event::StateChanged => {}
        Event::Wake(wakes) => wakes.into_iter().for_each(Waker::wake),
        Event::Close(end) => end.close(&Fate::Finished),
    }
}

/// Whether a rank has completed the last replacement, or has ended.
fn is_settled(handover: &Handover) -> bool {
    let state = handover.lock();
    state.replaced_ranks.is_empty() || state.fate.is_some()
}

/// The peers whose failure every running rank's gateway has dealt with.
fn list_failed_ranks(handovers: &[Arc<Handover>]) -> BTreeSet<Rank> {
    let states = handovers.iter().map(|handover| handover.lock()).filter(|state| state.fate.is_none());
    states.map(|state| state.failed_ranks.clone()).reduce(|left, right| &left & &right).unwrap_or_default()
}

/// Gives a rank its new end. If the rank has ended, returns that end and the fate to close it with.
fn deliver_end(
    handover: &Handover,
    end: Box<dyn Communicator>,
    replaced_ranks: &BTreeSet<Rank>,
) -> Option<(Box<dyn Communicator>, Fate)> {
    let mut state = handover.lock();
    if let Some(fate) = &state.fate {
        return Some((end, fate.clone()));
    }
    (state.next_end, state.replaced_ranks) = (Some(end), replaced_ranks.clone());
    handover.has_next_end.store(true, Release);
    handover.post(Event::Wake(state.alarm.iter().cloned().collect()));
    None
}
