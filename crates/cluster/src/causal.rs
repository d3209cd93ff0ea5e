//! A rank's end of a transport, with the [news](crate::news) of trouble kept in order.

use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::task::Waker;

use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Taken, Wakes};
use rankwire_core::{Buffer, Rank};

use crate::news::News;

/// Wraps an end whose peers' frames take different times to arrive, so that no rank is seen to end before the failure
/// or poison that made it. Every rank of the world must use it.
pub struct Causal<C> {
    wire: C,
    news: News,
}

impl<C: Communicator> Causal<C> {
    /// The end must not have been started.
    pub fn new(wire: C) -> Causal<C> {
        Causal { news: News::new(wire.size()), wire }
    }

    #[cold]
    fn name_failures(&mut self, to: Rank, wakes: &mut Wakes) {
        if let Some((header, notice)) = self.news.notice(to) {
            self.wire.send(to, &header, Payload::Inline(&notice), wakes);
        }
    }
}

impl<C: Communicator> Communicator for Causal<C> {
    fn rank(&self) -> Rank {
        self.wire.rank()
    }

    fn size(&self) -> usize {
        self.wire.size()
    }

    fn limits(&self, to: Rank) -> Limits {
        self.wire.limits(to)
    }

    fn start(&mut self, alarm: Waker) {
        self.news.start(self.wire.rank(), alarm.clone());
        self.wire.start(alarm);
    }

    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, wakes: &mut Wakes) {
        if self.news.is_bad() {
            self.name_failures(to, wakes);
        }
        self.wire.send(to, header, payload, wakes);
    }

    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        self.wire.lease(to, len)
    }

    fn spare(&mut self, to: Rank, len: usize) -> Buffer {
        self.wire.spare(to, len)
    }

    fn watch(&mut self, peer: Rank) {
        self.wire.watch(peer);
    }

    fn ready(&mut self) -> bool {
        self.wire.ready() || self.news.is_overdue()
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        self.wire.poll(&mut Filter { sink, news: &mut self.news });
        self.news.release(sink);
    }

    fn take(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Taken {
        if self.news.is_holding() { Taken::Other } else { self.wire.take(from, header, buffer) }
    }

    fn arm(&mut self) -> bool {
        self.wire.arm() && !self.news.is_overdue()
    }

    fn open_wakeup_descriptors(&mut self) -> Vec<OwnedFd> {
        self.wire.open_wakeup_descriptors()
    }

    fn acknowledge_wakeup(&mut self) {
        self.wire.acknowledge_wakeup();
    }

    fn set_descriptor_watched(&mut self, is_watched: bool) {
        self.wire.set_descriptor_watched(is_watched);
    }

    fn close(mut self: Box<Self>, fate: &Fate) {
        let (mut wakes, rank) = (Wakes::new(), self.rank());
        for to in (0..self.size()).filter(|&to| to != rank) {
            if self.news.is_bad() {
                self.name_failures(to, &mut wakes);
            }
            for (header, poison) in self.news.poisons(to) {
                self.wire.send(to, header, Payload::Owned(Buffer::from_vec(poison.to_vec())), &mut wakes);
            }
        }
        wakes.into_iter().for_each(Waker::wake);
        Box::new(self.wire).close(fate);
    }
}

/// Puts what the wire delivers through the news.
struct Filter<'a> {
    sink: &'a mut dyn Sink,
    news: &'a mut News,
}

impl Sink for Filter<'_> {
    fn frame(&mut self, from: Rank, header: &Header, payload: Payload<'_>) -> ControlFlow<()> {
        self.news.frame(self.sink, from, header, payload)
    }

    fn gone(&mut self, rank: Rank, fate: &Fate) {
        self.news.gone(self.sink, rank, fate);
    }

    fn reclaim(&mut self) {
        self.sink.reclaim();
    }
}
