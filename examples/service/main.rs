//! A sharded search behind axum, whose ranks are restarted if they fail.
//!
//! `cargo run --release --example service FILE` indexes each line of a text file as a document. POST a query to the
//! address that it prints. Under `rankwire run`, the shards are processes and the first serves HTTP.
//! `--self-test [SECONDS]` searches documents of its own for that long, while a rank panics every second, and exits.

mod self_test;
mod shard;

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use rankwire::{Error, Result, World};
use shard::{Hit, Request, SearchService};
use tokio::net::TcpListener;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(10);

async fn search(State(shards): State<SearchService>, query: String) -> Result<Json<Vec<Hit>>, (StatusCode, String)> {
    match shards.try_call_all(Request::Search(query.into())).await {
        Ok(hits) => Ok(Json(hits)),
        Err(error @ Error::Timeout) => Err((StatusCode::GATEWAY_TIMEOUT, error.to_string())),
        Err(error) => Err((StatusCode::SERVICE_UNAVAILABLE, error.to_string())),
    }
}

async fn check_readiness(State(shards): State<SearchService>) -> StatusCode {
    if shards.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// Serves until `stop`, and then finishes the requests that are under way.
async fn serve(
    listener: TcpListener,
    shards: SearchService,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let routes = Router::new().route("/search", post(search)).route("/ready", get(check_readiness));
    axum::serve(listener, routes.with_state(shards.with_timeout(REQUEST_TIMEOUT))).with_graceful_shutdown(stop).await?;
    shards.shutdown_all(SHUTDOWN_DEADLINE).await
}

async fn bind_listener() -> Result<TcpListener> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?)
}

async fn serve_file(path: &str) -> Result<()> {
    let text = std::fs::read_to_string(path).map_err(|error| Error::other(format!("cannot read {path}: {error}")))?;
    let world = World::from_env()?;
    let is_front = world.local_ranks().contains(&0);
    let shards = shard::start_shards(world, text.lines().map(String::from).collect())?;
    if !is_front {
        return shards.ended().await;
    }
    let listener = bind_listener().await?;
    println!("try: curl -d 'some words' http://{}/search", listener.local_addr()?);
    serve(listener, shards, async { drop(tokio::signal::ctrl_c().await) }).await
}

async fn run(arguments: &[String]) -> Result<()> {
    match arguments {
        [flag, rest @ ..] if flag == "--self-test" => {
            let seconds =
                rest.first().map_or(Ok(5), |text| text.parse()).map_err(|_| Error::other("SECONDS is not a count"))?;
            let summary = self_test::run(seconds, Duration::from_secs(1)).await?;
            println!("{summary}");
            Ok(())
        }
        [path] => serve_file(path).await,
        _ => Err(Error::other("usage: service FILE | --self-test [SECONDS]")),
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if run(&arguments).await.inspect_err(|error| eprintln!("service: {error}")).is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_request_is_answered_while_ranks_panic() {
    self_test::run(40, Duration::from_millis(50)).await.unwrap();
}
