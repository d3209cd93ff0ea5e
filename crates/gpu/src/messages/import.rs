//! Turns a received reference into memory that this rank's GPU can use.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use cudarc::driver::{result, sys};
use rankwire_core::{ImportCache, Reference};

use super::arena::{self, IpcHandle, SlotAddress};
use super::payload::DevicePayload;
use crate::context::Context;
use crate::driver::{DriverResult, RawContext};
use crate::lock;
use crate::memory::Memory;

/// A segment of another process's arena.
struct Mapping {
    context: RawContext,
    address: u64,
}

/// One sender's segments, by their index and the importing GPU's ordinal. `None` is one that could not be opened.
type Mappings = Mutex<HashMap<(usize, usize), Option<Arc<Mapping>>>>;

/// The memories of a payload, or `None` if they are out of reach. They may be on another GPU of this process.
pub(super) fn resolve_reference(context: &'static Context, reference: &Reference) -> Option<Vec<Arc<Memory>>> {
    match reference {
        Reference::Local(payload) => Some((&**payload as &dyn Any).downcast_ref::<DevicePayload>()?.memories.clone()),
        Reference::Remote(descriptor, cache) => {
            let slots: Vec<SlotAddress> = postcard::from_bytes(descriptor).ok()?;
            slots.iter().map(|slot| arena::find_own_slot(slot).or_else(|| map_slot(context, slot, cache))).collect()
        }
    }
}

/// Whether this process can see the GPU, which also shows that it is on this machine.
pub(super) fn is_visible(gpu_uuid: [u8; 16]) -> bool {
    static UUIDS: LazyLock<Vec<[u8; 16]>> = LazyLock::new(|| {
        (0..result::device::get_count().unwrap_or(0) as usize)
            .filter_map(|it| crate::driver::get_uuid(it).ok())
            .collect()
    });
    UUIDS.contains(&gpu_uuid)
}

fn map_slot(context: &'static Context, slot: &SlotAddress, cache: &ImportCache) -> Option<Arc<Memory>> {
    let handle = slot.handle.filter(|_| is_visible(slot.gpu_uuid))?;
    let mappings = cache.get_or_init(|| Box::new(Mappings::default())).downcast_ref::<Mappings>()?;
    let open = || {
        let log = |error: &_| tracing::debug!(%error, "CUDA IPC is denied, so device messages go through the host");
        Mapping::open(context.raw, handle).inspect_err(log).ok().map(Arc::new)
    };
    let mapping = lock(mappings).entry((slot.segment_index, context.gpu.ordinal)).or_insert_with(open).clone()?;
    // SAFETY: the sender, a rank of this job, has put the slot inside the segment, which stays mapped.
    Some(Arc::new(unsafe { Memory::borrow(context, mapping.address + slot.offset as u64, slot.byte_count, mapping) }))
}

impl Mapping {
    fn open(context: RawContext, handle: IpcHandle) -> DriverResult<Self> {
        let (_current, mut address) = (context.enter(), 0);
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: `address` is a live variable, and the driver checks the handle.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result()?;
        Ok(Self { context, address })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: it was opened in this context, and each `Memory` inside it has waited for its work.
        let _ = unsafe { sys::cuIpcCloseMemHandle(self.address) };
    }
}

/// Lets kernels of `context` use the arena of `owner`, and returns whether they can.
pub(super) fn enable_access(context: &Context, owner: &Context) -> bool {
    static OUTCOMES: LazyLock<Mutex<HashMap<(usize, usize), bool>>> = LazyLock::new(Mutex::default);
    let ordinals = (context.gpu.ordinal, owner.gpu.ordinal);
    let enable = || {
        let (_current, mut is_supported) = (context.raw.enter(), 0);
        let devices = (result::device::get(ordinals.0 as i32)?, result::device::get(ordinals.1 as i32)?);
        // SAFETY: `is_supported` is a live variable, and the devices are the driver's.
        unsafe { sys::cuDeviceCanAccessPeer(&mut is_supported, devices.0, devices.1) }.result()?;
        if is_supported == 0 {
            return Ok(false);
        }
        // SAFETY: both contexts are live.
        match unsafe { sys::cuCtxEnablePeerAccess(owner.raw.0, 0) } {
            sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(true),
            outcome => outcome.result().map(|()| true),
        }
    };
    ordinals.0 == ordinals.1 || *lock(&OUTCOMES).entry(ordinals).or_insert_with(|| enable() == DriverResult::Ok(true))
}
