//! A stream's copies between the host and the device.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cudarc::driver::result;

use crate::buffer::Buffer;
use crate::error::{During, Error, Result};
use crate::memory::Access;
use crate::pinned::{PinnedBuffer, is_pinned};
use crate::staging::Transfer;
use crate::staging_buffers::CHUNK_BYTES;
use crate::stream::{Stream, same_length};

/// A slice of a [`PinnedBuffer`] is copied directly, and the call returns when that is done. Any other slice goes
/// through pinned chunks, on several threads if it is long.
impl Stream {
    /// Allocates `len` zero elements of pinned host memory.
    pub fn allocate_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        PinnedBuffer::new(self.context.raw, self.context.gpu.ordinal, len)
    }

    /// Copies `values` to a new buffer.
    pub fn upload<T: Pod>(&mut self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.allocate(values.len())?;
        self.write(values, &mut buffer)?;
        Ok(buffer)
    }

    /// Makes a buffer of `len` elements from a source such as a file, with no copy of the whole on the host.
    ///
    /// `fill` gets the byte offset of a pinned chunk of at most 1 MiB, and must overwrite all of it. Several threads
    /// call it, in no fixed order.
    pub fn upload_with<T: Pod, E: From<Error> + Send>(
        &mut self,
        len: usize,
        fill: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<Buffer<T>, E> {
        let buffer = self.allocate(len)?;
        let (_, transfer) = self.hold_range(&buffer, 0, len, Access::Exclusive)?;
        transfer.upload((0..).step_by(CHUNK_BYTES), fill).map(|()| buffer)
    }

    /// Copies `values` over a buffer of the same length.
    pub fn write<T: Pod>(&mut self, values: &[T], buffer: &mut Buffer<T>) -> Result<()> {
        same_length(values.len(), buffer.len)?;
        self.write_at(values, buffer, 0)
    }

    /// Copies `values` over the elements of a buffer from index `start`.
    pub fn write_at<T: Pod>(&mut self, values: &[T], buffer: &mut Buffer<T>, start: usize) -> Result<()> {
        let (address, transfer) = self.hold_range(buffer, start, values.len(), Access::Exclusive)?;
        let bytes: &[u8] = cast_slice(values);
        if !is_pinned(bytes) {
            return transfer.upload(bytes.chunks(CHUNK_BYTES), copy_from_item);
        }
        // SAFETY: the range is inside the held buffer, and the wait ends the copy within the borrow of `values`.
        unsafe { result::memcpy_htod_async(address, bytes, self.raw.0) }
            .during(self.ordinal(), "take a copy from the host")?;
        self.wait()
    }

    /// Waits for the queued work and copies a buffer to the host.
    pub fn download<T: Pod>(&mut self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let mut values = bytemuck::try_zeroed_vec(buffer.len)
            .map_err(|()| Error::Invalid(format!("the host has no memory for a copy of {buffer:?}")))?;
        self.read(buffer, &mut values)?;
        Ok(values)
    }

    /// Waits for the queued work and copies a buffer over `values`, which has the same length.
    pub fn read<T: Pod>(&mut self, buffer: &Buffer<T>, values: &mut [T]) -> Result<()> {
        same_length(buffer.len, values.len())?;
        self.read_at(buffer, 0, values)
    }

    /// Waits for the queued work and fills `values` with the elements of a buffer from index `start`.
    pub fn read_at<T: Pod>(&mut self, buffer: &Buffer<T>, start: usize, values: &mut [T]) -> Result<()> {
        let (address, transfer) = self.hold_range(buffer, start, values.len(), Access::Shared)?;
        let bytes: &mut [u8] = cast_slice_mut(values);
        if bytes.is_empty() {
            return self.wait();
        }
        if !is_pinned(bytes) {
            // The last chunk follows everything else on the stream.
            return transfer.download(bytes.chunks_mut(CHUNK_BYTES), copy_to_item).map(|()| self.release_all());
        }
        // SAFETY: the range is inside the held buffer, and the wait ends the copy within the borrow of `values`.
        unsafe { result::memcpy_dtoh_async(bytes, address, self.raw.0) }.during(self.ordinal(), "copy to the host")?;
        self.wait()
    }

    /// Waits for the queued work and passes a buffer to a sink such as a file, with no copy of the whole on the host.
    ///
    /// `consume` gets the byte offset and the bytes of a pinned chunk of at most 1 MiB. Several threads call it, in
    /// no fixed order.
    pub fn read_with<T: Pod, E: From<Error> + Send>(
        &mut self,
        buffer: &Buffer<T>,
        consume: impl Fn(usize, &[u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let (_, transfer) = self.hold_range(buffer, 0, buffer.len, Access::Shared)?;
        transfer.download((0..).step_by(CHUNK_BYTES), consume)?;
        Ok(self.wait()?)
    }

    /// Holds `buffer`, and gives the address of `len` of its elements from index `start`.
    pub(crate) fn hold_range<T>(
        &mut self,
        buffer: &Buffer<T>,
        start: usize,
        len: usize,
        access: Access,
    ) -> Result<(u64, Transfer)> {
        if start.checked_add(len).is_none_or(|end| end > buffer.len) {
            let total = buffer.len;
            return Err(Error::Invalid(format!("{len} elements from index {start} exceed a buffer of {total}")));
        }
        let address = self.hold(&buffer.memory, access)? + (start * size_of::<T>()) as u64;
        // SAFETY: the range is inside the buffer, which is held.
        Ok((address, unsafe { Transfer::new(self.context, self.raw, address, len * size_of::<T>()) }))
    }
}

fn copy_from_item(source: &[u8], chunk: &mut [u8]) -> Result<()> {
    chunk.copy_from_slice(source);
    Ok(())
}

fn copy_to_item(target: &mut [u8], chunk: &[u8]) -> Result<()> {
    target.copy_from_slice(chunk);
    Ok(())
}
