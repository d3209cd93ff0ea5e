//! One rank's end of the simulated network.

use std::task::Waker;

use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Wakes};
use rankwire_core::{Buffer, Rank};
use rankwire_ring::ChunkPool;

use crate::network::{Arrival, Frame, Net};

/// Chunks on their way to one peer.
const WINDOW: usize = 4;
/// A rank that looks for arrivals this often without sending or yielding will never stop: none can come meanwhile.
const FRUITLESS_POLLS: u32 = 10_000_000;

pub(crate) struct Port {
    rank: Rank,
    size: usize,
    net: Net,
    limits: Limits,
    pool: ChunkPool,
    /// The virtual time of the last poll, and how many there have been at that time.
    polls: (u64, u32),
}

impl Port {
    pub fn new(rank: Rank, size: usize, net: Net, limits: Limits) -> Port {
        Port { rank, size, net, limits, pool: ChunkPool::new(limits.chunk, WINDOW), polls: (0, 0) }
    }

    fn next(&mut self) -> Option<(Rank, Arrival)> {
        let mut network = self.net.lock();
        self.polls = (network.now, if self.polls.0 == network.now { self.polls.1 + 1 } else { 0 });
        network.nodes[self.rank].inbox.pop_front()
    }
}

impl Communicator for Port {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn limits(&self, _to: Rank) -> Limits {
        self.limits
    }

    fn start(&mut self, alarm: Waker) {
        self.net.lock().nodes[self.rank].alarm = Some(alarm);
    }

    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, _: &mut Wakes) {
        self.polls.1 = 0;
        let mut network = self.net.lock();
        let inline = matches!(payload, Payload::Inline(_)) && network.rng.sample_bool();
        let lost =
            network.send(self.rank, to, Box::new(Frame { header: *header, bytes: payload.into_buffer(), inline }));
        drop(network);
        drop(lost);
    }

    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        // A whole chunk for each short message would take gigabytes in a large world.
        if len < self.limits.chunk { Ok(Buffer::from_vec(vec![0u8; len])) } else { self.pool.lease(to, len) }
    }

    fn watch(&mut self, peer: Rank) {
        self.net.lock().watch(self.rank, peer);
    }

    fn ready(&mut self) -> bool {
        !self.net.lock().nodes[self.rank].inbox.is_empty()
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        while let Some((from, arrival)) = self.next() {
            match arrival {
                Arrival::Frame(frame) => {
                    let Frame { header, bytes, inline } = *frame;
                    let payload = if inline { Payload::Inline(&bytes) } else { Payload::Owned(bytes) };
                    if sink.frame(from, &header, payload).is_break() {
                        return;
                    }
                }
                Arrival::Gone(fate) => sink.gone(from, &fate),
            }
        }
        assert!(
            self.polls.1 != FRUITLESS_POLLS,
            "a simulated rank polls in a loop with no `await`; sleep between tries"
        );
    }

    fn arm(&mut self) -> bool {
        let node = &mut self.net.lock().nodes[self.rank];
        node.armed = true;
        node.inbox.is_empty()
    }

    fn close(self: Box<Self>, fate: &Fate) {
        let mut network = self.net.lock();
        network.end(self.rank, fate);
        let node = &mut network.nodes[self.rank];
        let left = (node.alarm.take(), std::mem::take(&mut node.inbox));
        drop(network);
        drop(left);
    }
}
