//! A rank's queue for all senders. The reader takes everything at once, by swapping in an empty batch.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use crossbeam_utils::CachePadded;
use rankwire_core::transport::{Fate, Header, Payload};
use rankwire_core::{Buffer, Rank};
use rankwire_ring::Doorbell;
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::lane::LaneReader;

/// A batch that a flood has grown past this many events, or 64 times as many bytes, gives its memory back.
const MAX_RETAINED_EVENTS: usize = 1 << 15;

/// How many times a rank has been restarted.
pub(crate) type Incarnation = u32;

#[derive(Clone, Copy)]
pub(crate) struct Sender {
    rank: u32,
    pub incarnation: Incarnation,
}

impl Sender {
    pub fn new(rank: Rank, incarnation: Incarnation) -> Sender {
        Sender { rank: rank as u32, incarnation }
    }

    #[inline(always)]
    pub fn rank(self) -> Rank {
        self.rank as Rank
    }
}

pub(crate) struct InboundEvent {
    pub from: Sender,
    /// How many frames of the sender's lane come before this event, if it has a lane.
    pub after: Option<u32>,
    pub content: Content,
}

pub(crate) enum Content {
    /// The payload is this range of the batch's bytes.
    Inline(Header, Range<usize>),
    Owned(Header, Buffer),
    Lane(Box<LaneReader>),
    Gone(Fate),
}

#[derive(Default)]
pub(crate) struct Batch {
    pub events: VecDeque<InboundEvent>,
    pub bytes: Vec<u8>,
}

impl Batch {
    #[inline(always)]
    pub fn push_frame(&mut self, from: Sender, after: Option<u32>, header: &Header, payload: Payload<'_>) {
        let content = match payload {
            Payload::Inline(bytes) => {
                let start = self.bytes.len();
                self.bytes.extend_from_slice(bytes);
                Content::Inline(*header, start..self.bytes.len())
            }
            Payload::Owned(buffer) => Content::Owned(*header, buffer),
        };
        self.events.push_back(InboundEvent { from, after, content });
    }

    pub fn push(&mut self, from: Sender, content: Content) {
        self.events.push_back(InboundEvent { from, after: None, content });
    }
}

#[derive(Default)]
struct Guarded {
    batch: Batch,
    /// Whose events it takes. Once the rank has ended for good, one that never comes.
    incarnation: Incarnation,
    alarm: Option<Waker>,
}

#[derive(Default)]
pub(crate) struct Inbox {
    guarded: CachePadded<SpinMutex<Guarded, Yield>>,
    /// Apart from the lock, so that a rank and its lanes' senders poll a line that nobody is writing.
    flags: CachePadded<Flags>,
}

#[derive(Default)]
struct Flags {
    doorbell: Doorbell,
    /// Written only under the lock.
    filled: AtomicBool,
}

impl Inbox {
    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.flags.doorbell
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.flags.filled.load(Relaxed)
    }

    /// Adds to the waiting batch, unless that incarnation has ended. Returns the alarm if the caller must set it off.
    #[inline(always)]
    pub fn post(&self, to: Incarnation, urgent: bool, write: impl FnOnce(&mut Batch)) -> Option<Waker> {
        let mut guarded = self.guarded.lock();
        self.write(&mut guarded, to, write);
        let wake = self.doorbell().ring() || urgent;
        if wake { guarded.alarm.clone() } else { None }
    }

    /// Like [`Inbox::post`], for a rank that is about to poll.
    pub fn post_quietly(&self, to: Incarnation, write: impl FnOnce(&mut Batch)) {
        self.write(&mut self.guarded.lock(), to, write);
    }

    #[inline(always)]
    fn write(&self, guarded: &mut Guarded, to: Incarnation, write: impl FnOnce(&mut Batch)) {
        if guarded.incarnation == to {
            write(&mut guarded.batch);
            if !self.is_filled() {
                self.flags.filled.store(true, Relaxed);
            }
        }
    }

    /// Swaps the waiting batch with `spent`, whose events have all been read.
    pub fn take(&self, spent: &mut Batch) {
        if spent.events.capacity() > MAX_RETAINED_EVENTS || spent.bytes.capacity() > 64 * MAX_RETAINED_EVENTS {
            *spent = Batch::default();
        }
        spent.bytes.clear();
        let mut guarded = self.guarded.lock();
        std::mem::swap(&mut guarded.batch, spent);
        self.flags.filled.store(false, Relaxed);
    }

    pub fn set_alarm(&self, alarm: Waker) {
        self.guarded.lock().alarm = Some(alarm);
    }

    /// For a caller that has rung the doorbell and been told to wake the rank.
    #[cold]
    pub fn alarm(&self) -> Option<Waker> {
        self.guarded.lock().alarm.clone()
    }

    /// Drops the events, and takes further ones only for the next incarnation.
    pub fn close(&self) {
        let mut guarded = self.guarded.lock();
        let next = Guarded { incarnation: guarded.incarnation + 1, ..Guarded::default() };
        let left = std::mem::replace(&mut *guarded, next);
        drop(guarded);
        drop(left);
    }
}
