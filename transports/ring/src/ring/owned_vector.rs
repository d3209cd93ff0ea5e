//! Passes a vector through a ring on the heap as its raw parts. They fit in the slot, so it costs no second cache miss.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use rankwire_core::Buffer;
use rankwire_core::transport::Header;

use super::{Heap, Reader, SHORT, VECTOR_MARK, Writer};

/// A vector's address, length and capacity.
type Parts = [u64; 3];

fn pack<W: Pod>(buffer: Buffer) -> Parts {
    let mut words = ManuallyDrop::new(buffer.into_vec::<W>());
    [words.as_mut_ptr().expose_provenance(), words.len(), words.capacity()].map(|part| part as u64)
}

/// # Safety
///
/// The `bytes` are a [`pack`] of `W`s, and are unpacked only once.
unsafe fn unpack<W: Pod + Send + Sync>(bytes: &[u8]) -> Buffer {
    let [address, len, capacity] = pod_read_unaligned::<Parts>(bytes).map(|part| part as usize);
    // SAFETY: they are the parts of a vector of `W`s that nothing else owns.
    Buffer::from_vec(unsafe { Vec::<W>::from_raw_parts(std::ptr::with_exposed_provenance_mut(address), len, capacity) })
}

/// The type of the words for a mark.
macro_rules! by_mark {
    ($mark:expr, $function:ident($argument:expr)) => {
        match $mark - VECTOR_MARK {
            0 => $function::<u8>($argument),
            1 => $function::<u16>($argument),
            2 => $function::<u32>($argument),
            3 => $function::<u64>($argument),
            _ => $function::<u128>($argument),
        }
    };
}

impl Writer {
    /// Publishes a frame that holds `buffer`. Hands it back if there is no room, if it is not a vector, or if the ring
    /// is not on the heap.
    #[inline]
    pub fn push_vector(&mut self, header: &Header, buffer: Buffer) -> Result<(), Buffer> {
        match buffer.word_size() {
            Some(size) if self.memory.is_on_heap() && self.has_slot() => {
                let mark = VECTOR_MARK + size.ilog2() as u8;
                self.publish(header, mark, SHORT, bytes_of(&by_mark!(mark, pack(buffer))));
                Ok(())
            }
            _ => Err(buffer),
        }
    }
}

impl Reader {
    /// Pops the next frame if it came from [`Writer::push_vector`]. A plain [`pop`](Reader::pop) would leak its vector.
    #[inline]
    pub fn pop_vector(&mut self) -> Option<(Header, Buffer)> {
        self.peek().filter(|&(_, mark)| mark >= VECTOR_MARK && self.memory.is_on_heap())?;
        // SAFETY: on the heap only `push_vector` uses such a mark, and popping the frame leaves no other way to it.
        self.pop(|header, mark, bytes| (*header, unsafe { by_mark!(mark, unpack(bytes)) })).ok().flatten()
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        let read = (self.consumed.0.load(Relaxed) >> 32) as u32;
        for slot in &self.slots {
            let stamp = slot.stamp.load(Relaxed);
            let (frame, mark) = (((stamp >> 32) as u32).wrapping_sub(1), (stamp >> 24) as u8);
            if mark >= VECTOR_MARK && (frame.wrapping_sub(read) as usize) < self.slots.len() {
                // SAFETY: both ends are gone, `push_vector` wrote this frame, and the reader never got to it.
                drop(slot.body.with(|body| unsafe { by_mark!(mark, unpack(&(*body).short)) }));
            }
        }
    }
}
