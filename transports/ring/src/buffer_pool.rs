//! Keeps vectors that have been sent, to receive into.
//!
//! Fresh memory costs a page fault for every 4 KiB, several times the copy. A program that sends vectors of the size
//! that it receives, as most exchanges do, pays that once.

use std::collections::VecDeque;

use rankwire_core::{Buffer, Result};

/// The allocator reuses shorter ones by itself.
const MIN_LEN: usize = 32 << 10;
/// How many of the latest lengths and alignments are remembered.
const SHAPE_COUNT: usize = 8;

/// The spare vectors of a transport that copies what it sends, up to `CAPACITY` bytes of them.
#[derive(Default)]
pub struct BufferPool<const CAPACITY: usize = { 64 << 20 }> {
    buffers: VecDeque<Buffer>,
    bytes: usize,
    recent_shapes: VecDeque<(usize, Option<usize>)>,
    used: bool,
}

fn shape(buffer: &Buffer) -> (usize, Option<usize>) {
    (buffer.len(), buffer.vec_align())
}

impl<const CAPACITY: usize> BufferPool<CAPACITY> {
    /// A buffer whose bytes are all about to be overwritten.
    pub fn take(&mut self, len: usize, align: usize) -> Result<Buffer> {
        if !(MIN_LEN..=CAPACITY).contains(&len) {
            return Buffer::zeroed(len, align);
        }
        self.used = true;
        let kept = self.buffers.iter().rposition(|buffer| shape(buffer) == (len, Some(align)));
        let buffer = match kept.and_then(|at| self.buffers.remove(at)) {
            Some(buffer) => {
                self.bytes -= len;
                buffer
            }
            None => Buffer::zeroed(len, align)?,
        };
        if !self.recent_shapes.contains(&shape(&buffer)) {
            self.recent_shapes.truncate(SHAPE_COUNT - 1);
            self.recent_shapes.push_front(shape(&buffer));
        }
        Ok(buffer)
    }

    /// Keeps the buffer if one like it has been asked for lately.
    pub fn recycle(&mut self, buffer: Buffer) {
        if buffer.vec_align().is_some() && self.recent_shapes.contains(&shape(&buffer)) {
            self.bytes += buffer.len();
            self.buffers.push_back(buffer);
            while self.bytes > CAPACITY {
                self.bytes -= self.buffers.pop_front().map_or(self.bytes, |oldest| oldest.len());
            }
        }
    }

    /// Frees everything if nothing has been asked for since the last call.
    pub fn trim(&mut self) {
        if !std::mem::take(&mut self.used) {
            *self = BufferPool::default();
        }
    }
}
