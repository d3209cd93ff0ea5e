//! Everything behind an endpoint's lock, and the moving of frames between its protocol and its transport.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;

use super::task_table::TaskTable;
use super::timer::{TimerKind, TimerSet};
use super::wakers::Wakers;
use crate::protocol::{ANY, Context, Id, Inbound, Key, OperationId, PollTarget, Protocol, compute_epoch_id};
use crate::transport::{Class, Communicator, Header, Limits, Payload, Sink, Taken};
use crate::{Buffer, Error, Group, Rank, Result, Settings};

/// A rank's messages to itself never reach the transport.
const LOOPBACK_LIMITS: Limits = Limits { inline: 4096, chunk: usize::MAX };

/// How many polls of a receive give a program the chance to see that a collective has completed.
const MAX_ERROR_DELAYS: u32 = 1024;

pub(crate) struct Engine {
    /// `None` once the rank has ended.
    pub transport: Option<Box<dyn Communicator>>,
    pub protocol: Protocol,
    pub(super) wakers: Wakers,
    pub tasks: TaskTable,
    /// A driver is awake and will poll the transport, so arming that would only make senders do its work.
    pub(super) is_driver_awake: bool,
    /// The timers to start once the lock is released.
    pub(super) requested_timers: TimerSet,
    /// Those, and the ones that have been started and have not fired.
    pub(super) active_timers: TimerSet,
    /// How many collectives had begun when an error was last delayed, and how many delays there have been since.
    error_delays: (u64, u32),
}

impl Engine {
    pub(super) fn new(transport: Box<dyn Communicator>, settings: &Settings, epoch_id: u64) -> Engine {
        let (rank, size) = (transport.rank(), transport.size());
        Engine {
            transport: Some(transport),
            protocol: Protocol::new(rank, size, settings.budget, settings.incarnation, epoch_id, settings.one_process),
            wakers: Wakers::default(),
            tasks: TaskTable::default(),
            is_driver_awake: false,
            requested_timers: TimerSet::default(),
            active_timers: TimerSet::default(),
            error_delays: (0, 0),
        }
    }

    /// Handles the frames that have arrived.
    pub fn drain(&mut self) {
        self.drain_for(&mut PollTarget::none());
    }

    /// Handles the frames that have arrived, up to the first for `target`.
    #[inline]
    pub fn drain_for(&mut self, target: &mut PollTarget<'_>) {
        if let Some(transport) = &mut self.transport {
            transport.poll(&mut Inbound { protocol: &mut self.protocol, target });
        }
    }

    #[inline]
    pub fn has_sleeping_operations(&self) -> bool {
        self.protocol.notifications.watched_count > 0
    }

    /// Makes the next arrival set off the alarm, if any operation is asleep.
    pub(super) fn arm(&mut self) {
        while self.has_sleeping_operations() && self.transport.as_mut().is_some_and(|transport| !transport.arm()) {
            self.drain();
        }
    }

    /// Sees to it that sleeping operations will be served.
    pub fn serve_sleeping_operations(&mut self) {
        if !self.is_driver_awake {
            self.arm();
        } else if self.has_sleeping_operations() {
            self.request_timer(TimerKind::Backstop);
        }
    }

    #[inline]
    pub(super) fn request_timer(&mut self, kind: TimerKind) {
        if !self.active_timers.contains(kind) && self.transport.is_some() {
            self.active_timers.insert(kind);
            self.requested_timers.insert(kind);
            self.protocol.notifications.is_dirty = true;
        }
    }

    /// The payload sizes for `peer`, or the error for using it.
    #[inline(always)]
    pub fn get_limits(&mut self, peer: u32) -> Result<Limits> {
        match self.protocol.peer(peer).limits {
            Some(limits) if self.transport.is_some() => Ok(limits),
            _ => self.connect(peer),
        }
    }

    #[cold]
    fn connect(&mut self, peer: u32) -> Result<Limits> {
        let transport = self.transport.as_mut().ok_or(Error::Closed)?;
        if peer == self.protocol.rank {
            self.protocol.peer(peer).limits = Some(LOOPBACK_LIMITS);
        } else if !self.protocol.has_ended(peer) {
            self.protocol.peer(peer).limits = Some(transport.limits(peer as usize));
            transport.watch(peer as usize);
            self.drain();
        }
        self.protocol.peer(peer).limits.ok_or_else(|| self.protocol.get_ended_error(peer))
    }

