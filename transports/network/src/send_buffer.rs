//! Bytes on their way to a back end, in memory that is initialised only once.

use std::sync::{Arc, Mutex, PoisonError};

use rankwire_core::{Buffer, Lease};

/// The most idle buffers that a pool keeps.
const MAX_IDLE_COUNT: usize = 16;

/// A growable buffer. Unlike a `Vec`, it lends its spare capacity as a slice without clearing it again.
#[derive(Default)]
pub struct SendBuffer {
    storage: Vec<u8>,
    len: usize,
}

impl SendBuffer {
    /// The bytes written so far.
    pub fn as_bytes(&self) -> &[u8] {
        &self.storage[..self.len]
    }

    /// Forgets them, and keeps the memory.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends what `write` puts at the start of at least `capacity` bytes. It returns how many that is.
    pub(crate) fn append_with<E>(
        &mut self,
        capacity: usize,
        write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        if self.storage.len() < self.len + capacity {
            self.storage.resize(self.len + capacity, 0);
        }
        self.len += write(&mut self.storage[self.len..])?;
        Ok(())
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) {
        let Ok(()) = self.append_with::<!>(bytes.len(), |spare| {
            spare[..bytes.len()].copy_from_slice(bytes);
            Ok(bytes.len())
        });
    }
}

/// Recycles the buffers that a back end keeps while it sends them.
#[derive(Clone, Default)]
pub(crate) struct SendBufferPool(Arc<Mutex<Vec<SendBuffer>>>);

struct PooledBuffer {
    buffer: SendBuffer,
    pool: SendBufferPool,
}

impl SendBufferPool {
    /// Takes the bytes of `buffer`, and leaves an empty one in its place.
    pub fn detach(&self, buffer: &mut SendBuffer) -> Buffer {
        let idle = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop().unwrap_or_default();
        Buffer::from_lease(PooledBuffer { buffer: std::mem::replace(buffer, idle), pool: self.clone() })
    }
}

impl Lease for PooledBuffer {
    fn bytes(&self) -> &[u8] {
        self.buffer.as_bytes()
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer.storage[..self.buffer.len]
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let mut idle = self.pool.0.lock().unwrap_or_else(PoisonError::into_inner);
        if idle.len() < MAX_IDLE_COUNT {
            self.buffer.clear();
            idle.push(std::mem::take(&mut self.buffer));
        }
    }
}
