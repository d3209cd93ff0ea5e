//! One rank's end of the transport.
//!
//! A frame that finds no room joins a backlog, and the receiver is sent a request. While the two ranks are polling
//! they clear it between them, with no system call. If a tick of the clock finds that they have not, the request becomes
//! urgent and their processes' threads take over. So a receiver pays nothing for flow control until it is needed.

mod receiving;
mod sending;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;

use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Taken, Wakes};
use rankwire_core::{Buffer, Rank, Result};
use rankwire_ring::ring::Reader;
use rankwire_ring::{ChunkPool, RECENT_BUFFER_COUNT};

use crate::affinity::CpuAffinity;
use crate::board::killed;
use crate::chunk::Holder;
use crate::inbound::Inbound;
use crate::layout::CHUNK;
use crate::link::Link;
use crate::outbound::Outbound;
use crate::pool::Pool;
use crate::segment::Segment;
use crate::service::Service;
use crate::{LocalRank, lock};

/// Chunks on their way to a peer that is keeping up: enough to overlap the two copies, few enough to stay in cache.
const WINDOW: u32 = 8 + RECENT_BUFFER_COUNT as u32;

/// One rank's end of the shared-memory transport.
#[repr(align(128))]
pub struct Port {
    segment: Arc<Segment>,
    local_rank: LocalRank,
    /// The world rank of each local rank, and the local rank of each world rank.
    ranks: Arc<[Rank]>,
    local_ranks: Arc<[u32]>,
    peers: Box<[Peer]>,
    /// The rings that have ever held a frame. A peer sends a notice with its first.
    inbound: Vec<Inbound>,
    /// The ring that was polled last.
    turn: usize,
    notices: u32,
    /// Polls that found a frame since the rank last slept.
    arrivals: u32,
    /// A frame has been sent since the rings were last read.
    sent: bool,
    /// Peers that we have a backlog for.
    stuck: Vec<LocalRank>,
    /// Peers whose requests we have yet to answer.
    asking: Vec<LocalRank>,
    /// The rank's own calls have moved its backlog since the thread last stood in for it.
    attentive: bool,
    pool: Pool,
    window: u32,
    spares: ChunkPool,
    affinity: Option<CpuAffinity>,
    service: Arc<Service>,
    closed: bool,
}

struct Peer {
    outbound: Outbound,
    /// Its ring to us, until that is first used.
    unused: Option<Reader>,
    standing: Standing,
    /// What we have asked of it without an answer.
    requested: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// It has not been told to poll our ring.
    Stranger,
    Reading,
    /// Frames to it are dropped.
    Deaf,
    /// The sink has been told of its end.
    Gone,
}

/// Who shares a segment, and which of them are in this process.
pub(crate) struct Placement {
    pub size: usize,
    pub ranks: Vec<Rank>,
    pub ours: Range<LocalRank>,
    /// Ranks take turns on cores, so a sender should not wait for its receiver.
    pub crowded: bool,
}

/// Makes this process's ports. `links` lead to the processes to watch, each with the local ranks that die with it.
pub(crate) fn open(
    segment: Arc<Segment>,
    placement: Placement,
    links: Vec<(Link, Vec<LocalRank>)>,
) -> Result<Vec<Port>> {
    let service = Arc::new(Service::start(segment.clone(), placement.ours.clone(), links)?);
    let mut local_ranks = vec![u32::MAX; placement.size];
    placement.ranks.iter().enumerate().for_each(|(local_rank, &rank)| local_ranks[rank] = local_rank as u32);
    let (ranks, local_ranks) = (Arc::<[_]>::from(placement.ranks), Arc::<[_]>::from(local_ranks));
    let port = |local_rank| {
        let peer = |peer| {
            let (writer, reader) = segment.rings(local_rank, peer);
            let outbound = Outbound::new(peer, writer, segment.layout.limits().inline);
            let standing = if peer == local_rank { Standing::Gone } else { Standing::Stranger };
            Peer { outbound, unused: (peer != local_rank).then_some(reader), standing, requested: 0 }
        };
        let pool = Pool::new(Holder::new(segment.clone(), local_rank, !placement.crowded), placement.crowded);
        Port {
            segment: segment.clone(),
            local_rank,
            ranks: ranks.clone(),
            local_ranks: local_ranks.clone(),
            peers: (0..ranks.len()).map(peer).collect(),
            inbound: Vec::new(),
            turn: 0,
            notices: 0,
            arrivals: 0,
            sent: false,
            stuck: Vec::new(),
            asking: Vec::new(),
            attentive: false,
            window: if placement.crowded { pool.share } else { WINDOW },
            pool,
            spares: ChunkPool::new(CHUNK, WINDOW as usize),
            affinity: CpuAffinity::new(local_rank, ranks.len())
                .filter(|_| placement.crowded && placement.ours.len() == 1),
            service: service.clone(),
            closed: false,
        }
    };
    Ok(placement.ours.clone().map(port).collect())
}

