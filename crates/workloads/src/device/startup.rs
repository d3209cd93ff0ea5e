//! Starts the device of one process, and puts the job's filter on it.

use std::sync::Arc;
use std::time::Duration;

use rankwire_bloom::{FilterFile, KmerFilter, Params};

use super::fallback::{GpuLookup, HostSource};
use super::gpu::{Gpu, GpuFilter, GpuStartup};
use super::selection::{Operation, is_gpu_faster};
use super::{Device, DeviceEngine, DeviceFilter};
use crate::Error;
use crate::engine::Inserter;
use crate::files::Input;
use crate::spread::WorkerGroup;
use crate::sync::count_cores;

/// How long `auto` waits for CUDA and the kernels. A driver that has stopped responding never returns.
const AUTO_STARTUP_TIMEOUT: Duration = Duration::from_secs(60);

/// A device that is starting. Only a process's leader has one.
pub(crate) struct DeviceStartup {
    gpu: GpuState,
    /// Otherwise the CPU takes over from a GPU that does not start or has no room.
    is_gpu_required: bool,
}

enum GpuState {
    Unused,
    Starting(GpuStartup),
    Ready(Gpu),
}

impl DeviceStartup {
    /// Chooses the device and returns at once. `inputs` is empty outside rank 0's process.
    pub(crate) fn begin(
        device: Device,
        group: &WorkerGroup,
        operation: Operation,
        inputs: &[Input],
        params: Params,
    ) -> Result<Self, Error> {
        let core_count = group.count_local_ranks().min(count_cores());
        let begin_gpu =
            |timeout| GpuStartup::begin(group.machine_process_index(), params, timeout).map(GpuState::Starting);
        // Other processes share the k-mers already, and all that they get passes through rank 0's.
        let gpu = match device {
            Device::Gpu => begin_gpu(None)?,
            Device::Auto if !group.spans_processes() && is_gpu_faster(operation, inputs, core_count) => {
                begin_gpu(Some(AUTO_STARTUP_TIMEOUT)).unwrap_or(GpuState::Unused)
            }
            Device::Auto | Device::Cpu => GpuState::Unused,
        };
        Ok(Self { gpu, is_gpu_required: device == Device::Gpu })
    }

    /// Whether a GPU is still starting, so that the cores are idle.
    pub(crate) fn is_pending(&self) -> bool {
        matches!(&self.gpu, GpuState::Starting(startup) if !startup.is_finished())
    }

    pub(crate) async fn wait_until_started(&mut self) -> Result<(), Error> {
        self.gpu = match std::mem::replace(&mut self.gpu, GpuState::Unused) {
            GpuState::Starting(startup) => {
                self.allow_fallback(startup.finish().await)?.map_or(GpuState::Unused, GpuState::Ready)
            }
            state => state,
        };
        Ok(())
    }

    /// An empty filter to insert into.
    pub(crate) async fn create_inserter(
        mut self,
        params: Params,
        block_count: u32,
    ) -> Result<DeviceEngine<Inserter>, Error> {
        if let Some(gpu) = self.take_gpu(block_count).await?
            && let Some(filter) = self.allow_fallback(gpu.create_filter(params, block_count).await)?
        {
            return Ok(DeviceEngine::Gpu(filter));
        }
        Ok(DeviceEngine::Cpu(Inserter::new(params, block_count)?))
    }

    /// The host's `filter`, or a copy of it on the GPU.
    pub(crate) async fn copy_filter(mut self, filter: Arc<KmerFilter>) -> Result<DeviceFilter, Error> {
        if let Some(gpu) = self.take_gpu(filter.block_count()).await?
            && let Some(copy) = self.allow_fallback(gpu.upload_filter(Arc::clone(&filter)).await)?
        {
            return Ok(self.create_lookup(copy, HostSource::Memory(filter)));
        }
        Ok(DeviceFilter::Cpu(filter))
    }

    /// The filter in `file`, and the file's checksum.
    pub(crate) async fn load_filter(mut self, file: FilterFile) -> Result<(DeviceFilter, [u8; 4]), Error> {
        let mut file = Arc::new(file);
        if file.is_seekable() {
            file.prefetch_while(|| self.is_pending());
            if let Some(gpu) = self.take_gpu(file.block_count()).await? {
                if let Some(filter) = self.allow_fallback(gpu.load_filter(Arc::clone(&file)).await)? {
                    let (path, checksum) = (file.path().to_owned(), file.envelope().compute_trailer());
                    return Ok((self.create_lookup(filter, HostSource::File { path, checksum }), checksum));
                }
                file = Arc::new(FilterFile::open(file.path())?);
            }
        }
        let filter = Arc::new(file.read_filter()?);
        Ok((self.copy_filter(filter).await?, file.envelope().compute_trailer()))
    }

    fn create_lookup(&self, filter: GpuFilter, source: HostSource) -> DeviceFilter {
        DeviceFilter::Gpu(Box::new(GpuLookup::new(filter, (!self.is_gpu_required).then_some(source))))
    }

    /// The GPU, if it is to hold a filter of `block_count` blocks.
    async fn take_gpu(&mut self, block_count: u32) -> Result<Option<Gpu>, Error> {
        self.wait_until_started().await?;
        Ok(match std::mem::replace(&mut self.gpu, GpuState::Unused) {
            GpuState::Ready(gpu) if self.is_gpu_required || gpu.has_room_for(block_count).await => Some(gpu),
            _ => None,
        })
    }

    /// Turns a GPU's error into `None` if the CPU may take over.
    fn allow_fallback<T>(&self, outcome: Result<T, Error>) -> Result<Option<T>, Error> {
        if self.is_gpu_required { outcome.map(Some) } else { Ok(outcome.ok()) }
    }
}
