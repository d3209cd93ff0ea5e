//! Builds a k-mer filter from reference files.

use std::fmt;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::OptionFuture;
use rankwire_bloom::{Block, DEFAULT_ERROR_RATE, Hits, KmerFilter, Params, SimdLevel};
use rankwire_core::Comm;
use rankwire_runtime::World;

use crate::device::{Device, DeviceEngine, DeviceStartup, GpuFilter, Operation};
use crate::engine::Inserter;
use crate::fastx::{Batch, BatchLayout, Pairing, Source};
use crate::files::{Input, Meter, Output, check_distinct};
use crate::filters::{self, FilterOutput, FilterStatistics, MAX_ERROR_RATE};
use crate::spread::{Pipeline, ProcessState, SharedJob, Sink, WorkerGroup, run_to_end};
use crate::sync::run_on_threads;
use crate::{Error, Progress};

/// How large a filter is made. Filters can be merged only if they are equally large.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// Large enough for the references, which are read twice. A pipe is first copied to a temporary file.
    ForInput {
        /// The share of absent k-mers that may be reported, at most 0.01.
        error_rate: f64,
    },
    /// Large enough for this many different k-mers.
    ForKmers {
        /// The k-mers that it will hold, after any merging.
        kmers: u64,
        /// The share of absent k-mers that may be reported, at most 0.01.
        error_rate: f64,
    },
    /// This many bytes, rounded up to a whole block.
    Bytes(u64),
}

impl Default for Size {
    fn default() -> Self {
        Self::ForInput { error_rate: DEFAULT_ERROR_RATE }
    }
}

/// What to build. See [`Build`].
#[derive(Clone, Default)]
pub struct BuildOptions {
    /// FASTA or FASTQ files, plain or compressed. `-` is standard input.
    pub references: Vec<PathBuf>,
    /// Where to save the filter, if anywhere. `-` is standard output.
    pub output: Option<PathBuf>,
    /// The alphabet, k, s, m and the hash count.
    pub params: Params,
    /// The filter's size.
    pub size: Size,
    /// What inserts the k-mers.
    pub device: Device,
    /// Told how far the job has read.
    pub progress: Option<Progress>,
}

/// A finished build.
#[derive(Debug)]
#[non_exhaustive]
pub struct Built {
    /// The filter.
    pub filter: KmerFilter,
    /// The k-mers inserted, repeats included.
    pub kmers: u64,
    /// The k-mers left out because they hold a byte that is not in the alphabet, such as N or a gap.
    pub skipped: u64,
    /// What rank 0's process ran on: never [`Device::Auto`].
    pub device: Device,
}

/// A finished build whose filter has been saved and not kept. See [`Build::save`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BuildSummary {
    /// The filter's size in memory.
    pub bytes: usize,
    /// The estimated chance that an absent k-mer is reported.
    pub error_rate: f64,
    /// As [`Built::kmers`].
    pub kmers: u64,
    /// As [`Built::skipped`].
    pub skipped: u64,
    /// As [`Built::device`].
    pub device: Device,
    /// The SIMD level of rank 0's CPU.
    pub simd: SimdLevel,
}

/// The job behind `rankwire bloom build`.
///
/// Make one in each process, with the same options, and give a clone to each of its ranks, which then fill one filter
/// together. Only the process with rank 0 opens files. The result does not depend on the ranks or processes.
#[derive(Clone)]
pub struct Build(Arc<(BuildOptions, ProcessState<DeviceEngine<Inserter>, Counts>)>);

/// What rank 0 has ready before any k-mer is inserted.
struct Plan {
    inputs: Vec<Input>,
    meter: Arc<Meter>,
    output: Option<FilterOutput>,
    block_count: u32,
}

enum FinishedFilter {
    Host(KmerFilter),
    Gpu(GpuFilter),
}

impl Build {
    /// A job that has not started.
    pub fn new(options: BuildOptions) -> Self {
        Self(Arc::new((options, ProcessState::default())))
    }

