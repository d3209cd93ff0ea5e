//! A ring of frames with one writer and one reader, on the heap or in shared memory.
//!
//! A slot is one cache line that holds its own sequence number, the header and a short payload, so a small message
//! costs one cache miss. Longer payloads go in order through a byte area beside the slots. The reader checks what it
//! reads, and neither side ever waits for the other, so a peer that dies or misbehaves cannot cause a stray access.

mod owned_vector;
mod reader;
mod reply_buffer;
mod writer;

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Zeroable;

use self::reply_buffer::ReplyBuffers;
use crate::sync::{AtomicU64, UnsafeCell};
pub use reader::{Corrupt, Reader};
pub use writer::Writer;

const LINE: usize = 64;
/// The payload bytes that fit in a slot.
const SHORT: usize = 24;
/// Successive frames lie this many slots apart. It is odd, so every slot is used. In plain order, the reader's hardware
/// prefetcher would take lines away from the writer just before they are written.
const STRIDE: u32 = 347;
/// Marks from here on belong to [`owned_vector`]. They add the logarithm of the size of the vector's words.
const VECTOR_MARK: u8 = 0x80;

#[repr(C, align(64))]
struct Slot {
    /// From the top: the frame's number plus one (32 bits), its mark (8) and its payload's length (24).
    stamp: AtomicU64,
    body: UnsafeCell<Body>,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Body {
    header: [u64; 4],
    short: [u8; SHORT],
}

/// The reader's [`Position`]. Two lines long, since processors fetch lines in pairs.
#[repr(C, align(128))]
struct Consumed(AtomicU64);

/// How many frames and how many bytes of the byte area have passed. Both wrap.
#[derive(Clone, Copy, Default)]
struct Position {
    frames: u32,
    bytes: u32,
}

/// The size of a ring.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    slots: u32,
    bytes: u32,
}

impl Shape {
    /// A ring of `slots` frames, with `bytes` for payloads that do not fit in a slot.
    ///
    /// # Panics
    ///
    /// Unless both are powers of two, `slots` at least 2, and `bytes` between 128 and 16 MiB.
    pub const fn new(slots: u32, bytes: u32) -> Shape {
        assert!(slots.is_power_of_two() && slots >= 2 && bytes.is_power_of_two() && bytes >= 128 && bytes <= 1 << 24);
        Shape { slots, bytes }
    }

    /// The longest payload. It always fits in an empty ring.
    pub const fn max_payload(self) -> usize {
        self.bytes as usize / 2
    }

    /// The memory that the ring takes: a multiple of 128 bytes.
    pub const fn footprint(self) -> usize {
        size_of::<Consumed>() + self.slots as usize * size_of::<Slot>() + self.bytes as usize + self.reply_buffer()
    }

    /// The size of the ring's reply buffer, which follows the byte area.
    const fn reply_buffer(self) -> usize {
        if self.bytes < 4 << 10 { 0 } else { self.bytes as usize / 8 }
    }
}

#[derive(Clone)]
struct Memory {
    consumed: NonNull<Consumed>,
    slots: NonNull<Slot>,
    bytes: NonNull<u8>,
    shape: Shape,
    /// Tells rings on the heap apart. Zero for any other.
    identity: u64,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the pointers stay valid while `_owner` lives, and the stamps and `consumed` order all access through them.
unsafe impl Send for Memory {}

impl Memory {
    /// The caller vouches for the memory, as [`Writer::from_raw`] describes.
    #[cfg(not(loom))]
    unsafe fn from_raw(base: NonNull<u8>, shape: Shape, owner: Arc<dyn Any + Send + Sync>) -> Memory {
        // SAFETY: the three parts lie one after another within `shape.footprint()` bytes.
        unsafe {
            let slots = base.add(size_of::<Consumed>()).cast::<Slot>();
            let bytes = slots.add(shape.slots as usize).cast();
            Memory { consumed: base.cast(), slots, bytes, shape, identity: 0, _owner: owner }
        }
    }

