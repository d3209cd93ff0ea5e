//! A collective on buffers by the host's algorithm, for ranks that cannot reach each other's device memory.

use std::ops::Range;

use rankwire_collectives::Operator;
use rankwire_collectives::external::Collective;
use rankwire_core::{Element, Step};

use super::call::{DeviceCall, to_step};
use super::spawn_step;
use crate::buffer::Buffer;
use crate::device::Task;
use crate::error::Error;

/// The most of a rank's input or output that is in one segment: long enough to hide a collective's latency on a
/// network, and short enough that the first download and the last upload add little.
const SEGMENT_BYTES: usize = 4 << 20;

impl DeviceCall<'_, '_> {
    /// If every rank has a buffer, the call is `is_segmented`: one segment is downloaded and another uploaded while a
    /// third is on the network. A segment is the same range of each block, so the result does not depend on them.
    pub(super) async fn run_on_host<T: Element>(
        &self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        op: impl Operator<T>,
        is_segmented: bool,
    ) -> Step {
        let (input_blocks, output_blocks) = match self.collective {
            Collective::Allreduce | Collective::Broadcast(_) => (1, 1),
            Collective::ReduceScatter => (self.get_size(), 1),
            Collective::Allgather => (1, self.get_size()),
            Collective::Alltoall => (self.get_size(), self.get_size()),
        };
        let block_len = input.len / input_blocks;
        let limit = SEGMENT_BYTES / size_of::<T>() / input_blocks.max(output_blocks);
        let segment_len = if is_segmented { limit } else { block_len }.max(1);
        // An empty call has one segment too, since other ranks may be in the host's call.
        let starts = (0..block_len.max(1)).step_by(segment_len);
        let mut downloads = starts.map(|start| {
            let range = start..block_len.min(start + segment_len);
            (self.download_segment(input, input_blocks, range.clone()), range)
        });
        let (mut next_download, mut last_upload) = (downloads.next(), None);
        while let Some((download, range)) = next_download {
            let values = to_step(download.await)?;
            next_download = downloads.next();
            let result = self.call.run_on_host(values, &op).await?;
            let upload = self.writes_output().then(|| self.upload_segment(output, block_len, range, result));
            if let Some(upload) = std::mem::replace(&mut last_upload, upload) {
                to_step(upload.await)?;
            }
        }
        if let Some(upload) = last_upload { to_step(upload.await) } else { Ok(()) }
    }

    fn download_segment<T: Element>(&self, input: &Buffer<T>, block_count: usize, range: Range<usize>) -> Task<Vec<T>> {
        let (input, is_read, len) = (input.share(), self.reads_input(), block_count * range.len());
        spawn_step(self.context, move |stream| {
            let mut values = bytemuck::try_zeroed_vec(len)
                .map_err(|()| Error::Invalid(format!("the host has no memory for a copy of {input:?}")))?;
            for (block, part) in values.chunks_mut(range.len().max(1)).enumerate().filter(|_| is_read) {
                stream.read_at(&input, block * (input.len / block_count) + range.start, part)?;
            }
            Ok(values)
        })
    }

    fn upload_segment<T: Element>(
        &self,
        output: &Buffer<T>,
        block_len: usize,
        range: Range<usize>,
        values: Vec<T>,
    ) -> Task<()> {
        let mut output = output.share();
        spawn_step(self.context, move |stream| {
            let mut parts = values.chunks(range.len().max(1)).enumerate();
            parts.try_for_each(|(block, part)| stream.write_at(part, &mut output, block * block_len + range.start))
        })
    }
}