    /// Runs the job on all of a world's ranks. The result is `None` in every process but rank 0's.
    pub fn run_on(self, world: World) -> Result<Option<Built>, Error> {
        run_to_end(world, move |comm| {
            let job = self.clone();
            async move { job.run(&comm).await }
        })
    }

    /// Does one rank's part. This is a collective: every rank must call it, and if it fails on one it fails on all.
    /// The result is `None` on every rank but 0.
    ///
    /// It blocks the rank's own thread while it computes, reads and writes.
    pub async fn run(&self, comm: &Comm) -> Result<Option<Built>, Error> {
        let outcome = self.execute(comm, true).await?;
        Ok(outcome.and_then(|(BuildSummary { kmers, skipped, device, .. }, filter)| {
            Some(Built { filter: filter?, kmers, skipped, device })
        }))
    }

    /// As [`run_on`](Self::run_on), with [`save`](Self::save) on each rank.
    pub fn save_on(self, world: World) -> Result<Option<BuildSummary>, Error> {
        run_to_end(world, move |comm| {
            let job = self.clone();
            async move { job.save(&comm).await }
        })
    }

    /// As [`run`](Self::run), for a caller that needs only the file. A GPU's filter then goes straight to that file,
    /// which is faster and needs no copy in the host's memory.
    pub async fn save(&self, comm: &Comm) -> Result<Option<BuildSummary>, Error> {
        Ok(self.execute(comm, false).await?.map(|(summary, _)| summary))
    }

    /// Rank 0's result has the filter at least if `needs_host_filter` is set.
    async fn execute(
        &self,
        comm: &Comm,
        needs_host_filter: bool,
    ) -> Result<Option<(BuildSummary, Option<KmerFilter>)>, Error> {
        let (options, process_state) = &*self.0;
        let group = WorkerGroup::form(comm, &process_state.leader).await?;
        let outcome = self.execute_on(options.device, &group, needs_host_filter).await;
        // A failed job has written nothing, and has failed on every rank.
        if let Err(error) = &outcome
            && options.device == Device::Auto
            && group.is_true_on_any_rank(error.is_gpu_error()).await.unwrap_or(false)
        {
            return self.execute_on(Device::Cpu, &group, needs_host_filter).await;
        }
        outcome
    }

    async fn execute_on(
        &self,
        device: Device,
        group: &WorkerGroup,
        needs_host_filter: bool,
    ) -> Result<Option<(BuildSummary, Option<KmerFilter>)>, Error> {
        let (options, process_state) = &*self.0;
        let thread_count = group.count_local_ranks();
        let files = group.agree(group.is_root().then(|| options.open(thread_count)).transpose()).await?;
        let inputs = files.as_ref().map_or(&[][..], |(inputs, _)| inputs);
        let starting = group.is_leader().then(|| options.start_device(device, group, inputs));
        let startup = group.agree(OptionFuture::from(starting).await.transpose()).await?;
        let plan =
            group.agree(files.map(|(inputs, output)| options.plan(inputs, output, thread_count)).transpose()).await?;
        let block_count = group.share(plan.as_ref().map_or(0, |plan| plan.block_count)).await?;

        let job = startup.map(|startup| async {
            if let Some(output) = plan.as_ref().and_then(|plan| plan.output.as_ref()) {
                output.preallocate_while(thread_count, || startup.is_pending());
            }
            let engine = startup.create_inserter(options.params, block_count).await?;
            let pipeline = plan.as_ref().map(|Plan { inputs, meter, .. }| {
                let layout = BatchLayout {
                    params: options.params,
                    pairing: Pairing::Single,
                    size: engine.device().batch_size(),
                };
                let source = Source::new(inputs, layout, thread_count, Arc::clone(meter));
                Pipeline::new(source, Counts::new(options.params, inputs.len()), group.size())
            });
            Ok(SharedJob { engine, pipeline })
        });
        let job = process_state.work(group, OptionFuture::from(job).await.transpose()).await?;
        let (engine, pipeline) = job.map(|job| (job.engine, job.pipeline)).unzip();

        let device = engine.as_ref().map_or(Device::Cpu, DeviceEngine::device);
        let is_streamed = !needs_host_filter && !group.spans_processes();
        let finishing = engine.map(|engine| async move {
            match engine {
                DeviceEngine::Gpu(filter) if is_streamed => Ok(FinishedFilter::Gpu(filter)),
                engine => engine.into_host_filter().await.map(FinishedFilter::Host),
            }
        });
        let mut filter = group.agree(OptionFuture::from(finishing).await.transpose()).await?;
        if let Some(FinishedFilter::Host(filter)) = &mut filter {
            group.unite(filter.words_mut()).await?;
        }
        let concluding = plan.zip(pipeline.flatten()).zip(filter).map(|((plan, pipeline), filter)| async move {
            plan.conclude(&pipeline.sink, filter, device, thread_count).await
        });
        group.agree(OptionFuture::from(concluding).await.transpose()).await
    }
}

