//! One rank's engine behind its lock, shared between the threads and tasks that call it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::engine::Engine;
use super::poll_owner::{PollOwner, get_poll_owner};
use super::timer::{Timer, TimerKind, TimerSet};
use crate::protocol::{Context, OperationId, compute_epoch_id};
use crate::sync::{BiasedLock, Guard};
use crate::transport::Communicator;
use crate::{RequestSource, Settings};

/// How long an operation can go unserved because the driver that it counts on is held up by other code.
const BACKSTOP_DELAY: Duration = Duration::from_millis(2);
/// How long an operation may wait before its peer is queried. It is multiplied by the ranks on a core, up to a limit,
/// so that their timers take little of that core.
const SLOW_WAIT_DELAY: Duration = Duration::from_millis(10);
const MAX_SLOW_WAIT_FACTOR: usize = 100;
/// Added for each receive that the timer has to visit, so that it never takes much of the time.
const SLOW_WAIT_DELAY_PER_RECEIVE: Duration = Duration::from_nanos(100);
/// Far longer than a failing rank takes from dropping its communicators to reporting its failure.
const DROP_NOTICE_DELAY: Duration = Duration::from_millis(100);

/// Aligned so that no two ranks share a cache line.
#[repr(align(128))]
pub(crate) struct Shared {
    /// Held only for work that cannot block.
    pub(super) engine: BiasedLock<Engine>,
    /// Copies of the engine's state, which are written under the lock and read without it.
    event_count: AtomicU32,
    pub(super) has_ready_tasks: AtomicBool,
    pub(super) has_unadopted_tasks: AtomicBool,
    /// Counts operations, so that a rank whose calls never wait still yields.
    pub completed_count: AtomicU32,
    timers: [Timer; TimerKind::ALL.len()],
    pub settings: Settings,
    pub world: Arc<Context>,
    /// Only for the rank of a service.
    pub request_source: OnceLock<Arc<dyn RequestSource>>,
}

impl Shared {
    pub(super) fn new(transport: Box<dyn Communicator>, settings: Settings) -> Shared {
        let epoch_id = compute_epoch_id(&transport.list_restart_counts());
        Shared {
            world: Arc::new(Context::world(transport.rank(), transport.size(), epoch_id)),
            engine: BiasedLock::new(Engine::new(transport, &settings, epoch_id)),
            request_source: OnceLock::new(),
            event_count: AtomicU32::new(0),
            has_ready_tasks: AtomicBool::new(false),
            has_unadopted_tasks: AtomicBool::new(false),
            completed_count: AtomicU32::new(0),
            timers: Default::default(),
            settings,
        }
    }

    #[inline(always)]
    pub fn lock<'a>(self: &'a Arc<Self>) -> Locked<'a> {
        Locked { shared: self, engine: Some(self.engine.lock()) }
    }

    #[inline]
    pub(super) fn get_event_count(&self) -> u32 {
        self.event_count.load(Acquire)
    }

    #[cold]
    fn start_timers(self: &Arc<Self>, kinds: TimerSet, receive_count: usize) {
        for kind in TimerKind::ALL.into_iter().filter(|&kind| kinds.contains(kind)) {
            let delay = match kind {
                TimerKind::Backstop => BACKSTOP_DELAY,
                TimerKind::SlowWait => {
                    let factor = self.settings.topology.ranks_per_core().clamp(1, MAX_SLOW_WAIT_FACTOR) as u32;
                    SLOW_WAIT_DELAY * factor + SLOW_WAIT_DELAY_PER_RECEIVE * receive_count as u32
                }
                TimerKind::DropNotice => DROP_NOTICE_DELAY,
            };
            let waker = Arc::new(TimerWaker(Arc::downgrade(self), kind));
            self.timers[kind as usize].start(&*self.settings.clock, delay, waker.into());
        }
    }

    pub(super) fn stop_timers(&self) {
        self.timers.iter().for_each(Timer::stop);
    }
}

struct TimerWaker(Weak<Shared>, TimerKind);

