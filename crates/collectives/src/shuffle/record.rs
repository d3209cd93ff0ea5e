//! A chunk as bytes: a header, the metadata and the data. The same on the wire, in memory and on disk.

use std::io::{self, Read};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice_mut};
use rankwire_core::{Element, Error, Result};

/// Data up to this many bytes is copied into its record. Longer data is *loose*: it stays a vector of its own.
const PACKED: usize = 8 << 10;
/// Metadata travels without the receiver's leave, so it must be small beside a budget.
const MAX_METADATA: usize = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub partition: u32,
    metadata: u32,
    data: u64,
}

impl Header {
    #[inline]
    pub fn new(partition: usize, metadata: &[u8], data: &[u8]) -> Result<Header> {
        match metadata.len() {
            len @ ..=MAX_METADATA => {
                Ok(Header { partition: partition as u32, metadata: len as u32, data: data.len() as u64 })
            }
            len => Err(Error::invalid(format_args!("a chunk's metadata is at most {MAX_METADATA} bytes, not {len}"))),
        }
    }

    pub fn read(from: &mut impl Read) -> io::Result<Header> {
        let mut header = Header::zeroed();
        from.read_exact(bytes_of_mut(&mut header)).map(|()| header)
    }

    /// The bytes of loose data that follow the record.
    #[inline]
    pub fn loose(self) -> Option<usize> {
        Some(self.data as usize).filter(|&len| len > PACKED)
    }

    /// The record's bytes, without loose data.
    #[inline]
    pub fn len(self) -> usize {
        size_of::<Header>() + self.metadata as usize + if self.loose().is_some() { 0 } else { self.data as usize }
    }

    /// The bytes of metadata and data.
    #[inline]
    pub fn payload(self) -> u64 {
        u64::from(self.metadata) + self.data
    }

    /// Appends the record, without loose data.
    #[inline]
    pub fn write(self, metadata: &[u8], data: &[u8], to: &mut Vec<u8>) {
        to.reserve(self.len());
        to.extend_from_slice(bytes_of(&self));
        to.extend_from_slice(metadata);
        if self.loose().is_none() {
            to.extend_from_slice(data);
        }
    }

    pub fn read_metadata(self, from: &mut impl Read) -> io::Result<Vec<u8>> {
        read_vec(self.metadata as usize, from)
    }

    pub fn read_data<T: Element>(self, from: &mut impl Read) -> io::Result<Vec<T>> {
        read_vec(self.data as usize, from)
    }
}

fn read_vec<T: Element>(bytes: usize, from: &mut impl Read) -> io::Result<Vec<T>> {
    let mut vec =
        bytemuck::allocation::try_zeroed_vec(bytes / size_of::<T>()).map_err(|()| io::ErrorKind::OutOfMemory)?;
    from.read_exact(cast_slice_mut(&mut vec)).map(|()| vec)
}
