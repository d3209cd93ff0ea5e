//! What travels between two ranks.

use bytemuck::{Pod, Zeroable};

use crate::{Buffer, Datatype};

/// A frame's 32-byte header. To a transport it is opaque plain data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The communicator.
    pub(crate) context: u64,
    /// The element type; in a collective, mixed with its signature.
    pub(crate) datatype: Datatype,
    pub(crate) tag: u32,
    /// Which of the communicator's collectives this is, or which of those with this id.
    pub(crate) generation: u32,
    /// Which of the sender's announced messages this is about.
    pub(crate) transfer: u32,
    /// How many times the sender has been restarted.
    pub(crate) incarnation: u16,
    pub(crate) kind: Kind,
    pub(crate) class: Class,
}

/// What a frame is for. Not an enum, since any byte may arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Kind(u8);

impl Kind {
    /// A whole message.
    pub const MESSAGE: Kind = Kind(1);
    /// The envelope of an eager message, whose chunks follow at once. The payload is its length.
    pub const EAGER_ENVELOPE: Kind = Kind(2);
    /// The next part of an announced message.
    pub const CHUNK: Kind = Kind(3);
    /// Budget returned to the sender. The payload is the amount.
    pub const CREDIT: Kind = Kind(4);
    /// The receiver has copied this many more bytes of an announced message in a single-copy transfer.
    pub const COPIED: Kind = Kind(5);
    /// Like `EAGER_ENVELOPE`, but the chunks wait for `CLEAR_TO_SEND` or for budget.
    pub const RENDEZVOUS_REQUEST: Kind = Kind(6);
    /// A receive has matched the rendezvous request.
    pub const CLEAR_TO_SEND: Kind = Kind(7);
    /// The announced message will never be complete.
    pub const CANCEL: Kind = Kind(8);
    /// The communicator is poisoned. The payload says why.
    pub const POISON: Kind = Kind(9);
    /// The sender has excluded the receiver, and will ignore its frames.
    pub const EXCLUDE: Kind = Kind(10);
    /// The sender has been waiting for a collective's message with this header.
    pub const MARK_QUERY: Kind = Kind(11);
    /// The answer, if the sender has ended that call.
    pub const CALL_ENDED: Kind = Kind(12);
    /// The receiver of a `REFERENCE` asks for the payload as `FETCHED` frames.
    pub const FETCH: Kind = Kind(13);
    /// Stands in for the chunks of an announced message whose payload is [external](crate::types::external).
    pub const REFERENCE: Kind = Kind(14);
    /// The receiver of a `REFERENCE` has finished with it.
    pub const RELEASE: Kind = Kind(15);
    /// A `CHUNK` of an external payload. One that crosses a `RELEASE` is ignored.
    pub const FETCHED: Kind = Kind(16);
    /// The send of an announced message has completed, and its `REFERENCE` will follow.
    pub const COMMIT: Kind = Kind(17);
    /// The answer to a `CANCEL`.
    pub const CANCEL_ACK: Kind = Kind(18);
    /// The sender has found a mismatch, and asks for the arguments of the receiver's calls.
    pub const HISTORY_REQUEST: Kind = Kind(19);
    /// The answer.
    pub const HISTORY: Kind = Kind(20);
    /// The sender's last calls on the communicator, which no synchronizing collective has verified.
    pub const FINAL_HISTORY: Kind = Kind(21);
    /// Asks for an empty message with this header, which shows that all earlier frames have been handled.
    pub const FLUSH: Kind = Kind(22);
    /// Asks for a `DROPPED` once the receiver has dropped the communicator.
    pub const SUBSCRIBE: Kind = Kind(23);
    /// The sender has dropped the communicator.
    pub const DROPPED: Kind = Kind(24);
    /// The collective with this id has failed on the sender. The payload says why.
    pub const CALL_FAILED: Kind = Kind(25);
}

/// Whose traffic a message is. Classes never match each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Class(pub u8);

impl Class {
    /// Point-to-point messages: the only ones that count against the budget.
    pub const USER: Class = Class(0);
    /// Point-to-point messages of the runtime's own protocols.
    pub const INTERNAL: Class = Class(1);
    /// Collectives that match by the order of the calls.
    pub const ORDERED: Class = Class(2);
    /// Collectives that match by operation id.
    pub const NAMED: Class = Class(3);

    #[inline]
    pub fn is_collective(self) -> bool {
        self.0 >= Class::ORDERED.0
    }
}

impl Header {
    pub(crate) fn control(kind: Kind, transfer: u32) -> Header {
        Header { kind, transfer, ..Header::zeroed() }
    }

    /// `==`, without the stall that comes of reading `fresh` in large loads just after it was written in small stores.
    #[inline(always)]
    pub fn is(&self, fresh: &Header) -> bool {
        let (ours, theirs) = (bytemuck::cast_ref::<Header, [u64; 4]>(self), fresh.to_words());
        ours[0] == theirs[0] && ours[1] == theirs[1] && ours[2] == theirs[2] && ours[3] == theirs[3]
    }

    /// Reads a header that was just written, a field at a time. A load that spans two recent stores waits for every earlier
    /// store, and so for the last frame's cache line to cross between the cores.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn to_words(&self) -> [u64; 4] {
        fn read_field<T: Copy>(field: &T) -> T {
            // SAFETY: it is a reference. The read is volatile only so that it is not merged with its neighbours.
            unsafe { std::ptr::read_volatile(field) }
        }
        let Header { context, datatype, tag, generation, transfer, incarnation, kind, class } = self;
        // Whole words, since each store to a line that is still crossing takes a place in the store buffer.
        let shift = |value: u64, bits: u32, offset: u32| {
            value << if cfg!(target_endian = "little") { offset } else { 64 - bits - offset }
        };
        let [kind, class] = [read_field(kind).0, read_field(class).0].map(u64::from);
        [
            read_field(context),
            read_field(datatype).code(),
            shift(read_field(tag).into(), 32, 0) | shift(read_field(generation).into(), 32, 32),
            shift(read_field(transfer).into(), 32, 0)
                | shift(read_field(incarnation).into(), 16, 32)
                | shift(kind, 8, 48)
                | shift(class, 8, 56),
        ]
    }

    /// Whether the receiver should see this frame even while it is not waiting for anything.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        (Kind::RENDEZVOUS_REQUEST.0..=Kind::FETCH.0).contains(&self.kind.0) || self.kind.0 >= Kind::CANCEL_ACK.0
    }

    /// Whether the frame poisons a communicator. Such a frame means the same from any rank, so it may be passed on.
    #[inline]
    pub fn is_poison(&self) -> bool {
        self.kind == Kind::POISON
    }

    /// The alignment to give [`Buffer::zeroed`], so that the payload can become the user's vector without a copy.
    pub fn align(&self) -> usize {
        self.datatype.align()
    }
}

/// A frame's bytes. A transport may deliver either form, whichever was sent.
#[derive(Debug)]
pub enum Payload<'a> {
    /// Bytes to copy before the call returns.
    Inline(&'a [u8]),
    /// A buffer of any length to keep.
    Owned(Buffer),
}

impl Payload<'_> {
    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Payload::Inline(bytes) => bytes,
            Payload::Owned(buffer) => buffer,
        }
    }

    /// The bytes as an owned buffer, copied if need be.
    pub fn into_buffer(self) -> Buffer {
        match self {
            Payload::Inline(bytes) => Buffer::from_vec(bytes.to_vec()),
            Payload::Owned(buffer) => buffer,
        }
    }
}
