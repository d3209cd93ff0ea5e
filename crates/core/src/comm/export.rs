//! The sender's side of [external payloads](crate::types::external).

use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use super::Comm;
use super::op::Op;
use super::send::{Outcome, SendSlice, Unsent, failed};
use crate::progress::Shared;
use crate::protocol::{ChunkSender, Context, Export, Poison, SendBody};
use crate::transport::{Header, Kind};
use crate::types::external::{ExternalBody, ExternalPayload};
use crate::{Element, Endpoint, Peer, Result, Tag};

/// How long a rank that ends waits for its receivers to copy its exports in place, before it sends the rest as chunks.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);
const RELEASE_POLL_INTERVAL: Duration = Duration::from_micros(100);

impl Comm {
    /// Sends `len` elements that are outside host memory, as [`send_vec`](Comm::send_vec) would. `create_payload` is
    /// called at once, unless `to` is null or invalid or `len` is 0.
    #[doc(hidden)]
    pub fn send_external<T: Element>(
        &self,
        len: usize,
        to: Peer,
        tag: Tag,
        create_payload: impl FnOnce() -> Result<ExternalBody>,
    ) -> Op<'_, SendSlice<'_>> {
        if len == 0 {
            return self.send::<T>(&[], to, tag);
        }
        let start = |to| {
            // Takes in the releases, so that the payload can reuse their memory.
            self.lock().drain();
            let payload = match create_payload()? {
                ExternalBody::Reference(payload) => payload,
                ExternalBody::Bytes(bytes) => {
                    return Ok(self.start_send_buffer(to, self.header(tag, T::DATATYPE), bytes));
                }
            };
            let (endpoint, context) = (Arc::downgrade(&self.endpoint.0), self.context.clone());
            let sender = ExportSender { endpoint, context, to, payload: payload.clone(), sent: Once::new() };
            let export = Export { to, payload, sender: Some(Arc::new(sender)) };
            self.start_export(self.header(tag, T::DATATYPE), len * size_of::<T>(), export)
        };
        let outcome = self.resolve(to).and_then(|to| to.map_or(Ok(None), start));
        Op::new(self, SendSlice::new(self, outcome.unwrap_or_else(|error| failed(error, None))))
    }

    pub(super) fn start_export(&self, header: Header, byte_count: usize, export: Export) -> Result<Outcome> {
        let (mut engine, to) = (self.lock(), export.to);
        engine.get_limits(to)?;
        engine.protocol.check_usable(&self.context, header.class)?;
        if engine.try_charge(to, header.class, byte_count) {
            let transfer = engine.protocol.announce_eager(to, header, byte_count);
            engine.protocol.export(transfer, export);
            return Ok(None);
        }
        let transfer = engine.protocol.start_rendezvous(to, header, byte_count, SendBody::External(export));
        Ok(Some(Box::new(Unsent::Rendezvous { to, transfer })))
    }
}

struct ExportSender {
    endpoint: Weak<Shared>,
    context: Arc<Context>,
    to: u32,
    payload: Arc<dyn ExternalPayload>,
    sent: Once,
}

impl ChunkSender for ExportSender {
    fn send_chunks(&self, transfer: u32, is_fetched: bool) {
        self.sent.call_once_force(|_| {
            let Some(world) = self.endpoint.upgrade().map(|shared| Endpoint(shared).world()) else { return };
            let header = Header::control(Kind::FETCHED, transfer);
            let send = |chunk: &[u8]| world.stream(self.to, header, chunk, &mut || ());
            let outcome = self.payload.read_chunks(&send);
            let mut engine = world.lock();
            // The send has succeeded already, so this is the only way left to tell the receiver.
            if let (Err(error), Ok(_)) = (outcome, engine.get_limits(self.to)) {
                let poison = Poison::By(world.world_rank(), format!("could not read a message that it sent: {error}"));
                engine.protocol.poison(self.context.get_epoch_id(), &self.context.group, poison);
            }
            // A receiver that has not asked for the chunks may be copying in place.
            match is_fetched {
                true => engine.protocol.release_export(self.to, transfer),
                false => engine.protocol.abandon_export(transfer),
            }
        });
    }
}

impl Endpoint {
    /// Sends the references to the external payloads that have become ready.
    pub fn publish_exports(&self) {
        self.0.lock().protocol.publish_exports();
    }

    /// Sees to it that the exports arrive even though this rank ends.
    pub(crate) fn flush_exports(&self) {
        if !self.0.lock().protocol.has_exports() {
            return;
        }
        self.catch_up();
        let get_exports = || self.0.lock().protocol.get_fetchable_exports();
        let start = Instant::now();
        while !get_exports().is_empty() && start.elapsed() < RELEASE_TIMEOUT {
            std::thread::sleep(RELEASE_POLL_INTERVAL);
            self.catch_up();
        }
        get_exports().into_iter().for_each(|(transfer, sender)| sender.send_chunks(transfer, false));
    }
}
