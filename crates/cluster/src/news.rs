//! Keeps the news of a failure or a poison ahead of its consequences.
//!
//! Each rank hears of a failure by its own route, in its own time. Without care, a rank could see another give up
//! before it sees why, and blame the wrong one. So a rank that knows of failures names them before its next frame, and
//! the receiver holds back what follows until it has heard of them itself. A poison needs no
//! waiting, since it is the same from any rank: one that ends first repeats those that it has had.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::ControlFlow;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use rankwire_core::transport::{Fate, Header, Payload, Sink};
use rankwire_core::{Buffer, Rank};

/// The longest hold. It runs out only if a rank is lost to the sender but not to us.
const PATIENCE: Duration = Duration::from_secs(1);
/// The most failures in one notice. The first ones are the causes.
const NAMED: usize = 64;
/// How many of the latest poisons a rank repeats.
const REPEATED: usize = 16;

enum Held {
    /// What follows waits for this rank's end.
    Until(Rank, Instant),
    Frame(Header, Buffer),
    Gone(Fate),
}

pub(crate) struct News {
    size: usize,
    /// In the order that we heard.
    failed: Vec<u32>,
    /// The ranks that there is no point in waiting for.
    settled: HashSet<Rank>,
    /// How many of the failures each peer has been told.
    told: HashMap<Rank, usize>,
    held: BTreeMap<Rank, VecDeque<Held>>,
    /// Each with its sender, oldest first.
    poisons: VecDeque<(Rank, Header, Vec<u8>)>,
    alarm: Option<Waker>,
    /// When a thread will next set off the alarm.
    reminder: Option<Instant>,
}

impl News {
    pub fn new(size: usize) -> News {
        let (settled, told, held, poisons) = Default::default();
        News { size, failed: Vec::new(), settled, told, held, poisons, alarm: None, reminder: None }
    }

    pub fn start(&mut self, rank: Rank, alarm: Waker) {
        self.settled.insert(rank);
        self.alarm = Some(alarm);
    }

    #[inline]
    pub fn is_bad(&self) -> bool {
        !self.failed.is_empty()
    }

    /// The frame that names the failures which `to` has not had from us. No other frame has a header of zeros.
    pub fn notice(&mut self, to: Rank) -> Option<(Header, Vec<u8>)> {
        let told = self.told.insert(to, self.failed.len()).unwrap_or(0);
        let notice: Vec<_> = self.failed[told..].iter().take(NAMED).flat_map(|rank| rank.to_le_bytes()).collect();
        (!notice.is_empty()).then(|| (Header::zeroed(), notice))
    }

    /// The frames with which others have poisoned communicators, and which `to` may not have had yet.
    pub fn poisons(&self, to: Rank) -> impl Iterator<Item = (&Header, &[u8])> {
        self.poisons.iter().filter(move |(from, ..)| *from != to).map(|(_, header, poison)| (header, &poison[..]))
    }

    #[cold]
    fn note_poison(&mut self, from: Rank, header: &Header, payload: &[u8]) {
        // Its header says only which communicator it is for.
        if self.poisons.iter().all(|(_, known, _)| known != header) {
            if self.poisons.len() == REPEATED {
                self.poisons.pop_front();
            }
            self.poisons.push_back((from, *header, payload.to_vec()));
        }
    }

    #[inline]
    pub fn frame(&mut self, sink: &mut dyn Sink, from: Rank, header: &Header, payload: Payload<'_>) -> ControlFlow<()> {
        if header.is_poison() {
            self.note_poison(from, header, payload.bytes());
        }
        if *header == Header::zeroed() {
            self.hold(from, payload.bytes());
        } else if let Some(held) = self.held.get_mut(&from) {
            // A copy, since the transport may be short of the memory that it is in.
            held.push_back(Held::Frame(*header, Buffer::from_vec(payload.bytes().to_vec())));
        } else {
            return sink.frame(from, header, payload);
        }
        ControlFlow::Continue(())
    }

