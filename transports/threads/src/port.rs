//! One rank's end of the transport.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;

use rankwire_core::transport::copy_short;
use rankwire_core::transport::{Barrier, Communicator, Fate, Header, Limits, Payload, RankMap, Sink, Taken, Wakes};
use rankwire_core::{Buffer, Rank};
use rankwire_ring::ChunkPool;

use crate::inbox::{Batch, Content, InboundEvent, Inbox, Sender};
use crate::incarnations::Peers;
use crate::lane::{LaneReader, LaneWriter, lane};
use crate::roster::Roster;

const LIMITS: Limits = Limits { inline: 8 << 10, chunk: 32 << 10 };
/// Chunks on their way to one peer: enough to overlap the two copies, few enough to stay in cache.
const WINDOW: usize = 8;
/// A pair gets a lane at this frame, so that a single greeting does not use one up.
const LANE_AT: u32 = 8;
/// The most frames that one poll takes from one lane.
const BURST: usize = 64;

/// Looks without sleep after which senders are spared their fence. They take longer than the barrier that this costs.
const WATCH_AT: u32 = 512;

/// One rank's end of the threads transport.
#[repr(align(128))]
pub struct Port {
    rank: Rank,
    me: Sender,
    peers: Peers,
    pub(crate) roster: Arc<Roster>,
    pub(crate) use_lanes: bool,
    routes: RankMap<Route>,
    pool: ChunkPool,
    lanes: Vec<LaneReader>,
    /// The lane to poll first.
    turn: usize,
    /// A batch has been read since the lanes last went first.
    lanes_due: bool,
    /// Events taken from the inbox and not yet delivered.
    batch: Batch,
    failures_seen: usize,
    /// Looks for arrivals since the rank last slept.
    looks: u32,
    /// A frame has been sent since the lanes were last read.
    sent: bool,
}

#[derive(Default)]
struct Route {
    lane: Option<Box<LaneWriter>>,
    event_count: u32,
}

#[inline(always)]
fn ring(inbox: &Inbox, wakes: &mut Wakes) {
    if inbox.doorbell().ring() {
        wakes.extend(inbox.alarm());
    }
}

impl Port {
    pub(crate) fn new(rank: Rank, roster: Arc<Roster>, use_lanes: bool, peers: Peers) -> Port {
        let routes = RankMap::new(if use_lanes { roster.size() } else { 0 });
        let pool = ChunkPool::new(LIMITS.chunk, WINDOW).rotating(use_lanes);
        Port {
            rank,
            me: Sender::new(rank, peers.of(rank)),
            peers,
            roster,
            use_lanes,
            routes,
            pool,
            lanes: Vec::new(),
            turn: 0,
            lanes_due: false,
            batch: Batch::default(),
            failures_seen: 0,
            looks: 0,
            sent: false,
        }
    }

    #[inline(never)]
    fn send_any(&mut self, to: Rank, header: &Header, mut payload: Payload<'_>, burst: bool, wakes: &mut Wakes) {
        let (from, inbox, route) = (self.me, self.roster.inbox(to), self.routes.entry(to));
        // An urgent frame goes through the inbox: one poll reads all of a batch, but only so much of a lane.
        if let Some(lane) = route.lane.as_mut().filter(|_| !header.is_urgent()) {
            match lane.push(header, payload) {
                Ok(()) => {
                    ring(inbox, wakes);
                    return lane.prepare(burst);
                }
                Err(refused) => payload = refused,
            }
        }
        let (after, mut reader) = (route.lane.as_mut().map(|lane| lane.detour()), None);
        route.event_count = route.event_count.saturating_add(1);
        if route.event_count == LANE_AT && self.roster.claim_lane(to) {
            let ends = lane(from.rank());
            (route.lane, reader) = (Some(Box::new(ends.0)), Some(Box::new(ends.1)));
            self.couple(to);
        }
        let alarm = self.roster.inbox(to).post(self.peers.of(to), header.is_urgent(), |batch| {
            batch.push_frame(from, after, header, payload);
            reader.into_iter().for_each(|reader| batch.push(from, Content::Lane(reader)));
        });
        alarm.into_iter().for_each(|alarm| wakes.push(alarm));
    }

