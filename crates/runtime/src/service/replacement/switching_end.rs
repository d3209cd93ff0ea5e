//! A rank's end that moves to a new transport whenever a process is replaced.
//!
//! A rank sends a *marker* to each survivor as its last frame on the old end, and sends on the new one from then on. It
//! reads the new one only when every survivor has sent its marker or ended, which keeps each pair's frames in order.

use std::collections::{BTreeSet, VecDeque};
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;

use bytemuck::Zeroable;
use rankwire_core::life::stopped;
use rankwire_core::transport::{Communicator, Fate, Header, Limits, Payload, Sink, Taken, Wakes};
use rankwire_core::{Buffer, Rank};

use super::handover::{Event, Handover};

/// Its kind is zero, which no frame of the protocol has.
fn create_marker() -> Header {
    let mut header = Header::zeroed();
    bytemuck::bytes_of_mut(&mut header)[..8].fill(u8::MAX);
    header
}

enum InboundEvent {
    Frame(Header, Buffer),
    Gone(Fate),
}

pub(super) struct SwitchingEnd {
    current: Box<dyn Communicator>,
    /// The old end, until it has been read up to the markers.
    draining: Option<Box<dyn Communicator>>,
    peers: Peers,
    /// The parked events of the successors that have been revived.
    released: VecDeque<(Rank, InboundEvent)>,
    /// Otherwise `current` is the first end, which the endpoint has its limits and its wakeup descriptors from.
    has_switched: bool,
    handover: HandoverGuard,
}

#[derive(Default)]
struct Peers {
    /// Those whose end has been delivered.
    ended: BTreeSet<Rank>,
    /// Those whose marker has come on the end that is being read.
    switched: BTreeSet<Rank>,
    /// Those with a successor that has not been revived.
    replaced: BTreeSet<Rank>,
    /// What such successors have sent. Their budgets bound it.
    parked: Vec<(Rank, InboundEvent)>,
}

/// Tells the coordinator of a rank whose end is dropped without being closed.
struct HandoverGuard(Arc<Handover>);

impl Drop for HandoverGuard {
    fn drop(&mut self) {
        self.0.update(|state| _ = state.fate.get_or_insert_with(|| Fate::Failed(stopped())));
    }
}

impl SwitchingEnd {
    pub fn new(current: Box<dyn Communicator>, handover: Arc<Handover>) -> SwitchingEnd {
        let (peers, released, handover) = (Peers::default(), VecDeque::new(), HandoverGuard(handover));
        SwitchingEnd { current, draining: None, peers, released, has_switched: false, handover }
    }

    fn list_peers(&self) -> impl Iterator<Item = Rank> + use<> {
        let rank = self.rank();
        (0..self.size()).filter(move |&peer| peer != rank)
    }

    /// Whether a poll has work besides reading an end.
    #[inline]
    fn has_work(&self) -> bool {
        !self.released.is_empty() || self.handover.0.has_next_end.load(Acquire)
    }

    #[inline]
    fn get_inbound_end(&mut self) -> &mut dyn Communicator {
        &mut **self.draining.as_mut().unwrap_or(&mut self.current)
    }

    #[cold]
    fn begin_switch(&mut self) {
        let mut state = self.handover.0.lock();
        self.handover.0.has_next_end.store(false, Release);
        let Some(mut next) = state.next_end.take() else { return };
        state.is_behind = false;
        self.peers.replaced.clone_from(&state.replaced_ranks);
        let alarm = state.alarm.clone();
        drop(state);
        alarm.into_iter().for_each(|alarm| next.start(alarm));
        let mut wakes = Wakes::new();
        for peer in self.list_peers() {
            if !self.peers.ended.contains(&peer) && !self.peers.replaced.contains(&peer) {
                self.current.send(peer, &create_marker(), Payload::Inline(&[]), &mut wakes);
            }
            next.watch(peer);
        }
        self.handover.0.post(Event::Wake(wakes));
        self.current.set_descriptor_watched(false);
        (self.draining, self.has_switched) = (Some(std::mem::replace(&mut self.current, next)), true);
    }

    #[cold]
    fn try_complete_switch(&mut self) {
        let Peers { ended, switched, replaced, .. } = &self.peers;
        let is_drained = self.list_peers().all(|peer| [ended, switched, replaced].iter().any(|it| it.contains(&peer)));
        if let Some(old) = self.draining.take_if(|_| is_drained) {
            let handover = &self.handover.0;
            self.peers.switched.clear();
            handover.has_new_successors.store(true, Release);
            // The endpoint may have armed the old end, and must arm the new one.
            handover.post(Event::Wake(handover.update(|state| state.alarm.iter().cloned().collect())));
            handover.post(Event::Close(old));
        }
    }

    #[cold]
    fn deliver_released(&mut self, sink: &mut dyn Sink) {
        while let Some((from, event)) = self.released.pop_front() {
            match event {
                InboundEvent::Frame(header, buffer) => _ = sink.frame(from, &header, Payload::Owned(buffer)),
                InboundEvent::Gone(fate) => {
                    self.peers.ended.insert(from);
                    sink.gone(from, &fate);
                }
            }
        }
    }

    /// The endpoint keeps the limits of the first end. Those of a later one are lower if its machine has more ranks.
    #[inline]
    fn exceeds_chunk_limit(&self, to: Rank, len: usize) -> bool {
        self.has_switched && len > self.current.limits(to).chunk
    }
}

