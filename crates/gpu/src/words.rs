//! What the two kinds of filter share: their words on a device, which concurrent tasks only ever OR into.

use rankwire_bloom::Block;

use crate::buffer::{Arg, Buffer};
use crate::device::{Device, Task};
use crate::error::{Error, Result};
use crate::source::{self, THREADS};
use crate::stream::{Grid, Stream};

/// Words that a thread counts, so that the one atomic addition of its warp costs little beside them.
const WORDS_PER_THREAD: usize = 256;

#[derive(Debug)]
pub(crate) struct Words {
    pub(crate) device: Device,
    pub(crate) buffer: Buffer<u64>,
}

impl Clone for Words {
    fn clone(&self) -> Self {
        Self { device: self.device, buffer: self.buffer.share() }
    }
}

impl Words {
    pub(crate) fn zeros(device: Device, stream: &mut Stream, blocks: u32) -> Result<Self> {
        if blocks == 0 {
            return Err(Error::Invalid("a filter needs at least one block".into()));
        }
        Ok(Self { device, buffer: stream.zeros(4 * blocks as usize)? })
    }

    /// Both filters have blocks of 32 bytes, and count them in 32 bits.
    pub(crate) fn blocks(&self) -> u32 {
        (self.buffer.len / 4) as u32
    }

    /// The share of bits that are set.
    pub(crate) fn compute_load_factor(&self, stream: &mut Stream) -> Result<f64> {
        let (kernel, total) = (stream.kernel(&source::bits(), "count_ones")?, stream.zeros::<u64>(1)?);
        let args = [Arg::shared(&self.buffer), Arg::value(&self.buffer.len), Arg::buffer(&total)];
        let grid = Grid::covering(self.buffer.len.div_ceil(WORDS_PER_THREAD), THREADS);
        // SAFETY: `count_ones` takes these arguments, reads `len` words and adds to one.
        unsafe { stream.launch(&kernel, grid, &args) }?;
        Ok(stream.download(&total)?[0] as f64 / (64.0 * self.buffer.len as f64))
    }

    /// Copies the blocks at `indexes` to the host.
    pub(crate) fn gather_blocks(&self, stream: &mut Stream, indexes: &[u32]) -> Result<Vec<Block>> {
        assert!(indexes.iter().all(|&index| index < self.blocks()), "a block index is not below {}", self.blocks());
        let (kernel, indexes) = (stream.kernel(&source::bits(), "gather_blocks")?, stream.upload(indexes)?);
        let blocks = stream.allocate(indexes.len)?;
        let args = [Arg::shared(&self.buffer), Arg::shared(&indexes), Arg::value(&indexes.len), Arg::buffer(&blocks)];
        // SAFETY: `gather_blocks` takes these arguments, each index is inside the filter, and each has its block.
        unsafe { stream.launch(&kernel, Grid::covering(4 * indexes.len, THREADS), &args) }?;
        stream.download(&blocks)
    }

    /// ORs in another filter, unless `fits` is an error or the sizes differ.
    pub(crate) fn merge(&self, other: &Self, fits: Result<()>) -> Task<()> {
        let (into, from) = (self.clone(), other.clone());
        self.device.run(move |stream| {
            fits?;
            let (ours, theirs) = (into.blocks(), from.blocks());
            if ours != theirs {
                return Err(Error::Invalid(format!("filters of {ours} and {theirs} blocks cannot be merged")));
            }
            let kernel = stream.kernel(&source::bits(), "merge")?;
            let args = [Arg::shared(&into.buffer), Arg::shared(&from.buffer), Arg::value(&into.buffer.len)];
            // SAFETY: `merge` takes these arguments, and both buffers have `len` words.
            unsafe { stream.launch(&kernel, Grid::covering(into.buffer.len, THREADS), &args) }
        })
    }
}
