//! Sends and receives of buffers.

use std::fmt;
use std::sync::Arc;

use rankwire_core::{Comm, Element, Error, ExternalBody, ExternalTarget, ImportProgress, Op, Peer, Reference, Result};
use rankwire_core::{Source, Status, Tag};

use super::arena::allocate_slot;
use super::import::resolve_reference;
use super::payload::DevicePayload;
use super::{queue_work, wait_until_idle};
use crate::buffer::Buffer;
use crate::context::Context;
use crate::device::Device;
use crate::memory::{Memory, Origin};
use crate::stream::Stream;

/// These are ordinary messages, with the order, budget and cancellation of a [`Comm`]'s own, and the other rank may
/// use a slice or a vector instead. Between two buffers on one machine the elements do not leave the GPUs.
impl Device {
    /// Sends a copy of a buffer's elements, as [`Comm::send`] would.
    pub fn send<'a, T: Element>(
        self,
        comm: &'a Comm,
        buffer: &Buffer<T>,
        to: impl Into<Peer>,
        tag: Tag,
    ) -> Op<'a, rankwire_core::SendSlice<'a>> {
        let to = to.into();
        comm.send_external::<T>(buffer.len, to, tag, || self.create_body(comm, &buffer.memory, to, false))
    }

    /// Gives a buffer away, as [`Comm::send_vec`] would. In a world of one process it moves uncopied within a GPU.
    pub fn send_owned<'a, T: Element>(
        self,
        comm: &'a Comm,
        buffer: Buffer<T>,
        to: impl Into<Peer>,
        tag: Tag,
    ) -> Op<'a, impl Future<Output = Result<(), SendError<T>>> + Send + 'a> {
        let to = to.into();
        let send = comm.send_external::<T>(buffer.len, to, tag, || self.create_body(comm, &buffer.memory, to, true));
        Op::new(comm, async { send.await.map_err(|error| SendError { error, buffer: Some(buffer) }) })
    }

    /// Receives a message of any length into a new buffer, which is empty from the null process. Cancel-safe.
    ///
    /// If the GPU has no room for the message, it stays in the mailbox.
    pub fn recv<'a, T: Element>(
        self,
        comm: &'a Comm,
        from: impl Into<Source>,
        tag: impl Into<Option<Tag>>,
    ) -> Op<'a, impl Future<Output = Result<(Buffer<T>, Status)>> + Send + 'a> {
        let target = ReceiveTarget { context: self.context, bytes: None };
        let receive = comm.recv_external::<T, _>(target, from.into(), tag.into());
        Op::new(comm, async move {
            let (target, status) = receive.await?;
            let bytes = target.bytes.map_or_else(|| queue_work(self.context, |stream| stream.allocate(0)), Ok)?;
            Ok((Buffer::from_memory(bytes.memory), status))
        })
    }

    fn create_body(self, comm: &Comm, memory: &Arc<Memory>, to: Peer, is_owned: bool) -> Result<ExternalBody> {
        let is_local = comm.endpoint().settings().one_process || to == Peer::Rank(comm.rank());
        memory.check_context(self.context)?;
        let snapshot = queue_work(self.context, |stream| {
            let (copy, slot) = match (!is_local).then(|| allocate_slot(self.context, memory.byte_count)).flatten() {
                Some((copy, slot)) => (copy, Some(slot)),
                None if is_owned => return Ok((memory.clone(), None)),
                None => (stream.allocate::<u8>(memory.byte_count)?.memory, None),
            };
            stream.copy_memory(memory, &copy).map(|()| (copy, slot))
        });
        if let Err(crate::Error::OutOfMemory { .. }) = snapshot {
            let bytes =
                Stream::scope(self.context, |stream| stream.download(&Buffer::<u8>::from_memory(memory.clone())))?;
            return Ok(ExternalBody::Bytes(rankwire_core::Buffer::from_vec(bytes)));
        }
        let (snapshot, slot) = snapshot?;
        Ok(ExternalBody::Reference(DevicePayload::new(vec![snapshot], slot.as_slice(), comm.endpoint())))
    }
}

struct ReceiveTarget {
    context: &'static Context,
    bytes: Option<Buffer<u8>>,
}

impl ExternalTarget for ReceiveTarget {
    fn write(&mut self, byte_count: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        let started = self.bytes.take().filter(|_| offset > 0);
        Ok(queue_work(self.context, |stream| {
            let buffer = self.bytes.insert(started.map_or_else(|| stream.allocate(byte_count), Ok)?);
            stream.write_at(bytes, buffer, offset)
        })?)
    }

    fn read_prefix(&mut self, byte_count: usize) -> Result<Vec<u8>> {
        let buffer = self.bytes.as_ref().ok_or_else(|| Error::other("its GPU has failed"))?;
        let mut prefix = vec![0; byte_count];
        Stream::scope(self.context, |stream| stream.read_at(buffer, 0, &mut prefix))?;
        Ok(prefix)
    }

    async fn import(&mut self, byte_count: usize, reference: &Reference, progress: &ImportProgress) -> Result<bool> {
        self.bytes = None;
        let earlier = progress.get().and_then(|started| started.downcast_ref::<StartedImport>());
        let started = match earlier.filter(|started| std::ptr::eq(started.target.context, self.context)) {
            Some(started) => started.clone(),
            None => {
                let Some(started) = self.start_import(byte_count, reference)? else { return Ok(false) };
                progress.get_or_init(|| Box::new(started.clone()));
                started
            }
        };
        // Also for adopted memory: otherwise two ranks could queue copies, and allocate for them, without bound.
        wait_until_idle(&started.target).await?;
        self.bytes = Some(Buffer::from_memory(started.target));
        Ok(true)
    }
}

#[derive(Clone)]
struct StartedImport {
    /// Dropping a mapped source would wait for the copy.
    _source: Arc<Memory>,
    target: Arc<Memory>,
}

impl ReceiveTarget {
    fn start_import(&self, byte_count: usize, reference: &Reference) -> Result<Option<StartedImport>> {
        let Some(source) = resolve_reference(self.context, reference).and_then(|mut it| it.pop()) else {
            return Ok(None);
        };
        let can_adopt = matches!(source.origin, Origin::Allocator) && std::ptr::eq(source.context, self.context);
        let copy = |stream: &mut Stream| {
            let copy = stream.allocate::<u8>(byte_count)?.memory;
            stream.copy_memory(&source, &copy).map(|()| copy)
        };
        let target = if can_adopt { source.clone() } else { queue_work(self.context, copy)? };
        Ok(Some(StartedImport { _source: source, target }))
    }
}

/// A failed [`Device::send_owned`], with the buffer. `?` turns it into the [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct SendError<T> {
    /// What went wrong.
    pub error: Error,
    /// The buffer that was not sent; `None` after a timeout.
    pub buffer: Option<Buffer<T>>,
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> From<SendError<T>> for Error {
    fn from(failed: SendError<T>) -> Error {
        failed.error
    }
}

impl<T> From<Error> for SendError<T> {
    fn from(error: Error) -> Self {
        Self { error, buffer: None }
    }
}
