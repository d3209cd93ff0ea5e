use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwire_core::{ANY_SOURCE, ANY_TAG, Comm, Snapshot, Statistics};
use rankwire_runtime::{Config, Inbox, World};

use crate::{HANG, TAG, wait_until};

#[test]
fn statistics_count_messages_and_survive_the_world() {
    let world = World::threads(2);
    let monitor = world.monitor();
    let run = world.run(|comm| async move {
        let last = rankwire_core::Tag::MAX;
        if comm.rank() == 0 {
            for len in [0, 10, 100_000] {
                comm.send(&vec![0u16; len], 1, TAG).await?;
            }
            while comm.try_probe(1, last)?.is_none() {
                comm.sleep(Duration::from_millis(1)).await;
            }
            return comm.send::<u8>(&[], 1, last).await;
        }
        let mut wait = comm.recv::<u8>(&mut [], 0, last);
        assert!(
            Future::poll(std::pin::Pin::new(&mut wait), &mut std::task::Context::from_waker(std::task::Waker::noop()))
                .is_pending()
        );
        comm.send::<u8>(&[], 0, last).await?;
        wait.await?;
        assert_eq!(comm.statistics().queue_depth, 3);
        for _ in 0..3 {
            comm.recv_vec::<u16>(0, TAG).await?;
        }
        Ok(())
    });
    run.unwrap();
    let json = serde_json::to_string(&monitor.statistics()).unwrap();
    let [sender, receiver]: [Statistics; 2] = serde_json::from_str(&json).unwrap();
    assert_eq!((sender.rank, sender.messages_sent, sender.bytes_sent), (0, 4, 200_020));
    assert_eq!((receiver.rank, receiver.messages_received, receiver.bytes_received), (1, 4, 200_020));
    assert!(receiver.waits > 0 && receiver.peak_queue_depth >= 3 && receiver.queue_depth == 0, "{json}");
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Rank 0 waits for rank 1, which waits for the host. Rank 2 idles as a server does.
#[tokio::test]
async fn long_waits_and_failures_are_logged_once() {
    let (log, mut config) = (Log::default(), Config::default());
    let writer = log.clone();
    // Global, since with one scoped subscriber a call site is off for good if another test's thread meets it first.
    tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone()).init();
    (config.ranks, config.long_wait) = (Some(3), Duration::from_millis(14));
    let body = |comm: Comm, mut inbox: Inbox<(), ()>| async move {
        match comm.rank() {
            0 => comm.probe(1, TAG).await.map(drop)?,
            1 => drop(inbox.recv().await),
            _ => comm.probe(ANY_SOURCE, ANY_TAG).await.map(drop)?,
        }
        tracing::info!("woken");
        let _ = comm.send(&[0u8], [2, 0, 2][comm.rank()], TAG).await;
        Ok(())
    };
    let service = World::new(config).unwrap().service().start(body).unwrap();
    let text = || String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    wait_until(|| text().contains("over 14ms").then_some(())).await;
    let json = wait_until(|| Some(service.monitor().snapshot()).filter(|it| it.ranks[2].1.len() == 1)).await;
    let snapshot: Snapshot = serde_json::from_str(&serde_json::to_string(&json).unwrap()).unwrap();
    let waits = format!("rank 0 waits to receive from rank 1 with {TAG}\nrank 1 waits for no rank\nrank 2 waits");
    assert_eq!(snapshot.to_string(), waits + " to receive from any rank with any tag");
    tokio::time::sleep(Duration::from_millis(100)).await;
    service.shutdown(HANG).await.unwrap();
    let failing = |_, _: Inbox<(), ()>| async { Err(rankwire_core::Error::other("out of ink")) };
    assert!(World::threads(1).service().start(failing).unwrap().ended().await.is_err());
    let text = text();
    assert_eq!(text.matches("rank 0 returned an error: out of ink").count(), 1, "{text}");
    assert!(text.contains(&format!("rank 0 has waited over 14ms to receive from rank 1 with {TAG}")), "{text}");
    assert_eq!(text.matches("over 14ms").count(), 1, "{text}");
    assert!(text.lines().any(|line| line.contains("rank{rank=2}") && line.ends_with("woken")), "{text}");
}

#[cfg(not(feature = "trace"))]
#[test]
fn a_timeline_names_the_feature_that_it_needs() {
    let mut config = Config::default();
    config.trace = Some("unused.json".into());
    let run = World::new(config).unwrap().run(|_| async { Ok(()) });
    assert!(run.unwrap_err().to_string().contains("`trace` feature"));
}
