//! Stands in for `gpu.rs` without the `cuda` feature. None of its types has a value.

use std::sync::Arc;

use rankwire_bloom::{FilterFile, Hits, KmerFilter, Params};

use crate::Error;
use crate::engine::Work;
use crate::filters::{FilterStatistics, FilterWriter};

pub(super) enum GpuStartup {}

impl GpuStartup {
    pub(super) fn begin(_: usize, _: Params, _: Option<std::time::Duration>) -> Result<Self, Error> {
        let problem = "this build has no GPU support; build it with the `cuda` feature, or run on the CPU";
        Err(Error::Options(problem.to_owned()))
    }

    pub(super) fn is_finished(&self) -> bool {
        match *self {}
    }

    pub(super) async fn finish(self) -> Result<Gpu, Error> {
        match self {}
    }
}

pub(super) enum Gpu {}

impl Gpu {
    pub(super) async fn has_room_for(&self, _: u32) -> bool {
        match *self {}
    }

    pub(super) async fn create_filter(&self, _: Params, _: u32) -> Result<GpuFilter, Error> {
        match *self {}
    }

    pub(super) async fn upload_filter(&self, _: Arc<KmerFilter>) -> Result<GpuFilter, Error> {
        match *self {}
    }

    pub(super) async fn load_filter(&self, _: Arc<FilterFile>) -> Result<GpuFilter, Error> {
        match *self {}
    }
}

pub(crate) enum GpuFilter {}

impl GpuFilter {
    pub(super) async fn insert_batch(&self, _: Work<'_>) -> Result<Vec<Hits>, Error> {
        match *self {}
    }

    pub(super) async fn query_batch(&self, _: Work<'_>) -> Result<Vec<Hits>, Error> {
        match *self {}
    }

    pub(crate) async fn compute_statistics(&self) -> Result<FilterStatistics, Error> {
        match *self {}
    }

    pub(crate) async fn download(&self) -> Result<KmerFilter, Error> {
        match *self {}
    }

    pub(crate) async fn write_blocks(&self, _: Arc<FilterWriter>) -> Result<(), Error> {
        match *self {}
    }
}
