use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rankwire_core::{Comm, Error, Message, Result};
use rankwire_runtime::{Actor, Inbox, Service, ServiceBuilder, World};
use tokio::runtime::Handle;

use crate::{HANG, TAG, panic_quietly};

/// On threads of their own, on shared threads, and on the caller's runtime.
pub fn list_builders(size: usize) -> [ServiceBuilder; 3] {
    let mut own = rankwire_runtime::Config::default();
    (own.ranks, own.placement) = (Some(size), rankwire_runtime::Placement::Threads);
    [
        World::new(own).unwrap().service(),
        World::threads(size).service(),
        World::threads(size).service().on_runtime(Handle::current()),
    ]
}

/// Passes each request round the ring for that many hops, and counts where it stops.
struct Relay(Arc<AtomicUsize>, usize);

impl Actor for Relay {
    type Request = usize;
    type Reply = usize;

    async fn request(&mut self, comm: &Comm, hops: usize) -> Result<usize> {
        match hops {
            0 => self.1 += 1,
            1000 => return Err(Error::other("too far")),
            _ => comm.send_value(&(hops - 1), (comm.rank() + 1) % comm.size(), TAG).await?,
        }
        Ok(self.1)
    }

    async fn message(&mut self, comm: &Comm, message: Message) -> Result<()> {
        assert_eq!(((message.source() + 1) % comm.size(), message.tag()), (comm.rank(), TAG));
        assert!(message.value::<String>().is_err());
        self.request(comm, message.value()?).await.map(drop)
    }

    async fn stop(self, _: &Comm) -> Result<()> {
        self.0.fetch_add(self.1, Relaxed);
        Ok(())
    }
}

fn relays(builder: ServiceBuilder) -> (Service<usize, usize>, Arc<AtomicUsize>) {
    let total = Arc::new(AtomicUsize::new(0));
    let counted = total.clone();
    (builder.start_actors(move |_| std::future::ready(Ok(Relay(counted.clone(), 0)))).unwrap(), total)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn several_worlds_answer_calls_side_by_side() {
    let services = list_builders(3).map(|builder| relays(builder).0);
    for round in 1..50 {
        for service in &services {
            assert_eq!(service.call(1, 0).await.unwrap(), round);
        }
    }
    for service in services {
        assert_eq!(service.call(2, 1000).await.unwrap_err().to_string(), "too far");
        assert_eq!(service.call(2, 0).await.unwrap(), 1, "an error that has a caller does not fail the rank");
        assert!(matches!(service.call(3, 0).await, Err(Error::InvalidRank { rank: 3, size: 3 })));
        service.shutdown(HANG).await.unwrap();
        assert!(matches!(service.call(0, 0).await, Err(Error::ShuttingDown)));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn senders_that_race_a_shutdown_lose_no_accepted_message() {
    for round in 0..15 {
        for builder in list_builders(1 + round % 5) {
            let (service, total) = relays(builder.queue(4));
            let sender = |service: Service<usize, usize>| async move {
                let mut accepted = 0;
                while service.send(accepted % service.size(), accepted % 23).await.is_ok() {
                    accepted += 1;
                }
                accepted
            };
            let senders = [(); 4].map(|()| tokio::spawn(sender(service.clone())));
            for _ in 0..round {
                service.call(0, 1000).await.unwrap_err();
            }
            service.shutdown(HANG).await.unwrap();
            let accepted: usize = futures::future::try_join_all(senders).await.unwrap().into_iter().sum();
            assert_eq!(total.load(Relaxed), accepted);
        }
    }
}

#[tokio::test]
async fn a_missed_deadline_stops_the_ranks_and_says_what_they_waited_for() {
    for builder in list_builders(2) {
        let stuck = |comm: Comm, _inbox: Inbox<(), ()>| async move {
            let _kept = _inbox;
            comm.probe(1 - comm.rank(), TAG).await.map(drop)
        };
        let service = builder.start(stuck).unwrap();
        crate::wait_until(|| (service.monitor().snapshot().cycle().len() == 2).then_some(())).await;
        let (call, stop) = tokio::join!(biased; service.call(0, ()), service.shutdown(Duration::from_millis(10)));
        let error = stop.unwrap_err().to_string();
        assert!(call.is_err() && error.contains(&format!("rank 1 waits to receive from rank 0 with {TAG}")), "{error}");
        crate::wait_until(|| service.monitor().snapshot().ranks.is_empty().then_some(())).await;
    }
}

#[tokio::test]
async fn a_rank_that_blocks_its_thread_does_not_hold_up_the_deadline() {
    let (release, gate) = std::sync::mpsc::channel::<()>();
    let blocked = |_, mut inbox: Inbox<std::sync::mpsc::Receiver<()>, ()>| async move {
        let (gate, _call) = inbox.recv().await.unwrap();
        gate.recv().map_err(Error::other)
    };
    let service = World::threads(1).service().start(blocked).unwrap();
    let (call, stop) = tokio::join!(biased; service.call(0, gate), service.shutdown(Duration::from_millis(10)));
    assert!(matches!((call, stop), (Err(Error::Overdue { .. }), Err(Error::Overdue { .. }))));
    drop(release);
}

#[tokio::test]
async fn a_caller_learns_why_it_gets_no_reply() {
    let body = |comm: Comm, mut inbox: Inbox<bool, ()>| async move {
        while let Some((last, _call)) = inbox.recv().await {
            match comm.rank() {
                0 if last => return Ok(()),
                1 if last => panic_quietly(),
                _ => {}
            }
        }
        Ok(())
    };
    for builder in list_builders(2) {
        let service = builder.start(body).unwrap();
        let reason = async |rank, last| service.call(rank, last).await.unwrap_err().to_string();
        assert_eq!(reason(0, false).await, "rank 0 dropped the request");
        for _ in 0..2 {
            assert!(reason(0, true).await.starts_with("rank 0 has finished"));
            assert_eq!(reason(1, true).await, "rank 1 panicked: on purpose");
        }
        assert_eq!(service.send(1, true).await.unwrap_err().to_string(), "rank 1 panicked: on purpose");
        assert_eq!(service.ended().await.unwrap_err().to_string(), "rank 1 panicked: on purpose");
    }
}

#[test]
fn a_handle_needs_no_runtime_and_dropping_it_stops_the_world() {
    let (service, total) = relays(World::threads(2).service());
    futures::executor::block_on(service.send(0, 9)).unwrap();
    drop(service);
    while Arc::strong_count(&total) > 1 {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(total.load(Relaxed), 1);
}

#[tokio::test]
async fn a_busy_rank_yields_to_the_host() {
    let busy = |comm: Comm, _: Inbox<(), ()>| async move {
        loop {
            comm.sendrecv(&[0u8], 0, &mut [0u8], 0, TAG).await?;
        }
    };
    let service = World::threads(1).service().on_runtime(Handle::current()).start(busy).unwrap();
    crate::wait_until(|| (service.monitor().statistics()[0].messages_sent > 10_000).then_some(())).await;
    assert!(matches!(service.shutdown(Duration::ZERO).await, Err(Error::Overdue { .. })));
}
