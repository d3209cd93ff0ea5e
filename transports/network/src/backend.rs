//! The contract between the network layer and whatever moves its bytes.

use std::io;
use std::os::fd::OwnedFd;

use rankwire_core::Buffer;
use rankwire_core::transport::Limits;

use crate::pools::Pools;

/// A back end's index for a connection. It should be small, and is not reused before [`Backend::close`].
pub type ConnectionId = usize;

/// Why a connection ended, or could not be made.
#[derive(Clone, Debug)]
pub struct ConnectionError {
    /// A clause for error messages.
    pub description: String,
    /// Whether the process is certainly not at its address. Otherwise an attempt to connect is repeated.
    pub is_refusal: bool,
}

/// Which connections a [`Backend::poll`] must check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollScope {
    /// The caller polls in a tight loop. The back end may favour some connections, if it checks all every few calls.
    Likely,
    /// All of them.
    All,
}

/// Reliable, ordered byte streams between the processes of a job.
///
/// Every method is called under one lock, from any thread, and must not block. A stream has no message boundaries, so a
/// back end may split and join what it is given. One that passes each `body` to [`Receiver::receive_buffer`] whole
/// spares a long vector all copies, unless TLS is on.
pub trait Backend: Send + 'static {
    /// The name in error messages.
    const NAME: &str;

    /// The payload sizes that suit it.
    const LIMITS: Limits;

    /// How many chunks of a borrowed payload a rank may have on their way to one peer.
    const CHUNK_WINDOW: usize = 8;

    /// A batch of short frames is sent when it reaches this length.
    const BATCH_LEN: usize;

    /// Under TLS, a long payload is encrypted and sent in parts of this length.
    const ENCRYPTED_PART_LEN: usize;

    /// Whether a peer is connected when first needed, by either side. Then anyone may cause a
    /// [`Receiver::accept`], and handshakes are limited in number and time. Otherwise each process connects to all with
    /// a higher index at the start.
    const IS_LAZY: bool;

    /// Whether the process with this index is to be connected at the start, if the back end is not lazy. One that is not
    /// must be reached by another transport. Both sides give the same answer.
    fn can_reach(&self, _process: usize) -> bool {
        true
    }

    /// Whether this process stays until the ranks of all others have ended too. It is asked once, at the start.
    fn must_outlast_peers(&self) -> bool {
        false
    }

    /// Starts to connect to the process with this index. The connection takes [`send`](Self::send) calls at once.
    fn connect(&mut self, process: usize) -> Result<ConnectionId, ConnectionError>;

    /// Whether the connection's send window has room. The layer keeps data queued while it has not.
    fn can_send(&self, connection: ConnectionId) -> bool;

    /// Appends `head` and then `body` to the stream, whatever the window. Either may be empty or of any length. A body
    /// that has been sent goes to [`Pools::recycle`]. A failure is reported by a later [`poll`](Self::poll).
    fn send(&mut self, connection: ConnectionId, head: &[u8], body: Option<Buffer>, pools: &mut Pools);

    /// Advances sends, and passes a bounded amount of what has arrived to `receiver`. Returns whether anything happened.
    fn poll(&mut self, receiver: &mut impl Receiver, scope: PollScope) -> bool;

    /// Whether a transfer is incomplete and needs calls of [`poll`](Self::poll).
    fn has_transfers(&self) -> bool;

    /// A descriptor that is readable when an [armed](Self::arm) back end should be polled, if it has one.
    fn open_event_descriptor(&mut self) -> io::Result<Option<OwnedFd>>;

    /// Called after a poll in which nothing happened. Returns whether the caller may sleep on the event descriptor.
    fn arm(&mut self) -> bool;

    /// Releases a connection, without waiting for what is unsent. It is called once for each, also after
    /// [`Receiver::report_closed`], except for those that are open when the back end is dropped.
    fn close(&mut self, connection: ConnectionId);

    /// The remote end of a connection, for `tracing` events.
    fn describe_connection(&self, connection: ConnectionId) -> String;

    /// What the user should check if the process with this index cannot be connected.
    fn get_connect_advice(&self, process: usize) -> String;
}

/// Where a back end delivers. It checks all bytes itself, and ignores those of a connection that it is about to close.
pub trait Receiver {
    /// Reports a connection that another process has opened, before any of its bytes.
    fn accept(&mut self, connection: ConnectionId);

    /// Takes the next bytes of the stream. TLS decrypts them in place.
    fn receive_bytes(&mut self, connection: ConnectionId, bytes: &mut [u8]);

    /// Takes the next bytes of the stream. If they are exactly one payload, the buffer is delivered as it is.
    fn receive_buffer(&mut self, connection: ConnectionId, buffer: Buffer);

    /// If the next bytes of the stream belong to a long payload, the rest of its buffer, to read them straight into.
    fn get_unfilled(&mut self, connection: ConnectionId) -> Option<&mut [u8]>;

    /// Takes the first `len` bytes of [`get_unfilled`](Self::get_unfilled) as received.
    fn mark_filled(&mut self, connection: ConnectionId, len: usize);

    /// Reports that the peer is alive, although a long transfer keeps its bytes from being delivered.
    fn report_activity(&mut self, connection: ConnectionId);

    /// Reports that the stream has ended, after its last bytes.
    fn report_closed(&mut self, connection: ConnectionId, error: ConnectionError);

    /// Reports that the process with this index has failed, whether or not it is connected.
    fn report_lost(&mut self, process: usize, description: &str);

    /// The memory to receive into.
    fn get_pools(&mut self) -> &mut Pools;
}
