//! What each process of a test runs: a service under load, which takes commands on standard input.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use rankwire_collectives::{Collectives, Sum};
use rankwire_core::{Comm, Error, Result, Tag};
use rankwire_runtime::{Actor, Inbox, Service, World};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::unbounded_channel;
use tracing::level_filters::LevelFilter;

/// Holds the name of the program, in a process that a test has started.
pub const PROGRAM_VARIABLE: &str = "REPLACEMENT_TEST_PROGRAM";
/// Begins each line of output that is for the test.
pub const OUTPUT_PREFIX: &str = "output: ";
/// Begins the output of a process that has had one.
pub const WRONG_ANSWER: &str = "wrong answer";

const TAG: Tag = Tag::new(1, 0);
const CALLER_COUNT: u64 = 6;
/// Longer than any transport's chunk.
const LONG_LEN: usize = 80_000;
const RETRY_DELAY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Request {
    Echo(u64),
    Sum { value: u64, len: usize },
    SumOnWorld(u64),
    Shift(u64),
    GetRestartCount,
}

struct Shard(Comm);

impl Actor for Shard {
    type Request = Request;
    type Reply = u64;

    async fn request(&mut self, comm: &Comm, request: Request) -> Result<u64> {
        let (rank, size) = (comm.rank(), comm.size());
        let compute_sum = async |comm: &Comm, value: u64, len: usize| {
            let sums = comm.allreduce(vec![value + rank as u64; len], Sum).await?;
            assert!(sums.iter().all(|sum| *sum == sums[0]), "the elements of a sum differ");
            Ok(sums[0])
        };
        match request {
            Request::Echo(value) => Ok(value + rank as u64),
            Request::Sum { value, len } => compute_sum(comm, value, len).await,
            Request::SumOnWorld(value) => compute_sum(&self.0, value, 1).await,
            Request::Shift(value) => {
                comm.send(&[value + rank as u64], (rank + 1) % size, TAG).await?;
                Ok(comm.recv_vec::<u64>((rank + size - 1) % size, TAG).await?.0[0])
            }
            Request::GetRestartCount => Ok(comm.restarts() as u64),
        }
    }
}

fn print_output(line: impl std::fmt::Display) {
    println!("\n{OUTPUT_PREFIX}{line}");
}

/// Ends the process if an answer is wrong, or an error is anything but a rank's failure or a shutdown.
async fn make_calls(service: &Service<Request, u64>, caller: u64, success_count: &AtomicU64) {
    let size = service.size() as u64;
    loop {
        let value = fastrand::u64(..1 << 40);
        let sums = vec![size * value + size * (size - 1) / 2; size as usize];
        let (request, expected) = match caller {
            0 => (Request::Sum { value, len: if value.is_multiple_of(8) { LONG_LEN } else { 3 } }, sums),
            1 => (Request::Sum { value, len: 1 }, sums),
            2 => (Request::SumOnWorld(value), sums),
            3 => (Request::Shift(value), (0..size).map(|rank| value + (rank + size - 1) % size).collect()),
            _ => (Request::Echo(value), vec![value + value % size]),
        };
        let answer = match request {
            Request::Echo(_) => service.call((value % size) as usize, request).await.map(|answer| vec![answer]),
            _ => service.call_each(request).await,
        };
        match answer {
            Ok(answer) if answer == expected => _ = success_count.fetch_add(1, Relaxed),
            Err(Error::RankFailed { .. }) => tokio::time::sleep(RETRY_DELAY).await,
            Err(Error::ShuttingDown | Error::RankFinished { .. }) => return,
            answer => {
                print_output(format_args!("{WRONG_ANSWER}: {request:?} gave {answer:?}, expected {expected:?}"));
                std::process::exit(1);
            }
        }
    }
}

async fn run_service(world: World, program: &str) -> Result<()> {
    let builder = world.service().distributed();
    let service = match program {
        "actors" | "passive" => builder.start_actors(|comm| async { Ok(Shard(comm)) })?,
        "passive with a barrier" => {
            builder.start_actors(|comm| async { comm.barrier().await.map(|()| Shard(comm)) })?
        }
        _ => {
            builder.on_runtime(tokio::runtime::Handle::current()).start(|comm, mut inbox: Inbox<_, _>| async move {
                let mut shard = Shard(comm);
                while let Some((request, call)) = inbox.recv().await {
                    let reply = shard.request(call.comm(), request).await;
                    call.reply(reply);
                }
                Ok(())
            })?
        }
    };
    if program.starts_with("passive") {
        service.ready().await?;
        print_output("ready");
        return service.ended().await;
    }
    let success_counts = Vec::from_iter((0..CALLER_COUNT).map(|_| Arc::new(AtomicU64::new(0))));
    for (caller, count) in (0..).zip(success_counts.clone()) {
        let service = service.clone();
        tokio::spawn(async move { make_calls(&service, caller, &count).await });
    }
    tokio::select! {
        biased;
        outcome = service.ended() => outcome,
        outcome = serve_commands(&service, &success_counts) => outcome,
    }
}

async fn serve_commands(service: &Service<Request, u64>, success_counts: &[Arc<AtomicU64>]) -> Result<()> {
    let (sender, mut commands) = unbounded_channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).for_each(|line| drop(sender.send(line)));
        std::process::exit(1);
    });
    let wait_for_success = async |count: &Arc<AtomicU64>| {
        let start_count = count.load(Relaxed);
        while count.load(Relaxed) == start_count {
            tokio::time::sleep(RETRY_DELAY).await;
        }
    };
    while let Some(command) = commands.recv().await {
        match command.as_str() {
            // No call has a timeout, so this also shows that none hangs.
            "check" => loop {
                join_all(success_counts.iter().map(wait_for_success)).await;
                service.ready().await?;
                if let Ok(restart_counts) = service.call_each(Request::GetRestartCount).await {
                    break print_output(format_args!("{restart_counts:?}"));
                }
            },
            "stop" => break,
            rank => print_output(format_args!("{:?}", service.call(rank.parse().unwrap(), Request::Echo(0)).await)),
        }
    }
    service.shutdown_all(Duration::from_secs(30)).await
}

/// Waits for the test to end, whatever happens to the other processes.
fn run_job(world: World) -> Result<()> {
    let wait_for_test = |_| {
        print_output("ready");
        Ok(std::io::stdin().lines().count())
    };
    world.run_blocking(wait_for_test).map(drop)
}

/// In a process that a test has started, runs its program and exits.
pub fn run_if_child() {
    let Ok(program) = std::env::var(PROGRAM_VARIABLE) else { return };
    let log_level = std::env::var("RUST_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::OFF);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(log_level).init();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let outcome = World::from_env().and_then(|world| match program.as_str() {
        "job" => run_job(world),
        _ => runtime.block_on(run_service(world, &program)),
    });
    print_output(outcome.map_or_else(|error| error.to_string(), |()| "ended".into()));
    std::process::exit(0);
}