    /// Call whenever a lane to or from `peer` is added.
    fn couple(&mut self, peer: Rank) {
        if let Some(back) = self.lanes.iter_mut().find(|lane| lane.from == peer)
            && let Some(lane) = &mut self.routes.entry(peer).lane
        {
            lane.couple(back);
        }
    }

    #[inline(never)]
    fn send_to_inbox(&mut self, to: Rank, header: &Header, payload: Payload<'_>, wakes: &mut Wakes) {
        let alarm = self
            .roster
            .inbox(to)
            .post(self.peers.of(to), header.is_urgent(), |batch| batch.push_frame(self.me, None, header, payload));
        alarm.into_iter().for_each(|alarm| wakes.push(alarm));
    }

    #[inline(always)]
    fn note_sends(&mut self) {
        if std::mem::take(&mut self.sent) {
            self.lanes.iter_mut().for_each(LaneReader::expect_reply);
        }
    }

    /// Counts a look that was not followed by sleep.
    #[inline]
    fn stay_awake(&mut self) {
        self.looks = self.looks.wrapping_add(1);
        if self.looks.is_multiple_of(WATCH_AT) && self.use_lanes {
            self.roster.inbox(self.rank).doorbell().watch(Barrier::Threads);
        }
    }

    #[inline]
    fn has_events(&self) -> bool {
        !self.batch.events.is_empty()
            || self.roster.inbox(self.rank).is_filled()
            || self.roster.failed() != self.failures_seen
    }

    /// Takes a new batch if the last has been read.
    #[inline(always)]
    fn fetch_events(&mut self) {
        if self.batch.events.is_empty() {
            // Counted first, so that the batch holds the last events of every rank that is reported after it.
            let failed = self.roster.failed();
            self.roster.inbox(self.rank).take(&mut self.batch);
            if failed != self.failures_seen {
                self.failures_seen = self.roster.report_failures(self.failures_seen..failed, &mut self.batch);
            }
        }
    }

    #[inline(never)]
    fn read_events(&mut self, sink: &mut dyn Sink) -> ControlFlow<()> {
        self.fetch_events();
        while let Some(&InboundEvent { from: sender, after, ref content }) = self.batch.events.front() {
            let from = sender.rank();
            let (known, gone) = (self.peers.of(from), matches!(content, Content::Gone(_)));
            if (after.is_some() && sender.incarnation == known || gone && sender.incarnation >= known)
                && let Some(lane) = self.lanes.iter_mut().find(|lane| lane.from == from)
            {
                while Some(lane.frames()) != after
                    && let Some(flow) = lane.deliver(sink)
                {
                    flow?;
                }
                lane.event_count += u64::from(after.is_some());
            }
            if sender.incarnation != known {
                self.peers.set_aside(&mut self.batch, sink);
                continue;
            }
            match self.batch.events.pop_front().map(|event| event.content) {
                Some(Content::Inline(header, range)) => {
                    sink.frame(from, &header, Payload::Inline(&self.batch.bytes[range]))?
                }
                Some(Content::Owned(header, buffer)) => sink.frame(from, &header, Payload::Owned(buffer))?,
                Some(Content::Lane(lane)) => {
                    self.lanes.push(*lane);
                    self.couple(from);
                }
                Some(Content::Gone(fate)) => sink.gone(from, &fate),
                None => {}
            }
        }
        ControlFlow::Continue(())
    }

