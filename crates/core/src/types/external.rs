//! Payloads outside host memory, such as a GPU's, which travel by reference.
//!
//! The message's envelope travels as usual, so order, matching and the budget are those of any message. A `REFERENCE`
//! frame then stands in for the chunks. Within a process it carries the payload itself. Otherwise it carries a
//! descriptor, and the sender keeps the payload as an *export* until the receiver answers `RELEASE`, having copied it,
//! or `FETCH`, to get it as chunks.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use crate::{Buffer, Lease, Result};

/// A payload that does not change while it is referred to. Every method may be called on any thread.
pub trait ExternalPayload: Any + Send + Sync {
    /// Whether another process can read it yet. Call [`Endpoint::publish_exports`](crate::Endpoint::publish_exports)
    /// once that changes. It must not block.
    fn is_ready(&self) -> bool;

    /// What another process needs to read it in place. Empty if none can.
    fn get_descriptor(&self) -> &[u8];

    /// Copies all of it to `bytes`. It may block.
    fn read(&self, bytes: &mut [u8]) -> Result<()>;

    /// Passes all of it to `consume`, a chunk at a time and in order. It may block.
    fn read_chunks(&self, consume: &(dyn Fn(&[u8]) -> Result<()> + Sync)) -> Result<()>;

    /// Runs `work` on a thread that may block.
    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>);
}

/// What [`Comm::send_external`](crate::Comm::send_external) sends.
pub enum ExternalBody {
    /// A payload that stays where it is.
    Reference(Arc<dyn ExternalPayload>),
    /// A copy on the host.
    Bytes(Buffer),
}

/// Where [`Comm::recv_external`](crate::Comm::recv_external) puts a message.
///
/// A sender may withdraw a message that is under way. The next one then starts over, with an import or at offset 0.
pub trait ExternalTarget: Send {
    /// Stores the part from `offset` of a message of `byte_count` bytes.
    fn write(&mut self, byte_count: usize, offset: usize, bytes: &[u8]) -> Result<()>;

    /// The first `byte_count` bytes that were written, for a cancelled receive to put back.
    fn read_prefix(&mut self, byte_count: usize) -> Result<Vec<u8>>;

    /// Takes a whole message of `byte_count` bytes by reference. Returns `false` to get its bytes instead.
    fn import(
        &mut self,
        byte_count: usize,
        reference: &Reference,
        progress: &ImportProgress,
    ) -> impl Future<Output = Result<bool>> + Send;
}

/// A receiver's state for one sender, such as mappings of its memory. The endpoint drops it when either rank ends.
pub type ImportCache = Arc<OnceLock<Box<dyn Any + Send + Sync>>>;

/// An import's state, which stays with its message, so that a cancelled receive does not make the next start over.
pub type ImportProgress = Arc<OnceLock<Box<dyn Any + Send + Sync>>>;

/// A received reference to an [`ExternalPayload`].
#[derive(Clone)]
pub enum Reference {
    /// The payload itself, from a sender in this process.
    Local(Arc<dyn ExternalPayload>),
    /// Its descriptor, and the cache for its sender.
    Remote(Arc<[u8]>, ImportCache),
}

/// Carries a payload through a transport of one process, as an empty buffer.
pub(crate) struct LocalReference(pub Arc<dyn ExternalPayload>);

impl Lease for LocalReference {
    fn bytes(&self) -> &[u8] {
        &[]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut []
    }
}
