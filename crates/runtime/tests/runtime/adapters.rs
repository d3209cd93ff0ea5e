use futures::{SinkExt, StreamExt, TryStreamExt};
use rankwire_core::{ANY_SOURCE, Error, PROC_NULL};
use rankwire_runtime::{Adapters, Config, World};

use crate::{TAG, panic_quietly};

#[test]
fn sinks_feed_a_stream_that_ends_with_its_senders() {
    let mut config = Config::default();
    (config.ranks, config.budget) = (Some(3), 1000);
    let run = World::new(config).unwrap().run(|comm| async move {
        if comm.rank() > 0 {
            let numbers = futures::stream::iter(0..500u32).map(|number| Ok(vec![number; comm.rank()]));
            return numbers.forward(comm.sink(0, TAG)).await.map(|()| 0);
        }
        assert_eq!(comm.stream::<u32>(PROC_NULL, TAG).count().await, 0);
        let mut next = [0; 3];
        let mut stream = comm.stream::<u32>(ANY_SOURCE, TAG);
        while let Some((data, status)) = stream.try_next().await? {
            let source = status.source.rank().unwrap();
            assert_eq!(data, vec![next[source]; source]);
            next[source] += 1;
        }
        Ok(next.iter().sum::<u32>())
    });
    assert_eq!(run.unwrap(), [1000, 0, 0]);
}

#[test]
fn a_failure_is_a_streams_last_item_and_a_sinks_error() {
    let run = World::threads(2).run(|comm| async move {
        if comm.rank() == 1 {
            comm.send(&[1u8], 0, TAG).await?;
            panic_quietly();
        }
        let items: Vec<_> = comm.stream::<u8>(1, TAG).collect().await;
        assert!(matches!(items[..], [Ok(_), Err(Error::RankFailed { rank: 1, .. })]), "{items:?}");
        let mut sink = comm.sink(1, TAG);
        assert!(sink.send(vec![1u8]).await.is_err() && sink.send(vec![2u8]).await.is_err());
        Ok(comm.acknowledge_failures().len())
    });
    assert_eq!(run.unwrap(), [1]);
}

/// The runtime has one thread, and the work ends only after another task has had it.
#[tokio::test]
async fn offloaded_work_leaves_the_hosts_thread_free() {
    let run = World::threads(1).run_async(|comm| async move {
        let (release, gate) = std::sync::mpsc::channel();
        let work = comm.offload(move || gate.recv());
        tokio::spawn(async move { release.send(42) });
        assert_eq!(work.await?, Ok(42));
        comm.offload(|| -> () { panic_quietly() }).await
    });
    assert_eq!(run.await.unwrap_err().to_string(), "rank 0 panicked: on purpose");
}
