//! A job's filter on a GPU. The processes of a machine take its GPUs in turn.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rankwire_bloom::{FilterFile, Hits, KmerFilter, Params};
use rankwire_gpu::{Device, DeviceKmerFilter};
use tokio::sync::oneshot;

use crate::Error;
use crate::engine::Work;
use crate::filters::{FilterStatistics, FilterWriter, generate_random_text};

/// Device memory for the batches on all streams, even if their records are a few bytes each.
const BATCH_MEMORY: usize = 128 << 20;

/// A GPU that is being started, and its kernels compiled, while the rank does other work.
pub(super) struct GpuStartup {
    result: oneshot::Receiver<rankwire_gpu::Result<Device>>,
    thread: Option<JoinHandle<()>>,
}

impl GpuStartup {
    /// After `timeout` the start fails, and the thread that is inside the driver is left behind.
    pub(super) fn begin(process_index: usize, params: Params, timeout: Option<Duration>) -> Result<Self, Error> {
        if !rankwire_gpu::is_driver_installed() {
            return Err(rankwire_gpu::Error::NoDriver.into());
        }
        let not_started = |cause: std::io::Error| rankwire_gpu::Error::Actor(cause.to_string());
        let (sender, result) = oneshot::channel();
        let start = async move {
            let device = Device::for_rank(process_index).await?;
            DeviceKmerFilter::load_kernels(device, params).await.map(|()| device)
        };
        let body = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().map_err(not_started)?;
            let outcome =
                runtime.block_on(async { tokio::time::timeout(timeout.unwrap_or(Duration::MAX), start).await });
            outcome.map_err(|elapsed| not_started(elapsed.into()))?
        };
        let thread =
            thread::Builder::new().name("rankwire-gpu-start".to_owned()).spawn(move || drop(sender.send(body())));
        Ok(Self { result, thread: Some(thread.map_err(not_started)?) })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub(super) async fn finish(mut self) -> Result<Gpu, Error> {
        let result = (&mut self.result).await;
        Ok(Gpu(result.map_err(|_| rankwire_gpu::Error::Actor("the thread that started it has panicked".to_owned()))??))
    }
}

impl Drop for GpuStartup {
    fn drop(&mut self) {
        // A failed job may end the process next, and CUDA's exit handlers must not run during its initialisation.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A started GPU.
pub(super) struct Gpu(Device);

impl Gpu {
    /// Whether a filter of `block_count` blocks fits beside the job's batches.
    pub(super) async fn has_room_for(&self, block_count: u32) -> bool {
        let free_bytes = self.0.run(|stream| stream.free_memory()).await;
        free_bytes.is_ok_and(|free_bytes| free_bytes >= 32 * block_count as usize + BATCH_MEMORY)
    }

    pub(super) async fn create_filter(&self, params: Params, block_count: u32) -> Result<GpuFilter, Error> {
        Ok(GpuFilter(DeviceKmerFilter::new(self.0, params, block_count).await?))
    }

    pub(super) async fn upload_filter(&self, filter: Arc<KmerFilter>) -> Result<GpuFilter, Error> {
        Ok(GpuFilter(DeviceKmerFilter::upload(self.0, filter).await?))
    }

    pub(super) async fn load_filter(&self, file: Arc<FilterFile>) -> Result<GpuFilter, Error> {
        match DeviceKmerFilter::load(self.0, file).await {
            Err(rankwire_gpu::Error::Filter(cause)) => Err(cause.into()),
            filter => Ok(GpuFilter(filter?)),
        }
    }
}

pub(crate) struct GpuFilter(DeviceKmerFilter);

impl GpuFilter {
    pub(super) async fn insert_batch(&self, work: Work<'_>) -> Result<Vec<Hits>, Error> {
        Ok(vec![Hits { hits: 0, kmers: self.0.insert_batch(work.letters, work.spans).await? }])
    }

    pub(super) async fn query_batch(&self, work: Work<'_>) -> Result<Vec<Hits>, Error> {
        Ok(self.0.query_batch(work.letters, work.spans).await?)
    }

    pub(crate) async fn compute_statistics(&self) -> Result<FilterStatistics, Error> {
        let (filter, text) = (&self.0, generate_random_text(self.0.params()));
        let random_hits = filter.query_batch(&text, std::slice::from_ref(&(0..text.len())));
        let (load_factor, error_rate) = (filter.load_factor(), filter.estimated_error_rate());
        Ok(FilterStatistics {
            params: *filter.params(),
            block_count: filter.block_count(),
            is_empty: load_factor.await? == 0.0,
            error_rate: error_rate.await?,
            random_hits: random_hits.await?[0],
        })
    }

    pub(crate) async fn download(&self) -> Result<KmerFilter, Error> {
        Ok(self.0.download().await?)
    }

    /// Copies the blocks to a file, with no copy of the whole on the host.
    pub(crate) async fn write_blocks(&self, writer: Arc<FilterWriter>) -> Result<(), Error> {
        self.0.download_with(move |offset, chunk| writer.write_chunk(offset, chunk)).await?
    }
}
