//! The first message in each direction of a connection. Under TLS it follows the handshake.

use bytemuck::{Pod, Zeroable};

use crate::settings::JobId;

const MAGIC: [u8; 8] = *b"rw-link1";

/// One incarnation of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ProcessId {
    pub index: u32,
    pub incarnation: u32,
}

/// Not an enum, since any value may arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct HelloKind(u32);

impl HelloKind {
    /// From the side that opens the connection. The others are replies.
    pub const REQUEST: HelloKind = HelloKind(1);
    /// Records may follow in both directions.
    pub const ACCEPTED: HelloKind = HelloKind(2);
    /// The sender is opening a connection of its own, or has yet to hear of the receiver's incarnation.
    pub const RETRY: HelloKind = HelloKind(3);
    /// The sender is not the process that was asked for, or has given up on the receiver.
    pub const REFUSED: HelloKind = HelloKind(4);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    magic: [u8; 8],
    job_id: [u8; 16],
    pub kind: HelloKind,
    pub from: ProcessId,
    pub to: ProcessId,
}

impl Hello {
    pub fn new(job_id: JobId, kind: HelloKind, from: ProcessId, to: ProcessId) -> Hello {
        Hello { magic: MAGIC, job_id: job_id.0, kind, from, to }
    }

    /// It repeats the request's job id, so a caller that lacks ours does not learn it.
    pub fn create_reply(&self, kind: HelloKind) -> Hello {
        Hello { kind, from: self.to, to: self.from, ..*self }
    }

    pub fn has_job_id(&self, job_id: JobId) -> bool {
        u128::from_ne_bytes(self.job_id) ^ u128::from_ne_bytes(job_id.0) == 0
    }
}

/// Collects a [`Hello`] from the start of a stream.
#[derive(Zeroable)]
pub(crate) struct HelloReader {
    hello: Hello,
    filled_len: usize,
}

impl HelloReader {
    /// Consumes the hello's part of `bytes`. Returns the hello once it is complete.
    pub fn read(&mut self, bytes: &mut &[u8]) -> Result<Option<Hello>, String> {
        let unfilled = &mut bytemuck::bytes_of_mut(&mut self.hello)[self.filled_len..];
        let (part, rest) = bytes.split_at(unfilled.len().min(bytes.len()));
        unfilled[..part.len()].copy_from_slice(part);
        (*bytes, self.filled_len) = (rest, self.filled_len + part.len());
        if !MAGIC.starts_with(&self.hello.magic[..self.filled_len.min(MAGIC.len())]) {
            return Err("its first bytes are not a rankwire hello".into());
        }
        Ok((self.filled_len == size_of::<Hello>()).then_some(self.hello))
    }
}
