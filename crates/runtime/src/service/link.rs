//! A service as a child of the host's own ractor supervisor.

use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef};
use rankwire_core::{Error, Result};

use super::handle::Service;
use super::lifecycle::DEFAULT_SHUTDOWN_DEADLINE;

/// Ends as the service does.
struct LinkActor;

/// Calls its function when the actor ends, also if that is killed.
struct ShutdownGuard(Box<dyn Fn() + Send>);

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        self.0();
    }
}

impl Actor for LinkActor {
    type Msg = Result<()>;
    type State = Option<ShutdownGuard>;
    type Arguments = ShutdownGuard;

    async fn pre_start(&self, _: ActorRef<Self::Msg>, guard: ShutdownGuard) -> Result<Self::State, ActorProcessingErr> {
        Ok(Some(guard))
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        outcome: Result<()>,
        _: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        outcome?;
        myself.stop(None);
        Ok(())
    }

    /// The supervisor gets the state of a child that has stopped, and may keep it.
    async fn post_stop(&self, _: ActorRef<Self::Msg>, guard: &mut Self::State) -> Result<(), ActorProcessingErr> {
        *guard = None;
        Ok(())
    }
}

impl<Q: Send + 'static, R: Send + 'static> Service<Q, R> {
    /// Makes the service a child of `supervisor`, and returns the child's cell. Call it on a tokio runtime.
    ///
    /// The supervisor gets `ActorFailed` with the error of [`ended`](Service::ended), or else `ActorTerminated`.
    /// Stopping or killing the child or the supervisor begins a shutdown with a deadline of 30 s.
    pub async fn link(&self, supervisor: ActorCell) -> Result<ActorCell> {
        let (router, lifecycle) = (self.shared.router.clone(), self.shared.router.lifecycle.clone());
        let guard = ShutdownGuard(Box::new(move || router.begin_shutdown(DEFAULT_SHUTDOWN_DEADLINE)));
        let (child, _) = Actor::spawn_linked(None, LinkActor, guard, supervisor).await.map_err(Error::other)?;
        let cell = child.get_cell();
        // The cast fails only if the child has been stopped.
        tokio::spawn(async move { drop(child.cast(lifecycle.wait_for_outcome().await)) });
        Ok(cell)
    }
}
