//! The places where a received message can go.

use std::marker::PhantomData;

use bytemuck::allocation::pod_collect_to_vec;

use crate::protocol::ReceiveTarget;
use crate::transport::copy_short;
use crate::{Buffer, Element, Error, Result};

/// The result of trying to receive a short message by the fast path.
pub(super) enum Shortcut {
    Received {
        source: u32,
        tag: u32,
        len: usize,
    },
    Pending,
    /// Nothing was done; this needs the general path.
    Missed,
}

/// A place for a message, and what it can take.
pub(super) trait Destination: ReceiveTarget + Unpin {
    fn capacity(&self) -> usize;

    /// Has `attempt` receive into this place, or if that has no memory yet, through a short buffer.
    fn by_shortcut(&mut self, attempt: impl FnOnce(&mut [u8]) -> Shortcut) -> Shortcut;
}

impl ReceiveTarget for &mut [u8] {
    #[inline]
    fn copy(&mut self, bytes: &[u8]) {
        copy_short(&mut self[..bytes.len()], bytes);
    }

    fn get_buffer(&mut self, len: usize) -> Result<&mut [u8]> {
        Ok(&mut self[..len])
    }
}

impl Destination for &mut [u8] {
    #[inline]
    fn capacity(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn by_shortcut(&mut self, attempt: impl FnOnce(&mut [u8]) -> Shortcut) -> Shortcut {
        attempt(self)
    }
}

/// A buffer of `T`s: the sender's own if it gave one up.
pub(super) struct Owned<T>(pub Buffer, PhantomData<fn() -> T>);

impl<T> Default for Owned<T> {
    fn default() -> Self {
        Owned(Buffer::default(), PhantomData)
    }
}

impl<T: Element> ReceiveTarget for Owned<T> {
    fn copy(&mut self, bytes: &[u8]) {
        let vec = bytemuck::try_cast_slice(bytes).map_or_else(|_| pod_collect_to_vec(bytes), <[T]>::to_vec);
        self.0 = Buffer::from_vec(vec);
    }

    fn can_adopt(&self, buffer: &Buffer) -> bool {
        buffer.as_ptr().cast::<T>().is_aligned()
    }

    fn adopt(&mut self, buffer: Buffer) {
        if self.can_adopt(&buffer) { self.0 = buffer } else { self.copy(&buffer) }
    }

    fn get_buffer(&mut self, len: usize) -> Result<&mut [u8]> {
        if self.0.len() != len {
            let vec = bytemuck::allocation::try_zeroed_vec::<T>(len / size_of::<T>());
            self.0 =
                Buffer::from_vec(vec.map_err(|()| Error::other(format!("no memory for a message of {len} bytes")))?);
        }
        Ok(&mut self.0)
    }
}

impl<T: Element> Destination for Owned<T> {
    fn capacity(&self) -> usize {
        usize::MAX
    }

    #[inline(always)]
    fn by_shortcut(&mut self, attempt: impl FnOnce(&mut [u8]) -> Shortcut) -> Shortcut {
        const SHORT: usize = 128;
        let mut short = [0; SHORT];
        // Whole elements, since a message that fills the buffer is not checked further.
        let outcome = attempt(&mut short[..SHORT - SHORT % size_of::<T>()]);
        if let Shortcut::Received { len, .. } = outcome {
            self.copy(&short[..len]);
        }
        outcome
    }
}
