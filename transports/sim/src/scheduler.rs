//! Plays the agenda, one event at a time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use rankwire_core::transport::Fate;
use rankwire_core::{Endpoint, Rank, Snapshot, stable_hash};

use crate::Problem;
use crate::network::{Event, Net};

pub(crate) type Life<'a> = Pin<Box<dyn Future<Output = Fate> + 'a>>;

struct Task<'a> {
    life: Life<'a>,
    endpoint: Endpoint,
    waker: Waker,
}

struct Turn(Net, Rank);

impl Wake for Turn {
    fn wake(self: Arc<Self>) {
        self.0.lock().wake(self.1);
    }
}

/// Dropping it stops the ranks that are still running.
pub(crate) struct Scheduler<'a> {
    net: Net,
    tasks: Vec<Option<Task<'a>>>,
    running: usize,
    /// A hash of which rank ran when.
    pub schedule: u64,
}

impl<'a> Scheduler<'a> {
    pub fn new(net: &Net, ranks: impl Iterator<Item = (Endpoint, Life<'a>)>) -> Self {
        let task = |(rank, (endpoint, life))| Task { life, endpoint, waker: Arc::new(Turn(net.clone(), rank)).into() };
        let tasks: Vec<_> = ranks.enumerate().map(task).map(Some).collect();
        Scheduler { net: net.clone(), running: tasks.len(), tasks, schedule: 0 }
    }

    /// Runs until every rank has ended.
    pub fn run(&mut self, step_limit: u64) -> Result<(), Problem> {
        for _ in 0..step_limit {
            if self.running == 0 {
                return Ok(());
            }
            if !self.step() {
                return Err(Problem::Deadlock(self.snapshot()));
            }
        }
        if self.running == 0 { Ok(()) } else { Err(Problem::Endless(self.snapshot())) }
    }

    /// Returns false if nothing is left to happen.
    fn step(&mut self) -> bool {
        let mut network = self.net.lock();
        let Some((slot, event)) = network.agenda.pop_first() else { return false };
        network.now = slot.time;
        let (mut alarm, mut alarms, mut lost, mut turn, mut dead) = (None, Vec::new(), None, None, None);
        match event {
            Event::Turn(rank) => (network.nodes[rank].woken, turn) = (false, Some(rank)),
            Event::Timer(waker) => alarm = Some(waker),
            Event::Frame { from, to, frame } => match network.arrive(slot, from, to, frame) {
                Ok(waker) => alarm = waker,
                Err(frame) => lost = Some(frame),
            },
            Event::News { about, to } => alarm = network.tell(about, to),
            Event::Wave { about, first, done } => alarms = network.wave(about, first, done),
            Event::Fault(fault) => network.inject(fault),
            Event::Reap(rank) => dead = Some(rank),
        }
        drop(network);
        drop(lost);
        alarm.into_iter().chain(alarms).for_each(Waker::wake);
        if let Some(rank) = turn
            && let Some(Task { life, waker, .. }) = &mut self.tasks[rank]
        {
            self.schedule = stable_hash(&[self.schedule, rank as u64, slot.time]);
            dead = life.as_mut().poll(&mut Context::from_waker(waker)).is_ready().then_some(rank);
        }
        self.running -= usize::from(dead.and_then(|rank| self.tasks[rank].take()).is_some());
        true
    }

    fn snapshot(&self) -> Snapshot {
        let running = self.tasks.iter().enumerate().filter_map(|(rank, task)| Some((rank, task.as_ref()?)));
        Snapshot { ranks: running.map(|(rank, task)| (rank, task.endpoint.waits())).collect() }
    }
}

impl Drop for Scheduler<'_> {
    fn drop(&mut self) {
        self.tasks.clear();
        // Its wakers hold the network.
        let agenda = std::mem::take(&mut self.net.lock().agenda);
        drop(agenda);
    }
}
