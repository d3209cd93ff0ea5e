//! One rank's end of a network transport.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Taken, Wakes};
use rankwire_core::{Buffer, Cause, CauseKind, Rank};
use rankwire_ring::ChunkPool;

use crate::backend::{Backend, PollScope};
use crate::inbox::EventQueue;
use crate::progress::Shared;

/// A sparing port polls the back end at each of this many checks after a frame, and then at one in every stride.
const FULL_RATE_CHECK_COUNT: u32 = 256;
const POLL_STRIDE: u32 = 16;
/// The most polls before a rank sleeps on its reactor. What is left after them waits for the progress thread.
const MAX_ARM_POLL_COUNT: u32 = 64;
/// How long a full window of chunks must stand still before the sender copies the rest aside, into fresh memory. A
/// socket takes its data in bursts, far apart compared with a receiver on shared memory.
const STALL_TIMEOUT: Duration = Duration::from_millis(2);

/// One rank's end of a network transport.
pub struct Port<B: Backend> {
    pub(crate) shared: Arc<Shared<B>>,
    rank: Rank,
    size: usize,
    chunk_pool: ChunkPool,
    /// When a window was last found full: its peer, its count of consumed chunks, and since when those have held.
    stall: Option<(Rank, u64, Instant)>,
    /// What `lease` reports as the peer's progress.
    progress_count: u64,
    /// Zero on a host's runtime, whose other tasks must not wait for the network.
    stall_timeout: Duration,
    /// Taken from the inbox and not yet delivered.
    queue: EventQueue,
    /// For a sparing port, the checks since it last sent or received.
    idle_check_count: Option<u32>,
    /// The caller has been given the back end's event descriptor, and has yet to say that a reactor watches it.
    is_descriptor_unconfirmed: bool,
    is_closed: bool,
}

impl<B: Backend> Port<B> {
    pub(crate) fn new(shared: Arc<Shared<B>>, rank: Rank, size: usize) -> Port<B> {
        let chunk_pool = ChunkPool::new(B::LIMITS.chunk, B::CHUNK_WINDOW);
        Port {
            shared,
            rank,
            size,
            chunk_pool,
            stall: None,
            progress_count: 0,
            stall_timeout: STALL_TIMEOUT,
            queue: EventQueue::default(),
            idle_check_count: None,
            is_descriptor_unconfirmed: false,
            is_closed: false,
        }
    }

    /// For a rank that also has faster transports. Polling the back end can take a system call, so while nothing travels
    /// this way, most polls only take what others have brought in.
    pub fn poll_sparingly(&mut self) {
        self.idle_check_count = Some(0);
    }

    /// Takes what has arrived. The queue must be empty.
    #[inline]
    fn refill_queue(&mut self) {
        let should_poll =
            self.idle_check_count.is_none_or(|n| n < FULL_RATE_CHECK_COUNT || n.is_multiple_of(POLL_STRIDE));
        self.shared.with_driver(|driver| {
            if driver.hub.state.get_inbox(self.rank).queue.is_empty() && (should_poll || driver.hub.has_work()) {
                driver.poll_for_rank(PollScope::Likely);
            }
            let state = &mut driver.hub.state;
            state.end_bursts();
            if !state.get_inbox(self.rank).queue.is_empty() {
                self.queue.refill_from(&mut state.get_inbox(self.rank).queue);
            }
        });
        self.idle_check_count =
            self.idle_check_count.map(|n| if self.queue.is_empty() { n.wrapping_add(1) } else { 0 });
    }

    fn end(&mut self, fate: &Fate) {
        if !std::mem::replace(&mut self.is_closed, true)
            && let Some((inbox, is_last)) =
                self.shared.with_driver(|driver| (driver.hub.end_rank(self.rank, fate), driver.hub.state.has_ended()))
        {
            drop(inbox);
            if is_last {
                self.shared.leave();
            }
        }
    }
}

impl<B: Backend> Communicator for Port<B> {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn limits(&self, _to: Rank) -> Limits {
        B::LIMITS
    }

