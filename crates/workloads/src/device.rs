//! Whether a job's k-mers go through the CPU or a GPU. Reading, parsing and writing always stay on the ranks.

mod fallback;
#[cfg_attr(not(feature = "cuda"), path = "device/no_gpu.rs")]
mod gpu;
mod selection;
mod startup;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use rankwire_bloom::{Hits, KmerFilter, MatchRule};
use serde::Serialize;

use self::fallback::GpuLookup;
pub(crate) use self::gpu::GpuFilter;
pub(crate) use self::selection::Operation;
pub(crate) use self::startup::DeviceStartup;
use crate::Error;
use crate::engine::{Counter, Engine, Inserter, Work};
use crate::fastx::BatchLayout;
use crate::filters::{FilterOutput, FilterStatistics};

/// What inserts or looks up a job's k-mers. The results are the same on each.
///
/// It prints and parses as `auto`, `cpu` or `gpu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    /// The faster one for the size of the input and the number of cores, start-up included. That is the CPU if no GPU
    /// can be used, or if the filter does not fit on it.
    #[default]
    Auto,
    /// The ranks themselves.
    Cpu,
    /// A GPU for each process, or else an error. This needs the `cuda` feature.
    Gpu,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
        })
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let named = [Self::Auto, Self::Cpu, Self::Gpu].into_iter().find(|d| d.to_string().eq_ignore_ascii_case(name));
        named.ok_or_else(|| Error::Options(format!("no device is called {name:?}: use auto, cpu or gpu")))
    }
}

impl Device {
    /// The bytes of text in a batch for this device.
    pub(crate) fn batch_size(self) -> usize {
        // Each batch costs a GPU a dozen driver calls, so it gets fewer and larger ones than suit a core's cache.
        if self == Self::Gpu { 1 << 20 } else { BatchLayout::DEFAULT_SIZE }
    }
}

/// A rank parses its next batch while the GPU has the one before.
const GPU_BATCHES_IN_FLIGHT: usize = 2;

/// A finished filter, in the memory of either device.
pub(crate) enum DeviceFilter {
    Cpu(Arc<KmerFilter>),
    Gpu(Box<GpuLookup>),
}

impl DeviceFilter {
    pub(crate) async fn compute_statistics(&self) -> Result<FilterStatistics, Error> {
        match self {
            Self::Cpu(filter) => Ok(FilterStatistics::of(filter)),
            Self::Gpu(filter) => filter.compute_statistics().await,
        }
    }

    pub(crate) fn into_counter(self, rule: MatchRule) -> DeviceCounter {
        match self {
            Self::Cpu(filter) => DeviceEngine::Cpu(Counter::new(filter, rule)),
            Self::Gpu(lookup) => DeviceEngine::Gpu((*lookup, rule)),
        }
    }
}

/// The CPU's engine `E`, or a GPU doing the same.
pub(crate) enum DeviceEngine<E, G = GpuFilter> {
    Cpu(E),
    Gpu(G),
}

pub(crate) type DeviceCounter = DeviceEngine<Counter, (GpuLookup, MatchRule)>;

impl<E, G> DeviceEngine<E, G> {
    pub(crate) fn device(&self) -> Device {
        match self {
            Self::Cpu(_) => Device::Cpu,
            Self::Gpu(_) => Device::Gpu,
        }
    }

    fn count_batches_in_flight(&self) -> usize {
        if self.device() == Device::Gpu { GPU_BATCHES_IN_FLIGHT } else { 1 }
    }
}

impl DeviceEngine<Inserter> {
    pub(crate) async fn into_host_filter(self) -> Result<KmerFilter, Error> {
        match self {
            Self::Cpu(inserter) => Ok(inserter.finish()),
            Self::Gpu(filter) => filter.download().await,
        }
    }
}

impl Engine for DeviceEngine<Inserter> {
    async fn apply(&self, work: Work<'_>, hits: &mut Vec<Hits>) -> Result<(), Error> {
        match self {
            Self::Cpu(inserter) => inserter.apply(work, hits).await,
            Self::Gpu(filter) => filter.insert_batch(work).await.map(|result| *hits = result),
        }
    }

    fn batches_in_flight(&self) -> usize {
        self.count_batches_in_flight()
    }
}

impl Engine for DeviceCounter {
    async fn apply(&self, work: Work<'_>, hits: &mut Vec<Hits>) -> Result<(), Error> {
        match self {
            Self::Cpu(counter) => counter.apply(work, hits).await,
            Self::Gpu((lookup, rule)) => lookup.query_batch(work, *rule, hits).await,
        }
    }

    fn batches_in_flight(&self) -> usize {
        self.count_batches_in_flight()
    }
}

impl GpuFilter {
    pub(crate) async fn save(&self, output: FilterOutput) -> Result<(), Error> {
        match output.get_writer() {
            Some(writer) => self.write_blocks(writer).await.and_then(|()| output.commit()),
            None => output.save(&self.download().await?, 1),
        }
    }
}
