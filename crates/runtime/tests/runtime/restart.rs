use std::pin::Pin;
use std::time::Duration;

use futures::poll;
use rankwire_collectives::Collectives;
use rankwire_core::{ANY_SOURCE, ANY_TAG, Comm, Error, Result};
use rankwire_runtime::{Inbox, Service, ServiceBuilder};

use crate::scripted::assert_panicked;
use crate::service::list_builders;
use crate::{HANG, TAG, panic_quietly};

type Script = Box<dyn FnOnce(Comm) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> + Send>;

/// Ranks that run whatever they are sent.
#[derive(Clone)]
struct Puppets(Service<Script, ()>);

impl Puppets {
    fn new(builder: ServiceBuilder, restarts: usize) -> Puppets {
        let body = |comm: Comm, mut inbox: Inbox<Script, ()>| async move {
            while let Some((script, call)) = inbox.recv().await {
                call.reply(script(comm.clone()).await);
            }
            Ok(())
        };
        Puppets(builder.restart(restarts, Duration::MAX).start(body).unwrap())
    }

    async fn on<F>(&self, rank: usize, script: impl FnOnce(Comm) -> F + Send + 'static) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let call = self.0.call(rank, Box::new(|comm| Box::pin(script(comm))));
        tokio::time::timeout(HANG, call).await.expect("a script hung")
    }

    async fn crash(&self, rank: usize) {
        assert_panicked(self.on(rank, |_| async { panic_quietly() }).await, rank);
    }
}

/// Enough messages for a lane, of every size that travels in its own way.
fn lengths() -> impl Iterator<Item = usize> {
    (0..40).map(|number| [1, 100, 3000, 30_000][number % 4])
}

async fn say(comm: Comm, to: usize, word: u32) -> Result<()> {
    for len in lengths() {
        comm.send(&vec![word; len], to, TAG).await?;
    }
    Ok(())
}

async fn hear(comm: Comm, from: usize, word: u32) -> Result<()> {
    for len in lengths() {
        assert!(comm.recv_vec::<u32>(from, TAG).await?.0 == vec![word; len], "not {len} of {word}");
    }
    Ok(())
}

#[tokio::test]
async fn peers_see_the_failure_and_nothing_crosses_between_incarnations() {
    for builder in list_builders(2) {
        let ranks = Puppets::new(builder, 100);
        for round in (0..200).step_by(10) {
            ranks.on(0, move |comm| say(comm, 1, round)).await.unwrap();
            ranks.on(1, move |comm| say(comm, 0, round + 1)).await.unwrap();
            ranks.crash(1).await;
            ranks.on(1, move |comm| say(comm, 0, round + 2)).await.unwrap();
            let survivor = move |comm: Comm| async move {
                // It has not looked yet, so this may seem to succeed.
                let _ = say(comm.clone(), 1, round + 3).await;
                hear(comm.clone(), 1, round + 1).await?;
                assert_panicked(comm.probe(1, TAG).await, 1);
                assert_panicked(comm.probe(ANY_SOURCE, TAG).await, 1);
                assert_eq!((comm.acknowledge_failures().len(), comm.failures().len()), (1, 0));
                hear(comm.clone(), 1, round + 2).await?;
                say(comm, 1, round + 4).await
            };
            ranks.on(0, survivor).await.unwrap();
            ranks.on(1, move |comm| hear(comm, 0, round + 4)).await.unwrap();
        }
        ranks.0.shutdown(HANG).await.unwrap();
    }
}

#[tokio::test]
async fn operations_that_were_meant_for_the_old_rank_fail_even_if_polled_late() {
    for builder in list_builders(2) {
        let ranks = Puppets::new(builder, 1);
        let host = ranks.clone();
        let survivor = move |comm: Comm| async move {
            let (receive, mut send) = (comm.recv_vec::<u8>(1, TAG), comm.send_vec(vec![0u8; 200 << 20], 1, TAG));
            let barrier = comm.barrier();
            assert!(poll!(&mut send).is_pending());
            host.crash(1).await;
            host.on(1, |comm| say(comm, 0, 7)).await?;
            assert_eq!(comm.acknowledge_failures().len(), 1);
            assert_panicked(receive.await, 1);
            assert_panicked(send.await.map_err(Error::from), 1);
            assert_panicked(barrier.await, 1);
            hear(comm, 1, 7).await
        };
        ranks.on(0, survivor).await.unwrap();
        let successor = |comm: Comm| async move {
            assert_eq!((comm.restarts(), comm.try_probe(ANY_SOURCE, ANY_TAG)?), (1, None));
            comm.barrier().await
        };
        tokio::try_join!(ranks.on(1, successor), ranks.on(0, |comm| async move { comm.barrier().await })).unwrap();
    }
}

#[tokio::test]
async fn ranks_that_missed_several_restarts_reach_the_latest() {
    for builder in list_builders(3) {
        let ranks = Puppets::new(builder, 10);
        for round in 0..3 {
            for rank in [1, 2] {
                ranks.crash(rank).await;
                ranks.on(rank, move |comm| say(comm, 0, round)).await.unwrap();
            }
        }
        for rank in 0..3 {
            let greet = move |comm: Comm| async move {
                assert_eq!(comm.acknowledge_failures().len(), 2 - rank);
                say(comm, (rank + 1) % 3, 2).await
            };
            ranks.on(rank, greet).await.unwrap();
        }
        for (rank, from) in [(0, 1), (0, 2), (0, 2), (1, 0), (2, 1)] {
            ranks.on(rank, move |comm| hear(comm, from, 2)).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_rank_that_fails_too_often_stays_failed() {
    for builder in list_builders(2) {
        let ranks = Puppets::new(builder, 2);
        for _ in 0..3 {
            ranks.on(1, |_| async { Ok(()) }).await.unwrap();
            ranks.crash(1).await;
        }
        assert_panicked(ranks.on(1, |_| async { Ok(()) }).await, 1);
        assert_panicked(ranks.on(0, |comm| async move { comm.probe(1, TAG).await.map(drop) }).await, 1);
        assert_panicked(ranks.0.shutdown(HANG).await, 1);
    }
}
