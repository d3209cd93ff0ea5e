//! A service as a `tower::Service`.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::BoxFuture;
use rankwire_core::{Error, Rank, Result};

use super::handle::{Admission, Reservation, Service};

type Submit<Q, R> = fn(Service<Q, R>, Rank, Q, Admission) -> BoxFuture<'static, Result<R>>;
type Acquisition = Pin<Box<dyn Future<Output = Result<()>> + Send + Sync>>;

/// Calls one rank, or all, as a `tower::Service`. See [`Service::to_tower`].
///
/// It is ready when it has reserved room in the queue, so tower's load shedding sees a full one.
pub struct TowerService<Q, R> {
    service: Service<Q, R>,
    /// `None` for all ranks.
    rank: Option<Rank>,
    submit: Submit<Q, R>,
    reservation: Option<Reservation>,
    acquisition: Option<Acquisition>,
}

impl<Q: Send + 'static, R: Send + 'static> Service<Q, R> {
    /// A `tower::Service` that makes a [`call`](Service::call) to `rank` of each request.
    pub fn to_tower(&self, rank: Rank) -> TowerService<Q, R> {
        TowerService::new(self.clone(), Some(rank), |service, rank, request, admission| {
            Box::pin(async move { service.call_rank(rank, request, admission).await })
        })
    }

    /// A `tower::Service` that makes a [`call_all`](Service::call_all) of each request.
    pub fn to_tower_all(&self) -> TowerService<Q, R>
    where
        Q: Clone,
    {
        TowerService::new(self.clone(), None, |service, _, request, admission| {
            Box::pin(async move { service.call_first(request, admission).await })
        })
    }
}

impl<Q, R> TowerService<Q, R> {
    fn new(service: Service<Q, R>, rank: Option<Rank>, submit: Submit<Q, R>) -> Self {
        TowerService { service, rank, submit, reservation: None, acquisition: None }
    }
}

impl<Q, R> tower_service::Service<Q> for TowerService<Q, R> {
    type Response = R;
    type Error = Error;
    type Future = BoxFuture<'static, Result<R>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let permits = self.service.shared.router.get_permits(self.rank)?;
        if self.reservation.is_none() {
            if self.acquisition.is_some() || !permits.try_acquire()? {
                let acquire = || {
                    let permits = permits.clone();
                    Box::pin(async move { permits.acquire().await }) as Acquisition
                };
                let acquired = ready!(self.acquisition.get_or_insert_with(acquire).as_mut().poll(cx));
                self.acquisition = None;
                acquired?;
            }
            self.reservation = Some(Reservation(Some(permits.clone())));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Q) -> Self::Future {
        self.acquisition = None;
        let admission = self.reservation.take().map_or(Admission::Wait, Admission::Reserved);
        (self.submit)(self.service.clone(), self.rank.unwrap_or_default(), request, admission)
    }
}

impl<Q, R> Clone for TowerService<Q, R> {
    fn clone(&self) -> Self {
        TowerService::new(self.service.clone(), self.rank, self.submit)
    }
}

impl<Q, R> std::fmt::Debug for TowerService<Q, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TowerService").field("rank", &self.rank).finish_non_exhaustive()
    }
}
