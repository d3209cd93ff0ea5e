//! The key filter on a GPU.

use std::borrow::Borrow;

use rankwire_bloom::KeyFilter;

use crate::buffer::{Arg, Buffer};
use crate::device::{Device, Task};
use crate::device_key::DeviceKey;
use crate::error::Result;
use crate::source::{self, THREADS};
use crate::stream::{Grid, Stream};
use crate::words::Words;

/// A [`KeyFilter`] in a GPU's memory, with the same bits and the same answers.
///
/// Clones are handles to one filter, and tasks share it as they do a [`DeviceKmerFilter`](crate::DeviceKmerFilter).
#[derive(Clone, Debug)]
pub struct DeviceKeyFilter(Words);

impl DeviceKeyFilter {
    /// An empty filter of `blocks` blocks of 32 bytes.
    pub fn new(device: Device, blocks: u32) -> Task<Self> {
        device.run(move |stream| Words::zeros(device, stream, blocks).map(Self))
    }

    /// A copy of a filter on the host. Pass an `Arc` to keep the original.
    pub fn upload(device: Device, filter: impl Borrow<KeyFilter> + Send + 'static) -> Task<Self> {
        device.run(move |stream| Ok(Self(Words { device, buffer: stream.upload(filter.borrow().words())? })))
    }

    /// Copies the filter to the host.
    pub fn download(&self) -> Task<KeyFilter> {
        let words = self.0.clone();
        self.0.device.run(move |stream| {
            let mut filter = KeyFilter::new(words.blocks())?;
            stream.read(&words.buffer, filter.words_mut())?;
            Ok(filter)
        })
    }

    /// Inserts every key.
    pub fn insert_batch<K: DeviceKey>(&self, keys: Vec<K>) -> Task<()> {
        let this = self.clone();
        self.0.device.run(move |stream| stream.upload(&keys).and_then(|keys| this.insert_keys(stream, &keys)))
    }

    /// Says whether each key may have been inserted.
    pub fn contains_batch<K: DeviceKey>(&self, keys: Vec<K>) -> Task<Vec<bool>> {
        let this = self.clone();
        self.0.device.run(move |stream| {
            let keys = stream.upload(&keys)?;
            let found = this.query_keys(stream, &keys).and_then(|found| stream.download(&found))?;
            Ok((0..keys.len).map(|key| found[key / 32] >> (key % 32) & 1 == 1).collect())
        })
    }

    /// Adds the keys of another filter on the same GPU. If its size differs, nothing changes.
    pub fn merge(&self, other: &Self) -> Task<()> {
        self.0.merge(&other.0, Ok(()))
    }

    /// In a task: queues the insert of keys that are on the device already.
    pub fn insert_keys<K: DeviceKey>(&self, stream: &mut Stream, keys: &Buffer<K>) -> Result<()> {
        let (kernel, blocks) = (stream.kernel(&source::keys::<K>(), "insert")?, self.0.blocks());
        let args = [Arg::shared(keys), Arg::value(&keys.len), Arg::shared(&self.0.buffer), Arg::value(&blocks)];
        // SAFETY: `insert` takes these arguments, reads `len` keys and writes inside `blocks` blocks.
        unsafe { stream.launch(&kernel, Grid::covering(keys.len, THREADS), &args) }
    }

    /// In a task: queues the query of keys that are on the device already. Bit `i % 32` of word `i / 32` of the
    /// result says whether key `i` may have been inserted.
    pub fn query_keys<K: DeviceKey>(&self, stream: &mut Stream, keys: &Buffer<K>) -> Result<Buffer<u32>> {
        let (kernel, blocks) = (stream.kernel(&source::keys::<K>(), "query")?, self.0.blocks());
        let (filter, found) = (Arg::shared(&self.0.buffer), stream.allocate(keys.len.div_ceil(32))?);
        let args = [Arg::shared(keys), Arg::value(&keys.len), filter, Arg::value(&blocks), Arg::buffer(&found)];
        // SAFETY: `query` takes these arguments, reads `len` keys and `blocks` blocks, and writes a bit for each key.
        unsafe { stream.launch(&kernel, Grid::covering(keys.len, THREADS), &args) }?;
        Ok(found)
    }
}
