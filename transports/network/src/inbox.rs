//! What has arrived for one rank, and whether that rank must be woken.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::task::Waker;

use rankwire_core::transport::{Fate, Header, Payload, Sink, copy_short};
use rankwire_core::{Buffer, Rank};

/// The most capacity that an empty queue keeps for payloads, and for events.
const MAX_IDLE_CAPACITY: usize = 256 << 10;

enum InboundEvent {
    /// The payload is this range of the queue's bytes.
    ShortFrame(Header, Range<usize>),
    LongFrame(Header, Buffer),
    Gone(Fate),
}

/// Events in order of arrival. Short payloads share one allocation.
#[derive(Default)]
pub(crate) struct EventQueue {
    events: VecDeque<(Rank, InboundEvent)>,
    bytes: Vec<u8>,
}

impl EventQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Exchanges this queue, which is empty, with `other`.
    #[inline]
    pub fn refill_from(&mut self, other: &mut EventQueue) {
        self.bytes.clear();
        self.bytes.shrink_to(MAX_IDLE_CAPACITY);
        self.events.shrink_to(MAX_IDLE_CAPACITY / size_of::<(Rank, InboundEvent)>());
        std::mem::swap(self, other);
    }

    pub fn deliver(&mut self, sink: &mut dyn Sink) -> ControlFlow<()> {
        while let Some((from, event)) = self.events.pop_front() {
            match event {
                InboundEvent::ShortFrame(header, range) => {
                    sink.frame(from, &header, Payload::Inline(&self.bytes[range]))?;
                }
                InboundEvent::LongFrame(header, buffer) => sink.frame(from, &header, Payload::Owned(buffer))?,
                InboundEvent::Gone(fate) => sink.gone(from, &fate),
            }
        }
        ControlFlow::Continue(())
    }

    /// Copies the first event's payload, if it is a short frame with this sender and header that fits `buffer`.
    #[inline]
    pub fn take_short(&mut self, from: Rank, header: &Header, buffer: &mut [u8]) -> Option<usize> {
        let (sender, InboundEvent::ShortFrame(sent, range)) = self.events.front()? else { return None };
        let buffer = buffer.get_mut(..range.len()).filter(|_| *sender == from && sent.is(header))?;
        copy_short(buffer, &self.bytes[range.clone()]);
        self.events.pop_front();
        Some(buffer.len())
    }
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub queue: EventQueue,
    pub alarm: Option<Waker>,
    pub is_armed: bool,
    /// The alarm should be set off. Only the progress thread may do that, since a rank holds its endpoint's lock.
    pub is_alarm_due: bool,
    /// A reactor watches the back end's event descriptor for this rank.
    pub has_reactor: bool,
    pub is_closed: bool,
}

impl Inbox {
    /// Returns whether the alarm is due.
    #[inline]
    pub fn push_frame(&mut self, from: Rank, header: &Header, payload: Payload<'_>) -> bool {
        if self.is_closed {
            return false;
        }
        let event = match payload {
            Payload::Inline(payload) => {
                let start = self.queue.bytes.len();
                self.queue.bytes.extend_from_slice(payload);
                InboundEvent::ShortFrame(*header, start..start + payload.len())
            }
            Payload::Owned(buffer) => InboundEvent::LongFrame(*header, buffer),
        };
        self.push_event(from, event, header.is_urgent())
    }

    /// Returns whether the alarm is due.
    pub fn push_fate(&mut self, rank: Rank, fate: &Fate) -> bool {
        !self.is_closed && self.push_event(rank, InboundEvent::Gone(fate.clone()), matches!(fate, Fate::Failed(_)))
    }

    #[inline]
    fn push_event(&mut self, from: Rank, event: InboundEvent, is_urgent: bool) -> bool {
        self.queue.events.push_back((from, event));
        self.is_alarm_due |= std::mem::take(&mut self.is_armed) || is_urgent;
        self.is_alarm_due
    }
}
