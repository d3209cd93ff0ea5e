use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::result;

use crate::buffer::{Arg, Buffer};
use crate::context::{Context, Kernel};
use crate::driver::{Event, OUT_OF_MEMORY, RawStream};
use crate::error::{During, Error, Result};
use crate::fence::Fence;
use crate::lock;
use crate::memory::{Access, Memory};
use crate::pool::MemoryPool;
use crate::probe::Gpu;

/// The shape of a kernel launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Thread blocks in each dimension. If any is zero, nothing is launched.
    pub blocks: [u32; 3],
    /// Threads of a block in each dimension.
    pub threads: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

impl Grid {
    /// A one-dimensional grid with at least `count` threads, in blocks of `threads`.
    pub fn covering(count: usize, threads: u32) -> Self {
        // The driver refuses both a block without threads and this many blocks.
        let blocks = u32::try_from(count.div_ceil(threads.max(1) as usize)).unwrap_or(u32::MAX);
        Self { blocks: [blocks, 1, 1], threads: [threads, 1, 1], shared_bytes: 0 }
    }
}

/// A task's own CUDA stream, lent to it by [`Device::run`](crate::Device::run).
///
/// Calls queue work in order. Those that return data wait for it, on a thread that belongs to the device actor.
pub struct Stream {
    pub(crate) context: &'static Context,
    pub(crate) raw: RawStream,
    /// `None` only while the stream is dropped.
    finished: Option<Event>,
    /// The open fence of the work since the last wait, if there is any.
    fence: Option<Arc<Fence>>,
    /// Every allocation that this work may touch, by the address of its `Memory`.
    in_use: HashMap<usize, Arc<Memory>>,
}

impl Stream {
    /// Runs `work` on this thread, with a stream of `context`. It waits only for the work that `work` leaves open.
    pub(crate) fn scope<T>(context: &'static Context, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (_current, idle) = (context.raw.enter(), lock(&context.idle_streams).pop());
        let create = || Ok((context.raw.create_stream()?, context.raw.create_event()?));
        let (raw, finished) = idle.map_or_else(create, Ok).during(context.gpu.ordinal, "create a stream")?;
        let mut stream = Self { context, raw, finished: Some(finished), fence: None, in_use: HashMap::new() };
        let result = work(&mut stream);
        let finished = stream.wait();
        result.and_then(|value| finished.map(|()| value))
    }

    /// The GPU that this stream runs on.
    pub fn gpu(&self) -> &Gpu {
        &self.context.gpu
    }

    /// How many bytes of the GPU's memory are free.
    pub fn free_memory(&self) -> Result<usize> {
        let get_unreserved = || result::mem_get_info().map(|(free, _)| free);
        let free = self.context.pool.as_ref().map_or_else(get_unreserved, MemoryPool::get_free_bytes);
        free.during(self.ordinal(), "report its free memory")
    }