impl fmt::Debug for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Build").field("references", &self.0.0.references).finish_non_exhaustive()
    }
}

impl BuildOptions {
    fn check(&self) -> Result<(), Error> {
        let problem = match self.size {
            _ if self.references.is_empty() => "there is no reference to build from".to_owned(),
            Size::ForInput { error_rate } | Size::ForKmers { error_rate, .. }
                if !(error_rate > 0.0 && error_rate <= MAX_ERROR_RATE) =>
            {
                format!("the error rate is {error_rate}, but must be above 0 and at most {MAX_ERROR_RATE}")
            }
            _ => return check_distinct(self.references.iter().map(PathBuf::as_path), self.output.as_deref()),
        };
        Err(Error::Options(problem))
    }

    fn open(&self, thread_count: usize) -> Result<(Vec<Input>, Option<Output>), Error> {
        self.check()?;
        let inputs = self.references.iter().map(|path| Input::new(path)).collect::<Result<_, _>>()?;
        Ok((inputs, self.output.as_deref().map(|path| filters::create(path, thread_count)).transpose()?))
    }

    async fn start_device(
        &self,
        device: Device,
        group: &WorkerGroup,
        inputs: &[Input],
    ) -> Result<DeviceStartup, Error> {
        let reads_pipe = inputs.iter().any(|input| input.len().is_none());
        let writes_pipe =
            self.output.as_ref().is_some_and(|path| path.metadata().is_ok_and(|it| it.file_type().is_fifo()));
        // The CPU could not start over on a pipe if the GPU failed.
        let device = if device == Device::Auto && (reads_pipe || writes_pipe) { Device::Cpu } else { device };
        let mut startup = DeviceStartup::begin(device, group, Operation::Build, inputs, self.params)?;
        // Reading a pipe consumes it, so a missing GPU is reported first.
        if reads_pipe {
            startup.wait_until_started().await?;
        }
        Ok(startup)
    }

    fn plan(&self, mut inputs: Vec<Input>, output: Option<Output>, thread_count: usize) -> Result<Plan, Error> {
        let is_read_twice = matches!(self.size, Size::ForInput { .. });
        if is_read_twice {
            inputs.iter_mut().try_for_each(Input::make_rereadable)?;
        }
        let meter = Meter::new(&inputs, 1 + u64::from(is_read_twice), self.progress.clone());
        let block_count = match self.size {
            Size::ForInput { error_rate } => {
                self.params.blocks_for(self.count_positions(&inputs, &meter, thread_count)?, error_rate)?
            }
            Size::ForKmers { kmers, error_rate } => self.params.blocks_for(kmers, error_rate)?,
            Size::Bytes(bytes) => u32::try_from(bytes.div_ceil(size_of::<Block>() as u64))
                .map_err(|_| Error::Options(format!("the size is {bytes} bytes, but must be under 128 GiB")))?,
        };
        let output = output.map(|output| FilterOutput::new(output, &self.params, block_count));
        Ok(Plan { inputs, meter, output, block_count })
    }