    /// Checks that an operation which waits for `peer`, or for [`ANY`] member, can still complete.
    #[inline]
    pub fn check_peer(&mut self, context: &Context, class: Class, peer: u32) -> Result<()> {
        let result = if peer == ANY { self.check_any_sender(context) } else { self.get_limits(peer).map(drop) };
        if !matches!(result, Err(Error::RankFailed { .. })) {
            self.protocol.check_usable(context, class)?;
        }
        result?;
        if class != Class::INTERNAL && self.protocol.is_dropped_by(context.id, peer) {
            return Err(Error::CommunicatorDropped { rank: peer as Rank });
        }
        Ok(())
    }

    /// Whether a receive should wait a little longer, although its peers have finished. They may have done so because
    /// a collective has completed, which a loop that polls both, as after `MPI_Ibarrier`, has to see first.
    #[cold]
    pub fn should_delay_error(&mut self, error: &Error) -> bool {
        if !matches!(error, Error::NoSenders | Error::RankFinished { .. } | Error::CommunicatorDropped { .. }) {
            return false;
        }
        let (call_count, has_live_call) = self.protocol.count_collectives();
        let delay_count = if self.error_delays.0 == call_count { self.error_delays.1.saturating_add(1) } else { 1 };
        self.error_delays = (call_count, delay_count);
        let is_held = has_live_call || self.tasks.request_count > 0 || !self.tasks.is_empty();
        is_held && call_count > 0 && delay_count < MAX_ERROR_DELAYS
    }

    fn check_any_sender(&mut self, context: &Context) -> Result<()> {
        let (size, mut first) = (context.group.size(), context.first_sender.load(Relaxed));
        while let Ok(peer) = context.group.world_rank(first).map(|peer| peer as u32)
            && (first == context.rank
                || self.get_limits(peer).is_err()
                || self.protocol.is_dropped_by(context.id, peer))
        {
            first += 1;
        }
        if first != context.first_sender.load(Relaxed) {
            context.first_sender.store(first, Relaxed);
            self.protocol.renew_wildcard_subscription(context.id);
        }
        self.protocol.check_no_member_failed(context, context.acknowledged_count.load(Relaxed))?;
        if first == size && size > 1 { Err(Error::NoSenders) } else { Ok(()) }
    }

    /// Charges the budget for an eager message, if it has room once the credit that has arrived is counted.
    #[inline(always)]
    pub fn try_charge(&mut self, to: u32, class: Class, len: usize) -> bool {
        self.protocol.try_charge(to, class, len) || self.try_charge_after_drain(to, len)
    }

    #[cold]
    fn try_charge_after_drain(&mut self, to: u32, len: usize) -> bool {
        self.drain();
        self.flush();
        !self.protocol.has_ended(to) && self.protocol.try_charge(to, Class::USER, len)
    }

    /// Sends a message that needs no more than one inline frame and the budget, if that is all there is to it.
    #[inline(always)]
    pub fn send_short(&mut self, to: u32, header: &Header, data: &[u8]) -> bool {
        let (Some(transport), protocol) = (&mut self.transport, &mut self.protocol) else { return false };
        let is_short = protocol.peer(to).limits.is_some_and(|limits| data.len() <= limits.inline);
        if !is_short || protocol.has_errors || to == protocol.rank || !protocol.try_charge(to, header.class, data.len())
        {
            return false;
        }
        transport.send(to as usize, header, Payload::Inline(data), &mut self.wakers.pending);
        true
    }

    /// Completes the oldest receive straight from the transport, if the next frame is just what it asks for.
    #[inline(always)]
    pub fn take_short(&mut self, receive: Id, header: &Header, from: u32, buffer: &mut [u8]) -> Taken {
        let (Some(transport), protocol) = (&mut self.transport, &mut self.protocol) else { return Taken::Other };
        if protocol.has_tentative_matches()
            || !(protocol.receives.is_first(receive) || protocol.is_next(receive))
            || protocol.peer(from).limits.is_none()
        {
            return Taken::Other;
        }
        match transport.take(from as usize, header, buffer) {
            Taken::Bytes(len) if len != buffer.len() && !protocol.validate_message(from, header, len) => Taken::Other,
            Taken::Bytes(len) => {
                protocol.finish(receive);
                protocol.return_credit(from, header.class, len);
                Taken::Bytes(len)
            }
            Taken::Nothing if !protocol.has_errors && !protocol.is_stale(protocol.receives.key(receive)) => {
                Taken::Nothing
            }
            _ => Taken::Other,
        }
    }

