//! What a service tells the `metrics` crate.

use std::sync::Arc;
use std::time::Instant;

use metrics::{Counter, Gauge, Histogram, Unit, counter, gauge, histogram};
use rankwire_core::{Error, Rank, Step};

const REQUESTS: &str = "rankwire_requests_total";
const DURATION: &str = "rankwire_request_duration_seconds";
const QUEUE_DEPTH: &str = "rankwire_queue_depth";
const RESTARTS: &str = "rankwire_restarts_total";

#[derive(Clone, Copy)]
pub(super) enum RequestKind {
    Call,
    Send,
    CallAll,
}

const KIND_LABELS: [&str; 3] = ["call", "send", "call_all"];

#[derive(Clone, Copy)]
enum Outcome {
    Ok,
    Error,
    Timeout,
    Refused,
    Cancelled,
}

const OUTCOME_LABELS: [&str; 5] = ["ok", "error", "timeout", "refused", "cancelled"];

pub(super) struct Telemetry {
    name: Arc<str>,
    kinds: [KindMetrics; KIND_LABELS.len()],
}

struct KindMetrics {
    counts: [Counter; OUTCOME_LABELS.len()],
    duration: Histogram,
}

impl Telemetry {
    pub fn new(name: Arc<str>) -> Telemetry {
        metrics::describe_counter!(REQUESTS, "Requests of this process's callers that have ended");
        metrics::describe_histogram!(DURATION, Unit::Seconds, "How long those callers waited");
        metrics::describe_gauge!(QUEUE_DEPTH, "Requests that wait for a rank to begin them");
        metrics::describe_counter!(RESTARTS, "Restarts of a rank");
        let register = |kind: &'static str| KindMetrics {
            counts: OUTCOME_LABELS
                .map(|outcome| counter!(REQUESTS, "service" => name.clone(), "kind" => kind, "outcome" => outcome)),
            duration: histogram!(DURATION, "service" => name.clone(), "kind" => kind),
        };
        Telemetry { kinds: KIND_LABELS.map(register), name }
    }

    pub fn register_queue_depth(&self, rank: Rank) -> Gauge {
        gauge!(QUEUE_DEPTH, "service" => self.name.clone(), "rank" => rank.to_string())
    }

    pub fn register_restarts(&self, rank: Rank) -> Counter {
        counter!(RESTARTS, "service" => self.name.clone(), "rank" => rank.to_string())
    }

    pub fn start_request(&self, kind: RequestKind) -> RequestTimer<'_> {
        RequestTimer { metrics: &self.kinds[kind as usize], start: Instant::now(), outcome: Outcome::Cancelled }
    }
}

/// Records a request as it is dropped.
pub(super) struct RequestTimer<'a> {
    metrics: &'a KindMetrics,
    start: Instant,
    outcome: Outcome,
}

impl RequestTimer<'_> {
    pub fn finish<T>(mut self, result: &Step<T>) {
        self.outcome = match result.as_ref().map_err(Box::as_ref) {
            Ok(_) => Outcome::Ok,
            Err(Error::Timeout) => Outcome::Timeout,
            Err(Error::QueueFull { .. } | Error::ShuttingDown) => Outcome::Refused,
            Err(_) => Outcome::Error,
        };
    }
}

impl Drop for RequestTimer<'_> {
    fn drop(&mut self) {
        self.metrics.counts[self.outcome as usize].increment(1);
        self.metrics.duration.record(self.start.elapsed());
    }
}
