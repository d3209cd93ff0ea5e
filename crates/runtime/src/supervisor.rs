//! The actor that starts a process's ranks and outlives them.

use ractor::{Actor, ActorProcessingErr, ActorRef, ActorRuntime, SupervisionEvent};
use rankwire_core::{Error, Result};
use tokio::runtime::Handle;

use crate::rank::{RankActor, RankFuture};

struct Supervisor;

impl Actor for Supervisor {
    type Msg = ();
    /// The ranks that are still running.
    type State = usize;
    type Arguments = usize;

    async fn pre_start(&self, _: ActorRef<()>, ranks: usize) -> Result<usize, ActorProcessingErr> {
        Ok(ranks)
    }

    /// Unlike the default, one rank's end does not stop the others: they get an error, and may recover.
    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<()>,
        event: SupervisionEvent,
        running: &mut usize,
    ) -> Result<(), ActorProcessingErr> {
        if matches!(event, SupervisionEvent::ActorTerminated(..) | SupervisionEvent::ActorFailed(..)) {
            *running -= 1;
            if *running == 0 {
                myself.stop(None);
            }
        }
        Ok(())
    }
}

/// Kills the supervisor, and with it the ranks, if the run is dropped.
struct AbortOnDrop(ActorRef<()>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.kill();
    }
}

/// Runs each rank as an actor on its runtime, until all have ended.
pub(crate) async fn supervise(ranks: Vec<(Handle, RankFuture)>) -> Result<()> {
    let (supervisor, stopped) = Actor::spawn(None, Supervisor, ranks.len()).await.map_err(Error::other)?;
    let supervisor = AbortOnDrop(supervisor);
    for (runtime, future) in ranks {
        let _runtime = runtime.enter();
        ActorRuntime::spawn_linked_instant(None, RankActor, future, supervisor.0.get_cell()).map_err(Error::other)?;
    }
    stopped.await.map_err(Error::other)
}
