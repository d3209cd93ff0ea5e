//! Times a service beside hand-written tokio channels and plain ractor.
//!
//! The contenders alternate over several rounds, and their medians are compared. Callers are tasks of a default tokio
//! runtime, and check every answer. Arguments select the rows whose names contain one of them.

mod contenders;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tokio::time::{interval, sleep};

use contenders::{Contender, Kind, Pattern, compute_answer};

const KINDS: [Kind; 4] = [Kind::Channels, Kind::Ractor, Kind::OwnThreads, Kind::OnRuntime];
const ROUND_COUNT: usize = 9;
const LOAD_DURATION: Duration = Duration::from_millis(100);
const PACED_REQUEST_COUNT: u32 = 150;
const PACED_INTERVAL: Duration = Duration::from_millis(2);
const TIMER_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
struct Load {
    pattern: Pattern,
    shard_count: usize,
    caller_count: u64,
}

#[derive(Clone, Copy)]
enum Measure {
    /// Thousands of requests a second.
    Throughput,
    /// Microseconds of the process's CPU time for each request, at 500 a second.
    PacedCpu,
    /// Microseconds of CPU time in a second with no request.
    IdleCpu,
    /// The mean of how many microseconds a 1 ms timer task is late, under full load.
    TimerDelay,
}

async fn make_request(contender: &Contender, Load { pattern, shard_count, .. }: Load, key: u64) {
    if pattern == Pattern::Call {
        let shard = key as usize % shard_count;
        assert_eq!(contender.call(shard, key).await, compute_answer(shard, key));
    } else {
        let expected: u64 = (0..shard_count).map(|shard| compute_answer(shard, key)).sum();
        assert_eq!(contender.call_all(pattern, key).await, expected);
    }
}

/// Keeps the callers busy during `task`. Returns its output, and the requests a second.
async fn run_under_load<T: Send + 'static>(
    contender: &Contender,
    load: Load,
    task: impl Future<Output = T> + Send + 'static,
) -> (T, f64) {
    let (is_over, start) = (Arc::new(AtomicBool::new(false)), Instant::now());
    let spawn_caller = |first_key| {
        let (contender, is_over) = (contender.clone(), is_over.clone());
        tokio::spawn(async move {
            let mut key = first_key;
            while !is_over.load(Relaxed) {
                make_request(&contender, load, key).await;
                key += 1;
            }
            key - first_key
        })
    };
    let callers: Vec<_> = (0..load.caller_count).map(spawn_caller).collect();
    let output = tokio::spawn(task).await.unwrap();
    is_over.store(true, Relaxed);
    let request_count: u64 = futures::future::try_join_all(callers).await.unwrap().into_iter().sum();
    (output, request_count as f64 / start.elapsed().as_secs_f64())
}

fn get_cpu_microseconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap().as_secs_f64() * 1e6
}

async fn measure_timer_delay() -> f64 {
    let (start, mut tick_count) = (Instant::now(), 0);
    while start.elapsed() < LOAD_DURATION {
        sleep(TIMER_INTERVAL).await;
        tick_count += 1;
    }
    (start.elapsed() / tick_count - TIMER_INTERVAL).as_secs_f64() * 1e6
}

async fn measure_paced_cpu(contender: Contender, load: Load) -> f64 {
    let (mut ticks, mut start) = (interval(PACED_INTERVAL), 0.0);
    // The first requests show a service how frequent they are.
    for key in 0..10 + PACED_REQUEST_COUNT {
        start = if key == 10 { get_cpu_microseconds() } else { start };
        ticks.tick().await;
        make_request(&contender, load, key.into()).await;
    }
    (get_cpu_microseconds() - start) / f64::from(PACED_REQUEST_COUNT)
}