    /// Allocates `len` elements, all zero.
    pub fn zeros<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.allocate(len)?;
        self.clear(&mut buffer)?;
        Ok(buffer)
    }

    /// Sets every element to zero.
    pub fn clear<T: Pod>(&mut self, buffer: &mut Buffer<T>) -> Result<()> {
        let address = self.hold(&buffer.memory, Access::Exclusive)?;
        // SAFETY: that is the buffer's size, and it is held.
        unsafe { result::memset_d8_async(address, 0, buffer.len * size_of::<T>(), self.raw.0) }
            .during(self.ordinal(), "clear a buffer")
    }

    /// Copies one buffer over another of the same length.
    pub fn copy<T: Pod>(&mut self, from: &Buffer<T>, to: &mut Buffer<T>) -> Result<()> {
        same_length(from.len, to.len)?;
        from.memory.check_context(self.context)?;
        self.copy_memory(&from.memory, &to.memory)
    }

    /// Copies `source` over `target`, which is equally long. The source may be on another GPU of this process.
    pub(crate) fn copy_memory(&mut self, source: &Arc<Memory>, target: &Arc<Memory>) -> Result<()> {
        same_length(source.byte_count, target.byte_count)?;
        let (from, to) = (self.hold_any(source, Access::Shared)?, self.hold(target, Access::Exclusive)?);
        let (source_context, target_context) = (source.context.raw.0, target.context.raw.0);
        // SAFETY: the sizes are equal, and both allocations are held.
        unsafe {
            match source_context == target_context {
                true => result::memcpy_dtod_async(to, from, source.byte_count, self.raw.0),
                // The driver goes through the host where the GPUs cannot reach each other.
                false => {
                    result::memcpy_peer_async(target_context, to, source_context, from, source.byte_count, self.raw.0)
                }
            }
        }
        .during(self.ordinal(), "copy a buffer")
    }

    /// The `extern "C" __global__` function called `name` in CUDA C++17 `source`.
    ///
    /// Each source is compiled once, and kept in memory and on disk.
    pub fn kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        self.context.kernel(source, name)
    }

    /// Queues a kernel. A fault while it runs is reported by a later call, or as the task's result.
    ///
    /// # Safety
    ///
    /// `args` must match the kernel's parameters in number and type, and the kernel must stay inside its buffers.
    /// While this call lasts, no other task may be using a buffer that the kernel writes without atomics.
    pub unsafe fn launch(&mut self, kernel: &Kernel, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        self.context.check_ordinal("kernel", kernel.ordinal)?;
        for (memory, access) in args.iter().filter_map(|arg| arg.memory) {
            self.hold(memory, access)?;
        }
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        self.open_fence();
        let mut pointers: Vec<*mut c_void> = args.iter().map(|arg| arg.bytes.as_ptr().cast_mut().cast()).collect();
        let (function, stream) = (kernel.function.cu_function(), self.raw.0);
        // SAFETY: the driver only reads the arguments, and before it returns. Modules are never unloaded, the
        // buffers are held, and the caller vouches for the rest.
        unsafe {
            let (blocks, threads) = (grid.blocks.into(), grid.threads.into());
            result::launch_kernel(function, blocks, threads, grid.shared_bytes, stream, &mut pointers)
        }
        .during(self.ordinal(), format_args!("launch `{}` on {grid:?}", kernel.name))
    }

    /// Waits for the queued work, and frees the buffers that were dropped meanwhile. Every task ends with this.
    pub fn wait(&mut self) -> Result<()> {
        let (Some(_), Some(finished)) = (&self.fence, &self.finished) else { return Ok(()) };
        let outcome = finished.record(self.raw).and_then(|()| finished.wait());
        // After a failure the context is dead and runs nothing more.
        self.release_all();
        outcome.during(self.ordinal(), "finish a task")
    }

    /// Lets the queued work run on with nobody waiting. Later uses of its buffers are ordered after it.
    pub(crate) fn detach(&mut self) -> Result<()> {
        self.fence.as_ref().map_or(Ok(()), |fence| fence.record()).during(self.ordinal(), "record an event")?;
        self.fence = None;
        self.in_use.clear();
        Ok(())
    }

    /// Allocates `len` elements, which the caller overwrites before anything reads them.
    pub(crate) fn allocate<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        if size_of::<T>() == 0 {
            return Err(Error::Invalid("a GPU buffer's elements cannot have size zero".into()));
        }
        let (ordinal, requested) = (self.ordinal(), len as u128 * size_of::<T>() as u128);
        let memory = match requested < self.gpu().memory as u128 {
            true => Memory::allocate(self.context, requested as usize, self.raw),
            false => Err(OUT_OF_MEMORY),
        };
        if matches!(memory, Err(OUT_OF_MEMORY)) {
            if !self.in_use.is_empty() {
                // Queued work may be all that keeps some buffers.
                self.wait()?;
                return self.allocate(len);
            }
            return Err(Error::OutOfMemory { ordinal, requested, free: self.free_memory()? });
        }
        let memory = Arc::new(memory.during(ordinal, "allocate memory")?);
        // The allocation is itself queued work.
        self.hold(&memory, Access::Exclusive)?;
        Ok(Buffer::from_memory(memory))
    }

    /// Keeps an allocation of this GPU until the next [`Self::wait`], and gives its address.
    pub(crate) fn hold(&mut self, memory: &Arc<Memory>, access: Access) -> Result<u64> {
        memory.check_context(self.context)?;
        self.hold_any(memory, access)
    }

    /// Like [`Self::hold`], for an allocation of any GPU.
    pub(crate) fn hold_any(&mut self, memory: &Arc<Memory>, access: Access) -> Result<u64> {
        let (raw, ordinal) = (self.raw, self.ordinal());
        memory.claim(raw, self.open_fence(), access).during(ordinal, "wait for another task's work on a buffer")?;
        self.in_use.entry(Arc::as_ptr(memory).addr()).or_insert_with(|| memory.clone());
        Ok(memory.address)
    }

    fn open_fence(&mut self) -> &Arc<Fence> {
        self.fence.get_or_insert_with(|| Arc::new(Fence::open(self.context.raw, self.raw)))
    }

    /// Notes that all the queued work has ended.
    pub(crate) fn release_all(&mut self) {
        self.fence.take().inspect(|fence| fence.mark_complete());
        self.in_use.clear();
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.context.gpu.ordinal
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Work is left only if a panic is unwinding.
        let _ = self.wait();
        lock(&self.context.idle_streams).extend(self.finished.take().map(|finished| (self.raw, finished)));
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("ordinal", &self.ordinal()).finish_non_exhaustive()
    }
}

pub(crate) fn same_length(first: usize, second: usize) -> Result<()> {
    if first == second {
        return Ok(());
    }
    Err(Error::Invalid(format!("the arrays must have the same length, but have {first} and {second} elements")))
}
