//! Lookups on a GPU that the CPU takes over if that GPU fails, since under `auto` nobody has asked for one.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rankwire_bloom::{FilterFile, Hits, KmerFilter, MatchRule};

use super::GpuFilter;
use crate::Error;
use crate::engine::{Counter, Engine, Work};
use crate::filters::FilterStatistics;
use crate::sync::lock;

/// Where the CPU gets the filter from.
pub(super) enum HostSource {
    Memory(Arc<KmerFilter>),
    File { path: PathBuf, checksum: [u8; 4] },
}

/// A finished filter on a GPU.
pub(crate) struct GpuLookup {
    filter: GpuFilter,
    /// `None` if the GPU is required.
    source: Option<HostSource>,
    /// Set once the GPU has failed.
    host_filter: Mutex<Option<Arc<KmerFilter>>>,
}

impl GpuLookup {
    pub(super) fn new(filter: GpuFilter, source: Option<HostSource>) -> Self {
        Self { filter, source, host_filter: Mutex::default() }
    }

    pub(super) async fn compute_statistics(&self) -> Result<FilterStatistics, Error> {
        let outcome = self.filter.compute_statistics().await;
        outcome.or_else(|error| self.load_host_filter(error).map(|filter| FilterStatistics::of(&filter)))
    }

    pub(super) async fn query_batch(&self, work: Work<'_>, rule: MatchRule, hits: &mut Vec<Hits>) -> Result<(), Error> {
        let loaded = lock(&self.host_filter).clone();
        let host_filter = match loaded {
            Some(filter) => filter,
            None => match self.filter.query_batch(work).await {
                Ok(result) => {
                    *hits = result;
                    return Ok(());
                }
                Err(error) => self.load_host_filter(error)?,
            },
        };
        Counter::new(host_filter, rule).apply(work, hits).await
    }

    /// Loads the filter once, or returns `gpu_error` if the CPU may not take over.
    fn load_host_filter(&self, gpu_error: Error) -> Result<Arc<KmerFilter>, Error> {
        let mut loaded = lock(&self.host_filter);
        let filter = match (&*loaded, &self.source) {
            (Some(filter), _) | (None, Some(HostSource::Memory(filter))) => Arc::clone(filter),
            (None, None) => return Err(gpu_error),
            (None, Some(HostSource::File { path, checksum })) => {
                let file = FilterFile::open(path)?;
                let filter = file.read_filter()?;
                // The file has been replaced since the job began.
                if file.envelope().compute_trailer() != *checksum {
                    return Err(gpu_error);
                }
                Arc::new(filter)
            }
        };
        Ok(Arc::clone(loaded.insert(filter)))
    }
}
