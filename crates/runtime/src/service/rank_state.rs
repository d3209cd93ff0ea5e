//! What a rank's queue, its handlers and its endpoint share, across all its incarnations.
//!
//! A handler may call collectives on a communicator that is not its request's. This keeps those of different requests
//! from being matched with each other.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;
use rankwire_core::{CollectiveCheck, RequestSource, get_thread_id};

const FAN_OUT_REFUSAL: &str = "began a collective in a request to one rank, where a cancellation could have it \
                               matched with another request's; use `Service::call_all`";

/// Detects a program that makes a collective of separate requests to several ranks, and cancels one of them.
pub(super) struct FanOutDetector {
    /// How many ranks have begun a collective in a request to them alone.
    rank_count: AtomicUsize,
    has_lost_request: AtomicBool,
}

impl FanOutDetector {
    /// It assumes the worst of what it cannot see: the ranks of other processes, and in a distributed service their callers.
    pub fn new(has_other_processes: bool, is_distributed: bool) -> FanOutDetector {
        let rank_count = usize::from(has_other_processes || is_distributed).into();
        FanOutDetector { rank_count, has_lost_request: is_distributed.into() }
    }
}

/// The last request that a rank has taken, until that has a reply. Below 2⁶³ it is the id of one to all ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CurrentRequest(pub u64);

impl CurrentRequest {
    pub const NONE: CurrentRequest = CurrentRequest(u64::MAX);
    /// It is to all ranks, and began before the last restart.
    pub const EXPIRED: CurrentRequest = CurrentRequest(u64::MAX - 1);

    /// A request to this rank alone, by the key of its call.
    #[inline]
    pub fn single(key: usize) -> CurrentRequest {
        CurrentRequest(1 << 63 | key as u64)
    }
}

pub(super) struct RankState {
    /// A request has arrived since the rank's driver last checked.
    signal: CachePadded<AtomicBool>,
    current_request: AtomicU64,
    /// The name of its communicator, if it is to all ranks.
    comm_name: AtomicU64,
    /// The thread that is polling the rank's own task, or 0. Collectives of other tasks belong to no request.
    polling_thread: AtomicUsize,
    is_counted: AtomicBool,
    detector: Arc<FanOutDetector>,
}

impl RankState {
    pub fn new(detector: Arc<FanOutDetector>) -> RankState {
        let (signal, comm_name, polling_thread, is_counted) = Default::default();
        let current_request = CurrentRequest::NONE.0.into();
        RankState { signal, current_request, comm_name, polling_thread, is_counted, detector }
    }

    #[inline]
    pub fn raise_signal(&self) {
        self.signal.store(true, Relaxed);
    }

    #[inline]
    pub fn set_current_request(&self, request: CurrentRequest) {
        self.current_request.store(request.0, Relaxed);
    }

    #[inline]
    pub fn set_comm_name(&self, name: u64) {
        self.comm_name.store(name, Relaxed);
    }

    /// Notes that `request` has a reply.
    #[inline]
    pub fn end_request(&self, request: CurrentRequest) {
        if self.current_request.load(Relaxed) == request.0 {
            self.set_current_request(CurrentRequest::NONE);
        }
    }

    /// Runs one poll of the rank's own task.
    #[inline]
    pub fn poll_in_rank_task<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.polling_thread.store(get_thread_id(), Relaxed);
        let output = poll();
        self.polling_thread.store(0, Relaxed);
        output
    }

    /// Notes that a request to one rank was cancelled or refused.
    #[cold]
    pub fn record_lost_request(&self) {
        if !self.detector.has_lost_request.load(SeqCst) {
            self.detector.has_lost_request.store(true, SeqCst);
        }
    }

    fn is_in_broken_fan_out(&self) -> bool {
        let FanOutDetector { rank_count, has_lost_request } = &*self.detector;
        if !self.is_counted.swap(true, Relaxed) {
            rank_count.fetch_add(1, SeqCst);
        }
        rank_count.load(SeqCst) > 1 && has_lost_request.load(SeqCst)
    }
}

impl RequestSource for RankState {
    fn take_signal(&self) -> bool {
        // No swap, which would wait for the cache line: a signal that this overwrites is for a request in the queue already.
        self.signal.load(Relaxed).then(|| self.signal.store(false, Relaxed)).is_some()
    }

    fn check_collective(&self) -> CollectiveCheck {
        match CurrentRequest(self.current_request.load(Relaxed)) {
            _ if self.polling_thread.load(Relaxed) != get_thread_id() => CollectiveCheck::Allow,
            CurrentRequest::NONE => CollectiveCheck::Allow,
            CurrentRequest::EXPIRED => CollectiveCheck::Expired,
            CurrentRequest(id) if id >> 63 == 0 => {
                CollectiveCheck::BindToRequest { id, comm_name: self.comm_name.load(Relaxed) }
            }
            _ if self.is_in_broken_fan_out() => CollectiveCheck::Poison(FAN_OUT_REFUSAL),
            _ => CollectiveCheck::Allow,
        }
    }
}
