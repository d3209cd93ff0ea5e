//! The first message of a member, after the TLS handshake. It is the same in every version.

use bytemuck::{Pod, Zeroable};

/// Begins a [`Claim`]. The root also replies with it once it has read one.
pub(super) const MAGIC: [u8; 8] = *b"rankwire";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Claim {
    magic: [u8; 8],
    /// The version, the rank and the size.
    numbers: [[u8; 4]; 3],
}

impl Claim {
    pub fn new(version: u32, rank: usize, size: usize) -> Claim {
        Claim { magic: MAGIC, numbers: [version, rank as u32, size as u32].map(u32::to_le_bytes) }
    }

    /// The version, the rank and the size, unless these bytes are something else.
    pub fn parse(&self) -> Option<(u32, usize, usize)> {
        let [version, rank, size] = self.numbers.map(u32::from_le_bytes);
        (self.magic == MAGIC).then_some((version, rank as usize, size as usize))
    }
}