impl Communicator for SwitchingEnd {
    fn rank(&self) -> Rank {
        self.current.rank()
    }

    fn size(&self) -> usize {
        self.current.size()
    }

    fn limits(&self, to: Rank) -> Limits {
        self.current.limits(to)
    }

    fn start(&mut self, alarm: Waker) {
        self.handover.0.lock().alarm = Some(alarm.clone());
        self.current.start(alarm);
    }

    fn send(&mut self, to: Rank, header: &Header, payload: Payload<'_>, wakes: &mut Wakes) {
        let payload = match payload {
            _ if !self.has_switched => payload,
            _ if self.peers.replaced.contains(&to) => return,
            Payload::Inline(bytes) if bytes.len() > self.limits(to).inline => Payload::Owned(payload.into_buffer()),
            _ => payload,
        };
        self.current.send(to, header, payload, wakes);
    }

    fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        if self.exceeds_chunk_limit(to, len) { Ok(self.spare(to, len)) } else { self.current.lease(to, len) }
    }

    fn spare(&mut self, to: Rank, len: usize) -> Buffer {
        if self.exceeds_chunk_limit(to, len) { Buffer::from_vec(vec![0u8; len]) } else { self.current.spare(to, len) }
    }

    fn watch(&mut self, peer: Rank) {
        self.current.watch(peer);
    }

    fn revive(&mut self, peer: Rank) -> bool {
        if self.draining.is_some() || !self.peers.replaced.remove(&peer) {
            return false;
        }
        self.peers.ended.remove(&peer);
        self.released.extend(self.peers.parked.extract_if(.., |(from, _)| *from == peer));
        self.handover.0.update(|state| {
            state.failed_ranks.remove(&peer);
            state.replaced_ranks.remove(&peer);
            *state.restart_counts.entry(peer).or_default() += 1;
        });
        true
    }

    fn list_restart_counts(&self) -> Vec<(Rank, u32)> {
        self.handover.0.copy_restart_counts().into_iter().collect()
    }

    fn ready(&mut self) -> bool {
        self.has_work() || self.get_inbound_end().ready()
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        if self.has_work() {
            self.deliver_released(sink);
            self.begin_switch();
        }
        let (is_draining, handover) = (self.draining.is_some(), &*self.handover.0);
        let mut filter = Filter { sink, peers: &mut self.peers, handover, is_draining };
        self.draining.as_mut().unwrap_or(&mut self.current).poll(&mut filter);
        if is_draining {
            self.try_complete_switch();
        }
    }

    fn take(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Taken {
        let is_switching = self.has_work() || !self.peers.replaced.is_empty();
        if is_switching { Taken::Other } else { self.current.take(from, header, buffer) }
    }

    fn arm(&mut self) -> bool {
        !self.has_work() && self.get_inbound_end().arm()
    }

    fn open_wakeup_descriptors(&mut self) -> Vec<OwnedFd> {
        if self.has_switched { Vec::new() } else { self.current.open_wakeup_descriptors() }
    }

    fn acknowledge_wakeup(&mut self) {
        if !self.has_switched {
            self.current.acknowledge_wakeup();
        }
    }

    fn set_descriptor_watched(&mut self, is_watched: bool) {
        if !self.has_switched {
            self.current.set_descriptor_watched(is_watched);
        }
    }

    fn close(self: Box<Self>, fate: &Fate) {
        let (next, _alarm) = self.handover.0.update(|state| {
            state.fate = Some(fate.clone());
            (state.next_end.take(), state.alarm.take())
        });
        self.draining.into_iter().chain([self.current]).chain(next).for_each(|end| end.close(fate));
    }
}

/// Takes the markers out of what an end delivers, and parks what comes from successors.
struct Filter<'a> {
    sink: &'a mut dyn Sink,
    peers: &'a mut Peers,
    handover: &'a Handover,
    is_draining: bool,
}

impl Filter<'_> {
    /// Whether the protocol gets what `from` sends on this end now.
    #[inline]
    fn is_current(&self, from: Rank) -> bool {
        !self.peers.switched.contains(&from) && !self.peers.replaced.contains(&from)
    }

    /// What follows a marker is dropped, and so is what a replaced process has sent on the old end.
    #[cold]
    fn set_aside(&mut self, from: Rank, event: InboundEvent) {
        if !self.is_draining && self.peers.replaced.contains(&from) {
            self.peers.parked.push((from, event));
        }
    }
}

impl Sink for Filter<'_> {
    fn frame(&mut self, from: Rank, header: &Header, payload: Payload<'_>) -> ControlFlow<()> {
        if !self.is_current(from) {
            // A copy, since the transport may be short of the memory that it is in.
            self.set_aside(from, InboundEvent::Frame(*header, Buffer::from_vec(payload.bytes().to_vec())));
        } else if *header == create_marker() {
            self.peers.switched.insert(from);
            self.handover.lock().is_behind = !self.is_draining;
        } else {
            return self.sink.frame(from, header, payload);
        }
        ControlFlow::Continue(())
    }

    fn gone(&mut self, rank: Rank, fate: &Fate) {
        if !self.is_current(rank) {
            return self.set_aside(rank, InboundEvent::Gone(fate.clone()));
        }
        self.peers.ended.insert(rank);
        self.sink.gone(rank, fate);
    }

    fn reclaim(&mut self) {
        self.sink.reclaim();
    }
}
