//! The entries of the mailbox: messages and receives.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::Context;
use super::queue::Id;
use crate::{Buffer, Datatype, Element, ImportProgress, Reference};

/// The longest payload that a message holds in its entry.
pub(super) const SHORT: usize = 24;

pub(crate) struct Message {
    pub datatype: Datatype,
    pub len: usize,
    /// The receive that has matched it. Without one it is in the queue.
    pub(super) owner: Option<Id>,
    /// It is listed among its communicator's unexpected messages.
    pub(super) is_indexed: bool,
    pub short: [u8; SHORT],
    /// `Short` in a free entry.
    pub body: Body,
}

#[derive(Default)]
pub(crate) enum Body {
    #[default]
    Short,
    Staged(Vec<u8>),
    Whole(Buffer),
    Chunked(Box<ReassemblyBuffer>),
}

impl Default for Message {
    fn default() -> Message {
        Message { datatype: u8::DATATYPE, len: 0, owner: None, is_indexed: false, short: [0; SHORT], body: Body::Short }
    }
}

/// The body of an announced message.
#[derive(Default)]
pub(crate) struct ReassemblyBuffer {
    pub(super) transfer: u32,
    /// The sender needs no `CLEAR_TO_SEND`, or has been sent one.
    pub(super) is_cleared: bool,
    /// It is a rendezvous request, and its sender may still cancel it.
    pub(super) is_cancellable: bool,
    pub(super) arrived: usize,
    pub complete: bool,
    /// The bytes before `chunks`, which are in the owner's buffer already.
    pub taken: usize,
    /// The owner is copying without the lock, and finds by this that the message is still the same.
    pub is_being_copied: bool,
    pub chunks: VecDeque<Buffer>,
    /// Stands in for all the chunks. The message is `complete` only if the reference is local.
    pub reference: Option<Reference>,
    /// What a receive that was cancelled has left for the next.
    pub import_progress: Option<ImportProgress>,
    /// Its send has completed, although its payload is still with the sender.
    pub(super) is_committed: bool,
    /// It was committed, and its sender has taken the payload with it. The receive that matches it fails.
    pub is_lost: bool,
}

pub(crate) struct Receive {
    pub(super) accept: Accept,
    /// It began as a matched probe and has reported a message, so it is bound to that one.
    pub is_bound: bool,
    pub stage: Stage,
    /// Its message is cancellable, so it stays in the queue, where it holds back later messages that match it.
    pub(super) is_tentative: bool,
    pub(super) is_watched: bool,
    /// The communicator of the last signature check in this entry. It stays, since counting a reference is a locked
    /// instruction, which would wait for the frames that were just sent.
    pub(super) context: Option<Arc<Context>>,
}

impl Default for Receive {
    fn default() -> Receive {
        Receive {
            accept: Accept::Nothing,
            is_bound: false,
            stage: Stage::Waiting,
            is_tentative: false,
            is_watched: false,
            context: None,
        }
    }
}

/// What a receive does with a message that matches its pattern.
#[derive(Clone, Copy)]
pub(crate) enum Accept {
    /// Takes it if it has this type and at most this many bytes.
    Typed(Datatype, usize),
    /// A probe: leaves it.
    Nothing,
    /// A matched probe: is_bound it, to be typed later.
    Anything,
    /// Nobody waits: it is thrown away, and poisons the communicator unless it has this signature.
    Signature(Datatype),
}

#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Waiting,
    Matched(Id),
    /// It met a message that it does not take.
    Seen(Envelope),
    /// The message that it claimed, from this rank, will never be complete.
    Withdrawn(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub source: u32,
    pub tag: u32,
    pub datatype: Datatype,
    pub len: usize,
}

impl Receive {
    /// Whether it is a matched probe that has not become a receive yet.
    #[inline]
    pub fn is_untyped(&self) -> bool {
        matches!(self.accept, Accept::Anything)
    }

    #[inline]
    pub(super) fn takes(&self, datatype: Datatype, len: usize) -> bool {
        matches!(self.accept, Accept::Typed(expected, capacity) if expected == datatype && len <= capacity)
    }
}

impl Message {
    pub(super) fn is_complete(&self) -> bool {
        !matches!(&self.body, Body::Chunked(parts) if !parts.complete)
    }

    /// Whether the sender needs nothing more to be sent, so that the message can be thrown away.
    pub(super) fn is_discardable(&self) -> bool {
        self.is_complete() || matches!(&self.body, Body::Chunked(parts) if parts.reference.is_some())
    }

    /// The body as parts. Any other becomes one chunk.
    pub fn split_into_parts(&mut self) -> &mut ReassemblyBuffer {
        let whole = |chunk| ReassemblyBuffer {
            is_cleared: true,
            complete: true,
            chunks: [chunk].into(),
            ..ReassemblyBuffer::default()
        };
        self.body = Body::Chunked(match std::mem::take(&mut self.body) {
            Body::Chunked(parts) => parts,
            Body::Short => whole(Buffer::from_vec(self.short[..self.len].to_vec())).into(),
            Body::Staged(bytes) => whole(Buffer::from_vec(bytes)).into(),
            Body::Whole(buffer) => whole(buffer).into(),
        });
        let Body::Chunked(parts) = &mut self.body else { unreachable!("it was just set") };
        parts
    }

    /// Leaves the message held with no receive, so that nothing matches it.
    pub fn disown(&mut self) {
        self.owner = None;
    }

    pub(super) fn buffers(&mut self) -> impl Iterator<Item = &mut Buffer> {
        let (whole, parts) = match &mut self.body {
            Body::Whole(buffer) => (Some(buffer), None),
            Body::Chunked(parts) => (None, Some(&mut parts.chunks)),
            _ => (None, None),
        };
        whole.into_iter().chain(parts.into_iter().flatten())
    }
}