    fn start(&mut self, alarm: Waker) {
        self.shared.with_driver(|driver| driver.hub.state.get_inbox(self.rank).alarm = Some(alarm));
    }

    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, _: &mut Wakes) {
        self.idle_check_count = self.idle_check_count.and(Some(0));
        self.shared.with_driver(|driver| driver.hub.send(self.rank, to, header, payload));
    }

    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        self.shared.with_driver(|driver| driver.poll_for_rank(PollScope::Likely));
        // A whole chunk for a much shorter payload would hold more memory than the budget is charged for.
        let is_short = len < B::LIMITS.chunk - B::LIMITS.chunk / 8;
        let outcome = if is_short { Ok(self.chunk_pool.spare(to, len)) } else { self.chunk_pool.lease(to, len) };
        outcome.map_err(|consumed_count| {
            let has_progressed = self.stall.take_if(|it| (it.0, it.1) != (to, consumed_count)).is_some();
            let (.., since) = self.stall.get_or_insert_with(|| (to, consumed_count, Instant::now()));
            self.progress_count += u64::from(has_progressed || since.elapsed() < self.stall_timeout);
            self.progress_count
        })
    }

    fn spare(&mut self, to: Rank, len: usize) -> Buffer {
        self.chunk_pool.spare(to, len)
    }

    fn watch(&mut self, peer: Rank) {
        self.shared.with_driver(|driver| driver.hub.watch(peer));
    }

    fn ready(&mut self) -> bool {
        if self.queue.is_empty() {
            self.refill_queue();
        }
        !self.queue.is_empty()
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        if self.queue.deliver(sink).is_continue() {
            self.refill_queue();
            let _ = self.queue.deliver(sink);
        }
    }

    fn take(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Taken {
        if !self.ready() {
            return Taken::Nothing;
        }
        self.queue.take_short(from, header, buffer).map_or(Taken::Other, Taken::Bytes)
    }

    fn arm(&mut self) -> bool {
        if !self.queue.is_empty() {
            return false;
        }
        let outcome = self.shared.with_driver(|driver| {
            driver.hub.flush_batches(false);
            let has_reactor = driver.hub.state.get_inbox(self.rank).has_reactor;
            // A reactor reports only new events, so none may be left.
            for _ in 0..if has_reactor { MAX_ARM_POLL_COUNT } else { 0 } {
                if !driver.hub.state.get_inbox(self.rank).queue.is_empty() || !driver.poll_for_rank(PollScope::All) {
                    break;
                }
            }
            let needs_thread = !has_reactor || !driver.hub.backend.arm();
            let inbox = driver.hub.state.get_inbox(self.rank);
            let was_armed = std::mem::replace(&mut inbox.is_armed, inbox.queue.is_empty());
            (inbox.is_armed, inbox.is_armed && !was_armed && needs_thread && driver.is_ignoring_arrivals)
        });
        let (is_armed, needs_thread) = outcome.unwrap_or((true, false));
        if needs_thread {
            self.shared.wake_thread();
        }
        is_armed
    }

    fn open_wakeup_descriptors(&mut self) -> Vec<OwnedFd> {
        self.stall_timeout = Duration::ZERO;
        let descriptor = self.shared.with_driver(|driver| driver.hub.backend.open_event_descriptor().ok()?);
        let descriptors = Vec::from_iter(descriptor.flatten());
        self.is_descriptor_unconfirmed = !descriptors.is_empty();
        descriptors
    }

    /// While the reactor is busy, the progress thread takes over at its next check. So `is_watched` does not matter.
    fn set_descriptor_watched(&mut self, _is_watched: bool) {
        if std::mem::take(&mut self.is_descriptor_unconfirmed) {
            self.shared.with_driver(|driver| driver.hub.state.get_inbox(self.rank).has_reactor = true);
        }
    }

    fn acknowledge_wakeup(&mut self) {
        self.shared.with_driver(|driver| {
            driver.hub.state.get_inbox(self.rank).is_armed = false;
            driver.poll_for_rank(PollScope::All);
        });
    }

    fn close(mut self: Box<Self>, fate: &Fate) {
        self.end(fate);
    }
}

impl<B: Backend> Drop for Port<B> {
    fn drop(&mut self) {
        self.end(&Fate::Failed(Cause::new(CauseKind::Killed, "its world was dropped before it ran")));
    }
}