    /// An upper bound on the different k-mers that, unlike a file's size, is the same for every way to store a genome.
    fn count_positions(&self, inputs: &[Input], meter: &Arc<Meter>, thread_count: usize) -> Result<u64, Error> {
        let layout = BatchLayout::new(self.params, Pairing::Single);
        let source = Source::new(inputs, layout, thread_count, Arc::clone(meter));
        let count_batches = || {
            let (mut batch, mut position_count) = (Batch::default(), 0);
            while source.fill(&mut batch)?.is_some() {
                position_count += batch.positions(&self.params);
            }
            Ok(position_count)
        };
        run_on_threads(thread_count, count_batches).into_iter().sum()
    }
}

impl Plan {
    /// Checks the filter and saves it.
    async fn conclude(
        self,
        counts: &Counts,
        filter: FinishedFilter,
        device: Device,
        thread_count: usize,
    ) -> Result<(BuildSummary, Option<KmerFilter>), Error> {
        let mut kmers = 0;
        for (input, count) in self.inputs.iter().zip(&counts.references) {
            kmers += count.usable_kmers(input, &counts.params)?;
        }
        let statistics = match &filter {
            FinishedFilter::Host(filter) => FilterStatistics::of(filter),
            FinishedFilter::Gpu(filter) => filter.compute_statistics().await?,
        };
        statistics.check_useful("the filter")?;
        match (self.output, &filter) {
            (Some(output), FinishedFilter::Host(filter)) => output.save(filter, thread_count)?,
            (Some(output), FinishedFilter::Gpu(filter)) => filter.save(output).await?,
            (None, _) => {}
        }
        let (bytes, error_rate) = (statistics.size_bytes(), statistics.error_rate);
        let skipped = counts.positions.load(Ordering::Relaxed) - kmers;
        let summary = BuildSummary { bytes, error_rate, kmers, skipped, device, simd: SimdLevel::detect() };
        Ok(match filter {
            FinishedFilter::Host(filter) => (summary, Some(filter)),
            FinishedFilter::Gpu(_) => (summary, None),
        })
    }
}

/// What the references have given.
struct Counts {
    params: Params,
    /// The k-mer positions in all of them.
    positions: AtomicU64,
    references: Vec<Count>,
}

impl Counts {
    fn new(params: Params, references: usize) -> Self {
        Self { params, positions: 0.into(), references: (0..references).map(|_| Count::default()).collect() }
    }
}

#[derive(Default)]
pub(crate) struct Count {
    letters: AtomicU64,
    kmers: AtomicU64,
}

impl Count {
    pub(crate) fn add(&self, batch: &Batch, kmers: u64) {
        self.letters.fetch_add(batch.parts.iter().map(|part| part.letters as u64).sum(), Ordering::Relaxed);
        self.kmers.fetch_add(kmers, Ordering::Relaxed);
    }

    /// The k-mers, if there are any.
    pub(crate) fn usable_kmers(&self, input: &Input, params: &Params) -> Result<u64, Error> {
        let reason = match (self.letters.load(Ordering::Relaxed), self.kmers.load(Ordering::Relaxed)) {
            (0, _) => "it holds no sequence".to_owned(),
            (letters, 0) => format!(
                "among its {letters} letters there are never {} in a row of the {} alphabet; \
                 choose another alphabet or a smaller k",
                params.k() * params.alphabet().width(),
                params.alphabet()
            ),
            (_, kmers) => return Ok(kmers),
        };
        Err(Error::NoKmers { file: input.name().to_owned(), reason })
    }
}

impl Sink for Counts {
    type Prepared = ();

    fn prepare(&self, batch: &Batch, hits: &[Hits], (): &mut ()) -> Result<(), Error> {
        self.positions.fetch_add(batch.positions(&self.params), Ordering::Relaxed);
        self.references[batch.origin].add(batch, hits.iter().map(|hits| hits.kmers).sum());
        Ok(())
    }

    fn retire(&self, _: &Batch, _: &[Hits], (): &mut ()) -> Result<bool, Error> {
        Ok(false)
    }
}
