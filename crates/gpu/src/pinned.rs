//! Page-locked host memory, which a GPU's copy engines read and write directly.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Mutex;

use bytemuck::Pod;
use cudarc::driver::{result, sys};

use crate::driver::RawContext;
use crate::error::{During, Error, Result};
use crate::lock;

/// The end address of each live buffer, by its start address.
static RANGES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// An array in pinned host memory, which dereferences to a slice.
///
/// [`Stream::write`](crate::Stream::write), [`read`](crate::Stream::read) and their like copy any part of it at the
/// speed of the bus, with no staging, on any GPU. Pinning is slow and the memory cannot be swapped, so reuse a few.
pub struct PinnedBuffer<T> {
    context: RawContext,
    elements: NonNull<[T]>,
}

// SAFETY: it owns its elements, like a `Box<[T]>`.
unsafe impl<T: Send> Send for PinnedBuffer<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for PinnedBuffer<T> {}

impl<T: Pod> PinnedBuffer<T> {
    pub(crate) fn new(context: RawContext, ordinal: usize, len: usize) -> Result<Self> {
        let layout = std::alloc::Layout::array::<T>(len).map_err(|_| {
            Error::Invalid(format!("{len} elements of {} bytes exceed the address space", size_of::<T>()))
        })?;
        let (_current, byte_count) = (context.enter(), layout.size());
        // SAFETY: it only returns an address. The driver refuses empty allocations.
        let start = unsafe { result::malloc_host(byte_count.max(1), sys::CU_MEMHOSTALLOC_PORTABLE) }
            .during(ordinal, format_args!("pin {byte_count} bytes of host memory"))?;
        let Some(start) = NonNull::new(start.cast::<T>()).filter(|start| start.is_aligned()) else {
            // SAFETY: it was just allocated, and is not used.
            let _ = unsafe { result::free_host(start) };
            return Err(Error::Invalid(format!("pinned memory is not aligned to {} bytes", layout.align())));
        };
        // SAFETY: there is room for `len` elements, and zero is a valid `Pod`.
        unsafe { start.write_bytes(0, len) };
        lock(&RANGES).insert(start.addr().get(), start.addr().get() + byte_count);
        Ok(Self { context, elements: NonNull::slice_from_raw_parts(start, len) })
    }
}

/// Whether `bytes` is a part of a [`PinnedBuffer`].
pub(crate) fn is_pinned(bytes: &[u8]) -> bool {
    let start = bytes.as_ptr().addr();
    lock(&RANGES).range(..=start).next_back().is_some_and(|(_, &end)| start + bytes.len() <= end)
}

impl<T> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the elements are initialised and owned, and every copy ends before the borrow that it was given.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { self.elements.as_mut() }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer").field("len", &self.elements.len()).finish()
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        let _current = self.context.enter();
        lock(&RANGES).remove(&self.elements.addr().get());
        // SAFETY: it came from `malloc_host`, and no copy is using it.
        let _ = unsafe { result::free_host(self.elements.as_ptr().cast()) };
    }
}
