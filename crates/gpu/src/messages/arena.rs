//! Device memory that other processes and GPUs can use: a few segments, each exported once and shared out in slots.
//!
//! Pool memory has no IPC handle. Segments are never freed, since CUDA forbids that while a peer may have one open.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use cudarc::driver::{result, sys};
use range_alloc::RangeAllocator;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::driver::DriverResult;
use crate::lock;
use crate::memory::Memory;

/// Room for many short messages, so that most programs export one segment.
const MIN_SEGMENT_BYTES: usize = 16 << 20;

/// The share of a GPU's memory that a process's segments may take. Beyond it, payloads go through the host.
const LIMIT_DIVISOR: usize = 4;

/// That of every buffer.
const SLOT_ALIGNMENT: usize = 256;

/// Tells this process from the others, which may have its process id in another namespace.
static PROCESS_TOKEN: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

static SEGMENTS: Mutex<Vec<Segment>> = Mutex::new(Vec::new());

struct Segment {
    context: &'static Context,
    address: u64,
    byte_count: usize,
    /// `None` if the driver refused to export it. It then serves only this process.
    handle: Option<IpcHandle>,
    allocator: RangeAllocator<usize>,
}

/// A `CUipcMemHandle`.
pub(super) type IpcHandle = [[u8; 32]; 2];

/// Where a slot is, for any process of the machine.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct SlotAddress {
    pub(super) gpu_uuid: [u8; 16],
    process_token: u64,
    pub(super) segment_index: usize,
    pub(super) handle: Option<IpcHandle>,
    pub(super) offset: usize,
    pub(super) byte_count: usize,
}

/// Returns a range to its segment when it is dropped.
struct SlotGuard {
    segment_index: usize,
    range: Range<usize>,
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        lock(&SEGMENTS)[self.segment_index].allocator.free_range(self.range.clone());
    }
}

/// A slot of `byte_count` bytes, unless there is no room. The context must be current.
pub(super) fn allocate_slot(context: &'static Context, byte_count: usize) -> Option<(Arc<Memory>, SlotAddress)> {
    let padded_bytes = byte_count.max(1).checked_next_multiple_of(SLOT_ALIGNMENT)?;
    let (mut segments, mut arena_bytes) = (lock(&SEGMENTS), 0);
    for segment_index in 0.. {
        if segment_index == segments.len() {
            segments.push(Segment::create(context, padded_bytes, arena_bytes)?);
        }
        let segment = &mut segments[segment_index];
        if !std::ptr::eq(segment.context, context) {
            continue;
        }
        let handle = segment.handle;
        arena_bytes += segment.byte_count;
        if let Ok(range) = segment.allocator.allocate_range(padded_bytes) {
            let (offset, guard) = (range.start, SlotGuard { segment_index, range });
            // SAFETY: the range is inside a segment, which is never freed, and is reserved until the guard is dropped.
            let memory = unsafe { Memory::borrow(context, segment.address + offset as u64, byte_count, guard) };
            let (gpu_uuid, process_token) = (context.uuid, *PROCESS_TOKEN);
            return Some((
                Arc::new(memory),
                SlotAddress { gpu_uuid, process_token, segment_index, handle, offset, byte_count },
            ));
        }
    }
    None
}

/// The memory of a slot that another rank of this process holds. CUDA does not open a process's own handles.
pub(super) fn find_own_slot(slot: &SlotAddress) -> Option<Arc<Memory>> {
    let segments = lock(&SEGMENTS);
    let segment = segments.get(slot.segment_index).filter(|_| slot.process_token == *PROCESS_TOKEN)?;
    slot.offset.checked_add(slot.byte_count).filter(|&end| end <= segment.byte_count)?;
    // SAFETY: the range is inside a segment, which is never freed.
    Some(Arc::new(unsafe {
        Memory::borrow(segment.context, segment.address + slot.offset as u64, slot.byte_count, ())
    }))
}

impl Segment {
    /// A segment with room for `slot_bytes`, for an arena that has `arena_bytes` already.
    fn create(context: &'static Context, slot_bytes: usize, arena_bytes: usize) -> Option<Self> {
        let room = (context.gpu.memory / LIMIT_DIVISOR).saturating_sub(arena_bytes);
        // Powers of two keep the segments few while a program's messages grow.
        let preferred_bytes = slot_bytes.checked_next_power_of_two()?.max(MIN_SEGMENT_BYTES);
        // SAFETY: it only returns an address.
        let allocate = |byte_count| Some((unsafe { result::malloc_sync(byte_count) }.ok()?, byte_count));
        let mut sizes = [preferred_bytes, slot_bytes].into_iter().filter(|&byte_count| byte_count <= room);
        let (address, byte_count) = sizes.find_map(allocate)?;
        let log =
            |error: &_| tracing::debug!(%error, "CUDA IPC is not available, so device messages go through the host");
        let handle = export(address).inspect_err(log).ok();
        Some(Self { context, address, byte_count, handle, allocator: RangeAllocator::new(0..byte_count) })
    }
}

fn export(address: u64) -> DriverResult<IpcHandle> {
    let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
    // SAFETY: `handle` is a live variable.
    unsafe { sys::cuIpcGetMemHandle(&mut handle, address) }.result()?;
    Ok(bytemuck::cast(handle.reserved))
}
