//! Loads the service over loopback while its ranks panic in turn, and checks every response.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire::{Error, Result, World};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::shard::{Hit, Request, select_best, split_words, start_shards};

const SHARD_COUNT: usize = 4;
const DOCUMENT_COUNT: usize = 300;
const CLIENTS: u64 = 8;
/// Only a request that is never answered takes this long.
const HANG: Duration = Duration::from_secs(60);
/// What the allocator may still take once the service is warm.
const SLACK_KIB: u64 = 2048;

#[derive(Default)]
struct Load {
    /// The words of each document.
    documents: Vec<Vec<String>>,
    over: AtomicBool,
    right: AtomicU64,
    refused: AtomicU64,
}

fn generate_text(random: &mut SmallRng, word_count: usize) -> String {
    (0..word_count).map(|_| format!("Word{}, ", random.random_range(0..200))).collect()
}

/// Searches without an index.
fn find_expected_hits(documents: &[Vec<String>], query: &str) -> Vec<Hit> {
    let query: Vec<_> = split_words(query).collect();
    let count_matches = |word| query.iter().filter(|&queried| queried == word).count();
    let scores = documents.iter().map(|words| words.iter().map(count_matches).sum()).enumerate();
    select_best(scores.map(|(document, score)| Hit { document, score }).filter(|hit| hit.score > 0).collect())
}

/// Makes a rank panic this many times, with a `pause` after each, and says how it went.
pub async fn run(panics: usize, pause: Duration) -> Result<String> {
    let mut random = SmallRng::seed_from_u64(0);
    let texts: Arc<[String]> = (0..DOCUMENT_COUNT).map(|_| generate_text(&mut random, 20)).collect();
    let load = Load { documents: texts.iter().map(|text| split_words(text).collect()).collect(), ..Load::default() };
    let (load, listener, (stop, stopped)) =
        (Arc::new(load), crate::bind_listener().await?, tokio::sync::oneshot::channel::<()>());
    let (ranks, address) = (start_shards(World::threads(SHARD_COUNT), texts)?, listener.local_addr()?);
    let server = tokio::spawn(crate::serve(listener, ranks.clone(), async { stopped.await.unwrap_or(()) }));
    let clients: Vec<_> = (0..CLIENTS).map(|seed| tokio::spawn(client(address, load.clone(), seed))).collect();
    let mut warm = 0;
    for number in 0..panics {
        ensure(ranks.call(number % ranks.size(), Request::Panic).await.is_err(), "a rank survived its panic")?;
        // The service has recovered once more answers have come than can have been under way.
        let recovered = load.right.load(Relaxed) + 2 * CLIENTS;
        sleep(pause).await;
        while load.right.load(Relaxed) < recovered && !clients.iter().any(|client| client.is_finished()) {
            ensure(load.refused.load(Relaxed) < 1000 * (number as u64 + 1), "the service did not recover")?;
            sleep(pause / 10).await;
        }
        warm = if number == panics / 4 { resident_kib()? } else { warm };
    }
    let last = resident_kib()?;
    load.over.store(true, Relaxed);
    for client in clients {
        client.await.map_err(Error::other)??;
    }
    drop(stop);
    server.await.map_err(Error::other)??;
    let (right, refused) = (load.right.load(Relaxed), load.refused.load(Relaxed));
    let summary =
        format!("{panics} panics, {right} right answers, {refused} errors; memory {warm} KiB, then {last} KiB");
    ensure(panics == 0 || last <= warm + SLACK_KIB, &format!("memory grew: {summary}"))?;
    Ok(summary)
}

fn ensure(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::other(otherwise)) }
}

/// Makes one query after another, on one connection.
async fn client(address: SocketAddr, load: Arc<Load>, seed: u64) -> Result<()> {
    let (mut random, mut connection) =
        (SmallRng::seed_from_u64(seed), BufReader::new(TcpStream::connect(address).await?));
    while !load.over.load(Relaxed) {
        let query = generate_text(&mut random, 3);
        let response = timeout(HANG, post(&mut connection, query.as_bytes())).await;
        let (status, body) = response.map_err(|_| Error::other("a request was never answered"))??;
        if status.contains(" 200 ") {
            let hits: Vec<Hit> = serde_json::from_str(&body).map_err(Error::other)?;
            ensure(hits == find_expected_hits(&load.documents, &query), "an answer was wrong")?;
            load.right.fetch_add(1, Relaxed);
        } else {
            ensure(status.contains(" 503 ") && body.contains("panicked"), &format!("{status}{body}"))?;
            load.refused.fetch_add(1, Relaxed);
        }
    }
    Ok(())
}

/// Returns the status line and the body.
async fn post(connection: &mut BufReader<TcpStream>, body: &[u8]) -> Result<(String, String)> {
    let head = format!("POST /search HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n", body.len());
    connection.write_all(&[head.as_bytes(), body].concat()).await?;
    let (mut head, mut body) = (String::new(), String::new());
    while connection.read_line(&mut head).await? > "\r\n".len() {}
    let len = field(&head, "content-length:").ok_or_else(|| Error::other(format!("a broken response: {head}")))?;
    connection.take(len).read_to_string(&mut body).await?;
    Ok((head.lines().take(1).collect(), body))
}

fn resident_kib() -> Result<u64> {
    field(&std::fs::read_to_string("/proc/self/status")?, "VmRSS:").ok_or_else(|| Error::other("no VmRSS"))
}

/// The number that follows `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
