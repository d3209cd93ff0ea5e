//! The actor for one rank, and the child task that runs its body.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};

use ractor::{Actor, ActorProcessingErr, ActorRef};
use rankwire_core::life::{Ending, conclude, live};
use rankwire_core::transport::Fate;
use rankwire_core::{Comm, Endpoint, Rank, Result};
use tokio::task::JoinHandle;

use crate::journal::Journal;

/// A rank's body with everything around it. It ends the rank when it completes, or is dropped.
pub(crate) type RankFuture = Pin<Box<dyn Future<Output = Fate> + Send>>;

/// How the ranks have ended so far, in the order that it happened.
pub(crate) struct Endings<T> {
    list: Mutex<Vec<(Rank, Ending<T>)>>,
    journal: Option<Journal>,
}

impl<T> Endings<T> {
    pub fn new(journal: Option<Journal>) -> Arc<Self> {
        Arc::new(Endings { list: Mutex::new(Vec::new()), journal })
    }

    pub fn record(&self, world: &Comm, ending: Ending<T>) {
        self.journal.iter().for_each(|journal| journal.ended(world, &ending));
        self.list.lock().unwrap_or_else(PoisonError::into_inner).push((world.rank(), ending));
    }

    pub fn result(&self) -> Result<Vec<T>> {
        conclude(std::mem::take(&mut *self.list.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

pub(crate) fn create_rank_future<T, F>(
    endpoint: Endpoint,
    endings: Arc<Endings<T>>,
    body: impl FnOnce() -> F + Send + 'static,
) -> RankFuture
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let world = endpoint.world();
    Box::pin(live(endpoint, body, move |ending| endings.record(&world, ending)))
}

/// Stays free to handle a stop request while the body runs.
pub(crate) struct RankActor;

/// Stops the body when the actor goes.
pub(crate) struct Child(JoinHandle<()>);

impl Drop for Child {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Actor for RankActor {
    type Msg = Fate;
    type State = Child;
    type Arguments = RankFuture;

    async fn pre_start(&self, myself: ActorRef<Fate>, future: RankFuture) -> Result<Child, ActorProcessingErr> {
        Ok(Child(tokio::spawn(async move {
            // This fails only if the actor has been stopped, and then nobody is waiting.
            let _ = myself.cast(future.await);
        })))
    }

    async fn handle(&self, myself: ActorRef<Fate>, fate: Fate, _: &mut Child) -> Result<(), ActorProcessingErr> {
        match fate {
            Fate::Finished => myself.stop(None),
            Fate::Failed(cause) => return Err(cause.to_string().into()),
        }
        Ok(())
    }
}
