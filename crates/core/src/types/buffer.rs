//! Owned bytes that remember their alignment, so that a `Vec<T>` can cross a transport and come back uncopied.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytemuck::allocation::{pod_collect_to_vec, try_cast_vec, try_zeroed_vec};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::{Error, Result};

/// Memory on loan, which goes back to its owner when the [`Buffer`] that holds it is dropped.
pub trait Lease: Send + Sync + std::any::Any {
    /// The bytes.
    fn bytes(&self) -> &[u8];

    /// The bytes, to write.
    fn bytes_mut(&mut self) -> &mut [u8];

    /// Overwrites the bytes with as many others. An owner that knows who will read them may have a faster way.
    fn copy_in(&mut self, bytes: &[u8]) {
        self.bytes_mut().copy_from_slice(bytes);
    }

    /// Whether the owner has only a fixed amount to lend. Such a lease is given up on
    /// [`Sink::reclaim`](crate::transport::Sink::reclaim).
    fn is_scarce(&self) -> bool {
        false
    }
}

impl<T: Pod + Send + Sync> Lease for Vec<T> {
    fn bytes(&self) -> &[u8] {
        cast_slice(self)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(self)
    }
}

/// An owned payload: a vector of any element type, or a [`Lease`].
pub struct Buffer(Storage);

/// Declares one vector variant for each alignment, and everything that goes through all of them.
macro_rules! storage {
    ($($variant:ident($word:ty)),*) => {
        enum Storage {
            $($variant(Vec<$word>),)*
            Lease(Box<dyn Lease>),
        }

        impl Buffer {
            /// Takes over a vector without copying it.
            pub fn from_vec<T: Pod + Send + Sync>(vec: Vec<T>) -> Buffer {
                $(let vec = match try_cast_vec(vec) {
                    Ok(words) => return Buffer(Storage::$variant(words)),
                    Err((_, vec)) => vec,
                };)*
                Buffer::from_lease(vec)
            }

            /// `len` zero bytes that [`Buffer::into_vec`] can turn into elements of this alignment without a copy.
            pub fn zeroed(len: usize, align: usize) -> Result<Buffer> {
                let refused = |()| Error::other(format!("no memory for a message of {len} bytes"));
                $(if align == align_of::<$word>() && len.is_multiple_of(size_of::<$word>()) {
                    return try_zeroed_vec(len / size_of::<$word>()).map(Storage::$variant).map(Buffer).map_err(refused);
                })*
                try_zeroed_vec(len).map(Storage::Align1).map(Buffer).map_err(refused)
            }

            /// The alignment, if this is a vector with no room to spare, which could stand in for a [`Buffer::zeroed`].
            pub fn vec_align(&self) -> Option<usize> {
                match &self.0 {
                    $(Storage::$variant(words) => (words.len() == words.capacity()).then_some(align_of::<$word>()),)*
                    Storage::Lease(_) => None,
                }
            }

            /// The size of the unsigned integers that it is a vector of, if it is one.
            #[inline]
            pub fn word_size(&self) -> Option<usize> {
                match &self.0 {
                    $(Storage::$variant(_) => Some(size_of::<$word>()),)*
                    Storage::Lease(_) => None,
                }
            }

            /// The bytes as a vector of `T`. They are copied only if they were not allocated as such.
            pub fn into_vec<T: Pod>(self) -> Vec<T> {
                match self.0 {
                    $(Storage::$variant(words) => {
                        try_cast_vec(words).unwrap_or_else(|(_, words)| pod_collect_to_vec(&words))
                    })*
                    Storage::Lease(lease) if (&*lease as &dyn std::any::Any).is::<Vec<T>>() => {
                        (lease as Box<dyn std::any::Any>).downcast().map_or_else(|_| Vec::new(), |vec| *vec)
                    }
                    Storage::Lease(lease) => pod_collect_to_vec(lease.bytes()),
                }
            }
        }

        impl Deref for Buffer {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                match &self.0 {
                    $(Storage::$variant(words) => cast_slice(words),)*
                    Storage::Lease(lease) => lease.bytes(),
                }
            }
        }

        impl DerefMut for Buffer {
            #[inline]
            fn deref_mut(&mut self) -> &mut [u8] {
                match &mut self.0 {
                    $(Storage::$variant(words) => cast_slice_mut(words),)*
                    Storage::Lease(lease) => lease.bytes_mut(),
                }
            }
        }
    };
}

storage!(Align1(u8), Align2(u16), Align4(u32), Align8(u64), Align16(u128));

impl Buffer {
    /// Wraps memory on loan.
    pub fn from_lease(lease: impl Lease) -> Buffer {
        Buffer(Storage::Lease(Box::new(lease)))
    }

    /// The lease inside, if it is an `L`. A transport recognises its own memory by this.
    pub fn lease_mut<L: Lease>(&mut self) -> Option<&mut L> {
        match &mut self.0 {
            Storage::Lease(lease) => (&mut **lease as &mut dyn std::any::Any).downcast_mut(),
            _ => None,
        }
    }

    pub(crate) fn copy_in(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            Storage::Lease(lease) => lease.copy_in(bytes),
            _ => self.copy_from_slice(bytes),
        }
    }

    pub(crate) fn is_scarce(&self) -> bool {
        matches!(&self.0, Storage::Lease(lease) if lease.is_scarce())
    }

    /// Moves the bytes to the heap if their owner is short of memory.
    pub(crate) fn release(&mut self) {
        if self.is_scarce() {
            *self = Buffer::from_vec(self.to_vec());
        }
    }
}

impl Default for Buffer {
    fn default() -> Buffer {
        Buffer(Storage::Align1(Vec::new()))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
