//! Allocates device memory in stream order, and keeps a bounded amount of freed memory for reuse.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use cudarc::driver::{result, sys};

use crate::actor::Actor;
use crate::driver::{DriverResult, OUT_OF_MEMORY, RawContext, RawPool, RawStream};
use crate::lock;
use crate::probe::Gpu;

/// The share of a GPU's memory that the pool may keep unused. Mapping memory afresh costs more than filling it.
const CACHE_DIVISOR: usize = 16;

/// A smaller allocation cannot starve another process while it fails.
const CHECKED_BYTES: usize = 32 << 20;

/// A pool of our own, so that the host program's settings for the default pool are untouched.
pub(crate) struct MemoryPool {
    handle: RawPool,
    /// Carries the frees, each after the work that still uses its memory.
    pub(crate) free_stream: RawStream,
    context: RawContext,
    cache_limit: usize,
    used_bytes: AtomicUsize,
    /// The maximum of `used_bytes` since the last trim: about what the pool holds.
    reserved_bytes: AtomicUsize,
    is_trim_queued: AtomicBool,
    /// Held while memory passes from the pool to the driver, so that it is never counted twice.
    trim_lock: Mutex<()>,
}

/// The context must be current in every call.
impl MemoryPool {
    pub(crate) fn new(context: RawContext, gpu: &Gpu) -> DriverResult<Self> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: gpu.ordinal as i32,
            },
            win32SecurityAttributes: std::ptr::null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; _],
        };
        // The driver's own threshold counts the memory in use too, so with a large filter it would keep nothing.
        let (attribute, mut threshold) = (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the properties are valid, and this attribute's value is a `u64`.
        let handle = unsafe {
            let handle = result::mem_pool::create(&properties)?;
            result::mem_pool::set_attribute(handle, attribute, (&raw mut threshold).cast())?;
            RawPool(handle)
        };
        let (free_stream, cache_limit) = (context.create_stream()?, gpu.memory / CACHE_DIVISOR);
        let (used_bytes, reserved_bytes, is_trim_queued, trim_lock) = Default::default();
        Ok(Self { handle, free_stream, context, cache_limit, used_bytes, reserved_bytes, is_trim_queued, trim_lock })
    }

    /// The bytes that are free in the driver or in the pool.
    pub(crate) fn get_free_bytes(&self) -> DriverResult<usize> {
        let _trimming = lock(&self.trim_lock);
        Ok(result::mem_get_info()?.0 + self.get_cached_bytes())
    }

    /// The freed bytes that the pool holds.
    fn get_cached_bytes(&self) -> usize {
        self.reserved_bytes.load(Relaxed).saturating_sub(self.used_bytes.load(Relaxed))
    }

    /// Queues an allocation on `stream`.
    pub(crate) fn allocate(&self, byte_count: usize, stream: RawStream) -> DriverResult<u64> {
        // The driver maps all the free memory before it refuses a request, and other processes' allocations fail
        // meanwhile.
        let growth = byte_count.saturating_sub(self.get_cached_bytes());
        if growth >= CHECKED_BYTES && growth > result::mem_get_info()?.0 {
            self.trim(0)?;
            if byte_count > result::mem_get_info()?.0 {
                return Err(OUT_OF_MEMORY);
            }
        }
        // SAFETY: the pool and the stream are live.
        let allocate = || unsafe { result::mem_pool::alloc_async(self.handle.0, byte_count, stream.0) };
        // Frees that wait for queued work may be all that is in the way.
        let address = allocate().or_else(|_| self.trim(0).and_then(|()| allocate()))?;
        self.reserved_bytes.fetch_max(self.used_bytes.fetch_add(byte_count, Relaxed) + byte_count, Relaxed);
        Ok(address)
    }

    /// Queues a free on `free_stream`.
    ///
    /// # Safety
    ///
    /// The arguments are those of an allocation, all of whose uses are finished or precede the end of that stream.
    pub(crate) unsafe fn free(&self, address: u64, byte_count: usize) -> DriverResult {
        self.used_bytes.fetch_sub(byte_count, Relaxed);
        // SAFETY: the caller guarantees it.
        unsafe { result::free_async(address, self.free_stream.0) }
    }

    /// Has `actor` trim the pool if it holds too much. That waits for queued work, which a buffer's drop must not.
    pub(crate) fn limit_cache(&'static self, actor: &'static Actor) {
        if self.get_cached_bytes() > self.cache_limit && !self.is_trim_queued.swap(true, Relaxed) {
            // Without a thread, the next allocation that does not fit trims.
            let _ = actor.spawn(|| {
                self.is_trim_queued.store(false, Relaxed);
                // It fails only once the context has, which the next task reports.
                let _ = self.trim(self.cache_limit / 2);
            });
        }
    }

    /// Returns the freed memory to the driver, except for `cached_bytes`.
    fn trim(&self, cached_bytes: usize) -> DriverResult {
        let _current = self.context.enter();
        // SAFETY: the stream is live. The pool releases only what the host has seen freed.
        unsafe { result::stream::synchronize(self.free_stream.0) }?;
        let (_trimming, kept_bytes) = (lock(&self.trim_lock), self.used_bytes.load(Relaxed) + cached_bytes);
        // SAFETY: the pool is live.
        unsafe { result::mem_pool::trim_to(self.handle.0, kept_bytes) }?;
        self.reserved_bytes.fetch_min(kept_bytes.max(self.used_bytes.load(Relaxed)), Relaxed);
        Ok(())
    }
}
