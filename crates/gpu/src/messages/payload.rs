//! Device memory that a message refers to.

use std::sync::{Arc, OnceLock};

use rankwire_core::{Endpoint, ExternalPayload};

use super::arena::SlotAddress;
use crate::buffer::Buffer;
use crate::memory::{Access, Memory};
use crate::spin::SpinWait;
use crate::stream::Stream;

pub(super) struct DevicePayload {
    /// A message's bytes; or a collective's input, and then its output unless that is the input.
    pub(super) memories: Vec<Arc<Memory>>,
    /// The encoded address of each, if all are slots of the arena.
    descriptor: Vec<u8>,
    /// Set once another process may read the memories: to whether the work that filled them succeeded.
    is_filled: OnceLock<bool>,
}

impl DevicePayload {
    /// `slots` has the address of each memory, or is empty. No event reaches another process, so the descriptor is
    /// held back from `endpoint` until the work on the first slot has ended.
    pub(super) fn new(memories: Vec<Arc<Memory>>, slots: &[SlotAddress], endpoint: &Endpoint) -> Arc<Self> {
        let fences = if slots.is_empty() { Vec::new() } else { memories[0].get_pending_fences() };
        let descriptor = if slots.is_empty() { Vec::new() } else { postcard::to_vec(slots).unwrap_or_default() };
        let (payload, spin) = (Arc::new(Self { memories, descriptor, is_filled: OnceLock::new() }), SpinWait::start());
        while fences.iter().any(|fence| !fence.is_complete()) {
            if !(endpoint.settings().may_pause && spin.pause()) {
                let (waiting, endpoint) = (payload.clone(), endpoint.clone());
                payload.spawn_blocking(Box::new(move || {
                    // After a failure the receiver finds no descriptor and asks for the bytes, which reports it.
                    waiting.is_filled.get_or_init(|| fences.iter().all(|fence| fence.wait().is_ok()));
                    endpoint.publish_exports();
                }));
                return payload;
            }
        }
        payload.is_filled.get_or_init(|| true);
        payload
    }

    fn get_bytes(&self) -> Buffer<u8> {
        Buffer::from_memory(self.memories[0].clone())
    }
}

impl ExternalPayload for DevicePayload {
    fn is_ready(&self) -> bool {
        self.is_filled.get().is_some()
    }

    fn get_descriptor(&self) -> &[u8] {
        if self.is_filled.get() == Some(&true) { &self.descriptor } else { &[] }
    }

    fn read(&self, bytes: &mut [u8]) -> rankwire_core::Result<()> {
        Ok(Stream::scope(self.memories[0].context, |stream| stream.read(&self.get_bytes(), bytes))?)
    }

    fn read_chunks(&self, consume: &(dyn Fn(&[u8]) -> rankwire_core::Result<()> + Sync)) -> rankwire_core::Result<()> {
        let bytes = self.get_bytes();
        Stream::scope(bytes.memory.context, |stream| {
            let (_, transfer) = stream.hold_range(&bytes, 0, bytes.len, Access::Shared)?;
            Ok(transfer.in_order().download(std::iter::repeat(()), |(), chunk| consume(chunk)))
        })?
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        if let Err(error) = self.memories[0].context.message_actor.spawn(work) {
            tracing::warn!(%error, "a device message will not be sent until its rank ends");
        }
    }
}