    /// Takes a short message that has arrived, for a collective that has posted no receive for it. Returns its length.
    #[inline(always)]
    pub fn take_unposted(&mut self, header: &Header, from: u32, buffer: &mut [u8]) -> Option<usize> {
        let (transport, protocol) = (self.transport.as_mut()?, &mut self.protocol);
        if protocol.has_errors {
            return None;
        }
        if !protocol.messages.is_empty() || !protocol.receives.is_empty() {
            let Header { context, generation, class, tag, datatype, .. } = *header;
            let key = Key { context, generation, class, source: from, tag };
            if let ControlFlow::Break(taken) = protocol.take_queued(&key, datatype, buffer) {
                return taken;
            }
        }
        let Taken::Bytes(len) = transport.take(from as usize, header, buffer) else { return None };
        protocol.return_credit(from, header.class, len);
        Some(len)
    }

    /// Sends a frame, after those that the protocol has queued.
    #[inline]
    pub fn send_frame(&mut self, to: u32, header: Header, payload: Payload<'_>) {
        if !self.protocol.outbox.is_empty() {
            self.flush();
        }
        self.transmit(to, header, payload);
    }

    #[inline]
    fn transmit(&mut self, to: u32, mut header: Header, payload: Payload<'_>) {
        header.incarnation = self.protocol.incarnation;
        if to == self.protocol.rank {
            let mut inbound = Inbound { protocol: &mut self.protocol, target: &mut PollTarget::none() };
            let _ = inbound.frame(to as usize, &header, payload);
        } else if let Some(transport) = &mut self.transport {
            transport.send(to as usize, &header, payload, &mut self.wakers.pending);
        }
    }

    /// Sends the frames that the protocol has queued.
    pub fn flush(&mut self) {
        while let Some((to, header, payload)) = self.protocol.outbox.pop_front() {
            payload.pass_to(|payload| self.transmit(to, header, payload));
        }
    }

    /// A buffer for a chunk. See [`Communicator::lease`]; with `is_spare`, it never fails.
    pub fn lease(&mut self, to: u32, len: usize, is_spare: bool) -> Result<Buffer, u64> {
        match &mut self.transport {
            Some(transport) if to != self.protocol.rank && is_spare => Ok(transport.spare(to as usize, len)),
            Some(transport) if to != self.protocol.rank => transport.lease(to as usize, len),
            _ => Ok(Buffer::from_vec(vec![0u8; len])),
        }
    }

    /// See [`Protocol::end_rendezvous`].
    pub fn end_rendezvous(&mut self, transfer: u32) -> Option<Buffer> {
        self.wakers.schedule(OperationId::Send(transfer));
        self.protocol.end_rendezvous(transfer)
    }

    /// Acknowledges the failures of `members` whose numbers are below `end`. Returns whether any has a successor.
    pub fn acknowledge_failures(&mut self, world: &Context, members: &Group, end: usize) -> bool {
        self.flush();
        let restarted = self.protocol.membership.failures.extract_if(.., |failure| {
            let is_included = failure.number < end && members.rank_of(failure.rank).is_some();
            failure.is_acknowledged |= is_included;
            is_included && self.transport.as_mut().is_some_and(|transport| transport.revive(failure.rank))
        });
        let restarted: Vec<_> = restarted.collect();
        let (Some(first), Some(transport)) = (restarted.first(), &self.transport) else { return false };
        restarted.iter().for_each(|failure| self.protocol.admit_successor(failure.rank as u32, failure.cause.clone()));
        let epoch_id = compute_epoch_id(&transport.list_restart_counts());
        self.protocol.begin_epoch(world, epoch_id, first.rank, first.cause.clone());
        true
    }

    /// Ends every wait. Returns the transport, for the caller to close outside the lock.
    pub(super) fn close(&mut self) -> Option<Box<dyn Communicator>> {
        self.flush();
        self.protocol.close();
        self.wakers.schedule_all();
        let spare_tasks = self.tasks.close(&mut self.wakers.pending);
        self.protocol.defer_drop(spare_tasks);
        self.transport.take()
    }
}