async fn take_sample(kind: Kind, load: Load, measure: Measure) -> f64 {
    let contender = Contender::start(kind, load.shard_count).await;
    let sample = match measure {
        Measure::Throughput => run_under_load(&contender, load, sleep(LOAD_DURATION)).await.1 / 1e3,
        Measure::TimerDelay => run_under_load(&contender, load, measure_timer_delay()).await.0,
        Measure::PacedCpu => tokio::spawn(measure_paced_cpu(contender.clone(), load)).await.unwrap(),
        Measure::IdleCpu => {
            run_under_load(&contender, load, sleep(LOAD_DURATION / 10)).await;
            sleep(LOAD_DURATION / 2).await;
            let start = get_cpu_microseconds();
            sleep(2 * LOAD_DURATION).await;
            (get_cpu_microseconds() - start) / (2 * LOAD_DURATION).as_secs_f64()
        }
    };
    contender.stop().await;
    sample
}

/// The timer's delay beside two ranks of `run_async`, or two tasks with channels, that answer each other.
async fn measure_ping_pong_timer_delay(uses_ranks: bool) -> f64 {
    let exchange = tokio::spawn(async move {
        if uses_ranks {
            let body = |comm: rankwire::Comm| async move {
                loop {
                    comm.sendrecv(&[0u8], 1 - comm.rank(), &mut [0u8], 1 - comm.rank(), rankwire::Tag::new(0, 0))
                        .await?;
                }
            };
            rankwire::World::threads(2).run_async::<(), _>(body).await.unwrap();
        }
        let contender = Contender::start(Kind::Channels, 1).await;
        loop {
            contender.call(0, 0).await;
        }
    });
    let delay = tokio::spawn(measure_timer_delay()).await.unwrap();
    exchange.abort();
    delay
}

fn find_median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn list_rows() -> Vec<(String, Load, Measure)> {
    let mut rows = Vec::new();
    let patterns = [
        ("`call`, 1 rank", Pattern::Call, 1),
        ("`call`, 8 ranks", Pattern::Call, 8),
        ("`call_all` and `reduce`, 8 ranks", Pattern::Reduce, 8),
        ("`call_each`, 8 ranks", Pattern::Merge, 8),
    ];
    for (name, pattern, shard_count) in patterns {
        let create_load = |caller_count| Load { pattern, shard_count, caller_count };
        rows.push((format!("{name}, 1 caller, k/s"), create_load(1), Measure::Throughput));
        rows.push((format!("{name}, 64 callers, k/s"), create_load(64), Measure::Throughput));
        if shard_count == 1 || pattern == Pattern::Reduce {
            rows.push((format!("{name}, 500 a second, CPU µs each"), create_load(1), Measure::PacedCpu));
            rows.push((format!("{name}, 64 callers, timer delay in µs"), create_load(64), Measure::TimerDelay));
        }
    }
    let idle = Load { pattern: Pattern::Reduce, shard_count: 8, caller_count: 1 };
    rows.push(("Idle, 8 ranks, CPU µs a second".into(), idle, Measure::IdleCpu));
    rows
}

#[tokio::main]
async fn main() {
    let filters: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let is_selected = |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    println!("| Row | Channels | ractor | Own threads | / channels | `on_runtime` | / channels |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, load, measure) in list_rows() {
        if !is_selected(&name) {
            continue;
        }
        let mut samples = KINDS.map(|_| Vec::new());
        for round in 0..ROUND_COUNT {
            for index in (0..KINDS.len()).map(|offset| (round + offset) % KINDS.len()) {
                samples[index].push(take_sample(KINDS[index], load, measure).await);
            }
        }
        let [channels, ractor, own, host] = samples.map(find_median);
        let (own_ratio, host_ratio) = (own / channels, host / channels);
        println!("| {name} | {channels:.0} | {ractor:.0} | {own:.0} | {own_ratio:.2} | {host:.0} | {host_ratio:.2} |");
    }
    let name = "Ping-pong in `run_async`, timer delay in µs";
    if is_selected(name) {
        let mut samples = [Vec::new(), Vec::new()];
        for index in (0..2).cycle().take(2 * ROUND_COUNT) {
            samples[index].push(measure_ping_pong_timer_delay(index == 1).await);
        }
        let [channels, host] = samples.map(find_median);
        println!("| {name} | {channels:.0} | | | | {host:.0} | {:.2} |", host / channels);
    }
}
