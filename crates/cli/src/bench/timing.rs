//! How a row is timed, always by the slowest rank's clock. `benches/peer.c` uses the same methods.

use std::task::{Context, Poll, Waker};
use std::time::Instant;

use rankwire::Result;
use rankwire::prelude::*;

const LEAST_SECONDS: f64 = 0.015;
const RUNS: usize = 5;
const WARM_UP_STEP_COUNT: usize = 2;
const MIN_STEP_COUNT: usize = 4;
const MIN_APPLICATION_SECONDS: f64 = 0.02;

/// One rank's part of a row.
pub(super) trait Workload {
    async fn repeat(&mut self, repetitions: usize) -> Result<()>;
}

/// Awaits an operation, or in the blocking form waits for it.
macro_rules! complete {
    ($blocking:expr, $operation:expr) => {
        if $blocking { $operation.wait() } else { $operation.await }
    };
}

pub(super) use complete;

/// Runs a body in which every operation is waited for.
pub(super) fn never_pending<T>(body: impl Future<Output = T>) -> T {
    match std::pin::pin!(body).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("the blocking form awaits nothing"),
    }
}

/// The seconds per repetition of a microbenchmark: the median of five runs, each of at least 15 ms.
pub(super) async fn time_microbenchmark(comm: &Comm, blocking: bool, mut workload: impl Workload) -> Result<f64> {
    workload.repeat(1).await?;
    let mut repetitions = 1;
    while time_run(comm, blocking, &mut workload, repetitions).await? <= LEAST_SECONDS {
        repetitions *= 4;
    }
    let mut runs = [0.0; RUNS];
    for run in &mut runs {
        *run = time_run(comm, blocking, &mut workload, repetitions).await?;
    }
    runs.sort_by(f64::total_cmp);
    Ok(runs[RUNS / 2] / repetitions as f64)
}

/// The seconds per application step: the mean of the first run that takes 20 ms. One run is enough, because the
/// comparison takes the median over its rounds.
pub(super) async fn time_application(comm: &Comm, blocking: bool, mut workload: impl Workload) -> Result<f64> {
    workload.repeat(WARM_UP_STEP_COUNT).await?;
    let mut step_count = MIN_STEP_COUNT;
    loop {
        let seconds = time_run(comm, blocking, &mut workload, step_count).await?;
        if seconds >= MIN_APPLICATION_SECONDS {
            return Ok(seconds / step_count as f64);
        }
        // The margin makes a further run unlikely. The bound limits extrapolation from a very short run.
        let growth = (1.25 * MIN_APPLICATION_SECONDS / seconds).min(30.0);
        step_count = (step_count as f64 * growth) as usize + 1;
    }
}

async fn time_run(comm: &Comm, blocking: bool, workload: &mut impl Workload, repetitions: usize) -> Result<f64> {
    complete!(blocking, comm.barrier())?;
    let start = Instant::now();
    workload.repeat(repetitions).await?;
    Ok(complete!(blocking, comm.allreduce(vec![start.elapsed().as_secs_f64()], Max))?[0])
}