    #[inline]
    fn is_on_heap(&self) -> bool {
        self.identity != 0
    }

    #[inline]
    fn slot(&self, frame: u32) -> &Slot {
        // SAFETY: the index is masked to the number of slots, and a slot is all interior-mutable.
        unsafe { self.slots.add((frame.wrapping_mul(STRIDE) & (self.shape.slots - 1)) as usize).as_ref() }
    }

    #[inline]
    fn consumed(&self) -> &AtomicU64 {
        // SAFETY: it is valid while `_owner` lives.
        unsafe { &self.consumed.as_ref().0 }
    }

    #[inline]
    fn reply_buffer(&self) -> NonNull<u8> {
        // SAFETY: it is part of the same allocation.
        unsafe { self.bytes.add(self.shape.bytes as usize) }
    }

    /// Where `len <= max_payload` bytes go when `passed` have passed, and the count after them. They never straddle
    /// the end of the area.
    #[inline]
    fn place(&self, passed: u32, len: usize) -> (NonNull<u8>, u32) {
        let (room, offset) = (len.next_multiple_of(LINE) as u32, passed & (self.shape.bytes - 1));
        let (offset, skipped) =
            if offset + room > self.shape.bytes { (0, self.shape.bytes - offset) } else { (offset, 0) };
        // SAFETY: `offset` is inside the byte area.
        (unsafe { self.bytes.add(offset as usize) }, passed.wrapping_add(skipped + room))
    }
}

struct Heap {
    consumed: Consumed,
    slots: Box<[Slot]>,
    bytes: Box<[std::cell::UnsafeCell<Line>]>,
}

#[repr(C, align(64))]
struct Line([u8; LINE]);

// SAFETY: a `Heap` is only reached through its one `Writer` and one `Reader`, which take turns on each cell.
unsafe impl Sync for Heap {}

/// Makes a ring on the heap.
pub fn on_heap(shape: Shape) -> (Writer, Reader) {
    let slot = |_| Slot { stamp: AtomicU64::new(0), body: UnsafeCell::new(Body::zeroed()) };
    let heap = Arc::new(Heap {
        consumed: Consumed(AtomicU64::new(0)),
        slots: (0..shape.slots).map(slot).collect(),
        bytes: (0..(shape.bytes as usize + shape.reply_buffer()) / LINE).map(|_| Line([0; LINE]).into()).collect(),
    });
    let memory = Memory {
        consumed: NonNull::from(&heap.consumed),
        slots: NonNull::from(&*heap.slots).cast(),
        bytes: NonNull::from(&*heap.bytes).cast(),
        shape,
        identity: Arc::as_ptr(&heap).addr() as u64,
        _owner: heap,
    };
    (Writer::new(memory.clone()), Reader::new(memory))
}

/// Lets a rank answer a peer in the memory that the peer's last payload came in. Once one of the two has done this,
/// the other must before it reads on, or it will find frames corrupt. An end can be coupled only once.
pub fn couple(writer: &mut Writer, reader: &mut Reader) {
    if writer.reply_buffers.is_none() && reader.reply_buffers.is_none() {
        let reply_buffers = Arc::new(ReplyBuffers::new(writer.memory.clone(), reader.memory.clone()));
        (writer.reply_buffers, reader.reply_buffers) = (Some(reply_buffers.clone()), Some(reply_buffers));
    }
}

/// Asks for all the lines of a payload at once.
///
/// # Safety
///
/// The bytes are readable, and nobody writes them during `'a`.
#[inline]
unsafe fn fetch<'a>(start: NonNull<u8>, len: usize) -> &'a [u8] {
    (0..len).step_by(LINE).for_each(|offset| prefetch(start.as_ptr().wrapping_add(offset)));
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start.as_ptr(), len) }
}

#[inline(always)]
fn prefetch(_line: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can observe, and every x86-64 processor has this one.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
}

#[inline(always)]
fn prefetch_for_write(_line: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can observe, and is a no-op on processors that lack it.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

#[cfg(test)]
mod tests;
