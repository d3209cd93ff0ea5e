//! A process's two sleeping threads. One sets off its ranks' alarms; the other waits for other processes to die.
//!
//! They are two because a futex, which lets any rank wake any other without a descriptor for each, cannot be polled.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rankwire_core::Result;
use rustix::thread::futex;

use crate::board::Witness;
use crate::link::{Link, Watcher};
use crate::segment::Segment;
use crate::{LocalRank, lock};

/// How long a backlog is left to the two ranks themselves before the threads step in.
const TICK: Duration = Duration::from_millis(1);
/// The thread goes on ticking for this long after a backlog, so that a run of bursts does not wake it for each.
const LINGER: u32 = 8;

/// What a rank's port shares with the thread.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct AlarmState {
    pub alarm: Mutex<Option<Waker>>,
    /// The port has a backlog that nobody has promised to wake it for.
    needs_tick: AtomicBool,
    /// The thread, not the rank, is behind the next poll.
    pub standing_in: AtomicBool,
}

struct Shared {
    segment: Arc<Segment>,
    local_ranks: Range<LocalRank>,
    alarm_states: Box<[AlarmState]>,
    ticking: AtomicBool,
    stop: AtomicBool,
}

/// Shared by the ports of a process. Dropping it stops the threads.
pub(crate) struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    _watcher: Watcher,
}

impl Service {
    /// Serves `local_ranks`. When one of `links` breaks, the ranks beside it are declared dead.
    pub fn start(
        segment: Arc<Segment>,
        local_ranks: Range<LocalRank>,
        mut links: Vec<(Link, Vec<LocalRank>)>,
    ) -> Result<Service> {
        let watched = segment.clone();
        let _watcher = Watcher::start("rankwire-watch", move |stop| {
            while let Some(broken) = stop.wait(links.iter().map(|(link, _)| link), None, None) {
                for index in broken.into_iter().rev() {
                    watched.end(links.swap_remove(index).1, Witness::Peer);
                }
            }
        })?;
        let alarm_states = local_ranks.clone().map(|_| AlarmState::default()).collect();
        let shared = Arc::new(Shared { segment, local_ranks, alarm_states, ticking: false.into(), stop: false.into() });
        let served = shared.clone();
        let thread = std::thread::Builder::new().name("rankwire-shm".into()).spawn(move || served.run())?;
        Ok(Service { shared, thread: Some(thread), _watcher })
    }

    pub fn get_alarm_state(&self, local_rank: LocalRank) -> &AlarmState {
        &self.shared.alarm_states[local_rank - self.shared.local_ranks.start]
    }

    /// Says whether the rank's alarm is to be set off every so often.
    pub fn tick(&self, local_rank: LocalRank, wanted: bool) {
        let needs_tick = &self.get_alarm_state(local_rank).needs_tick;
        if needs_tick.load(Relaxed) != wanted {
            needs_tick.store(wanted, SeqCst);
            if wanted && !self.shared.ticking.swap(true, SeqCst) {
                self.shared.segment.rouse(local_rank);
            }
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        self.shared.segment.rouse(self.shared.local_ranks.start);
        // An alarm calls the program's wakers, which may drop anything.
        let thread = self.thread.take().filter(|thread| thread.thread().id() != std::thread::current().id());
        let _ = thread.map(JoinHandle::join);
    }
}

impl Shared {
    fn run(&self) {
        let bell = &self.segment.control(self.local_ranks.start).bell;
        let (mut next_tick, mut quiet_ticks) = (None, 0);
        loop {
            let rung = bell.load(SeqCst);
            if self.stop.load(SeqCst) {
                return;
            }
            let tick = next_tick.take_if(|next| *next <= Instant::now()).is_some();
            for (local_rank, alarm_state) in self.local_ranks.clone().zip(&self.alarm_states) {
                let due = tick && alarm_state.needs_tick.load(SeqCst);
                if self.segment.control(local_rank).summoned.swap(0, SeqCst) != 0 || due {
                    alarm_state.standing_in.store(true, Relaxed);
                    let alarm = lock(&alarm_state.alarm).clone();
                    alarm.into_iter().for_each(Waker::wake);
                }
                quiet_ticks = if due { 0 } else { quiet_ticks };
            }
            quiet_ticks += u32::from(tick);
            if quiet_ticks > LINGER {
                quiet_ticks = 0;
                self.ticking.store(false, SeqCst);
                self.ticking
                    .fetch_or(self.alarm_states.iter().any(|alarm_state| alarm_state.needs_tick.load(SeqCst)), SeqCst);
            }
            let timeout = self.ticking.load(SeqCst).then(|| {
                next_tick.get_or_insert_with(|| Instant::now() + TICK).saturating_duration_since(Instant::now())
            });
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            // Whatever ends the wait, the loop looks at everything again.
            let _ = futex::wait(bell, futex::Flags::empty(), rung, timeout.as_ref());
        }
    }
}