impl Wake for TimerWaker {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.0.upgrade() else { return };
        let mut engine = shared.lock();
        engine.active_timers.remove(self.1);
        match self.1 {
            TimerKind::Backstop => {
                engine.drain();
                engine.serve_sleeping_operations();
            }
            TimerKind::SlowWait => {
                engine.protocol.query_peers();
                if !engine.tasks.ready.is_empty() {
                    engine.offload_ready_tasks();
                }
                if engine.tasks.has_idle_task() && engine.protocol.has_unwatched_collectives() {
                    engine.adopt_idle_tasks();
                }
            }
            TimerKind::DropNotice => engine.protocol.send_drop_notices(),
        }
    }
}

/// The transport's alarm. Whoever sets it off does the rank's matching, so no task depends on another being polled.
impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut engine = self.lock();
        engine.drain();
        engine.serve_sleeping_operations();
    }
}

/// The engine, locked. Queued frames are sent, and wakers called, as it is released.
pub(crate) struct Locked<'a> {
    pub(super) shared: &'a Arc<Shared>,
    /// `None` only inside `drop`.
    engine: Option<Guard<'a, Engine>>,
}

impl Locked<'_> {
    /// Sees to it that `operation` is polled again when it can progress, and that the started ones advance meanwhile.
    #[inline]
    pub fn wait(&mut self, operation: OperationId, waker: &Waker) {
        self.adopt_idle_tasks();
        let owner = get_poll_owner(self.shared, waker);
        self.protocol.set_watched(operation, !matches!(owner, PollOwner::Driver));
        match owner {
            PollOwner::Driver => return,
            PollOwner::Nested => self.request_timer(TimerKind::Backstop),
            PollOwner::Executor => {}
        }
        self.wakers.register(operation, waker);
        if matches!(operation, OperationId::Receive(id) if self.protocol.receives.key(id).needs_query()) {
            self.request_timer(TimerKind::SlowWait);
        }
        if matches!(owner, PollOwner::Executor) {
            self.arm();
        }
    }

    #[inline(never)]
    fn release(shared: &Arc<Shared>, mut guard: Guard<'_, Engine>) {
        let engine = &mut *guard;
        engine.flush();
        if std::mem::take(&mut engine.protocol.notifications.needs_drop_timer) {
            engine.request_timer(TimerKind::DropNotice);
        }
        // A task's owner may not poll it when woken, and an operation that stays asleep would not adopt it.
        if !engine.protocol.notifications.changed.is_empty()
            && engine.has_sleeping_operations()
            && engine.tasks.has_idle_task()
        {
            engine.request_timer(TimerKind::SlowWait);
        }
        let notifications = &mut engine.protocol.notifications;
        notifications.is_dirty = false;
        shared.event_count.store(notifications.event_count, Release);
        if !notifications.changed.is_empty() {
            notifications.changed.drain(..).for_each(|operation| engine.wakers.schedule(operation));
        }
        // There is nearly always one at most.
        let last_waker = engine.wakers.pending.pop();
        let other_wakers = (!engine.wakers.pending.is_empty()).then(|| std::mem::take(&mut engine.wakers.pending));
        let deferred = (!notifications.deferred.is_empty()).then(|| std::mem::take(&mut notifications.deferred));
        let (timers, receive_count) =
            (std::mem::take(&mut engine.requested_timers), engine.protocol.receives.capacity());
        drop(guard);
        if let Some(wakers) = other_wakers {
            wakers.into_iter().for_each(Waker::wake);
        }
        if let Some(waker) = last_waker {
            waker.wake();
        }
        if let Some(deferred) = deferred {
            deferred.into_iter().for_each(|work| work());
        }
        if !timers.is_empty() {
            shared.start_timers(timers, receive_count);
        }
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(engine) = self.engine.take()
            && (engine.protocol.notifications.is_dirty || !engine.wakers.pending.is_empty())
        {
            Locked::release(self.shared, engine);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        self.engine.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("the lock is held")
    }
}
