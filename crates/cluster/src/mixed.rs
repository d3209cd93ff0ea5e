//! One rank's end of a world whose pairs use different transports.

use std::ops::{ControlFlow, Range};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;

use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Wakes};
use rankwire_core::{Buffer, Rank};

use crate::Causal;

/// How a rank is reached from this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Threads,
    Shm,
    Network,
}

struct RouteTransport {
    route: Route,
    wire: Box<dyn Communicator>,
    /// The world rank of the wire's rank zero.
    base: Rank,
}

pub(crate) struct Mixed {
    rank: Rank,
    routes: Arc<[Route]>,
    /// In the order of [`Route`].
    transports: Vec<RouteTransport>,
    /// The transport to poll first.
    turn: usize,
}

impl Mixed {
    /// An end for each of `ranks`, from its port on each transport that is in use.
    pub fn combine(
        ranks: Range<Rank>,
        routes: Vec<Route>,
        threads: Option<Vec<rankwire_threads::Port>>,
        shm: Option<Vec<rankwire_shm::Port>>,
        network: Vec<Box<dyn Communicator>>,
    ) -> Vec<Box<dyn Communicator>> {
        fn transports(
            route: Route,
            base: Rank,
            ports: Option<Vec<impl Communicator>>,
        ) -> impl Iterator<Item = RouteTransport> {
            ports.into_iter().flatten().map(move |port| RouteTransport { route, wire: Box::new(port), base })
        }
        let routes: Arc<[Route]> = routes.into();
        let mut threads = transports(Route::Threads, ranks.start, threads);
        let mut shm = transports(Route::Shm, 0, shm);
        let mut network = network.into_iter().map(|wire| RouteTransport { route: Route::Network, wire, base: 0 });
        let end = |rank| {
            let mut transports: Vec<_> = [threads.next(), shm.next(), network.next()].into_iter().flatten().collect();
            match transports[..] {
                [_] => transports.remove(0).wire,
                _ => Box::new(Causal::new(Mixed { rank, routes: routes.clone(), transports, turn: 0 })),
            }
        };
        ranks.map(end).collect()
    }

    /// The wire to `peer`, and its number there.
    #[inline]
    fn wire(&mut self, peer: Rank) -> (&mut dyn Communicator, Rank) {
        let route = self.routes[peer];
        let transport = self
            .transports
            .iter_mut()
            .find(|transport| transport.route == route)
            .expect("every route in use has a transport");
        (&mut *transport.wire, peer - transport.base)
    }
}

impl Communicator for Mixed {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.routes.len()
    }

    fn limits(&self, to: Rank) -> Limits {
        let transport =
            self.transports.iter().find(|transport| transport.route == self.routes[to]).unwrap_or(&self.transports[0]);
        transport.wire.limits(to - transport.base)
    }

    fn start(&mut self, alarm: Waker) {
        self.transports.iter_mut().for_each(|transport| transport.wire.start(alarm.clone()));
    }

    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, wakes: &mut Wakes) {
        let (wire, to) = self.wire(to);
        wire.send(to, header, payload, wakes);
    }

    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        let (wire, to) = self.wire(to);
        wire.lease(to, len)
    }

    fn spare(&mut self, to: Rank, len: usize) -> Buffer {
        let (wire, to) = self.wire(to);
        wire.spare(to, len)
    }

    fn watch(&mut self, peer: Rank) {
        let (wire, peer) = self.wire(peer);
        wire.watch(peer);
    }

    fn ready(&mut self) -> bool {
        self.transports.iter_mut().any(|transport| transport.wire.ready())
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        let count = self.transports.len();
        for _ in 0..count {
            self.turn = if self.turn + 1 < count { self.turn + 1 } else { 0 };
            let RouteTransport { route, base, ref mut wire } = self.transports[self.turn];
            let mut relay = Relay { sink, routes: &self.routes, route, base, broke: false };
            wire.poll(&mut relay);
            if relay.broke {
                break;
            }
        }
    }

    fn arm(&mut self) -> bool {
        self.transports.iter_mut().all(|transport| transport.wire.arm())
    }

    fn open_wakeup_descriptors(&mut self) -> Vec<OwnedFd> {
        self.transports.iter_mut().flat_map(|transport| transport.wire.open_wakeup_descriptors()).collect()
    }

    fn acknowledge_wakeup(&mut self) {
        self.transports.iter_mut().for_each(|transport| transport.wire.acknowledge_wakeup());
    }

    fn set_descriptor_watched(&mut self, is_watched: bool) {
        self.transports.iter_mut().for_each(|transport| transport.wire.set_descriptor_watched(is_watched));
    }

    fn close(self: Box<Self>, fate: &Fate) {
        self.transports.into_iter().for_each(|transport| transport.wire.close(fate));
    }
}

/// Passes on what one transport delivers, with world ranks.
struct Relay<'a> {
    sink: &'a mut dyn Sink,
    routes: &'a [Route],
    route: Route,
    base: Rank,
    broke: bool,
}

impl Sink for Relay<'_> {
    fn frame(&mut self, from: Rank, header: &Header, payload: Payload<'_>) -> ControlFlow<()> {
        let flow = self.sink.frame(from + self.base, header, payload);
        self.broke |= flow.is_break();
        flow
    }

    fn gone(&mut self, rank: Rank, fate: &Fate) {
        // Shared memory also knows of this process's own ranks, but their last frames come by threads.
        if self.routes.get(rank + self.base) == Some(&self.route) {
            self.sink.gone(rank + self.base, fate);
        }
    }

    fn reclaim(&mut self) {
        self.sink.reclaim();
    }
}
