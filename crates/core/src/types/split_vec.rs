//! Lends disjoint parts of one vector to other ranks of the process, which then work on it in place.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::{Buffer, Element, Lease};

/// A vector that is being cut, front to back, into pieces that can be sent as owned buffers.
///
/// The memory lives until the whole and every piece are dropped, so a failure or a cancellation is harmless.
pub struct SplitVec<T> {
    /// Not read or written while a piece exists: `into_vec` needs the only reference.
    vec: Arc<Vec<T>>,
    start: NonNull<T>,
    /// Elements before this one belong to pieces.
    cut: usize,
}

struct Piece<T> {
    _vec: Arc<Vec<T>>,
    bytes: NonNull<[u8]>,
}

// SAFETY: `start` points into the vector that the value keeps alive, whose elements are `Send` and `Sync`.
unsafe impl<T: Element> Send for SplitVec<T> {}
// SAFETY: a shared `SplitVec` gives no access to the elements.
unsafe impl<T: Element> Sync for SplitVec<T> {}
// SAFETY: a piece is the only way to its range of plain bytes, like a `&mut [u8]`, and keeps them alive.
unsafe impl<T: Element> Send for Piece<T> {}
// SAFETY: as for `Send`; a shared piece only reads.
unsafe impl<T: Element> Sync for Piece<T> {}

impl<T: Element> SplitVec<T> {
    /// Takes over `vec`.
    pub fn new(mut vec: Vec<T>) -> SplitVec<T> {
        let start = NonNull::new(vec.as_mut_ptr()).unwrap_or(NonNull::dangling());
        SplitVec { vec: Arc::new(vec), start, cut: 0 }
    }

    /// Cuts off the next `count` elements.
    ///
    /// # Panics
    ///
    /// If fewer are left.
    pub fn piece(&mut self, count: usize) -> Buffer {
        assert!(count <= self.vec.len() - self.cut, "the piece reaches past the end of the vector");
        // SAFETY: `cut` is at most the vector's length.
        let first = unsafe { self.start.add(self.cut) };
        self.cut += count;
        let bytes = NonNull::slice_from_raw_parts(first.cast(), count * size_of::<T>());
        Buffer::from_lease(Piece { _vec: self.vec.clone(), bytes })
    }

    /// The vector, with whatever was written to its pieces; `None` while a piece still exists.
    pub fn into_vec(self) -> Option<Vec<T>> {
        Arc::into_inner(self.vec)
    }
}

/// Not derived, since that would read elements which a piece's holder may be writing.
impl<T> fmt::Debug for SplitVec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SplitVec").field("len", &self.vec.len()).field("cut", &self.cut).finish_non_exhaustive()
    }
}

impl<T: Element> Lease for Piece<T> {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the range is inside the live vector, initialised, and overlaps no other piece.
        unsafe { self.bytes.as_ref() }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`; and any bytes are a valid `T`, since it is `Pod`.
        unsafe { self.bytes.as_mut() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formatting_the_whole_reads_no_piece() {
        let mut whole = SplitVec::new(vec![0u8; 4]);
        whole.piece(4).fill(77);
        assert!(!format!("{whole:?}").contains("77, 77"));
    }
}
