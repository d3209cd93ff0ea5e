//! An allocation on a device, and the queued work that uses it.

use std::any::Any;
use std::sync::{Arc, Mutex};

use cudarc::driver::result;

use crate::context::Context;
use crate::driver::{DriverResult, RawStream};
use crate::error::Result;
use crate::fence::Fence;
use crate::lock;

/// How queued work uses a buffer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// It only reads, or makes atomic changes.
    Shared,
    Exclusive,
}

/// Where an allocation comes from, and so how it is freed.
pub(crate) enum Origin {
    /// The context's pool, or `cuMemAlloc` on a GPU without pools.
    Allocator,
    /// A range of memory that stays valid until this value is dropped.
    Owner(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Any + Send + Sync>),
}

pub(crate) struct Memory {
    pub(crate) context: &'static Context,
    pub(crate) address: u64,
    pub(crate) byte_count: usize,
    pub(crate) origin: Origin,
    /// The work that may still use it. A call's borrow of a buffer ends before its work does.
    users: Mutex<Vec<(Arc<Fence>, Access)>>,
}

impl Memory {
    /// Queues an allocation on `stream`. The context must be current.
    pub(crate) fn allocate(context: &'static Context, byte_count: usize, stream: RawStream) -> DriverResult<Self> {
        // The driver refuses empty allocations.
        let address = match &context.pool {
            Some(pool) => pool.allocate(byte_count.max(1), stream)?,
            // SAFETY: it only returns an address.
            None => unsafe { result::malloc_sync(byte_count.max(1)) }?,
        };
        Ok(Self { context, address, byte_count, origin: Origin::Allocator, users: Mutex::default() })
    }

    /// # Safety
    ///
    /// `byte_count` bytes from `address` are device memory that `context` can use until `owner` is dropped.
    pub(crate) unsafe fn borrow(
        context: &'static Context,
        address: u64,
        byte_count: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self { context, address, byte_count, origin: Origin::Owner(Box::new(owner)), users: Mutex::default() }
    }

    /// Fails unless it belongs to the GPU of `context`.
    pub(crate) fn check_context(&self, context: &Context) -> Result<()> {
        context.check_ordinal("buffer", self.context.gpu.ordinal)
    }

    /// Notes that `stream` is about to queue work before `fence`, and orders it after any that it would race with.
    pub(crate) fn claim(&self, stream: RawStream, fence: &Arc<Fence>, access: Access) -> DriverResult {
        let mut users = lock(&self.users);
        users.retain(|(other, _)| !other.is_complete());
        let mut is_listed = false;
        for (other, other_access) in users.iter_mut() {
            if Arc::ptr_eq(other, fence) {
                (*other_access, is_listed) = (access.max(*other_access), true);
            } else if access.max(*other_access) == Access::Exclusive {
                other.order_before(stream)?;
            }
        }
        users.extend((!is_listed).then(|| (fence.clone(), access)));
        Ok(())
    }

    /// The fences of the work that may still use it.
    pub(crate) fn get_pending_fences(&self) -> Vec<Arc<Fence>> {
        lock(&self.users).iter().map(|(fence, _)| fence).filter(|fence| !fence.is_complete()).cloned().collect()
    }

    fn free(&self) -> DriverResult {
        let (_current, pending) = (self.context.raw.enter(), self.get_pending_fences());
        if let (Origin::Allocator, Some(pool)) = (&self.origin, &self.context.pool) {
            pending.iter().try_for_each(|fence| fence.order_before(pool.free_stream))?;
            // SAFETY: it came from this pool, whose stream now waits for every use.
            unsafe { pool.free(self.address, self.byte_count.max(1)) }?;
            pool.limit_cache(&self.context.message_actor);
            return Ok(());
        }
        pending.iter().try_for_each(|fence| fence.wait())?;
        match self.origin {
            // SAFETY: it came from `malloc_sync`, and every use has finished.
            Origin::Allocator => unsafe { result::free_sync(self.address) },
            Origin::Owner(_) => Ok(()),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // It fails only once the context has, which the next task reports.
        let _ = self.free();
    }
}