    #[cold]
    fn hold(&mut self, from: Rank, notice: &[u8]) {
        let deadline = Instant::now() + PATIENCE;
        for rank in notice.as_chunks().0.iter().map(|rank| u32::from_le_bytes(*rank) as Rank) {
            if rank < self.size && !self.settled.contains(&rank) {
                self.held.entry(from).or_default().push_back(Held::Until(rank, deadline));
            }
        }
    }

    pub fn gone(&mut self, sink: &mut dyn Sink, rank: Rank, fate: &Fate) {
        match self.held.get_mut(&rank) {
            Some(held) => held.push_back(Held::Gone(fate.clone())),
            None => self.report(sink, rank, fate),
        }
    }

    fn report(&mut self, sink: &mut dyn Sink, rank: Rank, fate: &Fate) {
        if self.settled.insert(rank) && matches!(fate, Fate::Failed(_)) {
            self.failed.push(rank as u32);
        }
        sink.gone(rank, fate);
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    #[inline]
    pub fn is_overdue(&self) -> bool {
        self.is_holding() && self.reminder.is_none_or(|reminder| reminder <= Instant::now())
    }

    /// Delivers whatever no longer has to wait.
    #[inline]
    pub fn release(&mut self, sink: &mut dyn Sink) {
        if self.is_holding() {
            self.release_held(sink);
        }
    }

    #[cold]
    fn release_held(&mut self, sink: &mut dyn Sink) {
        let now = Instant::now();
        loop {
            let waits = |held: &VecDeque<Held>| match held.front() {
                Some(Held::Until(rank, deadline)) => !self.settled.contains(rank) && now < *deadline,
                _ => false,
            };
            let Some(from) = self.held.iter().find(|(_, held)| !waits(held)).map(|(from, _)| *from) else { break };
            match self.held.get_mut(&from).and_then(VecDeque::pop_front) {
                Some(Held::Until(..)) => {}
                Some(Held::Frame(header, data)) => _ = sink.frame(from, &header, Payload::Owned(data)),
                Some(Held::Gone(fate)) => self.report(sink, from, &fate),
                None => _ = self.held.remove(&from),
            }
        }
        if self.is_overdue() {
            self.reminder = Some(now + PATIENCE / 2);
            let alarm = self.alarm.clone();
            // If no thread can be had, the hold ends at the first poll after its deadline.
            let _ = std::thread::Builder::new().name("rankwire-news".into()).spawn(move || {
                std::thread::sleep(PATIENCE / 2);
                alarm.into_iter().for_each(Waker::wake);
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use rankwire_core::{Cause, CauseKind};

    use super::*;

    #[derive(Default)]
    struct Ends(Vec<Rank>);

    impl Sink for Ends {
        fn frame(&mut self, _: Rank, _: &Header, _: Payload<'_>) -> ControlFlow<()> {
            panic!("a notice was taken for a frame")
        }

        fn gone(&mut self, rank: Rank, _: &Fate) {
            self.0.push(rank);
        }

        fn reclaim(&mut self) {}
    }

    /// Rank 0's view, once rank 1 has lost rank 2 and finished.
    fn overtaken() -> (News, Ends, Fate) {
        let (mut first, mut second, mut ends) = (News::new(3), News::new(3), Ends::default());
        let lost = Fate::Failed(Cause::new(CauseKind::Unreachable, "on purpose"));
        second.gone(&mut Ends::default(), 2, &lost);
        let (header, notice) = second.notice(0).unwrap();
        assert!(second.notice(0).is_none());
        let _ = first.frame(&mut ends, 1, &header, Payload::Inline(&notice));
        first.gone(&mut ends, 1, &Fate::Finished);
        (first, ends, lost)
    }

    #[test]
    fn a_cause_is_reported_before_its_echo() {
        let (mut news, mut ends, lost) = overtaken();
        news.gone(&mut ends, 2, &lost);
        news.release(&mut ends);
        assert_eq!(ends.0, [2, 1]);
    }

    #[test]
    fn a_hold_ends_if_the_failure_never_comes() {
        let (mut news, mut ends, _) = overtaken();
        std::thread::sleep(PATIENCE);
        assert!(news.is_overdue());
        news.release(&mut ends);
        assert_eq!(ends.0, [1]);
    }
}
