//! The simulated world: an agenda of events in virtual time, and each rank's place in the network.
//!
//! Nothing that could call back, such as a waker or a payload's destructor, runs under the lock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use rankwire_core::transport::{Fate, Header};
use rankwire_core::{Buffer, Cause, CauseKind, Rank};
use rustc_hash::FxHashMap;

use crate::faults::{Fault, When};
use crate::rng::SeededRng;

/// Delays span this many powers of two, so that one message can overtake a long chain of others.
const OCTAVES: u64 = 10;
/// News of a failure reaches the world in this many waves. One event stands for all, so memory does not grow with pairs.
const WAVES: usize = 16;
/// How many of the failures that a rank had heard of are reported ahead of its own end.
const MAX_RELAYED_FAILURES: usize = 8;

#[derive(Clone)]
pub(crate) struct Net(Arc<Mutex<Network>>);

impl Net {
    pub fn new(network: Network) -> Net {
        Net(Arc::new(Mutex::new(network)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A place in the agenda.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot {
    /// In nanoseconds.
    pub time: u64,
    number: u64,
}

pub(crate) enum Event {
    /// The rank is polled.
    Turn(Rank),
    Timer(Waker),
    Frame {
        from: Rank,
        to: Rank,
        frame: Box<Frame>,
    },
    /// `to` learns that `about` has ended or is cut off.
    News {
        about: Rank,
        to: Rank,
    },
    /// News of `about` goes to the next ranks of a round that began at `first`.
    Wave {
        about: Rank,
        first: Rank,
        done: usize,
    },
    Fault(Fault),
    /// A killed rank's body is dropped.
    Reap(Rank),
}

pub(crate) struct Frame {
    pub header: Header,
    pub bytes: Buffer,
    pub inline: bool,
}

pub(crate) enum Arrival {
    Frame(Box<Frame>),
    Gone(Fate),
}

#[derive(Default)]
pub(crate) struct Node {
    pub inbox: VecDeque<(Rank, Arrival)>,
    pub alarm: Option<Waker>,
    pub armed: bool,
    pub fate: Option<Fate>,
    /// It has a turn in the agenda.
    pub woken: bool,
    /// The longest that it waits for a turn.
    lag: u64,
    host: usize,
    /// Ranks on different sides cannot reach each other.
    side: u64,
    watchers: Vec<Rank>,
    /// The first failures that it was told of.
    heard: Vec<Rank>,
}

pub(crate) struct Network {
    pub now: u64,
    pub agenda: BTreeMap<Slot, Event>,
    pub nodes: Vec<Node>,
    pub rng: SeededRng,
    pub messages: u64,
    pub bytes: u64,
    pub inter_host_messages: u64,
    pub inter_host_bytes: u64,
    /// Ranks that a fault has killed.
    pub killed: Vec<Rank>,
    slots: u64,
    /// The longest that a frame takes.
    latency: u64,
    /// The slot of the last frame on its way between two ranks, which later ones may not overtake.
    last_frames: FxHashMap<(Rank, Rank), Slot>,
    /// Faults that wait for a count of messages, with the soonest last.
    counted: Vec<(u64, Fault)>,
    sides: u64,
}

impl Network {
    /// The seed also picks how slow the network and each rank are, so that seeds differ in kind.
    pub fn new(hosts: impl Iterator<Item = usize>, seed: u64, max_delay: u64, faults: &[(Fault, When)]) -> Network {
        let mut rng = SeededRng::new(seed);
        let (latency, lag) =
            (rng.sample_log_uniform(max_delay, OCTAVES / 2), rng.sample_log_uniform(max_delay, OCTAVES));
        let nodes =
            hosts.map(|host| Node { host, lag: rng.sample_log_uniform(lag, OCTAVES / 2), ..Node::default() }).collect();
        let (now, agenda, messages, bytes, killed, slots, last_frames, counted, sides) = Default::default();
        let mut network = Network {
            now,
            agenda,
            nodes,
            rng,
            messages,
            bytes,
            inter_host_messages: 0,
            inter_host_bytes: 0,
            killed,
            slots,
            latency,
            last_frames,
            counted,
            sides,
        };
        for (fault, when) in faults {
            match network.rng.sample_range(when.range.clone()) {
                count @ 1.. if when.counts_messages => network.counted.push((count, fault.clone())),
                time => network.after(time, Event::Fault(fault.clone())),
            }
        }
        network.counted.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
        (0..network.nodes.len()).for_each(|rank| network.wake(rank));
        network
    }

    pub fn slot_after(&mut self, delay: u64) -> Slot {
        self.slots += 1;
        Slot { time: self.now.saturating_add(delay), number: self.slots }
    }

    fn after(&mut self, delay: u64, event: Event) {
        let slot = self.slot_after(delay);
        self.agenda.insert(slot, event);
    }

    fn delay(&mut self) -> u64 {
        self.rng.sample_log_uniform(self.latency, OCTAVES)
    }

    /// How long it is until the last frame from `from` reaches `to`, if one is on its way.
    fn in_flight(&self, from: Rank, to: Rank) -> Option<u64> {
        self.last_frames.get(&(from, to)).map(|slot| slot.time - self.now)
    }

    pub fn wake(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.nodes[rank].woken, true) {
            let delay = self.rng.sample_log_uniform(self.nodes[rank].lag, OCTAVES);
            self.after(delay, Event::Turn(rank));
        }
    }

    /// Hands the frame back if its sender has been killed.
    pub fn send(&mut self, from: Rank, to: Rank, frame: Box<Frame>) -> Option<Box<Frame>> {
        if self.nodes[from].fate.is_some() {
            return Some(frame);
        }
        self.messages += 1;
        self.bytes += frame.bytes.len() as u64;
        if self.nodes[from].host != self.nodes[to].host {
            self.inter_host_messages += 1;
            self.inter_host_bytes += frame.bytes.len() as u64;
        }
        let delay = self.delay().max(self.in_flight(from, to).unwrap_or(0));
        let slot = self.slot_after(delay);
        self.last_frames.insert((from, to), slot);
        self.agenda.insert(slot, Event::Frame { from, to, frame });
        while let Some((_, fault)) = self.counted.pop_if(|(count, _)| *count <= self.messages) {
            self.inject(fault);
        }
        None
    }

    /// Returns the alarm if it must go off, or the frame if it is lost.
    pub fn arrive(&mut self, slot: Slot, from: Rank, to: Rank, frame: Box<Frame>) -> Result<Option<Waker>, Box<Frame>> {
        if self.last_frames.get(&(from, to)) == Some(&slot) {
            self.last_frames.remove(&(from, to));
        }
        if self.nodes[to].fate.is_some() || self.nodes[from].side != self.nodes[to].side {
            return Err(frame);
        }
        let urgent = frame.header.is_urgent();
        self.nodes[to].inbox.push_back((from, Arrival::Frame(frame)));
        Ok(self.ring(to, urgent))
    }

    fn ring(&mut self, rank: Rank, urgent: bool) -> Option<Waker> {
        let node = &mut self.nodes[rank];
        if std::mem::take(&mut node.armed) || urgent { node.alarm.clone() } else { None }
    }

    pub fn watch(&mut self, watcher: Rank, rank: Rank) {
        match self.nodes[rank].fate {
            Some(Fate::Finished) => self.send_news(rank, watcher),
            Some(Fate::Failed(_)) => {}
            None => self.nodes[rank].watchers.push(watcher),
        }
    }

    /// Does nothing to a rank that has ended already.
    pub fn end(&mut self, rank: Rank, fate: &Fate) {
        if self.nodes[rank].fate.is_some() {
            return;
        }
        self.nodes[rank].fate = Some(fate.clone());
        let watchers = std::mem::take(&mut self.nodes[rank].watchers);
        match fate {
            Fate::Finished => watchers.into_iter().for_each(|watcher| self.send_news(rank, watcher)),
            Fate::Failed(_) => self.start_waves(rank),
        }
    }

    fn send_news(&mut self, about: Rank, to: Rank) {
        let delay = self.delay();
        self.after(delay, Event::News { about, to });
    }

    fn start_waves(&mut self, about: Rank) {
        let (first, delay) = (self.rng.sample_index(self.nodes.len()), self.delay());
        self.after(delay, Event::Wave { about, first, done: 0 });
    }

    /// Returns the alarms that must go off.
    pub fn wave(&mut self, about: Rank, first: Rank, done: usize) -> Vec<Waker> {
        let size = self.nodes.len();
        let reached = size.min(done + size.div_ceil(WAVES));
        if reached < size {
            let delay = self.delay() / size.min(WAVES) as u64;
            self.after(delay, Event::Wave { about, first, done: reached });
        }
        (done..reached).filter_map(|place| self.tell(about, (first + place) % size)).collect()
    }

    /// How `rank` looks from `to`, unless it is running and within reach.
    fn fate_seen_from(&self, rank: Rank, to: Rank) -> Option<Fate> {
        if self.nodes[rank].side == self.nodes[to].side {
            return self.nodes[rank].fate.clone();
        }
        Some(Fate::Failed(Cause::new(CauseKind::Unreachable, "the simulation cut it off")))
    }

    /// Reports a rank's end after its last frame, and after the failures that may have been the reason for it. Returns
    /// the alarm if it must go off.
    pub fn tell(&mut self, about: Rank, to: Rank) -> Option<Waker> {
        if self.nodes[to].fate.is_some() {
            return None;
        }
        self.fate_seen_from(about, to)?;
        let reachable = self.nodes[about].side == self.nodes[to].side;
        let reasons = self.nodes[about].heard.iter().filter(|_| reachable);
        let subjects: Vec<Rank> = reasons.copied().chain([about]).collect();
        if let Some(delay) = subjects.iter().filter_map(|&subject| self.in_flight(subject, to)).max() {
            self.after(delay, Event::News { about, to });
            return None;
        }
        for subject in subjects {
            let Some(fate) = self.fate_seen_from(subject, to) else { continue };
            let node = &mut self.nodes[to];
            if node.heard.contains(&subject) {
                continue;
            }
            if fate != Fate::Finished && node.heard.len() < MAX_RELAYED_FAILURES {
                node.heard.push(subject);
            }
            node.inbox.push_back((subject, Arrival::Gone(fate)));
        }
        let urgent = self.rng.sample_bool();
        self.ring(to, urgent)
    }

    pub fn inject(&mut self, fault: Fault) {
        let running: Vec<Rank> = (0..self.nodes.len()).filter(|&rank| self.nodes[rank].fate.is_none()).collect();
        match fault {
            Fault::Kill(rank) => {
                let victim = rank.or_else(|| running.get(self.rng.sample_index(running.len())).copied());
                if let Some(victim) = victim.filter(|victim| running.contains(victim)) {
                    self.killed.push(victim);
                    self.end(victim, &Fate::Failed(killed()));
                    self.after(0, Event::Reap(victim));
                }
            }
            Fault::Partition(ranks) => {
                // Each side that the cut goes through becomes two.
                let mut sides = FxHashMap::default();
                let old: Vec<u64> = ranks.iter().map(|&rank| self.nodes[rank].side).collect();
                for (rank, old) in ranks.into_iter().zip(old) {
                    self.sides += 1;
                    self.nodes[rank].side = *sides.entry(old).or_insert(self.sides);
                }
                running.into_iter().for_each(|rank| self.start_waves(rank));
            }
        }
    }
}

pub(crate) fn killed() -> Cause {
    Cause::new(CauseKind::Killed, "the simulation injected that")
}