impl Port {
    /// Whether `rank` shares this port's memory. Only such ranks may be named in its other methods.
    pub fn reaches(&self, rank: Rank) -> bool {
        self.local_ranks.get(rank).is_some_and(|&local_rank| local_rank != u32::MAX)
    }
}

impl Communicator for Port {
    fn rank(&self) -> Rank {
        self.ranks[self.local_rank]
    }

    fn size(&self) -> usize {
        self.local_ranks.len()
    }

    fn limits(&self, _to: Rank) -> Limits {
        self.segment.layout.limits()
    }

    fn start(&mut self, alarm: Waker) {
        *lock(&self.service.get_alarm_state(self.local_rank).alarm) = Some(alarm);
        // Any earlier summons went unheard.
        self.segment.summon(self.local_rank);
    }

    #[inline]
    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, _: &mut Wakes) {
        let to = self.local_ranks[to] as LocalRank;
        let burst = std::mem::replace(&mut self.sent, true);
        let peer = &mut self.peers[to];
        match payload {
            Payload::Inline(bytes) if peer.standing == Standing::Reading && peer.outbound.push_bytes(header, bytes) => {
                self.segment.ring(to, header.is_urgent());
                peer.outbound.prepare(burst);
            }
            payload => self.send_slowly(to, header, payload),
        }
    }

    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        let to = self.local_ranks[to] as LocalRank;
        if !self.stuck.is_empty() {
            self.attentive |= self.flush(false);
        }
        let outbound = &mut self.peers[to].outbound;
        let chunk = if outbound.is_clear() { self.pool.take(to, len, self.window) } else { None };
        let queued = if outbound.backlog() > 0 { u64::from(outbound.entries()) << 32 } else { 0 };
        chunk.map(Buffer::from_lease).ok_or(self.pool.returns(to) ^ queued)
    }

    fn spare(&mut self, to: Rank, len: usize) -> Buffer {
        let local_rank = self.local_ranks[to] as LocalRank;
        let chunk =
            self.peers[local_rank].outbound.is_clear().then(|| self.pool.take(local_rank, len, self.pool.share));
        chunk.flatten().map_or_else(|| self.spares.spare(to, len), Buffer::from_lease)
    }

    #[inline]
    fn ready(&mut self) -> bool {
        let ready = self.has_work();
        if !ready && let Some(affinity) = &mut self.affinity {
            affinity.wait(&self.segment, self.local_rank);
        }
        ready
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) {
        if self.has_chores() { self.poll_with_chores(sink) } else { _ = self.read_rings(sink) }
    }

    fn take(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Taken {
        if self.has_chores() {
            return Taken::Other;
        }
        self.note_sends();
        match self.inbound.iter_mut().find(|inbound| inbound.source.rank == from).map(|it| it.take(header, buffer)) {
            Some(taken @ Taken::Bytes(_)) => {
                self.note_arrival();
                taken
            }
            None | Some(Taken::Nothing) if !self.inbound.iter().any(|inbound| inbound.ring.ready()) => Taken::Nothing,
            _ => Taken::Other,
        }
    }

    fn arm(&mut self) -> bool {
        self.arrivals = 0;
        self.pool.buffer_pool.trim();
        self.segment.control(self.local_rank).polled.0.doorbell.arm();
        !self.has_work()
    }

    fn open_wakeup_descriptors(&mut self) -> Vec<OwnedFd> {
        self.segment.control(self.local_rank).wakeup.bind().into_iter().collect()
    }

    fn set_descriptor_watched(&mut self, is_watched: bool) {
        self.segment.control(self.local_rank).wakeup.set_watched(is_watched);
    }

    fn close(mut self: Box<Self>, fate: &Fate) {
        self.flush(false);
        if !self.stuck.is_empty() {
            self.deliver_backlogs(fate);
        }
        self.end(fate);
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if !self.closed {
            self.end(&killed("its world was dropped without being run"));
        }
    }
}
