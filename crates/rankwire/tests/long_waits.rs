//! What the long-wait report says of collectives. Alone in its process, since it installs a global subscriber.

use std::io::Read;
use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{Config, Result};

/// Runs `body` on two ranks until the log holds `expected`.
fn wait_for_report<F>(log: &mut std::fs::File, expected: &str, body: fn(Comm) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut config = Config::default();
    (config.ranks, config.long_wait) = (Some(2), Duration::from_millis(10));
    let mut text = String::new();
    let read_log = async {
        while !text.contains(expected) {
            tokio::time::sleep(Duration::from_millis(5)).await;
            log.read_to_string(&mut text).unwrap();
        }
    };
    let has_report = tokio::runtime::Runtime::new().unwrap().block_on(async {
        tokio::select! {
            result = World::new(config).unwrap().run_async(body) => panic!("the run ended with {result:?}"),
            result = tokio::time::timeout(Duration::from_secs(60), read_log) => result.is_ok(),
        }
    });
    assert!(has_report, "{expected:?} is not in the log:\n{text}");
}

#[test]
fn the_report_shows_cycles_and_unpolled_collectives() {
    const CYCLE: &str = "ranks wait for each other in a cycle: 0 -> 1 -> 0";
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut log = file.reopen().unwrap();
    tracing_subscriber::fmt().with_writer(std::sync::Mutex::new(file.reopen().unwrap())).init();

    wait_for_report(&mut log, CYCLE, |comm| async move { comm.with_id(comm.rank() as i32).barrier().await });
    log.read_to_end(&mut Vec::new()).unwrap();
    wait_for_report(&mut log, CYCLE, |comm| async move {
        let communicators = [comm.duplicate().await?, comm.duplicate().await?];
        communicators[comm.rank()].barrier().await
    });
    wait_for_report(
        &mut log,
        "rank 0 has waited over 10ms without polling its collective number 0",
        |comm| async move {
            let mut values = vec![0u8; 100_000];
            let unpolled = comm.allreduce_in_place(&mut values, Sum);
            comm.probe(1 - comm.rank(), Tag::new(0, 0)).await?;
            unpolled.await
        },
    );
}