    /// [`Communicator::take`] for a sender that has no lane.
    #[inline(never)]
    fn take_from_inbox(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Taken {
        self.fetch_events();
        let Some(InboundEvent { from: sender, after: None, content: Content::Inline(theirs, range) }) =
            self.batch.events.front()
        else {
            return Taken::Other;
        };
        let is_it = sender.rank() == from && sender.incarnation == self.peers.of(from) && theirs.is(header);
        let Some(buffer) = buffer.get_mut(..range.len()).filter(|_| is_it) else { return Taken::Other };
        copy_short(buffer, &self.batch.bytes[range.clone()]);
        self.batch.events.pop_front();
        Taken::Bytes(buffer.len())
    }

    #[inline]
    fn read_lanes(&mut self, sink: &mut dyn Sink) -> ControlFlow<()> {
        let count = self.lanes.len();
        for _ in 0..count {
            self.turn = if self.turn + 1 < count { self.turn + 1 } else { 0 };
            let lane = &mut self.lanes[self.turn];
            for _ in 0..BURST {
                match lane.deliver(sink) {
                    Some(flow) => flow?,
                    None => break,
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Finishes the last batch and reads a new one. The lanes get a turn in between, so that neither starves the other.
    #[inline(never)]
    fn read_all(&mut self, sink: &mut dyn Sink) -> ControlFlow<()> {
        if !self.batch.events.is_empty() {
            self.read_events(sink)?;
        }
        if std::mem::take(&mut self.lanes_due) {
            self.read_lanes(sink)?;
        }
        self.lanes_due = true;
        self.read_events(sink)?;
        self.read_lanes(sink)
    }
}

impl Communicator for Port {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.roster.size()
    }

    fn limits(&self, _to: Rank) -> Limits {
        LIMITS
    }

    fn start(&mut self, alarm: Waker) {
        self.roster.inbox(self.rank).set_alarm(alarm);
    }

    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, wakes: &mut Wakes) {
        if !self.use_lanes {
            return self.send_to_inbox(to, header, payload, wakes);
        }
        let burst = std::mem::replace(&mut self.sent, true);
        if let (Payload::Inline(bytes), Some(lane)) = (&payload, &mut self.routes.entry(to).lane)
            && !header.is_urgent()
            && lane.push_bytes(header, bytes)
        {
            ring(self.roster.inbox(to), wakes);
            return lane.prepare(burst);
        }
        self.send_any(to, header, payload, burst, wakes);
    }

    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        self.pool.lease(to, len)
    }

    fn spare(&mut self, to: Rank, len: usize) -> Buffer {
        self.pool.spare(to, len)
    }

    fn watch(&mut self, peer: Rank) {
        self.roster.watch(self.me, peer);
    }

    fn revive(&mut self, peer: Rank) -> bool {
        let Some(latest) = self.roster.latest(peer).filter(|&latest| latest > self.peers.of(peer)) else {
            return false;
        };
        self.lanes.retain(|lane| lane.from != peer);
        self.roster.set_lanes(self.rank, self.lanes.len());
        if self.use_lanes {
            *self.routes.entry(peer) = Route::default();
        }
        self.peers.adopt(peer, latest, &mut self.batch);
        true
    }

    fn list_restart_counts(&self) -> Vec<(Rank, u32)> {
        self.peers.list_incarnations()
    }

    fn ready(&mut self) -> bool {
        self.stay_awake();
        self.lanes.iter().any(LaneReader::ready) || self.has_events()
    }

    fn take(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Taken {
        self.note_sends();
        match self.lanes.iter_mut().find(|lane| lane.from == from).map(|lane| lane.take(header, buffer)) {
            None if self.has_events() => self.take_from_inbox(from, header, buffer),
            None | Some(Taken::Nothing) if self.ready() => Taken::Other,
            None => Taken::Nothing,
            Some(taken) => {
                self.stay_awake();
                taken
            }
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        self.note_sends();
        let _ = if self.has_events() { self.read_all(sink) } else { self.read_lanes(sink) };
    }

    fn arm(&mut self) -> bool {
        self.looks = 0;
        self.roster.inbox(self.rank).doorbell().arm();
        !self.ready()
    }

    fn close(self: Box<Self>, fate: &Fate) {
        self.roster.end(self.rank, fate);
    }
}
