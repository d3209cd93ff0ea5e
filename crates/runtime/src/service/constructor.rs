//! Detects an actor that was restarted alone, and whose constructor waits in a collective that no peer will join.
//!
//! A peer can join one in its own constructor or in [`Actor::peer_failed`](super::Actor::peer_failed).

use std::time::Duration;

use rankwire_core::{Comm, Error, Rank, WaitKind};

use super::SpinLock;

/// A deadlock must be seen by two consecutive checks, which leaves a peer's task this long to join.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// What each rank's actor is doing.
pub(super) struct ConstructorMonitor {
    phases: Vec<SpinLock<Phase>>,
    /// This process has replaced another, whose failure the survivors dealt with before it started.
    is_successor: bool,
}

#[derive(Clone, Default)]
pub(super) enum Phase {
    #[default]
    Constructing,
    HandlingFailure,
    /// With the rank's world, which shows whether it has a failure left to handle.
    Serving(Comm),
    Deadlocked,
}

impl ConstructorMonitor {
    pub fn new(size: usize, is_successor: bool) -> ConstructorMonitor {
        ConstructorMonitor { phases: (0..size).map(|_| Default::default()).collect(), is_successor }
    }

    pub fn set_phase(&self, rank: Rank, phase: Phase) {
        let _old = std::mem::replace(&mut *self.phases[rank].lock(), phase);
    }

    /// Whether another restart of `rank` would only wait again.
    pub fn is_deadlocked(&self, rank: Rank) -> bool {
        matches!(*self.phases[rank].lock(), Phase::Deadlocked)
    }

    /// Runs beside the constructor of a restarted rank, and completes if that is deadlocked.
    pub async fn wait_for_deadlock(&self, world: &Comm) -> Error {
        let mut previous = None;
        loop {
            world.sleep(CHECK_INTERVAL).await;
            let is_collective = |kind| matches!(kind, WaitKind::Collective(_));
            let wait = world.endpoint().waits().into_iter().find(|wait| is_collective(wait.kind));
            let wait = wait.filter(|_| self.have_survivors_resumed());
            if wait.is_some() && wait == previous {
                self.set_phase(world.rank(), Phase::Deadlocked);
                let advice = match self.is_successor {
                    true => "skip it if `comm.restarts()` is above 0, or start all processes again",
                    false => "use `RestartStrategy::OneForAll`, or call it in `Actor::peer_failed` too",
                };
                return Error::invalid(format_args!(
                    "the constructor of a rank that was restarted alone waits in a collective that the other ranks do \
                     not call; {advice}"
                ));
            }
            previous = wait;
        }
    }

    /// Whether there are survivors, and all have handled every failure.
    fn have_survivors_resumed(&self) -> bool {
        let mut has_survivor = self.is_successor;
        let has_resumed = |phase: &SpinLock<Phase>| {
            let phase = phase.lock().clone();
            match phase {
                Phase::HandlingFailure => false,
                Phase::Serving(world) if !world.endpoint().is_closed() => {
                    has_survivor = true;
                    world.next_failure().is_none()
                }
                _ => true,
            }
        };
        self.phases.iter().all(has_resumed) && has_survivor
    }
}
