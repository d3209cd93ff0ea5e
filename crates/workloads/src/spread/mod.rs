//! Spreads a job's batches over ranks.
//!
//! The files belong to the *home* process, the one with rank 0. Its ranks share a [`Pipeline`]. A rank in any other
//! process is a *guest*: one of the home ranks sends it the letters of some batches and gets their counts back. So
//! the input may be a pipe, is parsed once, and need not be visible to other machines.

mod pipeline;
mod worker_group;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use futures::future::{join, join_all};

pub(crate) use pipeline::{Pipeline, Sink};
use worker_group::Lane;
pub(crate) use worker_group::{WorkerGroup, run_to_end};

use crate::Error;
use crate::engine::Engine;
use crate::sync::lock;

/// Batches on their way to or from each guest, so that it has one to work on while another travels.
const GUEST_LANES: usize = 2;

/// What the ranks of one process work on together.
pub(crate) struct SharedJob<E, S: Sink> {
    pub(crate) engine: E,
    /// Only at home.
    pub(crate) pipeline: Option<Pipeline<S>>,
}

/// Where the ranks of one process meet. Ranks that hold the same process_state count as one process.
pub(crate) struct ProcessState<E, S: Sink> {
    /// The lowest rank that has come here.
    pub(crate) leader: AtomicUsize,
    job: Mutex<Option<Arc<SharedJob<E, S>>>>,
}

impl<E, S: Sink> Default for ProcessState<E, S> {
    fn default() -> Self {
        Self { leader: AtomicUsize::new(usize::MAX), job: Mutex::new(None) }
    }
}

impl<E: Engine, S: Sink> ProcessState<E, S> {
    /// Works through the input. Every rank calls this; leaders bring their process's job, and get it back.
    pub(crate) async fn work(
        &self,
        group: &WorkerGroup,
        job: Result<Option<SharedJob<E, S>>, Error>,
    ) -> Result<Option<SharedJob<E, S>>, Error> {
        let outcome = async {
            let set = job.map(|job| job.map(|job| lock(&self.job).replace(Arc::new(job))).is_some());
            group.agree(set).await?;
            let job = lock(&self.job).clone();
            let outcome = match job {
                Some(job) => job.work(group).await,
                // The leader has already given up, and the next step says why.
                None => Ok(()),
            };
            group.agree(outcome).await
        };
        let outcome = outcome.await;
        let job = if group.is_leader() { lock(&self.job).take() } else { None };
        outcome.map(|()| job.map(|job| Arc::into_inner(job).expect("every rank has let go before it agreed")))
    }
}

impl<E: Engine, S: Sink> SharedJob<E, S> {
    async fn work(&self, group: &WorkerGroup) -> Result<(), Error> {
        let lanes = |peer| (0..GUEST_LANES).map(move |number| group.lane(peer, number));
        let Some(pipeline) = &self.pipeline else {
            let served: Vec<_> = group.host().into_iter().flat_map(lanes).map(|lane| self.serve(lane)).collect();
            return join_all(served).await.into_iter().collect();
        };
        let fed: Vec<_> = group.guests().flat_map(lanes).map(|lane| feed(pipeline, lane)).collect();
        let local: Vec<_> = (0..self.engine.batches_in_flight()).map(|_| self.work_at_home(pipeline)).collect();
        let (remote, local) = join(join_all(fed), join_all(local)).await;
        local.into_iter().chain(remote).collect()
    }

    async fn work_at_home(&self, pipeline: &Pipeline<S>) -> Result<(), Error> {
        let guard = AbandonOnDrop(pipeline);
        while let Some(mut slot) = pipeline.take().await? {
            self.engine.apply(pipeline.work(&slot.batch), &mut slot.hits).await?;
            pipeline.finish(slot)?;
            // Gives a turn to this rank's guests, and to the ranks that share its thread.
            tokio::task::yield_now().await;
        }
        guard.finish()
    }

    /// A guest's part: answers batches until it is dismissed.
    async fn serve(&self, lane: Lane<'_>) -> Result<(), Error> {
        let (mut hits, mut outcome) = (Vec::new(), Ok(()));
        while let Some(request) = lane.next_request().await? {
            outcome = self.engine.apply(request.work(), &mut hits).await;
            lane.answer(if outcome.is_ok() { &hits } else { &[] }).await?;
        }
        outcome
    }
}

/// Sends a guest one batch after another, and then dismisses it.
async fn feed<S: Sink>(pipeline: &Pipeline<S>, lane: Lane<'_>) -> Result<(), Error> {
    let feed = async {
        let guard = AbandonOnDrop(pipeline);
        while let Some(mut slot) = pipeline.take().await? {
            if !lane.request(pipeline.work(&slot.batch), &mut slot.hits).await? {
                // The guest reports its own error.
                return Ok(());
            }
            pipeline.finish(slot)?;
        }
        guard.finish()
    };
    let outcome = feed.await;
    outcome.and(lane.dismiss().await)
}

/// Abandons the job if a rank leaves with a batch, by error, panic or cancellation. The others would wait for it.
struct AbandonOnDrop<'a, S: Sink>(&'a Pipeline<S>);

impl<S: Sink> AbandonOnDrop<'_, S> {
    fn finish(self) -> Result<(), Error> {
        std::mem::forget(self);
        Ok(())
    }
}

impl<S: Sink> Drop for AbandonOnDrop<'_, S> {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
