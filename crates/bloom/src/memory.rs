//! Zeroed memory for a filter, on huge pages where the system gives them.

use std::sync::atomic::AtomicU64;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// A page-aligned private mapping. Untouched pages cost nothing.
pub(crate) struct Memory {
    map: MmapRaw,
    /// The filter is `start..start + len` of the mapping.
    start: usize,
    len: usize,
}

impl Memory {
    pub(crate) fn zeroed(bytes: u64) -> Result<Self> {
        let refused = || Error::OutOfMemory { bytes };
        let len = isize::try_from(bytes).map_err(|_| refused())? as usize;
        let huge = len >= HUGE_PAGE / 4;
        let mapped = if huge { len.next_multiple_of(HUGE_PAGE) + HUGE_PAGE } else { len };
        let map = MmapRaw::from(MmapOptions::new().len(mapped).map_anon().map_err(|_| refused())?);
        let start = if huge { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
        #[cfg(target_os = "linux")]
        if huge {
            // Only a hint: a kernel without huge pages refuses it, and small pages work too.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Ok(Self { map, start, len })
    }

    fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start)
    }

    pub(crate) fn view<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is inside the mapping and initialised. Only `view_mut` and `SharedMemory` write to it,
        // and both need this value to themselves.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    pub(crate) fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the range is inside the mapping and initialised, and `&mut self` excludes every other view.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) })
    }

    pub(crate) fn share(self) -> SharedMemory {
        SharedMemory(self)
    }

    /// ORs in another filter's memory of the same length.
    pub(crate) fn merge(&mut self, other: &Self) {
        for (word, other) in self.view_mut::<u64>().iter_mut().zip(other.view::<u64>()) {
            *word |= other;
        }
    }

    /// The share of bits that are set.
    pub(crate) fn load_factor(&self) -> f64 {
        let ones: u64 = crate::SimdLevel::detect().run(
            #[inline(always)]
            || self.view::<u64>().iter().map(|word| u64::from(word.count_ones())).sum(),
        );
        ones as f64 / (8.0 * self.len as f64)
    }
}

impl Clone for Memory {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed(self.len as u64).expect("no memory to copy a filter");
        copy.view_mut::<u8>().copy_from_slice(self.view());
        copy
    }
}

/// Memory that can be reached through atomics only.
pub(crate) struct SharedMemory(Memory);

impl SharedMemory {
    pub(crate) fn blocks(&self) -> &[[AtomicU64; 4]] {
        // SAFETY: the range is inside the mapping, initialised and page-aligned, and this type owns it and gives out
        // no plain view.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len / 32) }
    }

    pub(crate) fn unshare(self) -> Memory {
        self.0
    }
}
